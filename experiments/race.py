"""How long does our recipe take to reach the final score of a nanoGPT-style trainer?

    python experiments/race.py --data=PATH --budgets=1.5,3,6,12

The peer is a compiled GPT-2 under AdamW, with the BPE and all the values that the cpu preset has tuned for the
baseline. Then --preset=auto trains at each budget, with its whole schedule, until it has passed the peer. Times leave
out tokenizing, compiling and scoring. Ours include its calibration.
"""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import peers
import torch

from lexicon import cli, hardware, train
from lexicon.comparison import stats
from lexicon.flags import read_options
from lexicon.run import arms, prepare
from lexicon.settings import Config
from lexicon.tokenizer.dataset import Data
from lexicon.training import calibration, flops, optim, scoring
from lexicon.training.batches import Batches
from lexicon.training.step import make_step

data = "wikitext"  # wikitext, a file or a folder
paras = 10000  # use the first N training paragraphs
tflops = 25.0  # the peer's budget
budgets = "5,7,10,14"  # ours, in TFLOPs, from the smallest, with commas between
device = "auto"  # auto, cpu, cuda[:N] or mps
dtype = "auto"  # fp32 or bf16, for both


def race(
    take_step: Callable[[int], object], finish: Callable[[], Any], n_steps: int, text: Data, machine: hardware.Machine
) -> tuple[float, float]:
    """The seconds of training, and the validation split's bits/char. `finish` gives the model to score."""
    take_step(0)  # in which the compiler runs
    began = time.perf_counter()
    for step in range(1, n_steps):
        take_step(step)
    model = finish()
    model.table().sum().item()  # waits for a GPU
    seconds = time.perf_counter() - began
    bits = scoring.total_bits(model, text.streams["valid"], text.tokenizer.separator, machine)
    return seconds, bits / text.splits["valid"].chars


def steps_of(cfg: Config, text: Data) -> int:
    return flops.count_steps(cfg, len(text.streams["train"]), flops.plain_step_flops(cfg, text.tokenizer.vocab_size))


def race_peer(cfg: Config, text: Data, machine: hardware.Machine) -> tuple[float, float]:
    torch.manual_seed(0)
    peer = peers.PlainGPT(cfg, text.tokenizer.vocab_size).to(machine.device)
    rest = [p for p in peer.parameters() if p is not peer.table()]
    groups = [{"params": [peer.table()], "peak": cfg.table_lr}, {"params": rest, "peak": cfg.lr}]
    adamw = torch.optim.AdamW(groups, fused=True)
    update = peers.usual_step(peer, torch.compile(peer), cfg, machine, adamw)
    batches, n_steps = Batches(text.streams["train"], cfg, machine), steps_of(cfg, text)

    def take_step(step: int) -> None:
        optim.set_schedule({"adamw": adamw}, cfg, step, n_steps, len(batches.tokens))
        update(batches.at(step))

    return race(take_step, lambda: peer, n_steps, text, machine)


def race_ours(cfg: Config, machine: hardware.Machine) -> tuple[float, float]:
    cfg, text = prepare.load_data(cfg)
    model = arms.build_model(arms.resolve(cfg.arm), cfg, text).to(machine.device)
    batches = Batches(text.streams["train"], cfg, machine, text.tokenizer.spellings)
    optimizers = optim.make_optimizers(model, cfg, machine)
    n_steps = flops.count_steps(cfg, len(batches.tokens), flops.step_flops(model, cfg))

    def finish() -> Any:
        averaged = optim.averaged(model, optimizers)
        calibration.calibrate(averaged, text.streams["valid"], text.tokenizer.separator, machine, choose_memory=True)
        return averaged

    return race(make_step(model, optimizers, batches, n_steps), finish, n_steps, text, machine)


def main(argv: Sequence[str] | None = None) -> None:
    options = read_options(globals(), argv)
    common = [f"--data={options.data}", f"--paras={options.paras}", f"--device={options.device}"]
    ours = [train.configure([*common, "--preset=auto", f"--tflops={budget}"]) for budget in options.budgets.split(",")]
    theirs = train.configure([*common, "--arm=bpe-trained", "--preset=cpu", f"--tflops={options.tflops}"])
    theirs, text = prepare.load_data(theirs)
    with hardware.start(options.device, options.dtype) as machine:
        print(f"{options.data}, {options.paras:,} paragraphs, vocab {text.tokenizer.vocab_size:,}")
        print(json.dumps(machine.describe()))
        their_seconds, goal = race_peer(theirs, text, machine)
        print(f"  peer  {options.tflops:5g} TFLOPs {their_seconds:7.1f} s  valid bits/char {goal:.4f}", flush=True)

        curve = {}
        for cfg in ours:
            seconds, score = race_ours(cfg, machine)
            curve[seconds] = score
            print(f"  ours  {cfg.tflops:5g} TFLOPs {seconds:7.1f} s  valid bits/char {score:.4f}", flush=True)
            if score <= goal:
                break
    if needed := stats.compute_to_reach(goal, curve):
        print(f"ours reaches the peer's score in {needed / their_seconds:.2f} of its time, between measured points")
    elif score <= goal:
        print(f"ours passes the peer's score in {seconds / their_seconds:.2f} of its time; a smaller budget may too")
    else:
        print("the peer's score does not lie between two of ours; try other --budgets")


if __name__ == "__main__":
    cli.run(main)
