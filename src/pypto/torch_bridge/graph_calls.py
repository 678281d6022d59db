"""A kernel call that torch is tracing or transforming, made as a call of our operators."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pypto.frontend.call_forms import CallForm, constants_by_position, with_constants
from pypto.frontend.results import as_returned
from pypto.frontend.tracing import warn_once
from pypto.frontend.variant_cache import Variant
from pypto.frontend.variants import Variants
from pypto.runtime import dtypes, torch_internals
from pypto.runtime.torch_tensors import made_like_all
from pypto.torch_bridge import gradients, operators, sites
from pypto.tracing.definitions import users_line


def record(
    kernel: sites.UsersKernel, form: CallForm, variants: Variants, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Makes the call, and gives its results. The variant is found by example, since the tensors may have no memory."""
    count, is_recorded = len(variants.parameters.tensors), torch_internals.graph_is_recorded()
    arguments, constants = args[:count], args[count:]
    is_for_graph = is_recorded or torch_internals.tensors_are_fake()  # torch rehearses a graph before it records it
    # `torch.compile` traces the backward pass too, and a derivative holds for one variant only.
    is_derived = kernel.is_differentiable and (torch_internals.is_transformed() or gradients.are_tracked(arguments))
    is_fixed = is_derived and torch_internals.graph_is_private()
    given = {} if is_fixed else constants_by_position(constants, kwargs)
    symbols = {at: x for at, x in given.items() if isinstance(x, torch.SymInt | torch.SymFloat) and _may_stay(x)}
    constants, kwargs = with_constants(constants, kwargs, {at: x.node.hint for at, x in symbols.items()})
    if is_for_graph:
        constants, kwargs = _by_value(kernel, constants, kwargs)
    with torch_internals.suspended():
        example = variants.parameters.bind((*map(torch_internals.example_of, arguments), *constants), kwargs)
        variant = variants.select(example, symbols if is_for_graph or is_derived else None)
    if is_fixed:
        _specialise_static_sizes(variant, arguments)
    for position in symbols.keys() - variant.trace.at_run_time:
        _specialised(symbols.pop(position))
    if is_recorded and torch.compiler.is_exporting():
        _warn_of_fixed_sizes(kernel, variant, arguments)
    site = sites.CallSite(kernel, variants, form, constants, kwargs, variant, tuple(symbols), is_fixed)
    with sites.named(site, [each.dtype for each in arguments]) as (number, saved):
        if torch_internals.is_jit_tracing():
            return as_returned(torch.ops.openpto.call(number, arguments, saved, kernel.is_differentiable))
        results = _results(variants, variant, arguments)
        is_output = [*variant.kernel.signature.written[:count], *(True for _ in results), *(False for _ in symbols)]
        numbers = [_in_tensor(each) for each in symbols.values()]
        batons = [torch.ops.openpto.take_turn()] if is_for_graph and variant.kernel.communicates else []
        callee = operators.Callee(number, saved, kernel.is_differentiable)
        callee.launch([*arguments, *results, *numbers, *batons], is_output)
    for baton in batons:
        torch.ops.openpto.end_turn(baton)
    return as_returned(results)


def _by_value(
    kernel: sites.UsersKernel, constants: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A graph is for one value of each constant, which may now be a symbol."""
    receivers = constants[:1] if kernel.is_method else ()
    others, kwargs = thawed(frozen((constants[len(receivers) :], kwargs)))
    return (*receivers, *others), kwargs


def _specialise_static_sizes(variant: Variant, tensors: Sequence[torch.Tensor]) -> None:
    for tensor, kind in zip(tensors, variant.types, strict=True):
        for size, static in zip(dtypes.extents_of(tensor, kind.dtype), kind.shape, strict=True):
            if static is not None:
                _specialised(size)


def _may_stay(symbol: torch.SymInt | torch.SymFloat) -> bool:
    """A graph that is saved holds a program, which has no Python to compute its scalars."""
    return symbol.node.hint is not None and not torch.compiler.is_exporting() and torch_internals.graph_is_private()


def _in_tensor(symbol: Any) -> torch.Tensor:
    """Torch's compilers specialise on a float unless it is an operand of tensor arithmetic."""
    dtype = torch.int64 if isinstance(symbol, torch.SymInt) else torch.float64
    return torch.ones((), dtype=dtype, device="cpu") * symbol  # type: ignore[no-any-return]


def _warn_of_fixed_sizes(kernel: sites.UsersKernel, variant: Variant, tensors: Sequence[torch.Tensor]) -> None:
    program = variant.kernel.program
    for parameter, kind, tensor in zip(program.parameters, variant.types, tensors, strict=False):
        for axis, (static, size) in enumerate(zip(kind.shape, tensor.shape, strict=False)):
            if static is not None and torch_internals.may_vary(size):
                warn_once(
                    kernel,
                    f"axis {axis} of `{parameter.name}` varies in the exported program, and is static in "
                    f"`{program.name}`, so another process can run it only at size {static}. Annotate it DYNAMIC",
                    users_line(),
                    "fixed size",
                )


def _results(variants: Variants, variant: Variant, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    types = variant.trace.results
    if not types.count:
        return []
    shapes = [dtypes.extents_of(tensor, kind.dtype) for tensor, kind in zip(tensors, variant.types, strict=True)]
    if types.are_inferred:  # from static sizes, which the graph must then be specialised to
        _specialise_static_sizes(variant, tensors)
    sizes, device = types.shapes(*variant.kernel.signature.extents(shapes)), variants.device_of(tensors)
    like = made_like_all(tensors) if tensors and torch_internals.may_be_mapped() else None
    return types.allocate(sizes, device, like)


def _specialised(number: Any) -> Any:
    """Its value, which the graph is then only good for."""
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) or torch.compiler.is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # with sympy, which is slow to load

        return guard_scalar(number)
    return number


def frozen(value: Any, attributes: Callable[[Any], Any] = vars) -> tuple[str, Any, Any]:
    """A constant as nested tuples of plain values. Dynamo guards all that this reads, so a graph is for one value."""
    if isinstance(value, enum.Enum | types.ModuleType | type):
        return "atom", None, value
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        return "atom", None, _specialised(value)
    if isinstance(value, list | tuple):
        return "items", type(value), tuple(frozen(each, attributes) for each in value)
    if isinstance(value, dict):
        return "items", dict, tuple(frozen(each, attributes) for each in value.items())
    if isinstance(value, torch.Tensor):
        if (
            torch_internals.is_jit_tracing() and not value.dim()
        ):  # a size, which torch warns that the graph is now fixed to
            return "atom", None, value.item()
        raise TypeError("a constant of a kernel cannot hold a tensor. Pass the tensor itself")
    if hasattr(value, "__dict__") and not callable(value):
        return "fields", type(value), frozen(attributes(value), attributes)
    if hasattr(value, "__dataclass_fields__"):  # in slots
        fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
        return "fields", type(value), frozen(fields, attributes)
    return "atom", None, value


def thawed(constant: tuple[str, Any, Any]) -> Any:
    how, kind, content = constant
    if how == "items":
        return getattr(kind, "_make", kind)(map(thawed, content))
    if how == "fields":
        value = kind.__new__(kind)
        for name, field in thawed(content).items():
            object.__setattr__(value, name, field)
        return value
    return content
