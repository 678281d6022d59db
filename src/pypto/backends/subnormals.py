"""Kernels keep subnormal numbers whatever `torch.set_flush_denormal` says. This is for their Python side.

Flushing is a mode of one thread's processor, so it also changes the constants that Python, numpy and LLVM fold, and
those outlive the mode in variants and on disk. `cpu/llvm/float_mode.py` does the same for compiled code.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import torch


def are_flushed() -> bool:
    return sys.float_info.min / 2 == 0


@contextlib.contextmanager
def kept() -> Iterator[None]:
    was_changed = are_flushed() and torch.set_flush_denormal(False)
    try:
        yield
    finally:
        if was_changed:
            torch.set_flush_denormal(True)
