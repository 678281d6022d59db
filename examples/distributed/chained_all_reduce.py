"""Two all-reduces in one kernel, over two groups: with four ranks, rank 0 sums over {0, 2} and then over {0, 1}.

A new symmetric tensor is all zeros, so neither needs a clearing or a barrier.
"""

import functools

import job
import torch
import torch.distributed as dist

import pypto
from pypto import DT_BF16, DT_FP32, DYNAMIC, STATIC, AtomicType
from pypto import distributed as shmem

ROWS = 8

Rows = pypto.Tensor([DYNAMIC, STATIC], DT_BF16)


def all_reduce(x, valid_shape, group_name, n_pes):
    total = shmem.create_shmem_tensor(group_name, n_pes, DT_FP32, x.shape)
    pypto.set_vec_tile_shapes(*x.shape)
    for peer in range(n_pes):
        added = shmem.shmem_put(x, [0, 0], total, peer, put_op=AtomicType.ADD, pred=[x])
        shmem.shmem_signal(total, 0, 1, x.shape, [0, 0], target_pe=peer, sig_op=AtomicType.ADD, pred=[added])
    arrived = shmem.shmem_wait_until(total, 0, n_pes, x.shape, [0, 0], clear_signal=True, pred=[x])
    me = shmem.my_symbolic_pe(group_name)
    return pypto.cast(shmem.shmem_get(total, me, x.shape, [0, 0], valid_shape=valid_shape, pred=[arrived]), DT_BF16)


@pypto.frontend.jit(new_ir=False)
def chained_all_reduce(x: Rows, halfway: Rows, out: Rows, group_names, group_sizes):
    rows, width = x.shape
    for start in pypto.loop(0, rows, ROWS, name="rows"):
        live = [(rows - start).min(ROWS), width]
        tile = pypto.view(x, [ROWS, width], [start, 0], valid_shape=live)
        first = all_reduce(tile, live, group_names[0], group_sizes[0])
        halfway[start:, :] = first
        out[start:, :] = all_reduce(first, live, group_names[1], group_sizes[1])


def partitions(size: int) -> tuple:
    """The even and the odd ranks, and then neighbours. Two ranks form the same pair twice, rather than sum alone."""
    ranks = list(range(size))
    return [ranks[0::2], ranks[1::2]] if size > 2 else [ranks], [ranks[first : first + 2] for first in ranks[::2]]


@functools.cache
def own_groups() -> tuple[list, list]:
    groups = [job.own_group(partition) for partition in partitions(dist.get_world_size())]
    return [name for name, _ in groups], [size for _, size in groups]


def make_inputs(size: int, small: bool, seed: int = 0) -> list[tuple]:
    torch.manual_seed(seed)
    shape = (2 * ROWS + 3, 24) if small else (13, 256)
    # FP32 adds multiples of 1/64 exactly, so the order in which they arrive cannot matter.
    return [((torch.randint(-255, 256, shape) / 64).bfloat16(),) for _ in range(size)]


def run(x) -> tuple:
    halfway, out = torch.empty_like(x), torch.empty_like(x)
    chained_all_reduce(x, halfway, out, *own_groups())
    return halfway, out


def reference(inputs) -> list[tuple]:
    def summed(values, partition):
        return {rank: sum(values[r].float() for r in group).bfloat16() for group in partition for rank in group}

    first, second = partitions(len(inputs))
    halfway = summed([x for (x,) in inputs], first)
    out = summed(halfway, second)
    return [(halfway[rank], out[rank]) for rank in range(len(inputs))]


def roundings(size: int) -> tuple:
    """The reference rounds where the kernel does."""
    return 0, 0


if __name__ == "__main__":
    job.main(make_inputs, run, reference, roundings)
