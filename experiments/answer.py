"""What the stored runs say to those questions of questions.py that ladder.py does not answer."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import claims
from claims import BASELINE
from questions import DESIGN, LANGUAGES, named, rows_of, runs_of

from lexicon.comparison import pairing, stats
from lexicon.comparison.pairing import Result
from lexicon.comparison.stats import Estimate

BEST = "morph-best"
OF_LANGUAGES = "best-nodict", "best", "morph", BEST
CONTROLS = [  # (first arm, second arm, what their difference is)
    (BEST, "morph", "sharing spelling, once the tokens are lemmas and operators"),
    ("morph", "morph-shuf", "that an operator means the same for each lemma"),
    ("morph", "unigram", "against pieces learned from the text alone"),
    ("morph", "morfessor", "against morphs learned from the text alone"),
    ("unigram", BASELINE, "pieces learned from the text alone, against BPE"),
    ("morfessor", BASELINE, "morphs learned from the text alone, against BPE"),
]
RARE = "under 100 times"  # how often a word is seen in training, as WordBits names it
PPMD = re.compile(r"^(.+), pyppmd .*\s+--- ([\d,]+) paragraphs ---\n(?:.*valid.*\n)+.* test bits/char (\S+)", re.M)

Cells = list[str]


def gap(runs: list[Result], first: str, second: str, source: str) -> Estimate | None:
    return claims.contrast(runs, named(first, source), named(second, source))


def with_seeds(found: Estimate | None) -> str:
    return f"{found} ({found.n})" if found else "not run"


def languages(runs: list[Result], ppmd_log: Path) -> Iterator[Cells]:
    logged = PPMD.findall(ppmd_log.read_text(encoding="utf-8")) if ppmd_log.exists() else []
    ppmd = {(Path(data).name, paras): score for data, paras, score in logged}
    for code, language in LANGUAGES.items():
        of_language = runs_of(runs, code)
        if scores := [run["bits_per_char"] for run in pairing.by_seed(of_language, BASELINE).values()]:
            compressor = ppmd.get((Path(language.folder).name, f"{language.paras:,}"), "not run")
            gaps = [with_seeds(gap(of_language, arm, BASELINE, language.source)) for arm in OF_LANGUAGES]
            yield [language.name, compressor, f"{fmean(scores):.4f} ({len(scores)})", *gaps]


def sampling(runs: list[Result]) -> Iterator[Cells]:
    """The same runs with the sampled softmax and with the full one. A mean is over every language and seed."""
    for question, codes in ("portable", LANGUAGES), ("parallel", DESIGN.split(",")):
        for arm in BASELINE, "portable-best":
            costs = []
            for code in codes:
                row = rows_of(question, code)[0]
                rows = row, row._replace(full_softmax=True)
                sampled, full = (pairing.by_seed(runs_of(runs, code, variant), arm) for variant in rows)
                costs += [sampled[s]["bits_per_char"] - full[s]["bits_per_char"] for s in sampled if s in full]
            if costs:
                yield [f"{row.tflops:g}", f"`{arm}`", str(stats.estimate(costs)), str(len(costs))]


def controls(runs: list[Result]) -> Iterator[Cells]:
    for code, language in LANGUAGES.items():
        of_language = runs_of(runs, code)
        for first, second, meaning in CONTROLS:
            if found := gap(of_language, first, second, language.source):
                yield [language.name, f"`{first}` - `{second}`", meaning, with_seeds(found)]


def on_common_seeds(runs: list[Result], names: list[str]) -> list[list[Result]]:
    """Each arm's runs, on the seeds that all have."""
    by_seed = [pairing.by_seed(runs, name) for name in names]
    return [[of_arm[seed] for seed in of_arm if all(seed in other for other in by_seed)] for of_arm in by_seed]


def sources(runs: list[Result]) -> Iterator[Cells]:
    """How much of an arm's gain is left when another source takes the place of the language's own."""
    for code, language in LANGUAGES.items():
        for row in rows_of("controls", code):
            for arm in row.arms.split(",") if row.source else []:
                names = [BASELINE, named(arm, language.source), named(arm, row.source)]
                baseline, of_usual, other = on_common_seeds(runs_of(runs, code), names)
                usual = gap(baseline + of_usual, arm, BASELINE, language.source)
                found = gap(baseline + other, arm, BASELINE, row.source)
                if usual and found:
                    kept = f"{found.mean / usual.mean:.0%}" if usual.mean < 0 else "no gain"
                    cost = stats.estimate(
                        a["bits_per_char"] - b["bits_per_char"] for a, b in zip(other, of_usual, strict=True)
                    )
                    swap = f"{row.source} for {language.source}"
                    yield [language.name, f"`{arm}`", swap, str(cost), with_seeds(found), kept]


def parts(runs: list[Result]) -> Iterator[Cells]:
    """The gain on the validation split, how much longer the stream is, and how much of the gain is in rare words."""
    for code, language in LANGUAGES.items():
        baseline, best = on_common_seeds(runs_of(runs, code), [BASELINE, named(BEST, language.source)])
        if both := list(zip(best, baseline, strict=True)):
            valid = stats.estimate(a["valid"]["bits_per_char"] - b["valid"]["bits_per_char"] for a, b in both)
            longer = best[0]["train_tokens"] / baseline[0]["train_tokens"] - 1
            bits = sum(run["test"]["bits"] for run in baseline)
            rare_bits = sum(run["test_parts"]["seen"][RARE] for run in baseline)
            saved = bits - sum(run["test"]["bits"] for run in best)
            rare_saved = rare_bits - sum(run["test_parts"]["seen"][RARE] for run in best)
            of_gain = f"{rare_saved / saved:.0%}" if saved > 0 else "no gain"
            yield [language.name, with_seeds(valid), f"{longer:+.0%}", f"{rare_bits / bits:.0%}", of_gain]


def rungs(runs: list[Result]) -> Iterator[Cells]:
    for code, language in LANGUAGES.items():
        for row in rows_of("languages", code) + rows_of("rungs", code):
            of_rung = runs_of(runs, code, row)
            if found := gap(of_rung, BEST, BASELINE, language.source):
                yield [language.name, f"{of_rung[0]['paragraphs']:,}", f"{row.tflops:g}", with_seeds(found)]


def worth(runs: list[Result]) -> Iterator[Cells]:
    """The compute at which the baseline reaches an arm. Nothing is read off beyond the baseline's two budgets."""
    for code, language in LANGUAGES.items():
        for more in rows_of("worth", code):
            usual = rows_of("morphology", code)[0]._replace(dtypes=more.dtypes)
            at_usual, times = runs_of(runs, code, usual), more.tflops / usual.tflops
            baselines = {
                1: pairing.by_seed(at_usual, BASELINE),
                times: pairing.by_seed(runs_of(runs, code, more), BASELINE),
            }
            for arm in "portable-best", BEST:
                of_arm = pairing.by_seed(at_usual, named(arm, language.source))
                if seeds := set(of_arm).intersection(*baselines.values()):
                    score = fmean(of_arm[seed]["bits_per_char"] for seed in seeds)
                    curve = {x: fmean(at[seed]["bits_per_char"] for seed in seeds) for x, at in baselines.items()}
                    found = stats.compute_to_reach(score, curve)
                    words = f"{found:.1f}x" if found else "under 1x" if score > curve[1] else f"over {times:g}x"
                    points = "; ".join(f"{x:g}x: {figure:.4f}" for x, figure in curve.items())
                    yield [language.name, f"`{arm}`", f"{score:.4f}", points, words, str(len(seeds))]


def accuracy(files: dict[str, Any], names: list[str]) -> float:
    return fmean([100 * files[name]["accuracy"] for name in names], [files[name]["pairs"] for name in names])


def grammar(runs: list[Result]) -> Iterator[Cells]:
    """CLAMS tests only agreement, and the others name it in the files that do."""
    for code, language in LANGUAGES.items():
        of_language = runs_of(runs, code)
        baseline, best = (
            pairing.by_seed(of_language, BASELINE),
            pairing.by_seed(of_language, named(BEST, language.source)),
        )
        probed: dict[str, list[tuple[dict, dict]]] = {}  # the hash of the pairs -> the two arms' files, for each seed
        for seed in sorted(baseline.keys() & best.keys()):
            before, after = baseline[seed]["grammar"], best[seed]["grammar"]
            for key in before.keys() & after.keys():
                probed.setdefault(key, []).append((before[key]["files"], after[key]["files"]))
        for _, seeds in sorted(probed.items()):
            files = seeds[0][0]
            agreement = [name for name in files if "agreement" in name or "clams" in language.pairs]
            for part, names in ("agreement", agreement), ("the rest", [n for n in files if n not in agreement]):
                if names:
                    scores = [(accuracy(first, names), accuracy(second, names)) for first, second in seeds]
                    found = stats.estimate(second - first for first, second in scores)
                    means = [f"{fmean(column):.1f}" for column in zip(*scores, strict=True)]
                    change = f"{found.mean:+.1f}" + (f" ± {found.margin:.1f}" if found.n > 1 else "")
                    count = sum(files[name]["pairs"] for name in names)
                    yield [language.name, part, f"{count:,}", *means, f"{change} ({found.n})"]


def tables(runs: list[Result], ppmd_log: Path) -> list[tuple[str, str, list[Cells]]]:
    """(title, header, rows). A number in brackets counts the seeds."""
    gaps = ", ".join(f"`{arm}` - `{BASELINE}`" for arm in OF_LANGUAGES)
    of_parts = "language, validation bits/char, training tokens, "
    of_parts += "rare words' share of the baseline's bits, their share of the gain"
    of_sources = f"language, arm, source, cost, the arm - `{BASELINE}`, gain kept"
    return [
        ("What the sampled softmax costs", "TFLOPs, arm, sampled - full, pairs of runs", list(sampling(runs))),
        ("Which languages gain?", f"language, PPMd, `{BASELINE}`, {gaps}", list(languages(runs, ppmd_log))),
        (f"`{BEST}` against the baseline", of_parts, list(parts(runs))),
        ("Is it morphology?", "language, difference, what it measures, bits/char", list(controls(runs))),
        ("Does the analyser matter?", of_sources, list(sources(runs))),
        ("Does it last?", f"language, paragraphs, TFLOPs, `{BEST}` - `{BASELINE}`", list(rungs(runs))),
        ("What is it worth?", f"language, arm, bits/char, `{BASELINE}` by compute, worth, seeds", list(worth(runs))),
        ("Does it teach grammar?", f"language, part, pairs, `{BASELINE}` %, `{BEST}` %, gain", list(grammar(runs))),
    ]
