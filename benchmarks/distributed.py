"""A fused matmul and all-reduce, beside `torch.mm` followed by Gloo's `all_reduce`. Run it under torchrun."""

import argparse
import os
import statistics

import torch
import torch.distributed as dist

import pypto
from benchmarks import timing
from benchmarks.checking import check
from benchmarks.tables import ms, table
from pypto import distributed as shmem

DEPTH, WIDTH = 1536, 5120
CALLS = 20  # in a round: a count and not a time, since all ranks must make the same calls
ADD = pypto.AtomicType.ADD


@pypto.frontend.jit
def matmul_all_reduce(x: pypto.Tensor, weight: pypto.Tensor, out: pypto.Tensor, group, size):
    me = shmem.my_symbolic_pe(group)
    total = shmem.create_shmem_tensor(group, size, out.dtype, out.shape)
    product = pypto.matmul(x, weight, out.dtype, b_trans=True)
    for pe in range(size):
        shmem.shmem_put(product, [0, 0], total, pe, put_op=ADD)
        shmem.shmem_signal(total, 0, 1, target_pe=pe, sig_op=ADD)
    shmem.shmem_wait_until(total, 0, size)
    out[:] = shmem.shmem_get(total, me)


@pypto.frontend.jit
def matmul(x: pypto.Tensor, weight: pypto.Tensor, out: pypto.Tensor):
    out[:] = pypto.matmul(x, weight, out.dtype, b_trans=True)


def group_without_shared_memory():
    """The setting is read when a kernel first uses the group."""
    group, x = dist.new_group(), torch.zeros(1, 1)
    os.environ["PYPTO_SHARED_MEMORY"] = "0"
    matmul_all_reduce(x, x, x.clone(), group.group_name, group.size())
    del os.environ["PYPTO_SHARED_MEMORY"]
    return group


def one_round(call):
    dist.barrier()
    call()
    return [timing.seconds(call) for _ in range(CALLS)]


def row(dtype, rows, apart, rounds):
    size, world = dist.get_world_size(), dist.group.WORLD
    torch.manual_seed(0)
    xs, weights = torch.randn(size, rows, DEPTH).to(dtype), torch.randn(size, WIDTH, DEPTH).to(dtype)
    x, weight, out = xs[world.rank()], weights[world.rank()].clone(), torch.empty(rows, WIDTH, dtype=dtype)
    reducing = {
        "fused": lambda: matmul_all_reduce(x, weight, out, world.group_name, size),
        "torch": lambda: dist.all_reduce(torch.mm(x, weight.T, out=out)),
        "over gloo": lambda: matmul_all_reduce(x, weight, out, apart.group_name, size),
    }
    expected = (xs.double() @ weights.double().mT).sum(0)
    for name, call in reducing.items():
        out.zero_()
        call()
        check(name, [out], [expected], 1e-5 if dtype is torch.float32 else 2**-7)
    calls = reducing | {"matmul": lambda: matmul(x, weight, out), "mm": lambda: torch.mm(x, weight.T, out=out)}
    results = [{name: one_round(call) for name, call in calls.items()} for _ in range(rounds)]
    times = {name: statistics.median(statistics.median(each[name]) for each in results) for name in calls}
    best = {name: min(min(each[name]) for each in results) for name in calls}
    yield from (f"{str(dtype).removeprefix('torch.')}, {rows}", ms(times["fused"]), ms(times["torch"]))
    yield from (f"**{times['torch'] / times['fused']:.2f}**", f"{best['torch'] / best['fused']:.2f}")
    yield from (ms(times[name]) for name in ("matmul", "mm", "over gloo"))


def main():
    parser = argparse.ArgumentParser(prog="torchrun --nproc-per-node 2 -m benchmarks.distributed", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    apart = group_without_shared_memory()
    cases = [(dtype, rows) for dtype in (torch.bfloat16, torch.float32) for rows in options.rows]
    rows = [list(row(*case, apart, options.rounds)) for case in cases]
    if dist.get_rank() == 0:
        header = ["Dtype, rows", "Fused", "`mm` + `all_reduce`", "Speed-up", "Of best calls"]
        header += ["Our matmul alone", "`mm` alone", "Fused, no shared memory"]
        setting = f"{dist.get_world_size()} ranks of {torch.get_num_threads()} thread(s), torch {torch.__version__}"
        table(f"Time per call, in ms ({setting})", header, rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
