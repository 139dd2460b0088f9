"""Load the flat scripts as modules of this package, each only once.

The scripts import each other by bare names, such as `model`. Where those names lead to our files, as in a clone,
`lexicon.model` is that very module. Elsewhere they may lead to a user's files, so the imports are redirected.
"""

import builtins
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE = Path(__file__).resolve().parent
SCRIPTS = PACKAGE if (PACKAGE / "model.py").exists() else PACKAGE.parent  # the wheel puts them inside the package
NAMES = {"train", "compare", "evaluate", "probe", "sample", "export", "tokenize_words", "build_dictionary"}
NAMES |= {"arms", "step", "checkpoint", "forests", "stats", "corpus", "shards", "hardware", "cli", "model", "morph"}


@cache
def bare_names_are_ours() -> bool:
    for name in NAMES:
        spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else PathFinder.find_spec(name)
        if not spec or Path(spec.origin or "").resolve() != SCRIPTS / f"{name}.py":
            return False
    return True


def redirected_import(name: str, *rest: Any, **keywords: Any) -> ModuleType:
    if name in NAMES:
        return import_module(f"lexicon.{name}")
    return builtins.__import__(name, *rest, **keywords)


class Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if bare_names_are_ours():
            sys.modules[self.name] = import_module(self.name.removeprefix("lexicon."))
        else:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": redirected_import}
            super().exec_module(module)


class Importer:
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "lexicon" or name not in NAMES:
            return None
        file = str(SCRIPTS / f"{name}.py")
        return spec_from_file_location(fullname, file, loader=Loader(fullname, file))
