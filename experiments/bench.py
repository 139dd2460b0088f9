"""Time whole training steps of ours and of the trainers that a researcher would otherwise use.

    python experiments/bench.py --data=wikitext --dtype=fp32

Each contender lives in its own process, so that it has its own peak memory. They take turns, a step each, so that a
change in the machine's speed meets them all. Only ratios within one run mean anything. The peers need about 8 GB.
"""

import io
import json
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import peers
import torch
from store import REAL

from lexicon import cli, hardware, train
from lexicon.files import write_text
from lexicon.flags import read_options
from lexicon.forest.format import load_forest
from lexicon.run import arms, prepare
from lexicon.settings import Config
from lexicon.tokenizer import dataset
from lexicon.training import flops, optim
from lexicon.training.batches import Batches
from lexicon.training.step import make_update

data = "wikitext"  # the text that gives the vocabulary and the batches
paras = 10000  # use the first N training paragraphs
preset = "study"  # the size of the model and the batch
arm = "free"  # every contender takes this arm's tokens, and what the preset has tuned for it
device = "auto"  # auto, cpu, cuda[:N] or mps
dtype = "auto"  # fp32 or bf16, for every contender; auto takes bf16 where the hardware has it
rounds = 7  # timed turns of each contender
only = ""  # the contenders to time, with commas between; by default all
out = ""  # the log to write; by default real/bench-DEVICE-DTYPE.log

WARM_UP = 2  # steps before the timing, in which the compilers run
MATMUL = {"cpu": 2048, "mps": 4096, "cuda": 8192}  # the side of the square product that sets the limit
Step = Callable[[torch.Tensor], object]


def ours(arm: str, compiled: bool, cfg: Config, data: dataset.Data, machine: hardware.Machine) -> Step:
    cfg = replace(cfg, arm=arm)
    model = arms.build_model(arms.resolve(cfg.arm), cfg, replace(data, forest=load_forest())).to(machine.device)
    optimizers = optim.make_optimizers(model, cfg, machine)
    optim.set_schedule(optimizers, cfg, step=10, n_steps=100, n_tokens=cfg.batch_tokens)
    return make_update(model, optimizers, cfg, machine, compiled)


def matmul(cfg: Config, data: dataset.Data, machine: hardware.Machine) -> Step:
    """As many FLOPs as a step has, in large square products."""
    n = MATMUL[machine.device.type]
    a, b, c = torch.randn(3, n, n, dtype=machine.dtype, device=machine.device)
    rows = max(round(flops.plain_step_flops(cfg, data.tokenizer.vocab_size) / (2 * n * n)), 1)
    sizes = [min(n, rows - start) for start in range(0, rows, n)]
    return lambda batch: [torch.mm(a[:size], b, out=c[:size]) for size in sizes]


def matmul_by_onednn(cfg: Config, data: dataset.Data, machine: hardware.Machine) -> Step:
    """The same through oneDNN. torch multiplies fp32 with MKL, which on some CPUs is under half as fast."""
    n = MATMUL["cpu"]
    a, b = torch.randn(2, n, n, dtype=machine.dtype)
    rows = max(round(flops.plain_step_flops(cfg, data.tokenizer.vocab_size) / (2 * n * n)), 1)
    parts, weight = [a[: rows - start].to_mkldnn() for start in range(0, rows, n)], b.to_mkldnn()
    return lambda batch: [torch.nn.functional.linear(part, weight).shape for part in parts]


def peak_bytes(machine: hardware.Machine) -> int:
    if machine.device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "win32":  # which has no `resource`
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


CONTENDERS: dict[str, Callable[..., Step]] = {
    "free": partial(ours, "free", False),
    "affine": partial(ours, "affine", False),
    "best": partial(ours, "best", False),
    "free-compiled": partial(ours, "free", True),
    "affine-compiled": partial(ours, "affine", True),
    "transformers": peers.transformers_step,
    "plain": partial(peers.plain_step, False),
    "plain-compiled": partial(peers.plain_step, True),
    "limit": matmul,
    "limit-onednn": matmul_by_onednn,
}
LIMITS = ("limit", "limit-onednn")
PEERS = ("transformers", "plain", "plain-compiled")


def serve(name: str, cfg: Config, pipe: Connection) -> None:
    """Answer each request with the seconds of a step, its batch included, and the peak bytes so far."""
    with redirect_stderr(io.StringIO()):  # the parent has said where the text is from
        cfg, data = prepare.load_data(cfg)
    with hardware.start(cfg.device, cfg.dtype) as machine:
        run, numbers, cpu = CONTENDERS[name](cfg, data, machine), count(), machine.device.type == "cpu"
        batches = Batches(data.streams["train"], cfg, machine)
        while pipe.recv():
            began, steps = time.perf_counter(), 1 if cpu else 20  # a GPU's queue needs several steps to fill
            for _ in range(steps):
                run(batches.at(next(numbers)))
            if not cpu:
                torch.accelerator.synchronize()
            seconds = (time.perf_counter() - began) / steps
            pipe.send((seconds, peak_bytes(machine)))


def measure(names: list[str], n_rounds: int, *setting: Any) -> dict[str, list[tuple[float, int]]]:
    """Each contender's (seconds, peak bytes) of every turn, the warm-up first."""
    context, turns = multiprocessing.get_context("spawn"), {}
    pipes: dict[str, Connection] = {}

    def turn(name: str) -> tuple[float, int]:
        try:
            pipes[name].send(True)
            return pipes[name].recv()
        except (EOFError, ConnectionError) as error:
            raise cli.InputError(f"{name} died, perhaps for lack of memory; leave it out with --only") from error

    for name in names:
        cli.hint(f"warming up {name}")
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(name, *setting, theirs), daemon=True).start()
        theirs.close()
        turns[name] = [turn(name) for _ in range(WARM_UP)]
    for number in range(n_rounds):
        cli.hint(f"round {number + 1} of {n_rounds}")
        for name in names if number % 2 else reversed(names):
            turns[name].append(turn(name))
    for pipe in pipes.values():
        pipe.send(False)
    for process in context.active_children():
        process.join()
    return turns


def report(turns: dict[str, list[tuple[float, int]]], batch_tokens: int) -> list[str]:
    """A ratio is the median of the rounds' own ratios."""
    seconds = {name: [s for s, _ in found[WARM_UP:]] for name, found in turns.items()}
    medians = {name: median(times) for name, times in seconds.items()}
    peer, limit = (min(medians.keys() & kind, key=medians.__getitem__, default=None) for kind in (PEERS, LIMITS))

    def speed(name: str, against: str | None) -> float:
        pairs = zip(seconds.get(against or "", []), seconds[name], strict=False)
        return median([theirs / mine for theirs, mine in pairs] or [float("nan")])

    lines = [f"{'':16}{'tokens/s':>10}{'slowest':>10}{'fastest':>10}  first step s  peak GB  x peer  of limit"]
    for name, times in seconds.items():
        rates = "".join(f"{batch_tokens / s:10,.0f}" for s in (median(times), max(times), min(times)))
        start = f"{turns[name][0][0]:14.1f}{turns[name][-1][1] / 1e9:9.2f}"
        lines.append(f"{name:16}{rates}{start}{speed(name, peer):8.2f}{speed(name, limit):10.0%}")
    lines.append(f"the fastest peer is {peer}, and the fastest product {limit}")
    for free, shared in ("free", "affine"), ("free", "best"), ("free-compiled", "affine-compiled"):
        if free in seconds and shared in seconds:
            lines.append(f"a step of {shared} takes {speed(free, shared) - 1:+.1%} over one of {free}")
    return lines + [f"seconds, {name}: {' '.join(f'{s:.4g}' for s in times)}" for name, times in seconds.items()]


def main(argv: Sequence[str] | None = None) -> None:
    options = read_options(globals(), argv)
    names = options.only.split(",") if options.only else list(CONTENDERS)
    cli.require(set(names) <= set(CONTENDERS), f"--only takes some of {','.join(CONTENDERS)}")
    cli.require(options.rounds > 0, "--rounds must be above 0")
    passed = "data", "paras", "preset", "arm", "device", "dtype"
    cfg = train.configure([f"--{key}={getattr(options, key)}" for key in passed])
    with hardware.start(cfg.device, cfg.dtype) as machine:
        about = machine.describe()
    if "limit" in names and "limit-onednn" not in names:
        names.append("limit-onednn")
    if about["device"] != "cpu" or not torch.backends.mkldnn.is_available():
        names = [name for name in names if name != "limit-onednn"]
    cfg, data = prepare.load_data(cfg)
    cost = flops.plain_step_flops(cfg, data.tokenizer.vocab_size)
    lines = [
        f"L{cfg.n_layer} d{cfg.n_embd}, vocab {data.tokenizer.vocab_size:,}, "
        f"{cfg.batch_size} x {cfg.block_size} tokens, {cfg.trunk}, {cfg.optimizer}, "
        f"{cost:.4g} FLOPs a step, {options.rounds} rounds, {cfg.data}",
        json.dumps(about | {name: version(name) for name in ("torch", "transformers")}),
    ]
    turns = measure(names, options.rounds, cfg)
    text = "\n".join(lines + report(turns, cfg.batch_size * cfg.block_size)) + "\n"
    print(text, end="")
    path = Path(options.out or REAL / f"bench-{about['device']}-{about['dtype']}.log")
    write_text(path, text)


if __name__ == "__main__":
    cli.run(main)
