"""Scalar functions and casts on blocks. A long definition becomes a Triton function of its own."""

from __future__ import annotations

from pypto.backends import maths
from pypto.backends.triton.code import Code, TlValue, joint_shape
from pypto.backends.triton.device import FROM_BF16, INTERPRETED
from pypto.backends.triton.tidying import tidied
from pypto.ir.dtype import BF16, FP32, DataType
from pypto.ir.opcodes import OPCODES, Rounding

_LONG = 16  # instructions


def function_source(name: str, parameters: str, code: Code, options: str = "") -> str:
    return "\n".join([f"@triton.jit{options}", f"def {name}({parameters}):", *tidied(code.lines), ""])


def apply(opcode: str, *operands: TlValue) -> TlValue:
    first = operands[0]
    if OPCODES[opcode].cost < _LONG or not all(each.shape for each in operands):
        return maths.apply(opcode, *operands)
    if (name := f"{opcode}_{first.dtype.label.lower()}") not in first.code.helpers:
        code, names = Code(first.code.helpers), "xy"[: len(operands)]
        code.do(f"return {maths.apply(opcode, *(TlValue(code, each, first.dtype, (1, 1)) for each in names))}")
        if code.uses_shape:
            return maths.apply(opcode, *operands)
        code.helpers[name] = function_source(name, ", ".join(names), code)
    return first.code.pure(f"{name}({', '.join(map(str, operands))})", first.dtype, joint_shape(*operands), opcode)


def cast(x: TlValue, dtype: DataType, rounding: Rounding = Rounding.EVEN, saturate: bool = False) -> TlValue:
    """Emits a cast, with the GPU's own instructions between BF16 and FP32."""
    if x.dtype is dtype:
        return x
    if (x.dtype, dtype, saturate) == (BF16, FP32, False):
        return x.derive(FROM_BF16.format(x), dtype=FP32)
    if (x.dtype, dtype, rounding, saturate) == (FP32, BF16, Rounding.EVEN, False) and not INTERPRETED:
        return x.convert(BF16)
    return maths.cast(x, dtype, rounding, saturate)
