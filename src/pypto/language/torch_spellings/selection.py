"""Choosing between values, by a mask, by bounds or by position."""

from __future__ import annotations

from pypto.error import value_error
from pypto.ir.expr import ONE
from pypto.language import ops, padding, tiles
from pypto.language.ops.operands import Operand, require_broadcasts_to
from pypto.language.tensor.tensor import Tensor, rounded
from pypto.language.torch_spellings.arithmetic import equal_elements
from pypto.language.torch_spellings.promotion import aligned, converted, elementwise, result_type
from pypto.language.torch_spellings.surrogates import constant_where
from pypto.language.torch_spellings.table import spelling


@spelling("where")
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    dtype = result_type(input, other)
    operands = aligned(condition, converted(input, dtype), converted(other, dtype))
    result = ops.where(*operands)
    if all(isinstance(each, Tensor) and each.storage.shape != (ONE,) for each in (input, other)):
        return result
    # A number takes the shape of the other operands, so it makes no data of their padding.
    return Tensor.of(padding.padded_like(rounded(result), *map(rounded, operands)))


@spelling("masked_fill", ranks={"value": [0]})
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(mask, converted(value, input.dtype), input)


@spelling("clamp clip")
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Raises elements to `min`, then lowers them to `max`."""
    limits = [(limit, bound) for limit, bound in ((ops.maximum, min), (ops.minimum, max)) if bound is not None]
    if not limits:
        value_error("at least one of min and max must be given")
    dtype = result_type(input, *(bound for _, bound in limits))
    if isinstance(low := min, Tensor) and low.dtype.is_float and max is not None:
        # In torch neither of two equal bounds gets the gradient of an element below them.
        limits[0] = ops.maximum, constant_where(lambda: equal_elements(low, max), low)
    for limit, bound in limits:
        with tiles.ties_to("first"):
            input = elementwise(limit, input, bound, dtype=dtype)
    return input


@spelling("copy_")
def copy_into(input: Tensor, src: Operand) -> Tensor:
    if not (isinstance(src, Tensor) or input.storage.is_static):
        ops.indexing.write(input, slice(None), src)
        return input
    if not (isinstance(src, Tensor) and src.dtype is input.dtype and src.storage.shape == input.storage.shape):
        src = converted(src, input.dtype)
        require_broadcasts_to(rounded(src), rounded(input), "the value")
        src, _ = aligned(src, input)
    elif src.storage.is_tile:
        aligned(src, input)  # for its check of their lengths
    input.move(src)
    return input


spelling("clamp_min")(lambda input, min: clamp(input, min=min))
spelling("clamp_max")(lambda input, max: clamp(input, max=max))
spelling("tril")(ops.tril)
spelling("triu")(ops.triu)
spelling("fill_", ranks={"value": [0]})(lambda input, value: copy_into(input, value))
spelling("zero_")(lambda input: copy_into(input, 0))
