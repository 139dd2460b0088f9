"""Stored runs. A setting has one file of results, SETTING.jsonl, and one raw log, SETTING.log.

A sweep leaves each run in files of its own, so that a kill loses nothing and two sweeps never write to one file:
NAME.json, NAME.log and grammar/PAIRS/NAME.json. `gather` moves those into their settings' files. `read` takes both
forms, and the folders of runs too.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lexicon import cli
from lexicon.comparison import pairing
from lexicon.comparison.pairing import Result
from lexicon.files import write_text
from lexicon.run import runs

REAL = Path(__file__).resolve().parents[1] / "real"
HEADING = "==> {} <==\n"  # before each run in a setting's log


class Stored(NamedTuple):
    path: Path
    result: Result  # with its `name`, and under `grammar` a record for each set of minimal pairs that it was scored on

    def log(self) -> str:
        path = self.path.with_name(runs.LOG) if self.path.name == runs.RESULT else self.path.with_suffix(".log")
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        if self.path.suffix != ".jsonl":
            return text
        from_its_heading = text.partition(HEADING.format(self.result["name"]))[2]
        return re.split("(?m)^" + HEADING.format(".*"), from_its_heading)[0]


def as_json(text: bytes, place: str) -> dict[str, Any]:
    with cli.blame(place):
        return dict(json.loads(text))


def read(folder: Path, parse: Callable[[bytes, str], Result] = pairing.parse) -> list[Stored]:
    """All that is in a folder, or under its runs/."""
    places = folder, folder / "runs"

    def find(*patterns: str) -> list[Path]:
        paths = [path for place in places for pattern in patterns for path in place.glob(pattern)]
        return sorted(path for path in paths if path.name not in ("compare.json", runs.METRICS))

    grammar: dict[str, dict[str, Any]] = defaultdict(dict)
    for path in find("grammar/*/*.json"):
        grammar[path.stem][path.parent.name] = as_json(path.read_bytes(), str(path))

    def results_in(path: Path) -> Iterator[Result]:
        if path.suffix == ".json":
            name = path.parent.name if path.name == runs.RESULT else path.stem
            yield {"name": name} | parse(path.read_bytes(), str(path))
            return
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            if line.strip():
                yield parse(line, f"{path}, line {number}")

    found: list[Stored] = []
    gathered = set()
    for path in find("*.jsonl") + find("*.json", f"*/{runs.RESULT}"):
        for result in results_in(path):
            if path.suffix == ".jsonl":
                gathered.add(result["name"])
            elif result["name"] in gathered:
                continue  # a `gather` was killed before it had removed this copy
            found.append(Stored(path, result | {"grammar": result.get("grammar", {}) | grammar[result["name"]]}))
    return found


def gather(found: list[Stored], folder: Path, setting_of: Callable[[Result], str]) -> None:
    """Write the file of results and the log of each setting, and only then remove the files that they replace."""
    settings = defaultdict(list)
    for run in sorted(found, key=lambda run: run.result["name"]):
        if run.path.name != runs.RESULT:  # a run's own folder stays as it is
            stem = run.path.stem if run.path.suffix == ".jsonl" else setting_of(run.result)
            settings[stem].append((run, run.log()))
    for stem, members in settings.items():
        if any(log for _, log in members):
            logs = [HEADING.format(run.result["name"]) + log for run, log in members]
            write_text(folder / f"{stem}.log", "".join(logs))
        write_text(folder / f"{stem}.jsonl", "".join(json.dumps(run.result) + "\n" for run, _ in members))
        for run, _ in members:
            replaced = [run.path, run.path.with_suffix(".log")] if run.path.suffix == ".json" else []
            for path in [*replaced, *folder.glob(f"**/grammar/*/{run.result['name']}.json")]:
                path.unlink(missing_ok=True)
