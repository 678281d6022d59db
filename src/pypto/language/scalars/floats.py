"""`SymbolicFloat`, the run-time float. To the IR and the backends it is just a tile of one FP64 element."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

from pypto.error import FeError, NotStaticError, not_static, noted, runtime_error, type_error
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32, FP64, INT64, DataType
from pypto.ir.expr import ONE, Expr
from pypto.ir.nodes import Tile
from pypto.language import checks, grad_modes, recording, tiles
from pypto.language.scalars import integers, python_operators, quotients
from pypto.language.scalars.kinds import CANNOT_HASH, CANNOT_TEST, NumberProxy, RunTimeNumber

_ONE_ELEMENT = (1,)
_DIVISIONS = frozenset({"div", "floor_div", "remainder"})
# The functions of `math` that can raise: where they overflow, at a pole, or only outside their domain.
_OVERFLOWING = frozenset({"exp", "exp2", "expm1", "sinh", "cosh", "pow"})
_WITH_POLES = frozenset({"log", "log2", "log10", "log1p", "atanh"})
_WITH_DOMAINS = _WITH_POLES | {"sqrt", "sin", "cos", "tan", "asin", "acos", "acosh", "fmod", "pow"}


def _binary(opcode: str, reflected: bool = False) -> Callable[[SymbolicFloat, Any], Any]:
    def method(self: SymbolicFloat, other: object) -> Any:
        if not is_number(other):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        if opcode in _DIVISIONS:
            require(
                b, lambda divisor: divisor != 0, ZeroDivisionError, "float division by zero. Test the divisor first"
            )
        result = function("pow", a, b, pole=ZeroDivisionError) if opcode == "pow" else compute(opcode, a, b)
        return result.like_result_of(a, b, is_test=not isinstance(result, SymbolicFloat))

    return method


class SymbolicFloat(RunTimeNumber):
    """A Python float that is known only at run time. Where Python would raise, the call does."""

    def __init__(self, tile: Tile) -> None:
        self._tile, self._recorder = tiles.cast(grad_modes.recorded(tile), FP64), recording.current()
        self._region = self._recorder.region
        self.last_use = 0

    @classmethod
    def from_bits(cls, bits: Expr) -> SymbolicFloat:
        """Returns the float with these 64 bits. It is in scope wherever `bits` is."""
        recorder = recording.current()
        with recorder.inside(recorder.scalars.scope_of([bits])):
            return cls(tiles.bitcast(recorder.emit(ir.Position(INT64, _ONE_ELEMENT, (ONE,), bits)), FP64))

    @classmethod
    def of(cls, value: Any) -> SymbolicFloat:
        """Returns `float(value)`, for any number."""
        value = value.as_operand() if isinstance(value, NumberProxy) else value
        value = value.as_number() if isinstance(value, integers.SymbolicScalar) else value
        return value if isinstance(value, SymbolicFloat) else cls(tiles.fill(value, FP64, _ONE_ELEMENT))

    def _dtype_from(self, dtypes: list[DataType]) -> DataType:
        own = {each for each in dtypes if each.is_float}
        return own.pop() if len(own) == 1 else FP64 if FP64 in own else FP32

    @property
    def is_left_over(self) -> bool:
        """Whether another trace made this float."""
        return self._recorder is not recording.active()

    @property
    def is_in_scope(self) -> bool:
        home = self._region.actual
        return not self.is_left_over and (home.is_open or home in self._recorder.region.outward())

    def tile(self) -> Tile:
        if self.is_left_over:
            runtime_error("this run-time float belongs to another kernel")
        if not self.is_in_scope:
            runtime_error(
                f"a run-time float is used outside the loop or branch at {self._region.loc} that computes it. "
                "Only a plain variable of a jit kernel carries a scalar out of one"
            )
        self.last_use = self._recorder.clock.tick()
        return self._tile

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floor_div"), _binary("floor_div", reflected=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", reflected=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", reflected=True)
    __eq__, __ne__ = _binary("eq"), _binary("ne")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")

    def __hash__(self) -> int:
        return type_error(f"this float is {CANNOT_HASH}") if recording.active() else object.__hash__(self)

    def __divmod__(self, other: Any) -> Any:
        return (self // other, self % other) if is_number(other) else NotImplemented

    def __rdivmod__(self, other: Any) -> Any:
        return (other // self, other % self) if is_number(other) else NotImplemented

    def __neg__(self) -> SymbolicFloat:
        return SymbolicFloat(tiles.apply("neg", self.tile())).like_result_of(self)

    def __abs__(self) -> SymbolicFloat:
        return SymbolicFloat(tiles.apply("abs", self.tile())).like_result_of(self)

    def __trunc__(self) -> integers.SymbolicScalar:
        return self._whole("trunc")

    def __floor__(self) -> integers.SymbolicScalar:
        return self._whole("floor")

    def __ceil__(self) -> integers.SymbolicScalar:
        return self._whole("ceil")

    def __round__(self, digits: int | None = None) -> integers.SymbolicScalar:
        if digits is not None:
            not_static("a run-time float rounds only to a whole number. For two digits, write `round(x * 100) / 100.0`")
        return self._whole("rint")

    def _whole(self, opcode: str) -> integers.SymbolicScalar:
        whole = tiles.apply(opcode, self.tile())
        checks.require(tiles.apply("eq", whole, whole), ValueError, "cannot convert float NaN to integer")
        fits = tiles.apply("and", tiles.apply("ge", whole, -(2.0**63)), tiles.apply("lt", whole, 2.0**63))
        checks.require(fits, OverflowError, "cannot convert an infinite float, or one beyond 64 bits, to integer")
        return integer_in(tiles.cast(whole, INT64, saturate=True))

    def item(self) -> SymbolicFloat:
        """Returns the number without its gradient, as `t[i].item()` does in torch, where `t[i]` is a tensor."""
        return SymbolicFloat(tiles.detach(self.tile()) if grad_modes.is_followed.get() else self.tile())

    def __float__(self) -> float:
        if (evaluator := self._evaluator) and recording.active() in (None, self._recorder):
            return self._evaluated(evaluator)
        message = (
            "this float is known only at run time, and a number is needed here while compiling. Python's operators "
            "and the common functions of `math` take it. For any other, make a tensor of it with pypto.full"
        )
        raise noted(NotStaticError(message))

    @property
    def _evaluator(self) -> recording.EagerEvaluator | None:
        return self._recorder.evaluator if self._region is self._recorder.top else None

    def _evaluated(self, evaluator: recording.EagerEvaluator) -> float:
        return float(next(evaluator.elements(self._tile).flat, 0))

    def __int__(self) -> int:
        return int(float(self))

    def __index__(self) -> NoReturn:
        raise TypeError("a run-time float is no integer. Convert it with `int(...)`")

    def __bool__(self) -> bool:
        if recording.evaluator():
            return bool(self != 0)
        raise noted(NotStaticError(f"this float is known only at run time, {CANNOT_TEST}"))

    def __repr__(self) -> str:
        return format(self, "")

    def __format__(self, spec: str) -> str:
        return format(self._evaluated(self._evaluator), spec) if self._evaluator else "<run-time float>"


def is_real(value: object) -> bool:
    """Whether a value is an int or a float, known or not, and no proxy."""
    return isinstance(value, numbers.Real | RunTimeNumber) and not isinstance(value, NumberProxy)


def is_number(value: object) -> bool:
    """Whether a value is an int or a float, known or not, or a proxy for one."""
    return isinstance(value, numbers.Real | RunTimeNumber)


def is_float(value: object) -> bool:
    return is_real(value) and not integers.is_scalar(value)


def is_run_time(value: object) -> bool:
    """Whether a value is an int or a float that is not known while compiling."""
    return value.integer.is_run_time if isinstance(value, integers.SymbolicScalar) else isinstance(value, SymbolicFloat)


def holds(value: Any, test: Callable[[Any], Any]) -> Any:
    """Returns `test(value)`, without making a constant of a proxy."""
    return value.passes(test) if isinstance(value, NumberProxy) else test(value)


def require(value: Any, test: Callable[[Any], Any], error: type[Exception], message: str) -> None:
    """Raises `error` unless `test(value)`: at once if the value is known, and otherwise from the call."""
    passes = holds(value.as_number() if isinstance(value, integers.SymbolicScalar) else value, test)
    if is_run_time(passes):
        checks.require(passes.integer.agreed("a test"), error, message)
    elif not passes:
        raise FeError(error(message))


def compute(opcode: str, *values: Any) -> Any:
    """Applies an entry of `OPCODES` to the values as floats. A comparison gives a run-time 0 or 1."""
    return scalar_in(tiles.apply(opcode, *(SymbolicFloat.of(value).tile() for value in values)))


def function(opcode: str, *values: Any, pole: type[Exception] = ValueError) -> SymbolicFloat:
    """Applies a function of `math`. The call raises if that makes a NaN of numbers, or an infinity of finite ones."""
    given = [SymbolicFloat.of(value).tile() for value in values]
    result = tiles.apply(opcode, *given)

    def require_any(error: type[Exception], message: str, *tests: Tile) -> None:
        checks.require(functools.reduce(functools.partial(tiles.apply, "or"), tests), error, message)

    domain = f"math domain error: `{opcode}` has no real value there. On a tensor it gives NaN or an infinity"
    if opcode in _WITH_DOMAINS:
        require_any(ValueError, domain, tiles.apply("eq", result, result), *(tiles.apply("ne", x, x) for x in given))
    if opcode in _OVERFLOWING | _WITH_POLES:
        excuses = [tiles.apply("eq", tiles.apply("abs", x), math.inf) for x in given]
        excuses.append(tiles.apply("ne", tiles.apply("abs", result), math.inf))
        if opcode == "pow":
            require_any(pole, "0.0 cannot be raised to a negative power", tiles.apply("ne", given[0], 0), *excuses)
        if opcode in _OVERFLOWING:
            require_any(OverflowError, f"math range error: `{opcode}` overflows. On a tensor it gives inf", *excuses)
        else:
            require_any(ValueError, domain, *excuses)
    return SymbolicFloat(result)


def extreme(opcode: str, first: Any, second: Any) -> Any:
    """Returns Python's `min` or `max` of two numbers, known or not."""
    if not (is_run_time(first) or is_run_time(second)):
        return (min if opcode == "min" else max)(first, second)
    chosen = quotients.extreme(opcode, SymbolicFloat.of(first).tile(), SymbolicFloat.of(second).tile())
    return SymbolicFloat(chosen).like_result_of(first, second)


def scalar_in(tile: Tile) -> SymbolicFloat | integers.SymbolicScalar:
    """Returns the value of a tile of one element."""
    return integer_in(tile) if tile.dtype in tiles.WHOLE_NUMBERS else SymbolicFloat(tile)


def integer_in(tile: Tile) -> integers.SymbolicScalar:
    return integers.SymbolicScalar.of(python_operators.as_expr(tile), concrete=False)
