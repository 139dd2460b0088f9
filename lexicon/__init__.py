"""An embedding table that shares structure across the forms of a word.

    import lexicon
    lexicon.attach(model, tokenizer)  # in your own model
    model, tokenizer = lexicon.load("runs/my-run")  # or from one of our runs

The flat scripts are this package's modules, such as `lexicon.model`. Each is loaded when it is first used.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from .scripts import NAMES, SCRIPTS, Importer

sys.meta_path.insert(0, Importer())

HOMES = dict.fromkeys(["GPT", "GPTConfig", "TiedHead"], "model")  # a public name -> its module
HOMES |= dict.fromkeys(["AffineEmbedding", "ComputedEmbedding", "FactoredEmbedding"], "model")
HOMES |= dict.fromkeys(["attach", "fold", "parameter_groups"], "hosts") | {"Morph": "morph"}
__all__ = [*HOMES, "load", "load_dictionary"]


def __getattr__(name: str) -> Any:
    if name in HOMES:
        return getattr(import_module(f"lexicon.{HOMES[name]}"), name)
    if name in NAMES:
        return import_module(f"lexicon.{name}")
    raise AttributeError(f"module 'lexicon' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def load_dictionary() -> dict[str, Any]:
    """The bundled dictionary of English inflection, as `from_vocab` and `attach` take it."""
    return json.loads((SCRIPTS / "dictionary" / "forest_v6.json").read_text(encoding="utf-8"))


def load(folder: str | Path, arm: str = "") -> tuple[Any, Any]:
    """A run's folded model, on the CPU, and its tokenizer. If that is Python code of yours, name its file as `arm`."""
    model, tokenizer, _ = import_module("lexicon.checkpoint").load_model(Path(folder).expanduser(), arm)
    return model, tokenizer
