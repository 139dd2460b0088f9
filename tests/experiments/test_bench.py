"""What the benchmarks compare and how they reckon. No test here depends on a speed."""

import math
import random
from pathlib import Path

import bench
import bench_data
import bench_portable
import keystrokes
import llama
import peers
import ppmd
import pytest
import race
import torch
from conftest import CPU, build, data_of, stand_in, write_lines
from torch.utils.flop_counter import FlopCounterMode

from lexicon import train
from lexicon.training.batches import Batches

TOKENS = [str(i) for i in range(304)]


@pytest.mark.parametrize("peer", ["plain", "transformers"])
def test_a_peer_trains_as_many_parameters_as_we_do(peer, flags, monkeypatch):
    cfg = train.configure([*flags, "--arm=free"])
    monkeypatch.setattr(peers, "usual_step", lambda model, *rest: model)
    theirs, ours = bench.CONTENDERS[peer](cfg, stand_in(TOKENS, {}), CPU), build("free", TOKENS, {})
    assert sum(p.numel() for p in theirs.parameters()) == sum(p.numel() for p in ours.parameters())


def test_the_limit_does_the_flops_that_torch_counts_in_a_step_and_causal_attentions(flags, monkeypatch):
    cfg = train.configure(flags)
    monkeypatch.setitem(bench.MATMUL, "cpu", 16)
    counted = {}
    for name in "plain", "limit":
        run = bench.CONTENDERS[name](cfg, stand_in(TOKENS, {}), CPU)
        with FlopCounterMode(display=False) as counter:
            run(Batches(torch.arange(300).numpy(), cfg, CPU).at(0))
        products = counter.get_flop_counts()["Global"]
        counted[name] = products[torch.ops.aten.mm] + products.get(torch.ops.aten.addmm, 0)
    attention = 3 * 2 * 2 * cfg.n_layer * cfg.batch_size * cfg.block_size**2 * cfg.n_embd / 2
    assert counted["limit"] == counted["plain"] + attention
    if torch.backends.mkldnn.is_available():
        shapes = bench.CONTENDERS["limit-onednn"](cfg, stand_in(TOKENS, {}), CPU)(None)
        assert sum(2 * 16 * shape.numel() for shape in shapes) == counted["limit"]


def test_ratios_leave_out_the_warm_up_and_take_the_fastest_peer_and_product():
    seconds = {"free": [9, 9, 1, 2, 4], "affine": [9, 9, 1.1, 2.2, 4.4], "plain": [0, 0, 3, 6, 12]}
    seconds |= {"transformers": [9, 9, 2, 4, 8], "limit": [0, 0, 1, 2, 4], "limit-onednn": [9, 9, 0.5, 1, 2]}
    lines = bench.report({name: [(s, 1e9) for s in found] for name, found in seconds.items()}, 100)
    assert lines[1].split() == ["free", "50", "25", "100", "9.0", "1.00", "2.00", "50%"]
    assert lines[7] == "the fastest peer is transformers, and the fastest product limit-onednn"
    assert lines[8] == "a step of affine takes +10.0% over one of free"


def test_the_step_benchmark_rates_a_steps_tokens_by_its_timed_rounds(tmp_path):
    bench.main(["--data=demo", "--preset=tiny", "--device=cpu", "--only=affine", "--rounds=3", "--out=log"])
    lines = (tmp_path / "log").read_text().splitlines()
    seconds = sorted(map(float, lines[-1].removeprefix("seconds, affine:").split()))
    rate = float(lines[3].split()[1].replace(",", ""))
    assert len(seconds) == 3 and rate == pytest.approx(16 * 64 / seconds[1], rel=0.01)


def test_the_data_benchmark_measures_each_script_at_both_sizes(data, gpt2, tmp_path):
    bench_data.main([f"--data={data}", "--paras=800", "--preset=tiny", "--tokenizers=word", "--rounds=1", "--out=log"])
    rows = [line.split() for line in (tmp_path / "log").read_text().splitlines()[1:5]]
    assert [(row[0], row[-6]) for row in rows] == [
        (s, n) for s in ("tokenize_words.py", "train.py") for n in ("80", "800")
    ]


def test_ppmd_pays_next_to_nothing_for_text_that_it_has_read_and_full_price_for_noise(prose, capsys):
    rng = random.Random(0)
    noise = ["".join(rng.choices("0123456789abcdef", k=999)) for _ in range(20)]
    for name, lines in {"train": prose, "valid": prose[:100], "test": noise}.items():
        write_lines(Path(f"text/{name}.txt"), lines)
    ppmd.main(["--data=text", "--orders=2,16", "--megabytes=16"])
    *_, valid, test = capsys.readouterr().out.splitlines()
    assert float(valid.split()[-1]) < 0.6 and "order 16" in test and 4 < float(test.split()[-1]) < 5


def test_the_race_trains_both_and_reads_nothing_beyond_its_points(data, capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model: model)
    race.main([f"--data={data}", "--paras=100", "--tflops=0.008", "--budgets=0.02", "--device=cpu"])
    *_, peer, ours, last = capsys.readouterr().out.splitlines()
    assert peer.split()[:2] == ["peer", "0.008"] and ours.split()[:2] == ["ours", "0.02"] and "smaller budget" in last


def test_the_race_stops_once_past_the_peer_and_reads_the_time_between_two_points(data, capsys, monkeypatch):
    outcomes = iter([(100, 2.0), (10, 2.1), (40, 1.9)])  # seconds and score: the peer's, then ours
    monkeypatch.setattr(torch, "compile", lambda model: model)
    monkeypatch.setattr(race, "race", lambda *arguments: next(outcomes))
    race.main([f"--data={data}", "--paras=100", "--budgets=1,4,16", "--device=cpu"])
    assert "in 0.20 of its time" in capsys.readouterr().out


def test_the_llama_is_compared_at_each_arms_best_rates_on_the_test_split(data, capsys, monkeypatch):
    best = {(False, "bpe-trained"): (1, 8), (True, "bpe-trained"): (2, 4), (True, "portable"): (2, 8)}
    tests = dict(zip(best.values(), (3.0, 2.75, 2.5), strict=True))

    def run(attached, rates, seed, budget, text, split):
        return math.dist(rates, best[attached, text.tokenizer.kind]) if split == "valid" else tests[rates]

    monkeypatch.setattr(llama, "run", run)
    llama.main([f"--data={data}", "--vocab=400", "--rates=1,2", "--table_rates=4,8", "--seeds=1"])
    assert capsys.readouterr().out.endswith("attach - plain: -0.2500\nportable - plain: -0.5000\n")


@pytest.mark.parametrize(("arm", "attached"), llama.MODELS.values())
def test_the_llama_that_is_scored_is_the_one_whose_table_was_trained(arm, attached, flags):
    text = data_of(train.configure([*flags, f"--arm={arm}", "--vocab=400"]))
    untrained, trained = (llama.run(attached, (1e-9, lr), 0, 0.006, text, "valid") for lr in (1e-9, 0.03))
    assert trained < untrained - 0.2


def test_the_portable_benchmark_times_the_same_text_with_and_without_the_marks(data, capsys, monkeypatch):
    timed = []

    def encode_all(tokenizer, paragraphs):
        timed.append((tokenizer.get_vocab(), paragraphs, tokenizer.normalizer is None))

    monkeypatch.setattr(bench_portable, "encode_all", encode_all)
    monkeypatch.setattr(bench_portable, "seconds", lambda work: work() or 1e-6 * (4 if len(timed) < 2 else 1))
    bench_portable.main([f"--data={data}", "--rounds=1"])
    ours, plain = timed
    assert ours[:2] == plain[:2] and (ours[2], plain[2]) == (False, True) and "at 0.25 of" in capsys.readouterr().out


def test_a_typist_saves_the_keys_after_a_word_is_first_offered():
    ngrams = keystrokes.NGrams(["the cat sat", "the cat ran", "a cow sat", "a car", "the the the"], order=3)
    assert (
        ngrams.suggest("a co")[0] == "cow" and ngrams.suggest("the c")[0] == "cat" and ngrams.suggest("Ca")[0] == "Cat"
    )
    assert keystrokes.keys_saved("the cat", ngrams.suggest, shown=3) == 3 + 2  # one key each, and the space is free
    assert keystrokes.keys_saved("a dog", lambda text: ["x", "dog"] * text.endswith("d"), shown=2) == 1
    assert keystrokes.keys_saved("a dog", lambda text: ["x", "dog"], shown=1) == 0
