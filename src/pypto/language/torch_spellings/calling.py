"""Calling a spelling: torch's common keywords, results written in place, and the report of a check for Ascend."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pypto.error import FeError, type_error
from pypto.language import ops, recording
from pypto.language.argument_errors import ARRAY_REMEDY
from pypto.language.ops.zero_dim import zero_dim_of
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings import sharing
from pypto.language.torch_spellings.empties import has_empty_axis, refuse_invented_elements
from pypto.language.torch_spellings.ranks import mark_zero_dim, signature_of
from pypto.language.torch_spellings.requirements import require_classes, require_operands
from pypto.language.torch_spellings.shapes import listed
from pypto.language.torch_spellings.table import tensors_in

AnyFunction = Callable[..., Any]

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "axis0": "dim0", "axis1": "dim1"}
_PLACEMENT_KEYWORDS = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"}
_TYPE_ERROR = FeError(TypeError()).err_code


@contextlib.contextmanager
def _as_extension(what: str, name: str) -> Iterator[None]:
    """A check for Ascend reports the spelling, and not the operations that it is made of."""
    own = f"pypto.{name}" if name in vars(ops)["__all__"] else "PyPTO's own operations"
    recording.note_extension(what, f"Write it with {own}, on operands of one dtype")
    recorder = recording.current()
    observer, recorder.observer = recorder.observer, None
    try:
        yield
    finally:
        recorder.observer = observer


def refuse_torch_tensors(values: Sequence[object]) -> None:
    if any(isinstance(each, torch.Tensor) for value in values for each in listed(value)):
        type_error(f"a torch.Tensor is no value of the kernel. {ARRAY_REMEDY}")


def spelt(name: str, what: str, function: AnyFunction) -> AnyFunction:
    """`function`, with the keywords that torch takes everywhere."""

    def call(*args: Any, out: Tensor | None = None, inplace: bool = False, **given: Any) -> Any:
        refuse_torch_tensors([*args, *given.values(), out])
        kwargs = {_NUMPY_KEYWORDS.get(key, key): each for key, each in given.items() if key not in _PLACEMENT_KEYWORDS}
        try:
            bound = signature_of(function).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{what} does not take these arguments in a kernel: {error}") from None
        require_classes(what, bound)
        require_operands(name, what, bound.arguments | {"out": out})
        with _as_extension(what, name):
            result = sharing.call(name, function, args, kwargs, args[0] if inplace else out)
        refuse_invented_elements(name, what, tensors_in([*args, *kwargs.values()]), tensors_in([result]))
        if out is None:
            mark_zero_dim(name, args, kwargs, result, ZeroDim.IN_METHODS_TOO)
        return result

    call.__name__ = call.__qualname__ = name
    return call


def unless_refused(own: AnyFunction, otherwise: AnyFunction) -> AnyFunction:
    """An operation checks its arguments before it writes, so a refusal leaves only dead nodes behind."""
    name = otherwise.__name__

    @functools.wraps(own)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _is_left_to_torch(name, *args, **kwargs):
            return otherwise(*args, **kwargs)
        try:
            result = own(*args, **kwargs)
        except (FeError, TypeError) as refusal:
            try:
                return otherwise(*args, **kwargs)
            except (FeError, TypeError) as error:
                # The message to give is that of the form which came nearer to understanding the arguments.
                is_understood = isinstance(refusal, FeError) and refusal.err_code != _TYPE_ERROR
                raise (refusal if is_understood or isinstance(error, TypeError) else error) from None
        if name not in ("amax", "amin", "argmax", "argmin"):  # which PyPTO defines on no elements
            arguments = [each for each in tensors_in(args) if has_empty_axis(each.shape)]
            refuse_invented_elements(name, f"`{name}`", arguments, tensors_in([result]))
        mark_zero_dim(name, args, kwargs, result, ZeroDim.IN_SPELLINGS)
        return result

    return call


def _is_left_to_torch(name: str, input: Tensor, /, dim: object = None, *_: object, **__: object) -> bool:
    """Returns whether PyPTO's method would accept these arguments, though it gives them no meaning."""
    if name == "unsqueeze":
        return zero_dim_of(input) is ZeroDim.IN_METHODS_TOO and isinstance(dim, int) and dim in (0, -1)
    return name in ("reshape", "var") and (has_empty_axis(input.shape) or isinstance(dim, bool))
