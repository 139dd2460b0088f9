"""Print text from a run's model.

python sample.py runs/my-run --prompt="The river"
"""

import math
from collections.abc import Sequence

import torch

import checkpoint
import cli
import hardware
from model import GPT

prompt = ""  # the start of a paragraph, for the model to go on from
tokens = 200  # how many tokens to add
temperature = 0.8  # lower is more conservative; 0 always takes the likeliest token
top_k = 200  # draw only from this many of the likeliest tokens; 0 for all
seed = 0  # the same seed gives the same text
device = "auto"  # auto, cpu, cuda[:N] or mps


@torch.no_grad()
def generate(model: GPT, ids: list[int], cfg: cli.Config) -> list[int]:
    table, rng, ids = model.table(), torch.Generator().manual_seed(cfg.seed), list(ids)
    k = min(cfg.top_k or len(table), len(table)) if cfg.temperature else 1
    for _ in range(cfg.tokens):
        window = torch.tensor([ids[-model.config.block_size :]], device=table.device)
        logits, candidates = (table @ model.hidden(window, table)[0, -1]).cpu().double().topk(k)
        p = ((logits - logits[0]) / (cfg.temperature or 1)).softmax(0)
        ids.append(int(candidates[torch.multinomial(p, 1, generator=rng)]))
    return ids


def main(argv: Sequence[str] | None = None) -> None:
    cfg = cli.configure(globals(), argv, folder=True)
    for name in "tokens", "temperature", "top_k", "seed":
        cli.require(0 <= getattr(cfg, name) < math.ldexp(1, 63), f"--{name} must be 0 or more, and finite")
    model, tokenizer, _ = checkpoint.load_model(cfg.folder)
    # As in training, a separator comes before each paragraph.
    ids = [i for line in cfg.prompt.split("\n") for i in [tokenizer.separator, *tokenizer.encode(line)]]
    text = tokenizer.decode(generate(model.to(hardware.pick_device(cfg.device)), ids, cfg)[1:])
    print(text.encode(errors="replace").decode())  # the model may spell half of a surrogate pair


if __name__ == "__main__":
    cli.run(main)
