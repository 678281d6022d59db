"""All-gather, then matmul: every rank collects the rows of all, and multiplies them by its own weight."""

import job
import torch

import pypto
from pypto import DT_BF16, STATIC
from pypto import distributed as shmem

Matrix = pypto.Tensor([STATIC, STATIC], DT_BF16)


@pypto.frontend.jit(new_ir=False)
def all_gather_matmul(x: Matrix, weight: Matrix, gathered: Matrix, out: Matrix, group_name, n_pes):
    rows, depth = block = x.shape
    me = shmem.my_symbolic_pe(group_name)
    inbox = shmem.create_shmem_tensor(group_name, n_pes, DT_BF16, [n_pes * rows, depth])
    barrier = shmem.create_shmem_signal(group_name, n_pes)

    pypto.set_vec_tile_shapes(rows, depth)
    cleared = shmem.shmem_clear_data(inbox, [n_pes * rows, depth], [0, 0], pred=[x])
    ready = shmem.shmem_barrier_all(barrier, [cleared])  # or a peer's rows could arrive before the clearing

    # Each turn waits for one peer, so all ranks must take the peers in the same order.
    for peer in range(n_pes):
        mine, theirs = [me * rows, 0], [peer * rows, 0]
        sent = shmem.shmem_put(x, mine, inbox, peer, pred=[ready])
        shmem.shmem_signal(inbox, peer, 1, block, mine, target_pe=peer, sig_op=pypto.AtomicType.SET, pred=[sent])
        arrived = shmem.shmem_wait_until(inbox, me, 1, block, theirs, clear_signal=True, pred=[ready])
        gathered[peer * rows :, :] = pypto.experimental.shmem_load(inbox, me, block, theirs, pred=[arrived])

    pypto.set_cube_tile_shapes([16, 16], [256, 512], [256, 256])
    out[:] = pypto.matmul(gathered, weight, DT_BF16, b_trans=True)


def make_inputs(size: int, small: bool, seed: int = 0) -> list[tuple]:
    torch.manual_seed(seed)
    depth, width = (48, 80) if small else (1536, 5120)
    return [
        (torch.randn(8, depth).bfloat16(), (torch.randn(width, depth) / depth**0.5).bfloat16()) for _ in range(size)
    ]


def run(x, weight) -> tuple:
    name, size = job.everyone()
    gathered, out = x.new_empty(size * len(x), x.shape[1]), x.new_empty(size * len(x), len(weight))
    all_gather_matmul(x, weight, gathered, out, name, size)
    return gathered, out


def reference(inputs) -> list[tuple]:
    gathered = torch.cat([x for x, _ in inputs])
    return [(gathered, gathered.float() @ weight.float().T) for _, weight in inputs]


def roundings(size: int) -> tuple:
    return 0, 1


if __name__ == "__main__":
    job.main(make_inputs, run, reference, roundings)
