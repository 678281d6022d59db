"""`torch.f(x)` and `F.f(x)` on a `Tensor`, which always have torch's meaning, and the same functions as `pypto.f`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from pypto.error import runtime_error
from pypto.ir.dtype import DataType
from pypto.language import recording
from pypto.language.torch_spellings.calling import AnyFunction, refuse_torch_tensors, spelt
from pypto.language.torch_spellings.refusals import remedy_for
from pypto.language.torch_spellings.table import SPELLINGS
from pypto.runtime.dtypes import dtype_from, to_torch


@functools.cache
def _names() -> dict[AnyFunction, str]:
    """By identity, since a user's own operator may have any name."""
    found = ((vars(space).get(name), name) for space in (torch, functional, torch.special) for name in SPELLINGS)
    names = {function: name for function, name in found if callable(function)}
    del names[torch.embedding], names[torch.batch_norm], names[torch.kl_div]  # whose parameters are not those in `F`
    linalg = {"vector_norm": "vector_norm", "norm": "linalg_norm", "matmul": "matmul", "cross": "linalg_cross"}
    return names | {getattr(torch.linalg, theirs): ours for theirs, ours in linalg.items()}


def torch_function(
    _: type, function: AnyFunction, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
) -> Any:
    """Outside a kernel, torch refuses a `Tensor` as it does any other object."""
    if not recording.active():
        return NotImplemented
    if (name := _names().get(function)) is None:
        refuse_torch_tensors(args)
        name = getattr(function, "__name__", str(function))
        runtime_error(f"torch's `{name}` does not work in a kernel. {remedy_for(name)}")
    return spelt(name, f"torch's `{name}`", SPELLINGS[name])(*args, **kwargs or {})


def public_functions() -> dict[str, AnyFunction]:
    names = {name for name in _names().values() if not name.endswith("_") and not name.startswith("linalg_")}
    return {name: spelt(name, f"`pypto.{name}`", SPELLINGS[name]) for name in names}


def taking_our_dtypes(function: AnyFunction) -> AnyFunction:
    """For `torch.finfo(x.dtype)`, which has no tensor to dispatch on."""

    def theirs(value: object) -> object:
        return to_torch(value) if isinstance(value, DataType) and dtype_from(to_torch(value)) is value else value

    return lambda *args, **kwargs: function(*map(theirs, args), **kwargs)
