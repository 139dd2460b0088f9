"""Fit a lossless tokenizer on the training paragraphs, and write every split as shards of token ids. Or show a split.

python tokenize_words.py --data=demo --tokenizer=portable --out=runs/tokenizer  # AutoTokenizer loads that folder
python tokenize_words.py --show=runs/tokenizer --text="Classes are callable."
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lexicon.portable import size_for

from lexicon import cli, corpus
from lexicon.files import require_empty
from lexicon.flags import Options, constants_and_flags
from lexicon.forest.build import choose_forest
from lexicon.forest.format import report_coverage
from lexicon.tokenizer import dataset, display, hf, shards
from lexicon.tokenizer.fitting import FOREST_OF, check, fit
from lexicon.tokenizer.tokens import PORTABLE, Tokenizer

data = "wikitext"  # wikitext, demo, a file or a folder
paras = None  # use the first N training paragraphs; by default all
hold_out = "stretches"  # of a text without splits: stretches, or end
tokenizer = "word"  # portable[-cuts|-morph], word, bpe[-trained], lex-v6, lex-v3, morph[-shuf], unigram or morfessor
language = "en"  # lex and morph: an ISO 639-1 code, which chooses the dictionary
source = ""  # of that dictionary, as in build_dictionary.py
dictionary = ""  # a forest file, in place of one from --source
vocab = 16000  # the most tokens, with the separator and the 256 bytes; unless given, portable suits the text
out = ""  # a new folder for vocab.json and the shards
show = ""  # fit nothing, and show how the tokenizer in this folder splits a text: shards, a run or an export
text = ""  # the text to show; by default each line of stdin


def fit_and_write(cfg: Options, size_is_given: bool) -> None:
    check(cfg.tokenizer, cfg.vocab)
    cli.require(cfg.out, "name a folder for the shards with --out=DIR")
    folder = Path(cfg.out)
    require_empty(folder)
    splits, forest = corpus.load(cfg.data, cfg.paras, cfg.language, cfg.hold_out), {}
    if cfg.tokenizer in FOREST_OF:
        with tempfile.TemporaryDirectory() as scratch:
            choice = cfg.dictionary, cfg.language, cfg.source, Path(scratch)
            forest = choose_forest(FOREST_OF[cfg.tokenizer], splits, *choice)
        cli.hint(report_coverage(forest, splits["train"], "the dictionary"))
    is_portable = cfg.tokenizer in PORTABLE
    size = size_for(splits["train"].chars) if is_portable and not size_is_given else cfg.vocab
    fitted = fit(cfg.tokenizer, splits["train"], size, forest)
    dataset.write(folder, splits, fitted, hf.tokenizer_files(fitted) if is_portable else {})
    for split, text in splits.items():
        print(f"{split}: {text.paragraphs:,} paragraphs, {len(shards.Stream(folder, split)):,} {cfg.tokenizer} tokens")
    print(*display.summary(display.of_tokenizer(fitted), splits["valid"]), sep="\n")


def splitter_in(folder: Path) -> display.Splitter:
    if not (folder / "checkpoint.npz").exists():
        return display.load(folder)
    from lexicon.run import checkpoint  # which imports torch

    stored = checkpoint.load(folder)[0]["tokenizer"]
    cli.require(stored["kind"] != "own", "this run's tokenizer is Python code, which --show does not run")
    return display.of_tokenizer(Tokenizer.from_json(stored))


def show_splits(cfg: Options) -> None:
    splitter = splitter_in(Path(cfg.show))
    try:
        for line in os.fsencode(cfg.text).splitlines() if cfg.text else sys.stdin.buffer:  # whatever the locale says
            print(splitter.line(line.decode("utf-8-sig").rstrip("\r\n")), flush=True)
    except UnicodeError as error:
        raise cli.InputError("the text to show is not UTF-8; save it as UTF-8") from error


def main(argv: Sequence[str] | None = None) -> None:
    constants, given = constants_and_flags(globals(), argv)
    cfg = Options(**constants | given)
    cli.require(not (cfg.show and cfg.out), "--show reads a folder and --out writes one; give one of them")
    cli.require(cfg.show or not cfg.text, "--text needs --show=DIR")
    if cfg.show:
        show_splits(cfg)
    else:
        fit_and_write(cfg, "vocab" in given)


if __name__ == "__main__":
    cli.run(main)
