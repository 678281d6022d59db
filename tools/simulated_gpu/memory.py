"""The memory that a launch may touch, with the history of each byte, from which races are found.

Two accesses to a byte race if one is a store, or just one is atomic, and nothing orders them. Blocks are never ordered.
The warps of a block are ordered by its barriers, and the threads of a warp are taken to be in step. Stores of one value
do not race, since Triton makes them wherever several warps hold an element.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

LOAD, STORE, ATOMIC = "load", "store", "atomic"
_CONFLICTS = {LOAD: (STORE, ATOMIC), STORE: (LOAD, STORE, ATOMIC), ATOMIC: (LOAD, STORE)}
_WARPS = 0xFFFF  # the low bits of an entry of a history. Then come 16 for the line, and then the epoch
_MAP_NORESERVE = 0x4000
_IN_FLIGHT = 1 << 30  # the epoch of an asynchronous copy that has not finished


class DeviceFaultError(Exception):
    """A kernel has done what would be undefined on a GPU."""


@dataclass
class Clock:
    """Counts a launch's epochs: each block begins one, and so does each barrier."""

    epoch: int = 0
    block_began: int = 0
    line: int = 0


class Region:
    """Bytes at an address. For each kind of access its history has each byte's last epoch, with the line and warps."""

    def __init__(self, name: str, start: int, data: np.ndarray, is_writable: bool, is_private: bool = False) -> None:
        self.name, self.start, self.data, self.is_writable = name, start, data, is_writable
        self._is_watched = is_writable and not is_private
        self._histories: dict[str, np.ndarray] = defaultdict(lambda: _sparse_zeros(len(data)))

    @classmethod
    def on_host(cls, name: str, start: int, size: int, is_writable: bool) -> Region:
        return cls(name, start, np.frombuffer((ctypes.c_uint8 * size).from_address(start), np.uint8), is_writable)

    def places(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """Returns a row of `size` indices into `data` for each address."""
        if (addresses & size - 1).any():
            raise DeviceFaultError(f"a misaligned access of {size} bytes to {self.name}")
        offsets = addresses - self.start
        if offsets.min() < 0 or offsets.max() + size > len(self.data):
            raise DeviceFaultError(f"a stray access, outside the {len(self.data):,} bytes of {self.name}")
        return offsets[:, None] + np.arange(size)

    def store(self, places: np.ndarray, warps: np.ndarray, values: np.ndarray, clock: Clock) -> None:
        self.record(STORE, places, warps, clock, self.data[places] != values)
        self.data[places] = values
        if (self.data[places] != values).any():
            raise DeviceFaultError(f"a race in {self.name}: two threads store different values in one place")

    def begin_copy(self, places: np.ndarray, warps: np.ndarray, clock: Clock) -> None:
        """Marks bytes that nothing may touch until `finish_copy`."""
        self.record(STORE, places, warps, clock)
        self._histories[STORE][places] = _IN_FLIGHT << 32 | clock.line << 16

    def finish_copy(self, places: np.ndarray, warps: np.ndarray, values: np.ndarray, clock: Clock) -> None:
        self._histories[STORE][places] = 0
        self.store(places, warps, values, clock)

    def record(
        self, kind: str, places: np.ndarray, warps: np.ndarray, clock: Clock, changes: np.ndarray | bool = True
    ) -> None:
        """Notes an access, or raises if it races. `warps` has a set of bits for each row of `places`."""
        if kind != LOAD and not self.is_writable:
            raise DeviceFaultError(f"a stray {kind} to {self.name}, which the program only reads")
        if not self._is_watched:
            return
        warps = warps[:, None]
        for other in (each for each in _CONFLICTS[kind] if each in self._histories):
            entries = self._histories[other][places]
            epochs = entries >> 32
            # A warp may read what it stored itself, but may store only where no other warp has read.
            strangers = warps & ~entries if kind == LOAD else entries & _WARPS & ~warps
            by_block = (epochs > 0) & (epochs < clock.block_began)
            races = by_block | (epochs >= clock.epoch) & (strangers != 0)
            races = races & changes | (epochs == _IN_FLIGHT) if kind == other else races
            if races.any():
                entry = int(entries[races][0])
                who = "another block" if by_block[races][0] else "another warp, with no barrier between"
                who = "a copy that has not been waited for" if entry >> 32 == _IN_FLIGHT else who
                message = f"a race in {self.name}: this {kind}, and the {other} at line {entry >> 16 & 0xFFFF}"
                raise DeviceFaultError(f"{message} by {who}")
        history, now = self._histories[kind], clock.epoch << 32 | min(clock.line, 0xFFFF) << 16
        entries = history[places]
        epochs = entries >> 32
        is_kept = (epochs > 0) & (epochs < clock.block_began)  # an earlier block's access races with more
        history[places] = np.where(is_kept, entries, np.where(epochs == clock.epoch, entries & _WARPS, 0) | now)
        np.bitwise_or.at(history, places.ravel(), warps.repeat(places.shape[1]))


def _sparse_zeros(count: int) -> np.ndarray:
    """Returns an array that takes memory only where it is written, and so may be larger than all there is."""
    return np.frombuffer(mmap.mmap(-1, 8 * count, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.int64)


class AddressSpace:
    def __init__(self, regions: Iterable[Region]) -> None:
        self._regions = sorted(regions, key=lambda region: region.start)
        self._starts = [region.start for region in self._regions]

    def at(self, address: int) -> Region:
        """Returns the region that has `address`, or else the nearest one."""
        after = bisect.bisect(self._starts, address)
        return min(
            self._regions[max(after - 1, 0) : after + 1],
            key=lambda region: max(region.start - address, address - region.start - len(region.data) + 1),
        )


def host_regions(spans: Iterable[tuple[str, int, int, bool]]) -> list[Region]:
    """Returns a region for each name, start, size and whether it is written. Those that overlap become one."""
    regions: list[Region] = []
    for name, start, size, is_written in sorted((each for each in spans if each[2] > 0), key=lambda each: each[1]):
        if regions and start < (end := regions[-1].start + len(regions[-1].data)):
            last = regions.pop()
            name, is_written = f"{last.name} or {name}", is_written or last.is_writable
            start, size = last.start, max(end, start + size) - last.start
        regions.append(Region.on_host(name, start, size, is_written))
    return regions
