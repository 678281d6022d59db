"""The vector code of a sweep, and the passes that shape it, against the interpreter."""

import re

import pytest
import torch
from ops.checking import blank, difference, kernel_of, noise, sample

import pypto
from pypto.runtime.dtypes import to_torch
from tests.fuzz.programs import fenced


@pytest.fixture
def agree(monkeypatch):
    """Runs `compute`, which gives a list of results, on both backends. The inputs lie against guard pages."""

    def run(compute, *inputs):
        types = []
        monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
        kernel_of(lambda *xs: types.append([(x.shape, x.dtype) for x in compute(*xs)]), len(inputs))(*inputs)

        def body(*tensors):
            for out, result in zip(tensors[len(inputs) :], compute(*tensors[: len(inputs)]), strict=True):
                out[:] = result

        def results(at_start):
            outputs = [blank(shape, to_torch(dtype)) for shape, dtype in types[0]]
            kernel(*(fenced(x, at_start) for x in inputs), *outputs)
            return outputs

        kernel = kernel_of(body, len(inputs) + len(types[0]))
        expected = results(False)
        monkeypatch.setenv("PYPTO_BACKEND", "cpu")
        for at_start in (False, True):
            assert [difference(*pair) for pair in zip(results(at_start), expected, strict=True)] == [""] * len(expected)

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strided_reads_touch_nothing_beyond_the_ends(agree, dtype):
    def compute(x):
        early, late = (pypto.view(x, [3, 90], [0, start], valid_shape=[3, 90]) for start in (-5, 4))
        return [x[:, ::2], x[:, 1::3], x[:, :9:2], early[:, ::2], late[:, ::3]]

    agree(compute, sample((3, 75), dtype))


def test_padding_on_the_left_is_done_with_the_tail(agree):
    def compute(x):
        near, far, beyond = (pypto.view(x, [3, 200], [-1, start], valid_shape=[3, 200]) for start in (-1, -37, -300))
        return [near + far, near - beyond, pypto.sum(near, 1), pypto.cumsum(far, 1), pypto.amax(far[:, ::2], 1)]

    agree(compute, sample((3, 170)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8], ids=str)
def test_scans_of_any_length(agree, dtype):
    agree(lambda x: [pypto.cumsum(x[:, :length], 1) for length in (2, 5, 16, 150)], sample((3, 150), dtype))


def test_running_products(agree):
    agree(lambda x: [pypto.cumprod(x, 1), pypto.cumprod(x, 0)], 2.0 ** sample((9, 45)).round() * sample((45,)).sign())


def test_a_running_sum_keeps_fp64_and_never_falls():
    x, out = noise((4, 3000)).relu() * 2.0 ** sample((4, 3000)).mul(8), torch.empty(4, 3000)
    kernel_of(lambda x, out: out.move(pypto.cumsum(x, 1)), 2)(x, out)
    assert not difference(out, x.double().cumsum(1).float(), ulps=1)
    assert (out.diff() >= 0).all()


@pytest.mark.parametrize(("shape", "axis"), [((1031, 130), 0), ((1, 67, 1990), 1), ((44_001, 3), 0)], ids=str)
def test_tall_reductions(agree, shape, axis):
    def compute(x):
        centred = x - pypto.amax(x - 9.0, axis, True)
        return [pypto.sum(x, axis), pypto.sum(x * x, axis), pypto.amin(centred, axis), centred, pypto.argmax(x, axis)]

    agree(compute, sample(shape))


def test_stores_of_concats_and_reshapes(agree):
    def compute(x, weight):
        rotated = pypto.concat([x[:, 24:] * -1.0, x[:, :24]], 1)
        heads = pypto.reshape(x @ weight, [5, 3, 16])
        return [x + rotated * weight[0:1], pypto.relu(heads + weight[:3, :16]), pypto.concat([x, weight], 0)]

    agree(compute, sample((5, 48)), sample((48, 48), seed=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("width", [2, 3, 4])
def test_rows_of_a_few_elements(agree, dtype, width):
    def compute(x):
        pieces = [x[:, number::width] - x[:, 0::width] for number in reversed(range(width))]
        groups = x.view(5, 37, width)
        return [torch.stack(pieces, -1).flatten(1) * x, groups - groups.amax(-1, keepdim=True), groups.sum(-1)]

    agree(compute, torch.randint(-9, 9, (5, 37 * width)).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("columns", [1, 8, 40])
def test_weights_on_the_left(agree, dtype, columns):
    def compute(codes, scales, x):
        plain = pypto.cast(codes, x.dtype)
        return [pypto.matmul(weights, x, pypto.DT_FP32) for weights in (plain[:300], plain * scales)]

    codes, scales = torch.randint(-8, 8, (900, 300), dtype=torch.int8), torch.randint(1, 4, (900, 1)).to(dtype)
    agree(compute, codes, scales, torch.randint(-4, 4, (300, columns)).to(dtype))


def test_no_mask_is_taken_from_a_register_that_its_instruction_cannot_name():
    @pypto.jit
    def kernel(a: pypto.Tensor, out: pypto.Tensor):
        row = pypto.cast(a[2:3, 0:5], pypto.DT_FP32, satmode=pypto.SaturationMode.ON)
        column = pypto.cast(row.T, pypto.DT_BF16, satmode=pypto.SaturationMode.ON)
        pypto.atomic_add(pypto.clip(column, -9, 9), [8, 0], a)
        out[0:, 0:] = pypto.cast(column, pypto.DT_FP16, satmode=pypto.SaturationMode.ON)

    a, expected = torch.randint(1, 9, (64, 40)).bfloat16(), torch.zeros(100, 3).half()
    expected[:5, 0] = a[2, :5]
    kernel(a, out := torch.zeros_like(expected))
    assert torch.equal(out, expected)
    assert not re.search(r"movmsk\w*\s+%[xy]mm(1[6-9]|[23]\d)", kernel.explain(a, out, show="assembly"))
