"""A run's checkpoint: a zip of plain arrays, with checksums and without pickles.

`meta` is JSON with the config, the tokenizer and the progress. `folded/*` is the model to score and sample: the best so
far on the validation split, or the latest if none has been scored. --resume goes on from `model/*`, and from a
group for each optimiser, which has the optimiser's name.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lexicon.cli import InputError, require
from lexicon.files import atomic
from lexicon.model import GPT, GPTConfig
from lexicon.run import origins
from lexicon.settings import OLDER
from lexicon.tokenizer.tokens import Tokenizer

FORMAT = 1
NAME = "checkpoint.npz"

Weights = dict[str, Tensor]


@dataclass
class Progress:
    step: int = 0
    done: bool = False
    seconds: float = 0.0  # spent in the loop, over all resumptions
    best_step: int = 0
    best: dict[str, float] = field(default_factory=dict)  # the best validation score
    calibration: dict[str, float] = field(default_factory=dict)  # what the validation split chose for that model
    history: list[list[float]] = field(default_factory=list)  # [step, validation bits/char]


def save(folder: Path, meta: Mapping[str, Any], **groups: Weights) -> None:
    arrays: dict[str, Any] = {"meta": np.frombuffer(json.dumps({"format": FORMAT, **meta}).encode(), dtype=np.uint8)}
    for group, weights in groups.items():
        for name, tensor in weights.items():
            arrays[f"{group}/{name}"] = tensor.detach().cpu().numpy()
    with atomic(folder / NAME) as file:
        np.savez(file, **arrays)


def load(folder: Path, *groups: str) -> tuple[dict[str, Any], list[Weights]]:
    """A checkpoint's meta, and the named groups of its tensors."""
    path = folder / NAME
    require(path.is_file(), f"{folder} has no {NAME}; name the folder of a run")
    try:
        with open(path, "rb") as file, np.load(file, allow_pickle=False) as arrays:
            meta = json.loads(arrays["meta"].tobytes())
            stored_format = int(meta["format"])
            if stored_format <= FORMAT:  # try all that the callers go on to trust
                meta["config"] = OLDER | meta["config"]
                origins.config_of(meta["config"])
                Tokenizer.from_json(meta["tokenizer"])
                Progress(**meta["progress"])
            weights = []
            for group in groups:
                names = [name for name in arrays if name.startswith(f"{group}/")]
                weights.append({name.partition("/")[2]: torch.from_numpy(arrays[name]) for name in names})
    except Exception as error:  # a bad byte can fail in zipfile, zlib, numpy or json, each in its own way
        cause = type(error).__name__
        raise InputError(f"the checkpoint {path} is damaged ({cause}); restore it or train anew") from error
    require(stored_format <= FORMAT, f"{path} has format {stored_format}, from a newer release; update lexicon")
    return meta, weights


def restore(model: nn.Module, weights: Weights) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        advice = "restore it or train anew"
        raise InputError(f"the checkpoint is damaged: its weights do not fit its config; {advice}") from error


def folded_model(config: dict[str, Any], vocab_size: int, weights: Weights, make: Callable[..., GPT] = GPT) -> GPT:
    model = make(GPTConfig.among(OLDER | config), nn.Embedding(vocab_size, config["n_embd"]))
    restore(model, weights)
    return model.eval()


def optimizer_state(optimizer: Optimizer) -> Weights:
    return {f"{i}.{key}": value for i, state in optimizer.state_dict()["state"].items() for key, value in state.items()}


def restore_optimizer(optimizer: Optimizer, weights: Weights) -> None:
    state = optimizer.state_dict()
    for name, value in weights.items():
        i, key = name.split(".")
        # numpy forgets the strides of an empty array, and CUDA's fused AdamW wants those of the parameter.
        state["state"].setdefault(int(i), {})[key] = torch.empty(value.shape, dtype=value.dtype).copy_(value)
    optimizer.load_state_dict(state)
