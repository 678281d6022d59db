"""Registers the `npu` device with torch."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch

import _openpto_finder
from pypto.npu import api, autocast, collectives, dispatch, hccl, internals, memory, pure_calls, recurrent, rng


def is_registered() -> bool:
    return getattr(torch, "npu", None) is api


def can_register() -> bool:
    """Whether torch's one slot for an out-of-tree device is free, and no real `torch_npu` may come to want it."""
    return internals.backend_slot_is_free() and not _openpto_finder.real_torch_npu_exists()


def gpu_is_available() -> bool:
    return _check_quietly(lambda: torch.cuda.is_available() or torch.accelerator.is_available())


def cuda_is_available() -> bool:
    return _check_quietly(torch.cuda.is_available)


def _check_quietly(is_available: Callable[[], bool]) -> bool:
    # The default check starts the CUDA driver, after which forked children cannot use it.
    switch = "PYTORCH_NVML_BASED_CUDA_CHECK"
    unset = switch not in os.environ
    os.environ.setdefault(switch, "1")
    try:
        return is_available()
    finally:
        if unset:
            del os.environ[switch]


def register() -> None:
    internals.register_backend("npu", api)
    dispatch.register()
    pure_calls.register()
    recurrent.register()
    autocast.register()
    collectives.register()
    hccl.register(with_npu=True)
    memory.patch_storage()
    rng.patch_generator()
