"""Cost estimates for reports: which accesses of a group are not vectorised, and what each source line costs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from pypto.backends.cpu.codegen.elements import lane_pattern, store_pattern
from pypto.backends.cpu.codegen.groups import is_sequential, lanes_for
from pypto.backends.cpu.processor import Processor
from pypto.ir.extents import nominal
from pypto.ir.location import NOWHERE, Location
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Stage
from pypto.schedule.terms import Access, Indirect, Term

# In the unit of `Term.cost`, a vector instruction. An argument is taken to lie further from the core than scratch.
ARGUMENT_COST, SCRATCH_COST, TRANSPOSE_COST, SCAN_COST = 8, 2, 8, 24
LANE_COST, SORT_COST = 2, 8  # for each element; a sort's is for each doubling of those that it keeps


def located_terms(stage: Stage) -> dict[Term, Location]:
    """Returns the stage's terms with their lines. A term without one has the line of its first user."""
    found: dict[Term, Location] = {stage.value: stage.loc, stage.target: stage.loc}
    for term in terms.subterms(stage.value, stage.target, into_routines=False):
        if term.loc is not NOWHERE:
            found[term] = term.loc
        indices = (var.term for expr in term.exprs for var in expr.vars if isinstance(var, Indirect))
        for part in (*(() if isinstance(term, terms.RoutineResult) else term.args), *indices):
            found.setdefault(part, found[term])
    return found


def goes_by_lanes(group: Group, stage: Stage, access: Access, processor: Processor) -> bool:
    """Whether each element along a row is read or written by itself, even where whole vectors of them are valid."""
    var, is_write = stage.column.var, access is stage.target
    if stage.column.limit <= 1 or stage.kind == "sort" or access.buffer in group.unstored:
        return False
    address = access.index[-1] if access.buffer in group.row_buffers else access.address
    along = address.split(frozenset({var}))[0]
    if access.buffer.is_packed or var not in along.vars:
        return var in access.vars or (is_write and stage.kind == "map")
    if along == var.expr:
        return False
    lanes = lanes_for(processor, stage.column)
    folded = {term.var for term in stage.terms if isinstance(term, terms.Fold)}
    is_masked = stage.column.limit < lanes or any(x.slope(var) is None or x.vars & folded for x in access.mask)
    lacks_masks = is_masked and not processor.has_masked_access(access.dtype.bytes)
    pattern = store_pattern(along, var, lanes, access.dtype, processor) if is_write else lane_pattern(along, var, lanes)
    return lacks_masks or is_sequential(stage) or not pattern


def costs_by_line(group: Group, processor: Processor) -> dict[Location, float]:
    """Roughly, the vector instructions that each line adds to a row, were the tiles wholly valid."""
    costs: dict[Location, float] = defaultdict(float)
    for stage in group.stages:
        for loc, cost in _costs(group, stage, processor):
            if cost:
                costs[loc] += cost
    return dict(costs) or {group.loc: 1}


def _costs(group: Group, stage: Stage, processor: Processor) -> Iterator[tuple[Location, float]]:
    columns, located = max(nominal(stage.column.extent), 1), located_terms(stage)
    steps = columns if is_sequential(stage) else math.ceil(columns / processor.lanes)
    repeats = {stage.column.var: steps} | {x.var: nominal(x.extent) for x in located if isinstance(x, terms.Fold)}
    for term, loc in located.items():
        cost: float = term.cost
        match term:
            case Access() if goes_by_lanes(group, stage, term, processor):
                cost = LANE_COST * columns / steps
            case Access() if term.buffer.is_external:
                cost = ARGUMENT_COST * min(columns / steps / processor.lanes, 1)
            case Access():
                cost = 0 if term.buffer in group.unstored else 1 if term.buffer in group.row_buffers else SCRATCH_COST
            case terms.Constant() | terms.Reinterpret():
                cost = 0
            case terms.Fold():
                cost = repeats[term.var]
            case terms.RoutineResult():
                cost = nominal(term.declared_depth) if isinstance(term, terms.MatmulResult) else TRANSPOSE_COST
        yield loc, cost * math.prod(count for var, count in repeats.items() if var in term.vars)
    if stage.kind == "sort":
        yield stage.loc, SORT_COST * columns * nominal(stage.count).bit_length()
    elif stage.combiner:
        yield stage.loc, steps * (SCAN_COST if stage.kind == "scan" and not is_sequential(stage) else 1)
