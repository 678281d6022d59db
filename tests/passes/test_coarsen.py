"""Loops over a few rows at a time are merged only where that cannot show."""

import pytest
import torch

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.backends.cpu.processor import host
from pypto.backends.cpu.scheduling import target_for
from pypto.ir import aliasing
from pypto.ir import nodes as ir
from pypto.ir.verifier import verify
from pypto.passes.coarsen import coarsen_loops
from pypto.passes.pipeline import optimise

BODIES = {
    "plain": (True, lambda tile, w, i: tile @ w),
    "bias": (True, lambda tile, w, i: pypto.relu(tile @ w + w[:1, :]) * 2.0),
    "by rows": (True, lambda tile, w, i: (tile - pypto.amax(tile, -1, keepdim=True)) @ w),
    "scanned": (True, lambda tile, w, i: pypto.cumsum(tile @ w, -1)),
    "down columns": (False, lambda tile, w, i: tile @ w + pypto.sum(tile, 0, keepdim=True)),
    "by position": (False, lambda tile, w, i: tile @ w + pypto.full(tile.shape, i % 3, tile.dtype)),
    "moving weights": (False, lambda tile, w, i: tile @ pypto.view(w, w.shape, [0, i % 3], valid_shape=w.shape)),
}


def outcome(backend, monkeypatch, kernel, rows, is_in_place):
    monkeypatch.setenv("PYPTO_BACKEND", backend)
    generator = torch.Generator().manual_seed(rows)
    x, w, out = (
        torch.randint(-3, 4, shape, generator=generator).float() for shape in [(rows, 24), (24, 24), (310, 24)]
    )
    kernel(x, w, x if is_in_place else out)
    return x, out


def is_merged():
    program = optimise(pypto.get_last_function().kernel.program, aliasing.disjoint(3))
    verify(merged := coarsen_loops(program, target_for(host())))
    return max(node.shape[0] for node in ir.walk(merged.body) if isinstance(node, ir.Matmul)) > 32


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize(
    ("height", "extent", "skipped"), [(1, DYNAMIC, 0), (5, DYNAMIC, 7), (4, STATIC, 0), (1, STATIC, 3)]
)
def test_merged_iterations_give_the_same_result(name, height, extent, skipped, monkeypatch):
    can_merge, compute = BODIES[name]

    @pypto.frontend.jit
    def kernel(x: Tensor[[extent, STATIC]], w: Tensor, out: Tensor[[extent, STATIC]]):
        for i in pypto.loop(2, x.shape[0] - skipped, height):
            out[i + 1 :, :] = compute(x[i : i + height, :], w, i)

    for rows, is_in_place in [(3, False), (150, True), (300, False)]:
        ours, expected = (outcome(each, monkeypatch, kernel, rows, is_in_place) for each in ("cpu", "interpreter"))
        compared = slice(6 if is_in_place else None)  # in place, each row feeds the next, and they soon grow inexact
        assert all(torch.equal(a[compared], b[compared]) for a, b in zip(ours, expected, strict=True))
    assert is_merged() == can_merge
