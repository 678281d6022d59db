"""Checks one call of a kernel, without touching its arguments."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np
import torch

from pypto.checker.findings import Finding
from pypto.runtime.kernel import Kernel


def check_run(kernel: Kernel, tensors: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]]) -> list[Finding]:
    """Runs on copies of whatever the kernel may write. Arguments that overlap have copies that overlap alike."""
    from pypto.checker.machine import ShadowMachine  # with the interpreter, which most programs never load

    addresses, sizes = [tensor.data_ptr() for tensor in tensors], [tensor.nbytes for tensor in tensors]
    pattern, moved, copies = kernel.pattern(addresses, sizes), list(addresses), []
    for group in {sharing.group for sharing, is_written in zip(pattern, kernel.written, strict=True) if is_written}:
        members = [number for number, sharing in enumerate(pattern) if sharing.group == group]
        start, end = min(addresses[n] for n in members), max(addresses[n] + sizes[n] for n in members)
        copies.append(copy := np.empty(end - start, np.uint8))
        ctypes.memmove(copy.ctypes.data, start, copy.size)
        for number in members:
            moved[number] += copy.ctypes.data - start
    extents = [shapes[number][axis] for number, axis in kernel.dynamic_axes]
    return ShadowMachine(kernel.program, [*moved, *extents], pattern).check()
