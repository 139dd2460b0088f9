"""Time whole runs of `small`, start-up and scoring included, against those of another version of this project.

    git worktree add ../other df502af
    python experiments/bench_release.py --other=../other --data=PATH

Each run has one core and an empty cache. The versions run side by side, so a change in the machine's speed meets both.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lexicon import cli

other = ""  # a folder that has the other version's train.py
data = "wikitext"  # wikitext, a file or a folder
paras = 10000  # use the first N training paragraphs
vocabs = "18000,4000"  # with commas between
tflops = 25.0  # of each run
dtype = "auto"  # fp32 or bf16, for both

ROOT = Path(__file__).resolve().parents[1]


def timed(root: Path, flags: list[str]) -> tuple[float, float, dict[str, Any]]:
    """A run's seconds, its peak GB, and its result."""
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "said"), "w+", encoding="utf-8") as said:
        command = [sys.executable, str(root / "train.py"), *flags, f"--cache={scratch}/cache", f"--out={scratch}/run"]
        own = {"PYTHONPATH": str(root), "OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=said, stderr=said, env=os.environ | own)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        said.seek(0)
        cli.require(process.returncode == 0, f"{root} stopped: {''.join(said.read().strip().splitlines()[-1:])}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        return seconds, peak, json.loads(Path(scratch, "run", "result.json").read_bytes())


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    cli.require(cfg.other and Path(cfg.other, "train.py").exists(), "--other takes a folder that has a train.py")
    flags = ["--preset=small", "--arm=bpe-trained", "--device=cpu", "--seed=1"]
    flags += [f"--{key}={vars(cfg)[key]}" for key in ("data", "paras", "tflops", "dtype")]
    print(" ".join(flags))
    roots = {"other": Path(cfg.other).resolve(), "this": ROOT}
    with ThreadPoolExecutor(2) as pool:
        runs = {
            vocab: [pool.submit(timed, root, [*flags, f"--vocab={vocab}"]) for root in roots.values()]
            for vocab in cfg.vocabs.split(",")
        }
        for vocab, pair in runs.items():
            for name, (seconds, peak, result) in zip(roots, (run.result() for run in pair), strict=True):
                score = f"valid bits/char {result['valid']['bits_per_char']:.4f}"
                about = f"{result['steps']} steps, {result['seconds']:.0f} s in the loop, {result['hardware']}"
                print(f"vocab {vocab:>6}  {name:<5} {seconds:7.1f} s  {peak:.2f} GB  {score}  {about}")
            print(f"vocab {vocab:>6}  this takes {pair[1].result()[0] / pair[0].result()[0]:.2f} of the other's time")


if __name__ == "__main__":
    cli.run(main)
