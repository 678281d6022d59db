"""The values that compiled code gives on the simulated GPU, which also fails at a race or a stray access."""

import contextlib
import os
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
from triton.runtime.errors import OutOfResources

import pypto
from benchmarks import gpu_stats
from benchmarks.checking import checked_call
from benchmarks.gpu_workloads import gpu_workloads
from pypto import DT_FP32, DT_INT32, Tensor
from pypto.backends.triton import compiler, plan
from pypto.error import PyptoRtError
from pypto.ir.aliasing import disjoint
from tests.fuzz import programs
from tests.triton.inputs import small_inputs
from tools.simulated_gpu import driver

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(17, 27))
def test_a_random_program_agrees_with_the_interpreter(seed):
    with mock.patch.dict(os.environ):
        programs.check(seed, "triton")


@pytest.mark.parametrize(
    ("name", "arch"), [("add_rms_norm", 90), ("linear_bf16", 90), ("linear_w8a8", 80), ("paged_decode", 89)]
)
def test_a_workload(name, arch, monkeypatch):
    monkeypatch.setattr(plan, "WIDE", 1)
    driver.install(arch)
    (workload := next(each for each in gpu_workloads(64) if each.name == name)).kernel.forget()
    checked_call(workload, small_inputs(1)[name]())


def test_libdevice_with_its_calls_and_local_memory():
    @pypto.jit
    def sine(x: Tensor, out: Tensor):
        out[:] = pypto.sin(x)

    sine(x := torch.tensor([0.5, 1e10, -3e38, 7.0, 1e20, torch.inf]), out := torch.zeros(6))
    torch.testing.assert_close(out, x.double().sin().float(), rtol=2e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_choosing_between_zero_and_a_widened_number_keeps_its_sign(dtype):
    @pypto.jit
    def clip(x: Tensor, low: Tensor, high: Tensor, signs: Tensor):
        low[:], high[:], signs[:] = pypto.relu(x), pypto.where(x > 0, 0.0, x), pypto.sign(x)  # which share comparisons

    x = torch.tensor([-0.0, 0.0, 1, -1] * 1024, dtype=dtype)
    clip(x, low := torch.ones_like(x), high := torch.ones_like(x), torch.ones_like(x))
    for got, expected in (low, torch.where(x < 0, 0, x)), (high, torch.where(x > 0, 0, x)):
        assert torch.equal(got.view(torch.int16), expected.view(torch.int16))


def test_hypot_of_the_greatest_number_is_finite():
    @pypto.jit
    def hypot(x: Tensor, out: Tensor):
        out[:] = pypto.hypot(x, x.flip(0))

    greatest = torch.finfo(torch.float64).max
    hypot(x := torch.tensor([greatest, 3, 4, -1e200], dtype=torch.float64), out := torch.zeros_like(x))
    assert out.tolist() == [greatest, 5, 5, greatest]


def test_a_transpose_of_two_dynamic_axes():
    Matrix = Tensor[[pypto.DYNAMIC, pypto.DYNAMIC]]

    @pypto.jit
    def turn(x: Matrix, out: Matrix):
        out[:] = x.T

    turn(x := torch.arange(35.0 * 40).view(35, 40), out := torch.zeros(40, 35))
    assert torch.equal(out, x.T)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_gather_that_is_wider_than_its_source(axis):
    @pypto.jit
    def spread(x: Tensor, out: Tensor):
        out[:] = x.cumsum(-1).repeat_interleave(2, axis)

    expected = (x := torch.arange(64.0).view(4, 16)).cumsum(-1).repeat_interleave(2, axis)
    spread(x, out := torch.zeros_like(expected))
    assert torch.equal(out, expected)


def test_an_adding_scatter_keeps_subnormal_numbers_and_signed_zeros():
    @pypto.jit
    def add(out: Tensor, rows: Tensor, x: Tensor):
        pypto.index_put_(out, (rows,), x, True)

    # Every pair, and every sum is exact in any order.
    numbers = torch.tensor([0.0, -0.0, 2**-149, 3 * 2**-130, -(2**-126), 1.5 * 2**-126])
    start = torch.cat([numbers.repeat(6), torch.tensor([-0.0, 1, -(2**-101), 2**-140])]).expand(4, 40)
    x = torch.cat([numbers.repeat_interleave(6), torch.tensor([1, 2, 2**-102, 2**-90])]).repeat(9, 1)
    rows, expected = torch.tensor([1, 0, 1, 2, 1, 1, 2, 1, 1]), start.clone()
    for row, values in zip(rows, x, strict=True):
        expected[row] += values
    add(out := start.clone(), rows, x)
    assert torch.equal(out.view(torch.int32), expected.view(torch.int32))


def test_a_combining_scatter_has_no_race(monkeypatch):
    @pypto.jit
    def add(out: Tensor, rows: Tensor, x: Tensor):
        pypto.index_put_(out, (rows,), x, True)

    monkeypatch.setattr(plan, "WIDE", 1)
    add(out := torch.zeros(3, 256, dtype=torch.int8), torch.arange(9) % 3, torch.ones(9, 256, dtype=torch.int8))
    assert out.eq(3).all()


def quantise_and_multiply(x: Tensor, weight: Tensor, scale: Tensor, out: Tensor):
    out[:] = pypto.matmul(x, (weight * scale).to(torch.int8), DT_INT32)


def test_a_matmul_of_wide_loads_takes_the_stages_that_fit():
    square = torch.empty(1024, 1024)
    launches, _ = gpu_stats.dry_run(pypto.jit(quantise_and_multiply), [square.char(), square, square, square.int()])
    assert 1 < launches[0][2].metadata.num_stages < 4


def with_shared_memory(monkeypatch, size):
    monkeypatch.setattr("triton.compiler.compiler.max_shared_mem", lambda _: size)


def gate(x: Tensor, weight: Tensor, first: Tensor, out: Tensor):
    first[:] = pypto.ones(*first.shape)
    out[:] = F.relu(pypto.matmul(x, weight, DT_FP32))


def test_blocks_shrink_until_they_fit(monkeypatch):
    with_shared_memory(monkeypatch, 12 << 10)
    x, out = torch.arange(64 * 64).view(64, 64).remainder(5).bfloat16(), torch.zeros(64, 64)
    with pypto.profile() as profile:
        pypto.jit(gate)(x, x.T.contiguous(), torch.zeros(1, 1), out)
    assert torch.equal(out, x.float() @ x.float().T) and profile.kernels["gate"].sites


def test_no_kernel_runs_unless_all_have_loaded(monkeypatch):
    with_shared_memory(monkeypatch, 16)
    monkeypatch.setattr(compiler, "MAX_SHRINKAGE", 1)
    x, first = torch.ones(16, 16).bfloat16(), torch.zeros(512, 512)
    with pytest.raises(PyptoRtError, match="does not fit this GPU") as raised:
        pypto.jit(gate)(x, x, first, torch.zeros(16, 16))
    assert isinstance(raised.value.__cause__, OutOfResources) and not first.any()


def double(x: Tensor):
    x[:] = x * 2


def test_a_profile_leaves_out_the_compiler(monkeypatch):
    now, compile = [0], triton.JITFunction._do_compile
    for clock in ("perf_counter_ns", "clock_gettime_ns"):
        monkeypatch.setattr(time, clock, lambda *_: now.append(now[-1] + 1) or now[-1])
    monkeypatch.setattr(triton.JITFunction, "_do_compile", lambda *args: now.append(now[-1] + 10**9) or compile(*args))
    with pypto.profile() as profile:
        pypto.jit(double)(torch.ones(4))
    measure = profile.kernels["double"]
    assert now[-1] > 10**9 and all(0 < each.nanoseconds < 100 for each in (measure, *measure.sites.values()))


@pytest.mark.parametrize(
    ("error", "raised"), [(torch.OutOfMemoryError("full"), "could not allocate"), (RuntimeError("ECC error"), "ECC")]
)
def test_only_a_lack_of_memory_is_reported_as_one(error, raised, monkeypatch):
    @pypto.jit
    def reverse(x: Tensor):
        x[:] = x.flip(0)

    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    reverse.explain(x := torch.ones(1 << 16))
    executable = compiler.TritonExecutable(pypto.get_last_function().kernel.program, disjoint(1), torch.device("cuda"))
    monkeypatch.setattr(torch, "empty", mock.Mock(side_effect=error))
    with pytest.raises(Exception, match=raised) as caught:
        executable(x.data_ptr())
    assert error in (caught.value, caught.value.__cause__)


def test_a_failed_assertion_stops_the_launch():
    @pypto.jit
    def pick(table: Tensor, ids: Tensor, out: Tensor):
        out[:] = table[ids]

    with pytest.raises(IndexError, match=r"table\[ids\]"):
        pick(torch.ones(8), torch.tensor([1, 8]), out := torch.zeros(2))
    assert not out.any()


def test_cuda_graphs_leave_launches_out():
    operators = torch.ops.openpto.launch, torch.ops.openpto.launch_by_value
    assert all(torch.Tag.cudagraph_unsafe in each.default.tags for each in operators)
