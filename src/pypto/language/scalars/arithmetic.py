"""The value of a run-time integer by Ascend PyPTO's rules and by Python's, and the operators that keep track of both.

Operators     In Ascend PyPTO           In Python
+ - *         wrap at 64 bits           grow, so the call raises instead (`overflow.py`)
// % & | ~    truncate, or are logical  may differ, which the *form* shows and a use checks (`ambiguity.py`)
/             truncates                 gives a float, the *real*. Each use takes one of the two (`quotients.py`)
<< >> ^ **    do not exist              give the value (`python_operators.py`)
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pypto.error import type_error
from pypto.ir import expr as ex
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.language import checks, recording
from pypto.language.scalars import ambiguity, overflow, python_operators
from pypto.language.scalars.ambiguity import Cause, form_of, in_python
from pypto.language.scalars.kinds import RunTimeNumber
from pypto.language.scalars.python_operators import BY_ZERO, floor_quotient
from pypto.language.scalars.quotients import Evaluated, Quotient, Real
from pypto.language.scalars.symbols import bound

_FLOAT_LIMIT = ex.as_expr(1 << 53)  # a float holds every integer up to this

# Ascend's operations, under the opcodes that floats have for them.
_ON_EXPRESSIONS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "floor_div": operator.floordiv,
    "remainder": operator.mod,
    "neg": operator.neg,
    "abs": lambda a: ex.maximum(a, -a),
    "min": ex.minimum,
    "max": ex.maximum,
    "select": ex.select,
    "eq": lambda a, b: ex.is_zero(a - b),
    "ne": lambda a, b: ex.truth(a - b),
    "lt": lambda a, b: 1 - ex.at_most(b, a),
    "le": ex.at_most,
    "gt": lambda a, b: 1 - ex.at_most(a, b),
    "ge": lambda a, b: ex.at_most(b, a),
}


class Readings(NamedTuple):
    """The two values that a phi keeps of a scalar: by Ascend's rules, and with Python's `//`, `%`, `&`, `|` and `~`."""

    ascend: Expr
    python: Expr


class Integer(NamedTuple):
    """The value of a `SymbolicScalar`. Its methods are the uses that a kernel can make of it."""

    ascend: Expr
    form: Expr  # `ascend`, with an `Ambiguity` for each result that Python may give otherwise
    is_concrete: bool  # it counts as known while compiling
    real: Real | None = None  # Python's value, if a `/` has made that a float
    is_one_less: bool = False  # it was written as `n - 1`

    @classmethod
    def of(cls, expr: Expr, is_concrete: bool = True) -> Integer:
        return cls(expr, expr, is_concrete and expr.is_const)

    @property
    def is_ambiguous(self) -> bool:
        return self.form != self.ascend

    @property
    def is_run_time(self) -> bool:
        """Whether Ascend's value or Python's is known only at run time."""
        return not self.ascend.is_const or (not self.is_concrete and bool(self.real or self.is_ambiguous))

    @property
    def python(self) -> Real | Expr:
        """Python's value, unchecked."""
        return self.real or in_python(self.form, as_position=False)

    def agreed(self, what: str, as_position: bool = True) -> Expr:
        """Returns Ascend's value, and records a check that Python's integer operators give the same."""
        return ambiguity.agreed([self.ascend], [self.form], what, as_position=as_position)[0]

    def readings(self, is_checked: bool) -> Readings:
        """Returns the values for a phi. A phi that cannot keep Python's has it checked now."""
        ascend = self.agreed("a value that a loop carries") if is_checked else bound(self.ascend)
        return Readings(ascend, bound(in_python(self.form)))

    def as_integer(self) -> Integer:
        """Returns the value for a use at which Python would refuse a float, so that a `/` can only be Ascend's."""
        if self.real is None:
            return self
        if recording.active() and self.real.note_use(int):
            self._require_equal(self.real)
        for divisor in filter(recording.current().scalars.is_in_scope, self.real.divisors):
            checks.require(bound(divisor), ZeroDivisionError, "a quotient that truncates to 0 is a divisor")
        return self._replace(real=None)

    def as_float(self) -> Evaluated:
        """Returns a quotient's float, for a use that Ascend would refuse, so that the `/` can only be Python's."""
        assert self.real
        if self.real.note_use(float):
            self._require_equal(self.real)
        return self.real.value()

    def as_element(self) -> Expr:
        """Returns the value as an element of an integer tensor, which truncates Python's float as well."""
        if self.real and not self.real.fraction and (truncates := self.real.is_used_as_integer()) != ONE:
            self._require_equal(Real("trunc", [self.real]), unless=truncates)
        return self.agreed("a value", as_position=False)

    def _require_equal(self, real: Real, unless: Expr = ZERO) -> None:
        message = "the kernel needs a quotient both as an integer and as a float, and they differ. "
        ambiguity.require(ex.maximum(Real("eq", [real, self.ascend]).truth(), unless), real.cause, message)


def merged(readings: Readings, real: RunTimeNumber | None, sources: Sequence[Integer]) -> Integer:
    """Returns the value of a phi of `sources`. `real` is Python's float, if any of them is a quotient."""
    result = Integer.of(readings.ascend, is_concrete=False)
    if found := ambiguity.ambiguities(*(each.form for each in sources)):
        result = result._replace(form=form_of(readings.ascend, readings.python, found[0].cause))
    if real is None:
        return result
    quotients = [quotient for each in sources if each.real for quotient in each.real.quotients]
    return result._replace(real=Real("phi", [real], *quotients, Quotient(readings.ascend, Cause.here("/"))))


def _combine(compute: Callable[..., Expr], *operands: Integer) -> Integer:
    """Applies `compute` to the values and to the forms. The result is concrete if all are, or their symbols cancel."""
    exprs = [each.ascend for each in operands]
    may_cancel = len(exprs) > 1 and not exprs[-1].vars.isdisjoint(exprs[-2].vars)
    value = compute(*exprs)
    if recorder := recording.active():
        may_cancel |= (cancelled := recorder.scalars.intermediates.cancelled(value)) is not value
        value = recorder.scalars.bounded(cancelled)
    form = value
    if any(each.is_ambiguous for each in operands):
        whole = compute(*(each.form for each in operands))
        if (found := ambiguity.ambiguities(whole)) and whole.is_large:
            form = form_of(value, recording.current().scalars.bounded(in_python(whole)), found[0].cause)
        elif found:
            form = whole
    has_cancelled = may_cancel and form == value and not any(each.real for each in operands)
    return Integer(value, form, value.is_const and (has_cancelled or all(each.is_concrete for each in operands)))


def apply(opcode: str, *operands: Integer) -> Integer:
    """Applies an operation that floats have too. If an operand is a quotient, so is the result."""
    result = _combine(_ON_EXPRESSIONS[opcode], *operands)
    if any(each.real for each in operands):
        return result._replace(real=Real(opcode, (each.python for each in operands)))
    return result


def apply_checked(opcode: str, a: Integer, b: Integer) -> Integer:
    """Adds, subtracts or multiplies, and makes the call raise if the result wraps."""
    if not (a.real or b.real):
        overflow.require_fit(_ON_EXPRESSIONS[opcode], a.ascend, b.ascend)
    result = apply(opcode, a, b)
    return result._replace(is_one_less=True) if opcode == "sub" and b.ascend == ONE else result


def compare(opcode: str, a: Integer, b: Integer) -> Integer:
    """Returns a comparison's 0 or 1. A quotient is compared as an integer if the kernel uses it as one."""
    result = apply(opcode, a, b)
    if (real := result.real) is None:
        return result
    if not recording.active() or (truncates := real.is_used_as_integer(a.is_concrete and b.is_concrete)) == ONE:
        return result._replace(real=None)
    python = ex.select(truncates, in_python(result.form), real.truth())
    # `n / 4 > 1` is Python's question. `i < n / 4` and `n / 4 * 4 == n` may as well be Ascend's.
    is_plain = any(x.real and x.real.is_division and y.is_concrete and not y.real for x, y in ((a, b), (b, a)))
    is_pythons = is_plain and opcode not in ("eq", "ne")
    ascend = ex.select(truncates, result.ascend, python) if is_pythons else result.ascend
    return Integer(ascend, form_of(ascend, python, real.cause), result.is_concrete)


def divide(opcode: str, a: Integer, b: Integer) -> Integer:
    """Returns `a / b`, `a // b` or `a % b`."""
    _require_divisor(b)
    result = apply(opcode, a, b)
    if opcode == "div":
        result = _true_quotient(result, a, b)
    elif opcode == "floor_div":
        result = _floor_quotient(result, a, b)
    else:
        result = _differing(result, "%", python_operators.floor_remainder, a, b)
    if b.real and result.real:
        result.real.divisors.add(b.ascend)
    return result


def truncated_quotient(a: Integer, b: Integer) -> Integer:
    """Returns Ascend's `a // b`, whatever Python's would be."""
    a, b = a.as_integer(), b.as_integer()
    _require_divisor(b)
    return apply("floor_div", a, b)


def _require_divisor(b: Integer) -> None:
    if b.is_concrete and not (b.real.value() if b.real else b.ascend.const):
        raise ValueError(BY_ZERO)
    if recording.active():
        is_nonzero = Real("ne", [b.real, ZERO]).truth() if b.real else b.ascend
        checks.require(bound(is_nonzero), ZeroDivisionError, BY_ZERO)


def _true_quotient(result: Integer, a: Integer, b: Integer) -> Integer:
    if result.is_concrete and not recording.active():
        return result
    real = Real("div", (a.python, b.python), Quotient(result.ascend, Cause.here("/")))
    if recording.active() and not a.is_concrete and _rounds_up(a.ascend, b.ascend):
        real.note_truncation()
    return result._replace(real=real)


def _rounds_up(dividend: Expr, divisor: Expr) -> bool:
    """Whether the division is `(n + d - 1) / d`, which is written only for its truncation."""
    return (dividend - divisor).const == -1 and divisor.high > 2 and set(divisor.terms) <= set(dividend.terms)


def _floor_quotient(result: Integer, a: Integer, b: Integer) -> Integer:
    as_position = None
    if a.is_one_less and not a.ascend.vars <= recording.current().scalars.counters:
        # In `(length - 1) // block`, Ascend gives an empty sequence block 0, and programs are written for that.
        dividend, divisor = in_python(a.form), in_python(b.form)
        is_empty = ONE if dividend.low >= -1 and divisor.low >= 0 else ex.is_zero(dividend + 1)
        as_position = ex.select(is_empty, dividend // divisor, floor_quotient(dividend, divisor))
    most = ex.HIGHEST if a.is_ambiguous or b.is_ambiguous else 0
    return _differing(result, "//", floor_quotient, a, b, as_position=as_position, most=most)


def logical(symbol: str, a: Integer, b: Integer) -> Integer:
    """Returns `a & b` or `a | b`."""
    a, b = a.as_integer(), b.as_integer()
    result = _combine(functools.partial(python_operators.logical, symbol), a, b)
    return _differing(result, symbol, functools.partial(python_operators.bitwise, symbol), a, b)


def invert(a: Integer, is_index: bool) -> Integer:
    a = a.as_integer()
    return _differing(_combine(ex.is_zero, a), "~", lambda x: python_operators.inverse(x, is_index), a)


def _differing(
    result: Integer,
    symbol: str,
    compute: Callable[..., Expr],
    *operands: Integer,
    as_position: Expr | None = None,
    most: int = ex.HIGHEST,
) -> Integer:
    """Returns Ascend's `result` with an ambiguity, if Python's operator, `compute`, may give another.

    Outside a kernel, a known scalar has Ascend's value alone.
    """
    if result.is_concrete and not recording.active():
        return result
    python = compute(*(in_python(each.form) for each in operands))
    if python == in_python(result.form):
        return result
    bounded = recording.current().scalars.bounded
    as_position = as_position and bounded(as_position)
    form = form_of(result.ascend, bounded(python), Cause.here(symbol), as_position, most)
    return result._replace(form=form, is_concrete=all(each.is_concrete for each in operands))


def extension(symbol: str, compute: Callable[[Expr, Expr], Expr], a: Integer, b: Integer) -> Integer:
    """Applies an operator of Python's that Ascend PyPTO lacks."""
    if a.real or b.real:
        type_error(f"`{symbol}` takes integers here, and `/` has made a float. Divide with `//`")
    recording.note_extension("scalar_operator", symbol)
    value = compute(*(each.agreed(f"an operand of `{symbol}`", as_position=False) for each in (a, b)))
    return Integer.of(recording.current().scalars.bounded(value), a.is_concrete and b.is_concrete)


def power(base: Integer, exponent: int) -> Integer:
    """Returns `base ** exponent` as a product, for a known exponent that is not negative."""
    if exponent > 1:
        fits = _combine(lambda x: python_operators.power_fits(x, exponent), base)
        checks.require(fits.agreed("a test"), OverflowError, overflow.MESSAGE)
    factors = [base] * min(exponent, 64 + exponent % 2)  # beyond which only 0, 1 and -1 fit
    return functools.reduce(functools.partial(apply, "mul"), factors, Integer.of(ONE))


def rounded(fraction: list[Expr], rounding: Callable[[Expr, Expr], Expr]) -> Integer:
    """Rounds one `/` in integers, which keeps the ranges of its operands."""
    if recording.active():
        is_exact = ex.minimum(*(ex.at_most(x, _FLOAT_LIMIT) * ex.at_most(-_FLOAT_LIMIT, x) for x in fraction))
        message = "`/` makes a float, which cannot hold integers beyond 2**53. Divide them with `//`"
        checks.require(bound(is_exact), OverflowError, message)
    return Integer.of(recording.current().scalars.bounded(rounding(*fraction)), is_concrete=False)
