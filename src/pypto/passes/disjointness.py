"""The proof that two values of a variable touch no element in common. All parallel and reordered work rests on it.

`out[64 * i + row]`, with `row` below 64, is disjoint in `i`: on that axis it advances by 64, and spans 64.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var

Bounds = tuple[ir.Index, ir.Index]  # the first and the last element of a box


def layout(ref: ir.Ref, aliases: ir.Aliases) -> Hashable:
    """Returns a key of `ref`'s layout. Accesses with one key meet exactly when their indices are equal."""
    return aliases.origin(ref.buffer), ref.dtype.bits, ref.shape[1:]


def are_disjoint(boxes: Iterable[Bounds], var: Var, varying: frozenset[Var]) -> bool:
    """Whether the boxes for one value of `var` are sure to miss those for any other. They are of one layout.

    `varying` has `var`, and every variable that need not be the same for both values. Indices from data never are.
    """
    by_axis = zip(*(zip(first, last, strict=True) for first, last in boxes), strict=True)
    return any(_advances(spans, var, varying) for spans in by_axis)


def is_injective(store: ir.Store) -> bool:
    """Whether each element of the stored tile is sure to have a place of its own."""
    axes = frozenset(var for at in ir.axes(store.value.shape) for var in at.vars)
    return all(are_disjoint([(store.index, store.index)], var, axes) for var in axes)


def _advances(spans: Iterable[tuple[Expr, Expr]], var: Var, varying: frozenset[Var]) -> bool:
    """Whether the spans for one value of `var` together fit in the constant step by which they all advance."""
    shapes, lows, highs = set(), [], []
    for low, high in spans:
        if not (step := dict(low.terms).get(var, 0)):
            return False
        moving = varying.union(x for x in low.vars | high.vars if isinstance(x, ir.Lookup))
        low_varying, low_base = parts = (low - (advance := var.expr * step)).split(moving)
        high_varying, high_base = parts if high is low else (high - advance).split(moving)
        base = low_base - low_base.const
        shapes.add((step, base))
        lows.append(low_varying.low + low_base.const)
        highs.append(high_varying.high + (low_base.const if high is low else (high_base - base).high))
    return len(shapes) == 1 and max(highs) - min(lows) < abs(shapes.pop()[0])
