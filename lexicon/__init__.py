"""An embedding table that shares structure across the forms of a word.

    import lexicon
    lexicon.attach(model, tokenizer)  # in your own model
    model, tokenizer = lexicon.load("runs/my-run")  # or from one of our runs
    lexicon.LanguageModel("runs/my-run").suggest("The riv")  # score lines, finish words and write text

The scripts are modules of this package too, such as `lexicon.train`. Each module is loaded when it is first used.
"""

import json
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

# The wheel puts the scripts and the files to copy inside this folder. In a clone they stand one folder up, where users
# find them, so the package looks there too.
ROOT = Path(__file__).resolve().parent
INSTALLED = (ROOT / "model.py").exists()
if not INSTALLED:
    ROOT = ROOT.parent
    __path__.append(str(ROOT))

HOMES = dict.fromkeys(["GPT", "GPTConfig", "TiedHead"], "model")  # a public name -> its module
HOMES |= dict.fromkeys(["AffineEmbedding", "ComputedEmbedding", "FactoredEmbedding"], "model")
HOMES |= dict.fromkeys(["attach", "fold", "parameter_groups"], "interop.attach") | {"Morph": "morph"}
HOMES |= {"train_tokenizer": "portable", "learn_cuts": "tokenizer.cuts", "for_tokenizers_1": "tokenizer.bytewise"}
HOMES |= {"LanguageModel": "use.language_model"}
__all__ = [*HOMES, "load", "load_dictionary"]

if TYPE_CHECKING:
    from lexicon.interop.attach import attach, fold, parameter_groups
    from lexicon.model import GPT, AffineEmbedding, ComputedEmbedding, FactoredEmbedding, GPTConfig, TiedHead
    from lexicon.morph import Morph
    from lexicon.portable import train_tokenizer
    from lexicon.tokenizer.bytewise import for_tokenizers_1
    from lexicon.tokenizer.cuts import learn_cuts
    from lexicon.tokenizer.tokens import Tokenizer
    from lexicon.use.language_model import LanguageModel
else:

    def __getattr__(name: str) -> Any:
        """So that `import lexicon` does not import torch."""
        if name in HOMES:
            return getattr(import_module(f"lexicon.{HOMES[name]}"), name)
        if name.isidentifier() and find_spec(f"lexicon.{name}"):
            return import_module(f"lexicon.{name}")
        raise AttributeError(f"module 'lexicon' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def load_dictionary() -> dict[str, Any]:
    """The bundled dictionary of English inflection, as `from_vocab` and `attach` take it."""
    return json.loads((ROOT / "dictionary" / "forest_v6.json").read_text(encoding="utf-8"))


def load(folder: str | Path, arm: str = "") -> "tuple[GPT, Tokenizer]":
    """A run's folded model, on the CPU, and its tokenizer. If either is Python of yours, name its file as `arm`."""
    from lexicon.run.finished import load_model

    model, tokenizer, _ = load_model(Path(folder).expanduser(), arm)
    return model, tokenizer
