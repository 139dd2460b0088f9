"""Turn the results in real/ into the tables and plots of docs/TABLES.md.

    python experiments/report.py

Runs are grouped by all but their arm and seed, and only runs of one group are paired. The page's own text, above its
marker, is kept. With no flag, the runs that sweeps have left in real/runs/ also move into the files of their settings.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean

import answer
import budgets
import claims
import ladder
import plots
import published
import store
import trials
from claims import BASELINE, Groups
from questions import PLAN, SOURCE, runs_of, with_tuned_values
from store import REAL

from lexicon import arms, cli, pairing
from lexicon.arms import ARMS
from lexicon.pairing import Result
from lexicon.settings import OLDER
from lexicon.stats import Estimate

results = ""  # the folder of results; by default real/
out = ""  # the page to write, with its plots beside it; by default docs/TABLES.md

MARKER = "<!-- experiments/report.py writes the rest of this page. -->"
CONTRASTS = [  # each is the first arm less the second, so a negative one favours the first
    ("free", "bpe"),
    ("free", BASELINE),
    ("affine", BASELINE),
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
    ("lex-v6", BASELINE),
    ("lex-v3", BASELINE),
    ("lex-v3", "lex-v6"),
    ("proto-frozen", "free"),
    ("proto", "free"),
    ("proto", "proto-shuf"),
    ("best", BASELINE),
    ("best-nodict", BASELINE),
    *(("best", name) for name in ARMS if name.startswith("best-")),
    *((name, BASELINE) for name in ("morph", "morph-best", "unigram", "morfessor")),
    ("morph-best", "best-nodict"),
    ("morph-best", "morph-nodict"),
    ("morph-nodict", "best-nodict"),
    ("morph", "morph-shuf"),
    ("morph-best", "morph"),
    ("portable", BASELINE),
    *ladder.STEPS,
]
NOTES = {("affine", "shufroot"): " (morphology)", ("shufroot", "free"): " (regularisation)"}
GAINS = [("affine", "free"), ("affine", "shufroot"), ("shufroot", "free"), claims.LEX, ("best", BASELINE)]


# ---- Grouping ----


def tell_apart(
    runs: list[Result], name_of: Callable[[Result], str], content: Callable[[Result], Hashable]
) -> list[str]:
    """Each run's name. Where one name stands for several contents, the start of a hash is added to it."""
    contents = defaultdict(set)
    for run in runs:
        contents[name_of(run)].add(content(run))
    names = []
    for run in runs:
        suffix = f" [{cli.digest(content(run))[:6]}]" if len(contents[name_of(run)]) > 1 else ""
        names.append(name_of(run) + suffix)
    return names


def label(run: Result) -> str:
    """The corpus, the preset, and whatever departs from the preset."""
    config, hardware = run["config"], run["hardware"]
    departures = sorted(pairing.departures(run).items(), key=lambda pair: pair[0] != "tflops")  # the budget first
    flags = [f"--{key}={value}" for key, value in departures]
    flags += ["with the sizes of 0.2.0"] if pairing.has_fixed_sizes(run) else []
    about = f"{Path(config['data']).name} {run['paragraphs']:,}, {' '.join([config['preset'], *flags])}"
    return f"{about} ({hardware['device'].upper()} {hardware['dtype']})"


def content_of(run: Result) -> str:
    """What a label leaves out. Up to 0.3.0, `small` and `large` decayed the norms' gains."""
    return json.dumps([run["corpus_sha256"], run["config"].get("decay_gains", True)], sort_keys=True)


def group(found: Iterable[Result]) -> Groups:
    runs = sorted(found, key=lambda run: (run["config"]["preset"], run["paragraphs"], label(run)))
    labels = tell_apart(runs, label, content_of)
    members: dict[str, set[int]] = defaultdict(set)
    for name, example in dict(zip(labels, runs, strict=True)).items():
        flags = pairing.departures(example).items()
        for i, run in enumerate(runs):
            # A run also joins a setting whose flags only spell out what the preset gives its arm anyway.
            spelled_out = pairing.departures(run).items() <= flags <= pairing.setting(run).items()
            if labels[i] == name or (spelled_out and not pairing.differing(example, run)):
                members[name].add(i)
    groups = {}
    for name, own in members.items():
        if not any(own < other for other in members.values()):
            groups[name] = [runs[i] for i in sorted(own)]
    return groups


def name_arms(runs: list[Result]) -> None:
    """Two versions of an arm's file are two arms, and so is an arm with a dictionary from another source."""

    def name_of(run: Result) -> str:
        config = OLDER | run["config"]
        default = "" if config["language"] == "en" or config["dictionary"] else "simplemma"
        source = Path(config["source"] or default).name if run["dictionary_sha256"] else ""
        return run["arm"] + SOURCE + source if source else run["arm"]

    for run, name in zip(runs, tell_apart(runs, name_of, lambda run: run.get("arm_sha256")), strict=True):
        run["arm"] = name
    newer = [run for run in runs if "code_sha256" in run]
    for run in [run for run in runs if "code_sha256" not in run and any(replaces(new, run) for new in newer)]:
        run["arm"] = "{} [0.2.0]{}{}".format(*run["arm"].partition(SOURCE))


def replaces(new: Result, old: Result) -> bool:
    """Whether today's code makes another dictionary or other tokens of the same text than 0.2.0 did.

    A run with the sampled softmax is in another setting, and replaces none.
    """
    same_source = new["arm"].partition(SOURCE)[2] == old["arm"].partition(SOURCE)[2]
    if new["corpus_sha256"] != old["corpus_sha256"] or not same_source or new["config"].get("negatives"):
        return False
    same_forest = arms.row(new["config"]["arm"]).forest == arms.row(old["config"]["arm"]).forest
    same_size = (
        new["arm"] == old["arm"] and new["config"]["vocab"] == old["config"]["vocab"] and new["seed"] == old["seed"]
    )
    other_tokens = old.get("tokens_sha256", new["tokens_sha256"]) != new["tokens_sha256"]
    return (same_forest and not pairing.same_dictionary(new, old)) or (same_size and other_tokens)


def pairs_among(names: Collection[str]) -> list[tuple[str, str]]:
    """The contrasts that these arms allow. An arm that is not one of ours is set against the baseline."""
    contrasts = CONTRASTS + [(name, BASELINE) for name in map(without_source, names) if name not in ARMS]
    pairs = []
    for contrast in dict.fromkeys(contrasts):
        for pair in product(*([name for name in names if without_source(name) == arm] for arm in contrast)):
            if len({name.partition(SOURCE)[2] for name in pair} - {""}) <= 1:  # two sources would be two differences
                pairs.append((pair[0], pair[1]))
    return pairs


def without_source(name: str) -> str:
    return name.partition(SOURCE)[0]


def arms_of(runs: list[Result]) -> list[str]:
    order = {name: i for i, name in enumerate(ARMS)}
    return sorted({run["arm"] for run in runs}, key=lambda name: (order.get(without_source(name), len(order)), name))


# ---- Tables ----


def markdown(header: str, rows: Iterable[Sequence[str]]) -> list[str]:
    names = header.split(", ")
    return ["", *(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])]


def gap_rows(runs: list[Result]) -> list[list[str]]:
    rows = []
    for first, second in pairs_among(arms_of(runs)):
        if gap := claims.contrast(runs, first, second):
            rows.append([f"`{first}` - `{second}`{NOTES.get((first, second), '')}", str(gap), str(gap.n)])
    return rows


def setting_tables(name: str, runs: list[Result]) -> list[str]:
    rows = []
    for arm in arms_of(runs):
        own = list(pairing.by_seed(runs, arm).values())
        mean = {key: fmean(run[key] for run in own) for key in ("bits_per_char", "train_tokens", "steps", "flops")}
        sizes = f"{own[0]['parameters']['table']:,}", f"{mean['train_tokens']:,.0f}", f"{mean['steps']:,.0f}"
        rows.append([f"`{arm}`", f"{mean['bits_per_char']:.4f}", str(len(own)), *sizes, f"{mean['flops'] / 1e12:.1f}"])
    lines = ["", f"## {name}", *markdown("arm, bits/char, seeds, table parameters, tokens, steps, TFLOPs", rows)]
    gaps = gap_rows(runs)
    return lines + (markdown("difference, bits/char, seeds", gaps) if gaps else [])


def file_name(run: Result) -> str:
    return "-".join(re.findall(r"[\w.]+", label(run).replace(",", "").lower()))


def best_table(groups: Groups) -> list[str]:
    rows = []
    for name, found in claims.worths(groups, "best"):
        parameters = claims.times(found.parameters) if found.parameters else "no slope"
        rows.append(["`best`", str(found.slope), parameters, str(found.slope.n), name])
    header = "arm, the baseline's bits/char per doubling, x trunk parameters, seeds, setting"
    return ["", "## The gain as a larger trunk", *markdown(header, rows)] if rows else []


def audit_tables(found: Iterable[Result]) -> list[str]:
    lines = []
    try:
        for name, records in group(found).items():
            if table := published.table(records):
                lines += ["", f"## The audit: {name}", "", *table]
    except (ValueError, KeyError, TypeError) as error:
        raise cli.InputError(f"a record of the audit is damaged ({error!r}); restore or remove it") from error
    return lines


# ---- Plots ----


def is_plain(run: Result) -> bool:
    """Whether a run has its preset's values. The plan's Bibles and modern texts are too many for one plot."""
    code = run["config"].get("language")
    rows = [row for row in PLAN if row.folder and code in row.languages.split(",")]
    if any(runs_of([run], code, row) for row in rows):
        return False
    return pairing.departures(run).keys() <= {"negatives"}


def plot(groups: Groups, folder: Path) -> list[str]:
    """Draw what has two seeds or more, and return the lines that show it."""
    found = {}
    for pair in pairs_among(arms_of([run for runs in groups.values() for run in runs])):
        for name, gap in claims.contrasts(groups, *pair).items():
            if gap.n > 1:
                found[name, pair] = gap
    if not found:
        return []
    plain = {name for name, runs in groups.items() if all(map(is_plain, runs))}
    usual = {(name, pair): gap for (name, pair), gap in found.items() if name in plain}
    plots.differences(usual or found, folder / "differences.png")
    lines = ["", "![Differences between arms, paired by seed](differences.png)"]

    curves: dict[str, dict[int, Estimate]] = defaultdict(dict)
    for (name, (first, second)), gap in found.items():
        if (first, second) in GAINS:
            example = groups[name][0]
            method = name.partition(", ")[2].rpartition(" (")[0]
            curves[f"{first} - {second}, {Path(example['config']['data']).name}, {method}"][example["paragraphs"]] = gap
    if curves := {name: points for name, points in curves.items() if len(points) > 1}:
        plots.by_size(curves, folder / "gain.png")
        lines += ["", "![Differences between arms against the size of the corpus](gain.png)"]
    return lines


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    folder, page = Path(cfg.results or REAL), Path(cfg.out or REAL.parent / "docs" / "TABLES.md")

    stored = store.read(folder)
    audits = [record for place in (folder, folder / "runs") for record in store.read(place / "audit", store.as_json)]
    tried = store.read(folder / trials.FOLDER)
    runs = [with_tuned_values(run.result) for run in stored]
    cli.require(runs, f"{folder} has no results; experiments/sweep.py writes them")
    name_arms(runs)
    groups = group(runs)
    own, marker, _ = page.read_text(encoding="utf-8").partition(MARKER) if page.exists() else ("", MARKER, "")
    cli.require(marker, f"{page} lacks the line {MARKER}, so it is left alone")
    verdicts = markdown("claim, measure, the study, ours, seeds, setting, verdict", claims.rows(groups))
    tables = [line for name, runs in groups.items() for line in setting_tables(name, runs)]
    tables += audit_tables([record.result for record in audits])
    page.parent.mkdir(parents=True, exist_ok=True)
    lines = [own + MARKER]
    of_the_plan = ladder.tables(runs, folder / "seen-once.log") + budgets.tables(runs)
    of_the_plan += trials.tables([with_tuned_values(trial.result) for trial in tried])
    for title, header, rows in of_the_plan + answer.tables(runs, folder / "ppmd.log"):
        lines += ["", f"## {title}", *markdown(header, rows)] if rows else []
    lines += ["", "## The claims", *verdicts, *plot(groups, page.parent), *best_table(groups), *tables]
    cli.write_text(page, "".join(line + "\n" for line in lines))
    if not cfg.results and not cfg.out:
        plots.ladder(ladder.picture(runs), page.with_name("ladder.png"))
        store.gather(stored, folder, file_name)
        store.gather(audits, folder / "audit", file_name)
        store.gather(tried, folder / trials.FOLDER, trials.file_name)
    print(f"{page}: {sum(map(len, groups.values()))} runs in {len(groups)} settings")


if __name__ == "__main__":
    cli.run(main)
