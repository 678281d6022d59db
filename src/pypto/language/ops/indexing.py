"""`t[key]` and `t[key] = value`. What PyPTO gives a meaning has that meaning, and the rest has PyTorch's."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeGuard

from pypto.error import FeError, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ONE, ZERO, Expr, as_exprs
from pypto.ir.nodes import Tile
from pypto.language import floats, ops, tiles
from pypto.language.declaration import ZeroDim
from pypto.language.ops.elements import element, set_element
from pypto.language.ops.movement import require_storable, shifted, static_extents
from pypto.language.ops.subscripts import Part, Selection, Walk, from_front, parts_of, slice_bound, step_of
from pypto.language.ops.zero_dim import ndim
from pypto.language.recorder import current, note_extension, warn
from pypto.language.scalar import SymbolicScalar, is_scalar
from pypto.language.storage import static_shape
from pypto.language.tensor import Tensor, require_tensor, rounded

_CHUNK = 4096  # elements that one store fills, where a value is broadcast along a dynamic axis


class Span(NamedTuple):
    start: Expr
    length: Expr
    is_scalar: bool


def _is_whole(tensor: Tensor, key: object) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    bare = all(isinstance(x, slice) and x.start is None and x.stop is None and x.step is None for x in parts)
    return bare and (len(parts) == 1 or tensor.is_empty() or len(parts) <= tensor.dim)


def _is_along_axis(key: object) -> TypeGuard[slice]:
    """Whether it is PyPTO's `t[dim:index]`."""
    return isinstance(key, slice) and is_scalar(key.start) and isinstance(key.stop, Tensor)


def _is_box(parts: Sequence[Part]) -> bool:
    """Whether the key is one of PyPTO's own."""
    return all(is_scalar(part) or (isinstance(part, slice) and step_of(part) == 1) for part in parts)


def _span(part: Part, extent: Expr) -> Span:
    if not isinstance(part, slice):
        return Span(from_front(part, extent), ONE, True)
    start, stop = (slice_bound(x, end, extent, extent.is_const) for x, end in ((part.start, ZERO), (part.stop, extent)))
    return Span(start, current().intermediates.cancelled(stop - start), False)


def _require_tile_length(tensor: Tensor, axis: int | None, length: Expr) -> None:
    if length.is_const and length.const < 1:
        value_error(f"the slice on axis {axis} selects nothing, and a tensor cannot be empty")
    if not length.is_const:
        value_error(
            f"the slice on axis {axis} of `{tensor.name}` has the run-time length `{length}`, and a tile needs a "
            "static one. Take `t[i : i + 64]` in `for i in pypto.loop(0, n, 64)`: it may overhang the end. Or take "
            "the most that there can be, as in `pypto.view(t, [most, width], [0, 0], valid_shape=[n, width])`"
        )


def read(tensor: Tensor, key: object) -> Tensor | SymbolicScalar | floats.SymbolicFloat:
    if _is_along_axis(key):
        return ops.gather(tensor, key.start, key.stop)
    if _is_whole(tensor, key):
        return tensor
    if not ndim(tensor) and all(x is None or x is ... for x in (key if isinstance(key, tuple) else (key,))):
        return _read_zero_dim(tensor, parts_of(key, ()))
    shape = tensor.storage.shape
    parts = parts_of(key, shape)
    if not _is_box(parts):
        return _read_selection(tensor, Selection(parts, shape, tensor.storage.valid()))
    spans = list(map(_span, parts, shape))
    if all(span.is_scalar for span in spans):
        return element(tensor, tuple(span.start for span in spans))
    for axis, span in enumerate(spans):
        _require_tile_length(tensor, axis, span.length)
    box = ops.view(tensor, [span.length.const for span in spans], [SymbolicScalar.of(span.start) for span in spans])
    kept = [span.length.const for span in spans if not span.is_scalar]
    return box if len(kept) == len(spans) else ops.reshape(box, kept)


def _read_zero_dim(tensor: Tensor, new_axes: Sequence[Part]) -> Tensor:
    return ops.reshape(tensor, [1] * len(new_axes)) if new_axes else tensor


def _read_selection(tensor: Tensor, selection: Selection) -> Tensor:
    if selection.mask:
        type_error(
            "how many elements a mask selects depends on data, and a tensor's shape cannot. Keep the shape, as in "
            "`pypto.where(mask, t, 0.0)`, or `t[:] = pypto.where(mask, new, t)` for an update"
        )
    for walk in selection.walks:
        _require_tile_length(tensor, walk.axis, walk.length)
    shape = static_extents([walk.length.const for walk in selection.walks], "the shape of the selection")
    valid = tuple(walk.inside for walk in selection.walks)
    tile = tensor.storage.load(shape, valid, selection.index(ir.axes(shape)), selection.lookups)
    result = Tensor.of(tile) if selection.lookups else Tensor.view_of(tile)
    result.declared.zero_dim = ZeroDim.IN_METHODS_TOO if selection.is_zero_dim else ZeroDim.NO
    return result


def length(tensor: Tensor) -> Any:
    """`len(tensor)`, which is a SymbolicScalar for a dynamic axis."""
    note_extension("`len` of a tensor", "Use `t.shape[0]`")
    return tensor.shape[0] if tensor.shape else type_error("a Tensor that has no shape yet has no length")


def rows(tensor: Tensor) -> Iterator[Any]:
    """`iter(tensor)`. Like any loop of Python's, one over these is unrolled."""
    count = tensor.shape[0] if tensor.shape else None
    if not isinstance(count, int):
        type_error(
            f"`{tensor.name}` cannot be iterated over, since its length is not known while compiling. "
            "Take `t[i]` in `for i in pypto.loop(t.shape[0])`"
        )
    note_extension("iterating over a tensor", "Take `t[i]` in a loop over `t.shape[0]`")
    return (tensor[row] for row in range(count))


def write(tensor: Tensor, key: object, value: Any) -> None:
    if _is_along_axis(key):
        ops.scatter_(tensor, key.start, key.stop, value)
        return
    is_tensor = isinstance(value, Tensor)
    if _is_whole(tensor, key) and (tensor.is_empty() or (is_tensor and not _is_row_for_each(value, tensor))):
        tensor.move(value)
        return
    shape = tensor.storage.shape
    parts = parts_of(key, shape)
    if all(map(is_scalar, parts)):
        set_element(tensor, tuple(map(from_front, parts, shape)), value)
    elif is_tensor and _is_box(parts) and value.dim == sum(isinstance(part, slice) for part in parts):
        _write_box(tensor, parts, value)
    elif is_tensor:
        if _is_box(parts):
            note_extension("a value without one axis for each slice", "Use pypto.reshape and pypto.expand_clone")
        _write_selection(tensor, Selection(parts, shape, shape), rounded(value))
    elif hasattr(value, "__len__") or value is None:
        require_tensor(value, "a written value that is no number")
    else:
        note_extension("a number written to a tensor's elements", "Write a tensor from pypto.full")
        if _is_whole(tensor, key) and tensor.storage.tile_type():
            tensor.move(ops.full(static_shape(shape, tensor.name), value, tensor.dtype))
        else:
            _write_selection(tensor, Selection(parts, shape, shape), rounded(ops.full([1], value, tensor.dtype)))


def _is_row_for_each(value: Tensor, target: Tensor) -> bool:
    """Whether `value` lacks just leading axes of a dynamic parameter, so that a move is right only if they are 1."""
    if value.is_empty() or value.dim >= target.dim or target.contents.is_local or target.storage.is_static:
        return False
    return value.storage.is_static and value.storage.shape == target.storage.shape[-value.dim :]


def _write_box(tensor: Tensor, parts: Sequence[Part], source: Tensor) -> None:
    """The key gives the corner, and the value the extents."""
    shape = tensor.storage.shape
    _warn_if_not_broadcast(parts, shape, source)
    spans = [
        _span(slice(x.start, None) if isinstance(x, slice) else x, end) for x, end in zip(parts, shape, strict=True)
    ]
    if any(span.is_scalar for span in spans):
        tile = rounded(source)
        extents = iter(tile.shape)
        padded = tuple(1 if span.is_scalar else next(extents) for span in spans)
        source = Tensor.of(tiles.reshape(tile, padded, as_exprs(padded)))
    ops.assemble(source, [SymbolicScalar.of(span.start) for span in spans], tensor)


def _warn_if_not_broadcast(parts: Sequence[Part], shape: ir.Index, source: Tensor) -> None:
    """Of a write that PyTorch would take as it stands, and give another result."""
    slices = [(part, extent) for part, extent in zip(parts, shape, strict=True) if isinstance(part, slice)]
    wanted = list(source.storage.shape)
    if ONE not in wanted:
        return
    for axis, (part, extent) in enumerate(slices):
        has_length = part.start is None or part.stop is not None
        # A plain write never looks at its stop, which may be anything.
        with contextlib.suppress(FeError):
            if has_length and (span := _span(part, extent)).length.is_const:
                wanted[axis] = ex.minimum(span.length, extent - span.start) if span.start.is_const else span.length
    stretched = [(have, want) for have, want in zip(source.storage.shape, wanted, strict=True) if have != want]
    if stretched and all(have == ONE and want.high > 1 for have, want in stretched):
        warn(
            f"a value of shape {source.shape} is written to a slice of shape {wanted}, and is not broadcast: only that "
            "corner changes. Fill the slice with pypto.expand_clone, or give just the corner, as in `t[i:, 0:] = v`",
            current().here(),
        )


def _write_selection(tensor: Tensor, selection: Selection, value: Tile) -> None:
    storage = tensor.storage
    require_storable(value, storage.dtype)
    value = _aligned(value, selection)
    walks = [_fitted(walk, value, axis, selection) for axis, walk in enumerate(selection.walks)]
    if any(walk.inside.high < 1 for walk in walks):
        return
    with contextlib.ExitStack() as loops:
        shape, valid, corner = [], [], []
        for walk, chunk in zip(walks, _chunks(walks, storage.shape), strict=True):
            start = ZERO
            if walk.inside.high > chunk:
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
    """`value` with an axis for each of the selection's. For PyTorch, all of a mask's axes make one."""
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
    """As in a plain write, the value may settle a length that the key leaves open."""
    extent = ex.as_expr(value.shape[axis])
    if extent == ONE and walk.length != ONE:
        return walk
    may_end_there = walk.axis is not None and walk.inside.low <= extent.const <= walk.inside.high
    if walk.length.is_const and walk.length != extent and not (walk.is_open or may_end_there):
        _refuse_value(value, selection)
    return walk._replace(length=extent, inside=ex.minimum(walk.inside, value.valid[axis]))


def _chunks(walks: Sequence[Walk], shape: ir.Index) -> list[int]:
    """The shape of the tile that is stored. Loops repeat it along the axes that have no static bound."""
    bounds = [x.length if x.length.is_const or x.axis is None else shape[x.axis] for x in walks]
    chunks = [bound.const if bound.is_const else 1 for bound in bounds]
    if unbounded := [axis for axis, bound in enumerate(bounds) if not bound.is_const]:
        chunks[unbounded[-1]] = max(_CHUNK // math.prod(chunks), 1)
    return chunks


def _refuse_value(value: Tile, selection: Selection) -> NoReturn:
    value_error(
        f"a value of shape {list(value.shape)} does not broadcast to {[walk.length for walk in selection.walks]}, "
        "which the key selects. Counting from the last axis, each extent must be the same, or 1"
    )
