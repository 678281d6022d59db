import ctypes
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest

from pypto import forks
from pypto.backends.cpu import processor
from pypto.backends.cpu.llvm import machine_code


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({"LSE": 1, "DotProd": 1, "I8MM": 0}, {"lse", "dotprod"}),  # an old system does not know every name
        ({"LSE": 1, "DotProd": 1, "I8MM": 1, "BF16": 1}, {"lse", "dotprod", "i8mm", "bf16"}),
    ],
)
def test_an_apple_processor_is_asked_for_its_features(answers, expected, monkeypatch):
    @ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int), *[ctypes.c_void_p] * 2, ctypes.c_size_t
    )
    def sysctlbyname(name, value, *_):
        if (answer := answers.get(name.decode().removeprefix("hw.optional.arm.FEAT_"))) is None:
            return -1
        value[0] = answer
        return 0

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "arm64-apple-darwin23.5.0")
    monkeypatch.setattr(llvm, "get_host_cpu_features", dict)
    assert processor._native.__wrapped__().features == {"neon", *expected}


def test_llvmlite_still_has_the_lock_that_a_fork_waits_for():
    assert machine_code._lock in forks._awaited
