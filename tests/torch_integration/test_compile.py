"""A kernel called with no wrapper inside `torch.compile`."""

import dataclasses
import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx

import pypto
from pypto import Tensor
from tests.torch_integration.kernels import Rows, add_to_first, scale, scaled

pytestmark = pytest.mark.usefixtures("fresh_compiler")
INDUCTOR = pytest.param(
    "inductor", marks=[pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")]
)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", INDUCTOR])
def test_a_kernel_sits_between_torch_operators_at_any_size(compiler):
    def step(x, count, total):
        add_to_first(scaled((x + 1).T.contiguous().T.contiguous(), 3.0), count, total)
        return total * 2

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=compiler)
    for stance, rows in [("default", 5), ("fail_on_recompile", 11)]:
        x, total = torch.randn(rows, 8), torch.ones(rows, 8)
        expected = torch.cat([(x[:3] + 1) * 3 + 1, total[3:]])
        with torch.compiler.set_stance(stance):
            result = compiled(x, torch.tensor([3], dtype=torch.int32), total)
        assert torch.equal(total, expected) and torch.equal(result, expected * 2)


def test_the_graph_declares_just_what_is_written():
    graph = make_fx(lambda x, out: scale(x, out), tracing_mode="symbolic")(torch.ones(5, 8), torch.ones(5, 8)).graph
    x, out, call, _ = graph.nodes
    assert call.target is torch.ops.openpto.launch.default and call.args[1:3] == ([x], [out])
    assert not list(torch.ops.pypto)


def test_an_input_sees_writes_to_the_memory_that_it_shares():
    @pypto.frontend.jit
    def doubling(x: Rows, out: Rows):
        for row in pypto.loop(out.shape[0]):
            out[row:, :] = x[row : row + 1] * 2

    def run(x):
        y = x + 1
        doubling(y[:-1], y[1:])
        return y

    result = torch.compile(run, fullgraph=True, backend="aot_eager")(torch.zeros(4, 1))
    assert result.flatten().tolist() == [1, 2, 4, 8]


@dataclasses.dataclass(frozen=True, slots=True)
class Affine:
    factors: list[float]
    offset: int
    dtype: pypto.DataType = pypto.DT_FP32


class PlainAffine:
    def __init__(self, factors, offset, dtype):
        self.factors, self.offset, self.dtype = factors, offset, dtype


@pypto.frontend.jit
def affine(x: Tensor, out: Tensor, *, by):
    out[:] = pypto.cast(x * by.factors[0] + by.offset, by.dtype)


@pytest.mark.parametrize("kind", [Affine, PlainAffine])
@pytest.mark.parametrize("dynamic", [False, True])
def test_constants_are_guarded_wherever_they_are_made(kind, dynamic):
    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=dynamic)
    def twice(x, outer, offset):
        affine(x, x, by=outer)
        affine(x, x, by=kind(factors=[10.0], offset=offset, dtype=pypto.DT_FP32))
        return x

    outer = kind(factors=[2.0], offset=3, dtype=pypto.DT_FP32)
    assert twice(torch.ones(2), outer, 4).tolist() == [54, 54]
    outer.factors[0] = 3.0
    assert twice(torch.ones(2), outer, 5).tolist() == [65, 65]


def test_each_kernel_has_its_own_graph():
    def adding(amount):
        @pypto.frontend.jit
        def add(x: Tensor):
            x[:] = x + amount

        return add

    counter, x = CompileCounter(), torch.zeros(1)
    call = torch.compile(lambda kernel: kernel(x), fullgraph=True, backend=counter)
    for kernel in [adding(1), adding(10)] * 2:
        call(kernel)
    assert (x.item(), counter.frame_count) == (22, 2)


def test_a_kernel_runs_in_a_frame_that_dynamo_skips():
    uncompiled = torch.compiler.disable(scaled, recursive=False)
    assert torch.compile(lambda x: uncompiled(x + 1, 5.0), backend="aot_eager")(torch.ones(1, 1)).item() == 10


def test_a_write_that_was_not_declared_is_refused():
    @pypto.frontend.jit
    def fickle(a: Tensor, b: Tensor):
        (a if a.shape[0] > 4 else b)[:] = a + b

    call = torch.compile(lambda a, b: fickle(a, b), fullgraph=True, dynamic=True, backend="aot_eager")
    call(torch.ones(3), torch.ones(3))
    a = torch.ones(5)
    with pytest.raises(pypto.error.PyptoRtError, match="now writes an argument"):
        call(a, torch.ones(5))
    assert a.tolist() == [1] * 5


def test_a_wrong_argument_is_named_while_compiling():
    with pytest.raises(Exception, match=r"torch\.int64 .* of `x`"):
        torch.compile(scaled, fullgraph=True, backend="eager")(torch.ones(2, 2, dtype=torch.int64))


def test_eager_calls_never_load_dynamo(run_python):
    output = run_python("""
        import sys, torch, pypto

        @pypto.frontend.jit
        def double(x: pypto.Tensor):
            x[:] = x * 2

        x = torch.ones(1)
        double(x), double(x)
        print(x.item(), "torch._dynamo" in sys.modules)
    """)
    assert output == "4.0 False"
