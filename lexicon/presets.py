"""The presets, and the values that trials have tuned for an arm.

Those are the rows of tuned.csv. A row with a language says that the arm had trials in it, and holds only there. A row
without one holds in any language. An empty cell keeps the value that the arm has otherwise.
"""

import csv
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lexicon.cli import require
from lexicon.model import GPTConfig

Values = dict[str, Any]  # flag -> value

# `study` has every flag that a preset may set, and the others replace some of its values.
STUDY: Values = dict(trunk="gpt2", n_layer=6, n_head=6, n_embd=384, block_size=512, vocab=16000, rank=32)
STUDY |= dict(optimizer="adamw", lr=6e-4, table_lr=0.0, muon_lr=0.02, beta2=0.999, grad_clip=1.0)
STUDY |= dict(weight_decay=0.1, repeat_decay=0.0, batch_size=24, windows="random")
STUDY |= dict(schedule="onecycle", steps=None, tflops=None, passes=2.0, warmup=200, eval_every=250, patience=5)

SMALL: Values = dict(trunk="modern", n_layer=4, n_head=2, n_embd=64, block_size=128, vocab=18000, rank=16)
SMALL |= dict(optimizer="muon", lr=0.02, table_lr=0.03, beta2=0.99, weight_decay=0.0, repeat_decay=0.013)
SMALL |= dict(batch_size=16, windows="passes", schedule="trapezoid", tflops=25.0)

LARGE = SMALL | dict(n_layer=8, n_head=6, n_embd=384, block_size=512, vocab=32000, rank=32, batch_size=32)
LARGE |= dict(lr=0.01, table_lr=0.015, muon_lr=0.01, weight_decay=0.02, tflops=20000.0)

CPU: Values = dict(n_layer=2, n_head=4, n_embd=128, block_size=64, batch_size=16, passes=1.0, lr=1.5e-3, table_lr=0.03)

TINY: Values = dict(n_layer=1, n_head=2, n_embd=64, block_size=64, batch_size=16, vocab=2000, rank=8, steps=200)
TINY |= dict(lr=5e-3, table_lr=0.04, warmup=10, eval_every=50)

PRESETS = {"study": STUDY, "small": SMALL, "large": LARGE, "cpu": CPU, "tiny": TINY}


def read_tuned() -> dict[tuple[str, str, str], Values]:
    """(preset, arm, language) -> the values in that row."""
    table = {}
    with open(Path(__file__).with_name("tuned.csv"), encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            key = row.pop("preset"), row.pop("arm"), row.pop("language")
            table[key] = {flag: type(STUDY[flag])(cell) for flag, cell in row.items() if cell}
    return table


TUNED = read_tuned()


def tuned_values(preset: str, kin: Sequence[str], language: str) -> Values:
    """`kin` is the arms that an arm borrows from, and last the arm itself."""
    found: Values = {}
    for arm in kin:
        found |= TUNED.get((preset, arm, ""), {}) | TUNED.get((preset, arm, language), {})
    return found


def values(preset: str, kin: Sequence[str], tflops: float | None = None, language: str = "en") -> Values:
    """What a preset gives an arm. With 16 times its budget, `small` is twice as wide and twice as deep."""
    require(preset in PRESETS, f"unknown --preset={preset}; choose from {', '.join(PRESETS)}")
    found = STUDY | PRESETS[preset] | tuned_values(preset, kin, language)
    if preset == "small" and tflops and found["tflops"] < tflops < math.inf:
        n_head = round(found["n_head"] * (tflops / found["tflops"]) ** 0.25)
        if n_head > found["n_head"]:  # the context doubles, and a step keeps its 2,048 tokens
            found |= dict(n_head=n_head, n_embd=32 * n_head, n_layer=2 * n_head, block_size=256, batch_size=8)
    return found


def trunk_of(config: Values) -> GPTConfig:
    return GPTConfig(*[config[key] for key in ("n_layer", "n_head", "n_embd", "block_size", "trunk")])
