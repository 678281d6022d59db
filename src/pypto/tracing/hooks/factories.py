"""The calls that torch cannot hand to a kernel by itself: factories, and those given elements or our dtypes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pypto.ir.dtype import TORCH_DTYPES, DataType
from pypto.language.methods import elements
from pypto.language.methods.table import torch_function
from pypto.language.tensor import known
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.factories import FACTORIES
from pypto.tracing.control_flow.trace import Trace
from pypto.tracing.hooks.uses import reads_of, tracer_of, used

_FACTORIES = {id(getattr(torch, name)) for name in FACTORIES}
_DRAWS = {id(getattr(torch, name)) for name in ("bernoulli", "multinomial", "normal", "randperm")}
_DRAWS |= {id(getattr(torch, name + suffix)) for name in ("rand", "randn", "randint") for suffix in ("", "_like")}


def draw_replacement(trace: Trace, target: Any, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    """Returns what to call in place of a random function, unless torch can draw its numbers once and for all."""
    if id(target) not in _DRAWS:
        return None
    generator = next((each for each in arguments if isinstance(each, torch.Generator)), torch.default_generator)
    is_constant = known.deferred([x for x in arguments if x is not generator]) is not None and reads_of(
        trace
    ).nondeterminism.is_own(generator)
    return None if is_constant else functools.partial(_make, trace, target)


def replacement(trace: Trace, target: Any, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    """Returns what to call in place of one of torch's or NumPy's functions, if that would not know its arguments."""
    if id(target) in _DRAWS:  # from a generator that the kernel has seeded
        return functools.partial(_on_values, target)
    if id(target) in _FACTORIES:
        return functools.partial(_make, trace, target)
    given, has_dtype = _flat(arguments), any(map(_is_our_dtype, arguments))
    if not (has_dtype or any(map(elements.is_element, given)) or any(map(known.is_known, given))):
        return None
    library = str(getattr(target, "__module__", None) or type(target).__module__).partition(".")[0]
    if has_dtype and (library == "torch" or isinstance(getattr(target, "__self__", None), torch.Tensor)):
        return functools.partial(_with_torchs_dtypes, trace, target)
    if library == "numpy" or (library == "torch" and isinstance(target, type)):
        return functools.partial(_on_values, target) if any(map(known.is_known, given)) else None
    is_function = library == "torch" and inspect.isroutine(target) and not inspect.ismethod(target)
    if is_function and any(map(elements.is_element, given)) and not target.__name__.startswith("_"):
        return lambda *args, **kwargs: torch_function(Tensor, target, (), args, kwargs)
    return None


def _flat(arguments: Sequence[Any]) -> list[Any]:
    return [item for each in arguments for item in (each if type(each) in (list, tuple) else [each])]


def _is_our_dtype(value: object) -> bool:
    return isinstance(value, DataType) and value in TORCH_DTYPES


def _with_torchs_dtypes(trace: Trace, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = [TORCH_DTYPES[each] if _is_our_dtype(each) else each for each in (*args, *kwargs.values())]
    keywords = dict(zip(kwargs, given[len(args) :], strict=True))
    return tracer_of(trace).callee(function, given)(*given[: len(args)], **keywords)


def _make(trace: Trace, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if str(kwargs.get("device")) == "meta" or kwargs.get("layout") not in (None, torch.strided):
        return factory(*args, **kwargs)
    for each in (*args, *kwargs.values()):
        if not isinstance(each, torch.Tensor | torch.Generator):
            reads_of(trace).use(used(each), deeply=True)
    if kwargs.get("dtype") is None:
        reads_of(trace).note(None, ("get_default_dtype",), torch.get_default_dtype, torch.get_default_dtype())
    return torch_function(Tensor, factory, (), args, kwargs)


def _on_values(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = known.mapped(lambda each: known.value_of(each) if known.is_known(each) else each, (args, kwargs))
    args, kwargs = known.for_torch((args, kwargs))
    return function(*args, **kwargs)
