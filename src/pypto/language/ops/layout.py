"""Rearranging, joining and padding. Any dtype will do."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pypto.error import type_error, value_error
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, as_exprs
from pypto.ir.extents import Size
from pypto.ir.nodes import Index, Shape, Tile
from pypto.language import tiles
from pypto.language.ops.movement import static_extents, valid_extents
from pypto.language.ops.operands import (
    ANY,
    TRUTH,
    Scalar,
    axis_of,
    is_float,
    masked,
    operation,
    replaced,
    scalar_operand,
)
from pypto.language.padding import data_extents, declared
from pypto.language.recording import agree, refuse_shapes
from pypto.language.scalars.integers import SymInt
from pypto.language.scalars.positions import to_int
from pypto.language.tensor.tensor import Tensor, rounded

# The start and the step of each pattern of `gathermask`.
_PATTERNS = {1: (0, 2), 2: (1, 2), 3: (0, 4), 4: (1, 4), 5: (2, 4), 6: (3, 4), 7: (0, 1)}


def _require_sequence(value: object, what: str) -> None:
    if not isinstance(value, list | tuple):
        type_error(f"{what} must be a list or tuple, not {type(value).__name__}")


@operation
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swaps two axes."""
    x = rounded(input)
    first, second = axis_of(dim0, len(x.shape), "dim0"), axis_of(dim1, len(x.shape), "dim1")
    return Tensor.view_of(tiles.transpose(x, first, second), input, x)


@operation
def permute(input_tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """Reorders the axes: axis `i` of the result is axis `dims[i]` of the operand."""
    x = rounded(input_tensor)
    _require_sequence(dims, "dims")
    order = [axis_of(dim, len(x.shape), "each entry of dims") for dim in dims]
    if sorted(order) != list(range(len(x.shape))):
        value_error(f"dims must name each of the {len(x.shape)} axes once, got {list(dims)}")
    return Tensor.view_of(tiles.permute(x, order), input_tensor, x)


@operation
def expand_clone(input: Tensor, shape: Sequence[SymInt], *, valid_shape: Sequence[SymInt] | None = None) -> Tensor:
    """Repeats the axes of extent 1 to reach `shape`. The result is wholly valid unless `valid_shape` is given."""
    x, new = rounded(input), static_extents(shape, "shape")
    if len(new) != len(x.shape) or any(
        have != 1 and not agree(have, want) for have, want in zip(x.shape, new, strict=True)
    ):
        value_error(f"{list(x.shape)} cannot expand to {list(new)}: the rank stays, and only extents of 1 grow")
    tile = tiles.expand(x, new, valid_extents(valid_shape, new) if valid_shape else None)
    return Tensor.of(declared(tile) if valid_shape else tile)


def require_same_but_on(axis: int, shapes: Sequence[Sequence[Size]]) -> None:
    first, *others = (replaced(tuple(shape), axis) for shape in shapes)
    if len(set(map(len, shapes))) > 1 or not all(agree(*pair) for x in others for pair in zip(first, x, strict=True)):
        refuse_shapes(f"the shapes [{', '.join(['{}'] * len(shapes))}] may differ only on axis {axis}", *shapes)


@operation
def concat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along an axis, each taking its static extent. The result is wholly valid."""
    _require_sequence(tensors, "tensors")
    if not tensors:
        value_error("there must be at least one tensor to concatenate")
    pieces = [rounded(each, "each piece") for each in tensors]
    ANY.shared_by(*tensors)
    axis = axis_of(dim, len(pieces[0].shape))
    require_same_but_on(axis, [piece.shape for piece in pieces])
    return Tensor.of(tiles.concat(pieces, axis))


def _framed(x: Tile, shape: Shape, valid: Index, corner: Sequence[int], mode: str, value: Scalar) -> Tensor:
    """Returns the valid part of `x` placed at `corner`, with `value` all around."""
    if mode != "constant":
        value_error(f"the only mode of padding is 'constant', got {mode!r}")
    filler = scalar_operand(value, "value")
    if x.dtype.is_int and is_float(filler):
        value_error(f"the tensor is {x.dtype.label}, so value must be an int, got {filler}")
    index = tuple(at - start for at, start in zip(ir.axes(shape), corner, strict=True))
    placed = tiles.remap(x, shape, valid, index, zero_outside=True)
    is_zero = isinstance(filler, int | float) and filler == 0 and math.copysign(1, filler) > 0
    if x.dtype in TRUTH.dtypes and is_zero:
        return Tensor.of(placed)
    return Tensor.of(masked(placed, [*index, *(end - 1 - at for at, end in zip(index, x.valid, strict=True))], filler))


@operation
def pad(x: Tensor, padding: Sequence[int], mode: str = "constant", value: Scalar = 0) -> Tensor:
    """Adds a border of `value` around the valid part. `padding` is `(left, right, top, bottom, ...)`."""
    tile = rounded(x)
    _require_sequence(padding, "padding")
    widths, rank = [to_int(width, "each entry of padding") for width in padding], len(tile.shape)
    if len(widths) % 2 or len(widths) > 2 * rank or min(widths, default=0) < 0:
        value_error(f"padding must be at most {rank} pairs of widths that are not negative, got {widths}")
    widths += [0] * (2 * rank - len(widths))
    before, after = widths[-2::-2], widths[::-2]
    shape = static_extents([sum(parts) for parts in zip(before, tile.shape, after, strict=True)], "the padded shape")
    valid = tuple(have + (new - old) for have, new, old in zip(tile.valid, shape, tile.shape, strict=True))
    ends = zip(tile.valid, data_extents(tile), shape, tile.shape, strict=True)
    tile = tiles.expand(tile, tile.shape, tuple(have if new == old else end for have, end, new, old in ends))
    return _framed(tile, shape, valid, before, mode, value)


@operation
def fillpad(x: Tensor, mode: str = "constant", value: Scalar = 0) -> Tensor:
    """Sets everything outside the valid part to `value`. The result is wholly valid."""
    tile = rounded(x)
    tile = tiles.expand(tile, tile.shape, data_extents(tile))
    return _framed(tile, tile.shape, as_exprs(tile.shape), [0] * len(tile.shape), mode, value)


def columns(x: Tile, start: Size, step: int, count: Size, valid: Expr) -> Tile:
    """Returns `count` elements of each row, `step` apart."""
    shape = (*x.shape[:-1], count)
    *rows, column = ir.axes(shape)
    return tiles.remap(x, shape, (*x.valid[:-1], valid), (*rows, column * step + start))


def strided(x: Tile, start: int, step: int) -> Tile:
    """Returns `x[..., start::step]`."""
    if x.shape[-1] % step:
        value_error(f"the last extent must be a multiple of {step}, but the shape is {list(x.shape)}")
    return columns(x, start, step, x.shape[-1] // step, x.valid[-1] // step)


def alternated(even: Tile, odd: Tile) -> Tile:
    """Rows of twice the length, which take from each operand in turn."""
    shape, valid = (*even.shape[:-1], 2 * even.shape[-1]), (*even.valid[:-1], even.valid[-1] * 2)
    *rows, column = ir.axes(shape)
    is_even = tiles.apply("eq", tiles.apply("and", tiles.position(column, shape, valid), 1), 0)
    return tiles.apply("where", is_even, *(tiles.remap(x, shape, valid, (*rows, column // 2)) for x in (even, odd)))


@operation
def gathermask(self: Tensor, pattern_mode: int) -> Tensor:
    """Picks from the last axis. Modes 1 and 2 are `0::2` and `1::2`, 3 to 6 are `0::4` to `3::4`, and 7 is all."""
    pattern = _PATTERNS.get(to_int(pattern_mode, "pattern_mode"))
    if pattern is None:
        value_error(f"pattern_mode must be between 1 and {len(_PATTERNS)}, got {pattern_mode}")
    return Tensor.of(strided(rounded(self), *pattern))


def _halves(input: Tensor, other: Tensor) -> tuple[Tile, Tile]:
    a, b = rounded(input), rounded(other)
    ANY.shared_by(input, other)
    if a.shape != b.shape or a.shape[-1] % 2:
        value_error(f"the operands need one shape with an even last extent, got {list(a.shape)} and {list(b.shape)}")
    return a, b


@operation
def interleave(input: Tensor, other: Tensor) -> list[Tensor]:
    """Alternates the elements of two tensors along the last axis, and returns the two halves of that."""
    a, b = _halves(input, other)
    mixed, width = alternated(a, b), a.shape[-1]
    return [Tensor.of(columns(mixed, start, 1, width, a.valid[-1])) for start in (0, width)]


@operation
def deinterleave(input: Tensor, other: Tensor | None = None) -> list[Tensor]:
    """The even and the odd elements along the last axis of `input`, which `other` continues if it is given."""
    if other is None:
        return [Tensor.of(strided(rounded(input), start, 2)) for start in (0, 1)]
    a, b = _halves(input, other)
    joined = tiles.concat([a, b], -1)
    return [Tensor.of(tiles.expand(strided(joined, start, 2), a.shape, a.valid)) for start in (0, 1)]
