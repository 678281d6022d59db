"""`sort(keys, n, k, positions, scratch)`: the positions of the `k` greatest of `n` signed keys, in stable order.

A few are picked out one at a time, a vector pass for each. Otherwise the `k`-th key is found by bisection, and those
that reach it are merge-sorted.
"""

from __future__ import annotations

from collections.abc import Callable

from pypto.backends.cpu import partial
from pypto.backends.cpu.builder import Function, Module
from pypto.backends.cpu.values import Pointer, Value, iota
from pypto.ir.dtype import BOOL, INT32, INT64, DataType

FEW = 32
SCRATCH_PER_ELEMENT = 24  # two arrays of keys and two of positions


def name(dtype: DataType) -> str:
    return f"sort.{dtype.name}"


def scratch_bytes(count: int) -> int:
    return SCRATCH_PER_ELEMENT * count + 256


def define(module: Module, routine: str) -> None:
    f = Function(module, "piipp")
    keys, count, wanted, positions, scratch = f.parameters
    row = Keys(f, keys, count, DataType[routine.split(".")[1]])
    with f.when(wanted <= FEW):
        _pick_few(row, wanted, positions)
        f.leave()
    _merge_sort(row, wanted, positions, scratch)
    module.add(f, routine)


class Keys:
    def __init__(self, f: Function, start: Pointer, count: Value, dtype: DataType) -> None:
        self.f, self.start, self.count, self.dtype = f, start, count, dtype
        self.lanes = f.target.vector_bytes // dtype.bytes
        self.lowest, self.highest = (f.constant(end, dtype) for end in dtype.int_range)
        self.whole = count & -self.lanes
        present = iota(f, INT32, self.lanes) < (count - self.whole).convert(INT32).splat(self.lanes)
        tail = partial.load_masked(start.at(self.whole, dtype), dtype, present)
        # The padding is lowest, and comes last: it loses to every real key.
        self.tail = present.where(tail, self.lowest.splat(self.lanes))

    def fold(self, start: list[Value], step: Callable[..., list[Value]]) -> list[Value]:
        """`state = step(keys, their positions, *state)` along the row."""
        cells = [self.f.cell(value.splat(self.lanes)) for value in start]
        places = self.f.cell(iota(self.f, self.dtype, self.lanes))
        with self.f.loop(0, self.whole, self.lanes) as first:
            keys = self.start.at(first, self.dtype).load(self.dtype, self.lanes)
            for cell, value in zip(cells, step(keys, places.get(), *(x.get() for x in cells)), strict=True):
                cell.set(value)
            places.set(places.get() + self.lanes)
        return step(self.tail, places.get(), *(cell.get() for cell in cells))

    def count_reaching(self, threshold: Value) -> Value:
        bound = threshold.splat(self.lanes)
        (counts,) = self.fold([threshold.constant(0)], lambda keys, _, n: [n + (keys >= bound).convert(self.dtype)])
        return counts.folded(Value.__add__).convert(INT64)


def _pick_few(row: Keys, wanted: Value, positions: Pointer) -> None:
    """Each pass finds the best key among those that come after the one found last."""
    f = row.f
    last_key, last_place = f.cell(row.highest), f.cell(row.highest.constant(-1))
    with f.loop(0, wanted) as rank:
        limit, after = last_key.get().splat(row.lanes), last_place.get().splat(row.lanes)

        def better(keys: Value, places: Value, best: Value, best_places: Value) -> list[Value]:
            is_left = (keys < limit) | (keys.eq(limit) & (places > after))
            wins = is_left & ((keys > best) | best_places.eq(row.highest.splat(row.lanes)))
            return [wins.where(keys, best), wins.where(places, best_places)]

        best, places = row.fold([row.lowest, row.highest], better)
        last_key.set(best.folded(Value.max))
        ties = best.eq(last_key.get().splat(row.lanes))
        last_place.set(ties.where(places, row.highest.splat(row.lanes)).folded(Value.min))
        positions.at(rank, INT32).store(last_place.get().convert(INT32))


def _threshold(row: Keys, wanted: Value) -> Value:
    """A key that at least `wanted` reach: the greatest such, unless so many are wanted that it would save little."""
    f = row.f
    threshold = f.cell(row.lowest)
    with f.when(wanted * 2 <= row.count), f.loop(0, row.dtype.bits) as step:
        trial = threshold.get() + (row.lowest.constant(1) << (row.dtype.bits - 1 - step).convert(row.dtype))
        threshold.set((row.count_reaching(trial) >= wanted).where(trial, threshold.get()))
    return threshold.get()


def _merge_sort(row: Keys, wanted: Value, positions: Pointer, scratch: Pointer) -> None:
    f, dtype, size = row.f, row.dtype, row.dtype.bytes + 4
    threshold, kept = _threshold(row, wanted), f.cell(0)
    with f.loop(0, row.count) as place:
        key, entry = row.start.at(place, dtype).load(dtype), scratch + kept.get() * size
        entry.store(key)
        (entry + dtype.bytes).store(place.convert(INT32))
        kept.set(kept.get() + (key >= threshold).convert(INT64))
    end = kept.get() * size
    source, target, run = f.cell(0), f.cell(end), f.cell(size)
    with f.repeat_while(lambda: run.get() < end):
        _merge_runs(f, scratch + source.get(), scratch + target.get(), run.get(), end, dtype)
        source.set(target.get())
        target.set(end - target.get())
        run.set(run.get() * 2)
    with f.loop(0, wanted) as rank:
        positions.at(rank, INT32).store((scratch + source.get() + rank * size + dtype.bytes).load(INT32))


def _merge_runs(f: Function, source: Pointer, target: Pointer, run: Value, end: Value, dtype: DataType) -> None:
    """Offsets are in bytes. There is no branch on the keys, whose order cannot be predicted."""
    size = dtype.bytes + 4
    with f.loop(0, end, run * 2) as start:
        middle, stop = (start + run).min(end), (start + run * 2).min(end)
        left, right = f.cell(start), f.cell(middle)
        with f.loop(start, stop, size) as out:
            a, b = left.get(), right.get()
            is_left = (b >= stop) | ((a < middle) & ((source + a).load(dtype) >= (source + b).load(dtype)))
            f.call("llvm.memcpy.p0.p0.i64", target + out, source + is_left.where(a, b), size, f.constant(0, BOOL))
            taken = is_left.convert(INT64) * size
            left.set(a + taken)
            right.set(b + size - taken)
