"""What one rank may count on seeing of another's work. Each runs many rounds, since a race shows only in some."""

import contextlib
import time
import types

import pytest
import torch
import torch.distributed as dist

import pypto
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT32
from pypto import distributed as shmem
from tests.distributed.ranks import TRANSPORTS, new_group, results
from tests.language.support import blank, kernel, ramp, run, same

ADD = pypto.AtomicType.ADD

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("npu"), pytest.mark.parametrize("transport", TRANSPORTS)]


def rounds_for(transport):
    return 500 if transport == "shared" else 20


def add_at_once(rank, size, group, rounds):
    @kernel
    def k(out):
        t = shmem.create_shmem_tensor(group, size, DT_INT32, [4, 4096])
        for _ in pypto.loop(rounds):
            shmem.shmem_put(pypto.full([4, 4096], rank + 1, DT_INT32), [0, 0], t, 0, put_op=ADD)
            shmem.shmem_signal(t, 0, 1, target_pe=-1, sig_op=ADD)
        shmem.shmem_wait_until(t, 0, size * rounds)
        out[:] = shmem.shmem_get(t, 0)

    return run(k, blank(4, 4096, dtype=torch.int32))


def test_no_addition_is_lost(transport):
    rounds = rounds_for(transport)
    for total in results(4, add_at_once, rounds, transport=transport):
        same(total, torch.full((4, 4096), 10 * rounds))


def tell_a_third(rank, size, group, rounds, width):
    @kernel
    def k(out):
        me = shmem.my_symbolic_pe(group)
        for i in pypto.loop(rounds):
            t = shmem.create_shmem_tensor(group, size, DT_INT32, [1, width])
            if me == i % size:
                shmem.shmem_put(pypto.full([1, width], i + 1, DT_INT32), [0, 0], t, (me + 1) % size)
                shmem.shmem_signal(t, 0, 1, target_pe=(me + 2) % size)
            if me == (i + 2) % size:
                shmem.shmem_wait_until(t, 0, 1)
                out[i:, :] = shmem.shmem_get(t, (i + 1) % size, [1, 1], [0, width - 1])

    return run(k, torch.zeros(rounds, 1, dtype=torch.int32))


def test_a_signal_follows_data_that_went_to_another_rank(transport):
    """The data is slow to arrive, and the signal quick."""
    same(sum(results(3, tell_a_third, 12, 900_000, transport=transport)), ramp(12, 1))


def pass_barriers(rank, size, group, rounds):
    @kernel
    def k(out):
        me, gate = shmem.my_symbolic_pe(group), shmem.create_shmem_signal(group, size)
        t = shmem.create_shmem_tensor(group, size, DT_INT32, [1, 1])
        for i in pypto.loop(rounds):
            shmem.shmem_put(pypto.full([1, 1], i * size + me, DT_INT32), [0, 0], t, (me + 1) % size)
            shmem.shmem_barrier_all(gate)
            out[i:, :] = shmem.shmem_get(t, (me + 2) % size)
            shmem.shmem_barrier_all(gate)
        shmem.shmem_wait_until(gate, 0, 0)

    return run(k, blank(rounds, 1, dtype=torch.int32))


def test_one_signal_serves_barrier_after_barrier(transport):
    rounds = rounds_for(transport)
    for rank, seen in enumerate(results(4, pass_barriers, rounds, transport=transport)):
        same(seen, torch.arange(rounds)[:, None] * 4 + (rank + 1) % 4)


def send_boxes(rank, size, group):
    def exchange(dtype, kind):
        @kernel
        def k(x, at, out):
            t = shmem.create_shmem_tensor(group, size, kind, [3, 4, 5, 6])
            other = 1 - shmem.my_symbolic_pe(group)
            shmem.shmem_put(x, [at[0], 1, at[1], 4], t, other)
            shmem.shmem_put(x, [0, 0, 0, 3], t, other, put_op=ADD)
            out[0:, 0:, 0:, 0:] = shmem.shmem_get(t, other, [3, 4, 5, 5], [0, 0, at[0], 2], valid_shape=[3, 4, 5, 5])

        return run(k, ramp(2, 3, 4, 3, dtype=dtype), torch.tensor([-1, 2]), blank(3, 4, 5, 5, dtype=dtype))

    kinds = {torch.int32: DT_INT32, torch.float32: DT_FP32, torch.float16: DT_FP16, torch.bfloat16: DT_BF16}
    return [exchange(*pair) for pair in kinds.items()]


def test_boxes_that_overhang_are_clipped_alike_everywhere(transport):
    x, copy, expected = ramp(2, 3, 4, 3), torch.zeros(3, 4, 5, 6), torch.zeros(3, 4, 5, 5)
    copy[0, 1:, 2:, 4:] = x[1, :, :3, :2]
    copy[:2, :3, :4, 3:] += x
    expected[:, :, 1:, :4] = copy[:, :, :4, 2:]
    for outputs in results(2, send_boxes, transport=transport):
        assert len(outputs) == 4
        for out in outputs:
            same(out, expected)


def play_different_parts(rank, size, group):
    """Each rank traces a program of its own, so their counters are laid out differently."""

    @kernel
    def k(x, out):
        t = shmem.create_shmem_tensor(group, size, DT_FP32, [2, 2])
        if rank == 0:
            shmem.shmem_signal(t, 0, 9, [1, 1], [1, 1], target_pe=-1)
            shmem.shmem_put(x, [0, 0], t, 1)
            shmem.shmem_signal(t, 2, 1, target_pe=1)
        elif rank == 1:
            shmem.shmem_wait_until(t, 2, 1)
            shmem.shmem_wait_until(t, 1, 0)
            shmem.shmem_signal(t, 0, 5, [1, 2], [1, 0], target_pe=2)
        else:
            shmem.shmem_wait_until(t, 0, 5, [1, 2], [1, 0])
            out[:] = shmem.shmem_get(t, 1)

    time.sleep(0.5 * (rank == 2))
    return run(k, ramp(2, 2), blank(2, 2))


def test_ranks_may_run_different_programs_and_read_from_one_that_has_returned(transport, backend):
    same(results(3, play_different_parts, transport=transport)[2], ramp(2, 2))


def gather_in_a_subgroup(rank, size, _):
    members = [1, 3]
    if not (group := new_group(members)):
        return None

    @kernel
    def k(out):
        t = shmem.create_shmem_tensor(group, 2, DT_INT32, [2, 1])
        for pe in pypto.loop(2):
            shmem.shmem_put(pypto.full([1, 1], rank, DT_INT32), [shmem.my_symbolic_pe(group), 0], t, pe)
        shmem.shmem_barrier_all(t)
        out[:] = shmem.shmem_get(t, shmem.my_symbolic_pe(group))

    time.sleep(0.5)  # rank 0 has exited by now
    return run(k, blank(2, 1, dtype=torch.int32)).flatten().tolist()


def test_a_pe_is_an_index_in_its_group(transport):
    assert results(4, gather_in_a_subgroup, transport=transport) == [None, [1, 3], None, [1, 3]]


def publish_in_another_group(rank, size, everyone):
    """In a mixed job, the signal goes between ranks that share memory, and the data to one that does not."""
    evens = new_group([0, 2])

    @kernel
    def k(out):
        flag = rank != 1 and shmem.create_shmem_signal(evens, 2)
        t, end = shmem.create_shmem_tensor(everyone, 3, DT_INT32, [1, 4]), shmem.create_shmem_signal(everyone, 3)
        if rank == 0:
            shmem.shmem_put(pypto.full([1, 4], 7, DT_INT32), [0, 0], t, 1)
        if flag:
            shmem.shmem_barrier_all(flag)
            out[:] = shmem.shmem_get(t, 1) if rank == 2 else pypto.full([1, 4], 0, DT_INT32)
            shmem.shmem_barrier_all(flag)
        shmem.shmem_barrier_all(end)

    return run(k, blank(1, 4, dtype=torch.int32))


def test_a_barrier_publishes_what_was_put_in_any_group(transport):
    same(results(3, publish_in_another_group, transport=transport)[2], [[7] * 4])


def meet_in_pairs(rank, size, _):
    """Rank 0 has one kernel for both its meetings, and the others must meet each other in between."""
    first, between, last = new_group([0, 2]), new_group([1, 2]), new_group([0, 1])

    @kernel
    def k(out, groups=()):
        for group in groups:
            t, me = shmem.create_shmem_tensor(group, 2, DT_INT32, [1, 1]), shmem.my_symbolic_pe(group)
            shmem.shmem_barrier_all(t, [shmem.shmem_put(out, [0, 0], t, me)])
            out[:] = out + shmem.shmem_get(t, 1 - me)

    out = torch.tensor([[10**rank]], dtype=torch.int32)
    for groups in [[(first, last)], [(between,), (last,)], [(first,), (between,)]][rank]:
        k(out, groups)
    dist.destroy_process_group()  # while a peer may yet read from this rank
    return out.item()


def test_a_call_does_not_wait_for_its_peers_to_return(transport):
    assert results(3, meet_in_pairs, transport=transport, env={"PYPTO_SHMEM_TIMEOUT": "30"}) == [212, 212, 111]


def read_from_one_that_is_leaving(rank, size, group):
    @kernel
    def k(x, out):
        t = shmem.create_shmem_tensor(group, size, DT_FP32, [2, 2])
        shmem.shmem_barrier_all(t, [shmem.shmem_put(x, [0, 0], t, rank)])
        if rank == 1:
            pypto.debug_print("pause")
            out[:] = shmem.shmem_get(t, 0)

    with contextlib.redirect_stdout(types.SimpleNamespace(write=lambda _: time.sleep(0.5))):
        out = run(k, ramp(2, 2) + rank, blank(2, 2))
    dist.destroy_process_group()
    return out


def test_a_copy_outlasts_its_group_and_its_program(transport):
    start = "spawn" if transport == "gloo" else "forkserver"  # whose processes exit in different ways
    same(results(2, read_from_one_that_is_leaving, transport=transport, start=start)[1], ramp(2, 2))
