"""Gradients that torch defines by a formula of their own, which is not the derivative of the value."""

from __future__ import annotations

from collections.abc import Callable

from pypto.language import grad_modes, ops, tiles
from pypto.language.tensor.tensor import Tensor, rounded, widened


def constant(x: Tensor) -> Tensor:
    """Returns `x` with no gradient."""
    return Tensor.of(tiles.detach(rounded(x)))


def only_tangent(x: Tensor) -> Tensor:
    """Returns `x` with its tangent and no gradient, for where torch's two modes disagree."""
    return Tensor.of(grad_modes.stopped(rounded(x), "gradient"))


def constant_where(condition: Callable[[], Tensor], x: Tensor) -> Tensor:
    """Returns `x`, with no gradient where the condition holds. That is computed only if gradients are followed."""
    return ops.where(condition(), constant(x), x) if grad_modes.is_followed.get() else x


def with_slopes(value: Tensor, *slopes: tuple[Tensor, Tensor]) -> Tensor:
    """Returns `value`, whose derivative by each `x` of the pairs `(x, slope)` is that slope, element by element."""
    pairs = [(widened(x), widened(slope)) for x, slope in slopes]
    return Tensor.of(grad_modes.with_slopes(widened(value), pairs), value.dtype)


def with_gradient_of(source: Tensor, value: Tensor) -> Tensor:
    """Returns `value`, whose gradient goes to `source` and not to what it was computed from."""
    return Tensor.of(grad_modes.with_gradient_of(rounded(source), rounded(value)))
