"""Work on the host's threads. Workers are told apart by the slot that they are given, never by thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pypto.backends.cpu.codegen import host
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.float_mode import keeping_subnormals
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.ir.dtype import INT64

GRAIN = 100_000  # operations on single elements that make another thread worth waking
COLUMN_STEP = 64  # columns are divided at multiples of this, which every vector loop's step divides


class NestArguments(NamedTuple):
    """What the function of a parallel nest takes."""

    record: Pointer
    scratch: Pointer  # this worker's
    threads: Value
    status: Pointer
    level: Value  # the one that is shared out, or 0
    chunk: Value
    counter: Pointer


def in_parallel(
    f: NativeFunction, workers: Value, shared: Sequence[Value | Pointer], work: Callable[..., None]
) -> None:
    """Emits `work(function, slot, *shared)` for each slot below `workers`."""
    worker = NativeFunction(f.module)
    (first, end), record = worker.integers(2), worker.pointer()
    with worker.loop(first, end) as slot:
        work(worker, slot, *worker.load_all(record, *map(type, shared)))
    symbol, record = f.module.add(keeping_subnormals(worker)), f.stack(8 * len(shared))
    f.store_all(record, shared)
    with f.when(workers > 1):
        host.parallel_for(f, workers, f.symbol(symbol), record)
    with f.when(workers <= 1):
        f.call(symbol, 0, 1, record)


def counter(f: NativeFunction, start: Value | int = 0) -> Pointer:
    place = f.stack(64)  # a cache line to itself
    place.store(f.i64(start))
    return place


def define(module: Module) -> None:
    module.add(_spread(module), "threads.spread")
    module.add(_share(module), "threads.share")


def _spread(module: Module) -> NativeFunction:
    """Divides a group evenly: by rows, or by columns where they are independent and the rows are too few."""
    f = NativeFunction(module)
    (group, record), (rows, columns, row_cost, by_columns) = f.pointers(2), f.integers(4)
    scratch, (stride, threads) = f.pointer(), f.integers(2)
    workers = threads.min(rows * row_cost / GRAIN).max(1)
    by_columns = (by_columns.ne(0) & (rows < workers * 8) & (rows % workers).ne(0)).convert(INT64)
    workers = workers.min(by_columns.ne(0).where(columns.ceil_div(COLUMN_STEP), rows)).max(1)

    def part(f: NativeFunction, slot: Value, *shared: Any) -> None:
        group, record, rows, columns, by_columns, scratch, stride, workers = shared
        split, steps = by_columns.ne(0), columns.ceil_div(COLUMN_STEP)
        row_span = (split.choose(whole, rows * x / workers) for x, whole in ((slot, 0), (slot + 1, rows)))
        column_span = (
            split.choose((steps * x / workers * COLUMN_STEP).min(columns), whole)
            for x, whole in ((slot, 0), (slot + 1, columns))
        )
        f.call(group, record, *row_span, *column_span, scratch + slot * stride, scratch, 0)

    in_parallel(f, workers, [group, record, rows, columns, by_columns, scratch, stride, workers], part)
    return f


def _share(module: Module) -> NativeFunction:
    """Runs a nest. `plan` holds the level down to which it is independent, and the iterations there.

    `work` is that of the whole nest.
    """
    f = NativeFunction(module)
    (nest, record, plan), (work, can_spread) = f.pointers(3), f.integers(2)
    scratch, (stride, threads), status = f.pointer(), f.integers(2), f.pointer()
    level, count = f.load_all(plan, Value, Value)
    workers = threads.min(count).min(work / GRAIN)
    # Whole iterations keep the threads busy for this share of the time.
    is_balanced = count * 5 >= count.ceil_div(threads) * threads * 4
    with f.when((workers <= 1) | (can_spread.ne(0) & ~is_balanced)):
        f.call(nest, record, scratch, threads, status, 0, 0, scratch)
        f.leave()

    def take_part(f: NativeFunction, slot: Value, *shared: Any) -> None:
        nest, record, scratch, stride, status, busy, *claims = shared
        # Only workers that have begun are waited for: the pool may run the slots one after another.
        busy.atomic("add", 1)
        f.call(nest, record, scratch + slot * stride, 1, status, *claims)
        with f.when(busy.atomic("add", -1) > 1):
            host.await_workers(f, busy, status)

    chunk = (count / (workers * 16)).max(1)
    in_parallel(f, workers, [nest, record, scratch, stride, status, counter(f), level, chunk, counter(f)], take_part)
    return f


class Tickets:
    """The iterations at one level of a nest are numbered in order. A worker draws a chunk of numbers at a time."""

    def __init__(self, f: NativeFunction, level: Value, chunk: Value, counter: Pointer) -> None:
        self._f, self._level, self._chunk, self._counter = f, level, chunk, counter
        self._ticket, self._left, self._passed = f.cell(-1), f.cell(1), f.cell(0)
        with f.when(level.ne(0)):
            self._advance()

    def _advance(self) -> None:
        self._ticket.set(self._ticket.get() + 1)
        self._left.set(self._left.get() - 1)
        with self._f.when(self._left.get().eq(0)):
            self._ticket.set(self._counter.atomic("add", self._chunk))
            self._left.set(self._chunk)

    @contextlib.contextmanager
    def loop(self, level: int, trips: Value, only_while: Callable[[], Value]) -> Iterator[Value]:
        f, is_shared = self._f, self._level.eq(level)
        index = f.cell(is_shared.choose(self._ticket.get() - self._passed.get(), 0))
        with f.repeat_while(lambda: only_while() & (index.get() < trips)):
            yield index.get()
            index.set(index.get() + 1)
            with f.when(is_shared):
                self._advance()
                index.set(self._ticket.get() - self._passed.get())
        self._passed.set(self._passed.get() + is_shared.choose(trips.max(0), 0))
