"""Which results of a spelling share memory with an operand, and how a result is written in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pypto.error import type_error, value_error
from pypto.language import ops
from pypto.language.tensor.tensor import Tensor, require_tensor
from pypto.language.tensor.views import is_contiguous
from pypto.language.torch_spellings.promotion import category, converted
from pypto.language.torch_spellings.table import SHARING, tensors_in
from pypto.language.torch_spellings.trimming import on_data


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


def _unshared(result: Any, operands: Sequence[object]) -> Any:
    """A new tensor, though a view or an operand itself had the right value."""
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(_unshared(each, operands) for each in result)
    is_shared = isinstance(result, Tensor) and (
        result.contents.sharing.link or any(result is each for each in operands)
    )
    return ops.clone(result) if is_shared else result


def _shared(name: str, result: Any, operands: Sequence[Tensor]) -> Any:
    """Makes each view in `result` share memory with the operand that it was taken from."""
    for each in result if isinstance(result, tuple | list) else [result]:
        sharing = each.contents.sharing if isinstance(each, Tensor) else None
        while sharing and sharing.link and sharing.base and not any(sharing is x.contents.sharing for x in operands):
            sharing.link.is_shared, sharing = True, sharing.base.sharing
    if name == "contiguous" and (link := result.contents.sharing.link) and not is_contiguous(link):
        return ops.clone(result)
    return result


def call(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], target: Any) -> Any:
    """Calls the spelling `name`. `target` is the tensor, or the tensors, that its result is written to, if any."""
    for each in tensors_in([args[0] if name.endswith("_") else target]):
        each.contents.sharing.share()
    result = on_data(name, function, args, kwargs)
    if isinstance(target, list | tuple):
        return result._make(map(written, result, target))
    if target is not None:
        return written(result, target)
    if name in SHARING:
        return _shared(name, result, tensors_in([*args, *kwargs.values()]))
    return result if name.endswith("_") else _unshared(result, args)
