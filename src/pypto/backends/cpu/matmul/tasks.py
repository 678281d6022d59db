"""One worker's share of a matmul.

A task is a block of C. For each stretch of K it has a block of B packed in L2, and takes A a few rows at a time across
that block. Finished rows go straight to the group's epilogue.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from pypto.backends.cpu.llvm.builder import NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.matmul import prefetch
from pypto.backends.cpu.matmul.panels import UNROLL, Panels, Part
from pypto.backends.cpu.matmul.prefetch import Block
from pypto.backends.cpu.processor import Processor
from pypto.backends.cpu.runtime.threads import COLUMN_STEP
from pypto.ir.dtype import INT64

ROWS = 6  # of the micro-kernel
STEPS, MOST_STEPS = 256, 1536  # in a stretch of K, if B is computed and if it is not
TASK_ROWS, COLUMNS = 85 * ROWS, 256  # of a task, at most

COMPUTED_STEP = 128  # a computed B is cut along K at its multiples, so that its unrolled steps stay whole
A_PANEL_BYTES = 128 << 10  # at most, without the gaps between its rows
_STRIP_COLUMNS = 512  # the epilogue waits for as many blocks of rows as have this many columns between them

_A_BYTES, _B_BYTES = A_PANEL_BYTES + (32 << 10), STEPS * COLUMNS * 8
_C_BYTES = (TASK_ROWS + ROWS) * (COLUMNS * 8 + prefetch.LINE)
SCRATCH_BYTES = _A_BYTES + _B_BYTES + _C_BYTES


def block_bytes(processor: Processor) -> int:
    """The size of a packed block of B. It shares L2 with the next, and that is larger where vectors are longer."""
    return (384 if processor.has_avx512 else 256) << 10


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
    row_offsets: Pointer  # if A is gathered, int64s that take the place of its strides
    step_offsets: Pointer
    packed: Pointer  # all of B's panels, or null
    next_packed: Pointer  # those of the matmul that follows, if known
    next_bytes: Value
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


class Division(NamedTuple):
    """The tasks of each batch. A worker has a run of them, so it keeps its rows from one matmul to the next."""

    down: Value
    across: Value
    workers: Value


def next_task(scratch: Pointer) -> Pointer:
    """Returns the counter of the tasks in a worker's run, on a cache line to itself."""
    return scratch + (_A_BYTES - prefetch.LINE)


class Stretch(NamedTuple):
    """One stretch of K of one task."""

    a: Pointer  # of its batch
    top: Value
    rows: Value
    b: Part
    packed: Pointer  # where its panels are, if all of B was packed ahead
    left: Value
    is_first: Value
    is_last: Value
    batch: Value
    k: Value


class Worker:
    def __init__(
        self, job: Job, division: Division, panels: Panels, direct_rows: int, is_computed: bool, scratch: Pointer
    ) -> None:
        self._job, self._division, self._panels, self._f = job, division, panels, NativeFunction.of(scratch)
        self._direct_rows, self._is_computed, f = direct_rows, is_computed, self._f
        self._a, self._b, self._c = scratch, scratch + _A_BYTES, scratch + (_A_BYTES + _B_BYTES)
        self._spare, self._lookaheads, self._a_rows = scratch + SCRATCH_BYTES, f.stack(128), f.stack(8 * ROWS)
        self._units, steps = job.columns.ceil_div(COLUMN_STEP), f.i64(panels.steps)
        if not (direct_rows or is_computed):
            width = (self._units.ceil_div(division.across) * COLUMN_STEP).max(COLUMN_STEP)
            steps = steps.min(f.i64(block_bytes(f.processor) // panels.scheme.word.bytes) / width & -64)
        fewest = job.depth.ceil_div(steps * panels.scheme.group).max(1)
        self._depth = piece(job.depth, fewest, COMPUTED_STEP if is_computed else panels.square_depth)
        self._stretches = job.depth.ceil_div(self._depth).max(1)

    def run(self, slot: Value, neighbours: Pointer) -> None:
        """Emits the loop over this worker's tasks, and then over those that the next has not reached.

        A task is claimed before the last stretch of the one before, to prefetch its operands.
        """
        f, job, stretches, (down, across, workers) = self._f, self._job, self._stretches, self._division
        tasks, neighbour = job.outer * job.inner * down * across, (slot + 1) % workers
        self._slot, number = slot, f.cell(slot * tasks / workers * stretches)

        def claim(scratch: Pointer, owner: Value) -> None:
            task = next_task(scratch).atomic("add", 1)
            number.set((task < (owner + 1) * tasks / workers).choose(task * stretches, -1))

        with f.repeat_while(lambda: number.get() >= 0):
            stretch = self._stretch_of(number.get())
            number.set(number.get() + 1)
            with f.when(stretch.is_last):
                claim(self._a, slot)
            self._take(stretch, self._stretch_of(number.get().max(0)), number.get() >= 0)
            with f.when(number.get() < 0):
                claim(neighbours, neighbour)

    def _stretch_of(self, number: Value) -> Stretch:
        job, panels, (down, across, _) = self._job, self._panels, self._division
        task, k = number / self._stretches, number % self._stretches * self._depth
        batch, row, column = task / (down * across), task / across % down, task % across
        top, bottom = (each * job.rows / down for each in (row, row + 1))
        left, right = ((each * self._units / across * COLUMN_STEP).min(job.columns) for each in (column, column + 1))
        b = job.b + batch / job.inner * job.b_outer + batch % job.inner * job.b_inner
        depth, panel = (
            (job.depth - k).min(self._depth),
            batch * job.columns.ceil_div(panels.width) + left / panels.width,
        )
        return Stretch(
            a=job.a + batch / job.inner * job.a_outer + batch % job.inner * job.a_inner,
            top=top,
            rows=bottom - top,
            b=part_of(panels, Matrix(b, job.b_stride, job.depth, job.columns), k, depth, left, right - left),
            packed=job.packed + panel * panels.b_pitch(job.depth) + panels.b_pitch(k),
            left=left,
            is_first=k.eq(0),
            is_last=k + depth >= job.depth,
            batch=batch,
            k=k,
        )

    def _row_of(self, stretch: Stretch, row: Value) -> Pointer:
        if self._panels.gathers_a:
            return stretch.a + self._job.row_offsets.at(stretch.top + row, INT64).load(INT64)
        return (stretch.a + (stretch.top + row) * self._job.a_stride).at(stretch.k, self._panels.scheme.source)

    def _take(self, stretch: Stretch, following: Stretch, has_following: Value) -> None:
        f, job, panels, part, tallest = self._f, self._job, self._panels, stretch.b, self._direct_rows or ROWS
        b = self._computed_panels(stretch) if self._is_computed else None
        if not (self._direct_rows or self._is_computed):
            b = self._panels_of(stretch, following, has_following)
        # The last few blocks each give up a row, so that none is too short to keep the multipliers busy.
        blocks, is_deep = stretch.rows.ceil_div(tallest), self._stretches > 1
        strip = is_deep.choose(1, (f.i64(_STRIP_COLUMNS) / part.columns.max(64)).max(1))
        height = stretch.rows.ceil_div(blocks.max(1))
        tall, is_first = stretch.rows - blocks * (height - 1), stretch.is_first.choose(1, 0)

        def start_of(block: Value) -> Value:
            return block * (height - 1) + block.min(tall)

        with f.loop(0, blocks, strip) as first:
            end, top = (first + strip).min(blocks), start_of(first)
            c = self._c + is_deep.choose(first * tallest * panels.c_pitch, 0)  # a kernel may write rows to spare
            with f.loop(first, end) as block:
                row, next_row = start_of(block), start_of(block + 1)
                rows, tile = next_row - row, c + (row - top) * panels.c_pitch
                if b is None or panels.packs_a:
                    f.call(panels.pack_a(f.module), self._row_of(stretch, row), job.a_stride, rows, part.depth, self._a)
                if b is None:
                    f.call(panels.multiply_in_place(f.module, self._direct_rows), *part, self._a, tile, is_first)
                else:
                    self._prefetch_a(stretch, next_row, following, has_following)
                    self._multiply(stretch, *b, tile, row, rows)
            with f.when(stretch.is_last):
                before = stretch.batch * job.rows + stretch.top
                box = before + top, before + start_of(end), stretch.left, stretch.left + part.columns
                f.call(job.epilogue, job.record, *box, self._spare, c, panels.c_pitch)

    def _prefetch_a(self, stretch: Stretch, row: Value, following: Stretch, has_following: Value) -> None:
        zero, is_inside = self._f.i64(0), row < stretch.rows
        if self._panels.gathers_a:  # its rows overlap, so most of them are in cache
            prefetch.aim(self._lookaheads, Block(stretch.a, zero, zero, zero))
            return
        start = self._row_of(stretch, row).only_if(is_inside, self._row_of(following, zero))
        rows, row_bytes = (
            (is_inside | has_following).choose(ROWS, 0),
            stretch.b.depth * self._panels.scheme.source.bytes,
        )
        prefetch.aim(self._lookaheads, Block(start, self._job.a_stride, rows, row_bytes))

    def _computed_panels(self, stretch: Stretch) -> tuple[Pointer, Value]:
        """Returns the panels of a computed B, and their pitch. It is computed straight into them where it can be."""
        f, job, panels = self._f, self._job, self._panels.for_computed_b
        scheme, pitch, depth = panels.scheme, self._panels.b_pitch(stretch.b.depth), stretch.b.depth
        step, ks = scheme.lanes if panels.by_columns else panels.width, (stretch.k, stretch.k + depth)
        compute_b = functools.partial(
            f.call, job.compute_b, job.b, stretch.batch / job.inner, stretch.batch % job.inner
        )
        with f.loop(0, stretch.b.columns, step) as column:
            left, count = stretch.left + column, (stretch.b.columns - column).min(step)
            panel = (self._b + column / panels.width * pitch).at(column % panels.width, scheme.word)
            if not panels.by_columns and scheme.group == 1:
                compute_b(*ks, left, left + count, panel, panels.step_bytes)
            else:  # by way of the room for A, which is free until its first rows are packed
                stride = (STEPS * scheme.group if panels.by_columns else step) * scheme.source.bytes + prefetch.LINE
                compute_b(
                    *(left, left + count, *ks) if panels.by_columns else (*ks, left, left + count), self._a, stride
                )
                block = Part(self._a, f.i64(stride), depth, count, self._a.as_int() + A_PANEL_BYTES)
                f.call(panels.pack_b(f.module), *block, panel, pitch)
        prefetch.aim(self._lookaheads + prefetch.STATE_BYTES, Block(self._b, pitch, f.i64(0), pitch))
        return self._b, pitch

    def _panels_of(self, stretch: Stretch, following: Stretch, has_following: Value) -> tuple[Pointer, Value]:
        """Returns the packed panels of B, and their pitch. Also starts prefetching the B that is needed next."""
        f, job, panels, later = self._f, self._job, self._panels, following.b
        is_packed = job.packed.as_int().ne(0)
        pitch = panels.b_pitch(is_packed.where(job.depth, stretch.b.depth))
        with f.when(~is_packed):
            f.call(panels.pack_b(f.module), *stretch.b, self._b, pitch)
        count, length = (later.columns, later.depth) if panels.by_columns else (later.depth, later.columns)
        source = Block(later.start, later.stride, count, length * panels.scheme.source.bytes)
        packed = Block(following.packed, pitch, later.columns.ceil_div(panels.width), panels.b_pitch(later.depth))
        # The next matmul is likely to be divided as this one is.
        share = job.next_bytes / self._division.down.eq(1).where(self._division.workers, f.i64(1))
        start = job.next_packed + self._division.down.eq(1).choose(self._slot * share, 0)
        beyond = Block(start, share, share.min(1), share.min(block_bytes(f.processor)))
        turns = stretch.rows.ceil_div(ROWS) * stretch.b.columns.ceil_div(panels.width)
        turns *= stretch.b.depth / (panels.scheme.group * UNROLL)
        wanted = packed.only_if(is_packed, source).only_if(has_following, beyond)
        prefetch.aim(self._lookaheads + prefetch.STATE_BYTES, wanted, turns * panels.prefetches)
        return stretch.packed.only_if(is_packed, self._b), pitch

    def _multiply(self, stretch: Stretch, b: Pointer, pitch: Value, c: Pointer, row: Value, rows: Value) -> None:
        f, panels, columns = self._f, self._panels, stretch.b.columns
        kernel = f.symbol(panels.multiply_packed(f.module, ROWS, panels.vectors))
        for fewer in (5, 4, 2):
            kernel = f.symbol(panels.multiply_packed(f.module, fewer, panels.vectors)).only_if(rows <= fewer, kernel)
        # A kernel with rows to spare repeats the last.
        starts = (self._row_of(stretch, row + (rows - 1).min(number)) for number in range(ROWS))
        f.store_all(self._a_rows, [self._a] if panels.packs_a else [*starts])
        a = self._a_rows, self._job.step_offsets.at(stretch.k, INT64)
        steps, is_first = stretch.b.depth.ceil_div(panels.scheme.group), stretch.is_first.choose(1, 0)

        def run(kernel: Pointer, first: Value | int, end: Value, width: int) -> None:
            with f.loop(first, end, width) as column:
                panel = (b + column / panels.width * pitch).at(column % panels.width, panels.scheme.word)
                f.call(kernel, *a, panel, c.at(column, panels.scheme.word), steps, is_first, self._lookaheads)

        # The rest of a row takes the narrow kernel, once or twice, if that is less work than a whole panel.
        narrow = panels.last_vectors * panels.scheme.lanes
        wide = (columns + (panels.width - 1 - narrow * (1 + (2 * narrow < panels.width)))) & -panels.width
        run(kernel, 0, wide, panels.width)
        run(f.symbol(panels.multiply_packed(f.module, ROWS, panels.last_vectors)), wide, columns, narrow)
