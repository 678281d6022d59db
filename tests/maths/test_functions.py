"""The compiled backends' scalar functions, against the interpreter's."""

import numpy as np
import pytest
from maths.numpy_lanes import AVX2, AVX512, SSE, NumpyLanes
from maths.samples import assert_identical, every_value, operands, random_bits, spread, ulp_error

from pypto.backends import maths
from pypto.backends.interpreter import elementwise
from pypto.ir.dtype import BF16, BOOL, FP32, INT8, UINT8
from pypto.ir.opcodes import OPCODES, REALS

HOT = ["exp", "exp2", "sigmoid", "tanh", "erf", "log", "log2", "log1p"]
# These work in FP64 lanes, which leaves little more than the final rounding.
WIDE = ["expm1", "sinh", "cosh", "log10", "asinh", "acosh", "atanh", "erfc", "cbrt", "pow", "hypot"]
WIDE += ["sin", "cos", "tan", "asin", "acos", "atan", "atan2"]


def compiled(opcode, inputs, dtype, processor=AVX2):
    result = maths.apply(opcode, *(NumpyLanes(x, dtype, processor) for x in inputs))
    assert result.dtype is (BOOL if OPCODES[opcode].gives_bool else dtype)
    return result.values


def check_accuracy(opcode, inputs):
    with np.errstate(invalid="ignore"):
        exact = elementwise.apply(opcode, *(x.astype(np.float64) for x in inputs))
    for processor in AVX512, AVX2, SSE:
        error = ulp_error(compiled(opcode, inputs, FP32, processor), exact)
        bound = 1 if opcode in WIDE else 2 if processor.fuses else 4
        assert error.max() <= bound, f"{processor} at {[x[error.argmax()] for x in inputs]}"


@pytest.mark.parametrize("opcode", HOT + WIDE)
def test_accuracy_over_the_whole_range(opcode):
    check_accuracy(opcode, operands(FP32, OPCODES[opcode].arity, 200_000 if opcode in HOT else 40_000))


@pytest.mark.parametrize("opcode", ["sin", "cos", "tan"])
def test_accuracy_at_zeros_and_poles(opcode):
    quarter_turns = np.concatenate([np.arange(20_000), np.random.default_rng(0).integers(3_000_000, size=30_000)])
    check_accuracy(opcode, [(quarter_turns * np.pi / 2).astype(np.float32)])


@pytest.mark.parametrize("opcode", ["log", "log2", "log10", "asin", "acos", "acosh", "atanh"])
def test_accuracy_next_to_one(opcode):
    check_accuracy(opcode, [(0x3F800000 + np.arange(-5000, 5000, dtype=np.int32)).view(np.float32)])


def test_accuracy_of_large_powers():
    rng = np.random.default_rng(0)
    base = rng.uniform(0.6, 1.5, 20_000)
    exponent = np.rint(rng.uniform(-152, 130, base.size) / np.log2(base))
    check_accuracy("pow", [(base * rng.choice([-1, 1], base.size)).astype(np.float32), exponent.astype(np.float32)])


@pytest.mark.parametrize(
    ("opcode", "inputs", "expected"),
    [
        ("exp", [[0, -np.inf, -104]], [1, 0, 0]),
        ("exp2", [np.arange(-149, 128)], 2.0 ** np.arange(-149, 128)),
        ("log2", [2.0 ** np.arange(-149, 128)], np.arange(-149, 128)),
        ("log10", [10.0 ** np.arange(11)], np.arange(11)),
        ("cbrt", [np.arange(-200, 200) ** 3], np.arange(-200, 200)),
        ("pow", [np.arange(-4000, 4000), np.full(8000, 2)], np.arange(-4000, 4000) ** 2),
        ("sigmoid", [[0, 18, np.inf, -105]], [0.5, 1, 1, 0]),
        ("tanh", [[9.5, np.inf, -np.inf]], [1, 1, -1]),
        ("erf", [[4, np.inf, -np.inf]], [1, 1, -1]),
        ("cos", [[0]], [1]),
    ],
)
def test_results_that_programs_expect_to_be_exact(opcode, inputs, expected):
    inputs = [np.array(x, np.float32) for x in inputs]
    for processor in AVX512, AVX2, SSE:
        assert_identical(compiled(opcode, inputs, FP32, processor), np.array(expected, np.float32), *inputs)


@pytest.mark.parametrize("opcode", ["sigmoid", "tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(opcode):
    x = np.linspace(-21, 21, 100_000, dtype=np.float32)
    for processor in AVX2, SSE:
        assert np.abs(compiled(opcode, [x], FP32, processor)).max() <= 1


@pytest.mark.parametrize("opcode", [name for name in OPCODES if name != "where"])
def test_everything_else_is_identical_to_the_interpreter(opcode):
    signature = OPCODES[opcode]
    for dtype in signature.dtypes - ({FP32} if opcode in HOT + WIDE else set()):
        inputs = operands(dtype, signature.arity, 5000)
        if dtype in (INT8, UINT8):
            inputs = [grid.ravel() for grid in np.meshgrid(*[every_value(dtype)] * signature.arity)]
        for processor in [AVX2, SSE] if dtype in REALS else [AVX2]:
            actual = compiled(opcode, inputs, dtype, processor)
            assert_identical(actual, elementwise.apply(opcode, *inputs), *inputs, note=dtype)


def test_where_selects_codes():
    condition, a, b = spread(BOOL, 100, 0), random_bits(BF16, 100, 1), random_bits(BF16, 100, 2)
    result = maths.apply("where", NumpyLanes(condition, BOOL, AVX2), *(NumpyLanes(x, BF16, AVX2) for x in (a, b)))
    assert_identical(result.values, elementwise.apply("where", condition, a, b))
