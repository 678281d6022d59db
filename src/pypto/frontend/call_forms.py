"""How a call passes its tensors: in which positions, and whether through `from_torch`. That is the call's *form*.

Below the decorators every call has its tensors first. `kernel(x, 2.0, out=y)` becomes the arguments `(x, y, 2.0)`, with
the form `((0, None), ("out", None))`. A tensor in a list or its like has a path too, and leaves None there:
`kernel([a, b])` becomes `(a, b, [None, None])`, with `(((0, (0,)), None), ((0, (1,)), None))`.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from pypto.error import FeError, type_error
from pypto.frontend import trees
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


Place = Position | tuple[Any, ...]  # a position, or one followed by a path
CallForm = tuple[tuple[Place, Wrapping | None], ...]


class CallSyntax(NamedTuple):
    """A function's parameters, and the positions and keywords at which an argument may be a tree of tensors."""

    in_order: tuple[str, ...]
    trees: tuple[Position, ...] = ()
    more_positions: int | None = None  # the first that goes to `*args`, if those may be trees
    has_more_keywords: bool = False  # and likewise `**kwargs`

    def takes_tree(self, position: Position) -> bool:
        if isinstance(position, str):
            return position in self.trees or (self.has_more_keywords and position not in self.in_order)
        return position in self.trees or (self.more_positions is not None and position >= self.more_positions)


def tensors_first(
    args: tuple[Any, ...], kwargs: dict[str, Any], names: CallSyntax
) -> tuple[CallForm, tuple[Any, ...], dict[str, Any]]:
    """Returns a call's form, and its arguments with the tensors first, in the order of `names`. Dynamo runs this."""
    form: list[tuple[Place, Wrapping | None]] = []
    tensors, constants, keywords = [], [], dict(kwargs)

    def take(place: Any, leaf: Any) -> Any:
        if not isinstance(leaf, (torch.Tensor, HasSource)):
            return leaf
        form.append((place, leaf.wrapping if isinstance(leaf, HasSource) else None))
        tensors.append(leaf.source if isinstance(leaf, HasSource) else leaf)
        return None

    given: list[tuple[Position, Any]] = [*enumerate(args)]
    if kwargs:
        given += [(name, kwargs[name]) for name in names.in_order if name in kwargs]
        given += [(name, each) for name, each in kwargs.items() if name not in names.in_order]
    for position, each in given:
        if isinstance(each, (torch.Tensor, HasSource)):
            take(position, each)
            if isinstance(position, str):
                del keywords[position]
            continue
        rest = trees.mapped(take, each, (position,)) if names.takes_tree(position) else each  # type: ignore[arg-type]
        if isinstance(position, str):
            keywords[position] = rest
        else:
            constants.append(rest)
    return tuple(form), (*tensors, *constants), keywords


def as_given(
    form: CallForm, tensors: Sequence[object], constants: Sequence[object], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Undoes `tensors_first`. A tree that holds tensors is a new object."""
    args, keywords, in_trees = list(constants), dict(kwargs), {}
    for (place, _), tensor in zip(form, tensors, strict=True):
        if isinstance(place, tuple):
            in_trees[place] = tensor
        elif isinstance(place, str):
            keywords[place] = tensor
        else:
            args.insert(place, tensor)
    for position in {place[0] for place in in_trees}:
        holder: Any = keywords if isinstance(position, str) else args
        holder[position] = trees.mapped(in_trees.get, holder[position], (position,))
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
