"""Our tokenizers as the files that Hugging Face's libraries load, and back."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import regex
import tiktoken

from lexicon import cli
from lexicon.files import SOURCES
from lexicon.morph import Morph
from lexicon.portable import CHARACTERS, JOIN, MARK
from lexicon.tokenizer.tokens import (
    BYTES,
    LEX,
    Document,
    LemmaTokenizer,
    Outside,
    Portable,
    Segmenting,
    Tokenizer,
    bytes_of,
)

Json = dict[str, Any]

PAD = "<|pad\uffff|>"  # in the place of byte 255, which UTF-8 never uses. Nor does any text have U+FFFF
# GPT2Tokenizer and its kin keep a file's vocabulary but put their own pattern in place of ours, and so give other ids.
# The tokenizers library skips this line among the merges, and those classes stop at it.
USE_AUTO_TOKENIZER = "#version:load-this-folder-with-AutoTokenizer instead"
NEWLINE, BORDER = f"{MARK}\ue001", f"{MARK}\ue002"  # a portable tokenizer's normalizer never writes these

MORPH_CODE = {"morph.py": "morph", "tokenization_morph.py": "interop/tokenization_morph"}  # in the export -> ours
MORPH_CODE["custom_generate/generate.py"] = "interop/generate_morph"
# A loader that skipped that code would take raw text for split text. It stops at this tokenizer.json, and quotes it.
TRUST = "load-this-folder-with-AutoTokenizer-and trust_remote_code=True"
GUARD = {"version": TRUST, "added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": [TRUST]}}


def last_merge(piece: bytes, ranks: Mapping[bytes, int]) -> list[bytes]:
    """The parts that tiktoken has when one merge is left. No merge crossed the piece's ends, so its context is moot."""
    parts = [BYTES[byte] for byte in piece]
    while len(parts) > 2:
        known = [(ranks[pair], i) for i in range(len(parts) - 1) if (pair := parts[i] + parts[i + 1]) in ranks]
        if not known:
            break
        _, i = min(known)
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return parts


@cache
def all_characters() -> str:
    return "".join(map(chr, [*range(0xD800), *range(0xE000, sys.maxunicode + 1)]))


def spell_out(category: str, tokenizer: Tokenizer) -> str:
    """A class such as \\p{L} as the ranges that our tokenizer takes it for: engines differ in their Unicode version."""
    if tokenizer.kind == "word" or tokenizer.scores:
        members = "".join(regex.findall(category, all_characters()))
    else:  # tiktoken drops the text that its pattern does not match
        ranks = {byte: i for i, byte in enumerate(BYTES)}
        probe = tiktoken.Encoding("probe", pat_str=category + "+", mergeable_ranks=ranks, special_tokens={})
        members = probe.decode(probe.encode_ordinary(all_characters()))
    runs = ([char for _, char in run] for _, run in groupby(enumerate(members), lambda pair: ord(pair[1]) - pair[0]))
    return f"[{''.join(f'{run[0]}-{run[-1]}' for run in runs)}]"


def written(piece: bytes) -> str:
    return PAD if piece == BYTES[255] else piece.decode("latin-1").translate(CHARACTERS)


def merges_of(tokenizer: Tokenizer) -> list[str]:
    ranks = {piece: i for i, piece in enumerate(tokenizer.pieces)}
    splits = [last_merge(piece, ranks) for piece in ranks]
    return [" ".join(map(written, parts)) for parts in splits if len(parts) == 2 and BYTES[255] not in parts]


def model_json(tokenizer: Tokenizer) -> Json:
    """A unigram model, or a BPE that takes a piece whole if it can. With no merges, that is words over bytes."""
    if tokenizer.scores:
        return {"type": "Unigram", "vocab": list(zip(map(written, tokenizer.pieces), tokenizer.scores, strict=True))}
    ranks = {piece: i for i, piece in enumerate(tokenizer.pieces)}
    merges = [] if tokenizer.kind == "word" else merges_of(tokenizer)
    return {
        "type": "BPE",
        "ignore_merges": True,
        "vocab": {written(piece): i for piece, i in ranks.items()},
        "merges": merges if tokenizer.kind == "bpe" else [USE_AUTO_TOKENIZER, *merges],
    }


def tokenizer_json(tokenizer: Tokenizer) -> Json:
    pattern, pad = tokenizer.pattern, tokenizer.pieces.index(BYTES[255])
    for category in set(regex.findall(r"\\p\{\w+\}", pattern)):
        pattern = pattern.replace(category, spell_out(category, tokenizer))
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [added(pad, PAD, special=True), added(tokenizer.separator, "\n")],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": model_json(tokenizer),
    }


def portable_json(tokenizer: Portable) -> Json:
    """The file that gave the run its ids, with the separator and the padding of every export."""
    document = json.loads(tokenizer.stock.text)
    document["model"]["vocab"][255][0] = PAD
    document["model"]["merges"] = [USE_AUTO_TOKENIZER]  # which a unigram model ignores
    document["normalizer"]["normalizers"] += [
        replacing(
            f"\n{JOIN} ", f"\n{JOIN}{BORDER} "
        ),  # that mark has the newline's offsets, so it stays out of its word
        replacing("\n", NEWLINE),  # or the separator's offsets would be trimmed away, as those of a space are
    ]
    border = {"type": "Split", "pattern": {"Regex": BORDER}, "behavior": "Removed", "invert": False}
    document["pre_tokenizer"]["pretokenizers"].insert(0, border)
    from_bytes, *others = document["decoder"]["decoders"]
    as_byte = replacing("\n", written(b"\n"))  # or transformers.js would decode the separator as byte 0
    document["decoder"]["decoders"] = [as_byte, from_bytes, replacing(NEWLINE, "\n"), *others]
    newline = added(tokenizer.separator, "\n") | {"normalized": True}
    return document | {"added_tokens": [added(255, PAD, special=True), newline]}


def replacing(text: str, by: str) -> Json:
    return {"type": "Replace", "pattern": {"String": text}, "content": by}


def added(number: int, content: str, special: bool = False) -> Json:
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": number, "content": content, "special": special, **plain}


def as_files(documents: Mapping[str, Json]) -> dict[str, bytes]:
    return {name: json.dumps(value, indent=1, ensure_ascii=False).encode() for name, value in documents.items()}


def tokenizer_files(tokenizer: Tokenizer, context: int | None = None) -> dict[str, bytes]:
    reason = "it gives one word several tokens that do not spell it, which no model of the tokenizers library can do"
    cli.require(tokenizer.kind not in LEX, f"the {tokenizer.kind} tokenizer cannot be exported: {reason}")
    cli.require(not isinstance(tokenizer, Outside | Segmenting), f"the {tokenizer.kind} tokenizer cannot be exported")
    config: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": context}
    config |= {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
    config |= {"bos_token": "\n", "eos_token": "\n", "pad_token": PAD}
    if not isinstance(tokenizer, LemmaTokenizer):
        document = portable_json(tokenizer) if isinstance(tokenizer, Portable) else tokenizer_json(tokenizer)
        return as_files({"tokenizer.json": document, "tokenizer_config.json": config})

    config["tokenizer_class"] = "MorphTokenizer"
    config["auto_map"] = {"AutoTokenizer": ["tokenization_morph.MorphTokenizer", None]}
    stored = {"morph": tokenizer.morph.to_json(), "bpe": tokenizer_json(tokenizer)}
    sources = {name: SOURCES[module] for name, module in MORPH_CODE.items()}
    code = {name: text.replace("from lexicon.morph", "from .morph").encode() for name, text in sources.items()}
    return code | as_files({"morph_tokenizer.json": stored, "tokenizer.json": GUARD, "tokenizer_config.json": config})


class Exported(Tokenizer):
    """The tokenizer.json of an export, whose separator is one of its tokens."""

    def __init__(self, document: str, morph: Morph | None = None) -> None:
        self.stock, self.morph = Document(document), morph
        separator = self.stock.backend.get_vocab().get("\n", -1)
        cli.require(separator >= 0 and PAD in self.stock.tokens, "the tokenizer is not one that export.py wrote")
        pieces = [BYTES[255] if token == PAD else bytes_of(token) for token in self.stock.tokens]
        super().__init__("export", "", pieces[:-1])
        self.separator, self.spellings = separator, pieces  # a user may have added tokens after the separator
        self.tokens[-1] = pieces[-1].decode(errors="replace")
        self.erasers = [i for i, token in enumerate(self.tokens) if token.endswith((MARK, JOIN))]
        self.operators = {i for i, token in enumerate(self.tokens) if morph and token in morph.operators}

    def encode(self, text: str) -> list[int]:
        return self.stock.encode(self.morph.split(text) if self.morph else text)

    def encode_paragraphs(self, paragraphs: Sequence[str]) -> list[list[int]]:
        texts = [self.morph.split(text) if self.morph else text for text in paragraphs]
        return [[*ids, self.separator] for ids in self.stock.encode_all(texts)]

    def decode(self, ids: Iterable[int]) -> str:
        text = self.stock.decode(list(ids))
        return self.morph.join(text) if self.morph else text


def read_tokenizer(folder: Path) -> Tokenizer:
    """Of an export. That of a morph run names code in its folder, which is not run: we have the same ourselves."""
    path = folder / ("morph_tokenizer.json" if (folder / "morph_tokenizer.json").exists() else "tokenizer.json")
    with cli.blame(str(path)):
        text = path.read_text(encoding="utf-8-sig")
        if path.name == "tokenizer.json":
            return Exported(text)
        stored = json.loads(text)
        return Exported(json.dumps(stored["bpe"]), Morph.from_json(stored["morph"]))
