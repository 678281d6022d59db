"""The value of `Tensor.shape`."""

from __future__ import annotations

import math
from typing import Any

from pypto.language.scalars.floats import is_run_time


class Sizes(list[Any]):
    """A list in PyPTO, and a tuple in PyTorch. It joins and equals both, so `x.shape == (4, 8)` is never misleading."""

    __slots__ = ()

    def __eq__(self, other: object) -> Any:
        """Compares with a list or a tuple. The result is a run-time truth value if it depends on a dynamic size."""
        if not isinstance(other, list | tuple):
            return NotImplemented
        tests = [a is b or a == b for a, b in zip(self, other, strict=False)]
        doubts = [each for each in tests if is_run_time(each)]
        if len(self) != len(other) or not all(each for each in tests if not is_run_time(each)):
            return False
        return math.prod(doubts) if doubts else True

    def __ne__(self, other: object) -> Any:
        is_equal = self.__eq__(other)
        return is_equal if is_equal is NotImplemented else is_equal == 0

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Sizes(found) if isinstance(key, slice) else found

    def __add__(self, other: Any) -> Any:
        return Sizes([*self, *other]) if isinstance(other, list | tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Sizes([*other, *self]) if isinstance(other, tuple) else NotImplemented

    def numel(self) -> Any:
        return math.prod(self)


class NoSizes(Sizes):
    """The `[1]` of a tensor that has no axes in PyTorch. What is given this shape has none either."""

    __slots__ = ()
