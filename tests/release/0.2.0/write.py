"""Write this folder with the code of commit df502af: PYTHONPATH=CHECKOUT:CHECKOUT/experiments python write.py

The files are what users of that release have on disk, so never write them with later code. text.txt is the text of
0.1.0, with a few more sentences.
"""

import contextlib
import importlib
import io
import json
import lzma
import os
import shutil
from pathlib import Path

import build_dictionary
import cli
import compare
import forests
import morph
import sample
import step
import sweep
import tokenize_words
import torch
import train

FLAGS = "--data=text.txt --preset=small --device=cpu --dtype=fp32 --n_layer=1 --n_embd=8 --block_size=16 --vocab=400"
FLAGS += " --rank=2 --steps=20 --repeat_decay=0.013"
RUNS = {  # a folder -> its flags
    "morph-best": "--arm=morph-best --dictionary=forest.json",
    "best": "--arm=best",
    "morph-best-source": "--arm=morph-best --source=rows.tsv",
    "affine-source": "--arm=affine --source=rows.tsv",
    "unigram": "--arm=unigram",
    "own": "--arm=mine.py:size=380",
}
MORE = ["Işıklar ve ışıklar, İki ışık.", "We won't say who won the object's values, and won\u2019t use it."] * 3
ROWS = "object objects N;PL, value values N;PL, use used V;PST, be is V;3;SG, win won V;PST, ışık ışıklar N;PL"
ROWS += ", will won't V;NEG, express expression V:N ion, except exception V:N ion"
MINE = """from lexicon import tokenize_words

size = 300


class Reversed:
    def __init__(self, bpe):
        self.bpe, self.tokens = bpe, bpe.tokens

    def encode(self, text):
        return self.bpe.encode(text[::-1])

    def decode(self, ids):
        return self.bpe.decode(ids)[::-1]


def tokenizer(paragraphs, vocab_size):
    return Reversed(tokenize_words.fit("bpe-trained", [paragraph[::-1] for paragraph in paragraphs], size))
"""
SCRIPTS = "train compare evaluate probe sample export tokenize_words build_dictionary atlas bench bench_data"
SCRIPTS += " bench_morph bert_prior harness llama plan ppmd published race report savings score_dictionary sweep"


def stop_half_way(tokens, cfg, number, machine, get_batch=step.get_batch):
    if number == 10:
        raise KeyboardInterrupt
    return get_batch(tokens, cfg, number, machine)


def write(name, lines):
    Path(name).write_text("".join(line + "\n" for line in lines), encoding="utf-8")


os.chdir(Path(__file__).parent)
torch.set_num_threads(1)
text = MORE + Path("../0.1.0/text.txt").read_text(encoding="utf-8").splitlines()
write("text.txt", text)
write("rows.tsv", [row.replace(" ", "\t") for row in ROWS.split(", ")])
write("pairs.txt", ["True\tThe object is used.", "False\tused The is object."])
write("mine.py", MINE.splitlines())
build_dictionary.main(["--data=text.txt", "--source=simplemma", "--out=forest.json"])
pins = {"runs": {}, "flags": {}}
for name, more in RUNS.items():
    argv = [*more.split(), *FLAGS.split()]
    train.main([*argv, f"--out=finished/{name}"])
    with contextlib.redirect_stdout(io.StringIO()) as said:
        sample.main([f"finished/{name}", argv[0], "--prompt=The", "--tokens=8", "--temperature=0"])
    pins["runs"][name] = {"argv": argv, "sample": said.getvalue()}
    whole, step.get_batch = step.get_batch, stop_half_way
    with contextlib.suppress(KeyboardInterrupt):
        train.main([*argv, f"--out=half/{name}", "--save_every=0"])
    step.get_batch = whole
for name in SCRIPTS.split():
    pins["flags"][name] = cli.flags(vars(importlib.import_module(name)), [])[0]

fitted = morph.Morph.fit(text, forests.load("forest.json"))
fitted.save("morph.json")
pins["split"] = {line: fitted.split(line) for line in [*MORE[:2], *text[-10:], "Unseen objectives, VALUES \ue001"]}

# Only a vocabulary of over 65,536 tokens gets uint32 shards. Its vocab.json is compressed here, to spare the clone.
numbers = [" ".join(map(str, range(start, start + 100))) for start in range(0, 66000, 100)]
words = tokenize_words.fit("word", numbers * 2, 70000)
pins["uint32"] = {"train": ["0 65999 walked"], "valid": ["1 65998"], "test": ["2 65997 é"]}
tokenize_words.write(Path("uint32"), pins["uint32"], words)
Path("uint32/vocab.json.xz").write_bytes(lzma.compress(Path("uint32/vocab.json").read_bytes()))
Path("uint32/vocab.json").unlink()

pins["compare"] = [*FLAGS.split(), "--arms=bpe-trained,best", "--seeds=2", "--worth", "--pairs=pairs.txt"]
compare.main(pins["compare"])
shutil.copy("runs/compare/compare.json", ".")
pins["sweep"] = [*FLAGS.split(), "--arms=bpe-trained,best", "--seeds=1", "--paras=300", "--pairs=pairs.txt"]
sweep.main([*pins["sweep"], "--out=results"])
Path("pins.json").write_text(json.dumps(pins, indent=1) + "\n")
shutil.rmtree("runs")
