"""Evaluates terms: once for a row where they do not depend on the column, else for a vector of columns."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterable

from pypto.backends.cpu.codegen.frame import Frame
from pypto.backends.cpu.llvm import masked
from pypto.backends.cpu.llvm.builder import ZERO_PAGE_BYTES
from pypto.backends.cpu.llvm.values import Pointer, Value, integers, iota
from pypto.backends.cpu.processor import Processor
from pypto.backends.evaluation import Evaluator
from pypto.backends.maths import combine
from pypto.backends.maths.indices import compute
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT32, INT64, UINT8, DataType
from pypto.ir.expr import Atom, Expr, Op, Var
from pypto.ir.opcodes import identity
from pypto.schedule import terms
from pypto.schedule.terms import Access, Indirect, Term

MAX_SLOPE = 1 << 16  # of a condition whose lanes are told apart in 32 bits
NEARBY = 16  # elements: at this distance from the middle of the zeros, the widest load still lies within them
SUM_BITS = 7  # an accumulator takes 128 steps; a longer sum is added in blocks
_COUNTLESS, _DYNAMIC_LEVELS = 1 << 28, 3  # a sum along a dynamic axis has few levels, which short rows pay for


def block_lengths(steps: int) -> list[int]:
    """The steps in a block at each level of a sum, longest first, so that no accumulator takes many additions."""
    levels = -(-max(steps - 1, 1).bit_length() // SUM_BITS)
    levels = _DYNAMIC_LEVELS if steps >= _COUNTLESS else levels
    return [1 << SUM_BITS * level for level in reversed(range(1, levels))]


def _both(a: Value | None, b: Value | None) -> Value | None:
    return a & b if a and b else a or b


class Row(Evaluator[Value]):
    """Scalar evaluation. `Columns` overrides it for what varies along the row."""

    lanes: int | None = None

    def __init__(self, frame: Frame, row_buffers: Collection[ir.Buffer], unstored: Collection[ir.Buffer]) -> None:
        self.frame, self.f = frame, frame.function
        self.row_buffers, self.unstored = row_buffers, unstored
        self.forwarded: dict[tuple[ir.Buffer, Expr], Value] = {}  # by address
        self.strip: Pointer | None = None  # this row of a matmul or transpose
        self.anchors: dict[Hashable, int] = {}  # the first constant that each address was seen with

    def value(self, term: Term) -> Value:
        return self.f.once((self, term), lambda: self._evaluate(term))

    def _evaluate(self, term: Term) -> Value:
        match term:
            case terms.Constant():
                return self.f.constant(term.value, term.dtype, self.lanes)
            case Access() if term.buffer in self.unstored:
                return self._or_zero(self.forwarded[term.buffer, term.address], term.mask)
            case Access():
                return self.read(term)
            case terms.Fold():
                return self._fold(term)
            case terms.RoutineResult():
                return self.routine_result(term)
        return self._arithmetic(term)

    def _fold(self, fold: terms.Fold) -> Value:
        f, extent = self.f, self.frame.scalar(fold.extent)

        def over(start: Value, stop: Value, blocks: list[int]) -> Value:
            total = f.cell(f.constant(identity(fold.combiner, fold.dtype), fold.dtype, self.lanes))
            with f.loop(start, stop, blocks[0] if blocks else 1) as index:
                self.frame.values[fold.var] = index
                part = over(index, (index + blocks[0]).min(stop), blocks[1:]) if blocks else self.value(fold.source)
                total.set(combine(fold.combiner, total.get(), part))
            return total.get()

        is_rounded = fold.combiner == "add" and fold.dtype.is_float
        return over(f.i64(0), extent, block_lengths(fold.extent.high) if is_rounded else [])

    def address(self, access: Access) -> Expr:
        return access.index[-1] if access.buffer in self.row_buffers else access.address

    def pointer(self, access: Access, address: Expr) -> Pointer:
        """Returns the pointer at `address`. Those a constant apart, as a stencil's taps are, share a register."""
        offset = address * access.dtype.bytes
        distance = offset.const - self.anchors.setdefault((access.buffer, offset.terms), offset.const)
        return self.frame.pointer(access.buffer, offset - distance) + distance

    def number(self, expr: Expr) -> Value:
        return self.frame.scalar(expr)

    def holds(self, conditions: Iterable[Expr]) -> Value | None:
        return self.frame.all_hold(conditions)

    def routine_result(self, term: terms.RoutineResult) -> Value:
        assert self.strip is not None
        return self.strip.load(term.dtype)

    def _place(self, access: Access) -> Pointer:
        address = self.address(access)
        if access.buffer.is_packed:
            return self.frame.pointer(access.buffer) + (self.number(address) >> 1)
        return self.pointer(access, address)

    def _nibble_shift(self, access: Access) -> Value:
        return (self.number(self.address(access)).convert(UINT8) & 1) << 2

    def read(self, access: Access) -> Value:
        place, holds = self._place(access), self.holds(access.mask)
        value = (place.only_if(holds, self.f.zeros()) if holds else place).load(access.dtype)
        return self._unpacked(access, value)

    def _unpacked(self, access: Access, value: Value) -> Value:
        if not access.buffer.is_packed:
            return value
        return ((value.bitcast(UINT8) >> self._nibble_shift(access)) & 15).bitcast(access.dtype)

    def write(self, access: Access, value: Value, combiner: ir.Combiner | None = None) -> None:
        if access.buffer in self.unstored:
            self.forwarded[access.buffer, access.address] = value
        else:
            self._write(access, combine(combiner, self.read(access), value) if combiner else value)

    def _write(self, access: Access, value: Value) -> None:
        place, holds = self._place(access), self.holds(access.mask)
        place = place.only_if(holds, self.f.stack(8)) if holds else place
        if access.buffer.is_packed:
            shift, code = self._nibble_shift(access), value.bitcast(UINT8)
            value = place.load(UINT8) & ~(code.constant(15) << shift) | code << shift
        place.store(value)


class Columns(Row):
    """Vector evaluation of `lanes` columns from `first` on. Only `active` lanes count; `assumed` holds in all."""

    lanes: int

    def __init__(
        self, row: Row, var: Var, first: Value, lanes: int, active: Value | None, assumed: Collection[Expr]
    ) -> None:
        super().__init__(row.frame, row.row_buffers, row.unstored)
        self.row, self.var, self.first, self.lanes, self.active, self.assumed = row, var, first, lanes, active, assumed
        self.anchors, self._varying = row.anchors, frozenset({var})

    def _evaluate(self, term: Term) -> Value:
        return super()._evaluate(term) if self.var in term.vars else self.row.value(term).splat(self.lanes)

    def number(self, expr: Expr) -> Value:
        """Returns `expr` in each lane, in 32 bits where it is sure to fit."""
        return self._number(expr, _width(expr))

    def _number(self, expr: Expr, dtype: DataType) -> Value:
        varying, uniform = expr.split(self._varying)
        total = self.frame.scalar(uniform).convert(dtype).splat(self.lanes)
        return sum((self._atom(atom).convert(dtype) * weight for atom, weight in varying.terms), total)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Indirect):
            return self.value(atom.term)
        if isinstance(atom, Op):
            dtype = _width(atom.expr, *atom.args)
            return self.f.once((self, atom), lambda: compute(atom, [self._number(arg, dtype) for arg in atom.args]))
        dtype = _width(atom.expr + self.lanes)
        return self.first.convert(dtype).splat(self.lanes) + iota(self.f, dtype, self.lanes)

    def _split(self, conditions: Iterable[Expr]) -> tuple[Value | None, Value | None]:
        """Returns a mask in two parts: a scalar for the conditions that all lanes share, and a vector for the rest."""
        unassumed = [condition for condition in conditions if condition not in self.assumed]
        masks = [self._mask(condition) for condition in unassumed if self.var in condition.vars]
        uniform = self.frame.all_hold(condition for condition in unassumed if self.var not in condition.vars)
        return uniform, functools.reduce(Value.__and__, masks) if masks else None

    def _mask(self, condition: Expr) -> Value:
        slope = condition.slope(self.var)
        if slope is None or abs(slope) > MAX_SLOPE:
            return self.number(condition) >= 0
        at_first = self.frame.scalar(condition.split(self._varying)[1]) + self.first * slope
        reach = self.lanes * abs(slope)
        near = at_first.max(-reach).min(reach).convert(INT32).splat(self.lanes)
        return near >= integers(self.f, INT32, [-slope * lane for lane in range(self.lanes)])

    def holds(self, conditions: Iterable[Expr]) -> Value | None:
        uniform, mask = self._split(conditions)
        return _both(uniform and uniform.splat(self.lanes), mask)

    def routine_result(self, term: terms.RoutineResult) -> Value:
        assert self.row.strip is not None
        return self.row.strip.at(self.first, term.dtype).load(term.dtype, self.lanes)  # no mask: strips are padded

    def _start(self, access: Access) -> tuple[Pointer, Expr]:
        """The part of the address that all lanes share, and the rest, in elements."""
        varying, uniform = self.address(access).split(self._varying)
        return self.pointer(access, uniform), varying

    def read(self, access: Access) -> Value:
        dtype, address = access.dtype, self.address(access)
        if access.buffer.is_packed:
            offsets, mask = self.number(address) >> 1, _both(self.holds(access.mask), self.active)
            return self._unpacked(access, masked.gather(self.frame.pointer(access.buffer), offsets, dtype, mask))
        (uniform, mask), varying = self._split(access.mask), address.split(self._varying)[0]
        mask = _both(mask, self.active)
        if varying == self.var.expr:
            start = self._first_lane(access, uniform)
            return masked.load_masked(start, dtype, mask) if mask else start.load(dtype, self.lanes)
        may_load = not mask or self.f.processor.has_masked_access(dtype.bytes)
        if may_load and (pattern := lane_pattern(varying, self.var, self.lanes)):
            return masked.load_pattern(self._first_lane(access, uniform), dtype, pattern, mask)
        mask = _both(self.holds(access.mask), self.active)
        return masked.gather(self._start(access)[0], self.number(varying), dtype, mask)

    def _first_lane(self, access: Access, holds: Value | None) -> Pointer:
        """Returns the first lane's address, or that of zeros unless `holds`. Close neighbours share that select."""
        varying, uniform = self.address(access).split(self._varying)
        slope, dtype = varying.slope(self.var), access.dtype
        offset = self.first * slope if slope else self.number(varying).lane(0).convert(INT64)
        if not holds:
            return self.pointer(access, uniform).at(offset, dtype)
        distance = uniform.const - self.anchors.setdefault((access.buffer, uniform.terms, holds.name), uniform.const)
        distance = distance if abs(distance) <= NEARBY else 0
        start = self.pointer(access, uniform - distance).at(offset, dtype)
        return start.only_if(holds, self.f.zeros() + ZERO_PAGE_BYTES // 2).at(distance, dtype)

    def _write(self, access: Access, value: Value) -> None:
        mask = _both(self.holds(access.mask), self.active)
        base, varying = self._start(access)
        if varying == self.var.expr:
            start = base.at(self.first, access.dtype)
            masked.store_masked(start, value, mask) if mask else start.store(value)
        elif pattern := store_pattern(varying, self.var, self.lanes, access.dtype, self.f.processor):
            masked.store_pattern(self._first_lane(access, None), value, pattern, mask)
        else:
            masked.scatter(base, self.number(varying), value, mask)


def lane_pattern(offset: Expr, column: Var, lanes: int) -> list[int] | None:
    """Each lane's distance from the first, if that is short and the same in every whole vector of a row."""
    if offset.vars != {column}:
        return None
    vector = Var("vector", 0, max(column.high // lanes, 1)).expr * lanes
    places = [offset.substitute({column: vector + lane}) for lane in range(lanes)]
    distances = [place - places[0] for place in places]
    if not all(each.is_const for each in distances):
        return None
    offsets = [each.const for each in distances]
    return offsets if max(offsets) - min(offsets) < 4 * lanes else None


def store_pattern(offset: Expr, column: Var, lanes: int, dtype: DataType, processor: Processor) -> list[int] | None:
    """The lane pattern, if a few masked stores can write it."""
    pattern = lane_pattern(offset, column, lanes) if processor.has_masked_access(dtype.bytes) else None
    return pattern if pattern and len(set(pattern)) == lanes else None


def _width(*exprs: Expr) -> DataType:
    low, high = INT32.int_range
    return INT32 if all(low < expr.low and expr.high <= high for expr in exprs) else INT64
