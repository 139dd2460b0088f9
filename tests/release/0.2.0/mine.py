from lexicon import tokenize_words

size = 300


class Reversed:
    def __init__(self, bpe):
        self.bpe, self.tokens = bpe, bpe.tokens

    def encode(self, text):
        return self.bpe.encode(text[::-1])

    def decode(self, ids):
        return self.bpe.decode(ids)[::-1]


def tokenizer(paragraphs, vocab_size):
    return Reversed(tokenize_words.fit("bpe-trained", [paragraph[::-1] for paragraph in paragraphs], size))
