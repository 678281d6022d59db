"""Tensors made from scalars."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pypto.error import not_static_type, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32, FP64, INT32, DataType
from pypto.ir.expr import ONE
from pypto.ir.extents import Size
from pypto.language import checks, tiles
from pypto.language.ops.movement import static_extents, valid_extents
from pypto.language.ops.operands import (
    ANY,
    Scalar,
    is_run_time,
    number,
    operation,
    require_convertible,
    scalar_operand,
)
from pypto.language.recording import current
from pypto.language.scalars.element import Element
from pypto.language.scalars.integers import SymbolicScalar, SymInt, is_scalar, is_symbolic
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.tensor import Tensor

_LEAST_STEP = 1e-8


@operation
def full(
    size: Sequence[SymInt], fill_value: Scalar, dtype: DataType, *, valid_shape: Sequence[SymInt] | None = None
) -> Tensor:
    """`fill_value` everywhere. It may be a run-time scalar."""
    shape, dtype = static_extents(size, "size"), ANY.check(dtype, "the result")
    valid = valid_extents(valid_shape, shape) if valid_shape else None
    if isinstance(fill_value, SymbolicScalar) and not fill_value.is_concrete():  # Ascend takes this too
        return Tensor.of(tiles.fill(fill_value if dtype.is_int else fill_value.as_fill_value(), dtype, shape, valid))
    if isinstance(fill_value, Element) and fill_value.dtype is not dtype:
        type_error(f"fill_value is an Element of {fill_value.dtype.label}, but dtype is {dtype.label}")
    value = scalar_operand(fill_value, "fill_value")
    require_convertible(fill_value, dtype, refuses_negative=True)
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


def _run_time_range(args: Sequence[Scalar]) -> ir.Tile | None:
    """Returns an arange over run-time integers, or None if there are none or its length is not a constant."""
    given = [x if is_symbolic(x) else scalar_operand(x, "an argument of arange") for x in args]
    if not all(map(is_scalar, given)) or all(isinstance(each, int) for each in given):
        return None
    start, end, step = (*[ex.ZERO] * (len(given) == 1), *map(to_expr, given), ONE)[:3]
    span = current().scalars.intermediates.cancelled(end - start)
    count: Size
    if step.is_const:
        length = current().tile_extent(ex.maximum(span * (1 if step.const > 0 else -1), 0)) or 0
        count = -(-length // abs(step.const)) if step.const else 0
    else:
        atom, weight = step.terms[0]
        count = dict(span.terms).get(atom, 0) // weight
        count = count if step * count == span else 0
    if count < 1:
        return None
    shape = static_extents([count], "the result's shape")
    low, high = ex.as_exprs(INT32.int_range)
    fits = ex.minimum(*(ex.at_most(a, b) for x in (start, end, step) for a, b in ((low, x), (x, high))))
    checks.require(fits, OverflowError, "the arguments of arange must fit INT32")
    return tiles.cast(tiles.position(ir.axes(shape)[0] * step + start, shape), INT32)


@operation
def arange(*args: Scalar) -> Tensor:
    """`arange(end)`, `arange(start, end)` or `arange(start, end, step)`: INT32 if all are ints, else FP32.

    They may be run-time integers if the count is known while compiling, as in `arange(i, i + 64)`.
    """
    if not 1 <= len(args) <= 3:
        value_error(f"arange takes (end), (start, end) or (start, end, step), not {len(args)} arguments")
    if counted := _run_time_range(args):
        return Tensor.of(counted)
    if any(map(is_run_time, args)):
        not_static_type(
            "the length of an arange must be known while compiling. Compute with one of fixed length, as in "
            "`start + step * pypto.arange(64)`"
        )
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
