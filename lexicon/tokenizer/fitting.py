"""Fit any of our tokenizers on training paragraphs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path

import regex
from tiktoken_ext.openai_public import r50k_pat_str

from lexicon import cli
from lexicon.forest.build import find_forest
from lexicon.forest.format import Forest, ancestors, count_words
from lexicon.morph import CAPITAL, RESERVED, Morph
from lexicon.portable import DIVIDERS, Cuts, learn_pieces, score_pieces, train_tokenizer
from lexicon.tokenizer.analysed import cuts_from
from lexicon.tokenizer.baselines import fit_bpe, fit_gpt2, fit_morfessor, fit_unigram
from lexicon.tokenizer.cuts import learn_cuts
from lexicon.tokenizer.tokens import (
    BYTES,
    JOINED_LETTERS,
    LEX,
    MAX_VOCAB,
    PORTABLE,
    SURROGATES,
    Forms,
    LemmaTokenizer,
    Portable,
    Tokenizer,
    bytes_of,
)

# As GPT-2 splits text: a contraction; a word, a number or a run of punctuation, each with its leading space; or white
# space. Unlike there, combining marks stay in their word, and runs are cut at 64, which bounds the time to train a BPE.
PIECE = r"'(?:[sdmt]|ll|ve|re)(?![\p{L}\p{M}])| ?[\p{L}\p{M}]{1,64}| ?\p{N}{1,64}| ?[^\s\p{L}\p{M}\p{N}]{1,64}|\s"
PIECE_OR_INDENT = PIECE.removesuffix(r"\s") + r"\s{1,64}(?!\S)|\s"
LETTERS = r"[\p{L}\p{M}]{1,64}"
OPERATOR = regex.compile(r"<\p{L}.*>")  # the piece of an operator token; no piece of text mixes letters and punctuation
MOST_OPERATORS = 300


def commonest(counts: Counter[str], size: int) -> list[bytes]:
    """A word seen once stays in bytes, so that even a small corpus teaches the model to spell."""
    words = [word.encode() for word, count in counts.most_common() if count >= 2 and not SURROGATES.search(word)]
    return (BYTES + [word for word in words if len(word) > 1])[:size]


def fit_words(paragraphs: Iterable[str], size: int, pattern: str) -> list[bytes]:
    return commonest(count_words(paragraphs, pattern), size)


def fit_lex(paragraphs: Iterable[str], size: int, pattern: str, forest: Forest) -> tuple[list[bytes], Forms]:
    """Roots and operators compete for the vocabulary, each with the count of all the words that it is part of."""
    counts, parent, analyses = count_words(paragraphs, pattern), forest["parent"], []
    for form in parent:
        *between, root = ancestors(form, parent)
        operators = [f"<{parent[word][0]}>" for word in reversed([form, *between])]
        if len(root) > 1 and all(map(OPERATOR.fullmatch, operators)):  # a letter alone is a byte's token
            for space, case in product(("", " "), (str.lower, str.capitalize, str.upper)):
                analyses.append((space + case(form), (space + case(root), *operators)))
    # `was` and `were` have one analysis, which can decode to only one of them: the rarer stays whole.
    owner = {parts: word for word, parts in sorted(analyses, key=lambda pair: (counts[pair[0]], pair))}
    split = {word: parts for parts, word in owner.items()}
    totals: Counter[str] = Counter()
    for word, count in counts.items():
        for part in split.get(word, [word]):
            totals[part] += count
    pieces = commonest(totals, size)
    index = {piece.decode(): i for i, piece in enumerate(pieces) if i >= 256}
    return pieces, {word: [index[p] for p in parts] for word, parts in split.items() if index.keys() >= set(parts)}


def fit_morph(kind: str, paragraphs: Iterable[str], size: int, pattern: str, forest: Forest, seed: int) -> Tokenizer:
    most_slots = min(MOST_OPERATORS, (size - len(BYTES)) // 4)
    shuffle_seed = seed if kind == "morph-shuf" else None
    morph = Morph.fit(paragraphs, forest, most_slots, shuffle_seed=shuffle_seed, rehearse=True)
    pattern = pattern.replace(r"[^\s", rf"[^{RESERVED}\s")  # an operator is no punctuation, so no piece has one
    capitals = [CAPITAL, f" {CAPITAL}"][: size - len(BYTES)]
    operators = [text.encode() for text in capitals + morph.operators]
    words = count_words((SURROGATES.sub("", morph.split(paragraph)) for paragraph in paragraphs), pattern)
    learned = score_pieces(learn_pieces(words, size - len(operators)))
    pieces, scores = [bytes_of(piece) for piece in learned], [*learned.values(), *[0.0] * len(operators)]
    return LemmaTokenizer(kind, rf" {CAPITAL}|[{RESERVED}]|{pattern}", pieces + operators, morph, scores)


def fit_portable(kind: str, paragraphs: Iterable[str], vocab_size: int, cuts: Cuts | None) -> Tokenizer:
    try:
        stock = train_tokenizer(paragraphs, vocab_size, cuts=cuts)
    except ValueError as error:
        raise cli.InputError(error) from error
    return Portable(kind, stock.to_str())


PATTERNS = {"word": PIECE, "lex-v6": PIECE, "lex-v3": PIECE, "bpe": r50k_pat_str}  # the others take PIECE_OR_INDENT
PLAIN = {"word": fit_words, "bpe": fit_gpt2, "bpe-trained": fit_bpe}
AS_GPT2 = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}{1,64}| ?\p{N}{1,64}| ?[^\s\p{L}\p{N}]{1,64}|\s{1,64}(?!\S)|\s"  # to train with
CONTROLS = {"unigram": fit_unigram, "morfessor": fit_morfessor}
FOREST_OF = LEX | {"morph": "v6", "morph-shuf": "v6", "portable-morph": "v6"}  # the kinds that need a dictionary
KINDS = list(dict.fromkeys([*PLAIN, *FOREST_OF, *CONTROLS, *PORTABLE, "gguf"]))


def check_size(vocab_size: int) -> None:
    cli.require(257 <= vocab_size <= MAX_VOCAB, f"--vocab must be from 257 (bytes and a separator) to {MAX_VOCAB:,}")


def check(kind: str, vocab_size: int) -> None:
    cli.require(kind in KINDS, f"unknown tokenizer {kind!r}; choose from {', '.join(KINDS)}")
    check_size(vocab_size)


def has_other_dividers(paragraphs: Iterable[str]) -> bool:
    """Whether a text parts its words as Tibetan does. Then each divider joins a word, as a space would."""
    start = "".join(islice(paragraphs, 1000))
    return sum(map(start.count, DIVIDERS)) > start.count(" ")


def fit(
    kind: str, paragraphs: Iterable[str], vocab_size: int, dictionary: str | Path | Forest = "", seed: int = 0
) -> Tokenizer:
    """A tokenizer of at most `vocab_size` tokens, for which decode(encode(text)) == text whatever the text.

    `dictionary` is a forest or its file, for the kinds that need one. `seed` is that of morph-shuf's shuffle.
    """
    check(kind, vocab_size)
    forest: Forest = {}
    if kind in FOREST_OF:
        forest = dictionary if isinstance(dictionary, dict) else find_forest(FOREST_OF[kind], str(dictionary))
    if kind in PORTABLE:
        cuts: dict[str, Cuts] = {"portable-cuts": learn_cuts, "portable-morph": partial(cuts_from, forest)}
        return fit_portable(kind, paragraphs, vocab_size, cuts.get(kind))
    if isinstance(paragraphs, Iterator):  # they are read more than once
        paragraphs = list(paragraphs)
    size = vocab_size - 1  # the separator comes last
    if kind == "gguf":  # llama.cpp cuts words as GPT-2 does, even at vowel signs
        return Tokenizer(kind, r50k_pat_str, fit_bpe(paragraphs, size, AS_GPT2))
    pattern = PATTERNS.get(kind, PIECE_OR_INDENT)
    if any("\u200c" in paragraph or "\u200d" in paragraph for paragraph in paragraphs):
        pattern = pattern.replace(LETTERS, JOINED_LETTERS)
    if kind != "bpe" and has_other_dividers(paragraphs):
        pattern = pattern.replace(r"| ?[\p{L}", rf"|[ {DIVIDERS}]?[\p{{L}}")
    if kind in PLAIN:
        return Tokenizer(kind, pattern, PLAIN[kind](paragraphs, size, pattern))
    if kind in CONTROLS:
        return CONTROLS[kind](paragraphs, size, pattern)
    if kind in LEX:
        return Tokenizer(kind, pattern, *fit_lex(paragraphs, size, pattern, forest))
    return fit_morph(kind, paragraphs, size, pattern, forest, seed)
