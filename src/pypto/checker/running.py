"""Checks one call of a kernel, without touching its arguments."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from pypto.checker.findings import Finding
from pypto.runtime.kernel import Kernel


def check_run(kernel: Kernel, tensors: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]]) -> list[Finding]:
    from pypto.checker.machine import ShadowMachine  # with the interpreter, which most programs never load

    pattern = kernel.pattern([tensor.data_ptr() for tensor in tensors], [tensor.nbytes for tensor in tensors])
    with on_copies(kernel, tensors, shapes) as arguments:
        return ShadowMachine(kernel.program, arguments, pattern).check()


@contextlib.contextmanager
def on_copies(kernel: Kernel, tensors: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """A launch's arguments, with copies of whatever it may write. Those that overlap have copies that overlap alike."""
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
    yield [*moved, *extents]
