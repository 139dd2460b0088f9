"""A tokenizer's splits, for a person to read. A space parts two tokens, and `|` stands where the text has a space."""

import codecs
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import regex

from lexicon import cli
from lexicon.morph import CAPITAL, WORDS, Morph
from lexicon.portable import JOIN
from lexicon.tokenizer import dataset, shards
from lexicon.tokenizer.tokens import Document, LemmaTokenizer, Outside, Tokenizer, bytes_of

OPEN, CLOSE = "\u2039", "\u203a"  # around a token that is no text
MARKS = {CAPITAL: "cap", JOIN: "join"}  # each takes away the space after it
SENTENCE = regex.compile(r".{20,120}?\p{Sentence_Terminal}|.{1,120}(?!\S)|.{1,120}")
UNCLEAR = regex.compile(rf"[^\P{{C}}\u200c\u200d]|[\s\u2423{OPEN}{CLOSE}]")  # unseen, or a sign of ours. A joiner stays


class Splitter(NamedTuple):
    encode: Callable[[str], list[int]]
    pieces: list[bytes]
    operators: Mapping[str, str] = {}  # an operator's token -> its slot

    def split(self, text: str) -> list[tuple[str, int]]:
        return self.tokens(self.encode(text))

    def tokens(self, ids: Iterable[int]) -> list[tuple[str, int]]:
        """Each token's text, and 1. Tokens that part a character are given as one, with their number."""
        decoder, found, written, count = codecs.getincrementaldecoder("utf-8")("replace"), [], "", 0
        for i in ids:
            written, count = written + decoder.decode(self.pieces[i]), count + 1
            if not decoder.getstate()[0]:
                found.append((written, count))
                written, count = "", 0
        return [*found, (written + decoder.decode(b"", final=True), count)] if count else found

    def line(self, text: str) -> str:
        shown: list[str] = []
        after_mark = False
        for token, count in self.split(text):
            if token.startswith(" ") and (shown or text.startswith(" ")) and not after_mark:
                shown.append("|")
            after_mark = token.endswith(tuple(MARKS))
            name = self.name(token.removeprefix(" ")).replace("|", f"{OPEN}bar{CLOSE}")
            shown.append(name + (f"{OPEN}{count} tokens{CLOSE}" if count > 1 else ""))
        return " ".join(shown)

    def name(self, token: str) -> str:
        if token in self.operators:
            return OPEN + self.operators[token] + CLOSE
        return UNCLEAR.sub(lambda found: label(found[0]), token) or f"{OPEN}space{CLOSE}"


def label(character: str) -> str:
    return "\u2423" if character == " " else OPEN + MARKS.get(character, f"U+{ord(character):04X}") + CLOSE


def of_tokenizer(tokenizer: Tokenizer) -> Splitter:
    if isinstance(tokenizer, Outside):
        texts = [text.encode(errors="replace") for text in tokenizer.texts]
        return of_document(tokenizer.inner) if tokenizer.document else Splitter(tokenizer.encode, texts)
    operators = {tokenizer.tokens[i]: tokenizer.tokens[i][1:-1] for i in tokenizer.operators}
    if isinstance(tokenizer, LemmaTokenizer):
        operators = slots_of(tokenizer.morph)
    return Splitter(tokenizer.encode, tokenizer.pieces, operators)


def of_document(document: Document) -> Splitter:
    byte_level = "ByteLevel" in json.dumps(json.loads(document.text).get("decoder"))
    pieces = [bytes_of(token) if byte_level else token.replace("▁", " ").encode() for token in document.tokens]
    return Splitter(document.encode, pieces)


def slots_of(morph: Morph) -> dict[str, str]:
    return dict(zip(morph.operators, morph.slots, strict=True))


def load(folder: Path) -> Splitter:
    """From a folder of shards, an export, or any folder with a tokenizer.json."""
    with cli.blame(str(folder)):
        if (folder / shards.CHECKSUMS).exists():
            return of_tokenizer(dataset.read(folder))
        if (path := folder / "morph_tokenizer.json").exists():
            stored = json.loads(path.read_text(encoding="utf-8-sig"))
            morph, lemmas = Morph.from_json(stored["morph"]), of_document(Document(json.dumps(stored["bpe"])))
            return Splitter(lambda text: lemmas.encode(morph.split(text)), lemmas.pieces, slots_of(morph))
        if (path := folder if folder.is_file() else folder / "tokenizer.json").exists():
            return of_document(Document(path.read_text(encoding="utf-8-sig")))
    raise cli.InputError(f"{folder} has no tokenizer; name shards, a run or an export")


def summary(splitter: Splitter, held_out: Iterable[str]) -> list[str]:
    """Three sentences, the tokens per word, and the commonest operators or affixes, from the start of a text."""
    paragraphs = list(islice(held_out, 2000))
    lines = []
    for paragraph in paragraphs[:: len(paragraphs) // 3 or 1][:3]:
        sentence = SENTENCE.search(paragraph)[0]
        lines += ["", f"  {sentence}", f"  {splitter.line(sentence)}"]

    operators: Counter[str] = Counter()
    affixes: Counter[str] = Counter()
    n_tokens = 0
    for paragraph in paragraphs:
        tokens, counts = zip(*splitter.split(paragraph), strict=True)
        n_tokens += sum(counts)
        operators.update(splitter.name(token) for token in tokens if token in splitter.operators)
        goes_on = [bool(WORDS.fullmatch(token)) for token in (*tokens, "")]  # letters with no space before them
        in_word = [False, *(bool(WORDS.fullmatch(token.removeprefix(" "))) for token in tokens)]
        for i, token in enumerate(tokens):
            if in_word[i] and goes_on[i] and not goes_on[i + 1]:
                affixes["-" + token] += 1
            elif token.startswith(" ") and in_word[i + 1] and goes_on[i + 1]:
                affixes[token[1:] + "-"] += 1
    n_words = sum(len(paragraph.split()) for paragraph in paragraphs)
    kind, counted = ("operators", operators) if operators else ("affixes", affixes)
    commonest = " ".join(name for name, _ in counted.most_common(12)) or "none"
    return [*lines, "", f"{n_tokens / n_words:.2f} tokens per word", f"commonest {kind}: {commonest}"]
