"""Cut some of a batch's tokens in two. Else a model never sees how the words of its vocabulary would be spelled.

New words are spelled in pieces, as the rare tokens would be if the text had lacked them. So those are cut most often.
"""

from collections.abc import Sequence

import numpy as np

RARE = 10  # a token that the text has so often is cut half as often as the rarest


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
    def __init__(self, spellings: Sequence[bytes], counts: np.ndarray, share: float, rare: float = RARE) -> None:
        self.halves = halves_of(spellings, counts)
        self.chances = share * rare / (rare + counts) * (self.halves[:, 0] >= 0)

    def __call__(self, window: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """As many tokens, which spell the start of the same text."""
        is_cut = rng.random(len(window)) < self.chances[window]
        pairs = np.where(is_cut[:, None], self.halves[window], np.stack([window, np.full_like(window, -1)], 1))
        return pairs[pairs >= 0][: len(window)]
