"""Read minimal pairs, in the layouts of BLiMP, RuBLiMP, CLAMS and MultiBLiMP."""

from collections.abc import Iterator
from pathlib import Path

from lexicon import cli
from lexicon.corpus import folders, readers

Pair = tuple[str, str]  # the right sentence, and the wrong one
COLUMNS = [("sentence_good", "sentence_bad"), ("source_sentence", "target_sentence"), ("sen", "wrong_sen")]


def read_clams(path: Path) -> Iterator[Pair]:
    """A line that starts with True, then one or more that start with False."""
    right, used = "", True
    for number, line in enumerate(readers.read_lines(path), 1):
        if line.strip():
            label, *sentence = line.split(maxsplit=1)
            fits = sentence and (used if label == "True" else label == "False" and right)
            cli.require(fits, f"{path}, line {number}: expected a line of True and a sentence, then one of False")
            used = label == "False"
            if used:
                yield right, sentence[0]
            else:
                right = sentence[0]
    cli.require(used, f"{path} ends with a True line that has no False line")


def read_file(path: Path) -> list[Pair]:
    readers.refuse_pointer(path)
    opening = readers.first_line(path)
    if opening.startswith(("True", "False")):
        return [(right.strip(), wrong.strip()) for right, wrong in read_clams(path)]
    if opening.startswith("{"):
        lines = enumerate(readers.read_lines(path), 1)
        records = [readers.parse_json(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    else:
        records = list(readers.read_table(path, []))
    found = []
    for number, record in enumerate(records, 1):
        columns = [names for names in COLUMNS if isinstance(record, dict) and record.keys() >= set(names)]
        cli.require(columns, f"{path}, pair {number}: expected the fields {', or '.join(map(' and '.join, COLUMNS))}")
        right, wrong = (record[name] for name in columns[0])
        both = all(isinstance(sentence, str) and sentence.strip() for sentence in (right, wrong))
        cli.require(both, f"{path}, pair {number}: a sentence is missing")
        found.append((right.strip(), wrong.strip()))
    cli.require(found, f"{path} has no pairs")
    return found


def read(name: str) -> dict[str, list[Pair]]:
    """Each file's pairs."""
    root = Path(name)
    cli.require(name and root.exists(), f"no such file or folder: {name!r}; give --pairs some minimal pairs")
    if not root.is_dir():
        return {root.name: read_file(root)}
    left_out: list[Path] = []
    files = folders.drop_copies(list(folders.walk(root, set(), left_out)), left_out, read_file)
    if left_out:
        cli.hint(f"{root}: left out: {', '.join(path.relative_to(root).as_posix() for path in left_out)}")
    cli.require(files, f"{name} has no files of pairs")
    return {path.relative_to(root).as_posix(): read_file(path) for path in files}
