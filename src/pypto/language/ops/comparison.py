"""Comparisons. They broadcast and give BOOL; a scalar is first converted to the tensor's dtype."""

from __future__ import annotations

from pypto.language import tiles
from pypto.language.ops.operands import NUMBER, Operand, constant, exact, operation
from pypto.language.tensor.tensor import Tensor


def _compare(opcode: str, input: Tensor, other: Operand) -> Tensor:
    x, dtype = exact(input, NUMBER), NUMBER.shared_by(input, other)
    y = exact(other, NUMBER) if isinstance(other, Tensor) else constant(other, dtype, x)
    return Tensor.of(tiles.apply(opcode, x, y))


@operation
def eq(input: Tensor, other: Operand) -> Tensor:
    """`input == other`."""
    return _compare("eq", input, other)


@operation
def ne(input: Tensor, other: Operand) -> Tensor:
    """`input != other`, the one comparison that NaN passes."""
    return _compare("ne", input, other)


@operation
def lt(input: Tensor, other: Operand) -> Tensor:
    """`input < other`."""
    return _compare("lt", input, other)


@operation
def le(input: Tensor, other: Operand) -> Tensor:
    """`input <= other`."""
    return _compare("le", input, other)


@operation
def gt(input: Tensor, other: Operand) -> Tensor:
    """`input > other`."""
    return _compare("gt", input, other)


@operation
def ge(input: Tensor, other: Operand) -> Tensor:
    """`input >= other`."""
    return _compare("ge", input, other)


@operation
def greater(input: Tensor, other: Operand) -> Tensor:
    """Another name for `gt`."""
    return gt(input, other)
