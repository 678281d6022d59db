"""`cond` without a source rewrite: Python takes one arm per run, so the loop body is run once for each path."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from pypto.error import runtime_error
from pypto.ir import nodes as ir
from pypto.ir.exchanges import Create
from pypto.ir.expr import Expr
from pypto.ir.location import Location
from pypto.ir.traverse import Substitution, buffer_written, defined_variable
from pypto.language.regions import Region

MAX_PATHS = 1024


class Decision(NamedTuple):
    condition: Expr
    taken: bool
    position: int  # how many nodes the run had recorded
    loc: Location


@dataclass
class PathRun:
    """One run of a loop's body. Its first decisions are `forced`, and any others are taken as true."""

    region: Region
    forced: list[bool]
    decisions: list[Decision] = field(default_factory=list)

    def decide(self, condition: Expr, loc: Location) -> bool:
        for earlier in self.decisions:
            if condition in (earlier.condition, 1 - earlier.condition):
                return earlier.taken == (condition == earlier.condition)
        taken = self.forced[len(self.decisions)] if len(self.decisions) < len(self.forced) else True
        self.region.is_one_path = True
        self.decisions.append(Decision(condition, taken, len(self.region.nodes), loc))
        return taken

    def next_path(self) -> list[bool] | None:
        """Returns the outcomes that lead off this path at its last untried turn."""
        outcomes = [decision.taken for decision in self.decisions]
        while outcomes and not outcomes[-1]:
            outcomes.pop()
        return [*outcomes[:-1], False] if outcomes else None

    def segment(self, depth: int) -> ir.Block:
        """Returns what was recorded between decision `depth` and the one before."""
        cuts = [0, *(decision.position for decision in self.decisions), len(self.region.nodes)]
        return self.region.nodes[cuts[depth] : cuts[depth + 1]]


def agree(runs: list[PathRun], must: bool) -> bool:
    """Whether runs recorded the same operations for as long as they took the same turns."""
    seen: dict[tuple[bool, ...], object] = {}
    for each in runs if len(runs) > 1 else ():
        for depth in range(len(each.decisions) + 1):
            turns = tuple(decision.taken for decision in each.decisions[:depth])
            stretch = [(type(node), node.loc) for node in ir.walk(each.segment(depth))], depth < len(each.decisions)
            if seen.setdefault(turns, stretch) == stretch:
                continue
            if must:
                runtime_error(
                    f"the loop body is run again for each outcome of the pypto.cond at {runs[0].decisions[0].loc}, "
                    "and did something else on the way there. It must not depend on Python side effects"
                )
            return False
    return True


def merge(runs: list[PathRun]) -> ir.Block:
    """Joins the runs into one tree of `If`s. A stretch that several share is kept from the first of them."""
    if len(runs) == 1:
        return runs[0].region.nodes
    renaming = Substitution()

    def renamed(block: ir.Block) -> ir.Block:
        for node in ir.walk(block):
            vars(node).update(vars(renaming(node)))  # in place: variables keep hold of some nodes and blocks
        return block

    def tree(group: list[PathRun], depth: int) -> ir.Block:
        first = group[0]
        kept = renamed(first.segment(depth))
        if len(group) == 1:
            return kept
        decision = first.decisions[depth]
        for other in group[1:]:
            _identify(other.segment(depth), kept, renaming)
        then, otherwise = ([each for each in group if each.decisions[depth].taken is side] for side in (True, False))
        condition = decision.condition.substitute(renaming.scalars)
        return [*kept, ir.If(condition, tree(then, depth + 1), tree(otherwise, depth + 1), loc=decision.loc)]

    return tree(runs, 0)


def _identify(repeated: ir.Block, kept: ir.Block, renaming: Substitution) -> None:
    """Maps what `repeated` defines onto `kept`, which is the same operations."""
    for copy, original in zip(ir.walk(repeated), ir.walk(kept), strict=True):
        if isinstance(copy, ir.Tile):
            renaming.objects[copy] = original
        elif isinstance(copy, ir.Set) and isinstance(original, ir.Set):
            renaming.objects[copy.register] = original.register
        elif isinstance(copy, Create) and isinstance(original, Create):
            renaming.objects[copy.tensor] = original.tensor
        elif (var := defined_variable(copy)) and (first := defined_variable(original)):
            renaming.scalars[var] = first.expr
        elif (buffer := buffer_written(copy)) and (same := buffer_written(original)):
            renaming.objects[buffer] = same
            same.addressed |= buffer.addressed
