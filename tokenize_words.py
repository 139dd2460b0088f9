"""Fit a lossless tokenizer on the training paragraphs, and write every split as uint16 shards.

python tokenize_words.py --data=demo --tokenizer=word --out=shards/demo
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import regex
import tiktoken
import tiktoken.load
from tiktoken_ext.openai_public import r50k_pat_str

import cli
import corpus
import shards

data = "wikitext"  # wikitext, demo, a file or a folder
paras = None  # use the first N training paragraphs; by default all
tokenizer = "word"  # word, bpe or bpe-trained
vocab = 16000  # the most tokens, the separator and the 256 bytes included
out = ""  # a new folder for vocab.json and the shards

FORMAT = 1
BYTES = [bytes([byte]) for byte in range(256)]
GPT2_REPO, GPT2_VOCAB = "openai-community/gpt2", 50257
# As GPT-2 splits text: a contraction; a word, a number or a run of punctuation, each with its leading space; or white
# space. Unlike there, combining marks stay in their word, and runs are cut at 64, which bounds the time to train a BPE.
PIECE = r"'(?:[sdmt]|ll|ve|re)(?![\p{L}\p{M}])| ?[\p{L}\p{M}]{1,64}| ?\p{N}{1,64}| ?[^\s\p{L}\p{M}\p{N}]{1,64}|\s"
PIECE_OR_INDENT = PIECE.removesuffix(r"\s") + r"\s{1,64}(?!\S)|\s"
SURROGATES = regex.compile(r"([\ud800-\udfff]+)")  # a str may hold them, though no file does


class Spelling(dict[str, Sequence[int]]):
    """A word's one token, or else its bytes, which are their own ids."""

    def __missing__(self, word: str) -> bytes:
        return word.encode("utf-8", "surrogatepass")


class Tokenizer:
    """Token i is `pieces[i]`. One more id, the last, is the separator: the newline that ends a paragraph."""

    def __init__(self, kind: str, pattern: str, pieces: list[bytes]) -> None:
        self.kind, self.pattern, self.pieces = kind, pattern, pieces
        self.separator, self.vocab_size = len(pieces), len(pieces) + 1
        self._bytes = [*pieces, b"\n"]
        self.tokens = [piece.decode(errors="replace") for piece in self._bytes]  # what from_vocab takes

    @cached_property
    def _encode(self) -> Callable[[str], list[int]]:
        if self.kind == "word":
            spell = Spelling({word: (i,) for i, word in enumerate(self.tokens[:-1]) if i >= 256}).__getitem__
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
        return [*self._encode(paragraph), self.separator]

    def decode(self, ids: Iterable[int]) -> str:
        spelled = b"".join([self._bytes[i] for i in ids])
        try:
            return spelled.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:  # sampled ids can stop inside a character
            return spelled.decode(errors="replace")

    def to_json(self) -> dict[str, Any]:
        """A piece is stored as Latin-1, a character a byte, because it need not be whole UTF-8."""
        pieces = [piece.decode("latin-1") for piece in self.pieces]
        return {"format": FORMAT, "kind": self.kind, "pattern": self.pattern, "pieces": pieces}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Tokenizer":
        return cls(stored["kind"], stored["pattern"], [piece.encode("latin-1") for piece in stored["pieces"]])


def fit_words(paragraphs: Iterable[str], size: int) -> list[bytes]:
    """A word seen once stays in bytes, so that even a small corpus teaches the model to spell."""
    counts = Counter(chain.from_iterable(map(regex.compile(PIECE).findall, paragraphs)))
    words = [word.encode() for word, count in counts.most_common() if count >= 2 and not SURROGATES.search(word)]
    return (BYTES + [word for word in words if len(word) > 1])[:size]


def fit_gpt2(paragraphs: Iterable[str], size: int) -> list[bytes]:
    """GPT-2's first ranks. A merge comes after its parts, so any prefix of them is a BPE too."""
    cli.require(size < GPT2_VOCAB, f"GPT-2 has {GPT2_VOCAB:,} tokens; lower --vocab")
    advice = "use bpe-trained, which needs no download"
    merges, encoder = (str(corpus.download(GPT2_REPO, name, advice)) for name in ("merges.txt", "vocab.json"))
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(merges, encoder)
    return sorted(ranks, key=ranks.__getitem__)[:size]


def fit_bpe(paragraphs: Iterable[str], size: int) -> list[bytes]:
    import rustbpe

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator((SURROGATES.sub("", p) for p in paragraphs), size, pattern=PIECE_OR_INDENT)
    ranked = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
    return list(dict.fromkeys(bytes(piece) for piece, _ in ranked))  # two merges can spell the same bytes


KINDS = {"word": (PIECE, fit_words), "bpe": (r50k_pat_str, fit_gpt2), "bpe-trained": (PIECE_OR_INDENT, fit_bpe)}


def check(kind: str, vocab_size: int) -> None:
    cli.require(kind in KINDS, f"unknown tokenizer {kind!r}; choose from {', '.join(KINDS)}")
    cli.require(
        257 <= vocab_size <= 65536, "--vocab must be from 257 (the bytes and a separator) to 65,536 (shards are uint16)"
    )


def fit(kind: str, paragraphs: Iterable[str], vocab_size: int) -> Tokenizer:
    """A tokenizer of at most `vocab_size` tokens, for which decode(encode(text)) == text whatever the text."""
    check(kind, vocab_size)
    pattern, fit_pieces = KINDS[kind]
    return Tokenizer(kind, pattern, fit_pieces(paragraphs, vocab_size - 1))


def write(folder: Path, splits: dict[str, corpus.Text], kind: str, vocab_size: int) -> None:
    with shards.new_folder(folder) as partial:
        fitted = fit(kind, splits["train"], vocab_size)
        (partial / "vocab.json").write_text(json.dumps(fitted.to_json()), encoding="utf-8")
        for split, text in splits.items():
            shards.write(partial, split, map(fitted.encode_paragraph, text))


def cached(
    cache: Path, splits: dict[str, corpus.Text], kind: str, vocab_size: int
) -> tuple[Tokenizer, dict[str, shards.Stream]]:
    """The tokenizer and the token streams of a corpus, from a folder that is named by all that they depend on."""
    key = [FORMAT, kind, KINDS[kind][0], vocab_size, [text.sha256 for text in splits.values()]]
    folder = cache / f"{kind}-{cli.digest(key)[:16]}"
    if not folder.exists():
        write(folder, splits, kind, vocab_size)
    shards.verify(folder)
    stored = json.loads((folder / "vocab.json").read_text(encoding="utf-8"))
    return Tokenizer.from_json(stored), {split: shards.Stream(folder, split) for split in splits}


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    check(cfg.tokenizer, cfg.vocab)
    cli.require(cfg.out, "name a folder for the shards with --out=DIR")
    folder = Path(cfg.out)
    cli.require(not folder.exists() or not any(folder.iterdir()), f"{folder} is not empty; choose another --out")
    splits = corpus.load(cfg.data, cfg.paras)
    write(folder, splits, cfg.tokenizer, cfg.vocab)
    for split, text in splits.items():
        print(f"{split}: {text.paragraphs:,} paragraphs, {len(shards.Stream(folder, split)):,} {cfg.tokenizer} tokens")


if __name__ == "__main__":
    cli.run(main)
