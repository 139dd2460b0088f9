"""Make the runs of questions.py that real/ lacks.

    python experiments/plan.py --corpora=PATH --questions=languages --jobs=2

PATH holds the folders that questions.py names. Every run is at the `small` preset, with its arm's tuned values.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import sweep
from questions import DTYPE, MORPHYNET, PLAN, corpus_of

from lexicon import cli, corpus, english, forests, wordlists
from lexicon.arms import ARMS

corpora = ""  # the folder of the corpora, the minimal pairs and MorphyNet
questions = "languages,grammar,controls,rungs,worth,claims,portable,parallel"  # with commas between
languages = "fi,ru,de,en,tr,ta,ar,ko,tl,yao"  # with commas between
jobs = 1  # runs at once
out = ""  # the folder for each finished run's log and result; by default real/runs/
runs = "runs"  # the folder for the runs' own folders, and for the quarters of the corpora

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


def write_forest_v3(morphynet: Path) -> None:
    """Build forest v3 from this copy of MorphyNet, and refuse to go on if a different v3 is already there.

    The stored runs used this copy. The download gives another forest, whose runs cannot be paired with them.
    """
    built = english.add_derivation(forests.load(), wordlists.read_morphynet(morphynet))
    path = forests.destination("v3")
    if not path.exists():
        forests.save(built, path)
    cli.require(forests.load(path)["parent"] == built["parent"], f"{path} was not built from {morphynet}; move it away")


def sweeps(cfg: cli.Config) -> Iterator[list[str]]:
    """The flags of each sweep."""
    for row in PLAN:
        for code in row.languages.split(","):
            if row.question not in cfg.questions.split(",") or code not in cfg.languages.split(","):
                continue
            language = corpus_of(row, code)
            data, paras = Path(cfg.corpora, language.folder), language.paras
            if row.quarter:
                whole, data = data, Path(cfg.runs, f"{data.name}-quarter")
                paras = write_quarter(whole, paras, data)
            if any(ARMS[arm].forest == "v3" for arm in row.arms.split(",")):
                write_forest_v3(Path(cfg.corpora, MORPHYNET))
            flags = [f"--data={data}", f"--paras={paras}", f"--language={code}"]
            flags += [f"--source={language.source}", "--preset=small", f"--tflops={row.tflops}"]
            flags += ["--negatives=0"] if row.full_softmax else []
            if row.question == "grammar":
                flags.append(f"--pairs={Path(cfg.corpora, language.pairs)}")
            yield [*flags, f"--dtype={DTYPE}", f"--arms={row.arms}", "--first_seed=1", f"--seeds={row.seeds}"]


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    cli.require(cfg.corpora, "name the folder of the corpora with --corpora=PATH")
    for flag, known in ("questions", questions), ("languages", languages):
        cli.require(set(vars(cfg)[flag].split(",")) <= set(known.split(",")), f"--{flag} takes some of {known}")
    planned = list(sweeps(cfg))  # writes the quarters and the forest now, so that an error comes before any training
    for flags in planned:
        sweep.main([*flags, f"--jobs={cfg.jobs}", f"--out={cfg.out}", f"--runs={cfg.runs}"])


if __name__ == "__main__":
    cli.run(main)
