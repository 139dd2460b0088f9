"""Train one arm, and print its bits per character on the test split.

    python train.py --data=demo                                 # seconds, no download
    python train.py --arm=best --paras=10000 --preset=small     # the strong recipe: minutes on two cores
    python train.py --arm=affine --paras=10000                  # the original study's size
    torchrun --nproc-per-node=8 train.py --arm=affine           # the same batches, on eight GPUs

The constants below are the flags, with the study preset's values. Another preset replaces some of them. A flag, or a
constant that you edit, beats the preset.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from tqdm import tqdm

import arms
import build_dictionary
import checkpoint
import cli
import corpus
import evaluate
import forests
import hardware
import step
import tokenize_words
from cli import Config, require
from hardware import Machine
from model import GPT, AffineEmbedding, FactoredEmbedding

# what to train, and on what
arm = "affine"  # bpe-trained, best, affine or another in arms.py; or your own .py file or tokenizer.json
preset = "study"  # study, cpu, small, large or tiny; --data=demo implies tiny
data = "wikitext"  # demo, wikitext, wikipedia, a file or a folder
paras = None  # use the first N training paragraphs; by default all
seed = 0  # of the initial weights, the batches and a null's shuffle
language = "en"  # an ISO 639-1 code: which dictionary an arm gets
source = ""  # of that dictionary: simplemma, voikko, pymorphy3 or a file; by default ours for en, else simplemma
dictionary = ""  # a forest file, in place of one from --source
# the model
vocab = 16000  # the most tokens, the separator and the 256 bytes included
rank = 32  # of each operator's U and V
trunk = "gpt2"  # gpt2, or modern: RMSNorm, rotary positions, normalised queries and keys, SwiGLU, no biases
n_layer = 6  # transformer blocks
n_head = 6  # attention heads
n_embd = 384  # width
block_size = 512  # context, in tokens
# the optimiser
batch_size = 24  # windows a step, over all processes
windows = "random"  # random, drawn with replacement; or passes, which read every token once
optimizer = "adamw"  # adamw, or muon for the trunk's matrices with AdamW for the rest
lr = 6e-4  # AdamW's peak learning rate
table_lr = 0.0  # the same for the table's vectors; 0 takes --lr
muon_lr = 0.02  # Muon's peak learning rate
beta2 = 0.999  # AdamW's decay of the squared gradient
weight_decay = 0.1  # on every parameter
repeat_decay = 0.0  # more weight decay for each pass that the run makes over its text, up to 0.5 more
grad_clip = 1.0  # the gradient's largest norm; 0 for no limit
# the length: --steps, or else --tflops, or else --passes
schedule = "onecycle"  # onecycle or trapezoid, scored at the end; or constant, which stops when the score does
steps = None  # updates
tflops = None  # a budget for the trunk, the head and building the table
passes = 2.0  # over the arm's own tokens; constant ignores this
warmup = 200  # constant: warm-up steps
eval_every = 250  # constant: steps between scores
patience = 5  # constant: stop after this many scores with no gain
# how and where; a resumed run may change these
device = "auto"  # auto, cpu, cuda[:N] or mps
dtype = "auto"  # fp32 or bf16 for training; auto takes bf16 where the hardware has it
compile = False  # torch.compile; unless given, it is on for GPU runs that are long enough to repay it
micro_batch = 0  # windows in one forward pass, to bound memory; 0 picks by device
save_every = 60.0  # seconds between checkpoints
cache = "runs/.shards"  # where tokenized corpora are kept
out = ""  # the run's folder; by default a new one under runs/
resume = False  # go on from the folder's checkpoint, with its config

SLOW_FLOPS = 2e14  # about half an hour on two CPU cores


def train(cfg: Config, machine: Machine) -> dict[str, Any]:
    # The data and the model.
    with machine.first_goes_first():
        data = load_data(cfg)
        leaks = corpus.count_leaks(data.splits, refuse=not cfg.resume)
        check_size(cfg, data, machine)
        model = arms.build_model(cfg, data).to(machine.device)
    evaluate.check_causal(model, machine)
    n_tokens, separator = len(data.streams["train"]), data.tokenizer.separator
    optimizers = step.make_optimizers(model, cfg, machine, step.count_passes(model, cfg, n_tokens))

    with checkpoint.open_run(cfg, data, model, optimizers, machine) as run:
        run.log(f"\n--- {data.splits['train'].paragraphs:,} paragraphs ---")
        run.log(f"  {data.tokenizer.kind} tokens {n_tokens:,}")
        run.log(describe_table(model, cfg))
        if data.forest:
            run.log(f"  dictionary: {describe_dictionary(cfg, data)}")
        run.log(f"  config {json.dumps(vars(cfg))}\n  hardware {json.dumps(machine.describe())}")
        if cfg.resume:
            run.log(f"  resumed at step {run.progress.step}")

        if not run.progress.done:
            loop(run, model, optimizers, data, cfg, machine)

        # The result. The test split is scored once, with the weights that the validation split chose.
        best = checkpoint.folded_model(vars(cfg), data.tokenizer.vocab_size, run.best_weights).to(machine.device)
        parts = evaluate.Parts(data.splits["test"], data.streams["test"], data.tokenizer, data.splits["train"])
        test = evaluate.score(best, data.streams["test"], separator, data.splits["test"], machine, parts)
        figure = f"bits/char {test['bits_per_char']:.4f}"
        if cfg.schedule == "constant":
            figure = f"best {figure} @ step {run.progress.best_step}"
        run.log(f"  seed {cfg.seed} {cfg.arm:<10} {figure}")
        figures = {
            "bits_per_char": test["bits_per_char"],
            "bits_per_byte": test["bits_per_byte"],
            "test": test,
            "test_parts": parts.totals(machine),
            "paragraphs": data.splits["train"].paragraphs,
            "held_out_in_train": leaks,
            "train_tokens": n_tokens,
            "vocab_size": data.tokenizer.vocab_size,
            "parameters": {"table": size(model.embedding), "trunk": size(model.blocks) + size(model.norm)},
            "flops": step.step_flops(model, cfg) * run.progress.step,
            "hardware": machine.describe(),
        }
        return run.finish(figures)


def loop(
    run: checkpoint.Run, model: GPT, optimizers: list[Optimizer], data: arms.Data, cfg: Config, machine: Machine
) -> None:
    progress, separator = run.progress, data.tokenizer.separator
    flops = step.step_flops(model, cfg)
    n_steps = step.count_steps(cfg, len(data.streams["train"]), flops)
    total = n_steps if n_steps < step.NO_LIMIT else None
    expected_flops = flops * (total or 10 * cfg.eval_every)
    if machine.device.type == "cpu" and expected_flops > SLOW_FLOPS and cfg.preset in ("study", "large"):
        hours = expected_flops / 4e14
        cli.hint(f"this can take hours on a CPU (about {hours:.1f} on two cores); --preset=small takes minutes")
    train_step = step.make_step(model, optimizers, cfg, machine, step.worth_compiling(cfg, expected_flops, machine))
    log_every = cfg.eval_every if cfg.schedule == "constant" else max(n_steps // 20, 1)
    glimpse, glimpse_chars = evaluate.opening(data.splits["valid"], data.streams["valid"], separator)

    bar = tqdm(desc="training", total=total, initial=progress.step, unit="step", leave=False, disable=machine.rank > 0)
    with bar:
        while not progress.done:
            step.set_rate(optimizers, *step.SCHEDULES[cfg.schedule](progress.step, n_steps, cfg))
            step.seed_noise(cfg, progress.step, machine)
            loss = train_step(step.get_batch(data.streams["train"], cfg, progress.step, machine))
            progress.step += 1
            bar.update()

            last = progress.step == n_steps
            logged = last or progress.step % log_every == 0
            if logged or progress.step % 10 == 0:  # reading the loss makes the host wait for a GPU
                nats = machine.sum(loss.item())
                require(math.isfinite(nats), checkpoint.diverged(progress.step))
                bar.set_postfix_str(f"loss {nats:.3f}", refresh=False)
            if logged:
                run.log(f"  step {progress.step:>6}  loss {nats:.4f}")
                scores = {"valid_opening": evaluate.total_bits(model, glimpse, separator, machine) / glimpse_chars}
                if last or cfg.schedule == "constant":
                    valid = evaluate.score(model, data.streams["valid"], separator, data.splits["valid"], machine)
                    require(math.isfinite(valid["bits"]), checkpoint.diverged(progress.step))
                    run.log(f"  step {progress.step:>6}  valid bits/char {valid['bits_per_char']:.4f}")
                    scores["valid"] = valid["bits_per_char"]
                    progress.done = run.keep_if_best(valid) >= cfg.patience or last
                run.record(flops=flops * progress.step, loss=nats, **scores)
            run.save(every=0 if progress.done else cfg.save_every)


def load_data(cfg: Config, splits: corpus.Splits | None = None) -> arms.Data:
    splits = splits or corpus.load(cfg.data, cfg.paras, cfg.language)
    forest = {}
    if needed := arms.find(cfg.arm).forest:
        choice = cfg.dictionary, cfg.language, cfg.source, Path(cfg.cache)
        forest = build_dictionary.choose(needed, splits["train"], *choice)
    data = arms.tokenize(cfg, splits, forest)
    if cfg.resume:  # a run goes on with the tokenizer that it began with, even if today's would differ
        saved = checkpoint.load(Path(cfg.out))[0]
        same_text = saved["corpus"] == corpus.hashes(splits)
        if same_text and saved["tokenizer"] != data.tokenizer.to_json() and saved["tokenizer"]["kind"] != "own":
            return arms.tokenize(cfg, splits, forest, saved["tokenizer"])
    return data


def describe_dictionary(cfg: Config, data: arms.Data) -> str:
    name = cfg.dictionary or data.forest.get("source") or "our English dictionary"
    return forests.report_coverage(data.forest, data.splits["train"], name)


def size(module: torch.nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def describe_table(model: GPT, cfg: Config) -> str:
    table = model.embedding
    if not isinstance(table, AffineEmbedding | FactoredEmbedding):
        return f"  vocab {table.num_embeddings:,}  roots {table.num_embeddings:,}  inflected 0  rank 0"
    return (
        f"  vocab {table.num_embeddings:,}  roots {table.n_roots:,}  inflected {table.n_inflected:,}  rank {cfg.rank}"
    )


# ---- The config ----

LENGTHS = "steps", "tflops", "passes"  # the first that has a value sets a run's length
CHOICES = {"trunk": ("gpt2", "modern"), "optimizer": ("adamw", "muon"), "windows": step.WINDOWS}
CHOICES |= {"schedule": step.SCHEDULES}
MAY_BE_ZERO = {"seed", "repeat_decay", "table_lr", "weight_decay", "grad_clip", "warmup", "micro_batch", "save_every"}


def read_flags(argv: Sequence[str] | None) -> tuple[arms.Values, arms.Values]:
    """The constants, and what the user chose: constants that no longer have the study's values, and the flags."""
    shipped = arms.PRESETS["study"] | {"preset": "study", "arm": "affine", "dtype": "auto", "compile": False}
    kinds = {key: type(value) for key, value in shipped.items() if value is not None} | {"tflops": float}
    constants, given = cli.flags(globals(), argv, kinds=kinds)
    chosen = {key: constants[key] for key in shipped if constants[key] != shipped[key]} | given
    if "arm" in chosen:  # best:rank=8
        chosen["arm"], own_flags = arms.take_flags(chosen["arm"])
        chosen |= cli.flags(globals(), own_flags, kinds=kinds)[1]
    return constants, chosen


def configure(argv: Sequence[str] | None) -> Config:
    """The constants, under the preset's values for the arm, under the run to resume, under the user's choices."""
    constants, chosen = read_flags(argv)
    wanted: arms.Values = constants | {"compile": None} | chosen
    if "preset" not in chosen and wanted["data"] == "demo":
        wanted["preset"] = "tiny"
    budget = None if chosen.keys() & {"n_embd", "n_head", "steps"} else chosen.get("tflops")  # which may set the shape
    values = wanted | arms.values(wanted["preset"], wanted["arm"], budget, wanted["language"])
    if chosen.keys() & LENGTHS:  # a length that the user chose replaces the preset's, in whatever unit
        values |= {"steps": None, "tflops": None}
    cfg = Config(**values | chosen)
    cfg.table_lr = cfg.table_lr or cfg.lr
    if cfg.resume:
        folder = Path(cfg.out or checkpoint.find_run(cfg))
        advice = "leave out --resume to start a run"
        require((folder / checkpoint.NAME).exists(), f"nothing to resume: {folder} has no {checkpoint.NAME}; {advice}")
        saved = checkpoint.load(folder)[0]["config"]
        named = saved["arm"] in arms.ARMS or "arm" in chosen
        require(named, f"the run's arm is a file, which is used only if you name it: add --arm={saved['arm']}")
        forgotten = checkpoint.FREE_ON_RESUME - {"dtype", "micro_batch"}  # those two change the rounding
        kept = {key: value for key, value in saved.items() if key not in forgotten}
        cfg = Config(**vars(cfg) | kept | chosen | {"out": str(folder)})
        cfg.table_lr = cfg.table_lr or cfg.lr
    check(cfg)
    for key in chosen.keys() & unused(cfg):
        cli.hint(f"warning: --{key} has no effect on this run")
    return cfg


def check(cfg: Config) -> None:
    for key, choices in CHOICES.items():
        require(vars(cfg)[key] in choices, f"unknown --{key}={vars(cfg)[key]}; choose from {', '.join(choices)}")
    for key, value in vars(cfg).items():
        if type(value) in (int, float):
            require(abs(value) < 2**62, f"--{key} must be a finite number, and less than 2^62")
            if key in MAY_BE_ZERO:
                require(value >= 0, f"--{key} must be 0 or more")
            elif key in checkpoint.IMPLIED or key in arms.PRESETS["study"] or key == "paras":
                require(value > 0, f"--{key} must be above 0")
    require(cfg.beta2 < 1, "--beta2 must be less than 1")
    tokenize_words.check_size(cfg.vocab)
    require(cfg.n_embd % cfg.n_head == 0, f"--n_embd={cfg.n_embd} must be a multiple of --n_head={cfg.n_head}")
    even_heads = cfg.n_embd // cfg.n_head % 2 == 0
    require(even_heads or cfg.trunk == "gpt2", "rotary positions need heads of even width; change --n_embd or --n_head")


def unused(cfg: Config) -> set[str]:
    """The flags that this run's other flags leave without effect."""
    found = {"passes"} if cfg.schedule == "constant" else {"warmup", "eval_every", "patience"}
    if cfg.steps:
        found |= {"tflops", "passes"}
    if cfg.tflops:
        found.add("passes")
    if cfg.optimizer != "muon":
        found.add("muon_lr")
    return found


def check_size(cfg: Config, data: arms.Data, machine: Machine) -> None:
    require(machine.world <= cfg.batch_size, f"{machine.world} processes need a --batch_size of at least that")
    n_tokens = len(data.streams["train"])
    short = f"the training text is too short: {n_tokens} tokens for a context of {cfg.block_size}"
    require(n_tokens > cfg.block_size, f"{short}; add text or lower --block_size")
    parameters = cfg.n_embd * (12 * cfg.n_layer * cfg.n_embd + data.tokenizer.vocab_size)
    needed = 16 * parameters  # in fp32: a weight, its gradient, and two moments
    large = f"the model needs over {needed / 1e9:,.0f} GB, more than this device's memory"
    require(needed < hardware.memory(machine.device), f"{large}; lower --n_embd, --n_layer or --vocab")


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = configure(argv)
    with hardware.start(cfg.device, cfg.dtype) as machine:
        return train(cfg, machine)


if __name__ == "__main__":
    cli.run(main)
