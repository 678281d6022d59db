"""`Lanes` that compute at once, in NumPy, and hold their callers to the letter of the interface."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pypto.backends import maths
from pypto.backends.interpreter.formats import Array, numpy_dtype
from pypto.ir.dtype import BOOL, FP16, FP32, FP64, DataType
from pypto.ir.opcodes import ARITHMETIC, INTEGERS, NUMBERS, REALS


class Processor(NamedTuple):
    fuses: bool
    has_scale: bool
    converts_half: bool


AVX512 = Processor(fuses=True, has_scale=True, converts_half=True)
AVX2 = Processor(fuses=True, has_scale=False, converts_half=True)
SSE = Processor(fuses=False, has_scale=False, converts_half=False)


def _fused(a: Array, b: Array, c: Array) -> Array:
    """A wider type holds an FP32 product exactly, and more of an FP64 one where the machine has such a type."""
    wide = np.float64 if a.dtype == np.float32 else np.longdouble
    return (a.astype(wide) * b + c).astype(a.dtype)


def _scale(x: Array, n: Array) -> Array:
    assert np.array_equal(n, np.rint(n), equal_nan=True)
    return (x * np.exp2(n.astype(np.float64))).astype(x.dtype)


def _divide(a: Array, b: Array) -> Array:
    assert b.all(), "division by zero traps"
    assert not ((a == np.iinfo(a.dtype).min) & (b == -1)).any(), "overflow traps"
    return np.asarray((a - np.fmod(a, b)) // b)


def _shift(function: Callable[..., Array]) -> Callable[..., Array]:
    def checked(x: Array, count: Array) -> Array:
        assert ((count >= 0) & (count < 8 * x.itemsize)).all()
        return function(x, count)

    return checked


_Operations = dict[str, Callable[..., Any]]
_LOGIC: _Operations = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
_NUMBER: _Operations = {
    "neg": np.negative,
    "abs": np.abs,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "larger": lambda a, b: np.where(a > b, a, b),
    "smaller": lambda a, b: np.where(a < b, a, b),
}
_INTEGER: _Operations = {
    **_NUMBER,
    **_LOGIC,
    "div": _divide,
    "fmod": lambda a, b: a - _divide(a, b) * b,
    "shl": _shift(np.left_shift),
    "shr": _shift(np.right_shift),
}
_REAL: _Operations = {
    **_NUMBER,
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fmod")},
    "div": np.divide,
    "fma": lambda a, b, c: a * b + c,
}
_OPERATIONS = {BOOL: _LOGIC, **dict.fromkeys(INTEGERS, _INTEGER), **dict.fromkeys(REALS, _REAL)}
_LIBRARY: _Operations = {"erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc), "pow": np.float_power}


@dataclass(eq=False)
class NumpyLanes(maths.Lanes):
    values: Array
    dtype: DataType
    processor: Processor

    def __post_init__(self) -> None:
        assert self.values.dtype == numpy_dtype(self.dtype)

    def _like(self, values: Array, dtype: DataType | None = None) -> NumpyLanes:
        return NumpyLanes(values, dtype or self.dtype, self.processor)

    @property
    def converts_half(self) -> bool:
        return self.processor.converts_half

    @property
    def has_scale(self) -> bool:
        return self.processor.has_scale

    def constant(self, value: float, dtype: DataType | None = None) -> NumpyLanes:
        dtype = dtype or self.dtype
        assert dtype in REALS or (dtype in ARITHMETIC and isinstance(value, int))
        return self._like(np.broadcast_to(np.array(value, numpy_dtype(dtype)), self.values.shape), dtype)

    def basic(self, name: str, *others: NumpyLanes) -> NumpyLanes:
        assert all(other.dtype is self.dtype for other in others)
        if name == "fma" and self.processor.fuses:
            operation: Callable[..., Any] = _fused
        elif name == "scale" and self.has_scale:
            operation = _scale
        else:
            operation = _OPERATIONS[self.dtype][name]
        with np.errstate(all="ignore"):
            result = operation(self.values, *(other.values for other in others))
        return self._like(result, BOOL if result.dtype == np.bool_ else None)

    def library(self, name: str, *others: NumpyLanes) -> NumpyLanes:
        assert all(operand.dtype is FP64 for operand in (self, *others))
        with np.errstate(all="ignore"):
            return self._like((_LIBRARY.get(name) or getattr(np, name))(self.values, *(x.values for x in others)))

    def where(self, then: NumpyLanes, otherwise: NumpyLanes) -> NumpyLanes:
        assert self.dtype is BOOL and then.dtype is otherwise.dtype
        return then._like(np.where(self.values, then.values, otherwise.values))

    def convert(self, dtype: DataType) -> NumpyLanes:
        half = self.converts_half and {self.dtype, dtype} == {FP16, FP32}
        assert half or (self.dtype in ARITHMETIC and dtype in NUMBERS)
        with np.errstate(all="ignore"):
            result = self.values.astype(numpy_dtype(dtype))
            if self.dtype in REALS and dtype in INTEGERS:  # Out of range any result is allowed: give an awkward one.
                whole, (low, high) = np.trunc(self.values), dtype.int_range
                result[~((whole >= float(low)) & (whole < float(high + 1)))] = 0x55
        return self._like(result, dtype)

    def bitcast(self, dtype: DataType) -> NumpyLanes:
        assert dtype.bytes == self.dtype.bytes
        return self._like(self.values.view(numpy_dtype(dtype)), dtype)

    def rarely(self, then: Callable[[], NumpyLanes], otherwise: NumpyLanes) -> NumpyLanes:
        return self.where(then(), otherwise) if self.values.any() else otherwise

    def repeat(
        self,
        state: Sequence[NumpyLanes],
        unfinished: Callable[..., NumpyLanes],
        step: Callable[..., Sequence[NumpyLanes]],
    ) -> Sequence[NumpyLanes]:
        while unfinished(*state).values.any():
            state = step(*state)
        return state
