"""Does a model know grammar? Print how often it prefers the right sentence of a minimal pair.

    python probe.py runs/my-run --pairs=blimp/

The folder is a run, or a Hugging Face causal model. A sentence is scored as a paragraph of its own, by its total
log-probability, and a tie counts half.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from lexicon import cli, hardware
from lexicon.corpus import minimal_pairs
from lexicon.corpus.minimal_pairs import Pair
from lexicon.files import SOURCES, digest_of, write_text
from lexicon.flags import read_options
from lexicon.hardware import Machine
from lexicon.interop.hf_model import Foreign, is_foreign
from lexicon.run import runs
from lexicon.tokenizer.tokens import Tokenizer
from lexicon.training import scoring

pairs = ""  # a file or folder in the layout of BLiMP, RuBLiMP, CLAMS or MultiBLiMP
arm = ""  # the run's Python file again, if it defines a tokenizer or a model
device = "auto"  # auto, cpu, cuda[:N] or mps


@torch.no_grad()
def log_probabilities(
    model: scoring.Model, tokenizer: Tokenizer, sentences: Sequence[str], machine: Machine
) -> dict[str, float]:
    """ln p of each sentence and the separator that ends it, after a separator."""
    encoded = {sentence: tokenizer.encode_paragraph(sentence) for sentence in sentences}
    found: dict[str, float] = {}
    with tqdm(desc="scoring", total=len(encoded), leave=False, disable=None) as bar:
        by_length = sorted(encoded, key=lambda sentence: len(encoded[sentence]))
        for length, group in groupby(by_length, key=lambda sentence: len(encoded[sentence])):  # so there is no padding
            alike, size = list(group), max(2048 // length, 1)
            for batch in (alike[start : start + size] for start in range(0, len(alike), size)):
                ids = torch.tensor([[tokenizer.separator, *encoded[s]] for s in batch], device=machine.device)
                nats = torch.zeros(len(batch), dtype=torch.double)
                for start, first, stop in scoring.windows(length, model.config.block_size):
                    scored = (torch.arange(start, stop, device=machine.device) >= first).expand(len(batch), -1)
                    losses = scoring.read(model, ids[:, start : stop + 1], scored).nats
                    nats += losses.view(len(batch), -1).cpu().double().sum(1)
                found.update(zip(batch, (-nats).tolist(), strict=True))
                bar.update(len(batch))
    return found


def accuracies(folder: str, arm: str, files: dict[str, list[Pair]], machine: Machine) -> dict[str, float]:
    """By file, and under "all" over all the pairs."""
    sentences = [sentence for found in files.values() for pair in found for sentence in pair]
    model: scoring.Model
    if is_foreign(folder):
        model = Foreign(folder).to(machine.device)
        tokenizer = model.tokenizer(sentences[:200:2], machine)
    else:
        model, tokenizer, _ = runs.load_model(folder, arm)
        scoring.check_causal(model.to(machine.device), machine)
    score = log_probabilities(model, tokenizer, sentences, machine)
    cli.require(np.isfinite(list(score.values())).all(), f"the model in {folder} gives NaN or infinite scores")
    points = {}
    for name, found in files.items():
        margins = np.array([score[right] - score[wrong] for right, wrong in found])
        points[name] = (np.sign(margins) + 1) / 2  # 1 if it is right, and half for a tie
    points["all"] = np.concatenate(list(points.values()))
    return {name: float(scores.mean()) for name, scores in points.items()}


def kept_accuracies(folder: Path, arm: str, files: dict[str, list[Pair]], device: str) -> dict[str, float]:
    """The same, kept in the run's folder for the next call."""
    path = folder / f"probe-{digest_of([files, SOURCES['probe']])[:12]}.json"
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
