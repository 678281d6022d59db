"""How a call passes its tensors: in which positions, and whether through `from_torch`. That is the call's *form*.

Below the decorators every call has its tensors first. `kernel(x, 2.0, out=y)` becomes the arguments `(x, y, 2.0)`, with
the form `((0, None), ("out", None))`.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from pypto.error import FeError, type_error
from pypto.ir.dtype import DataType
from pypto.language.enums import TileOpFormat
from pypto.language.tensor.tensor import Tensor
from pypto.runtime import dtypes, torch_internals
from pypto.runtime.torch_tensors import is_nz, require_plain

Position = int | str  # of an argument, or its keyword


class Wrapping(NamedTuple):
    """What `from_torch` was told of a tensor. Without a format, it has the argument's."""

    dtype: DataType
    format: TileOpFormat | None
    dynamic_axes: tuple[int, ...]


class HasSource:
    """A result of `from_torch`."""

    source: torch.Tensor
    wrapping: Wrapping


class Wrapped(Tensor, HasSource):
    """A declaration that also holds a torch tensor's memory."""


@dataclass
class _WrappedInGraph(HasSource):
    """What `from_torch` gives while torch captures a graph, when there may be no memory yet."""

    source: torch.Tensor
    wrapping: Wrapping

    @property
    def dtype(self) -> DataType:
        return self.wrapping.dtype

    @property
    def shape(self) -> list[int]:
        return list(dtypes.extents_of(self.source, self.dtype))


_numbers = itertools.count()


def format_of(tensor: torch.Tensor) -> TileOpFormat:
    return TileOpFormat.TILEOP_NZ if not tensor.is_cpu and is_nz(tensor) else TileOpFormat.TILEOP_ND


def from_torch(
    tensor: torch.Tensor,
    name: str = "",
    dynamic_axis: Sequence[int] | None = None,
    tensor_format: TileOpFormat | None = None,
    dtype: DataType | None = None,
) -> Any:
    """Wraps a torch tensor without copying. `dtype` reinterprets its bytes."""
    is_captured = is_dynamo_compiling() or torch_internals.is_placeholder(tensor) or torch_internals.is_jit_tracing()
    if not is_captured:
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
    if is_captured:
        return _WrappedInGraph(tensor, wrapping)
    declared = [-1 if axis in wrapping.dynamic_axes else extent for axis, extent in enumerate(shape)]
    name, tensor_format = name or f"TENSOR_{next(_numbers)}", tensor_format or format_of(tensor)
    wrapped = Wrapped(declared, dtype, name, tensor_format, tensor.data_ptr(), tensor.device, list(tensor.shape))
    wrapped.source, wrapped.wrapping = tensor, wrapping
    return wrapped


CallForm = tuple[tuple[Position, Wrapping | None], ...]


def tensors_first(
    args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str]
) -> tuple[CallForm, tuple[Any, ...], dict[str, Any]]:
    """Returns a call's form, and its arguments with the tensors first, in the order of `names`. Dynamo runs this."""
    form: list[tuple[Position, Wrapping | None]] = []
    tensors, constants, keywords = [], [], dict(kwargs)
    given: list[tuple[Position, Any]] = [*enumerate(args), *[(name, kwargs[name]) for name in names if name in kwargs]]
    for position, each in given:
        if isinstance(each, (torch.Tensor, HasSource)):
            form.append((position, each.wrapping if isinstance(each, HasSource) else None))
            tensors.append(each.source if isinstance(each, HasSource) else each)
            if isinstance(position, str):
                del keywords[position]
        elif isinstance(position, int):
            constants.append(each)
    return tuple(form), (*tensors, *constants), keywords


def as_given(
    form: CallForm, tensors: Sequence[object], constants: Sequence[object], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Undoes `tensors_first`."""
    args, keywords = list(constants), dict(kwargs)
    for (position, _), tensor in zip(form, tensors, strict=True):
        if isinstance(position, str):
            keywords[position] = tensor
        else:
            args.insert(position, tensor)
    return args, keywords


def constants_by_position(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Position, Any]:
    """Returns a call's constants by position or keyword. These positions count constants alone."""
    return dict([*enumerate(args), *kwargs.items()])


def with_constants(
    args: Sequence[Any], kwargs: dict[str, Any], values: Mapping[Position, object]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns a call's constants, with other values in some positions."""
    replaced = tuple([values.get(position, value) for position, value in enumerate(args)])
    return replaced, {name: values.get(name, value) for name, value in kwargs.items()}


def is_wrapped(form: CallForm) -> bool:
    return any(wrapping for _, wrapping in form)


def has_tensors_first(form: CallForm) -> bool:
    return all(position == number for number, (position, _) in enumerate(form))
