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
    def holds(self, conditions: Iterable[Expr]) -> L | None:
        """Returns where all the conditions hold; None if there is nothing to test."""

    def _arithmetic(self, term: Term) -> L:
        match term:
            case terms.IndexValue():
                return self.number(term.value).convert(term.dtype)
            case terms.Apply():
                return maths.apply(term.opcode, *map(self.value, term.operands))
            case terms.Convert():
                return maths.cast(self.value(term.source), term.dtype, term.rounding, term.saturate)
            case terms.Reinterpret():
                return self.value(term.source).bitcast(term.dtype)
            case terms.Select():
                holds = self.holds([term.condition])
                return holds.where(self.value(term.first), self.value(term.second)) if holds else self.value(term.first)
        assert isinstance(term, terms.Masked)
        return self._or_zero(self.value(term.source), term.mask)

    def _or_zero(self, value: L, conditions: Iterable[Expr]) -> L:
        holds = self.holds(conditions)
        return holds.where(value, value.constant(0)) if holds else value
