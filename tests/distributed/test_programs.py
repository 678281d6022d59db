"""The programs in examples/distributed, on real ranks, against their references."""

import importlib
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pypto.npu
from tests.distributed.ranks import DEADLINE, results
from tests.pages import blocks_of

EXAMPLES = Path(__file__).parents[2] / "examples" / "distributed"
NAMES = ["all_gather_matmul", "matmul_all_reduce", "chained_all_reduce", "moe_dispatch", "moe_combine"]
SEEDS = [0, 1]  # each call gets new inputs, so that what the last left in reused memory would show
JOBS = [
    (2, "shared", "cpu"),
    (4, "gloo", "cpu"),
    (4, "mixed", "cpu"),
    (4, "mixed", "interpreter"),
]


@pytest.fixture(scope="module", autouse=True)
def importable_examples():
    """The ranks inherit this path."""
    if not pypto.npu.install():
        pytest.skip("a GPU or a real torch_npu is in the way of the npu device")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield


def check(name, outputs, references):
    """Both hold a tuple of tensors for each rank."""
    roundings = importlib.import_module(name).roundings(len(outputs))
    for actual, expected in zip(outputs, references, strict=True):
        importlib.import_module("job").check(actual, expected, roundings)


def run_on(name, inputs):
    return importlib.import_module("job").run_on_npu(importlib.import_module(name).run, inputs)


def run_small(rank, size, group, names):
    def run(name, seed):
        return run_on(name, importlib.import_module(name).make_inputs(size, small=True, seed=seed)[rank])

    return {(name, seed): run(name, seed) for seed in SEEDS for name in names}


@pytest.fixture(scope="module", params=JOBS, ids=lambda job: "-".join(map(str, job)))
def small_outputs(request):
    """Starting ranks costs more than these programs do, so one job runs them all, taking turns."""
    size, transport, backend = request.param
    return results(size, run_small, NAMES, transport=transport, env={"PYPTO_BACKEND": backend})


def check_small(name, outputs):
    example = importlib.import_module(name)
    for seed in SEEDS:
        inputs = example.make_inputs(len(outputs), small=True, seed=seed)
        check(name, [own[name, seed] for own in outputs], example.reference(inputs))


@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_pytorch(small_outputs, name):
    check_small(name, small_outputs)


@pytest.mark.slow
def test_sixteen_ranks_combine():
    check_small("moe_combine", results(16, run_small, ["moe_combine"], env={"PYPTO_BACKEND": "cpu"}))


def run_given(rank, size, group, name, inputs):
    return run_on(name, inputs[rank])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_pytorch_at_full_size(name):
    example, size = importlib.import_module(name), 2 if name == "all_gather_matmul" else 4
    inputs = example.make_inputs(size, small=False)
    check(name, results(size, run_given, name, inputs, env={"PYPTO_BACKEND": "cpu"}), example.reference(inputs))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "spoil", [torch.zeros_like, lambda rows: rows[[1, 0, *range(2, len(rows))]]], ids=["lost", "swapped"]
)
def test_the_tolerance_does_not_hide_a_fault_in_one_ranks_rows(name, spoil):
    example = importlib.import_module(name)
    *others, (rows, *rest) = inputs = example.make_inputs(4, small=True)
    with pytest.raises(AssertionError, match=r"not (close|equal)"):
        check(name, example.reference([*others, (spoil(rows), *rest)]), example.reference(inputs))


def ascend_style_worker(rank, size, port, env, x, expected):
    """Unlike the ranks of the harness, it keeps its threads, calls no collective and makes no group of everyone."""
    import torch_npu
    from chained_all_reduce import chained_all_reduce

    os.environ.update(env)
    torch_npu.npu.set_device(rank)
    os.environ["TILE_FWK_DEVICE_ID"] = str(rank)
    dist.init_process_group(backend="hccl", rank=rank, world_size=size, init_method=f"tcp://127.0.0.1:{port}")
    names = []
    for ranks in ([0, 2], [1, 3], [0, 1], [2, 3]):
        group = dist.new_group(backend="hccl", ranks=ranks)
        if rank in ranks:
            names.append(group._get_backend(torch.device("npu")).get_hccl_comm_name(rank))
    x = x.to(f"npu:{rank}")
    outputs = torch.empty_like(x), torch.empty_like(x)
    chained_all_reduce(x, *outputs, names, [2, 2])
    torch.testing.assert_close([output.cpu() for output in outputs], expected, rtol=0, atol=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize(("shares_memory", "start"), [("1", "spawn"), ("0", "forkserver")], ids=["shared", "gloo"])
def test_ranks_spawned_as_ascend_tests_spawn_them(shares_memory, start):
    env = {"PYPTO_SHARED_MEMORY": shares_memory, "GLOO_SOCKET_IFNAME": "lo"}
    example, port = importlib.import_module("chained_all_reduce"), free_port()
    inputs = example.make_inputs(4, small=False)
    workers = [
        multiprocessing.get_context(start).Process(target=ascend_style_worker, args=(rank, 4, port, env, x, expected))
        for rank, ((x,), expected) in enumerate(zip(inputs, example.reference(inputs), strict=True))
    ]
    for worker in workers:
        worker.start()
    deadline = time.monotonic() + DEADLINE
    try:
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))
        assert [worker.exitcode for worker in workers] == [0] * 4
    finally:
        for worker in workers:
            worker.kill()


def under_torchrun(program):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", program]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            printed, errors = launcher.communicate(timeout=DEADLINE)
        finally:
            launcher.terminate()  # which, unlike a kill, it passes on to its ranks
    assert launcher.returncode == 0, errors
    return sorted(printed.splitlines())


@pytest.mark.slow
def test_an_example_runs_under_torchrun():
    printed = under_torchrun(EXAMPLES / "all_gather_matmul.py")
    assert printed == [f"rank {rank} of 2 agrees with PyTorch" for rank in range(2)]


@pytest.mark.slow
def test_the_program_in_the_docs_runs_under_torchrun(tmp_path):
    (block,) = blocks_of("distributed.md")
    (tmp_path / "program.py").write_text(block + 'print(f"{rank}\\n", end="")', encoding="utf-8")
    assert "assert " in block and under_torchrun(tmp_path / "program.py") == ["0", "1"]
