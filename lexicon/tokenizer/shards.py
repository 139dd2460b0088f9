"""Token ids on disk, in the layout that modded-nanogpt reads: 256 little-endian int32, then uint16 tokens.

A vocabulary too large for that gets uint32 tokens, under the header that llm.c gives them.
"""

import hashlib
import json
from collections.abc import Iterable
from itertools import chain, count, islice
from pathlib import Path

import numpy as np

from lexicon.cli import InputError

HEADER_BYTES = 1024
HEADERS = {"<u2": [20240520, 1], "<u4": [20240801, 7]}  # the tokens' type -> the magic number and the version
SHARD_TOKENS = 100_000_000
CHUNK = 1 << 20  # tokens held in memory while writing
CHECKSUMS = "sha256.json"


def write(folder: Path, split: str, paragraphs: Iterable[list[int]], vocab_size: int) -> None:
    dtype = "<u2" if vocab_size <= 2**16 else "<u4"
    tokens = chain.from_iterable(paragraphs)
    for number, first in zip(count(), tokens):
        shard, size = chain([first], islice(tokens, SHARD_TOKENS - 1)), 0
        with open(folder / f"{split}_{number:06}.bin", "wb") as file:
            file.seek(HEADER_BYTES)
            while len(chunk := np.fromiter(islice(shard, CHUNK), dtype=dtype)):
                file.write(chunk.tobytes())
                size += len(chunk)
            file.seek(0)
            file.write(np.array([*HEADERS[dtype], size] + [0] * 253, dtype="<i4").tobytes())


def checksums(folder: Path) -> dict[str, str]:
    sums = {}
    for path in sorted([*folder.glob("*.bin"), *folder.glob("vocab.json")]):
        with open(path, "rb") as file:
            sums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return sums


def seal(folder: Path) -> None:
    (folder / CHECKSUMS).write_text(json.dumps(checksums(folder), indent=1), encoding="utf-8")


def verify(folder: Path) -> dict[str, str]:
    """The checksums of a folder's files, if they are those that it was sealed with."""
    try:
        expected, found = json.loads((folder / CHECKSUMS).read_text(encoding="utf-8")), checksums(folder)
        damaged = sorted(name for name, _ in expected.items() ^ found.items())
    except (OSError, ValueError, AttributeError, TypeError):
        damaged = [CHECKSUMS]
    if damaged:
        raise InputError(f"the shard file {folder / damaged[0]} is damaged; delete its folder, and it is made again")
    return found


class Stream:
    """The shards of a split as one sequence. Only the slice that is asked for is read, so memory stays flat."""

    def __init__(self, folder: Path, split: str) -> None:
        self.paths = sorted(folder.glob(f"{split}_*.bin"))
        headers = [np.fromfile(path, "<i4", 3).tolist() for path in self.paths]
        self.dtype = "<u2" if headers[0][:2] == HEADERS["<u2"] else "<u4"
        self.offsets = np.cumsum([0] + [size for _, _, size in headers]).tolist()

    def __len__(self) -> int:
        return self.offsets[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        parts = [np.empty(0, dtype=np.int64)]
        for path, first, end in zip(self.paths, self.offsets, self.offsets[1:], strict=False):
            low, high = max(start, first), min(stop, end)
            if low < high:
                offset = HEADER_BYTES + (low - first) * np.dtype(self.dtype).itemsize
                parts.append(np.fromfile(path, self.dtype, count=high - low, offset=offset))
        return np.concatenate(parts)


Tokens = Stream | np.ndarray
