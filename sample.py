"""Print text from a run or its export, or the words that may come next.

python sample.py runs/my-run --prompt="The river"
python sample.py runs/my-run --prompt="The riv" --suggest=3
"""

import math
from collections.abc import Sequence

from lexicon import cli
from lexicon.flags import read_options
from lexicon.use.language_model import LanguageModel

prompt = ""  # the start of a paragraph, for the model to go on from; it may end inside a word
suggest = 0  # in place of text, print this many whole words with their probabilities
tokens = 200  # how many tokens to add
temperature = 0.8  # lower is more conservative; 0 always takes the likeliest token
top_k = 200  # draw only from this many of the likeliest tokens; 0 for all
seed = 0  # the same seed gives the same text
arm = ""  # the run's Python file again, if it defines a tokenizer or a model
device = "auto"  # auto, cpu, cuda[:N] or mps


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv, folder=True)
    for name in "suggest", "tokens", "temperature", "top_k", "seed":
        cli.require(0 <= getattr(cfg, name) < math.ldexp(1, 63), f"--{name} must be 0 or more, and finite")
    model = LanguageModel(cfg.folder, cfg.arm, cfg.device)
    if cfg.suggest:
        for word, probability in model.suggest(cfg.prompt, cfg.suggest):
            print(f"{word}\t{probability:.4g}")
    else:
        print(model.generate(cfg.prompt, cfg.tokens, cfg.temperature, cfg.top_k, cfg.seed))


if __name__ == "__main__":
    cli.run(main)
