"""Views, stores and reshapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from pypto.error import type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.nodes import MAX_RANK, Index, Shape
from pypto.language import padding, tiles
from pypto.language.enums import TileOpFormat
from pypto.language.ops.operands import operation
from pypto.language.recording import agree, current, refuse_shapes
from pypto.language.scalars.integers import SymbolicScalar, SymInt
from pypto.language.scalars.positions import to_exprs, to_int, to_size
from pypto.language.tensor.margins import Margins, in_whole_blocks
from pypto.language.tensor.storage import DynamicView, Memory
from pypto.language.tensor.tensor import Tensor, require_tensor, rounded


def static_extents(shape: object, what: str) -> Shape:
    """Checks a shape that the user gave for a tile, and returns it."""
    extents = tuple(to_size(SymbolicScalar.of(extent), f"each entry of {what}") for extent in to_exprs(shape, what))
    static = [size for size in extents if isinstance(size, int)]
    if not 1 <= len(extents) <= MAX_RANK or min(static, default=1) < 1 or math.prod(static) > ir.MAX_EXTENT:
        value_error(f"{what} must have 1 to {MAX_RANK} positive extents that fit in memory, got {list(extents)}")
    return extents


def valid_extents(valid_shape: object, shape: Sequence[ex.Like]) -> Index:
    """Returns a `valid_shape` that the user gave, brought inside `shape`."""

    def inside(*extents: ex.Expr) -> Index:
        return tuple(ex.clamp(extent, limit) for extent, limit in zip(extents, shape, strict=True))

    return inside(*to_exprs(valid_shape, "valid_shape", len(shape), inside))


def viewed_extents(have: Callable[[], Index], shape: Sequence[ex.Like], starts: Index, valid_shape: object) -> Index:
    """Returns a view's valid extents: as given, or up to the source's. `have` is lazy because it records a read."""
    if valid_shape is None or (isinstance(valid_shape, list | tuple) and not valid_shape):
        return tuple(ex.clamp(end - at, size) for end, at, size in zip(have(), starts, shape, strict=True))
    return valid_extents(valid_shape, shape)


def blocked_shape(tensor: Tensor) -> Index:
    """Returns the shape, plus the margin on each axis along which `tensor` reaches the end of an NZ argument."""
    storage = tensor.storage
    base, corner = tensor.contents.origin or (storage, (ex.ZERO,) * len(storage.shape))
    if tensor.format is not TileOpFormat.TILEOP_NZ or not isinstance(base, Memory) or storage.valid() != storage.shape:
        return storage.shape
    ends = zip(corner, storage.shape, base.shape, in_whole_blocks(base.shape, base.dtype), strict=True)
    return tuple(padded - at if at + extent == end else extent for at, extent, end, padded in ends)


def shifted(shape: Shape, offsets: Index) -> Index:
    return tuple(at + offset for at, offset in zip(ir.axes(shape), offsets, strict=True))


@operation
def view(
    input: Tensor,
    shape: Sequence[SymInt] | None = None,
    offsets: Sequence[SymInt] | None = None,
    *,
    valid_shape: Sequence[SymInt] | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    """A snapshot of the box of `shape` at `offsets`, valid as far as `input` goes or as `valid_shape` says.

    With `dtype`, the same bytes read as that type, which scales the last axis.
    """
    source = require_tensor(input, "the input of view").storage
    if dtype is not None or isinstance(shape, DataType):
        return _reinterpret(input, dtype or shape)
    rank = len(source.shape)
    extents = to_exprs(shape, "the shape of a view", rank)
    has_data = ex.minimum(*valid_extents(valid_shape, extents)) if valid_shape else ex.ONE
    starts = to_exprs(offsets, "offsets", rank, lambda *corner: [ex.select(has_data, at, ex.ZERO) for at in corner])
    valid = viewed_extents(source.valid, extents, starts, valid_shape)
    recorder = current()
    is_whole = recorder.sizes.has_whole_axes and recorder.sizes.covers(*extents)
    if is_whole or all(extent.is_const for extent in extents):
        static, starts = static_extents(shape, "the shape of a view"), tuple(map(recorder.resolved, starts))
        valid = tuple(recorder.scalars.bounded(recorder.resolved(extent)) for extent in valid)
        tile = source.load(static, valid, shifted(static, starts))
        if not valid_shape and (blocks := blocked_shape(input)) != source.shape:
            reach = viewed_extents(lambda: blocks, extents, starts, None)
            tile = tiles.remap(tile, static, reach, ir.axes(static), zero_outside=True)
        tile = padding.declared(tile) if valid_shape else tile
        result = Tensor.view_of(tile, input, shifted(static, starts), input.declared.format)
    elif isinstance(source, Memory) and extents == valid == source.shape and set(starts) == {ex.ZERO}:
        result = Tensor()
        result.move(reshape(input, input.shape, inplace=True))  # a whole cache, which is never copied
    else:
        result = Tensor.holding(DynamicView(source.name, source.recorder, source, starts, extents, valid), input.format)
    base, corner = input.contents.origin or (source, (ex.ZERO,) * rank)
    if isinstance(base, Memory):
        result.contents.origin = (
            base,
            tuple(current().scalars.bounded(a + b) for a, b in zip(corner, starts, strict=True)),
        )
    return result


def _reinterpret(input: Tensor, dtype: object) -> Tensor:
    if not isinstance(dtype, DataType):
        type_error(f"the dtype of a view must be a DataType, not {type(dtype).__name__}")
    tile = rounded(input)
    old, new = tile.dtype.bytes, dtype.bytes
    if 4 in (tile.dtype.bits, dtype.bits) and tile.dtype.bits != dtype.bits:
        value_error(f"{tile.dtype.label} cannot be viewed as {dtype.label}: annotate the argument with the 4-bit type")
    if old == new:
        return Tensor.view_of(tiles.bitcast(tile, dtype), input, tile)
    if tile.shape[-1] * old % new:
        value_error(f"a row of {tile.shape[-1]} {tile.dtype.label} is no whole number of {dtype.label}")
    shape = (*tile.shape[:-1], tile.shape[-1] * old // new)
    bytes_as_new = Tensor.of(tile).storage.alias(ex.as_exprs(shape), dtype)
    valid = (*tile.valid[:-1], tile.valid[-1] * old // new)
    return Tensor.view_of(bytes_as_new.load(shape, valid, ir.axes(shape)), input, tile)


def require_storable(value: ir.Tile, dtype: DataType) -> None:
    if value.dtype is not dtype:
        type_error(f"the source is {value.dtype.label} and the destination {dtype.label}. Use pypto.cast")


def _write(src: Tensor, offsets: object, dst: object, mode: ir.StoreMode, parallel: bool = False) -> None:
    target, value = require_tensor(dst, "the destination"), rounded(src, "the source")
    require_storable(value, target.dtype)
    if len(value.shape) != len(target.storage.shape):
        value_error(
            f"the source has shape {list(value.shape)} and the destination {target.shape}: the ranks must agree"
        )
    if mode != "set" and not (value.dtype.is_float or value.dtype.is_int):
        type_error(f"{value.dtype.label} cannot be added")
    corner = to_exprs(offsets, "offsets", len(value.shape))
    value = target.storage.recorder.state(Margins).stored_in(target.storage.shape, value, corner)
    index = shifted(value.shape, corner)
    for store in tiles.stores_made_by(lambda: target.contents.store(index, value, mode)):
        store.promised_parallel = parallel


@operation
def assemble(
    src: Tensor | Sequence[tuple[Tensor, Sequence[SymInt]]],
    offsets: Sequence[SymInt] | Tensor | None = None,
    dst: Tensor | bool | None = None,
    parallel: bool = False,
) -> None:
    """Writes the valid part of `src` into `dst` at `offsets`, clipped to `dst`.

    `assemble([(src, offsets), ...], dst)` writes several, in order. `parallel` promises that they do not overlap.
    """
    if isinstance(src, list | tuple):
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in src):
            type_error("each entry of a list given to assemble must be a pair: (tensor, offsets)")
        for piece, corner in src:
            _write(piece, corner, dst if offsets is None else offsets, "set", bool(parallel) or dst is True)
    else:
        _write(require_tensor(src, "the source"), offsets, dst, "set", bool(parallel))


@operation
def atomic_add(src: Tensor, offsets: Sequence[SymInt], dst: Tensor) -> None:
    """Adds the valid part of `src` to what `dst` holds at `offsets`."""
    _write(src, offsets, dst, "add")


@operation
def reshape(
    input: Tensor, shape: Sequence[SymInt], *, valid_shape: Sequence[SymInt] | None = None, inplace: bool = False
) -> Tensor:
    """The same elements in another shape, wholly valid unless `valid_shape` repacks the valid ones.

    With `inplace`, another name for the same memory, which is wholly valid. Both shapes may then be dynamic.
    """
    source, extents = require_tensor(input, "the input of reshape").storage, to_exprs(shape, "the new shape")
    if inplace:
        if not extents or any(extent.high < 0 for extent in extents):
            value_error(f"an in-place reshape needs every extent spelt out, got {list(extents)}")
        alias = source.alias(tuple(ex.maximum(extent, 0) for extent in extents), source.dtype)
        result = Tensor.holding(alias, input.declared.format)
        result.contents.base = input.contents
        return result
    tile = rounded(input)
    given = [to_size(extent, "each extent of a reshape that is not in place") for extent in shape]
    sizes, count = list(given), math.prod(tile.shape)
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = count // -math.prod(sizes)
    if not sizes or any(size < 1 for size in sizes) or not agree(math.prod(sizes), count):
        message = f"the {current().sizes.hint(count)} elements of shape {{}} cannot be reshaped to {{}}"
        refuse_shapes(message, tile.shape, given)
    new = static_extents(sizes, "the new shape")
    if valid_shape:
        reshaped = padding.declared(tiles.repack(tile, new, valid_extents(valid_shape, new)))
    else:
        reshaped = tiles.reshape(tile, new)
    return Tensor.view_of(reshaped, input, tile, input.declared.format)


@operation
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Inserts an axis of extent 1."""
    tile, axis = rounded(input), to_int(dim, "dim")
    rank = len(tile.shape)
    if not -rank - 1 <= axis <= rank:
        value_error(f"dim must be between {-rank - 1} and {rank}, got {axis}")
    return Tensor.view_of(tiles.insert_axis(tile, axis % (rank + 1)), input, tile, input.declared.format)


@operation
def clone(input: Tensor) -> Tensor:
    """An independent copy, with the same valid shape."""
    return Tensor.of(rounded(input), format=input.declared.format)
