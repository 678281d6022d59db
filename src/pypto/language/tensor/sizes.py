"""The value of `Tensor.shape`."""

from __future__ import annotations

import math
from typing import Any

from pypto.language.recording import note_extension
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
        note_extension("shape_numel")
        return math.prod(self)


class NoSizes(Sizes):
    """The shape of a tensor with no axes. It is `[1]` to PyPTO's operations, and empty to the program.

    On Ascend an argument with no axes has shape `[1]`, so the empty one still equals that list and has that item.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> Any:
        return super().__eq__(other) or (isinstance(other, list) and [*other] == [1])

    def __getitem__(self, key: Any) -> Any:
        return 1 if type(key) is int and key in (0, -1) else super().__getitem__(key)


def with_an_axis(shape: Any) -> Any:
    """Returns a shape as PyPTO's operations take it."""
    return [1] if isinstance(shape, NoSizes) else shape
