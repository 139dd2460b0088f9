"""The modern trunk, Muon, passes, and the budget in FLOPs."""

import copy
import csv
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import CPU, MODERN, SMALL, build
from lexicon.tokenize_words import fit
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from lexicon import corpus, presets, settings, train
from lexicon.run import arms, config
from lexicon.settings import Config
from lexicon.training import flops, optim
from lexicon.training.batches import Batches


@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (32, 32)])
def test_muon_is_torchs_but_for_its_precision(shape):
    torch.manual_seed(0)
    start, gradients = torch.randn(shape), torch.randn(4, *shape)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    optimizers = optim.Muon([ours], 0.02, 0.1, torch.float32), torch.optim.Muon([theirs], 0.02, 0.1, 0.85)
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()


def test_muon_does_not_amplify_rounding_noise():
    x = torch.randn(1, 64, 64, generator=torch.Generator().manual_seed(0))
    assert_close(optim.orthogonalise(x), optim.orthogonalise(x * (1 + 1e-6 * torch.randn_like(x))), atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tall", [True, False])
def test_even_units_all_move_however_faint_their_gradient(seed, tall):
    gradient = torch.randn(96, 32, generator=torch.Generator().manual_seed(seed)) * torch.logspace(0, -6, 96)[:, None]
    spreads = []
    for even in False, True:
        weight = torch.nn.Parameter(torch.zeros((96, 32) if tall else (32, 96)))
        weight.grad = gradient if tall else gradient.T
        optim.Muon([weight], 0.02, 0, torch.float32, even).step()
        moved = weight.norm(dim=int(tall))
        spreads.append(moved.min() / moved.max())
    assert spreads[0] < 0.001 and spreads[1] > 0.5


def test_muon_has_the_blocks_matrices_and_adamw_has_the_rest(forest):
    model = build("best", [" walk", " walked"], forest, *MODERN)
    adamw, muon = optim.make_optimizers(model, train.configure([*SMALL, *MODERN]), CPU).values()
    names = {id(p): name for name, p in model.named_parameters()}
    vectors, rest, *_, matrices = ([names[id(p)] for p in g["params"]] for g in adamw.param_groups + muon.param_groups)
    assert vectors == ["embedding.E"] and sorted(vectors + rest + matrices) == sorted(names.values())
    assert [name.split(".")[2] for name in matrices] == ["qkv", "attn_out", "mlp_gate", "mlp_in", "mlp_out"]


@pytest.mark.parametrize("seed", range(5))
def test_a_pass_predicts_every_token_once(seed):
    rng = random.Random(seed)
    size, n_windows = rng.randint(2, 9), rng.randint(2, 30)
    tokens = np.arange(size * n_windows - rng.randrange(size))
    cfg = Config(windows="passes", block_size=size, batch_size=1, seed=seed)
    batches = [Batches(tokens, cfg, CPU).at(number)[0] for number in range(2 * n_windows)]
    for one_pass in batches[:n_windows], batches[n_windows:]:
        counts = Counter(token for window in one_pass for token in window[1:].tolist())
        assert len(counts) == len(tokens) and counts.total() < len(tokens) + size
    assert torch.equal(Batches(tokens, cfg, CPU).at(1)[0], batches[1])


def test_the_trapezoid_warms_up_holds_and_decays():
    rates = [optim.trapezoid(number, 1000, Config())[0] for number in range(1000)]
    assert optim.trapezoid(999, 1000, Config(final_lr=0.2))[0] == pytest.approx(0.2, abs=0.002)
    assert rates[:50] == pytest.approx([(i + 1) / 50 for i in range(50)]) and set(rates[50:100]) == {1}
    assert rates[100:] == sorted(rates[100:], reverse=True) and 0 < rates[-1] < 0.002


@pytest.mark.parametrize("arm", ["free", "affine", "best"])
def test_a_steps_flops_are_torchs_count_with_attention_and_the_tables_sums(arm, prose, forest):
    cfg = train.configure([*SMALL, *MODERN, "--batch_size=2"])
    model = build(arm, fit("word", prose, 800).tokens, forest, *MODERN)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(2, 32, dtype=torch.long)).sum().backward()
    products = counter.get_flop_counts()["Global"]
    counted = sum(n for op, n in products.items() if "attention" not in str(op))
    attention = 3 * 2 * 2 * 32 * 32 * 32
    sums = 0
    if (
        arm == "best"
    ):  # with E = I the table is the sparse matrix, whose entries each multiply and add 32 numbers, twice
        parts = copy.deepcopy(model.embedding)
        parts.E.data, parts.V.data = torch.eye(len(parts.E)), torch.zeros(len(parts.V), len(parts.E))
        parts.U.data = parts.V.data
        sums = 2 * 2 * 32 * int(parts.table().count_nonzero())
    assert flops.step_flops(model, cfg) == counted + attention + sums


def test_a_budget_gives_a_dearer_table_fewer_steps_and_metrics_follow_it(flags):
    argv = [flag for flag in flags if not flag.startswith("--steps")] + [*MODERN, "--tflops=0.004"]
    free, best = (train.main([*argv, f"--arm={arm}", f"--out={arm}"]) for arm in ("bpe-trained", "best"))
    assert best["steps"] < free["steps"]
    assert all(0 <= 4e9 - run["flops"] < run["flops"] / run["steps"] for run in (free, best))
    lines = [json.loads(line) for line in Path("best/metrics.jsonl").read_text().splitlines()]
    assert all(line.keys() >= {"step", "flops", "seconds", "loss"} for line in lines)
    assert (lines[-1]["flops"], lines[-1]["valid"]) == (best["flops"], best["valid"]["bits_per_char"])


def test_an_arm_has_its_own_tuned_values_over_those_that_it_borrows_over_its_presets(monkeypatch):
    monkeypatch.setitem(presets.TUNED, ("cpu", "best-nodict"), {"rank": 3, "lr": 0.5})
    monkeypatch.setitem(presets.TUNED, ("cpu", "best"), {"rank": 5})
    cfg = train.configure(["--preset=cpu", "--arm=best-shuf", "--n_layer=3"])
    assert (cfg.rank, cfg.lr, cfg.n_embd, cfg.n_layer) == (5, 0.5, 128, 3)
    assert [cfg.by(name) for name in ("rank", "n_embd", "n_layer", "beta2")] == ["arm", "preset", "flag", "default"]


def test_no_row_of_tuned_values_hides_another_or_names_no_arm():
    with open(Path(presets.__file__).with_name("tuned.csv")) as file:
        keys = [(row["preset"], row["arm"]) for row in csv.DictReader(file)]
    assert len(set(keys)) == len(keys) and all(preset in presets.PRESETS and arm in arms.ARMS for preset, arm in keys)


def test_a_larger_budget_grows_small_unless_the_user_gives_a_shape():
    def shape(*flags):
        cfg = train.configure(["--preset=small", *flags])
        return cfg.n_layer, cfg.n_embd, cfg.n_head, cfg.batch_size, cfg.block_size

    assert shape("--tflops=0.2") == shape() == shape("--tflops=50") == (4, 64, 2, 16, 128)
    assert shape("--tflops=100") == (6, 96, 3, 8, 256) and shape("--tflops=400") == (8, 128, 4, 8, 256)
    assert shape("--tflops=100", "--n_embd=80") == (4, 80, 2, 16, 128)
    assert shape("--tflops=100", "--n_layer=3") == (3, 96, 3, 8, 256)


@pytest.mark.parametrize(("per_pass", "cap"), [(0.2, None), (100, 0.5)])
def test_weight_decay_grows_with_the_passes(per_pass, cap, flags):
    argv = [*flags, *MODERN, "--weight_decay=0.1"]
    grown = train.main([*argv, f"--repeat_decay={per_pass}"])
    more = cap or per_pass * 12 * 16 * 32 / grown["train_tokens"]
    assert grown["bits_per_char"] == pytest.approx(train.main([*argv, f"--weight_decay={0.1 + more}"])["bits_per_char"])


@pytest.mark.parametrize("preset", presets.PRESETS)
def test_small_and_large_spare_the_norms_gains_and_the_studys_presets_decay_all(preset):
    cfg = train.configure([f"--preset={preset}", "--n_layer=1", "--weight_decay=5"])
    model = arms.seeded_model(cfg, lambda: torch.nn.Embedding(9, cfg.n_embd))
    optimizers = optim.make_optimizers(model, cfg, CPU)
    optim.set_schedule(optimizers, cfg, step=10, n_steps=100, n_tokens=10**6)
    before = model.table().clone()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizers["optimizer"].step()
    assert (model.table().abs() < before.abs()).all()
    assert (model.norm.weight == 1).all() == (preset in ("auto", "small", "large"))


def test_a_run_with_no_end_decays_by_the_passes_that_it_has_made():
    cfg = train.configure(["--schedule=constant", "--repeat_decay=0.001"])
    adamw = torch.optim.AdamW([{"params": [torch.zeros(1)], "peak": 1}])
    for step, decay in (0, 0.1), (30, 0.103):
        optim.set_schedule({"": adamw}, cfg, step, flops.NO_LIMIT, n_tokens=10 * cfg.batch_tokens)
        assert adamw.param_groups[0]["weight_decay"] == pytest.approx(decay)


@pytest.mark.parametrize("preset", presets.PRESETS)
@pytest.mark.parametrize("others", [["--schedule=constant"], ["--steps=50"], ["--tflops=3"], []])
def test_a_flag_that_is_said_to_do_nothing_changes_no_other_value(preset, others, data, capsys):
    def settled(*more):
        cfg = train.configure([f"--preset={preset}", "--arm=bpe-trained", *others, *more])
        return settings.method_of(vars(config.for_text(cfg, text)))

    text, said = corpus.load(str(data))["train"], 0
    for name, value in ("passes", 7), ("tflops", 400), ("warmup", 3), ("negatives", 50), ("muon_lr", 0.5):
        with_it = settled(f"--{name}={value}")
        if f"--{name} has no effect" in capsys.readouterr().err:
            said += 1
            assert with_it | {name: None} == settled() | {name: None}
    assert said
