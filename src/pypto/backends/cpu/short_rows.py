"""Lengthens short rows by merging or unrolling them, so that vectors are full."""

from __future__ import annotations

import dataclasses
import functools
from typing import cast

from pypto.backends.cpu.matmul.specialisation import Specialiser
from pypto.ir.dtype import HALVES
from pypto.ir.expr import Var, as_expr
from pypto.ir.opcodes import identity
from pypto.schedule import terms
from pypto.schedule.nodes import Axis, Group, Schedule, Stage
from pypto.schedule.target import Target
from pypto.schedule.terms import Access, Indirect, Term

_COSTLY = 16  # instructions, as an exponential takes
MAX_STAGES = 48  # after unrolling


def lengthen_rows(schedule: Schedule, _: Target) -> None:
    for group in schedule.groups:
        longer = _flattened(group)
        vars(group).update(vars(_flattened(_unrolled(longer) or longer)))


def _flattened(group: Group) -> Group:
    """Merges rows that are contiguous in every operand into one long row, so that vectors run on across their ends."""
    while group.rows and group.columns_are_independent and not group.head:
        (*rows, last), column = group.rows, group.sweeps[0][0].column
        leaves = [x for stage in group.stages for x in (*stage.terms, stage.target) if x.exprs]
        if not column.extent.is_const or not all(_runs_on(leaf, last.var, column) for leaf in leaves):
            break
        longer = Axis(column.var, last.extent * column.extent)
        sweep = [dataclasses.replace(stage, rows=tuple(rows), column=longer) for stage in group.stages]
        group = dataclasses.replace(group, rows=tuple(rows), sweeps=[sweep], at_start=(*group.at_start, last.var))
    return group


def _runs_on(term: Term, row: Var, column: Axis) -> bool:
    if term.vars.isdisjoint((row, column.var)):
        return True
    is_plain = isinstance(term, Access) and not term.mask and not any(isinstance(x, Indirect) for x in term.vars)
    return is_plain and (term.exprs[0].slope(row), term.exprs[0].slope(column.var)) == (column.extent.const, 1)


def _unrolled(group: Group) -> Group | None:
    """Writes out each column as stages of its own, as for the pairs of a rotation. The lanes then go down the rows."""
    if not group.rows or group.head or not group.rows_are_independent:
        return None
    # Elements more than four apart are gathered. That pays only if costly arithmetic waits for a sum, as in a softmax.
    is_costly = any(term.cost >= _COSTLY for stage in group.stages for term in stage.terms)
    most = 7 if is_costly and any(stage.kind == "reduce" for stage in group.stages) else 4
    if not all(_is_short(stage, most) for stage in group.stages):
        return None
    *rows, column = group.rows
    if column.limit <= 2 * most or sum(stage.column.limit for stage in group.stages) > MAX_STAGES:
        return None
    steps = (access.address.slope(column.var) for _, access, _ in group.accesses())
    if any(abs(step or 0) > most for step in steps):
        return None
    sweep = [each for stage in group.stages for each in _by_columns(stage, tuple(rows), column)]
    own, known = {*group.row_buffers, *group.unstored}, set()
    for stage in sweep:
        if any(x.buffer in own and (x.buffer, x.address) not in known for x in stage.reads):
            return None  # a register cannot be chosen at run time
        known.add((stage.target.buffer, stage.target.address))
    return dataclasses.replace(
        group, rows=tuple(rows), sweeps=[sweep], row_buffers=[], unstored=own, columns_are_independent=True
    )


def _is_short(stage: Stage, most: int) -> bool:
    is_plain = stage.kind == "map" or (stage.kind == "reduce" and stage.value.dtype not in HALVES)
    extent = stage.column.extent
    return is_plain and not stage.target.buffer.is_packed and extent.is_const and 0 < extent.const <= most


def _by_columns(stage: Stage, rows: tuple[Axis, ...], column: Axis) -> list[Stage]:
    specialised, dtype = Specialiser(column.var), stage.value.dtype
    places = [{stage.column.var: as_expr(number)} for number in range(stage.column.limit)]
    values = [specialised(stage.value, place) for place in places]
    if stage.kind == "reduce" and (combiner := stage.combiner):
        first: list[Term] = [terms.Constant(dtype, identity(combiner, dtype))] if len(values) > 1 else []
        total = functools.reduce(lambda a, b: terms.Apply(dtype, combiner, (a, b)), first + values)
        return [Stage(rows, column, stage.target, total, loc=stage.loc)]
    targets = [cast(Access, specialised(stage.target, place)) for place in places]
    return [
        dataclasses.replace(stage, rows=rows, column=column, target=target, value=value)
        for target, value in zip(targets, values, strict=True)
    ]
