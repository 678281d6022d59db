"""Replaces the runs of a schedule that can be resident, where that pays, with nodes of their own."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from pypto.backends.triton.device import Gpu
from pypto.backends.triton.residency import NotResidentError, Residency, require
from pypto.backends.triton.segments import Segments
from pypto.backends.triton.tiling import Tiling
from pypto.ir import nodes as ir
from pypto.schedule.nodes import Group, Opaque, Schedule, buffers_of

HEAVY = 1 << 22  # operations on single elements that are too many for a few programs
FEW_PROGRAMS = 8
MAX_STAGES = 200


@dataclass(eq=False)
class ResidentRun(Opaque):
    residency: Residency


def _states(nodes: ir.Block) -> Counter[ir.State]:
    found = Counter[ir.State]()
    for node in ir.walk(nodes):
        found.update([node.register] if isinstance(node, ir.Get | ir.Set) else buffers_of(node))
        found.update([node.until] if isinstance(node, ir.Loop) and node.until else [])
    return found


class Runs:
    """Finds the resident runs. `dry_run` writes a run's code, and raises `NotResidentError` if it cannot."""

    def __init__(self, schedule: Schedule, gpu: Gpu, dry_run: Callable[[ResidentRun], None]) -> None:
        self._schedule, self._gpu, self._dry_run, self._uses = schedule, gpu, dry_run, _states(schedule.program.body)
        self._outermost = set(schedule.program.body)

    def replace(self, block: ir.Block, loop: ir.Loop | None = None) -> None:
        result: ir.Block = []
        for is_plain, nodes in ((key, list(group)) for key, group in itertools.groupby(block, self._is_plain)):
            # The scalars at either end may serve other launches, and so may any unless the block ends here.
            first = next((n for n, node in enumerate(nodes) if not _is_scalar(node)), len(nodes))
            is_closed = nodes[-1] is block[-1] or not any(map(_is_scalar, nodes[first:]))
            run = self._run(nodes[first:], loop, None) if is_plain and is_closed else None
            result += [*nodes[:first], run] if run else nodes
        block[:] = result
        for node in block:
            if isinstance(node, ir.Loop) and (nest := self._schedule.nests.get(node)):
                inner, iterations = nest.loops[-1], 1
                for level in nest.loops:
                    iterations *= level.trips.high
                if run := self._run(inner.body, inner, iterations):
                    inner.body = [run]
                else:
                    self.replace(inner.body, inner)
            else:
                for arm in ir.blocks_of(node):
                    self.replace(arm, node if isinstance(node, ir.Loop) else loop)

    def _is_plain(self, node: ir.Node) -> bool:
        if node in self._outermost and isinstance(node, Group):
            return not Segments.of(Tiling(node, self._gpu), self._schedule)
        return not any(x in self._schedule.nests or not _can_be_resident(x) for x in ir.walk([node]))

    def _run(self, nodes: ir.Block, loop: ir.Loop | None, iterations: int | None) -> ResidentRun | None:
        """Returns `nodes` as a resident run, if that works and pays. `iterations` are those of the nest around."""
        schedule, inside = self._schedule, list(ir.walk(nodes))
        groups, owners = [x for x in inside if isinstance(x, Group)], {loop, *inside}
        if not all(map(_can_be_resident, inside)) or sum(1 for x in groups for _ in x.stages) > MAX_STAGES:
            return None
        uses = _states(nodes)
        own = {x for x, count in uses.items() if count == self._uses[x] and schedule.scopes.get(x) in owners}
        written = {stage.target.buffer for group in groups for stage in group.stages}
        held = {x for x in written if not x.is_external and x.is_static and (x in own or x not in uses)}
        try:
            require(all(x in own for x in uses if isinstance(x, ir.Register)))
            require(iterations or any(x not in group.unstored for group in groups for x in _targets(group) & held))
            residency = Residency(nodes, held, schedule.aliases, self._gpu)
            memory = [x for x in uses if isinstance(x, ir.Buffer) and x not in held]
            run = ResidentRun(nodes, memory, residency, loc=groups[0].loc)
            require(not iterations or all(schedule.scopes.get(x) is not loop for x in memory))
            require(residency.blocks * (iterations or 1) > FEW_PROGRAMS or _per_block(run) < HEAVY)
            self._dry_run(run)
        except NotResidentError:
            return None
        return run


def _per_block(run: ResidentRun) -> int:
    """Returns the work of one block. A loop runs in order either way, so only one iteration counts."""
    groups = (node for node in ir.walk(run.residency.nodes) if isinstance(node, Group))
    return sum(group.work for group in groups) // run.residency.blocks


def _targets(group: Group) -> set[ir.Buffer]:
    return {stage.target.buffer for stage in group.stages}


def _is_scalar(node: ir.Node) -> bool:
    return isinstance(node, ir.ScalarNode)


def _can_be_resident(node: ir.Node) -> bool:
    return _is_scalar(node) or isinstance(node, Group | ir.Loop | ir.If)
