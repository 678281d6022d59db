"""Operations and forms of operations that earlier releases had, made of today's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32, FP64, HALVES, INT32
from pypto.language import ops, tiles
from pypto.language.ops.gathering import LOOKUP, indices_of
from pypto.language.ops.layout import alternated, strided
from pypto.language.ops.operands import Operand, Scalar, inspected_operand, require_held, scalar_operand
from pypto.language.recording import note_extension
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import SymInt, ceildiv
from pypto.language.scalars.kinds import RunTimeNumber
from pypto.language.scalars.positions import to_expr, to_int
from pypto.language.tensor.tensor import Tensor, require_tensor, rounded, widened


def with_alpha(operation: Callable[[Tensor, Operand], Tensor]) -> Callable[..., Tensor]:
    """Extends `add` or `sub` to `a + b * alpha` or `a - b * alpha`, with `b * alpha` rounded to the tensor's dtype."""

    def scaled(input_tensor: Tensor, other: Operand, *, alpha: Scalar = 1) -> Tensor:
        dtype = require_tensor(input_tensor, "the first operand").dtype
        factor: Any = scalar_operand(alpha, "alpha") if dtype.is_float else inspected_operand(alpha, "alpha")
        require_held(alpha, dtype)
        is_known = not isinstance(factor, RunTimeNumber)
        if is_known and factor == 1:
            return operation(input_tensor, other)
        note_extension("retired_form", "`alpha=`")
        if isinstance(other, Tensor):
            factor = int(factor) if is_known and dtype.is_int and float(factor).is_integer() else factor
            product = ops.clone(ops.mul(other, factor))
        else:
            factor = SymbolicFloat.of(factor) if dtype.is_float and not is_known else factor  # which cannot wrap
            product = ops.full([1], factor * scalar_operand(other), dtype)
        if not is_known and dtype in HALVES:  # a factor of 1 rounds nothing
            plain = widened(other) if isinstance(other, Tensor) else scalar_operand(other)
            is_one = tiles.apply("eq", tiles.fill(factor, FP64, (1,)), 1)
            is_one = tiles.expand(is_one, (wide := widened(product)).shape, wide.valid)
            product = Tensor.of(tiles.apply("where", is_one, plain, wide), dtype)
        return operation(input_tensor, product)

    return scaled


def ceil(*args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) != 2:
        return ops.ceil(*args, **kwargs)
    note_extension("retired_form", "`ceil(a, b)` for `ceildiv(a, b)`")
    return ceildiv(*args, **kwargs)


def load(src: Tensor, offsets: Tensor) -> Tensor:
    """Returns the elements of `src`, counted in row-major order, at `offsets`."""
    note_extension("retired_form", "`experimental.load` for `gather`")
    source, places = require_tensor(src, "src").storage, indices_of(offsets)
    return Tensor.of(source.load(places.shape, places.valid, ir.unflatten(LOOKUP, source.shape), [places]))


def _row(tensor: Tensor) -> ir.Tile:
    note_extension("retired_form", "`pypto_impl.topk_*` for `topk(x, k)`")
    if require_tensor(tensor, "the row").dtype is not FP32 or tensor.dim != 2:
        value_error(f"expected FP32 rows, [1, n], got {tensor.dtype.label}{tensor.shape}")
    return rounded(tensor)


def topk_sort(x: Tensor, block: SymInt) -> tuple[Tensor, Tensor]:
    """Returns `value, index` pairs by descending value, and a scratch row. Element `i` has index `block * n + i`."""
    row = _row(x)
    first = to_expr(block, "block") * row.shape[1]
    indices = tiles.cast(tiles.position(first + ir.axes(row.shape)[1], row.shape, row.valid), FP32)
    packed = ops.mrgsort(Tensor.of(alternated(row, indices)), 1)
    return packed, ops.zeros(packed.shape)


def topk_merge(packed: Tensor, run: int) -> Tensor:
    """Merges the sorted runs of `run` pairs into one descending row."""
    _row(packed)
    return ops.mrgsort(packed, run)


def topk_extract(packed: Tensor, k: int, is_index: bool = False) -> Tensor:
    """Returns the first `k` values of a packed row, or their INT32 indices."""
    half, count = strided(_row(packed), int(bool(is_index)), 2), to_int(k, "k")
    if not 1 <= count <= half.shape[1]:
        value_error(f"k must be between 1 and the {half.shape[1]} pairs of the row, got {count}")
    shape = half.shape[0], count
    first = tiles.remap(half, shape, (half.valid[0], ex.minimum(half.valid[1], count)), ir.axes(shape))
    return Tensor.of(tiles.cast(first, INT32) if is_index else first)
