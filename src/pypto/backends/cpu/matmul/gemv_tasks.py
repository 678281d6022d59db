"""The library routine that shares out a GEMV's columns. The kernel's own code multiplies them."""

from __future__ import annotations

from typing import Any, NamedTuple

from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.matmul import tasks
from pypto.backends.cpu.matmul.prefetch import LINE
from pypto.backends.cpu.runtime import threads
from pypto.ir.extents import nominal_count
from pypto.schedule.terms import MatmulResult

NAME = "gemv.multiply"
MAX_ROWS, WIDTH = 16, 2048
_LARGE_WEIGHTS, _LARGE_FOR_DYNAMIC_ROWS = 1 << 18, 1 << 14  # in elements

C_PITCH = (WIDTH + 16) * 8 + LINE
_C_BYTES = (MAX_ROWS + 8) * C_PITCH + LINE
A_BYTES = tasks.SCRATCH_BYTES - _C_BYTES


def is_worth_few_rows(matmul: MatmulResult) -> bool:
    """Whether a tall matmul gets code for the runs in which it has few rows. One of dynamic height may have many."""
    least = _LARGE_WEIGHTS if isinstance(matmul.shape[-2], int) else _LARGE_FOR_DYNAMIC_ROWS
    return nominal_count([matmul.declared_depth, matmul.shape[-1]]) >= least


class GemvJob(NamedTuple):
    """A GEMV's arguments. Strides are in bytes. `gemv.py` makes the functions."""

    a: Pointer
    a_outer: Value
    a_inner: Value
    a_stride: Value
    outer: Value
    inner: Value
    rows: Value
    columns: Value
    depth: Value
    widen: Pointer
    multiply: Pointer
    operand: Pointer  # the record of `multiply`
    unit: Value
    width: Value
    epilogue: Pointer
    record: Pointer
    may_split_rows: Value


def define(module: Module) -> None:
    f = NativeFunction(module)
    job, scratch, (worker_bytes, thread_count) = f.record(GemvJob), f.pointer(), f.integers(2)
    with f.when((job.outer * job.inner * job.rows).eq(0)):
        f.leave()
    needs_whole_rows = job.may_split_rows.eq(0)
    job = job._replace(
        unit=needs_whole_rows.where(job.columns.max(1), job.unit), width=needs_whole_rows.choose(WIDTH, job.width)
    )
    units = job.outer * job.inner * job.columns.ceil_div(job.unit).max(1)
    work = job.outer * job.inner * (job.rows + 2) * job.columns * job.depth
    workers = thread_count.min(work / (2 * threads.GRAIN)).min(units).max(1)
    threads.in_parallel(f, workers, [*job, scratch, worker_bytes, workers], _take_part)
    module.add(f, NAME)


def _take_part(f: NativeFunction, slot: Value, *shared: Any) -> None:
    """Emits one worker's share: a contiguous range of B's columns."""
    *fields, scratch, worker_bytes, workers = shared
    job, a = GemvJob(*fields), scratch + slot * worker_bytes
    across, c = job.columns.ceil_div(job.unit).max(1), a + (A_BYTES + LINE)  # a few columns before `left` are written
    first, end = (job.outer * job.inner * across * each / workers for each in (slot, slot + 1))
    with f.loop(first / across, end.ceil_div(across)) as batch:
        outer, inner = batch / job.inner, batch % job.inner
        f.call(job.widen, job.a + outer * job.a_outer + inner * job.a_inner, job.a_stride, job.rows, job.depth, a)
        start, stop = (((each - batch * across).max(0) * job.unit).min(job.columns) for each in (first, end))
        with f.loop(start, stop.max(1), job.width) as left:
            right, top = (left + job.width).min(stop), batch * job.rows
            f.call(job.multiply, job.operand, outer, inner, job.rows, left, right, job.depth, a, c)
            f.call(job.epilogue, job.record, top, top + job.rows, left, right, a + tasks.SCRATCH_BYTES, c, C_PITCH)
