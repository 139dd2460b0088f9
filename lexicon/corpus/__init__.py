"""A file, a folder or a download -> paragraphs, in three splits that do not leak into each other."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, compress, islice
from pathlib import Path

import numpy as np

from lexicon.cli import InputError, hint, require
from lexicon.corpus import leaks
from lexicon.corpus.downloads import WIKITEXT_FILES, fetch_shakespeare, read_wikipedia, read_wikitext, wikipedia_files
from lexicon.corpus.folders import SPLITS, is_our_output, sort_folder, walk
from lexicon.corpus.readers import read

NAMED = "demo", "shakespeare", "wikitext", "wikipedia"  # the corpora that are no path

# Where a corpus does not bring a validation or a test split, one is held out.
PARTS = 20  # each is one part in this many
MOST_CHARS, MOST_PARAGRAPHS = 500_000, 1000  # of one that is taken in stretches, and of one that is taken from the end
STRETCHES = 20
SHORT_LINE = 20  # characters. Such lines repeat in any text

Source = Callable[[], Iterator[str]]  # each call reads the paragraphs anew


@dataclass(frozen=True)
class Text:
    """Paragraphs that can be read again and again, with their measure. Each counts one newline."""

    source: Source
    paragraphs: int
    chars: int
    bytes: int
    sha256: str

    def __iter__(self) -> Iterator[str]:
        digest = hashlib.sha256()
        for paragraph in self.source():
            digest.update(paragraph.encode() + b"\n")
            yield paragraph
        require(digest.hexdigest() == self.sha256, "the corpus changed while it was being read; start again")


Splits = dict[str, Text]


def measure(source: Source) -> Text:
    paragraphs = chars = size = 0
    digest = hashlib.sha256()
    for paragraph in source():
        line = paragraph.encode() + b"\n"
        digest.update(line)
        paragraphs, chars, size = paragraphs + 1, chars + len(paragraph) + 1, size + len(line)
    return Text(source, paragraphs, chars, size, digest.hexdigest())


def hashes(splits: Splits) -> dict[str, str]:
    return {split: text.sha256 for split, text in splits.items()}


def held_out(splits: Splits) -> Iterator[str]:
    return chain(splits["valid"], splits["test"])


def read_demo() -> Iterator[str]:
    """Python's language reference, less the lines that it repeats, which would leak into the held-out text."""
    from pydoc_data.topics import topics

    first: dict[str, str] = {}
    for line in "\n".join(topics.values()).split("\n"):
        first.setdefault(line.strip(), line.rstrip())
    return filter(None, first.values())


def demo(rule: str) -> dict[str, Source]:
    """It also repeats passages with other line breaks, so those are left out of the held-out stretches."""
    found = take_out(read_demo, ["valid", "test"], "demo", rule) | {"all": read_demo}
    for name in ("valid", "test") if rule == "stretches" else ():
        held = list(found[name]())
        sizes = leaks.sizes_of_copies(held, lambda: leaks.fingerprints(found["train"]()))
        found[name] = list(compress(held, sizes == 0)).__iter__
    return found


def shakespeare() -> dict[str, Source]:
    """nanoGPT reports on the last tenth, so that is the test split. Blank lines and trailing spaces count.

    The validation split is the last lines before it, less the line that is cut in two.
    """
    text = fetch_shakespeare()
    cut = int(0.9 * len(text))
    start = text.rindex("\n", 0, int(0.97 * cut)) + 1
    parts = {"train": text[:start], "valid": text[start:cut], "test": text[cut:]}
    return {name: part.split("\n")[:-1].__iter__ for name, part in parts.items()}


def wikipedia(language: str, rule: str) -> dict[str, Source]:
    """The held-out text is from the first file, so that a small --paras fetches no other."""
    first, *others = wikipedia_files(language)
    found = take_out(partial(read_wikipedia, [first]), ["valid", "test"], "wikipedia", rule)
    return found | {"train": lambda: chain(found["train"](), read_wikipedia(others))}


def sources(data: str, language: str = "en", rule: str = "stretches") -> dict[str, Source]:
    """The readers of the corpus's own splits, or the one reader "all" if it has none."""
    path = Path(data).expanduser()
    if data in NAMED and path.exists() and not is_our_output(path):
        advice = f"write --data=./{data} for yours, or rename it to get ours"
        require(path.is_dir() and not any(walk(path, set(), [])), f"--data={data} is also a path here; {advice}")
    if data == "demo":
        return demo(rule)
    if data == "shakespeare":
        return shakespeare()
    if data == "wikitext":
        return {SPLITS[split]: partial(read_wikitext, split) for split in WIKITEXT_FILES}
    if data == "wikipedia":
        return wikipedia(language, rule)
    require(data and path.exists(), f"no such file or folder: {data!r}; --data takes {', '.join(NAMED)} or a path")
    if path.is_dir():
        return {split: partial(read, files) for split, files in sort_folder(path).items()}
    require(path.is_file(), f"{data} is a pipe or a device, and the text is read more than once; save it to a file")
    return {"all": partial(read, [path])}


def in_stretches(starts: Sequence[int], names: list[str]) -> dict[int, str]:
    """Paragraph -> its held-out split. `starts` has the characters before each paragraph, and last those of all.

    The splits take turns at evenly spaced places. Each takes whole paragraphs there until it has its share so far, so
    one that got too much at one place gets less at the next.
    """
    n_paragraphs, n_chars = len(starts) - 1, starts[-1]
    size, n_places = min(n_chars / PARTS, MOST_CHARS), STRETCHES * len(names)
    owed = dict.fromkeys(names, 0.0)
    held: dict[int, str] = {}
    i = 0
    for place in range(n_places):
        name = names[place % len(names)]
        owed[name] += size / STRETCHES
        i = max(i, bisect_left(starts, n_chars * (place + 0.25) / n_places))
        while i < n_paragraphs and owed[name] >= min(n_chars / n_paragraphs, size) / 2:  # whatever its own length
            if (length := starts[i + 1] - starts[i]) <= 1.5 * size:
                held[i] = name
                owed[name] -= length
            i += 1
    return held


def at_the_end(starts: Sequence[int], names: list[str]) -> dict[int, str]:
    """The same for the last paragraphs, which runs up to 0.3.0 held out."""
    n_paragraphs = len(starts) - 1
    size = min(n_paragraphs // PARTS, MOST_PARAGRAPHS)
    return {n_paragraphs - len(names) * size + i: names[i // size] for i in range(len(names) * size)}


RULES = {"stretches": in_stretches, "end": at_the_end}


def take_out(source: Source, names: list[str], data: str, rule: str) -> dict[str, Source]:
    """Take these splits out of a text. The rest is for training."""
    starts = array("q", accumulate((len(paragraph) + 1 for paragraph in source()), initial=0))
    total = len(starts) - 1
    require(total, f"{data} is empty; give --data some text, a paragraph a line")
    short = f"{data} is too short: {total} paragraphs (lines), and holding out 5% takes 20; add more text"
    require(total >= PARTS, short)
    held = RULES[rule](starts, names)
    uneven = f"most of {data} is in a few long lines, so 5% of it cannot be held out; split them into paragraphs"
    require(set(held.values()) == set(names), uneven)

    def read_split(name: str) -> Iterator[str]:
        return (paragraph for i, paragraph in enumerate(source()) if held.get(i, "train") == name)

    return {name: partial(read_split, name) for name in ("train", *names)}


def three_splits(found: dict[str, Source], data: str, paras: int | None, rule: str) -> Splits:
    require(found.keys() & {"all", "train"}, f"{data} has held-out splits but no training split; add a train.txt")
    if missing := [name for name in ("valid", "test") if name not in found]:
        if "train" in found:
            hint(f"{data} has no {missing[0]} split, so a part of its training text is held out as one")
        found = found | take_out(found.get("train") or found["all"], missing, data, rule)
    splits = {"train": measure(lambda: islice(found["train"](), paras))}
    splits |= {name: measure(found[name]) for name in ("valid", "test")}
    for name, text in splits.items():
        require(text.paragraphs, f"the {name} split of {data} is empty; give it some text, a paragraph a line")
    return splits


def load(data: str, paras: int | None = None, language: str = "en", hold_out: str = "stretches") -> Splits:
    """The splits train (its first `paras` paragraphs), valid and test. This reads them, and so checks them."""
    require(hold_out in RULES, f"unknown --hold_out={hold_out}; choose from {', '.join(RULES)}")
    require(paras is None or paras >= 1, "--paras must be 1 or more; leave it out to use every paragraph")
    splits = three_splits(sources(data, language, hold_out), data, paras, hold_out)
    if paras and splits["train"].paragraphs < paras:
        hint(f"--paras={paras}, but {data} has only {splits['train'].paragraphs:,} training paragraphs; using them all")
    return splits


def count_leaks(splits: Splits, refuse: bool = True) -> dict[str, int]:
    """For each held-out split, its paragraphs that copy the training text."""
    both = leaks.sizes_of_copies(held_out(splits), lambda: leaks.fingerprints(splits["train"]))
    counts = {}
    for name, sizes in zip(("valid", "test"), np.split(both, [splits["valid"].paragraphs]), strict=True):
        text, counts[name] = splits[name], int(np.count_nonzero(sizes))
        found = f"{counts[name]:,} of the {text.paragraphs:,} paragraphs of the {name} split"
        found += f" ({sizes.sum() / text.chars:.1%} of its characters) also stand in the training text, or nearly so"
        if refuse and sizes.sum() > leaks.MOST * text.chars:
            short = "the text's lines are only a word or two long, and such lines are bound to repeat"
            require(text.chars > SHORT_LINE * text.paragraphs, f"{short}: {found}; put a sentence or more on each line")
            raise InputError(f"{found}; remove the duplicates")
        if counts[name]:
            hint(f"warning: {found}")
    return counts
