"""An arm of the user's own: a Python file, or a tokenizer.json. Only a command line may lead to running a file."""

import ast
import difflib
import importlib
import inspect
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import regex
import torch
from torch import nn

from lexicon import ROOT, cli, corpus
from lexicon.cli import require
from lexicon.files import SOURCES, digest_of
from lexicon.flags import assignments
from lexicon.model import GPT, STD, ComputedEmbedding, GPTConfig
from lexicon.settings import FLAGS, METHOD
from lexicon.tokenizer.shards import Tokens
from lexicon.tokenizer.tokens import Document, Outside, Tokenizer
from lexicon.training import arm_checks

Table = ComputedEmbedding | nn.Embedding

HOOKS = {"tokenizer": "paragraphs, vocab_size", "embedding": "tokens, dim", "model": "config, embedding"}
LIKE_HOOKS = [*HOOKS, "base", "loss", "forward", "hidden", "logits", "head", "block", "trunk", "attention", "table"]
LIKE_HOOKS += ["optimizer", "schedule", "train_step", "encode"]
OF_ONE_ARM = {name for name, flag in FLAGS.items() if flag.role == METHOD} - {"arm", "preset", "seed", "spend"}
OF_ONE_ARM |= {"language", "source", "dictionary"}


@dataclass(frozen=True)
class ArmFile:
    path: str
    digest: str  # of its settings, its file, and the files beside it that it imports
    document: str = ""  # the text of a tokenizer.json
    tokenizer: Callable | None = None  # the functions that a Python file defines
    embedding: Callable | None = None
    model: Callable | None = None

    def fit(self, text: corpus.Text, vocab_size: int) -> Tokenizer:
        with cli.blame(self.path):
            if not self.tokenizer:
                return Outside.wrap("json", self.path, Document(self.document))
            torch.manual_seed(0)  # so that it can be fitted again, to score more text
            random.seed(0), np.random.seed(0)
            made = self.tokenizer(list(text), vocab_size)
        if type(made).__module__ == Tokenizer.__module__ and "encode" not in vars(made):
            return made  # one of ours as it is, which can be stored
        lacks = [name for name in ("encode", "decode", "tokens") if not hasattr(made, name)]
        require(not lacks, f"{self.path}: tokenizer() returned {type(made).__name__}, which lacks {', '.join(lacks)}")
        return Outside.wrap("own", self.path, made)

    def table(self, tokens: list[str], dim: int, ids: Tokens, seed: int) -> Table:
        assert self.embedding
        random.seed(seed), np.random.seed(seed % 2**32)
        with cli.blame(self.path):
            more = {"ids": ids[:]} if "ids" in inspect.signature(self.embedding).parameters else {}
            return checked(self.embedding(list(tokens), dim, **more), (len(tokens), dim), self.path)

    def gpt(self, config: GPTConfig, table: Table, seed: int = 0) -> GPT:
        assert self.model
        random.seed(seed), np.random.seed(seed % 2**32)
        with cli.blame(self.path):
            return arm_checks.checked(self.model(config, table), config, table, self.path)


@torch.no_grad()
def checked(table: Any, shape: tuple[int, int], path: str) -> Table:
    kinds = "an nn.Embedding or a lexicon.ComputedEmbedding"
    require(isinstance(table, Table), f"{path}: embedding() returned {arm_checks.name_of(table)}, not {kinds}")
    rows = table.eval().table() if isinstance(table, ComputedEmbedding) else table.weight
    require(rows.shape == shape, f"{path}: the table's shape is {list(rows.shape)}, not {list(shape)}")
    require(rows.dtype == torch.float32, f"{path}: the table must be float32, not {rows.dtype}")
    table.num_embeddings, table.embedding_dim = shape
    plain = torch.allclose(table(torch.arange(len(rows))), rows, atol=1e-6)
    require(plain, f"{path}: the model reads only the table, and forward() differs from it; define table()")
    if type(table) is nn.Embedding and abs(rows.std() - 1) < 0.02:
        rows.mul_(STD)  # torch's default start, which would handicap the arm
    elif rows.std() > 10 * STD:
        cli.hint(f"warning: {path}: the table starts at std {rows.std():.2f}, and the baseline's at {STD}")
    return table.train()


def load(arm: str) -> ArmFile:
    """Read an arm's file, and run it if it is Python."""
    path = split_settings(arm)[0]
    if path.endswith(".json"):
        return ArmFile(path, digest(arm), document=read_text(path))
    identity = digest(arm)
    defined = vars(run_file(arm, f"arm_{identity}"))
    functions = {name: defined[name] for name in HOOKS if callable(defined.get(name))}
    known = "BASE, " + ", ".join(f"{name}({arguments})" for name, arguments in HOOKS.items())
    for name in false_hooks(parse(path)):
        raise cli.InputError(f"{path}: nothing would use `{name}`, which is none of {known}")
    require(functions or base_of(arm), f"{path} defines none of {known}")
    require(defined.get("BASE", "") == base_of(arm), f'{path}: write BASE as one plain line, BASE = "portable-best"')
    return ArmFile(path, identity, **functions)


def base_of(arm: str) -> str:
    """The BASE that an arm's file names, if any. This reads the file, and does not run it."""
    path, settings = split_settings(arm)
    line = dict(assignments(parse(path))).get("BASE") if path.endswith(".py") else None
    return settings.get("BASE", str(line.value.value)) if line and isinstance(line.value, ast.Constant) else ""


def false_hooks(tree: ast.Module) -> list[str]:
    """What a file defines and never uses, under a name that seems meant for us."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    names += [name for name, _ in assignments(tree) if name.lower() == "base"]

    def looks_like_one(name: str) -> bool:
        return any(difflib.get_close_matches(part, LIKE_HOOKS, cutoff=0.8) for part in [name, *name.split("_")])

    return [
        name
        for name in names
        if name not in {*used, *HOOKS, "BASE"} and name[0] != "_" and looks_like_one(name.lower())
    ]


# ---- The file, and its settings ----


def is_file(arm: str) -> bool:
    return split_settings(arm)[0].endswith((".py", ".json"))


def split_settings(arm: str) -> tuple[str, dict[str, str]]:
    """`mine.py:rank=8:size=3` is mine.py with two settings."""
    name, *settings = regex.split(r":(?=\w+=)", arm)
    return os.path.expanduser(name), dict(setting.split("=", 1) for setting in settings)


def read_text(path: str) -> str:
    require(Path(path).is_file(), f"no such file for an arm: {path}")
    with cli.blame(path):
        return Path(path).read_text(encoding="utf-8-sig")


def parse(path: str) -> ast.Module:
    with cli.blame(path):
        return ast.parse(read_text(path), path)


def take_flags(arm: str) -> tuple[str, list[str]]:
    """An arm with only those settings that are its file's constants, and the others as flags for train.py."""
    name, settings = split_settings(arm)
    constants = dict(assignments(parse(name))) if name.endswith(".py") else {}
    flags = []
    for key, value in sorted(settings.items()):
        if key in constants:
            name += f":{key}={value}"
        else:
            known = key in OF_ONE_ARM
            require(known, f"{arm}: {key} is neither a constant of the arm nor a flag that one arm may have alone")
            flags.append(f"--{key}={value}")
    return name, flags


def digest(arm: str) -> str:
    name, settings = split_settings(arm)
    return digest_of([settings, [read_text(str(path)) for path in files_of(name)]])


def files_of(name: str) -> list[Path]:
    """An arm's file, and the files beside it that it imports."""
    paths = [Path(name)]
    for path in paths:  # grows as it goes
        for node in ast.walk(parse(str(path))) if path.suffix == ".py" else []:
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module or ""] if isinstance(node, ast.ImportFrom) else modules:
                stem = Path(name).parent / module.partition(".")[0]
                if module and not is_ours(stem):
                    found = [stem.with_suffix(".py"), *sorted(stem.glob("**/*.py"))]
                    paths += [file for file in found if file.is_file() and file not in paths]
    return paths


def is_ours(module: Path) -> bool:
    """An arm's file may stand in a clone, beside the scripts, and what it imports of those is not its own."""
    return module.resolve().parent == ROOT and module.name in ("lexicon", "model", "morph", "tokenize_words")


def setting_for(constant: ast.expr | None, text: str) -> ast.expr:
    """A setting is a Python literal, or else a string. It is a string too where the file's own value is one."""
    if not (isinstance(constant, ast.Constant) and isinstance(constant.value, str)):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
            return ast.parse(repr(value), mode="eval").body
    return ast.Constant(text)


def run_file(arm: str, module_name: str) -> ModuleType:
    """Run an arm's Python file, with the settings in place of its constants."""
    path, settings = split_settings(arm)
    tree = parse(path)
    for name, node in assignments(tree):
        if name in settings:
            node.value = setting_for(node.value, settings[name])

    make_importable(path)
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = path
    with cli.blame(path):
        exec(compile(ast.fix_missing_locations(tree), path, "exec"), vars(module))
    return module


ADDED: dict[str, set[str]] = {}  # the folder of the arm that ran last -> the files that it imports from there


def make_importable(path: str) -> None:
    """Let an arm import the files beside it as they are now, and not what an earlier arm left under their names."""
    for folder, helpers in ADDED.items():
        if folder in sys.path:
            sys.path.remove(folder)
        for name, module in list(sys.modules.items()):
            if getattr(module, "__dict__", {}).get("__file__") in helpers:
                del sys.modules[name]
    ADDED.clear()
    folder = str(Path(path).resolve().parent)
    ADDED[folder] = {str(file.resolve()) for file in files_of(path)[1:]}

    # They hide no installed package. They do come before a clone's files, since there may be a model.py among them.
    clone = [entry for entry in sys.path if Path(entry).resolve() == ROOT]
    sys.path[:] = [*(entry for entry in sys.path if entry not in clone), folder, *clone]
    importlib.invalidate_caches()

    # `import model` would run our model.py, or a user's copy of it, a second time, and each class would exist twice.
    spec = PathFinder.find_spec("model")
    if spec and spec.origin and Path(spec.origin).read_bytes().split() == SOURCES["model"].encode().split():
        sys.modules["model"] = sys.modules[GPT.__module__]
    elif sys.modules.get("model") is sys.modules[GPT.__module__]:
        del sys.modules["model"]
