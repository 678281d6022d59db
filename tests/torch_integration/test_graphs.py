"""`torch.npu.NPUGraph`."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import pypto
from pypto.npu import internals
from tests.torch_integration.kernels import add_to_first, scale, scaled

pytestmark = pytest.mark.usefixtures("npu")


@pytest.fixture
def graph(npu):
    return torch.npu.NPUGraph()


@pytest.mark.parametrize("is_warm", [False, True])
def test_replay_recomputes_and_capture_computes_nothing(graph, backend, is_warm):
    x, total, count = torch.ones(4, 2).npu(), torch.zeros(4, 2).npu(), torch.zeros(1, dtype=torch.int32).npu()
    add_to_first.forget()
    if is_warm:
        add_to_first(x, count, total)
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        count += 1
        add_to_first(scaled(x + 1), count, total)
        result = total.sum(-1)
    assert not torch.npu.is_current_stream_capturing()
    assert count.item() == 0 and not total.any()
    graph.replay()
    assert result.tolist() == [8, 0, 0, 0]
    x.fill_(4)
    graph.replay()
    assert result.tolist() == [28, 20, 0, 0]


def test_a_program_of_the_builder_is_captured_and_marks_what_it_writes(graph):
    counter, x = pypto.tensor([2], pypto.DT_FP32), torch.zeros(2, device="npu")
    with pypto.function("count", counter):
        counter[:] = counter + 1
    with torch.npu.graph(graph):
        pypto.runtime._device_run_once_data_from_host(pypto.from_torch(x))
    version = x._version
    graph.replay(), graph.replay()
    assert (x.tolist(), x._version) == ([2, 2], version + 2)


def filled(x):
    y = torch.zeros(4, 6, device=x.device)
    y[1:3] = x[:2]
    y[:, 0] = 7
    return y.t_()


OPERATIONS = {
    "linear": lambda x: F.linear(x, x, x[:, 0]).softmax(-1),
    "narrow dtypes": lambda x: (x.bfloat16() @ x.T.to(torch.bfloat16)).float(),
    "two results": lambda x: torch.cat(x.topk(2), 1),
    "index": lambda x: x[x.argmax(0)],
    "number for a tensor": lambda x: torch.where(x > 0, x % 0.3, 1.0),
    "out": lambda x: torch.cumsum(x, 0, out=x.new_empty(0)),
    "factories": lambda x: x + torch.arange(6, device=x.device) + torch.tensor([2.0], device=x.device),
    "writes to views": filled,
    "norm": lambda x: F.layer_norm(x, [6]),
    "convolution": lambda x: F.conv1d(x, x[None, :, :3]),
    "scatter": lambda x: x.clone().index_add_(0, x.argmin(0)[:4], x),
    "another device": lambda x: x.to("npu:2") * 2,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operators_replay_as_they_run(graph, name):
    x = torch.zeros(4, 6, device="npu:1")
    with torch.npu.graph(graph):
        result = OPERATIONS[name](x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(result, OPERATIONS[name](x), rtol=0, atol=0)


def test_a_backward_pass_is_captured(graph):
    x = torch.zeros(3, device="npu", requires_grad=True)
    with torch.npu.graph(graph):
        (x * x).sum().backward()
    x.detach().fill_(4)
    graph.replay()
    assert x.grad.tolist() == [8, 8, 8]


def test_each_replay_draws_new_numbers(graph):
    with torch.npu.graph(graph):
        noise = torch.rand(8, device="npu")
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert not torch.equal(noise, first)


def test_a_graph_holds_its_memory_until_reset(graph):
    gc.collect()
    before = torch.npu.memory_allocated()
    x = torch.ones(4, 4, device="npu")
    with torch.npu.stream(torch.npu.Stream()):
        graph.capture_begin()
        y = scaled(x) + x
        graph.capture_end()
    x.data = torch.zeros(4, 4, device="npu")
    graph.replay()
    assert y.unique().item() == 3
    del x, y
    graph.reset()
    gc.collect()
    assert torch.npu.memory_allocated() == before


def test_a_replay_can_be_captured(graph):
    x, outer = torch.ones(1, 1).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        scale(x, x)
    with torch.npu.graph(outer):
        graph.replay(), graph.replay()
    assert x.item() == 1
    outer.replay()
    assert x.item() == 4


def test_the_host_and_other_threads_work_on(graph):
    x = torch.ones(1, 1).npu()
    with torch.npu.graph(graph), ThreadPoolExecutor(1) as pool:
        assert scaled(torch.ones(1, 1)).item() == 2
        assert pool.submit(lambda: (scaled(x) + 1).item()).result() == 3


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero, lambda x: x.equal(x), bool])
def test_reading_a_result_is_refused_and_ends_the_capture(graph, read):
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.npu.graph(graph):
        read(torch.ones(1, device="npu"))
    assert not torch.npu.is_current_stream_capturing()
    with pytest.raises(RuntimeError, match="no finished capture"):
        graph.replay()


def test_calls_out_of_order_are_refused(graph):
    with pytest.raises(RuntimeError, match="needs a capture_begin"):
        graph.capture_end()
    with torch.npu.graph(graph), pytest.raises(RuntimeError, match="do not nest"):
        torch.npu.NPUGraph().capture_begin()
    with pytest.raises(RuntimeError, match="Call reset"):
        graph.capture_begin()


def test_what_capture_reads_from_a_schema():
    aten = torch.ops.aten
    ops = aten.add_.Tensor, aten.add.out, aten.t_.default, aten.view.default, aten.nonzero.default, aten.equal.default
    assert [op for op in ops if internals.is_view(op)] == [aten.t_.default, aten.view.default]
    assert [op for op in ops if internals.is_in_place(op)] == [aten.add_.Tensor, aten.t_.default]
    assert [op for op in ops if internals.depends_on_data(op)] == [aten.nonzero.default, aten.equal.default]
    assert internals.has_result(aten.add_.Tensor) and not internals.has_result(aten._foreach_add_.Scalar)
