"""A PE's memory. It is an unnamed file, so other users cannot open it, and it is freed with its last process."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import sys
import tempfile
import weakref
from typing import BinaryIO, NamedTuple

import numpy as np

from pypto.backends.cpu import compiler
from pypto.backends.cpu.runtime import counters
from pypto.runtime.symmetric.layout import FINISHED

_change, _read = compiler.routine("counters.change", 3), compiler.routine("counters.read", 1)
_wait = compiler.routine("counters.wait", 4)

FAILED = 0  # the counter that the owner raises when it leaves a kernel unfinished

_CLOSE_ON_EXEC = 1
_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


class HeapLocation(NamedTuple):
    process: int
    descriptor: int
    inode: int


class Heap:
    """This process's mapping of a heap, its own or a peer's. Places in it are given as offsets."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        weakref.finalize(self, file.close)
        self._mappings: list[mmap.mmap] = []  # old ones are kept, so addresses in them stay valid
        self._map()

    @classmethod
    def create(cls, size: int) -> Heap:
        file = open(_memory_file(), "r+b") if sys.platform == "linux" else tempfile.TemporaryFile()  # noqa: SIM115
        os.fchmod(file.fileno(), 0o600)
        fcntl.lockf(file, fcntl.LOCK_EX)  # until this process ends, however it does
        file.truncate(size)
        return cls(file)

    @classmethod
    def open(cls, where: HeapLocation) -> Heap:
        path = f"/proc/{where.process}/fd/{where.descriptor}"
        if os.stat(path).st_ino != where.inode:
            raise FileNotFoundError(f"{path} is another file")
        return cls(open(path, "r+b"))

    @property
    def location(self) -> HeapLocation:
        return HeapLocation(os.getpid(), self._file.fileno(), os.fstat(self._file.fileno()).st_ino)

    def _map(self) -> None:
        self._mappings.append(mmap.mmap(self._file.fileno(), 0))
        self.memory, self.bytes = self._mappings[-1], np.frombuffer(self._mappings[-1], np.uint8)
        self.base: int = self.bytes.ctypes.data

    def grow(self, end: int) -> None:
        """Grows the file to at least `end`, by doubling, so that mappings are few. Untouched pages take no memory."""
        if end > len(self.memory):
            self._file.truncate(max(end, 2 * len(self.memory)))
            self._map()

    def follow(self, end: int) -> None:
        """Maps the file again if its owner has grown it past what is mapped here."""
        if end > len(self.memory):
            self._map()

    def write(self, start: int, data: bytes) -> None:
        self.memory[start : start + len(data)] = data

    def change(self, counter: int, value: int, adds: bool = False) -> None:
        _change(self.base + counter, value, adds)

    def read(self, counter: int) -> int:
        return _read(self.base + counter)

    def wait(self, counter: int, expected: int, replacement: int, patience: int = counters.PATIENCE) -> bool:
        return bool(_wait(self.base + counter, expected, replacement, patience))

    def failure(self) -> str | None:
        """Returns why the owner, another process, will do nothing more, or None while it is running."""
        if self.read(FAILED):
            return "left a kernel with an error"
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return None
        return "has exited"


def _memory_file() -> int:
    """Calls the C library's `memfd_create`, which `os` lacks in a Python built for an old Linux, as conda's is."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"pypto", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Allocation(NamedTuple):
    size: int
    start: int


class Pool:
    """The heap's allocator. It reuses memory only once every PE has finished with it."""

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
