"""Fold a run into a stock GPT-2 or Qwen3 folder, which transformers loads with none of this code.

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
import morph
from model import BYTE_OF, GPT, ROTARY_BASE, RMSNorm
from tokenize_words import BYTES, LEX, MorphTokenizer, Outside, Segmenting, Tokenizer

out = ""  # a new folder for config.json, model.safetensors and tokenizer.json

Json = dict[str, Any]


# ---- The model ----

GPT2_LAYERS = {"attn_norm": "ln_1", "qkv": "attn.c_attn", "attn_out": "attn.c_proj"}  # ours -> theirs
GPT2_LAYERS |= {"mlp_norm": "ln_2", "mlp_in": "mlp.c_fc", "mlp_out": "mlp.c_proj"}
QWEN3_LAYERS = {"attn_norm": "input_layernorm", "q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
QWEN3_LAYERS |= {"attn_out": "self_attn.o_proj", "mlp_norm": "post_attention_layernorm"}
QWEN3_LAYERS |= {"mlp_gate": "mlp.gate_proj", "mlp_in": "mlp.up_proj", "mlp_out": "mlp.down_proj"}


def as_gpt2(model: GPT) -> tuple[Json, dict[str, Tensor]]:
    trunk = model.config
    config: Json = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "activation_function": "gelu"}
    config |= {"n_layer": trunk.n_layer, "n_head": trunk.n_head, "n_embd": trunk.n_embd}
    config |= {"n_positions": trunk.block_size, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    weights = {"wte.weight": model.table(), "wpe.weight": model.position}
    weights |= {f"ln_f.{name}": value for name, value in model.norm.named_parameters()}
    for name, value in model.blocks.named_parameters():
        block, layer, kind = name.split(".")
        weights[f"h.{block}.{GPT2_LAYERS[layer]}.{kind}"] = value.t()  # GPT-2 keeps its matrices as [in, out]
    return config, {f"transformer.{name}": value for name, value in weights.items()}


def as_qwen3(model: GPT) -> tuple[Json, dict[str, Tensor]]:
    trunk = model.config
    config: Json = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "hidden_act": "silu"}
    config |= {"num_hidden_layers": trunk.n_layer, "hidden_size": trunk.n_embd, "intermediate_size": trunk.n_hidden}
    config |= {"num_attention_heads": trunk.n_head, "num_key_value_heads": trunk.n_head}
    config |= {"head_dim": trunk.n_embd // trunk.n_head, "max_position_embeddings": trunk.block_size}
    config |= {"rms_norm_eps": RMSNorm.EPSILON, "rope_theta": ROTARY_BASE, "attention_bias": False}
    weights = {"embed_tokens.weight": model.table(), "norm.weight": model.get_parameter("norm.weight")}
    for name, value in model.blocks.named_parameters():
        block, layer, _ = name.split(".")
        if layer == "qkv":
            for letter, part in zip("qkv", value.chunk(3), strict=True):
                weights[f"layers.{block}.self_attn.{letter}_proj.weight"] = part
        else:
            weights[f"layers.{block}.{QWEN3_LAYERS[layer]}.weight"] = value
    return config, {f"model.{name}": value for name, value in weights.items()}


# ---- The tokenizer ----

CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}
PAD = "<|pad\uffff|>"  # in the place of byte 255, which UTF-8 never uses. Nor does any text have U+FFFF
# GPT2Tokenizer and its kin keep a file's vocabulary but put their own pattern in place of ours, and so give other ids.
# The tokenizers library skips this line among the merges, and those classes stop at it.
USE_AUTO_TOKENIZER = "#version:load-this-folder-with-AutoTokenizer instead"


MORPH_TOKENIZER = '''"""Takes and gives plain text, with lemmas and operators in between."""

import json
from pathlib import Path

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizer

from .morph import Morph


class MorphTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"morph_file": "morph_tokenizer.json"}

    def __init__(self, morph_file, **kwargs):
        self.stored = Path(morph_file).read_text(encoding="utf-8")
        parts = json.loads(self.stored)
        self.morph, self.bpe = Morph.from_json(parts["morph"]), Tokenizer.from_str(json.dumps(parts["bpe"]))
        super().__init__(**kwargs | {"special_tokens_pattern": "none"})

    @property
    def vocab_size(self):
        return self.bpe.get_vocab_size()

    def get_vocab(self):
        return self.bpe.get_vocab() | self.added_tokens_encoder

    def _tokenize(self, text):
        return self.bpe.encode(self.morph.split(text)).tokens

    def _convert_token_to_id(self, token):
        return self.bpe.token_to_id(token)

    def _convert_id_to_token(self, number):
        return self.bpe.id_to_token(number)

    def convert_tokens_to_string(self, tokens):
        return self.morph.join(self.bpe.decoder.decode(tokens))

    def save_vocabulary(self, save_directory, filename_prefix=None):
        path = Path(save_directory, "-".join(filter(None, [filename_prefix, "morph_tokenizer.json"])))
        path.write_text(self.stored, encoding="utf-8")
        return (str(path),)
'''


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


def tokenizer_json(tokenizer: Tokenizer) -> Json:
    """A byte-level BPE that takes a piece whole if it can. With no merges, that is whole words over a byte fallback."""

    def written(piece: bytes) -> str:
        return PAD if piece == BYTES[255] else piece.decode("latin-1").translate(CHARACTER_OF)

    ranks, pattern = {piece: i for i, piece in enumerate(tokenizer.pieces)}, tokenizer.pattern
    splits = [] if tokenizer.kind == "word" else [last_merge(piece, ranks) for piece in ranks]
    merges = [" ".join(map(written, parts)) for parts in splits if len(parts) == 2 and BYTES[255] not in parts]
    for category in set(regex.findall(r"\\p\{\w+\}", pattern)):
        pattern = pattern.replace(category, spell_out(category, tokenizer.kind))
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [added(ranks[BYTES[255]], PAD, special=True), added(tokenizer.separator, "\n")],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": {written(piece): i for piece, i in ranks.items()},
            "merges": merges if tokenizer.kind == "bpe" else [USE_AUTO_TOKENIZER, *merges],
        },
    }


def added(number: int, content: str, special: bool = False) -> Json:
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": number, "content": content, "special": special, **plain}


def as_files(documents: Mapping[str, Json]) -> dict[str, bytes]:
    return {name: json.dumps(value, indent=1, ensure_ascii=False).encode() for name, value in documents.items()}


def tokenizer_files(tokenizer: Tokenizer, context: int) -> dict[str, bytes]:
    reason = "it gives one word several tokens that do not spell it, which no model of the tokenizers library can do"
    cli.require(tokenizer.kind not in LEX, f"the {tokenizer.kind} tokenizer cannot be exported: {reason}")
    cli.require(not isinstance(tokenizer, Outside | Segmenting), f"the {tokenizer.kind} tokenizer cannot be exported")
    config: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": context}
    config |= {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
    config |= {"bos_token": "\n", "eos_token": "\n", "pad_token": PAD}
    if not isinstance(tokenizer, MorphTokenizer):
        return as_files({"tokenizer.json": tokenizer_json(tokenizer), "tokenizer_config.json": config})

    # There is no tokenizer.json, since a loader that skipped our code would take raw text for split text.
    config["tokenizer_class"] = "MorphTokenizer"
    config["auto_map"] = {"AutoTokenizer": ["tokenization_morph.MorphTokenizer", None]}
    stored = {"morph": tokenizer.morph.to_json(), "bpe": tokenizer_json(tokenizer)}
    code = {"morph.py": Path(morph.__file__).read_bytes(), "tokenization_morph.py": MORPH_TOKENIZER.encode()}
    return code | as_files({"morph_tokenizer.json": stored, "tokenizer_config.json": config})


def files(model: GPT, tokenizer: Tokenizer) -> dict[str, bytes]:
    contents = tokenizer_files(tokenizer, model.config.block_size)
    config, weights = as_gpt2(model) if model.config.trunk == "gpt2" else as_qwen3(model)
    ids = {"bos_token_id": tokenizer.separator, "eos_token_id": tokenizer.separator}
    ids["pad_token_id"] = tokenizer.pieces.index(BYTES[255])
    config |= ids | {"vocab_size": tokenizer.vocab_size, "tie_word_embeddings": True}
    generation = ids | {"max_length": model.config.block_size}  # the stock models do not slide their window
    contents |= as_files({"config.json": config, "generation_config.json": generation})
    tensors = {name: value.detach().contiguous().clone() for name, value in weights.items()}
    return contents | {"model.safetensors": save(tensors, {"format": "pt"})}


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv, folder=True)
    cli.require(cfg.out, "name a folder for the model with --out=DIR")
    cli.require_empty(Path(cfg.out))
    stored = checkpoint.load(Path(cfg.folder))[0]["tokenizer"]
    cli.require(stored["kind"] != "own", "this run's tokenizer is Python code, which an export cannot hold")
    model, tokenizer, _ = checkpoint.load_model(cfg.folder)
    contents = files(model, tokenizer)
    with cli.new_folder(Path(cfg.out)) as folder:
        for name, content in contents.items():
            (folder / name).write_bytes(content)
    family = "GPT-2" if model.config.trunk == "gpt2" else "Qwen3"
    print(f"{cfg.out}: a {family} with {tokenizer.vocab_size:,} tokens and a context of {model.config.block_size}")
    if isinstance(tokenizer, MorphTokenizer):
        cli.hint("its tokenizer is the code in that folder, so load it with trust_remote_code=True")


if __name__ == "__main__":
    cli.run(main)
