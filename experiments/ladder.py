"""What each step of the ladder of arms saves, language by language and over languages.

Characters differ between scripts, so a gain is a share of the baseline's bits. A positive one favours the step.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, linear_regression, variance
from typing import NamedTuple

import numpy as np
from claims import BASELINE
from questions import DESIGN, PLAN, TEXTS, Language, Row, corpus_of, named, place_of, runs_of

from lexicon.comparison import pairing, stats
from lexicon.comparison.pairing import Result

Step = tuple[str, str]  # an arm, and the one that it is set against
Cells = list[str]

STEPS = [
    ("portable-best", BASELINE),
    ("portable-cuts", "portable-best"),
    ("morph-best", "portable-best"),
    ("portable-morph", "portable-best"),
]
OTHER_STEPS = [  # not pictured
    ("portable", BASELINE),
    ("portable-best", "portable"),
    ("morph-best", BASELINE),
    ("portable-morph", "portable-cuts"),
]
SETTINGS: dict[tuple[str, float], str] = {  # (question, TFLOPs) -> its name
    ("auto-testaments", 25): "New Testaments under auto",
    ("auto-modern", 50): "Modern text under auto",
    ("auto-modern", 200): "Isolezwe under auto",
    ("auto-morphology", 150): "7 million characters under auto",
    ("auto-large", 20000): "118 million characters under auto",
    ("testaments", 3): "New Testaments at 3 TFLOPs",
    ("morphology", 25): "7 million characters at 25 TFLOPs",
}
SHORT_RUNS: dict[tuple[str, float], tuple[str, float]] = {  # a setting under auto -> that of its texts at small
    ("auto-testaments", 25): ("testaments", 3),
    ("auto-morphology", 150): ("morphology", 25),
}
PICTURED = {"short runs, at 3 TFLOPs": ("testaments", 3), "auto, at 25 TFLOPs": ("auto-testaments", 25)}
SHAPED_THE_DESIGN = {TEXTS["parallel"][code]["language"] for code in DESIGN.split(",")}
RESAMPLES = 10000
FEWEST_FAMILIES = 5  # to resample, or to leave out in turn


class Gain(NamedTuple):
    language: Language
    step: Step
    baseline: float  # its bits/char
    shares: list[float]  # on each seed
    over_text: float  # half the 95% interval of their mean, as if other blocks of text had been drawn
    over_seeds: float = math.nan  # likewise, if the setting has any language with two seeds
    stock_share: float = math.nan  # the mean without the copy heads, if the runs have them
    valid_share: float = math.nan  # the mean on the validation split

    @property
    def share(self) -> float:
        return fmean(self.shares)

    @property
    def margin(self) -> float:
        return math.hypot(self.over_text, self.over_seeds)


def paired(runs: list[Result], first: str, second: str) -> list[tuple[Result, Result]]:
    """The two arms' runs of each seed, in one place. A seed that is whole in several counts once."""
    found: dict[int, tuple[Result, Result]] = {}
    for place in sorted(set(map(place_of, runs))):
        alike = [run for run in runs if place_of(run) == place]
        firsts, seconds = pairing.by_seed(alike, first), pairing.by_seed(alike, second)
        found |= {seed: (firsts[seed], seconds[seed]) for seed in pairing.differences(alike, first, second)}
    return [found[seed] for seed in sorted(found)]


def gain_of(runs: list[Result], row: Row, code: str, step: Step) -> Gain | None:
    language, of_language = corpus_of(row, code), runs_of(runs, code, row)
    first, second = (named(arm, language.source) for arm in step)
    pairs = paired(of_language, first, second)
    baselines = [run for run in of_language if run["arm"] == BASELINE]
    if not pairs or not baselines:
        return None
    baseline = fmean(run["bits_per_char"] for run in baselines)
    shares = [(b["bits_per_char"] - a["bits_per_char"]) / baseline for a, b in pairs]
    saved = np.mean([np.subtract(b["test_parts"]["block_bits"], a["test_parts"]["block_bits"]) for a, b in pairs], 0)
    over_text = stats.over_text(saved.tolist(), pairs[0][0]["test_parts"]["block_chars"])
    stock_share = fmean(stock(b) - stock(a) for a, b in pairs) / fmean(map(stock, baselines))
    valid_share = fmean(valid(b) - valid(a) for a, b in pairs) / fmean(map(valid, baselines))
    margin = over_text.margin / baseline
    return Gain(language, step, baseline, shares, margin, stock_share=stock_share, valid_share=valid_share)


def stock(run: Result) -> float:
    return run.get("stock_bits_per_char", math.nan)


def valid(run: Result) -> float:
    return run["valid"]["bits_per_char"]


def with_seed_noise(gains: list[Gain]) -> list[Gain]:
    """Two seeds say little about their own spread, so all the languages of a setting pool theirs."""
    repeated = [gain.shares for gain in gains if len(gain.shares) > 1]
    if not repeated:
        return gains
    freedoms = [len(shares) - 1 for shares in repeated]
    pooled = stats.Estimate(0, math.sqrt(fmean(map(variance, repeated), freedoms)), sum(freedoms) + 1)
    of_one_seed = pooled.margin * math.sqrt(pooled.n)  # Student's t times the pooled deviation
    return [gain._replace(over_seeds=of_one_seed / math.sqrt(len(gain.shares))) for gain in gains]


def gains_of(runs: list[Result], setting: tuple[str, float], step: Step) -> list[Gain]:
    rows = [row for row in PLAN if (row.question, row.tflops) == setting]
    found = [gain_of(runs, row, code, step) for row in rows for code in row.languages.split(",")]
    return with_seed_noise([gain for gain in found if gain])


def by_family(gains: Sequence[Gain]) -> list[list[Gain]]:
    families = defaultdict(list)
    for gain in gains:
        families[gain.language.family].append(gain)
    return list(families.values())


def interval_over_families(gains: Sequence[Gain]) -> tuple[float, float] | None:
    """Of the mean over languages. Related languages are no independent witnesses, so whole families are drawn."""
    families = by_family(gains)
    if len(families) < FEWEST_FAMILIES:
        return None
    totals, sizes = np.array([(sum(gain.share for gain in family), len(family)) for family in families]).T
    drawn = np.random.RandomState(0).randint(len(families), size=(RESAMPLES, len(families)))  # never changes
    low, high = np.percentile(totals[drawn].sum(1) / sizes[drawn].sum(1), [2.5, 97.5])
    return float(low), float(high)


def explained(gains: Sequence[Gain], number: dict[str, float]) -> float:
    """How much of the squared error a line in a text's number removes, when each family is guessed from the others."""
    with_line = with_mean = 0.0
    for family in by_family(gains):
        others = [gain for gain in gains if gain not in family]
        shares = [gain.share for gain in others]
        slope, intercept = linear_regression([number[gain.language.folder] for gain in others], shares)
        with_line += sum((gain.share - intercept - slope * number[gain.language.folder]) ** 2 for gain in family)
        with_mean += sum((gain.share - fmean(shares)) ** 2 for gain in family)
    return 1 - with_line / with_mean


# ---- Tables ----


def title(step: Step) -> str:
    return "`{}` over `{}`".format(*step)


def mean_rows(name: str, gains: list[Gain]) -> Iterator[Cells]:
    design = [gain for gain in gains if gain.language.name in SHAPED_THE_DESIGN]
    groups = {"all": gains}
    if 0 < len(design) < len(gains):
        groups |= {"shaped the design": design, "the others": [gain for gain in gains if gain not in design]}
    for group, members in groups.items():
        bounds = interval_over_families(members)
        mean = f"{fmean(gain.share for gain in members):+.2%}", "{:+.2%} to {:+.2%}".format(*bounds) if bounds else ""
        clear = [str(sum(sign * gain.share > gain.margin for gain in members)) for sign in (1, -1)]
        counts = [str(sum(gain.share > 0 for gain in members)), *(["", ""] if math.isnan(members[0].margin) else clear)]
        yield [name, title(members[0].step), group, str(len(members)), *mean, *counts]


def cell(gain: Gain | None) -> str:
    if not gain:
        return ""
    margin = f"{gain.over_text:.1%} over the text alone" if math.isnan(gain.margin) else f"{gain.margin:.1%}"
    return f"{gain.share * gain.baseline:+.4f}; {gain.share:+.1%} ± {margin} ({len(gain.shares)})"


def language_rows(steps: list[list[Gain]]) -> Iterator[Cells]:
    columns = [{gain.language: gain for gain in gains} for gains in steps]
    baselines = {gain.language: gain.baseline for gains in steps for gain in gains}
    for language, baseline in baselines.items():
        yield [language.name, language.family, f"{baseline:.4f}", *(cell(column.get(language)) for column in columns)]


def predictor_rows(name: str, gains: list[Gain], seen_once: dict[str, float]) -> Iterator[Cells]:
    known = [gain for gain in gains if gain.language.folder in seen_once]
    if len(by_family(known)) >= FEWEST_FAMILIES:
        line = linear_regression([seen_once[gain.language.folder] for gain in known], [gain.share for gain in known])
        words = f"{line.intercept:+.2%} {line.slope:+.2f} x"
        yield [name, title(known[0].step), str(len(known)), words, f"{explained(known, seen_once):.0%}"]


def copy_head_rows(name: str, gains: list[Gain], short: list[Gain]) -> Iterator[Cells]:
    """The short runs stand beside them only if they have all the same texts."""
    if not math.isnan(without := fmean(gain.stock_share for gain in gains)):
        before = {gain.language: gain.share for gain in short}
        has_all = all(gain.language in before for gain in gains)
        then = f"{fmean(before[gain.language] for gain in gains):+.2%}" if has_all else ""
        saved = fmean(gain.share for gain in gains), without, fmean(gain.valid_share for gain in gains)
        yield [name, title(gains[0].step), str(len(gains)), *(f"{share:+.2%}" for share in saved), then]


def tables(runs: list[Result], seen_once_log: Path) -> list[tuple[str, str, list[Cells]]]:
    """(title, header, rows)."""
    lines = seen_once_log.read_text(encoding="utf-8-sig").splitlines() if seen_once_log.exists() else []
    seen_once = {folder: float(share) for share, folder in map(str.split, filter(str.strip, lines))}
    means: list[Cells] = []
    predictors: list[Cells] = []
    copy_heads: list[Cells] = []
    of_languages = []
    for setting, name in SETTINGS.items():
        steps = [gains for step in STEPS + OTHER_STEPS if (gains := gains_of(runs, setting, step))]
        for gains in steps:
            means += mean_rows(name, gains)
            predictors += predictor_rows(name, gains, seen_once)
            short = gains_of(runs, SHORT_RUNS[setting], gains[0].step) if setting in SHORT_RUNS else []
            copy_heads += copy_head_rows(name, gains, short)
        if steps:
            header = ", ".join(["language", "family", f"`{BASELINE}`", *(title(gains[0].step) for gains in steps)])
            of_languages.append((name, header, list(language_rows(steps))))
    of_means = "setting, step, group, languages, saved, 95% over families, gain, clearly gain, clearly lose"
    of_copy_heads = "setting, step, languages, saved, without the copy head, on the validation split, in the short runs"
    of_predictors = "setting, step, languages, saved where x of the words are seen once, squared error removed"
    return [
        ("The ladder over languages", of_means, means),
        ("With and without the copy head", of_copy_heads, copy_heads),
        ("Do the words seen once predict a gain?", of_predictors, predictors),
        *of_languages,
    ]


def picture(runs: list[Result]) -> dict[str, list[Gain]]:
    """The gains of each setting, under its label."""
    return {
        label: [gain for step in STEPS for gain in gains_of(runs, setting, step)] for label, setting in PICTURED.items()
    }
