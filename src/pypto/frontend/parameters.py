"""A kernel's parameters, and the checks of a call's arguments against them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pypto.error import PyptoGeneralError, type_error, value_error
from pypto.frontend.definitions import Definition
from pypto.frontend.torch_tensors import require_plain
from pypto.ir.dtype import DataType
from pypto.ir.expr import Var
from pypto.language.enums import StatusType, TileOpFormat
from pypto.language.scalar import SymbolicScalar
from pypto.language.tensor import Tensor
from pypto.runtime import dtypes
from pypto.runtime.formats import is_nz
from pypto.runtime.routing import HOST

_UNMIXED = "In one call, every tensor must be a torch.Tensor, or every one a result of pypto.from_torch"


class ArgumentType(NamedTuple):
    """All that a compiled variant knows of a tensor. A dynamic extent is None."""

    dtype: DataType
    format: TileOpFormat
    shape: tuple[int | None, ...]


def format_of(tensor: torch.Tensor) -> TileOpFormat:
    return TileOpFormat.TILEOP_NZ if not tensor.is_cpu and is_nz(tensor) else TileOpFormat.TILEOP_ND


def common_device(devices: set[torch.device]) -> torch.device:
    """The one device of a call's tensors."""
    if len(devices) > 1:
        names = ", ".join(sorted(map(str, devices)))
        raise PyptoGeneralError(RuntimeError(f"the tensors are on different devices ({names}). Move them to one"))
    device = next(iter(devices), HOST)
    if device.type not in ("cpu", "npu", "cuda"):
        raise PyptoGeneralError(RuntimeError(f"kernels run on `cpu`, `npu` and `cuda` tensors, not on `{device}`"))
    return device


@dataclass(frozen=True)
class AnnotatedParameter:
    name: str
    dtype: DataType | None
    format: TileOpFormat | None
    extents: tuple[int | StatusType, ...]
    exact_rank: bool
    symbols: Mapping[int, Var]

    @classmethod
    def of(cls, name: str, annotation: Tensor) -> AnnotatedParameter:
        written = [extent for extent in annotation.declared.shape if extent is not ...]
        symbols = {
            axis: extent.expr.atom
            for axis, extent in enumerate(written)
            if isinstance(extent, SymbolicScalar) and isinstance(extent.expr.atom, Var)
        }
        extents = tuple(StatusType.DYNAMIC if isinstance(x, SymbolicScalar) or x == -1 else x for x in written)
        exact = bool(written) and not any(x is ... or isinstance(x, StatusType) for x in annotation.declared.shape)
        return cls(name, annotation.declared.dtype, annotation.declared.format, extents, exact, symbols)

    def check(self, argument: object) -> tuple[ArgumentType, tuple[int, ...]]:
        """The argument's type and its extents, if it is what the annotation says."""
        tensor = require_plain(argument, f"the argument for `{self.name}`")
        dtype = self.dtype or dtypes.dtype_from(tensor.dtype)
        if not dtypes.can_hold(tensor.dtype, dtype):
            type_error(
                f"the dtype {tensor.dtype} of the argument does not match the dtype {dtype.name} of `{self.name}`"
            )
        sizes = dtypes.extents_of(tensor, dtype)
        rank_fits = len(sizes) == len(self.extents) if self.exact_rank else len(sizes) >= len(self.extents)
        if not rank_fits or any(isinstance(x, int) and x != size for x, size in zip(self.extents, sizes, strict=False)):
            wanted = ", ".join(str(getattr(extent, "name", extent)) for extent in self.extents)
            value_error(f"the shape {list(sizes)} of the argument does not match the shape [{wanted}] of `{self.name}`")
        actual = format_of(tensor)
        if self.format not in (None, actual) and not tensor.is_cpu and tensor.dtype is not torch.uint8:
            value_error(f"the format {actual} of the argument does not match the format {self.format} of `{self.name}`")
        dynamic = {axis for axis, extent in enumerate(self.extents) if extent in (StatusType.DYNAMIC, StatusType.DYN)}
        shape = tuple(None if axis in dynamic else size for axis, size in enumerate(sizes))
        return ArgumentType(dtype, self.format or actual, shape), sizes


class Wrapping(NamedTuple):
    """What `from_torch` was told of a tensor. Without a format, it has the argument's."""

    dtype: DataType
    format: TileOpFormat | None
    dynamic_axes: tuple[int, ...]


Wrappings = tuple[tuple[int, Wrapping], ...]  # of a call's `from_torch` results, each with its position


@dataclass(frozen=True)
class DeclaredParameter:
    """A tensor parameter that is one because its argument came from `from_torch`."""

    name: str
    wrapping: Wrapping
    symbols: Mapping[int, Var] = field(default_factory=dict)

    def check(self, argument: object) -> tuple[ArgumentType, tuple[int, ...]]:
        tensor = require_plain(argument, f"the argument for `{self.name}`")
        dtype, format, dynamic_axes = self.wrapping
        if dtype.bytes > tensor.element_size():
            type_error(f"the {tensor.dtype} argument for `{self.name}` has too few bytes to be read as {dtype.name}")
        sizes = dtypes.extents_of(tensor, dtype)
        shape = tuple(None if axis in dynamic_axes else size for axis, size in enumerate(sizes))
        return ArgumentType(dtype, format or format_of(tensor), shape), sizes


Parameter = AnnotatedParameter | DeclaredParameter


class Arguments(NamedTuple):
    """A call that has passed the checks."""

    tensors: Sequence[torch.Tensor]
    types: tuple[ArgumentType, ...]
    shapes: list[tuple[int, ...]]
    args: tuple[Any, ...]  # the constants that were given by position
    kwargs: dict[str, Any]
    constants: list[object]  # all of them, defaults included

    def as_static(self) -> Arguments:
        pairs = zip(self.types, self.shapes, strict=True)
        return self._replace(types=tuple(each._replace(shape=shape) for each, shape in pairs))


class Parameters:
    """Which of a function's parameters are tensors: those that `wrappings` name, or else the annotated ones.

    Either way, it takes the arguments of a call with the tensors first.
    """

    def __init__(self, function: Callable[..., object], definition: Definition, wrappings: Wrappings) -> None:
        self.name, self._signature = function.__name__, inspect.signature(function)
        self.is_annotated = not wrappings
        self.tensors = self._declared(wrappings) if wrappings else self._annotated(definition)
        self._positions = [position for position, _ in wrappings] or range(len(self.tensors))

    def _annotated(self, definition: Definition) -> list[Parameter]:
        tensors: list[Parameter] = []
        for position, (name, parameter) in enumerate(self._signature.parameters.items()):
            if (annotation := definition.tensor(name)) is not None:
                if position != len(tensors) or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
                    type_error(f"tensor parameter `{name}` of `{self.name}` must be positional, before every constant")
                tensors.append(AnnotatedParameter.of(name, annotation))
        return tensors

    def _declared(self, wrappings: Wrappings) -> list[Parameter]:
        names = [name for name, each in self._signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return [DeclaredParameter(names[at] if at < len(names) else f"argument{at}", each) for at, each in wrappings]

    def in_order(self, tensors: Sequence[object], constants: Sequence[object]) -> list[object]:
        """The positional arguments as the function takes them."""
        ordered = list(constants)
        for position, tensor in zip(self._positions, tensors, strict=False):
            ordered.insert(position, tensor)
        return ordered

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        tensors, others = args[: len(self.tensors)], args[len(self.tensors) :]
        constants = self._constants(len(tensors), others, kwargs)
        checked = [each.check(tensor) for each, tensor in zip(self.tensors, tensors, strict=True)]
        types, shapes = tuple(each for each, _ in checked), [shape for _, shape in checked]
        return Arguments(tensors, types, shapes, others, kwargs, constants)

    def _constants(self, count: int, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        names = {each.name for each in self.tensors}
        if by_keyword := [name for name, value in kwargs.items() if name in names or _is_wrapped(value)]:
            type_error(f"`{self.name}` takes its tensors by position, but got `{by_keyword[0]}` by keyword")
        try:
            bound = self._signature.bind(*self.in_order([None] * count, args), **kwargs)
        except TypeError as error:
            type_error(f"`{self.name}({', '.join(self._signature.parameters)})`: {error}")
        bound.apply_defaults()
        constants = {name: value for name, value in bound.arguments.items() if name not in names}
        for name, value in constants.items():
            if isinstance(value, torch.Tensor):
                remedy = "Annotate it with pypto.Tensor" if self.is_annotated else _UNMIXED
                type_error(f"`{name}` of `{self.name}` is a constant, but got a tensor. {remedy}")
            if isinstance(value, Tensor) and not value.is_empty() and not self.is_annotated:
                type_error(f"`{name}` of `{self.name}` got a pypto.Tensor that has no data. {_UNMIXED}")
        return list(constants.values())


def _is_wrapped(value: object) -> bool:
    return isinstance(value, Tensor) and value.data_ptr is not None
