"""One DistilBERT vector for each word token of a corpus: the table that the proto arms start from.

    python experiments/bert_prior.py --data=wikitext --paras=10000

train.py does this itself when its cache lacks the vectors. Run it first to carry them to a machine with no network.
"""

from collections.abc import Sequence
from pathlib import Path

from lexicon import cli, corpus
from lexicon.flags import read_options
from lexicon.tokenizer import dataset
from lexicon.training import bert_prior

data = "wikitext"  # wikitext, demo, a file or a folder
paras = None  # use the first N training paragraphs; by default all
vocab = 16000  # of the word tokenizer
device = "auto"  # auto, cpu, cuda[:N] or mps
cache = "runs/.shards"  # where train.py looks for the vectors


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv)
    splits = corpus.load(cfg.data, cfg.paras)
    tokens = dataset.tokenize("word", splits, cfg.vocab, {}, 0, Path(cfg.cache)).tokenizer.tokens
    vectors = bert_prior.load_prior(tokens, splits["train"], Path(cfg.cache), cfg.device)
    print(f"{cfg.cache}: vectors for {int(vectors.any(1).sum()):,} of {len(tokens):,} tokens")


if __name__ == "__main__":
    cli.run(main)
