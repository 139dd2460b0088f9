"""Other people's lists of forms and lemmas: the files of UniMorph, MorphyNet and CoNLL-U."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import regex

from lexicon import cli, readers
from lexicon.forests import entry
from lexicon.morph import WORD


class Reading(NamedTuple):
    """One way to read a form. The slot is "" where the source gives no features."""

    lemma: str
    slot: str
    weight: float = 1.0


Readings = dict[str, list[Reading]]  # by the form's entry
STRESS = regex.compile(r"(?<=\p{Cyrillic})[\u0300\u0301]|[\u02c8\u02cc]")  # which dictionaries mark, and texts do not
LAYOUTS = "the 3 columns of UniMorph, the 4 or 6 of MorphyNet, or the 10 of CoNLL-U, with tabs between"


class Edge(NamedTuple):
    """A row of MorphyNet's derivations."""

    source: str
    target: str
    source_pos: str
    target_pos: str
    slot: str


def read_cells(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each row's place, for a message, and its cells."""
    readers.refuse_pointer(path)
    for number, line in enumerate(readers.read_lines(path), 1):
        if line.strip() and not line.startswith("#"):
            yield f"{path}, line {number}", [cell.strip() for cell in line.strip().split("\t")]


def edge_of(cells: list[str]) -> Edge | None:
    if cells[5:] not in (["prefix"], ["suffix"]):
        return None
    source, target, source_pos, target_pos, affix, side = cells
    return Edge(source, target, source_pos, target_pos, f"{side[:3]}.{affix.lower()}")


def read_morphynet(path: Path) -> list[Edge]:
    edges = []
    for place, cells in read_cells(path):
        if not (edge := edge_of(cells)):
            expected = "source, target, their parts of speech, affix, and prefix or suffix, with tabs between"
            raise cli.InputError(f"{place}: expected {expected}")
        edges.append(edge)
    cli.require(edges, f"{path} is empty; give --morphynet MorphyNet's eng.derivational.v1.tsv")
    return edges


def read_row(cells: list[str]) -> tuple[str, str, str] | None:
    """(form, lemma, slot), or None if the cells have no known layout."""
    if len(cells) == 10:  # CoNLL-U. A compound's lemma may have marks between its parts
        slot = "" if cells[5] == "_" else f"{cells[3]}.{cells[5]}".lower()
        whole_word = cells[0].isdigit()
        return cells[1] if whole_word else "", cells[2].replace("#", ""), slot
    if edge := edge_of(cells):
        return edge.target, edge.source, edge.slot
    if len(cells) in (3, 4):  # UniMorph, or MorphyNet's inflections
        return cells[1], cells[0], regex.sub("[;|]", ".", cells[2].lower())
    return None


def read_rows(path: Path) -> Iterator[tuple[str, str, str]]:
    """The rows whose form and lemma are each one word, as entries."""
    is_word = regex.compile(WORD).fullmatch
    for place, cells in read_cells(path):
        if not (row := read_row(cells)):
            raise cli.InputError(f"{place}: expected {LAYOUTS}")
        form, lemma = STRESS.sub("", entry(row[0])), STRESS.sub("", entry(row[1]))
        if is_word(form) and is_word(lemma):
            yield form, lemma, row[2]


def read_source(path: Path) -> Readings:
    found: Readings = defaultdict(list)
    strings: dict[str, str] = {}  # each lemma and slot is held once
    for form, lemma, slot in read_rows(path):
        found[form].append(Reading(strings.setdefault(lemma, lemma), strings.setdefault(slot, slot)))
    cli.require(found, f"{path} has no row with a form and a lemma of one word each; expected {LAYOUTS}")
    lemmas = {reading.lemma for readings in found.values() for reading in readings}
    swapped = len(lemmas) > 1.5 * len(found) + 10
    cli.require(not swapped, f"{path} has far more lemmas than forms; its columns must be lemma, form, features")
    return found
