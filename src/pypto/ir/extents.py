"""Dynamic extents: the sizes of a tile's axes that follow from the sizes of the call's tensors.

`x * 2`, for an `x` of `[n, 768]`, is one tile of shape `(n, 768)`. A `DynamicExtent` stands in a shape where an int
would, so that one piece of code serves both:

    n * 768 // 64     is the extent `12*n`
    n == m            only if they are the same expression
    n > 1             always: the axis is a real one, which a call may leave with one element or none
    n > 64            while tracing, as in the traced call, which becomes a condition of the variant.
                      In a pass, always: the code must serve any size, as that of a large tile serves any valid extent

A pass that needs a number, to weigh one choice against another, takes `nominal`. So no code depends on the traced call.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias

from pypto.error import not_static
from pypto.ir import expr as ex
from pypto.ir.expr import ZERO, Expr, Var, as_expr

NOMINAL = 1024  # what a dynamic size is taken to be, where costs are compared
_UNBOUNDED = 1 << 32


class Decider(Protocol):
    """The trace in progress, which knows the sizes of the traced call."""

    def decide(self, condition: Expr) -> bool | None:
        """Returns whether a condition holds, or None if it is about other sizes than this trace's."""

    def note_obstacle(self, difference: Expr | None) -> None:
        """Is told of what may make the trace fail: two extents taken to differ, or with None, one needed as an int."""


class _Deciding(threading.local):
    decider: Decider | None = None


thread = _Deciding()


def _decided(condition: Expr) -> bool | None:
    if condition.is_const:
        return bool(condition.const)
    return thread.decider.decide(condition) if thread.decider else None


def _arithmetic(compute: Callable[[Expr, Expr], Expr]) -> tuple[Any, Any]:
    """Returns an operator's method and its reflected one. With a plain expression, they give one."""

    def method(self: DynamicExtent, other: Size | Expr, order: int = 1) -> Any:
        if not isinstance(other, int | DynamicExtent | Expr):
            return NotImplemented
        result = compute(*(self.expr, as_expr(other))[::order])
        return result if isinstance(other, Expr) else size_of(result)

    return method, lambda self, other: method(self, other, -1)


def _floor_quotient(a: Expr, b: Expr) -> Expr:
    """Returns `a // b` as Python has it, for a positive `b`."""
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if b.is_const and all(weight > 0 for _, weight in a.terms):
        return (a - a.const + a.const % b.const) // b + a.const // b.const
    if b.is_const and all(weight < 0 for _, weight in a.terms):
        return -_floor_quotient(b - 1 - a, b)
    return a // b - (1 - ex.is_nonneg(a % b))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = a - _floor_quotient(a, b) * b
    return ZERO if _decided(ex.is_zero(rest)) else rest


class DynamicExtent(ex.Symbolic):
    """An expression of the arguments' sizes that is not a constant. `size_of` makes one."""

    __slots__ = ()

    __add__, __radd__ = _arithmetic(Expr.__add__)
    __sub__, __rsub__ = _arithmetic(Expr.__sub__)
    __mul__, __rmul__ = _arithmetic(Expr.__mul__)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_quotient)
    __mod__, __rmod__ = _arithmetic(_remainder)

    def __neg__(self) -> DynamicExtent:
        return DynamicExtent(-self.expr)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | DynamicExtent):
            return NotImplemented
        if not (is_same := self.expr == as_expr(other)) and thread.decider and as_expr(other) not in (ZERO, ex.ONE):
            thread.decider.note_obstacle(self.expr - other)
        return is_same

    def __hash__(self) -> int:
        return hash(self.expr)

    def __repr__(self) -> str:
        return repr(self.expr)

    def __le__(self, other: Size) -> bool:
        return _is_at_most(self, other)

    def __ge__(self, other: Size) -> bool:
        return _is_at_most(other, self)

    def __lt__(self, other: Size) -> bool:
        return not _is_at_most(other, self)

    def __gt__(self, other: Size) -> bool:
        return not _is_at_most(self, other)

    def __bool__(self) -> bool:
        return _grows(self) or _decided(ex.truth(self.expr)) is not False

    def __index__(self) -> NoReturn:
        if thread.decider:
            thread.decider.note_obstacle(None)
        not_static(f"the size `{self}` is known only at run time, and is needed while compiling", self.expr.vars)


Size: TypeAlias = int | DynamicExtent
Shape: TypeAlias = tuple[Size, ...]


def _grows(size: Size) -> bool:
    return isinstance(size, DynamicExtent) and all(weight > 0 for _, weight in size.expr.terms)


def _is_at_most(a: Size, b: Size) -> bool:
    if (_grows(a) and isinstance(b, int) and 0 <= b <= 1) or (_grows(b) and isinstance(a, int) and 1 <= a <= 2):
        return isinstance(a, int)
    if (answer := _decided(ex.is_nonneg(as_expr(b) - a))) is not None:
        return answer
    is_against_int = (_grows(a) and isinstance(b, int)) or (_grows(b) and isinstance(a, int))
    return isinstance(a, int) if is_against_int else nominal(a) <= nominal(b)


def is_never_negative(size: Expr) -> bool:
    """Whether sums and products alone make `size`, which is then a size whatever its variables are."""
    atoms = (factor for atom, _ in size.terms for factor in ex.factors(atom))
    return size.const >= 0 and all(weight > 0 for _, weight in size.terms) and all(atom.low >= 0 for atom in atoms)


def size_of(expr: Expr) -> Size:
    return expr.const if expr.is_const else DynamicExtent(expr)


def shape_of(extents: Iterable[Expr]) -> Shape:
    return tuple(map(size_of, extents))


def is_dynamic(shape: Iterable[Size]) -> bool:
    return any(isinstance(size, DynamicExtent) for size in shape)


def is_unbounded(extent: Expr) -> bool:
    """Whether a valid extent goes with a dynamic axis, and so has no bound that is of any use."""
    return extent.high >= _UNBOUNDED


def largest(size: Size) -> int:
    return size if isinstance(size, int) else max(size.expr.high, _UNBOUNDED)


def nominal(size: Size | Expr) -> int:
    """Returns a size for estimates of cost. That of a valid extent is its bound, if it has one."""
    if isinstance(size, int):
        return size
    if not is_unbounded(expr := as_expr(size)):
        return expr.high
    return max(expr.substitute({var: as_expr(NOMINAL * (var.high > 0)) for var in expr.vars}).const, 1)


def nominal_count(shape: Iterable[Size]) -> int:
    return math.prod(map(nominal, shape))


def exact_quotient(a: Expr, b: Expr) -> Expr | None:
    """Returns the `q` for which `a == q * b` as polynomials, if there is one."""

    def leading(value: Expr) -> tuple[list[ex.Atom], int]:
        monomials = ((ex.factors(atom), weight) for atom, weight in value.terms)
        return max(monomials, key=lambda term: (len(term[0]), [x.age for x in term[0]]), default=([], value.const))

    quotient, (divisors, scale) = ZERO, leading(b)
    for _ in range(4 * ex.MAX_TERMS):
        if a == ZERO:
            return quotient
        atoms, weight = leading(a)
        if not scale or weight % scale or any(atoms.count(x) < divisors.count(x) for x in divisors):
            return None
        for each in divisors:
            atoms.remove(each)
        step = ex.product(atom.expr for atom in atoms) * (weight // scale)
        quotient, a = quotient + step, a - step * b
    return None


def solved(difference: Expr) -> tuple[Var, Expr] | None:
    """Returns a variable and its value, such that `difference` is 0. The youngest variable is tried first."""
    for atom, weight in reversed(difference.terms):
        rest = atom.expr * weight - difference
        value = exact_quotient(rest, as_expr(weight)) if atom not in rest.vars else None
        if isinstance(atom, Var) and value and is_never_negative(value):
            return atom, value
    return None


def reshape_runs(old: Sequence[Size], new: Sequence[Size]) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the shortest runs of old axes and of new ones that hold the same elements, without axes of extent 1.

    From `[2, 3, 4]` to `[6, 2, 2]` they are `([0, 1], [0])` and `([2], [1, 2])`.
    """
    olds, news = ([axis for axis, extent in enumerate(shape) if extent != 1] for shape in (old, new))
    last = []
    while olds[1:] and news[1:] and old[olds[-1]] == new[news[-1]]:  # even if the rest agree only at run time
        last.append(([olds.pop()], [news.pop()]))
    while olds and news:
        left, right = [olds.pop(0)], [news.pop(0)]
        while olds or news:
            have, want = math.prod(old[axis] for axis in left), math.prod(new[axis] for axis in right)
            if have == want and olds and news:
                break
            is_short = exact_quotient(as_expr(have), as_expr(want)) if is_dynamic([have, want]) else want < have
            run, rest = (right, news) if news and (is_short or not olds) else (left, olds)
            run.append(rest.pop(0))
        yield left, right
    yield from reversed(last)
