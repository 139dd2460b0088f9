"""Does a model know grammar? Print how often it prefers the right sentence of a minimal pair.

    python probe.py runs/my-run --pairs=blimp/

The folder is a run, or a Hugging Face causal model. A sentence is scored as a paragraph of its own, by its total
log-probability, and a tie counts half.
"""

import json
import math
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from tqdm import tqdm

from lexicon import cli, hardware
from lexicon.corpus import minimal_pairs
from lexicon.corpus.minimal_pairs import Pair
from lexicon.files import SOURCES, digest_of, write_text
from lexicon.flags import read_options
from lexicon.hardware import Machine
from lexicon.interop.hf_model import Foreign
from lexicon.interop.stock import is_export
from lexicon.run import finished
from lexicon.tokenizer.tokens import Tokenizer
from lexicon.training import scoring
from lexicon.use import lines

pairs = ""  # a file or folder in the layout of BLiMP, RuBLiMP, CLAMS or MultiBLiMP
arm = ""  # the run's Python file again, if it defines a tokenizer or a model
device = "auto"  # auto, cpu, cuda[:N] or mps


def log_probabilities(model: scoring.Model, tokenizer: Tokenizer, sentences: Sequence[str]) -> dict[str, float]:
    """ln p of each sentence and the separator that ends it, after a separator."""
    found: dict[str, float] = {}
    for some in tqdm(list(batched(dict.fromkeys(sentences), 8192)), desc="scoring", leave=False, disable=None):
        bits = lines.bits_of(model, tokenizer, some)
        found |= {sentence: -math.log(2) * its_bits for sentence, its_bits in zip(some, bits, strict=True)}
    return found


def accuracies(folder: str, arm: str, files: dict[str, list[Pair]], machine: Machine) -> dict[str, float]:
    """By file, and under "all" over all the pairs."""
    sentences = [sentence for found in files.values() for pair in found for sentence in pair]
    model: scoring.Model
    if is_export(folder):
        model = Foreign(folder).to(machine.device)
        tokenizer = model.tokenizer(sentences[:200:2], machine)
    else:
        model, tokenizer, _ = finished.load_model(folder, arm)
        scoring.check_causal(model.to(machine.device), machine)
    score = log_probabilities(model, tokenizer, sentences)
    cli.require(np.isfinite(list(score.values())).all(), f"the model in {folder} gives NaN or infinite scores")
    points = {}
    for name, found in files.items():
        margins = np.array([score[right] - score[wrong] for right, wrong in found])
        points[name] = (np.sign(margins) + 1) / 2  # 1 if it is right, and half for a tie
    points["all"] = np.concatenate(list(points.values()))
    return {name: float(scores.mean()) for name, scores in points.items()}


def kept_accuracies(folder: Path, arm: str, files: dict[str, list[Pair]], device: str) -> dict[str, float]:
    """The same, kept in the run's folder for the next call."""
    path = folder / f"probe-{digest_of([files, SOURCES['probe'], SOURCES['use/lines']])[:12]}.json"
    if not path.exists():
        cli.hint(f"probing {folder}")
        found = accuracies(str(folder), arm, files, Machine(hardware.pick_device(device)))
        write_text(path, json.dumps(found, indent=1))
    return json.loads(path.read_text(encoding="utf-8"))


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv, folder=True)
    files = minimal_pairs.read(cfg.pairs)
    found = accuracies(cfg.folder, cfg.arm, files, Machine(hardware.pick_device(cfg.device)))
    for name, in_file in files.items():
        print(f"  {found[name]:.4f}  {len(in_file):>7,}  {name}")
    print(f"accuracy {found['all']:.4f}  pairs {sum(map(len, files.values())):,}")


if __name__ == "__main__":
    cli.run(main)
