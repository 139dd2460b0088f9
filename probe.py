"""Does a model know grammar? Print how often it prefers the right sentence of a minimal pair.

    python probe.py runs/my-run --pairs=blimp/

The folder is a run, or a Hugging Face causal model. A sentence is scored as a paragraph of its own, by its total
log-probability, and a tie counts half.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

import checkpoint
import cli
import corpus
import evaluate
import hardware
from hardware import Machine
from tokenize_words import Tokenizer

pairs = ""  # a file or folder in the layout of BLiMP, RuBLiMP, CLAMS or MultiBLiMP
arm = ""  # the run's Python file again, if it defines a tokenizer
device = "auto"  # auto, cpu, cuda[:N] or mps

Pair = tuple[str, str]  # the right sentence, and the wrong one
COLUMNS = [("sentence_good", "sentence_bad"), ("source_sentence", "target_sentence"), ("sen", "wrong_sen")]


def read_clams(path: Path) -> Iterator[Pair]:
    """A line that starts with True, then one or more that start with False."""
    right, used = "", True
    for number, line in enumerate(corpus.read_lines(path), 1):
        if line.strip():
            label, *sentence = line.split(maxsplit=1)
            fits = sentence and (used if label == "True" else label == "False" and right)
            cli.require(fits, f"{path}, line {number}: expected a line of True and a sentence, then one of False")
            used = label == "False"
            if used:
                yield right, sentence[0]
            else:
                right = sentence[0]
    cli.require(used, f"{path} ends with a True line that has no False line")


def read_file(path: Path) -> list[Pair]:
    corpus.refuse_pointer(path)
    opening = corpus.first_line(path)
    if opening.startswith(("True", "False")):
        return [(right.strip(), wrong.strip()) for right, wrong in read_clams(path)]
    if opening.startswith("{"):
        lines = enumerate(corpus.read_lines(path), 1)
        records = [corpus.parse_json(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    else:
        records = list(corpus.read_table(path, []))
    found = []
    for number, record in enumerate(records, 1):
        columns = [names for names in COLUMNS if isinstance(record, dict) and record.keys() >= set(names)]
        cli.require(columns, f"{path}, pair {number}: expected the fields {', or '.join(map(' and '.join, COLUMNS))}")
        right, wrong = (record[name] for name in columns[0])
        both = all(isinstance(sentence, str) and sentence.strip() for sentence in (right, wrong))
        cli.require(both, f"{path}, pair {number}: a sentence is missing")
        found.append((right.strip(), wrong.strip()))
    cli.require(found, f"{path} has no pairs")
    return found


def read(name: str) -> dict[str, list[Pair]]:
    """Each file's pairs."""
    root = Path(name)
    cli.require(name and root.exists(), f"no such file or folder: {name!r}; give --pairs some minimal pairs")
    if not root.is_dir():
        return {root.name: read_file(root)}
    left_out: list[Path] = []
    files = corpus.drop_copies(list(corpus.walk(root, set(), left_out)), left_out)
    if left_out:
        cli.hint(f"{root}: left out: {', '.join(path.relative_to(root).as_posix() for path in left_out)}")
    cli.require(files, f"{name} has no files of pairs")
    return {path.relative_to(root).as_posix(): read_file(path) for path in files}


@torch.no_grad()
def log_probabilities(
    model: evaluate.Model, tokenizer: Tokenizer, sentences: Sequence[str], machine: Machine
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
                for start, first, stop in evaluate.windows(length, model.config.block_size):
                    scored = (torch.arange(start, stop, device=machine.device) >= first).expand(len(batch), -1)
                    losses = evaluate.nats_of(model, ids[:, start : stop + 1], scored)
                    nats += losses.view(len(batch), -1).cpu().double().sum(1)
                found.update(zip(batch, (-nats).tolist(), strict=True))
                bar.update(len(batch))
    return found


def accuracies(folder: str, arm: str, files: dict[str, list[Pair]], machine: Machine) -> dict[str, float]:
    """By file, and under "all" over all the pairs."""
    sentences = [sentence for found in files.values() for pair in found for sentence in pair]
    model: evaluate.Model
    if evaluate.is_foreign(folder):
        model = evaluate.Foreign(folder).to(machine.device)
        tokenizer = model.tokenizer(sentences[:200:2], machine)
    else:
        model, tokenizer, _ = checkpoint.load_model(folder, arm)
        evaluate.check_causal(model.to(machine.device), machine)
    score = log_probabilities(model, tokenizer, sentences, machine)
    points = {}
    for name, found in files.items():
        margins = np.array([score[right] - score[wrong] for right, wrong in found])
        points[name] = (np.sign(margins) + 1) / 2  # 1 if it is right, and half for a tie
    points["all"] = np.concatenate(list(points.values()))
    return {name: float(own.mean()) for name, own in points.items()}


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv, folder=True)
    files = read(cfg.pairs)
    found = accuracies(cfg.folder, cfg.arm, files, Machine(hardware.pick_device(cfg.device)))
    for name, own in files.items():
        print(f"  {found[name]:.4f}  {len(own):>7,}  {name}")
    print(f"accuracy {found['all']:.4f}  pairs {sum(map(len, files.values())):,}")


if __name__ == "__main__":
    cli.run(main)
