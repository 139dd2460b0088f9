"""Does the rule of --preset=auto suit the baseline as well as it suits our arm? Both get the walk of compare.py --tune.

The walk is replayed from the stored trials, so it can go on on another machine. It reads only validation scores.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from claims import BASELINE
from questions import FAIR, Place, corpus_of, place_of, runs_on_text

from lexicon.comparison import pairing, tuning
from lexicon.comparison.pairing import Result

FOLDER = Path("tuning", "plan")  # under that of the results, so that no trial counts as one
OURS = "portable-best"
TUNED = "table_lr", "vocab", "weight_decay"
MOST_LEAD = 0.005  # if tuning saves the baseline this much more than it saves ours, the rule must be mended


class Walk(NamedTuple):
    trials: tuning.Trials  # the rule's own values come first
    lacks: list[tuning.Point]  # the next to try. An empty point leaves all to the rule

    @property
    def saved(self) -> float:
        return 1 - min(score for _, score in self.trials) / self.trials[0][1]


def file_name(trial: Result) -> str:
    return f"{Path(trial['config']['data']).name}-tflops-{trial['config']['tflops']:g}"


def point_of(run: Result) -> tuning.Point:
    return {name: run["config"][name] for name in TUNED}


def walk(tried: list[Result], code: str, arm: str, place: Place) -> Walk:
    runs = [run for run in runs_on_text(tried, code, FAIR) if (run["arm"], place_of(run)) == (arm, place)]
    runs = [run for run in runs if run["seed"] == tuning.TUNING_SEED]
    runs = [run for run in runs if pairing.departures(run).keys() <= {"tflops", *TUNED}]
    scores = {tuple(point_of(run).values()): run["valid"]["bits_per_char"] for run in runs}
    points = [point_of(run) for run in runs if not pairing.departures(run).keys() & TUNED][:1]
    if not points:
        return Walk([], [{}])
    trials: tuning.Trials = []
    while points and all(tuple(point.values()) in scores for point in points):
        trials += [(point, scores[tuple(point.values())]) for point in points]
        points = tuning.next_points(trials)
    return Walk(trials, [point for point in points if tuple(point.values()) not in scores])


def ended(tried: list[Result], code: str) -> dict[str, Walk]:
    """The arms' walks that have ended, in the one place that has most of them."""
    of_places = []
    for place in sorted(set(map(place_of, tried))):
        walks = {arm: walk(tried, code, arm, place) for arm in (BASELINE, OURS)}
        of_places.append({arm: own for arm, own in walks.items() if not own.lacks})
    return max(of_places, key=len, default={})


def both_ended(tried: list[Result], code: str) -> dict[str, Walk]:
    """Both arms' walks, if there is a place where both have ended."""
    walks = ended(tried, code)
    return walks if walks.keys() == {BASELINE, OURS} else {}


def lead(tried: list[Result]) -> float | None:
    """How much more tuning saves the baseline than our arm, in the mean of the texts that are finished."""
    of_texts = [walks for code in FAIR.languages.split(",") if (walks := both_ended(tried, code))]
    return fmean(walks[BASELINE].saved - walks[OURS].saved for walks in of_texts) if of_texts else None


def rows(tried: list[Result]) -> Iterator[list[str]]:
    for code in FAIR.languages.split(","):
        for arm, own in ended(tried, code).items():
            (start, score), best = own.trials[0], tuning.best_of(own.trials)
            changes = " ".join(f"`--{name}={value}`" for name, value in best.items() if value != start[name])
            figures = f"{score:.4f}", f"{own.saved:.2%}", str(len(own.trials))
            yield [corpus_of(FAIR, code).name, f"`{arm}`", *figures, changes or "none"]


def tables(tried: list[Result]) -> list[tuple[str, str, list[list[str]]]]:
    """(title, header, rows)."""
    header = "language, arm, validation bits/char by the rule, tuning saves, trials, the best trial's changes"
    return [("Is the baseline fair?", header, list(rows(tried)))]
