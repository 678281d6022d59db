"""The module paths that existing programs reach into, as thin adapters."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pypto import frontend, runtime
from pypto.compat import impl
from pypto.frontend import builder
from pypto.frontend.decorators import JitKernel, forget_all
from pypto.language.element import Element
from pypto.language.scalar import SymbolicScalar, SymInt
from pypto.language.tensor import Tensor
from pypto.runtime.dtypes import dtype_from

F = TypeVar("F", bound=Callable[..., Any])


def _module(name: str, **members: object) -> types.ModuleType:
    module = sys.modules[f"pypto.{name}"] = types.ModuleType(f"pypto.{name}")
    vars(module).update(members)
    return module


def op_wrapper(function: F) -> F:
    """Marks a user's own operation. Any function of tensors is one already."""
    return function


def _nothing_to_do() -> None:
    """There is no device to set up."""


def _synchronize() -> None:
    """On the host, a launch has finished when it returns."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


class JitCallableWrapper:
    _kernel_module_cache = types.SimpleNamespace(clear=forget_all)


# `pypto.tensor` and its like stay classes. These modules are reached by `from pypto.tensor import ...` alone.
_module("tensor", Tensor=Tensor)
_module("symbolic_scalar", SymbolicScalar=SymbolicScalar, SymInt=SymInt)
_module("element", Element=Element)

sys.modules["pypto.pypto_impl"] = pypto_impl = impl
converter = _module("converter", _dtype_from=dtype_from, from_torch=builder.from_torch)
operation = _module("operation", op_wrapper=op_wrapper)

_entry = _module("frontend.parser.entry", JitCallableWrapper=JitCallableWrapper, JitKernel=JitKernel, jit=frontend.jit)
vars(frontend)["parser"] = _module("frontend.parser", entry=_entry, __path__=[])
vars(runtime).update(
    _device_init=_nothing_to_do,
    _device_fini=_nothing_to_do,
    _device_synchronize=_synchronize,
    _device_run_once_data_from_host=builder.run_last_function,
)
