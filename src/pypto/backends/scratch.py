"""Plans a schedule's scratch memory by liveness: buffers that never live together share bytes."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.extents import Size, nominal, size_of
from pypto.ir.sizes import byte_count
from pypto.schedule.nodes import Schedule, buffers_of

ALIGNMENT = 64
_PLENTY = 1 << 48  # bytes. No allocation of so many succeeds, and a sum of such sizes does not wrap


def aligned(size: Size, unit: int = ALIGNMENT) -> Size:
    return -(-size // unit) * unit


def room_for(shape: ir.Index, dtype: DataType) -> Size:
    """Returns the aligned bytes of an array, which follow from the arguments' sizes if its shape does."""
    if all(extent.is_const for extent in shape):
        return aligned(math.prod(extent.const for extent in shape) * dtype.bytes)
    return aligned(size_of(ex.clamp(byte_count(ir.Buffer("", dtype, shape)), _PLENTY)))


def most(sizes: Iterable[Size]) -> Size:
    return size_of(ex.maximum(0, *sizes))


Lives = dict[ir.Buffer, tuple[int, int]]  # the first and the last use of each


@dataclass
class Arena:
    offsets: dict[ir.Buffer, Size] = field(default_factory=dict)
    size: Size = 0

    def pack(self, lives: Lives) -> None:
        """Gives each buffer an offset, in the order in which their lives begin. Those of static size come first."""
        ordered = sorted(lives.items(), key=lambda item: item[1][0])
        self._first_fit({buffer: life for buffer, life in ordered if buffer.is_static})
        self._in_slots({buffer: life for buffer, life in ordered if not buffer.is_static})

    def _first_fit(self, lives: Lives) -> None:
        live: list[tuple[int, int, int]] = []  # a heap by death, with where each starts and ends
        gaps = [(0, math.inf)]
        for buffer, (birth, death) in lives.items():
            while live and live[0][0] < birth:
                _release(gaps, *heapq.heappop(live)[1:])
            size = max(int(room_for(buffer.shape, buffer.dtype)), ALIGNMENT)  # an empty one would leave an empty gap
            place, (offset, end) = next((n, gap) for n, gap in enumerate(gaps) if gap[1] - gap[0] >= size)
            gaps[place : place + 1] = [(offset + size, end)] if offset + size < end else []
            heapq.heappush(live, (death, offset, offset + size))
            self.offsets[buffer], self.size = offset, max(self.size, offset + size)

    def _in_slots(self, lives: Lives) -> None:
        """Lays out buffers of dynamic size. Each takes the free slot nearest to its size, which grows to hold it."""
        slots: list[list[ir.Buffer]] = []
        for buffer, (birth, _) in lives.items():
            free = [slot for slot in slots if lives[slot[-1]][1] < birth]
            if free:
                min(free, key=lambda slot: abs(nominal(slot[0].bytes) - nominal(buffer.bytes))).append(buffer)
            else:
                slots.append([buffer])
        for slot in slots:
            self.offsets |= dict.fromkeys(slot, self.size)
            self.size += most({room_for(buffer.shape, buffer.dtype): None for buffer in slot})


def _release(gaps: list[tuple[int, float]], start: int, end: float) -> None:
    """Adds a gap, joined to those that it touches."""
    first = last = bisect.bisect(gaps, (start, end))
    if first and gaps[first - 1][1] == start:
        first, start = first - 1, gaps[first - 1][0]
    if gaps[last][0] == end:
        last, end = last + 1, gaps[last][1]
    gaps[first:last] = [(start, end)]


class Scratch:
    """Where each local lies, unless it is allocated: in the part that all workers share, or in each one's own."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._spans: dict[ir.Loop, list[int]] = {}
        self._uses: list[tuple[ir.Buffer, int, tuple[ir.Loop, ...]]] = []
        self._clock = 0
        self._walk(schedule.program.body, ())
        self.owners: dict[ir.Buffer, ir.Loop | None] = {}  # the outermost loop of the nest whose workers each have one
        self.shared, self.private = Arena(), Arena()
        lives = self._lives()
        self.shared.pack({buffer: life for buffer, life in lives.items() if self.owners[buffer] is None})
        self.private.pack({buffer: life for buffer, life in lives.items() if self.owners[buffer] is not None})

    def _walk(self, block: ir.Block, loops: tuple[ir.Loop, ...]) -> None:
        for node in block:
            self._clock += 1
            self._uses += [(buffer, self._clock, loops) for buffer in buffers_of(node)]
            if isinstance(node, ir.Loop):
                self._spans[node] = [self._clock]
                self._walk(node.body, (*loops, node))
                self._spans[node].append(self._clock)
            else:
                for inner in ir.blocks_of(node):
                    self._walk(inner, loops)

    def _lives(self) -> Lives:
        """Returns each local's first and last use. One that a loop uses but does not own lives through that loop."""
        allocated = {x.buffer for x in ir.walk(self._schedule.program.body) if isinstance(x, ir.Allocate)}
        lives: Lives = {}
        for buffer, time, loops in self._uses:
            if buffer.is_external or buffer in allocated:
                continue
            scope = self._schedule.scopes.get(buffer)
            depth = loops.index(scope) + 1 if scope else 0
            birth, death = self._spans[loops[depth]] if depth < len(loops) else (time, time)
            earlier = lives.get(buffer, (birth, death))
            lives[buffer] = min(birth, earlier[0]), max(death, earlier[1])
            self.owners[buffer] = next((x for x in reversed(loops[:depth]) if x in self._schedule.nests), None)
        return lives
