"""Guards: the checks, at each call, that what a variant's trace read from Python is unchanged."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from pypto.tracing.introspection import UNBOUND, is_plain
from pypto.tracing.sameness import is_same


class Guard(NamedTuple):
    """`read` repeats something that the trace did with `owner`, and `value` is what that gave."""

    read: Callable[[], object]
    value: object
    owner: object = None
    how: Hashable = None  # which tells the guards on one owner apart: a name, `(key,)` for an item, or anything else

    @property
    def name(self) -> object:
        """The name or the key that is read. It is None for a guard on anything else."""
        match self.how:
            case (str() as name) | (name,):
                return name
        return None

    @property
    def origin(self) -> Hashable:
        return id(self.owner), self.how


class Guards:
    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = list(guards)
        self._reads, self._values = [x.read for x in self._guards], [x.value for x in self._guards]

    def __iter__(self) -> Iterator[Guard]:
        return (guard._replace(value=value) for guard, value in zip(self._guards, self._values, strict=True))

    def objects(self) -> list[object]:
        """Returns the program's objects that the guards keep alive."""
        return [value for value in self._values if not is_plain(value) and value is not UNBOUND]

    def replaced_objects(self) -> list[object]:
        """Returns those of `objects` that the program has since replaced with others."""
        kept = {id(each) for each in self.objects()}
        return [guard.value for guard in self if id(guard.value) in kept and not Guards([guard]).hold()]

    def hold(self) -> bool:
        """Whether every read gives the same value as before. If it gives the very same object, no Python runs."""
        try:
            if all(map(operator.is_, map(operator.call, self._reads), self._values)):
                return True
            values = []
            for read, then in zip(self._reads, self._values, strict=True):
                values.append(read())
                if not is_same(values[-1], then):
                    return False
        except Exception:  # tracing again will meet it, at the user's line
            return False
        self._values = values  # equal numbers in new objects
        return True
