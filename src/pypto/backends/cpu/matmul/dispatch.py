"""Chooses the library routine for a matmul, and cuts it into tasks for the threads.

Each element adds its terms in the order of K on every path here, so its bits depend on neither the shapes, the layout
nor the threads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.matmul import tasks
from pypto.backends.cpu.matmul.gemv_tasks import is_worth_few_rows
from pypto.backends.cpu.matmul.instructions import scheme_for
from pypto.backends.cpu.matmul.panels import Panels
from pypto.backends.cpu.matmul.tasks import Division, Job, Matrix, Worker, part_of, piece
from pypto.backends.cpu.processor import Processor
from pypto.backends.cpu.runtime import threads
from pypto.ir.dtype import DataType
from pypto.ir.extents import Size
from pypto.schedule import terms

_ROWS_OF_A_WORKER = 48  # with fewer, it would wait for B


class MatmulForm(NamedTuple):
    """The parameters of one library routine, which its name encodes."""

    dtype: DataType
    by_columns: int
    vectors: int
    last_vectors: int
    direct_rows: int  # the most rows, if B is read in place, and 0 if it is packed
    is_computed: int  # B is computed by a function of the kernel's
    gathers_a: int

    @classmethod
    def of(cls, processor: Processor, matmul: terms.MatmulResult, most_rows: int | None = None) -> MatmulForm:
        """The form for this matmul's declared shape or, given `most_rows`, for runs with no more valid rows."""
        a, b = matmul.operands
        dtype, by_columns, lanes = b.term.dtype, b.unit_axis == -2, scheme_for(processor, b.term.dtype).lanes
        rows, columns = (max(extent.high, 1) for extent in matmul.extents[-2:])
        rows, in_a_row = most_rows or rows, -(-columns // lanes)
        vectors = min(processor.registers // 8, 1 << (in_a_row - 1).bit_length())
        direct_rows = 0 if rows > max(_in_place_row_counts(matmul), default=0) else 1 << (rows - 1).bit_length()
        vectors = 1 if direct_rows and by_columns else vectors
        last = in_a_row % vectors if matmul.extents[-1].is_const and not direct_rows else 0
        flags = isinstance(b, terms.ComputedInput), isinstance(a, terms.GatheredInput)
        return cls(dtype, by_columns, vectors, last or 1, direct_rows, *flags)

    @property
    def name(self) -> str:
        return ".".join(["matmul", self.dtype.name, *(f"{number:d}" for number in self[1:])])

    @property
    def packer(self) -> str:
        return f"{self.name}:pack"

    def panels(self, processor: Processor) -> Panels:
        scheme, by_columns = scheme_for(processor, self.dtype), bool(self.by_columns)
        if not self.direct_rows:
            steps, rest = (
                tasks.STEPS if self.is_computed else tasks.MOST_STEPS,
                (self.last_vectors, bool(self.gathers_a)),
            )
            return Panels(scheme, by_columns, self.vectors, steps, tasks.COLUMNS, *rest)
        # In place, B is read in long runs along whichever axis it lies.
        steps = min(4096, tasks.A_PANEL_BYTES // (self.direct_rows * scheme.word.bytes))
        return Panels(scheme, by_columns, self.vectors, steps, 256 if by_columns else 1024)


def _in_place_row_counts(matmul: terms.MatmulResult) -> tuple[int, ...]:
    """Returns the row counts up to which B is read in place, unpacked. They go higher if packing would transpose."""
    if not all(type(operand) is terms.RoutineInput for operand in matmul.operands):
        return ()
    return (8, 4) if matmul.operands[1].unit_axis == -2 else (4,)


def run_time_row_counts(matmul: terms.MatmulResult) -> list[int]:
    """Row counts, largest first, that get an in-place routine too: a tall tile may have few valid rows at run time."""
    rows, is_large = matmul.extents[-2], is_worth_few_rows(matmul)
    return [
        direct_rows for direct_rows in _in_place_row_counts(matmul) if is_large and rows.low <= direct_rows < rows.high
    ]


def packed_bytes(processor: Processor, matmul: terms.MatmulResult) -> Size:
    """The room for the panels of one B; 0 if this matmul would not use them."""
    form = MatmulForm.of(processor, matmul)
    if form.direct_rows or form.is_computed:
        return 0
    panels = form.panels(processor)
    squares, strips = -(-matmul.declared_depth // panels.square_depth), -(-matmul.shape[-1] // panels.width)
    return strips * squares * panels.square_depth // panels.scheme.group * panels.step_bytes


def define(module: Module, routine: str) -> None:
    _, dtype, *numbers = routine.split(".")
    form = MatmulForm(DataType[dtype], *map(int, numbers))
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
    division = _division(job, form, panels, workers)
    count = batches * division.down * division.across
    with f.loop(0, division.workers) as slot:  # each takes its first task unasked
        tasks.next_task(scratch + slot * worker_bytes).store(slot * count / division.workers + 1)

    def take_part(f: NativeFunction, slot: Value, scratch: Pointer, worker_bytes: Value, *shared: Any) -> None:
        division, job = Division(*shared[:3]), Job(*shared[3:])
        own, next_one = (scratch + each % division.workers * worker_bytes for each in (slot, slot + 1))
        Worker(job, division, panels, form.direct_rows, bool(form.is_computed), own).run(slot, next_one)

    threads.in_parallel(f, division.workers, [scratch, worker_bytes, *division, *job], take_part)
    return f


def _division(job: Job, form: MatmulForm, panels: Panels, workers: Value) -> Division:
    """Returns tasks as large as the caches allow, in a number that the workers divide.

    Workers that share out the rows keep them in their own caches, but each reads all of B, and packs it if need be.
    """

    def evened(count: Value, others: Value) -> Value:
        is_even = (count * others % workers).eq(0) | (count * others >= workers * 8)
        return is_even.where(count, count.ceil_div(workers) * workers)

    f, step, is_packed = NativeFunction.of(workers), threads.COLUMN_STEP, job.packed.as_int().ne(0)
    batches, units, may_split = job.outer * job.inner, job.columns.ceil_div(step).max(1), job.may_split_rows.ne(0)
    widest = f.i64(panels.columns // step)
    if not (form.direct_rows or form.is_computed):  # a narrower block may hold all of K
        unit_bytes = job.depth.max(1) * (step * panels.scheme.element.bytes)
        fitting = (f.i64(tasks.block_bytes(f.processor)) / unit_bytes).max(is_packed.choose(1, 2))
        widest = may_split.where(fitting.min(widest), widest)
    down, across = job.rows.ceil_div(tasks.TASK_ROWS), units.ceil_div(widest)
    is_tall = (job.rows > job.columns) | (is_packed & (job.rows >= workers * _ROWS_OF_A_WORKER))
    by_rows = is_tall | ~may_split | (units < workers)
    down = by_rows.where(evened(down, batches).min(job.rows.ceil_div(tasks.ROWS)), down)
    across = by_rows.where(across, evened(across, batches * down).min(units))
    return Division(down, across, workers.min(batches * down * across))
