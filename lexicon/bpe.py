"""Byte-level BPEs: one that is trained on a text, and GPT-2's."""

from bisect import bisect
from collections.abc import Iterable
from itertools import accumulate

import tiktoken
import tiktoken.load

from lexicon import cli
from lexicon.downloads import download
from lexicon.tokens import BYTES, SURROGATES, Tokenizer

GPT2_REPO, GPT2_REVISION = "openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"
GPT2_VOCAB = 50257


def fit_bpe(paragraphs: Iterable[str], size: int, pattern: str) -> list[bytes]:
    import rustbpe

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator((SURROGATES.sub("", p) for p in paragraphs), size, pattern=pattern)
    ranked = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
    return list(dict.fromkeys(bytes(piece) for piece, _ in ranked))  # two merges can spell the same bytes


def size_without_rare(bpe: Tokenizer, paragraphs: Iterable[str], fewest: int) -> int:
    """The vocabulary of a BPE that stops at the first merge that its text has under `fewest` times."""

    def is_rare(rank: int) -> bool:
        shorter = Tokenizer(bpe.kind, bpe.pattern, bpe.pieces[: rank + 1])
        with_it = (p for p in paragraphs if bpe.pieces[rank] in p.encode(errors="ignore"))
        return all(uses < fewest for uses in accumulate(shorter.encode(p).count(rank) for p in with_it))

    merges = range(len(BYTES), len(bpe.pieces))  # each is at most as common as the one before
    if not merges or not is_rare(merges[-1]):
        return bpe.vocab_size
    return len(BYTES) + bisect(merges, False, key=is_rare) + 1  # and the separator


def fit_gpt2(paragraphs: Iterable[str], size: int, pattern: str) -> list[bytes]:
    """GPT-2's first ranks. A merge comes after its parts, so any prefix of them is a BPE too."""
    cli.require(size < GPT2_VOCAB, f"GPT-2 has {GPT2_VOCAB:,} tokens; lower --vocab")
    advice = "use bpe-trained, which needs no download"
    merges, encoder = (
        str(download(name, advice, GPT2_REPO, revision=GPT2_REVISION)) for name in ("merges.txt", "vocab.json")
    )
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(merges, encoder)
    return sorted(ranks, key=ranks.__getitem__)[:size]
