"""Turn the results in real/ into the tables and plots of docs/RESULTS.md.

    python experiments/report.py

Runs are grouped by all but their arm and seed, and only runs of one group are paired. The page's own text, above its
marker, is kept.
"""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations, product
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import paired
import plots
import published
from paired import Estimate, Result

import cli
import train
from arms import ARMS

results = ""  # the folder of results; by default real/
out = ""  # the page to write, with its plots beside it; by default docs/RESULTS.md

ROOT = Path(train.__file__).parent
MARKER = "<!-- experiments/report.py writes the rest of this page. -->"
NOTHING = 0.005  # bits/char: "adds nothing" holds if the interval rules out this gain, half the study's from sharing
LOWER, HIGHER, NO_LOWER = "lower", "higher", "no lower"
CLAIMS = [  # (claim, first arm, second arm, what the study says of the first, the study's figure)
    ("1. Words beat BPE", "free", "bpe", LOWER, "-0.119"),
    ("1. Words beat BPE", "free", "bpe-trained", LOWER, "not run"),
    ("2. Sharing helps", "affine", "free", LOWER, "-0.0108"),
    ("3. The cause is morphology", "affine", "shufroot", LOWER, "-0.0071"),
    ("4. Both terms are needed", "translate", "free", HIGHER, "+0.008 to +0.011"),
    ("4. Both terms are needed", "linear", "free", HIGHER, "above 0"),
    ("5. Derivation adds nothing", "deriv-aff", "affine", NO_LOWER, "-0.0014"),
    ("5. Derivation adds nothing", "lex-v3", "lex-v6", NO_LOWER, "about 0"),
    ("8. BERT's geometry is no help", "proto-frozen", "free", HIGHER, "+0.8"),
    ("8. BERT's geometry is no help", "proto", "proto-shuf", NO_LOWER, "about 0"),
]
BASELINE = "bpe-trained"
LEX = "lex-v6", BASELINE
GAINS = [("affine", "free"), ("affine", "shufroot"), ("shufroot", "free"), LEX, ("best", BASELINE)]  # by corpus size

Groups = dict[str, list[Result]]  # a setting's label -> its runs
Row = list[str]  # claim, measure, the study's figure, ours, seeds, setting, verdict


def label(run: Result) -> str:
    """The corpus, the preset, and whatever departs from the preset."""
    config, hardware = run["config"], run["hardware"]
    flags = [f"--{key}={value}" for key, value in paired.departures(run).items()]
    about = f"{Path(config['data']).name} {run['paragraphs']:,}, {' '.join([config['preset'], *flags])}"
    return f"{about} ({hardware['device'].upper()} {hardware['dtype']})"


def group(runs: Iterable[Result]) -> Groups:
    """A run also joins a setting whose flags only spell out what the preset gives its arm anyway."""
    ordered = sorted(runs, key=lambda run: (run["config"]["preset"], run["paragraphs"], label(run)))
    members = defaultdict(set)
    for name, first in {label(run): run for run in ordered}.items():
        flags = paired.departures(first).items()
        for i, run in enumerate(ordered):
            spelled_out = paired.departures(run).items() <= flags <= paired.setting(run).items()
            if label(run) == name or (spelled_out and not paired.differing(first, run)):
                members[name].add(i)
    whole = {name: own for name, own in members.items() if not any(own < other for other in members.values())}
    return {name: [ordered[i] for i in sorted(own)] for name, own in whole.items()}


def contrast(runs: list[Result], first: str, second: str) -> Estimate | None:
    found = paired.differences(runs, first, second)
    return paired.estimate(found.values()) if found else None


def contrasts(groups: Groups, first: str, second: str) -> dict[str, Estimate]:
    """A difference in each setting that has it. Of one setting in two precisions, that with more seeds speaks."""
    found = {name: gap for name, runs in groups.items() if (gap := contrast(runs, first, second))}
    own = {name: next(run for run in groups[name] if run["arm"] == first) for name in found}
    for a, b in permutations(own, 2):
        if {a, b} <= found.keys() and found[a].n < found[b].n and paired.differing(own[a], own[b]) == {"dtype"}:
            del found[a]
    return found


def verdict(found: Estimate, says: str) -> str:
    low, high = found.bounds
    holds, fails = {LOWER: (high < 0, low > 0), HIGHER: (low > 0, high < 0), NO_LOWER: (low > -NOTHING, high < 0)}[says]
    return word(holds, fails)


def word(holds: bool, fails: bool) -> str:
    return "holds" if holds else "does not hold" if fails else "not resolved at this size"


def apart_in(groups: Groups, *keys: str) -> Iterator[tuple[str, list[Result], list[Result]]]:
    """Ordered pairs of settings that differ in some of these keys, and in nothing else."""
    for (name, a), (_, b) in permutations(groups.items(), 2):
        if set() < (apart := paired.differing(a[0], b[0])) <= set(keys):
            flags = " ".join(f"--{key}={value}" for key, value in b[0]["config"].items() if key in apart)
            yield f"{name} against {flags or format(b[0]['paragraphs'], ',')}", a, b


def worths(groups: Groups, arm: str) -> Iterator[tuple[str, list[Estimate]]]:
    """An arm's gain at a small trunk, on the baseline's slope from there to a large one, a seed at a time.

    Gives the slope, and the multiples of parameters and of compute, unless the baseline is too flat to give a worth.
    """
    for name, small, large in apart_in(groups, "n_layer", "n_head", "n_embd"):
        own, base, big = paired.by_seed(small, arm), paired.by_seed(small, BASELINE), paired.by_seed(large, BASELINE)
        found = []
        for seed, gap in paired.differences(small, arm, BASELINE).items():
            if seed in big and big[seed]["parameters"]["trunk"] > base[seed]["parameters"]["trunk"]:
                a, b = base[seed], big[seed]
                scores = a["bits_per_char"], b["bits_per_char"]
                slope = paired.per_doubling(*scores, *(r["parameters"]["trunk"] for r in (a, b)))
                # Compute has a slope of its own: a wider trunk widens the head too, and may reach its best step sooner.
                spent, *costs = (r["flops"] * r["best_step"] / r["steps"] for r in (own[seed], a, b))
                parameters = compute = math.nan
                if slope > 0.001:
                    parameters = paired.worth(-gap, slope, 1)[0]
                    compute = costs[0] * (costs[1] / costs[0]) ** (-gap / (scores[0] - scores[1])) / spent
                found.append((slope, parameters, compute))
        if found:
            slopes, *multiples = zip(*found, strict=True)
            mean = paired.estimate(slopes)
            flat = any(map(math.isnan, multiples[0])) or (mean.n > 1 and mean.bounds[0] <= 0)  # a gain is divided by it
            yield name, [mean, *([] if flat else map(paired.multiple, multiples))]


def times(multiple: Estimate) -> str:
    return f"{multiple.mean:.2f}" + (" ({:.2f} to {:.2f})".format(*multiple.bounds) if multiple.n > 1 else "")


def compute_rows(groups: Groups) -> Iterator[Row]:
    for name, (slope, *worth) in worths(groups, LEX[0]):
        claim, n = "6. Operator tokens are worth 2.0x compute", str(slope.n)
        yield [claim, "bits/char per doubling", "0.0540", str(slope), n, name, ""]
        if worth:
            parameters, compute = map(times, worth)
            low, high = worth[1].bounds
            yield [claim, "x parameters", "2.04", parameters, n, name, ""]
            yield [claim, "x compute, head included", "2.00", compute, n, name, word(low > 1 and high >= 2, high < 2)]
        else:
            yield [claim, "x compute, head included", "2.00", "no slope", n, name, word(False, False)]


def best_table(groups: Groups) -> list[str]:
    rows = [
        ["`best`", str(slope), times(worth[0]) if worth else "no slope", str(slope.n), name]
        for name, (slope, *worth) in worths(groups, "best")
    ]
    header = "arm, the baseline's bits/char per doubling, x trunk parameters, seeds, setting"
    return ["", "## The gain as a larger trunk", *markdown(header, rows)] if rows else []


def trend_rows(groups: Groups) -> Iterator[Row]:
    """Claim 7: the gap is lower under one-cycle than under the constant schedule, and lower on less text."""
    for key, measure, figure in (
        ("schedule", "one-cycle less constant", "-0.056"),
        ("train text", "small corpus less large", "-0.057"),
    ):
        for name, a, b in apart_in(groups, key):
            if a[0]["paragraphs"] < b[0]["paragraphs"] or (key == "schedule" and a[0]["config"][key] == "onecycle"):
                first, second = paired.differences(a, *LEX), paired.differences(b, *LEX)
                if gaps := [first[seed] - second[seed] for seed in first if seed in second]:
                    found, what = paired.estimate(gaps), f"`{LEX[0]}` - `{LEX[1]}`, {measure}"
                    yield [
                        "7. The gain depends on schedule and corpus",
                        what,
                        figure,
                        str(found),
                        str(found.n),
                        name,
                        verdict(found, LOWER),
                    ]


def claim_rows(groups: Groups) -> list[Row]:
    rows = []
    for claim, first, second, says, figure in CLAIMS:
        start = [claim, f"`{first}` - `{second}`", figure]
        found = contrasts(groups, first, second)
        rows += [[*start, str(gap), str(gap.n), name, verdict(gap, says)] for name, gap in found.items()]
        rows += [] if found else [[*start, "", "0", "", "not run"]]
    rows += [*compute_rows(groups)] or [
        ["6. Operator tokens are worth 2.0x compute", "x compute", "2.00", "", "0", "", "not run"]
    ]
    rows += [*trend_rows(groups)] or [
        ["7. The gain depends on schedule and corpus", "change in the gain", "-0.056", "", "0", "", "not run"]
    ]
    bounded = {row[1] for row in rows if int(row[4]) > 1}  # one seed is listed only where nothing else answers
    return sorted((row for row in rows if int(row[4]) > 1 or row[1] not in bounded), key=lambda row: row[0])


def markdown(header: str, rows: Iterable[Sequence[str]]) -> list[str]:
    names = header.split(", ")
    return ["", *(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])]


def setting_tables(name: str, runs: list[Result]) -> list[str]:
    rows = []
    for arm in ARMS:
        if own := list(paired.by_seed(runs, arm).values()):
            mean = {key: fmean(run[key] for run in own) for key in ("bits_per_char", "train_tokens", "steps", "flops")}
            sizes = f"{own[0]['parameters']['table']:,}", f"{mean['train_tokens']:,.0f}", f"{mean['steps']:,.0f}"
            rows.append(
                [f"`{arm}`", f"{mean['bits_per_char']:.4f}", str(len(own)), *sizes, f"{mean['flops'] / 1e12:.1f}"]
            )
    lines = ["", f"## {name}", *markdown("arm, bits/char, seeds, table parameters, tokens, steps, TFLOPs", rows)]
    notes = {("affine", "shufroot"): " (morphology)", ("shufroot", "free"): " (regularisation)"}
    gaps = [
        [f"`{a}` - `{b}`{notes.get((a, b), '')}", str(gap), str(gap.n)]
        for a, b in paired.CONTRASTS
        if (gap := contrast(runs, a, b))
    ]
    return lines + (markdown("difference, bits/char, seeds", gaps) if gaps else [])


def plot(groups: Groups, folder: Path) -> list[str]:
    """Draw what has two seeds or more, and return the lines that show it."""
    found = {
        (name, pair): gap for pair in paired.CONTRASTS for name, gap in contrasts(groups, *pair).items() if gap.n > 1
    }
    if not found:
        return []
    usual = {(name, pair): gap for (name, pair), gap in found.items() if not any(map(paired.departures, groups[name]))}
    plots.differences(usual or found, folder / "differences.png")
    lines = ["", "![Differences between arms, paired by seed](differences.png)"]

    curves: dict[str, dict[int, Estimate]] = defaultdict(dict)
    for (name, runs), (first, second) in product(groups.items(), GAINS):
        if (gap := contrast(runs, first, second)) and gap.n > 1:
            curves[f"{first} - {second}, {name.partition(', ')[2]}"][runs[0]["paragraphs"]] = gap
    if curves := {name: points for name, points in curves.items() if len(points) > 1}:
        plots.by_size(curves, folder / "gain.png")
        lines += ["", "![Differences between arms against the size of the corpus](gain.png)"]
    return lines


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    folder, page = Path(cfg.results or ROOT / "real"), Path(cfg.out or ROOT / "docs" / "RESULTS.md")
    groups = group(map(paired.load, [*folder.glob("*.json"), *folder.glob("*/result.json")]))
    cli.require(groups, f"{folder} has no results; experiments/sweep.py writes them")
    own, marker, _ = page.read_text(encoding="utf-8").partition(MARKER) if page.exists() else ("", MARKER, "")
    cli.require(marker, f"{page} lacks the line {MARKER}, so it is left alone")
    claims = markdown("claim, measure, the study, ours, seeds, setting, verdict", claim_rows(groups))
    tables = [line for name, runs in groups.items() for line in setting_tables(name, runs)]
    for name, records in group(json.loads(p.read_text(encoding="utf-8")) for p in folder.glob("audit/*.json")).items():
        if audit := published.table(records):
            tables += ["", f"## The audit: {name}", "", *audit]
    page.parent.mkdir(parents=True, exist_ok=True)
    lines = [own + MARKER, "", "## The claims", *claims, *plot(groups, page.parent), *best_table(groups), *tables]
    with cli.atomic(page) as file:
        file.write("".join(line + "\n" for line in lines).encode())
    print(f"{page}: {sum(map(len, groups.values()))} runs in {len(groups)} settings")


if __name__ == "__main__":
    cli.run(main)
