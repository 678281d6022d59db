"""Run-time integers. `ambiguity.py` and `quotients.py` follow them where Ascend PyPTO and Python part."""

from __future__ import annotations

import bisect
import builtins
import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pypto.error import NotStaticError, not_static, noted, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir.expr import ONE, Expr, Var
from pypto.ir.nodes import Tile
from pypto.language import argument_errors, checks, recording, tiles
from pypto.language.enums import SatStatus
from pypto.language.scalars import ambiguity, bits, floats, overflow, symbols
from pypto.language.scalars.ambiguity import Cause, form_of, in_python
from pypto.language.scalars.kinds import NumberProxy, RunTimeNumber
from pypto.language.scalars.quotients import DIVISIONS, Quotient, Real, rounds_up
from pypto.language.scalars.symbols import bound

_MAX_SPELT = 200  # operations. A longer expression prints in its simplified form
_LIMIT = ex.as_expr(1 << 53)  # a float holds every integer up to this

CANNOT_TEST = (
    "so Python cannot test it. Branch on it with `if` or `while` in a jit kernel whose source is available, or with "
    "`if pypto.cond(...)`"
)
CANNOT_HASH = "known only at run time, so it cannot be kept in a set or be a dictionary's key. Index a tensor with it"


class Spelling(NamedTuple):
    """An expression as the program wrote it, which is how it prints."""

    template: str
    operands: tuple[SymbolicScalar, ...]
    size: int


class Readings(NamedTuple):
    """A scalar's value by Ascend's rules, and with Python's `//`, `%`, `&`, `|` and `~`."""

    ascend: Expr
    python: Expr


def _operator(
    on_integers: Callable[[SymbolicScalar, SymbolicScalar], SymbolicScalar],
    on_floats: Callable[[Any, Any], Any] | None = None,
    is_reflected: bool = False,
) -> Callable[[SymbolicScalar, SymInt], SymbolicScalar]:
    """A binary operator's method. In a kernel, a scalar meets a float as an int would."""

    def method(self: SymbolicScalar, other: Any) -> Any:
        order = -1 if is_reflected else 1
        if on_floats and isinstance(other, float | np.floating) and recording.active():
            return on_floats(*(self._beside_floats(), other)[::order])
        if not is_scalar(other):
            return NotImplemented
        is_divisor = on_floats in DIVISIONS and not is_reflected and not isinstance(other, SymbolicScalar)
        if is_divisor and not floats.holds(other, bool):
            raise ValueError(BY_ZERO)
        return on_integers(*as_scalars(self, other)[::order])

    return method


BY_ZERO = "a run-time integer is divided by zero. Test the divisor first, or divide by `max(n, 1)`"


def _arithmetic(template: str, function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def compute(a: SymbolicScalar, b: SymbolicScalar) -> SymbolicScalar:
        if not (a._real or b._real):
            overflow.require_fit(function, a._expr, b._expr)
        return _combine(template, function, function, a, b)

    return _operator(compute, function, is_reflected)


def _comparison(template: str, compute: Callable[[Expr, Expr], Expr], function: Callable[[Any, Any], Any]) -> Any:
    def compare(a: SymbolicScalar, b: SymbolicScalar) -> SymbolicScalar:
        result = _combine(template, compute, function, a, b)
        real, result._real = result._real, None
        if real is None or not recording.active():
            return result
        truncates = real.is_used_as_integer(so_far=a._concrete and b._concrete)
        if truncates == ONE:
            return result
        python = ex.select(truncates, in_python(result._form), SymbolicScalar(real.value()).expr)
        # `n / 4 > 1` is Python's question. `i < n / 4` and `n / 4 * 4 == n` may as well be Ascend's.
        is_plain = any(x._real and x._real.is_division and y._concrete and not y._real for x, y in ((a, b), (b, a)))
        if is_plain and function not in (operator.eq, operator.ne):
            result._expr = ex.select(truncates, result._expr, python)
        result._form = form_of(result._expr, python, real.cause)
        result._concrete &= a._concrete and b._concrete
        return result

    return _operator(compare, function)


def _division(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def divide(a: SymbolicScalar, b: SymbolicScalar) -> SymbolicScalar:
        _require_divisor(b)
        if function is operator.mod:
            result = _combine("({}%{})", operator.mod, DIVISIONS[function], a, b)
            result = result._differing("%", ambiguity.floor_remainder, a, b)
        else:
            result = _combine("({}/{})", operator.floordiv, DIVISIONS[function], a, b)
            result = _true_quotient(result, a, b) if function is operator.truediv else _floored(result, a, b)
        if b._real and result._real:
            result._real.divisors.add(b._expr)
        return result

    return _operator(divide, function, is_reflected)


def _require_divisor(b: SymbolicScalar) -> None:
    if b._concrete and not (b._real.value() if b._real else b._expr.const):
        raise ValueError(BY_ZERO)
    if recording.active():
        is_nonzero = SymbolicScalar(b._real.value() != 0).expr if b._real else b._expr
        checks.require(bound(is_nonzero), ZeroDivisionError, BY_ZERO)


def _true_quotient(result: SymbolicScalar, a: SymbolicScalar, b: SymbolicScalar) -> SymbolicScalar:
    if recording.active() or not result._concrete:
        quotient = Quotient(result._expr, Cause.here("/"))
        result._real = Real(DIVISIONS[operator.truediv], (a._for_python(), b._for_python()), quotient)
        result._fraction = None if a._real or b._real else (in_python(a._form, False), in_python(b._form, False))
        if recording.active() and not a._concrete and rounds_up(a._expr, b._expr):
            result._real.note_truncation()
    return result


def _floored(result: SymbolicScalar, a: SymbolicScalar, b: SymbolicScalar) -> SymbolicScalar:
    """`result`, which is `a // b`, with Python's value beside it."""
    dividend, divisor = in_python(a._form), in_python(b._form)
    as_position = None
    if a._is_last_position():
        # On Ascend the last block of an empty sequence is block 0, and programs are written for that.
        is_empty = ONE if dividend.low >= -1 and divisor.low >= 0 else ex.is_zero(dividend + 1)
        as_position = ex.select(is_empty, dividend // divisor, ambiguity.floor_quotient(dividend, divisor))
    most = ex.HIGHEST if a.is_ambiguous or b.is_ambiguous else 0
    return result._differing("//", ambiguity.floor_quotient, a, b, as_position=as_position, most=most)


def _logical(symbol: str, combine: Callable[..., Expr], is_reflected: bool = False) -> Any:
    def compute(a: Expr, b: Expr) -> Expr:
        return combine(ex.truth(a), ex.truth(b))

    def apply(a: SymbolicScalar, b: SymbolicScalar) -> SymbolicScalar:
        a, b = a.as_integer(), b.as_integer()
        bitwise = functools.partial(ambiguity.bitwise, symbol, compute)
        return _combine(f"({{}}{symbol}{{}})", compute, None, a, b)._differing(symbol, bitwise, a, b)

    return _operator(apply, None, is_reflected)


class SymbolicScalar(RunTimeNumber):
    """A signed 64-bit integer that may be known only at run time.

    Its value is Ascend PyPTO's: `/`, `//` and `%` truncate, and `&`, `|` and `~` are logical. A kernel that depends on
    one that Python would give otherwise is refused, except that `/` gives Python's float wherever a float can stand.
    """

    def __init__(self, name: str | SymInt = 0, value: int | None = None) -> None:
        self._label = name if isinstance(name, str) else None
        self.loop_ends: tuple[Expr, Expr] | None = None  # of a loop index: whether it is the first, and the last
        self.last_use = 0
        self._real: Real | None = None  # Python's value, if that is a float
        self._fraction: tuple[Expr, Expr] | None = None  # the operands, if it is just one `/`
        self._spelling: Spelling | None = None
        given = name if value is None else value
        if isinstance(given, SymbolicScalar):
            self._expr: Expr = given.expr
            self._concrete: bool = given._concrete
            self.loop_ends, self._spelling = given.loop_ends, given._spelling
            self._real, self._fraction = given._real, given._fraction
        elif isinstance(given, str):
            self._expr, self._concrete = symbols.named(given).expr, False
        else:
            self._expr, self._concrete = ex.as_expr(operator.index(given)), True
        self._form: Expr = given._form if isinstance(given, SymbolicScalar) else self._expr

    @classmethod
    def of(cls, expr: Expr, concrete: bool = True, name: str | None = None) -> SymbolicScalar:
        scalar = cls()
        scalar._spelling = Spelling(name.replace("{", "{{").replace("}", "}}"), (), 0) if name else None
        scalar._expr, scalar._form, scalar._concrete = expr, expr, concrete and expr.is_const
        return scalar

    @property
    def expr(self) -> Expr:
        if recorder := recording.active():
            self.last_use = recorder.clock.tick()
        return self._expr

    __add__, __radd__ = _arithmetic("({}+{})", operator.add), _arithmetic("({}+{})", operator.add, True)
    __sub__, __rsub__ = _arithmetic("({}-{})", operator.sub), _arithmetic("({}-{})", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("({}*{})", operator.mul), _arithmetic("({}*{})", operator.mul, True)
    __truediv__, __rtruediv__ = _division(operator.truediv), _division(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _division(operator.floordiv), _division(operator.floordiv, True)
    __mod__, __rmod__ = _division(operator.mod), _division(operator.mod, True)
    __eq__ = _comparison("({}=={})", lambda a, b: ex.is_zero(a - b), operator.eq)
    __ne__ = _comparison("({}!={})", lambda a, b: ex.truth(a - b), operator.ne)
    __lt__ = _comparison("({}<{})", lambda a, b: 1 - ex.at_most(b, a), operator.lt)
    __le__ = _comparison("({}<={})", ex.at_most, operator.le)
    __gt__ = _comparison("({}>{})", lambda a, b: 1 - ex.at_most(a, b), operator.gt)
    __ge__ = _comparison("({}>={})", lambda a, b: ex.at_most(b, a), operator.ge)
    __and__ = __rand__ = _logical("&", ex.minimum)
    __or__ = __ror__ = _logical("|", ex.maximum)
    __xor__ = __rxor__ = bits.method("^", bits.exclusive_or)
    __lshift__, __rlshift__ = bits.method("<<", bits.shift_left), bits.method("<<", bits.shift_left, True)
    __rshift__, __rrshift__ = bits.method(">>", bits.shift_right), bits.method(">>", bits.shift_right, True)

    def __divmod__(self, other: Any) -> Any:
        return _divmod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _divmod(other, self)

    def __hash__(self) -> int:
        if not floats.is_run_time(self):
            return hash(self._real.value() if self._real else self._expr.const)
        return type_error(f"`{self}` is {CANNOT_HASH}") if recording.active() else object.__hash__(self)

    @property
    def form(self) -> Expr:
        """Its expression, with an `Ambiguity` for each result that Python may give otherwise."""
        return self._form

    def agreed(self, what: str, as_position: bool = True) -> Expr:
        return ambiguity.agreed([self.expr], [self._form], what, as_position=as_position)[0]

    def readings(self, is_checked: bool) -> Readings:
        """What a phi keeps. One that cannot keep `python` has it checked now."""
        ascend = self.agreed("a value that a loop carries") if is_checked else bound(self.expr)
        return Readings(ascend, bound(in_python(self._form)))

    def in_python(self) -> Any:
        """Python's value, unchecked."""
        return self._real.value() if self._real else self._for_python()

    @classmethod
    def merged(cls, readings: Readings, real: Any, sources: Sequence[SymbolicScalar]) -> SymbolicScalar:
        """What a phi gives, whose value may be any of `sources`. `real` is Python's float, if it is a quotient."""
        scalar = cls.of(readings.ascend, concrete=False)
        if found := ambiguity.ambiguities(*(each._form for each in sources)):
            scalar._form = form_of(readings.ascend, readings.python, found[0].cause)
        if real is not None:
            quotients = [quotient for each in sources if each._real for quotient in each._real.quotients]
            scalar._real = Real(lambda: real, (), *quotients, Quotient(readings.ascend, Cause.here("/")))
        return scalar

    @property
    def is_ambiguous(self) -> bool:
        """Whether Python's `//`, `%`, `&`, `|` or `~` may give it another value."""
        return self._form != self._expr

    @property
    def is_quotient(self) -> bool:
        """Whether a `/` has made it a float in Python."""
        return self._real is not None

    def _differing(
        self,
        symbol: str,
        compute: Callable[..., Expr],
        *operands: SymbolicScalar,
        as_position: Expr | None = None,
        most: int = ex.HIGHEST,
    ) -> SymbolicScalar:
        """This new result, for which Python's `symbol` would be `compute`. Outside a kernel a known one is Ascend's."""
        recorder = recording.current()
        if self._concrete and not recording.active():
            return self
        python = compute(*(in_python(each._form) for each in operands))
        if python != in_python(self._form):
            as_position = as_position and recorder.scalars.bounded(as_position)
            self._form = form_of(self._expr, recorder.scalars.bounded(python), Cause.here(symbol), as_position, most)
            self._concrete &= all(each._concrete for each in operands)
        return self

    def _is_last_position(self) -> bool:
        """Whether it was written as `length - 1`, and `length` is more than a loop's index."""
        spelling = self._spelling
        is_one_less = spelling and spelling.template == "({}-{})" and spelling.operands[1]._expr == ONE
        return bool(is_one_less) and not self._expr.vars <= recording.current().scalars.counters

    def _for_python(self) -> Any:
        """Python's value, as an operand of a `Real`."""
        return self._real or from_expr(in_python(self._form, as_position=False))

    def as_integer(self) -> SymbolicScalar:
        """The same, for a use at which Python would refuse a float, so that a `/` can only be Ascend's."""
        if self._real is None:
            return self
        if recording.active() and self._real.note_use(int):
            self._require_whole(self._real.value())
        for divisor in filter(recording.current().scalars.is_in_scope, self._real.divisors):
            checks.require(bound(divisor), ZeroDivisionError, "a quotient that truncates to 0 is a divisor")
        integer = SymbolicScalar(self)
        integer._real = integer._fraction = None
        return integer

    def _require_whole(self, python: Any, unless: Expr = ex.ZERO) -> None:
        assert self._real
        agrees = SymbolicScalar(python == from_expr(self._expr)).expr
        message = "the kernel needs a quotient both as an integer and as a float, and they differ. "
        ambiguity.require(ex.maximum(agrees, unless), self._real.cause, message)

    def as_number(self) -> Any:
        """What it is in Python: the float, if it is a quotient, and otherwise itself."""
        if self._real is None:
            return self
        if self._real.note_use(float):
            self._require_whole(self._real.value())
        return self._real.value()

    def as_fill_value(self) -> Any:
        """What a tensor of floats is filled with. Ascend takes a quotient there too."""
        if self._real is None or (truncates := self._real.is_used_as_integer()) == ONE:
            return self
        is_integer = tiles.apply("ne", tiles.position(truncates, (1,)), 0)
        choices = (floats.SymbolicFloat.of(x).tile() for x in (from_expr(self._expr), self._real.value()))
        return floats.SymbolicFloat(tiles.apply("where", is_integer, *choices))

    def as_element(self) -> Expr:
        """Its value as an element of a tensor, which truncates Python's float as well."""
        if self._real and not self._fraction and (truncates := self._real.is_used_as_integer()) != ONE:
            self._require_whole(floats.compute("trunc", self._real.value()), unless=truncates)
        return self.agreed("a value", as_position=False)

    def tile(self) -> Tile:
        return tiles.position(self.as_element(), (1,))

    def _beside_floats(self) -> Any:
        if self._concrete and not self._real:  # Ascend PyPTO turns a named one into an int
            return int(self)
        recording.note_extension("a SymbolicScalar in arithmetic with a float", "Make a tensor of it with pypto.full")
        return self.as_number() if self._real else floats.SymbolicFloat.of(self)

    def _rounded(self, rounding: Callable[[Any], Any], exactly: Callable[[Expr, Expr], Expr] | None) -> Any:
        """Python's `rounding` of it. One `/` is rounded in integers, which keeps the ranges of its operands."""
        if self._real is None:
            return self
        if self._fraction is None or exactly is None or self._concrete:
            return rounding(self.as_number())
        recorder = recording.current()
        recording.note_extension(f"`{rounding.__name__}` of a quotient", "Use `//` or pypto.ceildiv")
        if recording.active():
            is_exact = ex.minimum(*(ex.at_most(x, _LIMIT) * ex.at_most(-_LIMIT, x) for x in self._fraction))
            message = "`/` makes a float, which cannot hold integers beyond 2**53. Divide them with `//`"
            checks.require(bound(is_exact), OverflowError, message)
        return SymbolicScalar.of(recorder.scalars.bounded(exactly(*self._fraction)), concrete=False)

    def __floor__(self) -> Any:
        return self._rounded(math.floor, ambiguity.floor_quotient)

    def __ceil__(self) -> Any:
        return self._rounded(math.ceil, ambiguity.ceiling_quotient)

    def __trunc__(self) -> Any:
        return self._rounded(math.trunc, operator.floordiv)

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None and digits < 0 and not (self._real or self._concrete):
            not_static("a run-time integer cannot be rounded to tens. Write `round(n / 10) * 10`")
        return round(self.as_number() if self._real else int(self), digits) if self._real or self._concrete else self

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        if not recording.active():
            return NotImplemented
        if modulus is not None:
            return self**exponent % modulus
        if self._concrete or self._real:
            return self._beside_floats() ** exponent
        if isinstance(exponent, int) and exponent >= 0:
            recording.note_extension("`**` on a SymbolicScalar", "Multiply it by itself")
            if (exponent := int(exponent)) > 1:
                most = bisect.bisect(range(1 << 32), ex.HIGHEST, key=lambda x: x ** builtins.min(exponent, 64)) - 1
                floats.require(self, lambda x: (-most <= x) & (x <= most), OverflowError, overflow.MESSAGE)
            factors = builtins.min(exponent, 64 + exponent % 2)  # beyond which only 0, 1 and -1 pass
            times = functools.partial(_combine, "({}*{})", operator.mul, operator.mul)
            return functools.reduce(times, [self] * factors, SymbolicScalar(1))
        is_float = isinstance(exponent, int | float | np.floating) or is_quotient(exponent)
        return self._beside_floats() ** exponent if is_float else _power(self, exponent)

    def __rpow__(self, base: Any) -> Any:
        if not (recording.active() and floats.is_real(base)):
            return NotImplemented
        is_float = isinstance(base, float | np.floating) or self._real or self._concrete
        return base ** self._beside_floats() if is_float else _power(SymbolicScalar(in_64_bits(base)), self)

    def __abs__(self) -> SymbolicScalar:
        recording.note_extension("`abs` of a SymbolicScalar", "Write `pypto.max(n, -n)`")
        return _combine("abs({})", lambda a: ex.maximum(a, -a), abs, self)

    def item(self) -> SymbolicScalar:
        return self

    def __deepcopy__(self, memo: object) -> SymbolicScalar:
        return self

    def __neg__(self) -> SymbolicScalar:
        return _combine("(0-{})", operator.neg, operator.neg, self)

    def __pos__(self) -> SymbolicScalar:
        return self

    def __invert__(self) -> SymbolicScalar:
        integer = self.as_integer()
        bitwise = functools.partial(ambiguity.inverse, is_index=bool(self.loop_ends))
        return _combine("(~{})", ex.is_zero, None, integer)._differing("~", bitwise, integer)

    def min(self, other: SymInt) -> SymbolicScalar:
        return min(self, other)

    def max(self, other: SymInt) -> SymbolicScalar:
        return max(self, other)

    def __index__(self) -> int:
        if not self._expr.is_const:
            cause = f"`{self}` is known only at run time, and an int is needed here while compiling"
            raise noted(NotStaticError(f"{cause}. {argument_errors.SCALAR_REMEDY}", self._expr.vars))
        return self.as_integer().agreed("a scalar").const

    def __int__(self) -> int:
        return operator.index(math.trunc(self))

    def __float__(self) -> float:
        return float(self.as_number() if self._real else operator.index(self))

    def __bool__(self) -> bool:
        if not (test := self != 0)._expr.is_const or not self._expr.is_const:
            raise noted(NotStaticError(f"`{self}` is known only at run time, {CANNOT_TEST}", self._expr.vars))
        return bool(operator.index(test))

    def __repr__(self) -> str:
        if self._spelling and not (self._label or self._concrete):
            return self._spelling.template.format(*map(repr, self._spelling.operands))
        return self._label or repr(self._expr)

    def __format__(self, spec: str) -> str:
        return format(self._expr.const, spec) if self._concrete and not self._label else str(self)

    def is_concrete(self) -> bool:
        return self._concrete

    def concrete(self) -> int:
        if not self._concrete:
            raise RuntimeError(f"`{self}` is known only at run time")
        return self._expr.const

    def is_immediate(self) -> bool:
        return self._concrete and not self._label

    def is_symbol(self) -> bool:
        return bool(self._label or self.loop_ends) or isinstance(self._expr.atom, Var)

    def is_expression(self) -> bool:
        return not (self.is_immediate() or self.is_symbol())

    def simplify(self) -> SymbolicScalar:
        simple = SymbolicScalar(self)
        simple._spelling, simple.loop_ends, simple._concrete = None, None, not floats.is_run_time(self)
        return simple

    def at_run_time(self) -> SymbolicScalar:
        """A new object for the same value, which does not count as known while compiling."""
        copy = SymbolicScalar(self)
        copy._concrete = False
        return copy

    def as_variable(self) -> None:
        """A hint to Ascend's compiler."""

    @staticmethod
    def tenary(cond: SymInt, true_value: SymInt, false_value: SymInt) -> SymbolicScalar:
        """`true_value` if `cond` is not 0, else `false_value`."""
        test = cond != 0 if isinstance(cond, SymbolicScalar) and cond._real else cond
        return _combine("select({},{},{})", ex.select, floats.chosen, test, true_value, false_value)

    @staticmethod
    def check(conds: Iterable[SymInt]) -> SatStatus:
        """Whether the conditions can all hold, where their ranges settle it."""
        verdict = ex.minimum(1, *(ex.truth(SymbolicScalar(cond).expr) for cond in conds))
        return SatStatus.UNKNOWN if not verdict.is_const else SatStatus.SAT if verdict.const else SatStatus.UNSAT


SymInt: TypeAlias = int | SymbolicScalar

_power = bits.method("**", bits.power)


def _divmod(a: Any, b: Any) -> Any:
    if not (recording.active() and floats.is_number(a) and floats.is_number(b)):
        return NotImplemented
    if any(is_quotient(each) or not is_scalar(each) for each in (a, b)):
        return divmod(floats.SymbolicFloat.of(a), b)
    return bits.method("divmod", bits.quotient_and_remainder)(*as_scalars(a, b))


def is_scalar(value: object) -> bool:
    return isinstance(value, SymbolicScalar | numbers.Integral)


def is_symbolic(value: object) -> bool:
    return isinstance(value, SymbolicScalar) and not value.is_concrete()


def is_quotient(value: object) -> bool:
    return isinstance(value, SymbolicScalar) and value.is_quotient


def is_ambiguous(value: object) -> bool:
    return isinstance(value, SymbolicScalar) and value.is_ambiguous


def are_same(a: SymInt, b: SymInt) -> bool:
    """Whether two scalars have one value, by Ascend's rules and by Python's."""
    x, y = SymbolicScalar(a), SymbolicScalar(b)
    return (x.expr, in_python(x._form), x._real) == (y.expr, in_python(y._form), y._real)


def as_scalars(*values: Any) -> list[SymbolicScalar]:
    if not all(map(is_scalar, values)):
        type_error(f"expected ints or SymbolicScalars, got {values}. For tensors use pypto.minimum or pypto.maximum")
    if any(map(is_symbolic, values)):
        values = tuple(value.as_operand() if isinstance(value, NumberProxy) else value for value in values)
    return [value if isinstance(value, SymbolicScalar) else SymbolicScalar(in_64_bits(value)) for value in values]


def in_64_bits(value: Any) -> int:
    if not ex.LOWEST <= (whole := operator.index(value)) <= ex.HIGHEST and recording.active():
        value_error(f"a scalar has 64 bits, and an int of {whole.bit_length()} and a sign does not fit. Use a float")
    if whole.bit_length() > 61 and (recorder := recording.active()):
        recorder.scalars.has_huge_int = True
    return whole


def _combine(
    template: str, compute: Callable[..., Expr], on_floats: Callable[..., Any] | None, *values: Any
) -> SymbolicScalar:
    """The result is concrete if all the operands are, or if their symbols cancel."""
    operands = tuple(as_scalars(*values))
    exprs = [each.expr for each in operands]
    may_cancel = len(exprs) > 1 and not exprs[-1].vars.isdisjoint(exprs[-2].vars)
    value = compute(*exprs)
    if recorder := recording.active():
        may_cancel |= (cancelled := recorder.scalars.intermediates.cancelled(value)) is not value
        value = recorder.scalars.bounded(cancelled)
    is_known = all(each.is_concrete() for each in operands)
    result = SymbolicScalar.of(value, may_cancel or is_known)
    if any(each.is_ambiguous for each in operands):
        form = compute(*(each._form for each in operands))
        if found := ambiguity.ambiguities(form):
            python = recording.current().scalars.bounded(in_python(form)) if form.is_large else None
            result._form = form_of(value, python, found[0].cause) if python else form
    if on_floats and any(each._real for each in operands):
        result._real = Real(on_floats, (each._for_python() for each in operands))
    result._concrete &= is_known or not (result._real or result.is_ambiguous)
    size = 1 + sum(each._spelling.size for each in operands if each._spelling)
    result._spelling = Spelling(template, operands, size) if size <= _MAX_SPELT and not result._concrete else None
    return result


def _extreme(template: str, compute: Callable[..., Expr], comparison: str, a: Any, b: Any) -> Any:
    on_floats = functools.partial(floats.extreme, comparison)
    if recording.active() and not (is_scalar(a) and is_scalar(b)) and all(map(floats.is_number, (a, b))):
        return on_floats(*(x._beside_floats() if isinstance(x, SymbolicScalar) else x for x in (a, b)))
    return _combine(template, compute, on_floats, a, b)


def min(a: SymInt, b: SymInt) -> SymbolicScalar:
    """The smaller of two scalars. In a kernel either may be a float, and then so is the result."""
    return _extreme("min({},{})", ex.minimum, "lt", a, b)  # type: ignore[no-any-return]


def max(a: SymInt, b: SymInt) -> SymbolicScalar:
    """The larger of two scalars. In a kernel either may be a float, and then so is the result."""
    return _extreme("max({},{})", ex.maximum, "gt", a, b)  # type: ignore[no-any-return]


def ceildiv(a: SymInt, b: SymInt) -> SymInt:
    """`(a + b - 1) // b`. On a SymbolicScalar that truncates, as in Ascend PyPTO."""
    if not (isinstance(a, SymbolicScalar) or isinstance(b, SymbolicScalar)):
        return (a + b - 1) // b
    dividend, divisor = (each.as_integer() for each in as_scalars(a + b - 1, b))
    _require_divisor(divisor)
    return _combine("({}/{})", operator.floordiv, None, dividend, divisor)


def from_expr(expr: Expr) -> SymInt:
    return expr.const if expr.is_const else SymbolicScalar.of(expr)
