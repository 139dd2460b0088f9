"""Train one arm, and print its bits per character on the test split.

    python train.py --preset=auto --data=PATH --minutes=10           # the best model that this text and time allow
    python train.py --arm=portable-best --data=demo                  # seconds, no download
    python train.py --arm=affine --paras=10000                       # the original study's size
    torchrun --nproc-per-node=8 train.py --arm=affine                # the same batches, on eight GPUs

The defaults are the study's. A preset replaces some, then some follow the text, and a flag beats them all.
"""

import json
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from lexicon.model import GPT, AffineEmbedding, FactoredEmbedding
from tqdm import tqdm

from lexicon import cli, corpus, hardware
from lexicon.cli import require
from lexicon.hardware import Machine
from lexicon.run import arms, checkpoint, config, inherit, prepare, runs, timing
from lexicon.settings import FLAGS, Config
from lexicon.tokenizer.dataset import Data
from lexicon.training import arm_checks, calibration, compressor, flops, optim, scoring
from lexicon.training.batches import Batches
from lexicon.training.step import make_step
from lexicon.training.word_bits import WordBits

# A constant that you edit counts as its flag, and so does one that you add. lexicon/settings.py declares every flag.
# what to train, and on what
arm = "affine"  # or portable-best, bpe-trained, your own .py file, ...
preset = "study"  # or auto, cpu, small, large, tiny
data = "wikitext"  # or demo, shakespeare, wikipedia, a file, a folder
paras = None  # the first N paragraphs
seed = 0
language = "en"
source = ""
dictionary = ""
# the model
vocab = 16000
rank = 32  # of U and V
trunk = "gpt2"  # or modern
n_layer = 6
n_head = 6
n_embd = 384
block_size = 512
# the optimiser
batch_size = 24
windows = "random"  # or passes
optimizer = "adamw"  # or muon
lr = 6e-4
table_lr = 0.0  # 0 takes lr
muon_lr = 0.02
beta2 = 0.999
weight_decay = 0.1
repeat_decay = 0.0
grad_clip = 1.0
negatives = 0
# the length: steps, or else tflops, or else passes
schedule = "onecycle"  # or trapezoid, constant
steps = None
tflops = None
passes = 2.0
warmup = 200
eval_every = 250
patience = 5
# how and where
device = "auto"
dtype = "auto"
compile = False
micro_batch = 0
save_every = 60.0  # seconds
cache = "runs/.shards"
out = ""
resume = False

CODE = runs.Code(__file__)
BESIDE = {"stock_bits_per_char": "without the copy head", "ppmd_bits_per_char": "the compressor PPMd"}
SLOW_FLOPS = 2e14  # about half an hour on two CPU cores


def train(cfg: Config, machine: Machine) -> dict[str, Any]:
    # The text, its dictionary and tokens, and the model.
    began, arm = time.monotonic(), arms.resolve(cfg.arm)
    with machine.first_goes_first():
        splits = prepare.load_splits(cfg)
        copies = corpus.count_leaks(splits, refuse=not cfg.resume)
    if cfg.minutes and not cfg.resume:
        cfg = timing.within_minutes(partial(config.at_budget, cfg), arm, splits, machine, began)
    with machine.first_goes_first():
        cfg, data = prepare.prepare(cfg, arm, splits)
        prepare.check_size(cfg, data, machine)
        model = arms.build_model(arm, cfg, data).to(machine.device)
    if cfg.init and not cfg.resume:
        inherit.load_weights(model, cfg.init)
    scoring.check_causal(model, machine)
    if (cfg.negatives or cfg.copy) and arm.model_file and not arm_checks.calls_head_loss(model):
        lacks = "so it has the full softmax and trains no copy head"
        cli.hint(f"this model computes its own loss, {lacks}; compare it at --negatives=0 --copy=0")
    n_tokens, separator = len(data.streams["train"]), data.tokenizer.separator
    n_steps = flops.count_steps(cfg, n_tokens, flops.step_flops(model, cfg))
    optimizers = optim.make_optimizers(model, cfg, machine)

    with runs.open_run(cfg, arm, data, model, optimizers, machine, CODE) as run:
        log_start(run, cfg, data, n_steps, machine)
        if not run.progress.done:
            loop(run, cfg, data, n_steps, machine, arm.model_file)

        # The result. The test split is scored once, with the weights that the validation split chose.
        best = model.fold().eval()
        checkpoint.restore(best, run.best_weights)
        if arm.model_file:
            arm_checks.require_causal(best, data.streams["test"], separator, arm.model_file)
        word_bits = WordBits(splits["test"], data.streams["test"], data.tokenizer, splits["train"])
        test = scoring.score(best, data.streams["test"], separator, splits["test"], machine, word_bits)
        figure = f"bits/char {test['bits_per_char']:.4f}"
        if cfg.schedule == "constant":
            figure = f"best {figure} @ step {run.progress.best_step}"
        beside = {key: test[key] for key in BESIDE if key in test}
        if cfg.preset == "auto":
            beside["ppmd_bits_per_char"] = compressor.score(splits)
        others = [f"{BESIDE[key]} {value:.4f}" for key, value in beside.items()]
        run.log(f"  seed {cfg.seed} {cfg.arm:<10} {figure}" + (f"  ({'; '.join(others)})" if others else ""))
        run.keep_word_bits(machine.sum(word_bits.by_word.tolist()))
        figures = {
            "bits_per_char": test["bits_per_char"],
            "bits_per_byte": test["bits_per_byte"],
            **beside,
            "test": test,
            "test_parts": word_bits.totals(machine),
            "paragraphs": splits["train"].paragraphs,
            "held_out_in_train": copies,
            "train_chars": splits["train"].chars,
            "train_tokens": n_tokens,
            "passes": run.progress.step * cfg.batch_tokens / n_tokens,
            "vocab_size": data.tokenizer.vocab_size,
            "parameters": {"table": size(model.embedding), "trunk": trunk_size(model)},
            "flops": flops.step_flops(model, cfg) * run.progress.step,
            "hardware": machine.describe(),
        }
        return run.finish(figures, analyser=data.forest.get("version"))


def loop(run: runs.Run, cfg: Config, data: Data, n_steps: int, machine: Machine, model_file: str) -> None:
    model, progress, separator = run.model, run.progress, data.tokenizer.separator
    cost = flops.step_flops(model, cfg)
    total = n_steps if n_steps < flops.NO_LIMIT else None
    expected_flops = cost * (total or 10 * cfg.eval_every)
    if machine.device.type == "cpu" and expected_flops > SLOW_FLOPS and cfg.preset in ("study", "large"):
        hours = expected_flops / 4e14
        cli.hint(f"this can take hours on a CPU (about {hours:.1f} on two cores); --preset=small takes minutes")
    compiled = cfg.compile if cfg.by("compile") == "flag" else machine.worth_compiling(expected_flops)
    batches = Batches(data.streams["train"], cfg, machine, data.tokenizer.spellings)
    take_step = make_step(model, run.optimizers, batches, n_steps, compiled)
    log_every = cfg.eval_every if cfg.schedule == "constant" else max(n_steps // 20, 1)
    glimpse, glimpse_chars = scoring.opening(data.splits["valid"], data.streams["valid"], separator)

    bar = tqdm(desc="training", total=total, initial=progress.step, unit="step", leave=False, disable=machine.rank > 0)
    with bar:
        while not progress.done:
            loss = take_step(progress.step)  # the rate, the batch, forward, backward, and the update
            progress.step += 1
            bar.update()

            last = progress.step == n_steps
            logged = last or progress.step % log_every == 0
            if logged or progress.step % 10 == 0:  # reading the loss makes the host wait for a GPU
                nats = machine.sum(loss.item())
                require(math.isfinite(nats), runs.diverged(progress.step))
                bar.set_postfix_str(f"loss {nats:.3f}", refresh=False)
            if logged:
                run.log(f"  step {progress.step:>6}  loss {nats:.4f}")
                if model_file:
                    arm_checks.require_steady(model, batches, progress.step, model_file)
                scores = {"valid_opening": scoring.total_bits(model, glimpse, separator, machine) / glimpse_chars}
                if last or cfg.schedule == "constant":
                    scores["valid"], since_best = validate(run, cfg, data, machine)
                    progress.done = since_best >= cfg.patience or last
                run.record(flops=cost * progress.step, loss=nats, **scores)
            run.save(every=0 if progress.done else cfg.save_every)


def validate(run: runs.Run, cfg: Config, data: Data, machine: Machine) -> tuple[float, int]:
    """The validation score of the model as it would be kept, and the number of such scores since the best."""
    model, step, chosen = optim.averaged(run.model, run.optimizers), run.progress.step, {}
    tokens, separator = data.streams["valid"], data.tokenizer.separator
    if cfg.calibrate:
        chosen = calibration.calibrate(model, tokens, separator, machine, choose_memory=cfg.by("copy") != "flag")
        run.log("  the validation split chose: " + ", ".join(f"{name} {value:.4g}" for name, value in chosen.items()))
    valid = scoring.score(model, tokens, separator, data.splits["valid"], machine)
    require(math.isfinite(valid["bits"]), runs.diverged(step))
    run.log(f"  step {step:>6}  valid bits/char {valid['bits_per_char']:.4f}")
    return valid["bits_per_char"], run.keep_if_best(model, valid, chosen)


def log_start(run: runs.Run, cfg: Config, data: Data, n_steps: int, machine: Machine) -> None:
    n_tokens = len(data.streams["train"])
    run.log(f"\n--- {data.splits['train'].paragraphs:,} paragraphs ---")
    run.log(f"  {data.tokenizer.kind} tokens {n_tokens:,}")
    run.log(describe_table(run.model, cfg))
    if from_text := [f"--{name}={getattr(cfg, name)}" for name, by in cfg.chosen_by.items() if by == "text"]:
        run.log(f"  for this text: {' '.join(from_text)}")
    if cfg.minutes:
        run.log(f"  --tflops={cfg.tflops:g} in place of --minutes={cfg.minutes:g} repeats this run")
    if cfg.by("spend") == "text":
        run.log(f"  {prepare.describe_stop(cfg, data)}")
    if cfg.schedule != "constant":
        run.log(f"  {n_steps:,} steps make {n_steps * cfg.batch_tokens / n_tokens:.1f} passes")
    if data.forest:
        run.log(f"  dictionary: {prepare.describe_dictionary(cfg, data)}")
    run.log(f"  config {json.dumps({name: getattr(cfg, name) for name in FLAGS})}")
    run.log(f"  hardware {json.dumps(machine.describe())}")
    if cfg.resume:
        run.log(f"  resumed at step {run.progress.step}")


def describe_table(model: GPT, cfg: Config) -> str:
    table = model.embedding
    if not isinstance(table, AffineEmbedding | FactoredEmbedding):
        return f"  vocab {table.num_embeddings:,}  roots {table.num_embeddings:,}  inflected 0  rank 0"
    return (
        f"  vocab {table.num_embeddings:,}  roots {table.n_roots:,}  inflected {table.n_inflected:,}  rank {cfg.rank}"
    )


def size(module: torch.nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def trunk_size(model: GPT) -> int:
    return sum(p.numel() for name, p in model.named_parameters() if name.split(".")[0] not in ("embedding", "position"))


def configure(argv: Sequence[str] | None) -> Config:
    return config.configure(globals(), argv)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = configure(argv)
    with hardware.start(cfg.device, cfg.dtype) as machine:
        return train(cfg, machine)


if __name__ == "__main__":
    cli.run(main)
