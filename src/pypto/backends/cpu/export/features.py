"""Which instructions exported code may use, and the code that asks the processor whether it has them."""

from __future__ import annotations

import dataclasses
import functools

from pypto.backends.cpu.llvm.builder import NativeFunction
from pypto.backends.cpu.llvm.values import Value
from pypto.backends.cpu.processor import ARM_FEATURES, NAMED, Processor
from pypto.ir.dtype import INT32, INT64

_EAX, _EBX, _ECX = range(3)
# By `cpuid`'s leaf, subleaf and register, the bit of each.
_X86_FEATURES = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23}
    | {"avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (0x8000_0001, 0, _ECX): {"lzcnt": 5},
}
_IN_EVERY_X86 = {"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2", "evex512"}  # the last only widens AVX-512
_OSXSAVE, _YMM_STATE, _ZMM_STATE = 1 << 27, 0x06, 0xE6


def baseline(processor: Processor) -> Processor:
    return dataclasses.replace(NAMED["aarch64" if processor.is_arm else "x86-64"], triple=processor.triple)


def checkable(processor: Processor) -> Processor:
    """Returns `processor` without the features that `are_present` cannot ask for, none of which changes a result."""
    if processor.is_arm:
        return Processor(processor.triple, "generic", processor.features & {"neon", *ARM_FEATURES})
    kept = processor.features & _IN_EVERY_X86.union(*_X86_FEATURES.values())
    return dataclasses.replace(processor, features=kept, absent=processor.absent | processor.features - kept)


def needed(processor: Processor) -> list[str]:
    return sorted(processor.features - _IN_EVERY_X86 - {"neon"})


def are_present(f: NativeFunction, processor: Processor) -> Value:
    checks = _on_arm(f, processor) if processor.is_arm else _on_x86(f, processor)
    return functools.reduce(Value.__and__, checks, f.i64(0).eq(0))


def _has_all(word: Value, mask: int) -> Value:
    return (word & mask).eq(mask)


def _on_arm(f: NativeFunction, processor: Processor) -> list[Value]:
    places = (ARM_FEATURES[name] for name in needed(processor))
    return [_has_all(f.call_int("getauxval", key), 1 << bit) for key, bit in places]


def _on_x86(f: NativeFunction, processor: Processor) -> list[Value]:
    checks = []
    for (leaf, subleaf, register), bits in _X86_FEATURES.items():
        if mask := sum(1 << bit for name, bit in bits.items() if name in processor.features):
            checks.append(_cpuid(f, leaf & 0x8000_0000, 0, _EAX) & 0xFFFF >= leaf & 0xFFFF)  # the highest leaf
            checks.append(_has_all(_cpuid(f, leaf, subleaf, register), mask))
    if "avx" in processor.features:  # the system must save the wide registers too
        saved = f.cell(0)
        with f.when(_has_all(_cpuid(f, 1, 0, _ECX), _OSXSAVE)):
            state = f.emit('call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)')
            saved.set(Value(f, state, INT32).convert(INT64))
        checks.append(_has_all(saved.get(), _ZMM_STATE if "avx512f" in processor.features else _YMM_STATE))
    return checks


def _cpuid(f: NativeFunction, leaf: int, subleaf: int, register: int) -> Value:
    kind, operands = "{i32, i32, i32, i32}", f"{f.constant(leaf, INT32)}, {f.constant(subleaf, INT32)}"
    registers = f.emit(f'call {kind} asm sideeffect "cpuid", "={{ax}},={{bx}},={{cx}},={{dx}},0,2"({operands})')
    return Value(f, f.emit(f"extractvalue {kind} {registers}, {register}"), INT32).convert(INT64)
