"""The table of ATen operators: the spellings that take ATen's arguments, and the entries that only ATen calls.

A key is an operator's name, as in "add", or that of one overload, as in "repeat_interleave.Tensor". An entry that has
no spelling is a *lowering* if it records IR from `Tensor`s, and a *decomposition* if it calls other torch functions:

    @lowering("alias", is_view=True)
    def alias(x: Tensor) -> Tensor: ...

    @decomposition("diagonal_scatter")
    def diagonal_scatter(x: torch.Tensor, source: torch.Tensor, offset: int = 0, ...) -> torch.Tensor: ...
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from pypto.language.torch_spellings.arguments import AnyFunction
from pypto.language.torch_spellings.table import SPELLINGS, TorchSpelling

F = TypeVar("F", bound=AnyFunction)

Entry: TypeAlias = TorchSpelling | AnyFunction

# Of several entries, the first that is for the arguments is used.
OPERATORS: dict[str, list[Entry]] = {name: [each] for name, each in SPELLINGS.items() if each.is_aten}


def lowering(names: str, **rules: Any) -> Callable[[F], F]:
    """Returns a decorator that enters a function of `Tensor`s. `rules` are the fields of `TorchSpelling`."""

    def enter(compute: F) -> F:
        for name in names.split():
            OPERATORS.setdefault(name, []).append(TorchSpelling(name, compute, **rules))
        return compute

    return enter


def decomposition(names: str) -> Callable[[F], F]:
    """Returns a decorator that enters a function of torch's tensors.

    `NotImplemented` from it leaves the call to torch's own.
    """

    def enter(decompose: F) -> F:
        for name in names.split():
            OPERATORS.setdefault(name, []).append(decompose)
        return decompose

    return enter
