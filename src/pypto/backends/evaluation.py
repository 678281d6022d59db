"""The terms that mean the same in every compiled backend. A backend adds indices, masks and memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic

from pypto.backends import maths
from pypto.backends.maths.lanes import L
from pypto.ir.expr import Expr
from pypto.schedule import terms
from pypto.schedule.terms import Term


class Evaluator(ABC, Generic[L]):
    @abstractmethod
    def value(self, term: Term) -> L: ...

    @abstractmethod
    def number(self, expr: Expr) -> L: ...

    @abstractmethod
    def holds(self, guards: Iterable[Expr]) -> L | None:
        """Returns where all the conditions hold; None if there is nothing to test."""

    def _arithmetic(self, term: Term) -> L:
        match term:
            case terms.Counted():
                return self.number(term.value).convert(term.dtype)
            case terms.Apply():
                return maths.apply(term.opcode, *map(self.value, term.operands))
            case terms.Convert():
                return maths.cast(self.value(term.source), term.dtype, term.rounding, term.saturate)
            case terms.Reinterpret():
                return self.value(term.source).bitcast(term.dtype)
            case terms.Either():
                holds = self.holds([term.guard])
                return holds.where(self.value(term.first), self.value(term.second)) if holds else self.value(term.first)
        assert isinstance(term, terms.Guarded)
        return self._or_zero(self.value(term.source), term.guards)

    def _or_zero(self, value: L, guards: Iterable[Expr]) -> L:
        holds = self.holds(guards)
        return holds.where(value, value.constant(0)) if holds else value
