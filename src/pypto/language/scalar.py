"""Run-time integers."""

from __future__ import annotations

import builtins
import functools
import numbers
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pypto.error import type_error, value_error
from pypto.ir import expr as ex
from pypto.ir.expr import ZERO, Expr, Var
from pypto.ir.nodes import MAX_EXTENT, Tile
from pypto.language import floats, misfits, recorder, tiles
from pypto.language.enums import SatStatus

_MAX_SPELT = 200  # operations. A longer expression prints in its simplified form

CANNOT_TEST = (
    "so Python cannot test it. Branch on it with `if` or `while` in a jit kernel whose source is available, or with "
    "`if pypto.cond(...)`; `assert` cannot use it"
)


class Symbol(Var):
    """A size with a name. In a kernel it stands for the axis that has that name, or else for `default`."""

    __slots__ = ("default",)

    def __init__(self, name: str, default: int = 0) -> None:
        super().__init__(name, -MAX_EXTENT, MAX_EXTENT)
        self.default = default


_symbols: weakref.WeakValueDictionary[str, Symbol] = weakref.WeakValueDictionary()


class Spelling(NamedTuple):
    """An expression as the program wrote it, which is how it prints."""

    template: str
    operands: tuple[SymbolicScalar, ...]
    size: int


def _divisor(b: Expr) -> Expr:
    if b == ZERO:
        raise ValueError("a SymbolicScalar is divided by zero")
    return b


def _binary(
    template: str, compute: Callable[[Expr, Expr], Expr], with_float: Callable[[Any, Any], Any] | None = None
) -> Callable[[SymbolicScalar, SymInt], SymbolicScalar]:
    """In a kernel, it meets a float as an int would."""

    def method(self: SymbolicScalar, other: SymInt) -> SymbolicScalar:
        may_be_divisor = template in ("({}/{})", "({}%{})") and isinstance(other, int)  # of which 0 is refused
        if hasattr(other, "as_operand") and not (self._concrete or may_be_divisor):
            other = other.as_operand()
            if with_float and isinstance(other, floats.SymbolicFloat):
                return with_float(self._beside_floats(), other)
        if with_float and isinstance(other, float | np.floating) and recorder.active():
            return with_float(self._beside_floats(), other)  # type: ignore[no-any-return]
        if not is_scalar(other):
            return NotImplemented  # type: ignore[no-any-return]
        result = _combine(template, compute, self, other)
        result.is_truncated |= with_float is operator.truediv or with_float is _rtruediv
        return result

    return method


def _rtruediv(a: Any, b: Any) -> Any:
    return b / a


class SymbolicScalar(tiles.RunTimeNumber):
    """A signed 64-bit integer that may be known only at run time. `/`, `//` and `%` truncate toward zero."""

    __array_ufunc__ = None  # so that NumPy's integers defer to the reflected operators

    def __init__(self, name: str | SymInt = 0, value: int | None = None) -> None:
        self._label = name if isinstance(name, str) else None
        self.loop_ends: tuple[Expr, Expr] | None = None  # of a loop index: whether it is the first, and the last
        self.last_use = 0
        self.is_truncated = False  # it comes of a `/`, which Python would have made a float
        self._spelling: Spelling | None = None
        given = name if value is None else value
        if isinstance(given, SymbolicScalar):
            self._expr: Expr = given.expr
            self._concrete: bool = given._concrete
            self.loop_ends, self._spelling = given.loop_ends, given._spelling
        elif isinstance(given, str):
            self._expr, self._concrete = _symbols.setdefault(given, Symbol(given)).expr, False
        else:
            self._expr, self._concrete = ex.as_expr(operator.index(given)), True

    @classmethod
    def of(cls, expr: Expr, concrete: bool = True, name: str | None = None) -> SymbolicScalar:
        scalar = cls()
        scalar._spelling = Spelling(name.replace("{", "{{").replace("}", "}}"), (), 0) if name else None
        scalar._expr, scalar._concrete = expr, concrete and expr.is_const
        return scalar

    @property
    def expr(self) -> Expr:
        if recording := recorder.active():
            self.last_use = next(recording.clock)
        return self._expr

    __add__ = _binary("({}+{})", operator.add, operator.add)
    __radd__ = _binary("({1}+{0})", operator.add, operator.add)
    __mul__ = _binary("({}*{})", operator.mul, operator.mul)
    __rmul__ = _binary("({1}*{0})", operator.mul, operator.mul)
    __sub__ = _binary("({}-{})", operator.sub, operator.sub)
    __rsub__ = _binary("({1}-{0})", lambda a, b: b - a, lambda a, b: b - a)
    __floordiv__ = _binary("({}/{})", lambda a, b: a // _divisor(b), operator.floordiv)
    __rfloordiv__ = _binary("({1}/{0})", lambda a, b: b // _divisor(a), lambda a, b: b // a)
    __truediv__ = _binary("({}/{})", lambda a, b: a // _divisor(b), operator.truediv)
    __rtruediv__ = _binary("({1}/{0})", lambda a, b: b // _divisor(a), _rtruediv)
    __mod__ = _binary("({}%{})", lambda a, b: a % _divisor(b), operator.mod)
    __rmod__ = _binary("({1}%{0})", lambda a, b: b % _divisor(a), lambda a, b: b % a)
    __eq__ = _binary("({}=={})", lambda a, b: ex.is_zero(a - b), operator.eq)  # type: ignore[assignment]
    __ne__ = _binary("({}!={})", lambda a, b: ex.truth(a - b), operator.ne)  # type: ignore[assignment]
    __lt__ = _binary("({}<{})", lambda a, b: 1 - ex.at_most(b, a), operator.lt)
    __le__ = _binary("({}<={})", ex.at_most, operator.le)
    __gt__ = _binary("({}>{})", lambda a, b: 1 - ex.at_most(a, b), operator.gt)
    __ge__ = _binary("({}>={})", lambda a, b: ex.at_most(b, a), operator.ge)
    __and__ = __rand__ = _binary("({}&{})", lambda a, b: ex.minimum(ex.truth(a), ex.truth(b)))
    __or__ = __ror__ = _binary("({}|{})", lambda a, b: ex.maximum(ex.truth(a), ex.truth(b)))
    __hash__ = object.__hash__

    def tile(self) -> Tile:
        return tiles.position(to_expr(self), (1,))

    def _beside_floats(self) -> int | floats.SymbolicFloat:
        if self._concrete:  # Ascend PyPTO turns a named one into an int
            return int(self)
        recorder.note_extension("a SymbolicScalar in arithmetic with a float", "Make a tensor of it with pypto.full")
        return floats.SymbolicFloat.of(self)

    def warn_if_truncated(self) -> None:
        if self.is_truncated and not self._concrete:
            message = (
                f"`{self}` is an integer, because `/` between a SymbolicScalar and an int truncates. Make one side a "
                "float, as in `1.0 / n`, or write `//` if that is what you mean"
            )
            recorder.warn(message, recorder.current().here())

    def __pow__(self, exponent: Any) -> Any:
        if not recorder.active():
            return NotImplemented
        if self._concrete:
            return int(self) ** exponent
        if isinstance(exponent, int) and exponent >= 0:
            recorder.note_extension("`**` on a SymbolicScalar", "Multiply it by itself")
            return functools.reduce(operator.mul, [self] * exponent, SymbolicScalar(1))
        return self._beside_floats() ** exponent if isinstance(exponent, int | float | np.floating) else NotImplemented

    def __rpow__(self, base: Any) -> Any:
        is_float = isinstance(base, float | np.floating)
        return base ** self._beside_floats() if is_float and recorder.active() else NotImplemented

    def __abs__(self) -> SymbolicScalar:
        recorder.note_extension("`abs` of a SymbolicScalar", "Write `pypto.max(n, -n)`")
        return max(self, -self)

    def item(self) -> SymbolicScalar:
        return self

    def __neg__(self) -> SymbolicScalar:
        return 0 - self

    def __pos__(self) -> SymbolicScalar:
        return self

    def __invert__(self) -> SymbolicScalar:
        return self == 0

    def min(self, other: SymInt) -> SymbolicScalar:
        return min(self, other)

    def max(self, other: SymInt) -> SymbolicScalar:
        return max(self, other)

    def __index__(self) -> int:
        if not self._expr.is_const:
            cause = f"`{self}` is known only at run time, and an int is needed here while compiling"
            raise ValueError(f"{cause}. {misfits.SCALAR_REMEDY}")
        return self.expr.const

    __int__ = __index__

    def __bool__(self) -> bool:
        if not self._expr.is_const:
            raise ValueError(f"`{self}` is known only at run time, {CANNOT_TEST}")
        return bool(self.expr.const)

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
        return SymbolicScalar.of(self.expr)

    def as_variable(self) -> None:
        """A hint to Ascend's compiler."""

    @staticmethod
    def tenary(cond: SymInt, true_value: SymInt, false_value: SymInt) -> SymbolicScalar:
        """`true_value` if `cond` is not 0, else `false_value`."""
        return _combine("select({},{},{})", ex.select, cond, true_value, false_value)

    @staticmethod
    def check(conds: Iterable[SymInt]) -> SatStatus:
        """Whether the conditions can all hold, where their ranges settle it."""
        verdict = ex.minimum(1, *(ex.truth(SymbolicScalar(cond).expr) for cond in conds))
        return SatStatus.UNKNOWN if not verdict.is_const else SatStatus.SAT if verdict.const else SatStatus.UNSAT


SymInt: TypeAlias = int | SymbolicScalar


def is_scalar(value: object) -> bool:
    return isinstance(value, SymbolicScalar | numbers.Integral)


def is_symbolic(value: object) -> bool:
    return isinstance(value, SymbolicScalar) and not value.is_concrete()


def _combine(template: str, compute: Callable[..., Expr], *values: Any) -> SymbolicScalar:
    """The result is concrete if all the operands are, or if their symbols cancel."""
    if not all(map(is_scalar, values)):
        type_error(f"expected ints or SymbolicScalars, got {values}. For tensors use pypto.minimum or pypto.maximum")
    if any(map(is_symbolic, values)):
        values = tuple(value.as_operand() if hasattr(value, "as_operand") else value for value in values)
    operands = tuple(value if isinstance(value, SymbolicScalar) else SymbolicScalar(value) for value in values)
    exprs = [each.expr for each in operands]
    may_cancel = not exprs[-1].vars.isdisjoint(exprs[-2].vars)
    value = compute(*exprs)
    if recording := recorder.active():
        may_cancel |= (cancelled := recording.intermediates.cancelled(value)) is not value
        value = recording.bounded(cancelled)
    result = SymbolicScalar.of(value, may_cancel or all(each.is_concrete() for each in operands))
    result.is_truncated = any(each.is_truncated for each in operands)
    size = 1 + sum(each._spelling.size for each in operands if each._spelling)
    result._spelling = Spelling(template, operands, size) if size <= _MAX_SPELT and not result._concrete else None
    return result


def _extreme(template: str, compute: Callable[..., Expr], comparison: str, a: Any, b: Any) -> Any:
    if recorder.active() and floats.is_real(a) and floats.is_real(b) and (floats.is_float(a) or floats.is_float(b)):
        return floats.extreme(comparison, *(x._beside_floats() if isinstance(x, SymbolicScalar) else x for x in (a, b)))
    return _combine(template, compute, a, b)


def min(a: SymInt, b: SymInt) -> SymbolicScalar:
    """The smaller of two scalars. In a kernel either may be a float, and then so is the result."""
    return _extreme("min({},{})", ex.minimum, "lt", a, b)  # type: ignore[no-any-return]


def max(a: SymInt, b: SymInt) -> SymbolicScalar:
    """The larger of two scalars. In a kernel either may be a float, and then so is the result."""
    return _extreme("max({},{})", ex.maximum, "gt", a, b)  # type: ignore[no-any-return]


def ceildiv(a: SymInt, b: SymInt) -> SymInt:
    """`(a + b - 1) // b`."""
    return (a + b - 1) // b


def symbols_in(expr: Expr) -> list[Symbol]:
    return [var for var in expr.vars if isinstance(var, Symbol)]


def from_expr(expr: Expr) -> SymInt:
    return expr.const if expr.is_const else SymbolicScalar.of(expr)


def to_expr(value: object, what: str = "a scalar") -> Expr:
    """The user's int or SymbolicScalar, ready to stand in a node."""
    if isinstance(value, numbers.Integral):  # a traced argument of a kernel passes for one
        return value.as_offset() if hasattr(value, "as_offset") else ex.as_expr(builtins.int(value))
    if not isinstance(value, SymbolicScalar):
        misfits.refuse(value, what, "an int or a SymbolicScalar")
    expr, recording = value.expr, recorder.active()
    if recording and expr.vars:
        expr = expr.substitute({x: recording.symbols.get(x, ex.as_expr(x.default)) for x in symbols_in(expr)})
        recording.require_in_scope(expr)
    return expr


def to_exprs(values: object, what: str, rank: int | None = None) -> tuple[Expr, ...]:
    if not isinstance(values, list | tuple):
        type_error(f"{what} must be a list or tuple, not {type(values).__name__}")
    if rank is not None and len(values) != rank:
        value_error(f"{what} has {len(values)} entries, but the tensor has {rank} axes")
    return tuple(to_expr(value, f"each entry of {what}") for value in values)


def to_int(value: object, what: str) -> int:
    """A number that must be known while compiling."""
    expr = to_expr(value, what)
    if not expr.is_const:
        value_error(
            f"{what} must be known while compiling, but `{expr}` is known only at run time. Work on tiles of a fixed "
            "size in a pypto.loop, or annotate the axis STATIC"
        )
    return expr.const
