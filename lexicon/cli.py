"""What a script says to its user: hints, and one short line for a fault of the input."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A fault that the user can mend. Its message names the cause and what to do."""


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
