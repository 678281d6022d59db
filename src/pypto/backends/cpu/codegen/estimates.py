"""How much work a group or a nest has in this run, which decides whether it is worth a second thread.

A bound known while compiling will not do: a tile of 65,536 columns may have four that are valid.
"""

from __future__ import annotations

from dataclasses import dataclass

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, Expr, Var
from pypto.ir.traverse import variables, variables_of
from pypto.passes.dead_code import slice_of
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Schedule, memory_written, work_of

PLENTY = 1 << 36  # work is counted no further, so that nothing wraps
_MAX_TRIPS = 1 << 26
_SLIGHT = 1 << 12  # a group that never has more work takes less time to run than to estimate


@dataclass(eq=False)
class Tally(ir.Node):
    """A statement that adds `work` to the estimate."""

    work: Expr


def row_cost(group: Group) -> Expr:
    costs = (ex.maximum(sweep[0].column.extent, 8) * sum(stage.cost for stage in sweep) for sweep in group.sweeps)
    return sum(costs, ZERO)


def _group_work(group: Group) -> Expr:
    work = row_cost(group) * ex.product(axis.extent for axis in group.rows)
    block = group.head
    return work + ex.product(block.extents) * block.depth if isinstance(block, terms.MatmulResult) else work


class Estimate:
    """A loop's work: the expression `closed`, plus the tallies of `steps`, a slice of its scalar code."""

    def __init__(self, schedule: Schedule, loop: ir.Loop) -> None:
        self._memory, nodes = schedule.aliases.group, list(ir.walk([loop]))
        self._changing: set[ir.State] = {*memory_written([loop], schedule.aliases), *loop.private}
        self._changing |= {node.register for node in nodes if isinstance(node, ir.Set)}
        self._unknown: set[Var] = set()  # until the loop has run
        steps, closed = self._block([loop])
        self.steps, self.closed = slice_of(steps, lambda node: isinstance(node, Tally)), closed

    def _block(self, block: ir.Block) -> tuple[ir.Block, Expr]:
        steps: ir.Block = []
        total = ZERO
        for node in block:
            is_known = self._unknown.isdisjoint(variables(node))
            if isinstance(node, ir.ReadScalar | ir.Get):
                source = node.register if isinstance(node, ir.Get) else self._memory(node.ref.buffer)
                if is_known and source not in self._changing:
                    steps.append(node)
                else:
                    self._unknown.add(node.var)
            elif isinstance(node, ir.Loop) and is_known and not node.until:
                total += self._loop(node, steps)
            elif isinstance(node, ir.If) and is_known:
                total += self._branch(node, steps)
            elif isinstance(node, Group) and node.work > _SLIGHT and not self._unknown & (x := _group_work(node)).vars:
                total += x
            else:
                total += min(work_of([node]), PLENTY)
        return steps, ex.clamp(total, PLENTY)

    def _inner(self, block: ir.Block, *bound: Var) -> tuple[ir.Block, Expr]:
        """The steps of a nested block, and what is left of its work to be stated outside it."""
        steps, work = self._block(block)
        if not work.vars.isdisjoint([*bound, *variables_of(steps)]):
            return [*steps, Tally(work)], ZERO
        return steps, work

    def _loop(self, loop: ir.Loop, steps: ir.Block) -> Expr:
        body, work = self._inner(loop.body, loop.var)
        steps.append(ir.Loop(loop.var, loop.trips, body))
        return ex.minimum(ex.clamp(loop.trips, _MAX_TRIPS) * work, PLENTY)

    def _branch(self, branch: ir.If, steps: ir.Block) -> Expr:
        (then, if_taken), (otherwise, if_not) = map(self._inner, (branch.then, branch.otherwise))
        steps.append(ir.If(branch.condition, then, otherwise))
        return ex.select(branch.condition, if_taken, if_not)
