"""The switch of eager mode, in which each call runs a kernel's Python, and evaluates each operation as it comes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

import torch

from pypto.backends.interface import Executable
from pypto.error import value_error
from pypto.ir.aliasing import AliasPattern
from pypto.tools.observed import ObservedKernel

VARIABLE = "PYPTO_EAGER"

# Called as a block begins, by whatever would run a kernel without its Python.
on_switch: list[Callable[[], None]] = []
_blocks: list[None] = []  # one for each that is open


class EagerKernel(ObservedKernel):
    """The kernel of one eager call. It needs no executable, since its program has run."""

    def executable_for(self, pattern: AliasPattern, device: torch.device, is_simulated: bool) -> Executable:
        return lambda *_: 0


def is_on() -> bool:
    if (setting := os.environ.get(VARIABLE) or "0") not in ("0", "1"):
        value_error(f"{VARIABLE} is {setting!r}, and must be 0 or 1")
    return setting == "1" or bool(_blocks)


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Runs kernels step by step, in all threads: their loops really loop, and `print` and `breakpoint` show values."""
    _blocks.append(None)
    try:
        for callback in on_switch:
            callback()
        yield
    finally:
        _blocks.pop()
