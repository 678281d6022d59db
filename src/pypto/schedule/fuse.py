"""Fusion by rows: stages over the same rows become one loop nest, whose temporaries stay in registers or L1.

Stages are taken in order. Each joins the group that it depends on if each row needs only the same row of that
group, and joins a sweep that it depends on if each element needs only the same element.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pypto.ir import nodes as ir
from pypto.ir.expr import ONE
from pypto.passes.causes import Obstacle
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Schedule, Stage
from pypto.schedule.overlap import same_element, same_row
from pypto.schedule.target import Target
from pypto.schedule.terms import Access

MAX_OVERTAKEN = 64  # groups that are reordered to let one stage join another, which keeps fusion linear


def fuse(schedule: Schedule, target: Target) -> None:
    _fuse_block(schedule.program.body, schedule.aliases, target)
    users: dict[ir.Buffer, set[Group]] = defaultdict(set)
    for group in schedule.groups:
        for _, access, _ in group.accesses():
            users[access.buffer].add(group)
    for group in schedule.groups:
        written = dict.fromkeys(stage.target.buffer for stage in group.stages)
        _contract(group, [x for x in written if x in schedule.temporaries and len(users[x]) == 1])
        _widen(group)


def _fuse_block(block: ir.Block, aliases: ir.Aliases, target: Target) -> None:
    """Fuses the stages of `block` in place. Scalar nodes move ahead of the stages that they do not depend on."""
    nodes, block[:] = list(block), []
    fuser = Fuser(aliases, target)
    for node in nodes:
        if isinstance(node, Stage):
            fuser.add(node)
            continue
        is_scalar = isinstance(node, ir.ScalarNode | ir.Allocate)
        if not is_scalar or (isinstance(node, ir.ReadScalar) and fuser.writes(node.ref.buffer)):
            block += fuser.groups()
            fuser = Fuser(aliases, target)
        block.append(node)
        for inner in ir.blocks_of(node):
            _fuse_block(inner, aliases, target)
    block += fuser.groups()


@dataclass(eq=False)
class Draft:
    group: Group  # still taking stages
    place: int  # in the order in which the groups will run
    after: set[Draft] = field(default_factory=set)  # those that must run before it
    size: int = 0  # in stages


class Use(NamedTuple):
    draft: Draft
    sweep: int
    stage: Stage
    access: Access


class Fuser:
    """Fuses the stages of one stretch of straight-line code into groups, one `add` at a time."""

    def __init__(self, aliases: ir.Aliases, target: Target) -> None:
        self._aliases, self._target = aliases, target
        self._drafts: list[Draft] = []  # by place
        self._newest: list[Draft] = []  # at most one
        self._reads: dict[ir.Buffer, list[Use]] = defaultdict(list)
        self._writes: dict[ir.Buffer, list[Use]] = defaultdict(list)

    def writes(self, buffer: ir.Buffer) -> bool:
        return bool(self._writes[self._aliases.group(buffer)])

    def groups(self) -> list[Group]:
        return [draft.group for draft in self._drafts]

    def add(self, stage: Stage) -> None:
        conflicts = list(self._conflicts(stage))
        sources = {use.draft for use, _ in conflicts}
        obstacles = {x: Obstacle.LATER if x.group.rows == stage.rows else Obstacle.OTHER_SHAPE for x in sources}
        draft, number = self._join(stage, obstacles, conflicts) or self._begin(stage)
        group, target = draft.group, stage.target
        for use, access in (each for each in conflicts if each[0].draft is not draft):
            group.obstacles.setdefault(access.buffer, obstacles[use.draft])
        if number == len(group.sweeps):
            group.sweeps.append([])
        group.sweeps[number].append(stage)
        draft.after |= sources - {draft}
        draft.size += max(1, len(stage.reads) // 2 - 3)  # a stage that reads much counts as several
        group.rows_are_independent &= same_row(stage, target, stage, target, self._aliases)
        group.columns_are_independent &= number == 0 and self._is_pointwise(stage)
        for access in stage.reads:
            self._reads[self._aliases.group(access.buffer)].append(Use(draft, number, stage, access))
        self._note_write(Use(draft, number, stage, target))

    def _note_write(self, write: Use) -> None:
        """Records a write. Other groups' earlier uses are dropped: to wait for this write is to wait for them."""
        memory = self._aliases.group(write.access.buffer)
        self._reads[memory] = [use for use in self._reads[memory] if use.draft is write.draft]
        self._writes[memory] = [*(use for use in self._writes[memory] if use.draft is write.draft), write]

    def _is_pointwise(self, stage: Stage) -> bool:
        distinct = same_element(stage, stage.target, stage, stage.target, self._aliases)
        return stage.kind == "map" and distinct and not stage.target.buffer.is_packed

    def _conflicts(self, stage: Stage) -> Iterator[tuple[Use, Access]]:
        for access in (*stage.reads, stage.target):
            memory = self._aliases.group(access.buffer)
            earlier = self._writes[memory] + (self._reads[memory] if access is stage.target else [])
            yield from ((use, access) for use in earlier)

    def _begin(self, stage: Stage) -> tuple[Draft, int]:
        self._drafts.append(Draft(Group(stage.rows, loc=stage.loc), len(self._drafts)))
        self._newest = self._drafts[-1:]
        return self._drafts[-1], 0

    def _join(
        self, stage: Stage, sources: dict[Draft, Obstacle], conflicts: list[tuple[Use, Access]]
    ) -> tuple[Draft, int] | None:
        """Returns the group and the sweep that `stage` joins, if any. Records in `sources` why it cannot."""
        if isinstance(stage.value, terms.RoutineResult):
            sources |= dict.fromkeys(sources, Obstacle.ROUTINE)
            return None
        if self._target.isolates_scatters and stage.is_scatter:
            return None
        candidates = [draft for draft in sources if draft.group.rows == stage.rows] or self._folding_alike(stage)
        if not candidates:  # a neighbour is likely to share an input, or a consumer
            candidates = [x for x in self._newest if x.group.rows == stage.rows and not x.group.head]
        draft = max(candidates, key=lambda draft: draft.place, default=None)
        if draft is None:
            return None
        number = self._sweep_for(stage, draft, [(use, access) for use, access in conflicts if use.draft is draft])
        if isinstance(number, Obstacle):
            sources[draft] = number
            return None
        return (draft, number) if self._move_ahead(sources.keys() - {draft}, draft) else None

    def _folding_alike(self, stage: Stage) -> list[Draft]:
        """The groups that fold the same memory over the same rows. Joining one saves reading it again."""
        if not isinstance(stage.value, terms.Fold):
            return []
        folded = {self._aliases.group(x.buffer) for x in stage.reads if stage.value.var in x.vars}
        uses = (use for memory in folded for use in self._reads[memory][-MAX_OVERTAKEN:])
        return [x.draft for x in uses if isinstance(x.stage.value, terms.Fold) and x.stage.rows == stage.rows]

    def _sweep_for(self, stage: Stage, draft: Draft, conflicts: list[tuple[Use, Access]]) -> int | Obstacle:
        """Returns the number of the group's first sweep that `stage` can join, or what keeps it out."""
        is_isolated = self._target.isolates_scatters and draft.group.sweeps[0][0].is_scatter
        if is_isolated or draft.size >= self._target.group_stages:
            return Obstacle.FULL
        group, earliest = draft.group, 0
        for use, access in conflicts:
            is_operand = isinstance(use.stage.value, terms.RoutineResult) and use.access is not use.stage.target
            if is_operand or not same_row(use.stage, use.access, stage, access, self._aliases):
                return Obstacle.OTHER_ROW
            is_ready = use.stage.kind == "map" or use.access is not use.stage.target
            is_ready &= stage.kind == "map" or access is not stage.target
            shares = is_ready and same_element(use.stage, use.access, stage, access, self._aliases)
            earliest = max(earliest, use.sweep + (not shares))
        fitting = (n for n in range(earliest, len(group.sweeps)) if self._can_share(stage, group.sweeps[n][0]))
        number = next(fitting, len(group.sweeps))
        if head := group.head:
            whole_rows = head.shape[-1] <= self._target.whole_row_columns
            whole_rows &= math.prod(head.shape[:-1]) >= self._target.whole_row_rows
            in_order = same_row(stage, stage.target, stage, stage.target, self._aliases)
            if not in_order or not (whole_rows or (number == 0 and self._is_pointwise(stage))):
                return Obstacle.EPILOGUE
        return number

    def _can_share(self, a: Stage, b: Stage) -> bool:
        return a.column == b.column and all(x.kind == "reduce" or self._is_pointwise(x) for x in (a, b))

    def _move_ahead(self, sources: set[Draft], draft: Draft) -> bool:
        """Moves `sources` and their dependencies ahead of `draft`. Returns False for a cycle or too long a move."""
        later: set[Draft] = set()
        work = [source for source in sources if source.place > draft.place]
        span = slice(draft.place, max(each.place for each in (draft, *work)) + 1)
        if span.stop - span.start > MAX_OVERTAKEN:
            return False
        while work:
            if (each := work.pop()) is draft:
                return False
            if each.place > draft.place and each not in later:
                later.add(each)
                work += each.after
        self._drafts[span] = sorted(self._drafts[span], key=lambda each: each not in later)
        for place, each in enumerate(self._drafts[span], span.start):
            each.place = place
        return True


def _contract(group: Group, own: list[ir.Buffer]) -> None:
    """Shrinks the temporaries that only this group uses."""
    for buffer in own:
        writers = [(n, x) for n, sweep in enumerate(group.sweeps) for x in sweep if x.target.buffer is buffer]
        readers = {n for n, sweep in enumerate(group.sweeps) for x in sweep for y in x.reads if y.buffer is buffer}
        number, writer = writers[0]
        if len(writers) == 1 and writer.kind == "map" and readers == {number}:
            group.unstored.add(buffer)
        elif group.rows and all(_is_one_row(stage) for _, stage in writers):
            group.row_buffers.append(buffer)


def _is_one_row(stage: Stage) -> bool:
    """Whether the leading indices of the target are the rows, and its last is not."""
    *leading, last = stage.target.index
    return not last.vars - {stage.column.var} and all(
        at.const == 0 and stage.column.var not in at.vars for at in leading
    )


def _widen(group: Group) -> None:
    """Makes the last row axis the column when rows are single elements, so that there is something to vectorise."""
    while group.rows and group.columns_are_independent and not group.head and group.sweeps[0][0].column.extent == ONE:
        *rows, column = group.rows
        group.rows = tuple(rows)
        group.sweeps = [[dataclasses.replace(stage, rows=group.rows, column=column) for stage in group.stages]]
