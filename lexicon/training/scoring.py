"""The score: the bits that a model needs for a text, with every token counted once."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from lexicon import cli, corpus
from lexicon.hardware import Machine
from lexicon.model import GPT, attend
from lexicon.tokenizer.shards import Tokens
from lexicon.training.head import exponentiate, fast_head_loss
from lexicon.training.word_bits import WordBits

BATCH_TOKENS = 2048  # that are scored at once; a GPU takes more of our own models
OPENING = 5000  # the fewest characters on which a learning curve rests
STRETCH = 512  # tokens in the windows that --adapt scores between two updates

Model = Any  # a GPT, or any module that turns ids into logits and has a `config.block_size`


def windows(n_tokens: int, context: int) -> Iterator[tuple[int, int, int]]:
    """(start, first, stop): the window predicts tokens start..stop, and scores those from `first` on.

    Windows overlap by half, and each scores only what the one before it did not: every token once.
    """
    start = first = 0
    while first < n_tokens:
        stop = min(start + context, n_tokens)
        yield start, first, stop
        start, first = start + max(context // 2, 1), stop


def batches(
    tokens: Tokens, separator: int, context: int, batch_tokens: int, machine: Machine
) -> Iterator[tuple[Tensor, Tensor, np.ndarray]]:
    """This rank's windows: ids [B, T + 1], which targets are scored [B, T], and where those stand in the stream."""
    mine = islice(windows(len(tokens), context), machine.rank, None, machine.world)
    with tqdm(desc="scoring", total=len(tokens) // machine.world, leave=False, disable=machine.rank > 0 or None) as bar:
        while batch := list(islice(mine, max(batch_tokens // context, 1))):
            ids = np.full((len(batch), context + 1), separator)  # attention is causal, so padding changes nothing
            scored = np.zeros((len(batch), context), dtype=bool)
            for i, (start, first, stop) in enumerate(batch):
                ids[i, int(start == 0) : stop - start + 1] = tokens[max(start - 1, 0) : stop]  # or after a separator
                scored[i, first - start : stop - start] = True
            places = np.concatenate([np.arange(first, stop) for _, first, stop in batch])
            yield torch.from_numpy(ids).to(machine.device), torch.from_numpy(scored).to(machine.device), places
            bar.update(len(places))


def has_our_head(model: Model) -> bool:
    """Whether its logits are its hidden states times its table, so that they can be made a few at a time."""
    return getattr(model.forward, "__func__", None) is GPT.forward and not model._forward_hooks


@torch.no_grad()
def nats_of(model: Model, ids: Tensor, scored: Tensor, table: Tensor | None = None) -> Tensor:
    """-ln p of the scored targets of some windows, in fp32. Pass `table` to share it between calls."""
    inputs, targets = ids[:, :-1], ids[:, 1:][scored]
    width = 512 if ids.is_cpu else 4096  # of the vocabulary at a time, so that our logits never exist whole
    if has_our_head(model):
        table = model.table() if table is None else table
        h = model.hidden(inputs, table)[scored]
        parts = (h @ rows.T for rows in table.split(width))
    else:  # the same sums, so that the same logits give the very same score
        parts = (part.contiguous() for part in model(inputs)[scored].split(width, -1))
    rights, log_sums = [], []
    for logits in parts:
        rights.append(logits.gather(1, (targets % width).clamp(max=logits.shape[1] - 1)[:, None]))
        log_sums.append(exponentiate(logits)[2])
    right = torch.cat(rights, 1).gather(1, targets[:, None] // width)[:, 0]
    return torch.stack(log_sums).logsumexp(0) - right


@torch.no_grad()
def token_bits(
    model: Model, tokens: Tokens, separator: int, machine: Machine
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places of this rank's tokens in the stream, and -log2 p of each."""
    batch_tokens = 32768 if machine.device.type != "cpu" and has_our_head(model) else BATCH_TOKENS
    training = model.training
    model.eval()
    table = model.table() if has_our_head(model) else None
    for ids, scored, places in batches(tokens, separator, model.config.block_size, batch_tokens, machine):
        yield places, nats_of(model, ids, scored, table).cpu().double().numpy() / math.log(2)
    model.train(training)


def total_bits(
    model: Model, tokens: Tokens, separator: int, machine: Machine, word_bits: WordBits | None = None
) -> float:
    total = 0.0
    for places, bits in token_bits(model, tokens, separator, machine):
        total += float(bits.sum())
        if word_bits:
            word_bits.add(places, bits)
    return machine.sum(total)


def score(
    model: Model, tokens: Tokens, separator: int, text: corpus.Text, machine: Machine, word_bits: WordBits | None = None
) -> dict[str, float]:
    """The denominators come from the text and never from its tokens, so every arm has the same."""
    bits = total_bits(model, tokens, separator, machine, word_bits)
    counts = {"bits": bits, "chars": text.chars, "bytes": text.bytes, "tokens": len(tokens)}
    return {"bits_per_char": bits / text.chars, "bits_per_byte": bits / text.bytes, **counts}


def adaptive_bits(model: Model, tokens: Tokens, separator: int, lr: float, machine: Machine) -> float:
    """As a compressor does: score a stretch, then learn from it. This changes the model."""
    optimizer = torch.optim.Adam(model.eval().parameters(), lr, betas=(0.0, 0.999), fused=True)
    total = 0.0
    for ids, scored, places in batches(tokens, separator, model.config.block_size, STRETCH, machine):
        if not has_our_head(model):
            loss = F.cross_entropy(model(ids[:, :-1])[scored], ids[:, 1:][scored])
        else:
            loss = fast_head_loss(model.hidden(ids[:, :-1], model.table())[scored], model.table(), ids[:, 1:][scored])
        total += loss.item() * len(places) / math.log(2)
        cli.require(math.isfinite(total), "the loss turned NaN or infinite while adapting; lower --adapt_lr")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return total


def opening(text: corpus.Text, tokens: Tokens, separator: int) -> tuple[np.ndarray, int]:
    """The tokens and the characters of a text's start, which is cheap enough for a learning curve."""
    n_paragraphs = chars = 0
    for paragraph in text:
        n_paragraphs, chars = n_paragraphs + 1, chars + len(paragraph) + 1
        if chars >= max(text.chars / 40, OPENING):
            break
    ends = np.flatnonzero(tokens[:] == separator)
    return tokens[: ends[n_paragraphs - 1] + 1], chars


@torch.no_grad()
def check_causal(model: GPT, machine: Machine) -> None:
    """A faulty attention kernel that sees the future would give a fine score, and no other sign."""
    config = model.config
    shape = 3, 1, config.block_size, config.n_head, config.n_embd // config.n_head
    q, k, v = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(machine.device)
    half = config.block_size // 2
    other = torch.cat([v[:, :half], v[:, half:] + 100], 1)
    for dtype in {torch.float32, machine.dtype}:
        a, b = (attend(q.to(dtype), k.to(dtype), values.to(dtype))[:, :half] for values in (v, other))
        fault = f"attention in {dtype} on {machine.device} sees later tokens"
        cli.require(torch.allclose(a, b, atol=0.01), f"{fault}; update torch, or use another --dtype or --device")
