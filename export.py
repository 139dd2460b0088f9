"""Fold a run into a stock GPT-2 or Qwen3 folder, which transformers loads with none of this code.

python export.py runs/my-run --out=my-model
"""

from collections.abc import Sequence
from pathlib import Path

from lexicon.model import EPSILON, GPT, ROTARY_BASE
from safetensors.torch import save
from torch import Tensor

from lexicon import cli
from lexicon.files import new_folder, require_empty
from lexicon.flags import read_options
from lexicon.run import checkpoint, runs
from lexicon.tokenizer.hf import Json, as_files, tokenizer_files
from lexicon.tokenizer.tokens import BYTES, LemmaTokenizer, Tokenizer

out = ""  # a new folder for config.json, model.safetensors and tokenizer.json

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


def files(model: GPT, tokenizer: Tokenizer) -> dict[str, bytes]:
    contents = tokenizer_files(tokenizer, model.config.block_size)
    config, weights = as_gpt2(model) if model.config.trunk == "gpt2" else as_qwen3(model)
    ids = {"bos_token_id": tokenizer.separator, "eos_token_id": tokenizer.separator}
    ids["pad_token_id"] = tokenizer.pieces.index(BYTES[255])
    config |= ids | {"vocab_size": tokenizer.vocab_size, "tie_word_embeddings": True}
    generation: Json = ids | {"max_length": model.config.block_size}  # the stock models do not slide their window
    if tokenizer.operators:  # one would rewrite the prompt's last word
        generation["begin_suppress_tokens"] = sorted(tokenizer.operators)
    contents |= as_files({"config.json": config, "generation_config.json": generation})
    tensors = {name: value.detach().contiguous().clone() for name, value in weights.items()}
    return contents | {"model.safetensors": save(tensors, {"format": "pt"})}


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv, folder=True)
    cli.require(cfg.out, "name a folder for the model with --out=DIR")
    require_empty(Path(cfg.out))
    meta = checkpoint.load(Path(cfg.folder))[0]
    for part, is_code in ("tokenizer", meta["tokenizer"]["kind"] == "own"), ("model", meta.get("own_model")):
        cli.require(not is_code, f"this run's {part} is Python code, which an export cannot hold")
    model, tokenizer, _ = runs.load_model(cfg.folder)
    contents = files(model, tokenizer)
    with new_folder(Path(cfg.out)) as folder:
        for name, content in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    family = "GPT-2" if model.config.trunk == "gpt2" else "Qwen3"
    print(f"{cfg.out}: a {family} with {tokenizer.vocab_size:,} tokens and a context of {model.config.block_size}")
    if isinstance(tokenizer, LemmaTokenizer):
        cli.hint("its tokenizer and its generate() are code in that folder, so load both with trust_remote_code=True")


if __name__ == "__main__":
    cli.run(main)
