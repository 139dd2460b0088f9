"""Fold a run into a stock GPT-2 or Qwen3, which transformers or llama.cpp loads with none of this code.

python export.py runs/my-run --out=my-model
python export.py runs/my-run --out=my-model.gguf
"""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

from lexicon.model import GPT

from lexicon import cli, corpus
from lexicon.files import atomic, new_folder, require_empty
from lexicon.flags import read_options
from lexicon.interop import card, llama_cpp, stock
from lexicon.run import checkpoint, finished
from lexicon.tokenizer.tokens import LemmaTokenizer, Tokenizer

out = ""  # a new folder for transformers, or a file for llama.cpp whose name ends in .gguf
language = ""  # the text's ISO 639 code, for the model card; by default the run's own, if it has one


def write_gguf(path: Path, model: GPT, tokenizer: Tokenizer, meta: Mapping[str, Any]) -> None:
    held_out: list[str] = []
    with suppress(cli.InputError), redirect_stderr(io.StringIO()):  # the text may be gone
        held_out = list(corpus.held_out(finished.corpus_of_run(meta))) if tokenizer.kind == "bpe-trained" else []
    llama_cpp.require_same_ids(tokenizer, held_out)
    content = llama_cpp.as_gguf(model, tokenizer, path.stem)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        file.write(content)


def write_folder(path: Path, contents: Mapping[str, bytes]) -> None:
    with new_folder(path) as folder:
        for name, content in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv, folder=True)
    cli.require(cfg.out, "name a folder for the model with --out=DIR, or a file with --out=NAME.gguf")
    path, result_path = Path(cfg.out), Path(cfg.folder, finished.RESULT)
    is_gguf = path.suffix.lower() == ".gguf"
    cli.require(not path.is_file() and not (is_gguf and path.exists()), f"{path} exists; choose another --out")
    require_empty(path)
    meta = checkpoint.load(Path(cfg.folder))[0]
    for part, is_code in ("tokenizer", meta["tokenizer"]["kind"] == "own"), ("model", meta.get("own_model")):
        cli.require(not is_code, f"this run's {part} is Python code, which an export cannot hold")
    model, tokenizer, meta = finished.load_model(cfg.folder)
    family, has_code = "GPT-2" if model.config.trunk == "gpt2" else "Qwen3", isinstance(tokenizer, LemmaTokenizer)
    about = f"a {family} with {tokenizer.vocab_size:,} tokens and a context of {model.config.block_size}"

    if is_gguf:
        write_gguf(path, model, tokenizer, meta)
    else:
        with cli.blame(str(result_path)):
            result = json.loads(result_path.read_bytes()) if result_path.exists() else None
            text = card.write_card(meta, result, path.resolve().name, cfg.language, "A" + about[1:], has_code)
        write_folder(path, stock.files(model, tokenizer) | {"README.md": text.encode()})
    print(f"{cfg.out}: {about}")
    if has_code:
        cli.hint("its tokenizer and its generate() are code in that folder, so load both with trust_remote_code=True")


if __name__ == "__main__":
    cli.run(main)
