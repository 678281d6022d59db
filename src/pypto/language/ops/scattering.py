"""Writes through index tensors, and the other updates in place.

An update in place *stores*: it touches only the addressed elements, of a target that may be huge or of dynamic shape.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from pypto.error import type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BF16, FP16, FP32, FP64, INT32, INT64
from pypto.ir.expr import Expr
from pypto.ir.extents import nominal, size_of
from pypto.ir.nodes import StoreMode, Tile
from pypto.language import tiles
from pypto.language.ops.gathering import LOOKUP, indices_of, require_within, spread
from pypto.language.ops.operands import (
    ANY,
    FLOAT,
    NUMBER,
    DtypeSet,
    Operand,
    Scalar,
    axis_of,
    constant,
    in_range_of,
    masked,
    operation,
    read,
    replaced,
    require_broadcasts_to,
    require_of,
    result,
    scalar_operand,
)
from pypto.language.recording import agree
from pypto.language.scalars.positions import to_int
from pypto.language.tensor.tensor import Tensor, require_tensor, rounded

_WIDE_INDEX = DtypeSet("the type INT32 or INT64", frozenset({INT32, INT64}))
_REDUCTIONS: dict[str | None, StoreMode] = {None: "set", "add": "add", "multiply": "mul"}
_LARGEST = {FP16: 65504.0, BF16: 2.0**128 - 2.0**120, FP32: 2.0**128 - 2.0**104, FP64: sys.float_info.max}


class Scatter(NamedTuple):
    """Each of `values` goes where it stands itself, but along `axis` to its place. `places` broadcasts to `values`."""

    axis: int
    places: Tile
    values: Tile
    mode: StoreMode

    @property
    def destination(self) -> ir.Index:
        return replaced(ir.axes(self.values.shape), self.axis, LOOKUP)

    def store_in(self, target: Tensor) -> None:
        target.contents.store(self.destination, self.values, self.mode, [self.places])

    def applied_to(self, tile: Tile) -> Tile:
        """Returns a copy of `tile`, updated in the dtype of `values`."""
        copy = Tensor.of(tiles.cast(tile, self.values.dtype))
        self.store_in(copy)
        return tiles.cast(copy.storage.load(tile.shape, tile.valid, ir.axes(tile.shape)), tile.dtype)

    def update(self, target: Tensor) -> Tensor:
        """Updates `target` as moving `applied_to` into it would, but at the cost of the elements that are written."""
        storage, comparisons = target.storage, self.values.elements * nominal(self.values.shape[self.axis])
        is_wider = self.values.dtype is not storage.dtype
        is_dearer = is_wider and storage.is_tile and comparisons > nominal(ex.product(storage.shape))
        if is_dearer or not target.contents.is_stored_where_moved:
            target.move(Tensor.of(self.applied_to(rounded(target))))
        else:
            (self._combined_with(target) if is_wider else self)._sparing_padding(target).store_in(target)
        return target

    def _combined_with(self, target: Tensor) -> Scatter:
        """Returns a scatter that sets the final values, rounded once. Those for one place are combined at the first."""
        axis, values = self.axis, self.values
        places = tiles.expand(self.places, values.shape, values.valid)
        same = tiles.apply("eq", tiles.insert_axis(places, axis + 1), tiles.insert_axis(places, axis))
        others = tiles.position(ir.axes(same.shape)[axis + 1], same.shape, same.valid)
        first = tiles.reduce("min", tiles.apply("where", same, others, values.shape[axis] - 1), axis + 1)
        first = tiles.drop_axis(first, axis + 1)
        old = target.storage.load(values.shape, values.valid, self.destination, [places])
        totals = self._replace(places=first).applied_to(old)
        return self._replace(
            values=tiles.remap(totals, values.shape, values.valid, self.destination, [first]), mode="set"
        )

    def _sparing_padding(self, target: Tensor) -> Scatter:
        """Returns this scatter, with zeros for the values that fall outside the valid part of `target`."""
        values, valid = self.values, target.storage.valid()
        if valid == target.storage.shape:
            return self
        places = tiles.cast(tiles.expand(self.places, values.shape, values.valid), INT64)
        end = tiles.cast(tiles.position(valid[self.axis], values.shape, values.valid), INT64)
        bounds = replaced(tuple(x - 1 - at for x, at in zip(valid, ir.axes(values.shape), strict=True)), self.axis)
        is_inside = masked(tiles.apply("lt", places, end), bounds, 0)
        return self._replace(values=tiles.apply("where", is_inside, values, 0))


def _source(input: Tensor, source: Tensor, kind: DtypeSet, expected: Sequence[ex.Like], what: str) -> Tile:
    """Returns the values to write. Run-time extents in `expected` go unchecked: stores are clipped."""
    tile, extents = rounded(source, what), ex.as_exprs(expected)
    kind.shared_by(input, source)
    if len(extents) != len(tile.shape) or any(
        (want.is_const or not isinstance(have, int)) and not agree(size_of(want), have)
        for want, have in zip(extents, tile.shape, strict=True)
    ):
        value_error(f"{what} must have shape {list(extents)} to match the input and the index, not {list(tile.shape)}")
    return tile


def _narrowed(tile: Tile, axis: int, *limits: Expr) -> Tile:
    """Returns `tile`, valid on one axis only as far as its indices are."""
    return tiles.expand(tile, tile.shape, replaced(tile.valid, axis, ex.minimum(tile.valid[axis], *limits)))


def _scatter(input: Tensor, dim: int, index: Tensor, src: Operand, reduce: str | None) -> Scatter:
    if not isinstance(reduce, str | None) or reduce not in _REDUCTIONS:
        value_error(f"reduce must be None, 'add' or 'multiply', got {reduce!r}")
    _WIDE_INDEX.of(index, "the index")
    shape, places = require_tensor(input, "the operand").storage.shape, rounded(index)
    dtype, axis = (NUMBER if reduce else ANY).shared_by(input, src), axis_of(dim, len(shape))
    require_within(places.shape, shape, "the input", axis)
    if isinstance(src, Tensor):
        source = rounded(src)
        require_within(places.shape, source.shape, "src")
        valid = tuple(map(ex.minimum, places.valid, source.valid))
        values = tiles.remap(source, places.shape, valid, ir.axes(places.shape))
    else:
        values = tiles.fill(scalar_operand(src, "src"), dtype, places.shape, places.valid)
    return Scatter(
        axis, places, tiles.cast(values, tiles.arithmetic_dtype(dtype) if reduce else dtype), _REDUCTIONS[reduce]
    )


@operation
def scatter(input: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
    """A copy of `input` with each element of `src` written where `gather` would read it.

    With `reduce='add'` or `'multiply'`, elements are combined with what is there, in the row-major order of `index`.
    """
    return Tensor.of(_scatter(input, dim, index, src, reduce).applied_to(rounded(input)))


@operation
def scatter_(input: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
    """`scatter` in place. Stores, and returns `input`."""
    return _scatter(input, dim, index, src, reduce).update(input)


def _scaled(values: Tile, alpha: Scalar) -> Tile:
    dtype, factor = values.dtype, scalar_operand(alpha, "alpha")
    test = in_range_of(dtype) if dtype.is_int else lambda x: abs(x * 1.0) <= _LARGEST[dtype]
    require_of(alpha, test, f"alpha must be within the range of {dtype.label}")
    if isinstance(factor, int | float) and factor == 1:
        return values
    wide = tiles.cast(values, tiles.arithmetic_dtype(dtype))
    return tiles.cast(tiles.apply("mul", wide, constant(factor, dtype, wide)), dtype)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Scalar) -> Scatter:
    shape, places = require_tensor(input, "the input").storage.shape, indices_of(index, rank=1)
    axis = axis_of(dim, len(shape))
    values = _source(input, source, NUMBER, replaced(shape, axis, ex.as_expr(places.shape[0])), "source")
    values = _scaled(_narrowed(values, axis, *places.valid), alpha)
    return Scatter(axis, spread(places, len(shape) - 1 - axis), values, "add")


@operation
def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    """Adds `alpha` times slice `i` of `source` along `dim` to slice `index[i]` of `input`. Stores, and returns it."""
    _index_add(input, dim, index, source, alpha).store_in(input)
    return input


@operation
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    """The same as `index_add_`: it too changes `input`."""
    return index_add_(input, dim, index, source, alpha=alpha)


@operation
def index_add_ub(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    """`index_add_` on a copy of `input`."""
    return Tensor.of(_index_add(input, dim, index, source, alpha).applied_to(rounded(input)))


@operation
def index_add__ub(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    """`index_add_ub` in place. Stores, and returns `input`."""
    return _index_add(input, dim, index, source, alpha).update(input)


@operation
def index_put_(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> None:
    """Stores `values[i]` at `input[indices[0][i], indices[1][i], ...]`, or adds it with `accumulate`."""
    shape = require_tensor(input, "the input").storage.shape
    if not isinstance(indices, list | tuple):
        type_error(f"indices must be a tuple of tensors, not {type(indices).__name__}")
    places = [indices_of(index, rank=1) for index in indices]
    if not 1 <= len(places) <= len(shape) or len({each.shape for each in places}) > 1:
        value_error(f"indices must be 1 to {len(shape)} tensors of one length, got {[each.shape for each in indices]}")
    tile = _source(input, values, NUMBER if accumulate else ANY, (*places[0].shape, *shape[len(places) :]), "values")
    tile = _narrowed(tile, 0, *(each.valid[0] for each in places))
    target = (*(ir.lookup(position).expr for position in range(len(places))), *ir.axes(tile.shape)[1:])
    input.contents.store(
        target, tile, "add" if accumulate else "set", [spread(each, len(tile.shape) - 1) for each in places]
    )


@operation
def scatter_update(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Stores rows in a paged cache, and returns the cache. `index[b, s]` holds flat row numbers; negative ones skip.

    A cache `[rows, d]` takes `src[b * s, d]`, and a cache `[blocks, size, 1, d]` takes `src[b, s, 1, d]`. `dim` is -2.
    """
    shape = require_tensor(input, "the cache").storage.shape
    if to_int(dim, "dim") != -2 or len(shape) not in (2, 4):
        value_error(f"scatter_update needs dim=-2 and a cache of 2 or 4 axes, got dim={dim} and shape {input.shape}")
    rows = indices_of(index, rank=2)
    if len(shape) == 4:
        values = _source(input, src, ANY, (*rows.shape, *shape[2:]), "src")
        values = _narrowed(_narrowed(values, 0, rows.valid[0]), 1, rows.valid[1])
        # Division truncates, so a negative row leaves the block or the offset negative, and is dropped.
        target = (LOOKUP // shape[1], LOOKUP % shape[1], *ir.axes(values.shape)[2:])
    else:
        flat = _source(input, src, ANY, (math.prod(rows.shape), shape[1]), "src")
        nested, token = (*rows.shape, flat.shape[1]), ir.flatten(ir.axes(rows.shape), rows.shape)
        values = tiles.remap(flat, nested, (*rows.valid, flat.valid[1]), (token, ir.axes(nested)[2]))
        rows = masked(rows if rows.dtype.is_signed else tiles.cast(rows, INT64), [flat.valid[0] - 1 - token], -1)
        target = (LOOKUP, ir.axes(nested)[2])
    lookups = [spread(rows, len(values.shape) - 2)]
    for store in tiles.stores_made_by(lambda: input.contents.store(target, values, "set", lookups)):
        store.skips_negative = True
    return input


@operation
def axpy_(y: Tensor, x: Tensor, alpha: Scalar = 1.0) -> Tensor:
    """Moves `y + alpha * x` into `y`, and returns `y`. `x` broadcasts to `y`, and may be FP16 beside an FP32 `y`."""
    base, step = read(y, FLOAT), read(x, FLOAT)
    dtype = FP32 if (y.dtype, x.dtype) == (FP32, FP16) else FLOAT.shared_by(y, x)
    require_broadcasts_to(step, base, "x")
    y.move(result(tiles.apply("add", base, tiles.apply("mul", step, scalar_operand(alpha, "alpha"))), dtype))
    return y
