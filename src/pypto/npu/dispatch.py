"""The device's kernels: a few for memory and views, and a call on the host for everything else."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pypto.npu import capture, devices, internals, memory
from pypto.npu.internals import CPU

aten = torch.ops.aten

# These touch no data, so their CPU kernels serve as they are, and results share the device's storage.
_METADATA_ONLY = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.is_set_to.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
)

# Torch's device-independent kernels for these end in an error: they expect a backend to bring its own.
_WHOLE_ON_HOST = (aten.convolution.default, aten.convolution_backward.default)


def _on_host(t: torch.Tensor) -> torch.Tensor:
    return t if t.is_cpu else internals.relabelled(t, None)


def _allocate(factory: internals.Op, *args: Any, device: torch.device | None = None, **kwargs: Any) -> torch.Tensor:
    return memory.adopt(factory(*args, device=CPU, **kwargs), devices.index_of(device))


def _copy_(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if target.is_cpu:
        capture.refuse("a copy to the host")
    if target is not source:
        capture.run_or_defer(_copy, target, source)
    return target


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    _on_host(target).copy_(_on_host(source))


def _to_copy(t: torch.Tensor, *, device: torch.device | None = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    # Dropping `non_blocking` keeps torch from asking for pinned memory, which the device cannot supply.
    device = device or t.device
    if device.type != "npu":
        capture.refuse("a copy to the host")
        return aten._to_copy.default(_on_host(t), device=device, **kwargs)
    if capture.thread.steps is not None:
        return _copy_(_allocate(aten.empty_like.default, _on_host(t), device=device, **kwargs), t)
    return memory.adopt(aten._to_copy.default(_on_host(t), device=CPU, **kwargs), devices.index_of(device))


def _resize_(t: torch.Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Any:
    old = t.untyped_storage()
    needed = (int(t.storage_offset()) + math.prod(size)) * t.element_size()
    if needed > old.nbytes() and math.prod(size) > 0:
        # Storage on the device cannot grow in place, and other views would stay behind on the old memory.
        if old.nbytes() and internals.is_shared(old):
            raise RuntimeError("an npu tensor cannot grow while another shares its memory. Resize a `clone()` of it")
        new = memory.new_storage(needed, t.get_device())
        new[: old.nbytes()].copy_(old)
        t.set_(new, t.storage_offset(), t.shape, t.stride())
    return internals.cpu_kernel(aten.resize_.default)(t, size, memory_format=memory_format)


def _set_to_tensor(t: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return t.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def _can_take_data_of(t: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether `t.data = source` is allowed. `Module.to` asks this, and replaces each parameter if it is not."""
    return all(
        x.device.type in ("npu", "cpu", "cuda") and x.layout == torch.strided and not (x.is_nested or x.is_quantized)
        for x in (t, source)
    )


def _pin_memory(t: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """Returns a plain copy: any host memory is as near to the device as any other."""
    return t.clone()


def register() -> None:
    kernels: dict[internals.Op, Callable[..., Any]] = {
        **{op: internals.cpu_kernel(op) for op in _METADATA_ONLY},
        **{op: functools.partial(capture.run_operator, op) for op in _WHOLE_ON_HOST},
        aten.empty.memory_format: functools.partial(_allocate, aten.empty.memory_format),
        aten.empty_strided.default: functools.partial(_allocate, aten.empty_strided.default),
        # The CPU's kernel returns zeros that have no memory to hand over.
        aten._efficientzerotensor.default: functools.partial(_allocate, aten.zeros.default),
        # Not `_copy_from`, the usual entry point: with it, conjugated tensors crash.
        aten.copy_.default: _copy_,
        aten._to_copy.default: _to_copy,
        aten.resize_.default: _resize_,
        aten.set_.source_Tensor: _set_to_tensor,
        aten.set_.default: lambda t: _set_to_tensor(t, t.new_empty(0)),
        aten._has_compatible_shallow_copy_type.default: _can_take_data_of,
    }
    for op, kernel in kernels.items():
        internals.register_kernel(op, "PrivateUse1", kernel)
    internals.register_kernel(aten._pin_memory.default, "CPU", _pin_memory)
    internals.register_fallback("PrivateUse1", capture.run_operator)
