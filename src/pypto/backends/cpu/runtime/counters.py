"""Int32 counters in memory that processes share. A change has release ordering, and a wait acquire ordering."""

from __future__ import annotations

from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.runtime.timers import now
from pypto.ir.dtype import BOOL, INT32, INT64

BYTES = 4
PATIENCE = 10_000_000  # nanoseconds for which a wait yields the processor, before it goes on asleep in Python


def define(module: Module) -> None:
    f = NativeFunction(module, returns="i64")
    counter, (value, adds) = f.pointer(), f.integers(2)
    for operation, applies in (("add", adds.ne(0)), ("xchg", adds.eq(0))):
        with f.when(applies):
            f.emit(f"atomicrmw {operation} {counter}, {value.convert(INT32)} seq_cst")
    f.leave(0)
    module.add(f, "counters.change")

    f = NativeFunction(module, returns="i64")
    f.leave(_read(f.pointer()).convert(INT64))
    module.add(f, "counters.read")

    module.add(_wait(module), "counters.wait")


def _read(counter: Pointer) -> Value:
    return Value(counter.function, counter.function.emit(f"load atomic i32, {counter} seq_cst, align 4"), INT32)


def _wait(module: Module) -> NativeFunction:
    """Emits a wait that gives 1 once it has swapped `expected` for `replacement`, or 0 after `patience` nanoseconds."""
    f = NativeFunction(module, returns="i64")
    counter, (expected, replacement, patience) = f.pointer(), f.integers(3)
    old, new, deadline = expected.convert(INT32), replacement.convert(INT32), f.cell(0)
    with f.repeat_while(lambda: f.constant(1, BOOL)):
        with f.when(_read(counter).eq(old)):  # a plain read leaves the line in the other cores' caches
            outcome = f.emit(f"cmpxchg {counter}, {old}, {new} seq_cst seq_cst")
            with f.when(Value(f, f.emit(f"extractvalue {{ i32, i1 }} {outcome}, 1"), BOOL)):
                f.leave(1)
        time = now(f)
        deadline.set(deadline.get().eq(0).where(time + patience, deadline.get()))
        with f.when(time >= deadline.get()):
            f.leave(0)
        f.call("sched_yield", returns="i32")
    return f
