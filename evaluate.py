"""Score a run on any text, in bits per character of that text.

python evaluate.py runs/my-run --data=book.txt
"""

import math
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import tqdm

import checkpoint
import cli
import corpus
import hardware
import shards
from model import GPT

data = ""  # wikitext, demo, a file or a folder; by default the run's own
split = ""  # train, valid, test or all; by default test, but all of a file or folder that has no splits
device = "auto"  # auto, cpu, cuda[:N] or mps

Tokens = shards.Stream | np.ndarray


def windows(n_tokens: int, context: int) -> Iterator[tuple[int, int, int]]:
    """(start, first, stop): the window predicts tokens start..stop, and scores those from `first` on.

    Windows overlap by half, and each scores only what the one before it did not: every token once.
    """
    start = first = 0
    while first < n_tokens:
        stop = min(start + context, n_tokens)
        yield start, first, stop
        start, first = start + max(context // 2, 1), stop


@torch.no_grad()
def token_nats(model: GPT, tokens: Tokens, separator: int, machine: hardware.Machine) -> Iterator[torch.Tensor]:
    """-ln p of this rank's tokens, in order and in fp32. A separator that is not scored is the first one's context."""
    context, table = model.config.block_size, model.table()
    batch_tokens, chunk = (2048, 256) if table.is_cpu else (32768, 4096)
    mine = islice(windows(len(tokens), context), machine.rank, None, machine.world)
    with tqdm(desc="scoring", total=len(tokens) // machine.world, leave=False, disable=machine.rank > 0 or None) as bar:
        while batch := list(islice(mine, max(batch_tokens // context, 1))):
            ids = np.full((len(batch), context + 1), separator)  # attention is causal, so padding changes nothing
            scored = np.zeros((len(batch), context), dtype=bool)
            for i, (start, first, stop) in enumerate(batch):
                ids[i, int(start == 0) : stop - start + 1] = tokens[max(start - 1, 0) : stop]
                scored[i, first - start : stop - start] = True
            window, keep = torch.from_numpy(ids).to(table.device), torch.from_numpy(scored).to(table.device)
            h, targets = model.hidden(window[:, :-1], table)[keep], window[:, 1:][keep]
            pairs = zip(h.split(chunk), targets.split(chunk), strict=True)
            losses = torch.cat([F.cross_entropy(x @ table.T, y, reduction="none") for x, y in pairs])
            bar.update(len(losses))
            yield losses.cpu().double()


def total_bits(model: GPT, tokens: Tokens, separator: int, machine: hardware.Machine) -> float:
    """The summed -log2 p of every token."""
    nats = sum(losses.sum().item() for losses in token_nats(model, tokens, separator, machine))
    return machine.sum(nats) / math.log(2)


def score(model: GPT, tokens: Tokens, separator: int, text: corpus.Text, machine: hardware.Machine) -> dict[str, float]:
    """The denominators come from the text and never from its tokens, so every arm has the same."""
    bits = total_bits(model, tokens, separator, machine)
    counts = {"bits": bits, "chars": text.chars, "bytes": text.bytes, "tokens": len(tokens)}
    return {"bits_per_char": bits / text.chars, "bits_per_byte": bits / text.bytes, **counts}


def choose_text(name: str, part: str, own: bool) -> corpus.Text:
    found = corpus.sources(name)
    part = part or ("all" if "all" in found and name != "demo" and not own else "test")
    texts = {part: corpus.measure(found[part])} if part in found else corpus.load(name)
    cli.require(part in texts, f"{name} has no split {part!r}; give --split=train, valid or test")
    cli.require(texts[part].paragraphs, f"{name} is empty; give --data some text, a paragraph a line")
    return texts[part]


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv, folder=True)
    model, tokenizer, config = checkpoint.load_model(cfg.folder)
    text = choose_text(cfg.data or config["data"], cfg.split, own=not cfg.data)
    with hardware.start(cfg.device) as machine, tempfile.TemporaryDirectory() as scratch:
        shards.write(Path(scratch), "text", map(tokenizer.encode_paragraph, text))
        tokens = shards.Stream(Path(scratch), "text")
        result = score(model.to(machine.device), tokens, tokenizer.separator, text, machine)
    if machine.rank == 0:
        print(f"{text.paragraphs:,} paragraphs  {text.chars:,} characters  {len(tokens):,} tokens")
        print(f"bits/char {result['bits_per_char']:.4f}  bits/byte {result['bits_per_byte']:.4f}")


if __name__ == "__main__":
    cli.run(main)
