"""What the validation split chooses once training is over: a temperature, and how far to trust the copy head.

A model that has read its text many times is too sure of itself, and copies too little. Both are mended in the weights.
"""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from lexicon.hardware import Machine
from lexicon.model import GPT, CopyHead
from lexicon.tokenizer.shards import Tokens
from lexicon.training import scoring

SCALES = np.linspace(0.55, 1.15, 5)  # of the logits, which are tried; a curve through their losses gives the best
SCALE_TOKENS = 4096  # that choose it
READ_TOKENS = 16384  # of the split's start, from which the copy head's samples are taken
SAMPLES, SAMPLE_TOKENS = 32, 64
SHORTEST_MEMORY = 256  # each next one that is tried is four times as long
LEAST_GAIN = 0.0005  # of the loss, for which a longer memory is worth its time
STEPS = 5
CAUTION = 3.0  # keeps a step short where a few tokens say little

Direction = dict[str, Tensor]  # a change of the copy head's `ask` and `likeness`


@torch.no_grad()
def calibrate(model: GPT, tokens: Tokens, separator: int, machine: Machine, choose_memory: bool) -> dict[str, float]:
    """Change a folded model, and say what was chosen. Several processes all take the first one's choice."""
    scale = machine.from_first(best_scale(model, tokens))
    chosen = {"temperature": 1 / scale_logits(model, scale, tokens)}
    if head := model.copy_head:
        pairs = scoring.readings(model, tokens[:READ_TOKENS], separator, Machine(machine.device))
        text = scoring.Reading(*map(torch.cat, zip(*(reading for _, reading in pairs), strict=True)))
        directions = directions_of(head, text.h)
        weights, memory = machine.from_first(best_trust(head, directions, text, choose_memory))
        move(head, directions, weights)
        head.memory = chosen["memory"] = memory
    return chosen


# ---- The temperature ----


def some_windows(model: GPT, tokens: Tokens) -> list[Tensor]:
    """From all over the text: each [1, T + 1], or shorter if the text is."""
    size = model.config.block_size
    starts = np.unique(np.linspace(0, max(len(tokens) - size - 1, 0), max(SCALE_TOKENS // size, 1), dtype=int))
    return [torch.from_numpy(tokens[start : start + size + 1])[None].to(model.table().device) for start in starts]


def best_scale(model: GPT, tokens: Tokens) -> float:
    losses = np.zeros(len(SCALES))
    for ids in some_windows(model, tokens):
        logits = model(ids[:, :-1])[0]
        losses += torch.stack([F.cross_entropy(logits * scale, ids[0, 1:]) for scale in SCALES]).cpu().numpy()
    if not np.isfinite(losses).all():
        return 1.0
    fine = np.linspace(SCALES[0], SCALES[-1], 121)
    return float(fine[np.polynomial.Polynomial.fit(SCALES, losses, len(SCALES) - 1)(fine).argmin()])


def scale_logits(model: GPT, scale: float, tokens: Tokens) -> float:
    """Fold the scale into the last norm, and return it. A user's model whose logits do not follow that norm gets 1."""
    ids = some_windows(model, tokens)[0][:, :-1]
    before, kept = model(ids), {name: value.clone() for name, value in model.norm.state_dict().items()}
    for parameter in model.norm.parameters():
        parameter.mul_(scale)
    if not torch.allclose(model(ids), scale * before, atol=1e-3, rtol=1e-3):
        model.norm.load_state_dict(kept)
        return 1.0
    if head := model.copy_head:
        head.ask.weight.div_(scale)
        head.offer.weight.div_(scale)
        head.likeness.div_(scale**2)
    return scale


# ---- The copy head ----


def directions_of(head: CopyHead, h: Tensor) -> list[Direction]:
    """Sharper scores, a sharper gate, a higher gate, a flatter slope, more for longer matches, and more likeness.

    The states `h` set the size of the last: a step of it adds about 4 to the score of a state that equals the asker's.
    """
    rows = torch.arange(len(head.ask.bias), device=head.ask.bias.device)
    gate, slope = (rows == head.WIDTH).float(), (rows == head.WIDTH + 1).float()
    lengths = (rows - head.WIDTH - 2).clamp(min=0).float()
    scaled = [(head.ask.weight * some[:, None], head.ask.bias * some) for some in (1 - gate, gate)]
    shifted = [(torch.zeros_like(head.ask.weight), bias) for bias in (gate, slope, lengths)]
    still = {name: torch.zeros_like(head.state_dict()[name]) for name in ("ask.weight", "ask.bias", "likeness")}
    of_ask = [still | {"ask.weight": weight, "ask.bias": bias} for weight, bias in scaled + shifted]
    return [*of_ask, still | {"likeness": 4 / (h.square().sum(-1).mean() + 1e-6)}]


def move(head: CopyHead, directions: list[Direction], weights: list[float]) -> None:
    for weight, direction in zip(weights, directions, strict=True):
        for name, change in direction.items():
            head.state_dict()[name].add_(weight * change)


class Sample:
    """Some places of a text. A step in a direction always changes their scores alike, so that is computed once."""

    def __init__(self, head: CopyHead, directions: list[Direction], text: scoring.Reading, start: int) -> None:
        seen = slice(max(start - head.memory, 0), start + SAMPLE_TOKENS)
        h, targets, first = text.h[None, seen], text.targets[None, seen], start - seen.start
        self.head, self.scores = head, head(h, targets, first)[0]  # [places, seen]
        self.changes = torch.stack([functional_call(head, one, (h, targets, first))[0] for one in directions], 1)
        usual = (-text.nats[start : seen.stop]).exp().clamp(min=1e-20)
        self.votes = (targets[0, first:, None] == targets[0]).float()  # for the right token
        self.votes.diagonal(first).copy_(usual)

    def losses(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each place's nats, and its gradient [places, directions], with the memory that the head has now."""
        reach = self.head.memory + SAMPLE_TOKENS
        scores, changes, votes = (x[..., -reach:] for x in (self.scores, self.changes, self.votes))
        shares = self.head.shares(scores + weights @ changes)
        right = shares * votes
        p = right.sum(-1, keepdim=True) + 1e-30
        return -p.log(), (changes @ (shares - right / p)[..., None])[..., 0]


def descend(samples: list[Sample], weights: Tensor) -> Tensor:
    """The weights with the least loss found. The gradients' own covariance stands in for the curvature."""
    least, best, step = float("inf"), weights, torch.zeros_like(weights)
    for _ in range(STEPS):
        nats, gradients = map(torch.cat, zip(*(sample.losses(best + step) for sample in samples), strict=True))
        if nats.mean() < least:
            least, best = nats.mean().item(), best + step
            curvature = gradients.T @ gradients + CAUTION * torch.eye(len(weights), device=weights.device)
            step = -torch.linalg.solve(curvature, gradients.sum(0))
        else:
            step = step / 3
    return best


def best_trust(
    head: CopyHead, directions: list[Direction], text: scoring.Reading, choose_memory: bool
) -> tuple[list[float], int]:
    """The weight of each direction, and the memory. That is at most the head's own.

    Memories are compared on all of the text. A long one gains at a few places, which the samples may well miss.
    """
    longest, n_tokens = head.memory, len(text.targets)
    memories = [memory for i in range(4) if choose_memory and (memory := SHORTEST_MEMORY * 4**i) < longest] + [longest]
    starts = range(0, n_tokens, max(n_tokens // SAMPLES, SAMPLE_TOKENS))
    samples = [Sample(head, directions, text, start) for start in starts]
    least, weights = float("inf"), text.h.new_zeros(len(directions))
    best = weights.tolist(), longest
    for head.memory in memories:
        weights = descend(samples, weights)
        moved = copy.deepcopy(head)
        move(moved, directions, weights.tolist())
        loss = scoring.Memory(moved).nats(text).sum().item() if len(memories) > 1 else 0
        if loss < (1 - LEAST_GAIN) * least:
            least, best = loss, (weights.tolist(), head.memory)
    return best
