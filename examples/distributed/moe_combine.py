"""The combine of an expert-parallel layer: each expert's result returns to its token, which takes a weighted sum.

A row's origin is (rank, token, choice), as moe_dispatch.py records it. Inactive tokens were never dispatched.
"""

import job
import torch

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT32, STATIC
from pypto import distributed as shmem

TOP_K = 8


@pypto.frontend.jit(new_ir=False)
def moe_combine(
    rows: pypto.Tensor([STATIC, STATIC], DT_BF16),  # [capacity, width]
    origins: pypto.Tensor([STATIC, 3], DT_INT32),
    row_count: pypto.Tensor([1], DT_INT32),  # how much of the capacity is used
    gates: pypto.Tensor([STATIC, TOP_K], DT_FP32),
    is_active: pypto.Tensor([STATIC], DT_INT32),
    out: pypto.Tensor([STATIC, STATIC], DT_BF16),  # [tokens, width]
    group_name,
    n_pes,
):
    tokens, width = out.shape
    me = shmem.my_symbolic_pe(group_name)
    inbox = shmem.create_shmem_tensor(group_name, n_pes, DT_BF16, [tokens * TOP_K, width])

    pypto.set_vec_tile_shapes(1, width)
    for r in pypto.loop(row_count[0], name="send"):
        home, t, k = origins[r, 0], origins[r, 1], origins[r, 2]
        sent = shmem.shmem_put(rows[r : r + 1, :], [t * TOP_K + k, 0], inbox, home, pred=[rows])
        # A token's rows share one counter, that of row t, so that it need wait only once.
        shmem.shmem_signal(inbox, 0, 1, [1, width], [t, 0], target_pe=home, sig_op=pypto.AtomicType.ADD, pred=[sent])

    for t in pypto.loop(tokens, name="sum"):
        pypto.set_vec_tile_shapes(1, width)
        arrived = pypto.tensor([1, 1], DT_INT32, "arrived")
        if is_active[t] == 1:
            arrived[:] = shmem.shmem_wait_until(inbox, 0, TOP_K, [1, width], [t, 0], clear_signal=True, pred=[rows])
        # Nothing is sent to an inactive token, so it sums the zeros that the inbox began with.
        pypto.set_vec_tile_shapes(TOP_K, 256)
        results = shmem.shmem_get(inbox, me, [TOP_K, width], [t * TOP_K, 0], pred=[arrived])
        weighted = pypto.cast(results, DT_FP32) * pypto.reshape(gates[t : t + 1, :], [TOP_K, 1])
        out[t:, :] = pypto.cast(pypto.sum(weighted, 0, keepdim=True), DT_BF16)


def make_inputs(size: int, small: bool, seed: int = 0) -> list[tuple]:
    torch.manual_seed(seed)
    tokens, width = (6, 40) if small else (256, 5120)
    gates = torch.nn.functional.normalize(torch.rand(size, tokens, TOP_K) + 0.5, p=1, dim=-1)
    is_active = torch.rand(size, tokens) < 0.75
    origins = is_active[..., None].expand_as(gates).nonzero().int()
    origins = origins[torch.randperm(len(origins))]
    holders = torch.randint(size, [len(origins)])
    capacity = 2 * tokens * TOP_K

    def held_by(rank):
        own = origins[holders == rank]
        padded = torch.nn.functional.pad(own, [0, 0, 0, capacity - len(own)])
        return torch.randn(capacity, width, dtype=torch.bfloat16), padded, torch.tensor([len(own)], dtype=torch.int32)

    return [(*held_by(rank), gates[rank], is_active[rank].int()) for rank in range(size)]


def run(rows, origins, row_count, gates, is_active) -> tuple:
    out = rows.new_empty(len(gates), rows.shape[1])
    moe_combine(rows, origins, row_count, gates, is_active, out, *job.everyone())
    return (out,)


def reference(inputs) -> list[tuple]:
    gates = torch.stack([gates for *_, gates, _ in inputs])
    size, tokens, _ = gates.shape
    out = torch.zeros(size * tokens, inputs[0][0].shape[1])
    for rows, origins, count, _, _ in inputs:
        home, t, k = origins[:count].T
        out.index_add_(0, home * tokens + t, rows[:count] * gates[home, t, k, None])
    return [(own,) for own in out.chunk(size)]


def roundings(size: int) -> tuple:
    return (1,)


if __name__ == "__main__":
    job.main(make_inputs, run, reference, roundings)
