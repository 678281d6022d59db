"""Joins a call of a differentiable kernel to autograd's graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pypto.gradients.writing import REAL_FORMATS
from pypto.ir.aliasing import AliasPattern
from pypto.runtime import dtypes, torch_internals
from pypto.runtime.kernel import Kernel
from pypto.runtime.results import as_tuple
from pypto.runtime.torch_tensors import may_overlap
from pypto.torch_bridge import gradients
from pypto.torch_bridge.backward import Backward, Forward, backward_of

Tensors = Sequence[torch.Tensor]


def origins_of(kernel: Kernel, tensors: Tensors, pattern: AliasPattern | None = None) -> tuple[int, ...]:
    """Returns for each argument the first that is the same written tensor, or itself. Other overlaps are refused."""
    origins = list(range(len(tensors)))
    if pattern and len({sharing.group for sharing in pattern}) == len(pattern):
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
    name, parameters = kernel.program.name, kernel.program.parameters
    if any(map(torch_internals.has_tangent, tensors)):
        gradients.refuse(f"`{name}` has no forward mode. Use reverse mode, or write its operations in PyTorch")
    origins = origins_of(kernel, tensors, pattern)
    backward, outputs = backward_of(kernel, tensors, origins), _tracked_outputs(kernel, tensors, origins)
    _require_writable(kernel, tensors, outputs)
    inputs = _as_they_are_now(kernel, tensors, backward.needs)
    results = launch()
    whole = [*tensors, *as_tuple(results)]
    inputs += [torch.zeros_like(x) if n in backward.needs else x for n, x in enumerate(whole) if n >= len(tensors)]
    extents = [dtypes.extents_of(x, buffer.dtype) for x, buffer in zip(whole, parameters, strict=True)]
    is_captured = pattern is None and torch_internals.needs_dispatcher(whole)
    forward = Forward(
        [x.shape for x in whole], [x.dtype for x in whole], extents, whole[0].device, numbers, is_captured
    )
    in_place = [n for n in outputs if inputs[n] is torch_internals.base_of(whole[n])]
    made = torch_internals.apply(_Kernel, (backward, forward, outputs, in_place), *inputs) if outputs else ()
    for number, placeholder in zip(outputs, made, strict=True):
        if number not in in_place:
            torch_internals.follow_base(whole[number])
            torch_internals.apply(_Join, whole[number], placeholder)
    return results


def _require_writable(kernel: Kernel, tensors: Tensors, outputs: Sequence[int]) -> None:
    """Refuses the outputs to which autograd cannot give a history."""
    for number in (n for n in outputs if n < len(tensors)):
        base, program = torch_internals.base_of(tensors[number]), kernel.program
        if (is_leaf := base.requires_grad and base.is_leaf) or base.is_inference():
            fault = "is a leaf that requires a gradient" if is_leaf else "is an inference tensor"
            name = program.parameters[number].name
            gradients.refuse(f"`{name}` of `{program.name}` is written, and {fault}. Pass its clone")


def _as_they_are_now(kernel: Kernel, tensors: Tensors, needs: Sequence[int]) -> list[torch.Tensor]:
    """Returns the tensors, with a copy for each that the backward pass reads and the launch may overwrite."""
    written = [*map(torch_internals.unwrapped, itertools.compress(tensors, kernel.signature.written))]

    def is_overwritten(tensor: torch.Tensor) -> bool:
        return any(torch_internals.share_storage(torch_internals.unwrapped(tensor), each) for each in written)

    return [x.clone() if number in needs and is_overwritten(x) else x for number, x in enumerate(tensors)]


def _tracked_outputs(kernel: Kernel, tensors: Tensors, origins: Sequence[int]) -> list[int]:
    """Returns the written parameters that will require a gradient. A running mean under `no_grad` will not."""
    parameters, count = kernel.program.parameters, len(tensors)
    tracked, is_aliased = {n for n, x in enumerate(tensors) if x.requires_grad}, len(set(origins)) < count
    sources = gradients.sources_of(kernel, gradients.is_detach)
    floats = [number for number in sources if parameters[number].dtype in REAL_FORMATS]
    arguments = (n for n in floats if n < count and (is_aliased or tracked.intersection(sources[n])))
    followed = {origins[number] for number in arguments if gradients.can_have_gradient(tensors[number])}
    results = (n for n in floats if n >= count and dtypes.to_torch(parameters[n].dtype).is_floating_point)
    return [*sorted(followed), *results]


class _Kernel(torch.autograd.Function):
    """The node of autograd's graph that leads from the arguments, as they were before the launch, to the outputs.

    An output that autograd cannot follow in place, such as a view, is represented by a placeholder until `_Join`.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Backward, Forward, list[int], list[int]], *inputs: torch.Tensor) -> Any:
        ctx.derived, ctx.call, ctx.outputs, in_place = call
        ctx.save_for_backward(*[inputs[number] for number in ctx.derived.needs])
        ctx.mark_dirty(*[inputs[number] for number in in_place])
        outputs = ((number, inputs[number]) for number in ctx.outputs)
        return tuple(x if number in in_place else x.new_empty(()).expand(x.shape) for number, x in outputs)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kept = dict(zip(ctx.derived.needs, ctx.saved_tensors, strict=True))
        with torch.no_grad():  # it is on under `create_graph`
            found = ctx.derived(ctx.call, kept, dict(zip(ctx.outputs, given, strict=True)))
        message = f"`{ctx.derived.kernel.program.name}` cannot be differentiated again. Write its operations in PyTorch"
        return (
            None,
            *(  # autograd rounds each to its tensor's dtype
                gradients.dead_end(found[n], message, *kept.values(), *given) if is_wanted and n in found else None
                for n, is_wanted in enumerate(ctx.needs_input_grad[1:])
            ),
        )


class _Join(torch.autograd.Function):
    """Gives a tensor that the kernel wrote the history of its placeholder."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, placeholder: torch.Tensor) -> torch.Tensor:
        ctx.is_view = torch_internals.base_of(tensor) is not tensor
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        # Autograd copies the first into that part of the base's gradient, and given None would drop the rest too.
        return torch.zeros_like(gradient) if ctx.is_view else None, gradient
