"""Write this folder with the code of commit 2122fe5: PYTHONPATH=CHECKOUT:CHECKOUT/experiments python write.py

The files are what users of that release have on disk, so never write them with later code. The text is that of 0.2.0,
once as a single file and once as a folder with splits.
"""

import contextlib
import importlib
import io
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import torch

import lexicon
from lexicon import cli, optim, sample, train

FLAGS = "--preset=small --device=cpu --dtype=fp32 --n_layer=1 --n_embd=8 --block_size=16 --rank=2 --negatives=64"
RUNS = {  # a folder -> its flags. The last leaves its vocabulary and its decay to the text, and has a budget
    "portable-best": "--arm=portable-best --data=splits --vocab=400 --steps=20 --repeat_decay=0.013",
    "portable-cuts": "--arm=portable-cuts --data=splits --vocab=400 --steps=20 --repeat_decay=0.013",
    "own-model": "--arm=mine.py --data=splits --vocab=400 --steps=20 --repeat_decay=0.013",
    "single-file": "--arm=bpe-trained --data=text.txt --tflops=0.0002",
}
MINE = """import torch

import lexicon


class Gated(lexicon.GPT):
    def __init__(self, config, embedding):
        super().__init__(config, embedding)
        self.gate = torch.nn.Linear(config.n_embd, config.n_embd)

    def hidden(self, ids, table):
        h = super().hidden(ids, table)
        return h * self.gate(h).sigmoid()


model = Gated
"""
TEXTS = ["The object", " two  spaces\n\nA Line\n", "l'Europe uMphathiswa (Işık) VALUES", "<s>a</s> b", "\ue3ff \ue000 é 안녕"]
IN_THE_PACKAGE = "train compare evaluate probe sample export tokenize_words build_dictionary"
EXPERIMENTS = "atlas bench bench_data bench_morph bench_portable bert_prior harness llama plan ppmd published race"
EXPERIMENTS += " report score_dictionary seen_once sweep"


def stop_half_way(tokens, cfg, number, machine, get_batch=optim.get_batch):
    if number == 10:
        raise KeyboardInterrupt
    return get_batch(tokens, cfg, number, machine)


os.chdir(Path(__file__).parent)
torch.set_num_threads(1)
lines = Path(shutil.copy("../0.2.0/text.txt", ".")).read_text(encoding="utf-8").splitlines(keepends=True)
for name, own in {"train": lines[:-40], "valid": lines[-40:-20], "test": lines[-20:]}.items():
    cli.write_text(Path(f"splits/{name}.txt"), "".join(own))
cli.write_text(Path("mine.py"), MINE)

pins = {"runs": {}, "flags": {}}
for name, more in RUNS.items():
    argv = [*more.split(), *FLAGS.split()]
    train.main([*argv, f"--out=finished/{name}"])
    with contextlib.redirect_stdout(io.StringIO()) as said:
        sample.main([f"finished/{name}", argv[0], "--prompt=The", "--tokens=8", "--temperature=0"])
    pins["runs"][name] = {"argv": argv, "sample": said.getvalue()}
    with mock.patch.object(optim, "get_batch", stop_half_way), contextlib.suppress(KeyboardInterrupt):
        train.main([*argv, f"--out=half/{name}", "--save_every=0"])
for module in [f"lexicon.{name}" for name in IN_THE_PACKAGE.split()] + EXPERIMENTS.split():
    pins["flags"][module.removeprefix("lexicon.")] = cli.flags(vars(importlib.import_module(module)), [])[0]

tokenizer = lexicon.train_tokenizer(lines, 500, ["<s>", "</s>"])
tokenizer.save("tokenizer.json")
pins["ids"] = {text: tokenizer.encode(text).ids for text in TEXTS}
of_run = lexicon.load("finished/portable-best")[1]
pins["ids of portable-best"] = {text: of_run.encode(text) for text in TEXTS}
Path("pins.json").write_text(json.dumps(pins, indent=1) + "\n")
shutil.rmtree("runs")
for lock in Path().glob("*/*/.lock"):
    lock.unlink()
