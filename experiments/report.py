"""Turn the results in real/ into the tables and the plot of docs/study/TABLES.md, and the tables of AUTO.md.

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

import auto_tables
import claims
import fairness
import ladder
import plots
import published
import store
from claims import BASELINE, Groups
from questions import SOURCE, with_tuned_values
from store import REAL

from lexicon import cli
from lexicon.comparison import pairing
from lexicon.comparison.pairing import Result
from lexicon.files import digest_of, write_text
from lexicon.flags import read_options
from lexicon.run import arms
from lexicon.run.arms import ARMS
from lexicon.settings import OLDER

results = ""  # the folder of results, each of whose settings then gets a table; by default real/, with no such tables
out = ""  # the page to write; by default docs/study/TABLES.md

AUTO = REAL.parent / "docs/study/AUTO.md"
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
        suffix = f" [{digest_of(content(run))[:6]}]" if len(contents[name_of(run)]) > 1 else ""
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
    for name, indices in members.items():
        if not any(indices < other for other in members.values()):
            groups[name] = [runs[i] for i in sorted(indices)]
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
        of_arm = list(pairing.by_seed(runs, arm).values())
        mean = {key: fmean(run[key] for run in of_arm) for key in ("bits_per_char", "train_tokens", "steps", "flops")}
        sizes = f"{of_arm[0]['parameters']['table']:,}", f"{mean['train_tokens']:,.0f}", f"{mean['steps']:,.0f}"
        rows.append(
            [f"`{arm}`", f"{mean['bits_per_char']:.4f}", str(len(of_arm)), *sizes, f"{mean['flops'] / 1e12:.1f}"]
        )
    lines = ["", f"## {name}", *markdown("arm, bits/char, seeds, table parameters, tokens, steps, TFLOPs", rows)]
    gaps = gap_rows(runs)
    return lines + (markdown("difference, bits/char, seeds", gaps) if gaps else [])


def file_name(run: Result) -> str:
    return "-".join(re.findall(r"[\w.]+", label(run).replace(",", "").lower()))


def audit_tables(found: Iterable[Result]) -> list[str]:
    lines = []
    try:
        for name, records in group(found).items():
            if table := published.table(records):
                lines += ["", f"## The audit: {name}", "", *table]
    except (ValueError, KeyError, TypeError) as error:
        raise cli.InputError(f"a record of the audit is damaged ({error!r}); restore or remove it") from error
    return lines


def page_of_auto(runs: list[Result]) -> str:
    page = AUTO.read_text(encoding="utf-8")
    for header, rows in auto_tables.tables(REAL / "auto", runs).items():
        page = auto_tables.with_table(page, markdown(header, rows)[1:])
    return page


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv)
    folder, page = Path(cfg.results or REAL), Path(cfg.out or REAL.parent / "docs/study/TABLES.md")

    stored = store.read(folder)
    audits = [record for place in (folder, folder / "runs") for record in store.read(place / "audit", store.as_json)]
    tried = store.read(folder / fairness.FOLDER)
    runs = [with_tuned_values(run.result) for run in stored]
    cli.require(runs, f"{folder} has no results; experiments/sweep.py writes them")
    name_arms(runs)
    groups = group(runs)
    preamble, marker, _ = page.read_text(encoding="utf-8").partition(MARKER) if page.exists() else ("", MARKER, "")
    cli.require(marker, f"{page} lacks the line {MARKER}, so it is left alone")
    verdicts = markdown("claim, measure, the study, ours, seeds, setting, verdict", claims.rows(groups))
    tables = [line for name, members in groups.items() for line in setting_tables(name, members)] if cfg.results else []
    tables += audit_tables([record.result for record in audits])
    page.parent.mkdir(parents=True, exist_ok=True)
    lines = [preamble + MARKER]
    of_trials = [with_tuned_values(trial.result) for trial in tried]
    for title, header, rows in ladder.tables(runs, folder / "seen-once.log") + fairness.tables(of_trials):
        lines += ["", f"## {title}", *markdown(header, rows)] if rows else []
    lines += ["", "## The claims", *verdicts, *tables]
    write_text(page, "".join(line + "\n" for line in lines))
    if not cfg.results and not cfg.out:
        write_text(AUTO, page_of_auto(runs))
        plots.ladder(ladder.picture(runs), page.with_name("ladder.png"))
        store.gather(stored, folder, file_name)
        store.gather(audits, folder / "audit", file_name)
        store.gather(tried, folder / fairness.FOLDER, fairness.file_name)
    print(f"{page}: {sum(map(len, groups.values()))} runs in {len(groups)} settings")


if __name__ == "__main__":
    cli.run(main)
