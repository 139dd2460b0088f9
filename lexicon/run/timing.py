"""How long a run will take, from a rehearsal of it; and so the budget that --minutes allows."""

import time
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from lexicon import cli, corpus, presets
from lexicon.hardware import Machine, has_triton
from lexicon.run import arms, prepare
from lexicon.run.arms import Arm
from lexicon.settings import Config
from lexicon.tokenizer.dataset import Data
from lexicon.training import calibration, flops, graphs, optim, sampled_softmax, scoring
from lexicon.training.arm_file import split_settings
from lexicon.training.batches import Batches
from lexicon.training.step import make_step

FIRST_GUESS = {"cpu": 0.15, "mps": 0.3, "cuda": 10.0}  # TFLOPs a second
ROUNDS = 3  # at most, of guessing a budget and rehearsing the run that it gives
REHEARSAL, LONGEST_REHEARSAL = 0.025, 10.0  # of the time that was asked for; and in seconds
COMPILE_MINUTES = 10  # from which compiling repays its time on a GPU
OTHER_SECONDS = 10.0  # to start and end Python, to build the model, and for the compressor to choose its order
OTHER_CHARS = 1.5e6  # of the training text in a second, which is read again for its hashes and its words
TIMED_TOKENS = 8192  # that are scored in a rehearsal


class Pace(NamedTuple):
    step_flops: int
    step_seconds: float
    scoring_seconds: float  # of the whole run


def rehearse(cfg: Config, arm: Arm, data: Data, machine: Machine, seconds: float = 0) -> Pace:
    """Train a model for about so long, and throw it away. An arm that cannot train fails here, and at once."""
    model = arms.build_model(arm, cfg, data).to(machine.device)
    with cli.blame(split_settings(cfg.arm)[0]):
        cost, batches = (
            flops.step_flops(model, cfg),
            Batches(data.streams["train"], cfg, machine, data.tokenizer.spellings),
        )
        take_step = make_step(model, optim.make_optimizers(model, cfg, machine), batches, 100, cfg.compile)
        warm_up = graphs.WARM_UP + 1 if machine.device.type == "cuda" else 1
        at_once = 1 if machine.device.type == "cpu" else 10  # a GPU's queue needs several steps to fill

        def pace_at(step: int, seconds: float) -> float:
            for _ in range(warm_up):
                take_step(step).item()
            times: list[float] = []
            while not times or machine.from_first(sum(times) < seconds):
                began = time.perf_counter()
                for _ in range(at_once):
                    loss = take_step(step)
                loss.item()  # waits for a GPU
                times.append(time.perf_counter() - began)
            return fmean(times) / at_once

        shares = {0: 1 - sampled_softmax.FULL_SHARE, 99: sampled_softmax.FULL_SHARE}  # the first step and the last
        step_seconds = sum(share * pace_at(step, share * seconds) for step, share in shares.items())
        some, began = data.streams["train"][: TIMED_TOKENS if seconds else cfg.batch_tokens], time.perf_counter()
        scoring.total_bits(model, some, data.tokenizer.separator, machine)
    valid = data.streams["valid"]
    curve = 20 * len(scoring.opening(data.splits["valid"], valid, data.tokenizer.separator)[0])
    scored = len(valid) + len(data.streams["test"]) + curve + cfg.calibrate * 2 * calibration.READ_TOKENS
    return Pace(cost, step_seconds, (time.perf_counter() - began) * scored / len(some))


def within_minutes(
    at_budget: Callable[[float], Config], arm: Arm, splits: corpus.Splits, machine: Machine, began: float
) -> Config:
    """The config whose run ends on time. A larger budget gives another model, of another speed, so this goes round."""
    minutes = at_budget(1.0).minutes or 0.0
    tflops, rehearsed = presets.rounded(60 * minutes * FIRST_GUESS[machine.device.type]), None
    how = {"compile": minutes >= COMPILE_MINUTES and has_triton(machine.device)}
    for _ in range(ROUNDS):
        cfg = at_budget(tflops)
        how = {"compile": cfg.compile} if cfg.by("compile") == "flag" else how
        with machine.first_goes_first():
            cfg, data = prepare.prepare(replace(cfg, compile=how["compile"]), arm, splits)
        work = flops.plain_step_flops(cfg, data.tokenizer.vocab_size), bool(cfg.dropout)
        if work == rehearsed:
            break
        prepare.check_size(cfg, data, machine)
        pace, rehearsed = rehearse(cfg, arm, data, machine, min(REHEARSAL * 60 * minutes, LONGEST_REHEARSAL)), work
        other = pace.scoring_seconds + OTHER_SECONDS + splits["train"].chars / OTHER_CHARS
        left = 60 * minutes - (time.monotonic() - began) - other
        n_steps = max(left, 0.1 * 60 * minutes) / pace.step_seconds
        tflops = machine.from_first(float(f"{max(n_steps, 2) * pace.step_flops / 1e12:.3g}"))
    if left < 0.1 * 60 * minutes:
        cli.hint(f"warning: reading and scoring this text take nearly all of {minutes:g} minutes, so the run ends late")
    return at_budget(tflops).with_values("flag", **how)
