"""The `npu` torch device, on host memory, and the stand-in for `torch_npu`.

Tensors on it are plain `torch.Tensor`s whose `data_ptr()` is a host address. All work is synchronous.
"""

from __future__ import annotations

import _openpto_finder
from pypto.npu import backend, numerics, redirect
from pypto.npu.numerics import Matmul

__all__ = ["Matmul", "install"]


def install(*, matmul: Matmul | None = None) -> bool:
    """Give torch the `npu` device, and say whether it now has ours. Safe to call again.

    Nothing is registered beside a real `torch_npu` or another out-of-tree backend. Nor beside a GPU: torch has
    room for one accelerator, and would lose the one it has. With `PYPTO_NPU=cuda`, `npu` names that GPU instead.

    `matmul`, if given, computes the device's FP16, BF16 and INT8 matrix products from now on.
    """
    _openpto_finder.install()  # `.pth` files are not read from PYTHONPATH
    if matmul is not None:
        numerics.use_matmul(matmul)
    redirect.install_if_asked()
    if not redirect.is_active() and backend.can_register() and not backend.gpu_is_available():
        backend.register()
    return backend.is_registered()
