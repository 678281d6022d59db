"""A group as a function of a range of rows and a range of columns.

A sweep has two loops. The first takes whole vectors for as long as every linear condition holds, and tests nothing. The
second, with masks, takes what is left: the tail, and any part that overhangs a buffer at either end.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from pypto.backends.cpu.codegen.elements import Columns, Row, block_lengths
from pypto.backends.cpu.codegen.frame import Frame
from pypto.backends.cpu.codegen.memory import row_scratch
from pypto.backends.cpu.codegen.scans import RunningTotal
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Cell, Pointer, Value, iota
from pypto.backends.cpu.matmul.prefetch import LINE
from pypto.backends.cpu.processor import Processor
from pypto.backends.cpu.runtime import sort
from pypto.backends.cpu.runtime.threads import COLUMN_STEP
from pypto.backends.maths import combine
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP64, INT32, INT64, DataType
from pypto.ir.expr import HIGHEST, LOWEST, Expr, Var
from pypto.ir.opcodes import identity
from pypto.schedule import terms
from pypto.schedule.nodes import Axis, Group, Stage, Sweep
from pypto.schedule.terms import Access, Indirect

MIN_FETCHED_COLUMNS = 64
FETCHED_BYTES = 4096  # how far ahead
FAR_BYTES = 512 << 10
STENCIL_BYTES = 24 << 10  # of L1


class Outlined(NamedTuple):
    symbol: str
    frame: Frame


def outline(module: Module, group: Group) -> Outlined:
    f = NativeFunction(module)
    record, (first_row, end_row, first_column, end_column) = f.pointer(), f.integers(4)
    scratch, strip, strip_stride = f.pointer(), f.pointer(), f.integer()  # the strip is a matmul's or a transpose's
    stages = list(group.stages)
    exprs = (expr for stage in stages for term in (*stage.terms, stage.target) for expr in term.exprs)
    picked = {var for expr in exprs for var in expr.vars if isinstance(var, Indirect)}
    frame = Frame(f, picked.union(group.at_start, *(stage.bound for stage in stages)), record)
    frame.values = dict.fromkeys(group.at_start, f.i64(0))
    offsets, spare, _ = row_scratch(group)
    frame.buffers = {buffer: scratch + frame.size(offset) for buffer, offset in offsets.items()}
    with _bands(f, group, first_column, end_column) as span, _rows(frame, group, first_row, end_row) as number:
        by_cost = sorted(group.sweeps, key=lambda sweep: -sum(stage.cost * stage.column.limit for stage in sweep))
        fetching = [sweep for sweep in by_cost if sweep[0].column == by_cost[0][0].column]
        for sweep in group.sweeps:
            row = Row(frame, group.row_buffers, group.unstored)
            frame.computed = lambda var, row=row: row.value(var.term).convert(INT64)
            if head := group.head:
                row.strip = (strip + (number - first_row) * strip_stride).at(-first_column, head.dtype)
            ahead = _next_rows(frame, group, sweep, end_row - first_row) if sweep in fetching else []
            ahead = ahead and ahead[fetching.index(sweep) :: len(fetching)]  # so that memory is busy in each sweep
            SweepWriter(row, sweep, span, ahead).write(scratch + frame.size(spare))
    return Outlined(module.add(f), frame)


def _next_rows(frame: Frame, group: Group, sweep: Sweep, strip_rows: Value) -> list[tuple[Pointer, DataType]]:
    """The rows to fetch during `sweep`: those of the next strip, or a little further down.

    The hardware prefetches a contiguous stream by itself, but not rows with gaps or other sweeps between them.
    """
    column, found = sweep[0].column, {}
    if not group.rows or column.limit < MIN_FETCHED_COLUMNS:
        return []
    for stage in group.stages:
        for access in terms.subterms(stage.value, stage.target, into_routines=False):
            if isinstance(access, Access) and _is_far(access.buffer, group) and stage.column == column:
                along, start = access.address.split(frozenset({column.var}))
                stride = start.slope(group.rows[-1].var)
                is_broken = group.head or len(group.sweeps) > 1 or stride != column.limit
                goes_by_rows = not start.vars & frame.own - dict(group.rows).keys()
                if stride and goes_by_rows and is_broken and along == column.var.expr:
                    found[access.buffer, start, access.dtype] = stride
    rows = []
    for (buffer, start, dtype), stride in found.items():
        distance = strip_rows if group.head else -(-FETCHED_BYTES // (column.limit * dtype.bytes))
        rows.append((frame.pointer(buffer, start * dtype.bytes).at(distance * stride, dtype), dtype))
    return rows


def _is_far(buffer: ir.Buffer, group: Group) -> bool:
    """Whether `buffer` is unlikely to be in L2."""
    is_own = buffer in group.unstored or buffer in group.row_buffers
    return buffer.is_external or (not is_own and buffer.bytes.high >= FAR_BYTES)


@contextlib.contextmanager
def _bands(f: NativeFunction, group: Group, first: Value, end: Value) -> Iterator[tuple[Value, Value] | None]:
    """Emits a loop over bands of columns, if a row reads too much for the next to find it in L1, as a stencil may."""
    column = group.sweeps[0][0].column
    reads = [x for stage in group.stages for x in stage.reads if column.var in x.vars]
    width = max(STENCIL_BYTES // max(sum(x.dtype.bytes for x in reads), 1) // COLUMN_STEP, 1) * COLUMN_STEP
    is_stencil = len(reads) >= 4 * len({x.buffer for x in reads}) and width < column.limit
    if not group.columns_are_independent:
        yield None
    elif not (is_stencil and group.rows and group.rows_are_independent and not group.head):
        yield first, end
    else:
        with f.loop(first, end, width) as left:
            yield left, (left + width).min(end)


@contextlib.contextmanager
def _rows(frame: Frame, group: Group, first: Value, end: Value) -> Iterator[Value]:
    """Emits the loop over rows, with a counter for each axis. Extents are arguments, so unroll factors share code."""
    f, rest = frame.function, first
    counters: list[tuple[Var, Cell, Value | None]] = []
    for axis in reversed(group.rows[1:]):
        extent = frame.argument(axis.extent).max(1)
        counters.append((axis.var, f.cell(rest % extent), extent))
        rest = rest / extent
    counters += [(axis.var, f.cell(rest), None) for axis in group.rows[:1]]
    with f.loop(first, end) as number:
        frame.values |= {var: number if len(counters) == 1 else cell.get() for var, cell, _ in counters}
        yield number
        carry = f.i64(1)
        for var, cell, limit in counters if len(counters) > 1 else ():
            position = frame.values[var] + carry
            cell.set(position.eq(limit).choose(0, position) if limit else position)
            carry = position.eq(limit or -1).convert(INT64)


def is_sequential(stage: Stage) -> bool:
    """Whether one column's write may have to see another's. A scan of FP64 has no wider total to reorder in."""
    accumulates_twice = bool(stage.combiner and stage.columns_may_collide)
    return (stage.kind == "scan" and stage.value.dtype is FP64) or stage.target.buffer.is_packed or accumulates_twice


def lanes_for(processor: Processor, column: Axis) -> int:
    return min(processor.lanes, 1 << (column.limit - 1).bit_length())


def _tightest(conditions: list[Expr]) -> list[Expr]:
    """Leaves out each condition that exceeds another by a constant, unless it may wrap."""
    least = {x.terms: x for x in sorted(conditions, key=lambda x: -x.const)}
    return [x for x in conditions if x is least[x.terms] or x.ceiling > HIGHEST or least[x.terms].floor < LOWEST]


class SweepWriter:
    def __init__(
        self, row: Row, stages: Sweep, span: tuple[Value, Value] | None, ahead: list[tuple[Pointer, DataType]]
    ) -> None:
        self._ahead = ahead
        self._row, self._stages, self._f, self._frame = row, stages, row.f, row.frame
        self._column = column = stages[0].column
        self._first, self._end = span or (self._f.i64(0), self._frame.scalar(column.extent))
        self._terms = [term for x in stages for term in terms.subterms(x.value, x.target, into_routines=False)]
        self._reductions = [stage for stage in stages if stage.kind == "reduce"]
        self._scans: dict[Stage, RunningTotal] = {}
        self._accesses = [x for x in self._terms if isinstance(x, Access) and x.buffer not in row.unstored]

    def write(self, spare: Pointer) -> None:
        if self._stages[0].kind == "sort":
            self._sort(self._stages[0], spare)
        elif self._column.limit <= 1:
            self._single()
        elif is_sequential(self._stages[0]):
            self._one_by_one(self._stages[0])
        else:
            self._vectors()

    def _sort(self, stage: Stage, spare: Pointer) -> None:
        keys, row = stage.value, self._row
        assert isinstance(keys, Access)
        start = row.pointer(keys, row.address(keys).split(frozenset({self._column.var}))[1])
        positions = row.pointer(stage.target, row.address(stage.target))
        routine = self._f.library(sort.name(keys.dtype))
        self._f.call(routine, start, self._end, self._end.min(self._frame.size(stage.count)), positions, spare)

    def _single(self) -> None:
        self._frame.values[self._column.var] = self._f.i64(0)
        for stage in self._reductions if self._column.extent.low < 1 else ():
            self._row.write(stage.target, self._identity(stage, None))
        with self._f.when(self._first < self._end):
            for stage in self._stages:
                combiner = stage.combiner if stage.kind == "map" else None  # a reduction of one element is that element
                self._row.write(stage.target, self._row.value(stage.value), combiner)

    def _one_by_one(self, stage: Stage) -> None:
        total = RunningTotal(self._f, stage, None) if stage.kind == "scan" else None
        with self._f.loop(self._first, self._end) as self._frame.values[self._column.var]:
            value = self._row.value(stage.value)
            self._row.write(stage.target, total.after(value) if total else value, None if total else stage.combiner)

    def _vectors(self) -> None:
        f, extent = self._f, self._column.extent
        lanes = lanes_for(f.processor, self._column)
        step = lanes * self._unroll(lanes)
        self._hoist()
        self._scans = {stage: RunningTotal(f, stage, lanes) for stage in self._stages if stage.kind == "scan"}
        conditions = self._linear_conditions()
        margin = self._margin(conditions, lanes)
        start = (self._first + margin).min(self._end) if margin else self._first
        safe = self._safe_count(conditions, start) & -step
        totals = [f.cell(self._identity(stage, step)) for stage in self._reductions]
        if extent.high >= step:
            self._whole_vectors(start, start + safe, step, conditions, totals)
        totals = [
            f.cell(self._folded(stage, x.get(), lanes)) for stage, x in zip(self._reductions, totals, strict=True)
        ]
        if conditions or not extent.is_const or extent.const % step:
            with f.loop(self._first, self._end - safe, lanes) as position:
                first = position + ((position < start).choose(0, safe) if margin else safe)
                active = iota(f, INT32, lanes) < (self._end - first).min(lanes).convert(INT32).splat(lanes)
                self._body(Columns(self._row, self._column.var, first, lanes, active, ()), totals)
        for stage, total in zip(self._reductions, totals, strict=True):
            self._row.write(stage.target, self._folded(stage, total.get(), None))

    def _unroll(self, lanes: int) -> int:
        """Returns the vectors in a step. Several hide the latency of a sum or a polynomial, and a cheap loop's cost."""
        var, extent = self._column.var, self._column.extent
        if any(self._row.address(x).slope(var) not in (0, 1) for x in self._accesses):
            return 1
        cost = sum(term.cost for term in self._terms if var in term.vars)
        is_chained = self._reductions or any(isinstance(term, terms.Fold) for term in self._terms)
        unroll = 4 if cost <= 8 and is_chained else 2 if cost <= (64 if self._f.processor.registers > 16 else 16) else 1
        while unroll > 1 and (extent.high < 4 * lanes * unroll and extent.high % (lanes * unroll)):
            unroll //= 2
        return unroll

    def _is_uniform(self, variables: frozenset[Var]) -> bool:
        folds = (term.var for term in self._terms if isinstance(term, terms.Fold))
        return variables.isdisjoint({self._column.var, *folds})

    def _hoist(self) -> None:
        """Evaluates ahead of the loops what is the same for the whole row, but not more loads than registers hold."""
        left = {stage.target for stage in self._stages}
        column = frozenset({self._column.var})
        loads = [x for x in self._accesses if self._is_uniform(x.vars) and not x.mask]
        left.update(loads if len(loads) > self._f.processor.registers // 4 else ())
        for term in self._terms:
            if self._is_uniform(term.vars) and term not in left:
                self._row.value(term)
        for access in self._accesses:
            start = self._row.address(access).split(column)[1]
            if self._is_uniform(start.vars) and not access.buffer.is_packed:
                self._row.pointer(access, start)

    def _linear_conditions(self) -> list[Expr]:
        var, column = self._column.var, frozenset({self._column.var})
        reduced = {stage.target for stage in self._reductions}
        masked = (x for x in self._terms if isinstance(x, Access | terms.Masked) and var in x.vars and x not in reduced)
        conditions = {condition: None for term in masked for condition in term.mask}
        return [x for x in conditions if x.slope(var) is not None and self._is_uniform(x.split(column)[1].vars)]

    def _condition_at(self, condition: Expr, column: Value) -> Value:
        slope = condition.slope(self._column.var)
        rest = self._frame.scalar(condition.split(frozenset({self._column.var}))[1])
        return rest + column * slope if slope else rest

    def _margin(self, conditions: list[Expr], lanes: int) -> Value | None:
        """Returns how many columns on the left, in whole vectors, need a mask. They are done last, with the tail."""
        padded = [x for x in _tightest(conditions) if x.const < 0 < (x.slope(self._column.var) or 0)]
        if not padded or any(stage.kind == "scan" or stage.columns_may_collide for stage in self._stages):
            return None
        shortfall = -functools.reduce(Value.min, (self._condition_at(condition, self._first) for condition in padded))
        return (shortfall.max(0).min(self._column.limit) + (lanes - 1)) & -lanes

    def _safe_count(self, conditions: list[Expr], start: Value) -> Value:
        """Returns for how many columns from `start` all of `conditions` hold."""
        count = self._end - start
        for condition in _tightest(conditions):
            slope, at_start = condition.slope(self._column.var) or 0, self._condition_at(condition, start)
            reach = (at_start / -slope).min(count - 1) + 1 if slope < 0 else count
            count = (at_start >= 0).choose(reach, 0)
        return count

    def _whole_vectors(self, begin: Value, end: Value, step: int, conditions: list[Expr], totals: list[Cell]) -> None:
        f = self._f

        def run(start: Value, stop: Value, accumulators: list[Cell], blocks: list[int]) -> None:
            with f.loop(start, stop, step * (blocks[0] if blocks else 1)) as first:
                if not blocks:
                    self._fetch_ahead(first, step)
                    self._body(Columns(self._row, self._column.var, first, step, None, conditions), accumulators)
                    return
                parts = [f.cell(self._identity(stage, step)) for stage in self._reductions]
                run(first, (first + blocks[0] * step).min(stop), parts, blocks[1:])
                for stage, total, part in zip(self._reductions, accumulators, parts, strict=True):
                    total.set(combine(stage.combiner or "add", total.get(), part.get()))

        is_rounded = any(stage.combiner == "add" and stage.value.dtype.is_float for stage in self._reductions)
        run(begin, end, totals, block_lengths(self._column.limit // step) if is_rounded else [])

    def _fetch_ahead(self, first: Value, step: int) -> None:
        for row, dtype in self._ahead:
            for offset in range(0, step * dtype.bytes, LINE):
                (row.at(first, dtype) + offset).prefetch(level=2)

    def _body(self, columns: Columns, totals: list[Cell]) -> None:
        accumulators = dict(zip(self._reductions, totals, strict=True))
        for stage in self._stages:
            value = columns.value(stage.value)
            if total := accumulators.get(stage):
                updated = combine(stage.combiner or "add", value, total.get())  # a test for NaN then waits for no total
                total.set(columns.active.where(updated, total.get()) if columns.active else updated)
            elif running := self._scans.get(stage):
                columns.write(stage.target, running.after(value))
            else:
                columns.write(stage.target, value, stage.combiner)

    def _identity(self, stage: Stage, lanes: int | None) -> Value:
        return self._f.constant(identity(stage.combiner or "add", stage.value.dtype), stage.value.dtype, lanes)

    @staticmethod
    def _folded(stage: Stage, total: Value, lanes: int | None) -> Value:
        return total.folded(lambda a, b: combine(stage.combiner or "add", a, b), lanes)
