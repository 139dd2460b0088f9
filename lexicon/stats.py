"""Means with their 95% intervals, over seeds and over a text."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import fmean, stdev
from typing import NamedTuple

MOST_SEEDS = 1000


class Estimate(NamedTuple):
    mean: float
    sd: float
    n: int

    @property
    def margin(self) -> float:
        """Half the 95% t interval. One seed bounds nothing."""
        from scipy.special import stdtrit

        return float(stdtrit(self.n - 1, 0.975)) * self.sd / math.sqrt(self.n) if self.n > 1 else math.inf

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
    for n in range(found.n, MOST_SEEDS + 1):
        if found._replace(n=n).margin < abs(found.mean):
            return n
    return None


def over_text(bits: Sequence[float], chars: Sequence[int]) -> Estimate:
    """A difference in bits/char, from its bits in each block of a text, as if other blocks might have been drawn."""
    mean = sum(bits) / sum(chars)
    residuals = [(own - mean * size) / fmean(chars) for own, size in zip(bits, chars, strict=True)]
    return estimate(residuals)._replace(mean=mean)


def compute_to_reach(score: float, curve: dict[float, float]) -> float | None:
    """The compute at which a curve {compute: score} first reaches a score, if that lies between two of its points."""
    for (less, worse), (more, better) in pairwise(sorted(curve.items())):
        if worse >= score >= better and worse > better:
            return less * (more / less) ** ((worse - score) / (worse - better))  # a straight line in log compute
    return None
