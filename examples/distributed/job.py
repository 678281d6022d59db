"""What the distributed examples share. Start any of them with

    torchrun --nproc-per-node 4 examples/distributed/NAME.py

Each has `make_inputs` and `reference`, which give a tuple of CPU tensors for every rank; `run`, which is one rank's
part; and `roundings`, which says how many roundings to BF16 separate each output from the reference.
"""

import functools
import os

import torch
import torch.distributed as dist
import torch_npu

BF16_ROUNDING = 2**-8  # the most that one rounding changes a value by, as a fraction of it


def own_group(partition) -> tuple[str, int]:
    """Makes a group of each list of ranks, as every rank must. Gives the name and size of the caller's."""
    rank = dist.get_rank()
    groups = [(dist.new_group(backend="hccl", ranks=ranks), ranks) for ranks in partition]
    group, ranks = next((group, ranks) for group, ranks in groups if rank in ranks)
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(rank), len(ranks)


@functools.cache
def everyone() -> tuple[str, int]:
    return own_group([list(range(dist.get_world_size()))])


def run_on_npu(run, inputs) -> tuple:
    return tuple(output.cpu() for output in run(*(tensor.npu() for tensor in inputs)))


def check(outputs, references, roundings) -> None:
    """An output with no roundings must be exact."""
    for actual, expected, count in zip(outputs, references, roundings, strict=True):
        allowed = count * BF16_ROUNDING * expected.abs().max().item()
        torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=allowed)


def main(make_inputs, run, reference, roundings) -> None:
    torch_npu.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    rank, size = dist.get_rank(), dist.get_world_size()
    inputs = make_inputs(size, small=False)
    outputs = run_on_npu(run, inputs[rank])
    check(outputs, reference(inputs)[rank], roundings(size))
    print(f"rank {rank} of {size} agrees with PyTorch\n", end="")  # one write, so that the ranks' lines stay whole
    dist.destroy_process_group()
