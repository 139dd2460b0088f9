"""The questions, and the runs that answer each. plan.py makes these runs; answer.py and ladder.py read them."""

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
    pairs: str = ""  # its minimal pairs
    family: str = ""


class Row(NamedTuple):
    question: str
    languages: str
    arms: str
    seeds: int  # from 1 up
    tflops: float = 25
    paras: int = 0  # in place of the language's own
    quarter: bool = False
    source: str = ""  # likewise
    folder: str = ""  # of another corpus, which has a folder for each language
    full_softmax: bool = False
    dtypes: tuple[str, ...] = ("fp32",)  # those that count. The arms of a seed share one; trials use the first
    tuned: str = ""  # a flag that each arm has at the best of these values; see trials.py
    values: tuple[float, ...] = ()
    trial_seed: int = 100  # if it is one of the row's seeds, the best trial is also that seed's run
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
    "fi": Language("Finnish", "languages/fi", 35000, "voikko", family="Uralic"),
    "ru": Language("Russian", "languages/ru", 29000, "pymorphy3", "grammar/rublimp", "Slavic"),
    "de": Language("German", "languages/de", 20000, "simplemma", "grammar/clams-de", "Germanic"),
    "en": Language("English", "wiki", 10000, "", "grammar/blimp", "Germanic"),
}
MORPHYNET = "morphynet/eng.derivational.v1.tsv.xz"  # the derivations of lex-v3
SOURCE = ":source="  # between an arm's name and the source of its dictionary
ANALYSED = "fi,et,tr,ru,pl,cs,sl,lv,de,en,nl,da,es,fr,it,pt,la,el,fa,hi,ml,ar,he,tl"  # the others have no analyser
BOTH = "bpe-trained,morph-best"
LADDER = "bpe-trained,portable-best,portable-cuts,morph-best"
DESIGN = "fi,tr,ru,de,en,ta,ar,ko,tl,yao"  # the only languages of parallel/ that shaped the portable tokenizer
VERSES, ALL_VERSES = 6708, 26977  # in each training split of parallel/, and of parallel-full/
MODERN = {"zu": 8316, "rw": 7133, "tn": 1726}  # the training paragraphs of each
WITH_FULL_SOFTMAX = [  # a rung's budget is in proportion to its text
    Row("languages", "fi,ru,de,en", "bpe-trained,best-nodict,morph,morph-best", 5),
    Row("grammar", "ru,de,en", BOTH, 3),
    Row("controls", "fi,ru,de,en", "morph-nodict", 3),
    Row("controls", "fi,ru", "morph-shuf,unigram,morfessor", 3),
    Row("controls", "fi,ru", "morph,morph-best", 3, source="simplemma"),
    Row("rungs", "fi", BOTH, 2, tflops=42, paras=57505),
    Row("rungs", "ru", BOTH, 2, tflops=46, paras=56517),
    Row("rungs", "en", BOTH, 2, tflops=100, paras=40000),
    Row("claims", "en", "free,affine,shufroot,translate,linear,lex-v6,lex-v3", 3),
]
FORTY = Row("testaments", ",".join(TEXTS["parallel"]), LADDER, 2, tflops=3, paras=VERSES, folder="parallel")
OF_THE_LADDER = [
    FORTY,
    FORTY._replace(question="compute", tflops=12),
    FORTY._replace(question="compute", tflops=25, languages="fi,tr,en,ta", arms="bpe-trained,portable-best"),
    Row("bibles", ",".join(TEXTS["parallel-full"]), LADDER, 2, paras=ALL_VERSES, folder="parallel-full"),
    *(Row("modern", code, LADDER, 3, tflops=12, paras=paras, folder="modern") for code, paras in MODERN.items()),
    Row("morphology", "fi,ru,de,en", f"{LADDER},portable", 3),
    Row("quarters", "fi,ru,en", LADDER, 3, tflops=6.25, quarter=True, tuned="vocab", values=(3500, 7000, 14000)),
]
UNDER_AUTO = FORTY._replace(tflops=25, preset="auto", device="auto", dtypes=("fp32", "bf16"))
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
PLAN = [
    *OF_AUTO,
    *(row._replace(full_softmax=True) for row in WITH_FULL_SOFTMAX),
    Row("portable", "fi,ru,de,en", "bpe-trained,portable-best", 3),
    Row("portable", "fi,ru", "portable-cuts", 3),
    Row("parallel", DESIGN, "bpe-trained,portable-best,portable-cuts", 3, tflops=3, paras=VERSES, folder="parallel"),
    *(row._replace(dtypes=("fp32", "bf16")) for row in OF_THE_LADDER),
    # This stays in fp32, since it is set against fp32 runs at 25 TFLOPs.
    Row("worth", "fi,ru", f"{BOTH},portable-best", 2, tflops=100, tuned="repeat_decay", values=(0.005, 0.013)),
    Row(
        "large",
        "en",
        "bpe-trained,portable-best",
        2,
        tflops=20000,
        paras=160000,
        preset="large",
        device="cuda",
        dtypes=("bf16",),
        tuned="repeat_decay",
        values=(0.0, 0.013, 0.05),
        trial_seed=1,
    ),
]


def rows_of(question: str, code: str) -> list[Row]:
    return [row for row in PLAN if row.question == question and code in row.languages.split(",")]


def corpus_of(row: Row, code: str) -> Language:
    """A row's text in one language."""
    if row.folder:
        line = TEXTS[row.folder][code]
        source = LANGUAGES[code].source if code in LANGUAGES else "simplemma" if code in ANALYSED.split(",") else ""
        return Language(line["language"], f"{row.folder}/{code}", row.paras, source, family=line["family"])
    language = LANGUAGES[code]
    return language._replace(paras=row.paras or language.paras, source=row.source or language.source)


def arms_of(row: Row, code: str) -> list[str]:
    return [arm for arm in row.arms.split(",") if code in ANALYSED.split(",") or not arms.ARMS[arm].forest]


def named(arm: str, source: str) -> str:
    """As report.name_arms names it."""
    return arm + SOURCE + source if source and arms.ARMS[arm].forest else arm


def read_vocabularies() -> dict[tuple[str, str], int]:
    with open(Path(__file__).with_name("vocabularies.csv"), encoding="utf-8-sig", newline="") as file:
        return {(line["corpus"], line["arm"]): int(line["vocab"]) for line in csv.DictReader(file)}


VOCABULARIES = read_vocabularies()  # (corpus, arm) -> the best of its trials on the 7 million characters


def tuned_flags(row: Row, code: str, arm: str) -> Values:
    """The values that trials chose for an arm on a row's text. Any other text leaves them to the rule."""
    if row.folder or row.quarter or row.preset != "small":
        return {}
    vocab = presets.SMALL["vocab"]
    for name in arms.kin(arm):
        vocab = VOCABULARIES.get((LANGUAGES[code].folder, name), vocab)
    return {"vocab": vocab, "weight_decay": 0.0, "repeat_decay": 0.013}


def with_tuned_values(run: Result) -> Result:
    """A copy of a result. If it is on a text of the plan, those values count as its arm's own, and not as flags."""
    config, tuned = run["config"], {}
    text = Path(config["data"]).name, run["paragraphs"]
    if config["preset"] == "small" and config["arm"] in arms.ARMS and text in TUNED_TEXTS:
        tuned = tuned_flags(*TUNED_TEXTS[text], config["arm"])
    chosen_by, departures = origins_of(config)
    for name in tuned:
        if chosen_by.get(name) != "text":
            chosen_by[name] = "arm" if config.get(name) == tuned[name] else "flag"
    departures = [name for name in departures if chosen_by.get(name) != "arm"]
    return run | {"config": config | {"chosen_by": chosen_by, "departures": departures}}


TUNED_TEXTS = {  # (the folder's name, its paragraphs) -> a row and a language that have that text
    (Path(LANGUAGES[code].folder).name, corpus_of(row, code).paras): (row, code)
    for row in WITH_FULL_SOFTMAX
    for code in row.languages.split(",")
}


def place_of(run: Result) -> Place:
    return run["hardware"]["device"], run["hardware"]["dtype"]


@cache
def name_of(data: str) -> str:
    return Path(data).name


def runs_on_text(runs: list[Result], code: str, row: Row) -> list[Result]:
    """The runs with a row's text, preset and budget, in a place that counts."""
    language = corpus_of(row, code)
    name = Path(language.folder).name + ("-quarter" if row.quarter else "")
    found = []
    for run in runs:
        config = run["config"]
        if (config["preset"], config.get("tflops")) == (row.preset, row.tflops) and name_of(config["data"]) == name:
            device, dtype = place_of(run)
            same_text = row.quarter or run["paragraphs"] == language.paras
            counts = row.device in (device, "auto") and dtype in row.dtypes
            if same_text and counts and not pairing.has_fixed_sizes(run):
                found.append(run)
    return found


def runs_of(runs: list[Result], code: str, row: Row | None = None) -> list[Result]:
    """The runs of any arm in the setting of a row. By default that is the language's main one."""
    row = row or rows_of("languages", code)[0]
    free = dict.fromkeys(["tflops", row.tuned])  # the flags that may depart from the preset
    flags = free | ({"negatives": 0} if row.full_softmax else {})
    return [run for run in runs_on_text(runs, code, row) if pairing.departures(run) | free == flags]
