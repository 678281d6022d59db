"""Device memory: host allocations under another name, and the count of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from pypto.npu import devices, internals
from pypto.npu.devices import DeviceLike
from pypto.npu.internals import CPU


@dataclass
class _Usage:
    now: int = 0
    peak: int = 0


_usage = [_Usage() for _ in range(devices.COUNT)]


class _Counted:
    """Counts an allocation for as long as the storage that holds this lives."""

    __slots__ = ("_size", "_usage")

    # No lock is needed: Python switches threads and collects garbage only at calls and loops, and these have none.
    def __init__(self, usage: _Usage, size: int) -> None:
        self._usage, self._size = usage, size
        usage.now += size
        usage.peak = usage.now if usage.now > usage.peak else usage.peak

    def __del__(self) -> None:
        self._usage.now -= self._size


def adopt(host: torch.Tensor, index: int) -> torch.Tensor:
    """Hand a new CPU tensor over to device `index`, without copying."""
    t = internals.relabelled(host, index)
    storage: Any = t.untyped_storage()
    storage._pypto_counted = _Counted(_usage[index], storage.nbytes())
    return t


def new_storage(size: int, index: int) -> torch.UntypedStorage:
    return adopt(torch.empty(size, dtype=torch.uint8, device=CPU), index).untyped_storage()


def patch_storage() -> None:
    """Reroute the two storage constructors that would crash for want of a C++ allocator for the device."""
    storage_type: Any = torch.UntypedStorage
    construct, new_like = storage_type.__new__, storage_type.new

    def construct_anywhere(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != "npu":
            return construct(cls, *args, **kwargs)
        host = construct(cls, *args, **{**kwargs, "device": CPU})
        as_bytes = torch.empty(0, dtype=torch.uint8, device=CPU).set_(host)
        return adopt(as_bytes, devices.index_of(device)).untyped_storage()

    def new(self: torch.UntypedStorage) -> Any:
        return new_storage(0, self.device.index) if self.device.type == "npu" else new_like(self)

    storage_type.__new__ = staticmethod(construct_anywhere)
    storage_type.new = new


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes held by the tensors on `device`."""
    return _usage[devices.index_of(device)].now


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _usage[devices.index_of(device)].peak


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    usage = _usage[devices.index_of(device)]
    usage.peak = usage.now


def empty_cache() -> None:
    """Nothing to do: memory goes back to the host when its last tensor dies."""


# Without a cache, all that is reserved is in use.
memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated
