"""Makes a kernel call one node of Dynamo's graph, so that Dynamo does not read our compiler's bytecode.

Importing this loads `torch._dynamo`, so it waits until Dynamo first meets a kernel.
"""

from __future__ import annotations

import threading
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pypto.error import PyptoRtError
from pypto.frontend.call_forms import CallForm, Position, constants_by_position, with_constants
from pypto.frontend.outputs import built
from pypto.frontend.tracing import Traced
from pypto.runtime import routing, torch_internals
from pypto.runtime.launches import FromGraph
from pypto.runtime.results import as_tuple
from pypto.torch_bridge import dynamo_internals, old_dynamo
from pypto.torch_bridge.graph_calls import flatten_constant, select, unflatten_constant
from pypto.torch_bridge.sites import UsersKernel
from pypto.tracing.guards.hidden_arguments import place_of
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

    def arguments(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the call's arguments, with these tensors and numbers."""
        count = len(self.form)
        args, kwargs = with_constants(self.args, self.kwargs, dict(zip(self.positions, values[count:], strict=True)))
        return (*values[:count], *args), kwargs

    def run(self, values: Sequence[Any], given: FromGraph | None = None) -> Any:
        """Makes the call. Under `torch.func` or export, the operator looks for tangents itself."""
        is_plain = not (torch_internals.is_transformed() or torch.compiler.is_exporting())
        tensors = [*values, *(given.hidden or () if given else ())] if is_plain else []
        return torch_internals.call_seeing_tangents(
            tensors, self.kernel.call_unwrapped, self.form, *self.arguments(values), given
        )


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
    values = (name, *tensors, *numbers.values())
    dynamo_internals.while_tracing(_make_plan)
    if not (name := _name_of_plan()):
        return _call(*values)
    plan: _Plan = getattr(kernel, name)
    fetched = [getattr(owner, key) if is_attribute else owner[key] for owner, key, is_attribute in plan.places]
    results = _call_planned(name, len(values), *values, *fetched)
    return results if plan.pattern is None else built(plan.pattern, results)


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
    call = _find(name)
    return call.run(values)


def _find(name: str) -> _GraphCall:
    if not (call := _calls.get(name)):
        raise PyptoRtError(RuntimeError("Dynamo captured this call in another process. Save models with torch.export"))
    return call


# A kernel's hidden arguments must be inputs of the graph, and what it returns must be built where Dynamo can see it.
# Both are known only once the kernel is traced, which is therefore done ahead of the node.


class _Plan:
    """Where Dynamo reads a variant's hidden arguments, and the pattern of what it returns. Its kernel holds it."""

    def __init__(self, traced: Traced) -> None:
        self.traced, self._reads = traced, [each.reads[0] for each in traced.hidden if each.reads]
        self.places = [*map(place_of, self._reads)]
        self.pattern = traced.outputs.returned if traced.outputs else None

    def holds(self) -> bool:
        found = (getattr(owner, key) if is_attribute else owner[key] for owner, key, is_attribute in self.places)
        return self.traced.guards.hold() and all(x is read() for x, read in zip(found, self._reads, strict=True))


_planned = threading.local()


def _make_plan(context: Any) -> None:
    name, *values = dynamo_internals.traced_values(context, "values")
    call, _planned.name = _find(name), ""
    try:
        variants = call.kernel.variants_for(call.form)
        traced = select(call.kernel, variants, *call.arguments(values), is_for_graph=True).variant.trace
    except Exception:  # which the node meets again, and reports
        return
    if traced.hidden or traced.outputs:
        _planned.name = f"plan_{uuid.uuid4().hex}"
        setattr(call.kernel, _planned.name, plan := _Plan(traced))
        dynamo_internals.guard(plan.holds, f"what {call.kernel} read from Python is unchanged")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of_plan() -> str:
    return str(_planned.name)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_planned(name: str, count: int, *given: Any) -> Any:
    call, values, fetched = _find(given[0]), given[1:count], iter(given[count:])
    traced = getattr(call.kernel, name).traced
    device = next((each.device for each in given if isinstance(each, torch.Tensor)), routing.HOST)
    hidden = [each.make(device) if each.make else next(fetched) for each in traced.hidden]
    hidden = [x.to(device) if each.is_constant else x for each, x in zip(traced.hidden, hidden, strict=True)]
    returned = call.run(values, FromGraph(None, hidden, traced.hidden_key))
    return as_tuple(returned) if traced.outputs else returned
