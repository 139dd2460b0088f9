import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, write_lines

import checkpoint
import cli
import evaluate
import step
import train


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def result_in(folder):
    return json.loads(Path(folder, "result.json").read_bytes())


def interrupted(monkeypatch, at, argv):
    """Run up to a step, as if Ctrl-C came there."""
    get_batch = step.get_batch

    def or_stop(tokens, cfg, number, machine):
        if number == at:
            raise KeyboardInterrupt
        return get_batch(tokens, cfg, number, machine)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(step, "get_batch", or_stop)
        train.main([*argv, "--save_every=0"])


@pytest.mark.parametrize(
    "more", [["--arm=shufroot"], ["--schedule=constant", "--eval_every=3"], ["--arm=best", "--dtype=bf16"]]
)
@pytest.mark.parametrize("at", [0, 7])
def test_a_resumed_run_does_not_replay_its_first_batches(flags, monkeypatch, more, at):
    whole = train.main([*flags, *more, "--out=whole"])
    interrupted(monkeypatch, at, [*flags, *more])
    resumed = train.main([*flags, *more, "--resume"])
    assert (resumed["test"], resumed["history"]) == (whole["test"], whole["history"])
    (log,) = Path("runs").glob("*/train.log")
    assert f"resumed at step {at}\n" in log.read_text()


def test_a_run_killed_while_it_saves_ends_at_the_same_score(flags, run):
    argv = [*flags, "--steps=60", "--out=run", "--save_every=0", "--resume"]
    command, env = [sys.executable, ROOT / "train.py", *argv], os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        next(line for line in process.stdout if "  loss " in line)
        while not Path("run/checkpoint.npz.partial").exists():
            assert process.poll() is None
        process.kill()
    assert not Path("run/result.json").exists()
    assert train.main(argv)["test"] == result_in(run)["test"]


@pytest.mark.parametrize("lost", [["result.json"], ["result.json", "checkpoint.npz"]])
def test_a_run_killed_after_its_last_save_or_before_its_first_resumes(flags, run, lost):
    shutil.copytree(run, "run")
    for name in lost:
        Path("run", name).unlink()
    train.main([*flags, "--steps=60", "--out=run", "--resume"])
    assert result_in("run")["test"] == result_in(run)["test"]


def test_a_new_run_never_overwrites_anothers_folder(flags, run):
    before = contents(run)
    with pytest.raises(cli.InputError, match="--resume"):
        train.main([*flags, f"--out={run}"])
    train.main([f"--out={run}", "--resume", "--device=cpu"])  # it is finished, and its config is in its folder
    assert contents(run) == before
    for _ in range(2):
        train.main(flags)
    assert len(list(Path("runs").glob("*/result.json"))) == 2


def test_a_run_does_not_resume_under_another_config_or_text(flags, data, tmp_path, monkeypatch):
    interrupted(monkeypatch, 3, [*flags, "--out=run"])
    before = contents("run")
    shutil.copytree(data, "other")
    write_lines(tmp_path / "other/valid.txt", ["Other text."])
    for flag, cause in {"--arm=free": "has --arm=affine", "--data=other": "another corpus"}.items():
        with pytest.raises(cli.InputError, match=cause):
            train.main([*flags, flag, "--out=run", "--resume"])
    assert contents("run") == before


def flip_a_weight(path):
    raw = bytearray(path.read_bytes())
    raw[raw.index(b"folded/embedding.weight") + 1000] ^= 1
    path.write_bytes(raw)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_weight,
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(b""),
        lambda path: checkpoint.save(path.parent, {}),
        lambda path: checkpoint.save(path.parent, checkpoint.load(path.parent)[0]),
        lambda path: path.write_bytes(pickle.dumps(Trap())),
        lambda path: np.savez(path, meta=np.array([Trap()])),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_never_unpickled(run, damage):
    shutil.copytree(run, "run")
    damage(Path("run", checkpoint.NAME))
    before = contents("run")
    for main, argv in (evaluate.main, ["run"]), (train.main, ["--out=run", "--resume"]):
        with pytest.raises(cli.InputError, match="damaged"):
            main(argv)
    assert contents("run") == before and not Path("unpickled").exists()


def test_a_checkpoint_from_a_compiled_model_loads_in_a_plain_one(flags, monkeypatch):
    compile_, compiled = torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda f, **_: compiled.append(f) or compile_(f, backend="aot_eager"))
    interrupted(monkeypatch, 5, [*flags, "--compile=true", "--out=run"])
    resumed = train.main([*flags, "--compile=false", "--out=run", "--resume"])
    assert len(compiled) == 1
    assert resumed["bits_per_char"] == pytest.approx(train.main(flags)["bits_per_char"], abs=1e-4)


def torchrun(*argv):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*launch, *local, ROOT / "train.py", *argv], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" seed 0 ") == 1  # one rank writes
    assert result_in("run")["hardware"]["processes"] == 2
    return result_in("run")["bits_per_char"]


def test_two_processes_give_the_one_process_score_and_a_distributed_checkpoint_loads_in_a_plain_model(flags, capsys):
    argv = [*flags, "--steps=40", "--batch_size=7", "--micro_batch=3"]  # the ranks make two passes and one
    two = torchrun(*argv, "--out=run")
    assert two == pytest.approx(train.main(argv)["bits_per_char"], abs=1e-4)
    evaluate.main(["run"])
    assert two == pytest.approx(float(capsys.readouterr().out.split()[-3]), abs=1e-4)


def test_a_checkpoint_resumes_under_another_number_of_processes(flags, monkeypatch):
    argv = [*flags, "--arm=free", "--micro_batch=3"]
    interrupted(monkeypatch, 6, [*argv, "--out=run"])
    assert torchrun(*argv, "--out=run", "--resume") == pytest.approx(train.main(argv)["bits_per_char"], abs=1e-4)
