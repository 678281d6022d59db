"""Hands out the parts of this PE's heap, and takes them back once no PE can touch them."""

from __future__ import annotations

import ctypes
import mmap
import os
from typing import NamedTuple

from pypto.backends.cpu.runtime import counters
from pypto.runtime.symmetric.heap import Heap
from pypto.runtime.symmetric.layout import FINISHED

_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


class Allocation(NamedTuple):
    size: int
    start: int


class Pool:
    """The heap's allocator. A loop that creates a tensor alternates between two allocations, as peers may lag."""

    def __init__(self, heap: Heap, pes: int) -> None:
        self._heap, self._end = heap, len(heap.memory)
        self._flags = range(FINISHED, FINISHED + pes * counters.BYTES, counters.BYTES)
        self._released: list[Allocation] = []

    def take(self, size: int) -> Allocation:
        """Returns an allocation whose first `size` bytes are zero."""
        for allocation in sorted(self._released):
            if size <= allocation.size and all(self._heap.read(allocation.start + flag) for flag in self._flags):
                self._released.remove(allocation)
                ctypes.memset(self._heap.base + allocation.start, 0, size)
                return allocation
        if size > _HOST_BYTES:
            raise MemoryError(f"this needs {size:,} bytes, more than the host has")
        allocation = Allocation(max(1 << (size - 1).bit_length(), mmap.PAGESIZE), self._end)
        self._end += allocation.size
        self._heap.grow(self._end)
        return allocation

    def release(self, allocation: Allocation) -> None:
        self._released.append(allocation)
