"""The compiled backends' one definition of each scalar function and cast, written over `Lanes`.

FP32 functions are within 2 ulp everywhere, or 4 where `fma` rounds twice. Those that fill the inner loops of models
stay in FP32 and count their instructions. The rest work in FP64 lanes, where the textbook formula is accurate enough.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pypto.backends.maths import arithmetic, exponential, integer, logarithmic, special, trigonometric
from pypto.backends.maths.casts import cast
from pypto.backends.maths.lanes import L, Lanes
from pypto.ir.dtype import FP32, FP64

__all__ = ["Lanes", "apply", "cast"]

_Definitions = dict[str, Callable[..., Any]]

_ANY: _Definitions = {"max": arithmetic.maximum, "min": arithmetic.minimum}

_INTEGER: _Definitions = {
    **_ANY,
    "abs": integer.absolute,
    "div": integer.div,
    "fmod": integer.fmod,
    "floor_div": integer.floor_div,
    "remainder": integer.remainder,
    "pow": integer.power,
    "gcd": integer.gcd,
    "shl": integer.shift_left,
    "shr": integer.shift_right,
}

_REAL: _Definitions = {
    **_ANY,
    "fmod": arithmetic.fmod,
    "floor_div": arithmetic.floor_div,
    "remainder": arithmetic.remainder,
    "sigmoid": exponential.sigmoid,
}

# FP32 only: in FP64 these are the C library's functions of the same names.
_TRANSCENDENTAL: _Definitions = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithmic.log,
    "log2": logarithmic.log2,
    "log10": logarithmic.log10,
    "log1p": logarithmic.log1p,
    "asinh": logarithmic.asinh,
    "acosh": logarithmic.acosh,
    "atanh": logarithmic.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "hypot": trigonometric.hypot,
    "erf": special.erf,
    "erfc": special.erfc,
    "cbrt": special.cbrt,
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
