"""`sort(keys, n, k, positions, scratch)`: the positions of the `k` greatest of `n` signed keys, in stable order.

Keys below a threshold are dropped, and the rest are ranked in registers or merge-sorted. For a small `k` the threshold
is the `k`-th greatest of 32 partial maxima (the *sieve*). Otherwise it is found by bisection.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from pypto.backends.cpu.llvm import masked
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value, iota
from pypto.ir.dtype import BOOL, INT32, INT64, DataType
from pypto.ir.expr import Expr

SIEVE = 32  # partial maxima, and the most keys that are ranked in registers
FEW = 20  # the largest k for the sieve, which then lets about 30 keys through
SCRATCH_PER_ELEMENT = 24  # two arrays of keys and two of positions

Count = TypeVar("Count", int, Expr)


def name(dtype: DataType) -> str:
    return f"sort.{dtype.name}"


def scratch_bytes(count: Count) -> Count:
    return SCRATCH_PER_ELEMENT * count + 256


def define(module: Module, routine: str) -> None:
    f = NativeFunction(module)
    keys, (count, wanted), (positions, scratch) = f.pointer(), f.integers(2), f.pointers(2)
    row = Keys(f, keys, count, DataType[routine.split(".")[1]])
    kept = Kept(f, scratch, row.dtype)
    with f.when(wanted > 0):
        is_few = (wanted <= FEW) | (count <= SIEVE)
        threshold = f.cell(row.lowest)
        with f.when(is_few):
            threshold.set(_sieve(row, wanted))
        with f.when(~is_few):
            threshold.set(_bisect(row, wanted))
        kept.gather(row, threshold.get())
        with f.when(kept.count.get() <= SIEVE):
            kept.rank(wanted, positions)
        with f.when(kept.count.get() > SIEVE):
            kept.merge_sort(wanted, positions)
    module.add(f, routine)


class Keys:
    """A row, read `SIEVE` keys at a time."""

    def __init__(self, f: NativeFunction, start: Pointer, count: Value, dtype: DataType) -> None:
        self.f, self.start, self.count, self.dtype = f, start, count, dtype
        self.lowest = f.constant(dtype.int_range[0], dtype)

    def each(self, visit: Callable[[Value, Value], None]) -> None:
        """Calls `visit(keys, position of the first)` along the row. The last keys are padded with the lowest."""
        f, whole = self.f, self.count & -SIEVE
        with f.loop(0, whole, SIEVE) as first:
            visit(self.start.at(first, self.dtype).load(self.dtype, SIEVE), first)
        with f.when(whole < self.count):
            present = iota(f, INT32, SIEVE) < (self.count - whole).convert(INT32).splat(SIEVE)
            tail = masked.load_masked(self.start.at(whole, self.dtype), self.dtype, present)
            visit(present.where(tail, self.lowest.splat(SIEVE)), whole)


def _sieve(row: Keys, wanted: Value) -> Value:
    f = row.f
    maxima, spilt = f.cell(row.lowest.splat(SIEVE)), f.stack(SIEVE * row.dtype.bytes)
    row.each(lambda keys, _: maxima.set(maxima.get().max(keys)))
    best, beaten = maxima.get(), f.cell(f.constant(0, row.dtype, SIEVE))
    spilt.store(best)
    with f.loop(0, SIEVE) as lane:
        beaten.set(beaten.get() + (spilt.at(lane, row.dtype).load(row.dtype).splat(SIEVE) > best).convert(row.dtype))
    is_among = beaten.get() < wanted.convert(row.dtype).splat(SIEVE)
    return is_among.where(best, ~row.lowest.splat(SIEVE)).folded(Value.min)


def _bisect(row: Keys, wanted: Value) -> Value:
    """The `wanted`-th greatest key. If over half the row is wanted, filtering saves little, so it gives the lowest."""
    f = row.f
    threshold = f.cell(row.lowest)
    with f.when(wanted * 2 <= row.count), f.loop(0, row.dtype.bits) as step:
        trial = threshold.get() + (row.lowest.constant(1) << (row.dtype.bits - 1 - step).convert(row.dtype))
        counts = f.cell(f.constant(0, row.dtype, SIEVE))
        row.each(lambda keys, _: counts.set(counts.get() + (keys >= trial.splat(SIEVE)).convert(row.dtype)))
        threshold.set((counts.get().folded(Value.__add__).convert(INT64) >= wanted).where(trial, threshold.get()))
    return threshold.get()


class Kept:
    """The keys that reach a threshold, in their order, each followed by its position."""

    def __init__(self, f: NativeFunction, entries: Pointer, dtype: DataType) -> None:
        self._f, self._entries, self._dtype, self._size = f, entries, dtype, dtype.bytes + 4
        self.count = f.cell(0)

    def gather(self, row: Keys, threshold: Value) -> None:
        f = self._f

        def visit(keys: Value, first: Value) -> None:
            present = (f.i64(1) << (row.count - first).min(SIEVE)) - 1
            left = f.cell((keys >= threshold.splat(SIEVE)).bits() & present)
            with f.repeat_while(lambda: left.get().ne(0)):
                place = first + left.get().intrinsic("cttz.i64", f.constant(1, BOOL))
                entry = self._entries + self.count.get() * self._size
                entry.store(row.start.at(place, self._dtype).load(self._dtype))
                (entry + self._dtype.bytes).store(place.convert(INT32))
                self.count.set(self.count.get() + 1)
                left.set(left.get() & (left.get() - 1))

        row.each(visit)

    def _position(self, entry: Pointer) -> Value:
        return (entry + self._dtype.bytes).load(INT32)

    def rank(self, wanted: Value, positions: Pointer) -> None:
        """Writes each position at its key's rank: the number of keys that are greater, or equal and earlier."""
        f, dtype, count = self._f, self._dtype, self.count.get()
        keys, lanes = f.cell(f.constant(dtype.int_range[0], dtype, SIEVE)), iota(f, dtype, SIEVE)
        with f.loop(0, count) as number:
            key = (self._entries + number * self._size).load(dtype).splat(SIEVE)
            keys.set(lanes.eq(number.convert(dtype).splat(SIEVE)).where(key, keys.get()))
        with f.loop(0, count) as number:
            entry = self._entries + number * self._size
            key, earlier = entry.load(dtype).splat(SIEVE), (f.i64(1) << number) - 1
            rank = ((keys.get() > key).bits() | (keys.get().eq(key).bits() & earlier)).intrinsic("ctpop.i64")
            positions.at(rank, INT32).only_if(rank < wanted, f.stack(4)).store(self._position(entry))

    def merge_sort(self, wanted: Value, positions: Pointer) -> None:
        f, end = self._f, self.count.get() * self._size
        source, target, run = f.cell(0), f.cell(end), f.cell(self._size)
        with f.repeat_while(lambda: run.get() < end):
            _merge_runs(f, self._entries + source.get(), self._entries + target.get(), run.get(), end, self._dtype)
            source.set(target.get())
            target.set(end - target.get())
            run.set(run.get() * 2)
        with f.loop(0, wanted) as rank:
            positions.at(rank, INT32).store(self._position(self._entries + source.get() + rank * self._size))


def _merge_runs(f: NativeFunction, source: Pointer, target: Pointer, run: Value, end: Value, dtype: DataType) -> None:
    """Merges each pair of sorted runs, without a branch on the keys. Offsets are in bytes."""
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
