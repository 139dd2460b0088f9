"""From the end of a text onwards: its likeliest words by a beam search, or more text by chance."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from lexicon.use.reader import Reader
from lexicon.use.spelling import WORD, Opening, Speller

BEAM, BEAM_PER_WORD = 8, 4  # paths that are followed at once
SLIGHT = 0.5  # a path is dropped if it is less likely than this share of the last word that would be suggested
LONGEST = 64  # tokens of a word


class Path(NamedTuple):
    ids: list[int]
    p: float
    is_free: bool  # whether it has spelled all that was typed


def choices(reader: Reader, speller: Speller, opening: Opening, paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    """[paths, V] twice: the probability of each path with each token after it, and whether it is then free."""
    p = reader.probabilities() * np.array([[path.p] for path in paths])
    is_free = np.ones(p.shape, bool)
    for row, path in enumerate(paths):
        if not path.is_free:
            partial, whole = speller.next_tokens(speller.spelled(path.ids), opening.starts)
            is_free[row] = False
            is_free[row, whole] = True
            kept = p[row, partial]
            p[row] *= is_free[row]
            p[row, partial] = kept
    return p, is_free


def likeliest(p: np.ndarray, most: int, least: float = 0) -> Iterator[tuple[int, int]]:
    """The (row, token) of the highest entries that are above `least`, the highest first."""
    flat = p.ravel()
    places = np.flatnonzero(flat > least)
    if len(places) > most:
        places = places[np.argpartition(flat[places], -most)[-most:]]
    return (divmod(place, p.shape[1]) for place in places[np.argsort(-flat[places], kind="stable")].tolist())


# ---- Words ----


def word_of(ids: list[int], speller: Speller, opening: Opening) -> tuple[str, str]:
    """The word that a free path has so far, and whether that is `ended`, is `open`, or must `go on`."""
    text = speller.tokenizer.decode(ids)
    if not text.startswith(opening.typed):  # an operator has rewritten it
        return "", "ended"
    letters = WORD.match(text, len(opening.typed))
    word, after = opening.fragment + letters[0], text[letters.end() :]
    if ids[-1] in speller.erasers:  # a mark, which is a part of the letter after it
        return word, "ended" if after.rstrip(speller.tokenizer.texts[ids[-1]][-1]) else "go on"
    if after == "\ufffd" * len(after) and len(after) < 4:  # the first bytes of a character
        return word, "open" if word and not after else "go on"
    return word, "ended"


def likeliest_words(reader: Reader, speller: Speller, opening: Opening, n: int) -> list[tuple[str, float]]:
    """A word's probability is the sum over its ways into tokens, each with any token after it that ends a word."""
    words: dict[str, float] = defaultdict(float)
    open_words: dict[int, str] = {}  # the number of a path -> its word, if that may end there
    paths, p_typed = [Path([], 1.0, False)], 0.0
    for _ in range(LONGEST):
        p, is_free = choices(reader, speller, opening, paths)
        p_typed += sum(p[row] @ is_free[row] for row, path in enumerate(paths) if not path.is_free)
        for row, word in open_words.items():
            words[word] += p[row] @ speller.ends_a_word
            p[row] *= ~speller.ends_a_word

        least = SLIGHT * sorted(words.values())[-n] if len(words) >= n else 0
        earlier, paths, rows, open_words = paths, [], [], {}
        for row, token in likeliest(p, BEAM + BEAM_PER_WORD * n, least):
            path = Path([*earlier[row].ids, token], p[row, token], is_free[row, token])
            word, state = word_of(path.ids, speller, opening) if path.is_free else ("", "go on")
            if state == "open":
                open_words[len(paths)] = word
            if state != "ended":
                paths.append(path)
                rows.append(row)
            elif word:
                words[word] += path.p
        if not paths:
            break
        reader.advance([path.ids[-1] for path in paths], rows)
    return [(word, float(words[word] / p_typed)) for word in sorted(words, key=lambda word: -words[word])[:n]]


# ---- Text ----


class Sampler:
    def __init__(self, temperature: float, top_k: int, seed: int) -> None:
        self.temperature, self.top_k, self.rng = temperature, top_k, np.random.default_rng(seed)

    def __call__(self, p: np.ndarray) -> int:
        if not self.temperature:
            return int(p.argmax())
        among = np.argpartition(p, -self.top_k)[-self.top_k :] if 0 < self.top_k < len(p) else np.arange(len(p))
        totals = ((p[among] / p.max()).astype(float) ** (1 / self.temperature)).cumsum()
        return int(among[totals.searchsorted(self.rng.random() * totals[-1], side="right")])


def ways_to_spell(reader: Reader, speller: Speller, opening: Opening) -> list[Path]:
    """The paths that have just become free, so that they spell what was typed and perhaps more of its last word."""
    paths, found = [Path([], 1.0, False)], []
    while paths:
        p, is_free = choices(reader, speller, opening, paths)
        for row, token in likeliest(p * is_free, p.size):
            found.append(Path([*paths[row].ids, token], p[row, token], True))
        least = 1e-3 * max((path.p for path in found), default=0)
        chosen = list(likeliest(p * ~is_free, BEAM, least))
        paths = [Path([*paths[row].ids, token], p[row, token], False) for row, token in chosen]
        if paths:
            reader.advance([token for _, token in chosen], [row for row, _ in chosen])
    return found


def go_on(
    read: Callable[[list[int]], Reader], speller: Speller, opening: Opening, n_tokens: int, draw: Sampler
) -> list[int]:
    """Tokens that spell what was typed, and then so many more. One that only finishes its last token counts."""
    tokenizer = speller.tokenizer
    ways = ways_to_spell(read(opening.context), speller, opening) if opening.rest else []
    ids = ways[draw(np.array([way.p for way in ways]))].ids if ways else opening.rest
    if not tokenizer.decode(ids).startswith(opening.typed):  # another's tokens may not say which bytes they have
        ids = opening.rest
    ids, reader = list(ids), read(opening.context + ids)
    length = len(ids) + n_tokens - (tokenizer.decode(ids) != opening.typed)
    while len(ids) < length:
        p = reader.probabilities()[0]
        while (token := draw(p)) in tokenizer.operators and not keeps_what_was_typed([*ids, token], speller, opening):
            p[token] = 0
        ids.append(token)
        if len(ids) < length:
            reader.advance([token])
    return ids


def keeps_what_was_typed(ids: list[int], speller: Speller, opening: Opening) -> bool:
    """An operator rewrites the word before it."""
    return len(ids) > len(opening.rest) + LONGEST or speller.tokenizer.decode(ids).startswith(opening.typed)
