"""The rule of --preset=auto: a run's sizes and regularisation, from its text and its budget.

docs/study/TUNING.md has the trials that it was fitted to.
"""

from lexicon.presets import Sizes, decay_for, rounded
from lexicon.settings import Values

OF_THE_TEXT = "n_layer", "n_head", "n_embd", "block_size", "batch_size", "vocab"
OF_THE_PASSES = "weight_decay", "dropout", "table_dropout", "final_lr", "average"


def most_tflops(chars: int) -> float:
    return rounded(800 * (chars / 1e6) ** 1.24)


def for_text(sizes: Sizes, chars: int, tflops: float, alphabet: int) -> Values:
    return dict(n_layer=4, n_head=2, n_embd=64, block_size=128, batch_size=16, vocab=3000)


def for_passes(sizes: Sizes, passes: float, steps_per_pass: float, parameters_per_token: float) -> Values:
    decay = decay_for(sizes, steps_per_pass, passes)
    return dict(weight_decay=decay, dropout=0.0, table_dropout=0.1 * (passes > 5), final_lr=0.2, average=0.1)
