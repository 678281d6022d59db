"""`autograd.Function` and `checkpoint` inside a differentiable kernel, whose backward passes torch would supply."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
from torch.autograd.function import FunctionCtx, once_differentiable

from pypto.error import GradientError
from pypto.ir import nodes as ir
from pypto.ir.traverse import buffer_written, operands
from pypto.language import grad_modes, recording, tiles
from pypto.language.tensor.tensor import Tensor, widened
from pypto.tracing.hooks.uses import call_from_kernel

_CHECKPOINT_OPTIONS = {"use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop"}
_ONCE_DIFFERENTIABLE = once_differentiable(lambda _: None).__code__  # which all its wrappers share


def checkpoint(_: object, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Models torch's `checkpoint` as a plain call. A derived backward pass computes the forward values again anyway."""
    return call_from_kernel(
        function, *args, **{name: x for name, x in kwargs.items() if name not in _CHECKPOINT_OPTIONS}
    )


def is_followed_apply(method: Any, _: object) -> bool:
    """Whether a method is `Function.apply`, in a kernel whose gradient is derived."""
    is_apply = getattr(method, "__func__", None) is vars(torch.autograd.Function)["apply"].__func__
    return is_apply and grad_modes.is_followed.get()


class _Context(FunctionCtx):
    to_save: tuple[Any, ...] = ()
    dirty_tensors = non_differentiable = ()
    needs_input_grad: tuple[bool, ...]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def apply(method: Any, /, *args: Any) -> Any:
    """Models `Function.apply`, if its `backward` multiplies each element of the gradient by something, or masks it.

    Its result for a gradient of ones is then the slope, and `slope * x` has the same derivative as the Function.
    """
    function = method.__self__
    context = _Context()
    context.needs_input_grad = tuple(isinstance(each, Tensor) and each.dtype.is_float for each in args)
    with grad_modes.off():
        if function.setup_context is torch.autograd.Function.setup_context:
            result = call_from_kernel(function.forward, context, *args)
        else:
            call_from_kernel(function.setup_context, context, args, result := call_from_kernel(function.forward, *args))
    if grad_modes.is_off() or (isinstance(result, Tensor) and not result.dtype.is_float):
        return result
    if not isinstance(result, Tensor) or context.dirty_tensors or context.non_differentiable:
        _refuse(function, "does not give one new tensor")
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    is_once = getattr(backward, "__code__", None) is _ONCE_DIFFERENTIABLE
    fields = (*context.to_save, *vars(context).values())
    is_saved = any(each is result for each in fields) and not any(each is result for each in args)
    followed = _followed(function, backward, context, args, result, is_last=is_once or is_saved)
    if is_saved and not is_once:  # a second derivative goes through the saved result, and so through `backward` again
        context.to_save = tuple(followed if each is result else each for each in context.to_save)
        vars(context).update({name: followed for name, each in vars(context).items() if each is result})
        return _followed(function, backward, context, args, result, is_last=False)
    return followed


def _followed(
    function: type, backward: Any, context: _Context, args: tuple[Any, ...], result: Tensor, is_last: bool
) -> Tensor:
    """Returns `result`, with the derivative that `backward` gives. If `is_last`, that one's own is refused."""
    value = widened(result)
    ones = tiles.fill(1.0, value.dtype, value.shape, value.valid)
    block = recording.current().region.nodes
    start, slopes = len(block), call_from_kernel(backward, context, Tensor.of(ones, result.dtype))
    pairs = []
    for argument, slope in zip(args, slopes if isinstance(slopes, tuple) else [slopes], strict=False):
        if slope is None:
            continue
        is_alike = all(isinstance(each, Tensor) and each.shape == result.shape for each in (argument, slope))
        if not (is_alike and _scales(factor := widened(slope), ones, block[start:])):
            _refuse(function, "has a `backward` that does more than scale or mask each element of the gradient")
        x = widened(argument)
        pairs.append(
            (x, grad_modes.with_gradient_of(grad_modes.stopped(x, "derivation"), factor) if is_last else factor)
        )
    followed = Tensor.of(grad_modes.with_slopes(value, pairs), result.dtype)
    followed.declared.zero_dim = result.declared.zero_dim
    return followed


def _scales(tile: ir.Tile, gradient: ir.Tile, nodes: ir.Block) -> bool:
    """Whether `nodes` make each element of `tile` that of `gradient` times something that does not depend on it."""
    if not all(isinstance(node, ir.Tile | ir.Store | ir.Move | ir.Get | ir.Set | ir.Check) for node in nodes):
        return False

    def sources(node: ir.Node) -> list[ir.Node]:
        """Returns a node's operands, or the writes that a load sees."""
        if not (isinstance(node, ir.Load) and node in nodes):
            return [*operands(node)]
        return [*node.lookups, *(x for x in nodes[: nodes.index(node)] if buffer_written(x) is node.ref.buffer)]

    @functools.cache
    def is_apart(node: ir.Node) -> bool:
        return node is not gradient and all(map(is_apart, sources(node)))

    @functools.cache
    def scales(each: ir.Node) -> bool:
        match each:
            case ir.Fill():
                return each is gradient or each.value == 0
            case ir.Cast(source=source) if each.dtype.is_float:
                return scales(source)
            case ir.Bitcast(source=source) if each.dtype is source.dtype:
                return scales(source)
            case ir.Remap(source=source, lookups=()) if _keeps_places(each):
                return scales(source)
            case ir.Load(lookups=()) if each.index == ir.axes(each.shape):
                return any(isinstance(write, ir.Move) for write in sources(each)) and all(map(scales, sources(each)))
            case ir.Store(lookups=(), mode="set") if each.index == ir.axes(each.value.shape):
                return scales(each.value)
            case ir.Move():
                return scales(each.value)
            case ir.Elementwise(opcode="neg" | "add" | "sub"):
                return all(map(scales, each.operands))
            case ir.Elementwise(opcode="mul", operands=(a, b)):
                return (scales(a) and is_apart(b)) or (scales(b) and is_apart(a))
            case ir.Elementwise(opcode="div", operands=(a, b)):
                return scales(a) and is_apart(b)
            case ir.Elementwise(opcode="where", operands=(condition, a, b)):
                return is_apart(condition) and scales(a) and scales(b)
        return False

    return scales(tile)


def _is_zero(tile: ir.Tile) -> bool:
    return _is_zero(tile.source) if isinstance(tile, ir.Remap) else isinstance(tile, ir.Fill) and tile.value == 0


def _keeps_places(remap: ir.Remap) -> bool:
    return _is_zero(remap) or (remap.shape, remap.index) == (remap.source.shape, ir.axes(remap.shape))


def _refuse(function: type, fault: str) -> NoReturn:
    remedy = "Write it with `detach()`, or call kernels from the Function instead"
    raise GradientError(RuntimeError(f"inside a kernel, `{function.__name__}` {fault}. {remedy}"))
