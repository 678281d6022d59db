"""Python numbers that change from call to call, and that a kernel may only compute with.

Such a number is traced by a proxy, which writes down Python's arithmetic on it. Each call repeats that arithmetic in
Python, so its meaning and its bits are the constant's, and passes the results that became operands as scalars.
Anything else that is done with a proxy *looks* at it, and the trace is done again with a constant.

For `x * (1 / steps)`, where `steps` is an argument, the variant has one FP64 scalar, and each call runs this formula:

    n0 = steps                      # and return None, for another variant, unless it is an int
    n1 = 1 / n0                     # and the same unless this is a finite float
    return (bits_of(n1),)
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var
from pypto.language import recording
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.scalars.kinds import NumberProxy, RunTimeNumber
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.contents import TensorObject
from pypto.tracing.generated import Source
from pypto.tracing.sameness import is_same

MAX_SCALARS = 64  # that one launch passes
MAX_STEPS = 256  # of Python arithmetic in each call
_SMALL = (1 << 31) - 1  # an int up to this is assumed to stay so, which keeps its sums and products from wrapping

_LINEAR = {operator.add, operator.sub, operator.mul, operator.neg, operator.pos}
_PURE = {id(each) for each in (abs, min, max, pow, round, float, int, *filter(callable, vars(math).values()))}

Argument = int | str  # a constant's position in a call, or its keyword
Origin = Hashable  # an `Argument`, or the key of the guard that would read the number


def is_number(value: object) -> bool:
    return type(value) in (int, float)


class Formula(NamedTuple):
    """Computes a variant's scalars from the numbers at `positions` of a call, or None if it does not serve them."""

    positions: tuple[Argument, ...] = ()
    evaluate: Callable[..., tuple[int, ...] | None] = tuple

    def values(self, given: Mapping[Argument, object]) -> tuple[int, ...] | None:
        return self.evaluate(*map(given.get, self.positions))


NO_NUMBERS = Formula()


class Numbers:
    """The proxies of one trace. `limits` has the greatest value of some scalars, by their order."""

    def __init__(self, origins: frozenset[Origin], limits: Mapping[int, int]) -> None:
        self.origins, self._limits = origins, limits
        self.looked_at: set[Origin] = set()
        self.scalars: dict[Var, float] = {}  # with the values of this call
        self.result_extents: list[Expr] = []  # the valid extents that would be a result's shape, if they were known
        self._scalar_origins: dict[Hashable, frozenset[Origin]] = {}
        self._source, self._results = Source(), list[str]()
        self._arguments: dict[Argument, str] = {}
        self._read: dict[Origin, tuple[Callable[[], object], TracedNumber]] = {}

    def argument(self, position: Argument, value: float) -> TracedNumber:
        name = self._arguments[position] = f"a{len(self._arguments)}"
        return self._proxy(name, value, frozenset([position]))

    def read(self, origin: Origin, read: Callable[[], object], value: float) -> TracedNumber:
        """Returns the proxy for an attribute or an item, which each call reads again."""
        if origin not in self._read:
            self._read[origin] = read, self._proxy(f"{self._source.name(read)}()", value, frozenset([origin]))
        return self._read[origin][1]

    def derived(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Returns a proxy for `function(*operands)`, or looks at the operands if a call could not repeat that."""
        proxies = [each for each in operands if type(each) is TracedNumber]
        origins, value = frozenset().union(*(x._origins for x in proxies)), function(*map(_value_of, operands))
        is_followed = is_number(value) and all(each._numbers is self for each in proxies)
        if not is_followed or len(self._source.lines) > 2 * MAX_STEPS or not recording.active():
            return function(*map(look_at, operands))
        names = (x._name if type(x) is TracedNumber else self._source.name(x) for x in operands)
        result = self._proxy(f"{self._source.name(function)}({', '.join(names)})", value, origins)
        result._linear = (function, operands) if function in _LINEAR and type(value) is int else None
        return result

    def _proxy(self, text: str, value: float, origins: frozenset[Origin]) -> TracedNumber:
        name = f"n{len(self._source.lines)}"
        self._source.lines.append(f"{name} = {text}")
        self._require(f"type({name}) is {type(value).__name__}")
        return TracedNumber(self, name, value, origins)

    def _require(self, condition: str) -> None:
        self._source.lines.append(f"if not ({condition}): return None")

    def expr_of(self, number: TracedNumber) -> Expr | None:
        """Returns an int's value or a float's bits. A sum stays a sum, so that `x[i : i + 4]` has a static length."""
        if number._expr is None and number._linear:
            function, operands = number._linear
            parts = [self.expr_of(x) if type(x) is TracedNumber else x for x in operands]
            if all(x is not None and abs(x) <= _SMALL if not isinstance(x, Expr) else _is_small(x) for x in parts):
                number._expr = function(*(ex.as_expr(each) for each in parts))  # type: ignore[arg-type]
        if number._expr is None and len(self.scalars) < MAX_SCALARS:
            number._expr = self._scalar(number)
        return number._expr

    def _scalar(self, number: TracedNumber) -> Expr | None:
        """Makes the number a scalar of the program, if a scalar can hold it."""
        name, value, least, most = number._name, number._value, ex.LOWEST, ex.HIGHEST
        if type(value) is float:
            if not math.isfinite(value):  # operations treat a constant infinity or NaN in ways of their own
                return None
            self._require(f"{name} - {name} == 0")
            bits = self._source.name(struct.Struct("q").unpack), self._source.name(struct.Struct("d").pack)
            name = f"{bits[0]}({bits[1]}({name}))[0]"
        elif not least <= value <= most:
            return None
        else:
            if 0 <= value <= _SMALL:
                least, most = 0, self._limits.get(len(self.scalars), _SMALL)
            self._require(f"{least} <= {name} <= {most}")
        self.scalars[var := Var(f"number{len(self.scalars)}", least, most)] = value
        self._results.append(name)
        self._scalar_origins[var] = number._origins
        recorder = recording.current()
        with recorder.inside(recorder.top):
            recorder.scalars.declare(var)
        return var.expr

    def answer(self, number: TracedNumber, test: Callable[[Any], Any]) -> bool:
        """Returns `test` of the number. The variant serves only the calls that give the same answer."""
        answer = bool(test(number._value))
        self._require(f"{'' if answer else 'not '}{self._source.name(test)}({number._name})")
        return answer

    def keep_sign(self, number: TracedNumber) -> None:
        """Fixes an int's sign, since a negative one indexes from the end, or is refused beside an unsigned tensor."""
        self._require(f"{number._name} {'<' if number._value < 0 else '>='} 0")

    def formula(self) -> Formula:
        """Returns the finished formula. An attribute or an item that the trace has changed counts as looked at."""
        for read, number in self._read.values():
            if not is_same(read(), number._value):
                look_at(number)
        if not self._source.lines:
            return NO_NUMBERS
        self._source.lines.append(f"return ({''.join(f'{name}, ' for name in self._results)})")
        self._source.lines = ["try:", *(f"    {line}" for line in self._source.lines), "except Exception: return None"]
        return Formula(tuple(self._arguments), self._source.function(self._arguments.values()))

    def limits(self, program: ir.Program) -> dict[int, int]:
        """Returns how far each offset can grow and keep its tiles whole, as they would be with a constant."""
        order, found = {var: number for number, var in enumerate(self.scalars)}, dict(self._limits)
        for at, extent in _offsets(program):
            moving = [var for var in at.vars if type(var) is not ir.Placeholder]
            if len(moving) == 1 and (var := moving[0]) in order and (slope := at.slope(var) or 0) > 0:
                most = (extent - 1 - (at - var.expr * slope).high) // slope
                if var.low == 0 and self.scalars[var] <= most < found.get(order[var], var.high):
                    found[order[var]] = most
        return found

    def origins_of(self, variables: Iterable[Hashable]) -> frozenset[Origin]:
        """Returns the numbers that went into these variables of the IR."""
        return frozenset[Origin]().union(*(self._scalar_origins.get(var, ()) for var in variables))

    def deciding_sizes(self, program: ir.Program) -> frozenset[Origin]:
        """Returns the numbers on which the shape of some memory depends."""
        refs = (getattr(node, "ref", None) or getattr(node, "buffer", None) for node in ir.walk(program.body))
        shapes = [each.shape for each in (*program.parameters, *refs) if each]
        return self.origins_of(var for shape in (*shapes, self.result_extents) for x in shape for var in x.vars)


def _is_small(expr: Expr) -> bool:
    return expr.floor >= -_SMALL << 8 and expr.ceiling <= _SMALL << 8


def _offsets(program: ir.Program) -> Iterator[tuple[Expr, int]]:
    for node in ir.walk(program.body):
        if isinstance(node, ir.Load | ir.Store | ir.ReadScalar):
            yield from ((at, size.const) for at, size in zip(node.index, node.ref.shape, strict=True) if size.is_const)
        elif isinstance(node, ir.Remap):
            yield from zip(node.index, node.source.shape, strict=True)


def _value_of(number: Any) -> Any:
    return number._value if type(number) is TracedNumber else number


def look_at(number: Any) -> Any:
    """Returns a proxy's number, which makes it a constant. Any other value is returned as it is."""
    return number.as_constant() if type(number) is TracedNumber else number


def replacement(function: object, operands: Sequence[Any]) -> Callable[..., Any] | None:
    """Returns what to call in place of one of Python's own functions, if it is given a proxy."""
    proxy = next((each for each in operands if type(each) is TracedNumber), None)
    if proxy is None or not all(is_number(_value_of(each)) for each in operands):
        return None
    if function is type:
        return lambda number: number.__class__
    if id(function) not in _PURE or not callable(function):
        return None
    return lambda *args, **kwargs: function(*args, **kwargs) if kwargs else proxy._numbers.derived(function, args)


class TracedNumber(NumberProxy):
    """The proxy. It is no subclass of `int` or `float`, so no C code can read it unnoticed."""

    __slots__ = ("_expr", "_linear", "_name", "_numbers", "_origins", "_value")

    def __init__(self, numbers: Numbers, name: str, value: float, origins: frozenset[Origin]) -> None:
        self._numbers: Numbers = numbers
        self._name, self._value, self._origins = name, value, origins
        self._linear: tuple[Callable[..., Any], Sequence[Any]] | None = None
        self._expr: Expr | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def as_operand(self) -> float | SymbolicScalar | SymbolicFloat:
        if (expr := self._live_expr()) is None:
            return look_at(self)  # type: ignore[no-any-return]
        return SymbolicFloat.from_bits(expr) if type(self._value) is float else SymbolicScalar.of(expr, concrete=False)

    def as_offset(self) -> Expr:
        expr = self._live_expr() if self._value >= 0 else None
        return to_expr(look_at(self)) if expr is None else expr

    def passes(self, test: Callable[[Any], Any]) -> bool:
        return self._numbers.answer(self, test) if self._is_live() else bool(test(look_at(self)))

    def as_constant(self) -> float:
        self._numbers.looked_at |= self._origins
        return self._value

    def _is_live(self) -> bool:
        """Whether the proxy belongs to this trace. One that a program has kept from another is a plain number."""
        return (recorder := recording.active()) is not None and recorder.numbers is self._numbers

    def _live_expr(self) -> Expr | None:
        if not self._is_live():
            return None
        if type(self._value) is int:
            self._numbers.keep_sign(self)
        expr: Expr | None = self._numbers.expr_of(self)
        return expr

    def __getattr__(self, name: str) -> Any:
        return getattr(look_at(self) if hasattr(self._value, name) else self._value, name)


def _arithmetic(function: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: TracedNumber, *others: Any) -> Any:
        if not all(type(_value_of(each)) in (int, float, bool) for each in others):
            return _with_other(function, self, others[0], is_reflected)
        return self._numbers.derived(function, (*others, self) if is_reflected else (self, *others))

    return method


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: _with_other(function, self, other, False)


def _with_other(function: Callable[..., Any], number: TracedNumber, other: Any, is_reflected: bool) -> Any:
    """Applies an operator. A tensor or a run-time number takes the proxy, and anything else needs its value."""
    if isinstance(other, TensorObject | RunTimeNumber):
        return NotImplemented
    operands = look_at(number), look_at(other)
    return function(*operands[:: -1 if is_reflected else 1])


def _looking(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(look_at(self), *args)


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]:
    setattr(TracedNumber, f"__{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), is_reflected=False))
    setattr(TracedNumber, f"__r{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), is_reflected=True))
for _name in ["neg", "pos", "abs", "invert"]:
    setattr(TracedNumber, f"__{_name}__", _arithmetic(getattr(operator, _name), is_reflected=False))
for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    setattr(TracedNumber, f"__{_name}__", _comparison(getattr(operator, _name)))
_LOOKS = (bool, int, float, complex, hash, repr, str, format, round, divmod, operator.index, math.trunc, math.floor)
for _function in (*_LOOKS, math.ceil):
    setattr(TracedNumber, f"__{_function.__name__}__", _looking(_function))
TracedNumber.__reduce_ex__ = _looking(lambda value, _: (type(value), (value,)))  # type: ignore[method-assign]
