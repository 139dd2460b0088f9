"""Where a text's bits go."""

from collections import Counter
from itertools import chain, islice
from typing import Any

import numpy as np
import regex

from lexicon import corpus
from lexicon.hardware import Machine
from lexicon.tokenizer.shards import Tokens
from lexicon.tokenizer.tokens import Tokenizer

INSIDE = regex.compile(r"[^\p{P}\p{S}\s](?:.*[^\p{P}\p{S}\s])?")  # from a word's first letter or digit to its last


def bare(word: str) -> str:
    found = INSIDE.search(word)
    return found[0] if found else ""


class WordBits:
    """A text's bits by word, by how often the training text has each word, and by blocks of paragraphs.

    A word is what stands between two spaces. It is counted without its punctuation, and pays for that too.
    """

    SEEN = "never", "under 100 times", "100 times or more"
    BLOCKS = 40

    def __init__(self, text: corpus.Text, tokens: Tokens, tokenizer: Tokenizer, train: corpus.Text) -> None:
        words = [[bare(word) for word in paragraph.split(" ")] for paragraph in text]
        counts = dict.fromkeys(chain.from_iterable(words), 0)
        paragraphs = iter(train)
        while some := list(islice(paragraphs, 10000)):  # so that memory stays flat
            for word, count in Counter(" ".join(some).split(" ")).items():
                if (entry := bare(word)) in counts:
                    counts[entry] += count

        # A token is of the word in which it ends. Count spaces from the end, since a tokenizer may add one in front.
        ids = tokens[:]
        spaces = np.array([token.count(" ") for token in tokenizer.texts])
        trailing = np.array([len(t) - len(t.rstrip(" ")) if t.strip(" ") else 0 for t in tokenizer.texts])
        n_blocks = min(self.BLOCKS, text.paragraphs)
        places, blocks, self.chars, first = [], [], [0] * n_blocks, 0
        spans = np.split(ids, np.flatnonzero(ids == tokenizer.separator)[:-1] + 1)
        for number, (paragraph, its_words, span) in enumerate(zip(text, words, spans, strict=True)):
            added = spaces[span] - np.roll(np.isin(span, tokenizer.erasers), 1)  # less the space after an eraser
            later = added.sum() - added.cumsum() + trailing[span]
            places.append(first + np.clip(len(its_words) - 1 - later, 0, len(its_words) - 1))
            first += len(its_words)
            block = number * n_blocks // text.paragraphs
            blocks.append(np.full(len(span), block))
            self.chars[block] += len(paragraph) + 1
        self.words = list(chain.from_iterable(words))
        self.counts = np.array([counts[word] for word in self.words])  # in the training text
        self.word, self.block = np.concatenate(places), np.concatenate(blocks)  # of each token
        self.seen = np.digitize(self.counts, [1, 100])[self.word]
        self.by_word, self.by_seen, self.by_block = map(np.zeros, (len(self.words), len(self.SEEN), n_blocks))

    def add(self, places: np.ndarray, bits: np.ndarray) -> None:
        np.add.at(self.by_word, self.word[places], bits)
        np.add.at(self.by_seen, self.seen[places], bits)
        np.add.at(self.by_block, self.block[places], bits)

    def totals(self, machine: Machine) -> dict[str, Any]:
        seen, blocks = (
            [round(bits, 3) for bits in machine.sum(sums.tolist())] for sums in (self.by_seen, self.by_block)
        )
        return {"seen": dict(zip(self.SEEN, seen, strict=True)), "block_bits": blocks, "block_chars": self.chars}
