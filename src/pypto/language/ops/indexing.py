"""`t[key]` and `t[key] = value`. What PyPTO gives a meaning has that meaning, and the rest has PyTorch's."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeGuard

from pypto.error import FeError, not_static, not_static_type, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ONE, ZERO, Expr, as_exprs
from pypto.ir.extents import Size, nominal_count
from pypto.ir.nodes import Tile
from pypto.language import checks, ops, padding, tiles
from pypto.language.ops.elements import element, set_element
from pypto.language.ops.movement import require_storable, shifted, static_extents
from pypto.language.ops.subscripts import (
    Part,
    Pick,
    Selection,
    Walk,
    fitted_length,
    from_front,
    is_box,
    may_count_back,
    parts_of,
    slice_bound,
    sliced,
    with_axes,
)
from pypto.language.recording import agree, current, note_extension, refuse_shapes
from pypto.language.scalars import floats
from pypto.language.scalars.integers import SymbolicScalar, is_ambiguous, is_scalar
from pypto.language.scalars.positions import element_at, to_expr
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.storage import tile_shape
from pypto.language.tensor.tensor import Tensor, empty_tensor, ndim, require_tensor, rounded, zero_dim_of
from pypto.language.tensor.variable import Variable
from pypto.language.tensor.views import SharedView

_CHUNK = 4096  # elements that one store fills, where a value is broadcast along a dynamic axis


class Span(NamedTuple):
    start: Expr
    length: Expr
    is_scalar: bool
    inside: Expr | None = None  # how much of the length is data, if a bound counts from the end


def _is_all_colons(tensor: Tensor, key: object) -> bool:
    """Returns whether the key is `[:]`, `[:, :]` or their like."""
    parts = key if isinstance(key, tuple) else (key,)
    bare = all(isinstance(x, slice) and x.start is None and x.stop is None and x.step is None for x in parts)
    return bare and (len(parts) == 1 or tensor.is_empty() or len(parts) <= tensor.dim)


def _is_along_axis(key: object) -> TypeGuard[slice]:
    """Returns whether the key is PyPTO's `t[dim:index]`."""
    return isinstance(key, slice) and is_scalar(key.start) and isinstance(key.stop, Tensor)


def _ends_for(parts: Sequence[Part], tensor: Tensor) -> ir.Index:
    """Returns, for each axis, the end from which a negative position in this key counts."""
    if not any(map(may_count_back, parts)):
        return tensor.storage.shape
    counted = [axis for part, axis in with_axes(parts) if may_count_back(part) and not isinstance(part, Tile | Pick)]
    tile = _held_tile(tensor) if counted else None
    ends = padding.unbroken(tile, counted).valid if tile else data_ends(tensor)
    if any(ends[axis] != tensor.storage.shape[axis] for axis in counted):
        note_extension("negative_position")
    return ends


def _held_tile(tensor: Tensor) -> Tile | None:
    """Returns the value of a tensor that may have padding among its valid elements."""
    storage = tensor.storage
    if isinstance(storage, Variable):
        return storage.peek(is_use=False)
    return storage.read() if isinstance(storage, SharedView) else None


def data_ends(tensor: Tensor) -> ir.Index:
    """Returns how far `tensor` holds data along each axis."""
    return padding.data_extents(tile) if (tile := _held_tile(tensor)) else tensor.storage.valid()


def require_whole(tensor: Tensor, axis: int, remedy: str) -> None:
    """Makes the call raise unless all of a static axis, which is about to be cut into pieces, holds data."""
    extent, end = tensor.storage.shape[axis], data_ends(tensor)[axis]
    message = "the pieces depend on the length of this axis, and the tile holds ", end, f" of its {extent} elements. "
    checks.require(ex.is_zero(end - extent), RuntimeError, *message, remedy)


def _span(part: Part, extent: Expr, end: Expr) -> Span:
    """Returns the span of an int or a slice. Its length goes by `extent`, and negative positions by `end`."""
    if not isinstance(part, slice):
        return Span(from_front(part, end), ONE, True)
    first, last = (slice_bound(x, at, extent, extent.is_const) for x, at in ((part.start, ZERO), (part.stop, extent)))
    length = current().scalars.intermediates.cancelled(last - first)
    if not length.is_const and current().sizes.covers(first, last, extent):  # never a tile in PyPTO, so it is Python's
        start, walk = sliced(part, 0, extent, extent, end)
        return Span(start, walk.length, False, walk.inside if end != extent else None)
    if not may_count_back(part):
        return Span(first, length, False)
    if type(part.start) is int and extent.high < -part.start:
        note_extension("start_before_axis")
    start, stop = (slice_bound(x, at, end, True) for x, at in ((part.start, ZERO), (part.stop, end)))
    return Span(start, length, False, fitted_length(ex.minimum(stop, end) - start, length))


def _tile_length(tensor: Tensor, axis: int | None, length: Expr) -> Size:
    if (size := current().tile_extent(length)) is None:
        not_static(
            f"the slice on axis {axis} of `{tensor.name}` has the run-time length `{length}`, and a tile needs a "
            "static one. Take `t[i : i + 64]` in `for i in pypto.loop(0, n, 64)`: it may overhang the end. Or take "
            "the most that there can be, as in `pypto.view(t, [most, width], [0, 0], valid_shape=[n, width])`",
            length.vars,
        )
    return max(size, 0) if isinstance(size, int) else size


def read(tensor: Tensor, key: object) -> Tensor | SymbolicScalar | floats.SymbolicFloat:
    """`tensor[key]`."""
    if _is_along_axis(key):
        return ops.gather(tensor, key.start, key.stop)
    if _is_all_colons(tensor, key):
        return tensor
    if not ndim(tensor) and all(x is None or x is ... for x in (key if isinstance(key, tuple) else (key,))):
        return _read_zero_dim(tensor, parts_of(key, ()))
    shape = tensor.storage.shape
    parts = parts_of(key, shape)
    ends = _ends_for(parts, tensor)
    if not is_box(parts):
        return _read_selection(tensor, Selection(parts, shape, tensor.storage.valid(), ends))
    if tensor.dtype in tiles.WHOLE_NUMBERS and all(map(is_scalar, parts)) and any(map(is_ambiguous, parts)):
        return element_at(parts, ends, tensor.storage.element)
    spans = list(map(_span, parts, shape, ends))
    if all(span.is_scalar for span in spans):
        return element(tensor, tuple(span.start for span in spans))
    lengths = [_tile_length(tensor, axis, span.length) for axis, span in enumerate(spans)]
    kept = [length for length, span in zip(lengths, spans, strict=True) if not span.is_scalar]
    if 0 in kept:
        return _nothing(tensor, kept)
    box = ops.view(tensor, lengths, [SymbolicScalar.of(span.start) for span in spans])
    if any(span.inside for span in spans):
        tile = rounded(box)
        limits = (ex.minimum(have, span.inside or have) for have, span in zip(tile.valid, spans, strict=True))
        valid = tuple(map(current().resolved, limits))
        box = box if valid == tile.valid else Tensor.view_of(tiles.expand(tile, tile.shape, valid), box, tile)
    return box if len(kept) == len(spans) else ops.reshape(box, kept)


def _nothing(tensor: Tensor, sizes: Sequence[Size]) -> Tensor:
    note_extension("empty_slice")
    return empty_tensor(sizes, tensor.dtype)


def _read_zero_dim(tensor: Tensor, new_axes: Sequence[Part]) -> Tensor:
    return _shared(ops.reshape(tensor, [1] * len(new_axes))) if new_axes else tensor


def _shared(view: Tensor) -> Tensor:
    """Makes a view share memory with its base, as the result of a key that only PyTorch has does."""
    if link := view.contents.sharing.link:
        link.is_shared = True
    return view


def _read_selection(tensor: Tensor, selection: Selection) -> Tensor:
    if selection.mask:
        type_error(
            "how many elements a mask selects depends on data, and a tensor's shape cannot. Keep the shape, as in "
            "`pypto.where(mask, t, 0.0)`, or `t[:] = pypto.where(mask, new, t)` for an update"
        )
    lengths = [_tile_length(tensor, walk.axis, walk.length) for walk in selection.walks]
    if 0 in lengths:
        return _nothing(tensor, lengths)
    shape = static_extents(lengths, "the shape of the selection")
    valid = tuple(current().resolved(walk.inside) for walk in selection.walks)
    tile = tensor.storage.load(shape, valid, index := selection.index(ir.axes(shape)), selection.lookups)
    result = Tensor.of(tile) if selection.lookups else Tensor.view_of(tile, tensor, index)
    result.declared.zero_dim = ZeroDim.IN_METHODS_TOO if selection.is_zero_dim else ZeroDim.NO
    return _shared(result)


def length(tensor: Tensor) -> Any:
    """Returns `len(tensor)`, which is a SymbolicScalar for a dynamic axis."""
    note_extension("length")
    return tensor.shape[0] if tensor.shape else type_error("a Tensor that has no shape yet has no length")


def rows(tensor: Tensor) -> Iterator[Any]:
    """Returns `iter(tensor)`. Like any loop of Python's, one over these is unrolled."""
    count = tensor.shape[0] if tensor.shape else None
    if not isinstance(count, int):
        not_static_type(
            f"`{tensor.name}` cannot be iterated over, since its length is not known while compiling. "
            "Take `t[i]` in `for i in pypto.loop(t.shape[0])`"
        )
    note_extension("iteration")
    if count > 1:
        require_whole(tensor, 0, "Take `t[i]` in `for i in pypto.loop(t.valid_shape[0])`")
    return (tensor[row] for row in range(count))


def write(tensor: Tensor, key: object, value: Any) -> None:
    """`tensor[key] = value`."""
    if _is_along_axis(key):
        note_extension("scatter_by_slice")
        ops.scatter_(tensor, key.start, key.stop, value)
        return
    is_tensor = isinstance(value, Tensor)
    if _is_all_colons(tensor, key) and (tensor.is_empty() or is_tensor):
        _write_whole(tensor, value)
        return
    shape = tensor.storage.shape
    parts = parts_of(key, shape)
    ends = _ends_for(parts, tensor)
    if all(map(is_scalar, parts)):
        set_element(tensor, tuple(map(from_front, parts, ends)), value)
    elif is_tensor and is_box(parts) and _has_an_axis_for_each_slice(value, parts):
        _write_box(tensor, parts, ends, value)
    elif is_tensor:
        if is_box(parts):
            note_extension("stored_axes")
        _write_selection(tensor, Selection(parts, shape, shape, ends), rounded(value))
    elif hasattr(value, "__len__") or value is None:
        require_tensor(value, "a written value that is no number")
    else:
        note_extension("stored_number")
        value = ops.operands.as_stored(value, tensor.dtype)
        if _is_all_colons(tensor, key) and tensor.storage.tile_type():
            tensor.move(ops.full(tile_shape(shape, tensor.name), value, tensor.dtype))
        else:
            _write_selection(tensor, Selection(parts, shape, shape, ends), rounded(ops.full([1], value, tensor.dtype)))


def _has_an_axis_for_each_slice(value: Tensor, parts: Sequence[Part]) -> bool:
    """Returns whether the write is PyPTO's. A value with no axes fills its slice, unless that has only a start."""
    slices = [part for part in parts if isinstance(part, slice)]
    if zero_dim_of(value) is ZeroDim.IN_METHODS_TOO:
        return len(slices) == 1 and slices[0].start is not None and not _has_own_length(slices[0])
    return value.dim == len(slices)


def _has_own_length(part: slice) -> bool:
    """Returns whether the stop of a slice says more than that it runs to the end, as `n` may in `t[i:n]`."""
    with contextlib.suppress(FeError):
        start, stop = to_expr(part.start), to_expr(part.stop)
        return (stop - start).vars.isdisjoint(start.vars)
    return False


def _write_whole(tensor: Tensor, value: Tensor) -> None:
    """Writes `tensor[:] = value`: a move, or a broadcast where PyTorch would fill an argument or a view with it."""
    if not isinstance(value, Tensor) or tensor.is_empty() or value.is_empty() or tensor.contents.is_local:
        tensor.move(value)
        return
    shape, given = tensor.contents.memory_shape, value.storage.shape
    pairs = list(itertools.zip_longest(reversed(given), reversed(shape), fillvalue=ONE))
    is_stretched = len(given) <= len(shape) and any(have == ONE != want for have, want in pairs)
    if not is_stretched or not value.storage.is_static or any(a not in (ONE, b) and b.is_const for a, b in pairs):
        tensor.move(value)
        return
    note_extension("broadcast_move")
    tensor.contents.fill(value.contents, lambda: _broadcast_to_all(tensor, rounded(value), shape))


def _broadcast_to_all(tensor: Tensor, value: Tile, shape: ir.Index) -> None:
    def broadcast() -> None:
        _write_selection(tensor, Selection([slice(0, None)] * len(shape), shape, shape, shape), value)

    has_dynamic_rows = any(
        extent > 1 and not end.is_const for extent, end in zip(value.shape[::-1], shape[:0:-1], strict=False)
    )
    is_reshape = ex.is_zero(ex.product(shape) - math.prod(value.shape)) if has_dynamic_rows else ZERO
    current().either(is_reshape, lambda: tensor.storage.assign(value, value.dtype), broadcast)


def _write_box(tensor: Tensor, parts: Sequence[Part], ends: ir.Index, source: Tensor) -> None:
    """Makes PyPTO's write, in which the key gives the corner and the value the extents."""
    shape = tensor.storage.shape
    _refuse_if_not_broadcast(parts, shape, source)
    _require_dynamic_lengths(parts, shape, tile_shape(source.storage.shape, source.name))
    if current().observer and any(map(_stops_short, parts, shape)):
        note_extension("store_to_prefix")
    corners = (slice(x.start, None) if isinstance(x, slice) else x for x in parts)
    spans = list(map(_span, corners, shape, ends))
    for part, span in zip(parts, spans, strict=True):
        if isinstance(part, slice) and not _has_own_length(part):
            _require_start(span.start, source)
    if any(span.is_scalar for span in spans):
        tile = rounded(source)
        extents = iter(tile.shape)
        padded = tuple(1 if span.is_scalar else next(extents) for span in spans)
        source = Tensor.of(tiles.reshape(tile, padded, as_exprs(padded)))
    ops.assemble(source, [SymbolicScalar.of(span.start) for span in spans], tensor)


def _require_start(start: Expr, source: Tensor) -> None:
    """Makes `t[i:] = source` raise if `i` is negative. PyTorch counts that from the end, and Ascend does not."""
    is_empty = ex.is_zero(ex.product(source.storage.valid()))
    message = "a tensor is written to a slice that starts at ", start, ", which is negative only at run time. Add the "
    remedy = "size of the axis to count from the end, or give a length, as in `t[i : i + 8]`, to clip the write"
    checks.require(ex.maximum(ex.is_nonneg(start), is_empty), IndexError, *message, remedy)


def _stops_short(part: Part, extent: Expr) -> bool:
    """Returns whether a part of a key is `:n`, for an `n` other than the axis's extent."""
    return isinstance(part, slice) and part.start is None and slice_bound(part.stop, extent, extent, False) != extent


def _require_dynamic_lengths(parts: Sequence[Part], shape: ir.Index, given: ir.Shape) -> None:
    """Refuses a value whose dynamic extent is not that of its slice, as torch does. `t[i:]` gives only a corner."""
    slices = [(part, extent) for part, extent in zip(parts, shape, strict=True) if isinstance(part, slice)]
    for (part, extent), size in zip(slices, given, strict=True):
        if not isinstance(size, int) and (part.start is None or part.stop is not None):
            length = current().tile_extent(_span(part, extent, extent).length)
            if length is not None and not agree(length, size):
                refuse_shapes("a value of shape {} is written to a slice with an axis of {}", given, [length])


def _refuse_if_not_broadcast(parts: Sequence[Part], shape: ir.Index, source: Tensor) -> None:
    """Refuses a write that PyTorch would broadcast, where PyPTO writes one corner and leaves the rest."""
    slices = [(part, extent) for part, extent in zip(parts, shape, strict=True) if isinstance(part, slice)]
    wanted = list(source.storage.shape)
    if ONE not in wanted:
        return
    for axis, (part, extent) in enumerate(slices):
        has_length = part.start is None or part.stop is not None
        # A plain write never looks at its stop, which may be anything, such as the end of the axis in `t[i:n]`.
        with contextlib.suppress(FeError):
            if has_length and (span := _span(part, extent, extent)).length.vars.isdisjoint(span.start.vars):
                wanted[axis] = ex.minimum(span.length, extent - span.start) if span.start.is_const else span.length
    stretched = [(have, want) for have, want in zip(source.storage.shape, wanted, strict=True) if have != want]
    if stretched and all(have == ONE and want.high > 1 for have, want in stretched):
        message = (
            f"a value of shape {source.shape} is written to a slice of shape {wanted}, which PyTorch would fill and "
            "PyPTO would not. Fill it with pypto.expand_clone, or give just the corner, as in `t[i:, 0:] = v`"
        )
        if (is_one := ex.at_most(ex.maximum(*(want for _, want in stretched)), ONE)) == ZERO:
            value_error(message)
        checks.require(is_one, ValueError, message)


def _write_selection(tensor: Tensor, selection: Selection, value: Tile) -> None:
    storage = tensor.storage
    require_storable(value, storage.dtype)
    value = _aligned(value, selection)
    walks = [_fitted(walk, value, axis, selection) for axis, walk in enumerate(selection.walks)]
    for axis, extent in enumerate(value.shape, -len(value.shape)):
        for places in (x for x in selection.lookups if len(x.shape) >= -axis and x.shape[axis] == extent > 1):
            padding.require_same_length(places, axis, value, axis)
    if any(walk.inside.high < 1 for walk in walks):
        return
    with contextlib.ExitStack() as loops:
        shape, valid, corner = [], [], []
        for walk, chunk in zip(walks, _chunks(walks, storage.shape), strict=True):
            start = ZERO
            if isinstance(chunk, int) and walk.inside.high > chunk:
                start = loops.enter_context(current().repeat((walk.inside + chunk - 1) // chunk)) * chunk
            shape.append(chunk)
            valid.append(ex.clamp(walk.inside - start, chunk))
            corner.append(start)
        value = tiles.expand(value, tuple(shape), tuple(valid))
        index = selection.index(shifted(value.shape, tuple(corner)))
        if selection.mask:
            mask = tiles.expand(selection.mask, value.shape, value.valid)
            value = tiles.apply("where", mask, value, storage.load(value.shape, value.valid, index))
        tensor.contents.store(index, value, "set", selection.lookups)


def _aligned(value: Tile, selection: Selection) -> Tile:
    """Returns `value` with an axis for each of the selection's. For PyTorch, all of a mask's axes make one."""
    masked = selection.mask_axes
    rank = len(selection.walks) - max(masked.stop - (masked.start or 0) - 1, 0)
    while len(value.shape) > rank:
        value = tiles.drop_axis(value, 0) if value.shape[0] == 1 else _refuse_value(value, selection)
    while len(value.shape) < rank:
        value = tiles.insert_axis(value, 0)
    if selection.mask and value.shape[masked.start] > 1:
        value_error(
            "a value with an element for each true entry of a mask has a shape that depends on data. Write a number, "
            "or choose between whole tensors, as in `t[:] = pypto.where(mask, new, t)`"
        )
    while len(value.shape) < len(selection.walks):
        value = tiles.insert_axis(value, masked.start)
    return value


def _fitted(walk: Walk, value: Tile, axis: int, selection: Selection) -> Walk:
    """Fits one axis of a selection to the value, which may settle a length that the key leaves open."""
    extent = ex.as_expr(value.shape[axis])
    if extent == ONE and walk.length != ONE:
        return walk
    if not extent.is_const:
        length = current().tile_extent(walk.length)
        if length is not None and not walk.is_open and not agree(length, value.shape[axis]):
            message = "a value of shape {} does not broadcast to a selection with an axis of {}"
            refuse_shapes(message, value.shape, [length])
        return walk._replace(length=extent, inside=ex.minimum(walk.inside, value.valid[axis]))
    may_end_there = walk.axis is not None and walk.inside.low <= extent.const <= walk.inside.high
    if walk.length.is_const and walk.length != extent and not (walk.is_open or may_end_there):
        _refuse_value(value, selection)
    return walk._replace(length=extent, inside=ex.minimum(walk.inside, value.valid[axis]))


def _chunks(walks: Sequence[Walk], shape: ir.Index) -> list[Size]:
    """Returns the shape of the tile that is stored. Loops repeat it along the axes that have no bound."""
    sizes = current().sizes
    is_tile = [x.length.is_const or x.axis is None or (sizes.has_whole_axes and sizes.covers(x.length)) for x in walks]
    bounds = [x.length if fits or x.axis is None else shape[x.axis] for x, fits in zip(walks, is_tile, strict=True)]
    unbounded = [axis for axis, bound in enumerate(bounds) if not (bound.is_const or is_tile[axis])]
    chunks = [1 if axis in unbounded else max(tile_shape((x,), "")[0], 1) for axis, x in enumerate(bounds)]
    if unbounded:
        chunks[unbounded[-1]] = max(_CHUNK // nominal_count(chunks), 1)
    return chunks


def _refuse_value(value: Tile, selection: Selection) -> NoReturn:
    value_error(
        f"a value of shape {list(value.shape)} does not broadcast to {[walk.length for walk in selection.walks]}, "
        "which the key selects. Counting from the last axis, each extent must be the same, or 1"
    )
