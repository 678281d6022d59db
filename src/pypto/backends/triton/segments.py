"""Shares a few long rows among many programs, by cutting each row into segments.

The total of a reduction or a scan needs a whole row, and there is no barrier across a grid, so each ends a launch. For
`e = exp(x - max(x)); out = e / sum(e)` there are three:

    0   stores each segment's maximum
    1   combines the maxima; computes `e`, and stores each segment's sum
    2   combines the maxima and the sums; computes `e` again, and stores `out`

A scan begins each segment from the totals of those before it. Only these partial totals take scratch.
"""

from __future__ import annotations

from collections.abc import Iterable

from pypto.backends.triton.blocks import Accumulation, digits
from pypto.backends.triton.code import TlValue
from pypto.backends.triton.elements import Binding, Elements, all_of, masked
from pypto.backends.triton.groups import GroupWriter
from pypto.backends.triton.tiling import Tiling, is_sequential, power_of_two
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP64, INT64, UINT8, DataType
from pypto.ir.expr import Expr
from pypto.ir.opcodes import identity
from pypto.schedule.nodes import Schedule, Stage
from pypto.schedule.overlap import same_element

FULL_GRID = 132  # blocks of rows that keep a GPU busy without any cut
PROGRAMS = 512  # that the segments are to make
MIN_STEPS = 16  # blocks along a row, from which more launches pay


class Segments:
    """The launches of a group whose rows are cut."""

    def __init__(self, tiling: Tiling, schedule: Schedule) -> None:
        self.tiling, self._aliases, self.stages = tiling, schedule.aliases, list(tiling.group.stages)
        self.column = max((stage.column for stage in self.stages), key=lambda column: column.limit)
        self.totals = [stage for stage in self.stages if stage.kind != "map" and stage.column == self.column]
        self.temporaries, self._own = schedule.temporaries, {*tiling.group.row_buffers, *tiling.group.unstored}
        writers = {stage.target.buffer: stage for stage in self.stages if stage.target.buffer in schedule.temporaries}
        self.sources = {x: {writers[y.buffer] for y in x.reads if y.buffer in writers} for x in self.stages}
        self.levels: dict[Stage, int] = {}  # the first launch that can compute each stage's value
        for stage in self.stages:
            ready = (self.levels.get(source, 0) + (source in self.totals) for source in self.sources[stage])
            self.levels[stage] = max(ready, default=0)
        self.launches = max((self.levels[stage] + 2 for stage in self.totals), default=1)
        self.width = tiling.columns_of([next(stage for stage in self.stages if stage.column == self.column)])
        self.row_blocks, self.steps = ex.product(tiling.counts), (self.column.extent + (self.width - 1)) // self.width
        self.partials = ir.Buffer("partials", UINT8, (ex.as_expr(self.bytes_of(self.totals)),))

    @classmethod
    def of(cls, tiling: Tiling, schedule: Schedule) -> Segments | None:
        """Returns None if the group's rows cannot be cut, or are never few and long."""
        if tiling.group.head or tiling.is_ordered or tiling.splits_columns or tiling.blocks.low >= FULL_GRID:
            return None
        segments = cls(tiling, schedule)
        is_long = segments.totals and segments.steps.high >= MIN_STEPS
        return segments if is_long and all(map(segments._can_cut, segments.stages)) else None

    def is_along(self, stage: Stage) -> bool:
        """Whether `stage` has a value for each column, and not one for each row."""
        return stage.column == self.column and stage.kind != "reduce"

    def _can_cut(self, writer: Stage) -> bool:
        """Whether each element that `writer` stores is of use only to its own segment, or can be computed again."""
        is_scalar = writer.column.limit <= 1
        if writer.kind == "sort" or is_sequential(writer) or not (writer.column == self.column or is_scalar):
            return False
        aliases, target, place = self._aliases, writer.target, self.stages.index(writer)
        is_temporary, is_per_row = target.buffer in self.temporaries, not self.is_along(writer)
        for number, stage in enumerate(self.stages):
            for access in (*stage.reads, stage.target):
                if access is target or aliases.group(access.buffer) is not aliases.group(target.buffer):
                    continue
                is_same = same_element(stage, access, writer, target, aliases)
                if is_temporary:
                    is_safe = number > place and (access.address == target.address if is_per_row else is_same)
                else:
                    is_safe = is_same and (number == place if is_per_row else number <= place)
                if not is_safe or access is stage.target:
                    return False
        return True

    @staticmethod
    def pays(row_blocks: Expr, steps: Expr) -> Expr:
        return ex.minimum(ex.is_nonneg(FULL_GRID - 1 - row_blocks), ex.is_nonneg(steps - MIN_STEPS))

    def count(self, launch: int) -> Expr:
        """Returns the segments of a row. The last launch needs only one if it stores a single value for each row."""
        if launch == self.launches - 1 and not any(map(self.is_along, self.results(launch))):
            return ex.ONE
        return ex.maximum(ex.minimum(ex.as_expr(PROGRAMS) // ex.maximum(self.row_blocks, 1), self.steps), 1)

    def results(self, launch: int) -> list[Stage]:
        """Returns the stages whose partial totals a launch stores, or for the last one, whose targets it writes."""
        if launch < self.launches - 1:
            return [stage for stage in self.totals if self.levels[stage] == launch]
        return [stage for stage in self.stages if stage.target.buffer not in self._own]

    def bytes_of(self, stages: Iterable[Stage]) -> int:
        """Returns the room for these stages' partial totals."""
        return sum(PROGRAMS * self.tiling.rows * _partial_dtype(stage).bytes for stage in stages)


def _partial_dtype(stage: Stage) -> DataType:
    return FP64 if stage.kind == "scan" and stage.value.dtype.is_float else stage.value.dtype


class SegmentWriter(GroupWriter):
    def __init__(self, outer: Elements, segments: Segments) -> None:
        super().__init__(outer, segments.tiling)
        self._segments, self._partials = segments, segments.partials

    def write_launch(self, launch: int, first: TlValue, step: TlValue) -> None:
        code, outer, segments, rows = self._code, self._outer, self._segments, self._tiling.rows
        is_last, results = launch == segments.launches - 1, segments.results(launch)
        summed, stored = ([], results) if is_last else (results, [])
        needed = self._with_sources([*stored, *(source for stage in summed for source in segments.sources[stage])])
        counts = [segments.row_blocks, segments.count(launch)]
        with code.loop(first, outer.number(ex.product(counts)), step, "task") as task:
            down, self._segment = digits(task, [outer.number(count) for count in counts])
            self._row = outer.lanes(0, rows, self._tiling.row_extents[-1], down * rows)
            row = outer.bound(self._rows())
            row.held = {}
            along = [stage for stage in needed if segments.is_along(stage)]
            with code.shaped(rows, 1):
                self._once_a_row(row, [stage for stage in needed if stage not in along], stored)
            if along or summed:
                with code.shaped(rows, segments.width):
                    self._along(row, along, summed, stored)

    def _with_sources(self, stages: Iterable[Stage]) -> list[Stage]:
        """Adds the stages that these are computed from. An earlier launch has seen to a reduction's."""
        needed = set(stages)
        for stage in reversed(self._segments.stages):
            if stage in needed and (stage.kind != "reduce" or stage not in self._segments.totals):
                needed |= self._segments.sources[stage]
        return [stage for stage in self._segments.stages if stage in needed]

    def _once_a_row(self, row: Elements, stages: list[Stage], stored: list[Stage]) -> None:
        for stage in stages:
            if is_held := stage.target.buffer in self._segments.temporaries:
                held = self._row_value(row, stage)[1]
            if stage in stored:
                row.memory.barrier()
                with self._code.suite(f"if {self._segment.eq(0)}"):  # so it alone reads what it overwrites
                    elements, value = self._row_value(row, stage)
                    elements.write(stage.target, value, stage.combiner if stage.kind == "map" else None)
                    row.memory.barrier()
            if is_held:
                row.held[stage.target.buffer] = held

    def _row_value(self, row: Elements, stage: Stage) -> tuple[Elements, TlValue]:
        """Returns the evaluator with which to write a stage's one value for each row, and that value."""

        def combined() -> TlValue:
            return self._combined(stage, row.number(self._segments.count(0))).to(stage.value.dtype)

        if stage in self._segments.totals:
            return row, self._code.once((self, stage), combined)
        elements = row.bound({stage.column.var: (column := row.lanes(1, 1, stage.column.extent))})
        value = elements.value(stage.value)
        if stage.kind == "reduce":
            return row, masked(column.active, value, identity(stage.combiner or "add", value.dtype))
        return elements, value

    def _along(self, row: Elements, stages: list[Stage], summed: list[Stage], stored: list[Stage]) -> None:
        code, segments, (var, extent) = self._code, self._segments, self._segments.column
        scans = {x: Accumulation(code, x, False, self._combined(x, self._segment)) for x in stages if x.kind == "scan"}
        totals = {stage: Accumulation(code, stage, False, only_total=True) for stage in summed}
        count = row.number(segments.count(0))
        first, end = (row.number(segments.steps) * (self._segment + n) / count for n in (0, 1))
        row.memory.barrier()
        with code.loop(first, end, hint="step") as step:
            column = row.lanes(1, segments.width, extent, step * segments.width)
            elements = row.bound({var: column})
            for stage in stages:
                value = elements.value(stage.value)
                value = scans[stage].add(value, column) if stage in scans else value
                if stage in stored:
                    elements.write(stage.target, value, None if stage in scans else stage.combiner)
                if stage.target.buffer in segments.temporaries:
                    row.held[stage.target.buffer] = value
            for stage, total in totals.items():
                total.add(elements.value(stage.value), column)
        for stage, total in totals.items():
            value = total.total().to(_partial_dtype(stage))
            with code.shaped(self._tiling.rows, 1):
                row.memory.store(self._partials, self._place(stage, self._segment), value, self._row.active)

    def _place(self, stage: Stage, segment: TlValue) -> list[TlValue]:
        """Returns the offsets of partial totals, which lie by stage, row and segment."""
        segments = self._segments
        start = segments.bytes_of(segments.totals[: segments.totals.index(stage)]) // _partial_dtype(stage).bytes
        return [self._row.value.to(INT64) * self._outer.number(segments.count(0)) + start, segment]

    def _combined(self, stage: Stage, count: TlValue) -> TlValue:
        """Returns the total of the first `count` segments of each row."""
        code, width = self._code, min(self._segments.width, power_of_two(self._segments.count(0).high))
        with code.shaped(self._tiling.rows, width):
            total, dtype = Accumulation(code, stage, False, only_total=True), _partial_dtype(stage)
            with code.loop(0, count, width, "segment") as start:
                numbers = start + code.lanes(1, width).to(INT64)
                column = Binding(numbers, numbers < count)
                mask = all_of([self._row.active, column.active])
                partials = self._outer.memory.load(self._partials, self._place(stage, numbers), dtype, mask)
                total.add(partials, column)
            return total.total()
