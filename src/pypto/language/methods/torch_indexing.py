"""`t[key]` and `t[key] = value`, where `t` or `value` is torch's own. Every key then has torch's meaning."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from pypto.error import type_error
from pypto.ir.dtype import BOOL
from pypto.language import ops, tiles
from pypto.language.recording import current
from pypto.language.scalars.integers import is_scalar
from pypto.language.tensor import known
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor, ndim, note_if_made_by_torch, zero_dim_of
from pypto.language.torch_spellings.autocast import Autocasting
from pypto.language.torch_spellings.empties import has_empty_axis, is_empty, sizes_of
from pypto.language.torch_spellings.factories import without_axes
from pypto.language.torch_spellings.promotion import converted
from pypto.language.torch_spellings.selection import copy_into
from pypto.language.torch_spellings.shapes import squeeze
from pypto.language.torch_spellings.sharing import share_views


def _bound(bound: Any) -> Any:
    """Returns a slice's bound. One of torch's tensors with no axes is a number there, where PyPTO's would gather."""
    return bound.item() if isinstance(bound, Tensor) and bound.declared.is_torchs and not ndim(bound) else bound


def _position(part: Any) -> Any:
    if isinstance(part, slice):
        return slice(_bound(part.start), _bound(part.stop), _bound(part.step))
    return part


def _positions(key: Any) -> Any:
    return tuple(map(_position, key)) if isinstance(key, tuple) else _position(key)


def _is_plain(part: Any) -> bool:
    return (is_scalar(part) and not isinstance(part, bool)) or part is ... or isinstance(part, slice)


def _clamped(tensor: Tensor, key: Any) -> list[Any]:
    """Returns the parts of a key, in which no slice overhangs a static axis."""
    parts, sizes = [*key] if isinstance(key, tuple) else [key], sizes_of(tensor)
    gap = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    for side, order in ((range(gap), sizes), (range(len(parts) - 1, gap, -1), sizes[::-1])):
        remaining = iter(order)
        for at in (at for at in side if parts[at] is not None):
            part, size = parts[at], next(remaining, None)
            for _ in range(part.dim - 1) if isinstance(part, Tensor) and part.dtype is BOOL else ():
                next(remaining, None)
            if isinstance(part, slice) and type(size) is int and type(part.start or 0) is type(part.stop) is int:
                parts[at] = slice(part.start, min(part.stop, size), part.step)
    return parts


def _refuse_without_axes(tensor: Tensor, what: str) -> None:
    if zero_dim_of(tensor) is ZeroDim.IN_METHODS_TOO:
        type_error(f"as in torch, a tensor with no axes cannot be {what}. Take its number with `item()`")


def read(tensor: Tensor, key: Any) -> Any:
    """`tensor[key]`."""
    key = _positions(key)
    if not tensor.declared.is_torchs:
        return ops.indexing.read(tensor, key)
    parts = _clamped(tensor, key)
    if any(part is not None and part is not ... for part in parts):
        _refuse_without_axes(tensor, "indexed")
    if not (ndim(tensor) and all(map(_is_plain, parts)) and any(map(is_scalar, parts))):
        result: Any = ops.indexing.read(tensor, tuple(parts))
    else:  # a new axis makes it a key that only torch has
        result = ops.indexing.read(tensor, (None, *parts))
        result = squeeze(result, 0) if result.dim > 1 else without_axes(result)
        if not ndim(result) and result.dtype in tiles.WHOLE_NUMBERS and not known.is_known(tensor):
            return ops.indexing.read(result, 0)  # an integer serves as an offset, whose sums can then be compared
    share_views(result, [tensor])
    return result


def write(tensor: Tensor, key: Any, value: Any) -> None:
    """`tensor[key] = value`."""
    key = _positions(key)
    if not tensor.declared.is_torchs:
        note_if_made_by_torch(value)
        is_move = isinstance(key, slice) and key == slice(None) and tensor.contents.is_local
        value = (
            converted(value, tensor.dtype)
            if isinstance(value, Tensor) and not (is_move or tensor.is_empty())
            else value
        )
        ops.indexing.write(tensor, key, value)
        return
    parts = _clamped(tensor, key)
    tensor.contents.sharing.share()
    if is_empty(tensor):
        return
    if all(part is ... or (isinstance(part, slice) and part == slice(None)) for part in parts):
        copy_into(tensor, value)
        return
    value = converted(value, tensor.dtype) if isinstance(value, Tensor) else value
    ops.indexing.write(tensor, (None, *parts) if all(map(_is_plain, parts)) else tuple(parts), value)


def write_after_autocast(tensor: Tensor, key: Any, value: Any) -> None:
    """`tensor[key] = value`. If autocast has chosen dtypes, the value is converted as in torch."""
    is_autocast = current().state(Autocasting).has_applied and isinstance(value, Tensor) and value.dtype.is_float
    (write if is_autocast and tensor.dtype.is_float else ops.indexing.write)(tensor, key, value)


def length(tensor: Tensor) -> int:
    """The extent of the first axis."""
    _refuse_without_axes(tensor, "measured")
    return operator.index(sizes_of(tensor)[0])


def rows(tensor: Tensor) -> Iterator[Any]:
    """`iter(tensor)`. Like any loop of Python's, one over these is unrolled."""
    _refuse_without_axes(tensor, "iterated over")
    return iter(()) if has_empty_axis(sizes_of(tensor)[:1]) else ops.indexing.rows(tensor)
