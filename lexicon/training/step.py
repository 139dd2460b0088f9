"""One step of training: its rate, its batch, the forward and the backward pass, and the update."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lexicon.hardware import Machine
from lexicon.model import GPT
from lexicon.settings import Config
from lexicon.training import graphs, optim, recut, sampled_softmax
from lexicon.training.batches import Batches
from lexicon.training.head import fast_cross_entropy
from lexicon.training.optim import Optimizers


def make_step(
    model: GPT, optimizers: Optimizers, batches: Batches, n_steps: int, compiled: bool = False
) -> Callable[[int], Tensor]:
    """A function that takes the step of a given number, and returns this rank's share of its loss."""
    cfg, machine = batches.cfg, batches.machine
    update = make_update(model, optimizers, cfg, machine, compiled)
    loss_at = sampled_softmax.losses(batches.tokens, model.embedding.num_embeddings, cfg, n_steps, machine.device)

    def take_step(step: int) -> Tensor:
        optim.set_schedule(optimizers, cfg, step, n_steps, len(batches.tokens))
        seed_noise(cfg, step, machine)
        model.cross_entropy = loss_at(step)
        return update(batches.at(step, recut=step < recut.SHARE * n_steps))

    return take_step


def seed_noise(cfg: Config, step: int, machine: Machine) -> None:
    """Dropout, like the batch, depends on the seed and the step."""
    seed = int(np.random.default_rng([cfg.seed, step, 2, machine.rank]).integers(2**62))
    if machine.device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def make_update(
    model: GPT, optimizers: Optimizers, cfg: Config, machine: Machine, compiled: bool = False
) -> Callable[[Tensor], Tensor]:
    """`update` as a function of the batch alone."""
    model.cross_entropy = fast_cross_entropy
    recorded = graphs.can_record(model, cfg, machine)
    forward = machine.wrap(model, compiled, graphs=not recorded and micro_batch_of(cfg, machine) >= cfg.batch_size)
    of_batch = partial(update, model, forward, optimizers, cfg=cfg, machine=machine)
    return graphs.Recorded(of_batch, optimizers, machine) if recorded else of_batch


def micro_batch_of(cfg: Config, machine: Machine) -> int:
    return cfg.micro_batch or machine.micro_batch(cfg.block_size)


def update(
    model: GPT,
    forward: Callable[..., Tensor],
    optimizers: Optimizers,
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
    for optimizer in optimizers.values():
        optimizer.step()  # the update
        optimizer.zero_grad()
    return (total + loss.detach()) / machine.world
