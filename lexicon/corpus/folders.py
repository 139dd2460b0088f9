"""Which files of a folder hold text, and which split each belongs to."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from lexicon.cli import InputError, hint, require
from lexicon.corpus.readers import read, uncompressed

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(["valid", "val", "validation", "dev"], "valid")
NOT_TEXT = re.compile(  # hidden files, backups, what describes a corpus, and media
    r"\..*|.*~|#.*#|__MACOSX|__pycache__|(README|LICEN[CS]E)[-_].*"
    r"|(?i:(readme|licen[cs]e|copying|notice|citation|changelog|dataset_infos?|(md5|sha\d+)sums)(\..*)?"
    r"|thumbs\.db|desktop\.ini|.*\.(bak|old|orig|swp|tmp|partial|md5|sha256|png|jpe?g|gif|svg|mp3|wav))"
)
OUR_OUTPUTS = "checkpoint.npz", "sha256.json", "model.safetensors", "compare.json", ".shards"  # each marks a folder


def walk(folder: Path, visited: set[Path], left_out: list[Path]) -> Iterator[Path]:
    """The files that may hold text, in order of name, and through links."""
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if NOT_TEXT.fullmatch(path.name):
            left_out.append(path)
        elif not path.is_dir():
            require(path.exists(), f"{path} is a link to nothing; mend or remove it")
            require(path.is_file(), f"{path} is a pipe or a device; move it out of the corpus")
            yield path
        elif path.resolve() in visited or is_our_output(path):
            left_out.append(path)
        else:
            yield from walk(path, visited, left_out)


def is_our_output(folder: Path) -> bool:
    return folder.resolve() == Path("runs").resolve() or any((folder / name).exists() for name in OUR_OUTPUTS)


def words_of(name: str) -> list[str]:
    """Numbers do not count, nor what follows a shard's: train-00000-of-00002-6e587552 is `train`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"\d+-of-\d+[^.]*", "", name.lower()))


def name_splits(root: Path, files: list[Path]) -> dict[Path, set[str]]:
    """A split's name counts as a folder's name, between dots, or as the one word by which two paths differ."""
    named: dict[Path, set[str]] = {file: set() for file in files}
    alike: dict[tuple[str, ...], dict[Path, str]] = defaultdict(dict)  # a path with a gap -> what fills the gap
    for file in files:
        path = uncompressed(file.relative_to(root))
        for part in [*path.parts[:-1], *path.name.split(".")]:
            if (word := " ".join(words_of(part))) in SPLITS:
                named[file].add(SPLITS[word])
        for name in [*path.parents, path.with_suffix("")]:
            words = words_of(str(name))
            for i, word in enumerate(words):
                if word in SPLITS:
                    alike[*words[:i], "*", *words[i + 1 :]][file] = SPLITS[word]
    for fillers in alike.values():
        if len(set(fillers.values())) > 1:
            for file, split in fillers.items():
                named[file].add(split)
    return named


def drop_copies(files: list[Path], left_out: list[Path], content: Callable[[Path], Iterable]) -> list[Path]:
    """Each text once: of two files with the same bytes, or with one name and the same text, only the first."""
    by_name: dict[Path, Path] = {}
    by_size: dict[int, list[Path]] = defaultdict(list)
    kept: list[Path] = []
    for file in files:
        same_size = by_size[file.stat().st_size]
        twin = by_name.setdefault(uncompressed(file).with_suffix(""), file)
        copy = any(filecmp.cmp(file, other, shallow=False) for other in same_size)
        if twin != file and not copy:
            copy = all(a == b for a, b in zip_longest(content(twin), content(file)))
            one_file = uncompressed(twin) == uncompressed(file)
            require(copy or not one_file, f"{twin} and {file} have one name and different texts; remove one")
        (left_out if copy else kept).append(file)
        same_size.append(file)
    return kept


def sort_folder(root: Path) -> dict[str, list[Path]]:
    """The files of each split that a folder brings, or of "all" if it brings none. Says on stderr what went where."""
    left_out: list[Path] = []
    files = list(walk(root, set(), left_out))
    found: dict[str, list[Path]] = defaultdict(list)
    others: list[Path] = []
    for file, splits in name_splits(root, files).items():
        require(len(splits) < 2, f"{file} is named for both {' and '.join(sorted(splits))}; rename or move it")
        (found[splits.pop()] if splits else others).append(file)

    # What the rule does not name must not look like a split, or held-out text could be trained on.
    hinted = {file: {SPLITS[w] for w in words_of(str(file.relative_to(root))) if w in SPLITS} for file in others}
    doubtful = [file for file in others if hinted[file]]
    advice = "name the files train.*, valid.* and test.*, or else give them names with no split in them"
    if doubtful and (found or (doubtful == others and len(set(map(frozenset, hinted.values()))) > 1)):
        raise InputError(f"it is ambiguous whether {doubtful[0]} is a split; {advice}")
    if found and others and "train" not in found:
        raise InputError(f"it is ambiguous whether {others[0]} is the training split; {advice}")
    if len(found) > 1:
        left_out += others
    groups = found if len(found) > 1 else {"all": files}
    groups = {split: drop_copies(members, left_out, lambda file: read([file])) for split, members in groups.items()}

    for name, paths in [*groups.items(), ("left out", sorted(left_out))]:
        if paths:
            more = f" and {len(paths) - 20:,} more" if len(paths) > 20 else ""
            listed = ", ".join(path.relative_to(root).as_posix() for path in paths[:20])
            hint(f"{root}: {'one text' if name == 'all' else name}: {listed}{more}")
    return groups
