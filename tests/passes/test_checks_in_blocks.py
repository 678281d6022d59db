"""A check keeps no loop from being merged and no chain from being cut, and it still fails where it should."""

import pytest
import torch

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.backends.cpu import scheduling
from pypto.backends.cpu.processor import host
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.aliasing import disjoint
from pypto.language import checks
from pypto.language.tensor.tensor import rounded
from pypto.passes.coarsen import coarsen_loops
from pypto.passes.pipeline import optimise
from pypto.passes.split_rows import split_rows
from tests.gradients.derivation import backward, recorded

Rows = Tensor([DYNAMIC, STATIC])


def heights(run, program):
    """Those of the products, after the pass."""
    program = run(optimise(program, disjoint(len(program.parameters))), scheduling.target_for(host()))
    return {node.shape[-2] for node in ir.walk(program.body) if isinstance(node, ir.Matmul)}


def test_checks_in_a_loop_that_is_merged():
    @pypto.jit
    def kernel(x: Rows, y: Rows, w: Tensor, out: Rows):
        for i in pypto.loop(0, x.shape[0], 4):
            a, b = x[i : i + 4], y[i : i + 4]
            checks.require(ex.is_zero(a.valid_shape[0].expr - b.valid_shape[0].expr), ValueError, "row ", i.expr)
            checks.require(rounded(b >= 0), IndexError, "negative from ", i.expr)
            checks.require(rounded((product := a @ w) < 100), OverflowError, "large")
            out[i:, :] = product

    x, y, w, out = tensors = torch.ones(301, 8), torch.ones(301, 8), torch.ones(8, 8), torch.empty(301, 8)
    kernel(*tensors)
    assert out.eq(8).all() and min(heights(coarsen_loops, recorded(kernel, *tensors))) > 32
    assert not any(isinstance(node, ir.Check) for node in ir.walk(backward(recorded(kernel, *tensors)).body))
    with pytest.raises(ValueError, match="row 296"):
        kernel(x, y[:299], w, out)
    with pytest.raises(IndexError, match="negative from 248"):
        kernel(x, y.index_fill(0, torch.tensor(250), -1), w, out)
    with pytest.raises(OverflowError, match="large"):
        kernel(x.index_fill(0, torch.tensor(300), 50), y, w, out)


def test_a_check_of_what_the_loop_wrote_stays_in_it():
    @pypto.jit
    def kernel(x: Tensor, w: Tensor, out: Tensor):
        for i in pypto.loop(0, 16, 4):
            out[i:, :] = x[i : i + 4] @ w
            checks.require(rounded(out[i : i + 4] > 0), ValueError, "row ", i.expr)

    kernel(torch.ones(16, 2), torch.ones(2, 2), out := torch.zeros(16, 2))
    assert out.eq(2).all()


def test_a_check_of_the_scores_is_cut_with_them(monkeypatch):
    @pypto.jit
    def kernel(q: Tensor, k: Tensor, out: Tensor):
        checks.require(rounded((scores := q @ k.T) < 100), OverflowError, "large")
        out[:] = scores.softmax(-1) @ k

    monkeypatch.setattr(scheduling, "BLOCK_BYTES", 32)
    q, k, out = tensors = torch.ones(301, 2), torch.ones(32, 2), torch.empty(301, 2)
    kernel(*tensors)
    assert out.eq(1).all() and max(heights(split_rows, recorded(kernel, *tensors))) < 100
    with pytest.raises(OverflowError, match="large"):
        kernel(q.index_fill(0, torch.tensor(300), 50), k, out)
