"""A tokenizer that is learned from text alone, and is an ordinary tokenizer.json.

This file needs only the packages `tokenizers<1` and `regex`. To use it on its own:

    from portable import train_tokenizer
    tokenizer = train_tokenizer(open("corpus.txt", encoding="utf-8"))
    assert tokenizer.decode(tokenizer.encode("Miehet olivat kotona.").ids) == "Miehet olivat kotona."
    tokenizer.save("tokenizer.json")

It differs from a BPE in two ways. A word has the same tokens wherever it stands: a mark before it says that it has a
capital, or that it has no space. And a word is split into its likeliest pieces, by Viterbi, so a new word is split as
the training words were.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import regex
import tokenizers

if not tokenizers.__version__.startswith("0."):
    raise ImportError(f"tokenizers {tokenizers.__version__} cannot train a tokenizer; run pip install 'tokenizers<1'")

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

MARK = "\ue3ff"  # `Talo` is written as this, a space and `talo`
JOIN = "\ue3fe"  # `(talo` is written as the bracket, this, a space and `talo`
LITERAL = "\ue000"  # put after a mark that the text has itself
IN_WORDS = "\\p{L}\\p{M}\u200c\u200d"  # letters, with the accents and the zero-width joiners
LETTER = f"[{IN_WORDS}]"
APOSTROPHES = "'\u2019"
DIVIDERS = "\u0f0b\u1361\u200b\u16eb\u2e31"  # Unicode's word separators that are no spaces, and do their work
TWO_SMALL = r"\p{M}*\p{Ll}\p{M}*\p{Ll}"
CLOSER = r"[\n\p{Pe}.,;:!?]"  # what has no space before it

# No token crosses the end of a word, a number, a run of punctuation or a run of spaces. A newline stands alone.
# JOIN goes with what is before it, since it has that character's offsets.
WORD = rf"(?: ?[{MARK}{JOIN}] |[ {DIVIDERS}]|(?<=\p{{L}})[{APOSTROPHES}])?{LETTER}{{1,64}}\p{{M}}*"
WORD += rf"(?:[{APOSTROPHES}]?[{MARK}{JOIN}] {LETTER}+)*"  # as in `uRamaphosa` and `l'homme`
NO_WORD = rf" ?\p{{N}}{{1,64}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}{MARK}{JOIN}{DIVIDERS}]{{1,64}}|[^\S\n]{{1,64}}(?!\S)"
PATTERN = rf"{WORD}|(?:{NO_WORD}|[\s{MARK}{JOIN}{DIVIDERS}])[{JOIN}]?"

FEWEST_CHARS = 100
MOST_CAPITALS = 96  # each costs a pass over the text when it is encoded. The others stay as they are
LONG_RUN = 20  # characters. A text whose spaces are further apart does not part its words with them
LONGEST = 100  # characters of a word that pieces are learned from
FEWEST_USES = 2  # of a piece. If words seen once were whole, a model would never learn to spell a new one
ROUNDS = 2  # of splitting the words by the pieces' scores, and scoring the pieces by that split
LONG_WORD, SAMPLE = 60, 150  # bytes: of such words, pieces are proposed from a sample of this much for each piece

# The library writes each byte as one character: a visible byte as itself, and the others as characters from 256 up.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
INVISIBLE = [byte for byte in range(256) if byte not in VISIBLE]
CHARACTERS = [chr(byte if byte in VISIBLE else 256 + INVISIBLE.index(byte)) for byte in range(256)]

Cuts = Callable[[Counter[str]], Mapping[str, Sequence[str]]]


class Marks(NamedTuple):
    """How a text is rewritten before it is split."""

    cases: Mapping[str, str]  # a capital that is marked -> its small letter
    joins: bool  # whether a word with no space before it is marked
    elides: bool = False  # whether that goes for a word after a letter and an apostrophe too
    masked: bool = False  # then there are no marks, and each line gets a space in front


def train_tokenizer(
    texts: Iterable[str], vocab_size: int | None = None, special_tokens: Sequence[str] = (), cuts: Cuts | None = None
) -> Tokenizer:
    """A lossless tokenizer of at most `vocab_size` tokens; by default as many as suit the size of the text.

    The `special_tokens` get the last ids. If there are none, one place is left free for an end token. With `[CLS]` or
    a mask among them, the tokenizer is for a masked model. `cuts` takes the words' counts, and gives the parts of those
    to be cut.
    """
    check(texts, vocab_size, special_tokens)
    chunks, n_chars = count_chunks(texts, special_tokens)
    if any(name == "[CLS]" or "mask" in name.lower() for name in special_tokens):
        marks = Marks({}, joins=False, masked=True)  # one mask could not stand for a mark and its word
    else:
        marks = Marks(learn_cases(chunks), joins=n_chars < LONG_RUN * chunks.total(), elides=has_elision(chunks))
    counts = count_words(chunks, marks)
    words = cut_at_marks(counts)

    size = (vocab_size or size_for(n_chars)) - max(len(special_tokens), 1)
    needed = ([MARK, f" {MARK}"] if marks.cases else []) + ([JOIN] if marks.joins else [])  # each is a token
    of_marks = {as_bytes(mark): math.sqrt(words.pop(mark, 1)) for mark in needed[: size - 256]}
    parts = cut_at_prefixes(counts, words)
    uses = learn_pieces(words, size - len(of_marks), cut_words(parts, cuts) if cuts else parts)
    return assemble(unigram(uses | of_marks), marks, special_tokens)


def check(texts: Iterable[str], vocab_size: int | None, special_tokens: Sequence[str]) -> None:
    if isinstance(texts, str | os.PathLike) or isinstance(special_tokens, str):
        raise ValueError("the texts and the special tokens must each be a list of strings, and not one string or path")
    least = 256 + max(len(special_tokens), 1)
    if vocab_size is not None and vocab_size < least:
        raise ValueError(f"vocab_size must be at least {least}, for the 256 bytes and the special tokens")
    for name in special_tokens:
        if regex.fullmatch(rf"[{IN_WORDS}\p{{N}} ]*|\p{{P}}+", name):
            raise ValueError(f"the special token {name!r} would be cut out of ordinary text; write it as '<{name}>'")


def size_for(n_chars: int) -> int:
    """7,500 tokens for a million characters, and twice as many for four times the text, up to 30 million."""
    return max(int(float(f"{7500 * math.sqrt(min(n_chars, 30e6) / 1e6):.2g}")), 500)


# ---- Words and capitals ----


def count_chunks(texts: Iterable[str], special_tokens: Sequence[str] = ()) -> tuple[Counter[str], int]:
    """What stands between the spaces, each with the spaces before it. And the number of characters."""
    chunks: Counter[str] = Counter()
    chunk, n_chars, only_files = regex.compile(r"\s*\S+"), 0, True
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"the texts must be strings, and not {type(text).__name__}; for a file, pass open(path)")
        only_files = only_files and os.path.isfile(text)
        text = text.removeprefix("\ufeff")
        for name in special_tokens:
            text = text.replace(name, "\n")
        for line in filter(str.strip, text.splitlines()):
            n_chars += len(line) + 1
            line = line.rstrip()  # a list is faster, but that of a long line would fill the memory
            chunks.update(chunk.findall(line) if len(line) < 100_000 else (found[0] for found in chunk.finditer(line)))
    if only_files and chunks:
        raise ValueError("the texts are the names of files; pass their lines, as open(path) gives them")
    if n_chars < FEWEST_CHARS:
        raise ValueError(f"the text has {n_chars} characters, and a tokenizer needs at least {FEWEST_CHARS}")
    return chunks, n_chars


def learn_cases(chunks: Iterable[str]) -> dict[str, str]:
    """Pair each capital with the small letter that starts the same words. In Turkish, that of `I` has no dot."""
    text = " ".join(chunks)
    words = set(regex.findall(rf"[\p{{Lu}}\p{{Ll}}]{LETTER}*", text))
    smalls = {word[0] for word in words if word[0].islower()}
    uses = Counter(regex.findall(r"\p{Lu}(?!\p{M}*\p{Lu})", text))
    options = {capital: {capital.lower()[0], *(s for s in smalls if s.upper() == capital)} for capital in uses}
    votes = Counter((word[0], s) for word in words for s in options.get(word[0], ()) if s + word[1:] in words)
    cases: dict[str, str] = {}
    for capital in sorted(uses, key=lambda capital: (-uses[capital], capital))[:MOST_CAPITALS]:
        if free := options[capital] - {capital, *cases.values()}:
            cases[capital] = max(free, key=lambda small: (votes[capital, small], small == capital.lower(), small))
    return dict(sorted(cases.items()))


def has_elision(chunks: Counter[str]) -> bool:
    """Whether what follows an apostrophe is mostly a word, as in `l'homme`, and not an ending, as in `John's`."""
    find_tails = regex.compile(rf"\p{{L}}[{APOSTROPHES}](\p{{Ll}}{LETTER}*)").findall
    tails: Counter[str] = Counter()
    for chunk in (chunk for chunk in chunks if "'" in chunk or "\u2019" in chunk):
        for tail in find_tails(chunk):
            tails[tail] += chunks[chunk]
    return sum(n for tail, n in tails.items() if 10 * chunks[f" {tail}"] >= n) > tails.total() / 2


def count_words(chunks: Counter[str], marks: Marks) -> Counter[str]:
    """The words as the tokenizer's own normalizer writes them. It reads each different chunk once."""
    by_count = defaultdict(list)
    for chunk in sorted(chunks):
        by_count[chunks[chunk]].append(chunk if chunk[0].isspace() else "\n" + chunk)
    counts: Counter[str] = Counter()
    find_words = regex.compile(PATTERN).findall
    for n, alike in by_count.items():
        for start in range(0, len(alike), 200):
            text = "." + "".join(alike[start : start + 200])  # after a full stop, which is not counted
            cases = {capital: small for capital, small in marks.cases.items() if capital in text}  # for speed
            for word in find_words(normalizer(marks._replace(cases=cases)).normalize_str(text))[1:]:
                counts[word.removeprefix("\n")] += n
    del counts[""]
    return counts


def cut_at_marks(counts: Counter[str]) -> Counter[str]:
    """No piece goes on after a mark, so a marked word has its usual ones. A prefix and its mark may be one piece."""
    split = regex.compile(rf"(?<=[{MARK}{JOIN}])|(?<![ {IN_WORDS}{APOSTROPHES}])(?=[{MARK}{JOIN}])").split
    words: Counter[str] = Counter()
    for word, n in counts.items():
        for part in filter(None, split(word)) if MARK in word or JOIN in word else [word]:
            words[part[:LONGEST]] += n
    return words


def cut_at_prefixes(counts: Counter[str], words: Counter[str]) -> Counter[str]:
    """`uMphathiswa` shows where `umphathiswa` has its stem. Both are cut there, so that they share its pieces."""
    with_inner_capital = regex.compile(rf"(?: ?[{MARK}{JOIN}])?( {LETTER}+){MARK} ({LETTER}+)").fullmatch
    parts = words.copy()
    for found in filter(None, map(with_inner_capital, sorted(word for word in counts if MARK in word))):
        prefix, stem = found.groups()
        if words[prefix + stem] > 4 * counts[f" {stem}"]:  # a word such as `phone` must keep its space
            for start in prefix, " ":
                n = parts.pop(start + stem, 0)
                parts.update({start: n, stem: n})
    return +parts


def cut_words(words: Counter[str], cuts: Cuts) -> Counter[str]:
    """The counts of the words' parts. `cuts` sees the words of letters, without their spaces."""
    bare: Counter[str] = Counter()
    for word, n in sorted(words.items()):
        if regex.fullmatch(f" ?{LETTER}+", word):
            bare[word.removeprefix(" ")] += n
    parts_of = cuts(bare)
    parts: Counter[str] = Counter()
    for word, n in words.items():
        letters = word.removeprefix(" ")
        first, *rest = [part for part in parts_of.get(letters, ()) if part] or [letters]
        if first + "".join(rest) != letters:
            raise ValueError(f"cuts gave {[first, *rest]} for {letters!r}; a word's parts must spell it")
        for part in word.removesuffix(letters) + first, *rest:
            parts[part] += n
    return parts


# ---- Pieces ----


def as_bytes(text: str) -> str:
    return text.encode().decode("latin-1").translate(CHARACTERS)


def learn_pieces(words: Counter[str], size: int, parts: Counter[str] | None = None) -> dict[str, float]:
    """At most `size` pieces, the bytes included, and how much each is used.

    A BPE proposes them, from the words' `parts` if there are any. They are scored on whole words, as they will be used.
    """
    counts = {as_bytes(word): n for word, n in sorted(words.items())}
    proposers = {as_bytes(part): n for part, n in sorted(parts.items())} if parts and parts != words else counts
    proposers = without_most_long_words(proposers, SAMPLE * size)
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=FEWEST_USES, initial_alphabet=CHARACTERS, show_progress=False
    )
    bpe.train_from_iterator(repeated(proposers), trainer)

    uses = count_uses(bpe.model, proposers)
    for _ in range(ROUNDS):
        uses = count_uses(unigram(uses), counts)
    return uses


def without_most_long_words(counts: dict[str, int], n_bytes: int) -> dict[str, int]:
    """In a text with no spaces nearly every word is long and new, and a BPE needs 100 bytes of memory for each byte."""
    long = [word for word, n in counts.items() if n == 1 and len(word) >= LONG_WORD]
    left_out = set(long) - set(long[:: math.ceil(sum(map(len, long)) / n_bytes) or 1])
    return {word: n for word, n in counts.items() if word not in left_out}


def repeated(counts: Mapping[str, int]) -> Iterator[str]:
    """The trainer takes no counts, and its memory follows the longest string."""
    for word, n in counts.items():
        for done in range(0, n, 500):
            yield f"{word} " * min(n - done, 500)


def count_uses(model: models.Model, counts: Mapping[str, int]) -> dict[str, float]:
    """A word weighs the square root of its count, since new words are more like the rare words than the common ones."""
    uses: dict[str, float] = defaultdict(float)
    for word, n in counts.items():
        weight = math.sqrt(n)
        for token in model.tokenize(word):
            uses[token.value] += weight
    return uses


def score_pieces(uses: Mapping[str, float]) -> dict[str, float]:
    """Log probabilities, in order of id. A byte is its own id, and the other pieces follow, the most used first."""
    longer = sorted((piece for piece in uses if len(piece) > 1), key=lambda piece: (-uses[piece], piece))
    total = sum(uses.values()) or 1
    return {piece: round(math.log(uses.get(piece, 0.5) / total), 4) for piece in CHARACTERS + longer}


def unigram(uses: Mapping[str, float]) -> models.Unigram:
    return models.Unigram(list(score_pieces(uses).items()))


# ---- The stock tokenizer ----


def normalizer(marks: Marks) -> normalizers.Normalizer:
    if marks.masked:  # so that a word alone has the tokens that it has in a sentence
        at_start = [normalizers.Prepend(" "), normalizers.Replace(Regex(rf"(?<![\s\S]) (?={CLOSER})"), "")]
        return normalizers.Sequence([*at_start, normalizers.Replace(Regex(rf"\n(?=[\s\S])(?!{CLOSER})"), "\n ")])
    steps: list[normalizers.Normalizer] = [normalizers.Replace(mark, mark + LITERAL) for mark in (MARK, JOIN)]
    steps += [mark_capital(capital, small) for capital, small in marks.cases.items()]
    return normalizers.Sequence(steps + mark_joins(marks.elides) if marks.joins else steps)


@cache
def mark_capital(capital: str, small: str) -> normalizers.Normalizer:
    """Anywhere before two small letters, or first in a word that is not in capitals."""
    is_first = rf"(?<!{LETTER}{capital})(?!\p{{M}}*\p{{Lu}}(?!{TWO_SMALL}))"
    return normalizers.Replace(Regex(f"{capital}(?:(?={TWO_SMALL})|{is_first})"), f"{MARK} {small}")


@cache
def mark_joins(elides: bool) -> list[normalizers.Normalizer]:
    no_ending = "" if elides else rf"(?<!\p{{L}}[{APOSTROPHES}])"
    no_space = rf"(?=\p{{L}})(?:(?<=[^ {IN_WORDS}\p{{N}}{DIVIDERS}]){no_ending}|(?=\p{{Lu}})(?<=\p{{Ll}}))"
    return [
        normalizers.Replace(Regex(no_space), f"{JOIN} "),
        normalizers.Prepend(f"{JOIN} "),  # since the library cannot replace an empty match at the start of a text
        normalizers.Replace(Regex(rf"{JOIN} (?!\p{{L}})"), ""),
    ]


def decoder(marks: Marks) -> decoders.Decoder:
    """It undoes the normalizer. A mark takes only the space after it, so the parts of a text decode apart."""
    if marks.masked:
        steps = [decoders.Replace("\n ", "\n"), decoders.Replace(Regex(r"(?<![\s\S]) "), "")]
    else:
        steps = [decoders.Replace(f"{MARK} {small}", capital) for capital, small in marks.cases.items()]
        steps.append(decoders.Replace(Regex(f"[{MARK}{JOIN}](?!{LITERAL}) ?"), ""))  # a word may not have come yet
        steps += [decoders.Replace(mark + LITERAL, mark) for mark in (MARK, JOIN)]
    return decoders.Sequence([decoders.ByteLevel(), *steps])


def assemble(model: models.Unigram, marks: Marks, special_tokens: Sequence[str]) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.decoder = normalizer(marks), decoder(marks)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(PATTERN), "isolated"), to_bytes])
    tokenizer.post_processor = processors.ByteLevel(add_prefix_space=True, trim_offsets=True)  # offsets omit spaces

    strip = dict(lstrip=marks.masked, rstrip=marks.masked)  # so that `a [MASK] b` is three tokens
    tokenizer.add_special_tokens([AddedToken(name, **strip, normalized=False) for name in special_tokens])
    if {"[CLS]", "[SEP]"} <= set(special_tokens):
        ids = [(name, tokenizer.token_to_id(name)) for name in ("[CLS]", "[SEP]")]
        around = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", ids)
        tokenizer.post_processor = processors.Sequence([tokenizer.post_processor, around])
    return tokenizer
