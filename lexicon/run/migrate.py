"""A run goes on with the dictionary and the tokenizer that it began with, even if today's would differ."""

import unicodedata
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import regex

from lexicon import corpus
from lexicon.forest import wordlists
from lexicon.forest.analysers import ANALYSERS, analyse_words
from lexicon.forest.build import link
from lexicon.forest.format import Forest, Spelling, count_words, forest_digest, links_digest, load_forest
from lexicon.morph import LETTERS
from lexicon.run import checkpoint
from lexicon.settings import Config
from lexicon.tokenizer import dataset
from lexicon.tokenizer.tokens import Tokenizer

# Up to 0.2.0 an apostrophe ended a word, and capitals were lowered as Python does.
OLD = Spelling(LETTERS, lambda word: unicodedata.normalize("NFC", word.lower()))


def data_of_run(cfg: Config, kind: str, splits: corpus.Splits, forest: Forest) -> dataset.Data | None:
    """None if the text has changed, or if the tokenizer is the user's Python, which cannot be stored."""
    saved = checkpoint.load(Path(cfg.out))[0]
    if saved["corpus"] != corpus.hashes(splits) or saved["tokenizer"]["kind"] == "own":
        return None
    if not is_of_run(forest, saved):
        forest = forest_of_run(saved, vars(cfg), splits["train"]) or forest
    make = partial(Tokenizer.from_json, saved["tokenizer"])
    return dataset.cached(kind, saved["tokenizer"], make, splits, forest, Path(cfg.cache))


def is_of_run(forest: Forest, saved: Mapping[str, Any]) -> bool:
    return saved["dictionary"] in (forest_digest(forest), links_digest(forest))


def forest_of_run(saved: Mapping[str, Any], config: Mapping[str, Any], text: corpus.Text) -> Forest | None:
    """From the cache, or else built as 0.2.0 did. `saved` is the checkpoint's meta."""
    language, source = config["language"], config["source"] or "simplemma"
    same_flags = all(saved["config"][key] == config[key] for key in ("language", "source", "dictionary"))
    was_built = not config["dictionary"] and (config["source"] or language != "en")
    if not (same_flags and was_built):
        return None
    for path in Path(config["cache"]).glob(f"forest-{language}-*.json"):
        if is_of_run(forest := load_forest(path), saved):
            return forest
    words = count_words(text, OLD.pattern)
    if source in ANALYSERS:
        readings = analyse_words(language, source, words, OLD)
    else:
        readings = wordlists.by_form(old_rows(Path(source)))
    forest = {"source": Path(source).name} | link(readings, text, words, OLD)
    return forest if is_of_run(forest, saved) else None


def old_rows(path: Path) -> Iterator[wordlists.Row]:
    for _, cells in wordlists.read_cells(path):
        form, lemma, slot = wordlists.read_row(cells[:3] if len(cells) == 4 else cells) or ("", "", "")
        if len(cells) == 10:
            lemma = cells[2].replace("#", "")
        form, lemma = (wordlists.STRESS.sub("", OLD.entry(word)) for word in (form, lemma))
        if regex.fullmatch(OLD.pattern, form) and regex.fullmatch(OLD.pattern, lemma):
            yield form, lemma, slot
