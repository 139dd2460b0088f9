"""A model as the folder of a stock GPT-2 or Qwen3, and back. Neither way needs transformers."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from lexicon import cli
from lexicon.model import EPSILON, GPT, ROTARY_BASE, GPTConfig
from lexicon.run import checkpoint
from lexicon.tokenizer.hf import Json, as_files, read_tokenizer, tokenizer_files
from lexicon.tokenizer.tokens import BYTES, Tokenizer

WEIGHTS, COPY_HEAD = "model.safetensors", "copy_head.safetensors"  # transformers opens only the first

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
    config |= {"rms_norm_eps": EPSILON, "rope_theta": ROTARY_BASE, "attention_bias": False}
    weights = {"embed_tokens.weight": model.table(), "norm.weight": model.get_parameter("norm.weight")}
    for name, value in model.blocks.named_parameters():
        block, layer, _ = name.split(".")
        if layer == "qkv":
            for letter, part in zip("qkv", value.chunk(3), strict=True):
                weights[f"layers.{block}.self_attn.{letter}_proj.weight"] = part
        else:
            weights[f"layers.{block}.{QWEN3_LAYERS[layer]}.weight"] = value
    return config, {f"model.{name}": value for name, value in weights.items()}


def as_stock(model: GPT) -> tuple[Json, dict[str, Tensor]]:
    """The config and the weights under transformers' names. The weights are views of the model's own."""
    return as_gpt2(model) if model.config.trunk == "gpt2" else as_qwen3(model)


def files(model: GPT, tokenizer: Tokenizer) -> dict[str, bytes]:
    contents = tokenizer_files(tokenizer, model.config.block_size)
    config, weights = as_stock(model)
    ids = {"bos_token_id": tokenizer.separator, "eos_token_id": tokenizer.separator}
    ids["pad_token_id"] = tokenizer.pieces.index(BYTES[255])
    config |= ids | {"vocab_size": tokenizer.vocab_size, "tie_word_embeddings": True}
    generation: Json = ids | {"max_length": model.config.block_size}  # the stock models do not slide their window
    if tokenizer.operators:  # one would rewrite the prompt's last word
        generation["begin_suppress_tokens"] = sorted(tokenizer.operators)
    contents |= as_files({"config.json": config, "generation_config.json": generation})
    tensors = {name: value.detach().contiguous().clone() for name, value in weights.items()}
    contents |= {COPY_HEAD: save(model.copy_head.state_dict())} if model.copy_head else {}
    return contents | {WEIGHTS: save(tensors, {"format": "pt"})}


def is_export(folder: str | Path) -> bool:
    """Or someone else's model."""
    has_one = any(Path(folder, name).exists() for name in ("config.json", WEIGHTS))
    return has_one and not Path(folder, checkpoint.NAME).exists()


def trunk_in(config: Json, copy: int) -> GPTConfig:
    if config["model_type"] == "gpt2":
        return GPTConfig(config["n_layer"], config["n_head"], config["n_embd"], config["n_positions"], "gpt2", copy)
    shape = config["num_hidden_layers"], config["num_attention_heads"], config["hidden_size"]
    return GPTConfig(*shape, config["max_position_embeddings"], "modern", copy)


@torch.no_grad()
def load(folder: Path) -> tuple[GPT, Tokenizer]:
    """An export, also one that transformers has trained and saved again."""
    for name in "config.json", WEIGHTS, "tokenizer.json":
        cli.require((folder / name).is_file(), f"{folder} has no {name}; export it again, or save its tokenizer too")
    with cli.blame(str(folder / WEIGHTS)):
        weights = load_file(folder / WEIGHTS)
    with cli.blame(str(folder / COPY_HEAD)):
        copy_head = load_file(folder / COPY_HEAD) if (folder / COPY_HEAD).exists() else {}
        memory = int(copy_head["_extra_state"]) if copy_head else 0

    foreign = f"the model in {folder} is not one that export.py wrote"
    with cli.blame(str(folder / "config.json")):
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        cli.require(config["model_type"] in ("gpt2", "qwen3") and config.get("tie_word_embeddings", True), foreign)
        trunk = trunk_in(config, memory)
        with torch.random.fork_rng(devices=[]):
            model = GPT(trunk, nn.Embedding(config["vocab_size"], trunk.n_embd))
        ours, views = as_stock(model)
        config |= config.get("rope_parameters") or {}
        cli.require(all(config.get(key) == value for key, value in ours.items() if "pdrop" not in key), foreign)
    weights.pop("lm_head.weight", None)
    fits = {name: view.shape for name, view in views.items()} == {name: value.shape for name, value in weights.items()}
    cli.require(fits, f"the weights in {folder} do not fit its config.json; export it again")
    for name, view in views.items():
        view.copy_(weights[name])
    if model.copy_head:
        with cli.blame(str(folder / COPY_HEAD)):
            model.copy_head.load_state_dict(copy_head)

    tokenizer = read_tokenizer(folder)
    same_size = tokenizer.vocab_size == config["vocab_size"]
    cli.require(same_size, f"the tokenizer in {folder} has {tokenizer.vocab_size:,} tokens, and its model has not")
    return model.eval(), tokenizer
