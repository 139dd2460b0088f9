"""A run's folder: its name and its lock, the books that train.py keeps in it, and the model that it leaves."""

import json
import platform
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from tqdm import tqdm

from lexicon import cli, corpus, files
from lexicon.cli import InputError, require
from lexicon.corpus import leaks
from lexicon.files import atomic, digest_of, write_text
from lexicon.forest.format import forest_digest, links_digest
from lexicon.hardware import Machine
from lexicon.model import GPT
from lexicon.run import checkpoint, inherit, origins
from lexicon.run.arms import Arm
from lexicon.run.checkpoint import NAME, Progress, Weights
from lexicon.run.finished import RESULT, TRAINED_ON
from lexicon.settings import FLAGS, INPUT, LENGTHS, Config, method_of
from lexicon.tokenizer.dataset import Data
from lexicon.training import arm_file
from lexicon.training.optim import Optimizers, averaged

FORMAT = 1  # of a result
LOG, METRICS, LOCK = "train.log", "metrics.jsonl", ".lock"
WORD_BITS = "test_words.npy"  # the bits of each word of the test split

Meta = dict[str, Any]


# ---- What makes a run the run that it is: its method and what it reads, but not how and where it goes. ----


HASHES = "corpus", "dictionary", "arm", "tokens", "init"
TRAINS = "corpus forest tokenizer training run cli files flags hardware auto presets settings model morph portable"


class Code:
    """A training script, and the hash that it and our modules had when it was imported."""

    def __init__(self, script: str) -> None:
        self.script = Path(script).resolve()
        self.at_start = self.now()

    def now(self) -> str:
        sources = {
            name: text for name, text in files.read_sources().items() if name.partition("/")[0] in TRAINS.split()
        }
        return digest_of([sources, self.script.read_text(encoding="utf-8-sig")])


def describe(cfg: Config, arm: Arm, data: Data, code: Code) -> Meta:
    meta: Meta = {"config": asdict(cfg), "corpus": corpus.hashes(data.splits), "tokens": data.tokens_sha256}
    meta |= {"dictionary": forest_digest(data.forest), "links": links_digest(data.forest)}
    meta |= inherit.records(cfg)
    meta["code"] = one_of(code.at_start, code.now())
    return meta | {"arm": one_of(arm.file.digest, arm_file.digest(cfg.arm)) if arm.file else None}


def one_of(before: str | None, after: str) -> str:
    """The hash of code that was read twice. If it changed in between, what ran may be a mixture, and is neither."""
    return after if before == after else digest_of([before, after])


def meta_of(result: Mapping[str, Any]) -> Meta:
    """What a result says of its run, as `describe` gives it."""
    hashes = {key.removesuffix("_sha256"): value for key, value in result.items() if key.endswith("_sha256")}
    return {"config": result["config"], **hashes}


def changed(stored: Meta, now: Meta) -> list[str]:
    """Which of the things that a stored run read are different now. Early runs lack some of the hashes."""
    if "links" not in stored:  # up to 0.3.0, a dictionary's hash was that of its links
        now = now | {"dictionary": now.get("links", now["dictionary"])}
    return [key for key in HASHES if stored.get(key, now[key]) != now[key]]


def is_same(stored: Meta, now: Meta) -> bool:
    return method_of(stored["config"]) == method_of(now["config"]) and not changed(stored, now)


def stem_of(arm: str) -> str:
    return Path(arm_file.split_settings(arm)[0]).stem


def name_run(meta: Meta, paragraphs: int) -> str:
    """Runs that differ get different names. Nothing is ever looked up by its name, so names may change."""
    config = meta["config"]
    identity = digest_of([method_of(config), *(meta[key] for key in HASHES), meta["code"]])
    return f"{stem_of(config['arm'])}-{config['preset']}-{paragraphs}-seed{config['seed']}-{identity[:6]}"


# ---- The folder, and its lock ----


def is_vacant(folder: Path) -> bool:
    """A run that was killed before its first checkpoint has left nothing worth keeping."""
    return not folder.exists() or all(path.name == LOCK or path.match(f"{NAME}*.partial") for path in folder.iterdir())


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
            lock = filelock.FileLock(folder / LOCK, timeout=0.5)  # `is_alive` may hold it for a moment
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


def has_flags(stored: Config, cfg: Config) -> bool:
    """Whether the same flags began a stored run. The presets and the rules may have changed since then."""
    theirs, ours = method_of(vars(stored)), method_of(vars(cfg))
    by_flag = {"arm", *stored.departures, *(name for name in ours if cfg.by(name) == "flag")}
    if cfg.minutes and cfg.minutes == stored.minutes:  # which chose the length
        by_flag -= set(LENGTHS)
    return all(theirs[name] == ours[name] and cfg.by(name) != "text" for name in by_flag)


def find_run(cfg: Config) -> str:
    """The latest folder under runs/ that has these flags and this text."""
    paths = sorted(Path("runs").glob(f"*-{cfg.preset}-*-seed{cfg.seed}-*/{NAME}"), key=lambda p: -p.stat().st_mtime)
    arm = stem_of(cfg.arm)
    stored = {str(path.parent): checkpoint.load(path.parent)[0] for path in paths if path.parent.name.startswith(arm)}
    alike = {folder: meta for folder, meta in stored.items() if has_flags(origins.config_of(meta["config"]), cfg)}
    require(alike, "nothing to resume: no run under runs/ has these flags; name its folder with --out")
    rules = {meta["config"]["hold_out"] for meta in alike.values()} if cfg.by("hold_out") != "flag" else {cfg.hold_out}
    hashes = [corpus.hashes(corpus.load(cfg.data, cfg.paras, cfg.language, rule)) for rule in rules]
    same_text = [folder for folder, meta in alike.items() if meta["corpus"] in hashes]
    require(same_text, f"the run in {next(iter(alike))} began with another corpus; restore it, or leave out --resume")
    inputs = {name: getattr(cfg, name) for name, flag in FLAGS.items() if flag.role == INPUT and name != "hold_out"}
    same_paths = [folder for folder in same_text if alike[folder]["config"] | inputs == alike[folder]["config"]]
    return (same_paths or same_text)[0]


# ---- A run in its folder ----


def diverged(step: int) -> str:
    return f"the loss turned NaN or infinite by step {step}; start a new run with a lower --lr, --table_lr or --muon_lr"


@dataclass
class Run:
    """The books that train.py keeps. Every rank has one, and only the first writes."""

    folder: Path
    meta: Meta
    model: GPT
    optimizers: Optimizers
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

    def keep_if_best(self, folded: GPT, valid: dict[str, float], calibration: dict[str, float]) -> int:
        """Note a model's validation score, and return how many there have been since the best."""
        progress = self.progress
        progress.history.append([progress.step, valid["bits_per_char"]])
        if not progress.best or valid["bits"] < progress.best["bits"]:
            progress.best, progress.best_step, progress.calibration = valid, progress.step, calibration
            self.best_weights = folded.state_dict()
        return sum(step > progress.best_step for step, _ in progress.history)

    def save(self, every: float = 0) -> None:
        """Write the checkpoint, if that many seconds have passed since the last."""
        if not self.writes or time.monotonic() - self.saved_at < every:
            return
        require(all(p.isfinite().all() for p in self.model.parameters()), diverged(self.progress.step))
        self.progress.seconds = time.monotonic() - self.began
        folded = self.best_weights or averaged(self.model, self.optimizers).state_dict()
        groups = {"model": self.model.state_dict(), "folded": folded}
        if not self.progress.done:
            groups |= {name: checkpoint.optimizer_state(optimizer) for name, optimizer in self.optimizers.items()}
        checkpoint.save(self.folder, self.meta | {"progress": asdict(self.progress)}, **groups)
        self.saved_at = time.monotonic()

    def resume(self) -> None:
        """Load the checkpoint into the model and the optimisers, if it is of this very run."""
        saved, (weights, folded, *states) = checkpoint.load(self.folder, "model", "folded", *self.optimizers)
        now = method_of(self.meta["config"])
        for key, value in method_of(saved["config"]).items():
            advice = "leave the flag out, or start a new run in another --out"
            require(now.get(key) == value, f"the run in {self.folder} has --{key}={value}; {advice}")
        others = changed(saved, self.meta) + (["tokenizer"] if saved["tokenizer"] != self.meta["tokenizer"] else [])
        if others:
            raise InputError(f"the run in {self.folder} began with another {others[0]}; restore it, or start a new run")
        self.meta["code"] = one_of(saved.get("code"), self.meta["code"])
        checkpoint.restore(self.model, weights)
        names = saved.get("optimizers", list(self.optimizers))  # runs up to 0.3.0 did not list them
        require(names == list(self.optimizers), f"the run in {self.folder} has the optimisers {names}; start a new run")
        for optimizer, state in zip(self.optimizers.values(), states, strict=True):
            checkpoint.restore_optimizer(optimizer, state)
        self.progress = Progress(**saved["progress"])
        self.best_weights = folded if self.progress.best else {}
        self.began -= self.progress.seconds
        for left_by_a_kill in self.folder.glob("*.partial") if self.writes else []:
            left_by_a_kill.unlink()
        if self.writes and (self.folder / METRICS).exists():  # forget the steps that will be taken again
            whole_lines = (self.folder / METRICS).read_text(encoding="utf-8").split("\n")[:-1]
            kept = [line + "\n" for line in whole_lines if json.loads(line)["step"] <= self.progress.step]
            write_text(self.folder / METRICS, "".join(kept))

    def keep_word_bits(self, bits: list[float]) -> None:
        if self.writes:
            with atomic(self.folder / WORD_BITS) as file:
                np.save(file, np.array(bits, np.float32))

    def finish(self, figures: dict[str, Any], analyser: str | None) -> dict[str, Any]:
        """The result: the figures, and all that says how they were made."""
        config, progress = self.meta["config"], self.progress
        result = {"format": FORMAT, "arm": config["arm"], "seed": config["seed"], **figures}
        result |= {"valid": progress.best, "best_step": progress.best_step, "steps": progress.step}
        result |= {"calibration": progress.calibration} if progress.calibration else {}
        result |= {"history": progress.history, "seconds": round(progress.seconds, 1), "config": config}
        result |= {f"{key}_sha256": self.meta[key] for key in (*HASHES, "links", "code")}
        result["versions"] = {name: version(name) for name in ("torch", "numpy", "tiktoken")}
        result["versions"]["python"] = platform.python_version()
        if analyser:
            result["versions"]["analyser"] = analyser
        if self.writes:
            write_text(self.folder / RESULT, json.dumps(result, indent=1) + "\n")
        return result


@contextmanager
def open_run(
    cfg: Config, arm: Arm, data: Data, model: GPT, optimizers: Optimizers, machine: Machine, code: Code
) -> Iterator[Run]:
    """Lock the run's folder. Then load its checkpoint, or write the first."""
    meta = describe(cfg, arm, data, code) | {"tokenizer": data.tokenizer.to_json(), "began_in": str(Path.cwd())}
    meta |= {"own_model": bool(arm.model_file), "optimizers": list(optimizers)}
    with ExitStack() as stack:
        folder = Path()
        if machine.rank == 0:
            default = Path("runs", name_run(meta, data.splits["train"].paragraphs))
            folder = stack.enter_context(claim(cfg.out, default, cfg.resume))
        folder = Path(machine.from_first(str(folder)))
        cli.hint(f"the run's folder is {folder}")
        finished = cfg.resume and (folder / RESULT).exists()  # then its files stay as they are
        run = Run(folder, meta, model, optimizers, writes=machine.rank == 0 and not finished)
        if cfg.resume:
            run.resume()
        else:
            run.save()
        if run.writes and not (cfg.init and (folder / TRAINED_ON).exists()):
            read = chain(leaks.fingerprints(data.splits["train"]), inherit.fingerprints(cfg.init)() if cfg.init else [])
            with atomic(folder / TRAINED_ON) as file:
                file.writelines(hashes.astype("<u8").tobytes() for hashes in read)
        yield run
