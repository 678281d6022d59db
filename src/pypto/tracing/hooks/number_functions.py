"""Versions of the functions of Python, NumPy and torch for the run-time numbers and tensors that they would refuse."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from pypto.language.methods.table import torch_function
from pypto.language.ops import indexing
from pypto.language.recording import note_extension
from pypto.language.scalars import floats
from pypto.language.scalars.floats import SymbolicFloat, compute, function
from pypto.language.scalars.integers import SymbolicScalar, is_symbolic
from pypto.language.scalars.kinds import NumberProxy, RunTimeNumber
from pypto.language.tensor.known import is_known
from pypto.language.tensor.tensor import Tensor

_SAME_NAME = (
    "sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh "
    "erf erfc copysign fmod pow"
)


def _log(x: Any, base: Any = None) -> Any:
    return function("log", x) if base is None else function("log", x) / function("log", base)


def _hypot(*sides: Any) -> Any:
    return functools.reduce(functools.partial(compute, "hypot"), sides[1:], compute("abs", sides[0]))


_PYTHONS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): functools.partial(function, name) for name in _SAME_NAME.split() if hasattr(math, name)},
    **{rounding: rounding for rounding in (math.floor, math.ceil, math.trunc)},
    math.fabs: functools.partial(compute, "abs"),
    math.hypot: _hypot,
    math.log: _log,
    math.isnan: lambda x: compute("ne", x, x),
    math.isinf: lambda x: compute("eq", abs(x), math.inf),
    math.isfinite: lambda x: compute("lt", abs(x), math.inf),
    float: SymbolicFloat.of,
    int: math.trunc,
    bool: lambda x: x != 0,
}
# NumPy's give a NaN or an infinity where Python's raise. They take no tensor.
_NUMPYS = {id(getattr(np, x)): functools.partial(compute, x) for x in ("ceil", "floor", "sqrt", "exp", "log", "log2")}
_BY_IDENTITY = {id(original): version for original, version in _PYTHONS.items()}


def replacement(target: object, arguments: Sequence[object]) -> Callable[..., Any] | None:
    """Returns what to call instead of `target`, if an argument is a run-time number or a tensor."""
    has_tensor = any(isinstance(each, Tensor) for each in arguments)
    if has_tensor and target is len:
        return _length  # Python's own can give only an int
    is_torchs = isinstance(target, types.BuiltinFunctionType) and str(target.__module__).split(".")[0] == "torch"
    if has_tensor and is_torchs and any(isinstance(each, RunTimeNumber | NumberProxy) for each in arguments):
        return lambda *args, **kwargs: torch_function(Tensor, cast(Any, target), (), args, kwargs)  # past its parser
    if id(target) in _NUMPYS and len(arguments) == 1 and floats.is_run_time(arguments[0]):
        note_extension("scalar_function", f"numpy.{getattr(target, '__name__', '')}")
        return _NUMPYS[id(target)]
    if (version := _BY_IDENTITY.get(id(target))) is None or not any(map(_is_unknown, arguments)):
        return None
    if (target is int or target is bool) and isinstance(arguments[0], SymbolicScalar) and not arguments[0].is_quotient:
        return None  # in PyPTO these ask for the value while compiling
    if any(isinstance(each, Tensor) and any(size != 1 for size in each.shape) for each in arguments):
        return None  # Python's error then gets the remedy for tensors
    note_extension("scalar_function", getattr(target, "__name__", ""))
    return lambda *given: version(*(x.item() if isinstance(x, Tensor | SymbolicFloat) else x for x in given))


def _length(tensor: Tensor) -> Any:
    is_static = tensor.declared.is_torchs and not any(map(is_symbolic, tensor.shape[:1]))
    return len(tensor) if is_static else indexing.length(tensor)


def _is_unknown(value: object) -> bool:
    return (isinstance(value, Tensor) and not is_known(value)) or floats.is_run_time(value)
