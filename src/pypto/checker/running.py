"""Checks one call of a kernel, without touching its arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import torch

from pypto import forks
from pypto.checker.findings import Finding, Kind
from pypto.runtime.kernel import Kernel, Operands
from pypto.runtime.torch_tensors import copy_bytes, is_on_gpu, span_of


def check_run(
    kernel: Kernel, operands: Operands, results: int = 0, kinds: Collection[Kind] = tuple(Kind)
) -> list[Finding]:
    """Interprets one call and returns its faults. The last `results` tensors are returned, and start unwritten."""
    with forks.importing:
        from pypto.checker.machine import ShadowMachine  # with the interpreter, which most programs never load

    pattern = kernel.pattern(operands.tensors)
    with on_copies(kernel, operands) as arguments, kernel.among_peers(is_dry_run=True):
        return ShadowMachine(kernel.program_for(pattern), arguments, pattern, kinds).check(results)


def check_backward(kernel: Kernel, operands: Operands) -> list[Finding]:
    """Returns the NaNs and infinities that a derived program makes. It relies on what else would be a fault."""
    advice = "Keep the operand away from where the slope is infinite, with an epsilon or a clamp, or `detach` it"
    found = check_run(kernel, operands, kinds=[Kind.NON_FINITE])
    # The operation that a message starts with is the derivative's, which the author did not write.
    outcomes = {each: each.message.partition(" gives ")[2] for each in found}
    return [replace(each, message=f"the backward pass gives {what}", advice=advice) for each, what in outcomes.items()]


@contextlib.contextmanager
def on_copies(kernel: Kernel, operands: Operands) -> Iterator[list[int]]:
    """Yields a launch's arguments, with host copies of those written or on a GPU. The copies overlap alike."""
    tensors, addresses, copies = operands.tensors, kernel.arguments(operands), []
    pattern, sizes, moved = kernel.pattern(tensors), [*map(span_of, tensors)], list(addresses)
    for group in {
        sharing.group for n, sharing in enumerate(pattern) if kernel.signature.written[n] or is_on_gpu(tensors[n])
    }:
        members = [number for number, sharing in enumerate(pattern) if sharing.group == group]
        start, end = min(addresses[n] for n in members), max(addresses[n] + sizes[n] for n in members)
        copies.append(copy := np.empty(end - start, np.uint8))
        for number in members:
            copy_bytes(torch.from_numpy(copy[addresses[number] - start :]), tensors[number], sizes[number])
            moved[number] += copy.ctypes.data - start
    yield moved
