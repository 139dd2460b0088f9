"""Run arms x seeds x rungs, skip those that are finished, and print them in the original study's layout.

    python experiments/sweep.py --arms=free,affine --seeds=3 --paras=10000,40000 --preset=cpu --jobs=2

Any other flag goes to train.py. After a kill, the same command goes on from each run's checkpoint.
"""

import fcntl
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from statistics import fmean
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import paired
import torch

import build_dictionary
import checkpoint
import cli
import corpus
import hardware
import tokenize_words
import train
from arms import ARMS, load_prior

arms = "bpe,bpe-trained,free,translate,affine,shufroot"  # with commas between, or all
seeds = 3  # how many seeds to run
first_seed = 0  # the lowest of them
paras = "10000"  # the rungs, in training paragraphs, with commas between
jobs = 1  # runs at once; they take the GPUs in turn, or share the CPU's cores
out = ""  # the folder for each finished run's log and result; by default real/
runs = "runs"  # the folder for the runs' own folders

OWN = "--arms", "--seeds", "--first_seed", "--paras", "--jobs", "--out", "--runs", "--help", "-h"


class Run(NamedTuple):
    name: str
    flags: list[str]
    dictionary: str | None  # its hash


def plan(cfg: cli.Config, names: list[str], rung: int, rest: list[str]) -> tuple[list[str], list[Run]]:
    """A rung's opening lines and its runs. This fills the caches, so that jobs do not each do so."""
    common = train.configure([*rest, f"--paras={rung}"])
    splits, tokens, hashes = corpus.load(common.data, rung), {}, {}
    for name in names:
        arm = ARMS[name]
        hashes[name] = (
            cli.digest(build_dictionary.find(arm.forest, common.dictionary)["parent"]) if arm.forest else None
        )
        vocab = train.configure([*rest, f"--arm={name}"]).vocab
        fitted, streams = tokenize_words.cached(Path(common.cache), splits, arm.tokenizer, vocab, common.dictionary)
        tokens[arm.tokenizer] = len(streams["train"])
        if arm.bert:
            load_prior(common, fitted.tokens, splits["train"].sha256)
    first, *others = tokens
    counts = "".join(f"   {kind} tokens {tokens[kind]:,}  {tokens[kind] / tokens[first]:.3f}x" for kind in others)
    with hardware.start(common.device, common.dtype) as machine:  # only runs alike in these pair, so each has its own
        where = "{device}-{dtype}".format_map(machine.describe())
    found = []
    for seed in range(cfg.first_seed, cfg.first_seed + cfg.seeds):
        for name in names:
            flags = [*rest, f"--paras={rung}", f"--arm={name}", f"--seed={seed}"]
            found.append(Run(f"{train.name_run(train.configure(flags), splits)}-{where}", flags, hashes[name]))
    return [
        "",
        f"--- {splits['train'].paragraphs:,} paragraphs ---",
        f"  {first} tokens {tokens[first]:,}{counts}",
    ], found


def job_environments(n_jobs: int) -> list[dict[str, str]]:
    """A job's share of the cores, and its GPU."""
    if n_jobs == 1:
        return [{}]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(i) for i in range(torch.cuda.device_count())]
    cores = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // n_jobs, 1))}
    return [cores | ({"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {}) for i in range(n_jobs)]


def finish(run: Run, cfg: cli.Config, idle: SimpleQueue[dict[str, str]]) -> paired.Result:
    """The run's result, after training it if need be."""
    path, folder = Path(cfg.out, f"{run.name}.json"), Path(cfg.runs, run.name)
    if not path.exists():
        environment = idle.get()
        try:
            # The child inherits the lock, so one that outlives a killed sweep is waited for, and never run twice.
            with open(folder.with_name(f".{run.name}.stderr"), "a+b") as said:
                fcntl.flock(said, fcntl.LOCK_EX)
                cli.hint(f"training {folder}")
                command = [sys.executable, train.__file__, *run.flags, f"--out={folder}", "--resume"]
                done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=said, env=os.environ | environment)
                said.seek(0)
                last = said.read().decode(errors="replace").strip().splitlines()[-1:]
                cli.require(done.returncode == 0, f"{folder} stopped with status {done.returncode}: {''.join(last)}")
                for name, copy in (checkpoint.LOG, path.with_suffix(".log")), (checkpoint.RESULT, path):
                    with cli.atomic(copy) as file:
                        file.write((folder / name).read_bytes())
        finally:
            idle.put(environment)
    result = paired.load(path)
    same = result["dictionary_sha256"] == run.dictionary
    cli.require(same, f"{path} was trained with another dictionary; choose another --out and --runs")
    return result


def closing_table(rungs: list[list[paired.Result]], names: list[str]) -> list[str]:
    contrasts = [pair for pair in paired.CONTRASTS if set(pair) <= set(names)]
    rows = [["paragraphs", *names, *(f"{a} - {b}" for a, b in contrasts)]]
    for results in rungs:
        means = [f"{fmean(r['bits_per_char'] for r in results if r['arm'] == name):.4f}" for name in names]
        gaps = [f"{fmean(paired.differences(results, *pair).values()):+.4f}" for pair in contrasts]
        rows.append([f"{results[0]['paragraphs']:,}", *means, *gaps])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = ("  ".join(map(str.rjust, row, widths)) for row in rows)
    return ["", "=" * len(header), header, "-" * len(header), *body]


def main(argv: Sequence[str] | None = None) -> None:
    own, rest = cli.split_flags(argv, OWN)
    cfg = cli.configure(globals(), own)
    names = list(ARMS if cfg.arms == "all" else dict.fromkeys(cfg.arms.split(",")))
    cli.require(set(names) <= set(ARMS), f"--arms takes all, or some of {','.join(ARMS)}")
    cli.require(all(map(str.isdecimal, cfg.paras.split(","))), "--paras takes whole numbers with commas between")
    cli.require(cfg.seeds > 0 and cfg.jobs > 0, "--seeds and --jobs must be above 0")
    cli.require(not cli.split_flags(rest, ["--arm", "--seed"])[0], "a sweep takes --arms and --seeds")
    rungs = [plan(cfg, names, int(rung), rest) for rung in cfg.paras.split(",")]
    cfg.out = cfg.out or Path(train.__file__).parent / "real"
    for folder in cfg.out, cfg.runs:
        Path(folder).mkdir(parents=True, exist_ok=True)
    idle: SimpleQueue[dict[str, str]] = SimpleQueue()
    for environment in job_environments(cfg.jobs):
        idle.put(environment)
    pool, results = ThreadPoolExecutor(cfg.jobs), []
    try:
        futures = {run.name: pool.submit(finish, run, cfg, idle) for _, found in rungs for run in found}
        for opening, found in rungs:
            print(*opening, sep="\n", flush=True)
            tables = set()
            for run in found:
                futures[run.name].result()
                log = Path(cfg.out, f"{run.name}.log").read_text(encoding="utf-8").splitlines()
                table = next(line for line in log if line.startswith("  vocab"))
                if not table.endswith("rank 0") and table not in tables:
                    tables.add(table)
                    print(table)
                print(log[-1], flush=True)
            results.append([futures[run.name].result() for run in found])
    finally:
        pool.shutdown(cancel_futures=True)
    print(*closing_table(results, names), sep="\n")


if __name__ == "__main__":
    cli.run(main)
