"""What more compute saves one arm on the same text, which shows where its curve flattens."""

from itertools import pairwise
from statistics import fmean

import ladder
from questions import LADDER, PLAN, Row, corpus_of, named, runs_of

from lexicon.comparison.pairing import Result

TESTAMENTS = [row for row in PLAN if row.question in ("testaments", "compute")]  # from the smallest budget up


def scores(runs: list[Result], row: Row, code: str, arm: str) -> dict[tuple[int, str], float]:
    """(seed, precision) -> bits/char."""
    of_arm = [run for run in runs_of(runs, code, row) if run["arm"] == named(arm, corpus_of(row, code).source)]
    return {(run["seed"], run["hardware"]["dtype"]): run["bits_per_char"] for run in of_arm}


def shares_saved(runs: list[Result], short: Row, long: Row, arm: str) -> list[float]:
    """The share of bits that the longer run saves, in each language with a seed at both budgets in one precision."""
    shares = []
    for code in long.languages.split(","):
        before, after = scores(runs, short, code, arm), scores(runs, long, code, arm)
        if both := sorted(before.keys() & after.keys()):
            shares.append(fmean(1 - after[key] / before[key] for key in both))
    return shares


def tables(runs: list[Result]) -> list[tuple[str, str, list[ladder.Cells]]]:
    """(title, header, rows), as in answer.py."""
    rows = []
    for short, long in pairwise(TESTAMENTS):
        for arm in LADDER.split(","):
            if shares := shares_saved(runs, short, long, arm):
                saved = f"{fmean(shares):+.2%}", f"{min(shares):+.1%} to {max(shares):+.1%}"
                worse = sum(share < 0 for share in shares)
                rows.append([f"{short.tflops} to {long.tflops}", f"`{arm}`", str(len(shares)), *saved, str(worse)])
    header = "TFLOPs on the New Testament, arm, languages with both in one precision, saved, range, get worse"
    return [("Where do the curves flatten?", header, rows)]
