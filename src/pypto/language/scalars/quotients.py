"""What `/` gives for two run-time integers: a float in Python, and a truncated integer in Ascend PyPTO.

The scalar holds Ascend's integer. Its `Real` says how to compute Python's float, which is recorded only if it is used.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from pypto.ir import nodes as ir
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.language import recording
from pypto.language.scalars import floats
from pypto.language.scalars.ambiguity import Cause

_ages = itertools.count()


def _unchecked(opcode: str, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: floats.compute(opcode, a, b) if any(map(floats.is_run_time, (a, b))) else function(a, b)


# Python's divisions, for a divisor that has been checked.
DIVISIONS: dict[Callable[..., Any], Callable[[Any, Any], Any]] = {
    operator.truediv: _unchecked("div", operator.truediv),
    operator.floordiv: _unchecked("floor_div", operator.floordiv),
    operator.mod: _unchecked("remainder", operator.mod),
}


def rounds_up(dividend: Expr, divisor: Expr) -> bool:
    """Whether the division is `(n + d - 1) / d`, which is written only for its truncation."""
    return (dividend - divisor).const == -1 and divisor.high > 2 and set(divisor.terms) <= set(dividend.terms)


@dataclass(eq=False)
class Quotient:
    """One evaluation of a `/`. `uses` has `int` and `float`, once the kernel has used it as one."""

    truncated: Expr
    cause: Cause
    uses: set[type] = field(default_factory=set)


class Real:
    """`function(*operands)`. Each operand is another `Real`, a float, or Python's value of an integer."""

    def __init__(self, function: Callable[..., Any], operands: Iterable[Any], *own: Quotient) -> None:
        self.function, self.operands, self._age = function, tuple(operands), next(_ages)
        self._inner = [each for each in self.operands if isinstance(each, Real)]
        self.quotients: dict[Quotient, None] = dict.fromkeys([*(x for y in self._inner for x in y.quotients), *own])
        self.is_division = bool(own)  # with no other arithmetic after it
        self.divisors: set[Expr] = {x for y in self._inner for x in y.divisors}  # that may be 0 only when truncated
        self._value: float | floats.SymbolicFloat | None = None

    @property
    def cause(self) -> Cause:
        return next(iter(self.quotients)).cause

    def value(self) -> Any:
        """Python's float. A long chain of arithmetic is evaluated without recursion."""
        missing, work = set[Real](), [self]
        while work:
            real = work.pop()
            if real not in missing and (real._value is None or not getattr(real._value, "is_in_scope", True)):
                missing.add(real)
                work += real._inner
        for real in sorted(missing, key=lambda real: real._age):
            real._value = real.function(*(x._value if isinstance(x, Real) else x for x in real.operands))
        return self._value

    def note_use(self, kind: type) -> bool:
        """Notes a use as an `int` or as a `float`, and says whether the same quotient has been used as the other."""
        for quotient in self.quotients:
            quotient.uses.add(kind)
        if kind is int:
            self.note_truncation()
        return any(len(quotient.uses) > 1 for quotient in self.quotients)

    def note_truncation(self) -> None:
        for quotient in self.quotients:
            _uses().mark(quotient.truncated)

    def is_used_as_integer(self, so_far: bool = False) -> Expr:
        """1 if the kernel, before or after this point, uses an equal quotient where Python would refuse a float."""
        uses = _uses()
        if any(quotient.truncated in uses.integers for quotient in self.quotients):
            return ONE
        return ZERO if so_far else uses.flag([quotient.truncated for quotient in self.quotients])


class _Uses:
    """The quotients that one recording uses as integers. A flag is a register whose one `Set` is revised in place."""

    def __init__(self) -> None:
        self.integers: set[Expr] = set()
        self._flags: dict[frozenset[Expr], tuple[ir.Set, Expr]] = {}

    def mark(self, quotient: Expr) -> None:
        if quotient not in self.integers:
            self.integers.add(quotient)
            for quotients, (node, _) in self._flags.items():
                node.value = ONE if quotient in quotients else node.value

    def flag(self, quotients: Iterable[Expr]) -> Expr:
        if (key := frozenset(quotients)) not in self._flags:
            recorder = recording.current()
            with recorder.inside(recorder.top):
                node = recorder.emit(ir.Set(ir.Register("truncates", 0, 1), ZERO))
                self._flags[key] = node, recorder.get(node.register)
        return self._flags[key][1]


_by_recorder: weakref.WeakKeyDictionary[recording.Recorder, _Uses] = weakref.WeakKeyDictionary()


def _uses() -> _Uses:
    return _by_recorder.setdefault(recording.current(), _Uses())
