"""Raw copies between tensors, whatever their dtypes and devices."""

from __future__ import annotations

import ctypes

import torch

from pypto.runtime.launches import span_of


def copy_bytes(target: torch.Tensor, source: torch.Tensor, count: int) -> None:
    if target.is_cuda or source.is_cuda:
        bytes_of(target)[:count].copy_(bytes_of(source)[:count])
    else:  # not through torch, whose `npu` device would defer the copy while a graph is captured
        ctypes.memmove(target.data_ptr(), source.data_ptr(), count)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """From its first to its last, with any gaps."""
    # `flatten` would keep the arbitrary stride of a single element, which `view` refuses.
    return tensor.detach().as_strided([span_of(tensor) // tensor.element_size()], [1]).view(torch.uint8)
