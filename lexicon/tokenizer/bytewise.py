"""The portable tokenizer in a form that `tokenizers` 1.0 loads.

That version lets only a BPE turn text into bytes after the text is split into words. So here the normalizer does it
first, and the pattern finds the same words among the bytes. transformers.js has no such normalizer, and so no one file
serves both.
"""

import json
from collections import defaultdict
from functools import cache, lru_cache
from itertools import groupby
from operator import itemgetter

import regex
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from lexicon.portable import CHARACTERS, MARK, as_bytes
from lexicon.tokenizer.hf import all_characters

CLASS = r"\[.*?\]|\\p\{\w\}|\\[sS]"  # each way in which our patterns name a class of characters
LATER_BYTES = "".join(CHARACTERS[0x80:0xC0])  # of a character in UTF-8


def for_tokenizers_1(tokenizer: Tokenizer) -> Tokenizer:
    """A copy of a portable tokenizer that gives the same ids, and whose file version 1.0 loads too."""
    document = json.loads(tokenizer.to_str())
    *splits, last = (document["pre_tokenizer"] or {}).get("pretokenizers") or [{}]
    patterns = [split.get("pattern", {}).get("Regex", "") for split in splits]
    if last.get("type") != "ByteLevel" or not patterns or not all(MARK in pattern for pattern in patterns):
        raise ValueError("for_tokenizers_1 takes a portable tokenizer, as train_tokenizer made it")
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.normalizer = normalizers.Sequence([*copy.normalizer, normalizers.ByteLevel()])
    behaviours = [split["behavior"].lower() for split in splits]
    steps = [
        pre_tokenizers.Split(Regex(over_bytes(pattern)), how) for pattern, how in zip(patterns, behaviours, strict=True)
    ]
    copy.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return copy


@cache
def over_bytes(pattern: str) -> str:
    def rewrite(match: regex.Match[str]) -> str:
        if match["literal"]:
            return as_bytes(match[0])
        if not match["behind"]:
            return one_of(match[0])
        by_length = groupby(members(match["behind"]), len)  # a look behind must have one length
        return f"(?:{'|'.join(f'(?<={any_of(tuple(strings))})' for _, strings in by_length)})"

    return regex.sub(rf"\(\?<=(?P<behind>.*?)\)|{CLASS}|(?P<literal> |[^\x00-\x7f])", rewrite, pattern)


@cache
def one_of(character_class: str) -> str:
    return any_of(tuple(members(character_class)))


def members(character_class: str) -> list[str]:
    """The bytes of each character that the library takes for one of the class. Engines differ in their Unicode."""
    without_others = decoders.Replace(Regex(f"[^{character_class}]+"), "")  # a decoder keeps no offsets, so it is fast
    written = as_bytes(without_others.decode([all_characters()]))
    return regex.findall(f".[{LATER_BYTES}]*", written)


@lru_cache(maxsize=16)  # most first bytes have the same continuations as the one before
def any_of(strings: tuple[str, ...]) -> str:
    """A pattern for these strings, which are in order. First bytes that have the same continuations share a class."""
    firsts_of: dict[str, str] = defaultdict(str)
    for first, group in groupby(strings, itemgetter(0)):
        rests = tuple([string[1:] for string in group])
        firsts_of[any_of(rests) if rests[0] else ""] += "\\" + first if first in "\\[]^&~-" else first
    return f"(?:{'|'.join(f'[{firsts}]{rest}' for rest, firsts in firsts_of.items())})"
