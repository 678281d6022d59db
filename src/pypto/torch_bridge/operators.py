"""A kernel call as one node of a torch graph. Importing `pypto` defines the operators, so that saved graphs load.

Their names and schemas are stored in users' files.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from pypto.error import PyptoRtError
from pypto.runtime import launches, torch_internals
from pypto.runtime.results import as_tuple
from pypto.runtime.torch_tensors import overlap
from pypto.torch_bridge import autograd, gradients, sites, transforms
from pypto.torch_bridge.saved import SavedKernel

T = TypeVar("T")
Tensors = Sequence[torch.Tensor]

_library: Any = torch.library.Library("openpto", "FRAGMENT")  # type: ignore[no-untyped-call]
_ops = torch.ops.openpto

# `is_output` tells how the two lists interleave. Outputs beyond it are tokens, which the kernel never sees.
_LAUNCH = "int site, Tensor[] inputs, Tensor(a!)[] outputs, bool[] is_output, str saved, bool differentiable=False"


class Callee(NamedTuple):
    """The arguments of a node that say which kernel it calls."""

    site: int
    saved: str
    is_differentiable: bool = False

    def find(self) -> sites.CallSite | SavedKernel:
        return sites.find(self.site, self.saved)

    def launch(self, tensors: Tensors, is_output: Sequence[bool], *views: Any, operator: Any = None) -> None:
        inputs = [tensor for tensor, is_target in zip(tensors, is_output, strict=False) if not is_target]
        outputs = [*itertools.compress(tensors, is_output), *tensors[len(is_output) :]]
        (operator or _ops.launch.default)(self.site, inputs, outputs, list(is_output), *self[1:], *views)

    def run(self, tensors: Tensors, is_output: Sequence[bool]) -> None:
        """Runs the kernel. This is the operators' implementation, which torch reaches after all their rules."""
        found, outer = self.find(), launches.thread.hook

        def run_if_declared(launch: launches.Launch) -> None:
            # New sizes, or a rebound global, can select a variant that torch has not seen.
            pairs = zip(launch.kernel.signature.written, is_output, strict=False)
            if any(written and not declared for written, declared in pairs):
                message = f"{found} now writes an argument that it only read when torch captured it"
                remedy = "Call torch.compiler.reset(), and compile with dynamic=False"
                raise PyptoRtError(RuntimeError(f"{message}. {remedy}"))
            (outer or launches.Launch.run)(launch)

        with launches.Intercepted(run_if_declared):
            found.call(tensors[: len(is_output)])

    def track(self, tensors: Tensors, launch: Callable[[], Any]) -> Any:
        """Calls `launch`, and tells autograd of it."""
        if not gradients.are_tracked(tensors):
            return launch()
        kernel = self.find().kernel_for(tensors)
        track = autograd.with_derivative if self.is_differentiable else gradients.without_derivative
        return track(kernel, tensors[: len(kernel.program.parameters)], launch)


def interleaved(inputs: Sequence[T], outputs: Sequence[T], is_output: Sequence[bool]) -> Sequence[T]:
    """Returns a launch's two lists in the order of the kernel's parameters, and then any tokens."""
    sources = iter(inputs), iter(outputs)
    return [*(next(sources[each]) for each in is_output), *sources[True]]


# `launch` is a call as the program made it, with the results allocated.


def _run(site: int, inputs: Tensors, outputs: Tensors, is_output: list[bool], *rest: Any) -> None:
    Callee(site, *rest).run(interleaved(inputs, outputs, is_output), is_output)


def _run_on_fakes(site: int, inputs: Tensors, outputs: Tensors, *_: Any) -> None:
    if torch_internals.graph_is_private():
        from pypto.torch_bridge.dynamo_internals import guard_overlaps  # with Dynamo, which is slow to load

        guard_overlaps(inputs, outputs)


def _rule_for_autograd(site: int, inputs: Tensors, outputs: Tensors, is_output: list[bool], *rest: Any) -> None:
    def launch() -> None:
        with torch_internals.below_autograd():
            _ops.launch.default(site, inputs, outputs, is_output, *rest)
            transforms.keep_from_folding(outputs)

    # Looking for a tangent leaves a dead node in a graph, and a graph that the user keeps is looked at when it runs.
    is_kept = torch_internals.is_capturing() and not (
        torch_internals.is_transformed() or torch_internals.graph_is_private()
    )
    tensors = interleaved(inputs, outputs, is_output)
    torch_internals.call_seeing_tangents(() if is_kept else tensors, Callee(site, *rest).track, tensors, launch)


def _require_own_outputs(site: int, inputs: Tensors, outputs: Tensors, is_output: list[bool], *rest: Any) -> None:
    """Refuses an output from outside the function that `torch.func` differentiates, since it would get no history.

    Only torch's own operators can tell such a tensor, so this tries an empty write to each.
    """
    if not torch_internals.is_taking_gradient():
        return
    for number, tensor in itertools.compress(enumerate(interleaved(inputs, outputs, is_output)), is_output):
        try:
            if gradients.can_have_gradient(tensor):
                tensor.detach()[None][:0].zero_()
        except RuntimeError:
            program = Callee(site, *rest).find().kernel.program
            gradients.refuse(
                f"`{program.parameters[number].name}` of `{program.name}` is written, and was made outside the "
                "function that torch.func differentiates. Make it inside, or pass it to that function"
            )


def _rule_of(transform: transforms.Transform, operator: Any) -> Any:
    """Returns a rule that replaces a launch with the calls of `operator` that `transform` makes."""

    def rule(site: int, inputs: Tensors, outputs: Tensors, is_output: list[bool], *rest: Any) -> None:
        callee, tensors = Callee(site, *rest[:2]), interleaved(inputs, outputs, is_output)
        own, tokens = tensors[: len(is_output)], tensors[len(is_output) :]

        def launch(changed: Tensors, flags: Sequence[bool], *views: Any) -> None:
            callee.launch([*changed, *tokens], flags, *(views or rest[2:]), operator=operator)

        transform(callee.find().kernel, own, is_output, launch)

    return rule


# `launch_by_value` replaces `launch` in a graph without writes, whose compiler takes an input to be a value: it may
# hand the operator copies of the outputs, or drop a `clone` and hand it one memory for two values. No other overlap
# reaches it, since `dynamo_internals.py` guards against those of the graph's inputs.


def _run_by_value(site: int, inputs: Tensors, outputs: Tensors, is_output: list[bool], *rest: Any) -> None:
    apart = [
        x.clone() if any(torch_internals.share_storage(x, y) and overlap(x, y) for y in outputs) else x for x in inputs
    ]
    callee, tensors = Callee(site, *rest[:2]), interleaved(apart, outputs, is_output)
    tensors, flags = transforms.views_in(tensors, is_output, *rest[2:]) if rest[2:] else (tensors, is_output)
    # Only `launch` has a rule for autograd, and a compiled graph should not pay for going through it.
    (callee.launch if gradients.are_tracked(tensors) else callee.run)(tensors, flags)


_VIEWS = ", str? dtypes=None, SymInt[]? places=None"
for _name, _implementation, _more in [("launch", _run, ""), ("launch_by_value", _run_by_value, _VIEWS)]:
    # A CUDA graph cannot hold a launch that waits for the device, and its replay would skip the kernel's guards.
    _tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe]
    _library.define(f"{_name}({_LAUNCH}{_more}) -> ()", tags=_tags)
    _library.impl(_name, _implementation, "CompositeExplicitAutograd")
    _library.impl(_name, _rule_of(transforms.vmap, getattr(_ops, _name).default), "FuncTorchBatched")
_library.impl("launch", _run_on_fakes, "Meta")
_library.impl("launch_by_value", lambda *_: None, "Meta")
_library.impl("launch", _rule_for_autograd, "Autograd")
_library.impl("launch_by_value", torch.library.fallthrough_kernel, "Autograd")
_library.impl("launch", _rule_of(transforms.functionalize, _ops.launch.default), "Functionalize")
torch_internals.check_before_transforms(_library, "launch", _require_own_outputs)
torch_internals.replace_when_compiled(_library, "launch", _rule_of(transforms.by_value, _ops.launch_by_value.default))


# `computed` copies a lazy input for `launch_by_value`. Inductor's own `clone` would lose the negation.

_library.define("computed(Tensor tensor) -> Tensor")
_library.impl("computed", torch.clone, "CompositeExplicitAutograd")
_library.impl("computed", torch.empty_like, "Meta")
for _name in ("launch", "launch_by_value", "computed"):
    for _key in ("Negative", "Conjugate", "ZeroTensor"):  # where torch would put in a `clone` of its own
        _library.impl(_name, torch.library.fallthrough_kernel, _key)


# `call` is for `torch.jit.trace`, which would fix the sizes of results that the graph allocated. TorchScript is told
# that it may do anything to its arguments.


def _call(site: int, arguments: Tensors, *rest: Any) -> list[torch.Tensor]:
    callee = Callee(site, *rest)
    launch = functools.partial((found := callee.find()).call, arguments)
    if isinstance(found, sites.CallSite):  # the user's kernel tells torch itself
        return [*as_tuple(launch())]
    if not torch_internals.needs_dispatcher(arguments):
        return [*as_tuple(callee.track(arguments, launch))]
    results = found.results_for(arguments)
    callee.launch([*arguments, *results], [*found.kernel.signature.written[: found.arity], *(True for _ in results)])
    return results


_CALL = "call(int site, Tensor[] arguments, str saved, bool differentiable=False) -> Tensor[]"
_library.define(_CALL, alias_analysis="CONSERVATIVE")
for _key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
    _library.impl("call", _call, _key)


# Torch drops an operator whose results are unused, and reorders those that share no tensor. Either would put ranks out
# of step. An ordered operator may not write its arguments, so two of them bracket the launch, and hand it a token.


def _define_ordered(name: str, schema: str, implementation: Callable[..., object]) -> None:
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"openpto::{name}", implementation, lib=_library)
    torch_internals.keep_in_order(_library, name)


_define_ordered("take_turn", "() -> Tensor", lambda: torch.empty(1, device="cpu"))
_define_ordered("end_turn", "(Tensor baton) -> ()", lambda token: None)
