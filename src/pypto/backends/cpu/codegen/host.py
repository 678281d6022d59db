"""All that generated code asks of the process that runs it: threads, scratch, errors and interrupts.

Kernels and library routines call only these. `runtime/torch_host.py` implements them inside Python and torch, and
`export/pool.py` for exported code.

A call's *status* is two int64s. The first ends every loop once it is not 0: it is the bytes that could not be
allocated, or a negative number that stands for the host's own error. The second is for the host to use.
"""

from __future__ import annotations

from collections.abc import Sequence

from pypto.backends.cpu.llvm.builder import NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value

THREAD_COUNT, THREAD_ID, PARALLEL_FOR = "host.thread_count", "host.thread_id", "host.parallel_for"
ACQUIRE, RELEASE, POLL, CALL_BACK = "host.acquire", "host.release", "host.poll", "host.call_back"
AWAIT_WORKERS, FAIL = "host.await_workers", "host.fail"

STATUS_BYTES = 16
PATIENCE = 1 << 26  # operations on single elements between two polls


def thread_count(f: NativeFunction) -> Value:
    return f.call_int(f.library(THREAD_COUNT))


def parallel_for(f: NativeFunction, workers: Value, work: Pointer, record: Pointer) -> None:
    """Calls `work(first, end, record)` on ranges that together cover `range(workers)`, and waits for them."""
    f.call(f.library(PARALLEL_FOR), workers, work, record)


def await_workers(f: NativeFunction, busy: Pointer, status: Pointer) -> None:
    """Called by a worker that has finished. The thread that polls goes on polling until `busy` is 0."""
    f.call(f.library(AWAIT_WORKERS), busy, status)


def acquire(f: NativeFunction, size: Value) -> Pointer:
    """Returns scratch that starts on a page, or null. `RELEASE` takes it back."""
    return f.call_pointer(f.library(ACQUIRE), size)


def call_back(f: NativeFunction, name: str, record: Pointer, count: int, status: Pointer) -> Value:
    """Hands `count` int64s to the host's function of that name, unless the call has failed already."""
    return f.call_int(f.library(CALL_BACK), f.library_address(name), record, count, status)


def fail(f: NativeFunction, number: int, values: Sequence[Value], status: Pointer) -> None:
    """Makes the status negative for a check that has failed, unless the call has failed already."""
    record = f.stack(8 * (1 + len(values)))
    f.store_all(record, [number, *values])
    f.call(f.library(FAIL), record, 1 + len(values), status)


class Poller:
    """Lets the host interrupt the loops of one function."""

    def __init__(self, f: NativeFunction, status: Pointer) -> None:
        self._status, self._f, self._left = status, f, f.cell(PATIENCE)

    def may_go_on(self, work: int) -> Value:
        f = self._f
        self._left.set(self._left.get() - min(work + 64, PATIENCE))
        with f.when(self._left.get() <= 0):
            f.call(f.library(POLL), self._status)
            self._left.set(PATIENCE)
        return shared_word(f, self._status).eq(0)


def shared_word(f: NativeFunction, place: Pointer) -> Value:
    """Reads an int64 that other threads change."""
    return f.i64(0).named(f.emit(f"load atomic i64, {place} monotonic, align 8"))
