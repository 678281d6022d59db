"""Joins a call of a differentiable kernel to autograd's graph."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pypto import forks
from pypto.error import GradientError
from pypto.frontend import gradients, operators, saved, tracers
from pypto.frontend.definitions import users_line
from pypto.frontend.results import as_returned
from pypto.frontend.torch_tensors import computed
from pypto.gradients import Derivative, differentiate
from pypto.ir.aliasing import AliasPattern, disjoint
from pypto.runtime import dtypes, launches
from pypto.runtime.kernel import Kernel
from pypto.tools.observed import ObservedKernel
from pypto.tools.requests import NO_REQUESTS

Tensors = Sequence[torch.Tensor]


class Backward:
    """A derived kernel. It takes the forward one's parameters, of which it reads `needs`, and then the gradients."""

    def __init__(self, derivative: Derivative, arity: int) -> None:
        self.gradients, self.kernel = derivative.gradients, ObservedKernel(derivative.program, NO_REQUESTS)
        parameters = derivative.program.parameters
        self.needs = sorted(number for number in derivative.needs if number < arity)
        self.dtypes = [dtypes.to_torch(x.dtype) for x in parameters[len(parameters) - len(self.gradients) :]]
        self._dense = disjoint(len(parameters))

    def launch(self, tensors: Tensors, shapes: Sequence[Sequence[int]], numbers: Sequence[int]) -> None:
        """What it writes is new, and so overlaps nothing."""
        kernel, operands = self.kernel, launches.Operands([*map(computed, tensors)], shapes, numbers)
        is_dense = all(map(torch.Tensor.is_contiguous, operands.tensors))
        pattern = self._dense if is_dense else kernel.pattern(operands.tensors)
        executable = kernel.executable_for(pattern, operands.device, False)
        execute = functools.partial(kernel.run, executable, kernel.arguments(operands))
        launches.submit(launches.Launch(operands.tensors, kernel.signature.written, execute))


_derived: weakref.WeakKeyDictionary[Kernel, dict[tuple[Any, ...], Backward]] = weakref.WeakKeyDictionary()
_deriving = forks.Lock()


def backward_of(kernel: Kernel, tensors: Tensors, origins: tuple[int, ...]) -> Backward:
    """For the gradients that `tensors` require."""
    known, flags = _derived.setdefault(kernel, {}), [tensor.requires_grad for tensor in tensors]
    if (key := (*flags, origins)) not in known:
        with _deriving:
            wanted = frozenset(itertools.compress(origins, flags))
            whole = (*origins, *range(len(origins), len(kernel.program.parameters)))  # with the results
            known[key] = Backward(differentiate(kernel.program, wanted, whole), len(tensors))
    return known[key]


def origins_of(kernel: Kernel, tensors: Tensors, pattern: AliasPattern | None) -> tuple[int, ...]:
    """For each argument, the first that is the same tensor, where that is written. No other overlap is followed."""
    origins, groups = list(range(len(tensors))), pattern and [sharing.group for sharing in pattern]
    if groups and len(set(groups)) == len(groups):
        return tuple(origins)
    parameters, written = kernel.program.parameters, kernel.signature.written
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


def as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    return (results,) if isinstance(results, torch.Tensor) else tuple(results or ())


def _refuse(message: str) -> None:
    raise GradientError(RuntimeError(f"{message}\n{users_line().render()}"))


@dataclass
class TrackedCall:
    """`launch` runs the kernel on such tensors, and gives what it returns. `numbers` are its run-time ones."""

    kernel: Kernel
    tensors: Tensors
    launch: Callable[[Tensors], Any]
    numbers: Sequence[int]
    pattern: AliasPattern | None  # None while a graph is traced

    def run(self) -> Any:
        tensors, is_traced = self.tensors, self.pattern is None
        self.origins = origins_of(self.kernel, tensors, self.pattern)
        self.outputs = sorted(set(itertools.compress(self.origins, self.kernel.signature.written)))
        self.backward, inputs = backward_of(self.kernel, tensors, self.origins), list(tensors)
        is_transformed, self.in_place = tracers.is_transformed(), list[int]()
        for number in self.outputs:
            output, base = tensors[number], tracers.base_of(tensors[number])
            if base.requires_grad and base.is_leaf:
                name = f"`{self.kernel.program.parameters[number].name}` of `{self.kernel.program.name}`"
                _refuse(f"{name} is written, and is a leaf that requires a gradient. Pass its clone")
            for needed in self.backward.needs:
                if inputs[needed] is tensors[needed] and tracers.share_storage(tensors[needed], output):
                    inputs[needed] = tensors[needed].clone()
            if inputs[number] is base and not (is_traced or is_transformed):
                self.in_place.append(number)
        made = (_TransformedKernel if is_transformed else _Kernel).apply(self, *inputs)  # type: ignore[no-untyped-call]
        for number, value in zip(self.outputs, made, strict=False):
            if is_traced:
                tensors[number].copy_(value)
            elif value.requires_grad and number not in self.in_place:
                _Join.apply(tensors[number], value)  # type: ignore[no-untyped-call]
        return as_returned(made[len(self.outputs) :])

    def forward(self, inputs: Tensors) -> tuple[torch.Tensor, ...]:
        """A graph gets the outputs' new values. An output that autograd cannot follow in place gets a stand-in."""
        if self.pattern is None:
            tensors = [x.clone() if number in self.outputs else x for number, x in enumerate(inputs)]
            results = self.launch([tensors[origin] for origin in self.origins])
            return *(tensors[number] for number in self.outputs), *as_tuple(results)
        results, new = self.launch(self.tensors), [self.tensors[number] for number in self.outputs]
        pairs = zip(self.outputs, new, strict=True)
        return *[x if n in self.in_place else x.new_empty(()).expand(x.shape) for n, x in pairs], *as_tuple(results)

    def remember(self, ctx: Any, arguments: Tensors, made: Tensors) -> None:
        """The context must not keep this call, which holds the tensors."""
        ctx.derived, ctx.numbers, ctx.is_traced = self.backward, self.numbers, self.pattern is None
        tensors, parameters = [*arguments, *made[len(self.outputs) :]], self.kernel.program.parameters
        ctx.shapes, ctx.dtypes = [x.shape for x in tensors], [x.dtype for x in tensors]
        ctx.extents = [dtypes.extents_of(x, buffer.dtype) for x, buffer in zip(tensors, parameters, strict=True)]
        ctx.sources = [*self.outputs, *range(len(arguments), len(tensors))]  # of the given gradients
        ctx.save_for_backward(*[arguments[number] for number in self.backward.needs])
        ctx.mark_dirty(*[arguments[number] for number in self.in_place])
        ctx.mark_non_differentiable(*[x for x in made if not x.is_floating_point()])


class _Kernel(torch.autograd.Function):
    """From the arguments as they were, to the outputs and then the results."""

    @staticmethod
    def forward(ctx: Any, call: TrackedCall, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call.remember(ctx, inputs, made := call.forward(inputs))
        return made

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved_tensors = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, *_gradients(ctx, saved_tensors, given)
        with torch.no_grad():  # it is on under `create_graph`
            results = _gradients(ctx, saved_tensors, given)
        name = ctx.derived.kernel.program.name
        message = f"`{name}` cannot be differentiated again. Write its operations in PyTorch"
        return None, *(x if x is None else gradients.dead_end(x, message, *saved_tensors, *given) for x in results)


def _gradients(ctx: Any, saved_tensors: Tensors, given: Tensors) -> list[torch.Tensor | None]:
    backward, like, incoming = ctx.derived, given[0], dict(zip(ctx.sources, given, strict=True))
    found: dict[int, torch.Tensor] = {}
    for (number, is_given, is_overwritten, is_changed), dtype in zip(backward.gradients, backward.dtypes, strict=True):
        if not is_given:
            found[number] = (like.new_empty if is_overwritten else like.new_zeros)(ctx.shapes[number], dtype=dtype)
        elif is_changed:
            found[number] = like.new_empty(ctx.shapes[number], dtype=dtype).copy_(incoming[number])
        else:
            found[number] = incoming[number]
    kept, kernel = dict(zip(backward.needs, saved_tensors, strict=True)), backward.kernel
    if ctx.is_traced:  # a graph's operator takes the sizes from its tensors
        types = enumerate(zip(ctx.shapes, ctx.dtypes, strict=True))
        tensors = [kept[n] if n in kept else like.new_empty(shape, dtype=dtype) for n, (shape, dtype) in types]
        tensors += found.values()
        text = saved.text_of(kernel.program, [x.dtype for x in tensors])
        operators.launch(0, text, tensors, kernel.signature.written)
    else:
        unread = like.new_empty(0)
        tensors = [kept.get(number, unread) for number in range(len(ctx.shapes))]
        backward.launch([*tensors, *found.values()], [*ctx.extents, *[ctx.shapes[n] for n in found]], ctx.numbers)
    wanted = enumerate(ctx.needs_input_grad[1:])  # autograd rounds each to its tensor's dtype
    return [found.get(number) if is_wanted else None for number, is_wanted in wanted]


class _TransformedKernel(_Kernel):
    """The form that `torch.func` needs. Each call of it inspects a signature, which is slow."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: TrackedCall, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:  # type: ignore[override]
        return call.forward(inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        inputs[0].remember(ctx, inputs[1:], output)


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
