"""Makes a kernel call through our operators, so that torch can capture or transform it."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pypto.error import runtime_error
from pypto.frontend.call_forms import CallForm, Position, constants_by_position, with_constants
from pypto.frontend.tracing import warn_once
from pypto.frontend.variants import Variant, Variants
from pypto.runtime import dtypes, torch_internals
from pypto.runtime.launches import Given
from pypto.runtime.results import Shapes, as_returned
from pypto.runtime.torch_tensors import made_like_all
from pypto.torch_bridge import gradients, operators, sites
from pypto.tracing.definitions import users_line


class Captured(NamedTuple):
    """The variant for a captured call. `symbols` are the constants that it takes at run time."""

    variant: Variant
    constants: tuple[Any, ...]
    kwargs: dict[str, Any]
    symbols: dict[Position, Any]
    is_fixed: bool


def select(
    kernel: sites.UsersKernel, variants: Variants, args: tuple[Any, ...], kwargs: dict[str, Any], is_for_graph: bool
) -> Captured:
    """Returns the variant for a call whose tensors may have no memory. It goes by CPU tensors of their sizes.

    A constant that Dynamo has made a symbol is passed in a tensor if the variant takes it at run time, and otherwise
    specialises the graph.
    """
    arguments, given = args[: len(variants.parameters.tensors)], args[len(variants.parameters.tensors) :]

    def attempt(is_derived: bool) -> Captured:
        # `torch.compile` captures the backward pass too, and a derivative holds for one variant only.
        is_fixed = is_derived and torch_internals.graph_is_private()
        free = {} if is_fixed else constants_by_position(given, kwargs)
        symbols = {at: x for at, x in free.items() if isinstance(x, torch.SymInt | torch.SymFloat) and _may_stay(x)}
        hints = {at: torch_internals.hint_of(x) for at, x in symbols.items()}
        constants, keywords = with_constants(given, kwargs, hints)
        if is_for_graph:
            constants, keywords = _by_value(kernel, constants, keywords)
        with torch_internals.suspended():
            example = variants.parameters.bind((*map(torch_internals.example_of, arguments), *constants), keywords)
            variant = variants.select(example.on_device_of(arguments), symbols if is_for_graph or is_derived else None)
        return Captured(variant, constants, keywords, symbols, is_fixed)

    is_derived = kernel.is_differentiable and (torch_internals.is_transformed() or gradients.are_tracked(arguments))
    found = attempt(is_derived)
    weights = [each.reads[0]() for each in found.variant.trace.hidden if each.reads]
    return attempt(True) if kernel.is_differentiable and not is_derived and gradients.are_tracked(weights) else found


def dispatch(
    kernel: sites.UsersKernel,
    form: CallForm,
    variants: Variants,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    given: Given,
) -> Any:
    """Makes the call, and returns its results. The hidden arguments are inputs of the node, as the others are."""
    is_capturing = torch_internals.is_capturing()
    is_for_graph = is_capturing or torch_internals.tensors_are_fake()  # torch makes a dry run before it captures
    variant, constants, kwargs, symbols, is_fixed = select(kernel, variants, args, kwargs, is_for_graph)
    traced, arguments = variant.trace, args[: len(form)]
    if is_for_graph and traced.outputs and traced.outputs.stores:
        runtime_error(
            f"`{traced.program.name}` leaves a tensor in `{traced.outputs.stores[0].text}`, which a graph of torch's "
            f"cannot do. Write into the tensor that is there, or return the new one\n{users_line().render()}"
        )
    arguments = (*arguments, *variants.hidden_tensors(traced, arguments, given, is_launched=True))
    traced.sizes.hold(_shapes(variant, arguments))  # so that torch's graph is for such sizes only
    if is_fixed:
        _specialise_static_sizes(variant, arguments)
    for position in symbols.keys() - traced.at_run_time:
        torch_internals.specialised(symbols.pop(position))
    if is_capturing and torch.compiler.is_exporting():
        _warn_of_fixed_sizes(kernel, variant, arguments)
    site = sites.CallSite(kernel, variants, form, constants, kwargs, variant, tuple(symbols), is_fixed)
    with sites.named(site, [each.dtype for each in arguments]) as (number, saved):
        callee = operators.Callee(number, saved, kernel.is_differentiable)
        if torch_internals.is_jit_tracing():
            results = torch.ops.openpto.call(number, arguments, *callee[1:])
        else:
            results = _launch(callee, site, arguments, [*symbols.values()], is_for_graph)
    return traced.outputs.deliver(results) if traced.outputs and not given else as_returned(results)


def _launch(
    callee: operators.Callee,
    site: sites.CallSite,
    arguments: Sequence[torch.Tensor],
    symbols: list[Any],
    is_for_graph: bool,
) -> list[torch.Tensor]:
    results = _results(site.variants, site.variant, arguments)
    is_output = [*site.kernel.signature.written[: site.arity], *(True for _ in results), *(False for _ in symbols)]
    numbers = [_in_tensor(each) for each in symbols]
    tokens = [torch.ops.openpto.take_turn()] if is_for_graph and site.kernel.communicates else []
    callee.launch([*arguments, *results, *numbers, *tokens], is_output)
    for token in tokens:
        torch.ops.openpto.end_turn(token)
    return results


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


def _shapes(variant: Variant, tensors: Sequence[torch.Tensor]) -> Shapes:
    return [dtypes.extents_of(tensor, kind.dtype) for tensor, kind in zip(tensors, variant.trace.types, strict=True)]


def _results(variants: Variants, variant: Variant, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    types = variant.trace.results
    if not types.count:
        return []
    if types.are_inferred:  # from static sizes, which the graph must then be specialised to
        _specialise_static_sizes(variant, tensors)
    sizes, device = types.shapes(_shapes(variant, tensors)), variants.device_of(tensors)
    like = made_like_all(tensors) if tensors and torch_internals.may_be_mapped() else None
    return types.allocate(sizes, device, like)


def flatten_constant(value: Any, attributes: Callable[[Any], Any] = vars) -> tuple[str, Any, Any]:
    """Returns a constant as nested tuples of plain values. Dynamo guards all that this reads."""
    if isinstance(value, enum.Enum | types.ModuleType | type | torch.nn.Module):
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
        raise TypeError("a constant of a kernel cannot hold a tensor in a graph. Annotate it, as `list[pypto.Tensor]`")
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
