"""Operations that Ascend PyPTO calls experimental."""

from __future__ import annotations

from collections.abc import Sequence

from pypto.error import type_error
from pypto.ir.dtype import INT32
from pypto.language import tiles
from pypto.language.ops.attention import gather_in_l1, gather_in_ub, online_softmax, online_softmax_update
from pypto.language.ops.matrix import transposed_batchmatmul
from pypto.language.ops.shmem import shmem_load, shmem_store
from pypto.language.options import get_operation_options, set_operation_options
from pypto.language.tensor import Tensor

__all__ = [
    "gather_in_l1",
    "gather_in_ub",
    "get_operation_options",
    "nop",
    "online_softmax",
    "online_softmax_update",
    "set_operation_options",
    "shmem_load",
    "shmem_store",
    "transposed_batchmatmul",
]


def nop(in_tensors: Sequence[Tensor]) -> Tensor:
    """A token that comes after all of `in_tensors`, which program order already ensures. Its value means nothing."""
    if not isinstance(in_tensors, list | tuple) or not all(isinstance(each, Tensor) for each in in_tensors):
        type_error(f"in_tensors must be a list of pypto.Tensors, got {in_tensors!r}")
    return Tensor.of(tiles.fill(0, INT32, (1, 1)))
