"""The spellings, by torch's names for them. Their parameters have torch's names too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

SPELLINGS: dict[str, Callable[..., Any]] = {}


def spelling(names: str) -> Callable[[F], F]:
    """Enters a function under each of `names`. If its first parameter is `input`, it is a method too."""

    def enter(function: F) -> F:
        SPELLINGS.update(dict.fromkeys(names.split(), function))
        return function

    return enter


def spell_each(functions: dict[str, Callable[..., Any]], adapt: Callable[[Any], Any] = lambda each: each) -> None:
    for names, function in functions.items():
        spelling(names)(adapt(function))
