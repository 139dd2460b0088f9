"""The runs that answer where morphology helps, with their seeds. This makes those that real/ lacks.

    python experiments/plan.py --corpora=PATH --questions=languages --jobs=2

PATH holds wiki/ and languages/de, fi and ru. Every run is at the `small` preset, with its arm's tuned values.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import sweep

import cli
import corpus

corpora = ""  # the folder of the four corpora
questions = "languages,controls,rungs,worth,claims"  # with commas between
languages = "fi,ru,de,en"  # with commas between
jobs = 1  # runs at once
out = ""  # the folder for each finished run's log and result; by default real/runs/
runs = "runs"  # the folder for the runs' own folders, and for the quarters of the corpora


class Language(NamedTuple):
    folder: str
    paras: int  # about 7 million characters
    source: str


class Row(NamedTuple):
    question: str
    languages: str
    arms: str
    seeds: int  # from 1 up. Seed 100 does the tuning
    tflops: float = 25
    paras: int = 0  # in place of the language's own
    quarter: bool = False
    source: str = ""  # likewise


LANGUAGES = {
    "fi": Language("languages/fi", 35000, "voikko"),
    "ru": Language("languages/ru", 29000, "pymorphy3"),
    "de": Language("languages/de", 20000, ""),
    "en": Language("wiki", 10000, ""),
}
BOTH = "bpe-trained,morph-best"
PLAN = [  # a rung's budget is in proportion to its text
    Row("languages", "fi,ru,de,en", "bpe-trained,best-nodict,morph,morph-best", 5),
    Row("controls", "fi,ru,de,en", "morph-nodict", 3),
    Row("controls", "fi,ru", "morph-shuf,unigram,morfessor", 3),
    Row("controls", "fi,ru", "morph,morph-best", 3, source="simplemma"),
    Row("rungs", "fi,ru,en", BOTH, 3, tflops=6.25, quarter=True),
    Row("rungs", "fi", BOTH, 2, tflops=42, paras=57505),
    Row("rungs", "ru", BOTH, 2, tflops=46, paras=56517),
    Row("rungs", "en", BOTH, 2, tflops=100, paras=40000),
    Row("worth", "fi,ru", "bpe-trained", 2, tflops=50),
    Row("worth", "fi,ru", "bpe-trained", 2, tflops=100),
    Row("claims", "en", "free,affine,shufroot,translate,linear,lex-v6,lex-v3", 3),
]
RUN = 50  # paragraphs that stay together in a quarter, so that the model has context to learn from


def write_quarter(data: Path, paras: int, folder: Path) -> int:
    """Every fourth run of paragraphs, since the files are in order of author. Returns how many that is."""
    splits = corpus.load(str(data), paras)
    texts = {name: list(text) for name, text in splits.items()}
    texts["train"] = [paragraph for i, paragraph in enumerate(texts["train"]) if i // RUN % 4 == 0]
    folder.mkdir(parents=True, exist_ok=True)
    for name, paragraphs in texts.items():
        cli.write_text(folder / f"{name}.txt", "".join(paragraph + "\n" for paragraph in paragraphs))
    return len(texts["train"])


def sweeps(cfg: cli.Config) -> Iterator[list[str]]:
    """The flags of each sweep."""
    for row in PLAN:
        for code in row.languages.split(","):
            if row.question not in cfg.questions.split(",") or code not in cfg.languages.split(","):
                continue
            language = LANGUAGES[code]
            data, paras = Path(cfg.corpora, language.folder), row.paras or language.paras
            if row.quarter:
                whole, data = data, Path(cfg.runs, f"{data.name}-quarter")
                paras = write_quarter(whole, paras, data)
            flags = [f"--data={data}", f"--paras={paras}", f"--language={code}"]
            flags += [f"--source={row.source or language.source}", "--preset=small", f"--tflops={row.tflops}"]
            yield [*flags, f"--arms={row.arms}", "--first_seed=1", f"--seeds={row.seeds}"]


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    cli.require(cfg.corpora, "name the folder of the corpora with --corpora=PATH")
    for flag, known in ("questions", questions), ("languages", languages):
        cli.require(set(vars(cfg)[flag].split(",")) <= set(known.split(",")), f"--{flag} takes some of {known}")
    for flags in sweeps(cfg):
        sweep.main([*flags, f"--jobs={cfg.jobs}", f"--out={cfg.out}", f"--runs={cfg.runs}"])


if __name__ == "__main__":
    cli.run(main)
