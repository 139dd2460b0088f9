"""A plain compressor's score, to set beside a model's: PPMd on held-out text, after it has read the training text."""

from collections import deque

from lexicon.corpus import Splits, Text

SETTINGS = ("I", 6), ("I", 8), ("I", 12), ("I", 32), ("H", 32)  # variants and orders, for the validation split
CHOOSING_BYTES, MOST_BYTES = 1_000_000, 20_000_000  # of the training text that it reads for that, and for its score


def ending(text: Text, size: float) -> bytes:
    """The last whole paragraphs that fit in so many bytes."""
    lines: deque[bytes] = deque()
    for paragraph in text:
        lines.append(paragraph.encode() + b"\n")
        size -= len(lines[-1])
        while size < 0 and len(lines) > 1:
            size += len(lines.popleft())
    return b"".join(lines)


def bits_after(known: bytes, text: bytes, variant: str, order: int, megabytes: int = 512) -> int:
    """What `text` adds to the compressed size of `known`. PPMd goes on learning as it reads it."""
    import pyppmd

    compressor = pyppmd.PpmdCompressor(max_order=order, mem_size=megabytes << 20, variant=variant)
    compressor.compress(known)
    return 8 * len(compressor.compress(text) + compressor.flush())


def score(splits: Splits) -> float:
    """The test split's bits/char."""
    train, valid = ending(splits["train"], MOST_BYTES), ending(splits["valid"], CHOOSING_BYTES // 10)
    best = min(SETTINGS, key=lambda setting: bits_after(train[-CHOOSING_BYTES:], valid, *setting))
    return bits_after(train, ending(splits["test"], splits["test"].bytes), *best) / splits["test"].chars
