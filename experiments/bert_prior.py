"""One DistilBERT vector for each word token of a corpus: the table that the proto arms start from.

    python experiments/bert_prior.py --data=wikitext --paras=10000

train.py runs this when its cache lacks the vectors. A token's vector is the mean of the last layer over its pieces,
averaged over up to 16 sentences of the training text; with fewer than 3, the token stands alone as its own sentence.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import regex
import torch
from tqdm import tqdm

import arms
import cli
import corpus
import hardware
import tokenize_words

data = "wikitext"  # wikitext, demo, a file or a folder
paras = None  # use the first N training paragraphs; by default all
vocab = 16000  # of the word tokenizer
device = "auto"  # auto, cpu, cuda[:N] or mps
cache = "runs/.shards"  # where train.py looks for the vectors

BERT = "distilbert/distilbert-base-uncased"
MOST, FEWEST = 16, 3  # sentences for one token
MAX_SENTENCE = 500  # characters, so that BERT's 512 pieces always suffice for Latin text; a longer sentence is cut
SENTENCE = regex.compile(rf"(?:.{{1,{MAX_SENTENCE}}}?(?:[.!?](?=\s)|$)|.{{1,{MAX_SENTENCE}}})")
BATCH = 32

Context = tuple[str, list[tuple[int, int, int]]]  # a sentence, and the (token, start, end) to read from it


def choose_contexts(paragraphs: Iterable[str], tokens: Sequence[str]) -> list[Context]:
    """Each token's first sentences. A single letter is a word too, but the other bytes are parts of characters."""
    index = {token: i for i, token in enumerate(tokens[:-1]) if i < 128 or i >= 256}
    split, seen, found = regex.compile(tokenize_words.PIECE).finditer, Counter[int](), []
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
        raise cli.InputError("BERT's vectors need transformers; run pip install '.[experiments]'") from error
    transformers.logging.set_verbosity_error()
    names = "config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"
    folder, *_ = (corpus.download(BERT, name, "the proto arms need it once").parent for name in names)
    return transformers.AutoTokenizer.from_pretrained(folder), transformers.AutoModel.from_pretrained(folder)


@torch.no_grad()
def read_vectors(contexts: list[Context], machine: hardware.Machine) -> Iterator[tuple[int, torch.Tensor]]:
    """(token, its vector in one sentence). A token that BERT has no piece for, such as white space, yields none."""
    tokenizer, bert = load_bert()
    bert.to(machine.device).eval()
    contexts = sorted(contexts, key=lambda context: len(context[0]))  # so that a batch has little padding
    for first in tqdm(range(0, len(contexts), BATCH), desc="BERT", leave=False):
        batch = contexts[first : first + BATCH]
        options = dict(padding=True, truncation=True, return_offsets_mapping=True, return_tensors="pt")
        encoded = tokenizer([sentence for sentence, _ in batch], **options)
        with machine.autocast():
            states = bert(encoded["input_ids"].to(machine.device), encoded["attention_mask"].to(machine.device))[0]
        for (_, spans), state, offsets in zip(batch, states.float().cpu(), encoded["offset_mapping"], strict=True):
            for token, start, end in spans:
                if (pieces := (offsets[:, 0] < end) & (offsets[:, 1] > start)).any():
                    yield token, state[pieces].mean(0)


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    splits = corpus.load(cfg.data, cfg.paras)
    tokens = tokenize_words.cached(Path(cfg.cache), splits, "word", cfg.vocab)[0].tokens
    sums: dict[int, torch.Tensor] = {}
    counts: Counter[int] = Counter()
    for name in "RANK", "WORLD_SIZE":  # one process does the work, even if torchrun started its parent
        os.environ.pop(name, None)
    with hardware.start(cfg.device) as machine:
        for token, vector in read_vectors(choose_contexts(splits["train"], tokens), machine):
            sums[token] = sums.get(token, 0) + vector
            counts[token] += 1
    vectors = torch.zeros(len(tokens), len(vector))
    vectors[list(sums)] = torch.stack([total / counts[token] for token, total in sums.items()])
    path = arms.prior_path(cfg.cache, tokens, splits["train"].sha256)
    with cli.atomic(path) as file:
        np.savez(file, vectors=vectors.numpy())
    print(f"{path}: vectors for {len(sums):,} of {len(tokens):,} tokens")


if __name__ == "__main__":
    cli.run(main)
