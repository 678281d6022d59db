"""The derivatives of a differentiable kernel: deriving them, and running them on what autograd hands over.

A backward launch is a differentiable launch itself, which gives the higher derivatives. It is linear in the gradients
that it is given, so its own backward pass with respect to those is its transpose: the forward mode.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pypto import checker, forks
from pypto.error import FeError
from pypto.gradients import Derivative, differentiate
from pypto.gradients.batching import batched
from pypto.ir import names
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
Track = Callable[..., Any]  # `autograd.with_derivative`

# The kernels that were derived here. Most launches under `create_graph` are never differentiated, so theirs can wait.
derived_kernels: weakref.WeakSet[Kernel] = weakref.WeakSet()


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
        self.gradients, parameters = derivative.gradients, derivative.program.parameters
        self.dtypes = [dtypes.to_torch(x.dtype) for x in parameters[len(parameters) - len(self.gradients) :]]
        self.disjoint, self._texts = disjoint(len(parameters)), dict[tuple[Any, ...], str]()
        derived_kernels.add(self.kernel)

    def __call__(self, forward: Forward, kept: Numbered, given: Numbered, track: Track) -> Numbered:
        """Returns the gradients of the forward kernel's inputs, from those `given` for its outputs."""
        if any(map(torch_internals.is_batch_of_gradients, given.values())):
            return self._for_each_sample(forward, kept, given, track)
        given = {number: gradients.dense(x) for number, x in given.items()}
        known = [*kept.values(), *given.values()]
        is_captured = (
            forward.is_captured or torch_internals.is_transformed() or any(map(torch_internals.is_placeholder, known))
        )
        self._check(forward, kept, given)
        like = made_like_all(known) if is_captured else known[-1]
        found = self._gradients(forward, like, given)
        if is_captured:
            self._dispatch(forward, _arguments(forward, like, kept, found))
        elif gradients.are_tracked(known):
            launch = functools.partial(self._launch, forward, like, kept, found)
            track(self.kernel, _arguments(forward, like, kept, found), launch, forward.numbers, self.disjoint)
        else:
            self._launch(forward, like, kept, found)
        return found

    def _gradients(self, forward: Forward, like: torch.Tensor, given: Numbered) -> Numbered:
        """Returns a tensor for each of the program's gradients, as it must be when that starts."""
        found = {}
        for (number, is_given, is_overwritten, is_changed), dtype in zip(self.gradients, self.dtypes, strict=True):
            if not (is_given and number in given):
                found[number] = like.new_empty(forward.shapes[number], dtype=dtype)
                if is_given or not is_overwritten:
                    found[number].zero_()  # `linearize` would make `new_zeros` once, and add into it at each call
            elif is_changed:
                found[number] = like.new_empty(forward.shapes[number], dtype=dtype).copy_(given[number])
            else:
                found[number] = given[number]
        return found

    def faults(self, operands: Operands) -> list[checker.Finding]:
        """Returns the faults of the backward pass of a call with these operands, for made-up gradients."""
        tensors, generator = [x.detach() for x in operands.tensors], torch.Generator().manual_seed(0)
        shapes, types = [x.shape for x in tensors], [x.dtype for x in tensors]
        forward = Forward(shapes, types, operands.shapes, operands.device, operands.numbers, is_captured=False)
        # They are not all ones, which would give a softmax's operand the gradient zero.
        given = {
            each.number: (torch.rand(shapes[each.number], generator=generator, device="cpu") + 0.5).to(
                forward.device, dtype
            )
            for each, dtype in zip(self.gradients, self.dtypes, strict=True)
            if each.is_given
        }
        found, kept = self._gradients(forward, tensors[0], given), {n: tensors[n] for n in self.needs}
        return checker.check_backward(self.kernel, _operands(forward, tensors[0], kept, found))

    def _for_each_sample(self, forward: Forward, kept: Numbered, given: Numbered, track: Track) -> Numbered:
        batches = {
            n: torch_internals.unbatched(x) for n, x in given.items() if torch_internals.is_batch_of_gradients(x)
        }
        if any(map(torch_internals.is_batch_of_gradients, batches.values())):
            gradients.refuse(f"`{self.kernel.program.name}` takes one batch of gradients at a time. Use torch.vmap")
        stacked = torch.vmap(lambda sample: self(forward, kept, {**given, **sample}, track))(batches)
        return {number: torch_internals.as_batch_of_gradients(x) for number, x in stacked.items()}

    def _check(self, forward: Forward, kept: Numbered, given: Numbered) -> None:
        """Refuses a tensor whose `data` was replaced or whose storage was freed. Autograd notices only writes."""
        program = self.kernel.program
        for role, tensors in (("saved", kept), ("gradient of", given)):
            for number, tensor in tensors.items():
                what = f"the {role} `{names.listed(program.parameters[number].name)}` that `{program.name}` takes"
                remedy = "Free, resize or convert a tensor only after `backward`"
                was, now = (forward.dtypes[number], forward.shapes[number], forward.device), _type_of(tensor)
                if now != was:
                    gradients.refuse(f"{what} was {_described(*was)}, and is now {_described(*now)}. {remedy}")
                try:
                    if not torch_internals.is_placeholder(inner := torch_internals.unwrapped(tensor)):
                        require_memory(inner, what)
                except FeError as error:
                    gradients.refuse(f"{str(error).partition('Error: ')[2]}. {remedy}")

    def _launch(self, forward: Forward, like: torch.Tensor, kept: Numbered, found: Numbered) -> None:
        operands = _operands(forward, like, kept, found)
        if checker.switch.is_on():
            checker.switch.report(checker.check_backward(self.kernel, operands))
        # What it writes is new, and so overlaps nothing.
        pattern = self.disjoint if all(map(torch.Tensor.is_contiguous, operands.tensors)) else None
        launches.prepare(self.kernel, operands, pattern=pattern).submit()

    def _dispatch(self, forward: Forward, tensors: Tensors) -> None:
        """Launches the kernel as an operator, which takes the sizes from its tensors, and has no run-time numbers."""
        program, kinds = self.kernel.program, [x.dtype for x in tensors]
        if not (text := self._texts.get(key := (*kinds, *forward.numbers))):
            numbers = Substitution(dict(zip(program.scalars, as_exprs(forward.numbers), strict=True)))
            fixed = dataclasses.replace(program, body=cloned(program.body, numbers), scalars=())
            self._texts = {key: (text := saved.text_of(fixed, kinds))}
        _launch_saved(text, tensors)


def _launch_saved(text: str, tensors: Tensors) -> None:
    derived_kernels.add(kernel := saved.load(text).kernel)
    written = kernel.signature.written
    inputs = [
        x.contiguous() if x.device.type == "npu" else x
        for x, is_written in zip(tensors, written, strict=True)
        if not is_written
    ]
    torch.ops.openpto.launch(0, inputs, [*itertools.compress(tensors, written)], written, text, True)


def launch_batch(kernel: Kernel, tensors: Tensors, batches: Numbered) -> bool:
    """Launches a derived kernel once for all the samples of `batches`, if it can. Returns whether it did."""
    text = kernel in derived_kernels and _batched_text(kernel, tuple(batches), tuple(x.dtype for x in tensors))
    if text:
        _launch_saved(text, [batches.get(number, x) for number, x in enumerate(tensors)])
    return bool(text)


@functools.lru_cache(maxsize=256)
def _batched_text(kernel: Kernel, mapped: tuple[int, ...], kinds: tuple[torch.dtype, ...]) -> str | None:
    program = batched(kernel.program, mapped)
    return saved.text_of(program, kinds) if program else None


class Tangents:
    """The forward mode of a kernel: the transpose of `backward`, which was derived for the arguments with tangents."""

    def __init__(self, backward: Backward) -> None:
        program = backward.kernel.program
        self._backward, first = backward, len(program.parameters) - len(backward.gradients)
        self._slots = {each.number: slot for slot, each in enumerate(backward.gradients, first)}
        given = [self._slots[each.number] for each in backward.gradients if each.is_given]
        self._transpose = backward_of(backward.kernel, given, range(len(program.parameters)), is_forward=True)
        self.needs = self._transpose.needs  # being linear, it reads none of the gradients

    def __call__(self, forward: Forward, kept: Numbered, given: Numbered, track: Track) -> Numbered:
        """Returns the tangents of the outputs that depend on those `given` for the inputs."""
        backward, slots = self._backward, self._slots
        shapes, types = [forward.shapes[number] for number in slots], [*forward.dtypes, *backward.dtypes]
        whole = forward._replace(shapes=[*forward.shapes, *shapes], dtypes=types, extents=[*forward.extents, *shapes])
        widened = {slots[number]: x.to(types[slots[number]]) for number, x in given.items() if number in slots}
        found = dict(self._transpose(whole, kept, widened, track))
        for slot in (slot for slot in widened.keys() & found if not backward.kernel.signature.written[slot]):
            found[slot] = found[slot] + widened[slot]  # an output that is only added into keeps its own tangent
        outputs = (each.number for each in backward.gradients if each.is_given)
        return {number: found[slots[number]].to(forward.dtypes[number]) for number in outputs}


def _operands(forward: Forward, like: torch.Tensor, kept: Numbered, found: Numbered) -> Operands:
    unread = like.new_empty(0)  # for the forward kernel's parameters that the backward one does not need
    tensors = [unread] * len(forward.shapes) + [*map(computed, found.values())]
    for number, tensor in kept.items():
        tensors[number] = computed(tensor)
    shapes = [*forward.extents, *(forward.shapes[number] for number in found)]
    return Operands(tensors, shapes, forward.device, forward.numbers)


def _arguments(forward: Forward, like: torch.Tensor, kept: Numbered, found: Numbered) -> Tensors:
    """Returns a tensor of the right size for each parameter of a backward program, also those that it does not read."""
    types = enumerate(zip(forward.shapes, forward.dtypes, strict=True))
    inputs = [kept[n] if n in kept else like.new_empty(shape, dtype=dtype) for n, (shape, dtype) in types]
    return [*inputs, *found.values()]


def _type_of(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size, torch.device]:
    return tensor.dtype, tensor.shape, tensor.device


def _described(dtype: torch.dtype, shape: torch.Size, device: torch.device) -> str:
    return f"{dtype} {list(shape)} on {device}"


_derived: weakref.WeakKeyDictionary[Kernel, dict[tuple[Any, ...], Backward]] = weakref.WeakKeyDictionary()
_deriving = forks.Lock()


def backward_of(kernel: Kernel, tracked: Collection[int], origins: Sequence[int], is_forward: bool = False) -> Backward:
    """Returns the backward pass for the gradients of the `tracked` arguments."""
    wanted = frozenset(origins[number] for number in tracked)
    whole = (*origins, *range(len(origins), len(kernel.program.parameters)))  # with the results
    if (key := (wanted, whole, is_forward)) not in (known := _derived.setdefault(kernel, {})):
        with _deriving:
            known[key] = Backward(differentiate(kernel.program, wanted, whole, is_forward))
    return known[key]
