"""Private names of Ascend PyPTO that programs reach for."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pypto.backends import subnormals
from pypto.frontend.builder import prepare_last_function
from pypto.frontend.decorators import JitKernel as JitKernel
from pypto.frontend.decorators import forget_all
from pypto.language.tensor.tensor import Tensor
from pypto.torch_bridge import gradients

F = TypeVar("F", bound=Callable[..., Any])


def op_wrapper(function: F) -> F:
    """Marks a user's own operation. Any function of tensors is one already."""
    return function


def _device_init() -> None:
    """Does nothing, since there is no device to set up."""


def _device_synchronize() -> None:
    """Waits for the GPU. On the host, a launch has finished when it returns."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


_device_fini = _device_init


@subnormals.kept()
def _device_run_once_data_from_host(*tensors: Tensor) -> None:
    """Runs the builder's last program on `from_torch` results, matched by position, and updates them in place."""
    if launch := prepare_last_function(tensors):
        gradients.without_derivative(launch.kernel, launch.tensors, launch.submit)


class JitCallableWrapper:
    _kernel_module_cache = types.SimpleNamespace(clear=forget_all)
