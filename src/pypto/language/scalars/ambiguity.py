"""Run-time integers on which Ascend PyPTO and Python may disagree, and the checks that refuse a disagreement.

Ascend's `//` and `%` truncate, and its `&`, `|` and `~` are logical. A kernel computes Ascend's value. Beside it each
scalar has a *form*: the same expression, with an `Ambiguity` for each result that Python may give otherwise. Nothing is
checked until the scalar is used, and then only what the use depends on.

For example, `(length + 15) // 16` has the form `q`. As a loop's bound it gives `max(q, 0)` trips. The two quotients
differ only if neither is positive, and then that is 0 for both, so no check is recorded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from pypto.error import value_error
from pypto.ir import expr as ex
from pypto.ir.expr import ZERO, Expr, Var
from pypto.ir.location import NOWHERE, Location
from pypto.language import checks, recording
from pypto.language.scalars.symbols import bound

Outcome = Callable[..., Sequence[Expr]]

_EXPLANATIONS = {
    "/": (
        "`/` on integers truncates in Ascend PyPTO, and gives a float in Python. For Ascend's write `int(a / b)`, or "
        "`a // b` if neither is negative, and for Python's `a / float(b)`"
    ),
    "//": (
        "`//` rounds toward zero in Ascend PyPTO, and down in Python. For Ascend's write `int(a / b)`, and for "
        "Python's `math.floor(a / b)`. To round up, write `(a + b - 1) // b` or `math.ceil(a / b)`"
    ),
    "%": (
        "`%` has the dividend's sign in Ascend PyPTO, and the divisor's in Python. For Ascend's write "
        "`a - int(a / b) * b`, and for Python's `(a % b + b) % b`"
    ),
    "&": (
        "`&` is logical in Ascend PyPTO, and bitwise in Python. For Ascend's write `(a != 0) & (b != 0)`, and for "
        "Python's `a % 2` in place of `a & 1`, or `&` on tensors"
    ),
    "|": (
        "`|` is logical in Ascend PyPTO, and bitwise in Python. For Ascend's write `(a != 0) | (b != 0)`, and for "
        "Python's `a + (a % 2 == 0)` in place of `a | 1`, or `|` on tensors"
    ),
    "~": (
        "`~` is logical in Ascend PyPTO, and bitwise in Python. For Ascend's write `a == 0`, and for Python's `-1 - a`"
    ),
}


class Cause(NamedTuple):
    """The operator on which the two may disagree, and its line."""

    operator: str
    loc: Location

    @classmethod
    def here(cls, operator: str) -> Cause:
        return cls(operator, recording.current().here())

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self.operator]


class Ambiguity(Var):
    """A variable for a result that Python may give otherwise. Its range covers both values.

    `as_position` is the value that a bound, an offset, a size or an index must agree with, and `python` the value for
    any other use. If Ascend's and Python's differ, neither exceeds `most`: `when_different` has that range.
    """

    __slots__ = ("as_position", "cause", "python", "when_different")

    def __init__(self, ascend: Expr, python: Expr, as_position: Expr, cause: Cause, most: int) -> None:
        super().__init__(cause.operator, min(ascend.low, python.low), max(ascend.high, python.high))
        self.python, self.as_position, self.cause = python, as_position, cause
        self.when_different = Var(self.name, self.low, min(self.high, most))


def form_of(ascend: Expr, python: Expr, cause: Cause, as_position: Expr | None = None, most: int = ex.HIGHEST) -> Expr:
    """Returns the form of a result: a new `Ambiguity`, unless the two values are one."""
    return ascend if python == ascend else Ambiguity(ascend, python, as_position or python, cause, most).expr


def ambiguities(*forms: Expr) -> list[Ambiguity]:
    """Returns the ambiguities in the forms, oldest first."""
    return sorted({x for form in forms for x in form.vars if isinstance(x, Ambiguity)}, key=lambda x: x.age)


def in_python(form: Expr, as_position: bool = True) -> Expr:
    """Returns Python's value of a form."""
    return form.substitute({x: x.as_position if as_position else x.python for x in ambiguities(form)})


def _disagreements(
    values: Sequence[Expr], forms: Sequence[Expr], outcome: Outcome | None, as_position: bool
) -> Iterator[tuple[Expr, Expr, Cause]]:
    """Yields Ascend's and Python's value of each part of `outcome(*values)` on which they are not sure to agree."""
    values, forms = (outcome(*values), outcome(*forms)) if outcome else (values, forms)
    for ascend, form in zip(values, forms, strict=True):
        matter = [x for x in ambiguities(form) if x.when_different in form.substitute({x: x.when_different.expr}).vars]
        if matter and (python := in_python(form, as_position)) != ascend:
            yield ascend, python, matter[0].cause


def require(condition: Expr, cause: Cause, *message: str | Expr) -> None:
    """Refuses the kernel or the call unless `condition` holds, and blames the line of the operator."""
    recorder, condition = recording.current(), bound(condition)
    if condition == ZERO:
        value_error(f"{''.join(map(str, message))}{cause.explanation}\n{cause.loc.render()}")
    with recorder.inside(recorder.region, None if cause.loc is NOWHERE else cause.loc):
        checks.require(condition, ValueError, *message, cause.explanation)


def agreed(
    values: Sequence[Expr], forms: Sequence[Expr], what: str, outcome: Outcome | None = None, as_position: bool = True
) -> tuple[Expr, ...]:
    """Returns Ascend's `values` for use in a node, and records a check that Python's would give the same `outcome`."""
    ready = tuple(map(bound, values))
    if recording.active() and values != forms:
        for ascend, python, cause in _disagreements(values, forms, outcome, as_position):
            ascend, python = bound(ascend), bound(python)
            message = f"{what} comes to ", ascend, " in Ascend PyPTO and to ", python, " in Python. "
            require(ex.is_zero(ascend - python), cause, *message)
    return ready
