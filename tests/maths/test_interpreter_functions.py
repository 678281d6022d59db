"""The interpreter's scalar functions, against torch and Python's integers."""

import math

import numpy as np
import pytest
import torch
from maths.samples import assert_identical, operands, ulp_error

from pypto.backends.interpreter.elementwise import apply
from pypto.backends.interpreter.formats import numpy_dtype
from pypto.ir.dtype import BOOL, FP32
from pypto.ir.opcodes import INTEGERS, OPCODES

pytestmark = pytest.mark.filterwarnings("error")

TORCH_NAMES = {"rint": "round", "max": "maximum", "min": "minimum", "floor_div": "floor_divide"}
EXACT = {"add", "sub", "mul", "div", "floor_div", "remainder", "max", "min"}


@pytest.mark.parametrize("opcode", [name for name in OPCODES if FP32 in OPCODES[name].dtypes and name != "where"])
def test_floats_match_torch(opcode):
    inputs = operands(FP32, OPCODES[opcode].arity, 2000)
    actual, tensors = apply(opcode, *inputs), [torch.tensor(x) for x in inputs]
    if opcode == "cbrt":
        assert ulp_error(actual, np.array([math.cbrt(x) for x in inputs[0].tolist()])).max() < 0.501
        return
    function = getattr(torch, TORCH_NAMES.get(opcode, opcode))
    if opcode in ("fmod", "remainder"):  # In FP32 torch's vector code gives NaN where the quotient overflows.
        expected = function(*(x.double() for x in tensors)).float().numpy()
        np.testing.assert_array_equal(actual, expected)
    elif opcode in EXACT or OPCODES[opcode].gives_bool:
        np.testing.assert_array_equal(actual, function(*tensors).numpy(), strict=True)
    else:
        assert ulp_error(actual, function(*(x.double() for x in tensors)).numpy()).max() < 0.501


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def power(a, b):
    return pow(a, abs(b), 1 << 64) if b >= 0 or abs(a) == 1 else 0


PYTHON = {
    "div": lambda a, b: b and truncated(a, b),
    "fmod": lambda a, b: b and a - b * truncated(a, b),
    "floor_div": lambda a, b: b and a // b,
    "remainder": lambda a, b: b and a % b,
    "pow": power,
    "gcd": math.gcd,
    "shl": lambda a, b: a << (b if 0 <= b < 64 else 64),
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
    "and": int.__and__,
    "or": int.__or__,
    "xor": int.__xor__,
    "not": int.__invert__,
    "neg": int.__neg__,
    "abs": abs,
    "max": max,
    "min": min,
}


@pytest.mark.parametrize("opcode", PYTHON)
def test_integers_match_python(opcode):
    for dtype in INTEGERS:
        inputs = operands(dtype, OPCODES[opcode].arity, 300)
        exact = map(PYTHON[opcode], *(x.tolist() for x in inputs))
        expected = np.array([dtype.wrap(value) for value in exact], numpy_dtype(dtype))
        assert_identical(apply(opcode, *inputs), expected, *inputs, note=dtype)


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_results_have_the_operands_shape_and_dtype(shape):
    for opcode, signature in OPCODES.items():
        for dtype in signature.dtypes:
            inputs = [np.ones(shape, numpy_dtype(dtype))] * signature.arity
            if opcode == "where":
                inputs[0] = np.ones(shape, bool)
            result = apply(opcode, *inputs)
            assert (result.shape, result.dtype) == (shape, numpy_dtype(BOOL if signature.gives_bool else dtype))
