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
from pypto.language.tensor.views import is_contiguous
from pypto.language.torch_spellings.arguments import listed
from pypto.language.torch_spellings.pieces import cat, stack
from pypto.language.torch_spellings.promotion import AnyDtype, aligned, category, converted
from pypto.language.torch_spellings.rules import counts_elements, like, moves_elements, no_sizes_in
from pypto.language.torch_spellings.shapes import expand
from pypto.language.torch_spellings.sharing import written
from pypto.language.torch_spellings.table import spelling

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


@spelling("to", zero_dim=like("input"), empty="any", is_view=True)
def to(input: Tensor, *targets: Any, dtype: AnyDtype | None = None, copy: bool = False) -> Tensor:
    """Converts to a dtype. All of a kernel's tensors are on one device, so a device among `targets` changes nothing."""
    for target in targets:
        if isinstance(target, str):
            if target.partition(":")[0] not in ("cpu", "npu", "cuda"):
                value_error(f"{target!r} is no device that kernels run on. A dtype is written as in `torch.float32`")
        elif not isinstance(target, torch.device | torch.memory_format | int | None):
            dtype = target.dtype if isinstance(target, Tensor) else target
    copy |= any([each for each in targets if isinstance(each, bool)][1:])  # it follows `non_blocking`
    return ops.clone(converted(input, dtype)) if copy else converted(input, dtype)


@spelling("detach", is_view=True)
def detach(input: Tensor) -> Tensor:
    x = require_tensor(input, "the input of detach").storage.read()
    result = Tensor.of(tiles.detach(x), input.dtype)
    result.contents.sharing.attach(tiles.cast(x, input.dtype), input.contents, axes(x.shape), is_detached=True)
    return result


@spelling("full_like", trim=counts_elements)
def full_like(input: Tensor, fill_value: Scalar, *, dtype: AnyDtype | None = None) -> Tensor:
    return aligned(converted(fill_value, dtype or require_tensor(input, "the input").dtype), input)[0]


@spelling("new_full", zero_dim=no_sizes_in("size"), empty="any")
def new_full(input: Tensor, size: Sequence[int], fill_value: Scalar, *, dtype: AnyDtype | None = None) -> Tensor:
    if any(isinstance(extent, int) and extent < 0 for extent in size):
        value_error(f"a shape cannot have a negative extent, got {list(size)}")
    return ops.clone(expand(converted(fill_value, dtype or input.dtype), list(size) or [1]))


@spelling("new_tensor", zero_dim=lambda given: not isinstance(given["data"], list | tuple), empty="any")
def new_tensor(input: Tensor, data: Any, *, dtype: AnyDtype | None = None) -> Tensor:
    if not isinstance(data, list | tuple):
        return ops.clone(detach(converted(data, dtype or input.dtype)))
    join = stack if data and isinstance(data[0], list | tuple) else cat
    return join([new_tensor(input, each, dtype=dtype) for each in data])


@spelling("contiguous", is_view=True)
def contiguous(input: Tensor) -> Tensor:
    link = input.contents.sharing.link
    return ops.clone(input) if link and not is_contiguous(link) else input


@spelling("type_as", zero_dim=like("input"), empty="any", is_view=True)
def type_as(input: Tensor, other: Tensor) -> Tensor:
    return converted(input, other.dtype)


def _filled_like(value: int) -> Callable[..., Tensor]:
    return lambda input, *, dtype=None: full_like(input, value, dtype=dtype)


def _new(value: int) -> Callable[..., Tensor]:
    return lambda input, *extents, size=(), dtype=None: new_full(input, listed(*extents or size), value, dtype=dtype)


def _converting(dtype: dt.DataType) -> Callable[[Tensor], Tensor]:
    return lambda input: converted(input, dtype)


for name, dtype in _CONVERSIONS.items():
    spelling(name, is_view=True)(_converting(dtype))
spelling("type", is_view=True)(lambda input, dtype: converted(input, dtype))
spelling("clone")(ops.clone)
spelling("detach_")(lambda input: written(detach(input), input))
spelling("is_floating_point")(lambda input: category(input.dtype) == category(dt.FP32))
spelling("element_size")(lambda input: input.dtype.bytes)
spelling("itemsize", is_property=True)(lambda input: input.dtype.bytes)
spelling("zeros_like empty_like", trim=moves_elements)(_filled_like(0))
spelling("ones_like", trim=counts_elements)(_filled_like(1))
spelling("new_zeros new_empty", zero_dim=no_sizes_in("extents", "size"), empty="any")(_new(0))
spelling("new_ones", zero_dim=no_sizes_in("extents", "size"), empty="any")(_new(1))
