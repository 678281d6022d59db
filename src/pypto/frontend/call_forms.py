"""Where a call has its tensors. Below `jit`, every call has them first, and its *form* tells where they were."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pypto.ir.dtype import DataType
from pypto.language.enums import TileOpFormat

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


CallForm = tuple[tuple[Position, Wrapping | None], ...]


def tensors_first(
    args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str]
) -> tuple[CallForm, tuple[Any, ...], dict[str, Any]]:
    """`names` are the function's parameters, in whose order the tensors come. Dynamo reads this too."""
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
    """These positions count constants alone."""
    return dict([*enumerate(args), *kwargs.items()])


def with_constants(
    args: Sequence[Any], kwargs: dict[str, Any], values: Mapping[Position, object]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's constants, with other values in some positions."""
    replaced = tuple([values.get(position, value) for position, value in enumerate(args)])
    return replaced, {name: values.get(name, value) for name, value in kwargs.items()}


def is_wrapped(form: CallForm) -> bool:
    return any(wrapping for _, wrapping in form)


def has_tensors_first(form: CallForm) -> bool:
    return all(position == number for number, (position, _) in enumerate(form))
