"""Long reductions and scans, which the whole GPU shares."""

import pytest
import torch

import pypto
from benchmarks import gpu_stats
from pypto import DYNAMIC, STATIC, Tensor
from pypto.backends.triton import plan, segments, tiling, turning

pytestmark = pytest.mark.usefixtures("gpu")

LONG = 1 << 24


def kernel_of(function, x, expected, is_dynamic):
    Input = Tensor([DYNAMIC, *[STATIC] * (x.ndim - 1)]) if is_dynamic else Tensor
    Output = Input if expected.shape == x.shape else Tensor

    def apply(x: Input, out: Output):
        out[:] = function(x)

    return pypto.jit(apply)


@pytest.mark.parametrize(
    ("function", "shape", "is_dynamic"),
    [
        (lambda x: x.sum().reshape(1), (LONG // 4, 4), False),
        (lambda x: x.amax(0), (LONG // 1024, 1024), True),
        (lambda x: x.cumsum(0), (LONG // 16, 16), False),
    ],
)
def test_the_grid_is_full_and_the_scratch_small(function, shape, is_dynamic):
    out = torch.empty_like(function(torch.empty(shape, device="meta")), device="cpu")
    launches, scratch = gpu_stats.dry_run(kernel_of(function, x := torch.empty(shape), out, is_dynamic), [x, out])
    assert launches[0][1] >= 2 * gpu_stats.PROCESSORS and scratch < 1 << 18


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(plan, "WIDE", 1)
    for module, values in [
        (tiling, {"ELEMENTS": 128, "STREAMED_ELEMENTS": 128, "TRANSPOSED_ROWS": 4}),
        (segments, {"MIN_STEPS": 3, "PROGRAMS": 6, "FULL_GRID": 4}),
        (turning, {"MIN_ELEMENTS": 2}),
    ]:
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize(
    ("function", "shape", "is_dynamic"),
    [
        (lambda x: x.softmax(0) + x.logsumexp(0), (900,), False),
        (lambda x: x.cumsum(1).abs().cumsum(1) - x.amin(1, keepdim=True), (2, 700), False),
        (lambda x: x.cumsum(0) * x, (300, 3), True),
        (lambda x: x.sum((0, 2)), (150, 2, 3), False),
    ],
)
def test_rows_in_segments(function, shape, is_dynamic):
    x = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(0)).float()
    kernel = kernel_of(function, x, function(x), is_dynamic)
    for rows in (len(x), 5)[: 1 + is_dynamic]:
        kernel(x[:rows], out := torch.zeros_like(expected := function(x[:rows])))
        torch.testing.assert_close(out, expected)
    assert "def segments0" in kernel.explain(x, function(x))


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("shift", [0, 1])
def test_a_row_that_is_overwritten(shift):
    @pypto.jit
    def centre(x: Tensor, total: Tensor):
        row = x[:, shift : shift + 600]
        total[:] = total + row.sum(1, keepdim=True)
        x[:, :600] = row - row.amax(1, keepdim=True)

    x, total = torch.arange(1202.0).view(2, 601) % 89, torch.ones(2, 1)
    row = x[:, shift : shift + 600].clone()
    centre(x, total)
    assert torch.equal(x[:, :600], row - 88) and torch.equal(total, 1 + row.sum(1, keepdim=True))
