"""Stems and affixes from a text's words alone, for `train_tokenizer(texts, cuts=learn_cuts)`.

A word is a stem and an affix, which may be empty. A stem or an affix is likely if other words have it, and else only as
likely as its letters. Each word counts once, however often it occurs.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

SHORTEST_STEM, LONGEST_AFFIX, LONGEST_WORD = 2, 7, 40
NEW_STEMS, NEW_AFFIXES = 0.2, 0.001  # the chance that a word's stem is that of no other word, and likewise its affix
SWEEPS = 30
SHARED = 0.5  # a word is cut only if other words use its stem this much
COMMON = 10  # a word that occurs this often can be learned whole, and a cut would only lengthen the text
EDGE = " "  # stands before and after a run of letters


def learn_cuts(counts: Mapping[str, int]) -> dict[str, list[str]]:
    """The parts of each rare word that has an affix. Affixes are all endings, or all prefixes if that fits better."""
    words = sorted(word for word in counts if SHORTEST_STEM <= len(word) <= LONGEST_WORD)
    if not words:
        return {}
    endings, fit_of_endings = find_endings(words)
    prefixes, fit_of_prefixes = find_endings([word[::-1] for word in words])
    cuts = {}
    for word, ending, prefix in zip(words, endings, prefixes, strict=True):
        place = len(word) - ending if fit_of_endings >= fit_of_prefixes else prefix
        if counts[word] < COMMON and 0 < place < len(word):
            cuts[word] = [word[:place], word[place:]]
    return cuts


def find_endings(words: Sequence[str]) -> tuple[list[int], float]:
    """The length of each word's likeliest ending, and the log probability of each word given the others, summed.

    Column k of each array stands for an ending of k letters. Each sweep weighs a word's cuts by how much all the other
    words use their stem and their ending.
    """
    shape = len(words), LONGEST_AFFIX + 1
    ids, spelling = np.zeros((2, *shape), int), np.full((2, *shape), -np.inf)  # of the stems, and of the endings
    numbers: dict[str, int] = {}
    follows = letter_pairs(words)
    stop = math.log(len(words) / sum(map(len, words)))  # a stem may end after any letter
    for i, word in enumerate(words):
        starts = list(accumulate((follows[pair] for pair in pairwise(EDGE + word + EDGE)), initial=0.0))
        for size in range(min(LONGEST_AFFIX, len(word) - SHORTEST_STEM) + 1):
            place = len(word) - size
            for side, part in enumerate((word[:place], word[place:])):
                ids[side, i, size] = numbers.setdefault(part, len(numbers))
            spelling[:, i, size] = starts[place] + stop, starts[-1] - starts[place]
    new = np.array([NEW_STEMS, NEW_AFFIXES])[:, None, None]
    if_new = new * np.exp(spelling)

    weights = np.isfinite(spelling[0]) / np.isfinite(spelling[0]).sum(1, keepdims=True)
    for _ in range(SWEEPS):
        uses = np.stack([np.bincount(part_ids.ravel(), weights.ravel())[part_ids] for part_ids in ids])
        chances = ((1 - new) * (uses - weights).clip(0) / len(words) + if_new).prod(0) * np.isfinite(spelling[0])
        totals = chances.sum(1, keepdims=True)
        weights = (weights + chances / totals) / 2  # half a step, or all words would swing together
    is_shared = (uses - weights)[0, np.arange(len(words)), weights.argmax(1)] >= SHARED
    return (weights.argmax(1) * is_shared).tolist(), float(np.log(totals).sum())


def letter_pairs(words: Sequence[str]) -> dict[tuple[str, str], float]:
    """The log probability of each letter after another."""
    pairs = Counter(pair for word in words for pair in pairwise(EDGE + word + EDGE))
    firsts = Counter(letter for word in words for letter in EDGE + word)
    return {pair: math.log(n / firsts[pair[0]]) for pair, n in pairs.items()}
