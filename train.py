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
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lexicon.model import GPT, AffineEmbedding, FactoredEmbedding
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from lexicon import (
    arms,
    checkpoint,
    cli,
    config,
    corpus,
    dataset,
    dictionaries,
    forests,
    hardware,
    migrate,
    optim,
    own_model,
    runs,
    sampled,
    scoring,
)
from lexicon.arms import Arm
from lexicon.cli import Config, require
from lexicon.dataset import Data
from lexicon.hardware import Machine
from lexicon.parts import Parts

# what to train, and on what
arm = "affine"  # bpe-trained, best, affine or another in lexicon/arms.py; or your own .py file or tokenizer.json
preset = "study"  # study, cpu, small, large or tiny; --data=demo implies tiny
data = "wikitext"  # demo, wikitext, wikipedia, a file or a folder
paras = None  # use the first N training paragraphs; by default all
seed = 0  # of the initial weights, the batches and a null's shuffle
language = "en"  # an ISO 639-1 code: which dictionary an arm gets
source = ""  # of that dictionary: simplemma, voikko, pymorphy3 or a file; by default ours for en, else simplemma
dictionary = ""  # a forest file, in place of one from --source
# the model
vocab = 16000  # the most tokens, the separator and the 256 bytes included; at small and large it follows the text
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
weight_decay = 0.1  # on every parameter; at small and large it follows the text, unless --repeat_decay is given
repeat_decay = 0.0  # more weight decay for each pass that the run makes over its text, up to 0.5 more
grad_clip = 1.0  # the gradient's largest norm; 0 for no limit
negatives = 0  # all but the last steps take the softmax over a sample of this many tokens; 0 always takes all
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
    # The text, its dictionary and tokens, and the model.
    arm = arms.resolve(cfg.arm)
    with machine.first_goes_first():
        splits = corpus.load(cfg.data, cfg.paras, cfg.language)
        leaks = corpus.count_leaks(splits, refuse=not cfg.resume)
        data = prepare(cfg, arm, splits)
        check_size(cfg, data, machine)
        model = arms.build_model(arm, cfg, data).to(machine.device)
    scoring.check_causal(model, machine)
    if cfg.negatives and arm.file and arm.file.model and not own_model.calls_head_loss(model):
        cli.hint("this model computes its own loss, with the full softmax; give its baseline --negatives=0")
    n_tokens, separator = len(data.streams["train"]), data.tokenizer.separator
    passes = optim.count_passes(model, cfg, n_tokens)
    optimizers = optim.make_optimizers(model, cfg, machine, passes)

    with runs.open_run(cfg, arm, data, model, optimizers, machine) as run:
        run.log(f"\n--- {splits['train'].paragraphs:,} paragraphs ---")
        run.log(f"  {data.tokenizer.kind} tokens {n_tokens:,}")
        run.log(describe_table(model, cfg))
        if cfg.from_text:
            run.log(f"  for this text: {' '.join(f'--{key}={vars(cfg)[key]}' for key in cfg.from_text)}")
        if data.forest:
            run.log(f"  dictionary: {describe_dictionary(cfg, data)}")
        run.log(f"  config {json.dumps(vars(cfg))}\n  hardware {json.dumps(machine.describe())}")
        if cfg.resume:
            run.log(f"  resumed at step {run.progress.step}")

        if not run.progress.done:
            loop(run, model, optimizers, data, cfg, machine)

        # The result. The test split is scored once, with the weights that the validation split chose.
        best = model.fold().eval()
        checkpoint.restore(best, run.best_weights)
        if arm.file and arm.file.model:
            own_model.require_causal(best, arm.file.path)
        parts = Parts(splits["test"], data.streams["test"], data.tokenizer, splits["train"])
        test = scoring.score(best, data.streams["test"], separator, splits["test"], machine, parts)
        figure = f"bits/char {test['bits_per_char']:.4f}"
        if cfg.schedule == "constant":
            figure = f"best {figure} @ step {run.progress.best_step}"
        run.log(f"  seed {cfg.seed} {cfg.arm:<10} {figure}")
        run.keep_word_bits(machine.sum(parts.by_word.tolist()))
        figures = {
            "bits_per_char": test["bits_per_char"],
            "bits_per_byte": test["bits_per_byte"],
            "test": test,
            "test_parts": parts.totals(machine),
            "paragraphs": splits["train"].paragraphs,
            "held_out_in_train": leaks,
            "train_tokens": n_tokens,
            "vocab_size": data.tokenizer.vocab_size,
            "parameters": {"table": size(model.embedding), "trunk": trunk_size(model)},
            "flops": optim.step_flops(model, cfg) * run.progress.step,
            "hardware": machine.describe(),
        }
        return run.finish(figures, analyser=data.forest.get("version"))


def loop(run: runs.Run, model: GPT, optimizers: list[Optimizer], data: Data, cfg: Config, machine: Machine) -> None:
    progress, separator = run.progress, data.tokenizer.separator
    flops = optim.step_flops(model, cfg)
    n_steps = optim.count_steps(cfg, len(data.streams["train"]), flops)
    total = n_steps if n_steps < optim.NO_LIMIT else None
    expected_flops = flops * (total or 10 * cfg.eval_every)
    if machine.device.type == "cpu" and expected_flops > SLOW_FLOPS and cfg.preset in ("study", "large"):
        hours = expected_flops / 4e14
        cli.hint(f"this can take hours on a CPU (about {hours:.1f} on two cores); --preset=small takes minutes")
    compiled = machine.worth_compiling(expected_flops) if cfg.compile is None else cfg.compile
    step = make_step(model, optimizers, cfg, machine, compiled)
    loss_at = sampled.losses(data.streams["train"], data.tokenizer.vocab_size, cfg, n_steps, machine.device)
    log_every = cfg.eval_every if cfg.schedule == "constant" else max(n_steps // 20, 1)
    glimpse, glimpse_chars = scoring.opening(data.splits["valid"], data.streams["valid"], separator)

    bar = tqdm(desc="training", total=total, initial=progress.step, unit="step", leave=False, disable=machine.rank > 0)
    with bar:
        while not progress.done:
            optim.set_rate(optimizers, *optim.SCHEDULES[cfg.schedule](progress.step, n_steps, cfg))
            optim.seed_noise(cfg, progress.step, machine)
            model.head_loss = loss_at(progress.step)
            loss = step(optim.get_batch(data.streams["train"], cfg, progress.step, machine))  # train_step, below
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
                scores = {"valid_opening": scoring.total_bits(model, glimpse, separator, machine) / glimpse_chars}
                if last or cfg.schedule == "constant":
                    valid = scoring.score(model, data.streams["valid"], separator, data.splits["valid"], machine)
                    require(math.isfinite(valid["bits"]), runs.diverged(progress.step))
                    run.log(f"  step {progress.step:>6}  valid bits/char {valid['bits_per_char']:.4f}")
                    scores["valid"] = valid["bits_per_char"]
                    progress.done = run.keep_if_best(valid) >= cfg.patience or last
                run.record(flops=flops * progress.step, loss=nats, **scores)
            run.save(every=0 if progress.done else cfg.save_every)


def train_step(
    model: GPT,
    forward: Callable[..., Tensor],
    optimizers: list[Optimizer],
    batch: Tensor,
    cfg: Config,
    machine: Machine,
) -> Tensor:
    """Train on this rank's windows, and return their share of the step's mean loss. `forward` runs the model."""

    def loss_of(windows: Tensor, table: Tensor) -> Tensor:
        with machine.autocast():
            loss = forward(windows[:, :-1], windows[:, 1:], table)  # the forward pass
        return loss * (len(windows) * machine.world / cfg.batch_size)  # ranks are averaged, and their shares may differ

    # The table is built once. All micro-batches but the last leave their gradient on a detached copy of it, and the
    # last carries the sum back through the operators.
    with machine.autocast():
        table = model.table()
    detached = table.detach().requires_grad_(table.requires_grad)
    *earlier, last = batch.split(micro_batch_of(cfg, machine))
    total = torch.zeros((), device=machine.device)
    with getattr(forward, "no_sync", nullcontext)():  # several ranks exchange gradients only after the last
        for windows in earlier:
            loss = loss_of(windows, detached)
            loss.backward()
            total += loss.detach()
    loss = loss_of(last, table)
    if detached.grad is None:
        loss.backward()  # the backward pass
    else:
        torch.autograd.backward([loss, table], [None, detached.grad])  # type: ignore[list-item]

    if cfg.grad_clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip)
    for optimizer in optimizers:
        optimizer.step()  # the update
        optimizer.zero_grad()
    return (total + loss.detach()) / machine.world


def make_step(
    model: GPT, optimizers: list[Optimizer], cfg: Config, machine: Machine, compiled: bool = False
) -> Callable[[Tensor], Tensor]:
    """`train_step` as a function of the batch alone. The benchmarks time this."""
    forward = machine.wrap(model, compiled, accumulates=micro_batch_of(cfg, machine) < cfg.batch_size)
    return partial(train_step, model, forward, optimizers, cfg=cfg, machine=machine)


def micro_batch_of(cfg: Config, machine: Machine) -> int:
    return cfg.micro_batch or machine.micro_batch(cfg.block_size)


def prepare(cfg: Config, arm: Arm, splits: corpus.Splits) -> Data:
    """Text -> dictionary -> tokens, all kept under --cache. This also sets the values in `cfg` that follow the text."""
    config.choose_vocab(cfg, splits["train"])
    cache, forest = Path(cfg.cache), {}
    if arm.forest:
        forest = dictionaries.choose(arm.forest, splits, cfg.dictionary, cfg.language, cfg.source, cache)
    if cfg.resume and (data := migrate.data_of_run(cfg, arm.tokenizer, splits, forest)):
        return data
    if arm.file and arm.tokenizer in ("own", "json"):
        make = partial(arm.file.fit, splits["train"], cfg.vocab)
        data = dataset.cached(arm.tokenizer, [cfg.vocab, arm.file.digest], make, splits, forest, cache)
    else:
        data = dataset.tokenize(arm.tokenizer, splits, cfg.vocab, forest, cfg.seed, cache)
        if (size := config.vocab_without_rare(cfg, data)) < data.tokenizer.vocab_size:
            cfg.vocab = size
            data = dataset.tokenize(arm.tokenizer, splits, size, forest, cfg.seed, cache)
    config.choose_decay(cfg, data)
    return data


def check_size(cfg: Config, data: Data, machine: Machine) -> None:
    require(machine.world <= cfg.batch_size, f"{machine.world} processes need a --batch_size of at least that")
    n_tokens = len(data.streams["train"])
    short = f"the training text is too short: {n_tokens} tokens for a context of {cfg.block_size}"
    require(n_tokens > cfg.block_size, f"{short}; add text or lower --block_size")
    parameters = cfg.n_embd * (12 * cfg.n_layer * cfg.n_embd + data.tokenizer.vocab_size)
    needed = 16 * parameters  # in fp32: a weight, its gradient, and two moments
    large = f"the model needs over {needed / 1e9:,.0f} GB, more than this device's memory"
    require(needed < hardware.memory(machine.device), f"{large}; lower --n_embd, --n_layer or --vocab")


def describe_dictionary(cfg: Config, data: Data) -> str:
    name = cfg.dictionary or data.forest.get("source") or "our English dictionary"
    return forests.report_coverage(data.forest, data.splits["train"], name)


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


def load_data(cfg: Config) -> Data:
    """The text and the tokens of a config, for a script that trains in a way of its own."""
    return prepare(cfg, arms.resolve(cfg.arm), corpus.load(cfg.data, cfg.paras, cfg.language))


def configure(argv: Sequence[str] | None) -> Config:
    return config.configure(globals(), argv)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = configure(argv)
    with hardware.start(cfg.device, cfg.dtype) as machine:
        return train(cfg, machine)


if __name__ == "__main__":
    cli.run(main)
