"""Private names of Ascend PyPTO that programs reach for."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pypto.frontend.builder import run_last_function
from pypto.frontend.decorators import JitKernel as JitKernel
from pypto.frontend.decorators import forget_all

F = TypeVar("F", bound=Callable[..., Any])


def op_wrapper(function: F) -> F:
    """Marks a user's own operation. Any function of tensors is one already."""
    return function


def _device_init() -> None:
    """There is no device to set up."""


def _device_synchronize() -> None:
    """On the host, a launch has finished when it returns."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


_device_fini = _device_init
_device_run_once_data_from_host = run_last_function


class JitCallableWrapper:
    _kernel_module_cache = types.SimpleNamespace(clear=forget_all)
