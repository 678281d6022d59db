"""The torch tensors that stand for a kernel's while a torch function runs, and conversions to them and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr
from pypto.ir.extents import is_dynamic
from pypto.language.aten import internals, sizes
from pypto.language.ops.operands import inspected_operand, is_number
from pypto.language.recording import current
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.scalars.kinds import RunTimeNumber
from pypto.language.scalars.positions import to_expr, to_size
from pypto.language.tensor.sizes import Sizes
from pypto.language.tensor.storage import tile_shape
from pypto.language.tensor.tensor import Tensor
from pypto.language.tensor.views import is_contiguous
from pypto.language.torch_spellings.factories import constant, full, without_axes
from pypto.language.torch_spellings.requirements import torch_shape
from pypto.runtime.dtypes import to_torch


class Wrapper(internals.Hollow):
    """A torch tensor with the shape and dtype of `tensor`, and the strides that it would have in torch."""

    tensor: Tensor

    @staticmethod
    def of(tensor: Tensor) -> Wrapper:
        tile_shape(tensor.storage.shape, tensor.name)  # which refuses sizes that come from data
        shape, link = torch_shape(tensor), tensor.contents.sharing.link
        strides: Any = link.strides[: len(shape)] if link else None
        if is_dynamic(shape):  # torch need only know whether it is contiguous
            gap = 1 if link is None or is_contiguous(link) else 2
            strides = [sizes.as_torchs(each * gap) for each in sizes.dense_strides(shape)]
        result = Wrapper.make([*map(sizes.as_torchs, shape)], strides, to_torch(tensor.dtype))
        result.tensor = tensor
        return result

    def become(self, other: Wrapper) -> None:
        """Stands for another tensor from now on, whose shape may differ."""
        self.data, self.tensor = other, other.tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={list(self.shape)}, dtype={self.dtype})"


def for_torch(value: Any) -> Any:
    """Returns `value` with what torch takes in the place of each tensor, dtype and number of the kernel's."""
    if isinstance(value, Tensor):
        return Wrapper.of(value)
    if isinstance(value, DataType):
        return to_torch(value)
    if isinstance(value, Sizes):
        return torch.Size(map(for_torch, value))
    if is_number(value) and type(value) not in (bool, int, float):
        number = inspected_operand(value)
        if isinstance(number, SymbolicScalar) and current().sizes.covers(_written_out(number)):
            return sizes.as_torchs(to_size(number, "a size"))
        return Wrapper.of(without_axes(Tensor.of(number.tile()))) if isinstance(number, RunTimeNumber) else number
    return _rebuilt(for_torch, value)


def _written_out(number: SymbolicScalar) -> Expr:
    return current().scalars.intermediates.written_out(to_expr(number))


def for_kernel(value: Any) -> Any:
    """Returns `value` with the kernel's tensors in the place of torch's."""
    if isinstance(value, Wrapper):
        return value.tensor
    return constant(value) if isinstance(value, torch.Tensor) else _rebuilt(for_kernel, sizes.as_ours(value))


def _rebuilt(convert: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: convert(each) for key, each in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if isinstance(value, torch.Size) and convert is for_kernel:
        return tuple(map(convert, value))
    return getattr(value, "_make", type(value))([*map(convert, value)])


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a tensor of a shape that has no elements."""
    return full(shape, 0, dtype=dtype)
