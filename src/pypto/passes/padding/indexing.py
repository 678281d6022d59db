"""Where the padding of a source lands in a view, transpose, broadcast or reshape of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Op
from pypto.passes.padding.windows import axes_in, base_of


class PaddingStart(NamedTuple):
    """The source's padding begins at `end` along `axis` of the view. Unless `is_exact`, some lies before too."""

    axis: int
    end: Expr
    is_exact: bool


def padding_start(at: Expr, end: Expr, shape: ir.Shape) -> PaddingStart | None:
    """Returns where the index `at` reaches `end` in a tile of `shape`. None unless `at` rises along one axis."""
    match at.atom:
        case Op("div", (inner, divisor)) if divisor.is_const and divisor.const > 0 and inner.low >= 0:
            return padding_start(inner, end * divisor, shape)  # merged axes
    steps = {axis: at.slope(ir.axis(axis, shape[axis])) or 0 for axis in axes_in(at, shape)}
    if not steps or min(steps.values()) < 1 or is_looked_up(at):
        return None
    axis = max(steps, key=steps.__getitem__)
    room, step = end - base_of(at), steps[axis]
    within_a_step = sum(each * (shape[number] - 1) for number, each in steps.items() if number != axis) < step
    is_exact = len(steps) == 1 or (within_a_step and room % step == ex.ZERO)
    whole_steps = room // step if room % step == ex.ZERO else (ex.maximum(room, 0) + (step - 1)) // step
    return PaddingStart(axis, ex.clamp(whole_steps, shape[axis]), is_exact)


def is_looked_up(at: Expr) -> bool:
    return any(isinstance(var, ir.Lookup) for var in at.vars)


def exposes(tile: ir.Tile, at: Expr, valid: Expr, value: Callable[[Expr], Expr]) -> bool:
    """Whether `tile`, which reads its source at `at`, may be valid past the source's `valid` extent.

    An operation with an index too intricate to follow, such as a flip, is trusted if it has worked out an extent.
    """
    axes = axes_in(at, tile.shape)
    if not axes or is_looked_up(at):
        return False
    if (found := padding_start(value(at), valid, tile.shape)) and found.is_exact:
        return not ex.proves_at_most(value(tile.valid[found.axis]), found.end)
    return all(tile.valid[axis] == ex.as_expr(tile.shape[axis]) for axis in axes)
