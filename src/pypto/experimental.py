"""Operations that Ascend PyPTO calls experimental."""

from typing import TYPE_CHECKING

from pypto.language.ops.attention import gather_in_l1, gather_in_ub, online_softmax, online_softmax_update
from pypto.language.ops.matrix import transposed_batchmatmul
from pypto.language.ops.shmem import nop, shmem_get, shmem_put
from pypto.language.options import get_operation_options, set_operation_options

# They differ only in which of Ascend's memories holds the local side.
shmem_load, shmem_store = shmem_get, shmem_put

if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    __all__ = [name for name in dir() if name[0].islower() and name not in ("shmem_get", "shmem_put")]
