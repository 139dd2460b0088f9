"""Read, check and find a dictionary. A forest gives each word at most one parent, and the slot that leads from it."""

import json
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cli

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
    chain, seen = [], set()
    while word in parent and word not in seen and len(chain) <= MAX_CHAIN:
        seen.add(word)
        word = parent[word][1]
        chain.append(word)
    return chain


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
        chain = ancestors(word, parent)
        if word in chain:
            raise ValueError(f"{word!r} is its own ancestor")
        if len(chain) > MAX_CHAIN:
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
