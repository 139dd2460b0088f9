"""Fit a lossless tokenizer on the training paragraphs, and write every split as shards of token ids.

python tokenize_words.py --data=demo --tokenizer=word --out=shards/demo
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from lexicon import cli, corpus, dataset, dictionaries, forests, shards
from lexicon.fitting import FOREST_OF, check, fit

data = "wikitext"  # wikitext, demo, a file or a folder
paras = None  # use the first N training paragraphs; by default all
tokenizer = "word"  # word, bpe, bpe-trained, lex-v6, lex-v3, morph, morph-shuf, unigram or morfessor
language = "en"  # lex and morph: an ISO 639-1 code, which chooses the dictionary
source = ""  # of that dictionary, as in build_dictionary.py
dictionary = ""  # a forest file, in place of one from --source
vocab = 16000  # the most tokens, the separator and the 256 bytes included
out = ""  # a new folder for vocab.json and the shards


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    check(cfg.tokenizer, cfg.vocab)
    cli.require(cfg.out, "name a folder for the shards with --out=DIR")
    folder = Path(cfg.out)
    cli.require_empty(folder)
    splits, forest = corpus.load(cfg.data, cfg.paras, cfg.language), {}
    if cfg.tokenizer in FOREST_OF:
        with tempfile.TemporaryDirectory() as scratch:
            choice = cfg.dictionary, cfg.language, cfg.source, Path(scratch)
            forest = dictionaries.choose(FOREST_OF[cfg.tokenizer], splits, *choice)
        cli.hint(forests.report_coverage(forest, splits["train"], "the dictionary"))
    dataset.write(folder, splits, fit(cfg.tokenizer, splits["train"], cfg.vocab, forest))
    for split, text in splits.items():
        print(f"{split}: {text.paragraphs:,} paragraphs, {len(shards.Stream(folder, split)):,} {cfg.tokenizer} tokens")


if __name__ == "__main__":
    cli.run(main)
