"""A kernel's parameters, and the checks of a call's arguments against them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch

from pypto.error import type_error, value_error
from pypto.frontend import trees, whole_modules
from pypto.frontend.call_forms import (
    CallForm,
    CallSyntax,
    HasSource,
    Place,
    Position,
    Wrapping,
    as_given,
    constants_by_position,
    format_of,
    is_wrapped,
    with_constants,
)
from pypto.ir.dtype import DataType
from pypto.ir.expr import Var
from pypto.language.enums import StatusType, TileOpFormat
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor, TensorAnnotation
from pypto.language.torch_spellings.autocast import AutocastMode
from pypto.runtime import dtypes, routing
from pypto.runtime.torch_tensors import require_plain
from pypto.tracing.definitions import Definition

RECEIVERS = ("self", "cls")  # the names of a first parameter that make a kernel a method

_UNMIXED = "In one call, every tensor must be a torch.Tensor, or every one a result of pypto.from_torch"


class ArgumentType(NamedTuple):
    """All that a compiled variant knows of a tensor. A dynamic extent is None."""

    dtype: DataType
    format: TileOpFormat
    shape: tuple[int | None, ...]
    zero_dim: ZeroDim = ZeroDim.NO


def hidden_type(dtype: torch.dtype, shape: Sequence[int]) -> ArgumentType:
    """Returns the type of a hidden argument, whose sizes are all static."""
    ours, sizes = dtypes.dtype_from(dtype), [*shape] or [1]
    sizes[-1] *= 2 if ours in dtypes.PAIRED else 1
    return ArgumentType(ours, TileOpFormat.TILEOP_ND, tuple(sizes), ZeroDim.NO if shape else ZeroDim.IN_METHODS_TOO)


@dataclass(frozen=True)
class AnnotatedParameter:
    name: str
    dtype: DataType | None
    format: TileOpFormat | None
    extents: tuple[int | StatusType, ...]
    exact_rank: bool
    symbols: Mapping[int, Var]
    dtype_is_lost: bool  # the annotation names one, by a variable that no longer exists

    @classmethod
    def of(cls, name: str, annotation: Tensor, dtype_is_lost: bool) -> AnnotatedParameter:
        written = [extent for extent in annotation.declared.shape if extent is not ...]
        symbols = {
            axis: extent.expr.atom
            for axis, extent in enumerate(written)
            if isinstance(extent, SymbolicScalar) and isinstance(extent.expr.atom, Var)
        }
        extents = tuple(x if isinstance(x, int | StatusType) and x != -1 else StatusType.DYNAMIC for x in written)
        exact = bool(written) and not any(x is ... or isinstance(x, StatusType) for x in annotation.declared.shape)
        return cls(name, annotation.declared.dtype, annotation.declared.format, extents, exact, symbols, dtype_is_lost)

    def check(self, argument: object) -> tuple[ArgumentType, tuple[int, ...]]:
        """Returns the argument's type and its extents, or raises if it is not what the annotation says."""
        tensor = require_plain(argument, f"the argument for `{self.name}`")
        if self.dtype_is_lost and tensor.dtype is torch.uint8:  # which may hold several of ours
            type_error(f"the dtype in the annotation of `{self.name}` is out of reach. Apply jit where the `def` is")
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
        mark = ZeroDim.IN_SPELLINGS if self.extents else ZeroDim.IN_METHODS_TOO
        return ArgumentType(dtype, self.format or actual, shape, ZeroDim.NO if tensor.dim() or dynamic else mark), sizes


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
        mark = ZeroDim.NO if tensor.dim() or dynamic_axes else ZeroDim.IN_SPELLINGS
        return ArgumentType(dtype, format or format_of(tensor), shape, mark), sizes


Parameter = AnnotatedParameter | DeclaredParameter


class Arguments(NamedTuple):
    """A call that has passed the checks."""

    tensors: Sequence[torch.Tensor]
    types: tuple[ArgumentType, ...]
    shapes: list[tuple[int, ...]]
    args: tuple[Any, ...]  # the constants that were given by position
    kwargs: dict[str, Any]
    constants: dict[str, object]  # all of them by name, defaults included
    device: torch.device = routing.HOST
    autocast: AutocastMode = AutocastMode()

    def on_device_of(self, tensors: Sequence[torch.Tensor]) -> Arguments:
        """Returns the call as it is made where these tensors are, in this thread's mode of autocast."""
        device = tensors[0].device if tensors and not tensors[0].is_meta else routing.HOST
        return self._replace(device=device, autocast=AutocastMode.on(device))

    def as_static(self) -> Arguments:
        pairs = zip(self.types, self.shapes, strict=True)
        return self._replace(types=tuple(each._replace(shape=shape) for each, shape in pairs))

    @property
    def given(self) -> dict[Position, Any]:
        return constants_by_position(self.args, self.kwargs)

    def replacing(self, values: Mapping[Position, object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return with_constants(self.args, self.kwargs, values)


def call_syntax(function: Callable[..., object], definition: Definition) -> CallSyntax:
    parameters = inspect.signature(function).parameters
    names, positions = CallSyntax(tuple(parameters)), list[Position]()
    for number, (name, each) in enumerate(parameters.items()):
        if each.kind is each.VAR_POSITIONAL and definition.takes_tensors(name):
            names = names._replace(more_positions=number)
        elif each.kind is each.VAR_KEYWORD and definition.takes_tensors(name):
            names = names._replace(has_more_keywords=True)
        elif definition.holds_tensors(name) and name not in RECEIVERS:
            positions += [name] if each.kind is each.KEYWORD_ONLY else [name, number]
    return names._replace(trees=tuple(positions))


class Parameters:
    """A function's parameters, for calls of one form. Those that get a tensor need an annotation or `from_torch`."""

    def __init__(self, function: Callable[..., object], definition: Definition, form: CallForm) -> None:
        self.name, self._signature, self.form = function.__name__, inspect.signature(function), form
        self.is_annotated = not is_wrapped(form)
        parameters = self._signature.parameters
        self._positional = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._rest = {x.kind: name for name, x in parameters.items() if x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
        self.definition, self._outer_form = definition, tuple(x for x in form if not isinstance(x[0], tuple))
        self._annotated = self._annotated_parameters(definition) if self.is_annotated else {}
        self._bound(
            self._signature.bind_partial, [None] * max((x + 1 for x, _ in form if isinstance(x, int)), default=0)
        )
        # A module's kernel has no annotations to say which axes are dynamic, so those are the ones seen to change.
        self.learns_sizes = function is whole_modules.forward
        self._sizes_seen: dict[tuple[int, int], tuple[int | None, ...]] = {}  # by the tensor's number and its rank
        self.tensors = [self._tensor(place, wrapping) for place, wrapping in form]

    def _annotated_parameters(self, definition: Definition) -> dict[str, AnnotatedParameter]:
        found, follows_constant = {}, False
        for number, (name, parameter) in enumerate(self._signature.parameters.items()):
            is_required = name in self._positional and parameter.default is parameter.empty
            if (annotation := definition.tensor(name)) is None or name in self._rest.values():
                has_tensors = definition.holds_tensors(name) or definition.is_module(name)
                follows_constant |= is_required and not has_tensors and (number > 0 or name not in RECEIVERS)
            elif follows_constant and is_required:
                type_error(f"tensor parameter `{name}` of `{self.name}` must be positional, before every constant")
            else:
                found[name] = AnnotatedParameter.of(name, annotation, name in definition.lost_dtypes)
        return found

    def name_at(self, position: Position) -> str:
        if isinstance(position, str):
            return position
        return self._positional[position] if position < len(self._positional) else f"argument{position}"

    def name_of_constant(self, position: Position) -> str:
        if isinstance(position, str):
            return position
        taken = {at for at, _ in self.form}
        return self.name_at([at for at in range(position + len(taken) + 1) if at not in taken][position])

    def _tensor(self, place: Place, wrapping: Wrapping | None) -> Parameter:
        position, path = (place[0], place[1:]) if isinstance(place, tuple) else (place, ())
        name = trees.text_of(parameter := self.name_at(position), path)
        if wrapping:
            return DeclaredParameter(name, wrapping)
        if name in self._annotated:
            return self._annotated[name]
        if parameter not in self._signature.parameters or parameter in self._rest.values():
            kind = inspect.Parameter.VAR_KEYWORD if isinstance(position, str) else inspect.Parameter.VAR_POSITIONAL
            parameter = self._rest.get(kind, "")
        if not (path or (self.is_annotated and self.definition.takes_tensors(parameter))):
            self._refuse_tensor(name)
        return AnnotatedParameter.of(name, self.definition.part(parameter, path), False)

    def _refuse_tensor(self, name: str) -> NoReturn:
        remedy = "Annotate it with pypto.Tensor" if self.is_annotated else _UNMIXED
        type_error(f"`{name}` of `{self.name}` is a constant, but got a tensor. {remedy}")

    def _bound(self, bind: Callable[..., inspect.BoundArguments], args: Sequence[object], /, **kwargs: object) -> Any:
        try:
            return bind(*args, **kwargs)
        except TypeError as error:
            type_error(f"`{self.name}({', '.join(self._signature.parameters)})`: {error}")

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Checks a call, whose arguments have the tensors first."""
        tensors, others = args[: len(self.tensors)], args[len(self.tensors) :]
        constants = self.constants(others, kwargs)
        checked = [each.check(tensor) for each, tensor in zip(self.tensors, tensors, strict=True)]
        types, shapes = tuple(each for each, _ in checked), [shape for _, shape in checked]
        types = tuple(itertools.starmap(self._as_learnt, enumerate(types))) if self.learns_sizes else types
        return Arguments(tensors, types, shapes, others, kwargs, constants).on_device_of(tensors)

    def _as_learnt(self, number: int, kind: ArgumentType) -> ArgumentType:
        if kind.zero_dim:
            return kind
        seen = self._sizes_seen.get(key := (number, len(kind.shape)), kind.shape)
        self._sizes_seen[key] = tuple(a if a == b else None for a, b in zip(seen, kind.shape, strict=True))
        return kind._replace(shape=self._sizes_seen[key])

    def constants(self, args: Sequence[object], kwargs: dict[str, Any]) -> dict[str, object]:
        names = {each.name for each in self.tensors}
        args, kwargs = as_given(self._outer_form, [None] * len(self._outer_form), args, kwargs)
        bound = self._bound(self._signature.bind, args, **kwargs)
        bound.apply_defaults()
        constants = {name: value for name, value in bound.arguments.items() if name not in names}
        for name, value in (kwargs | constants).items():
            if isinstance(value, torch.Tensor | HasSource):
                self._refuse_tensor(name)
            if name in self._annotated and value is not None:
                require_plain(value, f"the argument for `{name}`")
            if isinstance(value, Tensor) and not value.is_empty() and not self.is_annotated:
                type_error(f"`{name}` of `{self.name}` got a pypto.Tensor that has no data. {_UNMIXED}")
        return constants

    def absent(self, arguments: Arguments) -> list[str]:
        """Returns the tensor parameters that got None."""
        return [name for name in self._annotated if name in arguments.constants]

    def extensions(self, arguments: Arguments) -> Iterator[tuple[str, str]]:
        """Yields each row of the table of differences that this call uses, with the parameter's name."""
        for each, (position, _), tensor in zip(self.tensors, self.form, arguments.tensors, strict=True):
            if each.name not in self._signature.parameters and (self.is_annotated or isinstance(position, tuple)):
                yield "containers", ""
            elif isinstance(position, str):
                yield "by_keyword", each.name
            if not tensor.is_contiguous():
                yield "not_contiguous", each.name
            written = self._signature.parameters[each.name].annotation if each.name in self._annotated else Tensor()
            if not isinstance(written, Tensor):
                yield "string_annotation" if isinstance(written, str) else "bare_annotation", each.name
            elif isinstance(written, TensorAnnotation) and not written.declared.dtype and tensor.dtype != torch.float32:
                yield "no_dtype", each.name
        for name in self.absent(arguments):
            yield "absent_tensor", name
        if list(self._annotated) != self._positional[: len(self._annotated)]:
            yield "tensors_not_first", ""
        if not self.is_annotated:
            yield "from_torch_call", ""
