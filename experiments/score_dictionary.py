"""Score a dictionary by token against the lemmas and tags of a Universal Dependencies treebank.

python experiments/score_dictionary.py --treebank=en_ewt-ud-dev.conllu
"""

import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import build_dictionary
import cli
import forests

treebank = ""  # a CoNLL-U file with Penn tags in its XPOS column
dictionary = ""  # by default dictionary/forest_v6.json

SLOT = {tag: slot for tags in build_dictionary.SLOTS.values() for tag, slot in tags.items()}


def score(path: Path, parent: dict[str, list[str]]) -> dict[str, float]:
    """Over alphabetic tokens that are not proper nouns. A link is right if it leads to the token's lemma."""
    linked = right = inflected = found = slotted = 0
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        row = line.split("\t")
        if len(row) != 10 or not row[0].isdigit() or not row[1].isalpha() or row[3] == "PROPN":
            continue
        form, lemma, tag = row[1].lower(), row[2].lower(), row[4]
        slot, root = parent.get(form, (None, None))
        linked += root is not None
        right += root == lemma
        if tag in SLOT and form != lemma:
            inflected += 1
            found += root == lemma
            slotted += root == lemma and slot == SLOT[tag]
    cli.require(linked and found, f"{path} has no inflected token that the dictionary links; is it English CoNLL-U?")
    return {
        "precision of the links": right / linked,
        "recall of inflected tokens": found / inflected,
        "right slot, of those recalled": slotted / found,
        "right root and slot, of all inflected tokens": slotted / inflected,
    }


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    cli.require(cfg.treebank, "name a CoNLL-U file with --treebank")
    forest = forests.load(cfg.dictionary or forests.BUNDLED)
    for name, value in score(Path(cfg.treebank), forest["parent"]).items():
        print(f"{value:.4f}  {name}")


if __name__ == "__main__":
    cli.run(main)
