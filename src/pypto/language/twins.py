"""Python's functions of numbers, for the run-time numbers that they would refuse."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pypto.language import floats
from pypto.language.floats import SymbolicFloat, compute
from pypto.language.recorder import note_extension
from pypto.language.scalar import SymbolicScalar
from pypto.language.tensor import Tensor

_SAME_NAME = (
    "sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh "
    "erf erfc hypot copysign fmod pow"
)


def _log(x: Any, base: Any = None) -> Any:
    return compute("log", x) if base is None else compute("log", x) / compute("log", base)


def _whole(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: x if isinstance(x, SymbolicScalar) else rounding(x)


_TWINS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): functools.partial(compute, name) for name in _SAME_NAME.split() if hasattr(math, name)},
    **{rounding: _whole(rounding) for rounding in (math.floor, math.ceil, math.trunc)},
    math.fabs: functools.partial(compute, "abs"),
    math.log: _log,
    math.isnan: lambda x: compute("ne", x, x),
    math.isinf: lambda x: compute("eq", abs(x), math.inf),
    math.isfinite: lambda x: compute("lt", abs(x), math.inf),
    float: SymbolicFloat.of,
    int: _whole(math.trunc),
    bool: lambda x: x != 0,
}
_BY_IDENTITY = {id(function): twin for function, twin in _TWINS.items()}


def twin_of(function: object, arguments: Sequence[object]) -> Callable[..., Any] | None:
    """What to call instead, if an argument is a run-time number or a tensor."""
    if (twin := _BY_IDENTITY.get(id(function))) is None or not any(map(_is_unknown, arguments)):
        return None
    if (function is int or function is bool) and isinstance(arguments[0], SymbolicScalar):
        return None  # in PyPTO these ask for the value while compiling
    if any(isinstance(each, Tensor) and any(size != 1 for size in each.shape) for each in arguments):
        return None  # Python's error then gets the remedy for tensors
    note_extension(f"`{getattr(function, '__name__', '')}` of a run-time value", "Compute it with tensors")
    return lambda *given: twin(*(each.item() if isinstance(each, Tensor) else each for each in given))


def _is_unknown(value: object) -> bool:
    return isinstance(value, Tensor) or floats.is_run_time(value)
