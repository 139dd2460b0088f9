"""Products in fp32 through oneDNN. torch gives them to MKL, which is half as fast on AMD's CPUs with AVX-512."""

from collections.abc import Iterator
from contextlib import contextmanager
from warnings import catch_warnings

import torch
from torch import Tensor

LEAST = 2**20  # multiplications in a product that repays oneDNN's setup


def is_worth_it(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype == torch.float32 and a.dim() == b.dim() == 2 and a.numel() * b.shape[1] >= LEAST


def product(a: Tensor, b: Tensor) -> Tensor:
    if a.stride(0) == 1 and a.shape[1] > b.shape[1]:  # oneDNN would copy `a`, and the result is less to copy
        return torch.ops.mkldnn._linear_pointwise(b.T, a, None, "none", [], "").T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


def mm(a: Tensor, b: Tensor) -> Tensor:
    return product(a, b) if is_worth_it(a, b) else torch.mm(a, b, out=a.new_empty(0))  # `out` reaches torch's own


def addmm(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if is_worth_it(a, b) and beta == alpha == 1:
        return product(a, b).add_(c)
    return torch.addmm(c, a, b, beta=beta, alpha=alpha, out=a.new_empty(0))


def addmm_(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if is_worth_it(a, b) and beta == alpha == 1:
        return c.add_(product(a, b))
    return torch.addmm(c, a, b, beta=beta, alpha=alpha, out=c)


@contextmanager
def products() -> Iterator[None]:
    """Within the block these stand in for torch's CPU kernels. That is below autograd, so gradients use them too."""
    kernels = torch.library.Library("aten", "IMPL")
    with catch_warnings(action="ignore"):  # torch warns when a kernel is replaced
        for kernel in mm, addmm, addmm_:
            kernels.impl(kernel.__name__, kernel, "CPU", allow_override=True)
    try:
        yield
    finally:
        kernels._destroy()
