"""The processor that code is generated for."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from pypto.error import PyptoRtError

TARGET_VARIABLE = "PYPTO_CPU"

_SSE2 = {"sse", "sse2"}
_AVX2 = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi", "bmi2"}
_AVX2 |= {"lzcnt", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"}


@dataclass(frozen=True)
class Processor:
    triple: str
    cpu: str
    features: frozenset[str]
    absent: frozenset[str] = frozenset()  # which `cpu` may imply, although a system or virtual machine turned them off

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @functools.cached_property
    def has_avx512(self) -> bool:
        return self.features >= _AVX512

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if "avx2" in self.features else 16

    @property
    def lanes(self) -> int:
        """The 32-bit elements in a vector."""
        return self.vector_bytes // 4

    @property
    def registers(self) -> int:
        return 32 if self.has_avx512 or self.is_arm else 16

    @property
    def has_fma(self) -> bool:
        return self.is_arm or "fma" in self.features

    @property
    def converts_half(self) -> bool:
        return self.is_arm or "f16c" in self.features

    def has_masked_access(self, element_bytes: int) -> bool:
        return self.has_avx512 or ("avx2" in self.features and element_bytes >= 4)

    @property
    def feature_string(self) -> str:
        """The features as LLVM takes them. A later entry wins."""
        return ",".join([*(f"-{x}" for x in sorted(self.absent)), *(f"+{x}" for x in sorted(self.features))])

    @property
    def key(self) -> str:
        return f"{self.triple} {self.cpu} {self.feature_string}"


# Where Linux reports each Arm feature: the key for `getauxval`, and the bit. LLVM's own detection misses most.
_HWCAP, _HWCAP2 = 16, 26
ARM_FEATURES = {"lse": (_HWCAP, 8), "dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13), "bf16": (_HWCAP2, 14)}
_APPLE_FEATURES = {"lse": "LSE", "dotprod": "DotProd", "i8mm": "I8MM", "bf16": "BF16"}
_SCALABLE = frozenset({"sve", "sve2", "sme"})  # our vectors have a fixed length

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
NAMED = {
    "x86-64": Processor(_X86, "x86-64", frozenset(_SSE2)),
    "avx2": Processor(_X86, "x86-64-v3", frozenset(_AVX2)),
    "avx512": Processor(_X86, "x86-64-v4", frozenset(_AVX512)),
    "aarch64": Processor(_ARM, "generic", frozenset({"neon"})),
    "aarch64-dotprod": Processor(_ARM, "generic", frozenset({"neon", "dotprod"})),
    "aarch64-i8mm": Processor(_ARM, "generic", frozenset({"neon", "dotprod", "i8mm", "bf16"})),
}


def described(triple: str, cpu: str, features: Mapping[str, bool]) -> Processor:
    """Returns the processor that has those of `features` which are true."""
    present = frozenset(name for name, is_present in features.items() if is_present) - _SCALABLE
    processor = Processor(triple, cpu, present, frozenset(features) - present)
    return replace(processor, absent=processor.absent | _SCALABLE) if processor.is_arm else processor


def _apple_has(feature: str) -> bool:
    value, name = ctypes.c_int(0), f"hw.optional.arm.FEAT_{feature}".encode()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    status = ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return bool(status == 0 and value.value)


@functools.cache
def _native() -> Processor:
    triple, features = llvm.get_process_triple(), dict(llvm.get_host_cpu_features())
    if triple.startswith("aarch64") and "linux" in triple:
        read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        features |= {name: bool(read(key) >> bit & 1) for name, (key, bit) in ARM_FEATURES.items()}
    elif triple.startswith(("aarch64", "arm64")) and "apple" in triple:
        features |= {"neon": True} | {name: _apple_has(key) for name, key in _APPLE_FEATURES.items()}
    return described(triple, llvm.get_host_cpu_name(), features)


def host() -> Processor:
    """This processor, or the lesser one that the environment names."""
    native, name = _native(), os.environ.get(TARGET_VARIABLE)
    if not name:
        return native
    usable = {key: x for key, x in NAMED.items() if x.is_arm == native.is_arm and x.features <= native.features}
    if name not in usable:
        raise PyptoRtError(ValueError(f"{TARGET_VARIABLE} is {name!r}, and this processor runs: {', '.join(usable)}"))
    return Processor(native.triple, usable[name].cpu, usable[name].features)
