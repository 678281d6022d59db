"""`hccl` and collectives. Starting a rank takes seconds, so two jobs run all the checks in `ranks.py`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.distributed.is_available(), reason="torch was built without distributed"),
]

RANKS = str(Path(__file__).with_name("ranks.py"))


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def assert_job_passes(commands: list[list[str]], size: int, folder: Path) -> None:
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    processes = [subprocess.Popen([sys.executable, *command], cwd=folder, env=env) for command in commands]
    try:
        exit_codes = [process.wait(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    reports = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))}
    failures = [
        f"{rank}, {check}: {outcome}"
        for rank, outcomes in reports.items()
        for check, outcome in outcomes.items()
        if outcome != "passed"
    ]
    assert not failures, "\n".join(failures)
    assert exit_codes == [0] * len(commands)
    assert len(reports) == size and all("world ddp" in outcomes for outcomes in reports.values())


def test_two_ranks_under_torchrun_with_each_kind_of_group(npu, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    assert_job_passes([[*torchrun, f"--master-port={free_port()}", RANKS]], 2, tmp_path)


def test_four_ranks_with_subgroups(npu, tmp_path):
    port = free_port()
    assert_job_passes([[RANKS, str(rank), port] for rank in range(4)], 4, tmp_path)


def test_starting_and_ending_groups(npu, run_python):
    output = run_python("""
        import gc, weakref
        import pytest, torch
        import torch.distributed as dist

        def describe(backend, **options):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **options)
            group = dist.group.WORLD
            description = dist.get_backend(), dist.get_backend_config(), group.name(), group._device_types
            dist.destroy_process_group()
            return description

        for_cpu = [None, "gloo", "cpu:gloo"]
        before, defaults = [describe(each) for each in for_cpu], dict(dist.Backend.default_device_backend_map)
        import torch_npu
        assert [describe(each) for each in for_cpu] == before
        assert dist.Backend.default_device_backend_map == {**defaults, "npu": "hccl"}
        assert dist.is_hccl_available() and dist.is_backend_available("hccl")

        assert describe("hccl", device_id=3)[0] == describe(None, device_id=torch.device("npu:3"))[0] == "hccl"
        assert describe("cpu:gloo,npu:hccl")[:3] == ("cpu:gloo,npu:hccl", "cpu:gloo,npu:hccl", "gloo")
        with pytest.raises(RuntimeError, match="no npu:16"):
            describe("hccl", device_id=torch.device("npu:16"))

        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
        groups = [dist.group.WORLD, dist.new_group([0]), dist.new_group(device_id=torch.device("npu:0"))]
        for group in groups:
            dist.all_reduce(torch.ones(1, device="npu"), group=group)
            print(dist.get_backend(group), group._get_backend(torch.device("npu")).get_hccl_comm_name(0), end=", ")
        references = [weakref.ref(group) for group in groups]
        del group, groups
        dist.destroy_process_group()
        gc.collect()
        print([reference() for reference in references])
    """)
    assert output.endswith("hccl 0, hccl 1, hccl 2, [None, None, None]")


@pytest.mark.parametrize("situation", ["torch.cuda.is_available = lambda: True", "os.environ['PYPTO_NPU'] = 'cpu'"])
def test_hccl_without_the_device(run_python, situation):
    output = run_python(f"""
        import os, torch
        import torch.distributed as dist
        {situation}
        import pypto.npu

        assert not pypto.npu.install()
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()

        import torch_npu
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("npu:0"))
        dist.all_reduce(torch.ones(1, device="npu"))
        print(dist.get_backend(), dist.new_group([0])._get_backend(torch.device("npu")).get_hccl_comm_name(0))
    """)
    assert output.endswith("hccl 1")
