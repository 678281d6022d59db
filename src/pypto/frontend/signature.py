"""A kernel's parameters, and the checks of a call's arguments against them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pypto.error import PyptoGeneralError, type_error, value_error
from pypto.ir.dtype import DataType
from pypto.ir.expr import Var
from pypto.language.enums import StatusType, TileOpFormat
from pypto.language.scalar import SymbolicScalar
from pypto.language.tensor import MAX_RANK, Tensor
from pypto.runtime import dtypes
from pypto.runtime.formats import is_nz
from pypto.runtime.routing import HOST


class ArgumentType(NamedTuple):
    """All that a compiled variant knows of a tensor. A dynamic extent is None."""

    dtype: DataType
    format: TileOpFormat
    shape: tuple[int | None, ...]


def require_plain(tensor: object, what: str) -> torch.Tensor:
    """A tensor whose elements lie in row-major order at `data_ptr()`."""
    if not isinstance(tensor, torch.Tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        type_error(f"{what} must be a torch.Tensor with memory of its own, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_contiguous() or tensor.is_neg():
        value_error(f"{what} is not contiguous. Pass `.contiguous()` of an input; an output needs contiguous memory")
    if tensor.dim() > MAX_RANK:
        value_error(f"{what} has {tensor.dim()} axes, and the limit is {MAX_RANK}")
    return tensor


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
class TensorParameter:
    name: str
    dtype: DataType | None
    format: TileOpFormat | None
    extents: tuple[int | StatusType, ...]
    exact_rank: bool
    symbols: Mapping[int, Var]

    @classmethod
    def annotated(cls, name: str, annotation: Tensor) -> TensorParameter:
        written = [extent for extent in annotation.declared_shape if extent is not ...]
        symbols = {
            axis: extent.expr.atom
            for axis, extent in enumerate(written)
            if isinstance(extent, SymbolicScalar) and isinstance(extent.expr.atom, Var)
        }
        extents = tuple(StatusType.DYNAMIC if isinstance(x, SymbolicScalar) or x == -1 else x for x in written)
        exact = bool(written) and not any(x is ... or isinstance(x, StatusType) for x in annotation.declared_shape)
        return cls(name, annotation.declared_dtype, annotation.declared_format, extents, exact, symbols)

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


class Signature:
    def __init__(self, function: Callable[..., object], namespace: Mapping[str, Any]) -> None:
        self._name, self._signature = function.__name__, inspect.signature(function)
        self.tensors: list[TensorParameter] = []
        for position, (name, parameter) in enumerate(self._signature.parameters.items()):
            annotation = self._evaluated(parameter.annotation, inspect.unwrap(function).__globals__, namespace)
            if isinstance(annotation := Tensor() if annotation is Tensor else annotation, Tensor):
                if position != len(self.tensors) or parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
                    type_error(f"tensor parameter `{name}` of `{self._name}` must be positional, before every constant")
                self.tensors.append(TensorParameter.annotated(name, annotation))
        self.has_constants = len(self._signature.parameters) > len(self.tensors)

    @staticmethod
    def _evaluated(annotation: object, globals_: dict[str, Any], namespace: Mapping[str, Any]) -> object:
        if not isinstance(annotation, str):
            return annotation
        try:
            return eval(annotation, globals_, namespace)
        except NameError as error:
            # A constant's type may exist for type checkers only.
            return type_error(f"in annotation `{annotation}`: {error}") if "tensor" in annotation.lower() else None

    def constants(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """The value of each constant parameter in a call, defaults included."""
        if by_keyword := [each.name for each in self.tensors if each.name in kwargs]:
            type_error(f"`{self._name}` takes its tensors by position, but got `{by_keyword[0]}` by keyword")
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            type_error(f"`{self._name}({', '.join(self._signature.parameters)})`: {error}")
        bound.apply_defaults()
        constants = list(bound.arguments.items())[len(self.tensors) :]
        for name, value in constants:
            if isinstance(value, torch.Tensor):
                type_error(f"`{name}` of `{self._name}` is a constant, but got a tensor. Annotate it with pypto.Tensor")
        return [value for _, value in constants]
