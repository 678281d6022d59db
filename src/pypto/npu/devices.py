"""Device indices, and which one is current."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

from pypto.npu import internals

DeviceLike: TypeAlias = torch.device | str | int | None

# All of them are the same host memory. Programs written for a full server name indices up to 15.
COUNT = 16

device_type = "npu"  # of a tensor that the program puts on `npu`. `redirect.py` may change it


class _Current(threading.local):
    index = 0


_current = _Current()


def index_of(device: DeviceLike) -> int:
    """The index that `device` names; the current one if it names none."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise ValueError(f"expected an npu device, got '{device}'")
        device = device.index
    if device is None:
        return _current.index
    if not 0 <= device < COUNT:
        raise RuntimeError(f"there is no npu:{device}; the devices are npu:0 to npu:{COUNT - 1}")
    return device


def device_count() -> int:
    return COUNT


def current_device() -> int:
    return _current.index


def set_device(device: DeviceLike) -> None:
    """Select this thread's current device. A negative index changes nothing, as in `torch.cuda`."""
    if isinstance(device, int) and device < 0:
        return
    _current.index = index_of(device)
    if _current.index != 0:
        _patch_to()


@contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    """Make `device` current inside a `with` block."""
    previous = _current.index
    set_device(device)
    try:
        yield
    finally:
        _current.index = previous


def _with_index(argument: Any) -> Any:
    if isinstance(argument, torch.device) and argument.type == "npu" and argument.index is None:
        return torch.device("npu", _current.index)
    return argument


def _call_with_index(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return kernel(*map(_with_index, args), **{name: _with_index(value) for name, value in kwargs.items()})


@functools.cache
def _patch_to() -> None:
    """Makes `.to("npu")` go to the current device. Torch takes a Python backend's current index to be 0.

    This slows `.to` for CPU tensors as well, so it waits until another device is first selected.
    """
    for op in (torch.ops.aten.to.device, torch.ops.aten.to.dtype_layout):
        kernel = functools.partial(_call_with_index, internals.composite_kernel(op))
        for key in ("CPU", "AutogradCPU", "PrivateUse1", "AutogradPrivateUse1"):
            internals.register_kernel(op, key, kernel)
