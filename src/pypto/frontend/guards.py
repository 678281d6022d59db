"""What a compiled variant assumed of its constants, and of the globals and closure variables that it read."""

from __future__ import annotations

import dis
import enum
import functools
import numbers
import types
from collections.abc import Collection, Hashable
from typing import Any

from pypto.frontend.helpers import is_users
from pypto.language.scalar import SymbolicScalar, symbols_in
from pypto.language.state.places import UNBOUND, Name

_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]


def constant_key(value: object) -> Hashable:
    """Equal for constants that compile alike. `1`, `1.0` and `True` do not, nor do `0.0` and `-0.0`."""
    kind = type(value)
    if kind in (int, str, bool, types.NoneType) or isinstance(value, enum.Enum):
        return kind, value
    if isinstance(value, list | tuple):
        return kind, *map(constant_key, value)
    if isinstance(value, dict):
        return kind, *map(constant_key, value.items())
    if isinstance(value, SymbolicScalar):
        defaults: dict[object, str] = {symbol: f"{symbol.default or symbol.name}" for symbol in symbols_in(value.expr)}
        return SymbolicScalar.__name__, value.is_concrete(), value.expr.show(lambda var: defaults.get(var, var.name))
    has_no_text = all(getattr(kind, name) is getattr(object, name) for name in ("__repr__", "__str__"))
    if has_no_text or isinstance(value, types.FunctionType | type):
        return Identical(value)
    if hasattr(value, "__dataclass_fields__"):
        return kind, *(constant_key(getattr(value, name, None)) for name in value.__dataclass_fields__)
    # The text of a large array leaves elements out.
    return constant_key((str(kind), value.tolist() if hasattr(value, "tolist") else str(value)))


class Identical:
    """Compares by identity, and keeps the object alive so that no other can take its address."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identical) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    """Read from the raw instructions: `dis` takes longer over a long kernel than tracing it does."""
    names, argument, raw = set(), 0, code.co_code
    for opcode, byte in zip(raw[::2], raw[1::2], strict=True):
        argument = argument << 8 | byte
        if opcode == _LOAD_GLOBAL:
            names.add(code.co_names[argument >> 1])
        if opcode != dis.EXTENDED_ARG:
            argument = 0
    return frozenset(names).union(*(_global_names(x) for x in code.co_consts if isinstance(x, types.CodeType)))


class Binding:
    """A global or a closure variable, with the value that the trace saw."""

    def __init__(self, owner: dict[str, Any] | types.CellType, name: str) -> None:
        self.owner, self.name = owner, name
        self.value = self.now()

    def now(self) -> object:
        return self.owner.get(self.name, UNBOUND) if isinstance(self.owner, dict) else Name(self.owner).get()

    def holds(self) -> bool:
        value = self.now()
        by_value = isinstance(value, numbers.Number | str | tuple)
        return value is self.value or (by_value and constant_key(value) == constant_key(self.value))


class Guards:
    def __init__(self) -> None:
        self._read: dict[types.FunctionType, dict[str, Binding]] = {}
        self.bindings: list[Binding] = []

    def watch(self, function: types.FunctionType) -> None:
        if function in self._read:
            return
        code = function.__code__
        found = [Binding(function.__globals__, name) for name in _global_names(code) & function.__globals__.keys()]
        found += map(Binding, function.__closure__ or (), code.co_freevars)
        self._read[function] = {binding.name: binding for binding in found}
        for binding in found:
            if isinstance(binding.value, types.FunctionType) and is_users(binding.value):
                self.watch(binding.value)

    def rescope(self, function: types.FunctionType, own: Collection[str], global_: Collection[str]) -> None:
        """Corrects Python's view of which names the function reads from outside."""
        read = {name: binding for name, binding in self._read[function].items() if name not in own}
        self._read[function] = {name: Binding(function.__globals__, name) for name in global_} | read

    def settle(self) -> None:
        """Drops modules, and what the trace itself rebound: a counter of its own is no input."""
        first: dict[tuple[int, str], Binding] = {}
        for binding in (each for read in self._read.values() for each in read.values()):
            first.setdefault((id(binding.owner), binding.name), binding)
        self._read.clear()
        self.bindings = [
            binding
            for binding in first.values()
            if binding.holds() and not isinstance(binding.value, types.ModuleType) and binding.value is not UNBOUND
        ]

    def hold(self) -> bool:
        return all(binding.holds() for binding in self.bindings)
