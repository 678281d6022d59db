"""The derivative of each primitive that computes. A rule takes the result's gradient, and gives an operand's.

Where a gradient is zero it stays zero, whatever the derivative is. So no NaN comes from what a mask has left out.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from pypto.gradients.writing import TileValue, refusal, wide
from pypto.ir import nodes as ir
from pypto.ir.dtype import BF16
from pypto.ir.expr import ONE, ZERO

Partial = Callable[..., TileValue]  # of the gradient, the result and the operands

_LN2, _ERF_SLOPE = math.log(2), 2 / math.sqrt(math.pi)
STEPS = frozenset({"floor", "ceil", "trunc", "rint", "floor_div"})


def _sign(x: TileValue) -> TileValue:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _power_by_exponent(g: TileValue, y: TileValue, a: TileValue, b: TileValue) -> TileValue:
    return (g * y * a.apply("log")).unless(a.eq(0) & (b >= 0))


def _over_squares(x: TileValue, a: TileValue, b: TileValue) -> TileValue:
    """Returns `x / (a² + b²)`, and 0 at the origin, as torch does."""
    squares = a * a + b * b
    return (x / squares).unless(squares.eq(0))


_PARTIALS: dict[str, tuple[Partial | None, ...]] = {
    "abs": (lambda g, y, x: g * _sign(x),),
    "sqrt": (lambda g, y, x: g / (y * 2),),
    "cbrt": (lambda g, y, x: g / (y * y * 3),),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * _LN2,),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "sigmoid": (lambda g, y, x: g * (1 - y) * y,),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * _LN2),),
    "log10": (lambda g, y, x: g / (x * math.log(10)),),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "sin": (lambda g, y, x: g * x.apply("cos"),),
    "cos": (lambda g, y, x: -g * x.apply("sin"),),
    "tan": (lambda g, y, x: g * (y * y + 1),),
    "asin": (lambda g, y, x: g / (1 - x * x).apply("sqrt"),),
    "acos": (lambda g, y, x: -g / (1 - x * x).apply("sqrt"),),
    "atan": (lambda g, y, x: g / (x * x + 1),),
    "sinh": (lambda g, y, x: g * x.apply("cosh"),),
    "cosh": (lambda g, y, x: g * x.apply("sinh"),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "asinh": (lambda g, y, x: g / (x * x + 1).apply("sqrt"),),
    "acosh": (lambda g, y, x: g / (x * x - 1).apply("sqrt"),),
    "atanh": (lambda g, y, x: g / (1 - x * x),),
    "erf": (lambda g, y, x: g * (-x * x).apply("exp") * _ERF_SLOPE,),
    "erfc": (lambda g, y, x: g * (-x * x).apply("exp") * -_ERF_SLOPE,),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "fmod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * (a / b).apply("trunc")),
    "remainder": (lambda g, y, a, b: g, lambda g, y, a, b: -g * a.apply("floor_div", b)),
    "pow": (lambda g, y, a, b: (g * b * a.apply("pow", b - 1)).unless(b.eq(0)), _power_by_exponent),
    "atan2": (lambda g, y, a, b: _over_squares(g * b, a, b), lambda g, y, a, b: _over_squares(-g * a, a, b)),
    "hypot": (lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y),
    "copysign": (lambda g, y, a, b: (g * y / a).unless(a.eq(0)), None),
}


def operand_gradient(node: ir.Tile, number: int, g: TileValue) -> TileValue | None:
    """Returns the gradient of operand `number`, in its shape and valid corner. None stands for zero."""
    of = g.writer.of
    match node:
        case ir.Elementwise():
            return _elementwise(node, number, g)
        case ir.Cast():
            return g.to(wide(node.source.dtype))
        case ir.Concat(pieces=pieces, axis=axis):
            start, index = sum(piece.shape[axis] for piece in pieces[:number]), ir.axes(pieces[number].shape)
            return g.remap(pieces[number], (*index[:axis], index[axis] + start, *index[axis + 1 :]))
        case ir.Reduce():
            return _reduce(node, g)
        case ir.Scan(combiner="add"):
            return _from_the_end(g)
        case ir.Scan():
            return _cumprod(of(node), of(node.source), g)
        case ir.Matmul():
            return _matmul(node, number, g)
    raise refusal("a float that is made from the bits of another", node.loc)


def _elementwise(node: ir.Elementwise, number: int, g: TileValue) -> TileValue | None:
    opcode, operands = node.opcode, [g.writer.of(each) for each in node.operands]
    if opcode in ("add", "sub", "neg"):
        return -g if opcode == "neg" or (opcode, number) == ("sub", 1) else g
    if opcode == "where" and node.ties == "second":  # the value of one alternative, with the gradient of the other
        return g if number == 2 else None
    if opcode == "where":
        return g.only_if(operands[0]) if number == 1 else g.unless(operands[0])
    if opcode in ("max", "min"):
        own, other = operands[number], operands[1 - number]
        at_tie = g * 0.5 if node.ties == "shared" else g if node.ties == ("first", "second")[number] else 0
        return g.unless(own < other if opcode == "max" else own > other).unless(own.eq(other), at_tie)
    if not (partial := _PARTIALS[opcode][number]):
        return None
    if opcode == "div" and isinstance(divisor := node.operands[1], ir.Remap) and _is_unpadded_broadcast(divisor):
        # One division for each row in place of several for each element.
        inverse = g.writer.tile(dataclasses.replace(divisor, source=(1 / g.writer.of(divisor.source)).tile))
        found = g * inverse if number == 0 else -(g * inverse) * (operands[0] * inverse)
    else:
        found = partial(g, g.writer.of(node), *operands)
    factor = node.operands[1 - number] if opcode == "mul" else node.operands[-1] if opcode == "div" else None
    is_finite = isinstance(factor, ir.Fill) and math.isfinite(factor.value) and factor.value != 0
    return found if is_finite else found.unless(g.eq(0))


def _is_unpadded_broadcast(remap: ir.Remap) -> bool:
    """Whether `remap` is a broadcast that reads no padding, which would be a zero to divide by."""
    source, own = remap.source, zip(remap.valid, ir.axes(remap.shape), strict=True)
    pairs = zip(source.valid, remap.index, strict=True)
    is_inside = all(each in ((ONE, ZERO), other) for each, other in zip(pairs, own, strict=False))
    return is_inside and len(source.shape) == len(remap.shape) and source.shape != remap.shape


def _reduce(node: ir.Reduce, g: TileValue) -> TileValue:
    def spread(each: TileValue) -> TileValue:
        return each.remap(node.source)

    x, axis = g.writer.of(node.source), node.axis
    if node.combiner == "add":
        return spread(g)
    if node.combiner == "mul":
        # The product of the others: without dividing by a zero, and nothing if another is zero.
        is_zero = x.eq(0).to(x.dtype)
        nonzero = x.unless(x.eq(0), 1)
        others = spread(g * nonzero.reduce("mul", axis)) / nonzero
        return others.only_if(spread(is_zero.reduce("add", axis)).eq(is_zero) & spread(g).ne(0))
    wins = x.eq(spread(g.writer.of(node))).apply("or", x.ne(x))
    if node.ties == "shared":
        return spread(g / wins.to(g.dtype).reduce("add", axis)).only_if(wins)
    place = x.position(ir.axes(x.shape)[axis])
    return spread(g).only_if(place.eq(spread(place.only_if(wins, x.shape[axis]).reduce("min", axis))))


def _from_the_end(g: TileValue) -> TileValue:
    """The running sum from the end of each row."""
    *rows, column = ir.axes(g.shape)
    flipped = (*rows, g.valid[-1] - 1 - column)
    return g.remap(g.tile, flipped).scan("add").remap(g.tile, flipped)


def _cumprod(y: TileValue, x: TileValue, g: TileValue) -> TileValue:
    """Returns the gradient of `y = cumprod(x)`, without dividing by zero.

    Ahead of a row's first zero it divides by `x`. That zero takes the products without it, and later elements get 0.
    """
    zeros = x.eq(0).to(x.dtype).scan("add")
    is_first_zero = x.eq(0) & zeros.eq(1)
    at_zero = _from_the_end((g * x.unless(is_first_zero, 1).scan("mul")).unless(g.eq(0))).only_if(is_first_zero)
    ahead = _from_the_end((g * y).unless(g.eq(0)))
    return (ahead / x).unless(ahead.eq(0)).only_if(zeros.eq(0), at_zero)


def _matmul(node: ir.Matmul, number: int, g: TileValue) -> TileValue:
    """Returns the gradient of a matmul's operand. BF16 has the range of FP32, so it is multiplied as BF16."""
    own, other = (node.a, node.b) if number == 0 else (node.b, node.a)
    dtype = BF16 if other.dtype is BF16 else g.dtype
    shape = ir.swapped(other.shape)
    transposed = g.writer.of(other).to(dtype).remap_to(shape, ir.swapped(other.valid), ir.swapped(ir.axes(shape)))
    a, b = (g.to(dtype), transposed) if number == 0 else (transposed, g.to(dtype))
    extents = (*a.shape[:-1], b.shape[-1]), (*a.valid[:-1], b.valid[-1])
    return g.writer.tile(ir.Matmul(g.dtype, *extents, a.tile, b.tile)).remap(own, ir.axes(own.shape))
