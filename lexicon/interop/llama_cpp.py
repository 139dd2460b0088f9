"""A model as one GGUF file. llama.cpp has its own tokenizer, so ours must be one that it can follow."""

import tempfile
from collections.abc import Iterable
from itertools import batched, chain
from pathlib import Path

import tokenizers

from lexicon.cli import InputError, require
from lexicon.interop import stock
from lexicon.model import EPSILON, GPT, ROTARY_BASE
from lexicon.portable import CHARACTERS
from lexicon.tokenizer.hf import merges_of
from lexicon.tokenizer.tokens import Tokenizer

BPES = "bpe", "bpe-trained", "gguf"
ADVICE = "train with --arm=gguf, whose tokens it follows in any script"


def names_of(tokenizer: Tokenizer) -> list[str]:
    return [piece.decode("latin-1").translate(CHARACTERS) for piece in tokenizer.pieces]


def require_same_ids(tokenizer: Tokenizer, paragraphs: Iterable[str]) -> None:
    """llama.cpp will cut words as GPT-2 does, and then merge. Try that on the tokens themselves, and on some text."""
    kind = tokenizer.kind
    require(kind in BPES, f"llama.cpp cannot follow the {kind} tokenizer, since it is no plain BPE; {ADVICE}")
    if kind != "bpe-trained":  # the others cut words as GPT-2 does
        return
    vocab = {name: i for i, name in enumerate(names_of(tokenizer))}
    merges = [tuple(merge.split(" ")) for merge in merges_of(tokenizer)]
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))  # type: ignore[arg-type]
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    whole_tokens = [token for token in tokenizer.tokens[256:-1] if "\ufffd" not in token]
    for texts in batched(chain(whole_tokens, paragraphs), 1000):
        for text, encoded in zip(texts, theirs.encode_batch_fast(list(texts)), strict=True):
            differs = f"llama.cpp would split {text[:40]!r} otherwise than this run does"
            require(encoded.ids == tokenizer.encode(text), f"{differs}; {ADVICE}")


def as_gguf(model: GPT, tokenizer: Tokenizer, name: str) -> bytes:
    try:
        import gguf
    except ImportError as error:
        raise InputError("a GGUF file needs the package gguf; run pip install '.[gguf]'") from error
    trunk, is_gpt2 = model.config, model.config.trunk == "gpt2"
    architecture = gguf.MODEL_ARCH.GPT2 if is_gpt2 else gguf.MODEL_ARCH.QWEN3
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(trunk.block_size)
    writer.add_embedding_length(trunk.n_embd)
    writer.add_feed_forward_length(trunk.n_hidden)
    writer.add_block_count(trunk.n_layer)
    writer.add_head_count(trunk.n_head)
    if is_gpt2:
        writer.add_layer_norm_eps(1e-5)
    else:
        writer.add_layer_norm_rms_eps(EPSILON)
        writer.add_rope_freq_base(ROTARY_BASE)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*names_of(tokenizer), "\n"])
    writer.add_token_types([gguf.TokenType.NORMAL] * tokenizer.separator + [gguf.TokenType.USER_DEFINED])
    writer.add_token_merges(merges_of(tokenizer) or ["\n \n"])  # it wants one, and never meets this one
    writer.add_bos_token_id(tokenizer.separator)
    writer.add_eos_token_id(tokenizer.separator)
    writer.add_add_bos_token(True)

    their_names = gguf.get_tensor_name_map(architecture, trunk.n_layer)
    for key, value in stock.as_stock(model)[1].items():
        matrix = value.t() if ".h." in key else value  # only transformers keeps GPT-2's matrices as [in, out]
        their_name = their_names.get_name(key, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(str(their_name), matrix.detach().contiguous().numpy())
    with tempfile.TemporaryDirectory() as scratch:
        writer.write_header_to_file(path := Path(scratch, "model.gguf"))
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()
