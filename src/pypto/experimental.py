"""Operations that Ascend PyPTO calls experimental."""

from __future__ import annotations

from collections.abc import Sequence

from pypto.language.ops.attention import gather_in_l1, gather_in_ub, online_softmax, online_softmax_update
from pypto.language.ops.matrix import transposed_batchmatmul
from pypto.language.ops.shmem import shmem_get, shmem_put, token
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

# They differ only in which of Ascend's memories holds the local side.
shmem_load, shmem_store = shmem_get, shmem_put


def nop(in_tensors: Sequence[Tensor]) -> Tensor:
    """A token that comes after all of `in_tensors`, which program order already ensures. Its value means nothing."""
    return token(in_tensors, "in_tensors")
