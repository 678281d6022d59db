"""Makes a kernel call one node of Dynamo's graph, so that Dynamo does not read our compiler's bytecode.

Importing this loads `torch._dynamo`, so it waits until Dynamo first meets a kernel.
"""

from __future__ import annotations

import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from pypto.error import PyptoRtError
from pypto.frontend.call_forms import CallForm, Position, constants_by_position, with_constants
from pypto.torch_bridge import old_dynamo
from pypto.torch_bridge.graph_calls import flatten_constant, unflatten_constant
from pypto.torch_bridge.sites import UsersKernel
from pypto.tracing.sameness import constant_key


@dataclass
class _GraphCall:
    """All of a call but its tensors and numbers. It lives as long as its kernel."""

    name: str
    kernel: UsersKernel
    form: CallForm
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    positions: tuple[Position, ...]  # of the numbers


_calls: weakref.WeakValueDictionary[str, _GraphCall] = weakref.WeakValueDictionary()


def call_from_dynamo(kernel: UsersKernel, form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Adds the node. Its inputs are the tensors and the numbers, so that Dynamo can make symbols of changing ones."""
    tensors, constants = args[: len(form)], args[len(form) :]
    numbers = {at: x for at, x in constants_by_position(constants, kwargs).items() if type(x) in (int, float)}
    receivers = constants[:1] if kernel.is_method else ()
    others = with_constants(constants, kwargs, dict.fromkeys([*numbers, *range(len(receivers))]))
    objects = [id(each) if old_dynamo.IS_IN_USE else each for each in (kernel, *receivers)]
    attributes = old_dynamo.attributes if old_dynamo.IS_IN_USE else vars
    name = _remember(flatten_constant((form, *others, tuple(numbers)), attributes), *objects)
    return _call(name, *tensors, *numbers.values())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(constants: Any, *objects: Any) -> str:
    """Keeps a `_GraphCall`, and returns a name for it that no other process has. `self` is kept, not copied."""
    kernel, *receivers = map(old_dynamo.object_at, objects) if old_dynamo.IS_IN_USE else objects
    form, args, kwargs, positions = unflatten_constant(constants)
    parts = form, (*receivers, *args[len(receivers) :]), kwargs, positions
    key = _GraphCall, constant_key(parts), *map(id, receivers)
    call: _GraphCall = kernel.in_graphs.setdefault(key, _GraphCall(uuid.uuid4().hex, kernel, *parts))
    _calls[call.name] = call
    return call.name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(name: str, *values: Any) -> Any:
    if not (call := _calls.get(name)):
        raise PyptoRtError(RuntimeError("Dynamo captured this call in another process. Save models with torch.export"))
    count = len(call.form)
    args, kwargs = with_constants(call.args, call.kwargs, dict(zip(call.positions, values[count:], strict=True)))
    return call.kernel.call_unwrapped(call.form, (*values[:count], *args), kwargs)
