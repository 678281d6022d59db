"""The table of ATen operators. A key is an operator's name, as in "add", or an overload's, as in "nanmedian.dim".

It starts with the spellings that take ATen's arguments. Two decorators enter the operators that only ATen calls:

    @aten_spelling("alias", is_view=True)    records IR from `Tensor`s, as any spelling does
    @decomposition("diagonal_scatter")       calls other torch functions, on wrappers
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from pypto.language.torch_spellings.arguments import AnyFunction
from pypto.language.torch_spellings.table import SPELLINGS, TorchSpelling

F = TypeVar("F", bound=AnyFunction)

Entry: TypeAlias = TorchSpelling | AnyFunction

# An operator may have several entries. A call goes to the first whose parameters take its arguments.
OPERATORS: dict[str, list[Entry]] = {name: [each] for name, each in SPELLINGS.items() if each.is_aten}


def aten_spelling(names: str, **rules: Any) -> Callable[[F], F]:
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
