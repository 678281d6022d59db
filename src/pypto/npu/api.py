"""The namespace that programs know as `torch.npu` and `torch_npu.npu`, modelled on `torch.cuda`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from types import SimpleNamespace

import torch

from pypto.npu import amp, devices
from pypto.npu import rng as random
from pypto.npu.devices import DeviceLike, current_device, device, device_count, set_device
from pypto.npu.graphs import NPUGraph, graph, graph_pool_handle, is_current_stream_capturing
from pypto.npu.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    reset_peak_memory_stats,
)
from pypto.npu.rng import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    set_rng_state,
    set_rng_state_all,
)
from pypto.npu.streams import Event, Stream, current_stream, default_stream, set_stream, stream, synchronize

# On Ascend these permit blocked layouts and 19-bit products. The NZ tag needs no permission, and FP32 stays FP32.
config = SimpleNamespace(allow_internal_format=True)
matmul, conv = SimpleNamespace(allow_hf32=False), SimpleNamespace(allow_hf32=True)

reset_max_memory_allocated = reset_peak_memory_stats

# Torch reads these two: `torch.utils.checkpoint` before it saves the random state, `torch.manual_seed` before it seeds.
_initialized = True


def _is_in_bad_fork() -> bool:
    return False


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return _initialized


def get_device_name(device: DeviceLike = None) -> str:
    devices.index_of(device)
    return "OpenPTO host device"


def get_device_properties(device_name: DeviceLike = None) -> SimpleNamespace:
    """The device's `name`, and as its `total_memory` the host's. Code for CUDA finds no compute capability."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return SimpleNamespace(name=get_device_name(device_name), total_memory=total, major=0, minor=0)


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The bytes of the host's memory that no tensor on the device holds, and all of them."""
    total: int = get_device_properties(device).total_memory
    return max(total - memory_allocated(device), 0), total


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return True


def init() -> None:
    """Does nothing, since the device is ready from the start."""


def set_compile_mode(jit_compile: bool = False) -> None:
    """Chooses whether Ascend compiles torch's operators on demand. Here they are the CPU's, and compiled already."""


def set_option(option: Mapping[str, object]) -> None:
    """Tunes Ascend's operator compiler, which the host does not have."""
    if not isinstance(option, Mapping):
        raise TypeError(f"set_option takes a dictionary, not {type(option).__name__}")


def get_soc_version() -> int:
    """A number from the range of the 910B chips, which are what programs take an unknown platform to be."""
    return 220


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def set_device_limit(device: DeviceLike, cube_num: int = -1, vector_num: int = -1) -> None:
    """Cap the cube and vector cores of `device`. The host has neither: `torch.set_num_threads` caps its cores."""
    devices.index_of(device)


def set_stream_limit(stream: Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    """As `set_device_limit`, for one stream."""
    set_device_limit(stream.device, cube_num, vector_num)


_OURS = (name for name, value in list(vars().items()) if getattr(value, "__module__", "").startswith("pypto.npu"))
__all__ = ["amp", "config", "conv", "matmul", "random", *(name for name in _OURS if not name.startswith("_"))]
