"""The combiners of reductions, scans and accumulating stores."""

from __future__ import annotations

import math

from pypto.backends import maths
from pypto.backends.maths.lanes import L
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32, HALVES, DataType
from pypto.ir.opcodes import Rounding


def identity(combiner: ir.Combiner, dtype: DataType) -> float:
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.int_range
    return {"add": 0, "mul": 1, "max": low, "min": high}[combiner]


def combine(combiner: ir.Combiner, a: L, b: L) -> L:
    if a.dtype not in HALVES:
        return maths.apply(combiner, a, b)
    wide = maths.apply(combiner, *(maths.cast(x, FP32, Rounding.EVEN, False) for x in (a, b)))
    return maths.cast(wide, a.dtype, Rounding.EVEN, False)
