"""A matmul's right operand as vectors, computed where they are multiplied or packed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence

from pypto.backends.cpu.codegen.elements import Columns, Row
from pypto.backends.cpu.codegen.frame import Frame
from pypto.backends.cpu.llvm import masked
from pypto.backends.cpu.llvm.builder import NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value, iota, join
from pypto.backends.cpu.matmul.instructions import paired
from pypto.backends.cpu.matmul.lookups import Lookups, Permutation, code_bits, permuted
from pypto.backends.cpu.matmul.prefetch import LINE
from pypto.backends.cpu.matmul.specialisation import Specialiser, Unrolling
from pypto.ir.dtype import BF16, FP32, HALVES, INT32, INT64, UINT8, UINT16, UINT32, DataType
from pypto.ir.expr import ZERO, Expr, Var
from pypto.ir.opcodes import Rounding
from pypto.schedule import terms
from pypto.schedule.terms import Access, Apply, Constant, Convert, Indirect, Term

_MAX_TABULATED = 1024  # steps, for which scalars go on the stack


class OperandFunction:
    """A function that evaluates an operand as `dtype`. Its first parameters are a record, and two batch positions."""

    def __init__(
        self, f: NativeFunction, operand: terms.RoutineInput | terms.ComputedInput, dtype: DataType, lanes: int
    ) -> None:
        self.f, self.lanes = f, lanes
        *batch, self.k, self.n = operand.ranges
        self.lane = Var("lane", 0, lanes - 1)
        self.specialise = Specialiser(self.lane)
        term = operand.term if operand.term.dtype is dtype else Convert(dtype, operand.term)
        self._lookups = Lookups(term, self.specialise, self.lane, f.processor)
        self.term = self._lookups.computed()
        self.frame = Frame(f, [*operand.ranges, self.lane], f.pointer())
        self.frame.values = dict(zip(batch[::-1], f.integers(2)[::-1], strict=False))
        self.row = Row(self.frame, (), ())
        self.frame.computed = lambda var: self.row.value(var.term).convert(INT64)  # type: ignore[attr-defined]

    def variable(self, name: str, most: int) -> Var:
        """Returns a new variable, from 0 to `most`, that the function sets itself."""
        self.frame.own |= {var := Var(name, 0, max(most, 0))}
        return var

    def _own(self, term: Term) -> Term:
        self.frame.own |= {var for each in terms.subterms(term) for var in each.vars if isinstance(var, Indirect)}
        return term

    def specialised(self, values: dict[Var, Expr]) -> Term:
        return self._own(self.specialise(self.term, values))

    def unrolled_terms(
        self,
        axis: Var,
        start: Expr,
        unroll: Unrolling,
        others: dict[Var, Expr],
        shortcut: Callable[[Term], Term] | None = None,
    ) -> list[Term]:
        """Returns the operand's term for each vector of the unrolled step of `axis` that begins at `start`.

        `shortcut` rewrites each before its tables are chosen.
        """
        places = (start + offset + self.lane.expr * unroll.spacing for offset in unroll.offsets)
        return [self._own(x) for x in self._lookups.chosen([others | {axis: at} for at in places], shortcut)]

    def hoist(self, roots: Iterable[Term], varying: set[Var]) -> None:
        """Evaluates now the scalars that a loop over `varying` would not change."""
        for term in terms.subterms(*roots):
            if term.vars.isdisjoint({*varying, self.lane}):
                self.row.value(term)

    def hoist_vectors(self, roots: Sequence[Term], varying: Var) -> None:
        """Evaluates now the vectors that a loop over `varying` would not change, such as the columns' scales."""
        users = (term for term in terms.subterms(*roots) if varying in term.vars)
        self.vectors([x for term in users for x in term.args if self.lane in x.vars and varying not in x.vars])

    def tabulate(self, roots: Iterable[Term], step: Var, count: Value, ahead: dict[Var, Expr]) -> dict[Term, Pointer]:
        """Computes now, by vectors, the scalars that change with `step`, such as scales. Each gets an array.

        Those of a later call, which `ahead` leads to, are prefetched.
        """
        users = (term for term in terms.subterms(*roots) if self.lane in term.vars)
        scalars = dict.fromkeys(x for term in users for x in term.args if step in x.vars and self.lane not in x.vars)
        computed = [x for x in scalars if x.dtype is FP32 and not isinstance(x, Access)]
        if not 4 <= step.high < _MAX_TABULATED or len(computed) > 16:
            return {}
        arrays = {term: self.f.stack((step.high + self.lanes) * FP32.bytes) for term in computed}

        def fill(evaluator: Row, first: Value) -> None:
            self.frame.values[step] = first
            self.prefetch(computed, ahead | {step: step.expr}, level=2, along=step)
            for term, array in arrays.items():
                array.at(first, FP32).store(evaluator.value(term))

        with self.f.loop(0, end := count & -self.lanes, self.lanes) as first:
            fill(OperandLanes(self.row, step, first, self.lanes, None, ()), first)
        if self.f.processor.has_masked_access(BF16.bytes):
            with self.f.when(end < count):
                fill(self.partial_lanes(step, end, count - end), end)
        else:
            with self.f.loop(end, count) as last:
                fill(self.row, last)
        return arrays

    def look_up(self, arrays: dict[Term, Pointer], step: Value) -> None:
        for term, array in arrays.items():
            self.f.once((self.row, term), functools.partial(array.at(step, FP32).load, FP32))

    def vectors(self, roots: Sequence[Term]) -> list[Value]:
        lanes = self.f.once(
            (self, "lanes"),
            lambda: OperandLanes(self.row, self.lane, self.f.i64(0), self.lanes, None, ()),
        )
        return [lanes.value(term) for term in roots]

    def pair(self, low: Term, high: Term) -> Value:
        """Returns two vectors of FP32 as one of BF16. Codes in bytes of their own are looked up 32 at a time."""
        match low, high:
            case Permutation(code=a, table=(first,)), Permutation(code=b, table=(second,)):
                if self.lanes == 16 and a.dtype.bytes == b.dtype.bytes == 1 and _bytes_read(a) != _bytes_read(b):
                    index = join([x.bitcast(UINT8) for x in self.vectors([a, b])]).convert(UINT16)
                    table = paired(*self.vectors([first, second])).bitcast(UINT16)
                    index = index & 15 | iota(self.f, UINT16, 32) & 16
                    return table.intrinsic("x86.avx512.permvar.hi.512", index).bitcast(UINT32)
        return paired(*self.vectors([low, high]))

    def partial_vector(self, term: Term, var: Var, first: Value, count: Value) -> Value:
        """Returns `term` for `count` values of `var` from `first` on, and zero in the other lanes."""
        lanes = self.partial_lanes(var, first, count)
        assert lanes.active
        return lanes.active.where(value := lanes.value(term), value.constant(0))

    def partial_lanes(self, var: Var, first: Value, count: Value) -> OperandLanes:
        """Returns an evaluator for `var` from any `first` on. Lanes past `count` read nothing."""
        active = iota(self.f, INT32, self.lanes) < count.min(self.lanes).convert(INT32).splat(self.lanes)
        return OperandLanes(self.row, var, first, self.lanes, active, ())

    def prefetch(self, roots: Sequence[Term], shift: dict[Var, Expr], level: int, along: Var | None = None) -> None:
        """Prefetches each cache line that the terms would read with their variables replaced by `shift`."""
        lane = along or self.lane
        lines: dict[tuple[object, Expr, int], Pointer] = {}
        for access in terms.subterms(*roots):
            is_streamed = isinstance(access, Access) and lane in access.vars and not access.vars.isdisjoint(shift)
            if is_streamed and isinstance(access, Access) and not any(isinstance(x, Indirect) for x in access.vars):
                start = access.address.substitute({lane: ZERO, **shift})
                start = start // 2 if access.buffer.is_packed else start * access.dtype.bytes
                if (key := (access.buffer, start - start.const, start.const // LINE)) not in lines:
                    lines[key] = self.frame.pointer(access.buffer, start)
        for line in lines.values():
            line.prefetch(level)


def _bytes_read(code: Term) -> set[Expr]:
    return {x.address // 2 if x.buffer.is_packed else x.address for x in terms.subterms(code) if isinstance(x, Access)}


def in_order(vectors: Sequence[Value], unroll: Unrolling) -> list[Value]:
    """Returns the vectors of an unrolled step, shuffled so that consecutive lanes are consecutive elements."""
    spacing, lanes = unroll.spacing, unroll.lanes
    if spacing == 1:
        return list(vectors)
    picks = [at % spacing * lanes + at // spacing for at in range(spacing * lanes)]
    spans = (join(vectors[first : first + spacing]) for first in range(0, len(vectors), spacing))
    return [vector for span in spans for vector in span.shuffle(picks).pieces(lanes)]


class OperandLanes(Columns):
    """Vector evaluation with shortcuts for dequantisation. They give the same bits."""

    def _evaluate(self, term: Term) -> Value:
        match term if self.var in term.vars else None:
            case Permutation(code=code, bits=bits, table=table):
                return permuted([self.value(piece) for piece in table], self._low_bits(code, bits))
            case Convert(source=code) if term.dtype is FP32 and (bits := code_bits(code)):
                wide, unused = self._low_bits(code, bits), 32 - bits  # the codes of a byte share its widening
                return (wide << unused >> unused if code.int_range[0] < 0 else wide & (1 << bits) - 1).convert(FP32)
            case Convert() if (exact := rounded_to_bf16(term)) and _has_short_nans(exact):
                wide = self.value(exact).bitcast(UINT32)
                return (wide + 0x7FFF + (wide >> 16 & 1) & 0xFFFF0000).bitcast(FP32)
        return super()._evaluate(term)

    def _low_bits(self, term: Term, bits: int) -> Value:
        """Returns 32-bit lanes whose low `bits` bits are those of `term`. The others may be anything."""
        match term:
            case Apply(opcode="and", operands=(source, Constant(value=mask))) if ~int(mask) % (1 << bits) == 0:
                return self._low_bits(source, bits)
            case Apply(opcode="shr", operands=(source, Constant(value=count))):
                if 0 <= count <= min(term.dtype.bits, 32) - bits:
                    return self._low_bits(source, bits + int(count)) >> int(count)
            case Convert(source=source, saturate=False) if source.dtype.is_int and term.dtype.is_int:
                if bits <= source.dtype.bits:
                    return self._low_bits(source, bits)
            case terms.Reinterpret(source=source) if term.dtype.bytes == 1 and bits <= source.dtype.bits:
                return self._low_bits(source, bits)
            case Access() if term.buffer.is_packed and (found := self._bytes_of(term)):
                return found[0].convert(INT32) >> found[1]
        return self.value(term).bitcast(term.dtype if term.dtype.is_int else UINT8).convert(INT32)

    def _bytes_of(self, access: Access) -> tuple[Value, int] | None:
        """Returns the bytes and the shift, if the lanes read the same nibble of consecutive bytes."""
        along, start = access.address.split(frozenset({self.var}))
        if along != self.var.expr * 2 or any(weight % 2 for _, weight in start.terms):
            return None
        half = Expr(start.const // 2, tuple((atom, weight // 2) for atom, weight in start.terms))
        place, mask = self.frame.pointer(access.buffer, half) + self.first, self.holds(access.mask)
        mask = mask & self.active if mask and self.active else mask or self.active
        key = self, access.buffer, half, access.mask
        data = self.f.once(
            key, lambda: masked.load_masked(place, UINT8, mask) if mask else place.load(UINT8, self.lanes)
        )
        return data, start.const % 2 * 4

    def read(self, access: Access) -> Value:
        if access.buffer.is_packed and (found := self._bytes_of(access)):
            return (found[0] >> found[1] & 15).bitcast(access.dtype)
        return super().read(access)


def rounded_to_bf16(term: Term) -> Term | None:
    """Returns `x` if `term` is the FP32 `x` rounded to BF16 and widened again."""
    match term:
        case Convert(source=Convert(source=wide, rounding=Rounding.EVEN, saturate=False) as narrow):
            return wide if (term.dtype, narrow.dtype, wide.dtype) == (FP32, BF16, FP32) else None
    return None


class SplitProduct(Apply):
    """A fused multiply and add that ends `split_product`."""

    cost = 1


def split_product(term: Term) -> Term | None:
    """Returns `term` in two instructions, if it is a small whole number times a BF16 scale, rounded to BF16.

    This is Veltkamp's splitting, with its factors moved onto the scale. A result past 2^111 is not finite.
    """
    match rounded_to_bf16(term):
        case Apply(opcode="mul", operands=factors):
            for whole, scale in (factors, factors[::-1]):
                if _magnitude(whole) < 256 and isinstance(scale, Convert) and scale.source.dtype is BF16:
                    up, down = (Apply(FP32, "mul", (scale, Constant(FP32, x))) for x in (65537.0, -65536.0))
                    return SplitProduct(FP32, "fma", (whole, down, Apply(FP32, "mul", (whole, up))))
    return None


def _magnitude(term: Term) -> float:
    """A bound on a term that is sure to be a whole number, and infinity for any other."""
    match term:
        case Constant() if term.dtype is FP32:
            return abs(term.value) if float(term.value).is_integer() else math.inf
        case Convert() if term.dtype in (FP32, *HALVES) and term.rounding is Rounding.EVEN:
            return bound if (bound := _magnitude(term.source)) <= 256 else math.inf
        case Apply(opcode="add" | "sub") if term.dtype is FP32:
            return sum(map(_magnitude, term.operands))
    return max(map(abs, term.int_range)) if code_bits(term) else math.inf


def _has_short_nans(term: Term) -> bool:
    """Whether a NaN of this FP32 term has no bit in its lower half, so that rounding by integers leaves it a NaN."""
    match term:
        case Apply(opcode="add" | "sub" | "mul" | "div" | "neg"):
            return all(map(_has_short_nans, term.operands))
        case Convert():
            return term.source.dtype is BF16 or not term.source.dtype.is_float
        case Constant():
            return term.value == term.value
    return False
