"""Our matmul on plain tensors, so that the `npu` device adds in the same order as kernels do."""

from __future__ import annotations

import functools

import torch

from pypto.ir import aliasing
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT8, DataType
from pypto.ir.expr import as_exprs
from pypto.ir.verifier import ACCUMULATORS
from pypto.runtime import routing
from pypto.runtime.dtypes import dtype_from
from pypto.runtime.kernel import Kernel


@functools.lru_cache(maxsize=256)
def _kernel(dtype: DataType, a_shape: ir.Shape, b_shape: ir.Shape) -> Kernel:
    shape, total = (*a_shape[:-1], b_shape[-1]), ACCUMULATORS[dtype]
    types = {"a": (dtype, a_shape), "b": (dtype, b_shape), "c": (total, shape)}
    a, b, c = (ir.Buffer(name, kind, as_exprs(size), is_external=True) for name, (kind, size) in types.items())
    left, right = (ir.Load(dtype, size, x.shape, x.ref, ir.axes(size)) for x, size in ((a, a_shape), (b, b_shape)))
    matmul = ir.Matmul(total, shape, c.shape, left, right)
    return Kernel(ir.Program("matmul", [a, b, c], [left, right, matmul, ir.Store(c.ref, ir.axes(shape), matmul)]))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns `a @ b` in the accumulator's dtype, for contiguous host tensors with equal batch axes."""
    dtype = dtype_from(a.dtype)
    c = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.int32 if dtype is INT8 else torch.float32)
    kernel = _kernel(dtype, tuple(a.shape), tuple(b.shape))
    kernel.run(kernel.executable(aliasing.disjoint(3), routing.choose()), [x.data_ptr() for x in (a, b, c)])
    return c
