"""An arm with a model of its own: before the blocks, each token takes in a learned share of the token before it.

python compare.py --data=demo --arms=portable-best,examples/smear.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lexicon

BASE = "portable-best"


class Smear(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:  # [B, T, d]
        return x + self.share * F.pad(x, (0, 0, 1, -1))


def model(config: lexicon.GPTConfig, embedding: nn.Embedding) -> lexicon.GPT:
    gpt = lexicon.GPT(config, embedding)
    gpt.blocks.insert(0, Smear(config.n_embd))
    return gpt
