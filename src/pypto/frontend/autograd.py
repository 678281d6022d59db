"""Joins a call of a differentiable kernel to autograd's graph."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pypto import forks
from pypto.error import GradientError
from pypto.frontend import gradients, operators, saved, tracers
from pypto.frontend.definitions import users_line
from pypto.frontend.results import as_returned
from pypto.frontend.torch_tensors import computed
from pypto.gradients import Derivative, differentiate
from pypto.runtime import dtypes, launches
from pypto.runtime.kernel import Kernel
from pypto.tools.observed import ObservedKernel
from pypto.tools.requests import NO_REQUESTS

Tensors = Sequence[torch.Tensor]


class Backward(NamedTuple):
    derivative: Derivative
    kernel: ObservedKernel


_derived: weakref.WeakKeyDictionary[Kernel, dict[tuple[Any, ...], Backward]] = weakref.WeakKeyDictionary()
_deriving = forks.Lock()


def backward_of(kernel: Kernel, tensors: Tensors, origins: tuple[int, ...]) -> Backward:
    """For the gradients that `tensors` require."""
    wanted = frozenset(origins[number] for number, tensor in enumerate(tensors) if tensor.requires_grad)
    known = _derived.setdefault(kernel, {})
    if (key := (wanted, origins)) not in known:
        with _deriving:
            derivative = differentiate(kernel.program, wanted, origins)
            known[key] = Backward(derivative, ObservedKernel(derivative.program, NO_REQUESTS))
    return known[key]


def origins_of(kernel: Kernel, tensors: Tensors, is_traced: bool) -> tuple[int, ...]:
    """For each parameter, the first that gets the same tensor, where that is written. No other overlap is followed."""
    parameters, written = kernel.program.parameters, kernel.signature.written
    origins = list(range(len(parameters)))
    groups = None if is_traced else [sharing.group for sharing in kernel.pattern(tensors)]
    for b, second in enumerate(tensors):
        for a, first in enumerate(tensors[:b]):
            is_written = any(written[n] for n, x in enumerate(tensors) if x is first or x is second)
            if is_written and first is second and parameters[a].dtype is parameters[b].dtype:
                origins[b] = origins[a]
                break
            if is_written and (groups[a] == groups[b] if groups else tracers.share_storage(first, second)):
                names = f"`{parameters[a].name}` and `{parameters[b].name}` of `{kernel.program.name}`"
                _refuse(f"the arguments for {names} overlap, and one is written. Pass one tensor for both, or a clone")
    return tuple(origins)


def _refuse(message: str) -> None:
    raise GradientError(RuntimeError(f"{message}\n{users_line().render()}"))


@dataclass
class TrackedCall:
    """`launch` runs the kernel on such tensors, and gives what it returns. `numbers` are its run-time ones."""

    kernel: Kernel
    tensors: Tensors
    launch: Callable[[Tensors], Any]
    numbers: Sequence[int]
    is_traced: bool

    def run(self) -> Any:
        kernel, tensors = self.kernel, self.tensors
        origins = origins_of(kernel, tensors, self.is_traced)
        outputs = sorted({origins[number] for number in range(len(tensors)) if kernel.signature.written[number]})
        for number in outputs:
            if (base := tracers.base_of(tensors[number])).is_leaf and base.requires_grad:
                name = f"`{kernel.program.parameters[number].name}` of `{kernel.program.name}`"
                _refuse(f"{name} is written, and is a leaf that requires a gradient. Pass its clone")
        backward = backward_of(kernel, tensors, origins)
        node = GraphNode(
            backward, self.numbers, self.is_traced, outputs, functools.partial(self._forward, origins, outputs)
        )
        inputs = (
            x.clone()
            if n in backward.derivative.needs and any(tracers.share_storage(x, tensors[m]) for m in outputs)
            else x
            for n, x in enumerate(tensors)
        )
        made = _Kernel.apply(node, *inputs)  # type: ignore[no-untyped-call]
        for number, value in zip(outputs, made, strict=False):
            if self.is_traced:
                tensors[number].copy_(value)
            elif value.requires_grad:
                _Join.apply(tensors[number], value)  # type: ignore[no-untyped-call]
        return as_returned(made[len(outputs) :])

    def _forward(self, origins: tuple[int, ...], outputs: list[int], inputs: Tensors) -> list[torch.Tensor]:
        """A graph gets the outputs' new values. Otherwise they are written in place, and stand-ins get the history."""
        tensors = list(inputs if self.is_traced else self.tensors)
        for number in outputs if self.is_traced else ():
            tensors[number] = tensors[number].clone()
        results = self.launch([tensors[origin] for origin in origins[: len(tensors)]])
        new = [tensors[n] if self.is_traced else tensors[n].new_empty(()).expand(tensors[n].shape) for n in outputs]
        return [*new, *([results] if isinstance(results, torch.Tensor) else results or ())]


@dataclass
class GraphNode:
    """What autograd keeps of a call. `forward` is dropped once it has run, since it holds the tensors."""

    backward: Backward
    numbers: Sequence[int]
    is_traced: bool
    outputs: list[int]
    forward: Callable[[Tensors], list[torch.Tensor]] | None

    def launch(self, tensors: Tensors) -> None:
        kernel = self.backward.kernel
        if self.is_traced:
            text = saved.text_of(kernel.program, [tensor.dtype for tensor in tensors])
            operators.launch(0, text, tensors, kernel.signature.written)
            return
        shapes = [
            dtypes.extents_of(x, buffer.dtype) for x, buffer in zip(tensors, kernel.program.parameters, strict=True)
        ]
        operands = launches.Operands([*map(computed, tensors)], shapes, self.numbers)
        executable = kernel.executable_for(kernel.pattern(operands.tensors), operands.device, False)
        execute = functools.partial(kernel.run, executable, kernel.arguments(operands))
        launches.submit(launches.Launch(operands.tensors, kernel.signature.written, execute))


class _Kernel(torch.autograd.Function):
    """From the arguments as they were, to the outputs and then the results."""

    generate_vmap_rule = True

    @staticmethod
    def forward(node: GraphNode, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        assert node.forward
        made, node.forward = tuple(node.forward(inputs)), None
        return made

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.node, *arguments = inputs
        tensors = [*arguments, *output[len(ctx.node.outputs) :]]
        ctx.arity, ctx.types = len(arguments), [(x.shape, x.dtype, x.device) for x in tensors]
        ctx.needs = sorted(number for number in ctx.node.backward.derivative.needs if number < len(arguments))
        ctx.save_for_backward(*(arguments[number] for number in ctx.needs))
        ctx.mark_non_differentiable(*(x for x in output if not x.is_floating_point()))

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        node, kept = ctx.node, dict(zip(ctx.needs, ctx.saved_tensors, strict=True))
        derivative, like = node.backward.derivative, given[0]
        incoming = dict(zip([*node.outputs, *range(ctx.arity, len(ctx.types))], given, strict=True))
        with torch.no_grad():
            tensors = [kept[n] if n in kept else like.new_empty(x[0], dtype=x[1]) for n, x in enumerate(ctx.types)]
            found: dict[int, torch.Tensor] = {}
            for each, buffer in zip(derivative.gradients, derivative.program.parameters[len(tensors) :], strict=True):
                dtype, shape = dtypes.to_torch(buffer.dtype), ctx.types[each.number][0]
                if not each.is_given:
                    found[each.number] = (like.new_empty if each.is_overwritten else like.new_zeros)(shape, dtype=dtype)
                elif each.is_changed:
                    found[each.number] = like.new_empty(shape, dtype=dtype).copy_(incoming[each.number])
                else:
                    found[each.number] = incoming[each.number]
            node.launch([*tensors, *found.values()])
            wanted = [n in found and ctx.needs_input_grad[1 + n] for n in range(ctx.arity)]
            results = [found[n].to(ctx.types[n][1]) if wanted[n] else None for n in range(ctx.arity)]
        if torch.is_grad_enabled():  # as under `create_graph`
            message = f"`{derivative.program.name}` cannot be differentiated again. Write its operations in PyTorch"
            results = [x if x is None else gradients.dead_end(x, message, *kept.values(), *given) for x in results]
        return None, *results


class _Join(torch.autograd.Function):
    """Gives a tensor that the kernel wrote the history of its stand-in."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, stand_in: torch.Tensor) -> torch.Tensor:
        ctx.is_view = tracers.base_of(tensor) is not tensor
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        # Autograd copies the first into that part of the base's gradient, and given None would drop the rest too.
        return torch.zeros_like(gradient) if ctx.is_view else None, gradient
