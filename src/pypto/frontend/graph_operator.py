"""A kernel call as one node of a torch graph: the operator `openpto::launch`, which declares what it writes.

Importing this loads `torch._dynamo`, so it waits until torch first traces a kernel.
"""

from __future__ import annotations

import enum
import itertools
import types
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from pypto import forks
from pypto.error import PyptoRtError
from pypto.frontend import placeholders
from pypto.frontend.guards import constant_key
from pypto.frontend.parameters import Wrappings
from pypto.frontend.results import as_returned
from pypto.frontend.variant_cache import Variant
from pypto.frontend.variants import Given, Variants
from pypto.runtime import dtypes, launches


class _Kernel(Protocol):
    def call_unwrapped(
        self, wrappings: Wrappings, args: tuple[Any, ...], kwargs: dict[str, Any], given: Given = None
    ) -> Any: ...


class _Site(NamedTuple):
    """The part of a call that a graph cannot hold. The graph has its number."""

    kernel: _Kernel
    wrappings: Wrappings
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arity: int | None = None  # of the tensor arguments, if the results come after them

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        given = None if self.arity is None else tensors[self.arity :]
        return self.kernel.call_unwrapped(self.wrappings, (*tensors[: self.arity], *self.args), self.kwargs, given)


_sites: list[_Site] = []
_numbers: dict[tuple[_Kernel, Hashable], int] = {}
_lock = forks.Lock()


def _number_of(site: _Site) -> int:
    with _lock:
        number = _numbers.setdefault((site.kernel, constant_key(site[1:])), len(_sites))
        if number == len(_sites):
            _sites.append(site)
    return number


# The operator


@torch.library.custom_op("openpto::launch", mutates_args=["outputs"])
def _launch(site: int, inputs: list[torch.Tensor], outputs: list[torch.Tensor], is_output: list[bool]) -> None:
    outer = launches.thread.hook

    def run_if_declared(launch: launches.Launch) -> None:
        # New sizes, or a rebound global, can select a variant that torch has not seen.
        if any(written and not declared for written, declared in zip(launch.written, is_output, strict=True)):
            message = f"{_sites[site].kernel} now writes an argument that it only read when torch traced it"
            raise PyptoRtError(RuntimeError(f"{message}. Call torch.compiler.reset(), and compile with dynamic=False"))
        (outer or launches.Launch.run)(launch)

    sources = iter(inputs), iter(outputs)
    launches.thread.hook = run_if_declared
    try:
        _sites[site].call([next(sources[each]) for each in is_output])
    finally:
        launches.thread.hook = outer


# Torch drops an operator whose results are unused, and reorders those that share no tensor. Either would put ranks out
# of step. An ordered operator may not write its arguments, so two of them bracket the launch, and hand it a baton.


@torch.library.custom_op("openpto::take_turn", mutates_args=())
def _take_turn() -> torch.Tensor:
    return torch.empty(1, device="cpu")


@torch.library.custom_op("openpto::end_turn", mutates_args=())
def _end_turn(baton: torch.Tensor) -> None:
    """Waits for whatever writes `baton`."""


_take_turn.register_fake(lambda: torch.empty(1, device="cpu"))
_end_turn.register_fake(lambda baton: None)
for _operator in (_take_turn, _end_turn):
    _operator.register_effect(placeholders.ORDERED)


def record(
    kernel: _Kernel, wrappings: Wrappings, variants: Variants, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls the operator in place of a kernel that was given placeholders. Its variant is found by example."""
    count = len(variants.parameters.tensors)
    constants, keywords = _thawed(_frozen((args[count:], kwargs)))
    with placeholders.tracing_suspended():
        examples = (*map(placeholders.example_of, args[:count]), *constants)
        variant = variants.select(variants.parameters.bind(examples, keywords))
    results = _results(variants, variant, args[:count])
    site, tensors = _Site(kernel, wrappings, constants, keywords, count), [*args[:count], *results]
    # Torch may give the operator copies of its outputs. An input that shares their memory must share the copy's.
    targets = {id(placeholders.base_of(each)) for each in itertools.compress(tensors, variant.kernel.signature.written)}
    is_output = [id(placeholders.base_of(each)) in targets for each in tensors]
    inputs = [tensor for tensor, is_target in zip(tensors, is_output, strict=True) if not is_target]
    batons = [_take_turn()] if variant.kernel.communicates else []
    _launch(_number_of(site), inputs, [*itertools.compress(tensors, is_output), *batons], is_output)
    for baton in batons:
        _end_turn(baton)
    return as_returned(results)


def _results(variants: Variants, variant: Variant, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    types = variant.trace.results
    if not types.count:
        return []
    shapes = [dtypes.extents_of(tensor, kind.dtype) for tensor, kind in zip(tensors, variant.types, strict=True)]
    if types.are_inferred:  # from static sizes, which the graph must then be specialised to
        for shape, kind in zip(shapes, variant.types, strict=True):
            for size in (size for size, static in zip(shape, kind.shape, strict=True) if static is not None):
                guard_scalar(size)
    extents = variant.kernel.signature.extents(shapes)
    return types.allocate(types.shapes(*extents), variants.device_of(tensors))


# The way there from Dynamo, which reads bytecode and must be kept out of our compiler's


def call_from_dynamo(kernel: _Kernel, wrappings: Wrappings, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    count = sum(isinstance(each, torch.Tensor) for each in args)
    return _call_site(_remember(kernel, _frozen((wrappings, args[count:], kwargs))), *args[:count])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(kernel: _Kernel, constants: Any) -> int:
    return _number_of(_Site(kernel, *_thawed(constants)))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_site(site: int, *tensors: torch.Tensor) -> Any:
    return _sites[site].call(tensors)


def _frozen(value: Any) -> tuple[str, Any, Any]:
    """A constant as nested tuples of plain values. Dynamo guards all that this reads, so a graph is for one value."""
    if isinstance(value, enum.Enum | types.ModuleType | type):
        return "atom", None, value
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        return "atom", None, guard_scalar(value)
    if isinstance(value, list | tuple):
        return "items", type(value), tuple(_frozen(each) for each in value)
    if isinstance(value, dict):
        return "items", dict, tuple(_frozen(each) for each in value.items())
    if isinstance(value, torch.Tensor):
        raise TypeError("a kernel takes its tensors first and by position, and a constant cannot hold one")
    if hasattr(value, "__dict__") and not callable(value):
        return "fields", type(value), _frozen(value.__dict__)
    if hasattr(value, "__dataclass_fields__"):  # in slots
        return "fields", type(value), _frozen({name: getattr(value, name) for name in value.__dataclass_fields__})
    return "atom", None, value


def _thawed(frozen: tuple[str, Any, Any]) -> Any:
    form, kind, content = frozen
    if form == "items":
        return getattr(kind, "_make", kind)(map(_thawed, content))
    if form == "fields":
        value = kind.__new__(kind)
        for name, field in _thawed(content).items():
            object.__setattr__(value, name, field)
        return value
    return content
