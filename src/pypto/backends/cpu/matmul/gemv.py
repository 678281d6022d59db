"""GEMV: a matmul of up to 16 rows, whose right operand goes from memory through registers, unpacked.

If that operand lies along K, so do the lanes: each sums its own terms, and they are added at the end. If it lies along
N, each lane is a column, and sums in the order of K.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from pypto.backends import maths
from pypto.backends.cpu.codegen.groups import Outlined
from pypto.backends.cpu.llvm import masked
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Cell, Pointer, Value, iota, join
from pypto.backends.cpu.matmul import gemv_tasks
from pypto.backends.cpu.matmul.instructions import scheme_for
from pypto.backends.cpu.matmul.operands import OperandFunction, SplitProduct, in_order, rounded_to_bf16, split_product
from pypto.backends.cpu.matmul.prefetch import LINE
from pypto.backends.cpu.matmul.specialisation import MAX_UNROLL, Unrolling, divisors, unrolling_for
from pypto.ir.dtype import BF16, FP32, INT32, DataType
from pypto.ir.expr import Expr
from pypto.ir.opcodes import Rounding
from pypto.schedule import terms

_SHORT_DEPTH = 256  # below which plain rows are too short to repay adding up the lanes
_FETCHED_BYTES = 8192  # how far ahead


class Gemv(NamedTuple):
    """The functions that `gemv_tasks.py` shares out."""

    widen: str
    multiply: Outlined
    unit: int  # columns are divided at its multiples
    width: int  # of one call, at most


def row_counts(matmul: terms.MatmulResult, in_order: bool) -> list[int]:
    """Returns the row counts that get a GEMV, largest first. Each serves runs with up to that many valid rows."""
    b, rows = matmul.operands[1], matmul.extents[-2]
    is_computed, is_along_k = isinstance(b, terms.ComputedInput), b.unit_axis == -2
    # 16-bit sums stay in order wherever the `npu` device may be asked for the same matmul.
    if is_along_k and b.term.dtype.bits == 16 and (in_order or not is_computed):
        return []
    if not is_computed and not (is_along_k and b.term.dtype is FP32 and matmul.max_depth >= _SHORT_DEPTH):
        return []
    most = gemv_tasks.MAX_ROWS if is_computed and is_along_k else 8
    if (most + 8) * _a_pitch(matmul) > gemv_tasks.A_BYTES:
        return []
    if rows.is_const:
        return [rows.const] if 0 < rows.const <= most else []
    if rows.high > most and not gemv_tasks.is_worth_few_rows(matmul):
        return []
    return [count for count in dict.fromkeys([min(rows.high, most), 1]) if rows.low <= count]


def _a_pitch(matmul: terms.MatmulResult) -> int:
    return (matmul.max_depth + MAX_UNROLL) * matmul.dtype.bytes // LINE * LINE | LINE  # rows fall in different sets


def outline(module: Module, matmul: terms.MatmulResult, most_rows: int) -> Gemv:
    return (_AlongK if matmul.operands[1].unit_axis == -2 else _AlongN)(module, matmul, most_rows).outline()


class _Multiplier:
    """Emits `multiply(record, outer, inner, rows, left, right, depth, a, c)`: some columns of C, from widened A."""

    def __init__(self, module: Module, matmul: terms.MatmulResult, most_rows: int) -> None:
        self._module, self._matmul, self._dtype = module, matmul, matmul.dtype
        self._lanes, self._registers = module.processor.vector_bytes // self._dtype.bytes, module.processor.registers
        self.f = f = NativeFunction(module)
        self._b = OperandFunction(f, matmul.operands[1], self._dtype, self._lanes)
        (self._rows, self._left, self._right, self._depth), (self._a, self._c) = f.integers(4), f.pointers(2)
        # A tile whose valid rows are known only at run time takes them four at a time.
        tallest = 8 if matmul.extents[-2].is_const else 4
        self._height = math.ceil(most_rows / math.ceil(most_rows / tallest))
        self._a_pitch = _a_pitch(matmul)

    def _totals(self, count: int) -> list[list[Cell]]:
        zeros = self.f.constant(0, self._dtype, self._lanes)
        return [[self.f.cell(zeros) for _ in range(self._height)] for _ in range(count)]

    def _add(self, total: Cell, a: Value, b: Value) -> None:
        total.set(a.fma(b, total.get()) if self._dtype.is_float else a * b + total.get())

    def _widen(self, spacing: int, element: DataType) -> str:
        """Emits `(source, stride, rows, depth, a)`, which widens A into vectors with lanes `spacing` apart."""
        f, dtype, lanes = NativeFunction(self._module), self._matmul.operands[0].term.dtype, self._lanes
        source, (stride, rows, depth), a = f.pointer(), f.integers(3), f.pointer()
        span, picks = spacing * lanes, [lane * spacing + part for part in range(spacing) for lane in range(lanes)]
        with f.loop(0, rows.ceil_div(self._height) * self._height) as row:
            start, out = source + row.min(rows - 1) * stride, a + row * self._a_pitch

            def put(elements: Value, at: Value) -> None:
                wide = elements if dtype is element else maths.cast(elements, element, Rounding.EVEN, False)
                out.at(at, element).store(wide.shuffle(picks))

            with f.loop(0, depth & -span, span) as at:
                put(start.at(at, dtype).load(dtype, span), at)
            with f.loop(depth & -span, depth, span) as at:
                counts = ((depth - at - first).convert(INT32).splat(lanes) for first in range(0, span, lanes))
                masks = enumerate(iota(f, INT32, lanes) < count for count in counts)
                put(join([masked.load_masked(start.at(at + n * lanes, dtype), dtype, x) for n, x in masks]), at)
        return self._module.add(f)


class _AlongK(_Multiplier):
    """GEMV with lanes along K, for a B whose columns are contiguous."""

    def outline(self) -> Gemv:
        self._scheme = scheme_for(self.f.processor, self._matmul.operands[1].term.dtype)
        self._element = BF16 if self._scheme.element is BF16 else self._dtype
        f, b, unroll, in_pairs = self.f, self._b, self._unrolling(), self._element is BF16
        # Of 16 registers, unpacking a weight takes a good part, and more if its scale changes along K.
        spare = 0 if self._registers > 16 else 6 if divisors(b.term, b.k) else 2
        count = max(1, min(self._registers // 8, (self._registers * 3 // 4 - spare) // self._height))
        # With few sums, each would wait for its last addition. They are then kept in two parts, if registers allow.
        chain_count = 2 if count * (self._height + 1) <= 5 else 1
        step = b.variable("step", (b.k.high + 1) // unroll.length - 1)
        # Columns at constant distances share their address registers. The last few then overlap those before.
        are_enough = self._matmul.extents[-1].low >= count
        starts = [b.variable("column", b.n.high - (count - 1) * are_enough) for _ in range(1 if are_enough else count)]
        places = [starts[0].expr + number if are_enough else starts[number].expr for number in range(count)]
        whole = [b.unrolled_terms(b.k, step.expr * unroll.length, unroll, {b.n: n}, self._shortened) for n in places]
        self._may_overflow = any(isinstance(x, SplitProduct) for x in terms.subterms(*itertools.chain(*whole)))
        ahead = {n: n.expr + count * math.ceil(_FETCHED_BYTES / (count * self._matmul.max_depth)) for n in starts}
        with f.loop(self._left, self._right, count) as first, f.loop(0, self._rows, self._height) as top:
            first = first.min((self._right - count).max(0)) if are_enough else first
            b.frame.values |= {n: (first + number).min(self._right - 1) for number, n in enumerate(starts)}
            a, chains = self._a + top * self._a_pitch, [self._totals(count) for _ in range(chain_count)]
            b.hoist(itertools.chain(*whole), {step})
            if b.k.high + 1 >= unroll.length:
                scalars = b.tabulate(itertools.chain(*whole), step, self._depth / unroll.length, ahead)
                with f.loop(0, self._depth / unroll.length) as b.frame.values[step]:
                    b.look_up(scalars, b.frame.values[step])
                    if self._height > 1 or not isinstance(b.term, terms.Access):  # bare loads run ahead by themselves
                        b.prefetch([*itertools.chain(*whole)], ahead, level=2)
                    start = a.at(b.frame.values[step] * unroll.length, self._element)
                    for number, totals in zip(range(0, len(whole[0]), 1 + in_pairs), itertools.cycle(chains)):
                        place = start.at(number * self._lanes, self._element)
                        if in_pairs:
                            pairs = [b.pair(*column[number : number + 2]) for column in whole]
                            self._multiply_pairs(place, pairs, totals)
                        else:
                            self._multiply(place, b.vectors([column[number] for column in whole]), totals)
            totals = chains[0]
            for total, *others in zip(*(itertools.chain(*chain) for chain in chains), strict=True):
                total.set(sum((other.get() for other in others), total.get()))
            if self._may_overflow or not self._matmul.depth.is_const or self._matmul.depth.const % unroll.length:
                self._finish(a, unroll, places, totals)
            c = (self._c + top * gemv_tasks.C_PITCH).at(first - self._left, self._dtype)
            for number, column_totals in enumerate(totals):
                for row, total in enumerate(column_totals):
                    (c + row * gemv_tasks.C_PITCH).at(number, self._dtype).store(total.get().folded(Value.__add__))
        return Gemv(
            self._widen(unroll.spacing, self._element), Outlined(self._module.add(f), b.frame), unit=32, width=192
        )

    def _shortened(self, weight: terms.Term) -> terms.Term:
        """Returns `weight` with a cheaper rounding to BF16, if it has one. Pairing the weights rounds them for free."""
        if self._element is BF16:
            return rounded_to_bf16(weight) or weight
        return split_product(weight) or weight if self.f.processor.has_fma else weight

    def _finish(self, a: Pointer, unroll: Unrolling, places: list[Expr], totals: list[list[Cell]]) -> None:
        """Adds what follows the last whole unrolled step. Sums that may have overflowed on the way are done again."""
        f, b, spacing, start = self.f, self._b, unroll.spacing, self.f.cell(self._depth & -unroll.length)
        if self._may_overflow:
            every = functools.reduce(Value.__add__, (column[0].get() for column in totals))  # a weight spoils each row
            with f.when((every - every).ne(0).any()):
                start.set(0)
                for total in itertools.chain(*totals):
                    total.set(0)
        k = b.variable("k", b.k.high)
        rests = [b.specialised({b.n: n, b.k: k.expr + b.lane.expr * spacing}) for n in places]
        with f.loop(start.get(), self._depth, spacing * self._lanes) as first, f.loop(0, spacing) as part:
            b.frame.values[k], count = first + part, (self._depth - first - part).ceil_div(spacing)
            vectors = [b.partial_vector(rest, b.lane, f.i64(0), count) for rest in rests]
            self._multiply(a.at(first + part * self._lanes, self._element), vectors, totals)

    def _unrolling(self) -> Unrolling:
        """Returns the unrolling of K: long enough for one prefetch a cache line, if that leaves no remainder."""
        unroll, depth = unrolling_for(self._b.term, self._b.k, self._lanes), self._matmul.max_depth
        if self._element is BF16:
            unroll = unroll._replace(length=max(unroll.length, 2 * self._lanes))
        has_groups = any(each >= self._lanes for each in divisors(self._b.term, self._b.k))
        vectors = 2 if has_groups or self._height > 4 else 4  # the scales of a longer step are slower to tabulate
        while unroll.length < vectors * self._lanes and depth % (2 * unroll.length) == 0:
            unroll = unroll._replace(length=2 * unroll.length)
        return unroll

    def _multiply(self, a: Pointer, vectors: list[Value], totals: list[list[Cell]]) -> None:
        for row in range(self._height):
            values = (a + row * self._a_pitch).load(self._element, self._lanes)
            values = maths.cast(values, FP32, Rounding.EVEN, False) if self._element is BF16 else values
            for vector, column in zip(vectors, totals, strict=True):
                self._add(column[row], values, vector)

    def _multiply_pairs(self, a: Pointer, pairs: list[Value], totals: list[list[Cell]]) -> None:
        for row in range(self._height):
            words = (a + row * self._a_pitch).load(self._scheme.word, self._lanes)
            for vector, column in zip(pairs, totals, strict=True):
                column[row].set(self._scheme.accumulate(column[row].get(), words, vector))


class _AlongN(_Multiplier):
    """GEMV with a lane for each column. It takes B a band of rows at a time, which share their scales."""

    def outline(self) -> Gemv:
        f, b, lanes = self.f, self._b, self._lanes
        unroll = unrolling_for(b.term, b.n, lanes)
        room = self._registers * 3 // 4
        self._height = max(1, min(self._height, room * lanes // unroll.length))
        while unroll.length < 4 * lanes and 2 * unroll.length // lanes * self._height <= room:
            unroll = unroll._replace(length=2 * unroll.length)
        self._band = math.gcd(16, *(each for each in divisors(b.term, b.k) if each >= 8))
        self._group, self._within = b.variable("band", b.k.high // self._band), b.variable("k", self._band - 1)
        k = self._group.expr * self._band + self._within.expr
        step = b.variable("step", (b.n.high + 1) // unroll.length - 1)
        whole, rest = b.unrolled_terms(b.n, step.expr * unroll.length, unroll, {b.k: k}), b.specialised({b.k: k})
        end = self._right & -unroll.length
        with f.loop(0, self._depth.ceil_div(self._band).max(1)) as b.frame.values[self._group]:
            if b.n.high + 1 >= unroll.length:
                with f.loop(self._left, end, unroll.length) as first:
                    b.frame.values[step] = first / unroll.length
                    b.hoist(whole, {self._within})
                    b.hoist_vectors(whole, self._within)

                    def vectors() -> list[Value]:
                        b.prefetch(whole, {self._group: self._group.expr + 1}, level=2)
                        return in_order(b.vectors(whole), unroll)

                    self._add_band(first, len(whole), vectors)
            if not (extent := self._matmul.extents[-1]).is_const or extent.const % unroll.length:
                with f.loop(end, self._right, lanes) as first:
                    self._add_band(first, 1, lambda: [b.partial_vector(rest, b.n, first, self._right - first)])
        return Gemv(
            self._widen(1, self._dtype),
            Outlined(self._module.add(f), b.frame),
            max(unroll.length, 64),
            gemv_tasks.WIDTH,
        )

    def _add_band(self, first: Value, count: int, vectors: Callable[[], list[Value]]) -> None:
        f, dtype, start = self.f, self._dtype, self._b.frame.values[self._group] * self._band
        with f.loop(0, self._rows, self._height) as top:
            c, totals = (self._c + top * gemv_tasks.C_PITCH).at(first - self._left, dtype), self._totals(count)
            places = {
                total: (c + row * gemv_tasks.C_PITCH).at(number * self._lanes, dtype)
                for number, column in enumerate(totals)
                for row, total in enumerate(column)
            }
            with f.when(start > 0):
                for total, place in places.items():
                    total.set(place.load(dtype, self._lanes))
            with f.loop(0, (self._depth - start).min(self._band)) as self._b.frame.values[self._within]:
                a = (self._a + top * self._a_pitch).at(start + self._b.frame.values[self._within], dtype)
                values = [(a + row * self._a_pitch).load(dtype).splat(self._lanes) for row in range(self._height)]
                for vector, column in zip(vectors(), totals, strict=True):
                    for value, total in zip(values, column, strict=True):
                        self._add(total, value, vector)
            for total, place in places.items():
                place.store(total.get())
