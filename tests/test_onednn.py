"""The products that stand in for torch's own must be the same products."""

import random

import pytest
import torch
from torch.testing import assert_close

from lexicon import hardware, onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def calls(monkeypatch):
    made, product = [], onednn.product
    monkeypatch.setattr(onednn, "product", lambda a, b: made.append(a.shape) or product(a, b))
    return made


def matrix(rows, columns, rng):
    """As it lies in memory, transposed, or with gaps between its rows."""
    layouts = torch.randn(rows, columns), torch.randn(columns, rows).T, torch.randn(2 * rows, columns)[::2]
    return rng.choice(layouts).requires_grad_()


@pytest.mark.parametrize("seed", range(20))
def test_products_and_their_gradients_are_torchs_own(seed, calls):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    m, k, n = (rng.choice([1, 7, 130, 300]) if seed % 2 else rng.randint(110, 300) for _ in range(3))
    a, b, c, bias = matrix(m, k, rng), matrix(k, n, rng), matrix(m, n, rng), torch.randn(n, requires_grad=True)

    def compute():
        found = [a @ b, torch.addmm(bias, a, b), torch.addmm(c, a, b, beta=2, alpha=3), c.clone().addmm_(a, b)]
        found += [c.clone().addmm_(a, b, beta=0), a.double() @ b.double()]
        return [*found, *torch.autograd.grad(sum(x.sin().sum() for x in found), [a, b, c, bias])]

    plain = compute()
    with onednn.products():
        assert_close(compute(), plain, rtol=1e-3, atol=0.05)
    assert bool(calls) == (m * k * n >= onednn.LEAST)


@pytest.mark.parametrize(
    ("name", "avx512", "used"), [("AMD EPYC", 1, True), ("AMD EPYC", 0, False), ("Xeon", 1, False)]
)
def test_they_stand_in_only_where_they_are_faster_and_only_during_a_run(name, avx512, used, calls, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_features", lambda: {"cpu_name": name, "avx512_f": avx512})
    a = torch.ones(128, 128)
    with pytest.raises(KeyError), hardware.start("cpu"):
        raise KeyError((a @ a).sum())
    assert (a @ a).mean() == 128 and len(calls) == used
