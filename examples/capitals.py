"""An arm with a tokenizer of its own: a capital is a mark after the word, so `Walk` and `walk` share their tokens.

python compare.py --data=demo --arms=bpe-trained,examples/capitals.py
"""

import re

from lexicon import tokenize_words

MARK = "\x1f"
WORD = r"[^\W\d_]+"


def fold_case(text: str) -> str:
    def folded(match: re.Match[str]) -> str:
        word = match[0]
        restorable = word != word.lower() and word.lower().capitalize() == word and word.lower().isalpha()
        return word.lower() + MARK if restorable else word

    return re.sub(WORD, folded, text)


class Capitals:
    """Text that has the mark itself does not come back as it was, and would be refused."""

    def __init__(self, paragraphs: list[str], vocab_size: int) -> None:
        self.bpe = tokenize_words.fit("bpe-trained", map(fold_case, paragraphs), vocab_size)
        self.tokens = self.bpe.tokens

    def encode(self, text: str) -> list[int]:
        return self.bpe.encode(fold_case(text))

    def decode(self, ids: list[int]) -> str:
        return re.sub(f"({WORD}){MARK}", lambda match: match[1].capitalize(), self.bpe.decode(ids))


def tokenizer(paragraphs: list[str], vocab_size: int) -> Capitals:
    return Capitals(paragraphs, vocab_size)
