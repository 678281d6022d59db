"""Empty operands. A tile has no empty axis, so one is read as an axis of extent 1 whose element is not valid."""

from __future__ import annotations

from collections.abc import Sequence

from pypto.error import value_error
from pypto.ir.expr import ZERO
from pypto.language.scalars.integers import SymInt
from pypto.language.tensor.tensor import Tensor

# These have a value over no elements, or take none from the operand that is empty.
_DEFINED_ON_NOTHING = """
    sum prod mean var std var_mean std_mean norm vector_norm linalg_norm logsumexp any all count_nonzero nansum nanmean
    trace dot vdot matmul mm bmm mv inner linear addmm addmv baddbmm einsum tensordot searchsorted bucketize cat concat
    concatenate hstack vstack row_stack column_stack pad diag diag_embed to type_as new_zeros new_ones new_empty
    new_full new_tensor scatter scatter_add scatter_reduce index_add index_copy index_fill index_put
"""
# These too, but they broadcast, and an empty axis does not.
_DEFINED_IF_ALL_ARE_EMPTY = """
    dist cosine_similarity mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy kl_div nll_loss
    binary_cross_entropy_with_logits cross_entropy
"""


def sizes_of(tensor: Tensor) -> list[SymInt]:
    """Returns the shape, with 0 for each axis that stands for an empty one."""
    if (tile := tensor.contents.latest_tile()) is None:
        return tensor.shape
    return [0 if (extent, valid) == (1, ZERO) else extent for extent, valid in zip(tile.shape, tile.valid, strict=True)]


def has_empty_axis(sizes: Sequence[SymInt]) -> bool:
    return any(isinstance(size, int) and not size for size in sizes)


def is_empty(tensor: Tensor) -> bool:
    """Returns whether the tensor is known, while compiling, to have an axis of length 0."""
    return has_empty_axis(sizes_of(tensor))


def refuse_invented_elements(name: str, what: str, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Refuses a result that has elements, though an operand had none to give."""
    if not any(map(is_empty, operands)) or name.removesuffix("_") in _DEFINED_ON_NOTHING.split():
        return
    if all(map(is_empty, operands)) and name in _DEFINED_IF_ALL_ARE_EMPTY.split():
        return
    if not all(is_empty(result) or any(result is each for each in operands) for result in results):
        refuse_empty(what, *operands)


def refuse_empty(what: str, *operands: Tensor) -> None:
    for empty in filter(is_empty, operands):
        value_error(f"{what} cannot take a tensor of shape {sizes_of(empty)}. Skip the call when there are no elements")
