"""The host interface inside Python: torch's thread pool, and the interpreter's signal handlers and exceptions.

A failed call's status is minus the address of the exception. The status's second int64 is the time of the last poll.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pypto.backends.cpu.codegen import host
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.runtime import arena, timers
from pypto.backends.interface import CheckFailedError
from pypto.ir.dtype import INT32, INT64

# In nanoseconds. A short wait must end at once, and a longer one must leave the core to a worker that has none.
_SPIN_UNTIL, _YIELD_UNTIL = 50_000, 10_000_000
_NAP_MICROSECONDS = 200

FAIL_IN_PYTHON = "python.fail"


def _fail(record: bytes) -> int:
    raise CheckFailedError(*memoryview(record).cast("q"))


FUNCTIONS = {FAIL_IN_PYTHON: _fail}


def define(module: Module) -> None:
    module.add(arena.acquire(module), host.ACQUIRE)
    module.add(arena.release(module), host.RELEASE)
    module.add(_thread_count(module), host.THREAD_COUNT)
    module.add(_await_workers(module, module.add(_poll(module), host.POLL)), host.AWAIT_WORKERS)
    call_back = module.add(_call_back(module), host.CALL_BACK)
    f = NativeFunction(module)
    f.call_int(call_back, f.library_address(FAIL_IN_PYTHON), f.pointer(), f.integer(), f.pointer())
    module.add(f, host.FAIL)
    f = NativeFunction(module)
    f.call("torch_parallel_for", 0, f.integer(), 1, *f.pointers(2), returns="i32")
    module.add(f, host.PARALLEL_FOR)
    f = NativeFunction(module, returns="i64")
    f.leave(f.call_int("PyThread_get_thread_ident"))
    module.add(f, host.THREAD_ID)


def _thread_count(module: Module) -> NativeFunction:
    f = NativeFunction(module, returns="i64")
    module.globals["@pool_is_lost"] = "@pool_is_lost = external global i64"
    with f.when(f.symbol("@pool_is_lost").load(INT64).ne(0)):
        f.leave(1)
    count = f.stack(8)
    f.call("torch_get_num_threads", count, returns="i32")
    f.leave(count.load(INT32).convert(INT64).max(1))
    return f


def _poll(module: Module) -> NativeFunction:
    """Emits the poll for signals. It takes the GIL at most once a second, since that can take milliseconds."""
    f = NativeFunction(module)
    status = f.pointer()
    _leave_unless_main(f)
    now, before = f.call_int("time", f.symbol("null")), (status + 8).load(INT64)
    (status + 8).store(now)
    with (
        f.when(before.ne(0) & now.ne(before) & status.load(INT64).eq(0)),
        _holding_gil(f),
        f.when(Value(f, f.call("PyErr_CheckSignals", returns="i32"), INT32).ne(0)),
    ):
        _take_exception(f, status)
    return f


def _leave_unless_main(f: NativeFunction) -> None:
    """Emits a return for any thread but the main one, which alone runs signal handlers."""
    f.module.globals["@main_thread"] = "@main_thread = external global i64"
    with f.when(f.call_int("PyThread_get_thread_ident").ne(f.symbol("@main_thread").load(INT64))):
        f.leave()


def _await_workers(module: Module, poll: str) -> NativeFunction:
    """Emits the main thread's wait for other workers. It polls for signals, as the pool's barrier would not."""
    f = NativeFunction(module)
    busy, status = f.pointers(2)
    _leave_unless_main(f)
    began = timers.now(f)
    with f.repeat_while(lambda: host.shared_word(f, busy).ne(0)):
        waited = timers.now(f) - began
        with f.when((waited >= _SPIN_UNTIL) & (waited < _YIELD_UNTIL)):
            f.call("sched_yield", returns="i32")
        with f.when(waited >= _YIELD_UNTIL):
            f.call(poll, status)
            f.call("usleep", f.constant(_NAP_MICROSECONDS, INT32), returns="i32")
    return f


def _call_back(module: Module) -> NativeFunction:
    """Gives a Python function the bytes of `count` int64s, and returns its int. After a failure it does nothing.

    A ctypes callback would lose the exception of a signal that is pending as it starts, ahead of any `try`.
    """
    f = NativeFunction(module, returns="i64")
    (function, record), count, status = f.pointers(2), f.integer(), f.pointer()
    result = f.cell(0)
    with _holding_gil(f), f.when(host.shared_word(f, status).eq(0)):  # in this order, so one failure is first
        argument = f.call_pointer("PyBytes_FromStringAndSize", record, count * 8)
        with f.when(argument.as_int().ne(0)):
            answer = f.call_pointer("PyObject_CallOneArg", function, argument)
            with f.when(answer.as_int().ne(0)):
                result.set(f.call_int("PyLong_AsLongLong", answer))
            for reference in (argument, answer):
                f.call("Py_DecRef", reference)
        with f.when(f.call_pointer("PyErr_Occurred").as_int().ne(0)):
            _take_exception(f, status)
    f.leave(result.get())
    return f


@contextlib.contextmanager
def _holding_gil(f: NativeFunction) -> Iterator[None]:
    state = Value(f, f.call("PyGILState_Ensure", returns="i32"), INT32)
    yield
    f.call("PyGILState_Release", state)


def _take_exception(f: NativeFunction, status: Pointer) -> None:
    kind, exception, traceback = (f.stack(8) for _ in range(3))
    f.call("PyErr_Fetch", kind, exception, traceback)
    f.call("PyErr_NormalizeException", kind, exception, traceback)
    with f.when(traceback.load(INT64).ne(0)):
        f.call("PyException_SetTraceback", exception.load_pointer(), traceback.load_pointer(), returns="i32")
    for unwanted in (kind, traceback):
        f.call("Py_DecRef", unwanted.load_pointer())
    status.atomic("xchg", -exception.load(INT64))
