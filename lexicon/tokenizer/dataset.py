"""What a run trains on: a corpus as shards of token ids, which are made once and kept in a cache."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import filelock

from lexicon import corpus
from lexicon.corpus import leaks
from lexicon.files import SOURCES, digest_of, new_folder
from lexicon.forest.format import Forest, forest_digest
from lexicon.tokenizer import fitting, shards
from lexicon.tokenizer.tokens import Tokenizer

CODE = ["morph", "portable", "forest/format"]  # what decides the tokens
CODE += [f"tokenizer/{name}" for name in ("tokens", "fitting", "baselines", "cuts", "analysed")]
BATCH_CHARS = 100_000  # that are encoded at once


@dataclass(frozen=True)
class Data:
    splits: corpus.Splits
    forest: Forest  # empty if the arm needs none
    tokenizer: Tokenizer
    streams: dict[str, shards.Stream]
    tokens_sha256: str


def tokenize(kind: str, splits: corpus.Splits, vocab_size: int, forest: Forest, seed: int, cache: Path) -> Data:
    """With one of our kinds of tokenizer, fitted on the training split."""
    seed = seed if kind == "morph-shuf" else 0  # the other kinds serve every seed
    key = [vocab_size, forest_digest(forest) if kind in fitting.FOREST_OF else None, seed]
    make = partial(fitting.fit, kind, splits["train"], vocab_size, forest, seed)
    return cached(kind, key, make, splits, forest, cache)


def cached(
    kind: str, key: object, make: Callable[[], Tokenizer], splits: corpus.Splits, forest: Forest, cache: Path
) -> Data:
    """With the tokenizer that `make` gives. The shards are named by the text, our code, and `key` for the rest."""
    code = [SOURCES[module] for module in CODE]
    folder = cache / f"{kind}-{digest_of([key, code, corpus.hashes(splits)])[:16]}"
    if not folder.exists():
        with filelock.FileLock(cache / f".{folder.name}.lock"):  # of two runs that start together, one waits
            if not folder.exists():
                write(folder, splits, make())
    checksums = shards.verify(folder)
    del checksums["vocab.json"]
    streams = {split: shards.Stream(folder, split) for split in splits}
    return Data(splits, forest, read(folder), streams, digest_of(checksums))


def write(folder: Path, splits: corpus.Splits, fitted: Tokenizer, more_files: Mapping[str, bytes] = {}) -> None:
    with new_folder(folder) as partial:
        for name, content in more_files.items():
            (partial / name).write_bytes(content)
        (partial / "vocab.json").write_text(json.dumps(fitted.to_json()), encoding="utf-8")
        for split in "valid", "test", "train":  # the held-out text first, so that a lossy tokenizer is refused soon
            encoded = map(fitted.encode_paragraphs, leaks.batches(splits[split], BATCH_CHARS))
            shards.write(partial, split, chain.from_iterable(encoded), fitted.vocab_size)
        shards.seal(partial)


def read(folder: Path) -> Tokenizer:
    return Tokenizer.from_json(json.loads((folder / "vocab.json").read_text(encoding="utf-8")))
