"""The questions, and the runs that answer each. plan.py makes these runs, and report.py reads them."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple

from lexicon import presets
from lexicon.comparison import pairing
from lexicon.comparison.pairing import Result
from lexicon.run import arms
from lexicon.run.origins import origins_of
from lexicon.settings import Values

Place = tuple[str, str]  # a kind of device, and a precision. Only runs of one place are paired


class Language(NamedTuple):
    name: str
    folder: str
    paras: int
    source: str
    family: str = ""


class Row(NamedTuple):
    question: str
    languages: str
    arms: str
    seeds: int  # from 1 up
    tflops: float = 25
    paras: int = 0  # in place of the language's own
    folder: str = ""  # of another corpus, which has a folder for each language
    full_softmax: bool = False
    dtypes: tuple[str, ...] = ("fp32", "bf16")  # those that count. The arms of a seed share one
    tuned: bool = False  # whether each arm has its `tuned_flags`
    preset: str = "small"
    device: str = "cpu"  # or cuda; or auto, where a GPU's runs and a CPU's both count


def read_texts() -> dict[str, dict[str, dict[str, str]]]:
    """corpus -> language -> its line in texts.tsv, which also credits it."""
    texts: dict[str, dict[str, dict[str, str]]] = {}
    with open(Path(__file__).with_name("texts.tsv"), encoding="utf-8-sig", newline="") as file:
        for line in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            texts.setdefault(line["corpus"], {})[line["code"]] = line
    return texts


TEXTS = read_texts()
LANGUAGES = {  # about 7 million characters of each
    "fi": Language("Finnish", "languages/fi", 35000, "voikko", "Uralic"),
    "ru": Language("Russian", "languages/ru", 29000, "pymorphy3", "Slavic"),
    "de": Language("German", "languages/de", 20000, "simplemma", "Germanic"),
    "en": Language("English", "wiki", 10000, "", "Germanic"),
}
MORPHYNET = "morphynet/eng.derivational.v1.tsv.xz"  # the derivations of lex-v3
SOURCE = ":source="  # between an arm's name and the source of its dictionary
ANALYSED = "fi,et,tr,ru,pl,cs,sl,lv,de,en,nl,da,es,fr,it,pt,la,el,fa,hi,ml,ar,he,tl"  # the others have no analyser
LADDER = "bpe-trained,portable-best,portable-cuts,morph-best"
OF_THE_STUDY = "free,affine,shufroot,translate,linear,lex-v6,lex-v3"
DESIGN = "fi,tr,ru,de,en,ta,ar,ko,tl,yao"  # the only languages of parallel/ that shaped the portable tokenizer
VERSES = 6708  # in each training split of parallel/
MODERN = {"zu": 8316, "rw": 7133, "tn": 1726}  # the training paragraphs of each
FORTY = Row("testaments", ",".join(TEXTS["parallel"]), LADDER, 2, tflops=3, paras=VERSES, folder="parallel")
AT_SMALL = [
    FORTY,
    Row("morphology", "fi,ru,de,en", f"{LADDER},portable", 3, tuned=True),
    Row("claims", "en", OF_THE_STUDY, 3, full_softmax=True, dtypes=("fp32",), tuned=True),
]
UNDER_AUTO = FORTY._replace(tflops=25, preset="auto", device="auto")
FIRST_TWO = "bpe-trained,portable-best"
WITH_AN_ANALYSER = f"{FIRST_TWO},portable-morph,morph-best"
FAIR = UNDER_AUTO._replace(question="auto-fair", languages="fi,ru,ta,ko", arms=FIRST_TWO, seeds=0)  # see fairness.py
MODERN_TEXT = UNDER_AUTO._replace(question="auto-modern", arms=FIRST_TWO, tflops=50, folder="modern")
SEVEN_MILLION = UNDER_AUTO._replace(question="auto-morphology", languages="fi,ru,de,en", tflops=150, paras=0, folder="")
OF_AUTO = [
    FAIR,
    UNDER_AUTO._replace(question="auto-testaments", arms=WITH_AN_ANALYSER),
    *(MODERN_TEXT._replace(languages=code, paras=paras) for code, paras in MODERN.items()),
    MODERN_TEXT._replace(languages="isolezwe", tflops=200, paras=63634, folder="published"),
    SEVEN_MILLION._replace(arms=f"{WITH_AN_ANALYSER},portable-cuts"),  # cuts with no analyser are the control
    SEVEN_MILLION._replace(question="auto-claims", languages="en", arms="free,affine,shufroot", seeds=3, tflops=50),
    Row("auto-large", "en", FIRST_TWO, 2, tflops=20000, paras=160000, preset="auto", device="cuda", dtypes=("bf16",)),
]
PLAN = OF_AUTO + AT_SMALL


def rows_of(question: str, code: str) -> list[Row]:
    return [row for row in PLAN if row.question == question and code in row.languages.split(",")]


def corpus_of(row: Row, code: str) -> Language:
    """A row's text in one language."""
    if row.folder:
        line = TEXTS[row.folder][code]
        source = LANGUAGES[code].source if code in LANGUAGES else "simplemma" if code in ANALYSED.split(",") else ""
        return Language(line["language"], f"{row.folder}/{code}", row.paras, source, line["family"])
    return LANGUAGES[code]._replace(paras=row.paras or LANGUAGES[code].paras)


def arms_of(row: Row, code: str) -> list[str]:
    return [arm for arm in row.arms.split(",") if code in ANALYSED.split(",") or not arms.ARMS[arm].forest]


def named(arm: str, source: str) -> str:
    """As report.name_arms names it."""
    return arm + SOURCE + source if source and arms.ARMS[arm].forest else arm


def read_vocabularies() -> dict[tuple[str, str], int]:
    with open(Path(__file__).with_name("vocabularies.csv"), encoding="utf-8-sig", newline="") as file:
        return {(line["corpus"], line["arm"]): int(line["vocab"]) for line in csv.DictReader(file)}


VOCABULARIES = read_vocabularies()  # (corpus, arm) -> the best of its trials on the 7 million characters
TUNED_TEXTS = {(Path(text.folder).name, text.paras): code for code, text in LANGUAGES.items()}


def tuned_flags(code: str, arm: str) -> Values:
    """The values that trials chose for an arm at `small`, on one of LANGUAGES."""
    vocab = presets.SMALL["vocab"]
    for name in arms.kin(arm):
        vocab = VOCABULARIES.get((LANGUAGES[code].folder, name), vocab)
    return {"vocab": vocab, "weight_decay": 0.0, "repeat_decay": 0.013}


def with_tuned_values(run: Result) -> Result:
    """A copy of a result. If it is on a text of the plan, those values count as its arm's own, and not as flags."""
    config, tuned = run["config"], {}
    code = TUNED_TEXTS.get((name_of(config["data"]), run["paragraphs"]))
    if code and config["preset"] == "small" and config["arm"] in arms.ARMS:
        tuned = tuned_flags(code, config["arm"])
    chosen_by, departures = origins_of(config)
    for name in tuned:
        if chosen_by.get(name) != "text":
            chosen_by[name] = "arm" if config.get(name) == tuned[name] else "flag"
    departures = [name for name in departures if chosen_by.get(name) != "arm"]
    return run | {"config": config | {"chosen_by": chosen_by, "departures": departures}}


def place_of(run: Result) -> Place:
    return run["hardware"]["device"], run["hardware"]["dtype"]


@cache
def name_of(data: str) -> str:
    return Path(data).name


def runs_on_text(runs: list[Result], code: str, row: Row) -> list[Result]:
    """The runs with a row's text, preset and budget, in a place that counts."""
    language = corpus_of(row, code)
    name = Path(language.folder).name
    found = []
    for run in runs:
        config = run["config"]
        if (config["preset"], config.get("tflops")) == (row.preset, row.tflops) and name_of(config["data"]) == name:
            device, dtype = place_of(run)
            counts = row.device in (device, "auto") and dtype in row.dtypes
            if run["paragraphs"] == language.paras and counts and not pairing.has_fixed_sizes(run):
                found.append(run)
    return found


def runs_of(runs: list[Result], code: str, row: Row) -> list[Result]:
    """The runs of any arm in the setting of a row."""
    budget = {"tflops": row.tflops}  # which is no departure where it is the preset's own
    flags = budget | ({"negatives": 0} if row.full_softmax else {})
    return [run for run in runs_on_text(runs, code, row) if pairing.departures(run) | budget == flags]
