"""Read, check and find a dictionary. A forest gives each word at most one parent, and the slot that leads from it."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import regex

from lexicon import INSTALLED, ROOT, cli
from lexicon.files import digest_of, write_text
from lexicon.morph import CURLY, USUAL, WORD, Cases, lower

FORMAT = 1
BUNDLED = ROOT / "dictionary" / "forest_v6.json"
MAX_CHAIN = 100  # links from a word to its root
MAX_DEPTH = 4  # the same, in a forest that we build

Forest = dict[str, Any]
Parents = dict[str, list[str]]  # word -> [slot, parent]


def entry(word: str, cases: Cases = USUAL) -> str:
    """A word as a forest lists it: in lower case, with its accents composed and its apostrophes straight."""
    if word.isascii() and word.islower():  # already an entry; this makes the English forest load faster
        return word
    lowered = lower(unicodedata.normalize("NFC", word), cases)
    return unicodedata.normalize("NFC", lowered).replace(CURLY, "'")


class Spelling(NamedTuple):
    """How a text's words are found and listed while its forest is built."""

    pattern: str = WORD
    entry: Callable[[str], str] = entry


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
        of_word, of_lemma = entry(word), entry(lemma)
        only_case_differs = word != lemma and of_word == of_lemma
        if not only_case_differs and (word == of_word or of_word not in links):
            parent.setdefault(of_word, [slot, of_lemma])
    for word, (_, lemma) in parent.items():
        if lemma not in parent:  # one link from its root
            continue
        line = ancestors(word, parent)
        if word in line:
            raise ValueError(f"{word!r} is its own ancestor")
        if len(line) > MAX_CHAIN:
            raise ValueError(f"{word!r} is over the limit of {MAX_CHAIN} links from its root")
    return parent


def load_forest(path: str | Path = BUNDLED) -> Forest:
    """Read and check a forest: ours, or one of the original study's."""
    try:
        forest = json.loads(Path(path).read_text(encoding="utf-8-sig"))
        return forest | {"parent": checked(forest["parent"])}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise cli.InputError(
            f"the dictionary {path} is missing or damaged ({type(error).__name__}: {error}); "
            "build_dictionary.py writes a new one"
        ) from error


def save_forest(forest: Forest, path: Path) -> None:
    write_text(path, json.dumps(forest).replace("], ", "],\n") + "\n")  # a link a line, for the sake of diffs


def forest_digest(forest: Forest) -> str | None:
    """Of all that tokens and tables are made from."""
    return digest_of([forest["parent"], forest.get("roots"), forest.get("cases")]) if forest else None


def links_digest(forest: Forest) -> str | None:
    """What runs up to 0.3.0 stored as the digest."""
    return digest_of(forest["parent"]) if forest else None


def destination(name: str) -> Path:
    """Where a forest is built: in the clone, or under the working folder if these scripts are an installed package."""
    return (Path("dictionary") if INSTALLED else BUNDLED.parent) / f"forest_{name}.json"


# ---- Whether a forest fits a text ----


def count_words(paragraphs: Iterable[str], pattern: str = WORD) -> Counter[str]:
    return Counter(chain.from_iterable(map(regex.compile(pattern).findall, paragraphs)))


def report_coverage(forest: Forest, paragraphs: Iterable[str], name: str) -> str:
    """A line on how much of a text's start a forest knows. It warns of one that cannot be meant for this text."""
    counts: Counter[str] = Counter()
    for word, count in count_words(islice(paragraphs, 5000)).items():
        counts[entry(word, forest.get("cases", USUAL))] += count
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
