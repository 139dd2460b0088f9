"""Print text from a run's model.

python sample.py runs/my-run --prompt="The river"
"""

import math
from collections.abc import Sequence

import torch
from lexicon.model import GPT

from lexicon import cli, hardware
from lexicon.flags import Options, read_options
from lexicon.run import runs
from lexicon.tokenizer.tokens import Tokenizer
from lexicon.training import scoring

prompt = ""  # the start of a paragraph, for the model to go on from
tokens = 200  # how many tokens to add
temperature = 0.8  # lower is more conservative; 0 always takes the likeliest token
top_k = 200  # draw only from this many of the likeliest tokens; 0 for all
seed = 0  # the same seed gives the same text
arm = ""  # the run's Python file again, if it defines a tokenizer or a model
device = "auto"  # auto, cpu, cuda[:N] or mps


def encode_prompt(prompt: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The prompt's ids, and the tokens that may come next.

    In training a space is the start of the next word's token. So a space at the prompt's end is left for that token.
    """
    spaced = [i for i, text in enumerate(tokenizer.texts) if text.startswith(" ")]
    if prompt.endswith(" ") and spaced:
        prompt, allowed = prompt[:-1], spaced
    else:  # an operator would change the prompt's last word
        allowed = [i for i in range(tokenizer.vocab_size) if i not in tokenizer.operators]
    ids = []
    for line in prompt.split("\n"):
        ids += [tokenizer.separator, *tokenizer.encode(line)]  # as in training, a separator comes before a paragraph
    return ids, allowed


@torch.no_grad()
def generate(model: GPT, ids: list[int], first: list[int], cfg: Options) -> list[int]:
    table, rng, ids = model.table(), torch.Generator().manual_seed(cfg.seed), list(ids)
    allowed = torch.tensor(first)
    for _ in range(cfg.tokens):
        window = torch.tensor([ids[-model.config.block_size :]], device=table.device)
        last = table @ model.hidden(window, table)[0, -1] if scoring.has_our_head(model) else model(window)[0, -1]
        logits = last.cpu().double()[allowed]
        k = min(cfg.top_k or len(logits), len(logits)) if cfg.temperature else 1
        logits, candidates = logits.topk(k)
        p = ((logits - logits[0]) / (cfg.temperature or 1)).softmax(0)
        ids.append(int(allowed[candidates[torch.multinomial(p, 1, generator=rng)]]))
        allowed = torch.arange(len(table))
    return ids


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv, folder=True)
    for name in "tokens", "temperature", "top_k", "seed":
        cli.require(0 <= getattr(cfg, name) < math.ldexp(1, 63), f"--{name} must be 0 or more, and finite")
    model, tokenizer, _ = runs.load_model(cfg.folder, cfg.arm)
    ids, first = encode_prompt(cfg.prompt, tokenizer)
    ids = generate(model.to(hardware.pick_device(cfg.device)), ids, first, cfg)
    text = tokenizer.decode(ids[1:]) if cfg.tokens else cfg.prompt
    print(text.encode(errors="replace").decode())  # the model may spell half of a surrogate pair


if __name__ == "__main__":
    cli.run(main)
