"""What a program does with a run or its export."""

import math
import operator
from collections.abc import Iterable
from functools import cached_property
from itertools import batched
from pathlib import Path

import torch

from lexicon import hardware
from lexicon.cli import InputError, require
from lexicon.interop import stock
from lexicon.run import finished
from lexicon.use import lines as line_scores
from lexicon.use import search
from lexicon.use.reader import Reader
from lexicon.use.spelling import Speller

LINES_AT_ONCE = 8192  # that are sorted by length together
MOST_SUGGESTIONS = 1000


class LanguageModel:
    """The model in a run's folder or in an export, with its copy head if it has one.

    If the run's tokenizer or model is Python of yours, name that file as `arm`.
    """

    def __init__(self, folder: str | Path, arm: str = "", device: str = "cpu") -> None:
        self.folder = Path(folder).expanduser()
        if stock.is_export(self.folder):
            (model, self.tokenizer), self.is_ours = stock.load(self.folder), True
        else:
            model, self.tokenizer, meta = finished.load_model(self.folder, arm)
            self.is_ours = not meta.get("own_model")
        sound = all(parameter.isfinite().all() for parameter in model.parameters())
        require(sound, f"the model in {folder} has NaN or infinite weights; restore it or train anew")
        self.model = model.to(hardware.pick_device(device)).requires_grad_(False)

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.tokenizer)

    def reader(self, ids: list[int]) -> Reader:
        return Reader(self.model, ids, self.is_ours)

    @torch.inference_mode()
    def score(self, lines: Iterable[str]) -> list[float]:
        """The bits of each line and of the newline that ends it, as a paragraph with nothing before it.

        As in training, white space at a line's end does not count.
        """
        is_many = isinstance(lines, Iterable) and not isinstance(lines, str | bytes)
        require(is_many, f"score takes a list of lines, and not one {type(lines).__name__}")
        bits = []
        for some in batched(lines, LINES_AT_ONCE):
            paragraphs = [as_text(line, "a line").rstrip() for line in some]
            require(not any("\n" in line for line in paragraphs), "a line has a newline inside it; split it there")
            bits += line_scores.bits_of(self.model, self.tokenizer, paragraphs)
        return bits

    @torch.inference_mode()
    def suggest(self, text: str, n: int = 3) -> list[tuple[str, float]]:
        """The `n` likeliest words that the text's last letters may become, or else the likeliest next words.

        Each has its probability, given the text. A word is a run of letters and digits.
        """
        require(1 <= as_count(n, "n") <= MOST_SUGGESTIONS, f"the number of words must be from 1 to {MOST_SUGGESTIONS}")
        opening = self.speller.opening(as_text(text, "the text"))
        return search.likeliest_words(self.reader(opening.context), self.speller, opening, n)

    @torch.inference_mode()
    def generate(
        self, prompt: str = "", tokens: int = 200, temperature: float = 0.8, top_k: int = 200, seed: int = 0
    ) -> str:
        """The prompt and so many tokens more. The prompt may end inside a word. One seed always gives one text.

        A lower `temperature` is more conservative, and 0 takes the likeliest token. `top_k` 0 draws from all tokens.
        """
        is_number = isinstance(temperature, int | float)
        require(is_number and 0 <= temperature < math.inf, "temperature must be 0 or more, and finite")
        draw = search.Sampler(temperature, as_count(top_k, "top_k"), as_count(seed, "seed"))
        opening = self.speller.opening(as_text(prompt, "the prompt"))
        if not as_count(tokens, "tokens"):
            return prompt
        ids = search.go_on(self.reader, self.speller, opening, tokens, draw)
        added = self.tokenizer.decode(ids)[len(opening.typed) :]
        return prompt + added.encode(errors="replace").decode()  # the model may spell half of a surrogate pair


def as_text(text: str, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, and not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError(f"{name} has half of a character at place {error.args[2]}; decode it as UTF-8") from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def as_count(value: int, name: str) -> int:
    require(hasattr(value, "__index__") and value >= 0, f"{name} must be a whole number, 0 or more")
    return operator.index(value)
