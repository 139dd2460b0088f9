import torch

import lexicon


class Gated(lexicon.GPT):
    def __init__(self, config, embedding):
        super().__init__(config, embedding)
        self.gate = torch.nn.Linear(config.n_embd, config.n_embd)

    def hidden(self, ids, table):
        h = super().hidden(ids, table)
        return h * self.gate(h).sigmoid()


model = Gated
