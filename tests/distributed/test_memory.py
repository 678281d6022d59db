"""Whose the shared memory is, how much there is, and how long it lasts."""

import contextlib
import gc
import json
import os
import signal
import stat
import sys
import threading
import time
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pypto
from pypto import DT_FP32
from pypto import distributed as shmem
from tests.distributed.ranks import outcomes, results
from tests.language.support import blank, ints, kernel, run

MIB = 1 << 20

pytestmark = [pytest.mark.usefixtures("npu"), pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def heaps(process="self"):
    """The status of each one that the process has open, by inode."""
    links = [x for x in Path("/proc", process, "fd").iterdir() if "memfd:pypto" in os.path.realpath(x)]
    return {link.stat().st_ino: link.stat() for link in links}


def resident_bytes():
    return max(each.st_blocks * 512 for each in heaps().values())


def pass_round(group, size, times=1, unrolled=1):
    """A MiB from each rank to the next, in a new tensor each time."""

    @kernel
    def k(x, times, out):
        me = shmem.my_symbolic_pe(group)
        for _ in pypto.loop(times[0]):
            for _ in range(unrolled):
                t = shmem.create_shmem_tensor(group, size, DT_FP32, [256, 1024])
                shmem.shmem_put(x, [0, 0], t, (me + 1) % size, put_op=pypto.AtomicType.ADD)
                shmem.shmem_barrier_all(t)
                out[:] = shmem.shmem_get(t, me)

    assert run(k, torch.ones(256, 1024), ints(times), blank(256, 1024)).eq(1).all()


def loop_long(rank, size, group, times):
    pass_round(group, size, times)
    pass_round(group, size, unrolled=12)
    for _ in range(5):
        pass_round(group, size)
    return resident_bytes(), len(heaps())


@pytest.mark.parametrize(("transport", "times", "heap_count"), [("shared", 150, 3), ("gloo", 20, 1)])
def test_a_long_loop_needs_two_copies(transport, times, heap_count):
    for size, count in results(3, loop_long, times, transport=transport):
        assert MIB <= size < 2.2 * MIB and count == heap_count


def describe_heaps(rank, size, group):
    pass_round(group, size)
    return [(stat.S_IMODE(each.st_mode), each.st_uid, each.st_nlink) for each in heaps().values()]


def test_it_is_the_users_alone_and_has_no_name():
    assert results(2, describe_heaps) == [[(0o600, os.getuid(), 0)] * 2] * 2


def holders_of(inodes):
    """The processes that have one of these heaps open. With none, a file that has no name is gone."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            found |= {process.name} if inodes & heaps(process.name).keys() else set()
    return found


def die_in_a_kernel(rank, size, group, report):
    @kernel
    def k(out):
        shmem.shmem_barrier_all(shmem.create_shmem_tensor(group, size, DT_FP32, [256, 1024]))
        pypto.debug_print("now")

    def die(_):
        if rank == 0:
            report.write_text(json.dumps([list(heaps()), len(holders_of(heaps().keys()))]))
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    with contextlib.redirect_stdout(types.SimpleNamespace(write=die)):
        k(blank(1))


def test_none_outlives_a_job_that_is_killed(tmp_path):
    ends = outcomes(2, die_in_a_kernel, tmp_path / "report")
    inodes, holders = json.loads((tmp_path / "report").read_text())
    assert -signal.SIGKILL in [each.exit_code for each in ends] and (len(inodes), holders) == (2, 2)
    assert not holders_of(set(inodes))


def destroy_the_group(rank, size, group):
    pass_round(group, size)
    held = len(heaps())
    dist.destroy_process_group()
    for thread in {*threading.enumerate()} - {threading.current_thread()}:
        thread.join(30)
    gc.collect()
    return held, len(heaps()), threading.active_count()


@pytest.mark.parametrize(("transport", "heap_count"), [("shared", 2), ("gloo", 1)])
def test_it_ends_with_its_group(transport, heap_count):
    assert results(2, destroy_the_group, transport=transport) == [(heap_count, 0, 1)] * 2


def wait_for_a_slow_rank(rank, size, group):
    k = kernel(lambda out: [shmem.create_shmem_signal(group, size), None][1])
    k(blank(1))
    time.sleep(2 * rank)
    began = time.process_time()
    k(blank(1))
    return time.process_time() - began


def test_a_long_wait_leaves_the_processor_to_others():
    assert results(2, wait_for_a_slow_rank)[0] < 1
