"""Chooses the library routine for a matmul, and cuts it into tasks for the threads.

Each element adds its terms in the order of K on every path here, so its bits depend on neither the shapes, the layout
nor the threads.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Value
from pypto.backends.cpu.matmul import tasks
from pypto.backends.cpu.matmul.gemv_tasks import is_worth_few_rows
from pypto.backends.cpu.matmul.instructions import scheme_for
from pypto.backends.cpu.matmul.panels import Panels
from pypto.backends.cpu.matmul.tasks import Job, Matrix, Worker, part_of, piece
from pypto.backends.cpu.processor import Processor
from pypto.backends.cpu.runtime import threads
from pypto.ir.dtype import DataType
from pypto.ir.extents import Size
from pypto.schedule import terms


class MatmulForm(NamedTuple):
    """The parameters of one library routine, which its name encodes."""

    dtype: DataType
    by_columns: bool
    vectors: int
    direct_rows: int  # the most rows, if B is read in place, and 0 if it is packed
    is_computed: bool  # B is computed by a function of the kernel's

    @classmethod
    def of(cls, processor: Processor, matmul: terms.MatmulResult, most_rows: int | None = None) -> MatmulForm:
        """The form for this matmul's declared shape or, given `most_rows`, for runs with no more valid rows."""
        b = matmul.operands[1]
        dtype, by_columns = b.term.dtype, b.unit_axis == -2
        rows, columns = (max(extent.high, 1) for extent in matmul.extents[-2:])
        rows = most_rows or rows
        vectors = min(processor.registers // 8, 1 << ((columns - 1) // scheme_for(processor, dtype).lanes).bit_length())
        direct_rows = 0 if rows > max(_in_place_row_counts(matmul), default=0) else 1 << (rows - 1).bit_length()
        vectors = 1 if direct_rows and by_columns else vectors
        return cls(dtype, by_columns, vectors, direct_rows, isinstance(b, terms.ComputedInput))

    @property
    def name(self) -> str:
        numbers = int(self.by_columns), self.vectors, self.direct_rows, int(self.is_computed)
        return ".".join(["matmul", self.dtype.name, *map(str, numbers)])

    @property
    def packer(self) -> str:
        return f"{self.name}:pack"

    def panels(self, processor: Processor) -> Panels:
        scheme = scheme_for(processor, self.dtype)
        if not self.direct_rows:
            return Panels(scheme, self.by_columns, self.vectors, tasks.STEPS, tasks.COLUMNS)
        # In place, B is read in long runs along whichever axis it lies.
        steps = min(4096, tasks.A_PANEL_BYTES // (self.direct_rows * scheme.word.bytes))
        return Panels(scheme, self.by_columns, self.vectors, steps, 256 if self.by_columns else 1024)


def _in_place_row_counts(matmul: terms.MatmulResult) -> tuple[int, ...]:
    """Returns the row counts up to which B is read in place, unpacked. They go higher if packing would transpose."""
    if isinstance(matmul.operands[1], terms.ComputedInput):
        return ()
    return (8, 4) if matmul.operands[1].unit_axis == -2 else (4,)


def run_time_row_counts(matmul: terms.MatmulResult) -> list[int]:
    """Row counts, largest first, that get an in-place routine too: a tall tile may have few valid rows at run time."""
    rows, is_large = matmul.extents[-2], is_worth_few_rows(matmul)
    return [
        direct_rows for direct_rows in _in_place_row_counts(matmul) if is_large and rows.low <= direct_rows < rows.high
    ]


def packed_bytes(processor: Processor, matmul: terms.MatmulResult) -> Size:
    """The room for all of B's panels; 0 if this matmul would not use them."""
    form = MatmulForm.of(processor, matmul)
    if form.direct_rows or form.is_computed or math.prod(matmul.shape[:-2]) > 1:
        return 0
    panels = form.panels(processor)
    squares, strips = -(-matmul.declared_depth // panels.square_depth), -(-matmul.shape[-1] // panels.width)
    return strips * squares * panels.square_depth // panels.scheme.group * panels.step_bytes


def define(module: Module, routine: str) -> None:
    _, dtype, *numbers = routine.split(".")
    form = MatmulForm(DataType[dtype], bool(int(numbers[0])), int(numbers[1]), int(numbers[2]), numbers[3] == "1")
    panels = form.panels(module.processor)
    module.add(_multiply(module, panels, form), form.name)
    if not (form.direct_rows or form.is_computed):
        module.add(_pack_all(module, panels), form.packer)


def _pack_all(module: Module, panels: Panels) -> NativeFunction:
    f = NativeFunction(module)
    b, (stride, depth, columns), packed, thread_count = f.pointer(), f.integers(3), f.pointer(), f.integer()
    workers = thread_count.min(depth * columns * 4 / threads.GRAIN).max(1)

    def take_part(f: NativeFunction, slot: Value, *shared: Any) -> None:
        b, stride, depth, columns, packed, width = shared
        left, pitch = (slot * width).min(columns), panels.b_pitch(depth)
        part = part_of(panels, Matrix(b, stride, depth, columns), 0, depth, left, (columns - left).min(width))
        f.call(panels.pack_b(module), *part, packed + left / panels.width * pitch, pitch)

    threads.in_parallel(
        f, workers, [b, stride, depth, columns, packed, piece(columns, workers, panels.width)], take_part
    )
    return f


def _multiply(module: Module, panels: Panels, form: MatmulForm) -> NativeFunction:
    f, scheme = NativeFunction(module), panels.scheme
    job, scratch, (worker_bytes, thread_count) = f.record(Job), f.pointer(), f.integers(2)
    batches = job.outer * job.inner
    with f.when((batches * job.rows).eq(0)):
        f.leave()
    work = batches * job.rows.max(8) * job.columns * (job.depth / scheme.group + 8)
    workers = thread_count.min(work / (2 * threads.GRAIN)).max(1)
    height, width = _task_shape(job, panels, workers)

    def take_part(f: NativeFunction, slot: Value, *shared: Any) -> None:
        *fields, scratch, worker_bytes, height, width, counter = shared
        own = scratch + slot * worker_bytes
        Worker(Job(*fields), panels, form.direct_rows, form.is_computed, own, height, width).run(slot, counter)

    threads.in_parallel(
        f, workers, [*job, scratch, worker_bytes, height, width, threads.counter(f, workers)], take_part
    )
    return f


def _task_shape(job: Job, panels: Panels, workers: Value) -> tuple[Value, Value]:
    """Tasks as large as the caches allow, in a number that the workers divide. Splitting columns is preferred."""

    def evened(count: Value, others: Value) -> Value:
        is_even = (count * others % workers).eq(0) | (count * others >= workers * 8)
        return is_even.where(count, count.ceil_div(workers) * workers)

    batches, down = job.outer * job.inner, job.rows.ceil_div(tasks.TASK_ROWS)
    across = job.columns.ceil_div(panels.columns).max(1)
    is_wide = job.may_split_rows.ne(0) & ((job.columns >= job.rows) | (across > 1))
    across = is_wide.where(evened(across, batches * down), across)
    width = piece(job.columns, across, max(panels.width, threads.COLUMN_STEP))
    return piece(job.rows, evened(down, batches * job.columns.ceil_div(width).max(1)), tasks.ROWS), width
