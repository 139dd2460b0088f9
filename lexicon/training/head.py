"""The head's loss as the trainer takes it: faster than plain cross-entropy, and in less memory."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lexicon.model import product_dtype


def fast_cross_entropy(h: Tensor, table: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The same as model.cross_entropy."""
    return HeadLoss.apply(h, table, targets, product_dtype(h))


class HeadLoss(torch.autograd.Function):
    """Takes a chunk of rows at a time, so that the logits never exist whole.

    The gradient of a chunk's logits is softmax - one_hot. It is spent at once, while it is still in the cache.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, table: Tensor, targets: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        vocab_size = len(table)
        chunk = 256 if h.is_cpu else 4096
        weight = table.to(dtype)
        if vocab_size % 8:  # tensor cores want a multiple of 8
            weight = F.pad(weight, (0, 0, 0, -vocab_size % 8))
        losses, grad_h, grad_table = [], [], table.new_zeros(weight.shape)
        for x, y in zip(h.to(dtype).split(chunk), targets.split(chunk), strict=True):
            real = (y >= 0)[:, None]
            right = torch.arange(len(y), device=y.device), y.clamp(min=0)
            logits = x @ weight.T  # [chunk, V]
            logits[:, vocab_size:].fill_(-math.inf)  # the added columns get no probability
            right_logits = logits[right]
            p, total, log_sum = exponentiate(logits)  # the softmax is p / total
            losses.append((log_sum - right_logits) * real[:, 0])
            grad = p.index_put_(right, p[right] - total)  # on a CPU, scatter would copy all of p to fp32 and back
            scale = real / total[:, None]  # cheaper to apply to [chunk, d] than to [chunk, V]
            grad_h.append(grad @ weight * scale)
            if dtype == table.dtype:
                grad_table.addmm_(grad.T, x * scale)
            else:  # multiply in low precision, but sum in full
                grad_table += grad.T @ (x * scale)
        ctx.save_for_backward(h, table, targets, torch.cat(grad_h).to(h.dtype), grad_table[:vocab_size])
        nats = torch.cat(losses)
        ctx.mark_non_differentiable(nats)
        return nats.sum() / (targets >= 0).sum().clamp(min=1), nats

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        h, table, targets, grad_h, grad_table = ctx.saved_tensors
        real = targets >= 0
        if torch.is_grad_enabled():  # for a second derivative, to which the saved gradients would be constants
            p = (h @ table.T).softmax(-1)
            grad_logits = (p - (targets[:, None] == torch.arange(len(table), device=h.device)).to(p)) * real[:, None]
            grad_h, grad_table = grad_logits @ table, grad_logits.T @ h
        scale = grad / real.sum().clamp(min=1)
        return scale * grad_h, scale * grad_table, None, None


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrite the logits with p. Returns p, total and each row's logsumexp, where the softmax is p / total."""
    top = logits.amax(-1)
    if logits.is_cpu and logits.dtype == torch.float32:  # where exp2 takes half the time of exp
        log2_e = math.log2(math.e)
        p = torch.add(-log2_e * top[:, None], logits, alpha=log2_e, out=logits).exp2_()
        total = p.sum(-1)
        return p, total, top + total.log()
    p = torch.softmax(logits, -1, dtype=logits.dtype, out=logits)  # sums in fp32, and rounds once
    full = torch.promote_types(p.dtype, torch.float32)
    return p, torch.ones_like(top), top.to(full) - p.amax(-1).to(full).log()  # the largest p cannot underflow
