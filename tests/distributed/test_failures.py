"""Ranks that die, stall, fail or disagree. None may hang another, or leave it a wrong result."""

import contextlib
import os
import re
import select
import signal
import threading
import time
import types

import pytest
import torch
import torch.distributed as dist

import pypto
from pypto import DT_FP16, DT_FP32
from pypto import distributed as shmem
from pypto.error import PyptoRtError
from tests.distributed.ranks import new_group, outcomes, results
from tests.language.support import blank, ints, kernel, run

ADD = pypto.AtomicType.ADD
BOTH = pytest.mark.parametrize("transport", ["shared", "gloo"])

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("npu")]


@kernel
def all_reduce(x, times, out, group="", size=0, dtype=DT_FP32):
    me = shmem.my_symbolic_pe(group)
    for _ in pypto.loop(times[0]):
        t = shmem.create_shmem_tensor(group, size, dtype, x.shape)
        for pe in pypto.loop(size):
            shmem.shmem_put(pypto.cast(x, dtype), [0, 0], t, pe, put_op=ADD)
        shmem.shmem_signal(t, 0, 1, target_pe=-1, sig_op=ADD)
        shmem.shmem_wait_until(t, 0, size)
        out[:] = pypto.cast(shmem.shmem_get(t, me), DT_FP32)


def count_ranks(group, size, times=1, rows=2, dtype=DT_FP32):
    out = blank(rows, 4096)
    all_reduce(torch.ones_like(out), ints(times), out, group, size, dtype)
    (total,) = out.unique().tolist()
    return total


def error_of(call, *args, **kwargs):
    with pytest.raises(PyptoRtError) as caught:
        call(*args, **kwargs)
    return str(caught.value)


def signal_self_soon(number):
    threading.Timer(0.3, os.kill, (os.getpid(), number)).start()


def lose_the_last_rank(rank, size, group):
    count_ranks(group, size)
    if rank == size - 1:
        signal_self_soon(signal.SIGKILL)
    began = time.monotonic()
    return error_of(count_ranks, group, size, times=2**31 - 1), time.monotonic() - began


@pytest.mark.parametrize(("transport", "size"), [("shared", 2), ("shared", 4), ("gloo", 2), ("mixed", 4)])
def test_a_rank_that_is_killed_in_a_kernel_is_named_without_waiting_for_the_timeout(backend, transport, size):
    *survivors, victim = outcomes(size, lose_the_last_rank, transport=transport)
    assert victim.exit_code == -signal.SIGKILL
    for rank, outcome in enumerate(survivors):
        assert (outcome.exit_code, outcome.error) == (0, None), outcome.trace
        message, seconds = outcome.value
        assert f"rank {rank} of group '1' (ranks {list(range(size))})" in message
        assert re.search(r'test_failures.py", line \d+, in all_reduce\n.*shmem\.', message)
        assert seconds < 60  # the timeout is twice that
    # Over Gloo, the first rank to give up hangs up, which may be what the others see first.
    named = [re.search(rf"rank {size - 1}( has exited| is lost)", each.value[0]) for each in survivors]
    assert all(named) if transport == "shared" else any(named)


def forget_to_signal(rank, size, group, stalls):
    @kernel
    def k(out):
        t = shmem.create_shmem_tensor(group, size, DT_FP32, [4, 2])
        if shmem.my_symbolic_pe(group) == 0 or stalls:
            shmem.shmem_wait_until(t, 1, 3, [2, 2], [2, 0])
        out[:] = shmem.shmem_get(t, 0)

    count_ranks(group, size)
    k.explain(blank(4, 2))
    dist.barrier()
    os.environ["PYPTO_SHMEM_TIMEOUT"] = "2.5" if rank == 0 else "120"
    k(blank(4, 2))


@BOTH
def test_a_peer_that_never_signals_ends_the_wait_at_the_timeout(transport):
    first, second = (str(each.error) for each in outcomes(2, forget_to_signal, True, transport=transport))
    assert (
        "TimeoutError: rank 0 of group '1' (ranks [0, 1]): gave up after 2.5 s (PYPTO_SHMEM_TIMEOUT) of waiting for "
        "the counter for src_pe 1 and the region of shape [2, 2] at [2, 0] to be 3. It is 0. "
        "The ranks that could still signal it are [1]\n"
    ) in first
    assert "shmem.shmem_wait_until(t, 1, 3, [2, 2], [2, 0])" in first
    assert re.search("rank 1 of group .*: rank 0 (left a kernel with an error|has exited or failed)", second)


@BOTH
def test_a_peer_that_returns_without_signalling_ends_it_at_once(transport):
    assert "would wait for ever" in str(outcomes(2, forget_to_signal, False, transport=transport)[0].error)


def stay_away(rank, size, group, has_met):
    if has_met:
        count_ranks(group, size)
    other = dist.new_group(backend="hccl")
    torch.set_default_dtype(torch.bfloat16)  # as a model's code may
    os.environ["PYPTO_SHMEM_TIMEOUT"] = "0.5"
    message = error_of(count_ranks, group, size) if rank == 0 else None
    dist.barrier(other)
    return message


@BOTH
@pytest.mark.parametrize("has_met", [False, True])
def test_a_peer_that_never_launches_is_named(transport, has_met):
    message, _ = results(2, stay_away, has_met, transport=transport)
    assert "gave up after 0.5 s (PYPTO_SHMEM_TIMEOUT) of waiting for rank 1" in message
    assert "shmem.create_shmem_tensor(" in message


def freeze_the_last_rank(rank, size, group):
    count_ranks(group, size)
    pids = [None] * size
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        signal_self_soon(signal.SIGSTOP)
    os.environ["PYPTO_SHMEM_TIMEOUT"] = "1"
    try:
        return error_of(count_ranks, group, size, times=2**31 - 1)
    finally:
        os.kill(pids[1], signal.SIGCONT)


@BOTH
def test_a_rank_that_freezes_ends_the_wait_at_the_timeout(transport):
    assert "gave up after 1 s" in results(2, freeze_the_last_rank, transport=transport)[0]


def disagree(rank, size, group):
    is_odd = rank == size - 1
    return (
        error_of(count_ranks, group, size, rows=4 if is_odd else 2),
        error_of(count_ranks, group, size, dtype=DT_FP16 if is_odd else DT_FP32),
        error_of(count_ranks, group, size + is_odd),
        error_of(count_ranks, group, size + 1),
        count_ranks(group, size),
    )


@BOTH
def test_ranks_that_disagree_all_get_an_error_and_stay_in_step(backend, transport):
    found = results(3, disagree, transport=transport)
    shape, dtype, size, everyones_size, _ = found[0]
    assert "this creates FP32[2, 4096] for 3 PEs, and at the same point rank 2 creates FP32[4, 4096] for 3" in shape
    assert "rank 2 creates FP16[2, 4096]" in dtype and "rank 2 creates FP32[2, 4096] for 4 PEs" in size
    assert "n_pes is 4, and the group has 3 members" in everyones_size
    assert "this creates FP32[4, 4096] for 3 PEs, and at the same point rank 0 creates" in found[2][0]
    assert [each[-1] for each in found] == [3, 3, 3]


def check_on(rank, size, group):
    arguments = torch.ones(2, 4096), ints(2), blank(2, 4096), group, size
    alone = error_of(all_reduce.check if rank == 0 else all_reduce, *arguments)
    findings = all_reduce.check(*arguments)
    os.environ["PYPTO_CHECK"] = "1"
    return alone, findings, count_ranks(group, size)


def test_a_check_meets_only_other_checks():
    for message, findings, total in results(2, check_on):
        assert "while checking or verifying the kernel" in message
        assert (findings, total) == ([], 2)


def interrupt_the_first_rank(rank, size, group):
    """Its loop is cut short, so it must not go on to say that the sum is ready."""

    @kernel
    def k(x, times, out):
        t, total = shmem.create_shmem_tensor(group, size, DT_FP32, [2, 4096]), pypto.full([2, 4096], 0, DT_FP32)
        for _ in pypto.loop(times[shmem.my_symbolic_pe(group)]):
            total = pypto.sqrt(total + x)
        shmem.shmem_put(total, [0, 0], t, 1, put_op=ADD)
        shmem.shmem_barrier_all(t)
        out[:] = shmem.shmem_get(t, 1)

    x = torch.ones(2, 4096)
    run(k, x, ints(1, 1), blank(2, 4096))
    if rank == 0:
        signal_self_soon(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt if rank == 0 else PyptoRtError) as first:
        k(x, ints(2**31 - 1, 1), blank(2, 4096))
    return str(first.value), error_of(count_ranks, group, size)


@BOTH
def test_ctrl_c_fails_the_peers_and_spoils_the_group(transport):
    (_, again), (seen, _) = results(2, interrupt_the_first_rank, transport=transport)
    assert re.search("rank 0 (left a kernel with an error|has exited or failed), while this waited for rank 0", seen)
    assert "an earlier kernel failed, and left the ranks out of step. Make a new group" in again


def interrupt_and_start_again(rank, size, group):
    count_ranks(group, size)
    if rank == 0:
        signal_self_soon(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt if rank == 0 else PyptoRtError):
        count_ranks(group, size, times=2**31 - 1)
    return count_ranks(new_group(), size)


@BOTH
def test_after_ctrl_c_among_exchanges_a_new_group_works(backend, transport):
    assert results(2, interrupt_and_start_again, transport=transport) == [2, 2]


def intrude(rank, size, group):
    count_ranks(group, size)
    if rank == 1:
        dist.barrier()
        return count_ranks(group, size)
    totals = []
    thread = threading.Thread(target=lambda: totals.append(count_ranks(group, size)))
    thread.start()
    time.sleep(1)
    from_a_thread = error_of(count_ranks, group, size)
    dist.barrier()
    thread.join()
    if not (child := os.fork()):
        os._exit(7 if "a forked process cannot" in error_of(count_ranks, group, size) else 1)
    return from_a_thread, totals, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_second_thread_or_a_forked_child_cannot_disturb_the_order():
    (message, totals, exit_code), other = results(2, intrude)
    assert "another thread is running a kernel on this group" in message
    assert (totals, other, exit_code) == ([2], 2, 7)


def return_before_a_peer_that_freezes(rank, size, group):
    @kernel
    def k(out):
        shmem.shmem_barrier_all(shmem.create_shmem_signal(group, size))
        pypto.debug_print("pause", cond=shmem.my_symbolic_pe(group))

    def sleep_until_the_first_has_exited(_):
        waited.append(bool(select.select([first], [], [], 60)[0]))

    pids, waited = [None] * size, []
    dist.all_gather_object(pids, os.getpid())
    first = os.pidfd_open(pids[0])
    with contextlib.redirect_stdout(types.SimpleNamespace(write=sleep_until_the_first_has_exited)):
        k(blank(1))
    os.environ["PYPTO_SHMEM_TIMEOUT"] = "1"
    return waited[:1]


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="watches a process through a pidfd")
def test_an_exit_waits_for_a_remote_peer_no_longer_than_the_timeout():
    assert results(2, return_before_a_peer_that_freezes, transport="gloo") == [[], [True]]
