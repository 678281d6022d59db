"""What `/` gives for two run-time integers: a float in Python, and a truncated integer in Ascend PyPTO.

A scalar holds Ascend's integer. Its `Real` says how to compute Python's float, which is recorded only if it is used.
After `y = n / 4 + 1`, the real of `y` is `Real("add", [Real("div", [n, 4]), 1])`.

Some uses, such as a comparison, could mean either value. Those take Ascend's if the kernel uses the same quotient as
an integer anywhere, even later. So they test a register at the top of the kernel, whose value a later use revises.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from pypto.ir import nodes as ir
from pypto.ir.dtype import FP64
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.language import recording, tiles
from pypto.language.regions import Region
from pypto.language.scalars import python_operators
from pypto.language.scalars.ambiguity import Cause
from pypto.language.scalars.kinds import RunTimeNumber

Evaluated: TypeAlias = float | Expr | ir.Tile  # a constant, a run-time integer, or a run-time float

# What computes a `Real` whose operands are constants.
_FOLDS: dict[str, Callable[..., Any]] = {
    x: getattr(operator, x) for x in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
}
_FOLDS |= {"div": operator.truediv, "floor_div": operator.floordiv, "remainder": operator.mod, "min": min, "max": max}
_ages = itertools.count()


@dataclass(eq=False)
class Quotient:
    """One evaluation of a `/`. `uses` has `int` and `float`, once the kernel has used it as one."""

    truncated: Expr
    cause: Cause
    uses: set[type] = field(default_factory=set)


class Real:
    """An operation in floats, not yet recorded. Each operand is another `Real`, an integer, or a phi's float.

    `own` are the quotients that it stands for itself, as against those in its operands.
    """

    def __init__(self, opcode: str, operands: Iterable[Real | Expr | RunTimeNumber], *own: Quotient) -> None:
        self._opcode, self._operands, self._age = opcode, tuple(operands), next(_ages)
        self._inner = [each for each in self._operands if isinstance(each, Real)]
        self.quotients: dict[Quotient, None] = dict.fromkeys([*(x for y in self._inner for x in y.quotients), *own])
        self.is_division = bool(own)  # with no other arithmetic after it
        self.divisors: set[Expr] = {x for y in self._inner for x in y.divisors}  # that may be 0 only when truncated
        self._value: Evaluated = 0
        self._home: Region | None = None  # in which `_value` was recorded

    @property
    def cause(self) -> Cause:
        return next(iter(self.quotients)).cause

    @property
    def fraction(self) -> list[Expr]:
        """The dividend and the divisor, if this is one `/` of two integers. Otherwise it is empty."""
        is_plain = self._opcode == "div" and not self._inner
        return [each for each in self._operands if is_plain and isinstance(each, Expr)]

    def value(self) -> Evaluated:
        """Records Python's value, unless it is in scope already. A long chain of arithmetic needs no recursion."""
        region = recording.current().region
        in_scope, missing, work = set(region.outward()), set[Real](), [self]
        while work:
            real = work.pop()
            if real not in missing and not (real._home and real._home.actual in in_scope):
                missing.add(real)
                work += real._inner
        for real in sorted(missing, key=lambda real: real._age):
            real._value, real._home = _evaluated(real._opcode, [*map(_operand, real._operands)]), region
        return self._value

    def truth(self) -> Expr:
        """Records a comparison, and returns its 0 or 1."""
        value = self.value()
        return python_operators.as_expr(value) if isinstance(value, ir.Tile) else ONE if value else ZERO

    def note_use(self, kind: type) -> bool:
        """Notes a use as an `int` or as a `float`. Returns whether the same quotient has been used as the other."""
        for quotient in self.quotients:
            quotient.uses.add(kind)
        if kind is int:
            self.note_truncation()
        return any(len(quotient.uses) > 1 for quotient in self.quotients)

    def note_truncation(self) -> None:
        for quotient in self.quotients:
            _truncations().add(quotient.truncated)

    def is_used_as_integer(self, so_far: bool = False) -> Expr:
        """Returns 1 if the kernel, before or after this point, uses an equal quotient where Python needs an int."""
        truncations, quotients = _truncations(), frozenset(each.truncated for each in self.quotients)
        if not quotients.isdisjoint(truncations.seen):
            return ONE
        if so_far:
            return ZERO
        recording.note_extension("float_quotient")
        return truncations.flag(quotients)


def _operand(operand: Real | Expr | RunTimeNumber) -> Evaluated:
    if isinstance(operand, Expr):
        return operand.const if operand.is_const else operand
    return operand._value if isinstance(operand, Real) else operand.tile()


def _evaluated(opcode: str, operands: list[Evaluated]) -> Evaluated:
    is_known = [not isinstance(each, Expr | ir.Tile) for each in operands]
    if opcode == "phi":
        return operands[0]
    if opcode == "select" and is_known[0]:
        return operands[1 if operands[0] else 2]
    if opcode in _FOLDS and all(is_known):
        return _FOLDS[opcode](*operands)  # type: ignore[no-any-return]
    given = [_float_tile(each) for each in operands]
    if opcode in ("min", "max"):
        return extreme(opcode, *given)
    if opcode == "select":
        return tiles.apply("where", tiles.apply("ne", given[0], 0), *given[1:])
    return tiles.apply(opcode, *given)


def _float_tile(value: Evaluated) -> ir.Tile:
    if isinstance(value, Expr):
        return python_operators.as_tile(value, FP64)
    return value if isinstance(value, ir.Tile) else tiles.fill(value, FP64, (1,))


def extreme(opcode: str, first: ir.Tile, second: ir.Tile) -> ir.Tile:
    """Returns Python's `min` or `max` of two floats. That keeps `first` unless `second` beats it, which no NaN does."""
    return tiles.apply("where", tiles.apply("lt" if opcode == "min" else "gt", second, first), second, first)


class _Truncations:
    """The quotients that one trace has used as integers."""

    def __init__(self) -> None:
        self.seen: set[Expr] = set()
        self._flags: dict[frozenset[Expr], tuple[ir.Set, Expr]] = {}

    def add(self, quotient: Expr) -> None:
        if quotient not in self.seen:
            self.seen.add(quotient)
            for quotients, (node, _) in self._flags.items():
                node.value = ONE if quotient in quotients else node.value

    def flag(self, quotients: frozenset[Expr]) -> Expr:
        """Returns a scalar that is 0, unless `add` is later given one of the quotients."""
        if quotients not in self._flags:
            recorder = recording.current()
            with recorder.inside(recorder.top):
                node = recorder.emit(ir.Set(ir.Register("truncates", 0, 1), ZERO))
                self._flags[quotients] = node, recorder.get(node.register)
        return self._flags[quotients][1]


_by_recorder: weakref.WeakKeyDictionary[recording.Recorder, _Truncations] = weakref.WeakKeyDictionary()


def _truncations() -> _Truncations:
    return _by_recorder.setdefault(recording.current(), _Truncations())
