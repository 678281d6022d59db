"""The compiled backends' casts give the interpreter's bits."""

import functools
import itertools

import numpy as np
import pytest
from maths.numpy_lanes import AVX2, SSE, NumpyLanes
from maths.samples import assert_identical, every_value, operands

from pypto.backends import maths
from pypto.backends.interpreter.formats import cast, numpy_dtype
from pypto.ir import dtype as dt
from pypto.ir.opcodes import Rounding

DTYPES = [dtype for dtype in dt.DataType if dtype.label not in ("FP8", "HF4", "BOTTOM")]


def value_of(codes, dtype):
    return cast(codes, dtype, dt.FP64, Rounding.EVEN, False)


def near_ties(bits, rng):
    """`bits` cut short at random places, then moved to each side of the cut."""
    cut = rng.integers(8 * bits.itemsize, size=bits.size).astype(bits.dtype)
    ties = (bits >> cut | 1) << cut
    return np.concatenate([ties - 1, ties, ties + 1])


@functools.cache
def sample(dtype):
    """Values of a dtype that test every target's ties, subnormals and overflow."""
    if dtype.bits <= 8:
        return every_value(dtype)
    rng, storage, unsigned = np.random.default_rng(0), numpy_dtype(dtype), f"u{dtype.bytes}"
    if dtype.bits == 16:
        return rng.choice(every_value(dtype), 2000)
    (values,) = operands(dtype, 1, 500)
    parts = [values, near_ties(values.view(unsigned), rng).view(storage)]
    if dtype.is_float:
        # Powers of two, and the ties and the last values of each format below them.
        edges = np.outer(2.0 ** np.array([7, 8, 15, 16, 31, 32, 63, 64, 128]), 1 - 2.0 ** -np.r_[1:13, 24, 25, 99])
        tiny = np.outer(2.0 ** np.array([-150, -149, -134, -127, -126, -25, -23, -22, -17, -15, -10, -2, -1]), [1, 1.5])
        with np.errstate(over="ignore"):
            marks = np.concatenate([edges.ravel(), tiny.ravel(), [448, 464, 480, 40960]]).astype(storage).view(unsigned)
        around = np.concatenate([marks - 1, marks, marks + 1]).view(storage)
        parts += [around, -around]
    return np.concatenate(parts)


def check(values, source, target, rounding, saturate, processors):
    if source not in dt.FLOATS | dt.MINIFLOATS or not (target.is_int or target is dt.INT4) or saturate:
        specified = values
    else:
        bits = 63 if target.bits == 64 or target is dt.UINT32 else 31
        number = value_of(values, source)
        with np.errstate(invalid="ignore"):
            high = 2.0**64 if target is dt.UINT64 else 2.0**bits - 1
            specified = values[(number >= -(2.0**bits)) & (number < high)]
    expected = cast(specified, source, target, rounding, saturate)
    for processor in processors:
        result = maths.cast(NumpyLanes(specified, source, processor), target, rounding, saturate)
        assert result.dtype is target
        actual = result.values
        if target is dt.BF16 or target in dt.MINIFLOATS:  # NaN has several codes.
            differ = np.flatnonzero(actual != expected)
            both_nan = differ[np.isnan(value_of(actual[differ], target)) & np.isnan(value_of(expected[differ], target))]
            actual[both_nan] = expected[both_nan]
        assert_identical(actual, expected, specified, note=(target, rounding, saturate, processor))


def roundings(target):
    return [Rounding.AWAY] if target is dt.HF8 else list(Rounding)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_pair_in_every_mode(source):
    for target in DTYPES:
        processors = [AVX2, SSE] if {source, target} & {dt.FP16, dt.E5M2} else [AVX2]
        for rounding, saturate in itertools.product(roundings(target), [False, True]):
            if target is not source:
                check(sample(source), source, target, rounding, saturate, processors)


@pytest.mark.parametrize("source", [dt.FP16, dt.BF16, dt.INT16, dt.UINT16], ids=str)
def test_every_16_bit_value(source):
    for target in set(DTYPES) - {source}:
        check(every_value(source), source, target, roundings(target)[0], False, [AVX2, SSE])


@pytest.mark.parametrize("target", sorted(dt.HALVES | dt.MINIFLOATS, key=int), ids=str)
def test_every_value_and_tie_of_a_narrow_format(target):
    grid = value_of(every_value(target), target)
    grid = np.unique(grid[np.isfinite(grid)])
    marks = np.concatenate([grid, (grid[:-1] + grid[1:]) / 2]).astype(np.float32)
    values = np.concatenate([np.nextafter(marks, -np.inf), marks, np.nextafter(marks, np.inf)])
    for rounding in roundings(target):
        check(values, dt.FP32, target, rounding, False, [SSE])
