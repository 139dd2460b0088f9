"""One DistilBERT vector for each word token of a corpus: the table that the proto arms start from.

    python experiments/bert_prior.py --data=wikitext --paras=10000

train.py does this itself when its cache lacks the vectors. Run it first to carry them to a machine with no network.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import arms
import cli
import corpus

data = "wikitext"  # wikitext, demo, a file or a folder
paras = None  # use the first N training paragraphs; by default all
vocab = 16000  # of the word tokenizer
device = "auto"  # auto, cpu, cuda[:N] or mps
cache = "runs/.shards"  # where train.py looks for the vectors


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    splits = corpus.load(cfg.data, cfg.paras)
    tokens = arms.tokenize(cli.Config(**vars(cfg), arm="proto"), splits, {}).tokenizer.tokens
    vectors = arms.load_prior(cfg, tokens, splits["train"])
    print(f"{cfg.cache}: vectors for {int(vectors.any(1).sum()):,} of {len(tokens):,} tokens")


if __name__ == "__main__":
    cli.run(main)
