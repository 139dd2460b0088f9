"""Results of runs: pair them by seed, and put intervals on their differences."""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import combinations, pairwise
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import arms
import checkpoint
import cli

Result = dict[str, Any]
MOST_SEEDS = 1000


# ---- Intervals ----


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


# ---- Results ----

NUMBERS = "seed", "bits_per_char", "paragraphs", "train_tokens", "steps", "best_step", "flops"


def load(path: Path) -> Result:
    """A run's result, with all that its readers go on to trust."""
    try:
        result = json.loads(path.read_text(encoding="utf-8-sig"))
        numbers = {key: result[key] for key in NUMBERS} | {key: result["parameters"][key] for key in ("table", "trunk")}
        for key, value in numbers.items():
            if not 0 <= value < math.inf or (key in ("steps", "best_step", "flops") and value == 0):
                raise ValueError(f"{key} is {value}")
        lacks = {"arm", "dictionary_sha256"} - result.keys()
        lacks |= {"data", *arms.PRESETS["study"]} - checkpoint.IMPLIED.keys() - result["config"].keys()
        if lacks:
            raise KeyError(min(lacks))
        departures(result)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise cli.InputError(f"{path} is not a run's result ({cause}); restore or remove it") from error
    return result


def setting(result: Result) -> dict[str, Any]:
    """All that made a run what it is, but for its arm and its seed."""
    method = checkpoint.method_of(result["config"])
    del method["arm"], method["seed"]
    text = {f"{split} text": digest for split, digest in result["corpus_sha256"].items()}
    return method | text | {key: result["hardware"][key] for key in ("device", "dtype")}


def departures(result: Result) -> dict[str, Any]:
    """The flags by which a run departs from what its preset gives its arm."""
    config = checkpoint.IMPLIED | result["config"]
    usual = arms.values(config["preset"], config["arm"], config["tflops"], config["language"])
    usual["table_lr"] = usual["table_lr"] or usual["lr"]
    return {key: value for key, value in setting(result).items() if usual.get(key, value) != value}


def differing(a: Result, b: Result) -> set[str]:
    """The values that a preset has tuned for an arm are part of that arm, and no difference."""
    first, second = setting(a), setting(b)
    tuned: set[str] = set()
    if a["config"]["arm"] != b["config"]["arm"]:
        for config in checkpoint.IMPLIED | a["config"], checkpoint.IMPLIED | b["config"]:
            tuned |= arms.tuned_values(config["preset"], config["arm"], config["language"]).keys()
    tuned -= {*departures(a), *departures(b)}
    return {key for key in first | second if first.get(key) != second.get(key)} - tuned


def by_seed(results: Sequence[Result], arm: str) -> dict[int, Result]:
    runs = [result for result in results if result["arm"] == arm]
    seeds = {run["seed"]: run for run in runs}
    cli.require(len(seeds) == len(runs), f"a seed of {arm} has two results; remove one")
    return dict(sorted(seeds.items()))


def differences(results: Sequence[Result], first: str, second: str) -> dict[int, float]:
    """seed -> the first arm's bits/char less the second's, for the seeds that both have."""
    runs = [result for result in results if result["arm"] in (first, second)]
    keys = set()
    for a, b in combinations(runs, 2):
        keys |= differing(a, b)
        forests = [arms.find(run["config"]["arm"]).forest for run in (a, b)]
        if forests[0] == forests[1] and a["dictionary_sha256"] != b["dictionary_sha256"]:
            keys.add("dictionary")
        if a["arm"] == b["arm"] and a.get("arm_sha256") != b.get("arm_sha256"):
            keys.add("the arm's file")
    cli.require(not keys, f"cannot pair {first} with {second}: their runs differ in {', '.join(sorted(keys))}")
    firsts, seconds = by_seed(runs, first), by_seed(runs, second)
    return {seed: firsts[seed]["bits_per_char"] - seconds[seed]["bits_per_char"] for seed in firsts if seed in seconds}
