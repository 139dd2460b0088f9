"""What a run leaves to those who come after it: its model, and the way back to its text."""

import io
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lexicon import cli, corpus
from lexicon.cli import InputError, require
from lexicon.corpus import leaks
from lexicon.model import GPT
from lexicon.run import checkpoint
from lexicon.tokenizer.tokens import Tokenizer

if TYPE_CHECKING:
    from lexicon.training.arm_file import ArmFile

RESULT = "result.json"
TRAINED_ON = "paragraphs.bin"  # uint64 hashes of the training paragraphs, and of blocks of their letters


def load_model(folder: str | Path, arm: str = "") -> tuple[GPT, Tokenizer, dict[str, Any]]:
    """A run's folded model (on the CPU), its tokenizer and its meta. Python of its own needs its `arm` again."""
    meta, (weights,) = checkpoint.load(Path(folder), "folded")
    step = meta["progress"]["step"]
    advice = f"train.py --resume --out={folder} goes on with it"
    require(step > 0, f"the run in {folder} has saved no training yet; {advice}")
    if not meta["progress"]["done"]:
        cli.hint(f"warning: the run in {folder} is unfinished, and was saved at step {step}; {advice}")
    meta["config"]["data"] = find_corpus(meta, Path(folder))
    tokenizer = Tokenizer.from_json(meta["tokenizer"])
    if tokenizer.kind == "own":
        tokenizer = fit_again(meta, named_again(meta, arm, "tokenizer"))
    make = named_again(meta, arm, "model").gpt if meta.get("own_model") else GPT
    return checkpoint.folded_model(meta["config"], tokenizer.vocab_size, weights, make), tokenizer, meta


def find_corpus(meta: Mapping[str, Any], folder: Path) -> str:
    """A run's --data, as it is to be written from here. An early run does not say in which folder it began."""
    data = meta["config"]["data"]
    places = [Path(meta.get("began_in", ".")), Path.cwd(), *folder.resolve().parents]
    for place in places if data not in corpus.NAMED else []:
        if (place / data).exists():
            return data if place.resolve() == Path.cwd() else str(place / data)
    return data


def trained_on(folder: Path, meta: Mapping[str, Any]) -> leaks.Hashes:
    """The fingerprints of a run's training text. Runs up to 0.3.0 stored fewer, or none, so their text is read."""
    path = folder / TRAINED_ON

    def read_file() -> Iterator[np.ndarray]:
        with open(path, "rb") as file:
            while len(hashes := np.fromfile(file, "<u8", count=1 << 20)):
                yield hashes

    if "links" not in meta or not path.exists():
        with suppress(InputError), redirect_stderr(io.StringIO()):
            train = corpus_of_run(meta)["train"]
            if train.sha256 == meta["corpus"]["train"]:
                return partial(leaks.fingerprints, train)
    if path.exists():
        return read_file
    cli.hint(f"warning: {meta['config']['data']} is gone or changed, so this text may be the run's training text")
    return list


def corpus_of_run(meta: Mapping[str, Any]) -> corpus.Splits:
    """The splits that a run's config names, as they are today."""
    config = meta["config"]
    return corpus.load(config["data"], config["paras"], config["language"], config["hold_out"])


def named_again(meta: Mapping[str, Any], arm: str, part: str) -> "ArmFile":
    """The file that a command line names, if it is the run's. The name that the run has stored is never run."""
    from lexicon.training import arm_file  # which a model of ours never needs

    stored = meta["config"]["arm"]
    require(arm, f"this run's {part} is Python code, which runs only if you name it: add --arm={stored}")
    arm = arm_file.take_flags(arm)[0]
    require(arm_file.digest(arm) == meta["arm"], f"{arm} is not what the run began with, {stored}; restore that")
    return arm_file.load(arm)


def fit_again(meta: Mapping[str, Any], file: "ArmFile") -> Tokenizer:
    meta = meta.get("first") or meta  # of a run that went on from another
    config, arm = meta["config"], file.path
    text = corpus_of_run(meta)["train"]
    same_text = text.sha256 == meta["corpus"]["train"]
    require(same_text, f"{config['data']} has changed, and {arm} is fitted on it; restore it")
    tokenizer = file.fit(text, config["vocab"])
    same = tokenizer.tokens == meta["tokenizer"]["tokens"]
    require(same, f"{arm} gives other tokens each time it is fitted; sort any set that it takes them from")
    return tokenizer
