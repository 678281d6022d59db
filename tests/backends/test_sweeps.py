"""The vector code of a sweep, and the passes that shape it, against the interpreter."""

import pytest
import torch
from ops.checking import blank, difference, kernel_of, sample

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
