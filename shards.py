"""Token ids on disk, in the layout that modded-nanogpt reads: 256 little-endian int32, then uint16 tokens."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count, islice
from pathlib import Path

import numpy as np

from cli import InputError

MAGIC, VERSION, HEADER_BYTES = 20240520, 1, 1024
SHARD_TOKENS = 100_000_000
CHUNK = 1 << 20  # tokens held in memory while writing
CHECKSUMS = "sha256.json"


def write(folder: Path, split: str, paragraphs: Iterable[list[int]]) -> None:
    tokens = chain.from_iterable(paragraphs)
    for number, first in zip(count(), tokens):
        shard, size = chain([first], islice(tokens, SHARD_TOKENS - 1)), 0
        with open(folder / f"{split}_{number:06}.bin", "wb") as file:
            file.seek(HEADER_BYTES)
            while len(chunk := np.fromiter(islice(shard, CHUNK), dtype="<u2")):
                size += file.write(chunk.tobytes()) // 2
            file.seek(0)
            file.write(np.array([MAGIC, VERSION, size] + [0] * 253, dtype="<i4").tobytes())


def checksums(folder: Path) -> dict[str, str]:
    sums = {}
    for path in sorted([*folder.glob("*.bin"), *folder.glob("vocab.json")]):
        with open(path, "rb") as file:
            sums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return sums


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A place to write shards, which becomes `folder`, with their checksums, only once they are whole."""
    folder = folder.resolve()
    partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        (partial / CHECKSUMS).write_text(json.dumps(checksums(partial), indent=1), encoding="utf-8")
        try:
            partial.replace(folder)
        except OSError:
            if checksums(folder) != checksums(partial):  # else another run has just written the same
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def verify(folder: Path) -> None:
    try:
        expected, found = json.loads((folder / CHECKSUMS).read_text(encoding="utf-8")), checksums(folder)
        damaged = sorted(name for name, _ in expected.items() ^ found.items())
    except (OSError, ValueError, AttributeError, TypeError):
        damaged = [CHECKSUMS]
    if damaged:
        raise InputError(f"the shard file {folder / damaged[0]} is damaged; delete its folder, and it is made again")


class Stream:
    """The shards of a split as one sequence. They are mapped only while a slice is read, so memory stays flat."""

    def __init__(self, folder: Path, split: str) -> None:
        self.paths = sorted(folder.glob(f"{split}_*.bin"))
        self.offsets = np.cumsum([0] + [(path.stat().st_size - HEADER_BYTES) // 2 for path in self.paths]).tolist()

    def __len__(self) -> int:
        return self.offsets[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        parts = [
            np.memmap(path, dtype="<u2", mode="r", offset=HEADER_BYTES)[max(start - first, 0) : stop - first]
            for path, first, end in zip(self.paths, self.offsets, self.offsets[1:], strict=False)
            if first < stop and start < end
        ]
        return np.concatenate([np.empty(0, dtype=np.int64), *parts])
