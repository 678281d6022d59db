"""Matches the arguments of a call to a function's parameters, and their classes to its annotations."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from pypto.error import type_error
from pypto.language.argument_errors import ARRAY_REMEDY
from pypto.language.ops.operands import is_number
from pypto.language.tensor.tensor import Tensor

AnyFunction: TypeAlias = Callable[..., Any]
Arguments: TypeAlias = Mapping[str, Any]  # by the names of the parameters
Dims: TypeAlias = int | Sequence[int] | None

signature_of = functools.cache(inspect.signature)


def listed(*given: Any) -> list[Any]:
    """Returns as a list the values that came one by one, or as one sequence."""
    return list(given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given)


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """Returns the tensors among `values`, and in the lists and tuples among them."""
    found: list[Tensor] = []
    for each in values:
        found += [each] if isinstance(each, Tensor) else tensors_in(each) if isinstance(each, list | tuple) else ()
    return found


def refuse_torch_tensors(values: Sequence[object]) -> None:
    if any(isinstance(each, torch.Tensor) for value in values for each in listed(value)):
        type_error(f"a torch.Tensor is no value of the kernel. {ARRAY_REMEDY}")


@functools.cache
def _positional_names(function: AnyFunction) -> Sequence[str]:
    """Returns the names of the parameters if all are plain ones, and otherwise none."""
    parameters = signature_of(function).parameters
    return [*parameters] if all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values()) else []


def bind(function: AnyFunction, args: Sequence[Any], kwargs: Arguments) -> Arguments | None:
    """Returns the value of every parameter, defaults included, or None if the arguments do not fit the parameters."""
    if args and not kwargs and len(args) == len(names := _positional_names(function)):  # an operator's, for speed
        return dict(zip(names, args, strict=True))
    try:
        bound = signature_of(function).bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return bound.arguments


def _is_int(value: object) -> bool:
    return isinstance(value, Tensor) or (is_number(value) and not isinstance(value, float))


def _are_ints(value: object) -> bool:
    return isinstance(value, Sequence) and all(map(_is_int, value))


def _is_operand(value: object) -> bool:
    return isinstance(value, Tensor) or is_number(value)


# What each annotation admits, and that in words. As in torch, a tensor may stand for a number.
_CLASSES: dict[str, tuple[Callable[[object], bool], str]] = {
    "Tensor": (lambda value: isinstance(value, Tensor), "a tensor"),
    "None": (lambda value: value is None, "None"),
    "str": (lambda value: isinstance(value, str), "a string"),
    "bool": (lambda value: is_number(value) and not isinstance(value, float), "a bool"),
    **dict.fromkeys(["int", "SymInt"], (_is_int, "an int")),
    **dict.fromkeys(["float", "Scalar", "Operand"], (_is_operand, "an int, a float or a pypto.Element, or a tensor")),
    **dict.fromkeys(["Sequence[int]", "Sequence[SymInt]"], (_are_ints, "a list of ints")),
    "Sizes": (lambda value: _is_int(value) or _are_ints(value), "an int or a list of ints"),
    "Dims": (lambda value: value is None or _is_int(value) or _are_ints(value), "an int, a list of ints or None"),
}


@functools.cache
def _annotations(function: AnyFunction) -> dict[str, list[str]]:
    """Returns the alternatives of each parameter's annotation. One that `_CLASSES` lacks admits anything."""
    parameters = signature_of(function).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    unions = {each.name: str(each.annotation).split(" | ") for each in named}
    return {name: kinds for name, kinds in unions.items() if set(kinds) <= set(_CLASSES)}


def mismatch(function: AnyFunction, given: Arguments) -> tuple[str, str] | None:
    """Returns the first parameter whose annotation does not admit its argument, and what it does admit."""
    for name, kinds in _annotations(function).items():
        if not any(_CLASSES[kind][0](given[name]) for kind in kinds):
            return name, " or ".join(dict.fromkeys(_CLASSES[kind][1] for kind in kinds))
    return None
