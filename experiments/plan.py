"""Make the runs of questions.py that real/ lacks.

    python experiments/plan.py --corpora=PATH --questions=auto-testaments --jobs=2

PATH holds the folders that questions.py names. The question `auto-large` needs a GPU, and the others whose names begin
with `auto` use one if there is one. Each question goes through all its languages on one seed before the next, so a part
of the plan is already an answer.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

import fairness
import report
import store
import sweep
from questions import (
    FAIR,
    MORPHYNET,
    PLAN,
    Place,
    Row,
    arms_of,
    corpus_of,
    named,
    place_of,
    runs_of,
    tuned_flags,
    with_tuned_values,
)

from lexicon import cli, hardware
from lexicon.comparison import tuning
from lexicon.comparison.pairing import Result
from lexicon.flags import Options, read_options
from lexicon.forest import english, wordlists
from lexicon.forest.format import destination, load_forest, save_forest
from lexicon.run.arms import ARMS

corpora = ""  # the folder of the corpora and MorphyNet
questions = ""  # some of those in questions.py, with commas between; by default all that this machine can run
languages = ""  # likewise; by default all
jobs = 1  # runs at once
out = ""  # the folder for each finished run's log and result; by default real/runs/
runs = "runs"  # the folder for the runs' own folders


def write_forest_v3(morphynet: Path) -> None:
    """Build forest v3 from this copy of MorphyNet, and refuse to go on if a different v3 is already there.

    The stored runs used this copy. The download gives another forest, whose runs cannot be paired with them.
    """
    built = english.add_derivation(load_forest(), wordlists.read_morphynet(morphynet))
    path = destination("v3")
    if not path.exists():
        save_forest(built, path)
    cli.require(load_forest(path)["parent"] == built["parent"], f"{path} was not built from {morphynet}; move it away")


class Missing(NamedTuple):
    row: Row
    code: str
    seed: int
    place: Place
    arms: list[str]


def places_here() -> list[Place]:
    """Those that this machine has, from the fastest."""
    places = []
    for kind in ("cuda", "cpu") if hardware.count_gpus() else ("cpu",):
        if hardware.has_bf16(hardware.pick_device(kind)):
            places.append((kind, "bf16"))
        places.append((kind, "fp32"))
    return places


def places_for(row: Row, here: list[Place]) -> list[Place]:
    """Where this machine would make a row's runs. If it may use a GPU, it does not also use the CPU."""
    kind = here[0][0] if row.device == "auto" else row.device
    return [(device, dtype) for device, dtype in here if device == kind and dtype in row.dtypes]


def missing(row: Row, codes: list[str], stored: list[Result], here: list[Place]) -> Iterator[Missing]:
    """What a row lacks, going by the results alone. A seed goes on in its place, if this machine has that."""
    of_text = {code: runs_of(stored, code, row) for code in codes}
    for seed in range(1, row.seeds + 1):
        for code, of_language in of_text.items():
            done = [run for run in of_language if run["seed"] == seed]
            source, lacks = corpus_of(row, code).source, {}
            for place in {*places_for(row, here), *map(place_of, done)}:
                has = {run["arm"] for run in done if place_of(run) == place}
                lacks[place] = [arm for arm in arms_of(row, code) if named(arm, source) not in has]
            if all(lacks.values()):
                place = min(places_for(row, here), key=lambda place: len(lacks[place]))
                yield Missing(row, code, seed, place, lacks[place])


def sweeps_of(gap: Missing) -> list[Missing]:
    """A sweep gives a flag to all its arms, so arms with tuned values are swept apart."""
    return [gap._replace(arms=[arm]) for arm in gap.arms] if gap.row.tuned else [gap]


def flags_of(wanted: Missing, cfg: Options) -> list[str]:
    """Those of its sweep."""
    row, language, (device, dtype) = wanted.row, corpus_of(wanted.row, wanted.code), wanted.place
    flags = [f"--data={Path(cfg.corpora, language.folder)}", f"--paras={language.paras}"]
    flags += [f"--language={wanted.code}", f"--source={language.source}"]
    flags += [f"--preset={row.preset}", f"--tflops={row.tflops}", f"--device={device}", f"--dtype={dtype}"]
    flags += [f"--spend={row.tflops}"] if row.preset != "auto" else []  # even if that is more than the text can use
    flags += ["--negatives=0"] if row.full_softmax else []
    if row.tuned:
        flags += [f"--{name}={value}" for name, value in tuned_flags(wanted.code, wanted.arms[0]).items()]
    flags += [f"--jobs={cfg.jobs}", f"--runs={cfg.runs}"]
    return [*flags, f"--arms={','.join(wanted.arms)}", f"--first_seed={wanted.seed}", "--seeds=1"]


def results_in(folder: Path) -> list[Result]:
    return [with_tuned_values(run.result) for run in store.read(folder)]


def check_fairness(codes: list[str], cfg: Options, folder: Path) -> None:
    """Walk both arms to the end on each text that lacks that. All the walks take their next steps together."""
    place, asked = places_for(FAIR, places_here())[0], []
    while True:
        tried, sweeps = results_in(folder), []
        unfinished = [code for code in codes if not fairness.both_ended(tried, code)]
        for code, arm in product(unfinished, FAIR.arms.split(",")):
            flags = flags_of(Missing(FAIR, code, tuning.TUNING_SEED, place, [arm]), cfg)
            for point in fairness.walk(tried, code, arm, place).lacks:
                sweeps.append([*flags, *tuning.as_flags(point), f"--out={folder}"])
                cli.require(sweeps[-1] not in asked, f"the trial {point} of {arm} is not among the results in {folder}")
        if not sweeps:
            return
        sweep.together(sweeps)
        asked += sweeps


def make(gaps: Iterable[Missing], cfg: Options) -> None:
    """Train what is missing, one seed at a time."""
    for _, of_seed in groupby(gaps, lambda gap: gap.seed):
        sweep.together([[*flags_of(part, cfg), f"--out={cfg.out}"] for gap in of_seed for part in sweeps_of(gap)])


def require_fair(tried: list[Result]) -> None:
    lead = fairness.lead(tried) or 0
    cause = f"tuning saves the baseline {lead:.1%} more than it saves {fairness.OURS}"
    cli.require(lead <= fairness.MOST_LEAD, f"{cause}; mend lexicon/auto.py, and remove the runs of the old rule")


def chosen(flag: str, given: str, known: list[str]) -> list[str]:
    names = given.split(",") if given else known
    cli.require(set(names) <= set(known), f"--{flag} takes some of {','.join(dict.fromkeys(known))}")
    return names


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv)
    cli.require(cfg.corpora, "name the folder of the corpora with --corpora=PATH")
    asked = chosen("questions", cfg.questions, [row.question for row in PLAN])
    if not hardware.count_gpus():
        on_gpu = [row.question for row in PLAN if row.device == "cuda"]
        for question in cfg.questions.split(","):
            cli.require(question not in on_gpu, f"--questions={question} needs a GPU")
        asked = [question for question in asked if question not in on_gpu]
    codes = chosen("languages", cfg.languages, [code for row in PLAN for code in row.languages.split(",")])
    folder = Path(cfg.out or store.REAL)
    stored = results_in(folder)
    report.name_arms(stored)
    here, work = places_here(), []  # the missing runs of each row
    for row in PLAN:
        if row.question in asked:
            its_codes = [code for code in row.languages.split(",") if code in codes]
            work.append(list(missing(row, its_codes, stored, here)))
    names = [arm for wanted in work for gap in wanted for arm in gap.arms]
    print(f"{len(names)} runs are missing")
    if any(ARMS[arm].forest == "v3" for arm in names):
        write_forest_v3(Path(cfg.corpora, MORPHYNET))  # before any run, since it may refuse

    if FAIR.question in asked:
        check_fairness([code for code in FAIR.languages.split(",") if code in codes], cfg, folder / fairness.FOLDER)
    if any(gap.row.preset == "auto" for wanted in work for gap in wanted):
        require_fair(results_in(folder / fairness.FOLDER))
    for wanted in work:
        make(wanted, cfg)


if __name__ == "__main__":
    cli.run(main)
