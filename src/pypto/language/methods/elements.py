"""An element such as `x[-1]` is a run-time number. It becomes a tensor with no axes where torch would need one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pypto.error import type_error
from pypto.language import tiles
from pypto.language.recording import note_extension
from pypto.language.scalars.kinds import RunTimeNumber
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.arguments import AnyFunction, Arguments, signature_of, tensors_in
from pypto.language.torch_spellings.empties import shape_for_programs
from pypto.language.torch_spellings.factories import without_axes

_ONLY_TENSORS = {"Tensor", "Tensor | None", "Sequence[Tensor]"}


def is_element(value: object) -> bool:
    """Whether a value is a number that would be a tensor in torch: an element, or a result of arithmetic on one."""
    return isinstance(value, RunTimeNumber) and value.dtype_in_torch is not None


def as_tensor(value: Any) -> Any:
    """Returns an element, or each in a list or a tuple, as a tensor. Anything else is kept."""
    if type(value) in (list, tuple):
        return type(value)(map(as_tensor, value))
    if not is_element(value):
        return value
    note_extension("element_as_tensor")
    number = value.as_number() if hasattr(type(value), "as_number") else value
    result = without_axes(Tensor.of(tiles.fill(number, value.dtype_in_torch, (1,))))
    result.declared.is_torchs = True
    return result


def attribute(number: RunTimeNumber, name: str) -> Any:
    """Returns what torch's tensor with no axes has under this name."""
    if name.startswith("_") or not (is_element(number) and hasattr(torch.Tensor, name)):
        raise AttributeError(f"{type(number).__name__!r} object has no attribute {name!r}", name=name, obj=number)
    if name.endswith("_"):
        type_error(f"`{name}` would change only a copy of this element. Write `t[i] = t[i].{name[:-1]}(...)`")
    tensor = as_tensor(number)
    return shape_for_programs(tensor) if name == "shape" else getattr(tensor, name)


def with_tensors(compute: AnyFunction | None, args: Sequence[Any], kwargs: Arguments) -> tuple[Any, Arguments]:
    """Returns the arguments, with a tensor for each element that `compute` cannot take as a number.

    That is the first operand, and any whose parameter takes only tensors.
    """
    parameters = [*signature_of(compute).parameters.values()] if compute else []
    needs = {each.name: each.annotation in _ONLY_TENSORS for each in parameters}
    by_position = [*needs.values(), *[parameters[-1].annotation == "Tensor" if parameters else False] * len(args)]
    has_tensor = bool(tensors_in([*args, *kwargs.values()]))

    def converted(value: Any, is_needed: bool) -> Any:
        is_float = is_element(value) and value.dtype_in_torch.is_float
        return as_tensor(value) if is_needed or (is_float and not (compute and has_tensor)) else value

    given = [converted(each, not at or by_position[at]) for at, each in enumerate(args)]
    return given, {name: converted(each, needs.get(name, False)) for name, each in kwargs.items()}
