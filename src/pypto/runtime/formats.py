"""The NZ tag of torch tensors.

NZ is a blocked layout on Ascend. Here data stays row-major, so only the label is kept. It lives on the storage,
whose Python object torch preserves for as long as any tensor uses it: views, `detach` and parameters all share it.
"""

from __future__ import annotations

import torch

_TAG = "_pypto_nz"


def is_nz(t: torch.Tensor) -> bool:
    return _TAG in t.untyped_storage().__dict__


def tag_nz(t: torch.Tensor) -> None:
    """Mark `t`, and every tensor that shares its storage, as NZ."""
    t.untyped_storage().__dict__[_TAG] = True
