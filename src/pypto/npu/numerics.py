"""The operators whose results on `npu` differ from those on the CPU. All take and return host tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from pypto.npu import rng
from pypto.npu.internals import Op
from pypto.runtime.matmul import matmul

Matmul: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""`matmul(a, b)` for contiguous, non-empty CPU tensors `[*batch, M, K]` and `[*batch, K, N]` of one dtype: FP16,
BF16 or INT8. It returns `[*batch, M, N]` in the accumulator's dtype, FP32 or INT32, and the device rounds that."""

aten = torch.ops.aten

_NARROW = (torch.float16, torch.bfloat16, torch.int8)
_WRAPPING = (torch.int8, torch.uint8, torch.int16, torch.int32)
_matmul: Matmul = matmul


def use_matmul(other: Matmul) -> None:
    global _matmul

    def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return other(a.contiguous(), b.contiguous())


def _narrow_matmul(a: torch.Tensor, b: torch.Tensor, rank: int, out: torch.Tensor | None) -> torch.Tensor | None:
    """Returns the matmul that kernels would compute, or None where torch should answer or raise."""
    if a.dtype not in _NARROW or a.dtype != b.dtype or (out is not None and out.dtype != a.dtype):
        return None
    left, right = a.shape, b.shape
    fits = len(left) == len(right) == rank and left[:-2] == right[:-2] and left[-1] == right[-2]
    return _matmul(a, b) if fits and 0 not in left and 0 not in right else None


def _store(value: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return out.resize_(value.shape).copy_(value)


def _mm(rank: int, a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    if (product := _narrow_matmul(a, b, rank, out)) is None:
        return (torch.mm if rank == 2 else torch.bmm)(a, b, out=out)
    return product.type(a.dtype) if out is None else _store(product, out)


def _addmm(
    bias: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes `addmm`, which `linear` calls. The bias is added before the one rounding, as in a kernel."""
    product = _narrow_matmul(a, b, 2, out) if bias.dtype == a.dtype else None
    if product is None:
        return torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=out)
    if alpha != 1:
        product *= alpha
    if beta != 0:
        product.add_(bias, alpha=beta)
    return product.type(a.dtype) if out is None else _store(product, out)


def _attention(*operands: Any, **options: Any) -> torch.Tensor:
    """The CPU's fused attention. As torch's definition does, it computes 16-bit floats in FP32 and rounds once."""
    dtype = operands[0].dtype
    if dtype not in _NARROW[:2] or not dtype == operands[1].dtype == operands[2].dtype:
        return torch.nn.functional.scaled_dot_product_attention(*operands, **options)
    wide: list[Any] = [x.float() if getattr(x, "dtype", None) == dtype else x for x in operands]
    return torch.nn.functional.scaled_dot_product_attention(*wide, **options).to(dtype=dtype)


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


# Torch turns `topk` and the like into an allocation and a call of the overload that takes outputs.
HOST_KERNELS: dict[Op, Callable[..., Any]] = {
    **dict.fromkeys([aten.mm.default, aten.mm.out], functools.partial(_mm, 2)),
    **dict.fromkeys([aten.bmm.default, aten.bmm.out], functools.partial(_mm, 3)),
    **dict.fromkeys([aten.addmm.default, aten.addmm.out], _addmm),
    aten.scaled_dot_product_attention.default: _attention,
    aten.topk.values: _topk,
    aten.uniform_.default: _uniform_,
    getattr(aten.random_, "from"): _random_,
    aten.native_dropout.default: _dropout,
}
