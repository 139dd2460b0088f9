"""Score a run, or a Hugging Face causal model, on any text, in bits per character of that text.

python evaluate.py runs/my-run --data=book.txt
python evaluate.py runs/my-run --data=guesses.txt --lines
"""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lexicon import cli, corpus, hardware
from lexicon.corpus import leaks, readers
from lexicon.flags import Options, read_options
from lexicon.interop.hf_model import Foreign
from lexicon.interop.stock import COPY_HEAD, is_export
from lexicon.run import finished, origins
from lexicon.settings import DEFAULTS
from lexicon.tokenizer import shards
from lexicon.training import arm_checks
from lexicon.training.scoring import Model, adaptive_bits, check_causal, total_bits
from lexicon.use.language_model import LanguageModel

data = ""  # wikitext, demo, a file or a folder; by default the run's own
split = ""  # train, valid, test or all; by default test, but all of a new file or folder that has no splits
language = ""  # of --data=wikipedia; by default the run's own, if it has one
lines = False  # score each line of a file alone, and print it as JSON; --data=- or no --data reads stdin
adapt = False  # also score with a model that learns from each stretch of the text after it has scored it
adapt_lr = 1e-3  # Adam's rate for that
arm = ""  # the run's Python file again, if it defines a tokenizer or a model
device = "auto"  # auto, cpu, cuda[:N] or mps

LINES_CHARS = 500_000  # that --lines reads at once


def language_of(cfg: Options, meta: Mapping[str, Any] | None) -> str:
    """Which Wikipedia to read. `en` is also the language of every run that was given none."""
    if cfg.language or cfg.data != "wikipedia":
        return cfg.language or (meta["config"]["language"] if meta else "")
    run = origins.config_of(meta["config"]) if meta else None
    if run and (run.language != "en" or run.by("language") == "flag" or run.data in corpus.NAMED):
        return run.language
    raise cli.InputError("the model's language is not known; choose its Wikipedia with --language, such as fi")


def choose_text(cfg: Options, meta: Mapping[str, Any] | None = None) -> corpus.Text:
    """A split of --data, or of the run's own corpus. Never its training text, unless --split asks for that."""
    name, part = cfg.data, cfg.split
    known = part in ("", "train", "valid", "test", "all")
    cli.require(known, f"unknown --split={part}; give train, valid, test or all")
    cli.require(name or meta, "name the text to score with --data")
    config = meta["config"] if meta else DEFAULTS
    rule = config["hold_out"]
    found = corpus.sources(name or config["data"], language_of(cfg, meta), rule)
    if meta and not name and part != "all":
        text = corpus.three_splits(found, config["data"], config["paras"], rule)[part or "test"]
        same = text.sha256 == meta["corpus"][part or "test"]
        cli.require(same, f"{config['data']} has changed since the run began; restore it, or name it with --data")
        return text

    if not part:
        part = "all" if "all" in found and name != "demo" else "test"
        if meta and part == "all" and has_test_split(found, name, meta):
            part = "test"
            cli.hint(f"{name} is the run's own corpus, so only its test split is scored")
    has_splits = f"{name or config['data']} has splits; give --split=train, valid or test"
    cli.require(part != "all" or "all" in found, has_splits)
    text = corpus.measure(found[part]) if part in found else corpus.three_splits(found, name, None, rule)[part]
    cli.require(text.paragraphs, f"{name} is empty; give --data some text, a paragraph a line")
    if meta and part != "train" and text.sha256 != meta["corpus"].get(part):
        sizes = leaks.sizes_of_copies(text, finished.trained_on(Path(cfg.folder), meta))
        count, share = (sizes > 0).sum(), sizes.sum() / text.chars
        seen = f"{count:,} of these paragraphs ({share:.1%} of the characters) stand in the run's training text"
        seen += ", or nearly so"
        cli.require(share <= leaks.MOST or cfg.split, f"{seen}; to score them all the same, add --split={part}")
        if count:
            cli.hint(f"warning: {seen}")
    return text


def has_test_split(found: dict[str, corpus.Source], name: str, meta: Mapping[str, Any]) -> bool:
    """Whether the run's test split is the one that it would hold out of this text."""
    with suppress(cli.InputError):  # a text may be too short to split
        held = corpus.take_out(found["all"], ["valid", "test"], name, meta["config"]["hold_out"])
        return corpus.measure(held["test"]).sha256 == meta["corpus"]["test"]
    return False


def print_lines(cfg: Options) -> None:
    """One line out for each line in, a batch at a time, so that memory stays flat."""
    cli.require(
        not (cfg.split or cfg.adapt), "--lines scores each line of a file alone, so it takes no --split or --adapt"
    )
    path = Path(cfg.data or readers.STDIN)
    cli.require(
        path == readers.STDIN or (path.exists() and not path.is_dir()), f"--lines needs a file, and {path} is none"
    )
    hardware.keep_freed_memory()
    model = LanguageModel(cfg.folder, cfg.arm, cfg.device)
    with tqdm(desc="scoring", unit=" lines", unit_scale=True, leave=False, delay=1) as bar:
        for texts in leaks.batches((line.removesuffix("\n") for line in readers.read_lines(path)), LINES_CHARS):
            for text, bits in zip(texts, model.score(texts), strict=True):
                scores = {"bits": round(bits, 4), "bits_per_char": round(bits / (len(text.rstrip()) + 1), 4)}
                print(json.dumps({"text": text, **scores}, ensure_ascii=False))
            bar.update(len(texts))


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv, folder=True)
    if cfg.lines:
        return print_lines(cfg)
    cli.require(0 <= cfg.adapt_lr < math.inf, "--adapt_lr must be 0 or more, and finite")
    model: Model
    meta: Mapping[str, Any]
    with hardware.start(cfg.device) as machine, tempfile.TemporaryDirectory() as scratch:
        cli.require(machine.world == 1 or not cfg.adapt, "--adapt reads the text in order, so it takes one process")
        if is_export(cfg.folder):
            if Path(cfg.folder, COPY_HEAD).exists():
                cli.hint("this is the score that transformers gives, which leaves out the copy head")
            text = choose_text(cfg)
            model, meta = Foreign(cfg.folder).to(machine.device), {}
            tokenizer = model.tokenizer(list(islice(text, 20)), machine)
        else:
            model, tokenizer, meta = finished.load_model(cfg.folder, cfg.arm)
            text = choose_text(cfg, meta)
            check_causal(model.to(machine.device), machine)
        shards.write(Path(scratch), "text", map(tokenizer.encode_paragraph, text), tokenizer.vocab_size)
        tokens = shards.Stream(Path(scratch), "text")
        if meta.get("own_model"):
            arm_checks.require_causal(model, tokens, tokenizer.separator, meta["config"]["arm"])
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
