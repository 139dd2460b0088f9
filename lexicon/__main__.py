"""`lexicon train --arm=affine` is `python train.py --arm=affine`, and likewise for the other scripts."""

import sys
from importlib import import_module

from lexicon import cli

COMMANDS = {
    "train": "train",
    "compare": "compare",
    "evaluate": "evaluate",
    "probe": "probe",
    "sample": "sample",
    "export": "export",
    "tokenize": "tokenize_words",
    "dictionary": "build_dictionary",
}
USAGE = f"usage: lexicon {'|'.join(COMMANDS)} [--flag=value ...]; --help after a command lists its flags"


def main() -> None:
    command, *flags = sys.argv[1:] or [""]
    if command in ("-h", "--help"):
        print(USAGE)
        return
    if command not in COMMANDS:
        sys.exit(f"error: unknown command {command!r}; {USAGE}" if command else USAGE)
    sys.argv = [f"lexicon {command}", *flags]
    cli.run(import_module(f"lexicon.{COMMANDS[command]}").main)


if __name__ == "__main__":
    main()
