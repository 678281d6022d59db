"""The program that each rank of `test_collectives.py` runs. It writes down which of its checks passed."""

import functools
import gc
import json
import os
import sys
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

TIMEOUT = timedelta(seconds=30)
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="npu")


def blank(*shape):
    return torch.full(shape, -1.0, device="npu")


@check
def names(group, rank, size):
    gc.collect()
    backend = group._get_backend(torch.device("npu"))
    assert backend.get_hccl_comm_name(dist.get_rank()) == group.group_name
    assert backend.get_hccl_comm_name(dist.get_rank(), init_comm=False) == group.group_name
    assert group.name() != "undefined"


@check
def all_reduce(group, rank, size):
    expected = {"SUM": size * (size + 1) / 2, "AVG": (size + 1) / 2, "MAX": size, "MIN": 1}
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for op, value in expected.items():
            x = npu([rank + 1] * 3, dtype)
            dist.all_reduce(x, getattr(dist.ReduceOp, op), group)
            assert x.tolist() == [value] * 3, (dtype, op)
    matrix = npu([[1, 2], [3, 4]], torch.int32)
    dist.all_reduce(matrix.T, group=group)
    dist.all_reduce(matrix[1], group=group)
    assert matrix.tolist() == [[size, 2 * size], [3 * size**2, 4 * size**2]]


@check
def rooted(group, rank, size):
    root = size - 1
    x = npu([rank])
    dist.broadcast(x, group=group, group_src=root)
    assert x.item() == root
    dist.reduce(x, group=group, group_dst=root)
    assert rank != root or x.item() == root * size

    parts = [blank(2) for _ in range(size)] if rank == root else None
    dist.gather(npu([rank, rank]), parts, group=group, group_dst=root)
    assert rank != root or torch.stack(parts).tolist() == [[r, r] for r in range(size)]

    columns = list(npu([range(size), range(10, 10 + size)]).T) if rank == root else None
    dist.scatter(mine := blank(2), columns, group=group, group_src=root)
    assert mine.tolist() == [rank, 10 + rank]


@check
def all_gather(group, rank, size):
    x, expected = npu([rank, -rank]), [[r, -r] for r in range(size)]
    dist.all_gather(parts := [blank(2) for _ in range(size)], x, group)
    assert [part.tolist() for part in parts] == expected
    for whole in (blank(2 * size), blank(size, 2)):
        dist.all_gather_into_tensor(whole, x, group)
        assert whole.view(size, 2).tolist() == expected


@check
def reduce_scatter(group, rank, size):
    rows = npu([[r, 1] for r in range(size)])
    dist.reduce_scatter(mine := blank(2), list(rows), group=group)
    assert mine.tolist() == [rank * size, size]
    for whole in (rows, rows.view(-1)):
        dist.reduce_scatter_tensor(mine := blank(2), whole, dist.ReduceOp.AVG, group)
        assert mine.tolist() == [rank, 1]


@check
def all_to_all(group, rank, size):
    """Rank r gets r + 1 elements from everyone."""
    sent = [npu([10 * rank + r] * (r + 1)) for r in range(size)]
    expected = [[10 * r + rank] * (rank + 1) for r in range(size)]
    dist.all_to_all(parts := [blank(rank + 1) for _ in range(size)], sent, group)
    assert [part.tolist() for part in parts] == expected
    work = dist.all_to_all(parts, sent, group, async_op=True)
    assert work.wait() and work.is_completed()
    assert [(part.device.type, part.tolist()) for part in work.get_future().wait()] == [("npu", x) for x in expected]
    whole = blank(size * (rank + 1))
    dist.all_to_all_single(whole, torch.cat(sent), [rank + 1] * size, [len(part) for part in sent], group)
    assert whole.view(size, -1).tolist() == expected
    dist.all_to_all_single(whole := blank(size), npu([rank] * size), group=group)
    assert whole.tolist() == list(range(size))
    dist.all_to_all_single(whole := blank(size, 2), npu([[rank] * size, range(size)]).T, group=group)
    assert whole.tolist() == [[r, rank] for r in range(size)]


@check
def objects(group, rank, size):
    dist.all_gather_object(everyone := [None] * size, npu([rank]), group)
    assert [(t.device.type, t.item()) for t in everyone] == [("npu", r) for r in range(size)]
    for device in (None, torch.device("npu")):
        dist.broadcast_object_list(box := [f"from {rank}"], group=group, device=device, group_src=1)
        assert box == ["from 1"]
    dist.gather_object(-rank, gathered := [None] * size if rank == 0 else None, group=group, group_dst=0)
    dist.scatter_object_list(box, gathered, group=group, group_src=0)
    assert box == [-rank]


@check
def asynchronous(group, rank, size):
    """Rank 1 joins only after rank 0 has gone on, which it could not if the call waited."""
    x = npu([1, 2])
    if rank == 1:
        dist.recv(blank(1), group=group, group_src=0)
    work = dist.all_reduce(x, group=group, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        dist.send(blank(1), group=group, group_dst=1)
    (result,) = work.get_future().wait()
    assert (result.device, result.data_ptr(), x.tolist()) == (x.device, x.data_ptr(), [size, 2 * size])
    assert work.wait() and work.result()[0].device == x.device
    assert dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()[0].is_cpu
    dist.barrier(group, device_ids=[torch.npu.current_device()])
    assert dist.barrier(group, async_op=True).wait()


@check
def synchronize_waits(group, rank, size):
    if rank == 1:
        time.sleep(0.05)
    dist.all_reduce(x := npu([1]), group=group, async_op=True)
    torch.npu.synchronize()
    assert x.item() == size
    dist.reduce_scatter_tensor(x, npu([2] * size), group=group, async_op=True)
    torch.npu.synchronize()
    assert x.item() == 2 * size


@check
def functional(group, rank, size):
    """These go through the coalesced operators."""
    (total,) = functional_collectives.all_reduce_coalesced([npu([1])], "sum", group)
    (whole,) = functional_collectives.all_gather_into_tensor_coalesced([npu([rank])], group)
    (mine,) = functional_collectives.reduce_scatter_tensor_coalesced([npu(range(size))], "sum", [0], group)
    assert (total.tolist(), whole.tolist(), mine.tolist()) == ([size], list(range(size)), [rank * size])


@check
def ring(group, rank, size):
    after, before, length = (rank + 1) % size, (rank - 1) % size, 1 << 20
    received = blank(length)
    source = torch.full((length,), float(rank), device="npu")
    memory = weakref.ref(source.untyped_storage())
    sending = dist.isend(source, group=group, group_dst=after)
    del source
    gc.collect()
    assert memory() is not None
    dist.irecv(received, group=group, group_src=before).wait()
    sending.wait()
    del sending
    assert memory() is None
    assert received.eq(before).all()

    batch = [
        dist.P2POp(dist.isend, npu([rank]), group=group, group_peer=before),
        dist.P2POp(dist.irecv, small := blank(1), group=group, group_peer=after),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert small.item() == after

    sending = dist.isend(npu([rank]), group=group, tag=7, group_dst=after)
    assert dist.recv(small, group=group, tag=7) == dist.get_global_rank(group, before)
    sending.wait()
    assert small.item() == before


@check
def cpu_tensors_from_threads(group, rank, size):
    def exchange(tag):
        sending = group.send([torch.tensor([rank, tag])], (rank + 1) % size, tag)
        group.recv([received := torch.zeros(2, dtype=torch.int64)], (rank - 1) % size, tag).wait()
        sending.wait()
        return received.tolist()

    tags = [1 << 30, (1 << 30) + 1, (1 << 31) - 1]
    with ThreadPoolExecutor(len(tags)) as pool:
        assert list(pool.map(exchange, tags)) == [[(rank - 1) % size, tag] for tag in tags]


@check
def refusals(group, rank, size):
    column = blank(3, 2)[:, 0]
    with pytest.raises(ValueError, match="without gaps"):
        dist.all_reduce(column, group=group)
    with pytest.raises(ValueError, match="contiguous output"):
        dist.scatter(column, group=group, group_src=(rank + 1) % size)
    with pytest.raises(ValueError, match="contiguous output"):
        dist.reduce_scatter_tensor(column, blank(3 * size), group=group)
    with pytest.raises(ValueError, match="contiguous output"):
        dist.reduce_scatter(column, [blank(3)] * size, group=group)
    with pytest.raises(ValueError, match="contiguous output"):
        dist.all_to_all_single(blank(size, size).T, blank(size, size), group=group)
    with pytest.raises(RuntimeError, match="contiguous"):
        dist.send(column, group=group, group_dst=(rank + 1) % size)
    with pytest.raises(RuntimeError, match="same device"):
        dist.all_gather([torch.zeros(1)] * size, blank(1), group)
    with pytest.raises(RuntimeError, match="invalid tensor size"):
        dist.all_gather([blank(r + 1) for r in range(size)], blank(rank + 1), group)
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.npu.graph(torch.npu.NPUGraph()):
        dist.all_reduce(blank(1), group=group)


class Model(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.register_buffer("scale", torch.rand(4))

    def forward(self, x, skip):
        x = self.first(x).tanh() * self.scale
        return (x if skip else self.second(x)).square().mean()


def train(group, rank, size, *, device="npu", skipping=(), hook=None, **options):
    """Ranks start from different weights and buffers, and must follow one process that starts from rank 0's."""
    reference, model = Model(0), DistributedDataParallel(Model(rank).to(device), process_group=group, **options)
    if hook:
        model.register_comm_hook(group, hook)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (reference, model)]
    for batches in torch.randn(3, size, 2, 4, generator=torch.Generator().manual_seed(0)):
        (sum(reference(batches[r], r in skipping) for r in range(size)) / size).backward()
        model.module.scale += rank
        model(batches[rank] if "device_ids" in options else batches[rank].to(device), rank in skipping).backward()
        for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
            assert ours.grad is None or ours.grad.device.type == device
            torch.testing.assert_close(ours.grad, expected.grad, check_device=False)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@check
def ddp_device_ids(group, rank, size):
    train(group, rank, size, device_ids=[torch.npu.current_device()])


CHECKS.update(
    ddp=train,
    ddp_bucket_views=functools.partial(train, gradient_as_bucket_view=True),
    ddp_unused_on_one_rank=functools.partial(train, find_unused_parameters=True, skipping=[1]),
    ddp_unused_everywhere=functools.partial(train, find_unused_parameters=True, skipping=range(4)),
    ddp_static_graph=functools.partial(train, static_graph=True, skipping=range(4)),
    ddp_hook=functools.partial(train, hook=default_hooks.allreduce_hook),
    ddp_on_cpu=functools.partial(train, device="cpu", find_unused_parameters=True, skipping=[1]),
)


def run_checks(groups):
    """Stops at a failure, after which the ranks are out of step."""
    outcomes = {}
    try:
        for label, group in groups.items():
            for name, function in CHECKS.items():
                key = f"{label} {name}"
                if group != dist.GroupMember.NON_GROUP_MEMBER:
                    function(group, group.rank(), group.size())
                outcomes[key] = "passed"
    except BaseException:
        outcomes[key] = traceback.format_exc()
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(outcomes))


def under_torchrun():

    import torch_npu

    torch_npu.npu.set_device(index := int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl", device_id=torch.device("npu", index), timeout=TIMEOUT)
    lists = {"gloo": "gloo", "mixed": "cpu:gloo,npu:hccl", "npu_only": "npu:hccl"}
    groups = {label: dist.new_group(backend=backend, timeout=TIMEOUT) for label, backend in lists.items()}
    run_checks({"world": dist.group.WORLD, **groups})
    dist.destroy_process_group()


def by_address(rank, port):
    """As Ascend programs do, down to leaving without `destroy_process_group`."""
    import pypto  # noqa: F401

    torch.npu.set_device(12 + rank)
    dist.init_process_group("hccl", f"tcp://127.0.0.1:{port}", TIMEOUT, world_size=4, rank=rank)
    named = dist.new_group(backend="hccl", ranks=[1, 3], timeout=TIMEOUT)
    inherited = dist.new_group([0, 2, 3], timeout=TIMEOUT)
    run_checks({"named": named, "inherited": inherited, "world": dist.group.WORLD})
    dist.all_reduce(npu([1]))


if __name__ == "__main__":
    if sys.argv[1:]:
        by_address(*map(int, sys.argv[1:]))
    else:
        under_torchrun()
