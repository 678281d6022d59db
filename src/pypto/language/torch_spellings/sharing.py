"""Which results of a spelling share memory with an operand, and how a result is written in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pypto.error import type_error, value_error
from pypto.language import ops, padding
from pypto.language.state.variable import Variable
from pypto.language.state.views import SharedView, is_contiguous
from pypto.language.tensor import Tensor, require_tensor
from pypto.language.torch_spellings.promotion import category, converted
from pypto.language.torch_spellings.table import SHARING, tensors_in

# These count their operands' elements, or find their ends. Other operations leave padding out by themselves.
_COUNTING = """
    mean nanmean var std var_mean std_mean median quantile kthvalue topk layer_norm rms_norm group_norm batch_norm
    flip fliplr flipud roll rot90 repeat tile repeat_interleave pad diff cat concat concatenate stack hstack vstack
    row_stack column_stack gather take take_along_dim index_select embedding conv1d conv2d conv3d max_pool1d max_pool2d
    max_pool3d avg_pool1d avg_pool2d avg_pool3d cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div
    binary_cross_entropy binary_cross_entropy_with_logits
"""
COUNTING = frozenset(_COUNTING.split())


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


def _trimmed(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
        return [_trimmed(each) for each in value]
    if not isinstance(value, Tensor) or not isinstance(value.storage, Variable | SharedView):
        return value
    if (data := padding.trimmed(tile := value.storage.read())) is tile:
        return value
    result = Tensor.of(data, value.dtype)
    result.declared.zero_dim = value.declared.zero_dim
    return result


def call(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], target: Any) -> Any:
    """Calls the spelling `name`. `target` is the tensor, or the tensors, that its result is written to, if any."""
    for each in tensors_in([args[0] if name.endswith("_") else target]):
        each.contents.sharing.share()
    if name in COUNTING:
        args, kwargs = [_trimmed(each) for each in args], {key: _trimmed(each) for key, each in kwargs.items()}
    result = function(*args, **kwargs)
    if isinstance(target, list | tuple):
        return result._make(map(written, result, target))
    if target is not None:
        return written(result, target)
    if name in SHARING:
        return _shared(name, result, tensors_in([*args, *kwargs.values()]))
    return result if name.endswith("_") else _unshared(result, args)
