"""Time morph.py on one core: fitting on a tenth of a corpus and on all of it, and then splitting and joining.

    python experiments/bench_morph.py --data=PATH --language=fi --source=voikko

Each turn splits or joins the held-out text, a paragraph a call, with a Morph that has not yet met any of its words.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from lexicon.morph import Morph

from lexicon import cli, corpus
from lexicon.flags import read_options
from lexicon.forest.build import choose_forest

data = "demo"  # demo, wikipedia, a file or a folder
paras = None  # use the first N training paragraphs; by default all
language = "en"  # an ISO 639-1 code
source = ""  # of the dictionary, as in build_dictionary.py
rounds = 5  # timed turns
cache = "runs/.shards"  # where the dictionary is kept


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def apply(function: Callable[[str], str], paragraphs: list[str]) -> list[str]:
    return [function(paragraph) for paragraph in paragraphs]


def main(argv: Sequence[str] | None = None) -> None:
    cfg = read_options(globals(), argv)
    cli.require(cfg.rounds > 0, "--rounds must be above 0")
    splits = corpus.load(cfg.data, cfg.paras, cfg.language)
    forest = choose_forest("v6", splits, "", cfg.language, cfg.source, Path(cfg.cache))
    train, held_out = list(splits["train"]), [*splits["valid"], *splits["test"]]
    print(f"--- {cfg.data}, dictionary from {forest.get('source', 'forest_v6')} ---")
    for text in train[::10], train:
        print(f"  fit    {sum(map(len, text)):>12,} characters {seconds(partial(Morph.fit, text, forest)):6.1f} s")

    morph = Morph.fit(train, forest)
    megabytes = sum(len(paragraph.encode()) for paragraph in held_out) / 1e6
    for name, text in ("split", held_out), ("join", apply(morph.split, held_out)):
        rates = []
        for _ in range(cfg.rounds):
            fresh = Morph.from_json(morph.to_json())
            rates.append(megabytes / seconds(partial(apply, getattr(fresh, name), text)))
        print(f"  {name:<6} {median(rates):5.1f} MB/s ({min(rates):.1f} to {max(rates):.1f}) on {megabytes:.1f} MB")


if __name__ == "__main__":
    cli.run(main)
