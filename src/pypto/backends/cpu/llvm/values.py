"""Scalars, vectors and pointers of a function under construction. Python's operators on them emit instructions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

import numpy as np

from pypto.backends.cpu.llvm.emitter import Emitter
from pypto.backends.maths.lanes import Lanes
from pypto.ir.dtype import BOOL, FP16, FP32, FP64, INT8, INT16, INT32, INT64, SIGNED_OF_SIZE, UINT8, DataType

_ELEMENTS = {FP32: "float", FP64: "double", BOOL: "i1"}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem"}
_FLOAT_INTRINSICS = {"abs": "fabs", **{x: x for x in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma")}}
_BY_SIGN = {"div": ("udiv", "sdiv"), "fmod": ("urem", "srem"), "shr": ("lshr", "ashr")}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def element_type(dtype: DataType) -> str:
    return _ELEMENTS.get(dtype) or f"i{8 * dtype.bytes}"


def vector_of(element: str, lanes: int | None) -> str:
    return element if lanes is None else f"<{lanes} x {element}>"


def constant(function: Emitter, value: float, dtype: DataType = INT64, lanes: int | None = None) -> Value:
    if dtype in (FP32, FP64):
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", np.float32(value) if dtype is FP32 else value).hex()
    else:
        text = str(int(bool(value)) if dtype is BOOL else SIGNED_OF_SIZE[dtype.bytes].wrap(int(value)))
    return Value(function, text if lanes is None else f"splat ({element_type(dtype)} {text})", dtype, lanes)


class Value(Lanes):
    """An LLVM value: a vector, or a scalar if `lanes` is None."""

    def __init__(self, function: Emitter, name: str, dtype: DataType, lanes: int | None = None) -> None:
        self.function, self.name, self.dtype, self.lanes = function, name, dtype, lanes
        self.type = vector_of(element_type(dtype), lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def named(self, name: str, dtype: DataType | None = None) -> Value:
        return Value(self.function, name, dtype or self.dtype, self.lanes)

    def _pure(self, instruction: str, dtype: DataType | None = None) -> Value:
        return self.named(self.function.pure(instruction), dtype)

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell the value's type."""
        element = f"f{self.dtype.bits}" if self.dtype in (FP32, FP64) else element_type(self.dtype)
        return element if self.lanes is None else f"v{self.lanes}{element}"

    def intrinsic(self, name: str, *others: Value) -> Value:
        return self.named(self.function.call(f"llvm.{name}", self, *others, returns=self.type, pure=True))

    @property
    def converts_half(self) -> bool:
        return self.function.processor.converts_half

    @property
    def has_scale(self) -> bool:
        return self.function.processor.has_avx512 and self.dtype is FP32

    def constant(self, value: float, dtype: DataType | None = None) -> Value:
        return constant(self.function, value, dtype or self.dtype, self.lanes)

    def basic(self, name: str, *others: Value) -> Value:
        if name in ("larger", "smaller"):
            return self.basic("gt" if name == "larger" else "lt", *others).where(self, *others)
        operands = ", ".join([str(self), *(other.name for other in others)])
        if self.dtype in (FP32, FP64):
            return self._float(name, operands, others)
        if name in _COMPARISONS:
            sign = "" if name in ("eq", "ne") else "s" if self.dtype.is_signed else "u"
            return self._pure(f"icmp {sign}{name} {operands}", BOOL)
        if name == "neg":
            return 0 - self
        if name == "not":
            return self ^ -1
        if name == "abs":
            return (self < 0).where(-self, self)
        return self._pure(f"{_BY_SIGN[name][self.dtype.is_signed] if name in _BY_SIGN else name} {operands}")

    def _float(self, name: str, operands: str, others: Sequence[Value]) -> Value:
        if name in _COMPARISONS:
            return self._pure(f"fcmp {'une' if name == 'ne' else 'o' + name} {operands}", BOOL)
        if name == "fma" and not self.function.processor.has_fma:
            return self * others[0] + others[1]
        if name == "scale":
            return self._scale(others[0])
        if name in _FLOAT_INTRINSICS:
            return self.intrinsic(f"{_FLOAT_INTRINSICS[name]}.{self.suffix}", *others)
        return self._pure(f"{'fneg' if name == 'neg' else _FLOAT_INSTRUCTIONS[name]} {operands}")

    def _scale(self, power: Value) -> Value:
        if self.lanes is None:
            return self.splat(4)._scale(power.splat(4)).lane(0)
        if self.lanes < 4:
            return self.resized(4)._scale(power.resized(4)).resized(self.lanes)
        if self.lanes > 16:
            return join([x._scale(n) for x, n in zip(self.pieces(16), power.pieces(16), strict=True)])
        f = self.function
        tail = [constant(f, -1, INT16), constant(f, 4, INT32)] if self.lanes == 16 else [constant(f, -1, INT8)]
        return self.intrinsic(f"x86.avx512.mask.scalef.ps.{32 * self.lanes}", power, self, *tail)

    def library(self, name: str, *others: Value) -> Value:
        if self.lanes is None:
            return self.named(self.function.call(name, self, *others, returns="double", pure=True))
        spilt = [Pointer.on_stack(self.function, 8 * self.lanes) for _ in (self, *others)]
        for place, value in zip(spilt, (self, *others), strict=True):
            place.store(value)
        offset, end = Cell(constant(self.function, 0)), 8 * self.lanes
        with self.function.repeat_while(lambda: offset.get() < end):
            first, *rest = ((place + offset.get()).load(FP64) for place in spilt)
            (spilt[0] + offset.get()).store(first.library(name, *rest))
            offset.set(offset.get() + 8)
        return spilt[0].load(FP64, self.lanes)

    def where(self, then: Value, otherwise: Value) -> Value:
        return then._pure(f"select {self}, {then}, {otherwise}")

    def convert(self, dtype: DataType) -> Value:
        target = vector_of(element_type(dtype), self.lanes)
        if FP16 in (self.dtype, dtype):
            half = vector_of("half", self.lanes)
            there, back = ("bitcast", "fpext") if self.dtype is FP16 else ("fptrunc", "bitcast")
            return self._pure(f"{back} {half} {self.function.pure(f'{there} {self} to {half}')} to {target}", dtype)
        if target == self.type:
            return self.named(self.name, dtype)
        if self.dtype.is_float and not dtype.is_float:
            # Out of range this is poison, which would spread to whatever selects it away.
            converted = self._pure(f"fpto{'s' if dtype.is_signed else 'u'}i {self} to {target}", dtype)
            return converted._pure(f"freeze {converted}")
        if dtype.is_float:
            resize = "fpext" if dtype is FP64 else "fptrunc"
            how = resize if self.dtype.is_float else "sitofp" if self.dtype.is_signed else "uitofp"
        else:
            how = "trunc" if dtype.bytes < self.dtype.bytes else "sext" if self.dtype.is_signed else "zext"
        return self._pure(f"{how} {self} to {target}", dtype)

    def bitcast(self, dtype: DataType) -> Value:
        """Returns the same bits as `dtype`. The number of lanes changes if the size does."""
        if BOOL in (self.dtype, dtype) and dtype is not self.dtype:
            return self.convert(UINT8).bitcast(dtype) if self.dtype is BOOL else self.bitcast(UINT8).ne(0)
        lanes = self.lanes and self.lanes * self.dtype.bytes // dtype.bytes
        target = vector_of(element_type(dtype), lanes)
        name = self.name if target == self.type else self.function.pure(f"bitcast {self} to {target}")
        return Value(self.function, name, dtype, lanes)

    def rarely(self, then: Callable[[], Value], otherwise: Value) -> Value:
        result = Cell(otherwise)
        with self.function.when(self.any()):
            result.set(self.where(then(), otherwise))
        return result.get()

    def repeat(
        self, state: Sequence[Value], unfinished: Callable[..., Value], step: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        cells = [Cell(value) for value in state]
        with self.function.repeat_while(lambda: unfinished(*(cell.get() for cell in cells)).any()):
            for cell, value in zip(cells, step(*(cell.get() for cell in cells)), strict=True):
                cell.set(value)
        return [cell.get() for cell in cells]

    def min(self, other: Value | int) -> Value:
        return self.apply("smaller", other)

    def max(self, other: Value | int) -> Value:
        return self.apply("larger", other)

    def ceil_div(self, other: Value | int) -> Value:
        return (self + other - 1) / other

    def choose(self, then: Value | int, otherwise: Value | int) -> Value:
        return self.where(int64(self.function, then), int64(self.function, otherwise))

    def opaque(self) -> Value:
        """Returns the mask, hidden from LLVM's optimiser on AVX-512. That avoids two faults of LLVM 22.

        It turns a truncating store of one known lane into a scalar store of the untruncated width. And it takes the
        bits of a mask straight from a vector's signs, by an instruction that cannot name the upper 16 registers.
        """
        if not self.function.processor.has_avx512 or not self.lanes:
            return self
        whole = self.shuffle([lane % self.lanes for lane in range(8)]) if self.lanes < 8 else self
        hidden = whole.named(self.function.pure(f'call {whole.type} asm "", "=k,0"({whole}) nounwind memory(none)'))
        return hidden.shuffle(range(self.lanes)) if self.lanes < 8 else hidden

    def bits(self) -> Value:
        """A vector of BOOL as an int64, with a bit for each lane."""
        packed = self.function.pure(f"bitcast {self.opaque()} to i{self.lanes}")
        name = packed if self.lanes == 64 else self.function.pure(f"zext i{self.lanes} {packed} to i64")
        return Value(self.function, name, INT64)

    def any(self) -> Value:
        if self.lanes is None:
            return self
        name = self.function.call(f"llvm.vector.reduce.or.{self.suffix}", self.opaque(), returns="i1", pure=True)
        return Value(self.function, name, BOOL)

    def splat(self, lanes: int | None) -> Value:
        if lanes == self.lanes:
            return self
        if not self.name.startswith("%"):
            return Value(self.function, f"splat ({self})", self.dtype, lanes)
        single = self.function.pure(f"insertelement {vector_of(self.type, 1)} poison, {self}, i32 0")
        return Value(self.function, single, self.dtype, 1).shuffle([0] * (lanes or 1))

    def lane(self, number: int) -> Value:
        return Value(self.function, self.function.pure(f"extractelement {self}, i32 {number}"), self.dtype)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Returns the lanes that `picks` numbers. Those of `other` are numbered after this vector's."""
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        text = f"shufflevector {self}, {other or f'{self.type} poison'}, <{len(picks)} x i32> <{mask}>"
        return Value(self.function, self.function.pure(text), self.dtype, len(picks))

    def resized(self, lanes: int) -> Value:
        return self.shuffle([number % (self.lanes or 1) for number in range(lanes)])

    def pieces(self, lanes: int) -> list[Value]:
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes or 1, lanes)]

    def folded(self, combine: Callable[[Value, Value], Value], lanes: int | None = None) -> Value:
        """Combines halves until `lanes` are left, or a scalar."""
        if self.lanes == lanes:
            return self
        assert self.lanes is not None
        return self.lane(0) if self.lanes == 1 else combine(*self.pieces(self.lanes // 2)).folded(combine, lanes)


def int64(function: Emitter, value: Value | int) -> Value:
    return value if isinstance(value, Value) else constant(function, value)


class Cell:
    """A mutable local. LLVM turns it into a register."""

    def __init__(self, initial: Value) -> None:
        self._function, self._like = initial.function, initial
        self._address = initial.function.in_prologue(f"alloca {initial.type}")
        self.set(initial)

    def get(self) -> Value:
        return self._like.named(self._function.emit(f"load {self._like.type}, ptr {self._address}"))

    def set(self, value: Value | int) -> None:
        self._function.do(f"store {self._like.lift(value)}, ptr {self._address}")


def join(pieces: Sequence[Value]) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    low, high = join(pieces[: len(pieces) // 2]), join(pieces[len(pieces) // 2 :])
    return low.shuffle(range(2 * (low.lanes or 1)), high)


def iota(function: Emitter, dtype: DataType, lanes: int) -> Value:
    return integers(function, dtype, range(lanes))


def integers(function: Emitter, dtype: DataType, values: Sequence[int]) -> Value:
    return Value(function, f"<{', '.join(str(constant(function, x, dtype)) for x in values)}>", dtype, len(values))


class Pointer:
    """An address, with arithmetic in bytes. Nothing is assumed of its alignment. A BOOL takes a byte in memory."""

    type = "ptr"

    def __init__(self, function: Emitter, name: str) -> None:
        self.function, self.name = function, name

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Value | int) -> Pointer:
        return self.at(offset, UINT8)

    def at(self, index: Value | int, dtype: DataType) -> Pointer:
        if isinstance(index, int) and index == 0:
            return self
        text = f"getelementptr i{8 * dtype.bytes}, {self}, {int64(self.function, index)}"
        return Pointer(self.function, self.function.pure(text))

    def only_if(self, condition: Value, otherwise: Pointer) -> Pointer:
        return Pointer(self.function, self.function.pure(f"select {condition}, {self}, {otherwise}"))

    def as_int(self) -> Value:
        return Value(self.function, self.function.pure(f"ptrtoint {self} to i64"), INT64)

    @classmethod
    def of(cls, address: Value) -> Pointer:
        return cls(address.function, address.function.pure(f"inttoptr {address} to ptr"))

    @classmethod
    def on_stack(cls, function: Emitter, size: int) -> Pointer:
        return cls(function, function.in_prologue(f"alloca [{size} x i8], align 64"))

    def load_pointer(self) -> Pointer:
        return Pointer(self.function, self.function.emit(f"load ptr, {self}"))

    def load(self, dtype: DataType, lanes: int | None = None) -> Value:
        stored = Value(self.function, "", UINT8 if dtype is BOOL else dtype, lanes)
        return stored.named(self.function.emit(f"load {stored.type}, {self}, align 1")).bitcast(dtype)

    def store(self, value: Value) -> None:
        self.function.do(f"store {value.bitcast(UINT8) if value.dtype is BOOL else value}, {self}, align 1")

    def atomic(self, operation: str, value: Value | int) -> Value:
        """An int64 read-modify-write, which gives the old value."""
        operand = int64(self.function, value)
        return operand.named(self.function.emit(f"atomicrmw {operation} {self}, {operand} acq_rel"))

    def prefetch(self, level: int = 1) -> None:
        arguments = (constant(self.function, number, INT32) for number in (0, 4 - level, 1))
        self.function.call("llvm.prefetch.p0", self, *arguments)
