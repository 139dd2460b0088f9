"""A tokenizer that is learned from text alone, and is an ordinary tokenizer.json.

This file needs only the packages `tokenizers<1` and `regex`. To use it on its own:

    from portable import train_tokenizer
    tokenizer = train_tokenizer(open("corpus.txt", encoding="utf-8"))
    assert tokenizer.decode(tokenizer.encode("Miehet olivat kotona.").ids) == "Miehet olivat kotona."
    tokenizer.save("tokenizer.json")

It differs from a BPE in two ways. A capitalised word is a mark and then the word in lower case, so both have the same
tokens. And a word is split into its likeliest pieces, by Viterbi, so a new word is split as the training words were.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import regex
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

MARK = "\ue3ff"  # `Talo` is written as this, a space and `talo`
LITERAL = "\ue000"  # put after a mark that the text has itself
LETTER = "[\\p{L}\\p{M}\u200c\u200d]"  # with the accents and the zero-width joiners
APOSTROPHE = "['\u2019]"

# No token crosses the end of a word, a number, a run of punctuation or a run of spaces. A newline stands alone.
WORD = rf"(?: ?{MARK} | |(?<=\p{{L}}){APOSTROPHE})?{LETTER}{{1,64}}"
PATTERN = rf"{WORD}| ?\p{{N}}{{1,64}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}{MARK}]{{1,64}}|[^\S\n]{{1,64}}(?!\S)|\s"

FEWEST_CHARS = 100
MOST_CAPITALS = 96  # each costs a pass over the text when it is encoded. The others stay as they are
FEWEST_USES = 2  # of a piece. If words seen once were whole, a model would never learn to spell a new one
ROUNDS = 2  # of splitting the words by the pieces' scores, and scoring the pieces by that split

# The library writes each byte as one character: a visible byte as itself, and the others as characters from 256 up.
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
INVISIBLE = [byte for byte in range(256) if byte not in VISIBLE]
CHARACTERS = [chr(byte if byte in VISIBLE else 256 + INVISIBLE.index(byte)) for byte in range(256)]

Cuts = Callable[[Counter[str]], Mapping[str, Sequence[str]]]


def train_tokenizer(
    texts: Iterable[str], vocab_size: int | None = None, special_tokens: Sequence[str] = (), cuts: Cuts | None = None
) -> Tokenizer:
    """A lossless tokenizer of at most `vocab_size` tokens; by default as many as suit the size of the text.

    The `special_tokens` get the last ids. If there are none, one place is left free for an end token. `[CLS]` and
    `[SEP]` are put around a text or a pair. `cuts` takes the words' counts, and gives the parts of those to be cut.
    """
    if isinstance(texts, str) or isinstance(special_tokens, str):
        raise ValueError("the texts and the special tokens must each be a list of strings, and not one string")
    reserved = max(len(special_tokens), 1)
    if vocab_size is not None and vocab_size < 256 + reserved:
        raise ValueError(f"vocab_size must be at least {256 + reserved}, for the 256 bytes and the special tokens")
    counts, n_chars = count_words(texts)
    cases = learn_cases(counts)
    size = (vocab_size or size_for(n_chars)) - reserved
    words, marks = take_off_capitals(counts, cases)
    of_marks = {as_bytes(mark): math.sqrt(n) for mark, n in marks.most_common(size - 256)}  # each is a token
    uses = learn_pieces(words, size - len(of_marks), cut_words(words, cuts) if cuts else None)
    tokenizer = assemble(unigram(uses | of_marks), cases)
    add_special_tokens(tokenizer, special_tokens)
    return tokenizer


def size_for(n_chars: int) -> int:
    """7,500 tokens for a million characters, and twice as many for four times the text, up to 30 million."""
    return max(int(float(f"{7500 * math.sqrt(min(n_chars, 30e6) / 1e6):.2g}")), 500)


# ---- Words and capitals ----


def count_words(texts: Iterable[str]) -> tuple[Counter[str], int]:
    """Each word, with the space before it, which a line's first word gets too. And the number of characters."""
    chunks: Counter[str] = Counter()
    find_chunks, n_chars = regex.compile(r" *[^ \n]+").findall, 0
    for text in texts:
        for line in text.removeprefix("\ufeff").splitlines():
            if line.strip():
                chunks.update(find_chunks(" " + line))
                n_chars += len(line) + 1
    counts: Counter[str] = Counter()
    find_words = regex.compile(PATTERN).findall
    for chunk, n in chunks.items():
        for word in find_words(chunk):
            counts[word] += n
    if n_chars < FEWEST_CHARS:
        raise ValueError(f"the text has {n_chars} characters, and a tokenizer needs at least {FEWEST_CHARS}")
    return counts, n_chars


def capital_of(word: str) -> str:
    """The first letter of a capitalised word. `TALO` is none."""
    first, second = word.removeprefix(" ")[:1], word.removeprefix(" ")[1:2]
    return first if first.isupper() and first.isalpha() and not second.isupper() else ""


def learn_cases(counts: Counter[str]) -> dict[str, str]:
    """Pair each capital with the small letter that starts the same words. In Turkish, that of `I` has no dot."""
    words = {word.removeprefix(" ") for word in counts}
    smalls = {word[0] for word in words if word[:1].islower()}
    uses: Counter[str] = Counter()
    for word, n in counts.items():
        uses[capital_of(word)] += n
    del uses[""]
    options = {capital: {capital.lower()[0], *(s for s in smalls if s.upper() == capital)} for capital in uses}
    votes = Counter((word[0], s) for word in words for s in options.get(word[:1], ()) if s + word[1:] in words)
    cases: dict[str, str] = {}
    for capital in sorted(uses, key=lambda capital: (-uses[capital], capital))[:MOST_CAPITALS]:
        if free := options[capital] - {capital, *cases.values()}:
            cases[capital] = max(free, key=lambda small: (votes[capital, small], small == capital.lower(), small))
    return dict(sorted(cases.items()))


def take_off_capitals(counts: Counter[str], cases: Mapping[str, str]) -> tuple[Counter[str], Counter[str]]:
    """The counts of the words as the tokenizer will write them, and of the marks before them."""
    words: Counter[str] = Counter()
    marks: Counter[str] = Counter()
    for word, n in counts.items():
        if (capital := capital_of(word)) in cases:
            space, _, rest = word.partition(capital)
            marks[space + MARK] += n
            word = f" {cases[capital]}{rest}"
        words[word] += n
    return words, marks


def cut_words(words: Counter[str], cuts: Cuts) -> Counter[str]:
    """The counts of the words' parts. `cuts` sees the words of letters, without their spaces."""
    bare: Counter[str] = Counter()
    for word, n in sorted(words.items()):
        if regex.fullmatch(f" ?{LETTER}+", word):
            bare[word.removeprefix(" ")] += n
    parts_of = cuts(bare)
    parts: Counter[str] = Counter()
    for word, n in words.items():
        letters = word.removeprefix(" ")
        first, *rest = [part for part in parts_of.get(letters, ()) if part] or [letters]
        if first + "".join(rest) != letters:
            raise ValueError(f"cuts gave {[first, *rest]} for {letters!r}; a word's parts must spell it")
        for part in word.removesuffix(letters) + first, *rest:
            parts[part] += n
    return parts


# ---- Pieces ----


def as_bytes(text: str) -> str:
    return text.encode().decode("latin-1").translate(CHARACTERS)


def learn_pieces(words: Counter[str], size: int, parts: Counter[str] | None = None) -> dict[str, float]:
    """At most `size` pieces, the bytes included, and how much each is used.

    A BPE proposes them, from the words' `parts` if there are any. They are scored on whole words, as they will be used.
    """
    counts = {as_bytes(word): n for word, n in sorted(words.items())}
    proposers = {as_bytes(part): n for part, n in sorted(parts.items())} if parts else counts
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=FEWEST_USES, initial_alphabet=CHARACTERS, show_progress=False
    )
    bpe.train_from_iterator((f"{word} " * n for word, n in proposers.items()), trainer)

    uses = count_uses(bpe.model, proposers)
    for _ in range(ROUNDS):
        uses = count_uses(unigram(uses), counts)
    return uses


def count_uses(model: models.Model, counts: Mapping[str, int]) -> dict[str, float]:
    """A word weighs the square root of its count, since new words are more like the rare words than the common ones."""
    uses: dict[str, float] = defaultdict(float)
    for word, n in counts.items():
        for token in model.tokenize(word):
            uses[token.value] += math.sqrt(n)
    return uses


def score_pieces(uses: Mapping[str, float]) -> dict[str, float]:
    """Log probabilities, in order of id. A byte is its own id, and the other pieces follow, the most used first."""
    longer = sorted((piece for piece in uses if len(piece) > 1), key=lambda piece: (-uses[piece], piece))
    total = sum(uses.values()) or 1
    return {piece: round(math.log(uses.get(piece, 0.5) / total), 4) for piece in CHARACTERS + longer}


def unigram(uses: Mapping[str, float]) -> models.Unigram:
    return models.Unigram(list(score_pieces(uses).items()))


# ---- The stock tokenizer ----


def assemble(model: models.Unigram, cases: Mapping[str, str]) -> Tokenizer:
    """Each step of the decoder undoes one of the normalizer."""
    tokenizer = Tokenizer(model)
    starts = {capital: Regex(rf"(?<!{LETTER}){capital}(?!\p{{Lu}})") for capital in cases}
    tokenizer.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(MARK, MARK + LITERAL),
            normalizers.Prepend(" "),  # so that a word alone has the tokens that it has in a sentence
            normalizers.Replace(Regex(r"(?<![\s\S]) (?=\n)"), ""),  # but an empty line gets no space
            normalizers.Replace(Regex(r"\n(?=[^\n])"), "\n "),
            *(normalizers.Replace(starts[capital], f"{MARK} {small}") for capital, small in cases.items()),
        ]
    )
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(PATTERN), "isolated"), to_bytes])
    tokenizer.post_processor = processors.ByteLevel(add_prefix_space=True, trim_offsets=True)  # offsets omit spaces
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.ByteLevel(),
            *(decoders.Replace(f"{MARK} {small}", capital) for capital, small in cases.items()),
            decoders.Replace(Regex(f"{MARK}(?!{LITERAL}) ?"), ""),  # a mark whose word has not come yet
            decoders.Replace("\n ", "\n"),
            decoders.Replace(Regex(r"(?<![\s\S]) "), ""),
            decoders.Replace(MARK + LITERAL, MARK),
        ]
    )
    return tokenizer


def add_special_tokens(tokenizer: Tokenizer, names: Sequence[str]) -> None:
    """In a text, each takes the spaces beside it, so that `a [MASK] b` is three tokens."""
    tokenizer.add_special_tokens([AddedToken(name, lstrip=True, rstrip=True, normalized=False) for name in names])
    if {"[CLS]", "[SEP]"} <= set(names):
        ids = [(name, tokenizer.token_to_id(name)) for name in ("[CLS]", "[SEP]")]
        around = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", ids)
        tokenizer.post_processor = processors.Sequence([tokenizer.post_processor, around])
