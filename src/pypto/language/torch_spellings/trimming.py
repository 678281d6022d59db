"""Cuts the padding off the operands of the spellings that go by where the data ends.

All other spellings leave padding out by themselves, since the primitives that they are made of do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pypto.language import padding, tiles
from pypto.language.tensor.tensor import Tensor, rounded
from pypto.language.tensor.variable import Variable
from pypto.language.tensor.views import SharedView
from pypto.language.torch_spellings.table import by_name


def _counted(tensor: Tensor) -> Tensor:
    """For a spelling that counts elements, and so raises if padding lies between them."""
    data = padding.trimmed(tile := tensor.storage.read())
    return tensor if data is tile else Tensor.of(data, tensor.dtype)


def _moved(tensor: Tensor) -> Tensor:
    """For a spelling that only moves elements, and any padding between them along with them."""
    ends = padding.data_extents(tile := rounded(tensor))
    return tensor if ends == tile.valid else Tensor.view_of(tiles.expand(tile, tile.shape, ends), tensor, tile)


_TRIMS: dict[str, Callable[[Tensor], Tensor]] = by_name(
    {
        "mean nanmean var std var_mean std_mean median quantile kthvalue topk ones_like full_like": _counted,
        "layer_norm rms_norm group_norm batch_norm cummax cummin logcumsumexp diag_embed pad diff": _counted,
        "flip fliplr flipud roll rot90 repeat tile repeat_interleave": _counted,
        "cat concat concatenate stack hstack vstack row_stack column_stack": _counted,
        "gather take take_along_dim index_select embedding": _counted,
        "conv1d conv2d conv3d max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d": _counted,
        "cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div": _counted,
        "binary_cross_entropy binary_cross_entropy_with_logits": _counted,
        "reshape view flatten ravel view_as reshape_as expand_as broadcast_tensors argmax argmin": _moved,
        "zeros_like empty_like meshgrid diag index_fill scaled_dot_product_attention": _moved,
    }
)


def on_data(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls the spelling `name`, on operands that are valid only where they hold data if it needs that."""

    def trimmed(value: Any) -> Any:
        if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
            return [trimmed(each) for each in value]
        if not isinstance(value, Tensor) or not isinstance(value.storage, Variable | SharedView):
            return value
        result = _TRIMS[name](value)
        result.declared.zero_dim = value.declared.zero_dim
        return result

    if name in _TRIMS:
        args, kwargs = [trimmed(each) for each in args], {key: trimmed(each) for key, each in kwargs.items()}
    with padding.declaring_nothing():
        return function(*args, **kwargs)
