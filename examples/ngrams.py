"""An arm with a table of its own: a token is its own row plus hashed character n-grams, as in fastText.

python compare.py --data=demo --arms=bpe-trained,examples/ngrams.py,examples/ngrams.py:longest=3
"""

import zlib

import torch
import torch.nn.functional as F

from lexicon import ComputedEmbedding

buckets = 4096  # vectors that all n-grams share
longest = 5  # characters in an n-gram; the shortest has 2
weight = 0.5  # of a token's n-grams together, against its own row


class Ngrams(ComputedEmbedding):
    def __init__(self, tokens: list[str], dim: int) -> None:
        super().__init__()
        self.own = torch.nn.Parameter(0.02 * torch.randn(len(tokens), dim))  # the baseline's start
        self.shared = torch.nn.Parameter(torch.zeros(buckets, dim))
        grams: list[int] = []
        starts, weights = [], []
        for token in tokens:
            marked = f"<{token.strip().lower()}>"
            found = [marked[i : i + n] for n in range(2, longest + 1) for i in range(len(marked) - n + 1)]
            starts.append(len(grams))
            grams += [zlib.crc32(gram.encode()) % buckets for gram in found]  # hash() differs between processes
            weights += [weight / len(found) ** 0.5] * len(found)
        self.grams = torch.nn.Buffer(torch.tensor(grams))
        self.starts = torch.nn.Buffer(torch.tensor(starts))
        self.weights = torch.nn.Buffer(torch.tensor(weights))

    def table(self) -> torch.Tensor:
        sums = F.embedding_bag(self.grams, self.shared, self.starts, mode="sum", per_sample_weights=self.weights)
        return self.own + sums  # [V, d]

    def flops(self) -> int:
        """Forward and backward. torch counts only matrix products."""
        return 2 * 2 * len(self.grams) * self.shared.shape[1]


def embedding(tokens: list[str], dim: int) -> Ngrams:
    return Ngrams(tokens, dim)
