"""A group as a loop over blocks, which one program takes alone, or a grid shares out."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from pypto.backends.maths.combining import combine, identity
from pypto.backends.triton.code import TlCell, TlValue, type_of
from pypto.backends.triton.device import BF16_OPERAND
from pypto.backends.triton.elements import LONG_SUM, Elements
from pypto.backends.triton.tiling import FEW_PICKS, Tiling, is_sequential
from pypto.ir import nodes as ir
from pypto.ir.dtype import BF16, FP16, FP32, FP64, INT32, INT64
from pypto.passes import terms
from pypto.passes.schedule import Stage, Sweep
from pypto.passes.terms import Access


def _digits(number: TlValue, extents: Sequence[TlValue]) -> list[TlValue]:
    """The index at row-major position `number`. No divisor is 0, as an empty range has no positions."""
    digits = []
    for extent in reversed(extents[1:]):
        digits.append(number % extent)
        number = number / extent
    return [number, *reversed(digits)][: len(extents)]


def along_rows(combiner: ir.Combiner, block: TlValue) -> TlValue:
    """Each row of a block, combined. Triton's max and min ignore NaN, so that is put back."""
    call = {"add": "tl.sum({}, 1", "mul": "tl.reduce({}, 1, multiply"}.get(combiner, f"tl.{combiner}({{}}, 1")
    result = block.derive(f"{call.format(block)}, keep_dims=True).to({type_of(block.dtype)})")
    if combiner in ("add", "mul") or not block.dtype.is_float:
        return result
    return along_rows("max", block.ne(block).convert(INT32)).ne(0).where(block.constant(math.nan), result)


class GroupWriter:
    def __init__(self, outer: Elements, tiling: Tiling) -> None:
        self._outer, self._tiling, self._group, self._code = outer, tiling, tiling.group, outer.code

    def write(self, first: TlValue | int, step: TlValue | int) -> None:
        code, tiling, group, number = self._code, self._tiling, self._group, self._outer.number
        extents, one = [number(axis.extent) for axis in group.rows], code.constant(1)
        # Blocks of a product stay within a batch. Other rows run on through all the leading axes.
        *batches, rows = map(number, group.head.extents[:-1]) if group.head else [math.prod(extents, start=one)]
        columns = number(group.sweeps[0][0].column.extent)
        counts = [*batches, rows.ceil_div(tiling.rows)]
        counts.append(columns.ceil_div(tiling.columns) if group.columns_are_independent else one)
        self._outer.memory.barrier()
        with code.loop(first, math.prod(counts[1:], start=counts[0]), step, "block") as block:
            *self._batch, down, across = _digits(block, counts)
            self._row = down * tiling.rows + code.lanes(0, tiling.rows)
            self._has_row, self._first_column = self._row < rows, across * tiling.columns
            flat = ((block / counts[-1]) / counts[-2]) * rows + self._row if batches else self._row
            digits = zip(group.rows, _digits(flat, extents), strict=True)
            elements = self._outer.bound({axis.var: (digit, self._has_row) for axis, digit in digits})
            self._everywhere(elements)
            for sweep in group.sweeps:
                with code.shaped(tiling.rows, tiling.columns_of(sweep)):
                    self._sweep(elements, sweep)
            if tiling.is_ordered or tiling.row_offsets[0]:
                elements.memory.barrier()

    def _everywhere(self, elements: Elements) -> None:
        tiling = self._tiling
        elements.active[ir.axis(-1, 1)] = self._has_row  # a block has spare rows even if no variable counts them
        elements.held = dict.fromkeys(tiling.held)
        lanes = self._code.lanes(0, tiling.rows)
        elements.row_starts = {buffer: lanes * buffer.shape[-1].const for buffer in tiling.row_offsets[0]}

    @contextlib.contextmanager
    def _columns(self, row: Elements, sweep: Sweep) -> Iterator[Elements]:
        code, width, axis = self._code, self._code.shape[1], sweep[0].column
        extent = row.number(axis.extent)

        def at(start: TlValue | None) -> Elements:
            column = start + code.lanes(1, width) if start else code.lanes(1, width)
            return row.bound({axis.var: (column, column < extent)})

        if self._group.columns_are_independent or self._tiling.is_whole(sweep):
            yield at(self._first_column if self._group.columns_are_independent else None)
            return
        row.memory.barrier()
        with code.loop(0, extent, width, "column") as start:
            yield at(start)
            if is_sequential(sweep[0]):
                row.memory.barrier()

    def _sweep(self, row: Elements, sweep: Sweep) -> None:
        if sweep[0].kind == "sort":
            self._sort(row, sweep)
            return
        totals = {stage: self._total(stage, sweep) for stage in sweep if stage.kind in ("reduce", "scan")}
        with self._columns(row, sweep) as elements:
            for stage in sweep:
                term = stage.value
                value = self._head(elements, term) if isinstance(term, terms.RoutineResult) else elements.value(term)
                if stage in totals:
                    self._accumulate(elements, stage, value, totals[stage])
                else:
                    elements.write(stage.target, value, stage.combiner)
        for stage, total in totals.items():
            if stage.kind == "reduce":
                result = along_rows(stage.combiner or "add", total.get()).convert(stage.value.dtype)
                with self._code.shaped(self._tiling.rows, 1):
                    row.write(stage.target, result)

    def _total(self, stage: Stage, sweep: Sweep) -> TlCell:
        dtype, is_long = stage.value.dtype, stage.column.limit > LONG_SUM * self._tiling.columns_of(sweep)
        wide = FP64 if dtype.is_float and (stage.kind == "scan" or (is_long and stage.combiner == "add")) else dtype
        with self._code.shaped(self._tiling.rows, 1 if stage.kind == "scan" else self._code.shape[1]):
            return self._code.cell(self._code.constant(identity(stage.combiner or "add", wide), wide).filled(), "total")

    def _accumulate(self, elements: Elements, stage: Stage, value: TlValue, total: TlCell) -> None:
        combiner, before = stage.combiner or "add", total.get()
        neutral = before.constant(identity(combiner, before.dtype))
        value = elements.active[stage.column.var].where(value.convert(before.dtype), neutral).filled()
        if stage.kind == "reduce":
            total.set(combine(combiner, before, value))
            return
        running = value.derive(f"tl.cum{'sum' if combiner == 'add' else 'prod'}({value}, 1).to({type_of(value.dtype)})")
        elements.write(stage.target, combine(combiner, before, running).convert(stage.value.dtype))
        total.set(combine(combiner, before, along_rows(combiner, value)))

    def _read(
        self, operand: terms.RoutineInput | terms.ComputedInput, *last: tuple[TlValue, TlValue | None]
    ) -> TlValue:
        """A block of an operand, read in place and masked where it overhangs."""
        positions = [*((digit, None) for digit in self._batch), *last]
        assert isinstance(operand, terms.RoutineInput)
        bindings = dict(zip(operand.ranges, positions, strict=True))
        return self._outer.bound(bindings).read(operand.direct.access, masked_by=bindings)

    def _head(self, elements: Elements, head: terms.RoutineResult) -> TlValue:
        var = self._group.sweeps[0][0].column.var
        row, column = (self._row, self._has_row), (elements.values[var], elements.active[var])
        if not isinstance(head, terms.Product):
            return self._read(head.operands[0], row, column)
        code, size, depth = self._code, self._tiling.depth, elements.number(head.depth)
        total = code.cell(code.constant(0, head.dtype).filled(), "product")
        with code.loop(0, depth, size, "k") as start:
            k_a, k_b = (start + code.lanes(axis, size) for axis in (1, 0))
            with code.shaped(self._tiling.rows, size):
                a = _factor(self._read(head.operands[0], row, (k_a, k_a < depth)))
            with code.shaped(size, self._tiling.columns):
                b = _factor(self._read(head.operands[1], (k_b, k_b < depth), column))
            if head.dtype is FP64:
                total.set(a.fma(b, total.get()))
            else:
                precision = ', input_precision="ieee"' if a.dtype is FP32 else ""
                dot = f"tl.dot({a}, {b}, {total.get()}{precision}, out_dtype={type_of(head.dtype)})"
                total.set(code.emit(dot, head.dtype, True))
        return total.get()

    def _sort(self, row: Elements, sweep: Sweep) -> None:
        """A small count is selected one maximum at a time. Otherwise a key's rank is how many keys precede it."""
        code, (stage,) = self._code, sweep
        extent, keys = row.number(stage.column.extent), stage.value
        assert isinstance(keys, Access)
        place = Access(INT32, stage.target.ref, (*stage.target.index[:-1], ir.lookup(0).expr), ())
        with self._columns(row, sweep) as elements:
            mine, column = elements.value(keys).filled(), elements.values[stage.column.var]
            present, rank = elements.active[stage.column.var], code.cell(code.constant(0).filled(), "rank")
            if stage.count <= FEW_PICKS and self._tiling.is_whole(sweep):
                rank.set(code.constant(stage.count).filled())
                with code.loop(0, stage.count, hint="pick") as pick:
                    left = present & (rank.get() >= stage.count)
                    best = along_rows("max", left.where(mine, mine.constant(keys.dtype.int_range[0])))
                    earliest = along_rows("min", (left & mine.eq(best)).where(column, extent))
                    rank.set(column.eq(earliest).where(pick, rank.get()))
            else:
                with code.loop(0, extent, hint="other") as other:
                    theirs = row.bound({stage.column.var: (other, None)}).value(keys)
                    rank.set(rank.get() + ((theirs > mine) | (theirs.eq(mine) & (other < column))).convert(INT64))
            ranked = rank.get()
            elements.bound({ir.lookup(0): (ranked, ranked < stage.count)}).write(place, column.convert(INT32))


def _factor(block: TlValue) -> TlValue:
    """An operand of `tl.dot`, whole and in its own float type."""
    text = {FP16: "{}.to(tl.float16, bitcast=True)", BF16: BF16_OPERAND}.get(block.dtype)
    return block.derive(text.format(block.filled())) if text else block.filled()
