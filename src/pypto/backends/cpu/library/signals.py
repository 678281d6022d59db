"""Runs Python from inside a kernel: its signal handlers, so that Ctrl-C stops a long one, and functions of ours.

A call's *status* is two int64s. The first ends every loop once it is not 0: it is the bytes that could not be
allocated, or minus the address of the exception that Python raised. The second is the time of the last look.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pypto.backends.cpu.builder import Function, Module
from pypto.backends.cpu.values import Pointer, Value
from pypto.ir.dtype import INT32, INT64

STATUS_BYTES = 16
PATIENCE = 1 << 26  # operations on single elements between two looks at the clock


class Watch:
    """One function's share of the polling."""

    def __init__(self, status: Pointer) -> None:
        self._status, self._f = status, status.function
        self._left = self._f.cell(PATIENCE)

    def may_go_on(self, work: int) -> Value:
        f = self._f
        self._left.set(self._left.get() - min(work + 64, PATIENCE))
        with f.when(self._left.get() <= 0):
            f.call(f.library("signals.poll"), self._status)
            self._left.set(PATIENCE)
        return f.i64(0).named(f.emit(f"load atomic i64, {self._status} monotonic, align 8")).eq(0)


def define(module: Module) -> None:
    module.add(_poll(module), "signals.poll")
    module.add(_call(module), "signals.call")


def _poll(module: Module) -> Function:
    """Takes the GIL at most once a second, since getting it from a busy thread takes milliseconds."""
    f = Function(module, "p")
    (status,) = f.parameters
    module.globals["@main_thread"] = "@main_thread = external global i64"
    with f.when(f.call_int("PyThread_get_thread_ident").ne(f.symbol("@main_thread").load(INT64))):
        f.leave()
    now, before = f.call_int("time", f.symbol("null")), (status + 8).load(INT64)
    (status + 8).store(now)
    with (
        f.when(before.ne(0) & now.ne(before) & status.load(INT64).eq(0)),
        _holding_gil(f),
        f.when(Value(f, f.call("PyErr_CheckSignals", returns="i32"), INT32).ne(0)),
    ):
        _take_exception(status)
    return f


def _call(module: Module) -> Function:
    """Gives a Python function the bytes of `count` int64s, and returns its int. After a failure it does nothing.

    A ctypes callback would lose the exception of a signal that is pending as it starts, ahead of any `try`.
    """
    f = Function(module, "ppip", returns="i64")
    function, record, count, status = f.parameters
    result = f.cell(0)
    with f.when(status.load(INT64).eq(0)), _holding_gil(f):
        argument = f.call_pointer("PyBytes_FromStringAndSize", record, count * 8)
        with f.when(argument.as_int().ne(0)):
            answer = f.call_pointer("PyObject_CallOneArg", function, argument)
            with f.when(answer.as_int().ne(0)):
                result.set(f.call_int("PyLong_AsLongLong", answer))
            for reference in (argument, answer):
                f.call("Py_DecRef", reference)
        with f.when(f.call_pointer("PyErr_Occurred").as_int().ne(0)):
            _take_exception(status)
    f.leave(result.get())
    return f


@contextlib.contextmanager
def _holding_gil(f: Function) -> Iterator[None]:
    state = Value(f, f.call("PyGILState_Ensure", returns="i32"), INT32)
    yield
    f.call("PyGILState_Release", state)


def _take_exception(status: Pointer) -> None:
    f = status.function
    kind, exception, traceback = (f.stack(8) for _ in range(3))
    f.call("PyErr_Fetch", kind, exception, traceback)
    f.call("PyErr_NormalizeException", kind, exception, traceback)
    with f.when(traceback.load(INT64).ne(0)):
        f.call("PyException_SetTraceback", exception.load_pointer(), traceback.load_pointer(), returns="i32")
    for unwanted in (kind, traceback):
        f.call("Py_DecRef", unwanted.load_pointer())
    status.atomic("xchg", -exception.load(INT64))
