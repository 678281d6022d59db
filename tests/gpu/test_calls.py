"""Streams, graphs, the builder and the tools, on CUDA tensors."""

import os
import subprocess
import sys

import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto.error import PyptoGeneralError, PyptoRtError

pytestmark = pytest.mark.gpu


@pypto.jit
def double(x: Tensor[[DYNAMIC]], out: Tensor[[DYNAMIC]]):
    for at in pypto.loop(0, x.shape[0], 256):
        out[at:] = x[at : at + 256] * 2.0


def pair(size=1000):
    return torch.randn(size).cuda(), torch.zeros(size).cuda()


def test_a_kernel_waits_its_turn_on_the_current_stream():
    x, out = pair()
    double(x, out)  # compiled now, or the stream would be idle again before the launch
    x.fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 29)  # on any other stream, the kernel would overtake the addition
        x += 2
        double(x, out)
        assert out.tolist() == [6] * 1000


def test_a_graph_replays_on_what_its_tensors_hold_then():
    (x, out), graph = pair(), torch.cuda.CUDAGraph()
    double(x, out)
    with torch.cuda.graph(graph):
        double(x, out)
    x.fill_(4)
    graph.replay()
    assert out.tolist() == [8] * 1000


def test_one_kernel_serves_each_device_in_turn():
    for device in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))] * 2:
        x, out = (each.to(device) for each in pair())
        double(x, out)
        assert torch.equal(out, x * 2) and torch.cuda.current_device() == 0


@pytest.mark.filterwarnings("ignore:.*The rest reads as zero")
@pytest.mark.parametrize("size", [16, 10])
def test_the_builder(size):
    a, b = pypto.tensor([16], pypto.DT_FP32), pypto.tensor([16], pypto.DT_FP32)
    with pypto.function("built", a, b):
        b[:] = a + 1.0
    x, out = pair(size)
    pypto.runtime._device_run_once_data_from_host(pypto.from_torch(x), pypto.from_torch(out))
    assert torch.equal(out, x + 1)


def test_the_checker_reads_host_copies():
    @pypto.jit
    def place(at: Tensor, out: Tensor):
        out[at[0] :] = pypto.ones(4)

    out = torch.zeros(10).cuda()
    assert place.check(torch.tensor([6]).cuda(), out) == []
    assert [each.kind for each in place.check(torch.tensor([8]).cuda(), out)] == ["overhang"]
    assert not out.any()


def test_the_profile_times_each_launch():
    with pypto.profile() as profile:
        double(*pair(1 << 20))
    assert [(site.runs, site.nanoseconds > 0) for site in profile.kernels["double"].sites.values()] == [(1, True)]


def test_nothing_falls_back_to_the_host(monkeypatch):
    x, out = pair()
    with pytest.raises(PyptoGeneralError, match="different devices"):
        double(x.cpu(), out)
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    with pytest.raises(PyptoRtError, match="runs on host memory"):
        double(x, out)


NPU_PROGRAM = """
import torch, torch_npu, pypto

@pypto.jit
def add(a: pypto.Tensor, b: pypto.Tensor, out: pypto.Tensor):
    out[:] = a + b

torch.npu.set_device("npu:0")
out = torch.zeros(4, device="npu:0")
add(torch.ones(4).npu(), torch.ones(4).to("npu"), out)
torch.npu.synchronize()
print(out.device, out.tolist())
"""


def test_a_program_written_for_npu(tmp_path):
    (script := tmp_path / "program.py").write_text(NPU_PROGRAM)
    printed = subprocess.check_output([sys.executable, script], env=os.environ | {"PYPTO_NPU": "cuda"}, text=True)
    assert printed.strip() == "cuda:0 [2.0, 2.0, 2.0, 2.0]"
