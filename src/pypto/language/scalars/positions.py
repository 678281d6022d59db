"""The user's ints and scalars as bounds, offsets, sizes and indices."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pypto.error import not_static, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir.expr import Expr
from pypto.ir.extents import DynamicExtent, Size
from pypto.language import argument_errors, recording
from pypto.language.scalars.ambiguity import Outcome, agreed
from pypto.language.scalars.arithmetic import Integer, Readings, merged
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.scalars.kinds import NumberProxy
from pypto.language.scalars.overflow import in_64_bits


def _position(value: object, what: str) -> Integer:
    if isinstance(value, DynamicExtent):
        return Integer.of(value.expr)
    if isinstance(value, argument_errors.KernelTensor):
        value = value.as_position()
    if isinstance(value, numbers.Integral):
        return Integer.of(value.as_offset() if isinstance(value, NumberProxy) else ex.as_expr(in_64_bits(value)))
    if not isinstance(value, SymbolicScalar):
        argument_errors.refuse(value, what, "an int or a SymbolicScalar")
    return value.integer.as_integer()


def to_expr(value: object, what: str = "a scalar") -> Expr:
    """Returns an int or a SymbolicScalar as a bound, an offset, a size or an index, for use in a node."""
    return ex.as_expr(in_64_bits(value)) if type(value) is int else _position(value, what).agreed(what)


def to_exprs(values: object, what: str, rank: int | None = None, outcome: Outcome | None = None) -> tuple[Expr, ...]:
    """Returns `to_expr` of each value. `outcome` gives what their use depends on, if not the values themselves."""
    if not isinstance(values, list | tuple):
        type_error(f"{what} must be a list or tuple, not {type(values).__name__}")
    if rank is not None and len(values) != rank:
        value_error(f"{what} has {len(values)} entries, but the tensor has {rank} axes")
    scalars = [_position(value, f"each entry of {what}") for value in values]
    return agreed([each.ascend for each in scalars], [each.form for each in scalars], f"an entry of {what}", outcome)


def element_at(index: Sequence[Any], shape: Sequence[Expr], read: Callable[[tuple[Expr, ...]], Expr]) -> SymbolicScalar:
    """Reads an integer at an ambiguous index. Python's element is read too, so only a use of it can be refused."""
    places = [_position(each, "an index") for each in index]
    ascend, python = [], []
    for given, place, extent in zip(index, places, shape, strict=True):
        at, other = place.readings(is_checked=False)
        ascend.append(at + extent if at.high < 0 and not isinstance(given, SymbolicScalar) else at)
        python.append(ex.select(other - at, other + extent * (1 - ex.is_nonneg(other)), ascend[-1]))
    value = read(tuple(ascend))
    readings = Readings(value, value if python == ascend else read(tuple(python)))
    return SymbolicScalar.holding(merged(readings, None, places))


def to_int(value: object, what: str) -> int:
    """Returns an integer that must be known while compiling."""
    expr = to_expr(int(value) if isinstance(value, DynamicExtent) else value, what)
    return expr.const if expr.is_const else _refuse(expr, what)


def to_size(value: object, what: str) -> Size:
    """Returns an extent of a tile: an integer that is known while compiling, or follows from the arguments' sizes."""
    size = recording.current().tile_extent(expr := to_expr(value, what))
    return _refuse(expr, what) if size is None else size


def _refuse(expr: Expr, what: str) -> NoReturn:
    not_static(
        f"{what} must be known while compiling, but `{expr}` is known only at run time. Work on tiles of a fixed "
        "size in a pypto.loop, or annotate the axis STATIC",
        expr.vars,
    )
