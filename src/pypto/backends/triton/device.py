"""What generated source imports, and the workarounds for running it under Triton's interpreter."""

from __future__ import annotations

from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice as _libdevice
from triton.runtime.interpreter import TensorHandle

from pypto.backends.interpreter import elementwise

INTERPRETED: bool = triton.knobs.runtime.interpret

# The interpreter multiplies BF16 as if it were integers, so there the bits are widened first.
BF16_OPERAND = (
    "({}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)" if INTERPRETED else "{}.to(tl.bfloat16, bitcast=True)"
)

# It also takes a comparison of two scalars to have their dtype, until a selection relabels it.
SCALAR_COMPARISON = "tl.where({}, True, False)" if INTERPRETED else "{}"

# In Triton 3.6 it hands `range` an array, which NumPy 2.4 refuses.
LOOP_BOUND = "{}.handle.data.item()" if INTERPRETED else "{}"

# No multiply-add but those that we write, and no flushing of subnormals.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


class _HostMaths:
    def __getattr__(self, name: str) -> Any:
        def function(first: Any, *others: Any) -> Any:
            values = elementwise.apply(name, *(each.handle.data for each in (first, *others)))
            return tl.tensor(TensorHandle(np.asarray(values), first.handle.dtype), first.type)

        return function


libdevice = _HostMaths() if INTERPRETED else _libdevice
