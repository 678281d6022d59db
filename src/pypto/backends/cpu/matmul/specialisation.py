"""Unrolls an axis of a term, so that its divisions and selects fold away and leave plain vector loads.

Take weights with a scale for each 32, `w[k] * scale[k // 32]`, and 16 lanes. Unrolled by 32, `k` is `32 * step + lane`
in one vector and `32 * step + 16 + lane` in the next. In both the scale is `scale[step]`, a scalar.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from pypto.ir import expr as ex
from pypto.ir.bounds import unproved
from pypto.ir.expr import Expr, Op, Var
from pypto.schedule import terms
from pypto.schedule.terms import Access, Indirect, Term

MAX_UNROLL = 128


class Specialiser:
    """Substitutes variables in terms. Equal results are one object, so that their code is shared."""

    def __init__(self, inner: Var) -> None:
        self._inner = inner  # is kept out of the quotients that it cannot change
        self._known: dict[Hashable, Any] = {}

    def __call__(self, term: Term, values: Mapping[Var, Expr], replaced: Mapping[Term, Term] | None = None) -> Term:
        """Returns `term` with `values` for its variables, and with the subterms in `replaced` replaced first."""
        done: dict[Term, Term] = {}

        def of_expr(expr: Expr) -> Expr:
            picked: dict[Var, Expr] = {x: self.picked(of_term(x.term)) for x in expr.vars if isinstance(x, Indirect)}
            return self._separated(expr.substitute({**values, **picked}))

        def of_part(part: Any) -> Any:
            if isinstance(part, Term | Expr):
                return of_term(part) if isinstance(part, Term) else of_expr(part)
            return tuple(map(of_part, part)) if type(part) is tuple else part

        def of_term(term: Term) -> Term:
            if replaced and term in replaced:
                return of_term(replaced[term])
            if term not in done:
                done[term] = self._shared(rebuilt(term)) if replaced or not term.vars.isdisjoint(values) else term
            return done[term]

        def rebuilt(term: Term) -> Term:
            if isinstance(term, terms.Select):
                return terms.chosen(of_expr(term.condition), lambda: of_term(term.first), lambda: of_term(term.second))
            fields = {x.name: of_part(getattr(term, x.name)) for x in dataclasses.fields(term) if x.name != "loc"}
            if "mask" in fields:
                fields["mask"] = unproved(fields["mask"])
            is_bare = isinstance(term, terms.Masked) and not fields["mask"]
            result: Term = fields["source"] if is_bare else dataclasses.replace(term, **fields)
            return result

        return of_term(term)

    def _shared(self, term: Term) -> Term:
        parts = (getattr(term, field.name) for field in dataclasses.fields(term) if field.name != "loc")
        key: tuple[Any, ...] = (type(term), *(repr(x) if type(x) is float else x for x in parts))
        result: Term = self._known.setdefault(key, term)
        return result

    def picked(self, term: Term) -> Expr:
        """Returns the value of an integer term as an index."""
        if isinstance(term, terms.IndexValue) and term.int_range == (term.value.low, term.value.high):
            return term.value
        result: Expr = self._known.setdefault(term, Indirect(term).expr)
        return result

    def _separated(self, expr: Expr) -> Expr:
        """Returns `expr` with the lane taken out of its quotients: `(16 * step + lane) // 256` is `step // 16`."""
        total = ex.as_expr(expr.const)
        for atom, weight in expr.terms:
            part = atom.expr
            if isinstance(atom, Op) and self._inner in atom.vars:
                part = ex.build(atom.kind, *map(self._separated, atom.args))
                if isinstance(op := part.atom, Op) and op.kind in ("div", "mod") and op.args[1].is_const:
                    part = _without_small_part(op) or part
            total += part * weight
        return total


def _without_small_part(op: Op) -> Expr | None:
    dividend, divisor = op.args[0], op.args[1].const
    for unit in sorted({math.gcd(weight, divisor) for _, weight in dividend.terms} - {1}, reverse=True):
        whole = Expr(dividend.const // unit, tuple((x, w // unit) for x, w in dividend.terms if w % unit == 0))
        rest = dividend - whole * unit
        if divisor > 0 and dividend.low >= 0 and rest.low >= 0 and rest.high < unit:
            return whole // (divisor // unit) if op.kind == "div" else whole % (divisor // unit) * unit + rest
    return None


def _divisions(expr: Expr, var: Var) -> Iterator[tuple[str, int]]:
    for atom, _ in expr.terms:
        if isinstance(atom, Op) and var in atom.vars:
            inner = [each for arg in atom.args for each in _divisions(arg, var)]
            yield from inner
            if atom.kind in ("div", "mod") and atom.args[1].is_const and atom.args[1].const > 1:
                yield atom.kind, atom.args[1].const * max((d for kind, d in inner if kind == "div"), default=1)


def divisors(term: Term, var: Var) -> list[int]:
    """The steps of `var` after which some part of the term starts again or moves on, shortest first."""
    found = set()
    for each in terms.subterms(term):
        exprs = (*each.index, *each.mask) if isinstance(each, Access) else each.exprs
        found |= {divisor for expr in exprs for _, divisor in _divisions(expr, var)}
        found |= {2} if isinstance(each, Access) and each.buffer.is_packed and var in each.vars else set()
    return sorted(found)


class Unrolling(NamedTuple):
    """`length` positions of an axis, as vectors. Lanes lie `spacing` apart: 2 gives each nibble its own vector."""

    length: int
    spacing: int
    lanes: int

    @property
    def offsets(self) -> list[int]:
        """The position of each vector's first lane."""
        return [at + part for at in range(0, self.length, self.spacing * self.lanes) for part in range(self.spacing)]


def unrolling_for(term: Term, var: Var, lanes: int) -> Unrolling:
    """Returns the shortest unrolling of `var` that folds the term's divisions by powers of two."""
    powers = [each for each in divisors(term, var) if each <= MAX_UNROLL and each & (each - 1) == 0]
    spacings = [1, *(each for each in powers[:1] if each <= 8 and each * lanes <= MAX_UNROLL)]
    choices = [Unrolling(max([spacing * lanes, *powers]), spacing, lanes) for spacing in spacings]
    return min(choices, key=lambda unroll: _scattered_reads(term, var, unroll)) if len(choices) > 1 else choices[0]


def _scattered_reads(term: Term, var: Var, unroll: Unrolling) -> int:
    """Roughly, the cost of the first vector's choices, and of its reads that are not plain vectors."""
    lane, step = Var("lane", 0, unroll.lanes - 1), Var("step", 0, max(var.high // unroll.length, 1))
    first, cost = Specialiser(lane)(term, {var: step.expr * unroll.length + lane.expr * unroll.spacing}), 0
    for each in terms.subterms(first):
        if isinstance(each, Access) and lane in each.vars and not any(isinstance(x, Indirect) for x in each.vars):
            slope = each.address.slope(lane)
            cost += 0 if slope == 1 + each.buffer.is_packed else 1 if slope is None and not each.buffer.is_packed else 2
        cost += isinstance(each, terms.Select) and lane in each.condition.vars
    return cost
