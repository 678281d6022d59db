"""The spellings, by torch's names for them. Their parameters have torch's names too."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pypto.language.tensor.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

SPELLINGS: dict[str, Callable[..., Any]] = {}

# In torch the results of these may be their input, or a view of it. All others are new tensors.
_VIEWS = """
    view view_as reshape reshape_as flatten ravel unflatten squeeze unsqueeze expand expand_as broadcast_to permute t T
    broadcast_tensors meshgrid movedim moveaxis transpose swapaxes swapdims mT narrow select split split_with_sizes
    chunk tensor_split hsplit vsplit unbind unfold diagonal contiguous detach positive dropout to type type_as float
    double half bfloat16 long int short char byte bool
"""
SHARING = frozenset(_VIEWS.split())


def spelling(names: str) -> Callable[[F], F]:
    """Enters a function under each of `names`. If its first parameter is `input`, it is a method too."""

    def enter(function: F) -> F:
        SPELLINGS.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def by_name(entries: dict[str, T]) -> dict[str, T]:
    """Returns a table with a key for each word in the keys of `entries`."""
    return {name: entry for names, entry in entries.items() for name in names.split()}


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """Returns the tensors among `values`, and in the lists and tuples among them."""
    nested = (tensors_in(each) if isinstance(each, list | tuple) else [each] for each in values)
    return [each for items in nested for each in items if isinstance(each, Tensor)]


def spell_each(functions: dict[str, Callable[..., Any]], adapt: Callable[[Any], Any] = lambda each: each) -> None:
    for names, function in functions.items():
        spelling(names)(adapt(function))
