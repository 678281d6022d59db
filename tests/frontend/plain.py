"""Runs one function of a list of integers both as plain Python and as a kernel."""

import inspect

import pytest
import torch

import pypto
from pypto.error import FeError

Values = pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32)
INPUTS = [[3, -1, 5], [-4], [], [0, 2, 2, 7], [1, 0]]


def loop(x):
    """The positions of `x`."""
    return pypto.loop(x.shape[0]) if isinstance(x, pypto.Tensor) else range(len(x))


def compiled(body):
    @pypto.jit
    def kernel(x: Values, out: pypto.Tensor):
        out[0] = body(x)

    def call(values):
        kernel(torch.tensor(values, dtype=torch.int32), out := torch.zeros(1, dtype=torch.int32))
        return out.item()

    return call


def assert_agrees(body):
    """Where Python raises, the call must raise the same class."""
    call = compiled(body)
    for values in INPUTS if "x[0]" not in inspect.getsource(body) else filter(None, INPUTS):
        try:
            expected = body(values)
        except Exception as error:
            with pytest.raises(type(error)):
                call(values)
        else:
            assert call(values) == expected, values


def assert_refused(body, match):
    """The error must show the line that ends in `# <-`."""
    lines, first = inspect.getsourcelines(body)
    (line,) = (first + number for number, text in enumerate(lines) if text.rstrip().endswith("# <-"))
    with pytest.raises(FeError, match=match) as caught:
        compiled(body)([1, 2])
    assert f"line {line}," in str(caught.value)


def cases(group):
    """Parametrises `body` over the functions of a class."""
    bodies = [each for each in vars(group).values() if inspect.isfunction(each)]
    return pytest.mark.parametrize("body", bodies, ids=lambda body: body.__name__)
