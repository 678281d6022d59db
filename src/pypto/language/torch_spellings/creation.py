"""A tensor like another: converted, copied, or filled with a number."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pypto.error import value_error
from pypto.ir import dtype as dt
from pypto.ir.nodes import axes
from pypto.language import ops, tiles
from pypto.language.ops.operands import Scalar
from pypto.language.tensor.tensor import Tensor, require_tensor
from pypto.language.torch_spellings.pieces import cat, stack
from pypto.language.torch_spellings.promotion import AnyDtype, aligned, category, converted
from pypto.language.torch_spellings.shapes import expand, listed
from pypto.language.torch_spellings.table import spell_each, spelling

_CONVERSIONS = {
    "float": dt.FP32,
    "double": dt.FP64,
    "half": dt.FP16,
    "bfloat16": dt.BF16,
    "long": dt.INT64,
    "int": dt.INT32,
    "short": dt.INT16,
    "char": dt.INT8,
    "byte": dt.UINT8,
    "bool": dt.BOOL,
}


@spelling("to")
def to(input: Tensor, *targets: Any, dtype: AnyDtype | None = None, copy: bool = False) -> Tensor:
    """All of a kernel's tensors are on one device, so a device among `targets` changes nothing."""
    for target in targets:
        if isinstance(target, str):
            if target.partition(":")[0] not in ("cpu", "npu", "cuda"):
                value_error(f"{target!r} is no device that kernels run on. A dtype is written as in `torch.float32`")
        elif not isinstance(target, torch.device | int | None):
            dtype = target.dtype if isinstance(target, Tensor) else target
    return ops.clone(converted(input, dtype)) if copy else converted(input, dtype)


@spelling("detach")
def detach(input: Tensor) -> Tensor:
    x = require_tensor(input, "the input of detach").storage.read()
    result = Tensor.of(tiles.detach(x), input.dtype)
    result.contents.sharing.attach(tiles.cast(x, input.dtype), input.contents, axes(x.shape), is_detached=True)
    return result


@spelling("full_like")
def full_like(input: Tensor, fill_value: Scalar, *, dtype: AnyDtype | None = None) -> Tensor:
    return aligned(converted(fill_value, dtype or require_tensor(input, "the input").dtype), input)[0]


@spelling("new_full")
def new_full(input: Tensor, size: Sequence[int], fill_value: Scalar, *, dtype: AnyDtype | None = None) -> Tensor:
    if any(isinstance(extent, int) and extent < 0 for extent in size):
        value_error(f"a shape cannot have a negative extent, got {list(size)}")
    return ops.clone(expand(converted(fill_value, dtype or input.dtype), list(size) or [1]))


@spelling("new_tensor")
def new_tensor(input: Tensor, data: Any, *, dtype: AnyDtype | None = None) -> Tensor:
    if not isinstance(data, list | tuple):
        return ops.clone(detach(converted(data, dtype or input.dtype)))
    join = stack if data and isinstance(data[0], list | tuple) else cat
    return join([new_tensor(input, each, dtype=dtype) for each in data])


def _like(value: int) -> Callable[..., Tensor]:
    return lambda input, *, dtype=None: full_like(input, value, dtype=dtype)


def _new(value: int) -> Callable[..., Tensor]:
    return lambda input, *extents, size=(), dtype=None: new_full(input, listed(*extents or size), value, dtype=dtype)


def _converting(dtype: dt.DataType) -> Callable[[Tensor], Tensor]:
    return lambda input: converted(input, dtype)


spell_each({name: _converting(dtype) for name, dtype in _CONVERSIONS.items()})
spell_each(
    {
        "type": lambda input, dtype: converted(input, dtype),
        "type_as": lambda input, other: converted(input, require_tensor(other, "other").dtype),
        "clone": ops.clone,
        "contiguous": lambda input: input,
        "is_floating_point": lambda input: category(input.dtype) == category(dt.FP32),
        "element_size itemsize": lambda input: input.dtype.bytes,
        "zeros_like empty_like": _like(0),
        "ones_like": _like(1),
        "new_zeros new_empty": _new(0),
        "new_ones": _new(1),
    }
)
