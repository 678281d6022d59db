"""Makes a kernel call through our operators, so that torch can capture or transform it."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pypto.frontend.call_forms import CallForm, constants_by_position, with_constants
from pypto.frontend.tracing import warn_once
from pypto.frontend.variants import Variant, Variants
from pypto.runtime import dtypes, torch_internals
from pypto.runtime.results import as_returned
from pypto.runtime.torch_tensors import made_like_all
from pypto.torch_bridge import gradients, operators, sites
from pypto.tracing.definitions import users_line


def dispatch(
    kernel: sites.UsersKernel, form: CallForm, variants: Variants, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Makes the call, and returns its results.

    The tensors may have no memory, so the variant is selected with CPU tensors of their sizes. A constant that Dynamo
    has made a symbol is passed in a tensor if the variant takes it at run time, and otherwise specialises the graph.
    """
    count, is_capturing = len(variants.parameters.tensors), torch_internals.is_capturing()
    arguments, constants = args[:count], args[count:]
    is_for_graph = is_capturing or torch_internals.tensors_are_fake()  # torch makes a dry run before it captures
    # `torch.compile` captures the backward pass too, and a derivative holds for one variant only.
    is_derived = kernel.is_differentiable and (torch_internals.is_transformed() or gradients.are_tracked(arguments))
    is_fixed = is_derived and torch_internals.graph_is_private()
    given = {} if is_fixed else constants_by_position(constants, kwargs)
    symbols = {at: x for at, x in given.items() if isinstance(x, torch.SymInt | torch.SymFloat) and _may_stay(x)}
    constants, kwargs = with_constants(constants, kwargs, {at: torch_internals.hint_of(x) for at, x in symbols.items()})
    if is_for_graph:
        constants, kwargs = _by_value(kernel, constants, kwargs)
    with torch_internals.suspended():
        example = variants.parameters.bind((*map(torch_internals.example_of, arguments), *constants), kwargs)
        variant = variants.select(example, symbols if is_for_graph or is_derived else None)
    if is_fixed:
        _specialise_static_sizes(variant, arguments)
    for position in symbols.keys() - variant.trace.at_run_time:
        torch_internals.specialised(symbols.pop(position))
    if is_capturing and torch.compiler.is_exporting():
        _warn_of_fixed_sizes(kernel, variant, arguments)
    site = sites.CallSite(kernel, variants, form, constants, kwargs, variant, tuple(symbols), is_fixed)
    with sites.named(site, [each.dtype for each in arguments]) as (number, saved):
        if torch_internals.is_jit_tracing():
            return as_returned(torch.ops.openpto.call(number, arguments, saved, kernel.is_differentiable))
        results = _results(variants, variant, arguments)
        is_output = [*variant.kernel.signature.written[:count], *(True for _ in results), *(False for _ in symbols)]
        numbers = [_in_tensor(each) for each in symbols.values()]
        tokens = [torch.ops.openpto.take_turn()] if is_for_graph and variant.kernel.communicates else []
        callee = operators.Callee(number, saved, kernel.is_differentiable)
        callee.launch([*arguments, *results, *numbers, *tokens], is_output)
    for token in tokens:
        torch.ops.openpto.end_turn(token)
    return as_returned(results)


def _by_value(
    kernel: sites.UsersKernel, constants: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns copies of the constants, with each symbol in them specialised. `self` is not copied."""
    receivers = constants[:1] if kernel.is_method else ()
    others, kwargs = unflatten_constant(flatten_constant((constants[len(receivers) :], kwargs)))
    return (*receivers, *others), kwargs


def _specialise_static_sizes(variant: Variant, tensors: Sequence[torch.Tensor]) -> None:
    for tensor, kind in zip(tensors, variant.trace.types, strict=True):
        for size, static in zip(dtypes.extents_of(tensor, kind.dtype), kind.shape, strict=True):
            if static is not None:
                torch_internals.specialised(size)


def _may_stay(symbol: torch.SymInt | torch.SymFloat) -> bool:
    """Whether a number may stay a symbol. In a saved graph none may, since Python computes the program's scalars."""
    return torch_internals.graph_is_private() and torch_internals.hint_of(symbol) is not None


def _in_tensor(symbol: Any) -> torch.Tensor:
    """Returns a symbol in a tensor. Torch's compilers specialise on a float that is no operand of a tensor operator."""
    dtype = torch.int64 if isinstance(symbol, torch.SymInt) else torch.float64
    return torch.ones((), dtype=dtype, device="cpu") * symbol  # type: ignore[no-any-return]


def _warn_of_fixed_sizes(kernel: sites.UsersKernel, variant: Variant, tensors: Sequence[torch.Tensor]) -> None:
    program = variant.kernel.program
    for parameter, kind, tensor in zip(program.parameters, variant.trace.types, tensors, strict=False):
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
    shapes = [dtypes.extents_of(tensor, kind.dtype) for tensor, kind in zip(tensors, variant.trace.types, strict=True)]
    if types.are_inferred:  # from static sizes, which the graph must then be specialised to
        _specialise_static_sizes(variant, tensors)
    sizes, device = types.shapes(shapes), variants.device_of(tensors)
    like = made_like_all(tensors) if tensors and torch_internals.may_be_mapped() else None
    return types.allocate(sizes, device, like)


def flatten_constant(value: Any, attributes: Callable[[Any], Any] = vars) -> tuple[str, Any, Any]:
    """Returns a constant as nested tuples of plain values. Dynamo guards all that this reads."""
    if isinstance(value, enum.Enum | types.ModuleType | type):
        return "atom", None, value
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        return "atom", None, torch_internals.specialised(value)
    if isinstance(value, list | tuple):
        return "items", type(value), tuple(flatten_constant(each, attributes) for each in value)
    if isinstance(value, dict):
        return "items", dict, tuple(flatten_constant(each, attributes) for each in value.items())
    if isinstance(value, torch.Tensor):
        if torch_internals.is_jit_tracing() and not value.dim():
            return "atom", None, value.item()  # a size. Torch warns that the graph is now fixed to it
        raise TypeError("a constant of a kernel cannot hold a tensor. Pass the tensor itself")
    if hasattr(value, "__dict__") and not callable(value):
        return "fields", type(value), flatten_constant(attributes(value), attributes)
    if hasattr(value, "__dataclass_fields__"):  # in slots
        fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
        return "fields", type(value), flatten_constant(fields, attributes)
    return "atom", None, value


def unflatten_constant(constant: tuple[str, Any, Any]) -> Any:
    how, kind, content = constant
    if how == "items":
        return getattr(kind, "_make", kind)(map(unflatten_constant, content))
    if how == "fields":
        value = kind.__new__(kind)
        for name, field in unflatten_constant(content).items():
            object.__setattr__(value, name, field)
        return value
    return content
