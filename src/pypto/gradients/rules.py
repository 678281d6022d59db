"""The derivative of each primitive that computes. A rule takes the result's gradient, and gives an operand's.

Where a gradient is zero it stays zero, whatever the derivative is. So no NaN comes from what a mask has left out.

What a rule emits is differentiated in its turn for higher derivatives. So it must be right near each point, and not
only at it: a test such as `x == 0` may not choose a formula that holds only there.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from pypto.gradients.writing import TileValue, refusal, wide
from pypto.ir import nodes as ir
from pypto.ir.dtype import BF16
from pypto.ir.expr import ONE, ZERO
from pypto.ir.extents import largest

Partial = Callable[..., TileValue]  # of the gradient, the result and the operands

_LN2, _ERF_SLOPE = math.log(2), 2 / math.sqrt(math.pi)
STEPS = frozenset({"floor", "ceil", "trunc", "rint", "floor_div"})


class GuardedGradient(TileValue):
    """A gradient whose zeros stay zero when it is multiplied or divided, even by an infinity or a NaN.

    Each product is marked with `ties="first"`, by which the next derivation knows to guard both of its factors.
    """

    def _scaled(self, opcode: str, factor: TileValue | float) -> GuardedGradient:
        factor = self.lift(factor)
        if isinstance(factor.tile, ir.Fill) and math.isfinite(factor.tile.value) and factor.tile.value != 0:
            return _guarded(self.apply(opcode, factor))
        return _guarded(self.apply(opcode, factor, ties="first")).zero_with(self)

    def zero_with(self, factor: TileValue) -> GuardedGradient:
        """Returns this product, made zero where `factor` is. Its derivative there is still that of the product."""
        return _guarded(factor.eq(0).apply("where", self.lift(0), self, ties="second"))

    def __mul__(self, factor: TileValue | float) -> GuardedGradient:
        return self._scaled("mul", factor)

    def __truediv__(self, divisor: TileValue | float) -> GuardedGradient:
        return self._scaled("div", divisor)


def _guarded(g: TileValue) -> GuardedGradient:
    return GuardedGradient(g.writer, g.tile)


def _sign(x: TileValue) -> TileValue:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _power_by_exponent(g: TileValue, y: TileValue, a: TileValue, b: TileValue) -> TileValue:
    return (g * (y * a.apply("log"))).unless(a.eq(0) & (b >= 0))


def _over_squares(g: TileValue, x: TileValue, a: TileValue, b: TileValue) -> TileValue:
    """Returns `g x / (a² + b²)`, and 0 at the origin, as torch does."""
    squares = a * a + b * b
    return (g * (x / squares)).unless(squares.eq(0))


_PARTIALS: dict[str, tuple[Partial | None, ...]] = {
    "abs": (lambda g, y, x: g * _sign(x),),
    "sqrt": (lambda g, y, x: g / (y * 2),),
    "cbrt": (lambda g, y, x: g / (y * y * 3),),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * _LN2,),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "sigmoid": (lambda g, y, x: g * ((1 - y) * y),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * _LN2),),
    "log10": (lambda g, y, x: g / (x * math.log(10)),),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "sin": (lambda g, y, x: g * x.apply("cos"),),
    "cos": (lambda g, y, x: g * -x.apply("sin"),),
    "tan": (lambda g, y, x: g * (y * y + 1),),
    "asin": (lambda g, y, x: g / (1 - x * x).apply("sqrt"),),
    "acos": (lambda g, y, x: g / -(1 - x * x).apply("sqrt"),),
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
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: g / b * -y),
    "fmod": (lambda g, y, a, b: g, lambda g, y, a, b: g * -(a / b).apply("trunc")),
    "remainder": (lambda g, y, a, b: g, lambda g, y, a, b: g * -a.apply("floor_div", b)),
    "pow": (lambda g, y, a, b: (g * (b * a.apply("pow", b - 1))).unless(b.eq(0)), _power_by_exponent),
    "atan2": (lambda g, y, a, b: _over_squares(g, b, a, b), lambda g, y, a, b: _over_squares(g, -a, a, b)),
    "hypot": (lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)),
    "copysign": (lambda g, y, a, b: (g * (y / a)).unless(a.eq(0)), None),
}


def operand_gradient(node: ir.Tile, number: int, g: TileValue) -> TileValue | None:
    """Returns the gradient of operand `number`, in its shape and valid corner. None stands for zero."""
    of = g.writer.of
    match node:
        case ir.Elementwise():
            return _elementwise(node, number, g)
        case ir.Cast():
            return g.to(wide(node.source.dtype))
        case ir.Bitcast(stops="gradient"):  # in forward mode. The tangent gets no gradient either
            return g.writer.tile(dataclasses.replace(node, dtype=g.dtype, source=g.tile))
        case ir.Concat(pieces=pieces, axis=axis):
            start, index = sum(piece.shape[axis] for piece in pieces[:number]), ir.axes(pieces[number].shape)
            return g.remap(pieces[number], (*index[:axis], index[axis] + start, *index[axis + 1 :]))
        case ir.Reduce():
            return _reduce(node, g)
        case ir.Scan(combiner="add"):
            return _from_the_end(g)
        case ir.Scan():
            return _guarded(_from_the_end(_guarded(g) * of(node))) / of(node.source)  # see `products.py`
    raise refusal("a float that is made from the bits of another", node.loc)


def _elementwise(node: ir.Elementwise, number: int, g: TileValue) -> TileValue | None:
    opcode, operands = node.opcode, [g.writer.of(each) for each in node.operands]
    if opcode in ("add", "sub", "neg"):
        return -g if opcode == "neg" or (opcode, number) == ("sub", 1) else g
    if opcode in ("where", "mul") and node.ties == "second" and number < len(operands) - 1:
        return None
    if opcode == "where" and node.ties == "second":  # the value of one alternative, with the gradient of the other
        return g
    if opcode == "where":
        return g.only_if(operands[0]) if number == 1 else g.unless(operands[0])
    if opcode in ("max", "min"):
        own, other = operands[number], operands[1 - number]
        at_tie = g * 0.5 if node.ties == "shared" else g if node.ties == ("first", "second")[number] else 0
        return g.unless(own < other if opcode == "max" else own > other).unless(own.eq(other), at_tie)
    if not (partial := _PARTIALS[opcode][number]):
        return None
    g = _guarded(g)
    if node.ties == "first" and opcode == "mul":
        return (g * operands[1 - number]).zero_with(operands[1 - number])
    if node.ties == "first" and number == 1:
        return -((g * operands[0]).zero_with(operands[0]) / operands[1] / operands[1])
    if opcode == "div" and isinstance(divisor := node.operands[1], ir.Remap) and _is_unpadded_broadcast(divisor):
        # One division for each row in place of several for each element.
        inverse = g.writer.tile(dataclasses.replace(divisor, source=(1 / g.writer.of(divisor.source)).tile))
        return g * inverse if number == 0 else g * inverse * -(operands[0] * inverse)
    return partial(g, g.writer.of(node), *operands)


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
        return _guarded(spread(_guarded(g) * g.writer.of(node))) / x  # see `products.py`
    wins = x.eq(spread(g.writer.of(node))).apply("or", x.ne(x))
    if node.ties == "shared":
        return spread(g / wins.to(g.dtype).reduce("add", axis)).only_if(wins)
    place = x.position(ir.axes(x.shape)[axis])
    beyond = min(largest(x.shape[axis]), place.dtype.int_range[1])
    return spread(g).only_if(place.eq(spread(place.only_if(wins, beyond).reduce("min", axis))))


def _from_the_end(g: TileValue) -> TileValue:
    """The running sum from the end of each row."""
    *rows, column = ir.axes(g.shape)
    flipped = (*rows, g.valid[-1] - 1 - column)
    return g.remap(g.tile, flipped).scan("add").remap(g.tile, flipped)


def matmul_gradient(node: ir.Matmul, number: int, g: TileValue, support: ir.Index) -> TileValue:
    """Returns the gradient of a matmul's operand, summed over the `support` of `g` alone.

    BF16 has the range of FP32, so it is multiplied as BF16.
    """
    own, other = (node.a, node.b) if number == 0 else (node.b, node.a)
    dtype, summed = BF16 if other.dtype is BF16 else g.dtype, len(g.shape) - 1 - number

    def narrowed(valid: ir.Index) -> ir.Index:
        return (*valid[:summed], support[summed], *valid[summed + 1 :])

    shape, valid = ir.swapped(other.shape), ir.swapped(narrowed(other.valid))
    transposed = g.writer.of(other).to(dtype).remap_to(shape, valid, ir.swapped(ir.axes(shape)))
    g = g.remap_to(g.shape, narrowed(g.valid), ir.axes(g.shape))
    a, b = (g.to(dtype), transposed) if number == 0 else (transposed, g.to(dtype))
    extents = (*a.shape[:-1], b.shape[-1]), (*a.valid[:-1], b.valid[-1])
    return g.writer.tile(ir.Matmul(g.dtype, *extents, a.tile, b.tile)).remap(own, ir.axes(own.shape))
