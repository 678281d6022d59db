"""Torch tensors as raw memory, which is all that a kernel sees of them: checks, overlaps, copies and the NZ label."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
from collections.abc import Sequence

import torch

from pypto.error import type_error, value_error
from pypto.ir.nodes import MAX_RANK
from pypto.ir.signature import Signature
from pypto.ir.views import View, interleave
from pypto.runtime import torch_internals

LAZY_AND_WRITTEN = "is a lazily negated, conjugated or zero tensor, and the kernel writes its memory. Pass its clone"

# NZ is a blocked layout on Ascend. Here data stays row-major, so only a label is kept. It lives on the storage, whose
# Python object torch preserves for as long as any tensor uses it: views, `detach` and parameters all share it.
_NZ = "_pypto_nz"


def is_nz(tensor: torch.Tensor) -> bool:
    return _NZ in tensor.untyped_storage().__dict__


def tag_nz(tensor: torch.Tensor) -> None:
    tensor.untyped_storage().__dict__[_NZ] = True


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cuda"  # `transfer_to_npu` makes `is_cuda` true of `npu` tensors


def view_of(tensor: torch.Tensor) -> View | None:
    return None if tensor.is_contiguous() else View(tuple(tensor.shape), tensor.stride(), tensor.element_size())


def span_of(tensor: torch.Tensor) -> int:
    """Returns the number of bytes from a tensor's first to its last."""
    return view.span if (view := view_of(tensor)) else tensor.nbytes


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of a tensor's bytes from its first to its last, with any gaps."""
    # `flatten` would keep the arbitrary stride of a single element, which `view` refuses.
    return tensor.detach().as_strided([span_of(tensor) // tensor.element_size()], [1]).view(torch.uint8)


def copy_bytes(target: torch.Tensor, source: torch.Tensor, count: int) -> None:
    if is_on_gpu(target) or is_on_gpu(source):
        bytes_of(target)[:count].copy_(bytes_of(source)[:count])
    else:  # not through torch, whose `npu` device would defer the copy while a graph is captured
        ctypes.memmove(target.data_ptr(), source.data_ptr(), count)


def require_plain(tensor: object, what: str) -> torch.Tensor:
    """Returns the tensor if a kernel can take it as an argument. Warm calls repeat these tests."""
    tensor = require_memory(tensor, what)
    if not tensor.is_contiguous() and tensor.device.type == "npu":  # so that what runs there runs on Ascend too
        value_error(f"{what} is not contiguous. Pass `.contiguous()` of an input; an output needs contiguous memory")
    if tensor.dim() > MAX_RANK:
        value_error(f"{what} has {tensor.dim()} axes, and the limit is {MAX_RANK}")
    return tensor


def require_memory(tensor: object, what: str) -> torch.Tensor:
    """Returns the tensor if its elements lie at `data_ptr()` by its strides, or if it is lazy."""
    if not isinstance(tensor, torch.Tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        type_error(f"{what} must be a torch.Tensor with memory of its own, not {type(tensor).__name__}")
    if tensor.is_nested:
        value_error(f"{what} is a nested tensor, which has no strides. Pass its parts, or pad it")
    if tensor.layout is not torch.strided:
        value_error(f"{what} has the layout {tensor.layout}, which has no strides. Pass `.to_dense()`")
    if tensor.is_quantized:
        type_error(f"{what} is a quantised tensor. Pass `.dequantize()`, or `.int_repr()` and the scale")
    if tensor.is_meta:
        value_error(f"{what} has no memory: kernels run on `cpu`, `npu` and `cuda` tensors, not on `meta`")
    if not torch_internals.is_zero_tensor(tensor):
        _require_storage(tensor, what)
    return tensor


def _require_storage(tensor: torch.Tensor, what: str) -> None:
    try:
        storage = tensor.untyped_storage()
        held = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError as error:
        value_error(f"{what} has no memory of its own: {error}")
    needed = int(tensor.storage_offset()) * tensor.element_size() + span_of(tensor)
    if tensor.nbytes and needed > held:
        value_error(f"{what} needs {needed:,} bytes of its storage, which has {held:,}. It was freed or shrunk")


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether torch has yet to negate a tensor, conjugate it or fill it with zeros."""
    return tensor.is_neg() or tensor.is_conj() or torch_internals.is_zero_tensor(tensor)


def computed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if is_lazy(tensor) else tensor


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors may share a byte."""
    first, second, distance = view_of(a), view_of(b), b.data_ptr() - a.data_ptr()
    return -span_of(b) < distance < span_of(a) and not (first and second and interleave(distance, first, second))


def end_of(view: torch.Tensor) -> int:
    """Returns the position in its storage that follows a view's last element."""
    reach = sum((extent - 1) * stride for extent, stride in zip(view.shape, view.stride(), strict=True))
    return view.storage_offset() + (reach + 1 if view.numel() else 0)  # type: ignore[return-value]


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors may share a byte, even if they are placeholders without an address."""
    a, b = torch_internals.unwrapped(a), torch_internals.unwrapped(b)
    if not any(torch_internals.is_placeholder(x) or torch_internals.is_zero_tensor(x) for x in (a, b)):
        return overlap(a, b)
    return torch_internals.share_storage(a, b) and all(
        x.storage_offset() * x.element_size() < end_of(y) * y.element_size() for x, y in ((a, b), (b, a))
    )


def made_like_all(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns a tensor whose `new_empty` is mapped by every `vmap` that maps any of `tensors`."""
    if len(tensors) == 1 or not torch_internals.may_be_mapped():
        return tensors[0]
    zeros = (tensor.new_zeros((), dtype=torch.uint8) for tensor in tensors)
    return functools.reduce(operator.add, zeros)


def with_lazy_computed(tensors: Sequence[torch.Tensor], signature: Signature) -> list[torch.Tensor]:
    """Replaces each lazy argument by a copy. One in written memory is refused, since a copy would miss the writes."""
    targets = list(itertools.compress(tensors, signature.written))
    for tensor, parameter in zip(tensors, signature.pointers, strict=False):
        if is_lazy(tensor) and any(overlap(tensor, target) for target in targets):
            value_error(f"the argument for `{parameter.name}` {LAZY_AND_WRITTEN}")
    return [computed(tensor) for tensor in tensors]
