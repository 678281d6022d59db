"""Single elements of tensors, as run-time scalars."""

from __future__ import annotations

import math
from typing import Any

from pypto.error import type_error, value_error
from pypto.ir.dtype import INT4, INT8, INT32
from pypto.ir.expr import ONE, ZERO, as_exprs, product
from pypto.ir.nodes import Index
from pypto.language import tiles
from pypto.language.ops.operands import ANY, as_stored, is_float, is_number, scalar_operand
from pypto.language.recording import note_extension
from pypto.language.scalars import floats
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.tensor.storage import tile_shape
from pypto.language.tensor.tensor import Tensor, rounded


def element(tensor: Tensor, index: Index, is_detached: bool = False) -> SymbolicScalar | floats.SymbolicFloat:
    """Returns one element, or zero outside the valid part. As in torch, it keeps its gradient by default."""
    number = _number_at(tensor, index, is_detached)
    number.dtype_in_torch = None if is_detached else tensor.dtype
    return number


def _number_at(tensor: Tensor, index: Index, is_detached: bool) -> SymbolicScalar | floats.SymbolicFloat:
    if ANY.of(tensor, "a tensor whose element is read") in tiles.WHOLE_NUMBERS:
        if len(index) > 4 or (tensor.contents.is_local and tensor.dtype is not INT32):
            note_extension("local_element")
        return SymbolicScalar.of(tensor.storage.element(index), concrete=False)
    note_extension("float_element", tensor.dtype.label)
    tile = tensor.storage.load((1,), (ONE,), index)
    tile = tiles.detach(tile) if is_detached else tile
    return floats.scalar_in(tiles.cast(tile, INT8) if tile.dtype is INT4 else tile)


def only_element(tensor: Tensor) -> SymbolicScalar | floats.SymbolicFloat:
    """The only element, as a run-time scalar."""
    shape = tensor.storage.shape
    if shape != (ONE,) * len(shape):
        value_error(f"only a tensor of one element is a scalar, and this has shape {tensor.shape}. Index or reduce it")
    note_extension("tensor_as_scalar")
    return element(tensor, (ZERO,) * len(shape), is_detached=True)


def set_element(tensor: Tensor, index: Index, value: Any) -> None:
    """Stores a scalar, or a tensor of one element, at `index`."""
    dtype, shape = ANY.of(tensor, "a tensor whose element is set"), (1,) * len(index)
    if isinstance(value, Tensor) and math.prod(tile_shape(value.storage.shape, value.name)) == 1:
        note_extension("tensor_to_element")
        ANY.shared_by(tensor, value)
        tile = rounded(value)
        tensor.contents.store(index, tiles.reshape(tile, shape, (*as_exprs(shape[1:]), product(tile.valid))))
        return
    if not is_number(value):
        type_error(f"the value of one element must be a scalar or a tensor of one element, not {value!r}")
    is_native = dtype.is_int and isinstance(value, SymbolicScalar)
    value = as_stored(value, dtype)
    given = value if is_native else scalar_operand(value)
    if dtype.is_int and is_float(given):
        type_error(f"the tensor is {dtype.label} and the scalar is a float. Convert it with `int(...)`")
    if dtype is not INT32:
        note_extension("stored_element", dtype.label)
    tensor.contents.store(index, tiles.fill(given, dtype, shape))
