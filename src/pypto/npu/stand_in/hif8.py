"""HiFloat8, held in `uint8` tensors: a float whose mantissa narrows as its exponent moves away from zero."""

from __future__ import annotations

import itertools

import numpy as np
import torch

from pypto.backends.interpreter.formats import cast
from pypto.ir.dtype import FP32, HF8
from pypto.ir.opcodes import Rounding

MAX = 32768.0

_SIGN = _NAN = 0x80

_VALUES = cast(np.arange(256), HF8, FP32, Rounding.EVEN, False).tolist()
_ASCENDING = sorted(range(_SIGN), key=_VALUES.__getitem__)
# A number rounds to infinity as it would to the next value, 1.5 * MAX.
_MIDPOINTS = [(_VALUES[a] + min(_VALUES[b], 1.5 * MAX)) / 2 for a, b in itertools.pairwise(_ASCENDING)]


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
