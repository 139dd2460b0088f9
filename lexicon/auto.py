"""The rule of --preset=auto: a run's sizes and regularisation, from its text and its budget.

docs/study/AUTO.md has the trials that it rests on.
"""

import math

from lexicon.presets import MOST_CHARS, MOST_DECAY, SHARED, Sizes, rounded
from lexicon.settings import Values

OF_THE_TEXT = "n_layer", "n_head", "n_embd", "block_size", "batch_size", "vocab", "lr", "table_lr", "muon_lr"
OF_THE_PASSES = "weight_decay", "dropout", "table_dropout", "recut", "final_lr", "average"
VOCAB = 14000  # on a million characters. With its rare tokens recut, even a free table can use so many


def most_tflops(chars: int) -> float:
    """From 70 to 110 passes, after which a text has no more to teach."""
    return rounded(max(400 * (chars / 1e6) ** 1.65, 0.5))


def shape_for(tflops: float) -> Values:
    """It follows the budget alone, so all arms get the same."""
    width = 64 * (tflops / 2) ** 0.2
    head = 32 if width < 240 else 64
    n_head = max(round(width / head), 2)
    context = 128 if width < 144 else 256 if width < 300 else 512
    batch_tokens = 2 ** round(math.log2(800 * tflops ** (1 / 3)))
    shape = dict(n_layer=max(round(2.3 * tflops**0.14), 2), n_head=n_head, n_embd=head * n_head, block_size=context)
    return shape | dict(batch_size=max(batch_tokens // context, 2))


def vocab_for(sizes: Sizes, chars: int, tflops: float, alphabet: int) -> int:
    """As many tokens as the text has uses for, and as the budget can pay for in the head."""
    of_the_text = VOCAB * (min(chars, MOST_CHARS) / 1e6) ** 0.65
    of_the_budget = 4000 * math.sqrt(2) ** round(0.4 * math.log2(tflops))  # in steps, so that budgets share tokens
    return max(int(rounded(min(of_the_text, of_the_budget))), sizes.least_vocab + alphabet)


def rate_share(n_embd: int) -> float:
    """A wide model wants lower rates."""
    return min(math.sqrt(96 / n_embd), 1)


def for_passes(sizes: Sizes, n_embd: int, passes: float, steps_per_pass: float) -> Values:
    """The more often a model reads its text, the more it must be kept from learning it by heart."""
    repeats = min(max(math.log2(passes) / 4, 0), 1)  # from 0 at one pass to 1 at sixteen
    excess = min(max(math.log2(passes / 24) / 1.5, 0), 1)  # from 24 passes to 68, where noise does more than decay
    forgetting = sizes.decay * min(passes, 10) ** (1 / 6) * (n_embd / 64) ** 0.25 / rate_share(n_embd)
    values = dict(weight_decay=min(forgetting * (1 - 0.3 * excess) / steps_per_pass, passes / 3, MOST_DECAY))
    if sizes == SHARED:
        values |= dict(table_dropout=0.12 * repeats**2 + 0.07 * excess, dropout=0.1 * excess)
    else:  # a free table has no parts to leave out
        values |= dict(table_dropout=0.0, dropout=0.08 * repeats**2)
    values |= dict(recut=min(repeats, 0.6))
    values |= dict(final_lr=0.05 + 0.15 * repeats, average=0.03 + 0.09 * repeats)
    return {name: rounded(value) for name, value in values.items()}
