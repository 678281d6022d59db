"""Checks of shapes and ranges that torch makes, for a spelling to call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pypto.error import value_error
from pypto.language.ops.operands import Scalar, require_of
from pypto.language.recording import agree
from pypto.language.scalars.integers import SymbolicScalar, SymInt
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor, ndim, require_tensor, zero_dim_of
from pypto.language.torch_spellings.empties import sizes_of


def require_shape(shape: Sequence[SymInt], **operands: Tensor | None) -> None:
    """Refuses each operand that is given and has another shape."""
    for name, operand in operands.items():
        if operand is None:
            continue
        sizes = sizes_of(require_tensor(operand, name))
        if zero_dim_of(operand) is ZeroDim.IN_METHODS_TOO or (zero_dim_of(operand) and not shape):
            sizes = []
        if not same_shape(sizes, shape):
            value_error(f"as in torch, `{name}` must have shape {list(shape)}, and it has {list(sizes)}. Reshape it")


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Returns whether two shapes that must be equal are so. A size that comes from data is left to later checks."""
    pairs = (pair for pair in zip(a, b, strict=True) if not any(isinstance(each, SymbolicScalar) for each in pair))
    return len(a) == len(b) and all(agree(*pair) for pair in pairs)


def require_broadcast_to(target: Tensor, **operands: Tensor | None) -> None:
    """Refuses each operand that is given and would make `target` grow, were they broadcast."""
    shape = sizes_of(target)
    for name, operand in operands.items():
        sizes = [] if operand is None else torch_shape(require_tensor(operand, name))
        if len(sizes) > len(shape) or any(
            a != 1 and not same_shape([a], [b]) and not same_shape([a], [1])
            for a, b in zip(sizes[::-1], shape[::-1], strict=False)
        ):
            value_error(f"as in torch, `{name}` must broadcast to {shape}, and its shape is {sizes}. Reshape it")


def require_range(name: str, value: Scalar, low: float = -math.inf, high: float = math.inf) -> None:
    """Refuses a number outside `[low, high]`, at run time if it is known only then."""
    limits = [f"{words} {bound}" for words, bound in (("at least", low), ("at most", high)) if math.isfinite(bound)]
    require_of(value, lambda x: (x >= low) & (x <= high), f"as in torch, {name} must be {' and '.join(limits)}")


def torch_shape(tensor: Tensor) -> list[Any]:
    """Returns the shape that torch would give, which may have no axes or an empty one."""
    return sizes_of(tensor)[: ndim(tensor)]
