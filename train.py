"""Train one arm, and print its bits per character on the test split.

    python train.py --data=demo                                 # seconds, no download
    python train.py --arm=affine --paras=10000 --preset=cpu     # minutes on two cores
    python train.py --arm=affine --paras=10000                  # the original study's size
    torchrun --nproc-per-node=8 train.py --arm=affine           # the same batches, on eight GPUs

The defaults below are the study preset. Another preset replaces some of them, and a flag beats its preset.
"""

import json
import math
import os
import platform
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import build_dictionary
import checkpoint
import cli
import corpus
import evaluate
import hardware
import shards
import step
import tokenize_words
from arms import ARMS, build_model, load_prior
from cli import Config, require
from model import GPT, AffineEmbedding, FactoredEmbedding

# what to train, and on what
arm = "affine"  # bpe, bpe-trained, free, translate, linear, affine, shufroot, best, or another in arms.py
preset = "study"  # study, cpu or tiny; --data=demo implies tiny
data = "wikitext"  # wikitext, demo, a file or a folder
paras = None  # use the first N training paragraphs; by default all
seed = 0  # of the initial weights, the batches and the shuffle of shufroot
dictionary = ""  # a forest file; by default dictionary/forest_v6.json, or forest_v3.json for arms with derivation
# the model
vocab = 16000  # the most tokens, the separator and the 256 bytes included
rank = 32  # of each slot's U and V
n_layer = 6  # transformer blocks
n_head = 6  # attention heads
n_embd = 384  # width
block_size = 512  # context, in tokens
# the optimiser
batch_size = 24  # random windows a step, over all processes
lr = 6e-4  # AdamW's peak learning rate
table_lr = 0.0  # the same for the table's vectors; 0 takes --lr
weight_decay = 0.1  # on every parameter
grad_clip = 1.0  # the gradient's largest norm; 0 for no limit
schedule = "onecycle"  # onecycle, scored at its end; or constant, which stops when the validation score does
steps = None  # by default onecycle takes --passes, and constant has no limit
passes = 2.0  # onecycle: passes over the arm's own stream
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

PRESETS: dict[str, dict[str, Any]] = {
    "study": {},
    "cpu": dict(n_layer=2, n_head=4, n_embd=128, block_size=64, batch_size=16, passes=1.0, lr=1.5e-3, table_lr=0.03),
    "tiny": dict(n_layer=1, n_head=2, n_embd=64, block_size=64, batch_size=16, vocab=2000, rank=8, steps=200)
    | dict(lr=5e-3, table_lr=0.02, warmup=10, eval_every=50),
}
# What an arm was tuned to, over its preset. 1.2 passes at 12,000 tokens cost the FLOPs of one at 16,000.
TUNED: dict[tuple[str, str], dict[str, Any]] = {
    ("cpu", "bpe-trained"): dict(vocab=12000, passes=1.2, table_lr=0.03),
    **{("cpu", name): dict(vocab=12000, passes=1.2, table_lr=0.01, rank=16) for name in ARMS if "best" in name},
}
FREE_ON_RESUME = {"device", "dtype", "compile", "micro_batch", "save_every", "cache", "out", "resume"}
BY_CONTENT = {"data", "paras", "dictionary"}  # a resumed run checks their hashes, so their files may move
MAY_BE_ZERO = {"seed", "table_lr", "weight_decay", "grad_clip", "warmup", "micro_batch", "save_every"}
COMPILE_FLOPS = 2e16  # a few minutes of a GPU's eager time, against about one to compile
SLOW_FLOPS = 2e14  # about half an hour on two CPU cores


@dataclass
class Progress:
    step: int = 0
    done: bool = False
    seconds: float = 0.0  # spent in the loop, over all resumptions
    best_step: int = 0
    best: dict[str, float] = field(default_factory=dict)  # the best validation score
    history: list[list[float]] = field(default_factory=list)  # [step, validation bits/char]


def configure(argv: Sequence[str] | None) -> Config:
    """The defaults, under the preset and its values for the arm, under the run to resume, under the flags."""
    defaults, given = cli.flags(globals(), argv)
    name = given.get("preset", "tiny" if given.get("data", data) == "demo" else preset)
    require(name in PRESETS, f"unknown --preset={name}; choose from {', '.join(PRESETS)}")
    saved = {}
    if given.get("resume") and given.get("out") and Path(given["out"], checkpoint.NAME).exists():
        saved = checkpoint.load(Path(given["out"]))[0]["config"]
        saved = {key: value for key, value in saved.items() if key not in FREE_ON_RESUME}
    tuned = TUNED.get((name, given.get("arm", arm)), {})
    cfg = Config(**defaults | {"preset": name, "compile": None} | PRESETS[name] | tuned | saved | given)
    cfg.table_lr = cfg.table_lr or cfg.lr
    require(cfg.arm in ARMS, f"unknown --arm={cfg.arm}; choose from {', '.join(ARMS)}")
    require(cfg.schedule in step.SCHEDULES, f"unknown --schedule={cfg.schedule}; choose onecycle or constant")
    tokenize_words.check(ARMS[cfg.arm].tokenizer, cfg.vocab)
    for key, value in vars(cfg).items():
        if type(value) in (int, float):
            zero = key in MAY_BE_ZERO
            require(0 < value < 2**62 or (zero and value == 0), f"--{key} must be {'0 or more' if zero else 'above 0'}")
    require(cfg.n_embd % cfg.n_head == 0, f"--n_embd={cfg.n_embd} must be a multiple of --n_head={cfg.n_head}")
    return cfg


def name_run(cfg: Config, splits: dict[str, corpus.Text]) -> str:
    """A name that changes with the text and the method, but not with how and where the run goes."""
    method = {key: value for key, value in vars(cfg).items() if key not in FREE_ON_RESUME | BY_CONTENT}
    identity = cli.digest([{split: text.sha256 for split, text in splits.items()}, method])
    return f"{cfg.arm}-{cfg.preset}-{splits['train'].paragraphs}-seed{cfg.seed}-{identity[:6]}"


def describe_table(model: GPT, cfg: Config) -> str:
    e = model.embedding
    if not isinstance(e, AffineEmbedding | FactoredEmbedding):
        return f"  vocab {e.num_embeddings:,}  roots {e.num_embeddings:,}  inflected 0  rank 0"
    return f"  vocab {e.num_embeddings:,}  roots {e.n_roots:,}  inflected {e.n_inflected:,}  rank {cfg.rank}"


def resume_run(folder: Path, meta: dict[str, Any], model: GPT, optimizer: torch.optim.AdamW) -> tuple[Progress, dict]:
    """Load a checkpoint into the model and the optimizer, if it is of this very run."""
    saved, (weights, moments, folded) = checkpoint.load(folder, "model", "optimizer", "folded")
    advice = "leave the flag out, or start a new run in another --out"
    for key, value in saved["config"].items():
        same = key in FREE_ON_RESUME | BY_CONTENT or meta["config"][key] == value
        require(same, f"the run in {folder} has --{key}={value}; {advice}")
    for key in "corpus", "tokenizer", "dictionary":
        require(
            saved[key] == meta[key], f"the run in {folder} began with another {key}; restore it, or start a new run"
        )
    checkpoint.restore(model, weights)
    checkpoint.restore_optimizer(optimizer, moments)
    return Progress(**saved["progress"]), folded


def train(cfg: Config, machine: hardware.Machine) -> dict[str, Any]:
    first = machine.rank == 0  # the one rank that writes
    require(machine.world <= cfg.batch_size, f"{machine.world} processes need a --batch_size of at least that")

    # Data. One process on each machine fills the cache while the others wait.
    spec, splits = ARMS[cfg.arm], corpus.load(cfg.data, cfg.paras)

    def prepare() -> tuple[dict[str, Any], tokenize_words.Tokenizer, dict[str, shards.Stream], torch.Tensor | None]:
        forest = build_dictionary.find(spec.forest, cfg.dictionary) if spec.forest else {}
        fitted, streams = tokenize_words.cached(Path(cfg.cache), splits, spec.tokenizer, cfg.vocab, cfg.dictionary)
        return forest, fitted, streams, load_prior(cfg, fitted.tokens, splits["train"].sha256) if spec.bert else None

    if machine.world > 1:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            prepare()
        machine.sum(0)
    forest, tokenizer, streams, prior = prepare()
    n_tokens, batch_tokens = len(streams["train"]), cfg.batch_size * cfg.block_size
    require(
        n_tokens > cfg.block_size,
        f"the training text is too short: {n_tokens} tokens for a context of {cfg.block_size}; "
        "add text or lower --block_size",
    )
    onecycle = cfg.schedule == "onecycle"
    n_steps = cfg.steps or (max(int(cfg.passes * n_tokens / batch_tokens), 1) if onecycle else sys.maxsize)

    # The model, and the run's folder.
    model = build_model(cfg, tokenizer.tokens, forest, prior).to(machine.device)
    optimizer = step.make_optimizer(model, cfg)
    flops = (
        step.flops_per_token(model.config, tokenizer.vocab_size)
        * batch_tokens
        * (cfg.steps or (n_steps if onecycle else 10 * cfg.eval_every))
    )
    if cfg.compile is None:
        cfg.compile = machine.device.type == "cuda" and flops / machine.world > COMPILE_FLOPS
    hashes = {split: text.sha256 for split, text in splits.items()}
    meta = {"config": vars(cfg), "corpus": hashes, "dictionary": cli.digest(forest["parent"]) if forest else None}
    meta["tokenizer"] = tokenizer.to_json()
    default = Path("runs", name_run(cfg, splits))
    folder = Path(machine.from_first(str(checkpoint.claim_folder(cfg.out, default, cfg.resume)) if first else None))
    progress = Progress()
    best_weights: checkpoint.Weights = {}
    resumed = (folder / checkpoint.NAME).exists()
    require(machine.sum(resumed) in (0, machine.world), f"copy {folder} to every machine, or use a shared disk")
    if resumed:
        progress, best_weights = resume_run(folder, meta, model, optimizer)
    finished = machine.from_first(progress.done and (folder / checkpoint.RESULT).exists())

    def log(line: str) -> None:
        if first:
            tqdm.write(line)
            sys.stdout.flush()
            if not finished:
                with open(folder / checkpoint.LOG, "a", encoding="utf-8") as file:
                    file.write(line + "\n")

    def save() -> None:
        if first:
            require(all(p.isfinite().all() for p in model.parameters()), diverged(progress.step))
            state = {} if progress.done else checkpoint.optimizer_state(optimizer)
            folded = best_weights if progress.best else model.fold().state_dict()
            groups = {"model": model.state_dict(), "optimizer": state, "folded": folded}
            checkpoint.save(folder, meta | {"progress": asdict(progress)}, **groups)

    def score(model: GPT, split: str) -> dict[str, float]:
        result = evaluate.score(model, streams[split], tokenizer.separator, splits[split], machine)
        require(math.isfinite(result["bits"]), diverged(progress.step))
        return result

    log(f"\n--- {splits['train'].paragraphs:,} paragraphs ---\n  {spec.tokenizer} tokens {n_tokens:,}")
    log(describe_table(model, cfg))
    log(f"  config {json.dumps(vars(cfg))}\n  hardware {json.dumps(machine.describe())}")
    if resumed:
        log(f"  resumed at step {progress.step}")
    cli.hint(f"the run's folder is {folder}")
    if machine.device.type == "cpu" and flops > SLOW_FLOPS and cfg.preset == "study" and not progress.done:
        cli.hint(
            f"this run can take hours on a CPU (about {flops / 4e14:.1f} on two cores); --preset=cpu takes minutes"
        )

    # The loop. Only every tenth step reads the loss, since that makes the host wait for a GPU.
    train_step = step.make_step(model, optimizer, cfg, machine)
    saved_at = time.monotonic()
    began = saved_at - progress.seconds
    total = n_steps if n_steps < sys.maxsize else None
    if not resumed:
        save()
    with tqdm(desc="training", total=total, initial=progress.step, unit="step", leave=False, disable=not first) as bar:
        while not progress.done:
            step.set_rate(optimizer, *step.SCHEDULES[cfg.schedule](progress.step, n_steps, cfg))
            loss = train_step(step.get_batch(streams["train"], cfg, progress.step, machine))
            progress.step += 1
            bar.update()
            if progress.step % 10 == 0:
                nats = machine.sum(loss.item())
                require(math.isfinite(nats), diverged(progress.step))
                bar.set_postfix_str(f"loss {nats:.3f}", refresh=False)
                if progress.step % (10 * max((total or 0) // 200, 1) if onecycle else cfg.eval_every) == 0:
                    log(f"  step {progress.step:>6}  loss {nats:.4f}")
            if progress.step == n_steps or (not onecycle and progress.step % cfg.eval_every == 0):
                valid = score(model, "valid")
                log(f"  step {progress.step:>6}  valid bits/char {valid['bits_per_char']:.4f}")
                progress.history.append([progress.step, valid["bits_per_char"]])
                if not progress.best or valid["bits"] < progress.best["bits"]:
                    progress.best, progress.best_step, best_weights = valid, progress.step, model.fold().state_dict()
                stale = sum(at > progress.best_step for at, _ in progress.history)
                progress.done = progress.step == n_steps or stale >= cfg.patience
            if progress.done or time.monotonic() - saved_at >= cfg.save_every:
                progress.seconds = time.monotonic() - began
                save()
                saved_at = time.monotonic()

    # The test split is scored once, with the weights that the validation split chose.
    test = score(checkpoint.folded_model(vars(cfg), tokenizer.vocab_size, best_weights).to(machine.device), "test")
    result = {
        "format": 1,
        "arm": cfg.arm,
        "seed": cfg.seed,
        "bits_per_char": test["bits_per_char"],
        "bits_per_byte": test["bits_per_byte"],
        "test": test,
        "valid": progress.best,
        "best_step": progress.best_step,
        "steps": progress.step,
        "history": progress.history,
        "paragraphs": splits["train"].paragraphs,
        "train_tokens": n_tokens,
        "vocab_size": tokenizer.vocab_size,
        "parameters": {
            "table": sum(p.numel() for p in model.embedding.parameters()),
            "trunk": sum(p.numel() for part in (model.blocks, model.norm) for p in part.parameters()),
        },
        "flops": step.flops_per_token(model.config, tokenizer.vocab_size) * batch_tokens * progress.step,
        "seconds": round(progress.seconds, 1),
        "config": vars(cfg),
        "corpus_sha256": hashes,
        "dictionary_sha256": meta["dictionary"],
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("torch", "numpy", "tiktoken")},
        "hardware": machine.describe(),
    }
    figure = f"bits/char {test['bits_per_char']:.4f}"
    log(f"  seed {cfg.seed} {cfg.arm:<10} " + (figure if onecycle else f"best {figure} @ step {progress.best_step}"))
    if first and not finished:
        with cli.atomic(folder / checkpoint.RESULT) as file:
            file.write(json.dumps(result, indent=1).encode() + b"\n")
    return result


def diverged(at: int) -> str:
    return f"the loss turned NaN or infinite by step {at}; start a new run with a lower --lr or --table_lr"


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = configure(argv)
    with hardware.start(cfg.device, cfg.dtype) as machine:
        return train(cfg, machine)


if __name__ == "__main__":
    cli.run(main)
