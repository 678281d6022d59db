"""One worker's share of a matmul.

A task is a block of C. For each stretch of K it packs B into L2, then takes A a few rows at a time through L1 and
across that block. Finished rows go straight to the group's epilogue.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from pypto.backends.cpu.llvm.builder import NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.matmul import prefetch
from pypto.backends.cpu.matmul.panels import Panels, Part

ROWS = 6  # of the micro-kernel
STEPS = 256  # in a stretch of K: a packed block of B and the one being fetched share L2
TASK_ROWS, COLUMNS = 85 * ROWS, 256  # of a task, at most

COMPUTED_STEP = 128  # a computed B is cut along K at its multiples, so that its unrolled steps stay whole
A_PANEL_BYTES = 128 << 10  # at most, without the gaps between its rows

_A_BYTES, _B_BYTES = A_PANEL_BYTES + (32 << 10), STEPS * COLUMNS * 8
_C_BYTES = (TASK_ROWS + ROWS) * (COLUMNS * 8 + prefetch.LINE)
SCRATCH_BYTES = _A_BYTES + _B_BYTES + _C_BYTES


class Job(NamedTuple):
    """A matmul's arguments. Strides are in bytes. A and B each have unit stride on one of their two axes."""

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
    packed: Pointer  # all of B's panels, or null
    compute_b: Pointer  # the function that computes B, in the routines for that. `b` is then its record
    epilogue: Pointer
    record: Pointer
    may_split_rows: Value  # whether the epilogue takes part of a row


class Matrix(NamedTuple):
    """All of one B."""

    start: Pointer
    stride: Value
    depth: Value
    columns: Value


def part_of(panels: Panels, b: Matrix, k: Value | int, depth: Value, left: Value, columns: Value) -> Part:
    size = b.stride.constant(panels.scheme.source.bytes)
    k_stride, n_stride = (size, b.stride) if panels.by_columns else (b.stride, size)
    end = b.start.as_int() + (b.depth - 1) * k_stride + (b.columns - 1) * n_stride + size
    return Part(b.start + k_stride * k + n_stride * left, b.stride, depth, columns, end)


def piece(extent: Value, count: Value, step: int) -> Value:
    """The length, a multiple of `step`, that cuts `extent` into `count` pieces or just fewer."""
    return extent.max(1).ceil_div(count).ceil_div(step) * step


class Stretch(NamedTuple):
    """One stretch of K of one task."""

    a: Pointer
    rows: Value
    b: Part
    packed: Pointer  # where its panels are, if all of B was packed ahead
    first_row: Value  # counted through the batches
    first_column: Value
    is_first: Value
    is_last: Value
    batch: Value
    k: Value


class Worker:
    def __init__(
        self,
        job: Job,
        panels: Panels,
        direct_rows: int,
        is_computed: bool,
        scratch: Pointer,
        height: Value,
        width: Value,
    ) -> None:
        self._is_computed = is_computed
        self._job, self._panels, self._direct_rows, self._f = job, panels, direct_rows, NativeFunction.of(scratch)
        self._a, self._b, self._c = scratch, scratch + _A_BYTES, scratch + (_A_BYTES + _B_BYTES)
        self._spare = scratch + SCRATCH_BYTES
        self._next_a, self._next_b = (self._f.stack(prefetch.STATE_BYTES) for _ in range(2))
        self._height, self._width = height, width
        self._down, self._across = job.rows.ceil_div(height), job.columns.ceil_div(width).max(1)
        fewest = job.depth.ceil_div(panels.steps * panels.scheme.group).max(1)
        self._depth = piece(job.depth, fewest, COMPUTED_STEP if is_computed else panels.square_depth)
        self._stretches = job.depth.ceil_div(self._depth).max(1)

    def run(self, slot: Value, counter: Pointer) -> None:
        """Emits the loop over tasks. The next is claimed before this one's last stretch, to prefetch its operands."""
        f, stretches = self._f, self._stretches
        end = self._job.outer * self._job.inner * self._down * self._across * stretches
        number = f.cell(slot * stretches)
        with f.repeat_while(lambda: number.get() < end):
            stretch = self._stretch_of(number.get())
            number.set(number.get() + 1)
            with f.when(stretch.is_last):
                number.set(counter.atomic("add", 1) * stretches)
            self._take(stretch, self._stretch_of(number.get()), number.get() < end)

    def _stretch_of(self, number: Value) -> Stretch:
        job, panels = self._job, self._panels
        task, k = number / self._stretches, number % self._stretches * self._depth
        batch = task / (self._down * self._across)
        top, left = task / self._across % self._down * self._height, task % self._across * self._width
        a = job.a + batch / job.inner * job.a_outer + batch % job.inner * job.a_inner
        b = job.b + batch / job.inner * job.b_outer + batch % job.inner * job.b_inner
        depth, columns = (job.depth - k).min(self._depth), (job.columns - left).min(self._width)
        return Stretch(
            a=(a + top * job.a_stride).at(k, panels.scheme.source),
            rows=(job.rows - top).min(self._height),
            b=part_of(panels, Matrix(b, job.b_stride, job.depth, job.columns), k, depth, left, columns),
            packed=job.packed + left / panels.width * panels.b_pitch(job.depth) + panels.b_pitch(k),
            first_row=batch * job.rows + top,
            first_column=left,
            is_first=k.eq(0),
            is_last=k + depth >= job.depth,
            batch=batch,
            k=k,
        )

    def _take(self, stretch: Stretch, following: Stretch, has_following: Value) -> None:
        f, job, panels, part = self._f, self._job, self._panels, stretch.b
        b: tuple[Pointer, Value] | None
        if self._is_computed:
            b = self._computed_panels(stretch)
        else:
            b = None if self._direct_rows else self._panels_of(stretch, following, has_following)
        with f.loop(0, stretch.rows, self._direct_rows or ROWS) as row:
            a, rows = stretch.a + row * job.a_stride, (stretch.rows - row).min(self._direct_rows or ROWS)
            c, is_first = self._c + (self._stretches > 1).choose(row * panels.c_pitch, 0), stretch.is_first.choose(1, 0)
            f.call(panels.pack_a(f.module), a, job.a_stride, rows, part.depth, self._a)
            if b is None:
                f.call(panels.multiply_in_place(f.module, self._direct_rows), *part, self._a, c, is_first)
            else:
                is_inside = row + rows < stretch.rows
                next_a, count = (a + rows * job.a_stride).only_if(is_inside, following.a), is_inside | has_following
                row_bytes = part.depth * panels.scheme.source.bytes
                prefetch.aim(self._next_a, next_a, job.a_stride, count.choose(ROWS, 0), row_bytes)
                self._multiply(part, *b, c, rows, is_first)
            with f.when(stretch.is_last):
                top, left = stretch.first_row + row, stretch.first_column
                block = top, top + rows, left, left + part.columns
                f.call(job.epilogue, job.record, *block, self._spare, c, panels.c_pitch)

    def _computed_panels(self, stretch: Stretch) -> tuple[Pointer, Value]:
        """Returns the panels of a computed B, and their pitch. It is computed straight into them where it can be."""
        f, job, panels = self._f, self._job, self._panels.for_computed_b
        scheme, pitch, depth = panels.scheme, self._panels.b_pitch(stretch.b.depth), stretch.b.depth
        step, ks = scheme.lanes if panels.by_columns else panels.width, (stretch.k, stretch.k + depth)
        compute_b = functools.partial(
            f.call, job.compute_b, job.b, stretch.batch / job.inner, stretch.batch % job.inner
        )
        with f.loop(0, stretch.b.columns, step) as column:
            left, count = stretch.first_column + column, (stretch.b.columns - column).min(step)
            panel = (self._b + column / panels.width * pitch).at(column % panels.width, scheme.word)
            if not panels.by_columns and scheme.group == 1:
                compute_b(*ks, left, left + count, panel, panels.step_bytes)
            else:  # by way of the room for A, which is free until its first rows are packed
                stride = (STEPS * scheme.group if panels.by_columns else step) * scheme.source.bytes + prefetch.LINE
                compute_b(
                    *(left, left + count, *ks) if panels.by_columns else (*ks, left, left + count), self._a, stride
                )
                block = Part(self._a, f.i64(stride), depth, count, self._a.as_int() + _A_BYTES)
                f.call(panels.pack_b(f.module), *block, panel, pitch)
        return self._b, pitch

    def _panels_of(self, stretch: Stretch, following: Stretch, has_following: Value) -> tuple[Pointer, Value]:
        """Returns the packed panels of B, and their pitch. Also starts prefetching the next stretch's B."""
        f, panels, later = self._f, self._panels, following.b
        is_packed = self._job.packed.as_int().ne(0)
        pitch = panels.b_pitch(is_packed.where(self._job.depth, stretch.b.depth))
        with f.when(is_packed):
            count = has_following.choose(later.columns.ceil_div(panels.width), 0)
            prefetch.aim(self._next_b, following.packed, pitch, count, panels.b_pitch(later.depth))
        with f.when(~is_packed):
            f.call(panels.pack_b(f.module), *stretch.b, self._b, pitch)
            count, length = (later.columns, later.depth) if panels.by_columns else (later.depth, later.columns)
            row_bytes = length * panels.scheme.source.bytes
            prefetch.aim(self._next_b, later.start, later.stride, has_following.choose(count, 0), row_bytes)
        return stretch.packed.only_if(is_packed, self._b), pitch

    def _multiply(self, part: Part, b: Pointer, pitch: Value, c: Pointer, rows: Value, is_first: Value) -> None:
        f, panels = self._f, self._panels
        kernel = f.symbol(panels.multiply_packed(f.module, ROWS, panels.vectors))
        for fewer in (4, 2):
            kernel = f.symbol(panels.multiply_packed(f.module, fewer, panels.vectors)).only_if(rows <= fewer, kernel)
        steps = part.depth.ceil_div(panels.scheme.group)

        def run(kernel: Pointer, first: Value | int, end: Value, width: int) -> None:
            with f.loop(first, end, width) as column:
                panel = (b + column / panels.width * pitch).at(column % panels.width, panels.scheme.word)
                tiles = self._a, panel, c.at(column, panels.scheme.word)
                f.call(kernel, *tiles, steps, is_first, self._next_a, self._next_b)

        # A last panel that is at least half empty goes a vector at a time.
        wide = (part.columns + (panels.width // 2 - 1)) & -panels.width
        run(kernel, 0, wide, panels.width)
        run(f.symbol(panels.multiply_packed(f.module, ROWS, 1)), wide, part.columns, panels.scheme.lanes)
