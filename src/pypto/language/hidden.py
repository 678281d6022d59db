"""Torch tensors as operands. In a jit kernel each is a *hidden argument*: a parameter that the call does not name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from pypto.error import runtime_error
from pypto.language import recording

Maker = Callable[[torch.device], torch.Tensor]


class Supplier(Protocol):
    """The front end, which adds the parameters."""

    def operand(self, tensor: torch.Tensor) -> Any: ...
    def fresh(self, make: Maker, dtype: torch.dtype, shape: Sequence[int]) -> Any: ...


class Supply:
    """The part of a recorder's state that holds its supplier. The builder has none."""

    supplier: Supplier | None = None


def _supplier() -> Supplier | None:
    return recorder.state(Supply).supplier if (recorder := recording.active()) else None


def as_operand(value: Any) -> Any:
    """Returns the kernel's `Tensor` for a torch tensor, or for each in a list or a tuple. Anything else is kept."""
    if type(value) in (list, tuple):
        items = [*map(as_operand, value)]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    return supplier.operand(value) if issubclass(type(value), torch.Tensor) and (supplier := _supplier()) else value


def as_operands(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Applies `as_operand` to the arguments of a call."""
    return tuple(map(as_operand, args)), {name: as_operand(value) for name, value in kwargs.items()}


def fresh(make: Maker, dtype: torch.dtype, shape: Sequence[int]) -> Any:
    """Returns a `Tensor` that holds what `make` gives for the call's device. It is called once for each launch."""
    supplier = _supplier() or runtime_error("only a jit kernel can be given a new tensor at each call")
    return supplier.fresh(make, dtype, shape)
