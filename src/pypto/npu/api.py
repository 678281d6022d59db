"""The namespace that programs know as `torch.npu` and `torch_npu.npu`, modelled on `torch.cuda`."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from pypto.npu import devices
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
from pypto.npu.rng import get_rng_state, initial_seed, manual_seed, set_rng_state
from pypto.npu.streams import Event, Stream, current_stream, default_stream, set_stream, stream, synchronize


@dataclass
class _Config:
    # On Ascend this permits blocked layouts. The NZ tag needs no permission.
    allow_internal_format: bool = True


config = _Config()

manual_seed_all = manual_seed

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
__all__ = [name for name in _OURS if not name.startswith("_")]
