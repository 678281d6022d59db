"""Calls the routine that computes a group's head, which hands its rows to the rest of the group."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pypto.backends.cpu.codegen.frame import Frame
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.matmul import dispatch, gemv, gemv_tasks, operand_blocks
from pypto.backends.cpu.runtime import transpose
from pypto.ir.dtype import INT64
from pypto.ir.expr import ONE, ZERO, Expr, as_expr
from pypto.schedule import terms
from pypto.schedule.nodes import Pack

Argument = Value | Pointer | int


class RoutineCalls:
    """Emits calls of matmul, GEMV and transpose. `record` fills the record of a function that computes B."""

    def __init__(self, frame: Frame, record: Callable[[Frame], Pointer]) -> None:
        self._frame, self._f, self._record = frame, frame.function, record

    def run(self, head: terms.RoutineResult, pack: Pack | None, in_order: bool, rest: Sequence[Argument]) -> None:
        """Emits the call for `head`, chosen by its valid rows at run time. `rest` has the epilogue and the workers."""
        f, first = self._f, _in_memory(self._frame, head.operands[0])
        extents = [self._frame.scalar(extent) for extent in (ONE, ONE, *head.extents)[-4:]]
        if not isinstance(head, terms.MatmulResult):
            f.call(f.library(transpose.name(head.dtype)), *first, *extents, *rest)
            return
        sizes, rows, fewest = [*extents, self._frame.scalar(head.depth)], extents[2], 0
        is_gathered = isinstance(head.operands[0], terms.GatheredInput)
        for count in reversed([] if is_gathered else gemv.row_counts(head, in_order)):
            with f.when((rows > fewest) & (rows <= count)):
                widen, (multiply, callee), unit, width = gemv.outline(f.module, head, count)
                functions = f.symbol(widen), f.symbol(multiply), self._record(callee)
                f.call(f.library(gemv_tasks.NAME), *first, *sizes, *functions, unit, width, *rest)
            fewest = count
        if fewest < head.extents[-2].high:
            with f.when(rows > fewest):
                self._multiply(head, pack, first, sizes, fewest, rest)

    def _multiply(
        self,
        matmul: terms.MatmulResult,
        pack: Pack | None,
        a: Sequence[Argument],
        sizes: Sequence[Value],
        fewest: int,
        rest: Sequence[Argument],
    ) -> None:
        """Emits the call of a library matmul, for more than `fewest` rows."""
        f, frame, operand, null = self._f, self._frame, matmul.operands[1], self._f.symbol("null")
        form, compute_b = dispatch.MatmulForm.of(f.processor, matmul), null
        packed = _panels(frame, pack).only_if(frame.scalar(pack.pays).ne(0), null) if pack else null
        routine = f.library_address(form.name)
        for most in (each for each in dispatch.run_time_row_counts(matmul) if each > fewest):
            in_place = f.library_address(dispatch.MatmulForm.of(f.processor, matmul, most).name)
            routine = in_place.only_if(sizes[2] <= most, routine)
        b: Sequence[Argument]
        if isinstance(operand, terms.ComputedInput):
            symbol, callee = operand_blocks.outline(f.module, operand, form.panels(f.processor))
            compute_b, b = f.symbol(symbol), [self._record(callee), 0, 0, 0]
        else:
            b = _in_memory(frame, operand)
        tables = [null, null]
        if isinstance(left := matmul.operands[0], terms.GatheredInput):
            tables = [frame.pointer(table.buffer) for table in left.tables]
        later = pack and pack.following
        following = (_panels(frame, later), later.kept_bytes) if later else (null, 0)
        f.call(routine, *a, *b, *sizes, *tables, packed, *following, compute_b, *rest)


def pack_ahead(frame: Frame, pack: Pack, threads: Value) -> None:
    f, matmul, panels = frame.function, pack.matmul, _panels(frame, pack)
    # Threads that launch at once may each pack a frozen operand. They write the same bytes.
    is_packed = panels + -INT64.bytes
    with f.when(is_packed.atomic("or", 0).eq(0) if pack.kept_at else frame.scalar(pack.pays).ne(0)):
        start, *steps, stride = _in_memory(frame, pack.source)
        outer, inner = (frame.scalar(extent) for extent in (ONE, ONE, *matmul.extents)[-4:-2])
        routine, size = dispatch.MatmulForm.of(f.processor, matmul).packer, dispatch.packed_bytes(f.processor, matmul)
        with f.loop(0, outer * inner) as batch:
            b = start + (batch / inner * steps[0] + batch % inner * steps[1])
            sizes = frame.scalar(matmul.depth), frame.scalar(matmul.extents[-1])
            f.call(f.library(routine), b, stride, *sizes, panels + batch * frame.size(size), threads)
        if pack.kept_at:
            is_packed.atomic("xchg", 1)


def _panels(frame: Frame, pack: Pack) -> Pointer:
    return frame.pointer(pack.buffer, as_expr(pack.kept_at))


def _in_memory(frame: Frame, operand: terms.RoutineInput | terms.ComputedInput) -> tuple[Pointer, Value, Value, Value]:
    """Returns an operand's address, its two batch strides and its stride that is not 1, all in bytes."""
    assert isinstance(operand, terms.RoutineInput)

    def described(tile: terms.StridedTile) -> tuple[Pointer, list[Value]]:
        size = tile.access.dtype.bytes
        strides: tuple[Expr, ...] = (*(ZERO, ZERO, *tile.strides)[-4:-2], tile.strides[-3 - operand.unit_axis])
        return frame.pointer(tile.access.buffer, tile.start * size), [frame.scalar(x * size) for x in strides]

    start, strides = described(operand.direct)
    if operand.padded is None:
        return start, strides[0], strides[1], strides[2]
    fits, (spare, spare_strides) = frame.scalar(operand.fits).ne(0), described(operand.padded)
    outer, inner, stride = map(fits.where, strides, spare_strides)
    return start.only_if(fits, spare), outer, inner, stride
