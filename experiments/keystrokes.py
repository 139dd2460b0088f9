"""How many keystrokes do a run's suggestions save, beside those of a frequency list and of a word trigram?

    python experiments/keystrokes.py runs/my-run

A typist goes through paragraphs of the test split, and takes a word as soon as it is suggested. That costs one key, and
gives the space after it too. Each contender has read the training split, and sees the paragraph so far.
"""

import heapq
import random
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

import regex
from tqdm import tqdm

from lexicon import cli
from lexicon.flags import read_options
from lexicon.run import finished
from lexicon.use.language_model import LanguageModel
from lexicon.use.spelling import IN_A_WORD, LAST_WORD

chars = 15000  # of the test split, in whole paragraphs that are drawn from all of it

SHOWN = 1, 3  # suggestions at once
BACK_OFF = 0.4  # the weight of a shorter context (Brants et al., 2007)
CAPITALISED = 0.1  # a word also counts this much for its form with a capital, as a keyboard would offer that
WORDS, ITEMS = regex.compile(f"{IN_A_WORD}+"), regex.compile(rf"{IN_A_WORD}+|\S")

Suggest = Callable[[str], list[str]]


class NGrams:
    """Words and punctuation are contexts alike, and only words are suggested."""

    def __init__(self, paragraphs: Iterable[str], order: int) -> None:
        self.order = order
        self.after: dict[tuple[str, ...], dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for paragraph in paragraphs:
            items = ["\n", *ITEMS.findall(paragraph)]
            for i in (i for i, item in enumerate(items) if WORDS.match(item)):
                for start in range(max(i - order + 1, 0), i + 1):
                    self.after[tuple(items[start:i])][items[i]] += 1
        for word, count in list(self.after[()].items()):
            if word[0].islower():
                self.after[()][word[0].upper() + word[1:]] += CAPITALISED * count
        self.index = cache(lambda context: (sorted(self.after[context]), sum(self.after[context].values())))
        self.best = cache(self.best_after)

    def best_after(self, context: tuple[str, ...], fragment: str) -> dict[str, float]:
        (words, total), counts = self.index(context), self.after[context]
        agreeing = words[bisect_left(words, fragment) : bisect_left(words, fragment + "\U0010ffff")]
        return {word: counts[word] / total for word in heapq.nlargest(10 * max(SHOWN), agreeing, counts.__getitem__)}

    def suggest(self, text: str) -> list[str]:
        fragment = LAST_WORD.match(text)[0]
        items = ["\n", *ITEMS.findall(text.removesuffix(fragment))]
        scores: dict[str, float] = {}
        for size in range(min(self.order, len(items) + 1)):  # a longer context overrules a shorter one
            found = self.best(tuple(items[len(items) - size :]), fragment)
            scores |= {word: share / BACK_OFF**size for word, share in found.items()}
        return sorted(scores, key=lambda word: -scores[word])


def keys_saved(paragraph: str, suggest: Suggest, shown: int) -> int:
    saved = 0
    for word in WORDS.finditer(paragraph):
        for place in range(word.start(), word.end()):
            if word[0] in suggest(paragraph[:place])[:shown]:
                saved += word.end() - place - 1 + paragraph.startswith(" ", word.end())
                break
    return saved


def main(argv: Sequence[str] | None = None) -> dict[str, list[float]]:
    cfg = read_options(globals(), argv, folder=True)
    meta, model = finished.load_model(cfg.folder)[2], LanguageModel(cfg.folder)
    splits = finished.corpus_of_run(meta)
    left = list(splits["test"])
    paragraphs: list[str] = []
    random.Random(0).shuffle(left)
    while left and sum(map(len, paragraphs)) < cfg.chars:
        paragraphs.append(left.pop())
    n_keys = sum(map(len, paragraphs))
    print(f"{Path(meta['config']['data']).name}: {len(paragraphs)} paragraphs, {n_keys:,} characters")
    contenders: dict[str, Suggest] = {"frequency list": NGrams(splits["train"], 1).suggest}
    contenders["word trigram"] = NGrams(splits["train"], 3).suggest
    contenders["ours"] = cache(lambda text: [word for word, _ in model.suggest(text, max(SHOWN))])
    shares = {}
    for name, suggest in contenders.items():
        saved = [[keys_saved(p, suggest, shown) for shown in SHOWN] for p in tqdm(paragraphs, leave=False)]
        shares[name] = [sum(column) / n_keys for column in zip(*saved, strict=True)]
        cells = [f"{share:.1%} saved with {shown}" for share, shown in zip(shares[name], SHOWN, strict=True)]
        print(f"  {name:16}{', '.join(cells)}", flush=True)
    return shares


if __name__ == "__main__":
    cli.run(main)
