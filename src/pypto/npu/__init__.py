"""The `npu` torch device, on host memory, and the stand-in for `torch_npu`.

Tensors on it are plain `torch.Tensor`s whose `data_ptr()` is a host address. All work but communication is synchronous.
"""

from __future__ import annotations

import _openpto_finder
from pypto.npu import backend, hccl, numerics, redirect, stand_in
from pypto.npu.numerics import Matmul

__all__ = ["Matmul", "install"]


def install(*, matmul: Matmul | None = None) -> bool:
    """Give torch the `npu` device, and say whether it now has ours. Safe to call again.

    Nothing is registered beside a real `torch_npu` or another out-of-tree backend. Nor beside a GPU: torch has
    room for one accelerator, and would lose the one it has. With `PYPTO_NPU=cuda`, `npu` names that GPU instead.
    The `hccl` backend of `torch.distributed` needs no device, so it is registered beside a GPU too.

    `matmul`, if given, computes the device's FP16, BF16 and INT8 matmuls from now on, in place of ours.
    """
    _openpto_finder.install()  # `.pth` files are not read from PYTHONPATH
    if matmul is not None:
        numerics.use_matmul(matmul)
    redirect.install_if_asked()
    if backend.can_register():
        if redirect.is_active() or backend.gpu_is_available():
            hccl.register(with_npu=False)
        else:
            backend.register()
    if backend.is_registered() or redirect.is_active():
        stand_in.complete_torch()
    return backend.is_registered()
