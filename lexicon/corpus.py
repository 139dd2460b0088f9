"""A file, a folder or a download -> paragraphs, in three splits that do not leak into each other."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

from lexicon.cli import hint, require
from lexicon.downloads import WIKITEXT_FILES, read_wikipedia, read_wikitext, wikipedia_files
from lexicon.folders import SPLITS, is_our_output, sort_folder, walk
from lexicon.readers import read

NAMED = "demo", "wikitext", "wikipedia"  # the corpora that are no path
MAX_HELD_OUT = 1000  # paragraphs each for validation and test, where a corpus does not bring them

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


def wikipedia(language: str) -> dict[str, Source]:
    """The held-out text is the end of the first file, so that a small --paras fetches no other."""
    first, *others = wikipedia_files(language)
    found = hold_out(partial(read_wikipedia, [first]), ["valid", "test"], "wikipedia")
    return found | {"train": lambda: chain(found["train"](), read_wikipedia(others))}


def sources(data: str, language: str = "en") -> dict[str, Source]:
    """The readers of the corpus's own splits, or the one reader "all" if it has none."""
    path = Path(data).expanduser()
    if data in NAMED and path.exists() and not is_our_output(path):
        advice = f"write --data=./{data} for yours, or rename it to get ours"
        require(path.is_dir() and not any(walk(path, set(), [])), f"--data={data} is also a path here; {advice}")
    if data == "demo":
        return {"all": read_demo}
    if data == "wikitext":
        return {SPLITS[split]: partial(read_wikitext, split) for split in WIKITEXT_FILES}
    if data == "wikipedia":
        return wikipedia(language)
    require(
        data and path.exists(), f"no such file or folder: {data!r}; --data takes demo, wikitext, wikipedia or a path"
    )
    if path.is_dir():
        return {split: partial(read, files) for split, files in sort_folder(path).items()}
    require(path.is_file(), f"{data} is a pipe or a device, and the text is read more than once; save it to a file")
    return {"all": partial(read, [path])}


def part(source: Source, start: int, stop: int | None) -> Source:
    return lambda: islice(source(), start, stop)


def hold_out(source: Source, names: list[str], data: str) -> dict[str, Source]:
    """Cut these splits from the end of a text: 5% each. The rest is for training."""
    total = sum(1 for _ in source())
    require(total, f"{data} is empty; give --data some text, a paragraph a line")
    held = min(total // 20, MAX_HELD_OUT)
    require(held, f"{data} is too short: {total} paragraphs (lines), and holding out 5% takes 20; add more text")
    end = total - len(names) * held
    found = {"train": part(source, 0, end)}
    for i, name in enumerate(names):
        found[name] = part(source, end + i * held, end + (i + 1) * held)
    return found


def three_splits(found: dict[str, Source], data: str, paras: int | None) -> Splits:
    require(found.keys() & {"all", "train"}, f"{data} has held-out splits but no training split; add a train.txt")
    if missing := [name for name in ("valid", "test") if name not in found]:
        if "train" in found:
            hint(f"{data} has no {missing[0]} split, so the end of its training text is held out as one")
        found = found | hold_out(found.get("train") or found["all"], missing, data)
    splits = {name: measure(part(found[name], 0, paras if name == "train" else None)) for name in ("train", "valid")}
    splits["test"] = measure(found["test"])
    for name, text in splits.items():
        require(text.paragraphs, f"the {name} split of {data} is empty; give it some text, a paragraph a line")
    return splits


def load(data: str, paras: int | None = None, language: str = "en") -> Splits:
    """The splits train (its first `paras` paragraphs), valid and test. This reads them, and so checks them."""
    require(paras is None or paras >= 1, "--paras must be 1 or more; leave it out to use every paragraph")
    splits = three_splits(sources(data, language), data, paras)
    if paras and splits["train"].paragraphs < paras:
        hint(f"--paras={paras}, but {data} has only {splits['train'].paragraphs:,} training paragraphs; using them all")
    return splits


def fingerprint(paragraph: str) -> bytes:
    return hashlib.blake2b(paragraph.strip().encode(), digest_size=8).digest()


def overlap(text: Text, trained_on: Iterable[bytes]) -> tuple[int, float]:
    """How many paragraphs of a text have one of these fingerprints, and their share of its characters."""
    seen = set(map(fingerprint, text)).intersection(trained_on)
    sizes = [len(paragraph) + 1 for paragraph in text if fingerprint(paragraph) in seen]
    return len(sizes), sum(sizes) / text.chars


def count_leaks(splits: Splits, refuse: bool = True) -> dict[str, int]:
    """For each held-out split, its paragraphs that also stand in the training text."""
    counts = {}
    for name in "valid", "test":
        counts[name], share = overlap(splits[name], map(fingerprint, splits["train"]))
        found = f"{counts[name]:,} of the {splits[name].paragraphs:,} paragraphs of the {name} split"
        found += f" ({share:.1%} of its characters) also stand in the training text"
        require(share <= 0.5 or not refuse, f"{found}; remove the duplicates")
        if counts[name]:
            hint(f"warning: {found}")
    return counts
