import inspect

import pytest
import torch

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC, Tensor

Rows = Tensor[[DYNAMIC, STATIC], DT_FP32]


@pypto.jit
def softmax(x: Rows, out: Rows):
    for row in pypto.loop(0, x.shape[0], 64):
        tile = x[row : row + 64, :]
        shifted = tile - pypto.amax(tile, -1, keepdim=True)
        e = pypto.exp(shifted)
        out[row:, :] = e / pypto.sum(e, -1, keepdim=True)


def test_fused_operations_are_listed_by_line_and_nothing_runs():
    out = torch.zeros(200, 256)
    text = softmax.explain(torch.ones(200, 256), out)
    first = inspect.getsourcelines(softmax)[1]
    assert text.startswith("kernel softmax(x: FP32[200, 256], out: FP32[200, 256])")
    assert "4 iterations, parallel: no iteration writes what another touches" in text
    assert text.count("loop nest over") == 1 and "[<=64, 256], 3 passes along each row" in text
    assert f"test_explain.py:{first + 5}  e = pypto.exp(shifted)  -> exp\n" in text
    assert "-> amax, sub\n" in text and "-> sum, div, write out\n" in text
    assert not out.any()


def test_each_loop_says_why_it_is_parallel_or_not():
    @pypto.jit
    def loops(x: Rows, places: Tensor[[DYNAMIC], DT_INT32], out: Rows, small: Tensor[[4], DT_FP32]):
        running = pypto.zeros(1, 256)
        for i in pypto.loop(x.shape[0]):
            running[:] = running + x[i : i + 1]
            out[i:, :] = running
        for i in pypto.loop(x.shape[0]):
            out[places[i] :, :] = x[i : i + 1]
        for i in pypto.loop(4):
            small[i:] = small[i : i + 1] + 1.0

    text = loops.explain(torch.ones(8, 256), torch.arange(8).int(), torch.ones(8, 256), torch.ones(4))
    carried, scattered, tiny = (line for line in text.splitlines() if line.lstrip().startswith("#"))
    assert "in order: its iterations write the same part of" in carried
    assert "parallel if a check before the loop" in scattered
    assert "too little work" in tiny


def test_products_scratch_and_overlaps():
    @pypto.jit
    def chain(a: Tensor(), b: Tensor(), out: Tensor()):
        hidden = pypto.exp(pypto.matmul(a, b, DT_FP32))
        out[:] = pypto.matmul(hidden, b, DT_FP32)

    a, b = torch.ones(32, 64), torch.ones(64, 64)
    text = chain.explain(a, b, torch.ones(32, 64))
    assert text.count("matmul [32, 64] @ [64, 64]") == 2 and "-> matmul, exp" in text
    assert "8 KiB  shared      FP32[32, 64], written at test_explain.py" in text
    assert "overlaps" not in text and "`out` overlaps `a`" in chain.explain(a, b, a)


def test_listings():
    arguments = torch.ones(2, 16), torch.ones(2, 16)
    text = softmax.explain(*arguments, show=["ir", "llvm", "assembly"])
    for heading in ("IR as recorded", "IR after simplify", "LLVM IR", "Assembly"):
        assert f"== {heading} ==" in text
    assert 'define i64 @"kernel"' in text and "kernel:" in text.partition("== Assembly ==")[2]
    assert "== LLVM IR ==" not in softmax.explain(*arguments, show="ir")
    with pytest.raises(pypto.error.FeError, match="not 'ptx'"):
        softmax.explain(*arguments, show="ptx")


def test_a_function_that_comes_through_torch_has_the_users_line():
    @pypto.jit
    def kernel(x: pypto.Tensor, out: pypto.Tensor):
        normal = torch.nn.functional.layer_norm(x, (8,))
        out[:] = normal

    text = kernel.explain(torch.ones(4, 8), torch.ones(4, 8))
    assert "normal = torch.nn.functional.layer_norm" in text
    assert "overrides.py" not in text
