"""What chose each value of a stored config. Runs up to 0.3.0 did not record that, so it is read off their presets."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lexicon.settings import DECAYS, FLAGS, OLDER, Config, method_of, negatives_of

RELEASED = json.loads(Path(__file__).with_name("presets-0.3.0.json").read_text(encoding="utf-8"))  # never retune these


def config_of(stored: Mapping[str, Any]) -> Config:
    values = OLDER | {name: stored[name] for name in [*FLAGS, "base"] if name in stored}
    chosen_by, departures = origins_of(stored)
    return Config(**values, chosen_by=chosen_by, departures=departures)


def origins_of(stored: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """A config's `chosen_by` and `departures`. In 0.2.0, the `language` chose the vocabulary of small and large."""
    if "chosen_by" in stored:
        return dict(stored["chosen_by"]), list(stored["departures"])
    method, preset = method_of(stored), stored["preset"]
    arm = stored.get("base") or stored["arm"]
    arm = "bpe-trained" if arm.partition(":")[0].endswith((".py", ".json")) else arm

    usual = RELEASED["presets"][preset] | grown(preset, method["tflops"])
    tuned = RELEASED["arms"].get(f"{preset} {arm}", {})
    chosen_by = dict.fromkeys(tuned, "arm")
    usual |= tuned
    if preset in ("small", "large") and stored.get("from_text") is None:
        by_language = RELEASED["vocab of small by language"].get(stored.get("language", "en"), {})
        usual["vocab"] = by_language.get(arm, usual["vocab"]) if preset == "small" else usual["vocab"]
        chosen_by["vocab"] = "language"
    elif preset in ("small", "large"):
        usual |= {name: method[name] if name in stored["from_text"] else None for name in ("vocab", *DECAYS)}
        usual["weight_decay"] = usual["weight_decay"] or RELEASED["presets"][preset]["weight_decay"]
        chosen_by |= dict.fromkeys(stored["from_text"], "text")
    usual["table_lr"] = usual["table_lr"] or usual["lr"]
    usual["negatives"] = negatives_of(method | {"negatives": usual["negatives"]})
    departures = [name for name, value in method.items() if value not in (None, usual.get(name, value))]
    return chosen_by | {name: "flag" for name in departures if chosen_by.get(name) != "language"}, departures


def grown(preset: str, tflops: float | None) -> dict[str, int]:
    n_head = round(2 * (tflops / 25) ** 0.25) if preset == "small" and tflops else 2
    shape = dict(n_head=n_head, n_embd=32 * n_head, n_layer=2 * n_head, block_size=256, batch_size=8)
    return shape if n_head > 2 else {}
