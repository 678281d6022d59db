"""The compiled backends' one definition of each scalar function and cast, written over `Lanes`.

FP32 functions are within 2 ulp everywhere, or 4 where `fma` rounds twice. Those that fill the inner loops of models
stay in FP32 and count their instructions. The rest work in FP64 lanes, where the textbook formula is accurate enough.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from pypto.backends.maths import arithmetic, exponential, integer, logarithmic, special, trigonometric
from pypto.backends.maths.casts import cast
from pypto.backends.maths.lanes import L, Lanes
from pypto.ir.dtype import FP32, FP64, HALVES
from pypto.ir.opcodes import Rounding

__all__ = ["Lanes", "apply", "cast", "combine"]

_Definitions = dict[str, Callable[..., Any]]


def _named(module: ModuleType, opcodes: str) -> _Definitions:
    return {opcode: getattr(module, opcode) for opcode in opcodes.split()}


_ANY: _Definitions = {"max": arithmetic.maximum, "min": arithmetic.minimum}

_INTEGER: _Definitions = {
    **_ANY,
    **_named(integer, "div fmod floor_div remainder gcd"),
    "abs": integer.absolute,
    "pow": integer.power,
    "shl": integer.shift_left,
    "shr": integer.shift_right,
}

_REAL = _ANY | _named(arithmetic, "fmod floor_div remainder") | _named(exponential, "sigmoid")

# FP32 only: in FP64 these are the C library's functions of the same names.
_TRANSCENDENTAL: _Definitions = {
    **_named(exponential, "exp exp2 expm1 sinh cosh tanh"),
    **_named(logarithmic, "log log2 log10 log1p asinh acosh atanh"),
    **_named(trigonometric, "sin cos tan asin acos atan atan2 hypot"),
    **_named(special, "erf erfc cbrt"),
    "pow": special.power,
}

_DEFINITIONS = {FP32: _REAL | _TRANSCENDENTAL, FP64: _REAL}


def apply(opcode: str, *operands: L) -> L:
    """Emit an entry of `OPCODES`."""
    first, *others = operands
    if opcode == "where":
        return first.where(*others)
    definition: Callable[..., L] | None = _DEFINITIONS.get(first.dtype, _INTEGER).get(opcode)
    if definition:
        return definition(*operands)
    return first.library(opcode, *others) if opcode in _TRANSCENDENTAL else first.basic(opcode, *others)


def combine(combiner: str, a: L, b: L) -> L:
    """Emit one step of a reduction, a scan or an accumulating store. Halves are combined in FP32."""
    if a.dtype not in HALVES:
        return apply(combiner, a, b)
    wide = apply(combiner, *(cast(x, FP32, Rounding.EVEN, False) for x in (a, b)))
    return cast(wide, a.dtype, Rounding.EVEN, False)
