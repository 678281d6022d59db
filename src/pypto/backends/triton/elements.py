"""Evaluates expressions and terms on blocks. A lane is masked where a variable that it uses is past its extent."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from pypto.backends.evaluation import Evaluator
from pypto.backends.maths.combining import combine, identity
from pypto.backends.maths.indices import compute
from pypto.backends.triton.code import Code, TlValue, type_of
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, FP64, INT64, UINT8, DataType
from pypto.ir.expr import Atom, Expr, Op, Var
from pypto.passes import terms
from pypto.passes.terms import Access, Picked, Term

LONG_SUM = 128  # steps of an FP32 accumulator; a longer sum is kept in FP64


class BufferAccess:
    """One program's loads and stores. Triton chooses which thread handles which element, so a barrier must
    separate a store from any other access to the same memory."""

    def __init__(self, code: Code, aliases: ir.Aliases, address_of: Callable[[ir.Buffer], TlValue]) -> None:
        self._code, self._aliases, self.address_of = code, aliases, address_of
        self._loaded: set[ir.Buffer] = set()
        self._stored: set[ir.Buffer] = set()

    def barrier(self) -> None:
        if self._loaded or self._stored:
            self._code.do("tl.debug_barrier()")
            self._loaded, self._stored = set(), set()

    def _pointer(self, base: TlValue, offset: TlValue, dtype: DataType, mask: TlValue | None) -> TlValue:
        kind = type_of(UINT8 if dtype is BOOL else dtype)
        if mask and mask.is_block:
            offset = offset.derive(f"tl.broadcast({offset}, {mask})[0]", mask)
        return base.derive(f"{base.derive(f'{base}.to(tl.pointer_type({kind}))')} + {offset}", offset)

    def load(self, buffer: ir.Buffer, offset: TlValue, dtype: DataType, mask: TlValue | None) -> TlValue:
        if (group := self._aliases.group(buffer)) in self._stored:
            self.barrier()
        self._loaded.add(group)
        pointer = self._pointer(self.address_of(buffer), offset, dtype, mask)
        text = f"tl.load({pointer}{f', mask={mask}, other=0' if mask else ''})"
        return self._code.emit(text, UINT8 if dtype is BOOL else dtype, pointer.is_block).bitcast(dtype)

    def store(self, buffer: ir.Buffer, offset: TlValue, value: TlValue, mask: TlValue | None) -> None:
        if (group := self._aliases.group(buffer)) in self._stored or group in self._loaded:
            self.barrier()
        self._stored.add(group)
        pointer = self._pointer(self.address_of(buffer), offset, value.dtype, mask)
        value = value.bitcast(UINT8) if value.dtype is BOOL else value
        self._code.do(f"tl.store({pointer}, {value}{f', mask={mask}' if mask else ''})")


def all_of(masks: Iterable[TlValue | None]) -> TlValue | None:
    found = list({mask.name: mask for mask in masks if mask}.values())
    return functools.reduce(TlValue.__and__, found) if found else None


class Elements(Evaluator[TlValue]):
    def __init__(self, code: Code, memory: BufferAccess, values: dict[Var, TlValue]) -> None:
        self.code, self.memory, self.values = code, memory, values
        self.active: dict[Var, TlValue] = {}
        self.held: dict[ir.Buffer, TlValue | None] = {}  # temporaries that stay in registers
        self.row_starts: dict[ir.Buffer, TlValue] = {}  # of those that have a few rows of scratch

    def bound(self, bindings: dict[Var, tuple[TlValue, TlValue | None]]) -> Elements:
        """With more variables, each given its value and the lanes in which that is within its extent."""
        inner = Elements(self.code, self.memory, self.values | {var: value for var, (value, _) in bindings.items()})
        inner.active = self.active | {var: mask for var, (_, mask) in bindings.items() if mask}
        inner.held, inner.row_starts = self.held, self.row_starts
        return inner

    def number(self, expr: Expr) -> TlValue:
        parts = [self._atom(atom) if weight == 1 else self._atom(atom) * weight for atom, weight in expr.terms]
        parts += [self.code.constant(expr.const)] if expr.const or not parts else []
        return functools.reduce(TlValue.__add__, sorted(parts, key=lambda part: part.is_block))

    def _atom(self, atom: Atom) -> TlValue:
        if isinstance(atom, Op):
            return self.code.once((self, atom), lambda: compute(atom, [self.number(arg) for arg in atom.args]))
        assert isinstance(atom, Var)
        return self.value(atom.term).convert(INT64) if isinstance(atom, Picked) else self.values[atom]

    def holds(self, guards: Iterable[Expr]) -> TlValue | None:
        return all_of(self.number(guard) >= 0 for guard in guards)

    def value(self, term: Term) -> TlValue:
        return self.code.once((self, term), lambda: self._evaluate(term))

    def _evaluate(self, term: Term) -> TlValue:
        match term:
            case terms.Constant():
                return self.code.constant(term.value, term.dtype)
            case Access():
                held = self.held.get(term.buffer)
                return self._or_zero(held, term.guards) if held else self.read(term)
            case terms.Fold():
                return self._fold(term)
        return self._arithmetic(term)

    def _fold(self, fold: terms.Fold) -> TlValue:
        is_long = fold.combiner == "add" and fold.dtype.is_float and fold.extent.high > LONG_SUM
        wide = FP64 if is_long else fold.dtype
        total = self.code.cell(self.code.constant(identity(fold.combiner, wide), wide).filled(), "total")
        self.memory.barrier()
        with self.code.loop(0, self.number(fold.extent), hint="step") as step:
            element = self.bound({fold.var: (step, None)}).value(fold.source)
            total.set(combine(fold.combiner, total.get(), element.convert(wide)))
        return total.get().convert(fold.dtype)

    def _offset(self, access: Access) -> TlValue:
        start = self.row_starts.get(access.buffer)
        return start + self.number(access.index[-1]) if start else self.number(access.address)

    def read(self, access: Access, masked_by: Iterable[Var] = ()) -> TlValue:
        used = frozenset(masked_by).union(access.vars, *(at.vars for at in access.index))
        mask = all_of([*(mask for var, mask in self.active.items() if var in used), self.holds(access.guards)])
        offset = self._offset(access)
        if not access.buffer.is_packed:
            return self.memory.load(access.buffer, offset, access.dtype, mask)
        byte = self.memory.load(access.buffer, offset >> 1, UINT8, mask)
        return (byte >> _nibble_shift(offset) & 15).bitcast(access.dtype)

    def write(self, access: Access, value: TlValue, combiner: ir.Combiner | None = None) -> None:
        if access.buffer in self.held:
            self.held[access.buffer] = value
            return
        value = combine(combiner, self.read(access), value) if combiner else value
        offset, mask = self._offset(access).filled(), all_of([*self.active.values(), self.holds(access.guards)])
        if access.buffer.is_packed:
            shift, code, offset = _nibble_shift(offset), value.bitcast(UINT8), offset >> 1
            value = self.memory.load(access.buffer, offset, UINT8, mask) & ~(code.constant(15) << shift) | code << shift
        self.memory.store(access.buffer, offset, value, mask)


def _nibble_shift(offset: TlValue) -> TlValue:
    return (offset.convert(UINT8) & 1) << 2
