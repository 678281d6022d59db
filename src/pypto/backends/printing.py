"""What a `Print` shows, given the bytes that it looks at. Every backend formats through here."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pypto.backends.interpreter.formats import Array, cast, numpy_dtype
from pypto.ir.dtype import BF16, FP32, INT4, INT8, MINIFLOATS, DataType
from pypto.ir.opcodes import Rounding


def corner(memory: Array, dtype: DataType, is_packed: bool, shape: Sequence[int], valid: Sequence[int]) -> Array:
    """The valid elements of the array that `memory` holds. Any that lie past its end read as zero."""
    if is_packed:
        memory = np.stack([memory & 15, memory >> 4], -1).reshape(-1)
    shape = [max(extent, 0) for extent in shape]
    size = math.prod(shape) * dtype.bytes
    whole = memory[:size] if size <= memory.size else np.pad(memory, (0, size - memory.size))
    return whole.view(numpy_dtype(dtype)).reshape(shape)[tuple(slice(max(extent, 0)) for extent in valid)]


def numbers(elements: Array, dtype: DataType) -> Array:
    """Returns `elements`, decoded if NumPy lacks their format."""
    if dtype is INT4:
        return cast(elements, dtype, INT8, Rounding.EVEN, False)
    return cast(elements, dtype, FP32, Rounding.EVEN, False) if dtype is BF16 or dtype in MINIFLOATS else elements


def formatted(text: Iterable[object], array: Array | None, **layout: Any) -> str:
    """Returns the text and then the array, a matrix on lines of its own. `layout` is for `numpy.printoptions`."""
    start = "".join(map(str, text))
    if array is None:
        return start
    with np.printoptions(**layout):
        shown = np.array2string(array)
    return f"{start.rstrip(' ')}\n{shown}" if start.strip() and "\n" in shown else start + shown
