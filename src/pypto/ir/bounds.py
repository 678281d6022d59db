"""How far an index reaches, and what must be tested to keep it in bounds.

A *mask* is a tuple of *conditions*: expressions that must all be non-negative. That of `x[i]`, where `x` has `n`
elements, is `(i, n - 1 - i)`. Conditions that ranges prove are left out.
"""

from __future__ import annotations

from collections.abc import Iterable

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Op, Var

Mask = tuple[Expr, ...]


def unproved(conditions: Iterable[Expr]) -> Mask:
    return tuple({condition: None for condition in conditions if not ex.proves_nonneg(condition)})


def within(index: ir.Index, extents: ir.Index) -> list[Expr]:
    return [*index, *(extent - 1 - at for at, extent in zip(index, extents, strict=True))]


def stride_of(address: Expr, var: Var, bound: frozenset[Var]) -> Expr | None:
    """How much `address` grows per step of `var`, if that is the same for all values of the `bound` variables."""
    if (slope := address.slope(var)) is not None:
        return ex.as_expr(slope)
    if any(isinstance(other, ir.Lookup) and var in other.vars for other in address.vars):
        return None
    step = address.substitute({var: var.expr + 1}) - address
    is_linear = all(isinstance(atom, Var) or var not in atom.vars or _is_scaled(atom, var) for atom, _ in address.terms)
    return step if is_linear and not step.vars & bound else None


def _is_scaled(atom: ex.Atom, var: Var) -> bool:
    """Whether `atom` is a product with `var` among its factors."""
    if not isinstance(atom, Op):
        return atom is var
    return atom.kind == "mul" and all(var not in x.vars or _is_scaled(x.terms[0][0], var) for x in atom.args)


def extremes(value: Expr, ranges: dict[Var, Expr]) -> tuple[Expr, Expr] | None:
    """The least and greatest of `value` as each variable runs from 0 to below its extent; None unless it is linear."""
    bound = frozenset(ranges)
    if any(isinstance(var, ir.Lookup) and var.vars & bound for var in value.vars):
        return None
    low = high = value.substitute(dict.fromkeys(bound, ex.ZERO))
    for var in sorted(bound & value.vars, key=lambda var: var.age):
        if (stride := stride_of(value, var, bound)) is None:
            return None
        reach = ranges[var] - 1
        low, high = low + ex.minimum(stride, 0) * reach, high + ex.maximum(stride, 0) * reach
    return low, high
