"""What every script shares at its edge: flags from its constants, short errors, and atomic writes."""

import argparse
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

Config = argparse.Namespace
CONSTANT = re.compile(r"^([a-z_]+) = .*?  # (.*)$", re.MULTILINE)  # a lower-case constant with a comment is a flag


class InputError(ValueError):
    """A fault that the user can mend. Its message names the cause and what to do."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; --help lists the flags")


def boolean(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))


def flags(script: Mapping[str, Any], argv: Sequence[str] | None, folder: bool = False) -> tuple[dict, dict]:
    """The defaults of a script's constants, and the values that the command line gives. `script` is its globals()."""
    parser = Parser(description=script["__doc__"], allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    if folder:
        parser.add_argument("folder", metavar="DIR", help="the folder of a run")
    defaults = {}
    for name, comment in CONSTANT.findall(Path(script["__file__"]).read_text(encoding="utf-8")):
        default = defaults[name] = script[name]
        text = (comment if default in (None, "") else f"{comment} (default: {default})").replace("%", "%%")
        if isinstance(default, bool):
            parser.add_argument(f"--{name}", help=text, type=boolean, nargs="?", const=True, metavar="true|false")
        else:
            kind = int if default is None else type(default)
            parser.add_argument(f"--{name}", help=text, type=kind, metavar=kind.__name__.upper())
    return defaults, vars(parser.parse_args(argv))


def configure(script: Mapping[str, Any], argv: Sequence[str] | None, folder: bool = False) -> Config:
    defaults, given = flags(script, argv, folder)
    return Config(**defaults | given)


def split_flags(argv: Sequence[str] | None, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags of these names with their values, and the others, for a script that passes some on."""
    own: list[str] = []
    rest = current = list[str]()
    for word in sys.argv[1:] if argv is None else argv:
        if word.startswith("-"):
            current = own if word.partition("=")[0] in names else rest
        current.append(word)
    return own, rest


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def hint(message: str) -> None:
    """Say something on stderr, since stdout is the raw log. Under torchrun, one rank speaks."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file for writing such that a kill at any moment leaves either its old content or its new."""
    partial = path.with_name(path.name + ".partial")
    with open(partial, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def run(main: Callable[[], object]) -> None:
    """Run a script, and end a fault of the input with one line in place of a traceback."""
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        main()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        hint("interrupted")
        sys.exit(130)
