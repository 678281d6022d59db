"""Runs a function on several ranks, each a process of its own, set up as existing programs set theirs up."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

DEADLINE = 240  # seconds
TRANSPORTS = ["shared", "gloo", "mixed"]

# Importing torch takes seconds, and forking a process that has done so takes none.
multiprocessing.get_context("forkserver").set_forkserver_preload(["torch_npu", "pypto.backends.cpu.compiler", "pytest"])


@dataclass
class Outcome:
    exit_code: int
    value: object = None
    error: BaseException | None = None
    trace: str = ""


def name_of(group):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def new_group(ranks=None):
    """Every rank must call this. Members get the group's name."""
    ranks = range(dist.get_world_size()) if ranks is None else ranks
    group = dist.new_group(backend="hccl", ranks=list(ranks))
    return name_of(group) if dist.get_rank() in ranks else None


def _rank(rank, size, folder, transport, env, prepare, work, args):
    import torch_npu

    # In a mixed job the even ranks share memory, and each odd one is as if on a host of its own.
    is_apart = transport == "gloo" or (transport == "mixed" and rank % 2)
    os.environ.update({"PYPTO_SHARED_MEMORY": "0" if is_apart else "1", "GLOO_SOCKET_IFNAME": "lo"} | env)
    outcome = Outcome(0)
    try:
        if prepare:
            prepare(rank)
        torch.set_num_threads(1)
        torch_npu.npu.set_device(rank)
        dist.init_process_group("hccl", rank=rank, world_size=size, init_method=f"file://{folder}/rendezvous")
        group = new_group()
        dist.barrier()  # so that no rank exits while another is still connecting
        outcome.value = work(rank, size, group, *args)
    except BaseException as error:
        outcome.error, outcome.trace = error, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def outcomes(size, work, *args, transport="shared", env=None, prepare=None, start="forkserver"):
    """How `work(rank, size, group_name, *args)` ends on each rank. `prepare(rank)` comes before the rendezvous."""
    inherited = {name: os.environ.get(name, "") for name in ("PYPTO_BACKEND", "PYPTO_CACHE_DIR")}
    env = {**inherited, "PYPTO_SHMEM_TIMEOUT": "120", **(env or {})}
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context(start).Process
        ranks = [
            process(target=_rank, args=(r, size, folder, transport, env, prepare, work, args)) for r in range(size)
        ]
        for each in ranks:
            each.start()
        deadline = time.monotonic() + DEADLINE
        for each in ranks:
            each.join(max(deadline - time.monotonic(), 0))
        hung = [rank for rank, each in enumerate(ranks) if each.is_alive()]
        for rank in hung:
            ranks[rank].kill()
        assert not hung, f"ranks {hung} did not end"
        files = [Path(folder, str(rank)) for rank in range(size)]
        found = [pickle.loads(file.read_bytes()) if file.exists() else Outcome(0) for file in files]
    for outcome, each in zip(found, ranks, strict=True):
        outcome.exit_code = each.exitcode
    return found


def results(size, work, *args, **options):
    """What `work` returns on each rank, all of which must succeed. Tensors must be on the CPU."""
    found = outcomes(size, work, *args, **options)
    assert not any(each.error for each in found), "\n".join(each.trace for each in found)
    assert [each.exit_code for each in found] == [0] * size
    return [each.value for each in found]
