"""DistilBERT's vector of each word, from which the proto arms start."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import regex
import torch
from tqdm import tqdm

from lexicon import corpus, hardware
from lexicon.cli import InputError
from lexicon.corpus.downloads import download
from lexicon.files import atomic, digest_of
from lexicon.model import STD
from lexicon.tokenizer import fitting

BERT, REVISION = "distilbert/distilbert-base-uncased", "12040accade4e8a0f71eabdb258fecc2e7e948be"
MOST, FEWEST = 16, 3  # sentences for one token
MAX_SENTENCE = 500  # characters, so that BERT's 512 pieces always suffice for Latin text; a longer sentence is cut
SENTENCE = regex.compile(rf"(?:.{{1,{MAX_SENTENCE}}}?(?:[.!?](?=\s)|$)|.{{1,{MAX_SENTENCE}}})")
BATCH = 32

Context = tuple[str, list[tuple[int, int, int]]]  # a sentence, and the (token, start, end) to read from it


def choose_contexts(paragraphs: Iterable[str], tokens: Sequence[str]) -> list[Context]:
    """Each token's first sentences. A single letter is a word too, but the other bytes are parts of characters."""
    index = {token: i for i, token in enumerate(tokens[:-1]) if i < 128 or i >= 256}
    split, seen, found = regex.compile(fitting.PIECE).finditer, Counter[int](), []
    for paragraph in paragraphs:
        for sentence in SENTENCE.findall(paragraph):
            spans = {index[m[0]]: m.span() for m in split(sentence) if m[0] in index and seen[index[m[0]]] < MOST}
            seen.update(spans.keys())
            if spans:
                found.append((sentence, spans))
    contexts = [(text, [(i, a, b) for i, (a, b) in spans.items() if seen[i] >= FEWEST]) for text, spans in found]
    alone = [(token, [(i, 0, len(token))]) for token, i in index.items() if seen[i] < FEWEST]
    return [context for context in contexts if context[1]] + alone


def load_bert() -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError as error:
        raise InputError("BERT's vectors need transformers; run pip install '.[experiments]'") from error
    transformers.logging.set_verbosity_error()
    names = "config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"
    folder, *_ = (download(name, "the proto arms need it once", BERT, revision=REVISION).parent for name in names)
    return transformers.AutoTokenizer.from_pretrained(folder), transformers.AutoModel.from_pretrained(folder)


@torch.no_grad()
def read_vectors(contexts: list[Context], device: torch.device) -> Iterator[tuple[int, torch.Tensor]]:
    """(token, its vector in one sentence). A token that BERT has no piece for, such as white space, yields none."""
    tokenizer, bert = load_bert()
    bert.to(device).eval()
    contexts = sorted(contexts, key=lambda context: len(context[0]))  # so that a batch has little padding
    for first in tqdm(range(0, len(contexts), BATCH), desc="BERT", leave=False):
        batch = contexts[first : first + BATCH]
        options = dict(padding=True, truncation=True, return_offsets_mapping=True, return_tensors="pt")
        encoded = tokenizer([sentence for sentence, _ in batch], **options)
        states = bert(encoded["input_ids"].to(device), encoded["attention_mask"].to(device))[0]
        for (_, spans), state, offsets in zip(batch, states.float().cpu(), encoded["offset_mapping"], strict=True):
            for token, start, end in spans:
                if (pieces := (offsets[:, 0] < end) & (offsets[:, 1] > start)).any():
                    yield token, state[pieces].mean(0)


def load_prior(tokens: Sequence[str], text: corpus.Text, cache: Path, device: str) -> torch.Tensor:
    """The mean of each token's vectors, or zero where it has none. They are kept in the cache."""
    path = Path(cache, f"bert-{digest_of([tokens, text.sha256])[:16]}.npz")
    if not path.exists():
        sums: dict[int, torch.Tensor] = {}
        counts: Counter[int] = Counter()
        for token, vector in read_vectors(choose_contexts(text, tokens), hardware.pick_device(device)):
            sums[token] = sums.get(token, 0) + vector
            counts[token] += 1
        vectors = torch.zeros(len(tokens), len(vector))
        vectors[list(sums)] = torch.stack([total / counts[token] for token, total in sums.items()])
        with atomic(path) as file:
            np.savez(file, vectors=vectors.numpy())
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            return torch.from_numpy(arrays["vectors"])
    except Exception as error:  # as in a checkpoint, a bad byte can fail in many ways
        raise InputError(f"{path} is damaged ({type(error).__name__}); delete it, and it is made again") from error


@torch.no_grad()
def plant(table: torch.Tensor, prior: torch.Tensor, shuffled: bool) -> None:
    """Give each row that has a prior its leading principal components, as loud as the random rows that they replace."""
    rows, width = prior.any(1).nonzero()[:, 0], table.shape[1]
    centred = (prior[rows] - prior[rows].mean(0)).double()
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)[:, :width]
    axes = axes * axes.gather(0, axes.abs().argmax(0)[None]).sign()  # an axis's sign differs between machines
    turn = torch.linalg.qr(torch.randn(width, axes.shape[1], dtype=torch.double)).Q  # or a few columns would be loud
    vectors = centred @ axes @ turn.T
    if shuffled:  # each takes the vector of the next in a random ring, so none keeps its own
        ring = torch.randperm(len(rows))
        rows, vectors = rows[ring], vectors[ring.roll(1)]
    table[rows] = (STD * vectors / vectors.std()).to(table.dtype)
