"""Fetches a strided block into L2, a little at a time, from inside a loop that is busy with arithmetic.

The matmul would otherwise wait for memory: rows that are pages apart defeat the processor's own prefetcher.
"""

from __future__ import annotations

from typing import NamedTuple

from pypto.backends.cpu.llvm.builder import NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value

LINE = 64
STATE_BYTES = 64


class Block(NamedTuple):
    start: Pointer
    stride: Value
    rows: Value
    row_bytes: Value

    def only_if(self, condition: Value, otherwise: Block) -> Block:
        return Block(self.start.only_if(condition, otherwise.start), *map(condition.where, self[1:], otherwise[1:]))


def aim(state: Pointer, block: Block, prefetches: Value | None = None) -> None:
    """Starts on `block`. Given the number of `prefetches`, it is spread over them, so that no load waits."""
    first, size = block.start.as_int(), block.row_bytes
    pace = (block.rows * (size + LINE) / prefetches.max(1) + 1).min(LINE) if prefetches else LINE
    NativeFunction.of(state).store_all(state, [first & -LINE, first + size, block.rows, pace, block.stride, size])


class Lookahead:
    """A prefetch in progress. Its state is in memory, so each call of the micro-kernel resumes the last one's."""

    def __init__(self, state: Pointer) -> None:
        self._state, self._f = state, NativeFunction.of(state)
        *moving, self._pace = self._f.load_all(state, Value, Value, Value, Value)
        self._cells = [self._f.cell(value) for value in moving]

    def turn(self, prefetches: int) -> None:
        f, (place, row_end, rows) = self._f, self._cells
        with f.when(rows.get() > 0):
            for _ in range(prefetches):
                Pointer.of(place.get()).prefetch(level=2)
                place.set(place.get() + self._pace)
            with f.when(place.get() & -LINE >= row_end.get()):
                stride, row_bytes = f.load_all(self._state + 32, Value, Value)
                row_end.set(row_end.get() + stride)
                place.set((row_end.get() - row_bytes) & -LINE)
                rows.set(rows.get() - 1)

    def save(self) -> None:
        self._f.store_all(self._state, [cell.get() for cell in self._cells])
