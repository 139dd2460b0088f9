"""These run only where there is a GPU."""

import pytest
import torch
from conftest import MODERN, build, interrupted
from torch.testing import assert_close

from lexicon import evaluate, sample, tokenize_words, train
from lexicon.training import graphs

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
STUDYS = [(arm, []) for arm in ("free", "affine", "deriv-rot", "best")]
STRONG = [(arm, MODERN) for arm in ("bpe-trained", "best-nodict", "morph-best")]  # the modern trunk and Muon


@pytest.mark.parametrize(
    "more",
    [
        pytest.param("--device=cuda --dtype=fp32", marks=cuda),
        pytest.param("--device=cuda --dtype=auto", marks=cuda),
        pytest.param("--device=cuda --dtype=auto --compile=true", marks=cuda),
        pytest.param("--device=cuda --dtype=auto --compile=true --micro_batch=4", marks=cuda),
        pytest.param("--device=mps --dtype=auto", marks=mps),
    ],
)
@pytest.mark.parametrize(("arm", "recipe"), [*STUDYS, *STRONG, ("portable-best", [*MODERN, "--negatives=200"])])
def test_a_gpu_run_scores_like_a_cpu_run_and_loads_on_either(flags, arm, recipe, more, capsys):
    flags = [*flags, *recipe]
    on_cpu = train.main([*flags, f"--arm={arm}"])["bits_per_char"]
    on_gpu = train.main([*flags, f"--arm={arm}", *more.split(), "--out=run"])["bits_per_char"]
    assert on_gpu == pytest.approx(on_cpu, abs=0.01)
    evaluate.main(["run", "--device=cpu"])
    assert float(capsys.readouterr().out.split()[-3]) == pytest.approx(on_gpu, abs=2e-4)
    sample.main(["run", "--prompt=The", "--tokens=5"])
    assert capsys.readouterr().out.startswith("The")


@cuda
@pytest.mark.parametrize("more", ["--dtype=fp32", "--dtype=bf16", "--dtype=bf16 --compile=true", "--micro_batch=2"])
@pytest.mark.parametrize("arm", ["portable-best", "bpe-trained"])
def test_auto_as_a_graph_scores_like_a_cpu_run_and_resumes(flags, arm, more, monkeypatch):
    argv = [*flags, "--preset=auto", f"--arm={arm}", "--steps=40", "--recut=0.5", "--dropout=0", "--table_dropout=0"]
    argv += more.split()  # on the CPU too, since the precision alone moves so short a run by up to 0.06
    on_cpu = train.main([*argv, "--compile=false"])["bits_per_char"]
    argv += ["--device=cuda"]
    assert train.main(argv)["bits_per_char"] == pytest.approx(on_cpu, abs=0.02)
    interrupted(monkeypatch, 20, [*argv, "--out=run"])
    assert train.main([*argv, "--out=run", "--resume"])["bits_per_char"] == pytest.approx(on_cpu, abs=0.02)


@cuda
def test_a_graph_draws_the_noise_of_each_step(flags, monkeypatch):
    argv = [*flags, "--preset=auto", "--steps=40", "--dropout=0.3", "--table_dropout=0.3", "--device=cuda"]
    recorded = train.main(argv)["bits_per_char"]
    monkeypatch.setattr(graphs, "can_record", lambda *_: False)
    assert train.main(argv)["bits_per_char"] == pytest.approx(recorded, abs=1e-3)


DEVICES = [pytest.param("cuda", marks=cuda), pytest.param("mps", marks=mps)]


@pytest.mark.parametrize("device", DEVICES)
def test_the_factored_table_and_its_gradients_are_the_cpus(device, prose, forest):
    table = build("best", tokenize_words.fit("bpe-trained", prose, 800).tokens, forest).embedding
    for parameter in table.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    found = []
    for place in "cpu", device:
        rows = table.to(place).table()
        found.append([x.cpu() for x in (rows, *torch.autograd.grad(rows.square().sum(), list(table.parameters())))])
    assert_close(*found, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_with_muon_goes_on_from_a_cpu_to_a_gpu(device, flags, monkeypatch):
    argv = [*flags, *MODERN, "--arm=best"]
    interrupted(monkeypatch, 6, [*argv, "--out=run"])
    resumed = train.main(["--resume", "--out=run", f"--device={device}"])
    assert resumed["bits_per_char"] == pytest.approx(train.main(argv)["bits_per_char"], abs=0.01)
