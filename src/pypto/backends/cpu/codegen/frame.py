"""The scalars and buffers that a generated function can reach.

What a function does not compute itself, it loads from a record that its caller fills. So a loop nest's code does not
depend on where its operands are, and equal nests become one function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pypto.backends.cpu.llvm.builder import NativeFunction
from pypto.backends.cpu.llvm.values import Cell, Pointer, Value
from pypto.backends.maths.indices import compute
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64
from pypto.ir.expr import ZERO, Atom, Expr, Op, Var
from pypto.ir.extents import Size
from pypto.ir.signature import Signature

MAX_PARAMETERS = 256  # of a kernel's function. With more it takes an array of them, since ctypes has a limit
_STORED_AT_ONCE = 32  # fields of a record, in one block


class ScratchOffset(NamedTuple):
    buffer: ir.Buffer
    offset: Expr  # in bytes


class Frame:
    def __init__(self, function: NativeFunction, own: Iterable[Var], record: Pointer | None) -> None:
        self.function, self.own, self._record = function, frozenset(own), record
        self.values: dict[Var, Value] = {}
        self.buffers: dict[ir.Buffer, Pointer] = {}
        self.registers: dict[ir.Register, Cell] = {}
        self.computed: Callable[[Var], Value] | None = None  # the value of a variable that is not in `values`
        self.captures: dict[Expr | ScratchOffset | ir.Register, str] = {}

    def receive(self, signature: Signature) -> None:
        """Gives the function the parameters of a kernel."""
        f, count = self.function, len(signature.pointers)
        if len(signature.slots) <= MAX_PARAMETERS:
            self.buffers = {buffer: f.pointer() for buffer in signature.pointers}
            self.values = {var: f.integer() for var in signature.variables}
        else:
            array = f.pointer()
            self.buffers = {x: (array + 8 * n).load_pointer() for n, x in enumerate(signature.pointers)}
            self.values = {x: (array + 8 * n).load(INT64) for n, x in enumerate(signature.variables, count)}

    def _capture(self, key: Expr | ScratchOffset | ir.Register) -> str:
        if key not in self.captures:
            f, kind = self.function, "ptr" if isinstance(key, ScratchOffset) else "i64"
            address = f.in_prologue(f"getelementptr i64, {self._record}, i64 {len(self.captures)}")
            self.captures[key] = f.in_prologue(f"load {kind}, ptr {address}")
        return self.captures[key]

    def argument(self, expr: Expr) -> Value:
        """Takes `expr` from the caller even if it is a constant."""
        return Value(self.function, self._capture(expr), INT64)

    def initial(self, register: ir.Register) -> Value:
        return Value(self.function, self._capture(register), INT64) if self._record else self.function.i64(0)

    def scalar(self, expr: Expr) -> Value:
        local, outer = expr.split(self.own)
        total = self.argument(outer) if outer.terms else self.function.constant(outer.const)
        for number, (atom, weight) in enumerate(local.terms):
            value = self._atom(atom) if weight == 1 else self._atom(atom) * weight
            total = value if number == 0 and outer == ZERO else total + value
        return total

    def size(self, size: Size) -> Value | int:
        return size if isinstance(size, int) else self.scalar(size.expr)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Op):
            return self.function.once(atom, lambda: compute(atom, [self.scalar(arg) for arg in atom.args]))
        assert isinstance(atom, Var)
        return self.computed(atom) if self.computed and atom not in self.values else self.values[atom]

    def all_hold(self, conditions: Iterable[Expr]) -> Value | None:
        """Returns whether no condition is negative, by the sign of their bitwise or. None if there are none."""
        values = [self.scalar(condition) for condition in conditions]
        return functools.reduce(Value.__or__, values) >= 0 if values else None

    def pointer(self, buffer: ir.Buffer, offset: Expr = ZERO) -> Pointer:
        if buffer in self.buffers:
            base = self.buffers[buffer]
        else:
            offset, outer = offset.split(self.own)
            base = Pointer(self.function, self._capture(ScratchOffset(buffer, outer)))
        return base if offset == ZERO else base + self.scalar(offset)

    def fill(self, record: Pointer, callee: Frame) -> None:
        def current(key: Expr | ScratchOffset | ir.Register) -> Value | Pointer:
            if isinstance(key, ir.Register):
                return self.registers[key].get()
            return self.pointer(*key) if isinstance(key, ScratchOffset) else self.scalar(key)

        keys = list(callee.captures)
        for start in range(0, len(keys), _STORED_AT_ONCE):
            self.function.split_block()
            place = record + 8 * start if start else record
            self.function.store_all(place, [current(key) for key in keys[start : start + _STORED_AT_ONCE]])
