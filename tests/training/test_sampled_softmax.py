"""The sampled softmax: its samples, its gradient, and the runs that use it."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import CPU, MODERN, interrupted
from torch.testing import assert_close

from lexicon import compare, presets, train
from lexicon.comparison import pairing
from lexicon.training import head, sampled_softmax


def zipf(vocab_size, size):
    chances = sampled_softmax.chances_of(1 / np.arange(1, vocab_size + 1), size)
    return chances, torch.from_numpy(-np.log(chances))


@pytest.mark.parametrize("seed", range(5))
def test_each_token_is_in_its_share_of_the_samples_and_in_none_twice(seed):
    rng = np.random.default_rng(seed)
    weights, size = rng.pareto(0.5, 300) + 0.01, int(rng.integers(2, 150))
    chances = sampled_softmax.chances_of(weights, size)
    assert chances.sum() == pytest.approx(size) and chances.max() == 1
    assert np.ptp((chances / weights)[chances < 1]) < 1e-9
    draws = np.stack([sampled_softmax.draw(chances, rng) for _ in range(300)])
    assert draws.shape == (300, sampled_softmax.GROUPS, size) and (np.diff(draws) > 0).all()
    assert abs(np.bincount(draws[0].ravel(), minlength=300) - sampled_softmax.GROUPS * chances).max() < 1
    assert np.bincount(draws[:, 0].ravel(), minlength=300) / 300 == pytest.approx(chances, abs=0.12)


@pytest.mark.parametrize("n_tokens", [5, 70])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_the_gradient_is_that_of_picking_the_target_out_of_its_sample(n_tokens, dtype, tolerance):
    torch.manual_seed(0)
    chances, lift = zipf(60, 12)
    drawn, lift = torch.from_numpy(sampled_softmax.draw(chances, np.random.default_rng(0))), lift.float()
    h, table = (torch.randn(n, 8).div(2).requires_grad_() for n in (n_tokens, 60))
    targets = torch.multinomial(torch.from_numpy(chances), n_tokens, replacement=True)
    taken = F.one_hot(drawn, 60).sum(1)[torch.arange(n_tokens) % len(drawn)] + F.one_hot(targets, 60)
    assert 0 < (taken == 2).sum() < n_tokens
    targets[1] = -100
    plain = F.cross_entropy((h @ table.T + lift).masked_fill(taken == 0, -torch.inf), targets)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        ours, _ = sampled_softmax.SampledLoss.apply(drawn, lift, h, table, targets)
    assert_close(*(torch.autograd.grad(3 * loss, (h, table)) for loss in (ours, plain)), atol=tolerance, rtol=0)


def test_it_learns_the_true_chances_and_reports_the_full_loss():
    torch.manual_seed(0)
    chances, lift = zipf(40, 8)
    truth, rng = torch.randn(40).double().softmax(0), np.random.default_rng(0)  # unlike the chances of being drawn
    h, table = torch.ones(4096, 1).double(), truth.log()[:, None].requires_grad_()
    losses = []
    for _ in range(100):
        drawn, targets = torch.from_numpy(sampled_softmax.draw(chances, rng)), torch.multinomial(truth, 4096, True)
        losses.append(sampled_softmax.SampledLoss.apply(drawn, lift, h, table, targets)[0])
    loss = torch.stack(losses).mean()
    assert torch.autograd.grad(loss, table)[0].abs().max() < 0.005
    assert loss.item() == pytest.approx(-(truth * truth.log()).sum().item(), abs=0.25)


def test_the_last_steps_and_a_small_vocabulary_take_the_full_softmax():
    def is_full(vocab_size, n_steps, *flags):
        cfg = train.configure(["--preset=small", *flags])
        loss_at = sampled_softmax.losses(np.arange(100), vocab_size, cfg, n_steps, CPU.device)
        return [loss_at(step) is head.fast_cross_entropy for step in range(n_steps)]

    assert is_full(3000, 20) == [False] * 17 + [True] * 3 and is_full(3000, 1) == [True]
    assert all(is_full(2048, 20) + is_full(3000, 20, "--negatives=0") + is_full(3000, 20, "--schedule=constant"))
    assert [name for name in presets.PRESETS if presets.values(name).get("negatives")] == ["auto", "small"]


def test_a_long_stream_is_counted_from_end_to_end(monkeypatch):
    monkeypatch.setattr(sampled_softmax, "COUNTED", 100)
    monkeypatch.setattr(sampled_softmax, "STRETCH", 10)
    assert sampled_softmax.count(np.arange(1000) // 100, 11).tolist() == [10] * 10 + [0]


def test_a_run_scores_like_a_full_one_and_the_same_when_resumed_or_split(flags, monkeypatch):
    argv = [*flags, *MODERN, "--arm=best-nodict", "--steps=30"]
    full, whole = (train.main([*argv, f"--negatives={n}"]) for n in (0, 200))
    assert 0 < abs(whole["bits_per_char"] - full["bits_per_char"]) < 0.02
    assert pairing.differing(full, whole) == {"negatives"}
    interrupted(monkeypatch, 9, [*argv, "--negatives=200", "--out=run"])
    assert train.main(["--resume", "--out=run"])["test"] == whole["test"]
    split = train.main([*argv, "--negatives=200", "--micro_batch=5"])
    assert split["bits_per_char"] == pytest.approx(whole["bits_per_char"], abs=1e-4)


def test_a_sample_that_is_never_taken_is_no_difference(flags):
    def run(vocab, negatives):
        arm = "best-nodict" if vocab > 400 else "bpe-trained"
        return train.main([*flags, "--steps=1", f"--arm={arm}", f"--vocab={vocab}", f"--negatives={negatives}"])

    few = run(400, 200)
    assert pairing.differing(few, run(400, 0)) == set() and pairing.differing(few, run(800, 200)) == {"vocab"}


def test_a_new_sample_is_not_compiled_again(flags, monkeypatch):
    compile_, graphs = torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda f, **more: compile_(f, backend=lambda g, _: graphs.append(g) or g))
    monkeypatch.setattr(sampled_softmax, "GROUPS", 2)
    torch.compiler.reset()
    argv = [*flags, "--arm=bpe-trained", "--negatives=200"]
    compiled = train.main([*argv, "--compile=true"])
    assert len(graphs) == 2 and compiled["bits_per_char"] == pytest.approx(train.main(argv)["bits_per_char"], abs=1e-4)


def test_a_run_from_before_the_sample_is_found_by_its_own_command_and_ends_as_it_began(flags, monkeypatch):
    argv = [*flags, "--preset=small", "--n_layer=1", "--vocab=2100", "--arm=bpe-trained"]
    with monkeypatch.context() as earlier:
        earlier.setitem(presets.SMALL, "negatives", 0)
        whole = train.main([*argv, "--out=whole"])
        interrupted(monkeypatch, 3, argv)
    assert whole["vocab_size"] > 2048 and train.main([*argv, "--resume"])["test"] == whole["test"]


OWN = """import lexicon, torch.nn.functional as F
class model(lexicon.GPT):
    def forward(self, ids, targets=None, table=None):
        if targets is None:
            return super().forward(ids, None, table)
        h, targets = self.hidden(ids, table).flatten(0, 1), targets.flatten()
        return {}
"""


@pytest.mark.parametrize(
    ("loss", "negatives"), [("self.head_loss(h, table, targets)", 200), ("F.cross_entropy(h @ table.T, targets)", 0)]
)
def test_an_own_model_and_its_baseline_take_the_same_softmax(loss, negatives, flags, in_process):
    Path("mine.py").write_text(OWN.format(loss))
    answer = compare.main([*flags, "--arms=bpe-trained,mine.py", "--seeds=1", "--negatives=200"])
    assert [cfg.negatives for cfg in in_process] == [negatives] * 2
    assert answer["arms"]["mine.py"]["difference"] == pytest.approx(0, abs=1e-4)
