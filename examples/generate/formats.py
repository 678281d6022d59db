"""How a weight is stored: as floats, or as 8-bit or 4-bit codes with an FP16 scale for each group of 32 inputs."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import pypto
from pypto import DT_FP16, DT_FP32, DT_INT8, DT_UINT8, DYNAMIC, STATIC, Tensor

FORMATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8, "int4": torch.uint8}
GROUP = 32

Groups = Tensor([DYNAMIC, STATIC, STATIC])  # outputs, groups, and what a group holds


class Weight(NamedTuple):
    """Floats are `[outputs, inputs]`, with no scales. Byte `i` of a 4-bit group has codes `i` and `i + 16`."""

    codes: torch.Tensor
    scales: torch.Tensor | None = None

    @classmethod
    def encode(cls, matrix: torch.Tensor, dtype: torch.dtype, importance: torch.Tensor) -> "Weight":
        """`importance` says what an error costs in each column of `matrix`."""
        if dtype.is_floating_point:
            return cls(matrix.to(dtype))
        groups, importance = (
            F.pad(x, [0, -x.shape[-1] % GROUP]).unflatten(-1, [-1, GROUP]) for x in (matrix, importance)
        )
        codes = torch.empty(*groups.shape[:2], GROUP if dtype == torch.int8 else GROUP // 2, dtype=dtype)
        scales = torch.empty(*groups.shape[:2], 1, dtype=torch.float16)
        quantise(groups, importance, codes, scales)
        return cls(codes, scales)

    @classmethod
    def stack(cls, weights: Iterable["Weight"]) -> "Weight":
        codes, scales = zip(*weights, strict=True)
        return cls(torch.stack(codes), None if scales[0] is None else torch.stack(scales))


def dequantise(codes, scales):
    if scales is None:
        return codes
    if codes.dtype == DT_UINT8:
        nibbles = pypto.concat([pypto.bitwise_and(codes, 15), pypto.bitwise_right_shift(codes, 4)], -1)
        levels = pypto.cast(nibbles, DT_FP32) - 8
    else:
        levels = pypto.cast(codes, DT_FP32)
    return pypto.reshape(levels * pypto.cast(scales, DT_FP32), [codes.shape[0], -1])


def nearest_levels(groups, scale, limit):
    return pypto.clip(pypto.round(groups * pypto.where(scale == 0, 0.0, 1 / scale)), -limit, limit - 1)


def best_scale(groups, importance, limit):
    """Tries several levels for each column's extreme, fits a scale to each by least squares, and keeps the closest."""
    high, low = pypto.amax(groups, 0, keepdim=True), pypto.amin(groups, 0, keepdim=True)
    extreme = pypto.where(high > -low, high, low)
    best, explained = extreme / -limit, pypto.full(extreme.shape, 0.0, DT_FP32)
    for quarters in range(-4, 5):
        levels = nearest_levels(groups, extreme / (quarters / 4 - limit), limit)
        covariance = pypto.sum(importance * levels * groups, 0, keepdim=True)
        scale = covariance / pypto.sum(importance * levels * levels, 0, keepdim=True)
        better = scale * covariance > explained
        best, explained = pypto.where(better, scale, best), pypto.where(better, scale * covariance, explained)
    return best


@pypto.frontend.jit
def quantise(matrix: Groups, importance: Tensor, codes: Groups, scales: Groups):
    limit = 128.0 if codes.dtype == DT_INT8 else 8.0
    for row in pypto.loop(matrix.shape[0]):
        groups = pypto.transpose(matrix[row], 0, 1)
        scale = pypto.cast(best_scale(groups, pypto.transpose(importance, 0, 1), limit), DT_FP16)
        levels = nearest_levels(groups, pypto.cast(scale, DT_FP32), limit)
        if codes.dtype == DT_UINT8:
            levels = (levels[: GROUP // 2] + 8) + (levels[GROUP // 2 :] + 8) * 16
        codes[row] = pypto.cast(pypto.transpose(levels, 0, 1), codes.dtype)
        scales[row] = pypto.transpose(scale, 0, 1)
