"""OpenPTO: an independent compiler for PyPTO tensor kernels. This module gathers the public names.

Type checkers read `__init__.pyi` in its place, which `tools/write_stubs.py` writes from it.
"""

import sys as _sys
import warnings as _warnings

from pypto import compat, distributed, error, experimental, frontend, runtime
from pypto.compat.log import *
from pypto.compat.verification import pass_verify_print, pass_verify_save, set_verify_golden_data, verify
from pypto.frontend import jit
from pypto.frontend.builder import Function, function, get_current_function, get_last_function
from pypto.frontend.call_forms import from_torch
from pypto.frontend.differentiable import differentiable
from pypto.ir.dtype import DataType
from pypto.language.enums import *
from pypto.language.ops import *
from pypto.language.options import *
from pypto.language.options.process import platform
from pypto.language.scalars.element import Element
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import SymbolicScalar, SymInt, ceildiv, max, min
from pypto.language.tensor.tensor import Tensor
from pypto.tools.eager import eager
from pypto.tools.printing import debug_print
from pypto.tools.profiling import Profile as profile
from pypto.tracing.control_flow.loops import cond, is_loop_begin, is_loop_end, loop, loop_unroll

__version__ = "0.1.0"

tensor, element, symbolic_scalar = Tensor, Element, SymbolicScalar

DT_INT4 = DataType.DT_INT4
DT_INT8 = DataType.DT_INT8
DT_INT16 = DataType.DT_INT16
DT_INT32 = DataType.DT_INT32
DT_INT64 = DataType.DT_INT64
DT_FP8 = DataType.DT_FP8
DT_FP16 = DataType.DT_FP16
DT_FP32 = DataType.DT_FP32
DT_BF16 = DataType.DT_BF16
DT_HF4 = DataType.DT_HF4
DT_HF8 = DataType.DT_HF8
DT_UINT8 = DataType.DT_UINT8
DT_UINT16 = DataType.DT_UINT16
DT_UINT32 = DataType.DT_UINT32
DT_UINT64 = DataType.DT_UINT64
DT_BOOL = DataType.DT_BOOL
DT_DOUBLE = DataType.DT_DOUBLE
DT_FP8E4M3 = DataType.DT_FP8E4M3
DT_FP8E5M2 = DataType.DT_FP8E5M2
DT_FP8E8M0 = DataType.DT_FP8E8M0
DT_FP4_E2M1X2 = DataType.DT_FP4_E2M1X2
DT_FP4_E1M2X2 = DataType.DT_FP4_E1M2X2
DT_FP4_E2M1 = DataType.DT_FP4_E2M1
DT_FP4_E1M2 = DataType.DT_FP4_E1M2
DT_BOTTOM = DataType.DT_BOTTOM


def bytes_of(dtype: DataType) -> int:
    """The size of one element; 1 for the 4-bit types too."""
    return dtype.bytes


compat.install(_sys.modules[__name__])
try:
    from pypto import npu

    npu.install()
except error.PyptoError:
    raise
except Exception as _cause:  # the device rests on private parts of torch, which a new release may change
    _warnings.warn(
        f"the `npu` device does not work with this torch ({_cause!r}). Kernels on other devices are not affected",
        error.PyptoWarning,
        stacklevel=2,
    )
