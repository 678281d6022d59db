"""What a trace knows and assumes of the arguments' dynamic sizes, once it computes on a whole axis.

In `x + y`, on `[n, 8]` and `[m, 8]`, torch wants `n == m`, or else one of them to be 1. The traced call shows which.
The answer becomes a *condition*, which a later call must meet to use this variant. A condition that gives one size in
terms of others, as `m = n` does, is used from the start of the next trace, so that both have one variable.

A kernel that only takes static tiles of its dynamic axes has no conditions. Its branches on sizes run at run time.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Set

from pypto.error import not_static
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ONE, ZERO, Expr, Op, Var, as_expr
from pypto.ir.extents import DynamicExtent, Size, is_never_negative, solved
from pypto.ir.location import Location
from pypto.ir.sizes import is_possible

Axis = tuple[int, int]  # of an argument: its number, and that of the axis


def size_variable(name: str) -> Var:
    return Var(name, 0, ir.MAX_EXTENT)


class DynamicSizes:
    """The dynamic sizes of one compile. They last through all of its traces."""

    def __init__(self, equates: bool = True) -> None:
        self._equates = equates  # or else an equality is a condition like any other, which takes no second trace
        self.variables: dict[Axis, Var] = {}
        self.equalities: dict[Var, Expr] = {}
        self.starts_with_whole_axes = False
        self.why_static = ""  # the refusal that made some constant, if one did
        self._hints: dict[Var, Expr] = {}  # their values in the traced call
        self.begin_trace()

    def begin_trace(self) -> None:
        self.has_whole_axes = self.starts_with_whole_axes  # the kernel computes on a dynamic axis
        self.has_new_equality = False
        self.conditions: dict[Expr, Location] = {}
        self.last_mismatch: Expr | None = None  # of two extents taken to differ, which this call has equal
        self._extents: dict[DynamicExtent, Location] = {}

    def extent(self, axis: Axis, name: str, size: int) -> Expr:
        """Returns the extent of an argument's dynamic axis, which has `size` in the traced call."""
        var = self.variables.setdefault(axis, size_variable(name))
        self._hints[var] = as_expr(size)
        return self.equalities.get(var, var.expr)

    def covers(self, *exprs: Expr) -> bool:
        return all(expr.vars <= self._hints.keys() for expr in exprs)

    def hint(self, size: ex.Like) -> int:
        return as_expr(size).substitute(self._hints).const

    def resolved(self, expr: Expr, loc: Location) -> Expr:
        """Returns `expr` with each choice in it made as in the traced call: `min(n, 512)` gives `n`, if `n <= 512`."""

        def holds(difference: Expr) -> bool:
            answer = self.hint(difference) >= 0
            if not is_never_negative(known := difference if answer else -1 - difference):
                self._assume(ex.is_nonneg(known), loc)
            return answer

        def of_atom(atom: ex.Atom) -> Expr:
            if not isinstance(atom, Op):
                return atom.expr
            if atom.kind == "select":
                return self.resolved(atom.args[1 if self.decide(atom.args[0], loc) else 2], loc)
            args = [self.resolved(arg, loc) for arg in atom.args]
            match atom.kind:
                case "min" | "max":
                    best = {"min": min, "max": max}[atom.kind](args, key=lambda x: (self.hint(x), _tie(atom, x)))
                    for other in args:
                        holds((other - best) * (1 if atom.kind == "min" else -1))
                    return best
                case "nonneg":
                    return as_expr(int(holds(args[0])))
                case "zero":
                    return as_expr(int(self._is_zero(args[0], loc)))
            return ex.build(atom.kind, *args)

        return sum((of_atom(atom) * weight for atom, weight in expr.terms), as_expr(expr.const))

    def decide(self, condition: Expr, loc: Location) -> bool:
        """Returns whether `condition` is non-zero in the traced call, and assumes that it is so in every call."""
        return not self._is_zero(self.resolved(condition, loc), loc)

    def _is_zero(self, value: Expr, loc: Location) -> bool:
        if self.hint(value):
            self._assume(ex.truth(value), loc)
        elif not (self._equates and self.equate(value)):
            self._assume(ex.is_zero(value), loc)
        return not self.hint(value)

    def _assume(self, condition: Expr, loc: Location) -> None:
        if condition != ONE:
            self.conditions.setdefault(condition, loc)

    def equate(self, difference: Expr) -> bool:
        """Makes `difference` 0 in later traces, if it can be solved for a variable. Returns whether it is."""
        difference = difference.substitute(self.equalities)
        if solution := solved(difference):
            found = dict([solution])
            self.equalities = {var: value.substitute(found) for var, value in self.equalities.items()} | found
            self.has_new_equality = True
        return bool(solution) or difference == ZERO

    def agree(self, a: Size, b: Size, loc: Location) -> bool:
        """Returns whether two extents are equal in the traced call. If so, they are assumed to be in every call."""
        return a == b or (self.hint(a) == self.hint(b) and self._is_zero(as_expr(a - b), loc))

    def note_mismatch(self, difference: Expr) -> None:
        if self.covers(difference) and not self.hint(difference):
            self.last_mismatch = difference

    def make_static(self, variables: Set[Hashable], why: str) -> bool:
        """Gives those variables, or else all, their traced values in later traces. Returns whether any was dynamic."""
        free = [var for var in self._hints if var not in self.equalities]
        for var in [var for var in free if var in variables] or free:
            self.equate(var.expr - self._hints[var])
            self.why_static = why
        return bool(free)

    def note_tile(self, tile: ir.Tile, loc: Location) -> None:
        """Takes note of a tile's dynamic extents, and makes it wholly valid along those where the traced call does."""
        for axis, size in enumerate(tile.shape):
            if not isinstance(size, DynamicExtent):
                continue
            if size not in self._extents and not self.decide(ex.is_nonneg(size.expr), loc):
                not_static(f"an axis would have {size} elements, which is {self.hint(size)}", size.expr.vars)
            self._extents.setdefault(size, loc)
            if (valid := tile.valid[axis]) != size.expr and self.covers(valid):
                tile.valid = (*tile.valid[:axis], self.resolved(valid, loc), *tile.valid[axis + 1 :])

    def checks(self) -> Iterator[ir.Check]:
        """Yields the conditions as checks, for a program that runs with nothing to pick its variant, as in export."""
        for condition, loc in self.conditions.items():
            message = f"the kernel was compiled for sizes with which `{condition}` holds, and these are others"
            yield ir.Check(condition, "ValueError", (message,), loc=loc)
        for size, loc in self._extents.items():
            if any(isinstance(atom, Op) and atom.kind == "mul" for atom, _ in size.expr.terms):
                yield ir.Check(is_possible(size.expr), "OverflowError", (f"no axis can have {size} elements",), loc=loc)

    def all_conditions(self) -> list[Expr]:
        return [*(ex.is_zero(var.expr - value) for var, value in self.equalities.items()), *self.conditions]


def _tie(extreme: Op, operand: Expr) -> int:
    """Of two operands that are equal in the traced call, prefers the one that varies, as `n` in `min(n, 512)`."""
    return int(operand.is_const) * (1 if extreme.kind == "min" else -1)
