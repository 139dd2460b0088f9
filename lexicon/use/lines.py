"""The bits of lines that each stand alone."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from lexicon.tokenizer.tokens import Tokenizer
from lexicon.training import scoring


def by_length(lengths: Sequence[int], context: int, batch_tokens: int) -> Iterator[list[int]]:
    """Batches of the lines' numbers, the longest first. A batch's lines are nearly as long, so little is padded."""
    batch: list[int] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if batch:
            longest = lengths[batch[0]]
            is_full = (len(batch) + 1) * min(longest, context) > batch_tokens
            if is_full or (longest - lengths[i]) * len(batch) > batch_tokens / 4:
                yield batch
                batch = []
        batch.append(i)
    if batch:
        yield batch


@torch.no_grad()
def bits_of(model: scoring.Model, tokenizer: Tokenizer, paragraphs: Sequence[str]) -> list[float]:
    """Of each paragraph and the separator that ends it, after a separator. A long one is read in windows."""
    encoded, context = tokenizer.encode_paragraphs(paragraphs), model.config.block_size
    lengths, device = [len(ids) for ids in encoded], next(model.parameters()).device
    bits = np.zeros(len(encoded))
    for batch in by_length(lengths, context, scoring.batch_tokens_of(model, device)):
        longest = lengths[batch[0]]
        padded = np.full((len(batch), longest + 1), tokenizer.separator)  # all is causal, so padding changes nothing
        for row, i in enumerate(batch):
            padded[row, 1 : lengths[i] + 1] = encoded[i]
        ids, memory, nats = torch.from_numpy(padded).to(device), scoring.Memory(scoring.copy_head_of(model)), []
        for start, first, stop in scoring.windows(longest, context):
            scored = (torch.arange(start, stop, device=device) >= first).expand(len(batch), -1)
            nats.append(memory.nats(scoring.read(model, ids[:, start : stop + 1], scored), len(batch)))
        is_real = np.arange(longest) < np.array([lengths[i] for i in batch])[:, None]
        bits[batch] = torch.cat(nats, 1).cpu().double().numpy().sum(1, where=is_real) / math.log(2)
    return bits.tolist()
