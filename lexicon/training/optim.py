"""The optimisers, and the rate and the decay that they have at each step."""

import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from lexicon.hardware import Machine
from lexicon.model import GPT, ComputedEmbedding
from lexicon.settings import Config
from lexicon.training.flops import NO_LIMIT

COPY_RATE = 0.3  # the copy head's share of --lr. It also has no decay. On a small text the two save 1 to 2%

Optimizers = dict[str, Optimizer]  # a checkpoint stores each one's state under its name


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
    """Warm up over the first 5%, hold, and fall in a line to --final_lr over the last 70%."""
    falling = cfg.final_lr + (1 - cfg.final_lr) * (steps - step) / (0.7 * steps)
    return min((step + 1) / (0.05 * steps), 1, falling), 0.8


SCHEDULES = {"onecycle": onecycle, "constant": constant, "trapezoid": trapezoid}


def decay_of(cfg: Config, passes: float) -> float:
    return cfg.weight_decay + min(cfg.repeat_decay * passes, 0.5)  # text that is read often is learned by heart


def set_schedule(optimizers: Optimizers, cfg: Config, step: int, n_steps: int, n_tokens: int) -> None:
    share, beta1 = SCHEDULES[cfg.schedule](step, n_steps, cfg)
    counted = step if n_steps == NO_LIMIT else n_steps  # a run whose end is not known counts its passes so far
    decay = decay_of(cfg, counted * cfg.batch_tokens / n_tokens)
    for optimizer in optimizers.values():
        for group in optimizer.param_groups:
            rate = min(1 / (cfg.average * (step + 1)), 1) if isinstance(optimizer, Average) else share * group["peak"]
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate  # a graph reads a tensor
            group["weight_decay"] = 0.0 if group.get("spared") else decay
            if "betas" in group:
                group["betas"] = beta1, group["betas"][1]


# ---- Optimisers ----


class Muon(Optimizer):
    """Nesterov momentum, with each matrix's update made nearly orthogonal (Jordan et al., 2024).

    torch.optim.Muon makes the same update, but always in bf16, which is slow on a CPU that has to emulate it.
    """

    MOMENTUM = 0.85  # runs of a few thousand steps want less than the usual 0.95

    def __init__(
        self, matrices: list[nn.Parameter], lr: float, weight_decay: float, dtype: torch.dtype, even: bool = False
    ) -> None:
        super().__init__(matrices, {"lr": lr, "peak": lr, "weight_decay": weight_decay})
        self.dtype, self.even = dtype, even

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
            stacked = evened(torch.stack(updates)) if self.even else torch.stack(updates)
            moves = orthogonalise(stacked.to(self.dtype)).to(matrices[0].dtype) * rate
            kept = 1 - group["lr"] * group["weight_decay"]
            for p, move in zip(matrices, moves, strict=True):
                p.mul_(kept).sub_(move)


class Average(Optimizer):
    """A moving average of the weights, whose memory grows with the run. It moves no weight itself."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 1.0})
        for p in parameters:
            self.state[p]["average"] = p.detach().clone()

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for p, state in self.state.items():
            state["average"].lerp_(p, self.param_groups[0]["lr"])

    @torch.no_grad()
    def swap(self) -> None:
        for p, state in self.state.items():
            weights = p.clone()
            p.copy_(state["average"])
            state["average"].copy_(weights)


def averaged(model: GPT, optimizers: Optimizers) -> GPT:
    """A folded copy to score, with the average of the weights if the run keeps one."""
    average = optimizers.get("average")
    if not isinstance(average, Average):
        return model.fold().eval()
    average.swap()
    folded = model.fold().eval()
    average.swap()
    return folded


def evened(x: Tensor) -> Tensor:
    """[n, rows, columns], with one size for every row of a tall matrix, and for every column of a wide one.

    An orthogonal update may leave some of those out. Under a strong decay such a unit of an MLP shrinks, gets still
    less gradient, and is lost for good. In the end its numbers are subnormal, which makes a CPU ten times as slow.
    """
    if x.shape[1] == x.shape[2]:
        return x
    return F.normalize(x, dim=2 if x.shape[1] > x.shape[2] else 1)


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


def make_optimizers(model: GPT, cfg: Config, machine: Machine) -> Optimizers:
    """--table_lr moves the table's vectors, --muon_lr the blocks' matrices if Muon has them, and --lr the rest."""
    table = model.embedding
    vectors = table.vector_parameters() if isinstance(table, ComputedEmbedding) else list(table.parameters())
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2 and cfg.optimizer == "muon"]
    taken = {id(p) for p in vectors + matrices}
    rest = [p for p in model.parameters() if id(p) not in taken]
    gains = [p for p in rest if p.dim() < 2 and not cfg.decay_gains]  # the last norm's would cap the logits
    others = [p for p in rest if p.dim() >= 2 or cfg.decay_gains]
    copying = {id(p) for p in model.copy_head.parameters()} if model.copy_head else set()
    groups = [
        {"params": vectors, "peak": cfg.table_lr},
        {"params": [p for p in others if id(p) not in copying], "peak": cfg.lr},
        {"params": [p for p in others if id(p) in copying], "peak": COPY_RATE * cfg.lr, "spared": True},
        {"params": gains, "peak": cfg.lr, "spared": True},
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, cfg.beta2), weight_decay=cfg.weight_decay, fused=True)
    optimizers: Optimizers = {"optimizer": adamw}
    if matrices:
        optimizers["muon"] = Muon(matrices, cfg.muon_lr, cfg.weight_decay, machine.dtype, cfg.even_units)
    if cfg.average:
        optimizers["average"] = Average([p for p in model.parameters() if p.requires_grad])
    return optimizers
