"""Plans a schedule's scratch memory by liveness: buffers that never live together share bytes."""

from __future__ import annotations

import bisect
import heapq
import math
from dataclasses import dataclass, field

from pypto.ir import nodes as ir
from pypto.schedule.nodes import Schedule, buffers_of

ALIGNMENT = 64


def aligned(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


def size_of(buffer: ir.Buffer) -> int:
    return aligned(math.prod(extent.const for extent in buffer.shape) * buffer.dtype.bytes)


@dataclass
class Arena:
    offsets: dict[ir.Buffer, int] = field(default_factory=dict)
    size: int = 0

    def pack(self, lives: dict[ir.Buffer, tuple[int, int]]) -> None:
        """Gives each buffer an offset by first fit, in the order in which their lives begin."""
        live: list[tuple[int, int, int]] = []  # a heap by death, with where each starts and ends
        gaps = [(0, math.inf)]
        for buffer, (birth, death) in sorted(lives.items(), key=lambda item: item[1][0]):
            while live and live[0][0] < birth:
                _release(gaps, *heapq.heappop(live)[1:])
            size = max(size_of(buffer), ALIGNMENT)  # an empty one would leave a gap of no size
            place, (offset, end) = next((n, gap) for n, gap in enumerate(gaps) if gap[1] - gap[0] >= size)
            gaps[place : place + 1] = [(offset + size, end)] if offset + size < end else []
            heapq.heappush(live, (death, offset, offset + size))
            self.offsets[buffer], self.size = offset, max(self.size, offset + size)


def _release(gaps: list[tuple[int, float]], start: int, end: float) -> None:
    """Adds a gap, joined to those that it touches."""
    first = last = bisect.bisect(gaps, (start, end))
    if first and gaps[first - 1][1] == start:
        first, start = first - 1, gaps[first - 1][0]
    if gaps[last][0] == end:
        last, end = last + 1, gaps[last][1]
    gaps[first:last] = [(start, end)]


class Scratch:
    """Where each local of static size lies: in the part that all workers share, or in the part that each has."""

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

    def _lives(self) -> dict[ir.Buffer, tuple[int, int]]:
        """Returns each local's first and last use. One that a loop uses but does not own lives through that loop."""
        allocated = {x.buffer for x in ir.walk(self._schedule.program.body) if isinstance(x, ir.Allocate)}
        lives: dict[ir.Buffer, tuple[int, int]] = {}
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
