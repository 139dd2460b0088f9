"""A run's folder, and the one checkpoint file in it: a zip of plain arrays, with checksums and without pickles.

`meta` is JSON with the config, the tokenizer and the progress. `folded/*` is the model to score and sample: the best
so far on the validation split, or the latest if none has been scored. `model/*` and `optimizer/*` are what --resume
goes on from.
"""

import json
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cli import InputError, atomic, require
from model import GPT, GPTConfig
from tokenize_words import Tokenizer

FORMAT = 1
NAME, LOG, RESULT = "checkpoint.npz", "train.log", "result.json"

Weights = dict[str, Tensor]


def claim_folder(out: str, default: Path, resume: bool) -> Path:
    """The folder for a run. Creating the log claims it, so that two runs that start together cannot share it."""
    candidates = [Path(out)] if out else (Path(f"{default}-{n}") if n > 1 else default for n in count(1))
    latest = None
    for folder in candidates:
        if folder.exists() and any(folder.iterdir()):
            latest = folder
            continue
        if resume and latest:
            break
        folder.mkdir(parents=True, exist_ok=True)
        try:
            (folder / LOG).touch(exist_ok=False)
            return folder
        except FileExistsError:
            continue
    require(resume, f"{out} is not empty; add --resume to go on with the run in it, or choose another --out")
    assert latest
    started = (latest / NAME).exists() or ((latest / LOG).exists() and not (latest / RESULT).exists())
    require(started, f"{latest} has no {NAME} to resume from; choose another --out")
    return latest


def save(folder: Path, meta: Mapping[str, Any], **groups: Weights) -> None:
    arrays: dict[str, Any] = {
        f"{group}/{name}": tensor.detach().cpu().numpy() for group in groups for name, tensor in groups[group].items()
    }
    arrays["meta"] = np.frombuffer(json.dumps({"format": FORMAT, **meta}).encode(), dtype=np.uint8)
    with atomic(folder / NAME) as file:
        np.savez(file, **arrays)


def load(folder: Path, *groups: str) -> tuple[dict[str, Any], list[Weights]]:
    """A checkpoint's meta, and the named groups of its tensors."""
    path = folder / NAME
    require(path.is_file(), f"{folder} has no {NAME}; name the folder of a run")
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            meta = json.loads(arrays["meta"].tobytes())
            version = int(meta["format"])
            if version <= FORMAT:  # all that the callers go on to trust
                trunk_of(meta["config"]), Tokenizer.from_json(meta["tokenizer"]), meta["progress"]["step"]
            names = [[name for name in arrays if name.startswith(f"{group}/")] for group in groups]
            weights = [{name.partition("/")[2]: torch.from_numpy(arrays[name]) for name in group} for group in names]
    except Exception as error:  # a bad byte can fail in zipfile, zlib, numpy or json, each in its own way
        raise InputError(
            f"the checkpoint {path} is damaged ({type(error).__name__}); restore it or train anew"
        ) from error
    require(version <= FORMAT, f"{path} has format {version}, from a newer release; update lexicon")
    return meta, weights


def trunk_of(config: Mapping[str, Any]) -> GPTConfig:
    return GPTConfig(config["n_layer"], config["n_head"], config["n_embd"], config["block_size"])


def restore(model: nn.Module, weights: Weights) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            "the checkpoint is damaged: its weights do not fit its config; restore it or train anew"
        ) from error


def folded_model(config: Mapping[str, Any], vocab_size: int, weights: Weights) -> GPT:
    model = GPT(trunk_of(config), nn.Embedding(vocab_size, config["n_embd"]))
    restore(model, weights)
    return model


def load_model(folder: str | Path) -> tuple[GPT, Tokenizer, dict[str, Any]]:
    """A run's folded model (on the CPU), its tokenizer and its config."""
    meta, (weights,) = load(Path(folder), "folded")
    tokenizer = Tokenizer.from_json(meta["tokenizer"])
    return folded_model(meta["config"], tokenizer.vocab_size, weights), tokenizer, meta["config"]


def optimizer_state(optimizer: torch.optim.Optimizer) -> Weights:
    return {f"{i}.{key}": value for i, state in optimizer.state_dict()["state"].items() for key, value in state.items()}


def restore_optimizer(optimizer: torch.optim.Optimizer, weights: Weights) -> None:
    state = optimizer.state_dict()
    for name, value in weights.items():
        i, key = name.split(".")
        state["state"].setdefault(int(i), {})[key] = value
    optimizer.load_state_dict(state)
