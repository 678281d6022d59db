"""The values that Triton's interpreter gives. These run only with `pytest --triton`."""

import importlib

import pytest
import torch

import pypto
from benchmarks import gpu_workloads as sizes
from benchmarks import hard_workloads, workloads
from benchmarks.checking import check, checked_call
from benchmarks.first_call import as_tuple
from benchmarks.workloads import BF16, randn
from pypto.backends.triton import compiler, plan, residency, sweeps
from tests.triton.inputs import small_inputs

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")]


SLOW = pytest.mark.too_slow_for_triton
WORKLOADS = [pytest.param(x, marks=[SLOW] * ("attention" in x.name)) for x in sizes.gpu_workloads(64)]


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_a_workload_is_right_and_its_launches_do_not_grow(workload, backend, monkeypatch):
    launches, launch = [], compiler.Invocation._launch
    monkeypatch.setattr(
        compiler.Invocation, "_launch", lambda call, kernel: launches.append(kernel) or launch(call, kernel)
    )
    monkeypatch.setattr(plan, "WIDE", 1)  # a grid for everything, as at full size
    if workload.name.startswith("flash_attention"):  # the interpreter takes a second over each head
        for module in (workloads, sizes):
            monkeypatch.setattr(module, "HEADS", 2)
    counts = []
    for n in (1, 2):
        checked_call(workload, small_inputs(n)[workload.name]())
        counts.append(len(launches) - sum(counts))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("name", ["paged_attention", pytest.param("sparse_attention", marks=SLOW)])
def test_an_example(name, backend):
    example = importlib.import_module(f"examples.{name}")
    inputs = example.make_inputs(small=True)
    expected = as_tuple(example.reference(*inputs))
    check(name, example.run(*inputs), expected, example.TOLERANCE)


HARD_INPUTS = {
    "linear_w8_8": lambda: (
        randn(8, 96, dtype=BF16),
        torch.randint(-128, 128, (70, 96)).char(),
        randn(70, 1, dtype=BF16),
    ),
    "linear_w4_1": lambda: (
        randn(1, 96, dtype=BF16),
        torch.randint(256, (70, 3, 16)).byte(),
        randn(70, 3, 1, dtype=BF16),
    ),
    "whole_attention": lambda: (randn(1, 2, 70, 16), randn(1, 2, 300, 16), randn(1, 2, 300, 16), randn(1, 1, 70, 300)),
    "tiled_matmul": lambda: (randn(70, 130), randn(130, 67)),
    "conv_relu": lambda: (randn(2, 3, 9, 9), randn(5, 3, 3, 3)),
    "running_share": lambda: (torch.rand(2, 9000),),
}


@pytest.mark.parametrize("name", HARD_INPUTS)
def test_a_hard_workload_is_right_and_stores_nothing_but_its_result(name, backend):
    workload = next(each for each in hard_workloads.HARD_WORKLOADS if each.name == name)
    _, outputs = checked_call(workload, inputs := HARD_INPUTS[name]())
    assert workload.kernel.explain(*inputs, *outputs).count("tl.store(") == 1


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 100), (torch.float32, 5), (torch.int64, 40)])
def test_a_long_sort_is_merged_from_chunks(dtype, count, backend, monkeypatch):
    @pypto.jit
    def best(x: pypto.Tensor, positions: pypto.Tensor):
        positions[:] = x.sort(dim=-1, descending=True, stable=True)[1] if count == 100 else x.topk(count)[1].long()

    monkeypatch.setattr(sweeps, "CHUNK", 16)
    x = torch.randint(-9, 9, (3, 100), generator=torch.Generator().manual_seed(0)).to(dtype)
    best(x, positions := torch.zeros(3, count, dtype=torch.int64))
    assert torch.equal(positions, x.sort(dim=-1, descending=True, stable=True).indices[:, :count])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_scatter_has_a_grid_and_ends_as_if_in_order(dtype, accumulate, backend, monkeypatch):
    @pypto.jit
    def put(out: pypto.Tensor, rows: pypto.Tensor, x: pypto.Tensor):
        pypto.index_put_(out, (rows,), x, accumulate)

    monkeypatch.setattr(plan, "WIDE", 1)
    rows, x = torch.arange(150) * 7 % 11, torch.randint(-3, 4, (150, 20)).to(dtype)
    expected = torch.ones(12, 20, dtype=dtype)
    put(out := expected.clone(), rows, x)
    for row, values in zip(rows, x, strict=True):
        expected[row] = values + expected[row] * accumulate
    assert torch.equal(out, expected) and "def grid0" in put.explain(out, rows, x)


@SLOW
def test_a_single_query_needs_no_tensor_core(backend, monkeypatch):
    @pypto.jit
    def decode(q: pypto.Tensor, k: pypto.Tensor, out: pypto.Tensor):
        for head in pypto.loop(3):
            out[head] = (q[head] @ k[head].T).softmax(-1) @ k[head]

    monkeypatch.setattr(residency, "WIDEST_BESIDE_MATMULS", 64)
    for length in (50, 150):
        decode(q := randn(3, 1, 24), k := randn(3, length, 24), out := torch.zeros(3, 1, 24))
        torch.testing.assert_close(out, (q @ k.mT).softmax(-1) @ k)
        assert decode.explain(q, k, out).count("tl.store(") == 1


def test_debug_print_and_the_profile(backend, capsys):
    @pypto.jit
    def double(x: pypto.Tensor):
        for row in pypto.loop(2):
            x[row] = x[row] * 2
            pypto.debug_print("row", row, x[row])

    with pypto.profile() as profile:
        double(torch.arange(4).view(2, 2))
    assert capsys.readouterr().out == "row 0 [0 2]\nrow 1 [4 6]\n"
    assert [measure.runs for site, measure in profile.kernels["double"].sites.items() if "mul" in site.work] == [2]
    assert "x[row] = x[row] * 2" in profile.table()


def test_a_reduction_that_drops_its_axis_is_stored_with_its_row(backend):
    @pypto.jit
    def entropy(x: pypto.Tensor, out: pypto.Tensor):
        log_odds = x.log_softmax(-1)
        out[:] = -(log_odds.exp() * log_odds).sum(-1)

    entropy(x := randn(12, 5000), out := torch.zeros(12))
    torch.testing.assert_close(out, torch.distributions.Categorical(logits=x).entropy())
    assert entropy.explain(x, out).count("tl.store(") == 1


def test_a_scan_of_a_scan(backend):
    @pypto.jit
    def twice(x: pypto.Tensor, out: pypto.Tensor):
        out[:] = x.cumsum(-1).abs().cumsum(-1) + 1

    twice(x := torch.randint(-3, 4, (5, 70)).float(), out := torch.zeros(5, 70))
    assert torch.equal(out, x.cumsum(-1).abs().cumsum(-1) + 1)
