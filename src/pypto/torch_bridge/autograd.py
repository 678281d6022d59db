"""Joins a call of a differentiable kernel to autograd's graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pypto.gradients.writing import REAL_FORMATS
from pypto.ir.aliasing import AliasPattern
from pypto.runtime import dtypes, torch_internals
from pypto.runtime.kernel import Kernel
from pypto.runtime.results import as_tuple
from pypto.runtime.torch_tensors import may_overlap
from pypto.torch_bridge import gradients
from pypto.torch_bridge.backward import Backward, Forward, Numbered, Tangents, backward_of, derived_kernels

Tensors = Sequence[torch.Tensor]
Sources = Mapping[int, Collection[int]]  # for each output, the parameters that it is computed from


def origins_of(kernel: Kernel, tensors: Tensors, pattern: AliasPattern | None = None) -> tuple[int, ...]:
    """Returns for each argument the first that is the same written tensor, or itself. Other overlaps are refused."""
    origins = list(range(len(tensors)))
    if (pattern and len({sharing.group for sharing in pattern}) == len(pattern)) or kernel in derived_kernels:
        return tuple(origins)
    parameters = kernel.program.parameters
    written = set(map(id, itertools.compress(tensors, kernel.signature.written)))
    for b, second in enumerate(tensors):
        for a, first in enumerate(tensors[:b]):
            is_written = id(first) in written or id(second) in written
            if is_written and first is second and parameters[a].dtype is parameters[b].dtype:
                origins[b] = origins[a]
                break
            if is_written and may_overlap(first, second):
                gradients.refuse(
                    f"the arguments for `{parameters[a].name}` and `{parameters[b].name}` of `{kernel.program.name}` "
                    "overlap, and one is written. Pass one tensor for both, or a clone"
                )
    return tuple(origins)


def with_derivative(
    kernel: Kernel,
    tensors: Tensors,
    launch: Callable[[], Any],
    numbers: Sequence[int] = (),
    pattern: AliasPattern | None = None,
) -> Any:
    """Calls `launch`, and returns its results. What it computed from tracked tensors gets the derived backward pass.

    `tensors` has one for each parameter of the program, except for the results that `launch` returns. `numbers` are
    the run-time ones, and `pattern` saves looking for overlaps.
    """
    if not gradients.are_tracked(tensors) or torch_internals.is_below_autograd():
        return gradients.without_derivative(kernel, tensors, launch)
    parameters, origins = kernel.program.parameters, origins_of(kernel, tensors, pattern)
    tracked, duals = gradients.requiring_gradients(tensors), gradients.with_tangents(tensors)
    outputs = _tracked_outputs(kernel, tensors, origins, tracked, duals)
    derive = functools.partial(backward_of, kernel, tracked, origins)
    if not tracked:
        needs = []
    elif kernel in derived_kernels:
        needs = [*itertools.compress(range(len(parameters)), kernel.signature.read)]
    else:
        needs = derive().needs
    forward_mode = Tangents(backward_of(kernel, duals, origins, is_forward=True)) if duals else None
    read = {*needs, *(forward_mode.needs if forward_mode else ())}
    _require_writable(kernel, tensors, outputs if tracked else ())
    inputs = _as_they_are_now(kernel, tensors, read)
    results = launch()
    whole = [*tensors, *as_tuple(results)]
    inputs += [torch.zeros_like(x) if n in read else x for n, x in enumerate(whole) if n >= len(tensors)]
    extents = [dtypes.extents_of(x, buffer.dtype) for x, buffer in zip(whole, parameters, strict=True)]
    is_captured = pattern is None and torch_internals.needs_dispatcher(whole)
    forward = Forward(
        [x.shape for x in whole], [x.dtype for x in whole], extents, whole[0].device, numbers, is_captured
    )
    tangents: Numbered = {}
    if forward_mode:
        kept = {number: torch_internals.unpack_dual(inputs[number]).primal for number in forward_mode.needs}
        given = {n: torch_internals.unpack_dual(inputs[n]).tangent for n in duals if origins[n] == n}
        found = forward_mode(forward, kept, given, with_derivative)
        tangents = {n: found[n] if n in found else whole[n].new_zeros(whole[n].shape) for n in outputs}
    in_place = [n for n in outputs if inputs[n] is torch_internals.base_of(whole[n])]
    call = Call(derive, needs, forward, outputs, in_place, duals, tangents)
    made = torch_internals.apply(_Kernel, call, *inputs) if outputs else ()
    for number, placeholder in zip(outputs, made, strict=True):
        if number not in in_place:
            torch_internals.follow_base(whole[number])
            torch_internals.apply(_Join, whole[number], placeholder, torch_internals.has_tangent(whole[number]))
    return results


class Call(NamedTuple):
    """What autograd's node must know of a call. The lists have the numbers of parameters."""

    derive: Callable[[], Backward]
    needs: Sequence[int]  # what to save
    forward: Forward
    outputs: Sources
    in_place: Sequence[int]  # the outputs that autograd follows in place
    duals: Sequence[int]  # the arguments that came with tangents
    tangents: Numbered  # of the outputs


def _require_writable(kernel: Kernel, tensors: Tensors, outputs: Collection[int]) -> None:
    """Refuses the outputs to which autograd cannot give a history."""
    for number in (n for n in outputs if n < len(tensors)):
        base, program = torch_internals.base_of(tensors[number]), kernel.program
        if (is_leaf := base.requires_grad and base.is_leaf) or base.is_inference():
            fault = "is a leaf that requires a gradient" if is_leaf else "is an inference tensor"
            name = program.parameters[number].name
            gradients.refuse(f"`{name}` of `{program.name}` is written, and {fault}. Pass its clone")


def _as_they_are_now(kernel: Kernel, tensors: Tensors, needs: Collection[int]) -> list[torch.Tensor]:
    """Returns the tensors, with a copy for each that the backward pass reads and the launch may overwrite."""
    written = [*map(torch_internals.unwrapped, itertools.compress(tensors, kernel.signature.written))]

    def is_overwritten(tensor: torch.Tensor) -> bool:
        return any(torch_internals.share_storage(torch_internals.unwrapped(tensor), each) for each in written)

    return [x.clone() if number in needs and is_overwritten(x) else x for number, x in enumerate(tensors)]


def _tracked_outputs(
    kernel: Kernel, tensors: Tensors, origins: Sequence[int], tracked: Sequence[int], duals: Sequence[int]
) -> Sources:
    """Returns the written parameters that will have a derivative. A running mean under `no_grad` will not."""
    parameters, count = kernel.program.parameters, len(tensors)
    is_aliased = len(set(origins)) < count
    sources = gradients.sources_of(kernel, gradients.is_detach)
    floats = [number for number in sources if parameters[number].dtype in REAL_FORMATS]
    moving = gradients.sources_of(kernel, gradients.stops_tangents) if duals else sources
    floats = [n for n in floats if is_aliased or {*tracked} & {*sources[n]} or {*duals} & {*moving[n]}]
    arguments = (number for number in floats if number < count)
    followed = {origins[number] for number in arguments if gradients.can_have_gradient(tensors[number])}
    results = (n for n in floats if n >= count and dtypes.to_torch(parameters[n].dtype).is_floating_point)
    return {n: range(count) if is_aliased else sources[n] for n in (*sorted(followed), *results)}


class _Kernel(torch.autograd.Function):
    """The node of autograd's graph that leads from the arguments, as they were before the launch, to the outputs.

    An output that autograd cannot follow in place, such as a view, is represented by a placeholder until `_Join`.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: torch.Tensor) -> Any:
        ctx.call, ctx.tangents = call._replace(tangents={}), call.tangents
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[inputs[number] for number in call.needs])
        ctx.mark_dirty(*[inputs[number] for number in call.in_place])

        def placeholder(x: torch.Tensor) -> torch.Tensor:  # a tangent is given its strides
            return x.new_empty(x.shape) if call.duals else x.new_empty(()).expand(x.shape)

        return tuple(inputs[n] if n in call.in_place else placeholder(inputs[n]) for n in call.outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, wanted = ctx.call, ctx.needs_input_grad[1:]
        kept = dict(zip(call.needs, ctx.saved_tensors, strict=True))
        given = {number: x for number, x in zip(call.outputs, incoming, strict=True) if x is not None}
        # As in torch, a weight that the loss does not depend on gets None, which an optimiser skips.
        reached = {source for number in given for source in call.outputs[number]}
        found = call.derive()(call.forward, kept, given, with_derivative) if given else {}
        # Autograd rounds each to its tensor's dtype.
        return None, *(found.get(n) if is_wanted and n in reached else None for n, is_wanted in enumerate(wanted))

    @staticmethod
    def jvp(ctx: Any, _: None, *old: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call, new, ctx.tangents = ctx.call, ctx.tangents, None
        return tuple(_replaced(old[n], x) if n in call.in_place and n in call.duals else x for n, x in new.items())


class _Join(torch.autograd.Function):
    """Gives a tensor that the kernel wrote the history of its placeholder."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, placeholder: torch.Tensor, is_dual: bool) -> torch.Tensor:
        ctx.is_view, ctx.is_dual = torch_internals.base_of(tensor) is not tensor, is_dual
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Autograd copies the first into that part of the base's gradient, and given None would drop the rest too.
        return torch.zeros_like(gradient) if ctx.is_view else None, gradient, None

    @staticmethod
    def jvp(ctx: Any, old: torch.Tensor, new: torch.Tensor, _: None) -> torch.Tensor:
        return _replaced(old, new) if ctx.is_dual else new


def _replaced(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Overwrites a tangent. That may have a tangent of its own, from an enclosing `torch.func.jvp`."""
    torch_internals.mark_written([old])  # which torch requires, and `copy_` leaves undone for a batch of tangents
    with torch_internals.forward_mode(True):
        return old.copy_(new)
