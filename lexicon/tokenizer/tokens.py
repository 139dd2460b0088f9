"""The tokenizers: text <-> ids with nothing lost, and their stored form. fitting.py makes them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Any

import regex
import tiktoken
import tokenizers

from lexicon import cli
from lexicon.morph import CAPITAL, Morph, lower, shared_start
from lexicon.portable import CHARACTERS, JOIN, MARK, as_bytes

FORMAT = 1
MAX_VOCAB = 1_000_000
BYTES = [bytes([byte]) for byte in range(256)]
BYTE_OF = {character: byte for byte, character in enumerate(CHARACTERS)}

LEX = {"lex-v6": "v6", "lex-v3": "v3"}  # the kinds whose words have operators, and their forests
PORTABLE = "portable", "portable-cuts", "portable-morph"
JOINED_LETTERS = r"[\p{L}\p{M}][\p{L}\p{M}\u200c\u200d]{0,63}"  # for a text whose words have zero-width joiners
SURROGATES = regex.compile(r"([\ud800-\udfff]+)")  # a str may hold them, though no file does

Encoder = Callable[[str], list[int]]
Forms = dict[str, list[int]]  # word -> its root's token, then its operators' tokens


def bytes_of(token: str) -> bytes:
    """A token of a byte-level tokenizer.json. One that was added to the file is plain text."""
    return bytes(map(BYTE_OF.__getitem__, token)) if BYTE_OF.keys() >= set(token) else token.encode()


def by_merges(pattern: str, pieces: Sequence[bytes]) -> Encoder:
    ranks = {piece: i for i, piece in enumerate(pieces)}
    return tiktoken.Encoding("bpe", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}).encode_ordinary


def by_viterbi(pattern: str, pieces: Sequence[bytes], scores: Sequence[float]) -> Encoder:
    written = [piece.decode("latin-1").translate(CHARACTERS) for piece in pieces]
    model = tokenizers.models.Unigram(list(zip(written, scores, strict=True)))

    @lru_cache(maxsize=200_000)
    def encode_word(word: str) -> list[int]:
        return [token.id for token in model.tokenize(as_bytes(word))]

    split = regex.compile(pattern).findall
    return lambda text: list(chain.from_iterable(map(encode_word, split(text))))


class WordsOrBytes(dict[str, Sequence[int]]):
    """A word's tokens, or else its bytes, which are their own ids."""

    def __missing__(self, word: str) -> bytes:
        return word.encode("utf-8", "surrogatepass")


class Tokenizer:
    """Token i is `pieces[i]`. One more id, the last, is the separator: the newline that ends a paragraph."""

    morph: Morph | None = None  # that writes its words as lemmas and operators
    erasers: Sequence[int] = ()  # the tokens that take away the space with which the next one starts
    scores: Sequence[float] = ()  # of the pieces, if the likeliest are chosen. Else they are merged in order of id

    def __init__(self, kind: str, pattern: str, pieces: list[bytes], forms: Forms | None = None) -> None:
        self.kind, self.pattern, self.pieces, self.forms = kind, pattern, pieces, forms or {}
        self._words = {tuple(ids): word.encode() for word, ids in self.forms.items()}
        self.operators = {i for ids in self._words for i in ids[1:]}
        self.separator, self.vocab_size = len(pieces), len(pieces) + 1
        self.spellings = [*pieces, b"\n"]  # the bytes of each id
        self.tokens = [piece.decode(errors="replace") for piece in self.spellings]  # what from_vocab takes
        self.texts = self.tokens  # what each adds to a text, which for another's tokens is not how they are written

    @cached_property
    def _encode(self) -> Encoder:
        if self.kind in ("word", *LEX):
            whole = {word: [i] for i, word in enumerate(self.tokens[:-1]) if i >= 256}
            spell = WordsOrBytes(whole | self.forms).__getitem__
            split = regex.compile(self.pattern).findall
            return lambda text: list(chain.from_iterable(map(spell, split(text))))
        ranks = {piece: i for i, piece in enumerate(self.pieces)}
        pattern, pieces = self.pattern, self.pieces
        encode_valid = by_viterbi(pattern, pieces, self.scores) if self.scores else by_merges(pattern, pieces)

        def encode(text: str) -> list[int]:
            ids = []
            for i, part in enumerate(SURROGATES.split(text)):  # which neither library takes
                spelled = part.encode("utf-8", "surrogatepass")
                ids += [ranks[BYTES[byte]] for byte in spelled] if i % 2 else encode_valid(part)
            return ids

        return encode

    def encode(self, text: str) -> list[int]:
        """Never gives the separator, whatever the text says."""
        return self._encode(text)

    def encode_paragraph(self, paragraph: str) -> list[int]:
        return [*self.encode(paragraph), self.separator]

    def encode_paragraphs(self, paragraphs: Sequence[str]) -> list[list[int]]:
        return list(map(self.encode_paragraph, paragraphs))

    def decode(self, ids: Iterable[int]) -> str:
        """Operators that make no word, as in a sample, are written out: `walk<noun.plural><adj.sup>`."""
        words: list[tuple[int, ...]] = []
        for i in ids:
            words.append((*words.pop(), i) if words and i in self.operators else (i,))
        spelled = b"".join([self._words.get(word) or b"".join([self.spellings[i] for i in word]) for word in words])
        try:
            return spelled.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:  # sampled ids can stop inside a character
            return spelled.decode(errors="replace")

    def to_json(self) -> dict[str, Any]:
        """A piece is stored as Latin-1, a character a byte, because it need not be whole UTF-8."""
        pieces = [piece.decode("latin-1") for piece in self.pieces]
        stored = {"format": FORMAT, "kind": self.kind, "pattern": self.pattern, "pieces": pieces}
        return stored | {"forms": self.forms} if self.forms else stored

    def __reduce__(self) -> tuple:
        return Tokenizer.from_json, (self.to_json(),)  # without the encoder and its caches, which change with use

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Tokenizer":
        if stored["kind"] in PORTABLE:
            return Portable(stored["kind"], stored["document"])
        if "tokens" in stored:
            return Outside(**{key: value for key, value in stored.items() if key != "format"})
        pieces = [piece.encode("latin-1") for piece in stored["pieces"]]
        if "morph" in stored:
            morph = Morph.from_json(stored["morph"])
            return LemmaTokenizer(stored["kind"], stored["pattern"], pieces, morph, stored.get("scores", ()))
        if "segments" in stored:
            return Segmenting(stored["pattern"], pieces, stored["segments"])
        return cls(stored["kind"], stored["pattern"], pieces, stored.get("forms"))


class LemmaTokenizer(Tokenizer):
    """Pieces of text whose words are lemmas and operators. Each operator is a token. 0.2.0 stored no scores."""

    morph: Morph

    def __init__(self, kind: str, pattern: str, pieces: list[bytes], morph: Morph, scores: Sequence[float]) -> None:
        super().__init__(kind, pattern, pieces)
        self.morph, self.scores = morph, scores
        self.operators = set(range(self.separator - len(morph.operators), self.separator))
        self.erasers = [i for i, token in enumerate(self.tokens) if token.endswith(CAPITAL)]

    def encode(self, text: str) -> list[int]:
        return super().encode(self.morph.split(text))

    def decode(self, ids: Iterable[int]) -> str:
        return self.morph.join(super().decode(ids))

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"morph": self.morph.to_json()} | ({"scores": self.scores} if self.scores else {})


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


class Portable(Tokenizer):
    """A tokenizer.json from portable.py, and our separator. The library encodes and decodes, as it does for a user."""

    def __init__(self, kind: str, document: str) -> None:
        self.stock = Document(document)
        super().__init__(kind, "", list(map(bytes_of, self.stock.tokens)))
        self.erasers = [i for i, token in enumerate(self.tokens) if token.endswith((MARK, JOIN))]

    def encode(self, text: str) -> list[int]:
        return self.stock.encode(text)

    def encode_paragraphs(self, paragraphs: Sequence[str]) -> list[list[int]]:
        return [[*ids, self.separator] for ids in self.stock.encode_all(paragraphs)]

    def decode(self, ids: Iterable[int]) -> str:
        return self.stock.decode([ord("\n") if i == self.separator else int(i) for i in ids])

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "kind": self.kind, "document": self.stock.text}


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
        self.spellings = [text.encode(errors="replace") for text in self.texts]
        for i in (i for i, text in enumerate(self.texts) if "\ufffd" in text):
            self.spellings[i] = b"\xff%d\xff" % i  # its bytes are not known, so it agrees only with itself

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

    def __reduce__(self) -> tuple:
        return Tokenizer.from_json, (self.to_json(),), None if self.document else {"inner": self.inner}


class Document:
    """A tokenizer.json, which adds nothing to a text, cuts nothing off, and takes a special token's name as text."""

    def __init__(self, text: str) -> None:
        self.text, self.backend = text, tokenizers.Tokenizer.from_str(text)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        size = max(self.backend.get_vocab().values()) + 1
        self.tokens = [self.backend.id_to_token(i) or "" for i in range(size)]

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """On every core."""
        return [encoded.ids for encoded in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)
