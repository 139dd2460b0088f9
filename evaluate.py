"""Score a run, or a Hugging Face causal model, on any text, in bits per character of that text.

python evaluate.py runs/my-run --data=book.txt
"""

import hashlib
import io
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr, suppress
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import regex
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import checkpoint
import cli
import corpus
import hardware
import shards
from hardware import Machine
from model import GPT, attend, head_loss
from shards import Tokens
from tokenize_words import Outside, Tokenizer

data = ""  # wikitext, demo, a file or a folder; by default the run's own
split = ""  # train, valid, test or all; by default test, but all of a new file or folder that has no splits
adapt = False  # also score with a model that learns from each stretch of the text after it has scored it
adapt_lr = 1e-3  # Adam's rate for that
arm = ""  # the run's Python file again, if it defines a tokenizer
device = "auto"  # auto, cpu, cuda[:N] or mps

STRETCH = 512  # tokens in the windows that --adapt scores between two updates


# ---- The score ----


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


def nats_of(model: "Model", ids: Tensor, scored: Tensor) -> Tensor:
    """-ln p of the scored targets of some windows, in fp32."""
    inputs, targets = ids[:, :-1], ids[:, 1:][scored]
    if isinstance(model, Foreign):
        return F.cross_entropy(model(inputs)[scored], targets, reduction="none")
    table = model.table()
    chunk = 256 if table.is_cpu else 4096  # so that the logits never exist whole
    pairs = zip(model.hidden(inputs, table)[scored].split(chunk), targets.split(chunk), strict=True)
    return torch.cat([F.cross_entropy(h @ table.T, y, reduction="none") for h, y in pairs])


@torch.no_grad()
def token_bits(
    model: "Model", tokens: Tokens, separator: int, machine: Machine
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places of this rank's tokens in the stream, and -log2 p of each."""
    batch_tokens = 2048 if machine.device.type == "cpu" or isinstance(model, Foreign) else 32768
    training = model.training
    for ids, scored, places in batches(tokens, separator, model.config.block_size, batch_tokens, machine):
        yield places, nats_of(model.eval(), ids, scored).cpu().double().numpy() / math.log(2)
    model.train(training)


def total_bits(model: "Model", tokens: Tokens, separator: int, machine: Machine, parts: "Parts | None" = None) -> float:
    total = 0.0
    for places, bits in token_bits(model, tokens, separator, machine):
        total += float(bits.sum())
        if parts:
            parts.add(places, bits)
    return machine.sum(total)


def score(
    model: "Model", tokens: Tokens, separator: int, text: corpus.Text, machine: Machine, parts: "Parts | None" = None
) -> dict[str, float]:
    """The denominators come from the text and never from its tokens, so every arm has the same."""
    bits = total_bits(model, tokens, separator, machine, parts)
    counts = {"bits": bits, "chars": text.chars, "bytes": text.bytes, "tokens": len(tokens)}
    return {"bits_per_char": bits / text.chars, "bits_per_byte": bits / text.bytes, **counts}


def adaptive_bits(model: "Model", tokens: Tokens, separator: int, lr: float, machine: Machine) -> float:
    """As a compressor does: score a stretch, then learn from it. This changes the model."""
    optimizer = torch.optim.Adam(model.eval().parameters(), lr, betas=(0.0, 0.999), fused=True)
    total = 0.0
    for ids, scored, places in batches(tokens, separator, model.config.block_size, STRETCH, machine):
        if isinstance(model, Foreign):
            loss = nats_of(model, ids, scored).mean()
        else:
            loss = head_loss(model.hidden(ids[:, :-1], model.table())[scored], model.table(), ids[:, 1:][scored])
        total += loss.item() * len(places) / math.log(2)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return total


def opening(text: corpus.Text, tokens: Tokens, separator: int) -> tuple[np.ndarray, int]:
    """The tokens and the characters of a text's first fortieth, which is cheap enough for a learning curve."""
    paragraphs = list(islice(text, math.ceil(text.paragraphs / 40)))
    ends = np.flatnonzero(tokens[:] == separator)
    return tokens[: ends[len(paragraphs) - 1] + 1], sum(len(paragraph) + 1 for paragraph in paragraphs)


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


# ---- Where the bits go ----


class Parts:
    """A text's bits by how often the training text has each word, and by blocks of paragraphs.

    A word is what stands between two spaces. It is counted without its punctuation, and pays for that too.
    """

    SEEN = "never", "under 100 times", "100 times or more"
    BLOCKS = 40

    def __init__(self, text: corpus.Text, tokens: Tokens, tokenizer: Tokenizer, train: corpus.Text) -> None:
        edges = regex.compile(r"^[\p{P}\p{S}\s]+|[\p{P}\p{S}\s]+$")
        words = [[edges.sub("", word) for word in paragraph.split(" ")] for paragraph in text]
        counts = dict.fromkeys(chain.from_iterable(words), 0)
        paragraphs = iter(train)
        while some := list(islice(paragraphs, 10000)):  # so that memory stays flat
            for word, count in Counter(" ".join(some).split(" ")).items():
                if (bare := edges.sub("", word)) in counts:
                    counts[bare] += count

        # A token is of the word in which it ends. Count spaces from the end, since a tokenizer may add one in front.
        ids = tokens[:]
        spaces = np.array([token.count(" ") for token in tokenizer.texts])
        trailing = np.array([len(t) - len(t.rstrip(" ")) if t.strip(" ") else 0 for t in tokenizer.texts])
        n_blocks = min(self.BLOCKS, text.paragraphs)
        seen, blocks, self.chars = [], [], [0] * n_blocks
        spans = np.split(ids, np.flatnonzero(ids == tokenizer.separator)[:-1] + 1)
        for number, (paragraph, own, span) in enumerate(zip(text, words, spans, strict=True)):
            added = spaces[span] - np.roll(np.isin(span, tokenizer.erasers), 1)  # less the space after an eraser
            later = added.sum() - added.cumsum() + trailing[span]
            kinds = np.digitize([counts[word] for word in own], [1, 100])
            seen.append(kinds[np.clip(len(own) - 1 - later, 0, len(own) - 1)])
            block = number * n_blocks // text.paragraphs
            blocks.append(np.full(len(span), block))
            self.chars[block] += len(paragraph) + 1
        self.seen, self.block = np.concatenate(seen), np.concatenate(blocks)
        self.by_seen, self.by_block = np.zeros(len(self.SEEN)), np.zeros(n_blocks)

    def add(self, places: np.ndarray, bits: np.ndarray) -> None:
        np.add.at(self.by_seen, self.seen[places], bits)
        np.add.at(self.by_block, self.block[places], bits)

    def totals(self, machine: Machine) -> dict[str, Any]:
        seen, blocks = (
            [round(machine.sum(bits), 3) for bits in part.tolist()] for part in (self.by_seen, self.by_block)
        )
        return {"seen": dict(zip(self.SEEN, seen, strict=True)), "block_bits": blocks, "block_chars": self.chars}


# ---- A model from Hugging Face's transformers ----


class Foreign(nn.Module):
    """A causal model in a folder. Code that the folder names is never run, and no pickle is read."""

    MAX_CONTEXT = 1024

    def __init__(self, folder: str) -> None:
        super().__init__()
        try:
            import transformers
        except ImportError as error:
            raise cli.InputError(f"{folder} needs transformers; run pip install transformers") from error
        safely: dict[str, Any] = dict(trust_remote_code=False, local_files_only=True)
        with cli.blame(folder):
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **safely
            )
            self.inner, missing = loaded[0], sorted(loaded[1]["missing_keys"])
            cli.require(not missing, f"{folder} lacks weights that a causal model needs, such as {missing[:3]}")
            self.backend: Any = transformers.AutoTokenizer.from_pretrained(folder, **safely)
        self.folder = folder
        limit = getattr(self.inner.config, "max_position_embeddings", None) or self.MAX_CONTEXT
        self.config = SimpleNamespace(block_size=min(limit, self.backend.model_max_length, self.MAX_CONTEXT))
        self.tokens = [token or "" for token in self.backend.convert_ids_to_tokens([*range(len(self.backend))])]
        with torch.no_grad():
            a, b = self.eval()(torch.tensor([[5, 6, 7], [5, 8, 9]]))[:, 0]
        cli.require(torch.allclose(a, b, atol=1e-4), f"the model in {folder} sees later tokens, so it is not causal")

    def forward(self, ids: Tensor) -> Tensor:
        return self.inner(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, clean_up_tokenization_spaces=False)

    def tokenizer(self, paragraphs: Sequence[str], machine: Machine) -> Tokenizer:
        """A model has learned to end a paragraph with a newline or with its end token. These paragraphs tell which."""
        ends = [i for i in self.encode("a\n")[-1:] if self.decode([i]) == "\n"]
        ends += [i for i in [self.backend.eos_token_id] if i is not None and i not in ends]
        cli.require(ends, f"the tokenizer in {self.folder} has neither a newline nor an end token")
        tokenizer = Outside.wrap("foreign", self.folder, self, ends[0])
        if len(ends) > 1:
            encoded = [self.encode(paragraph)[:100] for paragraph in paragraphs]
            bits = [total_bits(self, np.concatenate([[*ids, end] for ids in encoded]), end, machine) for end in ends]
            tokenizer.separator = ends[bits.index(min(bits))]
            cli.hint(f"paragraphs are separated by {self.tokens[tokenizer.separator]!r}, which suits this model best")
        return tokenizer


Model = GPT | Foreign


def is_foreign(folder: str) -> bool:
    return Path(folder, "config.json").exists() and not Path(folder, checkpoint.NAME).exists()


# ---- The text to score ----


def choose_text(name: str, part: str, meta: Mapping[str, Any] | None = None) -> corpus.Text:
    """A split of the corpus `name`, or of the run's own. Never its training text, unless `part` asks for that."""
    config: dict[str, Any] = meta["config"] if meta else {"data": "", "paras": None, "language": "en"}
    cli.require(
        part in ("", "train", "valid", "test", "all"), f"unknown --split={part}; give train, valid, test or all"
    )
    cli.require(name or meta, "name the text to score with --data")
    found = corpus.sources(name or config["data"], config["language"])
    if meta and not name and part != "all":
        text = corpus.three_splits(found, config["data"], config["paras"])[part or "test"]
        same = text.sha256 == meta["corpus"][part or "test"]
        cli.require(same, f"{config['data']} has changed since the run began; restore it, or name it with --data")
        return text

    asked = part
    if not part:
        part = "all" if "all" in found and name != "demo" else "test"
        if meta and part == "all" and begins_with(found["all"], meta["corpus"]["train"]):
            part = "test"
            own = corpus.three_splits(found, name, None)["test"].sha256 == meta["corpus"]["test"]
            cli.require(own, f"{name} has the run's training text in it; to score it all the same, add --split=all")
            cli.hint(f"{name} is the run's own corpus, so only its test split is scored")
    cli.require(
        part != "all" or "all" in found, f"{name or config['data']} has splits; give --split=train, valid or test"
    )
    text = corpus.measure(found[part]) if part in found else corpus.three_splits(found, name, None)[part]
    cli.require(text.paragraphs, f"{name} is empty; give --data some text, a paragraph a line")
    if meta and part != "train" and text.sha256 != meta["corpus"].get(part):
        count, share = seen_in_training(text, meta)
        seen = f"{count:,} of these paragraphs ({share:.1%} of the characters) stand in the run's training text"
        cli.require(share <= 0.5 or asked, f"{seen}; to score them all the same, add --split={part}")
        if count:
            cli.hint(f"warning: {seen}")
    return text


def begins_with(source: corpus.Source, sha256: str) -> bool:
    digest = hashlib.sha256()
    for paragraph in source():
        digest.update(paragraph.encode() + b"\n")
        if digest.hexdigest() == sha256:
            return True
    return False


def seen_in_training(text: corpus.Text, meta: Mapping[str, Any]) -> tuple[int, float]:
    """The overlap with a run's training text, where that is still at hand."""
    if meta["config"]["data"] == "demo" or Path(meta["config"]["data"]).exists():
        with suppress(cli.InputError), redirect_stderr(io.StringIO()):
            train = checkpoint.own_corpus(meta)["train"]
            if train.sha256 == meta["corpus"]["train"]:
                return corpus.overlap(text, train)
    return 0, 0.0


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv, folder=True)
    cli.require(0 <= cfg.adapt_lr < math.inf, "--adapt_lr must be 0 or more, and finite")
    model: Model
    with hardware.start(cfg.device) as machine, tempfile.TemporaryDirectory() as scratch:
        cli.require(machine.world == 1 or not cfg.adapt, "--adapt reads the text in order, so it takes one process")
        if is_foreign(cfg.folder):
            text = choose_text(cfg.data, cfg.split)
            model = Foreign(cfg.folder).to(machine.device)
            tokenizer = model.tokenizer(list(islice(text, 20)), machine)
        else:
            model, tokenizer, meta = checkpoint.load_model(cfg.folder, cfg.arm)
            text = choose_text(cfg.data, cfg.split, meta)
            check_causal(model.to(machine.device), machine)
        shards.write(Path(scratch), "text", map(tokenizer.encode_paragraph, text), tokenizer.vocab_size)
        tokens = shards.Stream(Path(scratch), "text")
        bits = total_bits(model, tokens, tokenizer.separator, machine)
        if machine.rank == 0:
            print(f"{text.paragraphs:,} paragraphs  {text.chars:,} characters  {len(tokens):,} tokens")
            print(f"bits/char {bits / text.chars:.4f}  bits/byte {bits / text.bytes:.4f}", flush=True)
        if cfg.adapt:
            bits = adaptive_bits(model, tokens, tokenizer.separator, cfg.adapt_lr, machine)
            print(f"adapting: bits/char {bits / text.chars:.4f}  bits/byte {bits / text.bytes:.4f}")


if __name__ == "__main__":
    cli.run(main)
