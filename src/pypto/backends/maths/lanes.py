"""The basic operations that a compiled backend provides. All other scalar maths is written over them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

from pypto.ir.dtype import DataType

L = TypeVar("L", bound="Lanes")


def _binary(name: str) -> Callable[[L, L | float], L]:
    return lambda a, b: a.apply(name, b)


def _reflected(name: str) -> Callable[[L, float], L]:
    return lambda b, a: b.constant(a).basic(name, b)


class Lanes(ABC):
    """A vector of values of one dtype in generated code. Python operators on it emit code.

    FP32, FP64, the integers and BOOL have arithmetic. Every other dtype is a bit pattern (4-bit codes sit in the
    low half of a byte), good for `bitcast` and `where` only. A Python number takes the dtype of the other operand.
    """

    dtype: DataType

    @property
    @abstractmethod
    def converts_half(self) -> bool:
        """Whether `convert` also goes between FP32 and FP16."""

    @property
    @abstractmethod
    def has_scale(self) -> bool:
        """Whether the basic operation `scale` exists."""

    @abstractmethod
    def constant(self, value: float, dtype: DataType | None = None) -> Self:
        """`value` in as many lanes as `self` has, by default of its dtype."""

    @abstractmethod
    def basic(self, name: str, *others: Self) -> Self:
        """One machine operation on operands of this dtype.

        - Floats: `neg abs sqrt floor ceil trunc rint add sub mul div copysign`; `fmod`, exact but slow;
          `fma`, which on a processor without one rounds twice; `scale`, `x * 2**n` for a whole float `n`.
        - Integers: `neg abs add sub mul`; `div` and `fmod`, truncating, which may trap on a zero divisor or on
          overflow; `shl shr`, for counts below the width.
        - Integers and BOOL: `and or xor not`.
        - Numbers: `eq ne lt le gt ge`; `larger` (`a if a > b else b`) and `smaller` (`a if a < b else b`).
        """

    @abstractmethod
    def library(self, name: str, *others: Self) -> Self:
        """The C maths library's function `name` on each FP64 lane: accurate and slow."""

    @abstractmethod
    def where(self, then: Self, otherwise: Self) -> Self:
        """`then` in the lanes where this BOOL is true, else `otherwise`."""

    @abstractmethod
    def convert(self, dtype: DataType) -> Self:
        """C's conversion between dtypes with arithmetic, though never to BOOL.

        To a float it rounds to nearest even; between integers it keeps the low bits; from a float to an integer it
        truncates, and a value out of range gives any result.
        """

    @abstractmethod
    def bitcast(self, dtype: DataType) -> Self:
        """The same bits as another dtype of the same size in bytes."""

    @abstractmethod
    def rarely(self, then: Callable[[], Self], otherwise: Self) -> Self:
        """`self.where(then(), otherwise)`, skipping the code of `then` when no lane needs it."""

    @abstractmethod
    def repeat(
        self, state: Sequence[Self], unfinished: Callable[..., Self], step: Callable[..., Sequence[Self]]
    ) -> Sequence[Self]:
        """`state = step(*state)` on all lanes, for as long as any lane of `unfinished(*state)` is true."""

    def lift(self, value: Self | float) -> Self:
        return self.constant(value) if isinstance(value, int | float) else value

    def apply(self, name: str, *others: Self | float) -> Self:
        return self.basic(name, *map(self.lift, others))

    def fma(self, factor: Self | float, addend: Self | float) -> Self:
        return self.apply("fma", factor, addend)

    def abs(self) -> Self:
        return self.basic("abs")

    def copysign(self, sign: Self) -> Self:
        return self.basic("copysign", sign)

    def at_least(self, bound: float) -> Self:
        """The greater of `self` and `bound`. NaN stays NaN."""
        return self.constant(bound).basic("larger", self)

    def at_most(self, bound: float) -> Self:
        """The lesser of `self` and `bound`. NaN stays NaN."""
        return self.constant(bound).basic("smaller", self)

    def clamp(self, low: float, high: float) -> Self:
        return self.at_least(low).at_most(high)

    def replace(self, condition: Self, value: Self | float) -> Self:
        """`self`, with `value` in the lanes where `condition` is true."""
        return condition.where(self.lift(value), self)

    def to(self, dtype: DataType) -> Self:
        """`convert`, if the dtype differs."""
        return self if dtype is self.dtype else self.convert(dtype)

    def view(self, dtype: DataType) -> Self:
        """`bitcast`, if the dtype differs."""
        return self if dtype is self.dtype else self.bitcast(dtype)

    def polynomial(self, *coefficients: float) -> Self:
        """The polynomial in `self` with these coefficients, the constant term first."""
        total = self.constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.fma(self, coefficient)
        return total

    def __or__(self, other: Self | float) -> Self:  # spelt out, or mypy takes `Lanes.__or__` for a union of types
        return self.apply("or", other)

    def __neg__(self) -> Self:
        return self.basic("neg")

    def __invert__(self) -> Self:
        return self.basic("not")

    __add__ = _binary("add")
    __sub__ = _binary("sub")
    __mul__ = _binary("mul")
    __truediv__ = _binary("div")
    __mod__ = _binary("fmod")
    __and__ = _binary("and")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("shr")
    eq = _binary("eq")
    ne = _binary("ne")
    __lt__ = _binary("lt")
    __le__ = _binary("le")
    __gt__ = _binary("gt")
    __ge__ = _binary("ge")
    __radd__ = _reflected("add")
    __rsub__ = _reflected("sub")
    __rmul__ = _reflected("mul")
    __rtruediv__ = _reflected("div")
