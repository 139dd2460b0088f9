"""Score a dictionary by token against the lemmas and tags of a Universal Dependencies treebank.

python experiments/score_dictionary.py --treebank=en_ewt-ud-dev.conllu
python experiments/score_dictionary.py --treebank=fi_tdt-ud-dev.conllu --language=fi --source=voikko
"""

from collections.abc import Sequence
from pathlib import Path

from lexicon.morph import USUAL, Cases

from lexicon import cli
from lexicon.corpus import readers
from lexicon.flags import read_options
from lexicon.forest import english
from lexicon.forest.build import build_for, check_source
from lexicon.forest.format import BUNDLED, entry, load_forest
from lexicon.forest.wordlists import plain_lemma

treebank = ""  # a CoNLL-U file. Slots are scored only where its XPOS column has Penn tags
dictionary = ""  # by default dictionary/forest_v6.json
language = "en"  # or build one for this language from the treebank's sentences, without their lemmas
source = ""  # the analyser for that

SLOT = {tag: slot for tags in english.SLOTS.values() for tag, slot in tags.items()}


def score(path: Path, parent: dict[str, list[str]], penn: bool = True, cases: Cases = USUAL) -> dict[str, float]:
    """Over alphabetic tokens that are not proper nouns. A link is right if it leads to the token's lemma."""
    linked = right = inflected = found = slotted = 0
    for line in readers.read_lines(path):
        row = line.rstrip("\n").split("\t")
        if len(row) != 10 or not row[0].isdigit() or not row[1].isalpha() or row[3] == "PROPN":
            continue
        form, lemma, tag = entry(row[1], cases), entry(plain_lemma(row[2]), cases), row[4]
        slot, root = parent.get(form, (None, None))
        linked += root is not None
        right += root == lemma
        if form != lemma and (tag in SLOT or not penn):
            inflected += 1
            found += root == lemma
            slotted += root == lemma and slot == SLOT.get(tag)
    cli.require(linked and found, f"{path} has no inflected token that the dictionary links; check --language")
    scores = {"precision of the links": right / linked, "recall of inflected tokens": found / inflected}
    if penn:
        scores["right slot, of those recalled"] = slotted / found
        scores["right root and slot, of all inflected tokens"] = slotted / inflected
    return scores


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv)
    cli.require(cfg.treebank, "name a CoNLL-U file with --treebank")
    path, ours = Path(cfg.treebank), cfg.language == "en" and not cfg.source
    if cfg.dictionary or ours:
        forest = load_forest(cfg.dictionary or BUNDLED)
    else:
        source = check_source(cfg.language, cfg.source)
        forest = build_for(cfg.language, source, readers.read([path]))
    penn = ours and "language" not in forest
    for name, value in score(path, forest["parent"], penn, forest.get("cases", USUAL)).items():
        print(f"{value:.4f}  {name}")


if __name__ == "__main__":
    cli.run(main)
