"""Run arms x seeds x rungs, skip those that are finished, and print them in the original study's layout.

    python experiments/sweep.py --arms=free,affine --seeds=3 --paras=10000,40000 --preset=cpu --jobs=2

Any other flag goes to train.py. After a kill, the same command goes on from each run's checkpoint.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import report

import checkpoint
import cli
import compare
import probe
import stats
from arms import ARMS

arms = "bpe,bpe-trained,free,translate,affine,shufroot"  # with commas between, or all
seeds = 3  # how many seeds to run
first_seed = 0  # the lowest of them
paras = "10000"  # the rungs, in training paragraphs, with commas between
pairs = ""  # minimal pairs to score each run on, as in probe.py; the accuracies go under --out, in grammar/
jobs = 1  # runs at once; they take the GPUs in turn, or share the CPU's cores
out = ""  # the folder for each finished run's log and result; by default real/runs/
runs = "runs"  # the folder for the runs' own folders

OWN = "--arms", "--seeds", "--first_seed", "--paras", "--pairs", "--jobs", "--out", "--runs", "--help", "-h"


def stored(job: compare.Job, out: Path) -> Path:
    """Where a job's result is kept. `out` may be real/, which keeps them under runs/."""
    below = out / "runs" / f"{job.folder.name}.json"
    return below if below.exists() else out / below.name


def store(job: compare.Job, out: Path) -> None:
    path = stored(job, out)
    for name, copy in (checkpoint.LOG, path.with_suffix(".log")), (checkpoint.RESULT, path):
        cli.write_text(copy, (job.folder / name).read_text(encoding="utf-8"))


def stored_grammar(job: compare.Job, out: Path, files: dict[str, list[probe.Pair]]) -> Path:
    result = stored(job, out)
    return result.parent / "grammar" / cli.digest(files)[:12] / result.name


def store_grammar(job: compare.Job, out: Path, files: dict[str, list[probe.Pair]]) -> None:
    """The score is that of the weights that were probed, which may be a stored run trained again."""
    accuracies = compare.grammar_of(job, files)
    record = {"format": 1, "bits_per_char": stats.load(job.folder / checkpoint.RESULT)["bits_per_char"]}
    record["files"] = {name: {"pairs": len(own), "accuracy": accuracies[name]} for name, own in files.items()}
    cli.write_text(stored_grammar(job, out, files), json.dumps(record, indent=1) + "\n")


def print_rung(planned: list[compare.Job], out: Path) -> None:
    counts = {job.data.tokenizer.kind: len(job.data.streams["train"]) for job in planned}
    first, *others = counts
    ratios = "".join(f"   {kind} tokens {counts[kind]:,}  {counts[kind] / counts[first]:.3f}x" for kind in others)
    print(f"\n--- {planned[0].data.splits['train'].paragraphs:,} paragraphs ---")
    print(f"  {first} tokens {counts[first]:,}{ratios}")
    tables = set()
    for job in planned:
        log = stored(job, out).with_suffix(".log").read_text(encoding="utf-8").splitlines()
        table = next(line for line in log if line.startswith("  vocab"))
        if not table.endswith("rank 0") and table not in tables:
            tables.add(table)
            print(table)
        print(log[-1], flush=True)


def closing_table(rungs: list[list[stats.Result]], names: list[str]) -> list[str]:
    contrasts = report.pairs_among(names)
    rows = [["paragraphs", *names, *(f"{a} - {b}" for a, b in contrasts)]]
    for results in rungs:
        means = [f"{fmean(r['bits_per_char'] for r in results if r['arm'] == name):.4f}" for name in names]
        gaps = [f"{fmean(stats.differences(results, *pair).values()):+.4f}" for pair in contrasts]
        rows.append([f"{results[0]['paragraphs']:,}", *means, *gaps])
    return report.in_columns(rows)


def main(argv: Sequence[str] | None = None) -> None:
    own, rest = cli.split_flags(argv, OWN)
    cfg = cli.configure(globals(), own)
    names = list(ARMS if cfg.arms == "all" else dict.fromkeys(cfg.arms.split(",")))
    cli.require(all(map(str.isdecimal, cfg.paras.split(","))), "--paras takes whole numbers with commas between")
    cli.require(cfg.seeds > 0 and cfg.jobs > 0, "--seeds and --jobs must be above 0")
    cli.require(not cli.split_flags(rest, ["--arm", "--seed"])[0], "a sweep takes --arms and --seeds")
    out, runner = Path(cfg.out or report.ROOT / "real" / "runs"), compare.Runner(Path(cfg.runs), cfg.jobs)
    files = probe.read(cfg.pairs) if cfg.pairs else {}
    rungs = []
    for rung in cfg.paras.split(","):
        all_seeds = range(cfg.first_seed, cfg.first_seed + cfg.seeds)
        flags = [[*rest, f"--paras={rung}", f"--arm={name}", f"--seed={seed}"] for seed in all_seeds for name in names]
        rungs.append([runner.plan(own) for own in flags])
    names = [job.cfg.arm for job in rungs[0][: len(names)]]
    cli.require(len(set(names)) == len(names), "a sweep takes each arm once; compare.py takes one with two settings")

    def lacks_grammar(job: compare.Job) -> bool:
        return bool(files) and not stored_grammar(job, out, files).exists()

    missing = [job for planned in rungs for job in planned if not stored(job, out).exists() or lacks_grammar(job)]
    for job in runner.finish(missing):
        if not stored(job, out).exists():
            store(job, out)
        if lacks_grammar(job):
            store_grammar(job, out, files)
    for planned in rungs:
        print_rung(planned, out)
    results = [[stats.load(stored(job, out)) for job in planned] for planned in rungs]
    print("", *closing_table(results, names), sep="\n")


if __name__ == "__main__":
    cli.run(main)
