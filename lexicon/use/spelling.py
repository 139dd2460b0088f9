"""Which tokens agree with a text that may end inside a word.

The tokens of `Kol` are not the first tokens of `Koloni`. So a text's last word is taken back, and the model must spell
it again, in any tokens that begin with its bytes. Those are the tokens' own bytes, in which a capital may be a mark.
"""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np
import regex

from lexicon.morph import lower, shared_start
from lexicon.portable import IN_WORDS, JOIN, MARK
from lexicon.tokenizer.tokens import Tokenizer

IN_A_WORD = rf"[{IN_WORDS}\p{{N}}]"
WORD, LAST_WORD = regex.compile(f"{IN_A_WORD}*"), regex.compile(f"(?r){IN_A_WORD}*")
MAY_GO_ON = regex.compile(rf"{IN_A_WORD}|[{MARK}{JOIN}\ufffd]|$")  # U+FFFD is a part of a character
TAKEN_BACK = 24  # characters at most, for a text that has no spaces


class Opening(NamedTuple):
    """A text, as the tokens that are settled and what the next ones must spell."""

    context: list[int]
    rest: list[int]  # the other tokens that the text has, if it ends here
    typed: str  # what those spell
    starts: list[bytes]  # the next tokens' bytes must begin with one of these. None begins with another
    fragment: str  # the letters that the text ends in


class Speller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.pieces = tokenizer.spellings
        self.order = np.array(sorted(range(len(self.pieces)), key=self.pieces.__getitem__))
        self.sorted = [self.pieces[i] for i in self.order]
        self.ends_a_word = np.array([not MAY_GO_ON.match(text) for text in tokenizer.texts])
        self.ends_a_word[list(tokenizer.operators)] = False
        self.erasers = set(tokenizer.erasers)

    def spelled(self, ids: list[int]) -> bytes:
        return b"".join([self.pieces[i] for i in ids])

    def opening(self, text: str) -> Opening:
        tokenizer = self.tokenizer
        *paragraphs, line = text.split("\n")
        context = [tokenizer.separator, *(i for ids in tokenizer.encode_paragraphs(paragraphs) for i in ids)]
        fragment = LAST_WORD.match(line)[0]
        stem = line[: max(len(line[: line.rfind(" ") + 1].rstrip(" ")), len(line) - TAKEN_BACK)]

        # How a word begins may depend on its next letters: `K` gets a mark in `Koloni`, and none in `KZN`.
        probes = {2 * fragment[-1].lower(), 2 * fragment[-1].upper(), "qq"} if fragment else set()
        ways = {ending: tokenizer.encode(line + ending) for ending in ("", *probes, *self.endings(fragment))}
        ids, of_stem = ways[""], tokenizer.encode(stem)
        settled = min(shared_start(way, of_stem) for way in ways.values())
        while 0 < settled < len(ids) and not self.is_border(ids, settled):
            settled -= 1
        found = set()
        for ending, way in ways.items():
            found.add(self.spelled(way[settled:]).removesuffix(ending.encode() if ending in probes else b""))
        starts: list[bytes] = []
        for start in sorted(found):
            if not starts or not start.startswith(starts[-1]):
                starts.append(start)
        return Opening(context + ids[:settled], ids[settled:], tokenizer.decode(ids[settled:]), starts, fragment)

    def is_border(self, ids: list[int], place: int) -> bool:
        """Whether the tokens from there on can be decoded without those before."""
        starts_inside = self.tokenizer.texts[ids[place]].startswith("\ufffd") or ids[place] in self.tokenizer.operators
        return not starts_inside and ids[place - 1] not in self.erasers

    def endings(self, fragment: str) -> list[str]:
        """Those that make a known word of `wen` whose tokens do not begin so, as `went` is `go` and an operator."""
        tokenizer, start = self.tokenizer, lower(fragment)
        if not fragment or not tokenizer.operators:
            return []
        if tokenizer.morph:
            written = tokenizer.morph.readings
        else:
            written = {form[1:]: tokenizer.texts[ids[0]][1:] for form, ids in tokenizer.forms.items() if form[0] == " "}
        forms = [form for form in written if form.startswith(start) and not written[form].startswith(start)]
        return [form[len(start) :] for form in forms]

    def starting_with(self, start: bytes) -> np.ndarray:
        """The tokens whose bytes do."""
        first = bisect_left(self.sorted, start)
        return self.order[first : bisect_left(self.sorted, True, first, key=lambda piece: not piece.startswith(start))]

    def next_tokens(self, spelled: bytes, starts: list[bytes]) -> tuple[list[int], np.ndarray]:
        """After these bytes: the tokens that go a part of the way to one of the starts, and those that reach one."""
        partial: set[int] = set()
        whole = [self.order[:0]]
        for left in (start[len(spelled) :] for start in starts if start.startswith(spelled)):
            whole.append(self.starting_with(left))
            for part in (left[:size] for size in range(1, len(left))):
                partial.update(self.order[bisect_left(self.sorted, part) : bisect_right(self.sorted, part)])
        return sorted(partial), np.concatenate(whole)
