"""Run arms x seeds x rungs, skip those that are finished, and print them in the original study's layout.

    python experiments/sweep.py --arms=free,affine --seeds=3 --paras=10000,40000 --preset=cpu --jobs=2

Any other flag goes to train.py. After a kill, the same command goes on from each run's checkpoint.
"""

import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import report
import store
from store import Stored

from lexicon import cli, probe, train
from lexicon.comparison import pairing
from lexicon.comparison.jobs import Job, Runner
from lexicon.corpus import minimal_pairs
from lexicon.corpus.minimal_pairs import Pair
from lexicon.files import digest_of, write_text
from lexicon.flags import read_options, split_flags
from lexicon.run.arms import ARMS
from lexicon.run.runs import LOG, RESULT, is_same, meta_of

arms = "bpe,bpe-trained,free,translate,affine,shufroot"  # with commas between, or all
seeds = 3  # how many seeds to run
first_seed = 0  # the lowest of them
paras = "10000"  # the rungs, in training paragraphs, with commas between
pairs = ""  # minimal pairs to score each run on, as in probe.py; the accuracies go under --out, in grammar/
jobs = 1  # runs at once; they take the GPUs in turn, or share the CPU's cores
out = ""  # the folder for each finished run's log and result; by default real/runs/
runs = "runs"  # the folder for the runs' own folders

NOT_PASSED_ON = "--arms", "--seeds", "--first_seed", "--paras", "--pairs", "--jobs", "--out", "--runs", "--help", "-h"


def find(job: Job, stored: list[Stored]) -> Stored | None:
    """The stored run that has this job's text, tokens and method, on the same kind of device in the same precision."""
    for run in stored:
        result = run.result
        same_place = all(result["hardware"][key] == job.hardware[key] for key in ("device", "dtype"))
        same_length = result["train_tokens"] == len(job.data.streams["train"])  # early runs lack their tokens' hash
        if same_place and same_length and is_same(meta_of(result), job.meta):
            return run
    return None


def keep(job: Job, out: Path) -> None:
    for name, suffix in (LOG, "log"), (RESULT, "json"):
        write_text(out / f"{job.folder.name}.{suffix}", (job.folder / name).read_text(encoding="utf-8"))


def keep_grammar(job: Job, files: dict[str, list[Pair]], path: Path) -> None:
    """The score is that of the weights that were probed, which may be a stored run trained again."""
    accuracies = probe.kept_accuracies(job.folder, job.cfg.arm, files, job.cfg.device)
    record = {"format": 1, "bits_per_char": pairing.load(job.folder / RESULT)["bits_per_char"]}
    record["files"] = {name: {"pairs": len(in_file), "accuracy": accuracies[name]} for name, in_file in files.items()}
    write_text(path, json.dumps(record, indent=1) + "\n")


def print_rung(planned: list[Job], found: list[Stored]) -> None:
    counts = {job.data.tokenizer.kind: len(job.data.streams["train"]) for job in planned}
    first, *others = counts
    ratios = "".join(f"   {kind} tokens {counts[kind]:,}  {counts[kind] / counts[first]:.3f}x" for kind in others)
    print(f"\n--- {planned[0].data.splits['train'].paragraphs:,} paragraphs ---")
    print(f"  {first} tokens {counts[first]:,}{ratios}")
    tables = set()
    for run in found:
        log = run.log().splitlines()
        table = next(line for line in log if line.startswith("  vocab"))
        if not table.endswith("rank 0") and table not in tables:
            tables.add(table)
            print(table)
        print(log[-1], flush=True)


def closing_table(rungs: list[list[pairing.Result]], names: list[str]) -> list[str]:
    contrasts = report.pairs_among(names)
    rows = [["paragraphs", *names, *(f"{a} - {b}" for a, b in contrasts)]]
    for results in rungs:
        means = [f"{fmean(r['bits_per_char'] for r in results if r['arm'] == name):.4f}" for name in names]
        gaps = [f"{fmean(pairing.differences(results, *pair).values()):+.4f}" for pair in contrasts]
        rows.append([f"{results[0]['paragraphs']:,}", *means, *gaps])
    return in_columns(rows)


def in_columns(rows: list[list[str]]) -> list[str]:
    """The original study's closing table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = ("  ".join(map(str.rjust, row, widths)) for row in rows)
    return ["=" * len(header), header, "-" * len(header), *body]


class Sweep(NamedTuple):
    rungs: list[list[Job]]
    names: list[str]  # of its arms
    pairs: dict[str, list[Pair]]


def plan(argv: Sequence[str] | None, runner: Runner) -> Sweep:
    for_sweep, rest = split_flags(argv, NOT_PASSED_ON)
    cfg = read_options(globals(), for_sweep)
    names = list(ARMS if cfg.arms == "all" else dict.fromkeys(cfg.arms.split(",")))
    cli.require(all(map(str.isdecimal, cfg.paras.split(","))), "--paras takes whole numbers with commas between")
    cli.require(cfg.seeds > 0 and cfg.jobs > 0, "--seeds and --jobs must be above 0")
    cli.require(not split_flags(rest, ["--arm", "--seed"])[0], "a sweep takes --arms and --seeds")
    files = minimal_pairs.read(cfg.pairs) if cfg.pairs else {}
    rungs = []
    for rung in cfg.paras.split(","):
        all_seeds = range(cfg.first_seed, cfg.first_seed + cfg.seeds)
        flags = [[*rest, f"--paras={rung}", f"--arm={name}", f"--seed={seed}"] for seed in all_seeds for name in names]
        rungs.append([runner.plan(argv) for argv in flags])
    names = [job.cfg.arm for job in rungs[0][: len(names)]]
    cli.require(len(set(names)) == len(names), "a sweep takes each arm once; compare.py takes one with two settings")
    return Sweep(rungs, names, files)


def print_sweep(sweep: Sweep, stored: list[Stored]) -> None:
    results = []
    for planned in sweep.rungs:
        found = [run for job in planned if (run := find(job, stored))]
        print_rung(planned, found)
        results.append([run.result for run in found])
    print("", *closing_table(results, sweep.names), sep="\n")


def together(argvs: Sequence[Sequence[str] | None]) -> None:
    """Sweeps whose runs wait in one line, so that no core is idle. All take the first one's --jobs and folders."""
    cfg = read_options(globals(), split_flags(argvs[0], NOT_PASSED_ON)[0])
    out, runner = Path(cfg.out or store.REAL / "runs"), Runner(train, Path(cfg.runs), cfg.jobs, any_code=True)
    sweeps = [plan(argv, runner) for argv in argvs]
    everywhere = out if cfg.out else store.REAL
    stored, missing, pairs_of = store.read(everywhere), [], {}
    for sweep in sweeps:
        key = digest_of(sweep.pairs)[:12]
        for job in chain(*sweep.rungs):
            if not (run := find(job, stored)) or (sweep.pairs and key not in run.result["grammar"]):
                missing.append(job)
                pairs_of[job.folder] = key, sweep.pairs

    for job in runner.finish(missing):
        key, files = pairs_of[job.folder]
        if not (run := find(job, stored)):
            keep(job, out)
        if files:
            keep_grammar(job, files, out / "grammar" / key / f"{run.result['name'] if run else job.folder.name}.json")
    stored = store.read(everywhere)
    for sweep in sweeps:
        print_sweep(sweep, stored)


def main(argv: Sequence[str] | None = None) -> None:
    together([argv])


if __name__ == "__main__":
    cli.run(main)
