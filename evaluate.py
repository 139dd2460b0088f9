"""Score a run, or a Hugging Face causal model, on any text, in bits per character of that text.

python evaluate.py runs/my-run --data=book.txt
"""

import hashlib
import math
import tempfile
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from lexicon import cli, corpus, hardware, runs, shards
from lexicon.foreign import Foreign, is_foreign
from lexicon.scoring import Model, adaptive_bits, check_causal, total_bits

data = ""  # wikitext, demo, a file or a folder; by default the run's own
split = ""  # train, valid, test or all; by default test, but all of a new file or folder that has no splits
adapt = False  # also score with a model that learns from each stretch of the text after it has scored it
adapt_lr = 1e-3  # Adam's rate for that
arm = ""  # the run's Python file again, if it defines a tokenizer or a model
device = "auto"  # auto, cpu, cuda[:N] or mps


def choose_text(name: str, part: str, meta: Mapping[str, Any] | None = None, folder: str = "") -> corpus.Text:
    """A split of the corpus `name`, or of the run's own. Never its training text, unless `part` asks for that."""
    config: dict[str, Any] = meta["config"] if meta else {"data": "", "paras": None, "language": "en"}
    cli.require(
        part in ("", "train", "valid", "test", "all"), f"unknown --split={part}; give train, valid, test or all"
    )
    cli.require(name or meta, "name the text to score with --data")
    found = corpus.sources(name or config["data"], config["language"])
    if meta and not name and part != "all":
        text = corpus.three_splits(found, config["data"], config["paras"])[part or "test"]
        same = text.sha256 == meta["corpus"][part or "test"]
        cli.require(same, f"{config['data']} has changed since the run began; restore it, or name it with --data")
        return text

    asked = part
    if not part:
        part = "all" if "all" in found and name != "demo" else "test"
        if meta and part == "all" and begins_with(found["all"], meta["corpus"]["train"]):
            part = "test"
            own = corpus.three_splits(found, name, None)["test"].sha256 == meta["corpus"]["test"]
            cli.require(own, f"{name} has the run's training text in it; to score it all the same, add --split=all")
            cli.hint(f"{name} is the run's own corpus, so only its test split is scored")
    cli.require(
        part != "all" or "all" in found, f"{name or config['data']} has splits; give --split=train, valid or test"
    )
    text = corpus.measure(found[part]) if part in found else corpus.three_splits(found, name, None)[part]
    cli.require(text.paragraphs, f"{name} is empty; give --data some text, a paragraph a line")
    if meta and part != "train" and text.sha256 != meta["corpus"].get(part):
        count, share = runs.seen_in_training(text, Path(folder), meta)
        seen = f"{count:,} of these paragraphs ({share:.1%} of the characters) stand in the run's training text"
        cli.require(share <= 0.5 or asked, f"{seen}; to score them all the same, add --split={part}")
        if count:
            cli.hint(f"warning: {seen}")
    return text


def begins_with(source: corpus.Source, sha256: str) -> bool:
    digest = hashlib.sha256()
    for paragraph in source():
        digest.update(paragraph.encode() + b"\n")
        if digest.hexdigest() == sha256:
            return True
    return False


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv, folder=True)
    cli.require(0 <= cfg.adapt_lr < math.inf, "--adapt_lr must be 0 or more, and finite")
    model: Model
    with hardware.start(cfg.device) as machine, tempfile.TemporaryDirectory() as scratch:
        cli.require(machine.world == 1 or not cfg.adapt, "--adapt reads the text in order, so it takes one process")
        if is_foreign(cfg.folder):
            text = choose_text(cfg.data, cfg.split)
            model = Foreign(cfg.folder).to(machine.device)
            tokenizer = model.tokenizer(list(islice(text, 20)), machine)
        else:
            model, tokenizer, meta = runs.load_model(cfg.folder, cfg.arm)
            text = choose_text(cfg.data, cfg.split, meta, cfg.folder)
            check_causal(model.to(machine.device), machine)
        shards.write(Path(scratch), "text", map(tokenizer.encode_paragraph, text), tokenizer.vocab_size)
        tokens = shards.Stream(Path(scratch), "text")
        bits = total_bits(model, tokens, tokenizer.separator, machine)
        cli.require(math.isfinite(bits), f"the model in {cfg.folder} gives NaN or infinite scores")
        if machine.rank == 0:
            print(f"{text.paragraphs:,} paragraphs  {text.chars:,} characters  {len(tokens):,} tokens")
            print(f"bits/char {bits / text.chars:.4f}  bits/byte {bits / text.bytes:.4f}", flush=True)
        if cfg.adapt:
            bits = adaptive_bits(model, tokens, tokenizer.separator, cfg.adapt_lr, machine)
            print(f"adapting: bits/char {bits / text.chars:.4f}  bits/byte {bits / text.bytes:.4f}")


if __name__ == "__main__":
    cli.run(main)
