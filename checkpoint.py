"""A run's folder: its name, lock, log, checkpoint and result.

The checkpoint is a zip of plain arrays, with checksums and without pickles. `meta` is JSON with the config, the
tokenizer and the progress. `folded/*` is the model to score and sample: the best so far on the validation split, or the
latest if none has been scored. `model/*`, `optimizer/*` and `muon/*` are what --resume goes on from.
"""

import json
import platform
import random
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

import arms
import cli
import corpus
import forests
import tokenize_words
from cli import Config, InputError, require
from hardware import Machine
from model import GPT
from tokenize_words import Tokenizer

FORMAT = 1
NAME, LOG, METRICS, RESULT, LOCK = "checkpoint.npz", "train.log", "metrics.jsonl", "result.json", ".lock"
OPTIMIZERS = "optimizer", "muon"  # the checkpoint's groups, in the order of step.make_optimizers

Weights = dict[str, Tensor]


# ---- The name. It changes with the text and the method, but not with how and where the run goes. ----

FREE_ON_RESUME = {"device", "dtype", "compile", "micro_batch", "save_every", "cache", "out", "resume"}
BY_CONTENT = {"data", "paras", "dictionary", "language", "source"}  # their hashes stand for them, so files may move

# To add a flag to train.py, add the value that gives the behaviour from before it. Older runs then keep their names,
# pair with new runs, and resume.
IMPLIED = {"trunk": "gpt2", "repeat_decay": 0.0, "optimizer": "adamw", "muon_lr": 0.02, "beta2": 0.999}
IMPLIED |= {"windows": "random", "tflops": None, "language": "en", "source": ""}

# Likewise, older names imply these dictionaries (v6 and v3), and tokenizers with these fingerprints.
IMPLIED_DICTIONARIES = {
    "v6": "2d1a1bbf6ff22ae4ccd9f36a78553968ed4994d553938a08261d01ea7f1bb1df",
    "v3": "e02c547f378f59804782081d276e7d32f8883627d38182fb4386c2265a8d49e5",
}
IMPLIED_TOKENIZERS = {"word": "295908b4d3b0", "bpe": "b8694f7ba8b5", "bpe-trained": "c825e49386f9"}
IMPLIED_TOKENIZERS |= {"lex-v6": "e5477b92fd05", "lex-v3": "e5477b92fd05"}


def method_of(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in (IMPLIED | dict(config)).items() if key not in FREE_ON_RESUME | BY_CONTENT}


@cache
def fingerprint(kind: str) -> str:
    """What a kind of tokenizer makes of a fixed text. Its code may change, as long as its tokens do not."""
    rng = random.Random(0)
    syllables = [*"aeiostnEIT'.,-1907 \t", "walk", "ed", "s", "er", "ing", "the", "é", "e\u0301", "ж", "語", "=" * 40]
    words = ["walk", "walked", "Walked", "WALKS", "walkers", "was", "were", "be", "it's", "x" * 70, "1" * 70]
    words += ["".join(rng.choices(syllables, k=rng.randint(1, 6))) for _ in range(1000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    text = [" ".join(rng.choices(words, weights, k=rng.randint(1, 8))) for _ in range(1500)]
    links = {"walked": ["verb.past", "walk"], "walks": ["verb.3sg", "walk"], "walker": ["suf.er", "walk"]}
    links |= {"walkers": ["noun.plural", "walker"], "was": ["verb.past", "be"], "were": ["verb.past", "be"]}
    found = []
    for vocab_size in 400, 5000:  # too few for the text's words, and enough
        tokenizer = tokenize_words.fit(kind, text[:1200], vocab_size, {"parent": links})
        found.append([tokenizer.tokens, [tokenizer.encode_paragraph(paragraph) for paragraph in text]])
    return cli.digest(found)[:12]


def name_run(cfg: Config, data: arms.Data) -> str:
    method = {key: value for key, value in method_of(vars(cfg)).items() if (key, value) not in IMPLIED.items()}
    identity: list[object] = [corpus.hashes(data.splits), method]
    if forests.digest(data.forest) != IMPLIED_DICTIONARIES.get(arms.find(cfg.arm).forest):
        identity.append(forests.digest(data.forest))
    if own := arms.digest(cfg.arm):
        identity.append(own)
    kind = data.tokenizer.kind
    has_joiners = tokenize_words.JOINED_LETTERS in getattr(data.tokenizer, "pattern", "")  # the fixed text has none
    if kind not in IMPLIED_TOKENIZERS or has_joiners or fingerprint(kind) != IMPLIED_TOKENIZERS[kind]:
        identity.append(data.tokens_sha256)
    arm = Path(arms.split_settings(cfg.arm)[0]).stem
    return f"{arm}-{cfg.preset}-{data.splits['train'].paragraphs}-seed{cfg.seed}-{cli.digest(identity)[:6]}"


# ---- The folder, and its lock ----


def is_vacant(folder: Path) -> bool:
    """A run that was killed before its first checkpoint has left nothing worth keeping."""
    return not folder.exists() or all(path.name in (LOCK, f"{NAME}.partial") for path in folder.iterdir())


def is_alive(folder: Path) -> bool:
    """Whether a process is training in the folder."""
    if not (folder / LOCK).exists():
        return False
    try:
        with filelock.FileLock(folder / LOCK, timeout=0):
            return False
    except filelock.Timeout:
        return True


@contextmanager
def claim(out: str, default: Path, resume: bool) -> Iterator[Path]:
    """A folder for this process alone: `out`, or else the first that is vacant of `default`, `default`-2 and so on."""
    for number in count(1):
        folder = Path(out or (default if number == 1 else f"{default}-{number}"))
        if resume or is_vacant(folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(folder / LOCK, timeout=0)  # the system lifts it when its process dies
            try:
                lock.acquire()
            except filelock.Timeout:
                require(not out, f"a run is alive in {folder}; wait for it or stop it, or choose another --out")
                continue
            try:
                if resume or is_vacant(folder):
                    yield folder
                    return
            finally:
                lock.release()
        advice = "add --resume to go on with the run in it, or " if (folder / NAME).exists() else ""
        require(not out, f"{out} is not empty; {advice}choose another --out")


def find_run(cfg: Config) -> str:
    """The latest folder under runs/ that has this method and this text."""
    paths = sorted(Path("runs").glob(f"*-{cfg.preset}-*-seed{cfg.seed}-*/{NAME}"), key=lambda p: -p.stat().st_mtime)
    arm = Path(arms.split_settings(cfg.arm)[0]).stem
    alike = {str(path.parent): load(path.parent)[0] for path in paths if path.parent.name.startswith(arm)}
    alike = {folder: meta for folder, meta in alike.items() if method_of(meta["config"]) == method_of(vars(cfg))}
    require(alike, "nothing to resume: no run under runs/ has these flags; name its folder with --out")
    hashes = corpus.hashes(corpus.load(cfg.data, cfg.paras, cfg.language))
    same_text = [folder for folder, meta in alike.items() if meta["corpus"] == hashes]
    require(same_text, f"the run in {next(iter(alike))} began with another corpus; restore it, or leave out --resume")
    own = [folder for folder in same_text if all(alike[folder]["config"][k] == vars(cfg)[k] for k in BY_CONTENT)]
    return (own or same_text)[0]


# ---- The checkpoint ----


@dataclass
class Progress:
    step: int = 0
    done: bool = False
    seconds: float = 0.0  # spent in the loop, over all resumptions
    best_step: int = 0
    best: dict[str, float] = field(default_factory=dict)  # the best validation score
    history: list[list[float]] = field(default_factory=list)  # [step, validation bits/char]


def save(folder: Path, meta: Mapping[str, Any], **groups: Weights) -> None:
    arrays: dict[str, Any] = {"meta": np.frombuffer(json.dumps({"format": FORMAT, **meta}).encode(), dtype=np.uint8)}
    for group, weights in groups.items():
        for name, tensor in weights.items():
            arrays[f"{group}/{name}"] = tensor.detach().cpu().numpy()
    with cli.atomic(folder / NAME) as file:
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
                meta["config"] = IMPLIED | meta["config"]
                arms.trunk_of(meta["config"])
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


def folded_model(config: dict[str, Any], vocab_size: int, weights: Weights) -> GPT:
    model = GPT(arms.trunk_of(config), nn.Embedding(vocab_size, config["n_embd"]))
    restore(model, weights)
    return model.eval()


def load_model(folder: str | Path, arm: str = "") -> tuple[GPT, Tokenizer, dict[str, Any]]:
    """A run's folded model (on the CPU), its tokenizer and its meta. A tokenizer in Python needs its `arm` again."""
    meta, (weights,) = load(Path(folder), "folded")
    step = meta["progress"]["step"]
    advice = f"train.py --resume --out={folder} goes on with it"
    require(step > 0, f"the run in {folder} has saved no training yet; {advice}")
    if not meta["progress"]["done"]:
        cli.hint(f"warning: the run in {folder} is unfinished, and was saved at step {step}; {advice}")
    tokenizer = Tokenizer.from_json(meta["tokenizer"])
    if tokenizer.kind == "own":
        tokenizer = fit_again(meta, arm)
    return folded_model(meta["config"], tokenizer.vocab_size, weights), tokenizer, meta


def own_corpus(meta: Mapping[str, Any]) -> corpus.Splits:
    """The splits that a run's config names, as they are today."""
    config = meta["config"]
    return corpus.load(config["data"], config["paras"], config["language"])


def fit_again(meta: Mapping[str, Any], arm: str) -> Tokenizer:
    config = meta["config"]
    require(arm, f"this run's tokenizer is Python code, which runs only if you name it: add --arm={config['arm']}")
    arm = arms.take_flags(arm)[0]
    require(arms.digest(arm) == meta["arm"], f"{arm} is not what the run began with, {config['arm']}; restore that")
    text = own_corpus(meta)["train"]
    require(
        text.sha256 == meta["corpus"]["train"], f"{config['data']} has changed, and {arm} is fitted on it; restore it"
    )
    tokenizer = arms.own_tokenizer(arm, text, config["vocab"])
    same = tokenizer.tokens == meta["tokenizer"]["tokens"]
    require(same, f"{arm} gives other tokens each time it is fitted; sort any set that it takes them from")
    return tokenizer


def optimizer_state(optimizer: Optimizer) -> Weights:
    return {f"{i}.{key}": value for i, state in optimizer.state_dict()["state"].items() for key, value in state.items()}


def restore_optimizer(optimizer: Optimizer, weights: Weights) -> None:
    state = optimizer.state_dict()
    for name, value in weights.items():
        i, key = name.split(".")
        # numpy forgets the strides of an empty array, and CUDA's fused AdamW wants those of the parameter.
        state["state"].setdefault(int(i), {})[key] = torch.empty(value.shape, dtype=value.dtype).copy_(value)
    optimizer.load_state_dict(state)


# ---- A run in its folder ----


def diverged(step: int) -> str:
    return f"the loss turned NaN or infinite by step {step}; start a new run with a lower --lr, --table_lr or --muon_lr"


@dataclass
class Run:
    """The books that train.py keeps. Every rank has one, and only the first writes."""

    folder: Path
    meta: dict[str, Any]
    model: GPT
    optimizers: list[Optimizer]
    writes: bool
    progress: Progress = field(default_factory=Progress)
    best_weights: Weights = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)
    saved_at: float = field(default_factory=time.monotonic)

    def append(self, name: str, line: str) -> None:
        if self.writes:
            with open(self.folder / name, "a", encoding="utf-8") as file:
                file.write(line + "\n")

    def log(self, line: str) -> None:
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            tqdm.write(line)
            sys.stdout.flush()
        self.append(LOG, line)

    def record(self, **metrics: float) -> None:
        seconds = round(time.monotonic() - self.began, 2)
        self.append(METRICS, json.dumps({"step": self.progress.step, "seconds": seconds, **metrics}))

    def keep_if_best(self, valid: dict[str, float]) -> int:
        """Note a validation score, and return how many there have been since the best."""
        progress = self.progress
        progress.history.append([progress.step, valid["bits_per_char"]])
        if not progress.best or valid["bits"] < progress.best["bits"]:
            progress.best, progress.best_step = valid, progress.step
            self.best_weights = self.model.fold().state_dict()
        return sum(step > progress.best_step for step, _ in progress.history)

    def save(self, every: float = 0) -> None:
        """Write the checkpoint, if that many seconds have passed since the last."""
        if not self.writes or time.monotonic() - self.saved_at < every:
            return
        require(all(p.isfinite().all() for p in self.model.parameters()), diverged(self.progress.step))
        self.progress.seconds = time.monotonic() - self.began
        groups = {"model": self.model.state_dict(), "folded": self.best_weights or self.model.fold().state_dict()}
        if not self.progress.done:
            groups |= dict(zip(OPTIMIZERS, map(optimizer_state, self.optimizers), strict=False))
        save(self.folder, self.meta | {"progress": asdict(self.progress)}, **groups)
        self.saved_at = time.monotonic()

    def resume(self) -> None:
        """Load the checkpoint into the model and the optimisers, if it is of this very run."""
        saved, (weights, folded, *states) = load(self.folder, "model", "folded", *OPTIMIZERS)
        now = method_of(self.meta["config"])
        for key, value in method_of(saved["config"]).items():
            advice = "leave the flag out, or start a new run in another --out"
            require(now.get(key) == value, f"the run in {self.folder} has --{key}={value}; {advice}")
        for key in "corpus", "dictionary", "arm", "tokenizer", "tokens":
            same = saved.get(key, self.meta[key]) == self.meta[key]
            require(same, f"the run in {self.folder} began with another {key}; restore it, or start a new run")
        restore(self.model, weights)
        for optimizer, state in zip(self.optimizers, states, strict=False):
            restore_optimizer(optimizer, state)
        self.progress = Progress(**saved["progress"])
        self.best_weights = folded if self.progress.best else {}
        self.began -= self.progress.seconds
        if self.writes and (self.folder / METRICS).exists():  # forget the steps that will be taken again
            whole_lines = (self.folder / METRICS).read_text(encoding="utf-8").split("\n")[:-1]
            kept = [line + "\n" for line in whole_lines if json.loads(line)["step"] <= self.progress.step]
            cli.write_text(self.folder / METRICS, "".join(kept))

    def finish(self, figures: dict[str, Any]) -> dict[str, Any]:
        """The result: the figures, and all that says how they were made."""
        config, progress = self.meta["config"], self.progress
        result = {"format": FORMAT, "arm": config["arm"], "seed": config["seed"], **figures}
        result |= {"valid": progress.best, "best_step": progress.best_step, "steps": progress.step}
        result |= {"history": progress.history, "seconds": round(progress.seconds, 1), "config": config}
        result |= {f"{key}_sha256": self.meta[key] for key in ("corpus", "dictionary", "tokens", "arm")}
        result["versions"] = {name: version(name) for name in ("torch", "numpy", "tiktoken")}
        result["versions"]["python"] = platform.python_version()
        if self.writes:
            cli.write_text(self.folder / RESULT, json.dumps(result, indent=1) + "\n")
        return result


@contextmanager
def open_run(cfg: Config, data: arms.Data, model: GPT, optimizers: list[Optimizer], machine: Machine) -> Iterator[Run]:
    """Lock the run's folder. Then load its checkpoint, or write the first."""
    meta = {"config": vars(cfg), "corpus": corpus.hashes(data.splits), "dictionary": forests.digest(data.forest)}
    meta |= {"tokenizer": data.tokenizer.to_json(), "tokens": data.tokens_sha256, "arm": arms.digest(cfg.arm)}
    with ExitStack() as stack:
        folder = Path()
        if machine.rank == 0:
            default = Path("runs", "" if cfg.out else name_run(cfg, data))
            folder = stack.enter_context(claim(cfg.out, default, cfg.resume))
        folder = Path(machine.from_first(str(folder)))
        cli.hint(f"the run's folder is {folder}")
        finished = cfg.resume and (folder / RESULT).exists()  # then its files stay as they are
        run = Run(folder, meta, model, optimizers, writes=machine.rank == 0 and not finished)
        if cfg.resume:
            run.resume()
        else:
            run.save()
        yield run
