"""Compares the boxes that the iterations of a nest touch: sorted by where they start in memory, then swept."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.runtime import sort, threads
from pypto.ir.dtype import BOOL, INT32, INT64

MAX_BOXES = 1 << 21
MAX_ALLOWANCE = 1 << 32  # a fraction of a second, since the comparison cannot be interrupted

# As many of these take as long as one `GRAIN` of work.
BOXES_PER_GRAIN, COMPARISONS_PER_GRAIN, STEPS_PER_GRAIN = 96, 1024, 8192

# An entry is int64s: where the box starts and ends in memory, whether it is written, the iteration, its two corners.
_HEADER = 3


class Log:
    """The boxes seen so far, in memory that grows. If it cannot grow, the count is negative.

    Listing and comparing them may cost a quarter of the nest's `work`, half of what a second thread would save.
    Past that the nest runs in order.
    """

    def __init__(self, f: NativeFunction, levels: int, rank: int, work: Value) -> None:
        self._f, self._levels, self._rank = f, levels, rank
        self._allowance = f.cell((work / 4).min(MAX_ALLOWANCE))
        self._state = f.stack(24 + 8 * (_HEADER + levels + 2 * rank))
        f.store_all(self._state, [0, 0, 0])

    def _spend(self, per_grain: int) -> None:
        self._allowance.set(self._allowance.get() - threads.GRAIN // per_grain)

    def affords_step(self) -> Value:
        """Charges for one iteration of the loops that list boxes, and returns whether any allowance is left."""
        self._spend(STEPS_PER_GRAIN)
        return self._allowance.get() >= 0

    def add(self, memory: int, is_write: bool, iteration: Sequence[Value], *box: Sequence[Value]) -> None:
        f, (shape, low, high) = self._f, box
        # A box whose ends have wrapped may reach anywhere.
        wrapped = [(a > b) & (b - a >= 0) for a, b in zip(low, high, strict=True)]
        low = [x.choose(0, a.max(0)) for x, a in zip(wrapped, low, strict=True)]
        high = [b.min(extent - 1) for b, extent in zip(high, shape, strict=True)]
        with f.when(functools.reduce(Value.__and__, (a <= b for a, b in zip(low, high, strict=True)))):
            ends = [_flat(corner, shape) + (memory << 52) for corner in (low, high)]
            padding = [0] * (self._rank - len(shape))
            entry: list[Value | int] = [*ends, int(is_write), *iteration, *low, *padding, *high, *padding]
            f.store_all(self._state + 24, entry)
            f.call(f.library("boxes.append"), self._state, 8 * len(entry))
            self._spend(BOXES_PER_GRAIN)

    def independent_levels(self) -> Value:
        return self._f.call_int(
            self._f.library("boxes.levels"), self._state, self._levels, self._rank, self._allowance.get()
        )


def _flat(corner: Sequence[Value], shape: Sequence[Value]) -> Value:
    return functools.reduce(lambda flat, n: flat * shape[n] + corner[n], range(1, len(shape)), corner[0])


def define(module: Module) -> None:
    module.add(_append(module), "boxes.append")
    module.add(_levels(module), "boxes.levels")


def _append(module: Module) -> NativeFunction:
    f = NativeFunction(module)
    state, size = f.pointer(), f.integer()
    entries, count, room = f.load_all(state, Pointer, Value, Value)
    with f.when(count < 0):
        f.leave()
    with f.when(count.eq(room)):
        larger = (room * 2).max(256)
        with f.when(larger <= MAX_BOXES):
            moved = f.call_pointer("realloc", entries, larger * size)
            with f.when(moved.as_int().ne(0)):
                f.store_all(state, [moved, count, larger])
    entries, count, room = f.load_all(state, Pointer, Value, Value)
    with f.when(count < room):
        f.call("llvm.memcpy.p0.p0.i64", entries + count * size, state + 24, size, f.constant(0, BOOL))
    (state + 8).store((count < room).choose(count + 1, -1))
    return f


def _levels(module: Module) -> NativeFunction:
    """Emits the count of independent levels: those above the first at which two conflicting iterations differ."""
    f = NativeFunction(module, returns="i64")
    state, (levels, rank, allowance) = f.pointer(), f.integers(3)
    entries: Pointer = state.load_pointer()
    count = (allowance < 0).choose(-1, _field(state, 1))
    size: Value = (levels + rank * 2 + _HEADER) * 8
    work = f.call_pointer("malloc", count.max(0) * (12 + sort.SCRATCH_PER_ELEMENT) + sort.scratch_bytes(0))
    result = f.cell(((count < 0) | work.as_int().eq(0)).choose(0, levels))
    with f.when(result.get() > 0):
        order: Pointer = work + count * 8
        with f.loop(0, count) as number:
            work.at(number, INT64).store(~(entries + number * size).load(INT64))
        f.call(f.library(sort.name(INT64)), work, count, count, order, order + count * 4)

        def entry(place: Value) -> Pointer:
            return entries + order.at(place, INT32).load(INT32).convert(INT64) * size

        budget = f.cell(allowance)
        with f.loop(0, count, only_while=lambda: result.get() > 0) as first:
            a, second = entry(first), f.cell(first + 1)

            def may_meet() -> Value:
                starts: Value = entry(second.get().min(count - 1)).load(INT64)
                return (second.get() < count) & (starts <= _field(a, 1)) & (result.get() > 0)

            with f.repeat_while(may_meet):
                level = _conflict_level(f, a, entry(second.get()), levels, rank)
                budget.set(budget.get() - threads.GRAIN // COMPARISONS_PER_GRAIN)
                result.set((budget.get() < 0).choose(0, result.get().min(level)))
                second.set(second.get() + 1)
    f.call("free", work)
    f.call("free", entries)
    f.leave(result.get())
    return f


def _field(entry: Pointer, number: Value | int) -> Value:
    return entry.at(number, INT64).load(INT64)


def _conflict_level(f: NativeFunction, a: Pointer, b: Pointer, levels: Value, rank: Value) -> Value:
    meets, level = f.cell((_field(a, 2) | _field(b, 2)).ne(0)), f.cell(levels)
    with f.loop(levels + _HEADER, levels + _HEADER + rank) as low:
        meets.set(meets.get() & (_field(a, low) <= _field(b, low + rank)) & (_field(b, low) <= _field(a, low + rank)))
    with f.when(meets.get()), f.loop(0, levels) as each:
        differs = _field(a, each + _HEADER).ne(_field(b, each + _HEADER))
        level.set(differs.choose(level.get().min(each), level.get()))
    return level.get()
