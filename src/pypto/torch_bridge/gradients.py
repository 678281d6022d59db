"""Joins a call of a plain kernel to autograd's graph, so that no gradient is lost at it in silence.

A plain kernel has no derivative. What it computes from tracked tensors gets a history whose `backward` raises.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakTensorKeyDictionary

from pypto.error import GradientError, runtime_error
from pypto.gradients.activity import passes_on
from pypto.gradients.writing import REAL_FORMATS
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL
from pypto.ir.traverse import buffer_read, buffer_written, operands
from pypto.runtime import launches, torch_internals
from pypto.runtime.kernel import Kernel
from pypto.runtime.results import as_tuple
from pypto.tracing.definitions import users_line

Tensors = Sequence[torch.Tensor]

_REMEDY = "derive its gradient with pypto.differentiable"


def refuse(message: str) -> NoReturn:
    raise GradientError(RuntimeError(f"{message}\n{users_line().render()}"))


def are_tracked(tensors: Tensors) -> bool:
    """Whether autograd follows any of the tensors, and has yet to hear of the launch."""
    if launches.thread.ignores_autograd:
        return False
    return (_is_grad_mode() and any(x.requires_grad for x in tensors)) or any(map(torch_internals.has_tangent, tensors))


def requiring_gradients(tensors: Tensors) -> list[int]:
    """Returns the numbers of the tensors that reverse mode follows."""
    return [number for number, x in enumerate(tensors) if x.requires_grad] if _is_grad_mode() else []


def with_tangents(tensors: Tensors) -> list[int]:
    """Returns the numbers of the tensors that forward mode follows."""
    return [number for number, x in enumerate(tensors) if torch_internals.has_tangent(x)]


def _is_grad_mode() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def can_have_gradient(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def dense(gradient: torch.Tensor) -> torch.Tensor:
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


_sources: weakref.WeakKeyDictionary[Kernel, dict[object, dict[int, list[int]]]] = weakref.WeakKeyDictionary()


def sources_of(kernel: Kernel, stops: Callable[[ir.Node], bool]) -> dict[int, list[int]]:
    """Returns for each written parameter those that it is computed from, except through a node that `stops`."""
    if stops not in (known := _sources.setdefault(kernel, {})):
        made_from: dict[object, list[object]] = defaultdict(list)
        for node in ir.walk(kernel.program.body):
            if (made := node if isinstance(node, ir.Tile) else buffer_written(node)) and not stops(node):
                made_from[made] += [*operands(node), *filter(None, [buffer_read(node)])]
        parameters, found = kernel.program.parameters, {}
        for number, output in itertools.compress(enumerate(parameters), kernel.signature.written):
            reached = _reached(parameters if kernel.communicates else [output], made_from.__getitem__)
            found[number] = [n for n, x in enumerate(parameters) if x in reached]
        known[stops] = found
    return known[stops]


def is_detach(node: ir.Node, is_forward: bool = False) -> bool:
    return isinstance(node, ir.Bitcast) and node.dtype is node.source.dtype and not passes_on(node, is_forward)


stops_tangents = functools.partial(is_detach, is_forward=True)


def _has_no_gradient(node: ir.Node) -> bool:
    is_rounded = isinstance(node, ir.Cast) and node.source.dtype in REAL_FORMATS and node.dtype not in REAL_FORMATS
    return is_detach(node) or is_rounded or (isinstance(node, ir.Tile) and node.dtype is BOOL)


def _reached(roots: Sequence[Any], successors: Callable[[Any], Sequence[Any]]) -> set[Any]:
    found, work = set(), list(roots)
    while work:
        if (each := work.pop()) not in found:
            found.add(each)
            work += successors(each)
    return found


def without_derivative(kernel: Kernel, tensors: Tensors, launch: Callable[[], Any]) -> Any:
    """Calls `launch`, and returns its results. No gradient may pass what it overwrote or made from tracked tensors.

    `tensors` has one for each parameter of the program, except for the results that `launch` returns.
    """
    if not are_tracked(tensors):
        return launch()
    name, parameters = kernel.program.name, kernel.program.parameters
    tracked = set(requiring_gradients(tensors))
    bases, sources = [torch_internals.base_of(x) for x in tensors], sources_of(kernel, _has_no_gradient)
    # Arguments may overlap, and a compiled graph may come to run another variant.
    if len(set(map(id, bases))) < len(bases) or torch_internals.tensors_are_fake():
        sources = {n: [*itertools.compress(range(len(tensors)), kernel.signature.read)] for n in sources}
    _require_deferrable(kernel, tensors, sources, tracked)
    _revive_views(tensors)
    results = launch()
    bases += as_tuple(results)
    written = {id(bases[number]) for number in sources}
    for number, base in ((n, bases[n]) for n in sources if can_have_gradient(bases[n])):
        origins = [n for n in sources[number] if n in tracked and bases[n] is not base]
        if base.requires_grad and base.is_leaf:  # parameters that are stepped from their own values have no history
            origins = [n for n in origins if not _leaves_of(tensors[n]) <= written]
        if origins:
            message = f"what `{name}` computed from `{parameters[origins[0]].name}`, since a plain kernel has no "
            message += "derivative. If none is wanted, pass `.detach()` or call it under torch.no_grad(). Otherwise"
        elif number in tracked and not base.is_leaf:
            message = f"a tensor that `{name}` overwrote as `{parameters[number].name}`. Write into a new tensor, or"
        else:
            continue
        _end_history(base, f"no gradient can flow through {message} {_REMEDY}", [tensors[n] for n in origins])
    _revive_views(tensors)
    return results


def _revive_views(tensors: Tensors) -> None:
    """Keeps views usable once their base has got a refusing history, so that a buffer can be filled part by part."""
    for tensor in tensors:
        if (base := torch_internals.base_of(tensor)) is not tensor and _has_ended(base.grad_fn):
            torch_internals.follow_base(tensor)


def _require_deferrable(kernel: Kernel, tensors: Tensors, sources: dict[int, list[int]], tracked: set[int]) -> None:
    """Refuses the calls for which no later `backward` could raise."""
    name, parameters = kernel.program.name, kernel.program.parameters
    dual = set(with_tangents(tensors))
    for number in (n for n in sources if parameters[n].dtype in REAL_FORMATS):
        is_argument, output = number < len(tensors), parameters[number].name
        is_transformed = number in tracked and torch_internals.is_transformed()
        if number in dual or (is_transformed and not _has_ended(torch_internals.base_of(tensors[number]).grad_fn)):
            runtime_error(
                f"`{name}` would overwrite `{output}`, whose derivative is being taken. Write into a new tensor, "
                f"or {_REMEDY}\n{users_line().render()}"
            )
        if dual.intersection(sources[number]):
            refuse(
                f"`{name}` computes from a tensor that has a tangent, and a plain kernel has no derivative. Pass "
                f"`.detach()`, or {_REMEDY}"
            )
        if is_argument and tracked.intersection(sources[number]) and tensors[number].is_inference():
            refuse(f"`{output}` of `{name}` is an inference tensor, which has no history. Call under torch.no_grad()")


def _end_history(tensor: torch.Tensor, message: str, sources: Tensors) -> None:
    """Makes `backward` raise `message` if a gradient reaches the tensor."""
    if tensor.requires_grad and tensor.is_leaf:
        _refuse_until_written(tensor, f"{message}\n{users_line().render()}")
        return
    # A buffer that is filled again and again from the same weights gains no node after the first.
    edges = {id(x) if x.is_leaf else (x.grad_fn, x.output_nr) for x in sources}
    latest: Any = tensor.grad_fn
    if not (_has_ended(latest) and edges <= latest.edges):
        torch_internals.apply(_Refusal, tensor, f"{message}\n{users_line().render()}", edges, *sources)
        _wrap_numpy()


class _Refusal(torch.autograd.Function):
    """Gives a tensor a history that leads to `sources`, and raises for any gradient but zero.

    Zero is what `torch.compile` passes for an output that the loss does not use, and what a later overwrite leaves.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, message: str, edges: set[object], *sources: torch.Tensor) -> Any:
        ctx.message, ctx.edges, ctx.types = message, edges, [(x.shape, x.dtype) for x in (tensor, *sources)]
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with torch.no_grad():
            zero = torch.ops.openpto.refuse_gradient(dense(gradient), ctx.message).sum()
        zero = dead_end(zero, ctx.message, gradient)
        first, *others = (zero.to(dtype).expand(shape) for shape, dtype in ctx.types)
        return first, None, None, *others


def _has_ended(node: object) -> bool:
    return torch_internals.function_of(node) is _Refusal


_hooks: Any = WeakTensorKeyDictionary()


def _refuse_until_written(leaf: torch.Tensor, message: str) -> None:
    """Refuses a leaf's gradient until its next write. A hook does it, since an optimiser needs it to stay a leaf."""
    reference, version = weakref.ref(leaf), torch_internals.version_of(leaf)

    def hook(gradient: torch.Tensor) -> Any:
        is_same = (tensor := reference()) is None or torch_internals.version_of(tensor) == version
        return torch.ops.openpto.refuse_gradient(dense(gradient), message) if is_same else None

    if earlier := _hooks.get(leaf):
        earlier.remove()
    _hooks[leaf] = leaf.register_hook(unserializable_hook(hook))  # type: ignore[no-untyped-call]


class _Numpy(staticmethod):  # type: ignore[type-arg]
    """`Tensor.numpy`, which also takes a tensor that requires a gradient only through plain kernels.

    On Ascend such a tensor has no gradient. Dynamo looks through a static method, and so still finds torch's own.
    """

    @torch_internals.hidden_from_dynamo
    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return self.__func__
        is_ours = torch.is_grad_enabled() and tensor.requires_grad and not _leaves_of(tensor, _has_ended)
        return self.__func__.__get__(tensor.detach() if is_ours else tensor)


@functools.cache
def _wrap_numpy() -> None:
    torch.Tensor.numpy = _Numpy(torch.Tensor.numpy)  # type: ignore[method-assign]


def _leaves_of(tensor: torch.Tensor, stops: Callable[[object], bool] = lambda _: False) -> set[int]:
    """Returns the ids of the leaves that a tensor's gradient would reach, except through a node that `stops`."""
    if not (last := (base := torch_internals.base_of(tensor)).grad_fn):
        return {id(base)}
    nodes = _reached([last], lambda node: [] if stops(node) else [each for each, _ in node.next_functions if each])
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def dead_end(tensor: torch.Tensor, message: str, *sources: torch.Tensor) -> torch.Tensor:
    """Returns a gradient with a history that leads to `sources`, and raises if it is differentiated in its turn."""
    return _DeadEnd.apply(tensor, message, *sources) if torch.is_grad_enabled() else tensor  # type: ignore[no-untyped-call]


class _DeadEnd(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, message: str, *sources: torch.Tensor) -> torch.Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        raise GradientError(RuntimeError(ctx.message))

    jvp = backward


def _refuse_gradient(gradient: torch.Tensor, message: str) -> torch.Tensor:
    if gradient.ne(0).any():
        raise GradientError(RuntimeError(message))
    return torch.zeros_like(gradient)


def _refuse_batch(_: object, axes: Sequence[int | None], gradient: torch.Tensor, message: str) -> tuple[Any, Any]:
    return torch.ops.openpto.refuse_gradient(gradient, message), axes[0]


# An operator, because `torch.compile` captures a backward pass that may never be run.
_library: Any = torch.library.Library("openpto", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("refuse_gradient(Tensor gradient, str message) -> Tensor")
_library.impl("refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
_library.impl("refuse_gradient", lambda gradient, _: torch.empty_like(gradient), "Meta")
torch.library.register_vmap("openpto::refuse_gradient", _refuse_batch, lib=_library)
