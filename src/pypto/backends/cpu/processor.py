"""The processor that code is generated for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from pypto.error import PyptoRtError

TARGET_VARIABLE = "PYPTO_CPU"

_SSE2 = {"sse", "sse2"}
_AVX2 = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi", "bmi2"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"}


@dataclass(frozen=True)
class Processor:
    triple: str
    cpu: str
    features: frozenset[str]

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
    def key(self) -> str:
        return f"{self.triple} {self.cpu} {','.join(sorted(self.features))}"


_X86 = "x86_64-unknown-linux-gnu"
NAMED = {
    "x86-64": Processor(_X86, "x86-64", frozenset(_SSE2)),
    "avx2": Processor(_X86, "x86-64-v3", frozenset(_AVX2)),
    "avx512": Processor(_X86, "x86-64-v4", frozenset(_AVX512)),
    "aarch64": Processor("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"})),
}


@functools.cache
def _native() -> Processor:
    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def host() -> Processor:
    """This processor, or the lesser one that the environment names."""
    native, name = _native(), os.environ.get(TARGET_VARIABLE)
    if not name:
        return native
    usable = {key: x for key, x in NAMED.items() if x.is_arm == native.is_arm and x.features <= native.features}
    if name not in usable:
        raise PyptoRtError(ValueError(f"{TARGET_VARIABLE} is {name!r}, and this processor runs: {', '.join(usable)}"))
    return Processor(native.triple, usable[name].cpu, usable[name].features)
