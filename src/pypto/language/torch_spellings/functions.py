"""`torch.f(x)` and `F.f(x)` on a `Tensor`, the same functions as `pypto.f`, and remedies for those that are missing."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from pypto.error import runtime_error
from pypto.ir.dtype import DataType
from pypto.language import ops, recording
from pypto.language.torch_spellings.arguments import AnyFunction, refuse_torch_tensors
from pypto.language.torch_spellings.table import SPELLINGS, TorchSpelling
from pypto.runtime.dtypes import dtype_from, to_torch

_REMEDIES = {
    "nonzero argwhere masked_select masked_scatter masked_scatter_ unique unique_consecutive bincount": (
        "The data would decide its shape. Keep the shape, and mask with pypto.where or count with pypto.one_hot"
    ),
    "tolist numpy cpu cuda npu": "It has values only at run time. Store it in an output, or use pypto.debug_print",
    "data": "Use `detach()`",
    "fill_diagonal_": "Use masked_fill with `torch.diag_embed(x.new_ones(n)).bool()`",
    "backward grad requires_grad requires_grad_": "Write the gradient as a kernel, in a torch.autograd.Function",
    "rand_like randint_like uniform_ random_ bernoulli bernoulli_ exponential_ multinomial gumbel_softmax": (
        "A kernel has no random state. Draw with pypto.uniform, or pass in the noise"
    ),
    "randn_like normal normal_": "A kernel has no random state. Draw with pypto.normal, or pass in the noise",
    "stride is_contiguous as_strided storage_offset": "A kernel sees no strides. Use slices, permute or unfold",
    "squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_": "Bind the name anew, as in `x = x.squeeze()`",
}


def remedy_for(name: str) -> str:
    for names, remedy in _REMEDIES.items():
        if name in names.split():
            return remedy
    public = vars(ops)["__all__"]
    nearest = difflib.get_close_matches(name, [*public, *SPELLINGS], n=1, cutoff=0.6)
    hint = "".join(f" The nearest is `{'pypto' if x in public else 'x'}.{x}`." for x in nearest)
    return f"Compute it outside the kernel, and pass the result as an argument.{hint}".removesuffix(".")


@functools.cache
def _by_function() -> dict[AnyFunction, TorchSpelling]:
    """Returns the spelling of each of torch's functions. They go by identity: a user's operator may have any name."""
    found: dict[AnyFunction, TorchSpelling] = {}
    for each in SPELLINGS.values():
        namesakes = (vars(module).get(each.name) for module in (torch, functional, torch.special))
        found |= {function: each for function in each.functions or namesakes if callable(function)}
    return found


def torch_function(
    _: type, function: AnyFunction, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
) -> Any:
    """Calls the spelling of a torch function. Outside a kernel, torch refuses a `Tensor` as it does any object."""
    if not recording.active():
        return NotImplemented
    if (found := _by_function().get(function)) is None:
        refuse_torch_tensors(args)
        name = getattr(function, "__name__", str(function))
        runtime_error(f"torch's `{name}` does not work in a kernel. {remedy_for(name)}")
    return found.call(f"torch's `{found.name}`", args, kwargs or {})


def public_functions() -> dict[str, AnyFunction]:
    """Returns the spellings that are also `pypto.<name>`."""
    public = (each for each in _by_function().values() if not each.is_in_place and not each.name.startswith("linalg_"))
    return {each.name: each.as_function(f"`pypto.{each.name}`") for each in public}


def taking_our_dtypes(function: AnyFunction) -> AnyFunction:
    """Makes a function such as `torch.finfo`, which has no tensor to dispatch on, take PyPTO's dtypes."""

    def theirs(value: object) -> object:
        return to_torch(value) if isinstance(value, DataType) and dtype_from(to_torch(value)) is value else value

    return lambda *args, **kwargs: function(*map(theirs, args), **kwargs)
