"""The controls: tokenizers that learn their pieces from the text alone, by the unigram model and by Morfessor."""

import io
import math
import random
import sys
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Any

import regex

from lexicon import cli
from lexicon.bpe import fit_bpe
from lexicon.forests import count_words
from lexicon.morph import LETTERS, lower
from lexicon.tokens import BYTES, Document, Outside, Segmenting, Tokenizer

UNFIT = regex.compile(r"[\p{Cc}\p{Cs}]")  # for SentencePiece: a control character, or half of a character


def unigram_scores(paragraphs: Iterable[str], size: int, pattern: str) -> dict[str, float]:
    """Each piece's log probability. SentencePiece gets running text: from a list of words it misses common ones."""
    import sentencepiece

    pieces = chain.from_iterable(map(regex.compile(pattern).findall, paragraphs))
    words = [sys.intern(word[:64]) for word in pieces if not UNFIT.search(word)]
    cli.require(words, "the training text has no words for the unigram model")
    words = words[:: len(words) // 5_000_000 + 1]  # its memory grows with them
    options: dict[str, Any] = dict(normalization_rule_name="identity", character_coverage=1.0)  # the text as it is
    options |= dict(add_dummy_prefix=False, remove_extra_whitespaces=False, allow_whitespace_only_pieces=True)
    options |= dict(split_by_unicode_script=False, split_by_number=False)  # the pattern has made the cuts
    options |= dict(vocab_size=max(size, len(set("".join(words))) + 2), hard_vocab_limit=False, bos_id=-1, eos_id=-1)
    options |= dict(max_sentencepiece_length=32, num_threads=1, minloglevel=2)
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(words), model_writer=file, **options)
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    return {model.id_to_piece(i).replace("▁", " "): model.get_score(i) for i in range(1, len(model))}  # 0 is <unk>


def fit_unigram(paragraphs: Iterable[str], size: int, pattern: str) -> Tokenizer:
    """Kudo's unigram model, over the same pieces of text as the trained BPE. What it lacks is spelled in bytes."""
    from tokenizers import Regex, decoders, models, pre_tokenizers
    from tokenizers import Tokenizer as Backend

    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    scores = dict.fromkeys(sorted(as_bytes.alphabet()), -30.0)  # below any piece that was learned
    for piece, score in unigram_scores(paragraphs, size, pattern).items():  # the likeliest first
        scores[as_bytes.pre_tokenize_str(piece)[0][0]] = score
    backend = Backend(models.Unigram(list(scores.items())[:size]))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
    backend.decoder = decoders.ByteLevel()
    return Outside.wrap("unigram", "the unigram tokenizer", Document(backend.to_str()))


def fit_morfessor(paragraphs: Iterable[str], size: int, pattern: str) -> Tokenizer:
    """Morfessor Baseline on the training words, each counted by the logarithm of its count."""
    try:
        import morfessor
    except ImportError as error:
        raise cli.InputError("the morfessor tokenizer needs Morfessor; run pip install '.[morfessor]'") from error
    words = count_words(map(lower, paragraphs), LETTERS)
    cli.require(words, "the training text has no words for Morfessor")
    random.seed(0)
    model = morfessor.BaselineModel()
    model.load_data([(n, word[:64]) for word, n in words.items()], count_modifier=lambda n: round(math.log2(n + 1)))
    model.train_batch()
    counts = Counter(dict(model.get_constructions()))
    total = counts.total()
    segments = {segment: round(math.log(total / count), 4) for segment, count in sorted(counts.items())}
    cut = Segmenting(pattern, BYTES, segments).cut
    return Segmenting(pattern, fit_bpe(chain.from_iterable(map(cut, paragraphs)), size, pattern), segments)
