"""The processor's mode of flushing subnormal numbers, which each thread has for itself.

`torch.set_flush_denormal` sets it on one thread, and a pool's threads keep what they started with. So that no result
depends on who computed it, a kernel and each of its workers turn it off while they run.
"""

from __future__ import annotations

from pypto.backends.cpu.llvm.builder import NativeFunction
from pypto.backends.cpu.llvm.values import Value
from pypto.ir.dtype import INT32, INT64

_FLUSHING_ON_X86 = 1 << 15 | 1 << 6  # MXCSR's FTZ and DAZ
_FLUSHING_ON_ARM = 1 << 24 | 1 << 19  # FPCR's FZ and FZ16


def keeping_subnormals(inner: NativeFunction) -> NativeFunction:
    """A function that calls `inner` with flushing off. LLVM would move arithmetic across the change, but not a call."""
    f = NativeFunction(inner.module, inner.returns)
    f.parameters = list(inner.parameters)
    mode = _mode(f)
    flushing = mode & (_FLUSHING_ON_ARM if f.processor.is_arm else _FLUSHING_ON_X86)
    with f.when(flushing.ne(0)):
        _set_mode(f, mode - flushing)
    result = f.call(f.module.add(inner), *f.parameters, returns=inner.returns)
    with f.when(flushing.ne(0)):
        _set_mode(f, mode)
    if result:
        f.leave(Value(f, result, INT64))
    return f


def _mode(f: NativeFunction) -> Value:
    if f.processor.is_arm:
        return f.call_int("llvm.aarch64.get.fpcr")
    f.call("llvm.x86.sse.stmxcsr", place := f.stack(4))
    return place.load(INT32)


def _set_mode(f: NativeFunction, mode: Value) -> None:
    if f.processor.is_arm:
        f.call("llvm.aarch64.set.fpcr", mode)
    else:
        (place := f.stack(4)).store(mode)
        f.call("llvm.x86.sse.ldmxcsr", place)
