"""Held-out text that copies the training text, exactly or nearly.

A near copy may differ in its numbers, case, punctuation and spacing, in where its lines end, and in a few words. So the
training text's letters are cut into blocks, and a paragraph is a copy if such blocks cover most of its letters.
"""

import hashlib
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np
import regex

BLOCK = 24  # letters. A large text would have most runs of 16 by chance
COVERED = 0.6  # the least share of a near copy's letters that stand in such blocks
MOST = 0.5  # of a text's characters may be in copies
BATCH = 2_000_000  # held-out characters that are looked up in one pass over the training text
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # of the blocks' hash. Runs store these hashes, so it must stay

Hashes = Callable[[], Iterable[np.ndarray]]  # each call gives a training text's `fingerprints` anew


def batches(paragraphs: Iterable[str], most: int) -> Iterator[list[str]]:
    batch, size = [], 0
    for paragraph in paragraphs:
        batch.append(paragraph)
        size += len(paragraph) + BLOCK
        if size > most:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@cache
def letter_table() -> np.ndarray:
    """Whether each code point is a letter or an accent."""
    everything = np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    table = np.zeros(len(everything), bool)
    for run in regex.finditer(r"[\p{L}\p{M}]+", everything):
        table[run.start() : run.end()] = True
    return table


def letters_of(paragraphs: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The paragraphs' letters in lower case, with BLOCK zeros after each. And where each starts, and its length."""
    plain = [unicodedata.normalize("NFC", paragraph).lower() + "\0" * BLOCK for paragraph in paragraphs]
    codes = np.frombuffer("".join(plain).encode("utf-32-le"), "<u4")
    codes = codes[letter_table()[codes] | (codes == 0)]
    ends = np.flatnonzero(codes == 0)[::BLOCK]  # no paragraph has a NUL of its own
    starts = np.concatenate([[0], ends[:-1] + BLOCK])
    return codes, starts, ends - starts


def hash_blocks(codes: np.ndarray, places: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(places), np.uint64)
    for offset in range(BLOCK):
        hashes = (hashes + codes[places + offset]) * MULTIPLIER
    return hashes


def hash_whole(paragraphs: list[str]) -> np.ndarray:
    digests = [hashlib.blake2b(paragraph.strip().encode(), digest_size=8).digest() for paragraph in paragraphs]
    return np.frombuffer(b"".join(digests), "<u8")


def fingerprints(train: Iterable[str]) -> Iterator[np.ndarray]:
    """The hashes of the paragraphs, and of blocks that tile their letters. A short paragraph is one block."""
    for batch in batches(train, BATCH // 8):
        codes, starts, lengths = letters_of(batch)
        n_blocks = -(-lengths // BLOCK)
        numbers = np.arange(n_blocks.sum()) - np.repeat(n_blocks.cumsum() - n_blocks, n_blocks)  # in their paragraphs
        last_places = np.repeat(np.maximum(lengths - BLOCK, 0), n_blocks)  # the last block overlaps the one before
        yield hash_whole(batch)
        yield hash_blocks(codes, np.repeat(starts, n_blocks) + np.minimum(BLOCK * numbers, last_places))


def are_known(hashes: np.ndarray, trained_on: Hashes) -> np.ndarray:
    wanted, place = np.unique(hashes, return_inverse=True)
    known = np.zeros(len(wanted), bool)
    for some in trained_on():
        some = np.sort(some)  # which makes the search several times faster
        nearest = np.searchsorted(wanted[:-1], some)
        known[nearest[wanted[nearest] == some]] = True
    return known[place]


def are_copies(paragraphs: list[str], trained_on: Hashes) -> np.ndarray:
    codes, starts, lengths = letters_of(paragraphs)
    at_every_place = hash_blocks(codes, np.arange(len(codes) - BLOCK + 1))
    known = are_known(np.concatenate([hash_whole(paragraphs), at_every_place]), trained_on)
    is_exact, starts_block = known[: len(paragraphs)], known[len(paragraphs) :]

    # A block with zeros in it is a whole short paragraph, and counts only as such.
    is_whole = codes[BLOCK - 1 :] != 0
    is_whole[starts] = True
    is_covered = np.convolve(starts_block & is_whole, np.ones(BLOCK, bool)) & (codes != 0)
    covered = np.add.reduceat(is_covered, starts, dtype=int)
    digits = np.array([len(regex.findall(r"\d", paragraph)) for paragraph in paragraphs])
    return is_exact | ((covered >= COVERED * lengths) & (lengths > digits))  # in a row of figures, those are the text


def sizes_of_copies(paragraphs: Iterable[str], trained_on: Hashes) -> np.ndarray:
    """For each paragraph, its characters if it is a copy, and else 0."""
    sizes = [are_copies(batch, trained_on) * [len(line) + 1 for line in batch] for batch in batches(paragraphs, BATCH)]
    return np.concatenate(sizes)
