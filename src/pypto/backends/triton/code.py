"""Writes Triton source: statements with indentation, and values whose Python operators emit them."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from pypto.backends.maths.lanes import Lanes
from pypto.backends.triton.device import LOOP_BOUND, SCALAR_COMPARISON
from pypto.ir.dtype import BOOL, FP16, FP32, FP64, INT32, INT64, UINT8, UINT32, UINT64, DataType

T = TypeVar("T")

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "shl": "<<", "shr": ">>", "and": "&", "or": "|", "xor": "^"}
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.floordiv, "fmod": operator.mod}


def type_of(dtype: DataType) -> str:
    """A format without arithmetic is held as an unsigned integer of its size."""
    if dtype in (FP32, FP64, BOOL):
        return "tl.int1" if dtype is BOOL else f"tl.float{dtype.bits}"
    return f"tl.{'' if dtype.is_signed else 'u'}int{8 * dtype.bytes}"


class Code:
    """The body of one kernel. `shape` is that of the block being worked on: rows by columns."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.shape = (1, 1)
        self._depth, self._numbers = 1, itertools.count()
        self._known: dict[Hashable, Any] = {}

    def do(self, statement: str) -> None:
        self.lines.append("    " * self._depth + statement)

    def name(self, hint: str) -> str:
        return f"{hint}{next(self._numbers)}"

    def emit(self, text: str, dtype: DataType, is_block: bool, hint: str = "v") -> TlValue:
        self.do(f"{(name := self.name(hint))} = {text}")
        return TlValue(self, name, dtype, is_block)

    def pure(self, text: str, dtype: DataType, is_block: bool) -> TlValue:
        return self.once((text, dtype), lambda: self.emit(text, dtype, is_block))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        result: T = self._known[key]
        return result

    def constant(self, value: float, dtype: DataType = INT64) -> TlValue:
        if dtype not in (FP32, FP64):
            low, high = (0, (1 << 8 * dtype.bytes) - 1) if not dtype.is_signed else dtype.int_range
            value = int(bool(value)) if dtype is BOOL else (int(value) - low) % (high - low + 1) + low
        elif not (value == 0 and math.copysign(1, value) > 0) and not 1e-37 < abs(value) < 1e38:
            # Triton's literals lose the sign of zero, and have no spelling for the rest.
            value = math.copysign(math.inf, value) if dtype is FP32 and abs(value) >= 2.0**128 - 2.0**103 else value
            bits = int.from_bytes(struct.pack("<f" if dtype is FP32 else "<d", value), "little")
            return self.constant(bits, UINT32 if dtype is FP32 else UINT64).bitcast(dtype)
        value = float(value) if dtype in (FP32, FP64) else value
        return TlValue(self, f"tl.full((), {value!r}, {type_of(dtype)})", dtype, False, value)

    def lanes(self, axis: int, count: int) -> TlValue:
        """0 to `count`, along one axis of a block."""
        return self.pure(f"tl.arange(0, {count})[{('None, :' if axis else ':, None')}].to(tl.int64)", INT64, True)

    def cell(self, initial: TlValue, hint: str = "state") -> TlCell:
        return TlCell(initial, hint)

    @contextlib.contextmanager
    def suite(self, header: str) -> Iterator[None]:
        self.do(f"{header}:")
        self._depth, known, length = self._depth + 1, len(self._known), len(self.lines)
        yield
        if all(line.lstrip().startswith("#") for line in self.lines[length:]):
            self.do("pass")
        self._depth -= 1
        while len(self._known) > known:
            self._known.popitem()

    @contextlib.contextmanager
    def loop(
        self, start: TlValue | int, stop: TlValue | int, step: TlValue | int = 1, hint: str = "i"
    ) -> Iterator[TlValue]:
        def bound(value: TlValue | int) -> str:
            known = value if isinstance(value, int) else value.known
            return LOOP_BOUND.format(value) if known is None else str(known)

        name, bounds = self.name(hint), map(bound, (start, stop, step))
        with self.suite(f"for {name} in range({', '.join(bounds)})"):
            yield self.emit(f"tl.cast({name}, tl.int64)", INT64, False, hint)

    @contextlib.contextmanager
    def loop_until(self, stop: TlValue, until: TlCell, hint: str) -> Iterator[TlValue]:
        """Triton has no `break`."""
        counter, more = self.cell(self.constant(0), hint), self.emit((stop > 0).name, BOOL, False, "more")
        with self.suite(f"while {more}"):
            yield (index := counter.get())
            counter.set(index + 1)
            self.do(f"{more} = {(index + 1 < stop) & until.get().eq(0)}")

    @contextlib.contextmanager
    def shaped(self, rows: int, columns: int) -> Iterator[None]:
        outer, self.shape = self.shape, (rows, columns)
        yield
        self.shape = outer


class TlCell:
    """A variable that a loop or branch assigns. It keeps the shape that it starts with."""

    def __init__(self, initial: TlValue, hint: str) -> None:
        self._code, self._like = initial.code, initial.code.emit(initial.name, initial.dtype, initial.is_block, hint)

    def get(self) -> TlValue:
        return self._code.emit(self._like.name, self._like.dtype, self._like.is_block)

    def set(self, value: TlValue) -> None:
        self._code.do(f"{self._like} = {value}")


class TlValue(Lanes):
    """A scalar, or a block of two axes, either of which may have extent 1."""

    converts_half = True
    has_scale = False

    def __init__(self, code: Code, name: str, dtype: DataType, is_block: bool, known: float | None = None) -> None:
        self.code, self.name, self.dtype, self.is_block, self.known = code, name, dtype, is_block, known

    @property
    def bare(self) -> str:
        """Its text as a right operand: a plain literal for the dtypes in which Triton keeps a literal's value."""
        return repr(self.known) if self.known is not None and self.dtype in (INT32, INT64, FP32) else self.name

    def __str__(self) -> str:
        return self.name

    def derive(self, text: str, *others: TlValue, dtype: DataType | None = None) -> TlValue:
        return self.code.pure(text, dtype or self.dtype, any(each.is_block for each in (self, *others)))

    def constant(self, value: float, dtype: DataType | None = None) -> TlValue:
        return self.code.constant(value, dtype or self.dtype)

    def filled(self) -> TlValue:
        """Broadcast to the whole block."""
        return self.code.pure(f"tl.broadcast_to({self}, {self.code.shape})", self.dtype, True)

    def basic(self, name: str, *others: TlValue) -> TlValue:
        if name in ("larger", "smaller"):
            return self.basic("gt" if name == "larger" else "lt", *others).where(self, *others)
        if self.dtype is INT64 and others and (folded := self._folded(name, others[0])):
            return folded
        if name in _COMPARISONS:
            text, is_block = f"{self} {_COMPARISONS[name]} {others[0].bare}", self.is_block or others[0].is_block
            return self.code.pure(text if is_block else SCALAR_COMPARISON.format(text), BOOL, is_block)
        if name in _INFIX:
            return self.derive(f"{self} {_INFIX[name]} {others[0].bare}", *others)
        if self.dtype in (FP32, FP64):
            return self._float(name, *others)
        if name in ("div", "fmod"):
            return self.derive(f"{self} {'//' if name == 'div' else '%'} {others[0].bare}", *others)
        return self ^ -1 if name == "not" else 0 - self if name == "neg" else (self < 0).where(0 - self, self)

    def _folded(self, name: str, other: TlValue) -> TlValue | None:
        """Index arithmetic is full of zeros and ones, which would only clutter the source."""
        a, b = self.known, other.known
        if a is not None and b is not None and name in _FOLDS and (name not in ("div", "fmod") or a >= 0 < b):
            return self.constant(_FOLDS[name](a, b))
        if a is not None and name in ("add", "mul"):
            return other.basic(name, self)
        if (name, b) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1)):
            return self
        return self.constant(0) if (name, b) in (("mul", 0), ("fmod", 1)) else None

    def _float(self, name: str, *others: TlValue) -> TlValue:
        """Triton's own negation subtracts from zero, and its FP32 division and root are approximate."""
        bits, sign = self.bitcast(UINT32 if self.dtype is FP32 else UINT64), 1 << self.dtype.bits - 1
        match name:
            case "neg":
                return (bits ^ sign).bitcast(self.dtype)
            case "copysign":
                return (bits & sign - 1 | others[0].bitcast(bits.dtype) & sign).bitcast(self.dtype)
            case "trunc":
                return self.abs().basic("floor").basic("copysign", self)
            case "rint":
                whole = 2.0 ** (23 if self.dtype is FP32 else 52)
                return (self.abs() < whole).where((self.abs() + whole - whole).basic("copysign", self), self)
            case "fmod":
                return self.convert(FP64).library("fmod", others[0].convert(FP64)).convert(self.dtype)
            case "div" if self.dtype is FP64:
                return self.derive(f"{self} / {others[0]}", *others)
        function = f"{name}_rn" if name in ("div", "sqrt") and self.dtype is FP32 else name
        return self.derive(f"tl.{function}({', '.join(map(str, (self, *others)))})", *others)

    def library(self, name: str, *others: TlValue) -> TlValue:
        return self.code.pure(f"libdevice.{name}({', '.join(str(x.filled()) for x in (self, *others))})", FP64, True)

    def where(self, then: TlValue, otherwise: TlValue) -> TlValue:
        return then.derive(f"tl.where({self}, {then}, {otherwise})", self, otherwise)

    def convert(self, dtype: DataType) -> TlValue:
        if self.dtype is FP16:
            return self.derive(f"{self}.to(tl.float16, bitcast=True).to(tl.float32)", dtype=dtype)
        if dtype is FP16:
            return self.derive(f"{self}.to(tl.float16).to(tl.uint16, bitcast=True)", dtype=dtype)
        return self if dtype is self.dtype else self.derive(f"{self}.to({type_of(dtype)})", dtype=dtype)

    def bitcast(self, dtype: DataType) -> TlValue:
        if type_of(dtype) == type_of(self.dtype):
            return TlValue(self.code, self.name, dtype, self.is_block)
        if BOOL in (self.dtype, dtype):
            return self.convert(UINT8).bitcast(dtype) if self.dtype is BOOL else self.bitcast(UINT8).ne(0)
        return TlValue(self.code, f"{self}.to({type_of(dtype)}, bitcast=True)", dtype, self.is_block)

    def any(self) -> str:
        return f"tl.max({self.convert(INT32).filled()}) != 0"

    def rarely(self, then: Callable[[], TlValue], otherwise: TlValue) -> TlValue:
        result = self.code.cell(otherwise.filled())
        with self.code.suite(f"if {self.any()}"):
            result.set(self.where(then(), otherwise).filled())
        return result.get()

    def repeat(
        self, state: Sequence[TlValue], unfinished: Callable[..., TlValue], step: Callable[..., Sequence[TlValue]]
    ) -> Sequence[TlValue]:
        cells = [self.code.cell(value.filled()) for value in state]
        more = self.code.emit(unfinished(*state).any(), BOOL, False, "more")
        with self.code.suite(f"while {more}"):
            following = step(*(cell.get() for cell in cells))
            for cell, value in zip(cells, following, strict=True):
                cell.set(value.filled())
            self.code.do(f"{more} = {unfinished(*following).any()}")
        return [cell.get() for cell in cells]

    def ceil_div(self, other: int) -> TlValue:
        return self if other == 1 else (self + (other - 1)) / other
