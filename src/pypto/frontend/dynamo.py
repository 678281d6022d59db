"""The way to a kernel from Dynamo, which reads bytecode and must be kept out of our compiler's.

Importing this loads `torch._dynamo`, so it waits until Dynamo first meets a kernel.
"""

from __future__ import annotations

import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from pypto.error import PyptoRtError
from pypto.frontend.guards import constant_key
from pypto.frontend.parameters import Wrappings
from pypto.frontend.recording import frozen, thawed
from pypto.frontend.sites import UsersKernel


@dataclass
class _Call:
    """All of a call but its tensors. It lives as long as its kernel."""

    name: str
    kernel: UsersKernel
    wrappings: Wrappings
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_calls: weakref.WeakValueDictionary[str, _Call] = weakref.WeakValueDictionary()


def call_from_dynamo(kernel: UsersKernel, wrappings: Wrappings, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    count = sum(isinstance(each, torch.Tensor) for each in args)
    return _call(_remember(kernel, frozen((wrappings, args[count:], kwargs))), *args[:count])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(kernel: UsersKernel, constants: Any) -> str:
    """A name for all of a call but its tensors, which no other process has."""
    parts = thawed(constants)
    call: _Call = kernel.in_graphs.setdefault((_Call, constant_key(parts)), _Call(uuid.uuid4().hex, kernel, *parts))
    _calls[call.name] = call
    return call.name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(name: str, *tensors: torch.Tensor) -> Any:
    if not (call := _calls.get(name)):
        raise PyptoRtError(RuntimeError("Dynamo traced this kernel in another process. Save models with torch.export"))
    return call.kernel.call_unwrapped(call.wrappings, (*tensors, *call.args), call.kwargs)
