"""Our matmul on plain tensors, so that the `npu` device adds in the same order as kernels do."""

from __future__ import annotations

import functools
from typing import Any

import torch

from pypto.ir import aliasing
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT8, DataType
from pypto.ir.expr import as_exprs
from pypto.ir.verifier import ACCUMULATORS
from pypto.runtime import routing
from pypto.runtime.dtypes import dtype_from
from pypto.runtime.kernel import Kernel

_DISJOINT = aliasing.disjoint(3)


def _swapped(axes: tuple[Any, ...]) -> tuple[Any, ...]:
    return *axes[:-2], axes[-1], axes[-2]


@functools.lru_cache(maxsize=256)
def _kernel(dtype: DataType, a_shape: ir.Shape, b_shape: ir.Shape, is_transposed: bool) -> Kernel:
    """Returns the kernel for `a @ b`. If `is_transposed`, the columns of `b` lie one after another."""
    shape, total = (*a_shape[:-1], b_shape[-1]), ACCUMULATORS[dtype]
    stored = _swapped if is_transposed else tuple
    types = {"a": (dtype, a_shape), "b": (dtype, stored(b_shape)), "c": (total, shape)}
    a, b, c = (ir.Buffer(name, kind, as_exprs(size), is_external=True) for name, (kind, size) in types.items())
    left = ir.Load(dtype, a_shape, a.shape, a.ref, ir.axes(a_shape))
    right = ir.Load(dtype, b_shape, as_exprs(b_shape), b.ref, stored(ir.axes(b_shape)))
    matmul = ir.Matmul(total, shape, c.shape, left, right)
    return Kernel(ir.Program("matmul", [a, b, c], [left, right, matmul, ir.Store(c.ref, ir.axes(shape), matmul)]))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns `a @ b` in the accumulator's dtype, for host tensors with equal batch axes."""
    is_transposed = not b.is_contiguous() and b.mT.is_contiguous()  # as a linear layer's weight is, and is not copied
    a, b, dtype = a.contiguous(), b if is_transposed else b.contiguous(), dtype_from(a.dtype)
    c = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.int32 if dtype is INT8 else torch.float32)
    kernel = _kernel(dtype, tuple(a.shape), tuple(b.shape), is_transposed)
    kernel.run(kernel.executable(_DISJOINT, routing.choose()), (a.data_ptr(), b.data_ptr(), c.data_ptr()))
    return c
