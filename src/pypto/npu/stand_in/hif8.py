"""HiFloat8, held in `uint8` tensors: a float whose mantissa narrows as its exponent moves away from zero."""

from __future__ import annotations

import enum
import itertools
import math

import torch


class Marker(enum.Enum):
    """Stands for a dtype that torch lacks, in arguments only."""

    hifloat8 = "hifloat8"


hifloat8 = Marker.hifloat8

MAX = 32768.0

_SIGN = _NAN = 0x80
_INFINITY = 0x6F

# (prefix of the seven low bits, mantissa bits, exponent bits after the exponent's sign), widest exponents first
_LAYOUTS = ((0b11_00000, 1, 3), (0b10_00000, 2, 2), (0b01_00000, 3, 1), (0b001_0000, 3, 0))


def _magnitude(code: int) -> float:
    """The value of seven bits, with infinity's code read as the ordinary number that it displaces."""
    for prefix, mantissa_bits, exponent_bits in _LAYOUTS:
        if code >= prefix:
            exponent_field, mantissa = divmod(code - prefix, 1 << mantissa_bits)
            negative, offset = divmod(exponent_field, 1 << exponent_bits)
            exponent = (1 << exponent_bits) + offset
            return math.ldexp(1 + mantissa / (1 << mantissa_bits), -exponent if negative else exponent)
    if code >= 0b0001_000:
        return code / 8
    return math.ldexp(1, code - 23) if code else 0.0


_ASCENDING = sorted(range(128), key=_magnitude)
_MIDPOINTS = [(_magnitude(a) + _magnitude(b)) / 2 for a, b in itertools.pairwise(_ASCENDING)]
_POSITIVE = [math.inf if code == _INFINITY else _magnitude(code) for code in range(128)]
_VALUES = [*_POSITIVE, math.nan, *(-value for value in _POSITIVE[1:])]


def decode(codes: torch.Tensor) -> torch.Tensor:
    """The FP32 values of `codes`."""
    return torch.tensor(_VALUES, dtype=torch.float32, device=codes.device)[codes.view(torch.uint8).long()]


def encode(x: torch.Tensor) -> torch.Tensor:
    """The nearest codes, with ties away from zero. From 40960 up, that is infinity."""
    x = x.detach().float().contiguous()
    rank = torch.bucketize(x.abs(), x.new_tensor(_MIDPOINTS), right=True)
    codes = x.new_tensor(_ASCENDING, dtype=torch.uint8)[rank]
    # There is no negative zero: its code means NaN.
    return torch.where((x < 0) & (codes != 0), codes | _SIGN, codes).masked_fill(x.isnan(), _NAN)
