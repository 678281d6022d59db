"""Transposes in registers, a square at a time, into a strip that the group then reads along rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.runtime import threads
from pypto.ir.dtype import BOOL, UNSIGNED_OF_SIZE, DataType

COLUMNS = 256
_ROWS = 16
SCRATCH_BYTES = (_ROWS + 1) * (COLUMNS * 8 + 64)


def name(dtype: DataType) -> str:
    return f"transpose.{dtype.bytes}"


def square(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square, by the shuffles that processors do best: within 128 bits, then of 128 bits."""
    size, vectors = len(rows), list(rows)
    lane = min(size, 16 // rows[0].dtype.bytes)
    columns = [list(range(size))] * size  # the column that each element came from
    for level in range(size.bit_length() - 1):
        distance = 1 << level
        for a in (number for number in range(size) if not number & distance):
            b, picks = a + distance, [_picks(size, lane, distance, half) for half in (0, 1)]
            vectors[a], vectors[b] = (vectors[a].shuffle(each, vectors[b]) for each in picks)
            columns[a], columns[b] = ([(columns[a] + columns[b])[pick] for pick in each] for each in picks)
    return [vectors[[each[0] for each in columns].index(column)] for column in range(size)]


def _picks(size: int, lane: int, distance: int, half: int) -> list[int]:
    if distance < lane:  # interleave runs of `distance` from one half of each lane
        runs = [start + half * lane // 2 + x for start in range(0, size, lane) for x in range(0, lane // 2, distance)]
        return [side + run + x for run in runs for side in (0, size) for x in range(distance)]
    return [start + x for start in range(half * lane, 2 * size, 2 * lane) for x in range(lane)]


def staged(source: Pointer, stride: Value, rows: Value, row_bytes: Value, shape: tuple[int, int]) -> Pointer:
    """A copy of a ragged block, padded with zeros to `shape`: rows by bytes."""
    f, never = NativeFunction.of(source), NativeFunction.of(source).constant(0, BOOL)
    copy = f.stack(shape[0] * shape[1])
    f.call("llvm.memset.p0.i64", copy, f.constant(0, DataType.DT_INT8), shape[0] * shape[1], never)
    with f.loop(0, rows.min(shape[0])) as row:
        f.call("llvm.memcpy.p0.p0.i64", copy + row * shape[1], source + row * stride, row_bytes.min(shape[1]), never)
    return copy


def define(module: Module, routine: str) -> None:
    """Adds a transpose to `module`. Its source has unit stride down the result's columns."""
    f = NativeFunction(module)
    start, strides, (outer, inner, rows, columns) = f.pointer(), f.integers(3), f.integers(4)
    job: list[Pointer | Value] = [start, *strides, outer, inner, rows, columns, *f.pointers(2), f.integer()]
    scratch, (worker_bytes, thread_count) = f.pointer(), f.integers(2)
    dtype = UNSIGNED_OF_SIZE[int(routine.split(".")[1])]
    workers = thread_count.min(outer * inner * rows * columns * 4 / threads.GRAIN).max(1)

    def work(f: NativeFunction, slot: Value, *shared: Any) -> None:
        *job, scratch, worker_bytes, workers = shared
        _transpose(f, dtype, job, scratch + slot * worker_bytes, slot, workers)

    threads.in_parallel(f, workers, [*job, scratch, worker_bytes, workers], work)
    module.add(f, routine)


def _transpose(f: NativeFunction, dtype: DataType, job: list[Any], strip: Pointer, slot: Value, workers: Value) -> None:
    start, outer_stride, inner_stride, stride, outer, inner, rows, columns, epilogue, record, _ = job
    side, pitch = min(_ROWS, f.processor.vector_bytes // dtype.bytes), COLUMNS * dtype.bytes + 64
    down, across = rows.ceil_div(side), columns.ceil_div(COLUMNS).max(1)
    total = outer * inner * across * down
    with f.loop(total * slot / workers, total * (slot + 1) / workers) as task:
        batch, row, first = task / (across * down), task % down * side, task / down % across * COLUMNS
        end, height = (first + COLUMNS).min(columns), (rows - row).min(side)
        corner = (start + batch / inner * outer_stride + batch % inner * inner_stride).at(row, dtype)
        with f.loop(first, end, side) as column:
            source, step = f.cell((corner + column * stride).as_int()), f.cell(stride)
            with f.when((height < side) | (end - column < side)):
                shape = side, side * dtype.bytes
                source.set(staged(corner + column * stride, stride, end - column, height * dtype.bytes, shape).as_int())
                step.set(shape[1])
            block, distance = Pointer.of(source.get()), step.get()
            for number, vector in enumerate(square([(block + distance * n).load(dtype, side) for n in range(side)])):
                (strip + number * pitch).at(column - first, dtype).store(vector)
        top = batch * rows + row
        f.call(epilogue, record, top, top + height, first, end, strip + SCRATCH_BYTES, strip, pitch)
