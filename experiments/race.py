"""How long does our recipe take to reach the final score of a nanoGPT-style trainer?

    python experiments/race.py --data=PATH

The peer is a compiled GPT-2 under AdamW, with all the values that the cpu preset has tuned for the baseline, over our
tokens. Then ours trains at each budget, with its whole schedule, until it has passed the peer. Times leave out
compiling and scoring.
"""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import peers
import torch
from torch.optim import Optimizer

from lexicon import arms, cli, dataset, hardware, optim, presets, sampled, scoring, stats, train

data = "wikitext"  # wikitext, a file or a folder
paras = 10000  # use the first N training paragraphs
tflops = 25.0  # the peer's budget
budgets = "5,7,10,14"  # ours, in TFLOPs, from the smallest, with commas between
device = "auto"  # auto, cpu, cuda[:N] or mps
dtype = "auto"  # fp32 or bf16, for both


def race(
    model: Any,
    optimizers: list[Optimizer],
    update: Callable,
    cfg: cli.Config,
    text: dataset.Data,
    machine: hardware.Machine,
) -> tuple[float, float]:
    """The seconds of training, and the validation split's bits/char."""
    flops = (
        optim.flops_per_token(presets.trunk_of(vars(cfg)), text.tokenizer.vocab_size) * cfg.batch_size * cfg.block_size
    )
    n_steps, began = optim.count_steps(cfg, 0, flops), time.perf_counter()
    loss_at = sampled.losses(text.streams["train"], text.tokenizer.vocab_size, cfg, n_steps, machine.device)
    for number in range(n_steps):
        if cfg.negatives:
            model.head_loss = loss_at(number)
        optim.set_rate(optimizers, *optim.SCHEDULES[cfg.schedule](number, n_steps, cfg))
        update(optim.get_batch(text.streams["train"], cfg, number, machine))
        if number == 0:  # the compiler has run
            began = time.perf_counter()
    model.table().sum().item()  # waits for a GPU
    seconds = time.perf_counter() - began
    bits = scoring.total_bits(model, text.streams["valid"], text.tokenizer.separator, machine)
    return seconds, bits / text.splits["valid"].chars


def main(argv: Sequence[str] | None = None) -> None:
    own = cli.configure(globals(), argv)
    common = ["--arm=bpe-trained", f"--data={own.data}", f"--paras={own.paras}"]
    ours = [train.configure([*common, "--preset=small", f"--tflops={budget}"]) for budget in own.budgets.split(",")]
    theirs = train.configure([*common, "--preset=cpu", f"--tflops={own.tflops}"])
    text = train.load_data(ours[0])
    with hardware.start(own.device, own.dtype) as machine:
        print(f"{own.data}, {own.paras:,} paragraphs, vocab {text.tokenizer.vocab_size:,}")
        print(json.dumps(machine.describe()))
        torch.manual_seed(0)
        peer = peers.PlainGPT(theirs, text.tokenizer.vocab_size).to(machine.device)
        rest = [p for p in peer.parameters() if p is not peer.table()]
        groups = [{"params": [peer.table()], "peak": theirs.table_lr}, {"params": rest, "peak": theirs.lr}]
        adamw = torch.optim.AdamW(groups, weight_decay=theirs.weight_decay, fused=True)
        update = peers.usual_step(peer, torch.compile(peer), theirs, machine, adamw)
        their_seconds, goal = race(peer, [adamw], update, theirs, text, machine)
        print(f"  peer  {own.tflops:5g} TFLOPs {their_seconds:7.1f} s  valid bits/char {goal:.4f}", flush=True)

        curve = {}
        for cfg in ours:
            model = arms.build_model(arms.resolve(cfg.arm), cfg, text).to(machine.device)
            passes = optim.count_passes(model, cfg, len(text.streams["train"]))
            optimizers = optim.make_optimizers(model, cfg, machine, passes)
            our_update = train.make_step(model, optimizers, cfg, machine)
            seconds, score = race(model, optimizers, our_update, cfg, text, machine)
            curve[seconds] = score
            print(f"  ours  {cfg.tflops:5g} TFLOPs {seconds:7.1f} s  valid bits/char {score:.4f}", flush=True)
            if score <= goal:
                break
    if needed := stats.compute_to_reach(goal, curve):
        print(f"ours reaches the peer's score in {needed / their_seconds:.2f} of its time, between measured points")
    else:
        print("the peer's score does not lie between two of ours; try other --budgets")


if __name__ == "__main__":
    cli.run(main)
