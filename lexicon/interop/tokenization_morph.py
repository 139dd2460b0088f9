"""The tokenizer of an exported morph run. It takes and gives plain text, with lemmas and operators in between.

export.py copies this file into the model's folder, beside morph.py, and transformers runs it from there.
"""

import json
from pathlib import Path
from typing import Any

import regex
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizer

from lexicon.morph import CAPITAL, CURLY, ESCAPE, Morph  # an export imports these from the file beside it

# `save_pretrained` writes all three again. tokenizer.json is there only to stop a class that would misread the folder.
FILES = {"morph_file": "morph_tokenizer.json", "guard_file": "tokenizer.json"}
FILES["generate_file"] = "custom_generate/generate.py"
IN_A_WORD = rf"[\p{{L}}\p{{M}}\u200c\u200d'{CURLY}\ufffd]"  # U+FFFD stands for a part of a character


class MorphTokenizer(PreTrainedTokenizer):
    vocab_files_names = FILES

    def __init__(self, **kwargs: Any) -> None:
        paths = {name: kwargs.pop(key, None) for key, name in FILES.items()}
        self.files = {name: Path(path).read_text(encoding="utf-8") for name, path in paths.items() if path}
        parts = json.loads(self.files[FILES["morph_file"]])
        self.morph = Morph.from_json(parts["morph"])
        self.bpe: Any = Tokenizer.from_str(json.dumps(parts["bpe"]))

        texts = dict(enumerate(self.bpe.decode_batch([[i] for i in range(self.vocab_size)])))
        self.operator_ids = [i for i, text in texts.items() if text in self.morph.operators]
        # An inner token may go on with a word. After an open one the word may go on, and after a mark it must.
        goes_on, is_open = regex.compile(IN_A_WORD).match, regex.compile(rf"{IN_A_WORD}\Z").search
        self.inner_ids = dict.fromkeys(self.operator_ids + [i for i, text in texts.items() if goes_on(text)])
        self.open_ids = dict.fromkeys(i for i, text in texts.items() if is_open(text))
        self.mark_ids = [i for i, text in texts.items() if text.endswith((ESCAPE, CAPITAL))]
        super().__init__(**kwargs)

    def settled(self, ids: list[int]) -> int:
        """How many of these ids spell text that no later token can change."""
        for count in range(len(ids), 0, -1):
            last, following = ids[count - 1], ids[count : count + 1]
            word_ends = last not in self.open_ids or (following and following[0] not in self.inner_ids)
            if word_ends and last not in self.mark_ids:
                return count
        return 0

    @property
    def special_tokens_pattern(self) -> str:
        """Nothing is added to a text, unless the user has added the two tokens of a masked model."""
        return "cls_sep" if self.cls_token and self.sep_token else "none"

    @special_tokens_pattern.setter
    def special_tokens_pattern(self, pattern: str | None) -> None:
        if pattern not in (None, "none", "cls_sep"):
            raise ValueError("this tokenizer adds a cls_token and a sep_token if it has both, and nothing else")

    def _encode_plus(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("return_offsets_mapping"):
            raise NotImplementedError("this tokenizer has no offsets: a lemma and an operator are no spans of the text")
        return super()._encode_plus(*args, **kwargs)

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

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str, ...]:
        paths = [Path(save_directory, f"{filename_prefix}-{name}" if filename_prefix else name) for name in self.files]
        for path, text in zip(paths, self.files.values(), strict=True):
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        return tuple(map(str, paths))
