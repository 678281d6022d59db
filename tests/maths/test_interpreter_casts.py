"""The interpreter's casts, against torch and tables worked out from the formats' definitions."""

import numpy as np
import pytest
import torch
from maths.samples import assert_identical, every_value, operands

from pypto.backends.interpreter.formats import cast, numpy_dtype
from pypto.ir import dtype as dt
from pypto.ir.opcodes import Rounding

pytestmark = pytest.mark.filterwarnings("error")

EVEN, AWAY, FLOOR, CEIL, TRUNC, ODD = Rounding
INF, NAN = np.inf, np.nan
TORCH = {
    dt.FP16: torch.float16,
    dt.BF16: torch.bfloat16,
    dt.E4M3: torch.float8_e4m3fn,
    dt.E5M2: torch.float8_e5m2,
    dt.E8M0: torch.float8_e8m0fnu,
}


def value_of(codes, dtype):
    return cast(codes, dtype, dt.FP32, EVEN, False)


@pytest.mark.parametrize("dtype", TORCH, ids=str)
def test_every_code_has_torchs_value(dtype):
    codes = every_value(dtype)
    assert_identical(value_of(codes, dtype), torch.tensor(codes).view(TORCH[dtype]).float().numpy(), codes)


@pytest.mark.parametrize("dtype", TORCH, ids=str)
def test_rounding_to_even_matches_torch(dtype):
    x = np.concatenate([*operands(dt.FP32, 1, 50_000), *(value_of(every_value(half), half) for half in dt.HALVES)])
    if dtype is dt.E4M3:  # Whether torch saturates depends on its version.
        x = x[np.abs(x) <= 464]
    if dtype is dt.E8M0:  # Torch rounds every subnormal above 2**-127 up.
        x = x[np.abs(x) >= 2.0**-126]
    expected = torch.tensor(x).to(TORCH[dtype]).float().numpy()
    assert_identical(value_of(cast(x, dt.FP32, dtype, EVEN, False), dtype), expected, x)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (dt.E2M1, dict(enumerate([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]))),
        (dt.E1M2, {0: 0, 1: 0.25, 4: 1, 7: 1.75, 9: -0.25, 15: -1.75}),
        (dt.INT4, {0: 0, 7: 7, 8: -8, 15: -1}),
        (dt.HF8, {0x08: 1, 0x18: 0.5, 0x14: 3, 0x2F: 15, 0x39: 0.140625, 0x41: 20, 0x5C: 2**-7, 0x6E: 32768}),
        (dt.HF8, {0x00: 0, 0x01: 2**-22, 0x07: 2**-16, 0x7F: 1.5 * 2**-15, 0x88: -1, 0xEF: -INF, 0x80: NAN}),
    ],
)
def test_codes_of_the_formats_torch_lacks(dtype, values):
    codes, numbers = np.array([*values], np.uint8), np.array([*values.values()], np.float32)
    assert_identical(value_of(codes, dtype), numbers, codes)
    assert_identical(cast(numbers, dt.FP32, dtype, AWAY, False), codes, numbers)


@pytest.mark.parametrize("dtype", sorted((dt.MINIFLOATS | dt.HALVES) - {dt.E8M0}, key=int), ids=str)
def test_each_mode_takes_the_right_neighbour(dtype):
    grid = value_of(every_value(dtype), dtype)
    grid = np.unique(grid[np.isfinite(grid)]).astype(np.float64)
    below, above = grid[:-1], grid[1:]
    tie = (below + above) / 2
    inner, outer = np.where(tie > 0, below, above), np.where(tie > 0, above, below)
    for x, rounding, expected in [
        (tie, AWAY, outer),
        (np.nextafter(tie, inner), AWAY, inner),
        (np.nextafter(tie, outer), EVEN, outer),
        (np.nextafter(tie, inner), EVEN, inner),
        (np.nextafter(above, below), FLOOR, below),
        (np.nextafter(below, above), CEIL, above),
        (np.nextafter(outer, inner), TRUNC, inner),
        *((grid, rounding, grid) for rounding in Rounding),
    ]:
        np.testing.assert_array_equal(value_of(cast(x, dt.FP64, dtype, rounding, False), dtype), expected)


@pytest.mark.parametrize(
    ("source", "target", "rounding", "saturate", "values", "expected"),
    [
        (dt.FP32, dt.INT32, EVEN, False, [4.5, -4.5, 5.5, -0.7], [4, -4, 6, -1]),
        (dt.FP32, dt.INT32, AWAY, False, [4.5, -4.5, 0.49999997, -0.7], [5, -5, 0, -1]),
        (dt.FP32, dt.INT32, FLOOR, False, [4.5, -4.5, 5.5, -0.7], [4, -5, 5, -1]),
        (dt.FP32, dt.INT32, CEIL, False, [4.5, -4.5, 5.5, -0.7], [5, -4, 6, 0]),
        (dt.FP32, dt.INT8, TRUNC, False, [130.9, -200], [-126, 56]),
        (dt.FP32, dt.INT8, TRUNC, True, [130, -200, INF, -INF, NAN], [127, -128, 127, -128, 0]),
        (dt.FP32, dt.UINT32, TRUNC, False, [3e9, -1], [3_000_000_000, 2**32 - 1]),
        (dt.FP32, dt.INT64, TRUNC, True, [2.0**63, -1e30], [2**63 - 1, -(2**63)]),
        (dt.FP64, dt.UINT64, TRUNC, False, [1.5 * 2**63, -1], [3 << 62, 2**64 - 1]),
        (dt.INT32, dt.UINT8, EVEN, False, [257, -1], [1, 255]),
        (dt.INT64, dt.UINT64, EVEN, True, [2**63 - 1, -1], [2**63 - 1, 0]),
        (dt.INT64, dt.FP64, CEIL, False, [2**53 + 1, -(2**63) + 1], [2**53 + 2, -(2**63) + 1024]),
        (dt.INT64, dt.FP32, AWAY, False, [2**62 + 2**38, 2**62 + 2**38 - 1], [2**62 + 2**39, 2**62]),
        (dt.INT64, dt.BF16, EVEN, False, [2**62 + 2**54, 2**62 + 2**54 + 1], [2**62, 2**62 + 2**55]),
        (dt.FP32, dt.FP16, ODD, False, [1, 1.0001, 1.0015, 1e9], [1, 1 + 2**-10, 1 + 2**-10, 65504]),
        (dt.FP32, dt.FP16, FLOOR, False, [1e9, -1e9, INF], [65504, -INF, INF]),
        (dt.FP32, dt.E4M3, EVEN, False, [464, 465, INF], [448, NAN, NAN]),
        (dt.FP32, dt.E4M3, EVEN, True, [465, -INF, NAN], [448, -448, NAN]),
        (dt.FP32, dt.E8M0, FLOOR, False, [0, 1.9, -3, INF], [2.0**-127, 1, 2, NAN]),
        (dt.FP32, dt.HF8, AWAY, False, [40959, 40960, 2.0**-23, -1e-9], [32768, INF, 2.0**-22, 0]),
        (dt.FP32, dt.E2M1X2, EVEN, False, [0.25, 0.75, 5, 100, -INF, NAN], [0, 1, 4, 6, -6, 0]),
        (dt.FP32, dt.BOOL, EVEN, False, [-0.0, 1e-45, NAN], [False, True, True]),
    ],
)
def test_worked_values(source, target, rounding, saturate, values, expected):
    result = cast(np.array(values, numpy_dtype(source)), source, target, rounding, saturate)
    if target is dt.BF16 or target in dt.MINIFLOATS:
        result = value_of(result, target)
    assert_identical(result, np.array(expected, result.dtype), np.array(values))
