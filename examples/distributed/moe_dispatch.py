"""The dispatch of an expert-parallel layer: each token goes to the ranks that hold its experts.

Every rank holds an equal run of the experts. It ends with their rows packed in order of expert, sender and token, and
with each row's origin, (rank, token, choice), by which moe_combine.py sends the results back.
"""

import functools

import job
import torch

import pypto
from pypto import DT_BF16, DT_INT32, STATIC, AtomicType
from pypto import distributed as shmem

TOP_K = 8
EXPERTS = 160
UNUSED = -1  # what stays in the rows beyond the last that arrived

Rows = pypto.Tensor([STATIC, STATIC], DT_BF16)
Table = pypto.Tensor([STATIC, STATIC], DT_INT32)


@functools.cache
def make_kernel(group_name, n_pes):
    @pypto.frontend.jit(new_ir=False)
    def moe_dispatch(x: Rows, choices: Table, rows: Rows, origins: Table, counts: pypto.Tensor([STATIC], DT_INT32)):
        (tokens, width), own_experts = x.shape, counts.shape[0]
        slots = own_experts * n_pes  # one for each expert and sender, with room for all the sender's tokens
        me = shmem.my_symbolic_pe(group_name)
        slot_rows = shmem.create_shmem_tensor(group_name, n_pes, DT_BF16, [slots * tokens, width])
        slot_origins = shmem.create_shmem_tensor(group_name, n_pes, DT_INT32, [slots * tokens, 3])
        slot_counts = shmem.create_shmem_tensor(group_name, n_pes, DT_INT32, [slots, 1])

        pypto.set_vec_tile_shapes(EXPERTS)
        sent = pypto.full([EXPERTS], 0, DT_INT32)
        for t in pypto.loop(tokens, name="tokens"):
            for k in pypto.loop(TOP_K, name="choices"):
                expert = choices[t, k]
                holder, slot = expert // own_experts, expert % own_experts * n_pes + me
                place = [slot * tokens + sent[expert], 0]
                sent[expert] += 1
                origin = pypto.tensor([1, 3], DT_INT32, "origin")
                origin[0, 0], origin[0, 1], origin[0, 2] = me, t, k

                pypto.set_vec_tile_shapes(1, width)
                row_put = shmem.shmem_put(x[t : t + 1, :], place, slot_rows, holder, pred=[x])
                pypto.set_vec_tile_shapes(1, 8)
                origin_put = shmem.shmem_put(origin, place, slot_origins, holder, pred=[origin])
                one = pypto.full([1, 1], 1, DT_INT32)
                counted = shmem.shmem_put(one, [slot, 0], slot_counts, holder, put_op=AtomicType.ADD, pred=[one])
                # No rank knows how many rows it will get, but all know how many are sent in all.
                done = [row_put, origin_put, counted]
                shmem.shmem_signal(slot_counts, 0, 1, target_pe=-1, sig_op=AtomicType.ADD, pred=done)

        pypto.set_vec_tile_shapes(1, 8)
        arrived = shmem.shmem_wait_until(slot_counts, 0, n_pes * tokens * TOP_K, clear_signal=True, pred=[x])
        received = shmem.shmem_get(slot_counts, me, pred=[arrived])
        packed = 0
        for expert in pypto.loop(own_experts, name="experts"):
            first = packed
            for slot in pypto.loop(expert * n_pes, (expert + 1) * n_pes, name="senders"):
                count, place = received[slot, 0], [slot * tokens, 0]  # often no rows at all
                pypto.set_vec_tile_shapes(1, width)
                rows[packed:, :] = pypto.experimental.shmem_load(
                    slot_rows, me, [tokens, width], place, pred=[arrived], valid_shape=[count, width]
                )
                pypto.set_vec_tile_shapes(1, 8)
                origins[packed:, :] = shmem.shmem_get(
                    slot_origins, me, [tokens, 3], place, pred=[arrived], valid_shape=[count, 3]
                )
                packed = packed + count
            counts[expert] = packed - first

    return moe_dispatch


def experts_per_rank(size: int) -> int:
    return -(-EXPERTS // size)


def make_inputs(size: int, small: bool, seed: int = 0) -> list[tuple]:
    torch.manual_seed(seed)
    tokens, width = (5, 40) if small else (8, 5120)
    popularity = torch.rand(EXPERTS) ** 8  # uneven, so that some experts get several rows from one rank
    choices = torch.multinomial(popularity.expand(size * tokens, -1), TOP_K).int()
    return [(torch.randn(tokens, width).bfloat16(), own) for own in choices.chunk(size)]


def run(x, choices) -> tuple:
    name, size = job.everyone()
    capacity = size * choices.numel()
    rows, origins = x.new_full([capacity, x.shape[1]], UNUSED), choices.new_full([capacity, 3], UNUSED)
    counts = choices.new_empty(experts_per_rank(size))
    make_kernel(name, size)(x, choices, rows, origins, counts)
    return rows, origins, counts


def reference(inputs) -> list[tuple]:
    x, choices = (torch.stack(each) for each in zip(*inputs, strict=True))

    def received_by(experts):
        found = [(choices == expert).nonzero() for expert in experts.tolist()]
        origins = torch.cat(found)
        padding = 0, 0, 0, choices.numel() - len(origins)
        padded = (torch.nn.functional.pad(each, padding, value=UNUSED) for each in (x[*origins.T[:2]], origins))
        return *padded, torch.tensor([len(each) for each in found])

    return [received_by(own) for own in torch.arange(len(x) * experts_per_rank(len(x))).chunk(len(x))]


def roundings(size: int) -> tuple:
    return 0, 0, 0


if __name__ == "__main__":
    job.main(make_inputs, run, reference, roundings)
