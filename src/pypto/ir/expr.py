"""Signed 64-bit scalar expressions, kept as a constant plus a weighted sum of atoms.

Equal sums are equal objects, so `(i + 1) * T - i * T` is the constant `T`. Every constructor simplifies with what
is known of its operands' ranges, which is how bounds checks disappear from generated code. Sums and products wrap,
and no simplification assumes that they do not.

An expression is walked as a tree, so whatever builds one on another without end stops at one that `is_large`.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeAlias, cast

LOWEST, HIGHEST = -(1 << 63), (1 << 63) - 1

MAX_SIZE, MAX_TERMS = 64, 12
_MAX_PRODUCTS = 1024  # that two sums are multiplied out into
_MAX_CANDIDATES = 8  # of a `min` or `max` that is merged into another, where all are compared in pairs

OpKind = Literal["mul", "div", "mod", "min", "max", "nonneg", "zero", "select"]

_ages = itertools.count()


def wrap(value: int) -> int:
    return (value - LOWEST) % (1 << 64) + LOWEST


def _range(low: int, high: int) -> tuple[int, int]:
    """Returns the range, or the full 64-bit range if a value in it may have wrapped."""
    return (low, high) if low >= LOWEST and high <= HIGHEST else (LOWEST, HIGHEST)


class Atom:
    """A variable or a non-linear operation. Its `age`, which orders terms, exceeds that of all it mentions."""

    __slots__ = ("__weakref__", "age", "high", "low", "size", "vars")
    age: int
    size: int
    low: int
    high: int
    vars: frozenset[Var]

    @property
    def expr(self) -> Expr:
        return Expr(0, ((self, 1),))


class Var(Atom):
    """A named run-time value. Wherever it is in scope it lies between `least` and `most`, read without wrapping."""

    __slots__ = ("least", "most", "name")

    def __init__(self, name: str, least: Like = LOWEST, most: Like = HIGHEST, age: int | None = None):
        self.name, self.least, self.most = name, as_expr(least), as_expr(most)
        self.low = max(self.least.floor, LOWEST)
        self.high = max(min(self.most.ceiling, HIGHEST), self.low)
        self.age = next(_ages) if age is None else age
        self.vars, self.size = frozenset({self}), 1

    @classmethod
    def below(cls, name: str, extent: Expr) -> Var:
        """A variable from 0 to `extent - 1`, such as a loop's counter."""
        # It has a value only if the extent is positive, so for `max(n, 0)` its bound can be the simpler `n - 1`.
        match extent.atom:
            case Op(kind="max", args=(inner, other)) if other == ZERO and inner.floor >= LOWEST:
                extent = inner
        return cls(name, 0, _unwrapped_sum(extent, 1, ONE, -1) if extent.floor >= LOWEST else HIGHEST - 1)

    def __repr__(self) -> str:
        return self.name


class Op(Atom):
    """A non-linear function of expressions. `div` and `mod` truncate, and give 0 for a zero divisor."""

    __slots__ = ("args", "kind")
    __match_args__ = ("kind", "args")
    kind: OpKind
    args: tuple[Expr, ...]

    def __repr__(self) -> str:
        return self.show(repr)

    def show(self, argument: Callable[[Expr], str]) -> str:
        return f"{self.kind}({', '.join(map(argument, self.args))})"


_interned: weakref.WeakValueDictionary[tuple[OpKind, tuple[Expr, ...]], Op] = weakref.WeakValueDictionary()


def _op(kind: OpKind, args: tuple[Expr, ...], low: int, high: int) -> Expr:
    if low == high:
        return Expr(wrap(low))
    op = Op()
    op.kind, op.args, op.age = kind, args, next(_ages)
    op.low, op.high = _range(low, high)
    op.vars, op.size = frozenset().union(*(arg.vars for arg in args)), sum(arg.size for arg in args)
    return _interned.setdefault((kind, args), op).expr


class Symbolic:
    """An object that stands for an expression wherever an int can. `extents.py` has the one kind."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr


class Expr:
    """A constant plus a weighted sum of atoms.

    Its value lies between `low` and `high`. Before wrapping, the sum lies between `floor` and `ceiling`.

    `size` counts its sums and variables, as often as they would be written out.
    """

    __slots__ = ("_hash", "ceiling", "const", "floor", "high", "low", "size", "terms", "vars")

    def __init__(self, const: int, terms: tuple[tuple[Atom, int], ...] = ()) -> None:
        self.const, self.terms = const, terms
        low = high = const
        self.size = 1
        for atom, weight in terms:
            low += weight * (atom.low if weight > 0 else atom.high)
            high += weight * (atom.high if weight > 0 else atom.low)
            self.size += atom.size
        self.vars: frozenset[Var] = (
            terms[0][0].vars if len(terms) == 1 else frozenset().union(*[atom.vars for atom, _ in terms])
        )
        self.floor, self.ceiling = low, high
        self.low, self.high = _range(low, high)
        self._hash = hash((const, terms))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.const == other.const and self.terms == other.terms

    def __repr__(self) -> str:
        return self.show(repr)

    @property
    def is_const(self) -> bool:
        return not self.terms

    @property
    def is_large(self) -> bool:
        """Whether the expression is too large to be inlined into others, and belongs in a register."""
        return self.size > MAX_SIZE or len(self.terms) > MAX_TERMS

    @property
    def atom(self) -> Atom | None:
        """The expression's only atom, if it is exactly that: weight 1 and no constant."""
        return self.terms[0][0] if self.const == 0 and len(self.terms) == 1 and self.terms[0][1] == 1 else None

    def __add__(self, other: Like) -> Expr:
        if isinstance(other, int):
            return Expr(wrap(self.const + other), self.terms) if other else self
        other = as_expr(other)
        if not (self.terms and other.terms):
            return Expr(wrap(self.const + other.const), self.terms or other.terms)
        return _total(self, [(other, 1)])

    def __mul__(self, other: Like) -> Expr:
        if isinstance(other, int):
            if other == 1:
                return self
            scaled = ((atom, wrap(weight * other)) for atom, weight in self.terms)
            return Expr(wrap(self.const * other), tuple(term for term in scaled if term[1]))
        other = as_expr(other)
        if other.is_const or self.is_const:
            return self * other.const if other.is_const else other * self.const
        if len(self.terms) * len(other.terms) > _MAX_PRODUCTS:
            return _op("mul", (self, other), LOWEST, HIGHEST)
        # Multiplied out, so that `(i + 1) * n - i * n` cancels.
        products = ((_product(a, b), v * w) for a, v in self.terms for b, w in other.terms)
        return _total(self * other.const + (other - other.const) * self.const, products)

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Like) -> Expr:
        return self + -other if isinstance(other, int) else _total(self, [(as_expr(other), -1)])

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Like) -> Expr:
        return _divide(self, as_expr(other))

    def __mod__(self, other: Like) -> Expr:
        return _modulo(self, as_expr(other))

    def split(self, variables: frozenset[Var]) -> tuple[Expr, Expr]:
        """The terms that mention `variables`, and the rest."""
        with_them = tuple(term for term in self.terms if term[0].vars & variables)
        without = tuple(term for term in self.terms if not term[0].vars & variables)
        return Expr(0, with_them), Expr(self.const, without)

    def slope(self, var: Var) -> int | None:
        """How much the expression grows per step of `var`; None unless that is one constant."""
        if any(atom is not var and var in atom.vars for atom, _ in self.terms):
            return None
        return dict(self.terms).get(var, 0)

    def substitute(self, values: Mapping[Var, Expr]) -> Expr:
        if not self.terms or values.keys().isdisjoint(self.vars):
            return self
        done: dict[Atom, Expr] = {}

        def of_atom(atom: Atom) -> Expr:
            if isinstance(atom, Var):
                return values.get(atom) or atom.expr
            assert isinstance(atom, Op)
            if atom not in done:
                touched = any(var in values for var in atom.vars)
                done[atom] = build(atom.kind, *map(of_sum, atom.args)) if touched else atom.expr
            return done[atom]

        def of_sum(expr: Expr) -> Expr:
            return _total(as_expr(expr.const), [(of_atom(atom), weight) for atom, weight in expr.terms])

        return of_sum(self)

    def show(self, name: Callable[[Var], str], operation: Callable[[Op], str] | None = None) -> str:
        parts = []
        for atom, weight in self.terms:
            text = name(atom) if isinstance(atom, Var) else (operation or _spelling(name))(cast(Op, atom))
            parts.append(text if weight == 1 else f"-{text}" if weight == -1 else f"{weight}*{text}")
        if self.const or not parts:
            parts.append(str(self.const))
        return " + ".join(parts).replace("+ -", "- ")


Like: TypeAlias = Expr | int | Symbolic


def _total(start: Expr, parts: Iterable[tuple[Expr, int]]) -> Expr:
    """`start`, plus each part times its weight."""
    const, weights = start.const, dict(start.terms)
    for part, scale in parts:
        const += part.const * scale
        for atom, weight in part.terms:
            weights[atom] = wrap(weights.get(atom, 0) + weight * scale)
    terms = sorted((term for term in weights.items() if term[1]), key=lambda term: term[0].age)
    return Expr(wrap(const), tuple(terms))


def _spelling(name: Callable[[Var], str]) -> Callable[[Op], str]:
    return lambda op: op.show(lambda arg: arg.show(name))


ZERO, ONE = Expr(0), Expr(1)


@functools.lru_cache(maxsize=4096)
def _constant(value: int) -> Expr:
    return Expr(wrap(value))


def as_expr(value: Like) -> Expr:
    return value if isinstance(value, Expr) else value.expr if isinstance(value, Symbolic) else _constant(value)


def as_exprs(values: Iterable[Like]) -> tuple[Expr, ...]:
    return tuple(map(as_expr, values))


def product(values: Iterable[Like]) -> Expr:
    return functools.reduce(Expr.__mul__, values, ONE)


def factors(atom: Atom) -> list[Atom]:
    """Returns the atoms whose product is `atom`, oldest first."""
    parts = [arg.atom for arg in atom.args] if isinstance(atom, Op) and atom.kind == "mul" else [None]
    return [x for part in parts if part for x in factors(part)] if all(parts) and atom.size <= MAX_SIZE else [atom]


def _product(a: Atom, b: Atom) -> Expr:
    """Multiplies the factors from the oldest on, so that `(a * b) * c` is `a * (b * c)`."""
    first, *others = sorted(factors(a) + factors(b), key=lambda atom: atom.age)
    result = first.expr
    for factor in others:
        corners = [x * y for x in (result.low, result.high) for y in (factor.low, factor.high)]
        result = _op("mul", (result, factor.expr), min(corners), max(corners))
    return result


def truncated_quotient(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _multiples(a: Expr, divisor: int) -> tuple[Expr, Expr] | None:
    """`(q, r)` with `a == q * divisor + r`, where `q` may be taken out of a truncating division."""
    whole = tuple((atom, weight // divisor) for atom, weight in a.terms if weight % divisor == 0)
    quotient = Expr(a.const // divisor, whole)
    rest = a - quotient * divisor
    in_range = (a.low, a.high) != (LOWEST, HIGHEST)
    return (quotient, rest) if in_range and (rest == ZERO or (a.low >= 0 and rest.low >= 0)) else None


def _divide(a: Expr, b: Expr) -> Expr:
    if not b.is_const:
        size = max(-a.low, a.high)
        return _op("div", (a, b), 0 if a.low >= 0 and b.low >= 0 else -size, size)
    if b.const in (0, 1, -1):
        return a * b.const
    quotient = ZERO
    if b.const > 0 and (parts := _multiples(a, b.const)):
        quotient, a = parts
    # What a reshape leaves: `(64 * head + column) // 256` is `head // 4`.
    for _, weight in a.terms if b.const > 0 and a.low >= 0 else ():
        if (
            1 < weight < b.const
            and b.const % weight == 0
            and (parts := _multiples(a, weight))
            and parts[1].high < weight
        ):
            return quotient + parts[0] // (b.const // weight)
    match a.atom:
        case Op("div", (inner, first)) if first.is_const and first.const > 0 and 0 < first.const * b.const <= HIGHEST:
            return quotient + inner // (first * b)
    low, high = sorted(truncated_quotient(end, b.const) for end in (a.low, a.high))
    return quotient + _op("div", (a, b), low, high)


def _modulo(a: Expr, b: Expr) -> Expr:
    if b.is_const and b.const in (0, 1, -1):
        return ZERO
    if b.is_const and a.is_const:
        return a - a // b * b
    if b.is_const and b.const > 0 and (parts := _multiples(a, b.const)):
        a = parts[1]
    if a.low >= 0 and a.high < b.low:
        return a
    size = max(-b.low, b.high, 1) - 1
    return _op("mod", (a, b), max(min(a.low, 0), -size), min(max(a.high, 0), size))


def _extreme(kind: Literal["min", "max"], values: tuple[Like, ...]) -> Expr:
    def beats(a: Expr, b: Expr) -> bool:
        return proves_at_most(a, b) if kind == "min" else proves_at_most(b, a)

    exprs, pick = as_exprs(values), min if kind == "min" else max
    if not any(value.terms for value in exprs):
        return _constant(pick(value.const for value in exprs))
    kept: list[Expr] = []
    for value in exprs:
        nested = op.args if isinstance(op := value.atom, Op) and op.kind == kind else ()
        for arg in nested if 0 < len(nested) < _MAX_CANDIDATES else (value,):
            if not any(beats(other, arg) for other in kept):
                kept = [other for other in kept if not beats(arg, other)] + [arg]
    if len(kept) == 1:
        return kept[0]
    kept.sort(key=lambda arg: (arg.is_const, [(atom.age, weight) for atom, weight in arg.terms], arg.const))
    return _op(kind, tuple(kept), pick(arg.low for arg in kept), pick(arg.high for arg in kept))


def minimum(*values: Like) -> Expr:
    return _extreme("min", values)


def maximum(*values: Like) -> Expr:
    return _extreme("max", values)


def clamp(value: Expr, limit: Like) -> Expr:
    """`value` brought into `[0, limit]`."""
    return maximum(minimum(value, limit), 0)


def is_nonneg(value: Expr) -> Expr:
    """1 if `value >= 0`, else 0."""
    if proves_nonneg(value):
        return ONE
    return ZERO if proves_nonneg(-1 - value) else _op("nonneg", (value,), 0, 1)


def at_most(a: Expr, b: Expr) -> Expr:
    """1 if `a <= b`, else 0."""
    if b.low - a.high >= LOWEST and b.high - a.low <= HIGHEST:
        return is_nonneg(b - a)
    return is_zero(minimum(a, b) - a)  # the difference might wrap


def is_zero(value: Expr) -> Expr:
    if value.low >= 0 and value.high <= 1:
        return 1 - value
    if value.low > 0 or value.high < 0:
        return ZERO
    return _op("zero", (value if value.terms[-1][1] > 0 else -value,), 0, 1)


def truth(value: Expr) -> Expr:
    return 1 - is_zero(value)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    condition = truth(condition)
    if condition.is_const or then == otherwise:
        return then if condition.const else otherwise
    return _op("select", (condition, then, otherwise), min(then.low, otherwise.low), max(then.high, otherwise.high))


_BUILDERS: dict[OpKind, Callable[..., Expr]] = {
    "mul": Expr.__mul__,
    "div": _divide,
    "mod": _modulo,
    "min": minimum,
    "max": maximum,
    "nonneg": is_nonneg,
    "zero": is_zero,
    "select": select,
}


def build(kind: OpKind, *args: Expr) -> Expr:
    return _BUILDERS[kind](*args)


def proves_at_most(a: Expr, b: Expr) -> bool:
    """Whether `a <= b` for certain."""
    if a.high <= b.low or a == b:
        return True
    # Wrapping the other way would lower `a` or raise `b`, which does no harm.
    keeps_order = a.floor >= LOWEST and b.ceiling <= HIGHEST
    return keeps_order and a.low <= b.high and _never_negative(_unwrapped_sum(b, 1, a, -1))


def proves_nonneg(value: Expr) -> bool:
    """Whether `value >= 0` for certain."""
    if value.low >= 0 or not _never_negative(value):
        return value.low >= 0
    return value.ceiling <= HIGHEST or _never_negative(_unwrapped_sum(ONE, HIGHEST, value, -1))


def _unwrapped_sum(a: Expr, v: int, b: Expr, w: int) -> Expr:
    """Returns `a * v + b * w` in unbounded integers, for proofs only."""
    weights = {atom: weight * v for atom, weight in a.terms}
    for atom, weight in b.terms:
        weights[atom] = weights.get(atom, 0) + weight * w
    terms = sorted((term for term in weights.items() if term[1]), key=lambda term: term[0].age)
    return Expr(a.const * v + b.const * w, tuple(terms))


@functools.lru_cache(maxsize=1 << 14)
def _never_negative(value: Expr, depth: int = 6) -> bool:
    """Whether the sum, before wrapping, is at least 0 by the bounds of its atoms. The youngest is eliminated first."""
    if value.floor >= 0:
        return True
    if value.ceiling < 0 or depth == 0:
        return False
    atom, weight = value.terms[-1]
    rest = Expr(value.const, value.terms[:-1])

    def holds_at(bound: Expr) -> bool:
        return _never_negative(_unwrapped_sum(rest, 1, bound, weight), depth - 1)

    def holds_at_wrapped(bound: Expr) -> bool:
        return (bound.ceiling <= HIGHEST if weight > 0 else bound.floor >= LOWEST) and holds_at(bound)

    match atom:
        case Var():
            return holds_at(atom.least if weight > 0 else atom.most)
        case Op("min" | "max", args):
            return (any if (atom.kind == "max") == (weight > 0) else all)(map(holds_at_wrapped, args))
        case Op("div", (dividend, divisor)) if divisor.is_const and divisor.const > 0 and dividend.low >= 0:
            scaled, slack = _unwrapped_sum(rest, divisor.const, dividend, weight), divisor.const - 1
            # The quotient loses up to `slack`; and a whole number that exceeds -1 is not negative.
            return _never_negative(_unwrapped_sum(scaled, 1, ONE, slack * (1 - max(weight, 0))), depth - 1)
    return holds_at(Expr(atom.low if weight > 0 else atom.high))
