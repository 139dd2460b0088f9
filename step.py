"""One training step: its batch, its learning rate and its update. The benchmark times this very code."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from cli import Config
from evaluate import Tokens
from hardware import Machine, keep_freed_memory
from model import GPT, GPTConfig

MICRO_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 32768}  # tokens in one forward pass, unless --micro_batch says


def get_batch(tokens: Tokens, cfg: Config, step: int, machine: Machine) -> Tensor:
    """This rank's share of the step's windows [B, T + 1]. They depend on the seed and the step, and on no state."""
    starts = np.random.default_rng([cfg.seed, step]).integers(len(tokens) - cfg.block_size, size=cfg.batch_size)
    mine = starts[machine.rank :: machine.world]
    batch = torch.from_numpy(np.stack([tokens[start : start + cfg.block_size + 1] for start in mine]))
    if machine.device.type == "cuda":
        return batch.pin_memory().to(machine.device, non_blocking=True)  # the host does not wait for the GPU
    return batch.to(machine.device)


def onecycle(step: int, steps: int, cfg: Config) -> tuple[float, float]:
    """(share of the peak rate, Adam's beta1) as torch's OneCycleLR sets them with 5% warm-up, but without state."""
    peak = 0.05 * steps - 1
    if step < peak:
        floor, height = 1 / 25, (1 - math.cos(math.pi * step / peak)) / 2
    else:
        floor, height = 1 / 25e4, (1 + math.cos(math.pi * (step - peak) / (steps - 1 - peak))) / 2
    return floor + (1 - floor) * height, 0.95 - 0.1 * height


def constant(step: int, steps: int, cfg: Config) -> tuple[float, float]:
    return min((step + 1) / max(cfg.warmup, 1), 1), 0.9


SCHEDULES = {"onecycle": onecycle, "constant": constant}


def make_optimizer(model: GPT, cfg: Config) -> torch.optim.AdamW:
    """--table_lr moves the vectors of the table. U and V are matrices, and move at --lr like the trunk's."""
    vectors = ("embedding.weight", "embedding.E", "embedding.d")
    groups = [
        {"params": [p for name, p in model.named_parameters() if name in vectors], "peak": cfg.table_lr},
        {"params": [p for name, p in model.named_parameters() if name not in vectors], "peak": cfg.lr},
    ]
    return torch.optim.AdamW(groups, weight_decay=cfg.weight_decay, fused=True)


def set_rate(optimizer: torch.optim.AdamW, share: float, beta1: float) -> None:
    for group in optimizer.param_groups:
        group["lr"], group["betas"] = share * group["peak"], (beta1, group["betas"][1])


def flops_per_token(trunk: GPTConfig, vocab_size: int) -> int:
    """Of the matrix products, forward and backward: the blocks, the head, and the causal half of attention."""
    return 6 * trunk.n_embd * (trunk.n_layer * (12 * trunk.n_embd + trunk.block_size) + vocab_size)


def make_step(model: GPT, optimizer: torch.optim.AdamW, cfg: Config, machine: Machine) -> Callable[[Tensor], Tensor]:
    """A function that trains on this rank's windows, and returns their share of the global batch's mean loss."""
    micro_batch = cfg.micro_batch or max(MICRO_TOKENS[machine.device.type] // cfg.block_size, 1)
    keep_freed_memory()
    forward: Callable[..., Tensor] = model
    build_table, no_sync = model.table, nullcontext
    if machine.world > 1:
        forward = ddp = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
        no_sync = ddp.no_sync  # type: ignore[assignment]
    if cfg.compile:
        # A CUDA graph reuses its output buffers, so it cannot accumulate over micro-batches.
        graphs = machine.device.type == "cuda" and machine.world == 1 and micro_batch >= cfg.batch_size
        forward = torch.compile(forward, mode="reduce-overhead" if graphs else None, dynamic=False)

    def step(batch: Tensor) -> Tensor:
        def loss_of(windows: Tensor, table: Tensor) -> Tensor:
            with machine.autocast():  # DistributedDataParallel averages over ranks, whose shares may be uneven
                return forward(windows[:, :-1], windows[:, 1:], table) * (len(windows) * machine.world / cfg.batch_size)

        # The table is built once. All micro-batches but the last leave their gradient on a detached copy, and the
        # last carries the sum back through the operators.
        with machine.autocast():  # the operators' products take the precision of the trunk's
            table = build_table()
        detached = table.detach().requires_grad_(table.requires_grad)
        *earlier, last = batch.split(micro_batch)
        total = torch.zeros((), device=machine.device)
        with no_sync():
            for windows in earlier:
                loss = loss_of(windows, detached)
                loss.backward()
                total += loss.detach()
        loss = loss_of(last, table)
        if detached.grad is None:
            loss.backward()
        else:
            torch.autograd.backward([loss, table], [None, detached.grad])  # type: ignore[list-item]
        torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
        optimizer.step()
        optimizer.zero_grad()
        return (total + loss.detach()) / machine.world

    return step
