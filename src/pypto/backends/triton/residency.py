"""Finds whether a run of a schedule can keep all its own tiles in registers, and how to cut it into blocks for that.

The axes of stages and of locals that index one another form a *dimension*. One along which the run is independent is
cut, and programs share out the pieces. What is left of each local is at most rows by columns: one Triton value.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from pypto.backends.triton.device import Gpu
from pypto.backends.triton.tiling import least_depth, power_of_two
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP64
from pypto.ir.expr import Var
from pypto.ir.extents import is_unbounded
from pypto.ir.traverse import variables_of
from pypto.passes.disjointness import are_disjoint, layout
from pypto.schedule import terms
from pypto.schedule.nodes import Stage, stages_of
from pypto.schedule.overlap import colliding_axes
from pypto.schedule.terms import Access

WIDEST, WIDEST_BESIDE_MATMULS, STREAMED_LANES = 8192, 256, 1024
ELEMENTS, MAX_ELEMENTS = 2048, 1 << 14  # of a block: enough to keep its threads busy, and all that their registers hold
COALESCED = 32  # lanes at least, where it is the columns that are cut


class NotResidentError(Exception):
    pass


def require(condition: object) -> None:
    if not condition:
        raise NotResidentError


class Role(Enum):
    WHOLE = auto()  # every block has all of it
    BATCH = auto()  # a block has one position
    ROWS = auto()  # a block has some positions
    STREAMED = auto()  # too long to hold. A stage walks along it, and a tile that has it is computed where it is read


@dataclass(eq=False)
class Dimension:
    size: int = 1
    least_lanes: int = 1
    can_be_cut: bool = True
    role: Role = Role.WHOLE
    lanes: int = 1

    @property
    def pieces(self) -> int:
        return math.ceil(self.size / self.lanes)

    @property
    def has_lanes(self) -> bool:
        return self.size > 1 and self.role is not Role.BATCH


class Residency:
    """How a run is cut into blocks. `held` are the locals that only `nodes` use. Raises `NotResidentError`."""

    def __init__(self, nodes: ir.Block, held: Collection[ir.Buffer], aliases: ir.Aliases, gpu: Gpu) -> None:
        self._most = MAX_ELEMENTS // gpu.shrinkage
        self.nodes, self.held, self._aliases, self.stages = nodes, held, aliases, stages_of(nodes)
        self.matmuls = [stage.value for stage in self.stages if isinstance(stage.value, terms.MatmulResult)]
        self._writers = [stage for stage in self.stages if stage.target.buffer not in held]
        self.written = {aliases.group(stage.target.buffer) for stage in self._writers}
        read = {aliases.group(node.ref.buffer) for node in ir.walk(nodes) if isinstance(node, ir.ReadScalar)}
        require(self._writers and read.isdisjoint({*self.written, *held}))
        self._leaders: dict[Hashable, Hashable] = {}
        self._dimensions: dict[Hashable, Dimension] = defaultdict(Dimension)
        for stage in self.stages:
            self._unite(stage)
        for stage in self.stages:
            self._measure(stage)
        self.cuts = self._cut()
        self._give_lanes()

    @property
    def blocks(self) -> int:
        return math.prod(cut.pieces for cut in self.cuts)

    def of(self, owner: Stage | ir.Buffer, axis: Var | int) -> Dimension:
        """Returns the dimension of a stage's variable, or of a local's axis."""
        return self._dimensions[self._leader((owner, axis))]

    def _leader(self, key: Hashable) -> Hashable:
        while (leader := self._leaders.get(key, key)) != key:
            self._leaders[key] = key = self._leaders.get(leader, leader)
        return key

    def _join(self, a: Hashable, b: Hashable) -> None:
        self._leaders[self._leader(a)] = self._leader(b)

    def _held_accesses(self, stage: Stage) -> Iterator[Access]:
        return (access for access in (*stage.reads, stage.target) if access.buffer in self.held)

    def _unite(self, stage: Stage) -> None:
        require(not stage.is_scatter and not stage.target.buffer.is_packed)
        require(stage.kind != "map" or not colliding_axes(stage))
        for access in self._held_accesses(stage):
            require(access.ref == access.buffer.ref)
            for axis, at in enumerate(access.index):
                if at.atom in stage.bound:
                    self._join((stage, at.atom), (access.buffer, axis))
        if isinstance(head := stage.value, terms.MatmulResult):
            ranges = [list(operand.ranges) for operand in head.operands]
            self._join((stage, ranges[0].pop()), (stage, ranges[1].pop(-2)))
            places = head.position[:-1], (*head.position[:-2], head.position[-1])
            for variables, position in zip(ranges, places, strict=True):
                for var, at in (pair for pair in zip(variables, position, strict=True) if pair[1].atom):
                    self._join((stage, var), (stage, at.atom))

    def _measure(self, stage: Stage) -> None:
        for var, extent in stage.ranges.items():
            require(not is_unbounded(extent))  # a run's blocks are counted while compiling
            self.of(stage, var).size = max(self.of(stage, var).size, extent.high)
        own = [self.of(stage, axis.var) for axis in (*stage.rows, stage.column)]
        uncut = [each for each in own if own.count(each) > 1] + own[-1:] * (stage.kind != "map")
        uncut += [self.of(stage, term.var) for term in stage.terms if isinstance(term, terms.Fold)]
        for access in self._held_accesses(stage):
            axes = [self.of(access.buffer, axis) for axis in range(len(access.index))]
            for dimension, at, extent in zip(axes, access.index, access.buffer.shape, strict=True):
                dimension.size = max(dimension.size, extent.const)
                if at.atom not in stage.bound or axes.count(dimension) > 1:
                    uncut += [dimension, *(self.of(stage, x) for x in at.vars & stage.bound if access is stage.target)]
        if isinstance(head := stage.value, terms.MatmulResult):
            (*_, m, k), (*_, n) = (operand.ranges for operand in head.operands)
            uncut.append(self.of(stage, k))
            if min(m.high, n.high) > 0 and head.dtype is not FP64:  # for `tl.dot`
                for var, least in (m, 16), (n, 16), (k, least_depth(head.operands[0].term.dtype)):
                    self.of(stage, var).least_lanes = max(self.of(stage, var).least_lanes, least)
        for dimension in uncut:
            dimension.can_be_cut = False

    def _cut(self) -> list[Dimension]:
        first = self._writers[0]
        candidates = (self.of(first, axis.var) for axis in first.rows or (first.column,))
        cuts = [each for each in candidates if each.can_be_cut and each.size > 1 and self._stay_apart(each)]
        for cut in cuts:
            cut.role = Role.BATCH
        rows = [cut for cut in cuts if cut.least_lanes > 1] or ([] if self.matmuls else cuts[-1:])
        require(len(rows) <= 1)
        for cut in rows:
            cut.role = Role.ROWS
        return cuts

    def _stay_apart(self, dimension: Dimension) -> bool:
        """Whether each position has a slab of its own, in all the memory that is written."""
        loops, position = [x for x in ir.walk(self.nodes) if isinstance(x, ir.Loop)], Var("position", 0, dimension.size)
        varying = frozenset([position]).union(variables_of([*loops]), *(stage.bound for stage in self.stages))
        accesses = defaultdict[ir.Buffer, list[tuple[Hashable, ir.Index]]](list)
        for stage in self.stages:
            own = {var: position.expr for var in stage.bound if self.of(stage, var) is dimension}
            for each in (x for x in (*stage.reads, stage.target) if self._aliases.group(x.buffer) in self.written):
                index = tuple(at.substitute(own) for at in each.index)
                accesses[self._aliases.group(each.buffer)].append((layout(each.ref, self._aliases), index))
        return all(
            len(dict(some)) == 1 and are_disjoint([(index, index) for _, index in some], position, varying)
            for some in accesses.values()
        )

    def _give_lanes(self) -> None:
        dimensions = list(self._dimensions.values())
        for each in (each for each in dimensions if each.role is Role.WHOLE):
            each.lanes = max(power_of_two(each.size), each.least_lanes)
            if each.size > (WIDEST_BESIDE_MATMULS if self.matmuls else WIDEST):
                each.role, each.lanes = Role.STREAMED, 64 if self.matmuls else STREAMED_LANES
        widest = max([1, *(each.lanes for each in dimensions if each.role in (Role.WHOLE, Role.STREAMED))])
        # Without tensor cores, a matmul holds pieces of both its operands in registers too.
        on_tensor_cores = all(matmul.operands[0].term.dtype.bytes < 4 for matmul in self.matmuls)
        wanted = min(self._most // (widest if on_tensor_cores else 2 * widest), 64)
        for rows in (cut for cut in self.cuts if cut.role is Role.ROWS):
            most = wanted if self.matmuls else max(ELEMENTS // widest, 1 if self._writers[0].rows else COALESCED)
            rows.lanes = max(min(power_of_two(rows.size), most), rows.least_lanes)

    def axes_of(self, dimensions: Iterable[Dimension]) -> dict[int, int]:
        """Maps the number of each of `dimensions` that has lanes to its axis of the block."""
        listed = list(dimensions)
        found = [number for number, each in enumerate(listed) if each.has_lanes]
        require(len(found) <= 2 and math.prod(listed[number].lanes for number in found) <= self._most)
        if len(found) == 1:
            return {found[0]: int(found[0] == len(listed) - 1 and listed[found[0]].role is not Role.ROWS)}
        return {number: axis for axis, number in enumerate(found)}
