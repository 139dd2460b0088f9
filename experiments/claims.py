"""The original study's claims, and the verdict that a set of results gives on each."""

import math
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

from lexicon.comparison import pairing, stats
from lexicon.comparison.pairing import Result
from lexicon.comparison.stats import Estimate

NOTHING = 0.005  # bits/char: "adds nothing" holds if the interval rules out this gain, half the study's from sharing
FLAT = 0.001  # bits/char per doubling: a baseline that gains less from a larger trunk gives no slope
LOWER, HIGHER, NO_LOWER = "lower", "higher", "no lower"
HOLDS, FAILS, OPEN = "holds", "does not hold", "not resolved at this size"
BASELINE = "bpe-trained"
LEX = "lex-v6", BASELINE
CLAIMS = [  # (claim, first arm, second arm, what the study says of the first, the study's figure)
    ("1. Words beat BPE", "free", "bpe", LOWER, "-0.119"),
    ("1. Words beat BPE", "free", BASELINE, LOWER, "not run"),
    ("2. Sharing helps", "affine", "free", LOWER, "-0.0108"),
    ("3. The cause is morphology", "affine", "shufroot", LOWER, "-0.0071"),
    ("4. Both terms are needed", "translate", "free", HIGHER, "+0.008 to +0.011"),
    ("4. Both terms are needed", "linear", "free", HIGHER, "above 0"),
    ("5. Derivation adds nothing", "deriv-aff", "affine", NO_LOWER, "-0.0014"),
    ("5. Derivation adds nothing", "lex-v3", "lex-v6", NO_LOWER, "about 0"),
    ("8. BERT's geometry is no help", "proto-frozen", "free", HIGHER, "+0.8"),
    ("8. BERT's geometry is no help", "proto", "proto-shuf", NO_LOWER, "about 0"),
]
COMPUTE, TREND = "6. Operator tokens are worth 2.0x compute", "7. The gain depends on schedule and corpus"

Groups = dict[str, list[Result]]  # a setting's label -> its runs


class Row(NamedTuple):
    claim: str
    measure: str
    study: str
    ours: str = ""
    seeds: str = "0"
    setting: str = ""
    verdict: str = "not run"


def contrast(runs: list[Result], first: str, second: str) -> Estimate | None:
    found = pairing.differences(runs, first, second)
    return stats.estimate(found.values()) if found else None


def contrasts(groups: Groups, first: str, second: str) -> dict[str, Estimate]:
    """The difference between two arms in each setting that has both.

    The same runs can belong to several settings, and are then reported only under the first. Where a setting was run
    in two precisions, only the one with more seeds is reported.
    """
    found, example, counted = {}, {}, []
    for name, runs in groups.items():
        of_both = [run for run in runs if run["arm"] in (first, second)]
        if of_both not in counted and (gap := contrast(of_both, first, second)):
            counted.append(of_both)
            found[name] = gap
            example[name] = next(run for run in runs if run["arm"] == first)
    outvoted = set()
    for a, b in permutations(found, 2):
        if found[a].n < found[b].n and pairing.differing(example[a], example[b]) == {"dtype"}:
            outvoted.add(a)
    return {name: gap for name, gap in found.items() if name not in outvoted}


def verdict(found: Estimate, says: str) -> str:
    low, high = found.bounds
    if says == LOWER:
        holds, fails = high < 0, low > 0
    elif says == HIGHER:
        holds, fails = low > 0, high < 0
    else:
        holds, fails = low > -NOTHING, high < 0
    return HOLDS if holds else FAILS if fails else OPEN


def verdict_on_twice(multiple: Estimate) -> str:
    """Twice holds if the interval reaches 2, and lies closer to 2 than to 1 in doublings."""
    low, high = multiple.bounds
    return FAILS if high < 2 else HOLDS if low > math.sqrt(2) else OPEN


def apart_in(groups: Groups, *keys: str) -> Iterator[tuple[str, list[Result], list[Result]]]:
    """Ordered pairs of settings that differ in some of these keys, and in nothing else."""
    for (name, a), (_, b) in permutations(groups.items(), 2):
        if a[0]["corpus_sha256"]["test"] != b[0]["corpus_sha256"]["test"]:  # as in most pairs, and quick to see
            continue
        apart = pairing.differing(a[0], b[0])
        if apart and apart <= set(keys):
            flags = " ".join(f"--{key}={value}" for key, value in b[0]["config"].items() if key in apart)
            yield f"{name} against {flags or format(b[0]['paragraphs'], ',')}", a, b


class Worth(NamedTuple):
    slope: Estimate  # the bits/char that the baseline saves with each doubling of its trunk
    parameters: Estimate | None  # the multiple that the baseline needs to match the arm; None if it is too flat
    compute: Estimate | None  # the same; None too if the larger baseline cost no more than the smaller


def spent(run: Result) -> float:
    """The FLOPs up to the weights that were tested."""
    return run["flops"] * run["best_step"] / run["steps"]


def worths(groups: Groups, arm: str) -> Iterator[tuple[str, Worth]]:
    """An arm's gain at a small trunk, on the baseline's slope from there to a large one, a seed at a time."""
    for name, small_runs, large_runs in apart_in(groups, "n_layer", "n_head", "n_embd"):
        of_arm, smaller = pairing.by_seed(small_runs, arm), pairing.by_seed(small_runs, BASELINE)
        larger = pairing.by_seed(large_runs, BASELINE)
        slopes, parameters, compute = [], [], []
        for seed, gap in pairing.differences(small_runs, arm, BASELINE).items():
            if seed not in larger or larger[seed]["parameters"]["trunk"] <= smaller[seed]["parameters"]["trunk"]:
                continue
            small, large = smaller[seed], larger[seed]
            saved = small["bits_per_char"] - large["bits_per_char"]
            growth = large["parameters"]["trunk"] / small["parameters"]["trunk"]
            slopes.append(saved / math.log2(growth))
            if slopes[-1] > FLAT:
                parameters.append(growth ** (-gap / saved))
                # Compute has a slope of its own: a wider trunk widens the head too, and may reach its best step sooner.
                if spent(large) > spent(small):
                    needed = spent(small) * (spent(large) / spent(small)) ** (-gap / saved)
                    compute.append(needed / spent(of_arm[seed]))
        if slopes:
            slope = stats.estimate(slopes)
            steep = slope.n == 1 or slope.bounds[0] > 0  # a gain is divided by it
            multiples = [stats.multiple(m) if steep and len(m) == slope.n else None for m in (parameters, compute)]
            yield name, Worth(slope, *multiples)


def times(multiple: Estimate) -> str:
    return f"{multiple.mean:.2f}" + (" ({:.2f} to {:.2f})".format(*multiple.bounds) if multiple.n > 1 else "")


def compute_rows(groups: Groups) -> Iterator[Row]:
    for name, (slope, parameters, compute) in worths(groups, LEX[0]):
        seeds, measure = str(slope.n), "x compute, head included"
        yield Row(COMPUTE, "bits/char per doubling", "0.0540", str(slope), seeds, name, "")
        if parameters:
            yield Row(COMPUTE, "x parameters", "2.04", times(parameters), seeds, name, "")
        if compute:
            yield Row(COMPUTE, measure, "2.00", times(compute), seeds, name, verdict_on_twice(compute))
        else:
            yield Row(COMPUTE, measure, "2.00", "no slope", seeds, name, OPEN)


def trend_rows(groups: Groups) -> Iterator[Row]:
    """Claim 7: the gap is lower under one-cycle than under the constant schedule, and lower on less text."""
    settings = []
    for name, a, b in apart_in(groups, "schedule"):
        if (a[0]["config"]["schedule"], b[0]["config"]["schedule"]) == ("onecycle", "constant"):
            settings.append((name, a, b, "one-cycle less constant", "-0.056"))
    for name, a, b in apart_in(groups, "train text"):
        if a[0]["paragraphs"] < b[0]["paragraphs"]:
            settings.append((name, a, b, "small corpus less large", "-0.057"))
    for name, a, b, measure, figure in settings:
        first, second = pairing.differences(a, *LEX), pairing.differences(b, *LEX)
        if changes := [first[seed] - second[seed] for seed in first if seed in second]:
            found, what = stats.estimate(changes), f"`{LEX[0]}` - `{LEX[1]}`, {measure}"
            yield Row(TREND, what, figure, str(found), str(found.n), name, verdict(found, LOWER))


def rows(groups: Groups) -> list[Row]:
    found = []
    for claim, first, second, says, figure in CLAIMS:
        measure, gaps = f"`{first}` - `{second}`", contrasts(groups, first, second)
        for name, gap in gaps.items():
            found.append(Row(claim, measure, figure, str(gap), str(gap.n), name, verdict(gap, says)))
        if not gaps:
            found.append(Row(claim, measure, figure))
    found += list(compute_rows(groups)) or [Row(COMPUTE, "x compute", "2.00")]
    found += list(trend_rows(groups)) or [Row(TREND, "change in the gain", "-0.056")]
    bounded = {row.measure for row in found if int(row.seeds) > 1}  # one seed is listed only where nothing else answers
    shown = [row for row in found if int(row.seeds) > 1 or row.measure not in bounded]
    return sorted(shown, key=lambda row: row.claim)
