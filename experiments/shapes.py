"""Shapes of operator, and how well each maps words to their relatives in a frozen space of vectors.

Every shape acts on the vectors as they are, with no map in front. All but the MLP are fitted by least squares, and
lean towards the identity where the pairs say nothing.
"""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RANK = 32  # of U and V, as in training
PENALTIES = [4.0**k for k in range(3, -4, -1)]  # for vectors whose mean squared length is 1; a tie takes the first
STEPS = [30, 100, 300]  # of the MLP
HIDDEN, BATCH, RIVALS, RATE, TEMPERATURE = 256, 64, 12, 1e-3, 0.05  # of the MLP

Pairs = list[tuple[int, int]]  # (source, target), as rows of the space
Map = Callable[[Tensor], Tensor]


class Lesson(NamedTuple):
    """All that a fit may see."""

    x: Tensor  # [pairs, d] sources
    y: Tensor  # [pairs, d] targets
    rivals: Tensor  # [words, d] every word that is not held out
    seed: int


def identity(lesson: Lesson, _: float) -> Map:
    return lambda x: x


def translation(lesson: Lesson, _: float) -> Map:
    d = (lesson.y - lesson.x).mean(0)
    return lambda x: x + d


def reflection(lesson: Lesson, _: float) -> Map:
    """One mirror, across the direction in which sources and targets disagree most, and an offset."""
    before, after = lesson.x.mean(0), lesson.y.mean(0)
    cross = (lesson.x - before).T @ (lesson.y - after)
    v = torch.linalg.eigh(cross + cross.T).eigenvectors[:, :1]
    return lambda x: x - before - 2 * (x - before) @ v @ v.T + after


def orthogonal(lesson: Lesson, penalty: float) -> Map:
    left, _, right = torch.linalg.svd(lesson.x.T @ lesson.y + penalty * torch.eye(lesson.x.shape[1]))
    return lambda x: x @ (left @ right)


def regression(lesson: Lesson, penalty: float, offset: bool, low_rank: bool) -> Map:
    """x + d + W x by ridge regression. The best W of low rank is the full one, projected on its main outputs."""
    move = lesson.y - lesson.x
    centre, d = offset * lesson.x.mean(0), offset * move.mean(0)
    sources = lesson.x - centre
    cross = sources.T @ (move - d)
    W = torch.linalg.solve(sources.T @ sources + penalty * torch.eye(len(d)), cross)
    if low_rank:
        U = torch.linalg.eigh(cross.T @ W).eigenvectors[:, -RANK:]
        W = W @ U @ U.T
    return lambda x: x + d + (x - centre) @ W


@torch.enable_grad()
def mlp(lesson: Lesson, steps: float) -> Map:
    """x + MLP(x), trained to pick the target from among the words that are nearest to the batch's sources."""
    torch.manual_seed(lesson.seed)
    dim = lesson.x.shape[1]
    inner, outer = nn.Linear(dim, HIDDEN), nn.Linear(HIDDEN, dim)
    nn.init.zeros_(outer.weight), nn.init.zeros_(outer.bias)

    def apply(x: Tensor) -> Tensor:
        return x + outer(F.gelu(inner(x * math.sqrt(dim)))) / math.sqrt(dim)

    rivals = F.normalize(lesson.rivals)

    def nearest(vectors: Tensor, k: int) -> Tensor:  # the nearest of all is the word itself
        distinct, back = vectors.unique(dim=0, return_inverse=True)
        return torch.cat([(part @ rivals.T).topk(k).indices for part in distinct.split(1024)])[back]

    near, answer = nearest(lesson.x, RIVALS + 1), nearest(lesson.y, 1)[:, 0]
    optimizer = torch.optim.AdamW([*inner.parameters(), *outer.parameters()], RATE, fused=True)
    for _ in range(int(steps)):
        batch = torch.randperm(len(answer))[:BATCH]
        words, place = torch.cat([answer[batch], near[batch, 1:].flatten()]).unique(return_inverse=True)
        logits = F.normalize(apply(lesson.x[batch])) @ rivals[words].T / TEMPERATURE
        F.cross_entropy(logits.masked_fill(words == near[batch, :1], -1e4), place[: len(batch)]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return apply


SHAPES: dict[str, tuple[Callable[[Lesson, float], Map], Sequence[float]]] = {  # a fit, and its settings to try
    "identity": (identity, [0]),
    "translation": (translation, [0]),
    "reflection": (reflection, [0]),
    "orthogonal": (orthogonal, PENALTIES),
    "linear": (partial(regression, offset=False, low_rank=True), PENALTIES),  # x + U V^T x
    "affine": (partial(regression, offset=True, low_rank=True), PENALTIES),  # x + d + U V^T x
    "ridge": (partial(regression, offset=True, low_rank=False), PENALTIES),
    "mlp": (mlp, STEPS),
}


class Split(NamedTuple):
    train: Pairs
    test: Pairs
    across: Pairs  # true pairs with one word on each side, which neither side may use


def split(pairs: Pairs, seed: int) -> Split:
    """Hold out a quarter of the words, a whole pair at a time."""
    quarter, held = len({word for pair in pairs for word in pair}) / 4, set[int]()
    for pair in random.Random(seed).sample(pairs, len(pairs)):
        if len(held) < quarter:
            held.update(pair)
    return Split(*([(a, b) for a, b in pairs if (a in held) + (b in held) == n] for n in (0, 2, 1)))


@torch.no_grad()
def retrieval(space: Tensor, apply: Map, parts: Split) -> float:
    """The share of test sources whose image is nearest, by cosine, to one of their test targets.

    The source is no candidate. Nor is a true target that was not held out: to find it could be memory.
    """
    row = {source: i for i, source in enumerate(sorted({source for source, _ in parts.test}))}
    scores = apply(space[list(row)]) @ F.normalize(space).T
    barred = torch.tensor([(row[a], b) for a, b in [*parts.across, *zip(row, row, strict=True)] if a in row])
    scores[barred[:, 0], barred[:, 1]] = -math.inf
    return len(set(zip(row, scores.argmax(1).tolist(), strict=True)) & set(parts.test)) / len(row)


def teach(space: Tensor, train: Pairs, held: Pairs, seed: int, null: bool = False) -> Lesson:
    """The null is as many pairs of random words. Shuffled targets would give the very same translation."""
    rivals = space[sorted(set(range(len(space))) - {word for pair in held for word in pair})]
    x, y = space[torch.tensor(train).T]
    if null:
        x, y = rivals[random.Random(seed).choices(range(len(rivals)), k=2 * len(train))].chunk(2)
    return Lesson(x, y, rivals, seed)


def measure(space: Tensor, parts: Split, shape: str, seed: int) -> dict[str, float]:
    """A shape's setting, chosen on a quarter of the training words; then its test score, and its null's."""
    space = space / space.square().sum(1).mean().sqrt()
    fit, settings = SHAPES[shape]
    setting, inner = settings[0], split(parts.train, seed)
    if len(settings) > 1 and inner.train:
        seen = sorted(set(range(len(space))) - {word for pair in parts.test for word in pair})
        place = {word: i for i, word in enumerate(seen)}  # the test words are not even candidates here
        inner = Split(*([(place[a], place[b]) for a, b in pairs] for pairs in inner))
        lesson = teach(space[seen], inner.train, inner.test, seed)
        setting = max(settings, key=lambda value: retrieval(space[seen], fit(lesson, value), inner))
    top1, null = (
        retrieval(space, fit(teach(space, parts.train, parts.test, seed, null), setting), parts)
        for null in (False, True)
    )
    return {"top1": top1, "null": null, "setting": setting}
