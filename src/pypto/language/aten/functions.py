"""`torch.f(x)` and `F.f(x)` on a `Tensor`, the same functions as `pypto.f`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from pypto.error import runtime_error
from pypto.language import recording
from pypto.language.aten.remedies import is_refused, remedy_for
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.arguments import AnyFunction, refuse_torch_tensors
from pypto.language.torch_spellings.table import SPELLINGS, TorchSpelling

# Like a spelling, each is `pypto.<name>` and takes partial tiles: its decomposition reads no size that padding changes.
DECOMPOSED_SPELLINGS = (
    "addcdiv addr column_stack count_nonzero deg2rad dist fliplr flipud float_power frac hsplit hstack isneginf "
    "isposinf logaddexp2 msort quantile rad2deg rot90 row_stack sinc trace vsplit vstack"
)


@functools.cache
def _by_function() -> dict[AnyFunction, TorchSpelling]:
    """Returns the spelling of each of torch's functions. They go by identity: a user's operator may have any name."""
    found: dict[AnyFunction, TorchSpelling] = {}
    for each in SPELLINGS.values():
        namesakes = (vars(module).get(each.name) for module in (torch, functional, torch.special))
        found |= {function: each for function in each.functions or namesakes if callable(function)}
    return found


def spelling_of(function: AnyFunction) -> TorchSpelling | None:
    return _by_function().get(function)


def torch_function(
    _: type, function: AnyFunction, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Any:
    """Records a torch function. Outside a kernel, torch refuses a `Tensor` as it does any object."""
    if not recording.active():
        return NotImplemented
    if (found := spelling_of(function)) and found.binds(args, kwargs or {}):
        return found.call(f"torch's `{found.name}`", args, kwargs or {})
    return dispatched(function, *args, **kwargs or {})


def dispatched(function: AnyFunction, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a torch function through torch's dispatcher, which is loaded only for the kernels that need it."""
    from pypto.language.aten import dispatch

    if is_refused(name := getattr(function, "__name__", str(function))):
        runtime_error(f"torch's `{name}` does not work in a kernel. {remedy_for(name)}")
    refuse_torch_tensors([*args, *kwargs.values()])
    return dispatch.call(function, name, args, kwargs)


def has_method(name: str) -> bool:
    """Returns whether torch's tensors have a method or property of this name that computes with ATen's operators."""
    is_public = not name.startswith("_") and hasattr(torch.Tensor, name)
    return is_public and not is_refused(name) and (name == "H" or hasattr(torch.ops.aten, name))


def attribute(tensor: Tensor, name: str) -> Any:
    """Returns a bound method that has no spelling, or the value of such a property."""
    if callable(member := getattr(torch.Tensor, name)):
        return functools.partial(dispatched, member, tensor)
    return dispatched(functools.wraps(member)(lambda x: getattr(x, name)), tensor)


def public_functions() -> dict[str, AnyFunction]:
    """Returns the spellings that are also `pypto.<name>`."""
    public = (each for each in _by_function().values() if not each.is_in_place and not each.name.startswith("linalg_"))
    torchs = {name: getattr(torch, name) for name in DECOMPOSED_SPELLINGS.split()}
    return torchs | {each.name: each.as_function(f"`pypto.{each.name}`") for each in public}
