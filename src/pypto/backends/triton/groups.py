"""A group as a loop over blocks, which one program takes alone, or a grid shares out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pypto.backends.triton.blocks import Accumulation, digits, sorted_positions
from pypto.backends.triton.code import TlValue
from pypto.backends.triton.elements import Binding, Elements
from pypto.backends.triton.matmul import multiply
from pypto.backends.triton.scatters import scatter
from pypto.backends.triton.tiling import Tiling, is_sequential, power_of_two
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT32, INT64
from pypto.ir.extents import largest
from pypto.schedule import terms
from pypto.schedule.nodes import Sweep
from pypto.schedule.terms import Access

_SPARE_ROWS = ir.axis(-1, 1)  # a block may have some even if no variable counts its rows


class GroupWriter:
    def __init__(self, outer: Elements, tiling: Tiling) -> None:
        self._outer, self._tiling, self._group, self._code = outer, tiling, tiling.group, outer.code

    def write(self, first: TlValue | int, step: TlValue | int) -> None:
        code, tiling, group, outer = self._code, self._tiling, self._group, self._outer
        outer.memory.barrier()
        with code.loop(first, outer.number(ex.product(tiling.counts)), step, "block") as block:
            *batch, down, across = digits(block, [outer.number(count) for count in tiling.counts])
            self._batch, self._first_column = [Binding(each) for each in batch], across * tiling.columns
            self._row = outer.lanes(0, tiling.rows, tiling.row_extents[-1], down * tiling.rows)
            elements = outer.bound(self._rows())
            elements.held = dict.fromkeys(tiling.held)
            elements.row_starts = {x: self._row_starts(x) for x in tiling.row_offsets[0]}
            for sweep in group.sweeps:
                with code.shaped(tiling.rows, tiling.columns_of(sweep)):
                    self._sweep(elements, sweep)
            if tiling.is_ordered or tiling.row_offsets[0]:
                elements.memory.barrier()

    def _row_starts(self, buffer: ir.Buffer) -> TlValue:
        rows, width = self._code.lanes(0, self._tiling.rows), buffer.shape[-1]
        return rows * width.const if width.is_const else rows.convert(INT64) * self._outer.number(width)

    def _rows(self) -> dict[ex.Var, Binding]:
        group, row = self._group, self._row
        if group.head:
            positions = zip(group.head.extents[:-1], [*self._batch, row], strict=True)
            found = [binding for extent, binding in positions if extent != ex.ONE]
        else:
            places = digits(row.value, [self._outer.number(axis.extent) for axis in group.rows])
            found = [Binding(place, row.active) for place in places]
        return {_SPARE_ROWS: row} | {axis.var: binding for axis, binding in zip(group.rows, found, strict=True)}

    def _is_one_block(self, sweep: Sweep) -> bool:
        return self._tiling.splits_columns or self._tiling.fits_one_block(sweep)

    @contextlib.contextmanager
    def _columns(self, row: Elements, sweep: Sweep) -> Iterator[Elements]:
        code, width, (var, extent) = self._code, self._code.shape[1], sweep[0].column
        if self._is_one_block(sweep):
            start = self._first_column if self._tiling.splits_columns else None
            yield row.bound({var: row.lanes(1, width, extent, start)})
            return
        row.memory.barrier()
        with code.loop(0, row.number(extent), width, "column") as start:
            yield row.bound({var: row.lanes(1, width, extent, start)})
            if is_sequential(sweep[0]):
                row.memory.barrier()

    def _sweep(self, row: Elements, sweep: Sweep) -> None:
        if sweep[0].kind == "sort":
            self._sort(row, sweep)
            return
        totals = {x: Accumulation(self._code, x, self._is_one_block(sweep)) for x in sweep if x.kind != "map"}
        with self._columns(row, sweep) as elements:
            column = elements.bindings[sweep[0].column.var]
            for stage in sweep:
                if self._tiling.scatters and not stage.is_permutation:
                    scatter(elements, stage)
                    continue
                value = self._value(elements, stage.value, column)
                if stage in totals:
                    value = totals[stage].add(value, column)
                if stage.kind != "reduce":
                    elements.write(stage.target, value, stage.combiner if stage.kind == "map" else None)
        for stage in (stage for stage in totals if stage.kind == "reduce"):
            with self._code.shaped(self._tiling.rows, 1):
                row.write(stage.target, totals[stage].result())

    def _value(self, elements: Elements, term: terms.Term, column: Binding) -> TlValue:
        position = [*self._batch, self._row, column]
        if isinstance(term, terms.MatmulResult):
            self._code.stages = min(self._code.stages or self._tiling.stages, self._tiling.stages)
            return multiply(self._outer, term, position, self._tiling.depth)
        return elements.value(term)

    def _sort(self, row: Elements, sweep: Sweep) -> None:
        """Emits a sort. Keys that cannot be packed with their positions are ranked by counting those that precede."""
        code, (stage,), slot = self._code, sweep, ir.lookup(0)
        (var, extent), keys, count = stage.column, stage.value, largest(stage.count)
        place = Access(INT32, stage.target.ref, (*stage.target.index[:-1], slot.expr), ())
        with self._columns(row, sweep) as elements:
            mine, column = elements.value(keys), elements.bindings[var]
            if keys.dtype is INT32 and self._tiling.fits_one_block(sweep):
                positions, width = sorted_positions(mine, column, count), power_of_two(count)
                with code.shaped(code.shape[0], min(width, code.shape[1])):
                    ranks = row.lanes(1, code.shape[1], ex.minimum(extent, count))
                    row.bound({slot: ranks}).write(place, positions)
                return
            rank = code.cell(code.constant(0).filled(), "rank")
            with code.loop(0, row.number(extent), hint="other") as other:
                theirs, is_earlier = row.bound({var: Binding(other)}).value(keys), other < column.value.to(INT64)
                rank.set(rank.get() + ((theirs > mine) | (theirs.eq(mine) & is_earlier)).convert(INT64))
            elements.bound({slot: Binding(rank.get(), rank.get() < count)}).write(place, column.value.to(INT32))
