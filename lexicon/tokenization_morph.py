"""The tokenizer of an exported morph run. It takes and gives plain text, with lemmas and operators in between.

export.py copies this file into the model's folder, beside morph.py, and transformers runs it from there.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizer

from .morph import Morph  # relative, since the folder has no lexicon

FILE = "morph_tokenizer.json"


class MorphTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"morph_file": FILE}  # noqa: RUF012

    def __init__(self, morph_file: str, **kwargs: Any) -> None:
        self.stored = Path(morph_file).read_text(encoding="utf-8")
        parts = json.loads(self.stored)
        self.morph = Morph.from_json(parts["morph"])
        self.bpe: Any = Tokenizer.from_str(json.dumps(parts["bpe"]))
        super().__init__(**kwargs | {"special_tokens_pattern": "none"})

    @property
    def vocab_size(self) -> int:
        return self.bpe.get_vocab_size()

    def get_vocab(self) -> dict[str, int]:
        return self.bpe.get_vocab() | self.added_tokens_encoder

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return self.bpe.encode(self.morph.split(text)).tokens

    def _convert_token_to_id(self, token: str) -> int:
        return self.bpe.token_to_id(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self.bpe.id_to_token(index)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self.morph.join(self.bpe.decoder.decode(tokens))

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-{FILE}" if filename_prefix else FILE)
        path.write_text(self.stored, encoding="utf-8")
        return (str(path),)
