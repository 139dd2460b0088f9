"""Write this folder with the code of commit 9f694fe: PYTHONPATH=CHECKOUT:CHECKOUT/experiments python write.py

The files are what users of that release have on disk, so never write them with later code. text.txt is the start of
the demo text, which differs between versions of Python (Python Software Foundation, PSF License).
"""

import contextlib
import importlib
import io
import json
import os
import shutil
from pathlib import Path

import torch

import cli
import corpus
import sample
import step
import tokenize_words
import train

FLAGS = "--data=text.txt --preset=tiny --device=cpu --dtype=fp32 --n_embd=8 --block_size=16 --vocab=400 --rank=2"
FLAGS += " --steps=20 --lr=5e-3 --table_lr=0.02"
RUNS = {
    "bpe-trained": "--schedule=constant --eval_every=4",
    "affine": "",
    "deriv-rot": "--dictionary=forest.json",
    "lex-v6": "--dictionary=forest.json",
    "best": "",
    "best-noops": "",
}
NAMED = ["--preset=study", "--preset=cpu", "--preset=cpu --arm=best --seed=3", "--preset=cpu --arm=bpe-trained"]
NAMED += ["--arm=lex-v6 --schedule=constant --paras=100", "--arm=free --lr=1e-3 --steps=7"]
SCRIPTS = ["train", "evaluate", "sample", "export", "tokenize_words", "build_dictionary"]
EXPERIMENTS = "atlas bench bench_data bert_prior harness published report savings score_dictionary sweep"
LINKS = {"objects": "noun.plural object", "used": "verb.ptcp use", "is": "verb.3sg be", "values": "noun.plural value"}
LINKS |= {"expression": "suf.ion express", "expressions": "noun.plural expression", "exception": "suf.ion except"}


def stop_half_way(tokens, cfg, number, machine, get_batch=step.get_batch):
    if number == 10:
        raise KeyboardInterrupt
    return get_batch(tokens, cfg, number, machine)


os.chdir(Path(__file__).parent)
torch.set_num_threads(1)
Path("text.txt").write_text("".join(line + "\n" for line in list(corpus.read_demo())[:400]), encoding="utf-8")
Path("forest.json").write_text(json.dumps({"parent": {word: link.split() for word, link in LINKS.items()}}))
pins = {"runs": {}, "names": {}, "flags": {}}
for arm, more in RUNS.items():
    argv = [f"--arm={arm}", *FLAGS.split(), *more.split()]
    train.main([*argv, f"--out=finished/{arm}"])
    with contextlib.redirect_stdout(io.StringIO()) as said:
        sample.main([f"finished/{arm}", "--prompt=The", "--tokens=8", "--temperature=0"])
    pins["runs"][arm] = {"argv": argv, "sample": said.getvalue()}
    whole, step.get_batch = step.get_batch, stop_half_way
    with contextlib.suppress(KeyboardInterrupt):
        train.main([*argv, f"--out=half/{arm}", "--save_every=0"])
    step.get_batch = whole
for flags in NAMED:
    cfg = train.configure(["--data=text.txt", *flags.split()])
    pins["names"][flags] = train.name_run(cfg, corpus.load(cfg.data, cfg.paras))
for name in SCRIPTS + EXPERIMENTS.split():
    pins["flags"][name] = cli.flags(vars(importlib.import_module(name)), [])[0]
tokenize_words.main(["--data=text.txt", "--tokenizer=bpe-trained", "--vocab=400", "--out=shards"])
Path("pins.json").write_text(json.dumps(pins, indent=1) + "\n")
shutil.rmtree("runs")
