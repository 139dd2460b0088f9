"""A sampled softmax: for most of a run, each target competes with a sample of the vocabulary and not with all of it.

The loss is that of picking the target out of the sample and itself. Each logit is lowered by the log of its token's
chance of being drawn, so the best model under this loss is the best under the full one (Jean et al., 2015).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lexicon.settings import Config, negatives_of
from lexicon.tokenizer.shards import Tokens
from lexicon.training.head import exponentiate, fast_cross_entropy

POWER = 0.75  # a token is drawn in proportion to this power of its count
GROUPS = 16  # samples a step, which neighbouring tokens take in turn
FULL_SHARE = 0.15  # of the steps, at the end, take the full softmax
COUNTED = 2**24  # tokens at most, in stretches from all over the stream
STRETCH = 2**16

Loss = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # as model.cross_entropy


def losses(tokens: Tokens, vocab_size: int, cfg: Config, n_steps: int, device: torch.device) -> Callable[[int], Loss]:
    """The head's loss at each step. Like the batch, the sample depends on the seed and the step, and on no state."""
    if not 0 < 2 * negatives_of(vars(cfg)) < vocab_size:  # a text may give fewer tokens than --vocab
        return lambda step: fast_cross_entropy
    chances = chances_of((count(tokens, vocab_size) + 1.0) ** POWER, cfg.negatives)
    lift = torch.from_numpy(-np.log(chances)).float().to(device)

    def loss_at(step: int) -> Loss:
        if step + 1 > (1 - FULL_SHARE) * n_steps:
            return fast_cross_entropy
        drawn = draw(chances, np.random.default_rng([cfg.seed, step, 3]))
        return partial(sampled_loss, torch.from_numpy(drawn).to(device), lift)

    return loss_at


def sampled_loss(drawn: Tensor, lift: Tensor, h: Tensor, table: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """`apply` is a new object whenever it is named, for which torch.compile would compile again."""
    return SampledLoss.apply(drawn, lift, h, table, targets)


def count(tokens: Tokens, vocab_size: int) -> np.ndarray:
    starts = range(0, len(tokens), STRETCH * math.ceil(len(tokens) / COUNTED))
    return np.bincount(np.concatenate([tokens[start : start + STRETCH] for start in starts]), minlength=vocab_size)


def chances_of(weights: np.ndarray, size: int) -> np.ndarray:
    """In proportion to the weights, but at most 1. They add up to `size`."""
    certain = np.zeros(len(weights), dtype=bool)
    while True:
        chances = np.where(certain, 1, weights * (size - certain.sum()) / weights[~certain].sum())
        if chances.max() <= 1:
            return chances
        certain = chances >= 1


def draw(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[GROUPS, size], sorted. The chances lie end to end in a random order, and a sample takes one at every whole step.

    So no sample has a token twice. Their starts are evenly spread, so each token is in its fair share of them.
    """
    order = rng.permutation(len(chances))
    ends = chances[order].cumsum()
    starts = (rng.random() + rng.permutation(GROUPS)) / GROUPS
    return np.sort(order[np.searchsorted(ends[:-1], starts[:, None] + np.arange(round(ends[-1])), side="right")])


class SampledLoss(torch.autograd.Function):
    """The gradient is the sampled loss's. The value estimates the full loss, so that a run's curve has no jump.

    As in HeadLoss, the logits of each sample are spent at once, while they are still in the cache.
    """

    @staticmethod
    def forward(
        ctx: Any, drawn: Tensor, lift: Tensor, h: Tensor, table: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        weight = (targets >= 0) / (targets >= 0).sum().clamp(min=1)
        targets = targets.clamp(min=0)
        rights = table.index_select(0, targets)
        logit = (h * rights).sum(-1)
        lifted = logit + lift[targets]
        grad_h, grad_table, log_rivals = torch.empty_like(h), torch.zeros_like(table), torch.empty_like(logit)
        for group, sample in enumerate(drawn[: len(h)]):
            rows = slice(group, None, len(drawn))
            rivals, y = table.index_select(0, sample), targets[rows].contiguous()
            logits = torch.addmm(lift[sample], h[rows], rivals.T)  # [tokens, sample]
            column = torch.searchsorted(sample[:-1], y)  # a target that was drawn is no rival of its own
            place = torch.arange(len(y), device=y.device), column
            logits[place] = logits[place].masked_fill(sample[column] == y, -math.inf)
            p, total, log_rivals[rows] = exponentiate(logits)
            scale = (torch.sigmoid(log_rivals[rows] - lifted[rows]) * weight[rows] / total)[:, None]
            grad_h[rows] = p @ rivals * scale
            grad_table.index_add_(0, sample, (p.T @ (h[rows] * scale)).to(table.dtype))
        wrong = (torch.sigmoid(log_rivals - lifted) * weight)[:, None]  # the chance of picking a rival
        grad_table.index_add_(0, targets, (-wrong * h).to(table.dtype))
        ctx.save_for_backward(grad_h - wrong * rights, grad_table)
        nats = F.softplus(log_rivals - logit)
        ctx.mark_non_differentiable(nats)
        return (nats * weight).sum(), nats

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[None, None, Tensor, Tensor, None]:  # type: ignore[override]
        grad_h, grad_table = ctx.saved_tensors
        return None, None, grad * grad_h, grad * grad_table, None
