"""The presets, the values that trials have tuned for an arm (the rows of tuned.csv), and those that follow the text."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lexicon.cli import require
from lexicon.settings import DEFAULTS, Values

# A preset replaces some of the defaults, which are the study's values.
SMALL: Values = dict(trunk="modern", n_layer=4, n_head=2, n_embd=64, block_size=128, vocab=18000, rank=16)
SMALL |= dict(optimizer="muon", lr=0.02, table_lr=0.03, beta2=0.99, weight_decay=0.0, repeat_decay=0.013)
SMALL |= dict(decay_gains=False, batch_size=16, windows="passes", schedule="trapezoid", tflops=25.0, negatives=1024)

LARGE = SMALL | dict(n_layer=8, n_head=6, n_embd=384, block_size=512, vocab=32000, rank=32, batch_size=32)
LARGE |= dict(lr=0.01, table_lr=0.015, muon_lr=0.01, weight_decay=0.02, tflops=20000.0, negatives=0)

AUTO = SMALL | dict(copy=4096, calibrate=True, even_units=True, repeat_decay=0.0)  # auto.py has the rest
AUTO_ON_A_GPU = AUTO | dict(tflops=2000.0, negatives=0)

CPU: Values = dict(n_layer=2, n_head=4, n_embd=128, block_size=64, batch_size=16, passes=1.0, lr=1.5e-3, table_lr=0.03)

TINY: Values = dict(n_layer=1, n_head=2, n_embd=64, block_size=64, batch_size=16, vocab=2000, rank=8, steps=200)
TINY |= dict(lr=5e-3, table_lr=0.04, warmup=10, eval_every=50)

PRESETS: dict[str, Values] = {"auto": AUTO, "study": {}, "small": SMALL, "large": LARGE, "cpu": CPU, "tiny": TINY}
TRIED_ON_THE_DEMO = "bpe-trained", "best"  # the arms that have had trials there, at tiny


def values(preset: str, tflops: float | None = None, on_a_gpu: bool = False) -> Values:
    """With 16 times its budget, `small` is twice as wide and twice as deep."""
    require(preset in PRESETS, f"unknown --preset={preset}; choose from {', '.join(PRESETS)}")
    if preset == "small" and tflops and SMALL["tflops"] < tflops < math.inf:
        n_head = round(SMALL["n_head"] * (tflops / SMALL["tflops"]) ** 0.25)
        if n_head > SMALL["n_head"]:  # the context doubles, and a step keeps its 2,048 tokens
            return SMALL | dict(n_head=n_head, n_embd=32 * n_head, n_layer=2 * n_head, block_size=256, batch_size=8)
    return AUTO_ON_A_GPU if preset == "auto" and on_a_gpu else PRESETS[preset]


def read_tuned() -> dict[tuple[str, str], Values]:
    """(preset, arm) -> the values in that row. An empty cell changes nothing."""
    table = {}
    with open(Path(__file__).with_name("tuned.csv"), encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            key = row.pop("preset"), row.pop("arm")
            table[key] = {flag: type(DEFAULTS[flag])(cell) for flag, cell in row.items() if cell}
    return table


TUNED = read_tuned()


def tuned_values(preset: str, kin: Sequence[str]) -> Values:
    """`kin` is the arms that an arm borrows from, and last the arm itself."""
    found: Values = {}
    for arm in kin:
        found |= TUNED.get((preset, arm), {})
    return found


# ---- `small` and `large` take these from the size of the text. docs/study/TUNING.md has the trials. ----

FOLLOW_THE_TEXT = "small", "large"
SMALL_TEXT = 350_000  # characters. Less text gets smaller batches, and fewer tokens
MOST_CHARS = 30e6  # that the trials cover
MANY_PASSES, LEAST_SHARE = 10, 0.25  # of the vocabulary: it shrinks from so many passes on, and to no less
CHARS_PER_TOKEN = 4  # to guess the passes before there are tokens
MOST_PASSES, MOST_DECAY = 100, 6.0  # that the decay's rule counts, and that it gives
CHARS_PER_TFLOP = 0.5e6  # about what one pass reads. Text that the budget does not reach asks for no more tokens


class Sizes(NamedTuple):
    vocab: float  # on a million characters
    least_vocab: int  # and one more for each character that takes several bytes
    decay: float  # times the steps of a pass, in a run of one pass
    fewest_uses: int = 2  # of a BPE's last merge. The other tokenizers stop at 2 by themselves


FREE, SHARED, WORDS = Sizes(5000, 330, 18, fewest_uses=4), Sizes(7500, 460, 22), Sizes(10000, 500, 18)


def most_tflops(chars: int) -> float:
    """With the trunk of `small`. A longer run would only learn the text by heart."""
    return rounded(26 * (chars / 1e6) ** 1.24)


def smallness(chars: int) -> float:
    return math.sqrt(min(chars / SMALL_TEXT, 1))


def batch_for(batch_size: int, block_size: int, chars: int) -> int:
    """A run on a small text is short, and would otherwise have too few steps."""
    if chars >= SMALL_TEXT:
        return batch_size
    as_small = SMALL["batch_size"] * SMALL["block_size"] / block_size  # the windows that hold as many tokens
    return max(round(min(batch_size, as_small) * smallness(chars)), 2)


def vocab_for(sizes: Sizes, chars: int, tflops: float | None, passes: float = 1, alphabet: int = 0) -> int:
    """A text that is read very often wants fewer tokens, since its rare ones would be learned by heart."""
    millions = min(chars, MOST_CHARS, CHARS_PER_TFLOP * (tflops or math.inf)) / 1e6
    share = min(max(MANY_PASSES / passes, LEAST_SHARE), 1)
    return max(int(rounded(share * smallness(chars) * sizes.vocab * millions**0.5)), sizes.least_vocab + alphabet)


def decay_for(sizes: Sizes, steps_per_pass: float, passes: float) -> float:
    """The weights should forget about as much in each pass. A run of a few passes has little to forget."""
    counted = min(passes, MOST_PASSES)
    growth = counted ** (1 / 6) * max(counted / MANY_PASSES, 1) ** 0.4
    return rounded(min(sizes.decay * growth / steps_per_pass, passes / 3, MOST_DECAY))


def rounded(value: float) -> float:
    return float(f"{value:.2g}")
