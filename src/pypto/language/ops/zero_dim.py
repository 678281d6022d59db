"""Tensors of shape `[1]` that stand for PyTorch's zero-dimensional ones, such as `x.sum()`."""

from __future__ import annotations

from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor


def zero_dim_of(tensor: Tensor) -> ZeroDim:
    """Returns the tensor's mark, unless a move has since given it another shape."""
    mark = tensor.declared.zero_dim
    return mark if mark and tensor.shape == [1] else ZeroDim.NO


def ndim(tensor: Tensor) -> int:
    """Returns the number of axes that PyTorch would count."""
    return 0 if zero_dim_of(tensor) else len(tensor.shape)
