"""Means with their 95% intervals, over seeds and over a text."""

import math
from bisect import bisect
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from statistics import fmean, stdev
from typing import NamedTuple

MOST_SEEDS = 1000


def within(angle: float, freedom: int) -> float:
    """The chance that Student's |t| is under tan(angle) times the root of its degrees of freedom: a finite series."""
    term, total = math.cos(angle) if freedom % 2 else 1.0, 0.0
    for power in range(freedom % 2, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if freedom % 2 else math.sin(angle) * total


@cache
def t_quantile(freedom: int) -> float:
    """That of 97.5%, by bisection to the last bit."""
    low, high = 0.0, math.pi / 2
    while low < (angle := (low + high) / 2) < high:
        low, high = (angle, high) if within(angle, freedom) < 0.95 else (low, angle)
    return math.tan(low) * math.sqrt(freedom)


class Estimate(NamedTuple):
    mean: float
    sd: float
    n: int

    @property
    def margin(self) -> float:
        """Half the 95% t interval. One seed bounds nothing."""
        return t_quantile(self.n - 1) * self.sd / math.sqrt(self.n) if self.n > 1 else math.inf

    @property
    def bounds(self) -> tuple[float, float]:
        return self.mean - self.margin, self.mean + self.margin

    def __str__(self) -> str:
        return f"{self.mean:+.4f}" + (f" ± {self.margin:.4f}" if self.n > 1 else "")


def estimate(values: Iterable[float]) -> Estimate:
    found = list(values)
    return Estimate(fmean(found), stdev(found) if len(found) > 1 else math.nan, len(found))


class Multiple(Estimate):
    """A geometric mean. Its `sd` and `margin` are in doublings, so its interval stays above 0."""

    @property
    def bounds(self) -> tuple[float, float]:
        doublings = min(self.margin, 1000)  # a float ends at 2 ** 1024
        return self.mean / 2**doublings, self.mean * 2**doublings


def multiple(values: Iterable[float]) -> Multiple:
    doublings = estimate(map(math.log2, values))
    return Multiple(2**doublings.mean, doublings.sd, doublings.n)


def seeds_to_settle(found: Estimate) -> int | None:
    """The seeds at which the interval would leave out zero, if the mean and the spread stayed as they are."""
    counts = range(found.n, MOST_SEEDS + 1)
    first = bisect(counts, False, key=lambda n: found._replace(n=n).margin < abs(found.mean))
    return counts[first] if first < len(counts) else None


def over_text(bits: Sequence[float], chars: Sequence[int]) -> Estimate:
    """A difference in bits/char, from its bits in each block of a text, as if other blocks might have been drawn."""
    mean = sum(bits) / sum(chars)
    residuals = [(in_block - mean * size) / fmean(chars) for in_block, size in zip(bits, chars, strict=True)]
    return estimate(residuals)._replace(mean=mean)


def compute_to_reach(score: float, curve: dict[float, float]) -> float | None:
    """The compute at which a curve {compute: score} first reaches a score, if that lies between two of its points."""
    for (less, worse), (more, better) in pairwise(sorted(curve.items())):
        if worse >= score >= better and worse > better:
            return less * (more / less) ** ((worse - score) / (worse - better))  # a straight line in log compute
    return None
