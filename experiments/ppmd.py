"""A classical compressor as a reference: PPMd's bits/char on held-out text, after it has read the training text.

    python experiments/ppmd.py --data=PATH --paras=10000

That is the size of both texts together, less the size of the training text. The validation split chooses the variant
and the order. PPMd learns from the held-out text as it goes, as evaluate.py --adapt does.
"""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

from lexicon import cli, corpus
from lexicon.flags import read_options
from lexicon.training import compressor

data = "wikitext"  # wikitext, demo, a file or a folder
paras = None  # use the first N training paragraphs; by default all
orders = "5,6,8,12,16,32"  # to try, with commas between
megabytes = 1024  # of PPMd's model; when that is full it forgets


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv)
    valid = all(order.isdecimal() and 2 <= int(order) <= 64 for order in cfg.orders.split(","))
    cli.require(valid and 0 < cfg.megabytes < 4096, "--orders takes numbers from 2 to 64, and --megabytes up to 4095")
    splits = corpus.load(cfg.data, cfg.paras)
    raw = {name: compressor.ending(text, text.bytes) for name, text in splits.items()}

    @cache
    def score(split: str, variant: str, order: int) -> float:
        return compressor.bits_after(raw["train"], raw[split], variant, order, cfg.megabytes) / splits[split].chars

    print(f"{cfg.data}, pyppmd {version('pyppmd')}, {cfg.megabytes} MB")
    print(f"\n--- {splits['train'].paragraphs:,} paragraphs ---")
    settings = [(variant, int(order)) for variant in "HI" for order in cfg.orders.split(",")]
    for variant, order in settings:
        print(f"  variant {variant} order {order:<3} valid bits/char {score('valid', variant, order):.4f}", flush=True)
    variant, order = min(settings, key=lambda setting: score("valid", *setting))
    print(f"  variant {variant} order {order:<3} test bits/char {score('test', variant, order):.4f}")


if __name__ == "__main__":
    cli.run(main)
