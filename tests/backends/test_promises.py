"""What the CPU backend promises of threads, memory, signals and processes."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import pypto
from benchmarks.first_call import as_tuple
from benchmarks.styles import STYLES
from benchmarks.workloads import WORKLOADS
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor
from pypto.error import PyptoRtError
from pypto.runtime.dtypes import to_torch

jit = pypto.frontend.jit


@pytest.fixture(autouse=True)
def cpu_backend(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@jit
def softmax(x: Tensor[[DYNAMIC, STATIC]], out: Tensor[[DYNAMIC, STATIC]]):
    for i in pypto.loop(0, x.shape[0], 8):
        out[i:, :] = pypto.softmax(x[i : i + 8, :], -1)


def softmax_is_right(rows):
    x, out = torch.randn(rows, 512), torch.empty(rows, 512)
    softmax(x, out)
    return abs(out.numpy().sum(-1) - 1).max() < 1e-5


@pytest.mark.parametrize("workload", WORKLOADS + STYLES, ids=lambda workload: workload.name)
def test_right_and_the_same_bits_at_any_thread_count(workload):
    torch.manual_seed(0)
    inputs = workload.inputs()
    expected, results = as_tuple(workload.reference(*inputs)), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append([torch.zeros(x.shape, dtype=x.dtype) for x in expected])
        workload.kernel(*inputs, *results[-1])
    for reference, first, *others in zip(expected, *results, strict=True):
        assert (first.double() - reference.double()).abs().max() <= workload.tolerance * reference.double().abs().max()
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_product_has_the_same_bits_whatever_the_rows_and_the_layout(dtype):
    @jit
    def product(a: Tensor, b: Tensor, out: Tensor, b_trans):
        out[:] = pypto.matmul(a, b, DT_FP32, b_trans=b_trans)

    a, b, results = torch.randn(30, 1111).to(dtype), torch.randn(1111, 75).to(dtype), []
    for rows in (1, 3, 7, 30):
        for b_trans in (False, True)[: 1 + (dtype is not torch.float32 or rows > 8)]:  # those sum by lanes
            results.append(torch.empty(rows, 75))
            product(a[:rows], b.T.contiguous() if b_trans else b, results[-1], b_trans)
    assert all(torch.equal(result, results[-1][: len(result)]) for result in results)
    if dtype is not torch.float32:
        assert torch.equal((a.npu() @ b.npu()).cpu(), results[-1].to(dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8])
def test_a_tall_tile_is_right_however_few_of_its_rows_are_valid(dtype):
    total = {torch.float64: pypto.DT_DOUBLE, torch.bfloat16: DT_FP32, torch.int8: pypto.DT_INT32}[dtype]

    @jit
    def linear(x: Tensor[[DYNAMIC, STATIC]], weight: Tensor, out: Tensor[[DYNAMIC, STATIC]]):
        out[0:, :] = pypto.matmul(x[0:16, :], weight, total, b_trans=True)

    x, weight = (torch.randint(-9, 9, (rows, 16_500)).to(dtype) for rows in (9, 37))  # sums that are exact
    for rows in (4, 5, 8, 9):
        out = torch.empty(rows, 37, dtype=to_torch(total))
        linear(x[:rows], weight, out)
        assert torch.equal(out.double(), x[:rows].double() @ weight.double().T)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads the resident size from /proc")
def test_memory_is_flat_over_100_000_calls():
    @jit
    def kernel(x: Tensor[[DYNAMIC, STATIC]], out: Tensor):
        local = pypto.tensor([x.shape[0], 64], DT_FP32)
        local[0:, :] = pypto.softmax(x[0:4, :], -1)
        out[:] = local[0:4, :]

    def resident_pages_after(calls):
        for _ in range(calls):
            kernel(x, out)
        return int(Path("/proc/self/statm").read_text().split()[1])

    x, out = torch.randn(4, 64), torch.empty(4, 64)
    before = resident_pages_after(1000)
    assert resident_pages_after(100_000) - before < 256


@pytest.mark.parametrize("is_static", [False, True])
def test_scratch_that_cannot_be_allocated_is_an_error(is_static):
    @jit
    def kernel(rows: Tensor, out: Tensor):
        local = pypto.tensor([1 << 36 if is_static else rows[0], 1024], DT_FP32)
        local[rows[1] :, :] = out
        out[:] = local[1:2, :]

    with pytest.raises(PyptoRtError, match="could not allocate"):
        kernel(torch.tensor([1 << 60, 0]), torch.ones(1, 1024))
    assert softmax_is_right(100)


@pytest.mark.parametrize("is_parallel", [False, True])
def test_ctrl_c_stops_a_long_kernel(is_parallel):
    @jit
    def endless(x: Tensor, trips: Tensor):
        for row in pypto.loop(16 if is_parallel else 1):
            for _ in pypto.loop(trips[0]):
                x[row:, :] = pypto.tanh(x[row : row + 1, :])

    x = torch.ones(16, 64)
    endless(x, torch.tensor([1]))
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        endless(x, torch.tensor([1 << 50]))
    assert softmax_is_right(100)


def test_ctrl_c_reaches_a_long_iteration_on_a_pool_thread():
    @jit
    def lopsided(x: Tensor, trips: Tensor):
        for row in pypto.loop(2):
            for _ in pypto.loop(trips[row]):
                x[row:, :] = pypto.tanh(x[row : row + 1, :])

    torch.set_num_threads(2)
    x = torch.ones(2, 64)
    lopsided(x, torch.tensor([1, 1]))
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        lopsided(x, torch.tensor([1 << 20, 1 << 50]))  # this thread is first to draw, and is kept until the other has


def test_ctrl_c_is_not_lost_when_the_kernel_next_prints(capsys):
    @jit
    def chatty(x: Tensor, steps: Tensor):
        for _ in pypto.loop(steps[0]):
            x[:] = pypto.sin(x)
            pypto.debug_print("step")

    x = torch.ones(2048, 2048)
    chatty(x, torch.tensor([1]))
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        chatty(x, torch.tensor([5000]))
    assert capsys.readouterr().out.count("step") < 5000


def test_calls_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(softmax_is_right, range(1, 2000, 20)))


def _in_child(x, out):
    softmax(x, out)
    jit(softmax.__wrapped__)(x[:64, :100].contiguous(), torch.empty(64, 100))  # compiling works there too


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_call_in_a_forked_child():
    torch.set_num_threads(2)
    assert softmax_is_right(2000)  # the pool has started
    x, out = torch.randn(2000, 512), torch.zeros(2000, 512).share_memory_()
    child = multiprocessing.get_context("fork").Process(target=_in_child, args=(x, out), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    torch.testing.assert_close(out, x.softmax(-1))
