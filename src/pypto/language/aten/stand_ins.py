"""The torch tensors that stand for a kernel's while a torch function runs, and conversions to them and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pypto.ir.dtype import DataType
from pypto.language.aten import internals
from pypto.language.ops.operands import inspected_operand, is_number
from pypto.language.scalars.kinds import RunTimeNumber
from pypto.language.tensor.sizes import Sizes
from pypto.language.tensor.storage import tile_shape
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.factories import constant, full, without_axes
from pypto.language.torch_spellings.requirements import torch_shape
from pypto.runtime.dtypes import to_torch


class StandIn(internals.Hollow):
    """A torch tensor with the shape and dtype of `tensor`, and the strides that it would have in torch."""

    tensor: Tensor

    @staticmethod
    def of(tensor: Tensor) -> StandIn:
        [*map(int, tile_shape(tensor.storage.shape, tensor.name))]
        shape, link = torch_shape(tensor), tensor.contents.sharing.link
        result = StandIn.make(shape, link.strides[: len(shape)] if link else None, to_torch(tensor.dtype))
        result.tensor = tensor
        return result

    def become(self, other: StandIn) -> None:
        """Stands for another tensor from now on, whose shape may differ."""
        self.data, self.tensor = other, other.tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={list(self.shape)}, dtype={self.dtype})"


def for_torch(value: Any) -> Any:
    """Returns `value` with what torch takes in the place of each tensor, dtype and number of the kernel's."""
    if isinstance(value, Tensor):
        return StandIn.of(value)
    if isinstance(value, DataType):
        return to_torch(value)
    if isinstance(value, Sizes):
        return torch.Size(map(for_torch, value))
    if is_number(value) and type(value) not in (bool, int, float):
        number = inspected_operand(value)
        return StandIn.of(without_axes(Tensor.of(number.tile()))) if isinstance(number, RunTimeNumber) else number
    return _rebuilt(for_torch, value)


def for_kernel(value: Any) -> Any:
    """Returns `value` with the kernel's tensors in the place of torch's."""
    if isinstance(value, StandIn):
        return value.tensor
    return constant(value) if isinstance(value, torch.Tensor) else _rebuilt(for_kernel, value)


def _rebuilt(convert: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: convert(each) for key, each in value.items()}
    if not isinstance(value, list | tuple):
        return value
    return getattr(value, "_make", type(value))([*map(convert, value)])


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a tensor of a shape that has no elements."""
    return full(shape, 0, dtype=dtype)
