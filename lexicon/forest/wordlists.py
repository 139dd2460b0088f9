"""Other people's lists of forms and lemmas: the files of UniMorph, MorphyNet and CoNLL-U."""

import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import regex

from lexicon import cli
from lexicon.corpus import readers
from lexicon.forest.format import Spelling


class Reading(NamedTuple):
    """One way to read a form. The slot is "" where the source gives no features."""

    lemma: str
    slot: str
    weight: float = 1.0


Row = tuple[str, str, str]  # form, lemma, slot
Readings = dict[str, list[Reading]]  # by the form's entry
STRESS = regex.compile(r"(?<=\p{Cyrillic})[\u0300\u0301]|[\u02c8\u02cc]")  # which dictionaries mark, and texts do not
ACCENTS = regex.compile(r"[\u0300-\u0304\u030f\u0311\u0323]")  # on other letters, these may be stress or spelling
LONG_SENTENCE = 12  # characters; a shorter one may stand in any text by chance
LAYOUTS = "the 3 or 4 columns of UniMorph, the 4 or 6 of MorphyNet, or the 10 of CoNLL-U, with tabs between"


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


def plain_lemma(written: str) -> str:
    """A treebank's lemma without the marks between a compound's parts, and without the endings that follow a `+`."""
    return regex.sub("[#_=|]", "", written).partition("+")[0]


def read_row(cells: list[str]) -> Row | None:
    """None if the cells have no known layout."""
    if len(cells) == 10:  # CoNLL-U
        slot = "" if cells[5] == "_" else f"{cells[3]}.{cells[5]}".lower()
        whole_word = cells[0].isdigit()
        return cells[1] if whole_word else "", plain_lemma(cells[2]), slot
    if edge := edge_of(cells):
        return edge.target, edge.source, edge.slot
    if len(cells) == 4 and regex.fullmatch(r"[\w.]*:[\w.]*", cells[2]):  # UniMorph's derivations, such as N:ADJ
        source, target, _, affix = (cell.lower() for cell in cells)
        before = not affix.startswith("-") and (affix.endswith("-") or not target.endswith(affix))
        return cells[1], source, f"{'pre' if before else 'suf'}.{affix.strip('-')}"
    if len(cells) in (3, 4):  # UniMorph, or MorphyNet's inflections
        return cells[1], cells[0], regex.sub("[;|]", ".", cells[2].lower())
    return None


def sentences_of(path: Path) -> Iterator[tuple[str, list[tuple[str, list[str]]]]]:
    """A treebank's sentences, without their spaces, each with its rows. In another file each row stands alone."""
    text, rows, covered = "", list[tuple[str, list[str]]](), 0
    for place, cells in read_cells(path):
        if len(cells) != 10:
            yield "", [(place, cells)]
            continue
        first, _, last = cells[0].partition("-")  # 3-4 is one written word, which rows 3 and 4 then analyse
        if first == "1" and rows and not rows[-1][1][0].startswith("1-"):
            yield text, rows
            text, rows, covered = "", [], 0
        rows.append((place, cells))
        if first.isdecimal() and int(first) > covered:
            text, covered = text + "".join(cells[1].split()), int(last if last.isdecimal() else first)
    yield text, rows


def read_rows(path: Path, spelling: Spelling, held_out: Iterable[str]) -> Iterator[Row]:
    """The rows whose form and lemma are each one word, as entries. A held-out sentence would give its words away."""
    is_word, is_held_out = regex.compile(spelling.pattern).fullmatch, finder_of(held_out)
    for sentence, rows in sentences_of(path):
        for place, cells in [] if sentence and is_held_out(sentence) else rows:
            if not (row := read_row(cells)):
                raise cli.InputError(f"{place}: expected {LAYOUTS}")
            form, lemma = STRESS.sub("", spelling.entry(row[0])), STRESS.sub("", spelling.entry(row[1]))
            if is_word(form) and is_word(lemma):
                yield form, lemma, row[2]


def finder_of(paragraphs: Iterable[str]) -> Callable[[str], bool]:
    """Whether a sentence, without its spaces, is one of these paragraphs, or is a long one that stands inside one."""
    whole = {"".join(paragraph.split()) for paragraph in paragraphs}
    joined = "\n".join(whole)
    return lambda sentence: sentence in whole or (len(sentence) >= LONG_SENTENCE and sentence in joined)


def without_stress(rows: list[Row], words: Collection[str]) -> list[Row]:
    """Drop the accents that the text's `words` lack.

    An accented letter marks stress if the text has more of the rows' words without its accent than with it. Once the
    rows are known to mark stress, so does an accented letter that the text never has.
    """
    listed = {word for row in rows for word in row[:2]}
    letters = set(regex.findall(r"\X", " ".join(listed)))
    bare = {letter: unaccented(letter) for letter in letters if unaccented(letter) != letter}
    votes: Counter[str] = Counter()  # for stress, less those against
    for word in listed:
        if word in words or (unaccented(word) in words and unaccented(word) not in listed):
            votes.update({letter: -1 if word in words else 1 for letter in regex.findall(r"\X", word)})
    stressed = {letter for letter in bare if votes[letter] > 0}
    if not stressed:
        return rows
    stressed |= bare.keys() - set(regex.findall(r"\X", " ".join(words)))

    def respelled(word: str) -> str:
        if word in words:
            return word
        return "".join(bare[letter] if letter in stressed else letter for letter in regex.findall(r"\X", word))

    new = {word: respelled(word) for word in listed}
    return [(new[form], new[lemma], slot) for form, lemma, slot in rows]


def unaccented(word: str) -> str:
    return unicodedata.normalize("NFC", ACCENTS.sub("", unicodedata.normalize("NFD", word)))


def read_source(path: Path, spelling: Spelling, words: Collection[str], held_out: Iterable[str]) -> Readings:
    """`words` are the entries of the training text."""
    rows = [(form, sys.intern(lemma), sys.intern(slot)) for form, lemma, slot in read_rows(path, spelling, held_out)]
    cli.require(rows, f"{path} has no row with a form and a lemma of one word each; expected {LAYOUTS}")
    found = by_form(without_stress(rows, words) if words else rows)
    swapped = len({lemma for _, lemma, _ in rows}) > 1.5 * len(found) + 10
    cli.require(not swapped, f"{path} has far more lemmas than forms; its columns must be lemma, form, features")
    return found


def by_form(rows: Iterable[Row]) -> Readings:
    found: Readings = defaultdict(list)
    for form, lemma, slot in rows:
        found[form].append(Reading(lemma, slot))
    return found
