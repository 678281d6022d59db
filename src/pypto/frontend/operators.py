"""A kernel call as one node of a torch graph. Importing `pypto` defines the operators, so that saved graphs load.

Their names and schemas are stored in users' files.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pypto.error import PyptoRtError
from pypto.frontend import gradients, sites, tracers, transforms, warned
from pypto.frontend.definitions import users_line
from pypto.frontend.torch_tensors import overlap
from pypto.runtime import launches

Tensors = Sequence[torch.Tensor]

_library: Any = torch.library.Library("openpto", "FRAGMENT")  # type: ignore[no-untyped-call]
_ops = torch.ops.openpto

# `is_output` tells how the two lists interleave. Outputs beyond it are batons, which the kernel never sees.
_LAUNCH = '(int site, Tensor[] inputs, Tensor(a!)[] outputs, bool[] is_output, str saved="") -> ()'


def launch(site: int, saved: str, tensors: Tensors, is_output: Sequence[bool], operator: Any = None) -> None:
    inputs = [tensor for tensor, is_target in zip(tensors, is_output, strict=False) if not is_target]
    outputs = [*itertools.compress(tensors, is_output), *tensors[len(is_output) :]]
    (operator or _ops.launch.default)(site, inputs, outputs, list(is_output), saved)


def _in_order(inputs: Tensors, outputs: Tensors, is_output: Sequence[bool]) -> list[torch.Tensor]:
    sources = iter(inputs), iter(outputs)
    return [*(next(sources[each]) for each in is_output), *sources[True]]


# `launch` is a call as the program made it, with the results allocated.


def _run(site: int, inputs: Tensors, outputs: Tensors, is_output: list[bool], saved: str = "") -> None:
    callee, outer = sites.find(site, saved), launches.thread.hook

    def run_if_declared(launch: launches.Launch) -> None:
        # New sizes, or a rebound global, can select a variant that torch has not seen.
        if any(written and not declared for written, declared in zip(launch.written, is_output, strict=False)):
            message = f"{callee} now writes an argument that it only read when torch traced it"
            raise PyptoRtError(RuntimeError(f"{message}. Call torch.compiler.reset(), and compile with dynamic=False"))
        (outer or launches.Launch.run)(launch)

    launches.thread.hook = run_if_declared
    try:
        callee.call(_in_order(inputs, outputs, is_output)[: len(is_output)])
    finally:
        launches.thread.hook = outer


def _rule_for_autograd(site: int, inputs: Tensors, outputs: Tensors, is_output: list[bool], saved: str = "") -> None:
    with contextlib.ExitStack() as stack:
        if gradients.are_tracked(tensors := _in_order(inputs, outputs, is_output)):
            callee = sites.find(site, saved)
            stack.enter_context(gradients.accounted(callee.owner, callee.kernel, tensors))
        with tracers.below_autograd():
            _ops.launch.default(site, inputs, outputs, is_output, saved)


def _rule_of(transform: transforms.Transform, operator: Any) -> Any:
    def rule(site: int, inputs: Tensors, outputs: Tensors, is_output: list[bool], saved: str = "") -> None:
        tensors = _in_order(inputs, outputs, is_output)
        own, batons = tensors[: len(is_output)], tensors[len(is_output) :]
        kernel = sites.find(site, saved).kernel
        transform(kernel, own, is_output, lambda each, flags: launch(site, saved, [*each, *batons], flags, operator))

    return rule


# `launch_by_value` takes its place in a graph without writes, whose compiler holds that an input is a value: it may
# hand the operator copies of the outputs, or drop a `clone` and hand it one memory for two values.


def _run_by_value(site: int, inputs: Tensors, outputs: Tensors, is_output: list[bool], saved: str = "") -> None:
    apart = [x.clone() if any(overlap(x, each) for each in outputs) else x for x in inputs]
    copied = (x for x, copy in zip(inputs, apart, strict=True) if x is not copy)
    if any(overlap(x, each) and x is not each for x in copied for each in outputs):
        _warn_of_overlap(sites.find(site, saved).owner)
    _run(site, apart, outputs, is_output, saved)


def _warn_of_overlap(owner: object) -> None:
    """Torch may have dropped a clone, or the caller may have passed views that overlap only now. We cannot tell."""
    message = (
        f"an input of {owner} wholly or partly overlaps an output, unlike when torch compiled the call, so it is read "
        "as a clone would be. If it should see the writes, call torch.compiler.reset()"
    )
    warned.by(owner).once(message, users_line(), "overlap")


for _name, _implementation in {"launch": _run, "launch_by_value": _run_by_value}.items():
    _library.define(_name + _LAUNCH, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
    _library.impl(_name, _implementation, "CompositeExplicitAutograd")
    _library.impl(_name, lambda *_: None, "Meta")
    _library.impl(_name, _rule_of(transforms.vmap, getattr(_ops, _name).default), "FuncTorchBatched")
_library.impl("launch", _rule_for_autograd, "Autograd")
_library.impl("launch_by_value", torch.library.fallthrough_kernel, "Autograd")
_library.impl("launch", _rule_of(transforms.functionalize, _ops.launch.default), "Functionalize")
tracers.replace_when_compiled(_library, "launch", _rule_of(transforms.by_value, _ops.launch_by_value.default))


# `computed` copies a lazy input for it. Inductor's own `clone` would copy the bytes, and lose the negation.

_library.define("computed(Tensor tensor) -> Tensor")
_library.impl("computed", torch.clone, "CompositeExplicitAutograd")
_library.impl("computed", torch.empty_like, "Meta")
for _name in ("launch", "launch_by_value", "computed"):
    for _key in ("Negative", "Conjugate", "ZeroTensor"):  # where torch would put in a `clone` of its own
        _library.impl(_name, torch.library.fallthrough_kernel, _key)


# `call` is for `torch.jit.trace`, which would fix the sizes of results that the graph allocated. TorchScript is told
# that it may do anything to its arguments.


def _call(site: int, arguments: Tensors, saved: str) -> list[torch.Tensor]:
    results = sites.find(site, saved).call(arguments)
    return [results] if isinstance(results, torch.Tensor) else list(results or ())


_library.define("call(int site, Tensor[] arguments, str saved) -> Tensor[]", alias_analysis="CONSERVATIVE")
_library.impl("call", _call, "CompositeImplicitAutograd")


# Torch drops an operator whose results are unused, and reorders those that share no tensor. Either would put ranks out
# of step. An ordered operator may not write its arguments, so two of them bracket the launch, and hand it a baton.


def _define_ordered(name: str, schema: str, implementation: Callable[..., object]) -> None:
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"openpto::{name}", implementation, lib=_library)
    tracers.keep_in_order(_library, name)


_define_ordered("take_turn", "() -> Tensor", lambda: torch.empty(1, device="cpu"))
_define_ordered("end_turn", "(Tensor baton) -> ()", lambda baton: None)
