"""Where an arm saves bits over the baseline, word by word. Words are the text's, so any two tokenizers compare."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from lexicon import splitters
from lexicon.jobs import Job
from lexicon.parts import Parts
from lexicon.runs import WORD_BITS
from lexicon.splitters import Splitter

PASSAGES, PASSAGE_WORDS, PASSAGE_CHARS = 3, 30, 300
TIMES_SEEN = {0: "never", 1: "once", 2: "2 to 9 times", 10: "10 to 99", 100: "100 to 999", 1000: "1,000 or more"}


class Total(NamedTuple):
    name: str  # a word, or a kind of word
    times: int  # in the test split
    saved: float  # bits


@dataclass
class ArmBits:
    bits: np.ndarray  # of each word of the test split, as a mean over the seeds
    ids: np.ndarray  # the split's tokens, without the separators
    word: np.ndarray  # of each of those
    splitter: Splitter

    def tokens_of(self, word: int) -> list[tuple[str, int]]:
        return self.splitter.tokens(self.ids[self.word == word].tolist())


@dataclass
class Savings:
    paragraphs: list[list[str]]  # their words, with any punctuation
    words: list[str]  # all in a row, without it
    times_seen: np.ndarray  # of each, in the training text
    arms: dict[str, ArmBits]  # the baseline first

    def saved(self, name: str) -> np.ndarray:
        return next(iter(self.arms.values())).bits - self.arms[name].bits

    def by_word(self, name: str) -> list[Total]:
        """The largest gain first, and the largest loss last."""
        found = defaultdict(list)
        for word, saved in zip(self.words, self.saved(name).tolist(), strict=True):
            found[word].append(saved)
        return sorted((Total(word, len(own), sum(own)) for word, own in found.items()), key=lambda total: -total.saved)

    def by_times_seen(self, name: str) -> list[Total]:
        kinds, saved = np.digitize(self.times_seen, list(TIMES_SEEN)) - 1, self.saved(name)
        kinds[[not word for word in self.words]] = len(TIMES_SEEN)  # punctuation or spaces alone
        own = {kind: saved[kinds == i] for i, kind in enumerate([*TIMES_SEEN.values(), "not a word"])}
        return [Total(kind, len(bits), float(bits.sum())) for kind, bits in own.items() if len(bits)]

    def passages(self) -> list[dict[int, str]]:
        """The first words of a few paragraphs, by their places. They are evenly spaced, and not chosen by score."""
        firsts = list(accumulate(map(len, self.paragraphs), initial=0))
        long_enough = [i for i, words in enumerate(self.paragraphs) if len(" ".join(words)) >= 60]
        numbers = long_enough or list(range(len(self.paragraphs)))
        found = []
        for i in sorted({numbers[(2 * n + 1) * len(numbers) // (2 * PASSAGES)] for n in range(PASSAGES)}):
            words = self.paragraphs[i][:PASSAGE_WORDS]
            starts = accumulate(map(len, words), initial=0)
            found.append({firsts[i] + j: word for j, word in enumerate(words) if next(starts) < PASSAGE_CHARS})
        return found


def gather(planned: dict[str, list[Job]]) -> Savings:
    """From the finished runs of each arm."""
    arms = {}
    for name, jobs in planned.items():
        data = jobs[0].data
        parts = Parts(data.splits["test"], data.streams["test"], data.tokenizer, data.splits["train"])
        bits = np.mean([np.load(job.folder / WORD_BITS, allow_pickle=False) for job in jobs], 0, dtype=float)
        ids = data.streams["test"][:]
        of_text = ids != data.tokenizer.separator
        arms[name] = ArmBits(bits, ids[of_text], parts.word[of_text], splitters.of_tokenizer(data.tokenizer))
    return Savings([paragraph.split(" ") for paragraph in data.splits["test"]], parts.words, parts.counts, arms)
