"""The tables of docs/study/AUTO.md: --preset=auto beside published models and PPMd.

Their runs are the plan's, and those in real/auto. One from real/auto/earlier, of an earlier rule, stands in where
today's rule has none.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from statistics import fmean

import store
from fairness import OURS
from ladder import SETTINGS
from questions import OF_AUTO, TEXTS, runs_of

from lexicon import cli
from lexicon.comparison.pairing import Result

Cells = list[str]

EARLIER = " †"
NAMES = {code: line["language"] for of_corpus in TEXTS.values() for code, line in of_corpus.items()}
PUBLISHED = {  # text -> (model, bits/char, what it sees, parameters, TFLOPs)
    "shakespeare": [("nanoGPT", "2.120", "256 characters", "10.65M", "about 5,000")],
    "isolezwe": [
        ("AWD-LSTM", "1.259", "a recurrent state", "29.8M", "3 to 12 GPU hours"),
        ("a Transformer", "1.320", "128 tokens", "8.6M", ""),
    ],
}
TITLES = {"shakespeare": "tiny Shakespeare", "isolezwe": "Isolezwe (Zulu)"}


def read(folder: Path, setting: str) -> list[Result]:
    """The last run of each text and budget, from the smallest budget up. Each has a `mark` for its figures."""
    found = {}
    for place, mark in (folder / "earlier", EARLIER), (folder, ""):
        for path, run in store.read(place):
            if path.stem == setting:
                found[text_of(run), tflops_of(run)] = run | {"mark": mark}
    return [found[key] for key in sorted(found)]


def text_of(run: Result) -> str:
    return Path(run["config"]["data"]).name


def tflops_of(run: Result) -> float:
    return float(f"{run['flops'] / 1e12:.2g}")


def scores(run: Result) -> Cells:
    return [f"{run['bits_per_char']:.3f}{run['mark']}", f"{run['stock_bits_per_char']:.3f}"]


def published_rows(runs: list[Result]) -> Iterator[Cells]:
    for text, models in PUBLISHED.items():
        ours = [run for run in runs if text_of(run) == text]
        rows = [[model, score, "", *rest] for model, score, *rest in models]
        rows.append(["PPMd", f"{min(run['ppmd_bits_per_char'] for run in ours):.3f}", "", "all of the text", "", ""])
        for run in ours:
            sees = f"{run['config']['block_size']} tokens, and {run['calibration']['memory']:,} to copy from"
            size = f"{sum(run['parameters'].values()) / 1e6:.2f}M"
            rows.append(["ours", *scores(run), sees, size, f"{tflops_of(run):,g}"])
        yield from ([TITLES[text] if i == 0 else "", *row] for i, row in enumerate(rows))


def of_the_plan(runs: list[Result]) -> dict[tuple[str, float], list[Result]]:
    """Our arm's run on the first seed of each text, by question and budget."""
    found: dict[tuple[str, float], list[Result]] = defaultdict(list)
    for row in [row for row in OF_AUTO if row.seeds]:
        for code in row.languages.split(","):
            ours = [run for run in runs_of(runs, code, row) if (run["arm"], run["seed"]) == (OURS, 1)]
            found[row.question, row.tflops] += ours[:1]
    return {setting: ours for setting, ours in found.items() if ours}


def ppmd_rows(planned: dict[tuple[str, float], list[Result]]) -> Iterator[Cells]:
    for setting, runs in planned.items():
        saved = [1 - run["bits_per_char"] / run["ppmd_bits_per_char"] for run in runs]
        stock = fmean(1 - run["stock_bits_per_char"] / run["ppmd_bits_per_char"] for run in runs)
        ends = f"{min(saved):.1%} to {max(saved):.1%}" if len(runs) > 1 else ""
        yield [SETTINGS[setting], f"{setting[1]:g}", str(len(runs)), f"{fmean(saved):.1%}", ends, f"{stock:.1%}"]


def budget_rows(runs: list[Result]) -> Iterator[Cells]:
    for run in runs:
        if text_of(run) == "de":
            shape = "{n_layer} of {n_embd}".format_map(run["config"])
            yield [f"{tflops_of(run):g}", shape, f"{run['passes']:.2g}", *scores(run)]


def small_rows(runs: list[Result]) -> Iterator[Cells]:
    for run in runs:
        if not run["mark"]:
            sizes = f"{run['train_chars']:,}", f"{run['test']['chars']:,}", f"{tflops_of(run):g}"
            ours, ppmd = run["bits_per_char"], run["ppmd_bits_per_char"]
            yield [NAMES[text_of(run).split("-")[0]], *sizes, f"{ours:.3f}", f"{ppmd:.3f}", f"{1 - ours / ppmd:+.1%}"]


def tables(folder: Path, runs: list[Result]) -> dict[str, list[Cells]]:
    """header -> rows."""
    published, languages, small = (read(folder, name) for name in ("published", "languages", "small-texts"))
    planned = of_the_plan(runs)
    published += [run | {"mark": ""} for run in chain(*planned.values()) if text_of(run) in PUBLISHED]
    return {
        "text, model, bits/char, stock, what it sees, parameters, TFLOPs": list(published_rows(published)),
        "setting, TFLOPs, texts, saved over PPMd, range, saved by the stock model": list(ppmd_rows(planned)),
        "TFLOPs, layers and width, passes, bits/char, stock": list(budget_rows(languages)),
        "language, characters to train, to test, TFLOPs, ours, PPMd, saved": list(small_rows(small)),
    }


def with_table(page: str, lines: list[str]) -> str:
    """The page with these lines in place of its table that has the same first line."""
    page, found = re.subn(re.escape(lines[0]) + r"(\n\|.*)*", lambda _: "\n".join(lines), page)
    cli.require(found == 1, f"AUTO.md must have one table that begins with the line {lines[0]}")
    return page
