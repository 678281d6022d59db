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
from pypto.backends.triton.device import INTERPRETED, LOOP_BOUND, LOSES_NEGATIVE_ZERO, SCALAR_COMPARISON
from pypto.backends.triton.tidying import CodeLine
from pypto.ir.dtype import BF16, BOOL, FP16, FP32, FP64, INT32, INT64, UINT8, UINT16, UINT32, UINT64, DataType
from pypto.ir.printer import identifier

T = TypeVar("T")
BlockShape = tuple[int, int] | None  # None for a scalar

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "shl": "<<", "shr": ">>", "and": "&", "or": "|", "xor": "^"}
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.floordiv, "fmod": operator.mod}


_OWN_TYPES = {BOOL: "int1", FP16: "float16", BF16: "bfloat16", FP32: "float32", FP64: "float64"}
_SAFE_LITERAL = 1 << 30


def type_of(dtype: DataType) -> str:
    """Returns Triton's name for `dtype`. The 8-bit floats and the 4-bit codes are held as unsigned integers."""
    return "tl." + _OWN_TYPES.get(dtype, f"{'' if dtype.is_signed else 'u'}int{8 * dtype.bytes}")


def joint_shape(*values: TlValue | None) -> BlockShape:
    shapes = [value.shape for value in values if value and value.shape]
    return (max(rows for rows, _ in shapes), max(columns for _, columns in shapes)) if shapes else None


class Code:
    """The body of one function. `shape` is that of the block being worked on: rows by columns."""

    def __init__(self, helpers: dict[str, str]) -> None:
        self.lines: list[CodeLine] = []
        self.helpers = helpers  # the source of the functions that it calls, by name
        self.shape, self.uses_shape = (1, 1), False
        self.stages: int | None = None  # in which Triton is to pipeline its loops
        self._depth, self._numbers = 1, itertools.count()
        self._known: dict[Hashable, Any] = {}

    def do(self, statement: str, assigns: str | None = None, is_pure: bool = False) -> None:
        self.lines.append(CodeLine(self._depth, assigns, statement, is_pure))

    def name(self, hint: str) -> str:
        """Returns a fresh name, which ends in a number of its own."""
        hint = identifier(hint).lstrip("0123456789_") or "v"
        return f"{hint}{'_' * (hint != 'v')}{next(self._numbers)}"

    def emit(self, text: str, dtype: DataType, shape: BlockShape, hint: str = "v", is_pure: bool = False) -> TlValue:
        self.do(text, name := self.name(hint), is_pure)
        return TlValue(self, name, dtype, shape)

    def pure(self, text: str, dtype: DataType, shape: BlockShape, hint: str = "v") -> TlValue:
        return self.once((text, dtype), lambda: self.emit(text, dtype, shape, hint, is_pure=True))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        result: T = self._known[key]
        return result

    def constant(self, value: float, dtype: DataType = INT64) -> TlValue:
        if dtype in (FP16, BF16):
            return self.constant(value, UINT16).bitcast(dtype)
        if dtype not in (FP32, FP64):
            low, high = (0, (1 << 8 * dtype.bytes) - 1) if not dtype.is_signed else dtype.int_range
            value = int(bool(value)) if dtype is BOOL else (int(value) - low) % (high - low + 1) + low
        elif not (value == 0 and math.copysign(1, value) > 0) and not 1e-37 < abs(value) < 1e38:
            if math.isinf(value):
                return TlValue(self, f"tl.full((), float('{value}'), {type_of(dtype)})", dtype, None)
            # Triton's literals lose the sign of zero, and have no spelling for the rest.
            value = math.copysign(math.inf, value) if dtype is FP32 and abs(value) >= 2.0**128 - 2.0**103 else value
            bits = int.from_bytes(struct.pack("<f" if dtype is FP32 else "<d", value), "little")
            return self.constant(bits, UINT32 if dtype is FP32 else UINT64).bitcast(dtype)
        value = float(value) if dtype in (FP32, FP64) else value
        return TlValue(self, f"tl.full((), {value!r}, {type_of(dtype)})", dtype, None, value)

    def lanes(self, axis: int, count: int) -> TlValue:
        """Returns `range(count)` along one axis of a block."""
        shape = (1, count) if axis else (count, 1)
        return self.pure(f"tl.arange(0, {count})[{'None, :' if axis else ':, None'}]", INT32, shape, "lanes")

    def cell(self, initial: TlValue, hint: str = "state") -> TlCell:
        return TlCell(initial, hint)

    @contextlib.contextmanager
    def suite(self, header: str) -> Iterator[None]:
        self.do(f"{header}:")
        self._depth, known, length = self._depth + 1, len(self._known), len(self.lines)
        yield
        if all(line.text.startswith("#") for line in self.lines[length:]):
            self.do("pass")
        self._depth -= 1
        while len(self._known) > known:
            self._known.popitem()

    @contextlib.contextmanager
    def loop(
        self, start: TlValue | int, stop: TlValue | int, step: TlValue | int = 1, hint: str = "i"
    ) -> Iterator[TlValue]:
        def bound(value: TlValue | int) -> str:
            # Triton would type a literal below 2**32 as 32 bits, in which a counter may overflow or compare wrongly.
            value = self.constant(value) if isinstance(value, int) else value
            is_small = value.known is not None and abs(value.known) < _SAFE_LITERAL
            return str(value.known) if is_small else LOOP_BOUND.format(value)

        name, bounds = self.name(hint), [bound(each) for each in (start, stop, step)]
        with self.suite(f"for {name} in range({', '.join(bounds[: 2 + (bounds[2] != '1')])})"):
            is_wide = not INTERPRETED and not all(each.isdigit() for each in bounds)
            yield TlValue(self, name if is_wide else f"tl.cast({name}, tl.int64)", INT64, None)

    @contextlib.contextmanager
    def loop_until(self, stop: TlValue, until: TlCell, hint: str) -> Iterator[TlValue]:
        """Emits a loop that ends once `until` is set, as a `while`, since Triton has no `break`."""
        counter, more = self.cell(self.constant(0), hint), self.emit((stop > 0).name, BOOL, None, "more")
        with self.suite(f"while {more}"):
            yield (index := counter.get())
            counter.set(index + 1)
            self.do(((index + 1 < stop) & until.get().eq(0)).name, more.name)

    @contextlib.contextmanager
    def shaped(self, rows: int, columns: int) -> Iterator[None]:
        outer, self.shape = self.shape, (rows, columns)
        yield
        self.shape = outer


class TlCell:
    """A variable that a loop or branch assigns. It keeps the shape that it starts with."""

    def __init__(self, initial: TlValue, hint: str) -> None:
        self._code, self._like = initial.code, initial.code.emit(initial.name, initial.dtype, initial.shape, hint)

    def get(self) -> TlValue:
        return self._code.emit(self._like.name, self._like.dtype, self._like.shape, is_pure=True)

    def set(self, value: TlValue) -> None:
        self._code.do(value.broadcast(self._like.shape).name, self._like.name)


class TlValue(Lanes):
    """A scalar, or a block of two axes, either of which may have extent 1."""

    converts_half = True
    has_scale = False

    def __init__(self, code: Code, name: str, dtype: DataType, shape: BlockShape, known: float | None = None) -> None:
        self.code, self.name, self.dtype, self.shape, self.known = code, name, dtype, shape, known

    @property
    def bare(self) -> str:
        """The value's text as a right operand: a bare literal, in the dtypes where Triton keeps its value."""
        return repr(self.known) if self.known is not None and self.dtype in (INT32, INT64, FP32) else self.name

    def __str__(self) -> str:
        return self.name

    def derive(self, text: str, *others: TlValue, dtype: DataType | None = None) -> TlValue:
        return self.code.pure(text, dtype or self.dtype, joint_shape(self, *others))

    def constant(self, value: float, dtype: DataType | None = None) -> TlValue:
        return self.code.constant(value, dtype or self.dtype)

    def broadcast(self, shape: BlockShape) -> TlValue:
        if shape == self.shape:
            return self
        if self.known is not None:
            return self.code.pure(f"tl.full({shape}, {self.known!r}, {type_of(self.dtype)})", self.dtype, shape)
        return self.code.pure(f"tl.broadcast_to({self}, {shape})", self.dtype, shape)

    def filled(self) -> TlValue:
        """Returns the value, broadcast to the whole block."""
        self.code.uses_shape = True
        return self.broadcast(self.code.shape)

    def transposed(self) -> TlValue:
        if not self.shape or self.shape == (1, 1):
            return self
        return self.code.pure(f"tl.trans({self})", self.dtype, (self.shape[1], self.shape[0]))

    def basic(self, name: str, *others: TlValue) -> TlValue:
        is_index = self.dtype in (INT32, INT64)
        if name in ("larger", "smaller") and is_index:
            return self.derive(f"tl.{'max' if name == 'larger' else 'min'}imum({self}, {others[0].bare})", *others)
        if name in ("larger", "smaller"):
            return self.basic("gt" if name == "larger" else "lt", *others).where(self, *others)
        if is_index and others and (folded := self._folded(name, others[0])):
            return folded
        if name in _COMPARISONS:
            a, b = self, others[0]
            if LOSES_NEGATIVE_ZERO and a.dtype in (FP32, FP64) and name not in ("eq", "ne") and 0 in (a.known, b.known):
                a, b = (each + each if each.known is None else each for each in (a, b))
            first = a.bare if b.known is None else a.name
            text, shape = f"{first} {_COMPARISONS[name]} {b.bare}", joint_shape(a, b)
            return self.code.pure(text if shape else SCALAR_COMPARISON.format(text), BOOL, shape)
        if name in _INFIX:
            return self.derive(f"{self} {_INFIX[name]} {others[0].bare}", *others)
        if self.dtype in (FP32, FP64):
            return self._float(name, *others)
        if name in ("div", "fmod"):
            return self.derive(f"{self} {'//' if name == 'div' else '%'} {others[0].bare}", *others)
        return self ^ -1 if name == "not" else 0 - self if name == "neg" else (self < 0).where(0 - self, self)

    def _folded(self, name: str, other: TlValue) -> TlValue | None:
        """Returns the folded result of index arithmetic on constants, zeros and ones, or None."""
        a, b = self.known, other.known
        if a is not None and b is not None and name in _FOLDS and (name not in ("div", "fmod") or a >= 0 < b):
            return self.constant(_FOLDS[name](a, b))
        if a is not None and name in ("add", "mul"):
            return other.basic(name, self)
        if (name, b) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1)):
            return self
        return self.constant(0) if (name, b) in (("mul", 0), ("fmod", 1)) else None

    def _float(self, name: str, *others: TlValue) -> TlValue:
        """Emits an exact float operation. Triton's negation subtracts from zero; its FP32 `/` and root approximate."""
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
        return self.derive(f"tl.{function}({', '.join(_bare_beside_one_block(self, *others))})", *others)

    def library(self, name: str, *others: TlValue) -> TlValue:
        first, *rest = (each.filled() for each in (self, *others))
        result = first.derive(f"libdevice.{name}({', '.join(map(str, (first, *rest)))})")
        if name == "hypot":  # whose last bit may be off, and take the greatest number to infinity
            for large, small in itertools.permutations((first.abs(), rest[0].abs())):
                result = (small < large * 2.0**-27).where(large, result)
        return result

    def where(self, then: TlValue, otherwise: TlValue) -> TlValue:
        return then.derive(f"tl.where({self}, {', '.join(_bare_beside_one_block(then, otherwise))})", self, otherwise)

    def convert(self, dtype: DataType) -> TlValue:
        if self.known is not None and self.dtype.is_int and dtype.is_int:
            return self.constant(self.known, dtype)
        return self if dtype is self.dtype else self.derive(f"{self}.to({type_of(dtype)})", dtype=dtype)

    def bitcast(self, dtype: DataType) -> TlValue:
        if type_of(dtype) == type_of(self.dtype):
            return TlValue(self.code, self.name, dtype, self.shape)
        if BOOL in (self.dtype, dtype):
            return self.convert(UINT8).bitcast(dtype) if self.dtype is BOOL else self.bitcast(UINT8).ne(0)
        return TlValue(self.code, f"{self}.to({type_of(dtype)}, bitcast=True)", dtype, self.shape)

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
        more = self.code.emit(unfinished(*state).any(), BOOL, None, "more")
        with self.code.suite(f"while {more}"):
            following = step(*(cell.get() for cell in cells))
            for cell, value in zip(cells, following, strict=True):
                cell.set(value.filled())
            self.code.do(unfinished(*following).any(), more.name)
        return [cell.get() for cell in cells]

    def ceil_div(self, other: int) -> TlValue:
        return self if other == 1 else (self + (other - 1)) / other


def _bare_beside_one_block(*values: TlValue) -> list[str]:
    """Returns the operands' texts, with bare literals if a block gives them a type. The interpreter needs it stated."""
    is_typed = not INTERPRETED and any(value.shape for value in values)
    return [value.bare if is_typed else value.name for value in values]
