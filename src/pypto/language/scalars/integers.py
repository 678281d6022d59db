"""`SymbolicScalar`, the run-time integer as programs see it: Python's protocol and PyPTO's methods, on an `Integer`."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pypto.error import NotStaticError, not_static, noted, type_error
from pypto.ir import expr as ex
from pypto.ir.dtype import BOOL, FP32, INT64, DataType
from pypto.ir.expr import ONE, Expr, Var
from pypto.ir.extents import DynamicExtent
from pypto.ir.nodes import Tile
from pypto.language import argument_errors, recording, tiles
from pypto.language.enums import SatStatus
from pypto.language.scalars import ambiguity, arithmetic, floats, overflow, python_operators, symbols
from pypto.language.scalars.arithmetic import Integer
from pypto.language.scalars.kinds import CANNOT_HASH, CANNOT_TEST, NumberProxy, RunTimeNumber
from pypto.language.scalars.quotients import Evaluated, Real

_MAX_SPELT = 200  # operations. A longer expression prints in its simplified form

Method: TypeAlias = Callable[["SymbolicScalar", Any], Any]


class Spelling(NamedTuple):
    """An expression as the program wrote it, which is how it prints."""

    template: str
    operands: tuple[SymbolicScalar, ...]
    size: int


def _operator(
    symbol: str, compute: Callable[..., Integer], how: Any, on_floats: Any = None, needs_kernel: bool = False
) -> tuple[Method, Method]:
    """Returns an operator's method and its reflected one, which call `compute(how, a, b)`.

    In a kernel, a scalar meets a float as an int would, through `on_floats`.
    """
    template, on_integers = f"({{}}{symbol}{{}})", functools.partial(compute, how)

    def method(self: SymbolicScalar, other: Any, order: int = 1) -> Any:
        if on_floats and isinstance(other, float | np.floating) and recording.active():
            return on_floats(*(self._beside_floats(), other)[::order])
        if not is_scalar(other) or (needs_kernel and not recording.active()):
            return NotImplemented
        is_divisor = compute is arithmetic.divide and order == 1 and not isinstance(other, SymbolicScalar)
        if is_divisor and not floats.holds(other, bool):
            raise ValueError(python_operators.BY_ZERO)
        result = _computed(template, on_integers, *(self, other)[::order])
        result.like_result_of(self, other, is_test=compute is arithmetic.compare)
        return _decided(result) if compute is arithmetic.compare else result

    return method, lambda self, other: method(self, other, order=-1)


def _decided(comparison: SymbolicScalar) -> Any:
    """Returns a comparison of the arguments' sizes as a bool, if the kernel computes on whole axes."""
    recorder, integer = recording.active(), comparison.integer
    if not (recorder and recorder.sizes.has_whole_axes) or integer.is_concrete or integer.is_ambiguous:
        return comparison
    answer = recorder.decide(symbols.bound(integer.ascend))
    return comparison if answer is None else answer


def _extension(symbol: str, compute: Callable[[Expr, Expr], Expr]) -> tuple[Method, Method]:
    """Returns the methods of an operator that Ascend PyPTO lacks."""
    return _operator(symbol, functools.partial(arithmetic.extension, symbol), compute, needs_kernel=True)


class SymbolicScalar(RunTimeNumber):
    """A signed 64-bit integer that may be known only at run time.

    Its value is Ascend PyPTO's: `/`, `//` and `%` truncate, and `&`, `|` and `~` are logical. A kernel that depends on
    one that Python would give otherwise is refused, except that `/` gives Python's float wherever a float can stand.
    """

    loop_ends: tuple[Expr, Expr, int] | None = None  # of a loop's index: is it the first, the last; the loop's depth
    last_use = 0  # by the recorder's clock
    _label: str | None = None
    _made_by: recording.EagerEvaluator | None = None  # which still has its value after that eager call
    _spelling: Spelling | None = None

    def __init__(self, name: str | SymInt = 0, value: int | None = None) -> None:
        self._label = name if isinstance(name, str) else None
        given = name if value is None else value
        if isinstance(given, SymbolicScalar):
            self._integer: Integer = given.integer
            self.loop_ends, self._spelling, self._made_by = given.loop_ends, given._spelling, given._made_by
        else:
            expr = symbols.named(given).expr if isinstance(given, str) else ex.as_expr(operator.index(given))
            self._integer = Integer.of(expr)

    @classmethod
    def holding(cls, integer: Integer, spelling: Spelling | None = None) -> SymbolicScalar:
        scalar = cls.__new__(cls)
        scalar._integer, scalar._spelling, scalar._made_by = integer, spelling, recording.evaluator()
        return scalar

    @classmethod
    def of(cls, expr: Expr, concrete: bool = True, name: str | None = None) -> SymbolicScalar:
        spelling = Spelling(name.replace("{", "{{").replace("}", "}}"), (), 0) if name else None
        return cls.holding(Integer.of(expr, concrete), spelling)

    @property
    def integer(self) -> Integer:
        """The value. Reading it counts as a use."""
        if recorder := recording.active():
            self.last_use = recorder.clock.tick()
        return self._integer

    @property
    def expr(self) -> Expr:
        """Ascend's value, unchecked."""
        return self.integer.ascend

    @property
    def is_quotient(self) -> bool:
        """Whether a `/` has made it a float in Python."""
        return self._integer.real is not None

    def _dtype_from(self, dtypes: list[DataType]) -> DataType:
        if self.is_quotient:
            return FP32
        widest = sorted(dtypes, key=lambda each: (each is not BOOL, each.bits, each.is_signed))[-1]
        return INT64 if widest is BOOL and self._integer.ascend.high > 1 else widest

    # Uses

    def as_number(self) -> Any:
        """Returns what the scalar is in Python: the float if it is a quotient, and otherwise itself."""
        return _as_number(self.integer.as_float()) if self.is_quotient else self

    def as_fill_value(self) -> Any:
        """Returns what fills a tensor of floats. Ascend takes a quotient there too."""
        if (real := self.integer.real) is None or (truncates := real.is_used_as_integer()) == ONE:
            return self
        return _as_number(Real("select", [truncates, self.expr, real]).value())

    def tile(self) -> Tile:
        return tiles.position(self.integer.as_element(), (1,))

    def _beside_floats(self) -> Any:
        if self.is_concrete() and not self.is_quotient:  # Ascend PyPTO turns a named one into an int
            return int(self)
        recording.note_extension("scalar_with_float")
        return self.as_number() if self.is_quotient else floats.SymbolicFloat.of(self).like_result_of(self)

    def in_python(self) -> Any:
        """Returns Python's value, unchecked."""
        python = self._integer.python
        return _as_number(python.value() if isinstance(python, Real) else python)

    def at_run_time(self) -> SymbolicScalar:
        """Returns a new object for the same value, which does not count as known while compiling."""
        copy = SymbolicScalar(self)
        copy._integer = self._integer._replace(is_concrete=False)
        return copy

    # Python's protocol

    __add__, __radd__ = _operator("+", arithmetic.apply_checked, "add", operator.add)
    __sub__, __rsub__ = _operator("-", arithmetic.apply_checked, "sub", operator.sub)
    __mul__, __rmul__ = _operator("*", arithmetic.apply_checked, "mul", operator.mul)
    __truediv__, __rtruediv__ = _operator("/", arithmetic.divide, "div", operator.truediv)
    __floordiv__, __rfloordiv__ = _operator("/", arithmetic.divide, "floor_div", operator.floordiv)
    __mod__, __rmod__ = _operator("%", arithmetic.divide, "remainder", operator.mod)
    __eq__ = _operator("==", arithmetic.compare, "eq", operator.eq)[0]
    __ne__ = _operator("!=", arithmetic.compare, "ne", operator.ne)[0]
    __lt__ = _operator("<", arithmetic.compare, "lt", operator.lt)[0]
    __le__ = _operator("<=", arithmetic.compare, "le", operator.le)[0]
    __gt__ = _operator(">", arithmetic.compare, "gt", operator.gt)[0]
    __ge__ = _operator(">=", arithmetic.compare, "ge", operator.ge)[0]
    __and__, __rand__ = _operator("&", arithmetic.logical, "&")
    __or__, __ror__ = _operator("|", arithmetic.logical, "|")
    __xor__, __rxor__ = _extension("^", python_operators.exclusive_or)
    __lshift__, __rlshift__ = _extension("<<", python_operators.shift_left)
    __rshift__, __rrshift__ = _extension(">>", python_operators.shift_right)
    _power, _reflected_power = _extension("**", python_operators.power)

    def __divmod__(self, other: Any) -> Any:
        return _divmod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _divmod(other, self)

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        if not recording.active():
            return NotImplemented
        if modulus is not None:
            return self**exponent % modulus
        if self.is_concrete() or self.is_quotient:
            return self._beside_floats() ** exponent
        if isinstance(exponent, int) and exponent >= 0:
            recording.note_extension("scalar_operator", "**")
            return _computed(f"({{}}**{exponent})", lambda base: arithmetic.power(base, int(exponent)), self)
        is_float = isinstance(exponent, int | float | np.floating) or is_quotient(exponent)
        return self._beside_floats() ** exponent if is_float else self._power(exponent)

    def __rpow__(self, base: Any) -> Any:
        if not (recording.active() and floats.is_real(base)):
            return NotImplemented
        is_float = isinstance(base, float | np.floating) or self.is_quotient or self.is_concrete()
        return base ** self._beside_floats() if is_float else self._reflected_power(base)

    def __neg__(self) -> SymbolicScalar:
        return _applied("(0-{})", "neg", self).like_result_of(self)

    def __abs__(self) -> SymbolicScalar:
        recording.note_extension("scalar_abs")
        return _applied("abs({})", "abs", self).like_result_of(self)

    def __invert__(self) -> SymbolicScalar:
        return _computed("(~{})", functools.partial(arithmetic.invert, is_index=bool(self.loop_ends)), self)

    def _rounded(self, rounding: Callable[[Any], Any], in_integers: Callable[[Expr, Expr], Expr]) -> Any:
        if (real := self.integer.real) is None:
            return self
        if not real.fraction or self.is_concrete():
            return rounding(self.as_number())
        recording.note_extension("rounded_quotient", rounding.__name__)
        return SymbolicScalar.holding(arithmetic.rounded(real.fraction, in_integers))

    def __floor__(self) -> Any:
        return self._rounded(math.floor, python_operators.floor_quotient)

    def __ceil__(self) -> Any:
        return self._rounded(math.ceil, python_operators.ceiling_quotient)

    def __trunc__(self) -> Any:
        return self._rounded(math.trunc, operator.floordiv)

    def __round__(self, digits: int | None = None) -> Any:
        if not self.is_concrete():
            recording.note_extension("rounded_quotient", "round")
        if self.is_quotient or self.is_concrete():
            return round(self.as_number() if self.is_quotient else int(self), digits)
        if digits is not None and digits < 0:
            not_static("a run-time integer cannot be rounded to tens. Write `round(n / 10) * 10`")
        return self

    def __index__(self) -> int:
        if not (expr := self.expr).is_const:
            if evaluator := self._evaluator:
                evaluator.has_branched = True
                return evaluator.scalar(self._integer.as_integer().agreed("a scalar"))
            cause = f"`{self}` is known only at run time, and an int is needed here while compiling"
            raise noted(NotStaticError(f"{cause}. {argument_errors.SCALAR_REMEDY}", expr.vars))
        return self._integer.as_integer().agreed("a scalar").const

    def __int__(self) -> int:
        return operator.index(math.trunc(self))

    def __float__(self) -> float:
        return float(self.as_number() if self.is_quotient else operator.index(self))

    def __bool__(self) -> bool:
        if self._evaluator:
            return bool(operator.index(self != 0))
        if not (test := self != 0).expr.is_const or not self.expr.is_const:
            raise noted(NotStaticError(f"`{self}` is known only at run time, {CANNOT_TEST}", self.expr.vars))
        return bool(operator.index(test))

    def __hash__(self) -> int:
        if not (integer := self._integer).is_run_time:
            return hash(integer.real.value() if integer.real else integer.ascend.const)
        return type_error(f"`{self}` is {CANNOT_HASH}") if recording.active() else object.__hash__(self)

    @property
    def _evaluator(self) -> recording.EagerEvaluator | None:
        return recording.evaluator() if recording.active() else self._made_by

    def _evaluated(self) -> float | None:
        """Returns the number, in eager mode."""
        if not (evaluator := self._evaluator) or not self._integer.is_run_time:
            return None
        if not evaluator.knows(expr := symbols.bound(self._integer.ascend)):
            return None
        if self.is_quotient:  # whose float is still to be recorded
            return float(self) if recording.active() else None
        return evaluator.scalar(expr)

    def __repr__(self) -> str:
        if (number := self._evaluated()) is not None:
            return repr(number)
        if self._spelling and not (self._label or self.is_concrete()):
            return self._spelling.template.format(*map(repr, self._spelling.operands))
        return self._label or repr(self._integer.ascend)

    def __format__(self, spec: str) -> str:
        if (number := self._evaluated()) is not None:
            return format(number, spec)
        return format(self.concrete(), spec) if self.is_immediate() else str(self)

    # PyPTO's methods

    def item(self) -> SymbolicScalar:
        return SymbolicScalar(self) if self.dtype_in_torch else self

    def min(self, other: SymInt) -> SymbolicScalar:
        return min(self, other)

    def max(self, other: SymInt) -> SymbolicScalar:
        return max(self, other)

    def is_concrete(self) -> bool:
        return self._integer.is_concrete

    def concrete(self) -> int:
        if not self.is_concrete():
            raise RuntimeError(f"`{self}` is known only at run time")
        return self._integer.ascend.const

    def is_immediate(self) -> bool:
        return self.is_concrete() and not self._label

    def is_symbol(self) -> bool:
        return bool(self._label or self.loop_ends) or isinstance(self._integer.ascend.atom, Var)

    def is_expression(self) -> bool:
        return not (self.is_immediate() or self.is_symbol())

    def simplify(self) -> SymbolicScalar:
        return SymbolicScalar.holding(self.integer._replace(is_concrete=not self._integer.is_run_time))

    def as_variable(self) -> None:
        """A hint to Ascend's compiler."""

    @staticmethod
    def tenary(cond: SymInt, true_value: SymInt, false_value: SymInt) -> SymbolicScalar:
        """`true_value` if `cond` is not 0, else `false_value`."""
        test = cond != 0 if is_quotient(cond) else cond
        return _applied("select({},{},{})", "select", test, true_value, false_value)

    @staticmethod
    def check(conds: Iterable[SymInt]) -> SatStatus:
        """Whether the conditions can all hold, where their ranges settle it."""
        verdict = ex.minimum(1, *(ex.truth(SymbolicScalar(cond).expr) for cond in conds))
        return SatStatus.UNKNOWN if not verdict.is_const else SatStatus.SAT if verdict.const else SatStatus.UNSAT


SymInt: TypeAlias = int | SymbolicScalar | DynamicExtent


def is_scalar(value: object) -> bool:
    return isinstance(value, SymbolicScalar | DynamicExtent | numbers.Integral)


def is_symbolic(value: object) -> bool:
    return isinstance(value, DynamicExtent) or (isinstance(value, SymbolicScalar) and not value.is_concrete())


def is_quotient(value: object) -> bool:
    return isinstance(value, SymbolicScalar) and value.is_quotient


def is_ambiguous(value: object) -> bool:
    return isinstance(value, SymbolicScalar) and value.integer.is_ambiguous


def are_same(a: SymInt, b: SymInt) -> bool:
    """Whether two scalars have one value, by Ascend's rules and by Python's."""
    x, y = SymbolicScalar(a).integer, SymbolicScalar(b).integer
    return (x.ascend, ambiguity.in_python(x.form), x.real) == (y.ascend, ambiguity.in_python(y.form), y.real)


def from_expr(expr: Expr) -> SymInt:
    return expr.const if expr.is_const else SymbolicScalar.of(expr)


def for_users(value: Any) -> Any:
    """Returns a tile's dynamic extent as the scalar that programs see, and any other value as it is."""
    return SymbolicScalar.of(value.expr) if isinstance(value, DynamicExtent) else value


def _as_number(value: Evaluated) -> Any:
    if isinstance(value, Tile):
        return floats.SymbolicFloat(value)
    return from_expr(value) if isinstance(value, Expr) else value


def _computed(template: str, compute: Callable[..., Integer], *values: Any) -> SymbolicScalar:
    """Returns `compute` of the values' integers, as a scalar that prints as `template` of them."""
    if not all(map(is_scalar, values)):
        type_error(f"expected ints or SymbolicScalars, got {values}. For tensors use pypto.minimum or pypto.maximum")
    if any(map(is_symbolic, values)):
        values = tuple(each.as_operand() if isinstance(each, NumberProxy) else for_users(each) for each in values)
    operands = tuple(x if isinstance(x, SymbolicScalar) else SymbolicScalar(overflow.in_64_bits(x)) for x in values)
    result = compute(*(each.integer for each in operands))
    size = 1 + sum(each._spelling.size for each in operands if each._spelling)
    is_spelt = size <= _MAX_SPELT and not result.is_concrete
    scalar = SymbolicScalar.holding(result, Spelling(template, operands, size) if is_spelt else None)
    scalar._made_by = scalar._made_by or operands[0]._made_by or operands[-1]._made_by
    return scalar


def _applied(template: str, opcode: str, *values: Any) -> SymbolicScalar:
    return _computed(template, functools.partial(arithmetic.apply, opcode), *values)


def _divmod(a: Any, b: Any) -> Any:
    if not (recording.active() and floats.is_number(a) and floats.is_number(b)):
        return NotImplemented
    if any(is_quotient(each) or not is_scalar(each) for each in (a, b)):
        return divmod(floats.SymbolicFloat.of(a), b)
    parts = {"({}/{})": python_operators.checked_floor_quotient, "({}%{})": python_operators.floor_remainder}
    return tuple(_computed(x, functools.partial(arithmetic.extension, "divmod", y), a, b) for x, y in parts.items())


def _extreme(opcode: str, a: Any, b: Any) -> Any:
    if recording.active() and not (is_scalar(a) and is_scalar(b)) and all(map(floats.is_number, (a, b))):
        return floats.extreme(opcode, *(x._beside_floats() if isinstance(x, SymbolicScalar) else x for x in (a, b)))
    return _applied(opcode + "({},{})", opcode, a, b).like_result_of(a, b)


def min(a: SymInt, b: SymInt) -> SymbolicScalar:
    """The smaller of two scalars. In a kernel either may be a float, and then so is the result."""
    return _extreme("min", a, b)  # type: ignore[no-any-return]


def max(a: SymInt, b: SymInt) -> SymbolicScalar:
    """The larger of two scalars. In a kernel either may be a float, and then so is the result."""
    return _extreme("max", a, b)  # type: ignore[no-any-return]


def ceildiv(a: SymInt, b: SymInt) -> SymInt:
    """`(a + b - 1) // b`. On a SymbolicScalar that truncates, as in Ascend PyPTO."""
    if not (isinstance(a, SymbolicScalar) or isinstance(b, SymbolicScalar)):
        return (a + b - 1) // b
    return _computed("({}/{})", arithmetic.truncated_quotient, a + b - 1, b)
