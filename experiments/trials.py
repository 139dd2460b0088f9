"""The trials of the plan's tuned rows: every arm tries each of the row's values on one seed, and keeps its best."""

from collections.abc import Iterator
from pathlib import Path

from questions import PLAN, Row, arms_of, corpus_of, runs_of

from lexicon.comparison.pairing import Result

FOLDER = Path("tuning", "plan")  # under that of the results, so that no trial counts as one


def scores(trials: list[Result], row: Row, code: str, arm: str) -> dict[float, float]:
    """value -> validation bits/char, for those of the row's values that the arm has tried."""
    of_arm = [run for run in runs_of(trials, code, row) if run["config"]["arm"] == arm]
    found = {run["config"][row.tuned]: run["valid"]["bits_per_char"] for run in of_arm}
    return {value: found[value] for value in row.values if value in found}


def best_value(trials: list[Result], row: Row, code: str, arm: str) -> float:
    tried = scores(trials, row, code, arm)
    return min(row.values, key=tried.__getitem__)


def file_name(trial: Result) -> str:
    return f"{Path(trial['config']['data']).name}-tflops-{trial['config']['tflops']:g}"


def rows(trials: list[Result]) -> Iterator[list[str]]:
    for row in PLAN:
        for code in row.languages.split(",") if row.tuned else []:
            for arm in arms_of(row, code):
                if tried := scores(trials, row, code, arm):
                    best = min(tried.values())
                    cells = [f"{value:g}: {score:.4f}" + " (best)" * (score == best) for value, score in tried.items()]
                    yield [row.question, corpus_of(row, code).name, f"`{arm}`", f"`--{row.tuned}`", "; ".join(cells)]


def tables(trials: list[Result]) -> list[tuple[str, str, list[list[str]]]]:
    """(title, header, rows), as in answer.py."""
    return [("The plan's trials", "question, language, arm, flag, validation bits/char by value", list(rows(trials)))]
