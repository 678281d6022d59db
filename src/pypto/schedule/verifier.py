"""Checks the rules of a schedule that backends rely on. A failure is the compiler's fault, never the user's."""

from __future__ import annotations

import itertools

from pypto.error import InternalError
from pypto.ir import nodes as ir
from pypto.ir.expr import Var
from pypto.ir.signature import Signature
from pypto.ir.traverse import defined_variable, variables
from pypto.ir.verifier import Rules
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Opaque, Pack, Schedule, Stage, buffers_of
from pypto.schedule.printer import print_schedule


def verify_schedule(schedule: Schedule) -> None:
    in_groups = {buffer for group in schedule.groups for buffer in (*group.row_buffers, *group.unstored)}

    def visit(block: ir.Block, visible: set[object]) -> None:
        """`visible` has the scalars in scope, the loops around, and the packs and temporaries that have been made."""
        for node in block:
            for holds, rule in _rules(node, visible, schedule, in_groups):
                if not holds:
                    text = f"a {type(node).__name__} breaks the rule that {rule}\n{node.loc.render()}"
                    raise InternalError(f"invalid schedule: {text}\n{print_schedule(schedule)}")
            if isinstance(node, Opaque):
                visit(node.nodes, visible)
            for inner in ir.blocks_of(node):
                visit(inner, visible | {node, defined_variable(node)})
            if not isinstance(node, ir.Loop):
                visible.add(defined_variable(node) or node)
            if nest := schedule.nests.get(node) if isinstance(node, ir.Loop) else None:
                visit([nest.inspector], set(visible))

    visit(schedule.program.body, set(Signature(schedule.program).variables))


def _free(stage: Stage) -> set[Var]:
    used = {var for term in (*stage.terms, stage.target) for expr in term.exprs for var in expr.vars}
    used.update(*(extent.vars for extent in stage.ranges.values()))
    return {var for var in used - stage.bound if not isinstance(var, terms.Indirect)}


def _has_routine(values: list[terms.Term]) -> bool:
    return any(isinstance(value, terms.RoutineResult) for value in values)


def _rules(node: ir.Node, visible: set[object], schedule: Schedule, in_groups: set[ir.Buffer]) -> Rules:
    yield not isinstance(node, ir.Tile | ir.Store | ir.Move), "tiles have been lowered"
    yield visible >= variables(node), "scalars are in scope"
    buffers = buffers_of(node)
    scopes = {schedule.scopes[each] for each in buffers if each in schedule.scopes}
    around = {each.var for each in visible if isinstance(each, ir.Loop)} if scopes else set()
    yield all(loop.var in around for loop in scopes), "a loop's own buffer is used only inside it"
    yield in_groups.isdisjoint(buffers), "a group's own rows are used only by it"
    for stage in node.stages if isinstance(node, Group) else [node] if isinstance(node, Stage) else ():
        yield (
            visible >= _free(stage).difference(node.at_start if isinstance(node, Group) else ()),
            "a stage's scalars are in scope",
        )
        yield stage.kind == "sort" or stage.value.dtype is stage.target.dtype, "a stage keeps the dtype"
        yield not _has_routine(stage.terms[1:]), "a matmul or transpose is a whole stage"
        for lookup in (x for x in stage.terms if isinstance(x, terms.TableLookup)):
            low, high = lookup.code.int_range
            yield lookup.index.low <= low and high <= lookup.index.high, "a table has an entry for each code"
        unwritten = {x.buffer for x in stage.reads} - visible
        yield not any(x in schedule.temporaries for x in unwritten), "a temporary is written first"
        visible.add(stage.target.buffer)
    if isinstance(node, Group):
        first, *others = node.stages
        yield all(stage.rows == node.rows for stage in node.stages), "a group's stages have its rows"
        yield all(x.column == sweep[0].column for sweep in node.sweeps for x in sweep), "a sweep has one column"
        yield not _has_routine([stage.value for stage in others]), "a matmul or transpose heads its group"
        yield len(node.sweeps) == 1 or not node.columns_are_independent, "only one sweep can be cut into columns"
        yield not node.pack or (node.pack in visible and node.pack.matmul is first.value), "packing comes first"
    elif isinstance(node, Pack):
        yield visible >= node.source.direct.start.vars, "a packed operand does not move with the loop"
    elif isinstance(node, ir.Loop) and (nest := schedule.nests.get(node)):
        yield not any(schedule.independence[x.var].dependence for x in nest.loops), "a nest's levels are independent"
        for outer, inner in itertools.pairwise(nest.loops):
            work = [x for x in outer.body if not isinstance(x, ir.ScalarNode)]
            yield work == [inner], "only scalars stand between a nest's levels"
