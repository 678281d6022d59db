"""The way to a kernel from Dynamo, which reads bytecode and must be kept out of our compiler's.

Importing this loads `torch._dynamo`, so it waits until Dynamo first meets a kernel.
"""

from __future__ import annotations

import uuid
from collections.abc import Hashable
from typing import Any

import torch

from pypto.error import PyptoRtError
from pypto.frontend.guards import constant_key
from pypto.frontend.parameters import Wrappings
from pypto.frontend.recording import frozen, thawed
from pypto.frontend.sites import UsersKernel

_calls: dict[str, tuple[UsersKernel, tuple[Wrappings, tuple[Any, ...], dict[str, Any]]]] = {}
_names: dict[tuple[UsersKernel, Hashable], str] = {}


def call_from_dynamo(kernel: UsersKernel, wrappings: Wrappings, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    count = sum(isinstance(each, torch.Tensor) for each in args)
    return _call(_remember(kernel, frozen((wrappings, args[count:], kwargs))), *args[:count])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(kernel: UsersKernel, constants: Any) -> str:
    """A name for all of a call but its tensors, which no other process has."""
    call = thawed(constants)
    name = _names.setdefault((kernel, constant_key(call)), uuid.uuid4().hex)
    _calls.setdefault(name, (kernel, call))
    return name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(name: str, *tensors: torch.Tensor) -> Any:
    if name not in _calls:
        raise PyptoRtError(RuntimeError("Dynamo traced this kernel in another process. Save models with torch.export"))
    kernel, (wrappings, args, kwargs) = _calls[name]
    return kernel.call_unwrapped(wrappings, (*tensors, *args), kwargs)
