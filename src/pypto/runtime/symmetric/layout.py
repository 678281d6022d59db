"""Where things lie in one PE's copy of a symmetric tensor: a lock, a flag for each PE, the data, then the counters."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pypto.backends.cpu.runtime import counters
from pypto.backends.scratch import aligned
from pypto.ir.dtype import DataType
from pypto.ir.exchanges import BARRIER, MAX_PES, Bank, Symmetric

LOCK = 0  # held while adding
FINISHED = aligned(counters.BYTES)  # a PE raises its flag when it will touch this copy no more
DATA = FINISHED + aligned(MAX_PES * counters.BYTES)

MAX_REGIONS = 32
MAX_TEXT = 4000  # bytes, enough for that many of the largest


class Box(NamedTuple):
    """Strided elements in some memory, with `start` and `strides` in bytes."""

    dtype: DataType
    start: int
    extents: Sequence[int]
    strides: Sequence[int]

    @property
    def size(self) -> int:
        return math.prod(self.extents) * self.dtype.bytes

    def over(self, memory: NDArray[np.uint8]) -> NDArray[Any]:
        """Returns the box's elements in `memory`, as integers. NumPy refuses a box that sticks out."""
        return np.ndarray(self.extents, f"i{self.dtype.bytes}", memory, self.start, self.strides)

    def packed(self, start: int = 0) -> Box:
        return Box(self.dtype, start, self.extents, _strides(self.extents, self.dtype))


def _strides(shape: Sequence[int], dtype: DataType) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * dtype.bytes for axis in range(len(shape))]


@dataclass(frozen=True)
class CopyFormat:
    """What a PE tells the others of its copy. They must agree on all but the banks, which follow from its own code."""

    size: int
    dtype: DataType | None
    shape: tuple[int, ...]
    banks: tuple[Bank, ...]
    is_dry_run: bool

    @staticmethod
    def of(tensor: Symmetric, is_dry_run: bool) -> CopyFormat:
        return _interned(tensor.size, tensor.dtype, tensor.shape, tensor.banks, is_dry_run)

    @functools.cached_property
    def text(self) -> bytes:
        if len(set(self.banks) - {BARRIER}) > MAX_REGIONS:
            raise ValueError(f"one tensor's counters can be for at most {MAX_REGIONS} shapes of region")
        return json.dumps([self.size, self.dtype and self.dtype.name, self.shape, self.banks, self.is_dry_run]).encode()

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: bytes) -> CopyFormat:
        size, dtype, shape, banks, is_dry_run = json.loads(text)
        banks = tuple(bank if bank == BARRIER else tuple(bank) for bank in banks)
        return CopyFormat(size, dtype and DataType[dtype], tuple(shape), banks, is_dry_run)

    @functools.cached_property
    def terms(self) -> str:
        """What the PEs must agree on, in words."""
        what = f"{self.dtype.label}{list(self.shape)}" if self.dtype else "a signal"
        return f"{what} for {self.size} PEs{' while checking or verifying the kernel' if self.is_dry_run else ''}"

    @functools.cached_property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bytes if self.dtype else 0

    @functools.cached_property
    def spans(self) -> dict[Bank, range]:
        """The bytes of each bank."""
        spans, end = {}, DATA + self.data_bytes
        for bank in self.banks:
            blocks = 2 if bank == BARRIER else math.prod(self.shape) // math.prod(bank)
            spans[bank] = range(aligned(end), end := aligned(end) + self.size * blocks * counters.BYTES)
        return spans

    @functools.cached_property
    def bytes(self) -> int:
        return max((span.stop for span in self.spans.values()), default=DATA + self.data_bytes)

    def box(self, offsets: Sequence[int], extents: Sequence[int]) -> Box:
        """The part of a box that lies in the data, counted from its start."""
        assert self.dtype is not None
        low, strides = [max(at, 0) for at in offsets], _strides(self.shape, self.dtype)
        high = map(min, self.shape, map(sum, zip(offsets, extents, strict=True)))
        start = sum(at * stride for at, stride in zip(low, strides, strict=True))
        return Box(self.dtype, start, [max(end - at, 0) for at, end in zip(low, high, strict=True)], strides)


_interned = functools.lru_cache(maxsize=1024)(CopyFormat)
