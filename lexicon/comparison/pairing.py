"""Results of runs: read them, and pair by seed those that differ in nothing but their arm."""

import json
import math
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from lexicon import cli
from lexicon.run import arms
from lexicon.run.origins import origins_of
from lexicon.settings import DECAYS, FLAGS, METHOD, method_of

Result = dict[str, Any]
NUMBERS = "seed", "bits_per_char", "paragraphs", "train_tokens", "steps", "best_step", "flops"


def load(path: Path) -> Result:
    return parse(path.read_bytes(), str(path))


def parse(text: bytes, place: str) -> Result:
    """A run's result, with all that its readers go on to trust."""
    try:
        result = json.loads(text)
        numbers = {key: result[key] for key in NUMBERS} | {key: result["parameters"][key] for key in ("table", "trunk")}
        for key, value in numbers.items():
            if not 0 <= value < math.inf or (key in ("steps", "best_step", "flops") and value == 0):
                raise ValueError(f"{key} is {value}")
        lacks = {"arm", "dictionary_sha256"} - result.keys()
        lacks |= {"data", "preset", "arm", "seed", "vocab"} - result["config"].keys()
        if lacks:
            raise KeyError(min(lacks))
        setting(result), departures(result)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise cli.InputError(f"{place} is not a run's result ({cause}); restore or remove it") from error
    return result


def setting(result: Result) -> dict[str, Any]:
    """All that made a run what it is, but for its arm and its seed."""
    method = method_of(result["config"])
    del method["arm"], method["seed"]
    text = {f"{split} text": digest for split, digest in result["corpus_sha256"].items()}
    text |= {"first run": result["init_sha256"]} if result.get("init_sha256") else {}
    return method | text | {key: result["hardware"][key] for key in ("device", "dtype")}


def has_fixed_sizes(result: Result) -> bool:
    """Up to 0.2.0 the vocabulary came from --language and not from the text, and the decay from the passes alone."""
    return origins_of(result["config"])[0].get("vocab") == "language"


def tuned_for(result: Result) -> set[str]:
    """The flags at which a run's arm has values of its own: those that were tuned for it, or that followed its text."""
    chosen_by, departed = origins_of(result["config"])
    return {name for name, by in chosen_by.items() if by != "preset" and FLAGS[name].role == METHOD} - set(departed)


def departures(result: Result) -> dict[str, Any]:
    """The flags by which a run departs from what its preset gives its arm."""
    departed = set(origins_of(result["config"])[1]) - {"arm", "seed", "preset"}
    return {name: value for name, value in method_of(result["config"]).items() if name in departed}


def same_dictionary(a: Result, b: Result) -> bool:
    """Up to 0.3.0, a dictionary's hash was that of its links."""
    key = "dictionary_sha256" if "links_sha256" in a and "links_sha256" in b else "links_sha256"
    return a.get(key, a["dictionary_sha256"]) == b.get(key, b["dictionary_sha256"])


def differing(a: Result, b: Result) -> set[str]:
    """The values that a preset has tuned for an arm are part of that arm, and no difference."""
    first, second = setting(a), setting(b)
    tuned: set[str] = set()
    if a["config"]["arm"] != b["config"]["arm"]:
        tuned = (tuned_for(a) | tuned_for(b)) - {"preset", "spend"}
    if has_fixed_sizes(a) != has_fixed_sizes(b):
        tuned -= {"vocab", *DECAYS}
    tuned -= {*departures(a), *departures(b)}
    if a["config"].get("negatives", 0) == b["config"].get("negatives", 0):  # though one has too few tokens to sample
        tuned.add("negatives")
    if "constant" in (first["schedule"], second["schedule"]):  # which has no passes
        tuned.add("passes")
    return {key for key in first | second if first.get(key) != second.get(key)} - tuned


def by_seed(results: Sequence[Result], arm: str) -> dict[int, Result]:
    runs = [result for result in results if result["arm"] == arm]
    seeds = {run["seed"]: run for run in runs}
    cli.require(len(seeds) == len(runs), f"a seed of {arm} has two results; remove one")
    return dict(sorted(seeds.items()))


def differences(results: Sequence[Result], first: str, second: str) -> dict[int, float]:
    """seed -> the first arm's bits/char less the second's, for the seeds that both have."""
    runs = [result for result in results if result["arm"] in (first, second)]
    keys = set()
    for a, b in combinations(runs, 2):
        keys |= differing(a, b)
        forests = [arms.row(arms.stands_for(run["config"])).forest for run in (a, b)]
        if forests[0] == forests[1] and not same_dictionary(a, b):
            keys.add("dictionary")
        if a["arm"] == b["arm"] and a.get("arm_sha256") != b.get("arm_sha256"):
            keys.add("the arm's file")
    cli.require(not keys, f"cannot pair {first} with {second}: their runs differ in {', '.join(sorted(keys))}")
    firsts, seconds = by_seed(runs, first), by_seed(runs, second)
    return {seed: firsts[seed]["bits_per_char"] - seconds[seed]["bits_per_char"] for seed in firsts if seed in seconds}
