"""The score: the bits that a model needs for a text, with every token counted once."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from lexicon import cli, corpus
from lexicon.hardware import Machine
from lexicon.model import GPT, CopyHead, attend
from lexicon.tokenizer.shards import Tokens
from lexicon.training.head import exponentiate, fast_cross_entropy
from lexicon.training.word_bits import WordBits

BATCH_TOKENS = 2048  # that are scored at once; a GPU takes more of our own models
COPIED_AT_ONCE = 128  # places whose scores of the memory stay in a CPU's cache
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


def share_of(n_tokens: int, machine: Machine) -> range:
    """The tokens that this rank scores."""
    return range(n_tokens * machine.rank // machine.world, n_tokens * (machine.rank + 1) // machine.world)


def batches(
    tokens: Tokens, separator: int, context: int, batch_tokens: int, machine: Machine, lead: int = 0
) -> Iterator[tuple[Tensor, Tensor, np.ndarray]]:
    """Of this rank's tokens and `lead` before them: windows [B, T + 1], which targets count, and their places."""
    share = share_of(len(tokens), machine)
    low, high = max(share.start - lead, 0), share.stop
    clipped = ((start, max(first, low), min(stop, high)) for start, first, stop in windows(len(tokens), context))
    mine = (window for window in clipped if window[1] < window[2])
    with tqdm(desc="scoring", total=high - low, leave=False, delay=1, disable=machine.rank > 0 or None) as bar:
        while batch := list(islice(mine, max(batch_tokens // context, 1))):
            ids = np.full((len(batch), context + 1), separator)  # attention is causal, so padding changes nothing
            scored = np.zeros((len(batch), context), dtype=bool)
            for i, (start, first, stop) in enumerate(batch):
                ids[i, int(start == 0) : stop - start + 1] = tokens[max(start - 1, 0) : stop]  # or after a separator
                scored[i, first - start : stop - start] = True
            places = np.arange(batch[0][1], batch[-1][2])
            yield torch.from_numpy(ids).to(machine.device), torch.from_numpy(scored).to(machine.device), places
            bar.update(len(places))


def has_our_head(model: Model) -> bool:
    """Whether its logits are its hidden states times its table, so that they can be made a few at a time."""
    return getattr(model.forward, "__func__", None) is GPT.forward and not model._forward_hooks


def batch_tokens_of(model: Model, device: torch.device) -> int:
    return 32768 if device.type != "cpu" and has_our_head(model) else BATCH_TOKENS


def copy_head_of(model: Model) -> CopyHead | None:
    return getattr(model, "copy_head", None)


class Reading(NamedTuple):
    """Some tokens in order, as the usual head has read them."""

    h: Tensor  # [n, d], the state before each; [n, 0] if nothing needs it
    targets: Tensor
    nats: Tensor  # -ln p, in fp32


@torch.no_grad()
def read(model: Model, ids: Tensor, scored: Tensor, table: Tensor | None = None) -> Reading:
    """The scored targets of some windows. Pass `table` to share it between calls."""
    inputs, targets = ids[:, :-1], ids[:, 1:][scored]
    width = max(2**19 // len(targets), 512) if ids.is_cpu else 4096  # of the vocabulary at a time, to spare memory
    if has_our_head(model):
        table = model.table() if table is None else table
        h = model.hidden(inputs, table)[scored]
        parts = (h @ rows.T for rows in table.split(width))
    else:  # the same sums, so that the same logits give the very same score
        h = model.hidden(inputs, model.table())[scored] if copy_head_of(model) else targets.new_empty(len(targets), 0)
        parts = (part.contiguous() for part in model(inputs)[scored].split(width, -1))
    rights, log_sums = [], []
    for logits in parts:
        rights.append(logits.gather(1, (targets % width).clamp(max=logits.shape[1] - 1)[:, None]))
        log_sums.append(exponentiate(logits)[2])
    right = torch.cat(rights, 1).gather(1, targets[:, None] // width)[:, 0]
    return Reading(h, targets, torch.stack(log_sums).logsumexp(0) - right)


class Memory:
    """What a copy head has seen so far of a text, or of several."""

    def __init__(self, head: CopyHead | None) -> None:
        self.head, self.reach = head, head.memory + head.MATCH if head else 0
        self.h: list[Tensor] = []
        self.targets: list[Tensor] = []

    @torch.no_grad()
    def nats(self, reading: Reading, n_texts: int = 1) -> Tensor:
        """[texts, tokens]: -ln p of their next tokens, from both heads. The reading has as many of each, in turn."""
        if not self.head:
            return reading.nats.view(n_texts, -1)
        found, size = [], COPIED_AT_ONCE * (1 if reading.h.is_cpu else 16)
        parts = (part.unflatten(0, (n_texts, -1)).split(size, 1) for part in reading)
        for h, targets, usual in zip(*parts, strict=True):
            h, targets = torch.cat([*self.h, h], 1), torch.cat([*self.targets, targets], 1)
            found.append(self.head.nats(h, targets, usual))
            self.h, self.targets = [h[:, -self.reach :]], [targets[:, -self.reach :]]
        return torch.cat(found, 1)


def readings(
    model: Model, tokens: Tokens, separator: int, machine: Machine, lead: int = 0
) -> Iterator[tuple[np.ndarray, Reading]]:
    """Of each of `batches`, with its places."""
    batch_tokens, training = batch_tokens_of(model, machine.device), model.training
    model.eval()
    with torch.no_grad():
        table = model.table() if has_our_head(model) else None
    for ids, scored, places in batches(tokens, separator, model.config.block_size, batch_tokens, machine, lead):
        yield places, read(model, ids, scored, table)
    model.train(training)


def both_bits(
    model: Model, tokens: Tokens, separator: int, machine: Machine, word_bits: WordBits | None = None
) -> list[float]:
    """The bits of the whole model, and those of its usual head alone."""
    memory, totals, start = Memory(copy_head_of(model)), np.zeros(2), share_of(len(tokens), machine).start
    for places, reading in readings(model, tokens, separator, machine, memory.reach):
        nats = torch.stack([memory.nats(reading)[0], reading.nats]).cpu().double().numpy()
        bits = nats[:, places >= start] / math.log(2)
        totals += bits.sum(1)
        if word_bits:
            word_bits.add(places[places >= start], bits[0])
    return machine.sum(totals.tolist())


def total_bits(model: Model, tokens: Tokens, separator: int, machine: Machine) -> float:
    return both_bits(model, tokens, separator, machine)[0]


def score(
    model: Model, tokens: Tokens, separator: int, text: corpus.Text, machine: Machine, word_bits: WordBits | None = None
) -> dict[str, float]:
    """The denominators come from the text and never from its tokens, so every arm has the same."""
    bits, stock_bits = both_bits(model, tokens, separator, machine, word_bits)
    counts = {"bits": bits, "chars": text.chars, "bytes": text.bytes, "tokens": len(tokens)}
    stock = {"stock_bits_per_char": stock_bits / text.chars} if copy_head_of(model) else {}
    return {"bits_per_char": bits / text.chars, "bits_per_byte": bits / text.bytes, **stock, **counts}


def adaptive_bits(model: Model, tokens: Tokens, separator: int, lr: float, machine: Machine) -> float:
    """As a compressor does: score a stretch, then learn from it. This changes the model."""
    optimizer = torch.optim.Adam(model.eval().parameters(), lr, betas=(0.0, 0.999), fused=True)
    total, memory = 0.0, Memory(copy_head_of(model))
    for ids, scored, places in batches(tokens, separator, model.config.block_size, STRETCH, machine):
        inputs, targets = ids[:, :-1], ids[:, 1:][scored]
        if not has_our_head(model):
            loss = F.cross_entropy(model(inputs)[scored], targets)
        else:
            loss, _ = fast_cross_entropy(model.hidden(inputs, model.table())[scored], model.table(), targets)
        nats = memory.nats(read(model, ids, scored)).sum().item() if memory.head else loss.item() * len(places)
        total += nats / math.log(2)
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
    if model.copy_head:
        check_copy_head(model.copy_head, q.flatten(2))


def check_copy_head(head: CopyHead, h: Tensor) -> None:
    """On three tokens, so that many runs of them match. A place's own target is a later token too."""
    ids = torch.randint(3, h.shape[:2], generator=torch.Generator().manual_seed(0)).to(h.device)
    usual, half = h.new_full((*ids.shape, 3), 1 / 3), h.shape[1] // 2
    other_h = torch.cat([h[:, : half + 1], -h[:, half + 1 :]], 1)
    other_ids = torch.cat([ids[:, :half], (ids[:, half:] + 1) % 3], 1)
    a, b = head.probabilities(h, ids, usual), head.probabilities(other_h, other_ids, usual)
    same = torch.allclose(a[:, : half + 1], b[:, : half + 1], atol=1e-4, equal_nan=True)
    cli.require(same, f"the copy head sees later tokens on {h.device}; update torch, or use another --device")
