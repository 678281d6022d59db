"""Matrix products: blocks for the caches, and tasks for the threads.

A task is a block of C. For each stretch of K it packs B into L2, then takes A a few rows at a time through L1 and
across that block. Finished rows go straight to the group's epilogue. Each element adds its products in the order of
K on every path, so its bits depend on neither the shapes, the layout nor the threads.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from pypto.backends.cpu.builder import Function, Module
from pypto.backends.cpu.library import threads
from pypto.backends.cpu.library.panels import LINE, Panels, Part
from pypto.backends.cpu.library.products import scheme_for
from pypto.backends.cpu.target import Target
from pypto.backends.cpu.values import Pointer, Value
from pypto.ir.dtype import DataType
from pypto.passes import terms
from pypto.passes.fuse import WHOLE_ROW_COLUMNS

ROWS = 6  # of the micro-kernel
FEW_ROWS = 4
TASK_ROWS = 85 * ROWS

_A_BYTES, _B_BYTES = 160 << 10, 1 << 20
_C_BYTES = (TASK_ROWS + ROWS) * (WHOLE_ROW_COLUMNS * 8 + LINE)
SCRATCH_BYTES = _A_BYTES + _B_BYTES + _C_BYTES


class Job(NamedTuple):
    """Strides are in bytes. Of A's and B's own two axes, one has unit stride, and the other has `stride`."""

    a: Pointer
    a_outer: Value
    a_inner: Value
    a_stride: Value
    b: Pointer
    b_outer: Value
    b_inner: Value
    b_stride: Value
    outer: Value
    inner: Value
    rows: Value
    columns: Value
    depth: Value
    epilogue: Pointer
    record: Pointer
    may_split_rows: Value  # whether the epilogue takes part of a row


_JOB = "piiipiiiiiiiippi"


def choose(target: Target, dtype: DataType, by_columns: bool, product: terms.Product) -> str:
    """The routine for a product of this declared shape."""
    lanes = scheme_for(target, dtype).lanes
    rows, columns = (extent.high for extent in product.extents[-2:])
    vectors = min(target.registers // 8, 1 << (math.ceil(max(columns, 1) / lanes) - 1).bit_length())
    few = 0 if rows > FEW_ROWS else 1 << (max(rows, 1) - 1).bit_length()
    return f"matmul.{dtype.name}.{'columns' if by_columns else 'rows'}.{1 if few and by_columns else vectors}.{few}"


def define(module: Module, routine: str) -> None:
    _, dtype, layout, vectors, few = routine.split(".")
    scheme = scheme_for(module.target, DataType[dtype])
    if int(few):
        panels = Panels(scheme, layout == "columns", int(vectors), 4096, 256 if layout == "columns" else 1024)
    else:
        panels = Panels(scheme, layout == "columns", int(vectors), 32 * module.target.lanes, WHOLE_ROW_COLUMNS)
    f = Function(module, _JOB + "pii")
    job, (scratch, worker_bytes, thread_count) = Job(*f.parameters[:-3]), f.parameters[-3:]
    batches = job.outer * job.inner
    with f.when((batches * job.rows).eq(0)):
        f.leave()
    work = batches * job.rows.max(8) * job.columns * (job.depth / scheme.group + 8)
    workers = thread_count.min(work / (2 * threads.GRAIN)).max(1)
    height, width = _task_shape(job, panels, workers)

    def take_part(f: Function, slot: Value, *shared: Any) -> None:
        *fields, scratch, worker_bytes, height, width, counter = shared
        Worker(Job(*fields), panels, int(few), scratch + slot * worker_bytes).run(height, width, counter)

    threads.in_parallel(f, workers, [*job, scratch, worker_bytes, height, width, threads.counter(f)], take_part)
    module.add(f, routine)


def _task_shape(job: Job, panels: Panels, workers: Value) -> tuple[Value, Value]:
    """Tasks as large as the caches allow, in a number that the workers divide. Splitting columns packs nothing twice."""

    def piece(extent: Value, count: Value, step: int) -> Value:
        return extent.max(1).ceil_div(count).ceil_div(step) * step

    def evened(count: Value, others: Value) -> Value:
        is_even = (count * others % workers).eq(0) | (count * others >= workers * 8)
        return is_even.where(
            count, (others.eq(1)).where(count.ceil_div(workers) * workers, (workers * 4).ceil_div(others).max(count))
        )

    batches, down = job.outer * job.inner, job.rows.ceil_div(TASK_ROWS)
    across = job.columns.ceil_div(panels.columns).max(1)
    is_wide = job.may_split_rows.ne(0) & ((job.columns >= job.rows) | (across > 1))
    width = piece(
        job.columns, is_wide.where(evened(across, batches * down), across), max(panels.width, threads.COLUMN_STEP)
    )
    return piece(job.rows, evened(down, batches * job.columns.ceil_div(width).max(1)), ROWS), width


class Worker:
    def __init__(self, job: Job, panels: Panels, few: int, scratch: Pointer) -> None:
        self._job, self._panels, self._few, self._f = job, panels, few, scratch.function
        self._a, self._b, self._c = scratch, scratch + _A_BYTES, scratch + (_A_BYTES + _B_BYTES)
        self._spare = scratch + SCRATCH_BYTES

    def run(self, height: Value, width: Value, counter: Pointer) -> None:
        f, job = self._f, self._job
        down, across = job.rows.ceil_div(height), job.columns.ceil_div(width).max(1)
        ticket = f.cell(counter.atomic("add", 1))
        with f.repeat_while(lambda: ticket.get() < job.outer * job.inner * down * across):
            task = ticket.get()
            row, column = task / across % down * height, task % across * width
            self._task(
                task / (down * across), row, (row + height).min(job.rows), column, (column + width).min(job.columns)
            )
            ticket.set(counter.atomic("add", 1))

    def _task(self, batch: Value, top: Value, bottom: Value, left: Value, right: Value) -> None:
        f, job, panels, module = self._f, self._job, self._panels, self._f.module
        scheme, size = panels.scheme, panels.scheme.source.bytes
        a = job.a + batch / job.inner * job.a_outer + batch % job.inner * job.a_inner
        b = job.b + batch / job.inner * job.b_outer + batch % job.inner * job.b_inner
        k_stride, n_stride = (f.int(size), job.b_stride) if panels.by_columns else (job.b_stride, f.int(size))
        end = b.as_int() + (job.depth - 1) * k_stride + (job.columns - 1) * n_stride + size
        # Stretches of about one length, each a whole number of squares.
        count = job.depth.ceil_div(panels.steps * scheme.group).max(1)
        stretch = job.depth.max(1).ceil_div(count).ceil_div(panels.square_depth) * panels.square_depth
        with f.loop(0, job.depth.max(1), stretch) as k:
            depth = (job.depth - k).min(stretch)
            part = Part(b + k * k_stride + left * n_stride, job.b_stride, depth, right - left, end)
            if not self._few:
                f.call(panels.pack_b(module), *part, self._b)
            with f.loop(top, bottom, ROWS) as row:
                rows = (bottom - row).min(ROWS)
                c = self._c + (count > 1).choose((row - top) * panels.c_pitch, 0)
                f.call(panels.pack_a(module), a + row * job.a_stride + k * size, job.a_stride, rows, depth, self._a)
                self._multiply(part, c, rows, k.eq(0).choose(1, 0))
                with f.when(k + stretch >= job.depth):
                    first = batch * job.rows + row
                    f.call(job.epilogue, job.record, first, first + rows, left, right, self._spare, c, panels.c_pitch)

    def _multiply(self, part: Part, c: Pointer, rows: Value, is_first: Value) -> None:
        f, panels = self._f, self._panels
        if self._few:
            f.call(panels.multiply_in_place(f.module, self._few), *part, self._a, c, is_first)
            return
        kernel = f.symbol(panels.multiply_packed(f.module, ROWS))
        for fewer in (4, 2):
            kernel = f.symbol(panels.multiply_packed(f.module, fewer)).only_if(rows <= fewer, kernel)
        steps = part.depth.ceil_div(panels.scheme.group)
        with f.loop(0, part.columns, panels.width) as column:
            b = self._b + column / panels.width * panels.b_bytes
            f.call(kernel, self._a, b, c.at(column, panels.scheme.word), steps, is_first)
