"""Do our table and our tokenizer help in someone else's stack? A small untied Llama under Trainer.

    python experiments/llama.py --data=PATH

The plain model has a trained BPE. The second adds attach, and the third the portable tokenizer too, with no dictionary.
All get the same FLOPs, and the same trials on the validation split: first of the embeddings' rate, and then of the
rest's. Each is saved as a stock folder, and scored from there as evaluate.py would.
"""

import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lexicon.model import FactoredEmbedding, GPTConfig
from torch import nn

import lexicon
from lexicon import cli, hardware, train
from lexicon.comparison import stats
from lexicon.flags import Options, read_options
from lexicon.interop import hf_model
from lexicon.run import prepare
from lexicon.tokenizer import dataset, hf
from lexicon.training import scoring
from lexicon.training.flops import flops_per_token

data = "wikitext"  # wikitext, demo, a file or a folder
paras = 2000  # use the first N training paragraphs
vocab = 4000  # of each tokenizer
tflops = 1.5  # of each run
rates = "0.001,0.002,0.004"  # to try for the trunk, with commas between; the middle one while --table_rates are tried
table_rates = "0.004,0.012,0.036"  # for the embedding and the head
seeds = 3  # runs of each, at its best rates

MODELS = {"plain": ("bpe-trained", False), "attach": ("bpe-trained", True), "portable": ("portable", True)}
EVERY = 5  # only every fifth held-out paragraph is scored, or scoring would take longer than training
TRUNK, BATCH, TUNING_SEED = GPTConfig(n_layer=2, n_head=2, n_embd=64, block_size=128, trunk="modern"), 8, 100


def parameter_groups(model: Any, lr: float, table_lr: float) -> list[dict[str, Any]]:
    tables = nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])
    of_tables = {id(p) for p in tables.parameters()}
    trunk = [p for p in model.parameters() if id(p) not in of_tables]
    return [{"params": trunk, "lr": lr}, *lexicon.parameter_groups(tables, table_lr)]


def run(attached: bool, rates: tuple[float, float], seed: int, budget: float, text: dataset.Data, split: str) -> float:
    import transformers

    tokens, length = text.tokenizer.tokens, TRUNK.block_size
    sizes = dict(hidden_size=TRUNK.n_embd, intermediate_size=TRUNK.n_hidden, num_hidden_layers=TRUNK.n_layer)
    sizes |= dict(num_attention_heads=TRUNK.n_head, vocab_size=len(tokens), max_position_embeddings=length)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model("llama", **sizes, tie_word_embeddings=False)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if attached:
        lexicon.attach(model, tokens)
    cost = flops_per_token(TRUNK, len(tokens)) * BATCH * length
    cost += sum(table.flops() for table in model.modules() if isinstance(table, FactoredEmbedding))
    n_steps = int(budget * 1e12 / cost)
    windows = torch.from_numpy(text.streams["train"][:]).unfold(0, length, length)
    optimizer = torch.optim.AdamW(parameter_groups(model, *rates), weight_decay=0.1)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        options = dict(per_device_train_batch_size=BATCH, max_steps=n_steps, warmup_steps=n_steps // 20, seed=seed)
        arguments = transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no", **options)  # type: ignore
        rows = [{"input_ids": window, "labels": window} for window in windows]
        transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()
        lexicon.fold(model)
        model.save_pretrained(folder)
        for name, content in hf.tokenizer_files(text.tokenizer, length).items():
            Path(folder, name).write_bytes(content)
        stock, machine = hf_model.Foreign(folder), hardware.Machine(torch.device("cpu"))
    paragraphs = list(text.splits[split])[::EVERY]
    ids = np.concatenate([text.tokenizer.encode_paragraph(paragraph) for paragraph in paragraphs])
    return scoring.total_bits(stock, ids, text.tokenizer.separator, machine) / sum(len(p) + 1 for p in paragraphs)


def tune(name: str, cfg: Options, text: dataset.Data) -> tuple[float, float]:
    others = [float(rate) for rate in cfg.rates.split(",")]
    first = others.pop(len(others) // 2)
    trials = {}

    def best_after(points: list[tuple[float, float]]) -> tuple[float, float]:
        for point in points:
            trials[point] = run(MODELS[name][1], point, TUNING_SEED, cfg.tflops, text, "valid")
            print(f"  seed {TUNING_SEED} {name:<8} rates {point} valid bits/char {trials[point]:.4f}", flush=True)
        return min(trials, key=trials.__getitem__)

    _, table_lr = best_after([(first, float(rate)) for rate in cfg.table_rates.split(",")])
    return best_after([(lr, table_lr) for lr in others])


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv)
    flags = [f"--{key}={vars(cfg)[key]}" for key in ("data", "paras", "vocab")]
    print(f"{cfg.data}, {cfg.paras:,} paragraphs, {cfg.tflops:g} TFLOPs, {TRUNK}")
    scores = {}
    for name, (arm, attached) in MODELS.items():
        _, text = prepare.load_data(train.configure([f"--arm={arm}", *flags]))
        best = tune(name, cfg, text)
        scores[name] = [run(attached, best, seed, cfg.tflops, text, "test") for seed in range(cfg.seeds)]
        for seed, score in enumerate(scores[name]):
            print(f"  seed {seed} {name:<8} rates {best} bits/char {score:.4f}", flush=True)
    for name in "attach", "portable":
        print(f"{name} - plain: {stats.estimate(a - b for a, b in zip(scores[name], scores['plain'], strict=True))}")


if __name__ == "__main__":
    cli.run(main)
