"""Which results of a spelling share memory with an operand, and how a result is written in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pypto.error import type_error, value_error
from pypto.language import ops
from pypto.language.tensor.tensor import Tensor, require_tensor
from pypto.language.torch_spellings.arguments import tensors_in
from pypto.language.torch_spellings.promotion import category, converted


def fitted(result: Tensor, target: Tensor) -> Tensor:
    """Returns the result of an operation in place, in the dtype of its target."""
    if category(result.dtype) > category(target.dtype):
        type_error(
            f"the result is {result.dtype.label}, which {target.dtype.label} cannot take in place. Bind it to a name"
        )
    if result.shape != target.shape:
        value_error(
            f"the result has shape {result.shape}, which {target.shape} cannot take in place. Bind it to a name"
        )
    return converted(result, target.dtype)


def written(result: Tensor, target: Tensor) -> Tensor:
    """Moves `result` into `target`, and returns that."""
    require_tensor(target, "out").move(fitted(result, target))
    return target


def unshared(result: Any, operands: Sequence[object]) -> Any:
    """Returns `result`, with a copy in the place of each view and each operand."""
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(unshared(each, operands) for each in result)
    is_shared = isinstance(result, Tensor) and (
        result.contents.sharing.link or any(result is each for each in operands)
    )
    return ops.clone(result) if is_shared else result


def share_views(result: object, operands: Sequence[Tensor]) -> None:
    """Makes each view in `result` share memory with the operand that it was taken from."""
    for each in tensors_in([result]):
        sharing = each.contents.sharing
        while sharing.link and sharing.base and not any(sharing is x.contents.sharing for x in operands):
            sharing.link.is_shared, sharing = True, sharing.base.sharing
