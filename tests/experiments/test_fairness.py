"""The plan under auto: the walk that checks the rule, and the places of its runs."""

import json
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import fairness
import ladder
import plan
import pytest
import questions
import report
import store
import sweep
import torch
from conftest import each_sweep

from lexicon import cli, hardware, train
from lexicon.comparison import pairing, tuning
from lexicon.flags import split_flags
from lexicon.run import config
from lexicon.settings import method_of

RULE = {"table_lr": 0.02, "vocab": 4000, "weight_decay": 0.4}
CPU, GPU = [("cpu", "fp32")], [("cuda", "bf16"), ("cuda", "fp32"), ("cpu", "fp32")]
TAMIL = ["--corpora=.", "--out=out", "--languages=ta", "--questions=auto-fair,auto-testaments"]


@pytest.fixture
def pretend(run, monkeypatch):
    """A sweep that only writes results. An arm's score rises by 1% for each doubling from its best vocabulary."""
    real, best, made = json.loads((run / "result.json").read_text()), {}, []

    def main(flags):
        own, rest = split_flags(flags, sweep.NOT_PASSED_ON)
        given, places = dict(flag[2:].split("=") for flag in own), dict(flag[2:].split("=") for flag in rest)
        for arm in given["arms"].split(","):
            cfg = train.configure([*rest, f"--arm={arm}", f"--seed={given['first_seed']}", "--device=cpu"])
            cfg = replace(cfg, **{name: value for name, value in RULE.items() if cfg.by(name) != "flag"})
            score = (2.0 if arm == "bpe-trained" else 1.9) * (1 + abs(math.log2(cfg.vocab / best.get(arm, 4000))) / 100)
            result = real | {"config": vars(cfg), "arm": arm, "seed": cfg.seed, "paragraphs": int(given["paras"])}
            result |= {"bits_per_char": score, "stock_bits_per_char": score + 0.5, "valid": {"bits_per_char": score}}
            result |= {"hardware": {key: places[key] for key in ("device", "dtype")}, "dictionary_sha256": None}
            made.append(result)
            Path(given["out"]).mkdir(parents=True, exist_ok=True)
            Path(given["out"], f"{len(made)}.json").write_text(json.dumps(result))

    each_sweep(monkeypatch, main)
    monkeypatch.setattr(plan, "places_here", lambda: CPU)
    return best, made


def test_both_arms_walk_first_and_then_the_plan_runs_with_the_rules_own_values(pretend):
    _, made = pretend
    for _ in range(2):
        plan.main(TAMIL)
    assert [run["seed"] for run in made] == [tuning.TUNING_SEED] * 14 + [1, 1, 2, 2]
    assert all(fairness.point_of(run) == RULE for run in made[14:])
    assert fairness.lead(made) == 0 and [row[3:] for row in fairness.rows(made)] == [["0.00%", "7", "none"]] * 2


def test_a_rule_that_wrongs_the_baseline_stops_the_plan(pretend):
    best, made = pretend
    best["bpe-trained"] = 1000
    with pytest.raises(cli.InputError, match=r"saves the baseline 2\.0% more"):
        plan.main(TAMIL)
    assert {run["seed"] for run in made} == {tuning.TUNING_SEED}
    assert next(fairness.rows(made))[-1] == "`--vocab=1000`"


def test_one_arms_walk_is_reported_but_decides_nothing(pretend):
    best, made = pretend
    best["bpe-trained"] = best["portable-best"] = 1000
    plan.main(TAMIL)
    tried = plan.results_in(Path("out/tuning/plan"))
    assert fairness.lead(tried) == pytest.approx(0, abs=1e-9)
    unfinished = [run for run in made if run["arm"] == "bpe-trained" or run["config"]["vocab"] == 4000]
    assert [row[1] for row in fairness.rows(unfinished)] == ["`bpe-trained`"] and fairness.lead(unfinished) is None


def test_all_the_languages_of_a_seed_wait_in_one_line(monkeypatch):
    lines = []
    monkeypatch.setattr(sweep, "together", lines.append)
    plan.main(["--corpora=.", "--out=out", "--questions=auto-testaments"])
    seeds = [[flag for flags in line for flag in flags if flag.startswith("--first_seed")] for line in lines]
    assert seeds == [["--first_seed=1"] * 40, ["--first_seed=2"] * 40]


def test_the_stored_runs_of_the_plan_are_of_todays_rule(monkeypatch):
    """The plan would count them as done. If this fails, remove them and run them again."""
    monkeypatch.setattr(hardware, "pick_device", torch.device)  # a run may be of a GPU that is not here
    stored = plan.results_in(store.REAL) + plan.results_in(store.REAL / fairness.FOLDER)
    of_auto = [run for run in stored if run["config"]["preset"] == "auto"]
    assert of_auto
    for run in of_auto:
        flags = pairing.departures(run) | {name: run["config"][name] for name in ("arm", "seed", "preset")}
        flags["device"] = run["hardware"]["device"]
        cfg = train.configure([f"--{name}={value}" for name, value in flags.items()])
        cfg = config.for_text(cfg, SimpleNamespace(chars=run["train_chars"]))
        if run["arm"] == "bpe-trained":  # which stops before its rare merges
            cfg = replace(cfg, vocab=min(cfg.vocab, run["config"]["vocab"]))
        cfg = config.for_tokens(cfg, run["vocab_size"], run["train_tokens"])
        assert method_of(vars(cfg)) == method_of(run["config"]), run["name"]


def test_a_walk_goes_on_from_its_stored_trials_and_is_not_repeated_elsewhere(pretend, monkeypatch):
    _, made = pretend
    plan.main(TAMIL)
    Path("out/tuning/plan/3.json").unlink()
    plan.main(TAMIL)
    assert len(made) == 19 and fairness.point_of(made[2]) == fairness.point_of(made[-1])
    monkeypatch.setattr(plan, "places_here", lambda: GPU)
    plan.main(TAMIL)
    assert len(made) == 19


def test_a_gpu_starts_a_seed_again_that_a_cpu_began_and_the_two_are_never_paired(pretend, monkeypatch):
    _, made = pretend
    flags, (row,) = [*TAMIL[:3], "--questions=auto-testaments"], questions.rows_of("auto-testaments", "ta")
    plan.main(flags)
    Path("out/4.json").unlink()
    monkeypatch.setattr(plan, "places_here", lambda: GPU)
    plan.main(flags)
    assert [(run["seed"], *questions.place_of(run)) for run in made[4:]] == [(2, "cuda", "bf16")] * 2
    runs = plan.results_in(Path("out"))
    report.name_arms(runs)
    pairs = ladder.paired(questions.runs_of(runs, "ta", row), "portable-best", "bpe-trained")
    assert [{run["hardware"]["device"] for run in pair} for pair in pairs] == [{"cpu"}, {"cuda"}]
    tables = {title: rows for title, _, rows in ladder.tables(runs, Path("none"))}
    assert [row[2:] for row in tables["With and without the copy head"]] == [["1", "+5.00%", "+4.00%", "+5.00%", ""]]
