"""Writes that a kill cannot leave half done, and the hashes that name what is cached."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from lexicon import ROOT
from lexicon.cli import require


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_sources() -> dict[str, str]:
    """Our modules' text, by names such as `run/arms`. A clone's root may hold a user's files too."""
    package = Path(__file__).parent
    paths = {path.relative_to(package).with_suffix("").as_posix(): path for path in package.rglob("*.py")}
    paths |= {name: ROOT / f"{name}.py" for name in ("probe", "model", "morph", "portable")}
    return {name: path.read_text(encoding="utf-8-sig") for name, path in sorted(paths.items())}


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
