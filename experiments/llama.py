"""Does the shared table help in someone else's stack? A small untied Llama under Trainer, with and without attach.

    python experiments/llama.py --data=PATH

Both get the same FLOPs, and the same rates to choose from on the validation split. Each is saved as a stock folder, and
scored from there as evaluate.py would.
"""

import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from lexicon.model import FactoredEmbedding, GPTConfig

import lexicon
from lexicon import cli, dataset, foreign, hardware, hf, optim, scoring, stats, train

data = "wikitext"  # wikitext, demo, a file or a folder
paras = 2000  # use the first N training paragraphs
vocab = 4000  # of the trained BPE
tflops = 1.5  # of each run
rates = "0.001,0.002,0.004"  # to try, with commas between
seeds = 3  # runs of each, at its best rate

EVERY = 5  # only every fifth held-out paragraph is scored, or scoring would take longer than training
TRUNK, BATCH, TUNING_SEED = GPTConfig(n_layer=2, n_head=2, n_embd=64, block_size=128, trunk="modern"), 8, 100


def run(attached: bool, lr: float, seed: int, budget: float, text: dataset.Data, split: str) -> float:
    import transformers

    tokens, length = text.tokenizer.tokens, TRUNK.block_size
    sizes = dict(hidden_size=TRUNK.n_embd, intermediate_size=TRUNK.n_hidden, num_hidden_layers=TRUNK.n_layer)
    sizes |= dict(num_attention_heads=TRUNK.n_head, vocab_size=len(tokens), max_position_embeddings=length)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model("llama", **sizes, tie_word_embeddings=False)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if attached:
        lexicon.attach(model, tokens, text.forest)
    flops = optim.flops_per_token(TRUNK, len(tokens)) * BATCH * length
    flops += sum(table.flops() for table in model.modules() if isinstance(table, FactoredEmbedding))
    n_steps = int(budget * 1e12 / flops)
    windows = torch.from_numpy(text.streams["train"][:]).unfold(0, length, length)
    optimizer = torch.optim.AdamW(lexicon.parameter_groups(model, lr), weight_decay=0.1)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        options = dict(per_device_train_batch_size=BATCH, max_steps=n_steps, warmup_steps=n_steps // 20, seed=seed)
        arguments = transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no", **options)  # type: ignore
        rows = [{"input_ids": window, "labels": window} for window in windows]
        transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()
        lexicon.fold(model)
        model.save_pretrained(folder)
        for name, content in hf.tokenizer_files(text.tokenizer, length).items():
            Path(folder, name).write_bytes(content)
        stock, machine = foreign.Foreign(folder), hardware.Machine(torch.device("cpu"))
    paragraphs = list(text.splits[split])[::EVERY]
    ids = np.concatenate([text.tokenizer.encode_paragraph(paragraph) for paragraph in paragraphs])
    return scoring.total_bits(stock, ids, text.tokenizer.separator, machine) / sum(len(p) + 1 for p in paragraphs)


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv)
    text = train.load_data(
        train.configure(["--arm=best", *(f"--{k}={vars(cfg)[k]}" for k in ("data", "paras", "vocab"))])
    )
    print(f"{cfg.data}, {cfg.tflops:g} TFLOPs, {TRUNK}\n\n--- {text.splits['train'].paragraphs:,} paragraphs ---")
    scores = {}
    for name, attached in ("plain", False), ("attach", True):
        trials = {}
        for lr in map(float, cfg.rates.split(",")):
            trials[lr] = run(attached, lr, TUNING_SEED, cfg.tflops, text, "valid")
            print(f"  seed {TUNING_SEED} {name:<7} lr {lr:<6g} valid bits/char {trials[lr]:.4f}", flush=True)
        lr = min(trials, key=trials.__getitem__)
        scores[name] = [run(attached, lr, seed, cfg.tflops, text, "test") for seed in range(cfg.seeds)]
        for seed, score in enumerate(scores[name]):
            print(f"  seed {seed} {name:<7} lr {lr:<6g} bits/char {score:.4f}", flush=True)
    print(f"attach - plain: {stats.estimate(a - b for a, b in zip(scores['attach'], scores['plain'], strict=True))}")


if __name__ == "__main__":
    cli.run(main)
