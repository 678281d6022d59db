"""Gradients that torch defines by a formula of their own, which is not the derivative of the value."""

from __future__ import annotations

from collections.abc import Callable

from pypto.language import grad_modes, ops, tiles
from pypto.language.tensor.tensor import Tensor, rounded


def constant(x: Tensor) -> Tensor:
    """Returns `x` with no gradient."""
    return Tensor.of(tiles.detach(rounded(x)))


def constant_where(condition: Callable[[], Tensor], x: Tensor) -> Tensor:
    """Returns `x`, with no gradient where the condition holds. That is computed only if gradients are followed."""
    return ops.where(condition(), constant(x), x) if grad_modes.is_followed.get() else x


def nudge(x: Tensor) -> Tensor:
    """Returns zeros whose derivative by `x` is 1. `constant(value) - nudge(x) * -slope` is `value` with that slope."""
    return ops.where(ops.isfinite(x), x - constant(x), 0)
