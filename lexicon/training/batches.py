"""The batch of each step. It depends on the seed and the step, and on no state, so a resumed run gets the same."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lexicon.hardware import Machine
from lexicon.settings import Config
from lexicon.tokenizer.shards import Tokens
from lexicon.training.recut import Recut
from lexicon.training.sampled_softmax import count


class Batches:
    def __init__(self, tokens: Tokens, cfg: Config, machine: Machine, spellings: Sequence[bytes] = ()) -> None:
        """`spellings` has the bytes of each token, which --recut needs."""
        self.tokens, self.cfg, self.machine = tokens, cfg, machine
        self.recut = Recut(spellings, count(tokens, len(spellings)), cfg.recut) if cfg.recut and spellings else None

    def at(self, step: int, recut: bool = False) -> Tensor:
        """This rank's share of the step's windows: [B, T + 1]."""
        tokens, machine = self.tokens, self.machine
        starts = list(self.starts_in_passes(step) if self.cfg.windows == "passes" else self.random_starts(step))
        windows = []
        for start in starts[machine.rank :: machine.world]:
            end = start + self.cfg.block_size + 1
            windows.append(np.concatenate([tokens[start:end], tokens[: max(end - len(tokens), 0)]]))  # round the ring
        ids = np.stack(windows)
        if recut and self.recut:
            draws = np.random.default_rng([self.cfg.seed, step, 4]).random((len(starts), ids.shape[1]))
            ids = self.recut(ids, draws[machine.rank :: machine.world])
        batch = torch.from_numpy(ids)
        if machine.device.type == "cuda":
            return batch.pin_memory().to(machine.device, non_blocking=True)  # the host does not wait for the GPU
        return batch.to(machine.device)

    def random_starts(self, step: int) -> np.ndarray:
        rng = np.random.default_rng([self.cfg.seed, step])
        return rng.integers(len(self.tokens) - self.cfg.block_size, size=self.cfg.batch_size)

    def starts_in_passes(self, step: int) -> Iterator[int]:
        cfg, n_tokens = self.cfg, len(self.tokens)
        for window in range(step * cfg.batch_size, (step + 1) * cfg.batch_size):
            number, place = divmod(window, math.ceil(n_tokens / cfg.block_size))
            yield starts_of_pass(n_tokens, cfg.block_size, cfg.seed, number)[place]


@lru_cache(maxsize=2)
def starts_of_pass(n_tokens: int, block_size: int, seed: int, number: int) -> np.ndarray:
    """Windows that tile the stream as a ring, from a random token, in a random order."""
    rng = np.random.default_rng([seed, number, 1])
    first = rng.integers(n_tokens)
    return (first + block_size * rng.permutation(math.ceil(n_tokens / block_size))) % n_tokens
