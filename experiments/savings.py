"""Where one arm saves bits over another that has the same tokens, by kind of token.

    python experiments/savings.py --arms=best,bpe-trained

It scores the test split with the checkpoints that a sweep left under runs/, and pairs them by seed.
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import paired
import report
import torch

import build_dictionary
import checkpoint
import cli
import corpus
import evaluate
import hardware
from model import shape_of

arms = "best,bpe-trained"  # the first less the second
runs = "runs"  # the folder of the runs' own folders
device = "auto"  # auto, cpu, cuda[:N] or mps

KINDS = "inflected", "capitalised", "rare", "other"  # a token is of the first that fits
RARE = 50  # a rare token occurs fewer times than this in the training text


def kinds_of(tokens: Sequence[str], counts: np.ndarray) -> np.ndarray:
    """Each token's index in KINDS."""
    inflected, found = build_dictionary.load()["parent"], []
    for token, count in zip(tokens, counts, strict=True):
        word = token.removeprefix(shape_of(token)[0])
        found.append([word.lower() in inflected, word[:1].isupper(), count < RARE, True].index(True))
    return np.array(found)


def by_kind(result: paired.Result, machine: hardware.Machine) -> tuple[np.ndarray, np.ndarray]:
    """Each kind's share of the test split's tokens, and its part of the run's bits/char."""
    model, tokenizer, config = checkpoint.load_model(result["folder"])
    splits = corpus.load(config["data"], config["paras"])
    same = {split: text.sha256 for split, text in splits.items()} == result["corpus_sha256"]
    cli.require(same, f"{config['data']} has changed since {result['folder']} was trained")
    seen, ids = (np.concatenate([*map(tokenizer.encode_paragraph, splits[split])]) for split in ("train", "test"))
    kinds = kinds_of(tokenizer.tokens, np.bincount(seen, minlength=tokenizer.vocab_size))[ids]
    nats = torch.cat([*evaluate.token_nats(model.to(machine.device), ids, tokenizer.separator, machine)]).numpy()
    bits = np.bincount(kinds, nats / math.log(2), len(KINDS))
    return np.bincount(kinds, minlength=len(KINDS)) / len(ids), bits / splits["test"].chars


def table(pairs: Sequence[tuple[paired.Result, paired.Result]], machine: hardware.Machine) -> list[str]:
    gaps = []
    for first, second in pairs:
        (shares, a), (others, b) = by_kind(first, machine), by_kind(second, machine)
        cli.require(np.array_equal(shares, others), f"{first['arm']} and {second['arm']} have different tokens")
        gaps.append(a - b)
    rows = [
        [kind, f"{share:.1%}", str(paired.estimate(gap)), str(len(pairs))]
        for kind, share, gap in zip([*KINDS, "all"], [*shares, 1], [*np.transpose(gaps), np.sum(gaps, 1)], strict=True)
    ]
    return report.markdown("kind, of the tokens, bits/char, seeds", rows)


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    first, _, second = cfg.arms.partition(",")
    results = [paired.load(path) | {"folder": path.parent} for path in Path(cfg.runs).glob(f"*/{checkpoint.RESULT}")]
    groups = {name: own for name, own in report.group(results).items() if paired.differences(own, first, second)}
    cli.require(groups, f"{cfg.runs} has no two runs of --arms={cfg.arms} with the same seed and setting")
    with hardware.start(cfg.device) as machine:
        for name, own in groups.items():
            a, b = paired.by_seed(own, first), paired.by_seed(own, second)
            lines = table([(a[seed], b[seed]) for seed in a if seed in b], machine)
            print(f"`{first}` - `{second}`: {name}", *lines, "", sep="\n", flush=True)


if __name__ == "__main__":
    cli.run(main)
