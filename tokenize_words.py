"""Fit a lossless tokenizer on the training paragraphs, and write every split as shards of token ids.

python tokenize_words.py --data=demo --tokenizer=word --out=shards/demo
"""

import io
import json
import math
import operator
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from itertools import chain, pairwise, product
from pathlib import Path
from typing import Any

import filelock
import regex
import tiktoken
import tiktoken.load
from tiktoken_ext.openai_public import r50k_pat_str

import build_dictionary
import cli
import corpus
import forests
import shards
from morph import CAPITAL, RESERVED, WORD, Morph, lower, shared_start

data = "wikitext"  # wikitext, demo, a file or a folder
paras = None  # use the first N training paragraphs; by default all
tokenizer = "word"  # word, bpe, bpe-trained, lex-v6, lex-v3, morph, morph-shuf, unigram or morfessor
language = "en"  # lex and morph: an ISO 639-1 code, which chooses the dictionary
source = ""  # of that dictionary, as in build_dictionary.py
dictionary = ""  # a forest file, in place of one from --source
vocab = 16000  # the most tokens, the separator and the 256 bytes included
out = ""  # a new folder for vocab.json and the shards

FORMAT = 1
MAX_VOCAB = 1_000_000
BYTES = [bytes([byte]) for byte in range(256)]
GPT2_REPO, GPT2_VOCAB = "openai-community/gpt2", 50257
# As GPT-2 splits text: a contraction; a word, a number or a run of punctuation, each with its leading space; or white
# space. Unlike there, combining marks stay in their word, and runs are cut at 64, which bounds the time to train a BPE.
PIECE = r"'(?:[sdmt]|ll|ve|re)(?![\p{L}\p{M}])| ?[\p{L}\p{M}]{1,64}| ?\p{N}{1,64}| ?[^\s\p{L}\p{M}\p{N}]{1,64}|\s"
PIECE_OR_INDENT = PIECE.removesuffix(r"\s") + r"\s{1,64}(?!\S)|\s"
LETTERS = r"[\p{L}\p{M}]{1,64}"
JOINED_LETTERS = r"[\p{L}\p{M}][\p{L}\p{M}\u200c\u200d]{0,63}"  # for a text whose words have zero-width joiners
SURROGATES = regex.compile(r"([\ud800-\udfff]+)")  # a str may hold them, though no file does
OPERATOR = regex.compile(r"<\p{L}.*>")  # the piece of an operator token; no piece of text mixes letters and punctuation

Forms = dict[str, list[int]]  # word -> its root's token, then its operators' tokens


class Spelling(dict[str, Sequence[int]]):
    """A word's tokens, or else its bytes, which are their own ids."""

    def __missing__(self, word: str) -> bytes:
        return word.encode("utf-8", "surrogatepass")


class Tokenizer:
    """Token i is `pieces[i]`. One more id, the last, is the separator: the newline that ends a paragraph."""

    erasers: Sequence[int] = ()  # the tokens that take away the space with which the next one starts

    def __init__(self, kind: str, pattern: str, pieces: list[bytes], forms: Forms | None = None) -> None:
        self.kind, self.pattern, self.pieces, self.forms = kind, pattern, pieces, forms or {}
        self._words = {tuple(ids): word.encode() for word, ids in self.forms.items()}
        self.operators = {i for ids in self._words for i in ids[1:]}
        self.separator, self.vocab_size = len(pieces), len(pieces) + 1
        self._bytes = [*pieces, b"\n"]
        self.tokens = [piece.decode(errors="replace") for piece in self._bytes]  # what from_vocab takes
        self.texts = self.tokens  # what each adds to a text, which for another's tokens is not how they are written

    @cached_property
    def _encode(self) -> Callable[[str], list[int]]:
        if self.kind in ("word", *LEX):
            whole = {word: [i] for i, word in enumerate(self.tokens[:-1]) if i >= 256}
            spell = Spelling(whole | self.forms).__getitem__
            split = regex.compile(self.pattern).findall
            return lambda text: list(chain.from_iterable(map(spell, split(text))))
        ranks = {piece: i for i, piece in enumerate(self.pieces)}
        bpe = tiktoken.Encoding(self.kind, pat_str=self.pattern, mergeable_ranks=ranks, special_tokens={})

        def encode(text: str) -> list[int]:
            ids = []
            for i, part in enumerate(SURROGATES.split(text)):  # tiktoken would replace them
                spelled = part.encode("utf-8", "surrogatepass")
                ids += [ranks[BYTES[byte]] for byte in spelled] if i % 2 else bpe.encode_ordinary(part)
            return ids

        return encode

    def encode(self, text: str) -> list[int]:
        """Never gives the separator, whatever the text says."""
        return self._encode(text)

    def encode_paragraph(self, paragraph: str) -> list[int]:
        return [*self.encode(paragraph), self.separator]

    def decode(self, ids: Iterable[int]) -> str:
        """Operators that make no word, as in a sample, are written out: `walk<noun.plural><adj.sup>`."""
        words: list[tuple[int, ...]] = []
        for i in ids:
            words.append((*words.pop(), i) if words and i in self.operators else (i,))
        spelled = b"".join([self._words.get(word) or b"".join([self._bytes[i] for i in word]) for word in words])
        try:
            return spelled.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:  # sampled ids can stop inside a character
            return spelled.decode(errors="replace")

    def to_json(self) -> dict[str, Any]:
        """A piece is stored as Latin-1, a character a byte, because it need not be whole UTF-8."""
        pieces = [piece.decode("latin-1") for piece in self.pieces]
        stored = {"format": FORMAT, "kind": self.kind, "pattern": self.pattern, "pieces": pieces}
        return stored | {"forms": self.forms} if self.forms else stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Tokenizer":
        if "tokens" in stored:
            return Outside(**{key: value for key, value in stored.items() if key != "format"})
        pieces = [piece.encode("latin-1") for piece in stored["pieces"]]
        if "morph" in stored:
            return MorphTokenizer(stored["kind"], stored["pattern"], pieces, Morph.from_json(stored["morph"]))
        if "segments" in stored:
            return Segmenting(stored["pattern"], pieces, stored["segments"])
        return cls(stored["kind"], stored["pattern"], pieces, stored.get("forms"))


class MorphTokenizer(Tokenizer):
    """A BPE over text whose words are lemmas and operators. Each operator is a token."""

    def __init__(self, kind: str, pattern: str, pieces: list[bytes], morph: Morph) -> None:
        super().__init__(kind, pattern, pieces)
        self.morph = morph
        self.operators = set(range(self.separator - len(morph.operators), self.separator))
        self.erasers = [i for i, token in enumerate(self.tokens) if token.endswith(CAPITAL)]

    def encode(self, text: str) -> list[int]:
        return super().encode(self.morph.split(text))

    def decode(self, ids: Iterable[int]) -> str:
        return self.morph.join(super().decode(ids))

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"morph": self.morph.to_json()}


class Segmenting(Tokenizer):
    """A BPE whose tokens do not cross the borders of Morfessor's segments. `segments` has the cost of each, in nats."""

    def __init__(self, pattern: str, pieces: list[bytes], segments: dict[str, float]) -> None:
        super().__init__("morfessor", pattern, pieces)
        self.segments = segments
        self.borders = lru_cache(maxsize=1_000_000)(self.borders)  # type: ignore[method-assign]

    def borders(self, word: str) -> list[int]:
        """Of the cheapest way to make a word from segments."""
        best: list[tuple[float, list[int]]] = [(0.0, [])]  # for each start of the word: its cost, and its borders
        for end in range(1, len(word) + 1):
            ways = []
            for start in range(end):
                unknown = 20.0 + 3 * (end - start)  # dearer than any known segment
                ways.append((best[start][0] + self.segments.get(word[start:end], unknown), [*best[start][1], start]))
            best.append(min(ways))
        return best[-1][1][1:]

    def cut(self, text: str) -> list[str]:
        words = regex.finditer(JOINED_LETTERS, text)
        places = [word.start() + border for word in words for border in self.borders(lower(word[0]))]
        return [text[start:end] for start, end in pairwise([0, *places, len(text)])]

    def encode(self, text: str) -> list[int]:
        return list(chain.from_iterable(map(self._encode, self.cut(text))))

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"segments": self.segments}


@dataclass(eq=False)
class Outside(Tokenizer):
    """Someone else's tokenizer. It is trusted with nothing: each paragraph that is scored must decode back."""

    kind: str
    name: str  # for messages
    tokens: list[str]
    texts: list[str]
    separator: int
    document: str = ""  # a tokenizer.json. One that is written in Python cannot be stored, and has none

    def __post_init__(self) -> None:
        self.vocab_size, self.operators = len(self.tokens), set()

    @cached_property
    def inner(self) -> Any:
        return Document(self.document)

    @classmethod
    def wrap(cls, kind: str, name: str, inner: Any, separator: int | None = None) -> "Outside":
        """`inner` has encode, decode and tokens. The separator is its last token if that is a newline, or a new one."""
        with cli.blame(name):
            tokens = [t.decode(errors="replace") if isinstance(t, bytes) else t for t in inner.tokens]
            cli.require(all(isinstance(t, str) for t in tokens), f"{name}: `tokens` must be strings, in order of id")
            cli.require(len(tokens) <= MAX_VOCAB, f"{name} has more tokens than the limit of {MAX_VOCAB:,}")
            anchor = list(inner.encode("a"))  # a decoder may drop the space of a text's first token
        texts = list(tokens)
        for i in range(len(tokens)):
            with suppress(Exception):  # a part of a character need not decode alone
                texts[i] = inner.decode([*anchor, i]).removeprefix("a")
        if separator is None:
            if tokens[-1:] != ["\n"]:
                tokens, texts = [*tokens, "\n"], [*texts, "\n"]
            separator = len(tokens) - 1
        wrapped = cls(kind, name, tokens, texts, separator, inner.text if isinstance(inner, Document) else "")
        wrapped.inner = inner
        return wrapped

    def encode(self, text: str) -> list[int]:
        with cli.blame(self.name):
            ids = [operator.index(i) for i in self.inner.encode(text)]
        if self.separator in ids or not all(0 <= i < self.vocab_size for i in ids):
            raise cli.InputError(f"{self.name} gives an id outside its tokens, or the separator, for {text[:60]!r}")
        return ids

    def encode_paragraph(self, paragraph: str) -> list[int]:
        ids = self.encode(paragraph)
        if (back := self.decode(ids)) != paragraph:
            start = max(shared_start(back, paragraph) - 20, 0)
            lost = f"{paragraph[start : start + 60]!r} comes back as {back[start : start + 60]!r}"
            raise cli.InputError(f"{self.name} loses text, so its score would be no code length: {lost}")
        return [*ids, self.separator]

    def decode(self, ids: Iterable[int]) -> str:
        paragraphs: list[list[int]] = [[]]
        for i in ids:
            if i == self.separator:
                paragraphs.append([])
            else:
                paragraphs[-1].append(int(i))
        with cli.blame(self.name):
            return "\n".join(self.inner.decode(paragraph) for paragraph in paragraphs)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT} | {field.name: getattr(self, field.name) for field in fields(self)}


class Document:
    """A tokenizer.json, which adds nothing to a text, cuts nothing off, and takes a special token's name as text."""

    def __init__(self, text: str) -> None:
        import tokenizers

        self.text, self.backend = text, tokenizers.Tokenizer.from_str(text)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        size = max(self.backend.get_vocab().values()) + 1
        self.tokens = [self.backend.id_to_token(i) or "" for i in range(size)]

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)


def count_words(paragraphs: Iterable[str], pattern: str) -> Counter[str]:
    return Counter(chain.from_iterable(map(regex.compile(pattern).findall, paragraphs)))


def commonest(counts: Counter[str], size: int) -> list[bytes]:
    """A word seen once stays in bytes, so that even a small corpus teaches the model to spell."""
    words = [word.encode() for word, count in counts.most_common() if count >= 2 and not SURROGATES.search(word)]
    return (BYTES + [word for word in words if len(word) > 1])[:size]


def fit_words(paragraphs: Iterable[str], size: int, pattern: str) -> list[bytes]:
    return commonest(count_words(paragraphs, pattern), size)


def fit_lex(paragraphs: Iterable[str], size: int, pattern: str, forest: forests.Forest) -> tuple[list[bytes], Forms]:
    """Roots and operators compete for the vocabulary, each with the count of all the words that it is part of."""
    counts, parent, analyses = count_words(paragraphs, pattern), forest["parent"], []
    for form in parent:
        *between, root = forests.ancestors(form, parent)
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


def fit_gpt2(paragraphs: Iterable[str], size: int, pattern: str) -> list[bytes]:
    """GPT-2's first ranks. A merge comes after its parts, so any prefix of them is a BPE too."""
    cli.require(size < GPT2_VOCAB, f"GPT-2 has {GPT2_VOCAB:,} tokens; lower --vocab")
    advice = "use bpe-trained, which needs no download"
    merges, encoder = (str(corpus.download(name, advice, GPT2_REPO)) for name in ("merges.txt", "vocab.json"))
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(merges, encoder)
    return sorted(ranks, key=ranks.__getitem__)[:size]


def fit_bpe(paragraphs: Iterable[str], size: int, pattern: str) -> list[bytes]:
    import rustbpe

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator((SURROGATES.sub("", p) for p in paragraphs), size, pattern=pattern)
    ranked = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
    return list(dict.fromkeys(bytes(piece) for piece, _ in ranked))  # two merges can spell the same bytes


def fit_morph(
    kind: str, paragraphs: Iterable[str], size: int, pattern: str, forest: forests.Forest, seed: int
) -> Tokenizer:
    most_slots = min(MOST_OPERATORS, (size - len(BYTES)) // 4)
    morph = Morph.fit(paragraphs, forest, most_slots, shuffle_seed=seed if kind == "morph-shuf" else None)
    pattern = pattern.replace(r"[^\s", rf"[^{RESERVED}\s")  # an operator is no punctuation, so the merges pass it over
    capitals = [CAPITAL, f" {CAPITAL}"][: size - len(BYTES)]
    operators = [text.encode() for text in capitals + morph.operators]
    pieces = fit_bpe(map(morph.split, paragraphs), size - len(operators), pattern)
    return MorphTokenizer(kind, rf" {CAPITAL}|[{RESERVED}]|{pattern}", pieces + operators, morph)


def unigram_scores(paragraphs: Iterable[str], size: int, pattern: str) -> dict[str, float]:
    """Each piece's log probability. SentencePiece gets running text: from a list of words it misses common ones."""
    import sentencepiece

    pieces = chain.from_iterable(map(regex.compile(pattern).findall, paragraphs))
    words = [sys.intern(word[:64]) for word in pieces if word.isprintable()]
    cli.require(words, "the training text has no words for the unigram model")
    words = words[:: len(words) // 5_000_000 + 1]  # its memory grows with them
    options: dict[str, Any] = dict(normalization_rule_name="identity", character_coverage=1.0)  # the text as it is
    options |= dict(add_dummy_prefix=False, remove_extra_whitespaces=False, allow_whitespace_only_pieces=True)
    options |= dict(split_by_unicode_script=False, split_by_number=False)  # the pattern has made the cuts
    options |= dict(vocab_size=max(size, len(set("".join(words))) + 2), hard_vocab_limit=False, bos_id=-1, eos_id=-1)
    options |= dict(max_sentencepiece_length=32, num_threads=1, minloglevel=2)
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(words), model_writer=file, **options)
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    return {model.id_to_piece(i).replace("▁", " "): model.get_score(i) for i in range(1, len(model))}  # 0 is <unk>


def fit_unigram(paragraphs: Iterable[str], size: int, pattern: str) -> Tokenizer:
    """Kudo's unigram model, over the same pieces of text as the trained BPE. What it lacks is spelled in bytes."""
    from tokenizers import Regex, decoders, models, pre_tokenizers
    from tokenizers import Tokenizer as Backend

    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    scores = dict.fromkeys(sorted(as_bytes.alphabet()), -30.0)  # below any piece that was learned
    for piece, score in unigram_scores(paragraphs, size, pattern).items():  # the likeliest first
        scores[as_bytes.pre_tokenize_str(piece)[0][0]] = score
    backend = Backend(models.Unigram(list(scores.items())[:size]))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
    backend.decoder = decoders.ByteLevel()
    return Outside.wrap("unigram", "the unigram tokenizer", Document(backend.to_str()))


def fit_morfessor(paragraphs: Iterable[str], size: int, pattern: str) -> Tokenizer:
    """Morfessor Baseline on the training words, each counted by the logarithm of its count."""
    try:
        import morfessor
    except ImportError as error:
        raise cli.InputError("the morfessor tokenizer needs Morfessor; run pip install '.[morfessor]'") from error
    words = count_words(map(lower, paragraphs), WORD)
    cli.require(words, "the training text has no words for Morfessor")
    random.seed(0)
    model = morfessor.BaselineModel()
    model.load_data([(n, word[:64]) for word, n in words.items()], count_modifier=lambda n: round(math.log2(n + 1)))
    model.train_batch()
    counts = Counter(dict(model.get_constructions()))
    total = counts.total()
    segments = {segment: round(math.log(total / count), 4) for segment, count in sorted(counts.items())}
    cut = Segmenting(pattern, BYTES, segments).cut
    return Segmenting(pattern, fit_bpe(chain.from_iterable(map(cut, paragraphs)), size, pattern), segments)


MOST_OPERATORS = 300
PATTERNS = {"word": PIECE, "lex-v6": PIECE, "lex-v3": PIECE, "bpe": r50k_pat_str}  # the others take PIECE_OR_INDENT
PLAIN = {"word": fit_words, "bpe": fit_gpt2, "bpe-trained": fit_bpe}
CONTROLS = {"unigram": fit_unigram, "morfessor": fit_morfessor}
LEX = {"lex-v6": "v6", "lex-v3": "v3"}
FOREST_OF = LEX | {"morph": "v6", "morph-shuf": "v6"}  # the kinds that need a dictionary
KINDS = [*PLAIN, *FOREST_OF, *CONTROLS]


def check_size(vocab_size: int) -> None:
    cli.require(257 <= vocab_size <= MAX_VOCAB, f"--vocab must be from 257 (bytes and a separator) to {MAX_VOCAB:,}")


def check(kind: str, vocab_size: int) -> None:
    cli.require(kind in KINDS, f"unknown tokenizer {kind!r}; choose from {', '.join(KINDS)}")
    check_size(vocab_size)


def fit(
    kind: str, paragraphs: Iterable[str], vocab_size: int, dictionary: str | Path | forests.Forest = "", seed: int = 0
) -> Tokenizer:
    """A tokenizer of at most `vocab_size` tokens, for which decode(encode(text)) == text whatever the text.

    `dictionary` is a forest or its file, for the kinds that need one. `seed` is that of morph-shuf's shuffle.
    """
    check(kind, vocab_size)
    if isinstance(paragraphs, Iterator):  # they are read more than once
        paragraphs = list(paragraphs)
    size = vocab_size - 1  # the separator comes last
    pattern = PATTERNS.get(kind, PIECE_OR_INDENT)
    if any("\u200c" in paragraph or "\u200d" in paragraph for paragraph in paragraphs):
        pattern = pattern.replace(LETTERS, JOINED_LETTERS)
    if kind in PLAIN:
        return Tokenizer(kind, pattern, PLAIN[kind](paragraphs, size, pattern))
    if kind in CONTROLS:
        return CONTROLS[kind](paragraphs, size, pattern)
    forest = dictionary if isinstance(dictionary, dict) else build_dictionary.find(FOREST_OF[kind], str(dictionary))
    if kind in LEX:
        return Tokenizer(kind, pattern, *fit_lex(paragraphs, size, pattern, forest))
    return fit_morph(kind, paragraphs, size, pattern, forest, seed)


def write(folder: Path, splits: corpus.Splits, fitted: Tokenizer) -> None:
    with cli.new_folder(folder) as partial:
        (partial / "vocab.json").write_text(json.dumps(fitted.to_json()), encoding="utf-8")
        for split in "valid", "test", "train":  # the held-out text first, so that a lossy tokenizer is refused soon
            shards.write(partial, split, map(fitted.encode_paragraph, splits[split]), fitted.vocab_size)
        shards.seal(partial)


def cached(cache: Path, splits: corpus.Splits, kind: str, key: object, make: Callable[[], Tokenizer]) -> Path:
    """The folder of a corpus's shards, named by the text, by the tokenizers' code, and by a `key` for the rest."""
    code = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("tokenize_words.py", "morph.py")]
    folder = cache / f"{kind}-{cli.digest([key, code, corpus.hashes(splits)])[:16]}"
    if not folder.exists():
        with filelock.FileLock(cache / f".{folder.name}.lock"):  # of two runs that start together, one waits
            if not folder.exists():
                write(folder, splits, make())
    return folder


def read(folder: Path) -> Tokenizer:
    return Tokenizer.from_json(json.loads((folder / "vocab.json").read_text(encoding="utf-8")))


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    check(cfg.tokenizer, cfg.vocab)
    cli.require(cfg.out, "name a folder for the shards with --out=DIR")
    folder = Path(cfg.out)
    cli.require_empty(folder)
    splits, forest = corpus.load(cfg.data, cfg.paras, cfg.language), {}
    if cfg.tokenizer in FOREST_OF:
        with tempfile.TemporaryDirectory() as scratch:
            choice = cfg.dictionary, cfg.language, cfg.source, Path(scratch)
            forest = build_dictionary.choose(FOREST_OF[cfg.tokenizer], splits["train"], *choice)
        cli.hint(forests.report_coverage(forest, splits["train"], "the dictionary"))
    write(folder, splits, fit(cfg.tokenizer, splits["train"], cfg.vocab, forest))
    for split, text in splits.items():
        print(f"{split}: {text.paragraphs:,} paragraphs, {len(shards.Stream(folder, split)):,} {cfg.tokenizer} tokens")


if __name__ == "__main__":
    cli.run(main)
