"""What generated source imports, and the workarounds for running it under Triton's interpreter."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice as _libdevice

from pypto.backends.interface import CheckFailedError
from pypto.backends.interpreter import elementwise
from pypto.error import PyptoRtError

INTERPRETED: bool = triton.knobs.runtime.interpret

# The interpreter multiplies BF16 as if it were integers, and rounds to it wrongly. There the bits do the work.
FROM_BF16 = (
    "({}.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)"
    if INTERPRETED
    else "{}.to(tl.float32)"
)
BF16_OPERAND = FROM_BF16 if INTERPRETED else "{}"

# It ignores the types that parameters are annotated with.
AS_INTEGER = "tl.cast({}, tl.int64)"
AS_POINTER = "tl.cast({}, tl.int64).to(tl.pointer_type({}))"

# It also takes a comparison of two scalars to have their dtype, until a selection relabels it.
SCALAR_COMPARISON = "tl.where({}, True, False)" if INTERPRETED else "{}"

# Triton 3.6's LLVM takes `where(x < 0, 0, x)` of a widened `x` for a maximum, which gives 0.0 for -0.0. That of 3.9
# does not. Comparing `x + x` with zero means the same, and hides the pattern.
LOSES_NEGATIVE_ZERO = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)

# In Triton 3.6 it hands `range` an array, which NumPy 2.4 refuses.
LOOP_BOUND = "{}.handle.data.item()" if INTERPRETED else "{}"

# No multiply-add but those that we write, and no flushing of subnormals. Without `debug` Triton drops our assertions,
# and with it alone it adds its own, against integers that wrap.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "debug": True, "sanitize_overflow": False}


def _like(block: Any, values: Any) -> Any:
    """Returns the interpreter's tensor of `values`, with the type of `block`. The class of its handle is private."""
    return tl.tensor(type(block.handle)(values, block.handle.dtype), block.type)


class _HostMaths:
    def __getattr__(self, name: str) -> Any:
        def function(first: Any, *others: Any) -> Any:
            values = elementwise.apply(name, *(each.handle.data for each in (first, *others)))
            return _like(first, np.asarray(values))

        return function


libdevice = _HostMaths() if INTERPRETED else _libdevice


def _host_sort(block: Any, descending: bool) -> Any:
    values = np.sort(block.handle.data, -1)[:, :: -1 if descending else 1].copy()
    return _like(block, values)


sort = _host_sort if INTERPRETED else tl.sort  # the interpreter would run its network an element at a time


@triton.jit  # type: ignore[untyped-decorator]
def add_fp32(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Adds atomically, and keeps subnormal numbers, which the GPU's atomic add flushes.

    That flush cannot show when the addend is at least 2**-101. A smaller one takes the sum out of memory, leaving -0,
    and puts it back increased. Whatever has been added to the -0 meanwhile comes out in exchange, and is added next.
    """
    is_small = tl.abs(value) < 2.0**-101
    tl.atomic_add(pointer, value, mask & ~is_small, "relaxed")
    if tl.max((mask & is_small).to(tl.int32)) != 0:
        word, left = pointer.to(tl.pointer_type(tl.int32)), value.to(tl.int32, bitcast=True)
        nothing = tl.full(value.shape, -(2**31), tl.int32)  # the bits of -0, which changes no sum
        # Zeros are common, and +0 changes only a sum of -0.
        is_moot = (left == 0) & (tl.atomic_or(word, left, mask & (left == 0), "relaxed") != nothing)
        left = tl.where(mask & is_small & ~is_moot, left, nothing)
        while tl.max((left != nothing).to(tl.int32)) != 0:
            taken = tl.atomic_xchg(word, nothing, left != nothing, "relaxed")
            total = taken.to(tl.float32, bitcast=True) + left.to(tl.float32, bitcast=True)
            found = tl.atomic_xchg(word, total.to(tl.int32, bitcast=True), left != nothing, "relaxed")
            left = tl.where(left != nothing, found, nothing)


def check(holds: Any, number: int, *values: Any) -> None:
    """A `Check`, under the interpreter."""
    if not holds:
        raise CheckFailedError(number, *(value.handle.data.item() for value in values))


OLDEST = 80  # Triton supports no older one, and its compiler crashes on an INT8 matmul for sm_75
_LARGE_SHARED_MEMORY = {80: 163 << 10, 87: 163 << 10, 90: 227 << 10, 100: 227 << 10, 103: 227 << 10}


class Gpu(NamedTuple):
    capability: int
    shrinkage: int = 1  # blocks are so many times smaller than usual, since larger ones did not fit

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one program may use."""
        return _LARGE_SHARED_MEMORY.get(self.capability, 99 << 10)


DEFAULT_GPU = Gpu(90)  # for the interpreter, and for showing source


def count_processors() -> int:
    if INTERPRETED:
        return 1
    driver = triton.runtime.driver.active
    return int(driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"])


def current_gpu() -> Gpu:
    if INTERPRETED:
        return DEFAULT_GPU
    gpu = Gpu(int(triton.runtime.driver.active.get_current_target().arch))
    if gpu.capability < OLDEST:
        message = f"this GPU is sm_{gpu.capability}, and kernels need sm_{OLDEST} (Ampere) or newer"
        raise PyptoRtError(RuntimeError(f"{message}. Pass `.cpu()` tensors to run on the CPU"))
    return gpu
