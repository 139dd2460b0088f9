"""Fold a run into a stock GPT-2 folder, which transformers loads with none of this code.

python export.py runs/my-run --out=my-model
"""

import json
import sys
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import regex
import tiktoken
from safetensors.torch import save
from torch import Tensor

import checkpoint
import cli
from model import GPT
from tokenize_words import BYTES, LEX, Tokenizer

out = ""  # a new folder for config.json, model.safetensors and tokenizer.json

LAYERS = {"attn_norm": "ln_1", "qkv": "attn.c_attn", "attn_out": "attn.c_proj"}  # ours -> GPT-2's
LAYERS |= {"mlp_norm": "ln_2", "mlp_in": "mlp.c_fc", "mlp_out": "mlp.c_proj"}
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]  # bytes that byte-level BPE writes as themselves
ALPHABET = dict(zip(sorted(set(range(256)) - set(VISIBLE)), range(256, 324), strict=True))  # how it writes the others


def gpt2_weights(model: GPT) -> dict[str, Tensor]:
    """GPT-2 keeps its matrices as [in, out]."""
    weights = {"wte.weight": model.table(), "wpe.weight": model.position}
    weights |= {f"ln_f.{name}": value for name, value in model.norm.named_parameters()}
    for name, value in model.blocks.named_parameters():
        block, layer, kind = name.split(".")
        weights[f"h.{block}.{LAYERS[layer]}.{kind}"] = value.t()
    return {f"transformer.{name}": value.detach().contiguous() for name, value in weights.items()}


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


def spell_out(category: str, kind: str) -> str:
    """A class such as \\p{L} as the ranges that our tokenizer takes it for: engines differ in their Unicode version."""
    everything = "".join(map(chr, [*range(0xD800), *range(0xE000, sys.maxunicode + 1)]))
    if kind == "word":
        members = "".join(regex.findall(category, everything))
    else:  # tiktoken drops the text that its pattern does not match
        ranks = {byte: i for i, byte in enumerate(BYTES)}
        probe = tiktoken.Encoding("probe", pat_str=category + "+", mergeable_ranks=ranks, special_tokens={})
        members = probe.decode(probe.encode_ordinary(everything))
    runs = ([char for _, char in run] for _, run in groupby(enumerate(members), lambda pair: ord(pair[1]) - pair[0]))
    return f"[{''.join(f'{run[0]}-{run[-1]}' for run in runs)}]"


def tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    """A byte-level BPE that takes a piece whole if it can. With no merges, that is whole words over a byte fallback."""
    reason = "it gives one word several tokens that do not spell it, which no model of the tokenizers library can do"
    cli.require(tokenizer.kind not in LEX, f"the {tokenizer.kind} tokenizer cannot be exported: {reason}")

    def written(piece: bytes) -> str:
        return piece.decode("latin-1").translate(ALPHABET)

    ranks, pattern = {piece: i for i, piece in enumerate(tokenizer.pieces)}, tokenizer.pattern
    splits = [] if tokenizer.kind == "word" else [last_merge(piece, ranks) for piece in ranks]
    for category in set(regex.findall(r"\\p\{\w+\}", pattern)):
        pattern = pattern.replace(category, spell_out(category, tokenizer.kind))
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": tokenizer.separator, "content": "\n", **plain}],  # as in training
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": {written(piece): i for piece, i in ranks.items()},
            "merges": [list(map(written, parts)) for parts in splits if len(parts) == 2],
        },
    }


def files(model: GPT, tokenizer: Tokenizer) -> dict[str, bytes]:
    trunk, ends = model.config, dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.separator)
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": tokenizer.vocab_size, **ends}
    config |= {"n_layer": trunk.n_layer, "n_head": trunk.n_head, "n_embd": trunk.n_embd}
    config |= {"n_positions": trunk.block_size, "activation_function": "gelu", "tie_word_embeddings": True}
    documents = {
        "config.json": config | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        # GPT-2 does not slide its window, so generation must stop at the last position.
        "generation_config.json": ends | {"pad_token_id": tokenizer.separator, "max_length": trunk.block_size},
        "tokenizer.json": tokenizer_json(tokenizer),
        "tokenizer_config.json": {  # GPT-2's own class would put its own pattern in place of ours
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": trunk.block_size,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **dict.fromkeys(["bos_token", "eos_token", "pad_token"], "\n"),
        },
    }
    encoded = {name: json.dumps(value, indent=1, ensure_ascii=False).encode() for name, value in documents.items()}
    return encoded | {"model.safetensors": save(gpt2_weights(model), {"format": "pt"})}


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv, folder=True)
    cli.require(cfg.out, "name a folder for the model with --out=DIR")
    folder = Path(cfg.out)
    cli.require(not folder.exists() or not any(folder.iterdir()), f"{folder} is not empty; choose another --out")
    model, tokenizer, _ = checkpoint.load_model(cfg.folder)
    contents = files(model, tokenizer)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        with cli.atomic(folder / name) as file:
            file.write(content)
    print(f"{folder}: a GPT-2 with {tokenizer.vocab_size:,} tokens and a context of {model.config.block_size}")


if __name__ == "__main__":
    cli.run(main)
