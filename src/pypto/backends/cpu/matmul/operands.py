"""A matmul's right operand as vectors, computed where they are multiplied or packed."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from pypto.backends import maths
from pypto.backends.cpu.codegen.elements import Columns, Row
from pypto.backends.cpu.codegen.frame import Frame
from pypto.backends.cpu.llvm import masked
from pypto.backends.cpu.llvm.builder import NativeFunction
from pypto.backends.cpu.llvm.values import Pointer, Value, iota, join
from pypto.backends.cpu.matmul.prefetch import LINE
from pypto.backends.cpu.matmul.specialisation import Specialiser, Unrolling
from pypto.ir.dtype import BF16, FP32, HALVES, INT4, INT8, INT32, INT64, SMALL_INTEGERS, UINT8, UINT32, DataType
from pypto.ir.expr import ZERO, Expr, Var
from pypto.ir.opcodes import Rounding
from pypto.schedule import terms
from pypto.schedule.terms import Access, Apply, Constant, Convert, Indirect, Term

_CODES = 16  # values of a nibble
_MAX_TABULATED = 1024  # steps, for which scalars go on the stack
_WORTH_A_TABLE = 3  # operations on a code


class OperandFunction:
    """A function that evaluates an operand as `dtype`. Its first parameters are a record, and two batch positions."""

    def __init__(
        self, f: NativeFunction, operand: terms.RoutineInput | terms.ComputedInput, dtype: DataType, lanes: int
    ) -> None:
        self.f, self.lanes, self.may_overflow = f, lanes, False
        self.term = operand.term if operand.term.dtype is dtype else Convert(dtype, operand.term)
        *batch, self.k, self.n = operand.ranges
        self.lane = Var("lane", 0, lanes - 1)
        self.specialise = Specialiser(self.lane)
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

    def unrolled_terms(self, axis: Var, start: Expr, unroll: Unrolling, others: dict[Var, Expr]) -> list[Term]:
        """Returns the operand's term for each vector of the unrolled step of `axis` that begins at `start`."""
        places = (start + offset + self.lane.expr * unroll.spacing for offset in unroll.offsets)
        return [self.specialised(others | {axis: at}) for at in places]

    def hoist(self, roots: Iterable[Term], varying: set[Var]) -> None:
        """Evaluates now the scalars that a loop over `varying` would not change."""
        for term in terms.subterms(*roots):
            if term.vars.isdisjoint({*varying, self.lane}):
                self.row.value(term)

    def hoist_vectors(self, roots: Sequence[Term], varying: Var) -> None:
        """Evaluates now the vectors that a loop over `varying` would not change, such as the columns' scales."""
        users = (term for term in terms.subterms(*roots) if varying in term.vars)
        self.vectors([x for term in users for x in term.args if self.lane in x.vars and varying not in x.vars])

    def tabulate(self, roots: Iterable[Term], step: Var, count: Value) -> dict[Term, Pointer]:
        """Computes now, by vectors, the scalars that change with `step`, such as scales. Each gets an array."""
        users = (term for term in terms.subterms(*roots) if self.lane in term.vars)
        scalars = dict.fromkeys(x for term in users for x in term.args if step in x.vars and self.lane not in x.vars)
        computed = [x for x in scalars if x.dtype is FP32 and not isinstance(x, Access)]
        if not 4 <= step.high < _MAX_TABULATED or len(computed) > 16:
            return {}
        arrays = {term: self.f.stack((step.high + self.lanes) * FP32.bytes) for term in computed}
        with self.f.loop(0, count, self.lanes) as first:
            lanes = self.partial_lanes(step, first, count - first)
            for term, array in arrays.items():
                array.at(first, FP32).store(lanes.value(term))
        return arrays

    def look_up(self, arrays: dict[Term, Pointer], step: Value) -> None:
        for term, array in arrays.items():
            self.f.once((self.row, term), functools.partial(array.at(step, FP32).load, FP32))

    def vectors(self, roots: Sequence[Term]) -> list[Value]:
        lanes = self.f.once(
            (self, "lanes"),
            lambda: OperandLanes(self.row, self.lane, self.f.i64(0), self.lanes, None, self.may_overflow),
        )
        return [lanes.value(term) for term in roots]

    def partial_vector(self, term: Term, var: Var, first: Value, count: Value) -> Value:
        """Returns `term` for `count` values of `var` from `first` on, and zero in the other lanes."""
        lanes = self.partial_lanes(var, first, count)
        assert lanes.active
        return lanes.active.where(value := lanes.value(term), value.constant(0))

    def partial_lanes(self, var: Var, first: Value, count: Value) -> OperandLanes:
        """Returns an evaluator for `var` from any `first` on. Lanes past `count` read nothing."""
        active = iota(self.f, INT32, self.lanes) < count.min(self.lanes).convert(INT32).splat(self.lanes)
        return OperandLanes(self.row, var, first, self.lanes, active, False)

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


def in_order(vectors: Sequence[Value], unroll: Unrolling) -> list[Value]:
    """Returns the vectors of an unrolled step, shuffled so that consecutive lanes are consecutive elements."""
    spacing, lanes = unroll.spacing, unroll.lanes
    if spacing == 1:
        return list(vectors)
    picks = [at % spacing * lanes + at // spacing for at in range(spacing * lanes)]
    spans = (join(vectors[first : first + spacing]) for first in range(0, len(vectors), spacing))
    return [vector for span in spans for vector in span.shuffle(picks).pieces(lanes)]


class OperandLanes(Columns):
    """Vector evaluation with shortcuts for dequantisation, such as table lookups. They give the same bits."""

    def __init__(self, row: Row, var: Var, first: Value, lanes: int, active: Value | None, may_overflow: bool) -> None:
        """With `may_overflow`, a huge weight may come out as an infinity or a NaN."""
        super().__init__(row, var, first, lanes, active, ())
        self.may_overflow = may_overflow

    def _evaluate(self, term: Term) -> Value:
        if self.var not in term.vars:
            return super()._evaluate(term)
        if term.dtype is FP32 and self.lanes == _CODES and (code := self._only_code(term)):
            table = _Table(self, code).value(term)
            # Without the fence, LLVM would permute both factors of the table, and multiply afterwards.
            table = table.intrinsic(f"arithmetic.fence.{table.suffix}")
            return table.intrinsic("x86.avx512.permvar.sf.512", self._index(code))
        return self._arithmetic_on_lanes(term)

    def _arithmetic_on_lanes(self, term: Term) -> Value:
        match term:
            case Convert(source=Convert(source=small) as half) if (
                half.dtype in HALVES and small.dtype in SMALL_INTEGERS
            ):
                return maths.cast(self.value(small), term.dtype, Rounding.EVEN, False)
            case Convert(source=Apply() as code) if term.dtype is FP32 and _is_code(code):
                return (self._index(code) & 15).convert(FP32)  # both nibbles share the widening
            case Convert() if self.may_overflow and (factors := rounded_factors(term)):
                return self._rounded_product(*map(self.value, factors))
            case Convert() if (wide := rounded_to_bf16(term)) and _has_short_nans(wide):
                bits = self.value(wide).bitcast(UINT32)
                return (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).bitcast(FP32)
        return super()._evaluate(term)

    def _rounded_product(self, whole: Value, scale: Value) -> Value:
        """Returns `whole * scale` rounded to BF16, by Veltkamp splitting. A result past 2^111 is not finite."""
        product, shift = whole * scale, whole.constant(1 << 16)
        return product.fma(-shift, product.fma(shift, product))

    def _only_code(self, term: Term) -> Term | None:
        """Returns the one 4-bit code on which `term` depends across lanes, if a lookup table would pay."""
        codes, work, steps = set[Term](), [term], 0
        while work and steps < 64:
            if self.var not in (each := work.pop()).vars:
                continue
            if _is_code(each):
                codes.add(each)
            elif isinstance(each, Apply | Convert | terms.Reinterpret):
                work, steps = work + list(each.args), steps + 1
            elif index := _only_index(each, self.var):  # a lookup table that the code indexes
                work, steps = [*work, index], steps + _WORTH_A_TABLE
            else:
                return None
        return codes.pop() if len(codes) == 1 and not work and steps >= _WORTH_A_TABLE else None

    def _index(self, code: Term) -> Value:
        """Returns 32-bit lanes whose low four bits are the code. The permutation looks at no others."""
        match code:
            case Apply(opcode="and", operands=(source, Constant(value=15))):
                return self._index(source)
            case Apply(opcode="shr", operands=(source, Constant(value=count))):
                if source.dtype.bits <= 32 and 0 <= count <= source.dtype.bits - 4:
                    return self.value(source).convert(INT32) >> int(count)
            case Access() if code.buffer.is_packed and (found := self._bytes_of(code)):
                return found[0].convert(INT32) >> found[1]
        return self.value(code).bitcast(UINT8 if code.dtype is INT4 else code.dtype).convert(INT32)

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


class _Table(OperandLanes):
    """Evaluates a term with each of the sixteen codes in a lane. Equal instructions are emitted once."""

    def __init__(self, outer: OperandLanes, code: Term) -> None:
        super().__init__(outer.row, outer.var, outer.first, outer.lanes, None, outer.may_overflow)
        self._code = code

    def _evaluate(self, term: Term) -> Value:
        if term is self._code:
            return iota(self.f, UINT8 if term.dtype is INT4 else term.dtype, self.lanes).bitcast(term.dtype)
        if isinstance(term, Access) and self.var in term.vars:
            return self.read(term)
        return self._arithmetic_on_lanes(term) if self.var in term.vars else self.row.value(term).splat(self.lanes)

    def _index(self, code: Term) -> Value:
        return self.value(code).convert(INT32)

    def _rounded_product(self, whole: Value, scale: Value) -> Value:
        """Splits as the base class does, but scales the codes first: those multiples are exact constants."""
        return (whole * -65536.0).fma(scale, whole * 65537.0 * scale)

    def read(self, access: Access) -> Value:
        """A lookup table that is indexed by the code itself is loaded as one vector."""
        along, start = access.address.split(frozenset({self.var}))
        if isinstance(along.atom, Indirect) and self._is_widened_code(along.atom.term):
            mask, place = self.holds(access.mask), self.pointer(access, start)
            return masked.load_masked(place, access.dtype, mask) if mask else place.load(access.dtype, self.lanes)
        return super().read(access)

    def _is_widened_code(self, term: Term) -> bool:
        while isinstance(term, Convert) and term.dtype.is_int:
            term = term.source
        return term is self._code and term.dtype.is_int


def _is_code(term: Term) -> bool:
    """Whether the bits of `term` are always below 16."""
    match term:
        case Apply(opcode="and", operands=(_, Constant(value=mask)) | (Constant(value=mask), _)):
            return term.dtype.is_int and 0 <= mask < _CODES
        case Apply(opcode="shr", operands=(source, Constant(value=count))):
            is_byte = isinstance(source, Convert) and source.source.dtype is UINT8 and source.dtype.bits > 8
            return count >= 4 if is_byte else not term.dtype.is_signed and count >= term.dtype.bits - 4
    return isinstance(term, Access) and term.dtype is INT4 and term.buffer.is_packed


def _only_index(term: Term, lane: Var) -> Term | None:
    """The index of a read that differs from lane to lane in nothing else."""
    if not isinstance(term, Access):
        return None
    atoms = {atom for expr in term.exprs for atom, _ in expr.terms if lane in atom.vars}
    return atom.term if len(atoms) == 1 and isinstance(atom := atoms.pop(), Indirect) else None


def rounded_to_bf16(term: Term) -> Term | None:
    """Returns `x` if `term` is the FP32 `x` rounded to BF16 and widened again."""
    match term:
        case Convert(source=Convert(source=wide, rounding=Rounding.EVEN, saturate=False) as narrow):
            return wide if (term.dtype, narrow.dtype, wide.dtype) == (FP32, BF16, FP32) else None
    return None


def rounded_factors(term: Term) -> tuple[Term, Term] | None:
    """Returns a small whole number and a BF16 scale, if `term` is the two multiplied and rounded to BF16."""
    match rounded_to_bf16(term):
        case Apply(opcode="mul", operands=factors):
            for whole, scale in (factors, factors[::-1]):
                if _magnitude(whole) < 256 and isinstance(scale, Convert) and scale.source.dtype is BF16:
                    return whole, scale
    return None


def _magnitude(term: Term) -> float:
    """A bound on a term that is sure to be a whole number, and infinity for any other."""
    match term:
        case Constant() if term.dtype is FP32 or term.dtype.is_int:
            return abs(term.value) if float(term.value).is_integer() else math.inf
        case _ if _is_code(term):
            return _CODES - 1
        case Convert() if term.dtype in (FP32, *HALVES) and term.rounding is Rounding.EVEN:
            return bound if (bound := _magnitude(term.source)) <= 256 else math.inf
        case Apply(opcode="add" | "sub") if term.dtype is FP32 or term.dtype.is_signed:
            return sum(map(_magnitude, term.operands))
    return {INT8: 128, UINT8: 255}.get(term.dtype, math.inf)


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
