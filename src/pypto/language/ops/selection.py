"""Operations that choose between values, by a condition or by position."""

from __future__ import annotations

from pypto.error import runtime_error, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, FP32, INT64, DataType
from pypto.language import padding, tiles
from pypto.language.ops.binary import maximum, minimum
from pypto.language.ops.movement import static_extents
from pypto.language.ops.operands import (
    BITS,
    FLOAT,
    INT,
    NUMBER,
    DtypeSet,
    Operand,
    is_float,
    masked,
    operation,
    read,
    require_broadcasts_to,
    require_convertible,
    result,
    scalar_operand,
)
from pypto.language.scalars.element import Element
from pypto.language.scalars.integers import SymInt
from pypto.language.scalars.positions import to_expr, to_int
from pypto.language.tensor.tensor import Tensor, rounded
from pypto.language.tiles import apply

_CONDITION = DtypeSet("the type BOOL", frozenset({BOOL}))


@operation
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    """`input` where the BOOL `condition` holds, else `other`. A number takes the dtype of the other choice.

    Two numbers give FP32, and so does a float beside integers or BOOL.
    """
    _CONDITION.of(condition, "the condition")
    dtype = _choice_dtype(input, other)
    mask = rounded(condition)
    given = [rounded(each) if isinstance(each, Tensor) else scalar_operand(each) for each in (input, other)]
    shape, valid = tiles.broadcast_extents([mask, *(each for each in given if isinstance(each, ir.Tile))])
    for each in (input, other):
        if not isinstance(each, Tensor):
            require_convertible(each, dtype, refuses_negative=True)
    choices = (tiles.cast(x, dtype) if isinstance(x, ir.Tile) else tiles.fill(x, dtype, shape, valid) for x in given)
    return Tensor.of(apply("where", *(tiles.expand(each, shape, valid) for each in (mask, *choices))))


def _choice_dtype(*choices: Operand) -> DataType:
    typed = [each.dtype for each in choices if isinstance(each, Tensor | Element)] or [FP32]
    dtype = typed[0]
    if typed[-1] is not dtype:
        type_error(f"the choices are {dtype.label} and {typed[-1].label}. Give them one dtype with pypto.cast")
    has_float = any(is_float(scalar_operand(each)) for each in choices if not isinstance(each, Tensor | Element))
    return FP32 if has_float and dtype in BITS.dtypes else dtype


@operation
def clip(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Raises elements to `min`, then lowers them to `max`. A tensor bound broadcasts to the shape of `input`."""
    NUMBER.of(input)
    for name, bound, limit in (("min", min, maximum), ("max", max, minimum)):
        if isinstance(bound, Tensor):
            require_broadcasts_to(bound.storage.read(), input.storage.read(), name)
        if bound is not None:
            with tiles.ties_to("first"):
                input = limit(input, bound)
    return input


@operation
def prelu(self: Tensor, weight: Tensor) -> Tensor:
    """Multiplies negative elements by the entry of `weight` for their channel, which is axis 1."""
    x, slopes = read(self, FLOAT), read(weight, FLOAT)
    channels = x.shape[1] if len(x.shape) > 1 else 1
    if slopes.shape != (channels,):
        value_error(f"weight must have shape [{channels}] for an input of shape {self.shape}, got {weight.shape}")
    slopes = tiles.remap(slopes, x.shape, x.valid, ir.axes(x.shape)[1:2] or (ex.ZERO,))
    return result(apply("where", apply("gt", x, 0), x, apply("mul", x, slopes)), FLOAT.shared_by(self, weight))


def _triangle(input: Tensor, diagonal: SymInt, side: int) -> Tensor:
    x = rounded(input)
    if len(x.shape) < 2:
        value_error(f"a triangle needs rows and columns, but the shape is {list(x.shape)}")
    *_, row, column = ir.axes(x.shape)
    # Further diagonals select nothing new, and clamping keeps the positions in 32 bits.
    offset = ex.maximum(ex.minimum(to_expr(diagonal, "diagonal"), x.shape[-1]), -x.shape[-2])
    return Tensor.of(padding.padded_like(masked(x, [(column - row - offset) * side], 0), x, adds_zeros=True))


@operation
def triu(input: Tensor, diagonal: SymInt = 0) -> Tensor:
    """Zeroes the elements of the last two axes where `column - row < diagonal`, which may be a run-time scalar."""
    return _triangle(input, diagonal, 1)


@operation
def tril(input: Tensor, diagonal: SymInt = 0) -> Tensor:
    """Zeroes the elements of the last two axes where `column - row > diagonal`, which may be a run-time scalar."""
    return _triangle(input, diagonal, -1)


@operation
def one_hot(input: Tensor, num_classes: int) -> Tensor:
    """A new last axis of INT64 that is 1 at each element's class. A class out of range gives only zeros."""
    x, count = read(input, INT), to_int(num_classes, "num_classes")
    if count < 1:
        runtime_error(f"num_classes must be positive, got {count}. It cannot be inferred from the data")
    shape, valid = static_extents([*x.shape, count], "the result's shape"), (*x.valid, ex.as_expr(count))
    classes = tiles.position(ir.axes(shape)[-1], shape, valid)
    common = INT64 if x.dtype.bytes == INT64.bytes else classes.dtype
    wanted = tiles.remap(tiles.cast(x, common), shape, valid, ir.axes(shape)[:-1])
    return Tensor.of(tiles.cast(apply("eq", wanted, tiles.cast(classes, common)), INT64))
