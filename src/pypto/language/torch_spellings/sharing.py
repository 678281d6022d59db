"""Which results of a spelling share memory with an operand, and how a result is written in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pypto.error import type_error, value_error
from pypto.language import ops, recorder
from pypto.language.tensor import Tensor, require_tensor
from pypto.language.torch_spellings.promotion import category, converted
from pypto.language.torch_spellings.table import SHARING


def fitted(result: Tensor, target: Tensor) -> Tensor:
    """The result of an operation in place, in the dtype of its target."""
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
    require_tensor(target, "out").move(fitted(result, target))
    return target


def _warn_if_view(target: object, what: str) -> None:
    if isinstance(target, Tensor) and target.contents.is_view:
        recorder.warn(
            f"{what} writes into a view, which is a copy here, so its source does not change. Assign to the source, "
            "as in `out[i, :] = ...`, or work on a `clone()`",
            recorder.current().here(),
        )
        target.contents.is_view = False  # so that this is its only warning


def _unshared(result: Any, operands: Sequence[object]) -> Any:
    """A new tensor, though a view or an operand itself had the right value."""
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(_unshared(each, operands) for each in result)
    is_shared = isinstance(result, Tensor) and (result.contents.is_view or any(result is each for each in operands))
    return ops.clone(result) if is_shared else result


def call(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], target: Any) -> Any:
    """Calls the spelling `name`. `target` is the tensor, or the tensors, that its result is written to, if any."""
    _warn_if_view(args[0] if name.endswith("_") else target, f"`Tensor.{name}`")
    result = function(*args, **kwargs)
    if isinstance(target, list | tuple):
        return result._make(map(written, result, target))
    if target is not None:
        return written(result, target)
    return result if name in SHARING or name.endswith("_") else _unshared(result, args)
