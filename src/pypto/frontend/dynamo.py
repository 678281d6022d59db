"""The way to a kernel from Dynamo, which reads bytecode and must be kept out of our compiler's.

Importing this loads `torch._dynamo`, so it waits until Dynamo first meets a kernel.
"""

from __future__ import annotations

import uuid
from collections.abc import Hashable
from typing import Any

import torch

from pypto.error import PyptoRtError
from pypto.frontend.call_forms import CallForm, Position, constants_by_position, with_constants
from pypto.frontend.guards import constant_key
from pypto.frontend.recording import frozen, thawed
from pypto.frontend.sites import UsersKernel

_calls: dict[str, tuple[UsersKernel, tuple[CallForm, tuple[Any, ...], dict[str, Any], tuple[Position, ...]]]] = {}
_names: dict[tuple[UsersKernel, Hashable], str] = {}


def call_from_dynamo(kernel: UsersKernel, form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Numbers go into the graph beside the tensors, so that Dynamo can make symbols of those that change."""
    tensors, constants = args[: len(form)], args[len(form) :]
    numbers = {at: x for at, x in constants_by_position(constants, kwargs).items() if type(x) in (int, float)}
    receivers = constants[:1] if kernel.is_method else ()
    others = with_constants(constants, kwargs, dict.fromkeys([*numbers, *range(len(receivers))]))
    name = _remember(kernel, frozen((form, *others, tuple(numbers))), *receivers)
    return _call(name, *tensors, *numbers.values())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(kernel: UsersKernel, constants: Any, *receivers: object) -> str:
    """A name for all of a call but its tensors and numbers, which no other process has. `self` stays itself."""
    form, args, kwargs, positions = thawed(constants)
    call = form, (*receivers, *args[len(receivers) :]), kwargs, positions
    name = _names.setdefault((kernel, (constant_key(call), *map(id, receivers))), uuid.uuid4().hex)
    _calls.setdefault(name, (kernel, call))
    return name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(name: str, *values: Any) -> Any:
    if name not in _calls:
        raise PyptoRtError(RuntimeError("Dynamo traced this kernel in another process. Save models with torch.export"))
    kernel, (form, args, kwargs, positions) = _calls[name]
    args, kwargs = with_constants(args, kwargs, dict(zip(positions, values[len(form) :], strict=True)))
    return kernel.call_unwrapped(form, (*values[: len(form)], *args), kwargs)
