"""Errors for arguments of the wrong kind, with the remedy where the kind is one that users often try."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from pypto.error import type_error

ARRAY_REMEDY = (
    "Pass it to the kernel, for a parameter annotated pypto.Tensor. Make new tensors with pypto.zeros, full or arange, "
    "and take a single number out with `float(...)`"
)
ELEMENTS_REMEDY = (
    "A tensor's elements exist only at run time. Keep computing with the tensor, which broadcasts; read one element "
    "as `t[0]`; or show them with pypto.debug_print"
)
SCALAR_REMEDY = (
    "Write `pypto.loop` for `range`, leave out `int(...)`, and index a tensor in place of a list. If it is a size, "
    "annotating its axis STATIC makes it an int, and compiles the kernel for each size"
)


class KernelTensor:
    """The base class of `Tensor`, for the modules that `Tensor` is built on."""

    def as_position(self) -> object:
        """Returns the number, if torch would take this tensor for an int. Otherwise returns the tensor."""
        return self


def refuse(value: object, what: str, expected: str) -> NoReturn:
    """Raises a `TypeError` that says that the argument `what` must be `expected`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        kind = "torch.Tensor" if isinstance(value, torch.Tensor) else "NumPy array"
        type_error(f"a kernel cannot see the memory of a {kind}: it must be a pypto.Tensor. {ARRAY_REMEDY}")
    start = f"{what} must be {expected}, not"
    if isinstance(value, KernelTensor):
        type_error(f"{start} Tensor. Read its one element as a scalar, as in `t[0]`")
    type_error(f"{start} {type(value).__name__}")


def add_signature(error: TypeError, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """If the arguments do not fit an operation's parameters, says what those are."""
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in signature.parameters.values()])
        summary = (inspect.getdoc(function) or "").partition("\n")[0]
        error.args = (f"{error}. Call it as `pypto.{function.__name__}{bare}`: {summary}",)
