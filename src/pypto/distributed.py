"""Kernels that exchange tiles with other processes, through symmetric memory."""

from pypto.language.ops.shmem import (
    create_shmem_signal,
    create_shmem_tensor,
    my_symbolic_pe,
    shmem_barrier_all,
    shmem_clear_data,
    shmem_clear_signal,
    shmem_get,
    shmem_put,
    shmem_signal,
    shmem_view,
    shmem_wait_until,
)
from pypto.language.tensor.symmetric import ShmemTensor
