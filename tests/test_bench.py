"""What the benchmarks compare and how they reckon. No test here depends on a speed."""

import bench
import bench_data
import peers
import pytest
import torch
from conftest import CPU, build, stand_in
from torch.utils.flop_counter import FlopCounterMode

import step
import train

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
            run(step.get_batch(torch.arange(300).numpy(), cfg, 0, CPU))
        products = counter.get_flop_counts()["Global"]
        counted[name] = products[torch.ops.aten.mm] + products.get(torch.ops.aten.addmm, 0)
    attention = 3 * 2 * 2 * cfg.n_layer * cfg.batch_size * cfg.block_size**2 * cfg.n_embd / 2
    assert counted["limit"] == counted["plain"] + attention


def test_ratios_leave_out_the_warm_up_and_take_the_fastest_peer():
    seconds = {"free": [9, 9, 1, 2, 4], "affine": [9, 9, 1.1, 2.2, 4.4], "plain": [0, 0, 3, 6, 12]}
    seconds |= {"transformers": [9, 9, 2, 4, 8], "limit": [9, 9, 0.5, 1, 2]}
    lines = bench.report({name: [(s, 1e9) for s in found] for name, found in seconds.items()}, 100)
    assert lines[1].split() == ["free", "50", "25", "100", "9.0", "1.00", "2.00", "50%"]
    assert lines[6:8] == ["the fastest peer is transformers", "a step of affine takes +10.0% over one of free"]


def test_the_step_benchmark_logs_what_it_prints(tmp_path, capsys):
    bench.main(["--data=demo", "--preset=tiny", "--device=cpu", "--only=affine", "--rounds=2", "--out=log"])
    log = (tmp_path / "log").read_text()
    assert log == capsys.readouterr().out
    assert len(log.splitlines()[-1].removeprefix("seconds, affine:").split()) == 2


def test_the_data_benchmark_measures_each_script_at_both_sizes(data, gpt2, tmp_path):
    bench_data.main([f"--data={data}", "--paras=800", "--preset=tiny", "--tokenizers=word", "--rounds=1", "--out=log"])
    rows = [line.split() for line in (tmp_path / "log").read_text().splitlines()[1:5]]
    assert [(row[0], row[-6]) for row in rows] == [
        (s, n) for s in ("tokenize_words.py", "train.py") for n in ("80", "800")
    ]
