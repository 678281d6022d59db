"""Clocks for a profile. A *span* is one execution of one site, on the thread that reached it.

A span that hands its work to the pool is logged as its workers' parts. Timed kernels are linked with
`timers.parallel_for` in place of the host's, so the other library routines are timed without knowing it.
"""

from __future__ import annotations

import time

from pypto.backends.cpu.codegen import host
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.ir.dtype import INT32, INT64

# In int64s. A log is a header, then the totals of each site. The totals stay exact when the events have no more room.
HEADER = ("count", "capacity", "events")
TOTAL = ("runs", "nanoseconds", "operations", "bytes")
EVENT = ("site", "thread", "start", "end")

SPAN_BYTES = 48
_LOG, _SITE, _START, _WAS_SPREAD, _WORK, _RECORD = range(0, SPAN_BYTES, 8)


def define(module: Module) -> None:
    """Adds the timers' routines to `module`. With a null log, a span does nothing."""
    module.globals["@key"] = "@key = internal global i64 0"  # pthread key of a thread's open span

    f = NativeFunction(module)
    f.call("pthread_key_create", f.symbol("@key"), f.symbol("null"), returns="i32")
    module.add(f, "timers.prepare")

    f = NativeFunction(module)
    (span, log), site = f.pointers(2), f.integer()
    (span + _LOG).store(log.as_int())
    with f.when(log.as_int().ne(0)):
        _make_current(span)
        f.store_all(span + _SITE, [site, now(f), 0])
    module.add(f, "timers.start")

    f = NativeFunction(module)
    span, (operations, traffic) = f.pointer(), f.integers(2)
    with f.when((span + _LOG).load(INT64).ne(0)):
        with f.when((span + _WAS_SPREAD).load(INT64).eq(0)):
            _log_since(span, (span + _START).load(INT64))
        _make_current(f.symbol("null"))
        for name, amount in (("runs", 1), ("operations", operations), ("bytes", traffic)):
            _total(span, name).atomic("add", amount)
    module.add(f, "timers.stop")

    module.add(_parallel_for(module), "timers.parallel_for")


def _parallel_for(module: Module) -> NativeFunction:
    part = NativeFunction(module)
    (first, end), span = part.integers(2), part.pointer()
    began = now(part)
    part.call((span + _WORK).load_pointer(), first, end, (span + _RECORD).load_pointer())
    _log_since(span, began)

    f = NativeFunction(module)
    workers, work, record = f.integer(), f.pointer(), f.pointer()
    span = f.call_pointer("pthread_getspecific", f.symbol("@key").load(INT64))
    with f.when(span.as_int().eq(0)):  # a parallel loop, whose groups have spans of their own
        host.parallel_for(f, workers, work, record)
        f.leave()
    f.store_all(span + _WAS_SPREAD, [1, work, record])
    host.parallel_for(f, workers, f.symbol(module.add(part)), span)
    return f


def _make_current(span: Pointer) -> None:
    f = NativeFunction.of(span)
    f.call("pthread_setspecific", f.symbol("@key").load(INT64), span, returns="i32")


def now(f: NativeFunction) -> Value:
    """Returns the monotonic clock, in nanoseconds."""
    moment = f.stack(16)
    f.call("clock_gettime", f.constant(time.CLOCK_MONOTONIC, INT32), moment, returns="i32")
    seconds, nanoseconds = f.load_all(moment, Value, Value)
    result: Value = seconds * 10**9 + nanoseconds
    return result


def _total(span: Pointer, name: str) -> Pointer:
    word = (span + _SITE).load(INT64) * len(TOTAL) + (len(HEADER) + TOTAL.index(name))
    return (span + _LOG).load_pointer().at(word, INT64)


def _log_since(span: Pointer, start: Value) -> None:
    f = NativeFunction.of(span)
    end, log = now(f), (span + _LOG).load_pointer()
    _total(span, "nanoseconds").atomic("add", end - start)
    number, (capacity, events) = log.atomic("add", 1), f.load_all(log + 8, Value, Pointer)
    with f.when(number < capacity):
        event = [(span + _SITE).load(INT64), f.call_int(f.library(host.THREAD_ID)), start, end]
        f.store_all(events.at(number * len(EVENT), INT64), event)
