"""`from_torch`: a torch tensor together with the declaration under which a kernel is to see it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from pypto.error import FeError, type_error
from pypto.frontend.call_forms import HasSource, Wrapping
from pypto.frontend.parameters import format_of
from pypto.ir.dtype import DataType
from pypto.language.enums import TileOpFormat
from pypto.language.tensor.tensor import Tensor
from pypto.runtime import dtypes, torch_internals
from pypto.runtime.torch_tensors import require_plain


class Wrapped(Tensor, HasSource):
    """A declaration that also holds a torch tensor's memory."""


@dataclass
class _WrappedInGraph(HasSource):
    """What `from_torch` gives while torch traces, when there may be no memory yet. It can be passed to a kernel."""

    source: torch.Tensor
    wrapping: Wrapping

    @property
    def dtype(self) -> DataType:
        return self.wrapping.dtype

    @property
    def shape(self) -> list[int]:
        return list(dtypes.extents_of(self.source, self.dtype))


_numbers = itertools.count()


def from_torch(
    tensor: torch.Tensor,
    name: str = "",
    dynamic_axis: Sequence[int] | None = None,
    tensor_format: TileOpFormat | None = None,
    dtype: DataType | None = None,
) -> Any:
    """Wraps a torch tensor without copying. `dtype` reinterprets its bytes."""
    is_traced = is_dynamo_compiling() or torch_internals.is_placeholder(tensor) or torch_internals.is_jit_tracing()
    if not is_traced:
        require_plain(tensor, "the argument of from_torch")
    dtype = dtypes.dtype_from(dtype) if isinstance(dtype, torch.dtype) else dtype
    if dtype is not None and not isinstance(dtype, DataType):
        type_error(f"dtype must be a pypto DataType, not {dtype!r}")
    dtype = dtype or dtypes.dtype_from(tensor.dtype)
    shape = list(dtypes.extents_of(tensor, dtype))
    for axis in dynamic_axis or ():
        if not -len(shape) <= axis < len(shape):
            raise FeError(IndexError(f"dynamic axis {axis} is not one of the tensor's {len(shape)} axes"))
    wrapping = Wrapping(dtype, tensor_format, tuple(axis % len(shape) for axis in dynamic_axis or ()))
    if is_traced:
        return _WrappedInGraph(tensor, wrapping)
    declared = [-1 if axis in wrapping.dynamic_axes else extent for axis, extent in enumerate(shape)]
    name, tensor_format = name or f"TENSOR_{next(_numbers)}", tensor_format or format_of(tensor)
    wrapped = Wrapped(declared, dtype, name, tensor_format, tensor.data_ptr(), tensor.device, list(tensor.shape))
    wrapped.source, wrapped.wrapping = tensor, wrapping
    return wrapped
