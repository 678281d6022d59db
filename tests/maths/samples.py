"""Inputs for the maths tests, and ways to compare results."""

from __future__ import annotations

import functools

import numpy as np

from pypto.backends.interpreter.formats import Array, numpy_dtype
from pypto.ir.dtype import BOOL, FP32, DataType

_LANDMARKS = [0, 1e-45, 2.0**-126, 0.5, 1, 1.5, 2, 3, 4, 7, 10, 100, 2.0**24, 2.0**31, 1e30, 3.4028235e38, np.inf]


def random_bits(dtype: DataType, count: int, seed: int = 0) -> Array:
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.bytes), numpy_dtype(dtype))


def every_value(dtype: DataType) -> Array:
    """All codes of a dtype of at most 16 bits."""
    return np.arange(2 if dtype is BOOL else 1 << dtype.bits).astype(f"u{dtype.bytes}").view(numpy_dtype(dtype))


def landmarks(dtype: DataType) -> Array:
    """The values at which functions have special cases."""
    if dtype is BOOL:
        return every_value(dtype)
    if dtype.is_float:
        return np.array([*_LANDMARKS, *np.negative(_LANDMARKS), np.nan], numpy_dtype(dtype))
    low, high = dtype.int_range
    near_widths = [width + step for width in (8, 16, 32, 64) for step in (-1, 0, 1)]
    values = [*range(-4, 5), *near_widths, -9, -100, low, low + 1, high // 2, high // 2 + 1, high - 1, high]
    return np.array([dtype.wrap(value) for value in values], numpy_dtype(dtype))


def spread(dtype: DataType, count: int, seed: int) -> Array:
    """Random values: some from the whole range, and more of the sizes that programs use."""
    rng = np.random.default_rng(seed)
    if dtype is BOOL:
        return rng.random(count) < 0.5
    anywhere = random_bits(dtype, count, seed)
    if dtype.is_int:
        return anywhere >> rng.integers(dtype.bits, size=count).astype(anywhere.dtype)
    usual = rng.uniform(-1, 1, count) * rng.choice([2.0**-10, 0.125, 1, 2, 5, 20, 150, 2.0**23], count)
    return np.where(rng.random(count) < 0.3, anywhere, usual.astype(anywhere.dtype))


@functools.cache
def operands(dtype: DataType, arity: int, count: int) -> list[Array]:
    """Every combination of landmarks, then `count` random values."""
    grids = np.meshgrid(*[landmarks(dtype)] * arity)
    return [np.concatenate([grid.ravel(), spread(dtype, count, seed)]) for seed, grid in enumerate(grids)]


def ulp_error(actual: Array, exact: Array) -> Array:
    """The distance of FP32 results from FP64 ones. A wrong NaN, infinity or sign is infinitely far."""
    assert actual.dtype == numpy_dtype(FP32)
    with np.errstate(all="ignore"):
        ulp = np.ldexp(1.0, np.frexp(np.maximum(np.abs(exact), 2.0**-126))[1] - 24)
        error = np.abs(actual - exact) / ulp
        error[np.isnan(error) | (np.signbit(actual) != np.signbit(exact)) | ((exact == 0) & (actual != 0))] = np.inf
        error[(np.isnan(actual) & np.isnan(exact)) | (np.isinf(actual) & (actual == exact.astype(np.float32)))] = 0
    return np.asarray(error)


def assert_identical(actual: Array, expected: Array, *inputs: Array, note: object = "") -> None:
    """The same dtype and bits, but that all NaNs are alike."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    bits = f"u{actual.itemsize}"
    wrong = np.flatnonzero((actual.view(bits) != expected.view(bits)) & ~(np.isnan(actual) & np.isnan(expected)))[:5]
    assert not wrong.size, f"{note}: {[x[wrong] for x in inputs]} gave {actual[wrong]}, not {expected[wrong]}"
