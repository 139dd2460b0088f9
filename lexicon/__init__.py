"""An embedding table that shares structure across the forms of a word.

    from lexicon import AffineEmbedding, load_dictionary
    embedding = AffineEmbedding.from_vocab([" walk", " walked", "."], load_dictionary(), dim=64)

The wheel puts the flat scripts in this folder. Only model.py is for import; the `lexicon` command runs the others.
"""

import json
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parent
if not (SCRIPTS / "model.py").exists():  # in a clone they are one folder up
    SCRIPTS = SCRIPTS.parent
    __path__.append(str(SCRIPTS))

from .model import GPT, AffineEmbedding, FactoredEmbedding, GPTConfig, TiedHead  # noqa: E402

__all__ = ["GPT", "AffineEmbedding", "FactoredEmbedding", "GPTConfig", "TiedHead", "load_dictionary"]


def load_dictionary() -> dict[str, Any]:
    """The bundled dictionary of English inflection, as `from_vocab` takes it."""
    return json.loads((SCRIPTS / "dictionary" / "forest_v6.json").read_text(encoding="utf-8"))
