"""A script's flags, from its constants or from a list of options."""

import argparse
import ast
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from lexicon.cli import InputError

Options = argparse.Namespace  # the flags of a script other than train.py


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


def parse_flags(
    about: str, options: Iterable[Option], argv: Sequence[str] | None, folder: bool = False
) -> dict[str, Any]:
    """The values that a command line gives."""
    parser = Parser(description=about, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    if folder:
        parser.add_argument("folder", metavar="DIR", help="the folder of a run, or of a model")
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


def constants_and_flags(
    script: Mapping[str, Any], argv: Sequence[str] | None, folder: bool = False
) -> tuple[dict, dict]:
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
    return defaults, parse_flags(script["__doc__"], options, argv, folder)


def read_options(script: Mapping[str, Any], argv: Sequence[str] | None, folder: bool = False) -> Options:
    defaults, given = constants_and_flags(script, argv, folder)
    return Options(**defaults | given)


def split_flags(argv: Sequence[str] | None, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The flags of these names with their values, and the others, for a script that passes some on."""
    named: list[str] = []
    rest: list[str] = []
    current = rest
    for word in sys.argv[1:] if argv is None else argv:
        if word.startswith("-"):
            current = named if word.partition("=")[0] in names else rest
        current.append(word)
    return named, rest
