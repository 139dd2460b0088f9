"""A model that has read some texts, and takes one more token of each at a time."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lexicon.model import GPT, rotation
from lexicon.training import scoring


class Past:
    """One block's keys and values of the tokens that it has read."""

    def __init__(self) -> None:
        self.kept: list[Tensor] = []

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """As model.attend, for a whole window at first, and after that for one token."""
        is_first, new = not self.kept, [k.transpose(1, 2), v.transpose(1, 2)]
        self.kept = new if is_first else [torch.cat(pair, 2) for pair in zip(self.kept, new, strict=True)]
        keys, values = self.kept
        attended = F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, is_causal=is_first)
        return attended.transpose(1, 2).flatten(2)


class Reader:
    """It starts with one text, which may branch. Its windows are the score's, so its probabilities are too.

    Our own blocks keep their keys and values. A user's model reads its whole window for each token.
    """

    def __init__(self, model: GPT, ids: list[int], is_ours: bool) -> None:
        self.model, self.is_ours, self.table, config = model, is_ours, model.table(), model.config
        self.reach = scoring.Memory(model.copy_head).reach + 1
        self.turns = rotation(self.table.new_empty(1, config.block_size, 1, config.n_embd // config.n_head))
        self.ids = torch.tensor([ids], device=self.table.device)
        self.h = self.table.new_empty(1, 0, config.n_embd)  # the states that the copy head can reach, and the last
        self.pasts: list[Past] = []
        for start, first, stop in scoring.windows(len(ids), config.block_size):
            if stop > len(ids) - self.reach:
                self.remember(self.read(self.ids[:, start:stop])[:, first - start :])

    def remember(self, h: Tensor) -> None:
        self.h = torch.cat([self.h, h], 1)[:, -self.reach :]

    def read(self, window: Tensor) -> Tensor:
        """The states of a new window."""
        self.in_window = 0
        self.pasts = [Past() for _ in self.model.blocks] if self.is_ours else []
        return self.read_more(window)

    def read_more(self, ids: Tensor) -> Tensor:
        model, places = self.model, slice(self.in_window, self.in_window + ids.shape[1])
        self.in_window = places.stop
        if not self.is_ours:
            return model.hidden(ids, self.table)
        x, turn = F.embedding(ids, self.table), (self.turns[0][places], self.turns[1][places])
        if model.config.trunk == "gpt2":
            x = x + model.position[places]
        for block, past in zip(model.blocks, self.pasts, strict=True):
            x = block(x, past.attend, turn)
        return model.norm(x)

    def advance(self, tokens: list[int], rows: list[int] | None = None) -> None:
        """Text i becomes that of rows[i], and tokens[i] after it."""
        size = self.model.config.block_size
        if rows is not None:
            index = self.ids.new_tensor(rows)
            self.ids, self.h = self.ids.index_select(0, index), self.h.index_select(0, index)
            for past in self.pasts:
                past.kept = [kept.index_select(0, index) for kept in past.kept]
        new = self.ids.new_tensor(tokens)[:, None]
        self.ids = torch.cat([self.ids[:, -max(self.reach, size) :], new], 1)
        if self.is_ours and self.in_window < size:
            self.remember(self.read_more(new))
        else:  # a full window drops its older half
            length = self.in_window + 1 - (max(size // 2, 1) if self.in_window == size else 0)
            self.remember(self.read(self.ids[:, -length:])[:, -1:])

    def probabilities(self) -> np.ndarray:
        """[texts, V] of each text's next token."""
        model = self.model
        logits = F.linear(self.h[:, -1:], self.table) if self.is_ours else model(self.ids[:, -self.in_window :])[:, -1:]
        p = logits.softmax(-1)
        if model.copy_head:
            p = model.copy_head.probabilities(self.h, self.ids[:, -self.h.shape[1] :].roll(-1, 1), p)
        return p[:, 0].cpu().numpy()
