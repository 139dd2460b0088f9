"""What a training step is made of: its batch, its learning rate, its cost in FLOPs, and its optimisers."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.flop_counter import FlopCounterMode

from lexicon.cli import Config, require
from lexicon.hardware import Machine
from lexicon.model import GPT, ComputedEmbedding, GPTConfig
from lexicon.presets import trunk_of
from lexicon.shards import Tokens

NO_LIMIT = sys.maxsize  # the steps of a run that only the validation score stops


# ---- Batches. They depend on the seed and the step, and on no state, so a resumed run gets the same. ----


def random_starts(n_tokens: int, cfg: Config, step: int) -> Iterable[int]:
    return np.random.default_rng([cfg.seed, step]).integers(n_tokens - cfg.block_size, size=cfg.batch_size)


@lru_cache(maxsize=2)
def starts_of_pass(n_tokens: int, block_size: int, seed: int, number: int) -> np.ndarray:
    """Windows that tile the stream as a ring, from a random token, in a random order."""
    rng = np.random.default_rng([seed, number, 1])
    first = rng.integers(n_tokens)
    return (first + block_size * rng.permutation(math.ceil(n_tokens / block_size))) % n_tokens


def pass_starts(n_tokens: int, cfg: Config, step: int) -> Iterable[int]:
    for window in range(step * cfg.batch_size, (step + 1) * cfg.batch_size):
        number, place = divmod(window, math.ceil(n_tokens / cfg.block_size))
        yield starts_of_pass(n_tokens, cfg.block_size, cfg.seed, number)[place]


WINDOWS = {"random": random_starts, "passes": pass_starts}


def get_batch(tokens: Tokens, cfg: Config, step: int, machine: Machine) -> Tensor:
    """This rank's share of the step's windows: [B, T + 1]."""
    starts = list(WINDOWS[cfg.windows](len(tokens), cfg, step))
    windows = []
    for start in starts[machine.rank :: machine.world]:
        end = start + cfg.block_size + 1
        windows.append(np.concatenate([tokens[start:end], tokens[: max(end - len(tokens), 0)]]))  # round the ring
    batch = torch.from_numpy(np.stack(windows))
    if machine.device.type == "cuda":
        return batch.pin_memory().to(machine.device, non_blocking=True)  # the host does not wait for the GPU
    return batch.to(machine.device)


def seed_noise(cfg: Config, step: int, machine: Machine) -> None:
    """Dropout in an own table, like the batch, depends on the seed and the step."""
    seed = int(np.random.default_rng([cfg.seed, step, 2, machine.rank]).integers(2**62))
    if machine.device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


# ---- Schedules: (share of the peak rate, Adam's beta1) at a step ----


def onecycle(step: int, steps: int, cfg: Config) -> tuple[float, float]:
    """As torch's OneCycleLR with 5% warm-up, but without state."""
    peak = 0.05 * steps - 1
    if step < peak:
        floor, height = 1 / 25, (1 - math.cos(math.pi * step / peak)) / 2
    else:
        floor, height = 1 / 25e4, (1 + math.cos(math.pi * (step - peak) / (steps - 1 - peak))) / 2
    return floor + (1 - floor) * height, 0.95 - 0.1 * height


def constant(step: int, steps: int, cfg: Config) -> tuple[float, float]:
    return min((step + 1) / max(cfg.warmup, 1), 1), 0.9


def trapezoid(step: int, steps: int, cfg: Config) -> tuple[float, float]:
    """Warm up over the first 5%, hold, and fall in a line to zero over the last 70%."""
    return min((step + 1) / (0.05 * steps), 1, (steps - step) / (0.7 * steps)), 0.8


SCHEDULES = {"onecycle": onecycle, "constant": constant, "trapezoid": trapezoid}


# ---- The cost of a step ----


def flops_per_token(trunk: GPTConfig, vocab_size: int) -> int:
    """Of the matrix products, forward and backward: the blocks, the head, and the causal half of attention."""
    mlp_matrices = 2 if trunk.trunk == "gpt2" else 3
    block = 4 * trunk.n_embd + mlp_matrices * trunk.n_hidden + trunk.block_size
    return 6 * trunk.n_embd * (trunk.n_layer * block + vocab_size)


def table_flops(embedding: nn.Module) -> int:
    """Of building the table and its gradient once: what it says itself, or else what torch counts."""
    if not isinstance(embedding, ComputedEmbedding):
        return 0
    if callable(own := getattr(embedding, "flops", None)):
        return int(own())
    with FlopCounterMode(display=False) as counter:
        table = embedding.table()
        if table.requires_grad:
            table.sum().backward()
    embedding.zero_grad()
    return counter.get_total_flops()


def step_flops(model: GPT, cfg: Config) -> int:
    per_token = flops_per_token(model.config, model.embedding.num_embeddings)
    own = getattr(model, "extra_flops", 0)  # as own_model.py has counted them
    return per_token * cfg.batch_size * cfg.block_size + table_flops(model.embedding) + own


def count_steps(cfg: Config, n_tokens: int, flops: int) -> int:
    """The length of a run whose steps cost `flops` each."""
    if cfg.steps:
        return cfg.steps
    if cfg.tflops:
        require(cfg.tflops * 1e12 >= flops, f"--tflops={cfg.tflops} is less than one step, {flops / 1e12:.2g}")
        return int(cfg.tflops * 1e12 / flops)
    if cfg.schedule == "constant":
        return NO_LIMIT
    return max(int(cfg.passes * n_tokens / (cfg.batch_size * cfg.block_size)), 1)


def count_passes(model: GPT, cfg: Config, n_tokens: int) -> float:
    return count_steps(cfg, n_tokens, step_flops(model, cfg)) * cfg.batch_size * cfg.block_size / n_tokens


def rough_passes(cfg: Config, vocab_size: int, n_tokens: int) -> float:
    """The same before there is a model, so without the cost of building its table."""
    batch_tokens = cfg.batch_size * cfg.block_size
    flops = flops_per_token(trunk_of(vars(cfg)), vocab_size) * batch_tokens
    return count_steps(cfg, n_tokens, flops) * batch_tokens / n_tokens


# ---- Optimisers ----


class Muon(Optimizer):
    """Nesterov momentum, with each matrix's update made nearly orthogonal (Jordan et al., 2024).

    torch.optim.Muon makes the same update, but always in bf16, which is slow on a CPU that has to emulate it.
    """

    MOMENTUM = 0.85  # runs of a few thousand steps want less than the usual 0.95

    def __init__(self, matrices: list[nn.Parameter], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": lr, "peak": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for p in group["params"]:
            if p.grad is not None:  # an own model may leave a layer out
                by_shape[p.shape].append(p)
        for (rows, columns), matrices in by_shape.items():
            updates = []
            for p in matrices:
                if not self.state[p]:
                    self.state[p]["momentum"] = torch.zeros_like(p)
                momentum = self.state[p]["momentum"].lerp_(p.grad, 1 - self.MOMENTUM)
                updates.append(p.grad.lerp(momentum, self.MOMENTUM))
            rate = group["lr"] * math.sqrt(max(rows / columns, 1))  # a tall matrix has more outputs to move
            for p, update in zip(matrices, orthogonalise(torch.stack(updates).to(self.dtype)), strict=True):
                p.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)


def orthogonalise(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which take the singular values of each matrix in [n, rows, columns] close to 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT  # the smaller Gram matrix
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


def decay_of(cfg: Config, passes: float) -> float:
    return cfg.weight_decay + min(cfg.repeat_decay * passes, 0.5)  # text that is read often is learned by heart


def make_optimizers(model: GPT, cfg: Config, machine: Machine, passes: float = 0) -> list[Optimizer]:
    """--table_lr moves the table's vectors, --muon_lr the blocks' matrices if Muon has them, and --lr the rest."""
    table = model.embedding
    vectors = table.vector_parameters() if isinstance(table, ComputedEmbedding) else list(table.parameters())
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2 and cfg.optimizer == "muon"]
    taken = {id(p) for p in vectors + matrices}
    rest = [p for p in model.parameters() if id(p) not in taken]
    groups = [{"params": vectors, "peak": cfg.table_lr}, {"params": rest, "peak": cfg.lr}]
    decay = decay_of(cfg, passes)
    adamw = torch.optim.AdamW(groups, betas=(0.9, cfg.beta2), weight_decay=decay, fused=True)
    return [adamw, Muon(matrices, cfg.muon_lr, decay, machine.dtype)] if matrices else [adamw]


def set_rate(optimizers: list[Optimizer], share: float, beta1: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = share * group["peak"]
            if "betas" in group:
                group["betas"] = beta1, group["betas"][1]
