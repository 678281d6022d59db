"""Remedies for the errors that Python, torch and NumPy raise when they are handed a kernel's symbolic values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pypto.error import noted
from pypto.language.argument_errors import ARRAY_REMEDY, ELEMENTS_REMEDY, SCALAR_REMEDY
from pypto.language.ops.operands import OPERATION_NAMES
from pypto.language.scalars.floats import is_run_time
from pypto.language.scalars.integers import is_symbolic
from pypto.language.tensor.sizes import Sizes
from pypto.language.tensor.tensor import Tensor

_NO_AUTOGRAD = "A kernel records no gradients. Compute them as tensors, or pass them in as parameters"
_MISSING = {
    "numpy": ELEMENTS_REMEDY,
    **dict.fromkeys(["grad", "backward", "requires_grad", "requires_grad_"], _NO_AUTOGRAD),
}
_TO_NUMBERS = {id(each) for each in (int, float, range)}
_LIBRARIES = {"math", "numpy", "torch"}


def advised(target: Any, arguments: Sequence[Any], callee: Any) -> Any:
    """Returns `callee`, which stands for `target`, so that a failure over a symbolic argument has a remedy."""
    library = str(getattr(target, "__module__", None) or type(target).__module__).partition(".")[0]
    remedy = (library in _LIBRARIES or id(target) in _TO_NUMBERS) and _remedy(target, library, _flat(arguments))
    return functools.partial(_call, callee, remedy) if remedy else callee


def _flat(values: Sequence[Any]) -> list[Any]:
    return [item for each in values for item in (each if type(each) in (list, Sizes, tuple) else [each])]


def _remedy(target: Any, library: str, given: Sequence[Any]) -> str | None:
    name = getattr(target, "__name__", type(target).__name__)
    if any(isinstance(each, Tensor) for each in given):
        if target is range:
            return "Read its element and loop at run time, as in `pypto.loop(t[0])`"
        if id(target) in _TO_NUMBERS or name in ("tensor", "as_tensor"):
            return ELEMENTS_REMEDY
        ours = f"pypto.{name}" if name in OPERATION_NAMES else "the operations of pypto"
        return f"`{name}` of {library} cannot compute on a kernel's tensor. Use {ours}"
    if library in _LIBRARIES and any(map(is_symbolic, given)):
        return (
            f"`{name}` runs while compiling. Make a tensor of the scalar, as in `pypto.full([1], n, pypto.DT_FP32)`, "
            "and use the operations of pypto"
        )
    return None


def _call(function: Callable[..., Any], remedy: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        _add(noted(error), remedy)
        raise


def _add(error: Exception, remedy: str) -> None:
    """Adds a remedy to an error's text. Its class stays, since the kernel may catch it."""
    cause = str(error).removesuffix(SCALAR_REMEDY).rstrip().rstrip(".")
    error.args = (f"{cause}. {remedy}",)


def advise_on_attribute(error: AttributeError, owner: object, name: str) -> None:
    if isinstance(owner, Tensor) and name in _MISSING:
        _add(error, _MISSING[name])
    elif is_run_time(owner) and (hasattr(int, name) or hasattr(float, name)):
        _add(error, "A number that is known only at run time has Python's operators, and none of its methods")


def require_concrete(array: object, *operands: object) -> None:
    """Refuses a symbolic key or value in `array[key] = value`, which NumPy would take for a list."""
    if isinstance(array, np.ndarray) and any(isinstance(each, Tensor) or is_symbolic(each) for each in _flat(operands)):
        raise TypeError(f"a kernel cannot index or fill a NumPy array at run time. {ARRAY_REMEDY}")
