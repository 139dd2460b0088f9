"""Cut some of a batch's tokens in two. Else a model never sees how the words of its vocabulary would be spelled.

New words are spelled in pieces, as the rare tokens would be if the text had lacked them. So those are cut most often.
"""

from collections.abc import Sequence

import numpy as np

RARE = 10  # a token that the text has so often is cut half as often as the rarest
SHARE = 0.87  # of the steps are cut. The last ones teach the model to spell a word as the tokenizer does


def halves_of(spellings: Sequence[bytes], counts: np.ndarray) -> np.ndarray:
    """[V, 2]: the commonest two tokens that spell each one, or -1 where there are none."""
    number = {spelling: i for i, spelling in enumerate(spellings)}
    halves = np.full((len(spellings), 2), -1)
    for i, spelling in enumerate(spellings):
        pairs = [(number.get(spelling[:n], -1), number.get(spelling[n:], -1)) for n in range(1, len(spelling))]
        if known := [pair for pair in pairs if -1 not in pair]:
            halves[i] = max(known, key=lambda pair: (counts[pair[0]] + 1) * (counts[pair[1]] + 1))
    return halves


class Recut:
    def __init__(self, spellings: Sequence[bytes], counts: np.ndarray, chance: float) -> None:
        self.halves = halves_of(spellings, counts)
        self.chances = chance * RARE / (RARE + counts) * (self.halves[:, 0] >= 0)

    def __call__(self, windows: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Windows of as many tokens, which spell the start of the same text. Each token has a uniform draw."""
        whole = np.stack([windows, np.full_like(windows, -1)], -1)
        pairs = np.where((draws < self.chances[windows])[..., None], self.halves[windows], whole)
        tokens = pairs.reshape(len(windows), -1)
        return np.take_along_axis(tokens, np.argsort(tokens < 0, kind="stable")[:, : windows.shape[1]], 1)
