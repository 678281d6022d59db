"""Fetches a strided block into L2, a little at a time, from inside a loop that is busy with arithmetic.

Packing would otherwise wait for memory: rows that are pages apart defeat the processor's own prefetcher.
"""

from __future__ import annotations

from pypto.backends.cpu.llvm.builder import NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value

LINE = 64
LINES_PER_TURN = 2
STATE_BYTES = 64


def aim(state: Pointer, start: Pointer, stride: Value, rows: Value, row_bytes: Value) -> None:
    first = start.as_int()
    NativeFunction.of(state).store_all(state, [first & -LINE, first + row_bytes, rows, stride, row_bytes])


class Lookahead:
    """A prefetch in progress. Its state is in memory, so each call of the micro-kernel resumes the last one's."""

    def __init__(self, state: Pointer) -> None:
        self._state, self._f = state, NativeFunction.of(state)
        self._cells = [self._f.cell(value) for value in self._f.load_all(state, Value, Value, Value)]

    def turn(self) -> None:
        f, (place, row_end, rows) = self._f, self._cells
        with f.when(rows.get() > 0):
            for line in range(LINES_PER_TURN):
                (Pointer.of(place.get()) + line * LINE).prefetch(level=2)
            place.set(place.get() + LINES_PER_TURN * LINE)
            with f.when(place.get() >= row_end.get()):
                stride, row_bytes = f.load_all(self._state + 24, Value, Value)
                row_end.set(row_end.get() + stride)
                place.set((row_end.get() - row_bytes) & -LINE)
                rows.set(rows.get() - 1)

    def save(self) -> None:
        self._f.store_all(self._state, [cell.get() for cell in self._cells])
