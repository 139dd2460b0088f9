"""Where one arm saves bits over another that has the same tokens, by kind of token.

    python experiments/savings.py --arms=best,bpe-trained

It scores the test split with the checkpoints that a sweep left under runs/, and pairs them by seed.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import report
from lexicon.model import entry_of, shape_of

from lexicon import cli, corpus, forests, hardware, pairing, scoring, stats
from lexicon.runs import RESULT, load_model, own_corpus

arms = "best,bpe-trained"  # the first less the second
runs = "runs"  # the folder of the runs' own folders
device = "auto"  # auto, cpu, cuda[:N] or mps

KINDS = "inflected", "capitalised", "rare", "other"  # a token is of the first that fits
RARE = 50  # a rare token occurs fewer times than this in the training text


def kinds_of(tokens: Sequence[str], counts: np.ndarray) -> np.ndarray:
    """Each token's index in KINDS."""
    inflected, found = forests.load()["parent"], []
    for token, count in zip(tokens, counts, strict=True):
        word = token.removeprefix(shape_of(token)[0])
        found.append([entry_of(token) in inflected, word[:1].isupper(), count < RARE, True].index(True))
    return np.array(found)


def by_kind(result: pairing.Result, machine: hardware.Machine) -> tuple[np.ndarray, np.ndarray]:
    """Each kind's share of the test split's tokens, and its part of the run's bits/char."""
    model, tokenizer, meta = load_model(result["folder"])
    splits = own_corpus(meta)
    same = corpus.hashes(splits) == meta["corpus"]
    cli.require(same, f"{meta['config']['data']} has changed since {result['folder']} was trained")
    seen, ids = (np.concatenate([*map(tokenizer.encode_paragraph, splits[split])]) for split in ("train", "test"))
    kinds = kinds_of(tokenizer.tokens, np.bincount(seen, minlength=tokenizer.vocab_size))[ids]
    scored = scoring.token_bits(model.to(machine.device), ids, tokenizer.separator, machine)
    bits = np.bincount(kinds, np.concatenate([own for _, own in scored]), len(KINDS))
    return np.bincount(kinds, minlength=len(KINDS)) / len(ids), bits / splits["test"].chars


def table(pairs: Sequence[tuple[pairing.Result, pairing.Result]], machine: hardware.Machine) -> list[str]:
    gaps = []
    for first, second in pairs:
        (shares, a), (others, b) = by_kind(first, machine), by_kind(second, machine)
        cli.require(np.array_equal(shares, others), f"{first['arm']} and {second['arm']} have different tokens")
        gaps.append(a - b)
    rows = [
        [kind, f"{share:.1%}", str(stats.estimate(gap)), str(len(pairs))]
        for kind, share, gap in zip([*KINDS, "all"], [*shares, 1], [*np.transpose(gaps), np.sum(gaps, 1)], strict=True)
    ]
    return report.markdown("kind, of the tokens, bits/char, seeds", rows)


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    first, _, second = cfg.arms.partition(",")
    results = [pairing.load(path) | {"folder": path.parent} for path in Path(cfg.runs).glob(f"*/{RESULT}")]
    groups = {name: own for name, own in report.group(results).items() if pairing.differences(own, first, second)}
    cli.require(groups, f"{cfg.runs} has no two runs of --arms={cfg.arms} with the same seed and setting")
    with hardware.start(cfg.device) as machine:
        for name, own in groups.items():
            a, b = pairing.by_seed(own, first), pairing.by_seed(own, second)
            lines = table([(a[seed], b[seed]) for seed in a if seed in b], machine)
            print(f"`{first}` - `{second}`: {name}", *lines, "", sep="\n", flush=True)


if __name__ == "__main__":
    cli.run(main)
