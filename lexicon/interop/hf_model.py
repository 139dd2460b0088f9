"""A folder with a causal model of transformers. Code that it names is never run, and no pickle is read."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lexicon import cli
from lexicon.hardware import Machine
from lexicon.tokenizer.tokens import Outside, Tokenizer
from lexicon.training.scoring import total_bits


class Foreign(nn.Module):
    MAX_CONTEXT = 1024

    def __init__(self, folder: str) -> None:
        super().__init__()
        try:
            import transformers
        except ImportError as error:
            raise cli.InputError(f"{folder} needs transformers; run pip install transformers") from error
        safely: dict[str, Any] = dict(trust_remote_code=False, local_files_only=True)
        with cli.blame(folder):
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **safely
            )
            self.inner, missing = loaded[0], sorted(loaded[1]["missing_keys"])
            cli.require(not missing, f"{folder} lacks weights that a causal model needs, such as {missing[:3]}")
            self.backend: Any = tokenizer_class(folder).from_pretrained(folder, **safely)
        self.folder = folder
        limit = getattr(self.inner.config, "max_position_embeddings", None) or self.MAX_CONTEXT
        self.config = SimpleNamespace(block_size=min(limit, self.backend.model_max_length, self.MAX_CONTEXT))
        self.tokens = [token or "" for token in self.backend.convert_ids_to_tokens([*range(len(self.backend))])]
        with torch.no_grad():
            a, b = self.eval()(torch.tensor([[5, 6, 7], [5, 8, 9]]))[:, 0]
        cli.require(torch.allclose(a, b, atol=1e-4), f"the model in {folder} sees later tokens, so it is not causal")

    def forward(self, ids: Tensor) -> Tensor:
        return self.inner(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, clean_up_tokenization_spaces=False)

    def tokenizer(self, paragraphs: Sequence[str], machine: Machine) -> Tokenizer:
        """A model has learned to end a paragraph with a newline or with its end token. These paragraphs tell which."""
        ends = [i for i in self.encode("a\n")[-1:] if self.decode([i]) == "\n"]
        ends += [i for i in [self.backend.eos_token_id] if i is not None and i not in ends]
        cli.require(ends, f"the tokenizer in {self.folder} has neither a newline nor an end token")
        tokenizer = Outside.wrap("foreign", self.folder, self, ends[0])
        if len(ends) > 1:
            encoded = [self.encode(paragraph)[:100] for paragraph in paragraphs]
            bits = [total_bits(self, np.concatenate([[*ids, end] for ids in encoded]), end, machine) for end in ends]
            tokenizer.separator = ends[bits.index(min(bits))]
            cli.hint(f"paragraphs are separated by {self.tokens[tokenizer.separator]!r}, which suits this model best")
        return tokenizer


def tokenizer_class(folder: str) -> Any:
    """An export of a morph run names code in its folder. We have the same class ourselves."""
    from transformers import AutoTokenizer

    from lexicon.interop.tokenization_morph import FILES, MorphTokenizer

    return MorphTokenizer if Path(folder, FILES["morph_file"]).exists() else AutoTokenizer
