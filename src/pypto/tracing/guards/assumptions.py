"""What a compiled variant assumed: the values of its constants, and of all that it read from Python."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pypto.tracing.introspection import UNBOUND, is_plain
from pypto.tracing.sameness import is_same


class Guard(NamedTuple):
    """`read` repeats something that the trace did, and `value` is what that gave."""

    read: Callable[[], object]
    value: object


class Guards:
    def __init__(self, guards: Iterable[Guard]) -> None:
        guards = list(guards)
        self._reads, self._values = [each.read for each in guards], [each.value for each in guards]

    def __iter__(self) -> Iterator[Guard]:
        return map(Guard, self._reads, self._values)

    def objects(self) -> list[object]:
        """The program's objects that these keep alive."""
        return [value for value in self._values if not is_plain(value) and value is not UNBOUND]

    def replaced_objects(self) -> list[object]:
        """Those that the program has put others in the place of."""
        kept = {id(each) for each in self.objects()}
        return [guard.value for guard in self if id(guard.value) in kept and not Guards([guard]).hold()]

    def hold(self) -> bool:
        """The usual answer runs no Python."""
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
