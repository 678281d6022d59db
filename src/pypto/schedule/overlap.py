"""When two accesses to the same memory are sure to meet only in the same row, or only at the same element."""

from __future__ import annotations

from collections.abc import Iterable

from pypto.ir import nodes as ir
from pypto.ir.expr import Var
from pypto.passes.disjointness import are_disjoint, layout
from pypto.schedule.nodes import Axis, Stage
from pypto.schedule.terms import Access


def _separates(axis: Axis, a: Access, b: Access, bound: frozenset[Var]) -> bool:
    """Whether different steps of `axis` cannot meet."""
    return axis.limit <= 1 or are_disjoint([(a.index, a.index), (b.index, b.index)], axis.var, bound)


def _meet_only_within(axes: Iterable[Axis], stages: Iterable[Stage], a: Access, b: Access, aliases: ir.Aliases) -> bool:
    bound = frozenset().union(*(stage.bound for stage in stages))
    return layout(a.ref, aliases) == layout(b.ref, aliases) and all(_separates(axis, a, b, bound) for axis in axes)


def same_row(first: Stage, a: Access, second: Stage, b: Access, aliases: ir.Aliases) -> bool:
    return first.rows == second.rows and _meet_only_within(first.rows, (first, second), a, b, aliases)


def same_element(first: Stage, a: Access, second: Stage, b: Access, aliases: ir.Aliases) -> bool:
    same_domain = (first.rows, first.column) == (second.rows, second.column) and a.address == b.address
    return same_domain and _meet_only_within((*first.rows, first.column), (first, second), a, b, aliases)


def is_in_place(stage: Stage, read: Access, aliases: ir.Aliases) -> bool:
    """Whether `read` sees only the element that the stage is about to write, so that it needs no copy."""
    return same_element(stage, stage.target, stage, read, aliases)


def colliding_axes(stage: Stage) -> list[Axis]:
    """Returns the axes along which two steps of a `map` may write one element."""
    return [x for x in (*stage.rows, stage.column) if not _separates(x, stage.target, stage.target, stage.bound)]
