"""Lets Python's signal handlers run during a long kernel, so that Ctrl-C stops it.

A call's *status* is two int64s. The first ends every loop once it is not 0: it is the bytes that could not be
allocated, or minus the address of the exception that a handler raised. The second is the time of the last look.
"""

from __future__ import annotations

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
    """Takes the GIL at most once a second, since getting it from a busy thread takes milliseconds."""
    f = Function(module, "p")
    (status,) = f.parameters
    module.globals["@main_thread"] = "@main_thread = external global i64"
    with f.when(f.call_int("PyThread_get_thread_ident").ne(f.symbol("@main_thread").load(INT64))):
        f.leave()
    now, before = f.call_int("time", f.symbol("null")), (status + 8).load(INT64)
    (status + 8).store(now)
    with f.when(before.ne(0) & now.ne(before) & status.load(INT64).eq(0)):
        state = Value(f, f.call("PyGILState_Ensure", returns="i32"), INT32)
        with f.when(Value(f, f.call("PyErr_CheckSignals", returns="i32"), INT32).ne(0)):
            kind, exception, traceback = (f.stack(8) for _ in range(3))
            f.call("PyErr_Fetch", kind, exception, traceback)
            f.call("PyErr_NormalizeException", kind, exception, traceback)
            for unwanted in (kind, traceback):
                f.call("Py_DecRef", unwanted.load_pointer())
            status.atomic("xchg", -exception.load(INT64))
        f.call("PyGILState_Release", state)
    module.add(f, "signals.poll")
