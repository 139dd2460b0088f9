"""These run only where there is a GPU."""

import pytest
import torch

import evaluate
import sample
import train

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")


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
@pytest.mark.parametrize("arm", ["free", "affine", "deriv-rot", "best"])
def test_a_gpu_run_scores_like_a_cpu_run_and_loads_on_either(flags, arm, more, capsys):
    on_cpu = train.main([*flags, f"--arm={arm}"])["bits_per_char"]
    on_gpu = train.main([*flags, f"--arm={arm}", *more.split(), "--out=run"])["bits_per_char"]
    assert on_gpu == pytest.approx(on_cpu, abs=0.01)
    evaluate.main(["run", "--device=cpu"])
    assert float(capsys.readouterr().out.split()[-3]) == pytest.approx(on_gpu, abs=2e-4)
    sample.main(["run", "--prompt=The", "--tokens=5"])
    assert capsys.readouterr().out.startswith("The")
