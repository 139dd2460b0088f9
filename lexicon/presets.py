"""The presets, the values that trials have tuned for an arm, and the sizes that follow the text.

The tuned values are the rows of tuned.csv. A row with a corpus says that the arm had trials on it, and holds only
there; it may set the vocabulary and the decay. A row without one holds on any text. An empty cell changes nothing.
"""

import csv
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lexicon.cli import require
from lexicon.model import GPTConfig

Values = dict[str, Any]  # flag -> value

# `study` has every flag that a preset may set, and the others replace some of its values.
STUDY: Values = dict(trunk="gpt2", n_layer=6, n_head=6, n_embd=384, block_size=512, vocab=16000, rank=32)
STUDY |= dict(optimizer="adamw", lr=6e-4, table_lr=0.0, muon_lr=0.02, beta2=0.999, grad_clip=1.0)
STUDY |= dict(weight_decay=0.1, repeat_decay=0.0, batch_size=24, windows="random", negatives=0)
STUDY |= dict(schedule="onecycle", steps=None, tflops=None, passes=2.0, warmup=200, eval_every=250, patience=5)

SMALL: Values = dict(trunk="modern", n_layer=4, n_head=2, n_embd=64, block_size=128, vocab=18000, rank=16)
SMALL |= dict(optimizer="muon", lr=0.02, table_lr=0.03, beta2=0.99, weight_decay=0.0, repeat_decay=0.013)
SMALL |= dict(batch_size=16, windows="passes", schedule="trapezoid", tflops=25.0, negatives=1024)

LARGE = SMALL | dict(n_layer=8, n_head=6, n_embd=384, block_size=512, vocab=32000, rank=32, batch_size=32)
LARGE |= dict(lr=0.01, table_lr=0.015, muon_lr=0.01, weight_decay=0.02, tflops=20000.0, negatives=0)

CPU: Values = dict(n_layer=2, n_head=4, n_embd=128, block_size=64, batch_size=16, passes=1.0, lr=1.5e-3, table_lr=0.03)

TINY: Values = dict(n_layer=1, n_head=2, n_embd=64, block_size=64, batch_size=16, vocab=2000, rank=8, steps=200)
TINY |= dict(lr=5e-3, table_lr=0.04, warmup=10, eval_every=50)

PRESETS = {"study": STUDY, "small": SMALL, "large": LARGE, "cpu": CPU, "tiny": TINY}


def read_tuned() -> dict[tuple[str, str, str], Values]:
    """(preset, arm, corpus) -> the values in that row."""
    table = {}
    with open(Path(__file__).with_name("tuned.csv"), encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            key = row.pop("preset"), row.pop("arm"), row.pop("corpus")
            table[key] = {flag: type(STUDY[flag])(cell) for flag, cell in row.items() if cell}
    return table


TUNED = read_tuned()

# The start of a training text's hash -> its name in tuned.csv. More of the same corpus has the same values, untried.
TRIED = {"d2d0e99a9b55": "languages/fi", "b2dcda709165": "languages/ru"}
TRIED |= {"2bb51116968e": "languages/de", "546b9c192a4c": "wiki"}
KNOWN = TRIED | {"7d8781e6e6a0": "languages/fi", "4fe7b03135d7": "languages/ru", "75b123b4fb14": "wiki"}


def known_corpus(config: Values, sha256: str) -> str:
    """The trials were at `small`. A lower budget reads a part of the text, and wants fewer tokens."""
    short = not config["steps"] and (config.get("tflops") or math.inf) < SMALL["tflops"]
    return KNOWN.get(sha256[:12], "") if config["preset"] == "small" and not short else ""


def tuned_values(preset: str, kin: Sequence[str], corpus: str = "") -> Values:
    """`kin` is the arms that an arm borrows from, and last the arm itself."""
    found: Values = {}
    for arm in kin:
        found |= TUNED.get((preset, arm, ""), {}) | TUNED.get((preset, arm, corpus), {})
    return found


def values(preset: str, kin: Sequence[str], tflops: float | None = None, corpus: str = "") -> Values:
    """What a preset gives an arm. With 16 times its budget, `small` is twice as wide and twice as deep."""
    require(preset in PRESETS, f"unknown --preset={preset}; choose from {', '.join(PRESETS)}")
    found = STUDY | PRESETS[preset] | tuned_values(preset, kin, corpus)
    if preset == "small" and tflops and found["tflops"] < tflops < math.inf:
        n_head = round(found["n_head"] * (tflops / found["tflops"]) ** 0.25)
        if n_head > found["n_head"]:  # the context doubles, and a step keeps its 2,048 tokens
            found |= dict(n_head=n_head, n_embd=32 * n_head, n_layer=2 * n_head, block_size=256, batch_size=8)
    return found


# ---- On any other text, `small` and `large` take these from its size. docs/TUNING.md has its trials. ----

FOLLOW_THE_TEXT = "small", "large"
OF_THE_TEXT = "vocab", "weight_decay", "repeat_decay"
MOST_CHARS = 30e6  # that the trials cover
MANY_PASSES, LEAST_SHARE = 10, 0.25  # of the vocabulary: it shrinks from so many passes on, and to no less
CHARS_PER_TOKEN = 4  # to guess the passes before there are tokens
MOST_PASSES, MOST_DECAY = 100, 2.0  # each is over twice the most of any trial
CHARS_PER_TFLOP = 0.5e6  # about what one pass reads. Text that the budget does not reach asks for no more tokens


class Sizes(NamedTuple):
    vocab: float  # on a million characters
    decay: float  # times the steps of a pass, in a run of one pass
    fewest_uses: int = 2  # of a BPE's last merge. The other tokenizers stop at 2 by themselves


FREE, SHARED, WORDS = Sizes(5000, 18, fewest_uses=4), Sizes(7500, 22), Sizes(10000, 18)


def vocab_for(sizes: Sizes, chars: int, tflops: float | None, passes: float = 1) -> int:
    """A text that is read very often wants fewer tokens, since its rare ones would be learned by heart."""
    millions = min(chars, MOST_CHARS, CHARS_PER_TFLOP * (tflops or math.inf)) / 1e6
    share = min(max(MANY_PASSES / passes, LEAST_SHARE), 1)
    return max(int(rounded(share * sizes.vocab * millions**0.5)), 500)


def decay_for(sizes: Sizes, steps_per_pass: float, passes: float) -> float:
    """The weights should forget about as much in each pass, or a small text is learned by heart."""
    return rounded(min(sizes.decay * min(passes, MOST_PASSES) ** (1 / 6) / steps_per_pass, MOST_DECAY))


def rounded(value: float) -> float:
    return float(f"{value:.2g}")


def trunk_of(config: Values) -> GPTConfig:
    return GPTConfig(*[config[key] for key in ("n_layer", "n_head", "n_embd", "block_size", "trunk")])
