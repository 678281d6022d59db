"""What changes from one compile of a kernel to the next: numbers to leave to run time, and causes to warn of."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from pypto.frontend.parameters import RECEIVERS, Arguments, Parameters
from pypto.language.recording import warn
from pypto.tracing.definitions import users_line
from pypto.tracing.guards.guard import Guard, Guards
from pypto.tracing.guards.traced_numbers import Origin, is_number
from pypto.tracing.sameness import constant_key

MANY_COMPILES = 10
_MAX_REMEMBERED = 256

_NUMBER = (
    "A number becomes a run-time argument only if it is an argument, an attribute or an item, and Python never looks "
    "at it, as a branch, a shape or a `range` does. Use it as an operand, or pass it in a tensor"
)


def _is_finite(value: Any) -> bool:
    return is_number(value) and abs(value) < math.inf


class Changes:
    """Compares each compile of a kernel with the one before."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._last: tuple[Arguments, dict[str, Hashable]] | None = None
        self._numbers_read: list[Guard] = []
        self._changing: dict[Origin, None] = {}
        self._compiles: Counter[tuple[str, str]] | None = Counter()
        self._looked_at: dict[Hashable, frozenset[Origin]] = {}

    def candidates(self, arguments: Arguments, key: Hashable) -> list[Origin]:
        """Returns the numbers that have been seen to change, and that no trace under `key` has looked at."""
        earlier = self._last[0].given if self._last else {}
        for position, value in arguments.given.items():
            if (
                is_number(value)
                and type(old := earlier.get(position)) is type(value)
                and constant_key(old) != constant_key(value)
            ):
                self._changing[position] = None
        self._changing |= {guard.origin: None for guard in self._failing() if guard.name is not None}
        usable = (x for x in self._changing if not isinstance(x, int | str) or _is_finite(arguments.given.get(x)))
        return [origin for origin in usable if origin not in self._looked_at.get(key, ())]

    def note_looked_at(self, key: Hashable, origins: frozenset[Origin]) -> None:
        if len(self._looked_at) >= _MAX_REMEMBERED:
            self._looked_at.clear()
        self._looked_at[key] = self._looked_at.get(key, frozenset()) | origins

    def _failing(self) -> list[Guard]:
        return [guard for guard in self._numbers_read if not Guards([guard]).hold()]

    def note_trace(self, arguments: Arguments, guards: Guards, at_run_time: frozenset[Origin], why_static: str) -> None:
        """Remembers a compile. Warns, once, when one cause has led to `MANY_COMPILES`."""
        free = {self._parameters.name_of_constant(x) for x in at_run_time if isinstance(x, int | str)}
        keys = {name: constant_key(value) for name, value in arguments.constants.items() if name not in RECEIVERS}
        if self._compiles is not None and self._last:
            self._compiles.update(self._causes(arguments, {k: v for k, v in keys.items() if k not in free}))
            self._compiles.update([("a dynamic size", f"It has to be static: {why_static}")] if why_static else [])
            for (cause, remedy), count in self._compiles.most_common(1):
                if count >= MANY_COMPILES:
                    self._compiles = None
                    warn(f"`{self._parameters.name}` keeps compiling, because {cause} changes. {remedy}", users_line())
        numbers = {position: value if is_number(value) else None for position, value in arguments.given.items()}
        args, kwargs = arguments.replacing(numbers)  # which keeps none of the program's objects alive
        self._last = Arguments((), arguments.types, [], args, kwargs, {}), {k: hash(v) for k, v in keys.items()}
        self._numbers_read = [guard for guard in guards if is_number(guard.value)]
        if len(self._changing) > _MAX_REMEMBERED:
            self._changing.clear()

    def _causes(self, arguments: Arguments, keys: dict[str, Hashable]) -> Iterator[tuple[str, str]]:
        """Yields each thing that differs from the last compile, with a remedy."""
        assert self._last
        earlier, hashes = self._last
        for name in (name for name, key in keys.items() if hash(key) != hashes.get(name)):
            remedy = _NUMBER if is_number(arguments.constants[name]) else "Pass what changes in it as plain numbers"
            yield f"the argument `{name}`", remedy
        for parameter, old, new in zip(self._parameters.tensors, earlier.types, arguments.types, strict=True):
            if old.shape != new.shape and len(old.shape) == len(new.shape):
                yield f"the shape of `{parameter.name}`", "Make the axes that vary pypto.DYNAMIC"
        for guard in self._failing():
            yield "a number that it reads" if guard.name in (None, "") else f"`{guard.name}`, which it reads,", _NUMBER
