"""The tokenizers that ours are set against: a trained BPE, GPT-2's, the unigram model, and Morfessor."""

import io
import math
import random
import sys
from bisect import bisect
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, chain
from typing import Any

import regex
import tiktoken
import tiktoken.load

from lexicon import cli
from lexicon.corpus.downloads import download
from lexicon.forest.format import count_words
from lexicon.morph import LETTERS, lower
from lexicon.tokenizer.tokens import BYTES, SURROGATES, Document, Outside, Segmenting, Tokenizer

GPT2_REPO, GPT2_REVISION = "openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"
GPT2_VOCAB = 50257
UNFIT = regex.compile(r"[\p{Cc}\p{Cs}]")  # for SentencePiece: a control character, or half of a character


def fit_bpe(paragraphs: Iterable[str], size: int, pattern: str) -> list[bytes]:
    import rustbpe

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator((SURROGATES.sub("", p) for p in paragraphs), size, pattern=pattern)
    ranked = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
    return list(dict.fromkeys(bytes(piece) for piece, _ in ranked))  # two merges can spell the same bytes


def size_without_rare(bpe: Tokenizer, paragraphs: Iterable[str], fewest: int) -> int:
    """The vocabulary of a BPE that stops at the first merge that its text has under `fewest` times."""

    def is_rare(rank: int) -> bool:
        shorter = Tokenizer(bpe.kind, bpe.pattern, bpe.pieces[: rank + 1])
        with_it = (p for p in paragraphs if bpe.pieces[rank] in p.encode(errors="ignore"))
        return all(uses < fewest for uses in accumulate(shorter.encode(p).count(rank) for p in with_it))

    merges = range(len(BYTES), len(bpe.pieces))  # each is at most as common as the one before
    if not merges or not is_rare(merges[-1]):
        return bpe.vocab_size
    return len(BYTES) + bisect(merges, False, key=is_rare) + 1  # and the separator


def fit_gpt2(paragraphs: Iterable[str], size: int, pattern: str) -> list[bytes]:
    """GPT-2's first ranks. A merge comes after its parts, so any prefix of them is a BPE too."""
    cli.require(size < GPT2_VOCAB, f"GPT-2 has {GPT2_VOCAB:,} tokens; lower --vocab")
    advice = "use bpe-trained, which needs no download"
    merges, encoder = (
        str(download(name, advice, GPT2_REPO, revision=GPT2_REVISION)) for name in ("merges.txt", "vocab.json")
    )
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(merges, encoder)
    return sorted(ranks, key=ranks.__getitem__)[:size]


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
