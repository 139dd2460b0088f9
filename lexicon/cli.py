"""What every script shares at its edge: flags from its constants, short errors, and atomic writes."""

import argparse
import ast
import hashlib
import json
import os
import shutil
import sys
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import filelock

from lexicon import ROOT

Options = argparse.Namespace  # the flags of a script other than train.py


class InputError(ValueError):
    """A fault that the user can mend. Its message names the cause and what to do."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; --help lists the flags")


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(text)
    return text.lower() == "true"


def assignments(module: ast.Module) -> Iterator[tuple[str, ast.Assign | ast.AnnAssign]]:
    """Each line at the top level of a file that gives one name a value."""
    for node in module.body:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            yield node.targets[0].id, node
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value:
            yield node.target.id, node


class Option(NamedTuple):
    name: str
    kind: type
    default: Any
    help: str


def parse(about: str, options: Iterable[Option], argv: Sequence[str] | None, folder: bool = False) -> dict[str, Any]:
    """The values that a command line gives."""
    parser = Parser(description=about, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    if folder:
        parser.add_argument("folder", metavar="DIR", help="the folder of a run")
    for name, kind, default, comment in options:
        text = (comment if default in (None, "") else f"{comment} (default: {default})").replace("%", "%%")
        if kind is bool:
            parser.add_argument(f"--{name}", help=text, type=boolean, nargs="?", const=True, metavar="true|false")
        else:
            parser.add_argument(f"--{name}", help=text, type=kind, metavar=kind.__name__.upper())
    return with_home(vars(parser.parse_args(argv)))


def with_home(values: dict[str, Any]) -> dict[str, Any]:
    """A shell does not expand the ~ in --out=~/x."""
    paths = {name: value for name, value in values.items() if isinstance(value, str) and name not in ("prompt", "text")}
    return values | {name: os.path.expanduser(path) for name, path in paths.items()}


def flags(script: Mapping[str, Any], argv: Sequence[str] | None, folder: bool = False) -> tuple[dict, dict]:
    """The values of a script's constants, and the values that the command line gives. `script` is its globals().

    A constant in lower case is a flag, and its comment is the help. Its type is that of its value, or int for None.
    """
    source = Path(script["__file__"]).read_text(encoding="utf-8-sig")
    options = []
    for name, node in dict(assignments(ast.parse(source))).items():
        value = script[name]
        if name.islower() and isinstance(value, str | int | float | None):
            comment = source.split("\n")[node.lineno - 1].partition("  # ")[2]
            options.append(Option(name, int if value is None else type(value), value, comment))
    defaults = with_home({option.name: option.default for option in options})
    return defaults, parse(script["__doc__"], options, argv, folder)


def configure(script: Mapping[str, Any], argv: Sequence[str] | None, folder: bool = False) -> Options:
    defaults, given = flags(script, argv, folder)
    return Options(**defaults | given)


def split_flags(argv: Sequence[str] | None, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags of these names with their values, and the others, for a script that passes some on."""
    own: list[str] = []
    rest: list[str] = []
    current = rest
    for word in sys.argv[1:] if argv is None else argv:
        if word.startswith("-"):
            current = own if word.partition("=")[0] in names else rest
        current.append(word)
    return own, rest


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


@contextmanager
def blame(name: str) -> Iterator[None]:
    """Around the code of a user's file: whatever it raises becomes one line, which names the file and the place."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == name]
        place = f"{name}, line {lines[-1]}" if lines else name
        raise InputError(f"{place}: {type(error).__name__}: {' '.join(str(error).split())}") from error


SAID: list[set[str]] = []  # what each open `without_repeats` has seen


def hint(message: str) -> None:
    """Say something on stderr, since stdout is the raw log. Under torchrun, one rank speaks."""
    if os.environ.get("RANK", "0") == "0" and not any(message in said for said in SAID):
        print(message, file=sys.stderr)
    for said in SAID:
        said.add(message)


@contextmanager
def without_repeats(said: set[str]) -> Iterator[None]:
    SAID.append(said)
    try:
        yield
    finally:
        SAID.pop()


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_sources() -> dict[str, str]:
    """Our modules' text. Of a clone's root, only the files that a run imports: a user's own may stand there too."""
    paths = [
        *Path(__file__).parent.glob("*.py"),
        *(ROOT / f"{name}.py" for name in ("probe", "model", "morph", "portable")),
    ]
    return {path.stem: path.read_text(encoding="utf-8-sig") for path in sorted(paths)}


SOURCES = read_sources()  # as this process imported them. What they make is cached under their digest


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing such that a kill, or another writer, leaves one whole content in it."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        file.write(text.encode())


def require_empty(folder: Path) -> None:
    require(not folder.exists() or not any(folder.iterdir()), f"{folder} is not empty; choose another --out")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A place to write files, which becomes `folder` only once they are whole."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    for stale in folder.parent.glob(".*." + "[0-9a-f]" * 32 + ".partial"):  # a live writer holds its lock
        with suppress(filelock.Timeout), filelock.FileLock(f"{stale}.lock", timeout=0):
            shutil.rmtree(stale, ignore_errors=True)
        if not stale.exists():
            Path(f"{stale}.lock").unlink(missing_ok=True)
    partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.partial")
    try:
        with filelock.FileLock(f"{partial}.lock"):
            partial.mkdir()
            yield partial
            if folder.exists():  # it is empty, and may be a mount or the working folder
                require_empty(folder)
                for path in partial.iterdir():
                    shutil.move(path, folder)
            else:
                partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        Path(f"{partial}.lock").unlink(missing_ok=True)


def run(main: Callable[[], object]) -> None:
    """Run a script, and end a fault of the input with one line in place of a traceback."""
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:  # torch has no one class for this
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("allocate memory", "out of memory")):
            raise
        sys.exit("error: out of memory; lower --micro_batch, or the size of the model")
    except KeyboardInterrupt:
        hint("interrupted")
        sys.exit(130)
