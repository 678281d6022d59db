"""The backward pass of a differentiable kernel: deriving it, and running it on what autograd hands over."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pypto import forks
from pypto.error import FeError
from pypto.gradients import Derivative, differentiate
from pypto.ir.aliasing import disjoint
from pypto.ir.expr import as_exprs
from pypto.ir.traverse import Substitution, cloned
from pypto.runtime import dtypes, launches, torch_internals
from pypto.runtime.kernel import Kernel, Operands
from pypto.runtime.torch_tensors import computed, made_like_all, require_memory
from pypto.tools.observed import ObservedKernel
from pypto.torch_bridge import gradients, saved

Tensors = Sequence[torch.Tensor]
Numbered = Mapping[int, torch.Tensor]  # by the number of the forward program's parameter


class Forward(NamedTuple):
    """What the backward pass must know of a call, apart from its tensors. The lists have an item for each parameter."""

    shapes: Sequence[torch.Size]
    dtypes: Sequence[torch.dtype]
    extents: Sequence[Sequence[int]]
    device: torch.device
    numbers: Sequence[int]
    is_captured: bool


class Backward:
    """A derived kernel. It takes the forward one's parameters, of which it reads `needs`, and then the gradients."""

    def __init__(self, derivative: Derivative) -> None:
        self.kernel, self.needs = ObservedKernel(derivative.program), sorted(derivative.needs)
        self._gradients, parameters = derivative.gradients, derivative.program.parameters
        self._dtypes = [dtypes.to_torch(x.dtype) for x in parameters[len(parameters) - len(self._gradients) :]]
        self.disjoint, self._texts = disjoint(len(parameters)), dict[tuple[Any, ...], str]()

    def __call__(self, forward: Forward, kept: Numbered, given: Numbered) -> Numbered:
        """Returns the gradients of the forward kernel's inputs, from those `given` for its outputs."""
        if any(map(torch_internals.is_batch_of_gradients, given.values())):
            return self._for_each_sample(forward, kept, given)
        given = {number: gradients.dense(x) for number, x in given.items()}
        known = [*kept.values(), *given.values()]
        is_captured = (
            forward.is_captured or torch_internals.is_transformed() or any(map(torch_internals.is_placeholder, known))
        )
        self._check(forward, kept, given)
        like, found = made_like_all(known) if is_captured else known[-1], dict[int, torch.Tensor]()
        for (number, is_given, is_overwritten, is_changed), dtype in zip(self._gradients, self._dtypes, strict=True):
            if not (is_given and number in given):
                make = like.new_empty if is_overwritten and not is_given else like.new_zeros
                found[number] = make(forward.shapes[number], dtype=dtype)
            elif is_changed:
                found[number] = like.new_empty(forward.shapes[number], dtype=dtype).copy_(given[number])
            else:
                found[number] = given[number]
        (self._dispatch if is_captured else self._launch)(forward, like, kept, found)
        return found

    def _for_each_sample(self, forward: Forward, kept: Numbered, given: Numbered) -> Numbered:
        batches = {
            n: torch_internals.unbatched(x) for n, x in given.items() if torch_internals.is_batch_of_gradients(x)
        }
        if any(map(torch_internals.is_batch_of_gradients, batches.values())):
            gradients.refuse(f"`{self.kernel.program.name}` takes one batch of gradients at a time. Use torch.vmap")
        stacked = torch.vmap(lambda sample: self(forward, kept, {**given, **sample}))(batches)
        return {number: torch_internals.as_batch_of_gradients(x) for number, x in stacked.items()}

    def _check(self, forward: Forward, kept: Numbered, given: Numbered) -> None:
        """Refuses a tensor whose `data` was replaced or whose storage was freed. Autograd notices only writes."""
        program = self.kernel.program
        for role, tensors in (("saved", kept), ("gradient of", given)):
            for number, tensor in tensors.items():
                what = f"the {role} `{program.parameters[number].name}` that `{program.name}` takes"
                remedy = "Free, resize or convert a tensor only after `backward`"
                was, now = (forward.dtypes[number], forward.shapes[number], forward.device), _type_of(tensor)
                if now != was:
                    gradients.refuse(f"{what} was {_described(*was)}, and is now {_described(*now)}. {remedy}")
                if torch_internals.has_tangent(tensor):
                    gradients.refuse(f"{what} has a tangent, and no kernel has a forward mode. Use reverse mode")
                try:
                    if not torch_internals.is_placeholder(inner := torch_internals.unwrapped(tensor)):
                        require_memory(inner, what)
                except FeError as error:
                    gradients.refuse(f"{str(error).partition('Error: ')[2]}. {remedy}")

    def _launch(self, forward: Forward, like: torch.Tensor, kept: Numbered, found: Numbered) -> None:
        unread = like.new_empty(0)  # for the forward kernel's parameters that the backward one does not need
        tensors = [unread] * len(forward.shapes) + [*map(computed, found.values())]
        for number, tensor in kept.items():
            tensors[number] = computed(tensor)
        shapes = [*forward.extents, *(forward.shapes[number] for number in found)]
        # What it writes is new, and so overlaps nothing.
        pattern = self.disjoint if all(map(torch.Tensor.is_contiguous, tensors)) else None
        operands = Operands(tensors, shapes, forward.device, forward.numbers)
        launches.prepare(self.kernel, operands, pattern=pattern).submit()

    def _dispatch(self, forward: Forward, like: torch.Tensor, kept: Numbered, found: Numbered) -> None:
        """Launches the kernel as an operator, which takes the sizes from its tensors, and has no run-time numbers."""
        types = enumerate(zip(forward.shapes, forward.dtypes, strict=True))
        tensors = [kept[n] if n in kept else like.new_empty(shape, dtype=dtype) for n, (shape, dtype) in types]
        tensors += found.values()
        program, written, kinds = self.kernel.program, self.kernel.signature.written, [x.dtype for x in tensors]
        if (key := (*kinds, *forward.numbers)) not in self._texts:
            numbers = Substitution(dict(zip(program.scalars, as_exprs(forward.numbers), strict=True)))
            fixed = dataclasses.replace(program, body=cloned(program.body, numbers), scalars=())
            self._texts = {key: saved.text_of(fixed, kinds)}
        inputs = [
            x.contiguous() if x.device.type == "npu" else x
            for x, is_written in zip(tensors, written, strict=True)
            if not is_written
        ]
        torch.ops.openpto.launch(0, inputs, [*itertools.compress(tensors, written)], written, self._texts[key])


def _type_of(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size, torch.device]:
    return tensor.dtype, tensor.shape, tensor.device


def _described(dtype: torch.dtype, shape: torch.Size, device: torch.device) -> str:
    return f"{dtype} {list(shape)} on {device}"


_derived: weakref.WeakKeyDictionary[Kernel, dict[tuple[Any, ...], Backward]] = weakref.WeakKeyDictionary()
_deriving = forks.Lock()


def backward_of(kernel: Kernel, tensors: Tensors, origins: tuple[int, ...]) -> Backward:
    """Returns the backward pass for the gradients that `tensors` require."""
    wanted = frozenset(origin for origin, tensor in zip(origins, tensors, strict=True) if tensor.requires_grad)
    whole = (*origins, *range(len(origins), len(kernel.program.parameters)))  # with the results
    if (key := (wanted, whole)) not in (known := _derived.setdefault(kernel, {})):
        with _deriving:
            known[key] = Backward(differentiate(kernel.program, wanted, whole))
    return known[key]
