"""The end of a tensor-parallel block: matmul, all-reduce, residual add and RMSNorm.

Each rank has a slice of the product's inner axis, and adds its part of the product into every rank's total.
"""

import job
import torch
import torch.nn.functional as F

import pypto
from pypto import DT_BF16, DT_FP32, DYNAMIC, STATIC, AtomicType
from pypto import distributed as shmem

ROWS = 8
EPSILON = 1e-5

Rows = pypto.Tensor([DYNAMIC, STATIC], DT_BF16)
Matrix = pypto.Tensor([STATIC, STATIC], DT_BF16)


@pypto.frontend.jit(new_ir=False)
def matmul_all_reduce(
    x: Rows, weight: Matrix, residual: Rows, gamma: Matrix, out: Rows, residual_out: Rows, group_name, n_pes
):
    tile = [ROWS, weight.shape[0]]
    me = shmem.my_symbolic_pe(group_name)
    for start in pypto.loop(0, x.shape[0], ROWS, name="rows"):
        total = shmem.create_shmem_tensor(group_name, n_pes, DT_BF16, tile)
        barrier = shmem.create_shmem_signal(group_name, n_pes)
        rows = x[start : start + ROWS, :]

        pypto.set_vec_tile_shapes(*tile)
        cleared = shmem.shmem_clear_data(total, tile, [0, 0], pred=[rows])
        ready = shmem.shmem_barrier_all(barrier, [cleared])

        pypto.set_cube_tile_shapes([ROWS, ROWS], [128, 256], [256, 512])
        part = pypto.matmul(rows, weight, DT_BF16, b_trans=True)
        for peer in range(n_pes):
            added = shmem.shmem_put(part, [0, 0], total, peer, put_op=AtomicType.ADD, pred=[ready])
            shmem.shmem_signal(total, peer, 1, tile, [0, 0], target_pe=peer, sig_op=AtomicType.ADD, pred=[added])
        arrived = shmem.shmem_wait_until(
            total, me, n_pes, tile, [0, 0], cmp=pypto.OpType.EQ, clear_signal=True, pred=[rows]
        )

        pypto.set_vec_tile_shapes(1, tile[1])
        reduced = pypto.experimental.shmem_load(total, me, tile, [0, 0], pred=[arrived], valid_shape=tile)
        hidden = pypto.cast(reduced, DT_FP32) + pypto.cast(residual[start : start + ROWS, :], DT_FP32)
        root_mean_square = pypto.sqrt(pypto.sum(hidden * hidden, -1, keepdim=True) / tile[1] + EPSILON)
        out[start:, :] = pypto.cast(hidden / root_mean_square * pypto.cast(gamma, DT_FP32), DT_BF16)
        residual_out[start:, :] = pypto.cast(hidden, DT_BF16)


def make_inputs(size: int, small: bool, seed: int = 0) -> list[tuple]:
    torch.manual_seed(seed)
    rows, depth, width = (ROWS + 5, 48, 80) if small else (ROWS, 1536, 5120)
    residual, gamma = torch.randn(rows, width).bfloat16(), (1 + torch.randn(1, width) / 10).bfloat16()
    slices = [(torch.randn(rows, depth), torch.randn(width, depth) / depth**0.5) for _ in range(size)]
    return [(x.bfloat16(), weight.bfloat16(), residual, gamma) for x, weight in slices]


def run(x, weight, residual, gamma) -> tuple:
    out, residual_out = torch.empty_like(residual), torch.empty_like(residual)
    matmul_all_reduce(x, weight, residual, gamma, out, residual_out, *job.everyone())
    return out, residual_out


def reference(inputs) -> list[tuple]:
    total = sum(x.float() @ weight.float().T for x, weight, _, _ in inputs)
    _, _, residual, gamma = inputs[0]
    hidden = total + residual.float()
    return [(F.rms_norm(hidden, hidden.shape[1:], eps=EPSILON) * gamma.float(), hidden)] * len(inputs)


def roundings(size: int) -> tuple:
    """About one for all the parts, which are smaller than their sum; one for each addition; one for the output."""
    return size + 1, size + 1


if __name__ == "__main__":
    job.main(make_inputs, run, reference, roundings)
