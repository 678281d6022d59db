"""Evaluates expressions and terms on blocks. A lane is masked where a variable that it uses is past its extent."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from pypto.backends.evaluation import Evaluator
from pypto.backends.maths import combine
from pypto.backends.maths.indices import compute
from pypto.backends.triton import functions
from pypto.backends.triton.accesses import BufferAccess
from pypto.backends.triton.code import BlockShape, Code, TlValue
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP64, INT32, INT64, UINT8, DataType
from pypto.ir.expr import Atom, Expr, Op, Var
from pypto.ir.opcodes import identity
from pypto.schedule import terms
from pypto.schedule.terms import Access, Indirect, Term

LONG_SUM = 128  # steps of an FP32 accumulator; a longer sum is kept in FP64
_NARROW = 1 << 30  # an index below this is 32-bit, with room for the spare lanes of its last block


class Binding(NamedTuple):
    """A variable's value in each lane, and the lanes in which that is within its extent, unless all are."""

    value: TlValue
    active: TlValue | None = None
    whole_axis: int | None = None  # if the lanes are exactly those of the blocks that are held in registers

    def transposed(self) -> Binding:
        axis = None if self.whole_axis is None else 1 - self.whole_axis
        return Binding(self.value.transposed(), self.active and self.active.transposed(), axis)


def all_of(masks: Iterable[TlValue | None]) -> TlValue | None:
    found = sorted({mask.name: mask for mask in masks if mask}.values(), key=lambda mask: mask.shape or (0, 0))
    return functools.reduce(TlValue.__and__, found) if found else None


def masked(mask: TlValue | None, value: TlValue, otherwise: float) -> TlValue:
    return mask.where(value, value.constant(otherwise)) if mask else value


def width_for(*exprs: Expr) -> DataType:
    return INT32 if all(expr.low > -_NARROW and expr.high < _NARROW for expr in exprs) else INT64


class Elements(Evaluator[TlValue]):
    def __init__(self, code: Code, memory: BufferAccess, values: dict[Var, TlValue]) -> None:
        self.code, self.memory, self.values = code, memory, values
        self.bindings: dict[Var, Binding] = {}
        self.held: dict[ir.Buffer, TlValue | None] = {}  # a group's temporaries that stay in registers
        self.row_starts: dict[ir.Buffer, TlValue] = {}  # of those that have a few rows of scratch

    def bound(self, bindings: Mapping[Var, Binding]) -> Self:
        inner = copy.copy(self)
        inner.bindings = {**self.bindings, **bindings}
        return inner

    def lanes(self, axis: int, count: int, extent: Expr, start: TlValue | None = None) -> Binding:
        """`count` positions along an axis of the block, from `start`, which is a multiple of that."""
        dtype = width_for(extent) if start else INT32
        value = self.code.lanes(axis, count).to(dtype)
        value = start.to(dtype) + value if start else value
        is_exact = extent.is_const and extent.const > 0 and extent.const % count == 0
        return Binding(value, None if is_exact else self.below(value, extent))

    def below(self, value: TlValue, extent: Expr) -> TlValue:
        dtype = INT64 if INT64 in (value.dtype, width_for(extent)) else INT32
        return value.to(dtype) < self.number(extent).to(dtype)

    def number(self, expr: Expr) -> TlValue:
        """Returns the value of `expr`: a 64-bit scalar, or a block, which is 32-bit if its range allows."""
        varying, _ = self._split(expr)
        return self._number(expr, width_for(expr) if varying.terms else INT64)

    def _split(self, expr: Expr) -> tuple[Expr, Expr]:
        """The terms that are blocks, and the rest."""
        blocks = tuple(term for term in expr.terms if self._atom(term[0]).shape)
        return Expr(0, blocks), Expr(expr.const, tuple(term for term in expr.terms if term not in blocks))

    def _number(self, expr: Expr, dtype: DataType) -> TlValue:
        varying, uniform = self._split(expr)
        scalar = self._sum(uniform, INT64).to(dtype)
        return self._sum(varying, dtype) + scalar if varying.terms else scalar

    def _sum(self, expr: Expr, dtype: DataType) -> TlValue:
        total = self.code.constant(max(expr.const, 0), dtype)
        for atom, weight in sorted(expr.terms, key=lambda term: term[1] < 0):
            part = self._atom(atom).to(dtype) * abs(weight)
            total = total + part if weight > 0 else total - part
        return total - -expr.const if expr.const < 0 else total

    def _atom(self, atom: Atom) -> TlValue:
        if isinstance(atom, Op):
            return self.code.once((self, atom), lambda: self._operation(atom))
        assert isinstance(atom, Var)
        if isinstance(atom, Indirect):
            return self.value(atom.term).convert(width_for(atom.expr))
        return self.bindings[atom].value if atom in self.bindings else self.values[atom]

    def _operation(self, op: Op) -> TlValue:
        is_block = any(self._split(arg)[0].terms for arg in op.args)
        args = [self._number(arg, width_for(op.expr, *op.args) if is_block else INT64) for arg in op.args]
        if op.kind in ("div", "mod") and op.args[1].is_const:
            return args[0].basic("div" if op.kind == "div" else "fmod", args[1])
        return compute(op, args)

    def is_true(self, condition: Expr) -> TlValue:
        match condition.atom, (1 - condition).atom:
            case Op("nonneg", (value,)), _:
                return self.number(value) >= 0
            case Op("zero", (value,)), _:
                return self.number(value).eq(0)
            case _, Op("zero", (value,)):
                return self.number(value).ne(0)
        return self.number(condition).ne(0)

    def holds(self, conditions: Iterable[Expr]) -> TlValue | None:
        """Returns the mask. The bounds on one block are combined as scalars, which leaves two comparisons at most.

        Written as bounds, they also let Triton see that neighbours share their mask.
        """
        masks, bounds = [], defaultdict[tuple[Expr, bool], list[Expr]](list)
        for condition in conditions:
            varying, uniform = self._split(condition)
            is_upper = varying.high <= 0
            if not varying.terms or max(-varying.low, varying.high) > ir.MAX_EXTENT:
                masks.append(self.number(condition) >= 0)
            else:
                bounds[-varying if is_upper else varying, is_upper].append(uniform)
        for (block, is_upper), uniforms in bounds.items():
            least, end = ex.minimum(*uniforms), block.high + 1
            bound = ex.minimum(least + 1, end) if is_upper else -ex.maximum(least, -end)
            value = self.number(block)
            limit = self.number(ex.maximum(bound, block.low)).to(value.dtype)
            masks.append(value < limit if is_upper else value >= limit)
        return all_of(masks)

    def value(self, term: Term) -> TlValue:
        return self.code.once((self, term), lambda: self._evaluate(term))

    def _evaluate(self, term: Term) -> TlValue:
        match term:
            case terms.Constant():
                return self.code.constant(term.value, term.dtype)
            case Access():
                held = self.held.get(term.buffer)
                return self._or_zero(held, term.mask) if held else self.read(term)
            case terms.Fold():
                return self._fold(term)
            case terms.Apply():
                return functions.apply(term.opcode, *map(self.value, term.operands))
            case terms.Convert():
                return functions.cast(self.value(term.source), term.dtype, term.rounding, term.saturate)
        return self._arithmetic(term)

    def _fold(self, fold: terms.Fold) -> TlValue:
        is_long = fold.combiner == "add" and fold.dtype.is_float and fold.extent.high > LONG_SUM
        wide = FP64 if is_long else fold.dtype
        total = self.code.cell(self.code.constant(identity(fold.combiner, wide), wide).filled(), "total")
        self.memory.barrier()
        with self.code.loop(0, self.number(fold.extent), hint="step") as step:
            element = self.bound({fold.var: Binding(step)}).value(fold.source)
            total.set(combine(fold.combiner, total.get(), element.convert(wide)))
        return total.get().convert(fold.dtype)

    def is_in_memory(self, term: Term) -> bool:
        return isinstance(term, Access) and term.buffer not in self.held

    def offsets(self, access: Access) -> list[TlValue]:
        """Returns an offset in parts: a scalar, then one for each shape, so little is done on whole blocks."""
        if start := self.row_starts.get(access.buffer):
            return [start, self.number(access.index[-1])]
        varying, uniform = self._split(access.address)
        by_shape: dict[BlockShape, list[tuple[Atom, int]]] = defaultdict(list)
        for atom, weight in varying.terms:
            by_shape[self._atom(atom).shape].append((atom, weight))
        return [self.number(part) for part in (uniform, *(Expr(0, tuple(each)) for each in by_shape.values()))]

    def active(self, variables: Iterable[Var]) -> TlValue | None:
        used = frozenset(variables)
        return all_of(binding.active for var, binding in self.bindings.items() if var in used)

    def read(self, access: Access, masked_by: Iterable[Var] = ()) -> TlValue:
        used = frozenset(masked_by).union(access.vars, *(at.vars for at in access.index))
        mask = all_of([self.active(used), self.holds(access.mask)])
        if not access.buffer.is_packed:
            return self.memory.load(access.buffer, self.offsets(access), access.dtype, mask)
        offset = self.number(access.address)
        byte = self.memory.load(access.buffer, [offset >> 1], UINT8, mask)
        return (byte >> _nibble_shift(offset) & 15).bitcast(access.dtype)

    def write_mask(self, access: Access) -> TlValue | None:
        return all_of([self.active(self.bindings), self.holds(access.mask)])

    def write(self, access: Access, value: TlValue, combiner: ir.Combiner | None = None) -> None:
        if access.buffer in self.held:
            self.held[access.buffer] = value
            return
        value, mask = combine(combiner, self.read(access), value) if combiner else value, self.write_mask(access)
        if not access.buffer.is_packed:
            self.memory.store(access.buffer, self.offsets(access), value, mask)
            return
        offset = self.number(access.address).filled()
        shift, code = _nibble_shift(offset), value.bitcast(UINT8)
        others = self.memory.load(access.buffer, [offset >> 1], UINT8, mask) & ~(code.constant(15) << shift)
        self.memory.store(access.buffer, [offset >> 1], others | code << shift, mask)


def _nibble_shift(offset: TlValue) -> TlValue:
    return (offset.convert(UINT8) & 1) << 2
