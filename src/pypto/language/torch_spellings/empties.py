"""Empty operands. A tile has no empty axis, so one is read as an axis of extent 1 whose element is not valid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pypto.error import value_error
from pypto.ir.expr import ZERO
from pypto.ir.extents import Size, size_of
from pypto.language.recording import current
from pypto.language.scalars.integers import SymInt, for_users, is_symbolic
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.sizes import NoSizes, Sizes
from pypto.language.tensor.tensor import Tensor, zero_dim_of


def sizes_of(tensor: Tensor) -> list[Any]:
    """Returns the shape as a tile has it, with 0 for each axis that stands for an empty one."""
    if (tile := tensor.contents.latest_tile()) is None:
        return [*map(_as_in_a_tile, tensor.shape)] if any(map(is_symbolic, tensor.shape)) else tensor.shape
    return [0 if (extent, valid) == (1, ZERO) else extent for extent, valid in zip(tile.shape, tile.valid, strict=True)]


def _as_in_a_tile(size: SymInt) -> SymInt | Size:
    return size_of(expr) if current().sizes.covers(expr := to_expr(size)) else size


def is_one_element(tensor: Tensor) -> bool:
    """Returns whether the shape is known, while compiling, to be `[1]`."""
    return [size if isinstance(size, int) else None for size in sizes_of(tensor)] == [1]


def shape_for_programs(tensor: Tensor) -> list[SymInt]:
    """Returns what `tensor.shape` is in a kernel's own code. As in torch, it may have no axes or an extent of 0."""
    if zero_dim_of(tensor) is ZeroDim.IN_METHODS_TOO:
        return NoSizes()
    return Sizes(map(for_users, sizes_of(tensor))) if tensor.declared.is_torchs else tensor.shape


def has_empty_axis(sizes: Sequence[SymInt]) -> bool:
    return any(isinstance(size, int) and not size for size in sizes)


def is_empty(tensor: Tensor) -> bool:
    """Returns whether the tensor is known, while compiling, to have an axis of length 0."""
    return has_empty_axis(sizes_of(tensor))


def refuse_empty(what: str, *operands: Tensor) -> None:
    for empty in filter(is_empty, operands):
        value_error(f"{what} cannot take a tensor of shape {sizes_of(empty)}. Skip the call when there are no elements")
