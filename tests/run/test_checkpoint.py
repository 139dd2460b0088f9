import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import MODERN, ROOT, data_of, interrupted, result_in, write_lines

from lexicon import cli, evaluate, export, settings, train
from lexicon.comparison import pairing
from lexicon.files import new_folder
from lexicon.forest import format as forests
from lexicon.run import arms, checkpoint, runs
from lexicon.tokenizer import fitting
from lexicon.training import optim


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    "more",
    [
        ["--arm=shufroot"],
        ["--schedule=constant", "--eval_every=3"],
        ["--arm=best", "--dtype=bf16"],
        [*MODERN, "--repeat_decay=1"],
    ],
)
@pytest.mark.parametrize("at", [0, 7])
def test_a_resumed_run_does_not_replay_its_first_batches(flags, monkeypatch, more, at):
    whole = train.main([*flags, *more, "--out=whole"])
    interrupted(monkeypatch, at, [*flags, *more])
    resumed = train.main([*flags, *more, "--resume"])
    assert (resumed["test"], resumed["history"]) == (whole["test"], whole["history"])
    (log,) = Path("runs").glob("*/train.log")
    assert f"resumed at step {at}\n" in log.read_text()
    ours, theirs = (
        map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()) for folder in (log.parent, "whole")
    )
    assert [line | {"seconds": 0} for line in ours] == [line | {"seconds": 0} for line in theirs]


def test_a_run_killed_while_it_saves_ends_at_the_same_score(flags, whole_forest):
    argv = [*flags, "--steps=60", "--out=run", "--save_every=0"]
    command, env = [sys.executable, ROOT / "train.py", *argv], os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        next(line for line in process.stdout if "  loss " in line)
        while not list(Path("run").glob("checkpoint.npz*.partial")):
            assert process.poll() is None
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(cli.InputError, match="a run is alive"):
            train.main([*argv, "--resume"])
        process.kill()
    assert not Path("run/result.json").exists()
    assert train.main([*argv, "--resume"])["test"] == train.main([*flags, "--steps=60"])["test"]
    assert not list(Path("run").glob("*.partial"))


def test_a_run_killed_after_its_last_save_resumes(flags, run):
    shutil.copytree(run, "run")
    Path("run/result.json").unlink()
    train.main([*flags, "--steps=60", "--out=run", "--resume"])
    assert result_in("run")["test"] == result_in(run)["test"]


@pytest.mark.parametrize("argv", [[], ["--out=missing"], ["--out=theirs"]])
def test_with_nothing_to_resume_nothing_is_started(argv, offline):
    write_lines(Path("theirs/train.log"), ["another tool's"])
    with pytest.raises(cli.InputError, match="nothing to resume"):
        train.main([*argv, "--resume"])
    assert list(Path().rglob("*")) == [Path("theirs"), Path("theirs/train.log")] and not offline


def test_a_resume_after_the_text_changed_starts_no_new_run(flags, data, monkeypatch):
    shutil.copytree(data, "text")
    interrupted(monkeypatch, 3, [*flags, "--data=text"])
    write_lines(Path("text/valid.txt"), ["Other text."])
    with pytest.raises(cli.InputError, match="another corpus"):
        train.main([*flags, "--data=text", "--resume"])
    assert len(list(Path("runs").iterdir())) == 1


def test_a_resumed_run_keeps_its_precision(flags, monkeypatch):
    interrupted(monkeypatch, 3, [*flags, "--dtype=bf16", "--out=run"])
    assert train.main(["--out=run", "--resume", "--device=cpu"])["hardware"]["dtype"] == "bf16"


def test_a_half_done_run_says_so_and_one_at_step_0_is_refused(flags, monkeypatch, capsys):
    for at in 0, 5:
        interrupted(monkeypatch, at, [*flags, f"--out=run{at}"])
    for main, more in (evaluate.main, []), (export.main, ["--out=hf"]):
        with pytest.raises(cli.InputError, match="no training yet"):
            main(["run0", *more])
        capsys.readouterr()
        main(["run5", *more])
        assert "is unfinished, and was saved at step 5" in capsys.readouterr().err


def test_what_a_killed_writer_left_is_cleared_and_a_live_ones_is_not():
    stale = write_lines(Path(f".shards.{'0' * 32}.partial/train_000000.bin"), ["cut"])
    with pytest.raises(KeyboardInterrupt), new_folder(Path("cut")) as folder:
        write_lines(folder / "half", ["cut"])
        raise KeyboardInterrupt
    with new_folder(Path("first")) as live, new_folder(Path("cut")):
        assert live.exists() and not stale.exists()
    assert sorted(path.name for path in Path().iterdir()) == ["cut", "first"]


def test_a_new_flag_leaves_older_runs_found_and_paired(run, monkeypatch):
    old = result_in(run)
    monkeypatch.setitem(settings.FLAGS, "momentum", settings.Flag("a new flag"))
    monkeypatch.setitem(settings.OLDER, "momentum", 0.9)
    for value, same in (0.9, True), (0.8, False):
        new = old | {"config": old["config"] | {"momentum": value}}
        assert runs.is_same(runs.meta_of(old), runs.meta_of(new)) == same
        assert pairing.differing(old, new) == (set() if same else {"momentum"})


def test_a_third_optimiser_is_stored_and_resumed_and_a_missing_one_is_refused(flags, monkeypatch):
    def with_a_third(model, cfg, machine, make=optim.make_optimizers):
        third = torch.optim.SGD([{"params": model.norm.parameters(), "peak": 0.5}], momentum=0.9)
        return {"third": third} | make(model, cfg, machine)

    with monkeypatch.context() as patch:
        patch.setattr(optim, "make_optimizers", with_a_third)
        whole = train.main([*flags, *MODERN])
        for folder in "run", "other":
            interrupted(patch, 5, [*flags, *MODERN, f"--out={folder}"])
        assert train.main(["--resume", "--out=run"])["test"] == whole["test"]
    with pytest.raises(cli.InputError, match="has the optimisers"):
        train.main(["--resume", "--out=other"])


@pytest.mark.parametrize("change", ["links", "roots", "cases", "tokenizer"])
def test_a_runs_name_changes_with_its_dictionary_and_its_tokenizers_code(change, flags, forest, monkeypatch):
    def name():
        cfg = train.configure([*flags, "--dictionary=forest.json", f"--cache=cache{len(list(Path().iterdir()))}"])
        return runs.name_run(runs.describe(cfg, arms.resolve(cfg.arm), data_of(cfg), train.CODE), 860)

    forests.save_forest(forest, Path("forest.json"))
    before = name()
    changes = {"links": {"parent": forest["parent"] | {"walked": ["verb.ptcp", "walk"]}}}
    changes |= {"roots": {"roots": ["walk"]}, "cases": {"cases": {"I": "ı"}}}
    if change in changes:
        forests.save_forest(forest | changes[change], Path("forest.json"))
    else:
        monkeypatch.setitem(fitting.PATTERNS, "word", r"\s?\S+|\s")
    assert name() != before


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
    argv = [*flags, *MODERN, "--steps=40", "--batch_size=7", "--micro_batch=3"]  # the ranks make two passes and one
    two = torchrun(*argv, "--out=run")
    assert two == pytest.approx(train.main(argv)["bits_per_char"], abs=1e-4)
    evaluate.main(["run"])
    assert two == pytest.approx(float(capsys.readouterr().out.split()[-3]), abs=1e-4)


def test_a_checkpoint_resumes_under_another_number_of_processes(flags, monkeypatch):
    argv = [*flags, "--arm=free", "--micro_batch=3"]
    interrupted(monkeypatch, 6, [*argv, "--out=run"])
    assert torchrun(*argv, "--out=run", "--resume") == pytest.approx(train.main(argv)["bits_per_char"], abs=1e-4)
