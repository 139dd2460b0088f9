"""Read, check and find a dictionary. A forest gives each word at most one parent, and the slot that leads from it."""

import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import regex

import cli
import corpus
from morph import WORD

FORMAT = 1
BUNDLED = Path(__file__).resolve().parent / "dictionary" / "forest_v6.json"
MAX_CHAIN = 100  # links from a word to its root

Forest = dict[str, Any]
Parents = dict[str, list[str]]  # word -> [slot, parent]


def entry(word: str) -> str:
    """A word as a forest lists it: in lower case, and with its accents composed."""
    return unicodedata.normalize("NFC", word.lower())


def ancestors(word: str, parent: Parents) -> list[str]:
    """A word's parent, that word's parent, and so on to the root. It is cut short where it meets itself."""
    line: list[str] = []
    seen = set()
    while word in parent and word not in seen and len(line) <= MAX_CHAIN:
        seen.add(word)
        word = parent[word][1]
        line.append(word)
    return line


def checked(links: Mapping[str, Any]) -> Parents:
    """The links with their words as entries. Where a word stands in several cases, the one in lower case counts."""
    parent: Parents = {}
    for word, link in links.items():
        if not (isinstance(link, list | tuple) and [type(part) for part in link] == [str, str]):
            raise ValueError(f"the parent of {word!r} is not [slot, word]")
        slot, lemma = link
        only_case_differs = word != lemma and entry(word) == entry(lemma)
        if not only_case_differs and (word == entry(word) or entry(word) not in links):
            parent.setdefault(entry(word), [slot, entry(lemma)])
    for word in parent:
        line = ancestors(word, parent)
        if word in line:
            raise ValueError(f"{word!r} is its own ancestor")
        if len(line) > MAX_CHAIN:
            raise ValueError(f"{word!r} is over the limit of {MAX_CHAIN} links from its root")
    return parent


def load(path: str | Path = BUNDLED) -> Forest:
    """Read and check a forest: ours, or one of the original study's."""
    try:
        forest = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        return forest | {"parent": checked(forest["parent"])}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise cli.InputError(
            f"the dictionary {path} is missing or damaged ({type(error).__name__}: {error}); "
            "build_dictionary.py writes a new one"
        ) from error


def save(forest: Forest, path: Path) -> None:
    cli.write_text(path, json.dumps(forest).replace("], ", "],\n") + "\n")  # a link a line, for the sake of diffs


def digest(forest: Forest) -> str | None:
    return cli.digest(forest["parent"]) if forest else None


def destination(name: str) -> Path:
    """Where a forest is built: in the clone, or under the working folder if these scripts are an installed package."""
    installed = Path(__file__).with_name("__init__.py").exists()
    return (Path("dictionary") if installed else BUNDLED.parent) / f"forest_{name}.json"


# ---- Whether a forest fits a text ----


def count_words(paragraphs: Iterable[str]) -> Counter[str]:
    return Counter(chain.from_iterable(map(regex.compile(WORD).findall, paragraphs)))


def report_coverage(forest: Forest, paragraphs: Iterable[str], name: str) -> str:
    """A line on how much of a text's start a forest knows. It warns of one that cannot be meant for this text."""
    counts: Counter[str] = Counter()
    for word, count in count_words(islice(paragraphs, 5000)).items():
        counts[entry(word)] += count
    parent, total = forest["parent"], max(counts.total(), 1)
    lemmas = {lemma for _, lemma in parent.values()}
    known = {*lemmas, *parent, *(root for root in forest.get("roots") or () if isinstance(root, str))}
    covered = sum(count for word, count in counts.items() if word in known) / total
    links = {word: parent[word][1] for word in counts if word in parent}
    linked = sum(counts[word] for word in links) / total
    slots_are_words = len({slot for slot, _ in parent.values()}) > 3 * len(lemmas)
    lemmas_are_longer = sum(len(lemma) > len(word) for word, lemma in links.items()) > 0.8 * max(len(links), 20)
    if slots_are_words or lemmas_are_longer:
        cli.hint(f'warning: the columns of {name} look swapped; a link is "walked": ["verb.past", "walk"]')
    elif covered < 0.4:
        advice = "give the text's own --language, or a fuller --source"
        cli.hint(f"warning: {name} knows only {covered:.0%} of this text's running words; {advice}")
    return f"{name} covers {covered:.1%} of running words, and links {linked:.1%} to a lemma"


# ---- Other layouts: UniMorph, MorphyNet and CoNLL-U ----


class Reading(NamedTuple):
    """One way to read a form. The slot is "" where the source gives no features."""

    lemma: str
    slot: str
    weight: float = 1.0


Readings = dict[str, list[Reading]]  # by the form's entry
STRESS = regex.compile(r"(?<=\p{Cyrillic})[\u0300\u0301]|[\u02c8\u02cc]")  # which dictionaries mark, and texts do not
LAYOUTS = "the 3 columns of UniMorph, the 4 or 6 of MorphyNet, or the 10 of CoNLL-U, with tabs between"


def read_row(cells: list[str]) -> tuple[str, str, str] | None:
    """(form, lemma, slot), or None if the cells have no known layout."""
    if len(cells) == 10:  # CoNLL-U. A compound's lemma may have marks between its parts
        slot = "" if cells[5] == "_" else f"{cells[3]}.{cells[5]}".lower()
        whole_word = cells[0].isdigit()
        return cells[1] if whole_word else "", cells[2].replace("#", ""), slot
    if len(cells) == 6 and cells[5] in ("prefix", "suffix"):  # MorphyNet's derivations
        return cells[1], cells[0], f"{cells[5][:3]}.{cells[4].lower()}"
    if len(cells) in (3, 4):  # UniMorph, or MorphyNet's inflections
        return cells[1], cells[0], regex.sub("[;|]", ".", cells[2].lower())
    return None


def read_rows(path: Path) -> Iterator[tuple[str, str, str]]:
    """The rows whose form and lemma are each one word, as entries."""
    corpus.refuse_pointer(path)
    is_word = regex.compile(WORD).fullmatch
    for number, line in enumerate(corpus.read_lines(path), 1):
        if line.strip() and not line.startswith("#"):
            row = read_row([cell.strip() for cell in line.strip().split("\t")])
            if not row:
                raise cli.InputError(f"{path}, line {number}: expected {LAYOUTS}")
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
