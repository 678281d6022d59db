"""Tensors made from scalars."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pypto.error import type_error, value_error
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32, FP64, INT32, DataType
from pypto.language import tiles
from pypto.language.element import Element
from pypto.language.ops.movement import static_extents, valid_extents
from pypto.language.ops.operands import ANY, Scalar, number, operation, require_holdable_sign
from pypto.language.scalar import SymInt, is_symbolic, to_expr
from pypto.language.tensor import Tensor

_LEAST_STEP = 1e-8


@operation
def full(
    size: Sequence[int], fill_value: Scalar, dtype: DataType, *, valid_shape: Sequence[SymInt] | None = None
) -> Tensor:
    """`fill_value` everywhere. It may be a run-time scalar."""
    shape, dtype = static_extents(size, "size"), ANY.check(dtype, "the result")
    valid = valid_extents(valid_shape, shape) if valid_shape else None
    if is_symbolic(fill_value):
        return Tensor.of(tiles.cast(tiles.position(to_expr(fill_value), shape, valid), dtype))
    if isinstance(fill_value, Element) and fill_value.dtype is not dtype:
        type_error(f"fill_value is an Element of {fill_value.dtype.label}, but dtype is {dtype.label}")
    value = number(fill_value, "fill_value")
    require_holdable_sign(value, dtype)
    return Tensor.of(tiles.fill(value, dtype, shape, valid))


def _uniform(value: int, size: Sequence[int | Sequence[int]], dtype: DataType | None) -> Tensor:
    extents = size[0] if len(size) == 1 and isinstance(size[0], list | tuple) else size
    return full(static_extents(extents, "size"), value, FP32 if dtype is None else dtype)


@operation
def zeros(*size: int | Sequence[int], dtype: DataType | None = None) -> Tensor:
    """Zeros, FP32 by default. The extents come one by one, or as one list."""
    return _uniform(0, size, dtype)


@operation
def ones(*size: int | Sequence[int], dtype: DataType | None = None) -> Tensor:
    """Ones, FP32 by default. The extents come one by one, or as one list."""
    return _uniform(1, size, dtype)


@operation
def arange(*args: float) -> Tensor:
    """`arange(end)`, `arange(start, end)` or `arange(start, end, step)`: INT32 if all are ints, else FP32."""
    if not 1 <= len(args) <= 3:
        value_error(f"arange takes (end), (start, end) or (start, end, step), not {len(args)} arguments")
    given = [number(each, "an argument of arange") for each in args]
    start, end, step = (0, *given, 1) if len(given) == 1 else (*given, 1)[:3]
    for each in given:
        if INT32.wrap(each) != each if isinstance(each, int) else not math.isfinite(each):
            value_error(f"the arguments of arange must be finite, and ints must fit INT32, got {each}")
    if abs(step) <= _LEAST_STEP or (end - start) / step <= 0:
        value_error(f"the step {step} does not lead from {start} to {end}, and a tensor cannot be empty")
    shape = static_extents([math.ceil((end - start) / step)], "the result's shape")
    (count,) = ir.axes(shape)
    if all(isinstance(each, int) for each in given):
        return Tensor.of(tiles.cast(tiles.position(count * int(step) + int(start), shape), INT32))
    steps = tiles.apply("mul", tiles.cast(tiles.position(count, shape), FP64), step)
    return Tensor.of(tiles.cast(tiles.apply("add", steps, start), FP32))
