"""The operators whose results on `npu` differ from those on the CPU. All take and return host tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from pypto.npu import rng
from pypto.npu.internals import Op

Matmul: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""`matmul(a, b)` for contiguous, non-empty CPU tensors `[*batch, M, K]` and `[*batch, K, N]` of one dtype: FP16,
BF16 or INT8. It returns `[*batch, M, N]` in the accumulator's dtype, FP32 or INT32, and the device rounds that."""

aten = torch.ops.aten

_NARROW = (torch.float16, torch.bfloat16, torch.int8)
_WRAPPING = (torch.int8, torch.uint8, torch.int16, torch.int32)
_matmul: Matmul | None = None


def use_matmul(matmul: Matmul | None) -> None:
    global _matmul
    _matmul = matmul


def _narrow_matmul(a: torch.Tensor, b: torch.Tensor, rank: int, out: torch.Tensor) -> torch.Tensor | None:
    """Returns the matmul that kernels would compute, or None where torch should answer or raise."""
    ours = a.dtype in _NARROW and a.dtype == b.dtype == out.dtype and a.numel() > 0 and b.numel() > 0
    fits = a.dim() == b.dim() == rank and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    return _matmul(a.contiguous(), b.contiguous()) if _matmul and ours and fits else None


def _store(value: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return out.resize_(value.shape).copy_(value)


def _mm(rank: int, a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    product = _narrow_matmul(a, b, rank, out)
    return (torch.mm if rank == 2 else torch.bmm)(a, b, out=out) if product is None else _store(product, out)


def _addmm(
    bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: Any = 1, alpha: Any = 1, out: torch.Tensor
) -> torch.Tensor:
    """Computes `addmm`, which `linear` calls. The bias is added before the one rounding, as in a kernel."""
    product = _narrow_matmul(a, b, 2, out) if bias.dtype == a.dtype else None
    if product is None:
        return torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=out)
    product = product * alpha
    return _store(product if beta == 0 else product.add_(bias, alpha=beta), out)


def _topk(
    x: torch.Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    values: torch.Tensor,
    indices: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk`, always sorted, with ties in index order."""
    ranked, order = x.sort(dim=dim, descending=largest, stable=True)
    if x.dim() > 0:
        ranked, order = ranked.narrow(dim, 0, k), order.narrow(dim, 0, k)
    return _store(ranked, values), _store(order, indices)


def _uniform_(x: torch.Tensor, low: float = 0.0, high: float = 1.0, *, generator: torch.Generator) -> torch.Tensor:
    if x.dtype == torch.float16 and (low, high) == (0, 1):
        # Ten random bits, so that the sum of two draws is exact.
        return x.random_(1024, generator=generator).div_(1024)
    if x.is_floating_point() or x.is_complex():
        return x.uniform_(low, high, generator=generator)
    # Programs allocate integer outputs with `rand`.
    return x.copy_(torch.empty_like(x, dtype=torch.float32).uniform_(low, high, generator=generator))


def _random_(x: torch.Tensor, low: int, high: int | None, *, generator: torch.Generator) -> torch.Tensor:
    """Fills `x` for `randint`. Values that an integer dtype cannot hold wrap, where the CPU refuses the range."""
    if x.dtype in _WRAPPING and high is not None:
        limits = torch.iinfo(x.dtype)
        if low < limits.min or high - 1 > limits.max:
            return x.copy_(torch.empty_like(x, dtype=torch.int64).random_(low, high, generator=generator))
    return x.random_(low, high, generator=generator)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Dropout with the device's generator. The CPU's kernel takes none, and would draw from the CPU's."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=rng.generator)
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


# Torch turns `mm`, `topk` and the like into an allocation and a call of the overload that takes outputs.
HOST_KERNELS: dict[Op, Callable[..., Any]] = {
    aten.mm.out: functools.partial(_mm, 2),
    aten.bmm.out: functools.partial(_mm, 3),
    aten.addmm.out: _addmm,
    aten.topk.values: _topk,
    aten.uniform_.default: _uniform_,
    getattr(aten.random_, "from"): _random_,
    aten.native_dropout.default: _dropout,
}
