"""Private names of Ascend PyPTO that programs use, among them those of its native module, `pypto_impl`."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pypto.backends import subnormals
from pypto.frontend.builder import prepare_last_function
from pypto.frontend.builder import reset as Reset
from pypto.frontend.decorators import JitKernel, forget_all
from pypto.language import tiles
from pypto.language.enums import ConvReLuType, LogBaseType
from pypto.language.ops.operands import scalar_operand
from pypto.language.options import TileL0Info, TileL1Info
from pypto.language.options import set_defaults as SetGlobalConfig
from pypto.language.scalars.element import Element
from pypto.language.tensor.tensor import Tensor, widened
from pypto.runtime.kernel import CompileClock
from pypto.tools import run_directory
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


def ScalarDivS(tensor: Tensor, element: Element, reverse_operand: bool = False) -> Tensor:
    """Returns `tensor / element`, or `element / tensor` when reversed."""
    operands = widened(tensor), scalar_operand(element)
    return Tensor.of(tiles.apply("div", *(reversed(operands) if reverse_operand else operands)), tensor.dtype)


def LogTopFolder() -> str:
    """Returns the run directory."""
    return str(run_directory.path())


def GetCompilerMonitorTotalElapsed() -> float:
    """Returns the seconds that this process has spent compiling."""
    return CompileClock.seconds
