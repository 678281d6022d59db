"""Which backend runs a call: the tensors' device decides, and on the host `PYPTO_BACKEND` does."""

from __future__ import annotations

import functools
import importlib.util
import os
from typing import NamedTuple

import torch

from pypto import forks
from pypto.backends.interface import Backend
from pypto.error import PyptoGeneralError, PyptoRtError

BACKEND_VARIABLE = "PYPTO_BACKEND"
BACKENDS = ("cpu", "interpreter", "triton")
HOST = torch.device("cpu")


class Route(NamedTuple):
    backend: str
    memory: torch.device
    is_npu: bool = False


def common_device(devices: set[torch.device]) -> torch.device:
    """Returns the one device of a call's tensors."""
    if len(devices) > 1:
        names = ", ".join(sorted(map(str, devices)))
        raise PyptoGeneralError(RuntimeError(f"the tensors are on different devices ({names}). Move them to one"))
    device = next(iter(devices), HOST)
    if device.type not in ("cpu", "npu", "cuda"):
        raise PyptoGeneralError(RuntimeError(f"kernels run on `cpu`, `npu` and `cuda` tensors, not on `{device}`"))
    return device


def memory_of(device: torch.device) -> torch.device:
    """Returns the device that `data_ptr()` is an address on."""
    return HOST if device.type in ("cpu", "npu") else device


def compiles_for_host() -> bool:
    return (os.environ.get(BACKEND_VARIABLE) or "cpu") == "cpu"


def choose(device: torch.device = HOST) -> Route:
    """Returns the route for tensors on `device`. They are never moved to suit a backend: the copies would be slow."""
    asked, memory = os.environ.get(BACKEND_VARIABLE), memory_of(device)
    if asked and asked not in BACKENDS:
        names = ", ".join(map(repr, BACKENDS))
        raise PyptoRtError(ValueError(f"{BACKEND_VARIABLE} is {asked!r}, and must be one of {names}"))
    if memory == HOST:
        return Route(asked or "cpu", memory, device.type == "npu")
    if asked and asked != "triton":
        message = f"{BACKEND_VARIABLE} is {asked!r}, which runs on host memory, and the tensors are on `{device}`"
        raise PyptoRtError(RuntimeError(f"{message}. Unset it, or pass `.cpu()` tensors"))
    return Route("triton", memory)


def load(route: Route) -> Backend:
    # Imported on first use: LLVM and Triton are slow to load, and a program may never compile.
    with forks.importing:
        if route.backend == "cpu":
            from pypto.backends.cpu.compiler import compile_program

            return compile_program
        if route.backend == "interpreter":
            from pypto.backends.interpreter.machine import interpret

            return interpret
        require_triton()
        from pypto.backends.triton import compiler

    return functools.partial(compiler.compile_program, device=route.memory)


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        message = 'the GPU backend needs Triton, which is not installed. In OpenPTO\'s folder, run pip install ".[gpu]"'
        raise PyptoRtError(ImportError(message))
