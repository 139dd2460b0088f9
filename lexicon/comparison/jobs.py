"""Run train.py several times at once, and only for the runs that are missing."""

import glob
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from tqdm import tqdm

from lexicon import INSTALLED, cli, corpus, hardware
from lexicon.comparison import pairing
from lexicon.comparison.pairing import Result
from lexicon.run import arms, checkpoint, config, prepare, runs, timing
from lexicon.run.arms import Arm
from lexicon.settings import Config, method_of
from lexicon.tokenizer.dataset import Data
from lexicon.training import flops


@dataclass
class Job:
    script: Path
    flags: list[str]
    cfg: Config
    arm: Arm
    data: Data
    meta: runs.Meta
    hardware: dict[str, Any]
    folder: Path
    process: subprocess.Popen | None = None

    def is_done(self) -> bool:
        return (self.folder / runs.RESULT).exists()

    def result(self) -> Result:
        return pairing.load(self.folder / runs.RESULT)

    def metrics(self) -> list[dict[str, float]]:
        path = self.folder / runs.METRICS
        whole_lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in whole_lines]

    @property
    def stderr(self) -> Path:
        return self.folder.with_name(f".{self.folder.name}.stderr")


@dataclass
class Runner:
    train: ModuleType  # the script that the jobs run
    folder: Path  # of the runs' own folders
    n_jobs: int
    any_code: bool = False  # whether a run that other code of ours trained will do
    splits: dict[tuple, corpus.Splits] = field(default_factory=dict)  # each corpus is read once
    said: set[str] = field(default_factory=set)  # and each hint is given once
    first_read: dict[tuple, runs.Meta] = field(default_factory=dict)  # by arm and dictionary

    def plan(self, flags: list[str]) -> Job:
        """This fills the caches, so that the jobs do not each do so."""
        with cli.without_repeats(self.said):
            cfg = config.configure(vars(self.train), flags)
            text = cfg.data, cfg.paras, cfg.language, cfg.hold_out
            if text not in self.splits:
                self.splits[text] = corpus.load(*text)
                corpus.count_leaks(self.splits[text])
            arm = arms.resolve(cfg.arm)
            cfg, data = prepare.prepare(cfg, arm, self.splits[text])
            if data.forest:
                cli.hint(prepare.describe_dictionary(cfg, data))
            if cfg.by("spend") == "text":
                cli.hint(prepare.describe_stop(cfg, data))
        with hardware.start(cfg.device, cfg.dtype) as machine:  # only runs alike in these pair, so each has its own
            prepare.check_size(cfg, data, machine)
            where = machine.describe()
        code: runs.Code = self.train.CODE
        meta = runs.describe(cfg, arm, data, code)
        first = self.first_read.setdefault((cfg.arm, cfg.language, cfg.source, cfg.dictionary, text), meta)
        require_same([key for key in ("arm", "dictionary") if meta[key] != first[key]], cfg.arm)
        require_same([] if meta["code"] == code.at_start else ["code"], cfg.arm)
        name, suffix = runs.name_run(meta, data.splits["train"].paragraphs), "-{device}-{dtype}".format_map(where)
        job = Job(code.script, flags, cfg, arm, data, meta, where, self.find(meta, name, suffix))
        if not runs.is_alive(job.folder):
            self.set_aside_if_other(job)  # a killed call may have left such a run
        return job

    def set_aside_if_other(self, job: Job) -> list[str]:
        """What the run in a job's folder really read, where that is not what was planned. Such a run is moved away."""
        if job.is_done():
            stored = runs.meta_of(job.result())
        elif (job.folder / checkpoint.NAME).exists():
            stored = checkpoint.load(job.folder)[0]
        else:
            return []
        others = runs.changed(stored, job.meta)
        others += [] if self.any_code or stored.get("code") == job.meta["code"] else ["code"]
        others += [] if method_of(stored["config"]) == method_of(job.meta["config"]) else ["method"]
        if others:
            job.folder.rename(job.folder.with_name(f"{job.folder.name}-changed-{uuid.uuid4().hex[:6]}"))
        return others

    def find(self, meta: runs.Meta, name: str, suffix: str) -> Path:
        """The folder that has this run already, whatever the hash in its name, or else a new one."""
        new = self.folder / (name + suffix)
        if self.any_code and not new.exists():
            for path in sorted(self.folder.glob(f"{glob.escape(name.rpartition('-')[0])}-*{suffix}/{checkpoint.NAME}")):
                if runs.is_same(checkpoint.load(path.parent)[0], meta):
                    return path.parent
        return new

    def finish(self, planned: Iterable[Job]) -> Iterator[Job]:
        """Train what is missing, and give each job as soon as it has its result."""
        waiting = list({job.folder: job for job in planned}.values())
        running: dict[int, Job] = {}  # by its place among the cores or the GPUs
        environments = job_environments(min(self.n_jobs, len(waiting)), {job.cfg.device for job in waiting})
        bar = tqdm(desc="runs", total=len(waiting), leave=False, bar_format="{l_bar}{bar}| {elapsed}{postfix}")
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, so that the runs stop too
        try:
            while waiting or running:
                for place, job in list(running.items()):
                    if job.process and job.process.poll() is None:
                        continue
                    if runs.is_alive(job.folder):
                        continue  # a run that outlived a killed call is waited for
                    require_same(self.set_aside_if_other(job), job.cfg.arm)
                    if job.process and not job.is_done():
                        said = job.stderr.read_text(encoding="utf-8", errors="replace").strip().splitlines()
                        cause = "".join(said[-1:]).removeprefix("error: ") if job.process.returncode > 0 else "killed"
                        raise cli.InputError(f"{job.cfg.arm} stopped in {job.folder}: {cause}")
                    waiting.insert(0, running.pop(place))
                while waiting and (waiting[0].is_done() or len(running) < len(environments)):
                    job = waiting.pop(0)
                    if job.is_done():
                        bar.update()
                        yield job
                        continue
                    place = min(set(range(len(environments))) - running.keys())
                    running[place] = job
                    if not runs.is_alive(job.folder):
                        start(job, environments[place])
                steps = [f"{job.folder.name.split('-seed')[0]} at step {last_step(job)}" for job in running.values()]
                bar.set_postfix_str(f"{bar.n} of {bar.total} done; " + ", ".join(steps[:4]), refresh=False)
                if sys.stderr.isatty():
                    bar.refresh()
                time.sleep(0.2 if running else 0)
        finally:
            signal.signal(signal.SIGTERM, usual)
            bar.close()
            for job in running.values():
                if job.process:
                    job.process.terminate()
                    job.process.wait()


def require_same(changed: list[str], arm: str) -> None:
    if changed:
        what = {"arm": "file", "corpus": "text"}.get(changed[0], changed[0])
        raise cli.InputError(f"the {what} of {arm} changed while its runs were being made; run the same command again")


def last_step(job: Job) -> int:
    return max((int(line["step"]) for line in job.metrics()), default=0)


def start(job: Job, environment: dict[str, str]) -> None:
    resume = ["--resume"] if (job.folder / checkpoint.NAME).exists() else []
    python = [sys.executable, "-P"] if INSTALLED else [sys.executable]  # or our modules would hide the user's
    command = [*python, str(job.script), *job.flags, f"--out={job.folder}", *resume]
    job.folder.parent.mkdir(parents=True, exist_ok=True)
    with open(job.stderr, "wb") as said:
        same_hashes = {"PYTHONHASHSEED": "0"}  # an own arm may call hash()
        job.process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=said, env=os.environ | same_hashes | environment
        )


def job_environments(n_jobs: int, devices: set[str]) -> list[dict[str, str]]:
    """A job's share of the cores, and its GPU unless --device names one."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(i) for i in range(hardware.count_gpus())]
    environments = []
    for i in range(n_jobs):
        environments.append({"OMP_NUM_THREADS": str(max(torch.get_num_threads() // n_jobs, 1))})
        if gpus and n_jobs > 1 and not any(":" in device for device in devices):
            environments[i]["CUDA_VISIBLE_DEVICES"] = gpus[i % len(gpus)]
    return environments


def count_jobs(cfg: Config) -> int:
    """One for each GPU, or for each core as far as memory allows. A device that is named by number takes one."""
    device = hardware.pick_device(cfg.device)
    if device.type == "cpu":
        return max(int(min(torch.get_num_threads(), hardware.memory(device) / 2e9)), 1)
    return hardware.count_gpus() if device.type == "cuda" and ":" not in cfg.device else 1


def rehearse(job: Job, n_jobs: int) -> timing.Pace:
    """On a job's share of the cores."""
    threads = torch.get_num_threads()
    with hardware.start(job.cfg.device, job.cfg.dtype) as machine:
        torch.set_num_threads(max(threads // n_jobs, 1))
        try:
            return timing.rehearse(replace(job.cfg, compile=False), job.arm, job.data, machine)
        finally:
            torch.set_num_threads(threads)


def estimate_time(planned: dict[str, list[Job]], trials: int, n_jobs: int) -> None:
    seconds = []
    for arm_jobs in planned.values():
        missing = [job for job in arm_jobs if not job.is_done()]
        if missing:
            pace, n_tokens = rehearse(missing[0], n_jobs), len(missing[0].data.streams["train"])
            for job in missing + arm_jobs[:1] * trials:
                n_steps = flops.count_steps(job.cfg, n_tokens, pace.step_flops)
                seconds.append(5 + n_steps * pace.step_seconds + pace.scoring_seconds)
    if seconds:
        minutes = max(sum(seconds) / n_jobs, max(seconds)) / 60
        about = f"{minutes / 60:.1f} hours" if minutes > 100 else f"{max(minutes, 1):.0f} min"
        cli.hint(f"{len(seconds)} runs to train, {min(n_jobs, len(seconds))} at a time: about {about}")
