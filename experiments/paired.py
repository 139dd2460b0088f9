"""Results of runs, and their differences paired by seed."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import cli
import train
from arms import ARMS

Result = dict[str, Any]
CONTRASTS = [  # each is the first arm less the second, so a negative one favours the first
    ("free", "bpe"),
    ("free", "bpe-trained"),
    ("affine", "bpe-trained"),
    ("affine", "free"),
    ("affine", "shufroot"),
    ("shufroot", "free"),
    ("translate", "free"),
    ("linear", "free"),
    ("deriv-tr", "affine"),
    ("deriv-aff", "affine"),
    ("deriv-rot", "affine"),
    ("deriv-aff", "deriv-shuf"),
    ("lex-v6", "free"),
    ("lex-v6", "bpe-trained"),
    ("lex-v3", "bpe-trained"),
    ("lex-v3", "lex-v6"),
    ("proto-frozen", "free"),
    ("proto", "free"),
    ("proto", "proto-shuf"),
    ("best", "bpe-trained"),
    ("best-nodict", "bpe-trained"),
    *(("best", name) for name in ARMS if name.startswith("best-")),
]


class Estimate(NamedTuple):
    mean: float
    sd: float
    n: int

    @property
    def margin(self) -> float:
        """Half the 95% t interval. One seed bounds nothing."""
        from scipy.stats import t

        return t.ppf(0.975, self.n - 1) * self.sd / math.sqrt(self.n) if self.n > 1 else math.inf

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


def load(path: Path) -> Result:
    try:
        result = json.loads(path.read_text(encoding="utf-8-sig"))
        setting(result), ARMS[result["arm"]], int(result["seed"]), float(result["bits_per_char"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise cli.InputError(f"{path} is not a run's result ({type(error).__name__}); restore or remove it") from error
    return result


def setting(result: Result) -> dict[str, Any]:
    """All that made a run what it is, but for its arm and its seed."""
    apart = train.FREE_ON_RESUME | train.BY_CONTENT | {"arm", "seed"}
    method = {key: value for key, value in result["config"].items() if key not in apart}
    text = {f"{split} text": digest for split, digest in result["corpus_sha256"].items()}
    return method | text | {key: result["hardware"][key] for key in ("device", "dtype")}


@cache
def usual(preset: str, arm: str) -> dict[str, Any]:
    config = vars(train.configure([f"--preset={preset}", f"--arm={arm}"]))
    return {key: value for key, value in config.items() if key not in train.FREE_ON_RESUME}


def departures(result: Result) -> dict[str, Any]:
    """The flags by which a run departs from what its preset gives its arm."""
    given = usual(result["config"]["preset"], result["config"]["arm"])
    return {key: value for key, value in setting(result).items() if given.get(key, value) != value}


def differing(a: Result, b: Result) -> set[str]:
    """The values that a preset has tuned for an arm are part of that arm, and no difference."""
    first, second, preset = setting(a), setting(b), a["config"]["preset"]
    tuned = {key for run in (a, b) for key in train.TUNED.get((preset, run["config"]["arm"]), {})}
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
    keys = {key for a, b in combinations(runs, 2) for key in differing(a, b)}
    forests = {(ARMS[run["arm"]].forest, run["dictionary_sha256"]) for run in runs}
    if len(forests) > len(dict(forests)):
        keys.add("dictionary")
    cli.require(not keys, f"cannot pair {first} with {second}: their runs differ in {', '.join(sorted(keys))}")
    a, b = by_seed(runs, first), by_seed(runs, second)
    return {seed: a[seed]["bits_per_char"] - b[seed]["bits_per_char"] for seed in a if seed in b}


def per_doubling(small: float, large: float, small_trunk: float, large_trunk: float) -> float:
    """The bits/char that a doubling of the trunk's parameters saves."""
    return (small - large) / math.log2(large_trunk / small_trunk)


def worth(gain: float, doubling: float, token_ratio: float, head_share: float = 0) -> tuple[float, float]:
    """A gain as the multiples of parameters and of compute that the baseline would need to match it.

    `head_share` of the FLOPs stays as it is, as when a trunk grows only in depth. The original study leaves it out.
    """
    parameters = 2 ** (gain / doubling)
    return parameters, (parameters * (1 - head_share) + head_share) / token_ratio
