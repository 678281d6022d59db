"""The meaning of each scalar opcode, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pypto.backends.interpreter.formats import Array

_Function = Callable[..., Any]


def apply(opcode: str, *operands: Array) -> Array:
    """Apply an entry of `OPCODES`. The operands broadcast."""
    dtype = operands[-1].dtype
    with np.errstate(all="ignore"):
        if dtype.kind in "iu" and opcode in _INTEGER:
            return np.asarray(_INTEGER[opcode](*operands))
        if opcode in _EXACT:
            return np.asarray(_EXACT[opcode](*operands))
        return np.asarray(_TRANSCENDENTAL[opcode](*(x.astype(np.float64) for x in operands))).astype(dtype)


def _sigmoid(x: Array) -> Any:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


def _integer_power(base: Array, exponent: Array) -> Any:
    negative = exponent < 0
    power = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, power)


def _gcd(a: Array, b: Array) -> Any:
    unsigned = f"u{a.itemsize}"  # The magnitude of the least integer fits no signed type.
    return np.gcd(np.abs(a).astype(unsigned), np.abs(b).astype(unsigned)).astype(a.dtype)


def _shifts_all_out(count: Array) -> Any:
    return (count < 0) | (count >= 8 * count.itemsize)


# NumPy's integer division already gives 0 for a zero divisor, and wraps on overflow.
_INTEGER: dict[str, _Function] = {
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "pow": _integer_power,
    "gcd": _gcd,
    "shl": lambda x, count: np.where(_shifts_all_out(count), 0, x << count),
    "shr": lambda x, count: np.where(_shifts_all_out(count), -(x < 0).astype(x.dtype), x >> count),
}

# These are computed in the operands' own dtype.
_EXACT: dict[str, _Function] = {
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "trunc", "rint", "copysign", "where")},
    **{name: getattr(np, name) for name in ("sqrt", "add", "fmod", "remainder")},
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floor_div": np.floor_divide,
    # Spelled out because the choice that `np.maximum` makes between 0 and -0 depends on the processor.
    "max": lambda a, b: np.where((a > b) | np.isnan(a), a, b),
    "min": lambda a, b: np.where((a < b) | np.isnan(a), a, b),
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}

# These are computed in FP64 and then rounded.
_TRANSCENDENTAL: dict[str, _Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "hypot")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "sigmoid": _sigmoid,
    "erf": np.frompyfunc(math.erf, 1, 1),
    "erfc": np.frompyfunc(math.erfc, 1, 1),
    "pow": np.float_power,  # `np.power` takes a square root for 0.5, which differs at -0 and -inf.
}
