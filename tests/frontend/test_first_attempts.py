"""What a PyTorch user writes first. Each attempt works, or is told its line and a remedy, and the remedy works."""

import inspect
import math
import warnings

import numpy as np
import pytest
import torch

import pypto
from pypto import DT_FP32 as FP32
from pypto.error import PyptoError, PyptoWarning
from tests.language.support import Rows, kernel

_draws = torch.Generator().manual_seed(0)
# A kernel gets these by the names of its parameters, and a reference gets them in the same way.
GIVEN = {
    "x": torch.randn(5, 6, generator=_draws),
    "w": torch.randn(6, 6, generator=_draws),
    "gain": torch.randn(6, generator=_draws),
    "half": torch.randn(5, 6, generator=_draws).half(),
    "codes": torch.randint(-8, 8, (6, 6), dtype=torch.int8, generator=_draws),
    "ids": torch.tensor([3, 0, 4, 1, 1]),
    "wide": torch.randn(3, 6, generator=_draws),
}
GAIN, ARRAY = GIVEN["gain"], GIVEN["gain"].numpy()


def arguments_of(function, expected=None):
    names = inspect.signature(function).parameters
    return [torch.zeros_like(expected) if name == "out" else GIVEN[name].clone() for name in names]


def assert_computes(function, reference):
    expected = reference(*arguments_of(reference))
    arguments = arguments_of(function, expected)
    result = kernel(function)(*arguments)
    torch.testing.assert_close(arguments[-1] if result is None else result, expected)


@pytest.fixture(autouse=True)
def strictly_and_quickly(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    with warnings.catch_warnings():
        warnings.simplefilter("error", PyptoWarning)
        yield


class Refused:
    """The line of `attempt` that is at fault is its last, or the one marked `# here`."""

    def test_the_message_has_the_line_and_the_remedy(self):
        attempt, reference = type(self).attempt, type(self).reference
        arguments = arguments_of(attempt, reference(*arguments_of(reference)))
        lines, first = inspect.getsourcelines(attempt)
        line = first + next((n for n, text in enumerate(lines) if "# here" in text), len(lines) - 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                kernel(attempt)(*arguments)
            except PyptoError as error:
                message = str(error)
            else:
                message = "\n".join(f"{each.filename}:{each.lineno} {each.message}" for each in caught)
        assert f"{__file__}:{line}" in message or f'{__file__}", line {line}' in message
        assert self.words in message

    def test_the_remedy_works(self):
        assert_computes(type(self).remedied, type(self).reference)


# A quantised layer


class TestProductOfTwoDtypes(Refused):
    words, reference = "pypto.cast", lambda half, w: half.float() @ w

    def attempt(half, w, out):
        out[:] = half @ w

    def remedied(half, w, out):
        out[:] = pypto.cast(half, torch.float32) @ w


class TestOutputOfAnotherDtype(Refused):
    words, reference = "pypto.cast", lambda half: half.float() * 2

    def attempt(half, out):
        out[:] = half * 2

    def remedied(half, out):
        out[:] = pypto.cast(half * 2, out.dtype)


class TestCapturedArray(Refused):
    words, reference = "Pass it to the kernel", lambda x: x * GAIN

    def attempt(x, out):
        out[:] = ARRAY * x

    def remedied(x, gain, out):
        out[:] = x * gain


class TestProductWithoutItsDtype(Refused):
    words, reference = "pypto.matmul(input, mat2, out_dtype", lambda x, w: x @ w

    def attempt(x, w, out):
        out[:] = pypto.matmul(x, w)

    def remedied(x, w, out):
        out[:] = pypto.matmul(x, w, FP32)


class TestValuesForAShape(Refused):
    words, reference = "pypto.full", lambda x: x * 0.5

    def attempt(x, out):
        out[:] = x * pypto.tensor([0.5])

    def remedied(x, out):
        out[:] = x * pypto.full([1], 0.5, FP32)


# Attention over a cache


class TestKeysNotTransposed(Refused):
    words, reference = "b_trans=True", lambda x, wide: x @ wide.T

    def attempt(x, wide, out):
        out[:] = x @ wide

    def remedied(x, wide, out):
        out[:] = pypto.matmul(x, wide, FP32, b_trans=True)


class TestPrefixOfACache(Refused):
    words, reference = "valid_shape=[n, width]", lambda w, ids: w[: ids[0]].sum(0)

    def attempt(w, ids, out):
        out[:] = pypto.sum(w[: ids[0]], 0)

    def remedied(w, ids, out):
        out[:] = pypto.sum(pypto.view(w, [6, 6], [0, 0], valid_shape=[ids[0], 6]), 0)


class TestPositionInATensor(Refused):
    words, reference = "`t[0]`", lambda w, ids: w[ids.max() :][:1]

    def attempt(w, ids, out):
        at = pypto.amax(ids, 0)
        out[:] = w[at : at + 1]

    def remedied(w, ids, out):
        at = pypto.amax(ids, 0)[0]
        out[:] = w[at : at + 1]


class TestIntOfAPosition(Refused):
    words, reference = "leave out `int(...)`", lambda w, ids: w[ids[0]]

    def attempt(w, ids, out):
        out[:] = w[int(ids[0])]

    def remedied(w, ids, out):
        out[:] = w[ids[0]]


class TestMaximumWithoutKeepdim(Refused):
    words, reference = "keepdim=True", lambda x: x - x.amax(-1, keepdim=True)

    def attempt(x, out):
        out[:] = x - pypto.amax(x, -1)

    def remedied(x, out):
        out[:] = x - pypto.amax(x, -1, keepdim=True)


class TestMathOnATensor(Refused):
    words, reference = "pypto.exp", lambda x: x.exp()

    def attempt(x, out):
        out[:] = math.exp(x)

    def remedied(x, out):
        out[:] = pypto.exp(x)


class TestNumpyOnATensor(TestMathOnATensor):
    def attempt(x, out):
        out[:] = np.exp(x)


class TestNumpyArrayOfATensor(TestMathOnATensor):
    words = "operations of pypto"

    def attempt(x, out):
        out[:] = np.exp(np.asarray(x))


# A scan


def test_a_whole_dynamic_tensor_and_zeros_of_its_size():
    def attempt(x: Rows, out: Rows):
        out[:] = pypto.zeros(x.shape[0], 6) + x * 2

    assert_computes(attempt, lambda x: x * 2)


class TestRangeOfADynamicSize(Refused):
    words, reference = "pypto.loop", lambda x: x.cumsum(0)

    def attempt(x: Rows, out: Rows):
        state = pypto.zeros(6)
        for i in range(x.shape[0]):  # here
            out[i] = state = state + x[i]

    def remedied(x: Rows, out: Rows):
        state = pypto.zeros(6)
        for i in pypto.loop(x.shape[0]):
            out[i] = state = state + x[i]


class TestRangeOfALength(TestRangeOfADynamicSize):
    def attempt(x: Rows, out: Rows):
        for i in range(len(x)):  # here
            out[i] = x[i]


class TestRowsOfADynamicTensor(TestRangeOfADynamicSize):
    def attempt(x: Rows, out: Rows):
        for i, row in enumerate(x):  # here
            out[i] = row


class TestStateFromANumber(TestRangeOfADynamicSize):
    words = "pypto.zeros"

    def attempt(x: Rows, out: Rows):
        state = 0
        for i in pypto.loop(x.shape[0]):  # here
            out[i] = state = x[i] + state


class TestGrowingResult(TestRangeOfADynamicSize):
    words = "write them into a tensor"

    def attempt(x: Rows, out: Rows):
        sums = x[0:1]
        for i in pypto.loop(1, x.shape[0]):  # here
            sums = pypto.concat([sums, sums[-1:] + x[i]])
        out[0:] = sums


class TestListByALoopIndex(Refused):
    words, reference = "index a tensor in place of a list", lambda x, ids: x[ids]

    def attempt(x, out):
        for i in pypto.loop(5):
            out[i] = x[[3, 0, 4, 1, 1][i]]

    def remedied(x, ids, out):
        for i in pypto.loop(5):
            out[i] = x[ids[i]]


# Sampling


class TestRangeOfATensor(Refused):
    words, reference = "pypto.loop(t[0])", lambda ids, gain: gain * ids.max()

    def attempt(ids, gain, out):
        for _ in range(pypto.amax(ids, 0)):  # here
            out[:] += gain

    def remedied(ids, gain, out):
        for _ in pypto.loop(pypto.amax(ids, 0)[0]):
            out[:] += gain


class TestTensorAsACondition(Refused):
    words, reference = "pypto.where", lambda x: x.relu()

    def attempt(x, out):
        out[:] = x if x > 0 else 0.0

    def remedied(x, out):
        out[:] = pypto.where(x > 0, x, 0.0)


class TestPythonsMax(TestTensorAsACondition):
    words = "maximum"

    def attempt(x, out):
        out[:] = max(x, 0.0)

    def remedied(x, out):
        out[:] = pypto.maximum(x, 0.0)


class TestChainedComparison(Refused):
    words, reference = "pypto.logical_and", lambda x: (x > 0) & (x < 1)

    def attempt(x, out):
        out[:] = 0 < x < 1

    def remedied(x, out):
        out[:] = pypto.logical_and(x > 0, x < 1)


class TestSelectionByAMask(Refused):
    words, reference = "pypto.where(mask, t, 0.0)", lambda gain: gain[gain > 0].sum()[None]

    def attempt(gain, out):
        out[:] = pypto.sum(gain[gain > 0], 0)

    def remedied(gain, out):
        out[:] = pypto.sum(pypto.where(gain > 0, gain, 0.0), 0)


class TestUpdateByAMask(Refused):
    words, reference = "t[:] = pypto.where(mask, new, t)", lambda x: torch.where(x > 0, x / 1.25, x)

    def attempt(x):
        x[x > 0] /= 1.25

    def remedied(x):
        x[:] = pypto.where(x > 0, x / 1.25, x)


class TestFloatsAsIndices(Refused):
    words, reference = "pypto.cast(index, pypto.DT_INT32)", lambda w, gain: w[gain.abs().int()]

    def attempt(w, gain, out):
        out[:] = w[pypto.abs(gain)]

    def remedied(w, gain, out):
        out[:] = w[pypto.cast(pypto.abs(gain), pypto.DT_INT32)]


# A training step


class TestReboundOutput(Refused):
    words, reference = "`out[:] = ...`", lambda x: x * 2

    def attempt(x, out):
        out = x * 2  # noqa: F841

    def remedied(x, out):
        out[:] = x * 2


class TestStepThatOnlyRebinds(Refused):
    words, reference = "`w[:] -= ...`", lambda w, gain: w - 0.1 * gain

    def attempt(gain, x, w):
        x[:] = x @ w
        w -= 0.1 * gain

    def remedied(gain, x, w):
        x[:] = x @ w
        w[:] -= 0.1 * gain


class TestGradient(TestStepThatOnlyRebinds):
    words = "pass them in as parameters"

    def attempt(w):
        w[:] -= 0.1 * w.grad


class TestReturnWithoutAnnotation(Refused):
    words, reference = "-> pypto.Tensor", lambda x: x * x

    def attempt(x):
        return x * x

    def remedied(x) -> pypto.Tensor:
        return x * x


class TestFormattedLoss(Refused):
    words, reference = "pypto.debug_print", lambda gain: (gain * gain).sum()[None]

    def attempt(gain, out):
        out[:] = pypto.sum(gain * gain, 0)
        print(f"loss {out:.3f}")

    def remedied(gain, out):
        out[:] = pypto.sum(gain * gain, 0)
        pypto.debug_print("loss", out)


# These need no remedy.


def torchs_dtypes(half: pypto.Tensor[[5, 6], torch.float16], out: pypto.Tensor([5, 6], torch.float32)):
    total = pypto.tensor([5, 6], torch.float32)
    total[:] = pypto.zeros(6, dtype=torch.float32) + pypto.cast(half, torch.float32)
    out[:] = total * pypto.Element(torch.float32, 2.0)


def dtype_tests(half, out):
    assert half.dtype != torch.float32 and torch.float16 == half.dtype
    out[:] = -half if half.dtype in (torch.bfloat16, torch.float16) else half


def mask_with_the_least_value(x):
    x[x < 0] = torch.finfo(x.dtype).min


def item(gain, out):
    out[:] = gain / pypto.amax(gain, 0).item()


def embedding(w: Rows, ids, gain, out):
    out[:] = w[ids] * gain[None, :]


def rotary(x, out):
    out[..., 0::2], out[..., 1::2] = -x[..., 1::2], x[..., 0::2]


def cross_entropy_gradient(ids, x):
    x[:] = pypto.softmax(x, -1)
    x[pypto.arange(len(ids)), ids] -= 1


def integer_weights(x, codes, gain, out):
    out[:] = x @ (codes * gain)


def root_of_a_dynamic_size(x: Rows, out):
    out[:] = x[0] / math.sqrt(x.shape[0])


def cat(x, w, out):
    out[:] = pypto.cat([w, x])


def as_float(gain, out):
    out[:] = gain / float(pypto.amax(gain, 0))


@pytest.mark.parametrize(
    ("attempt", "reference"),
    [
        (integer_weights, lambda x, codes, gain: x @ (codes * gain)),
        (root_of_a_dynamic_size, lambda x: x[0] / math.sqrt(len(x))),
        (cat, lambda x, w: torch.cat([w, x])),
        (as_float, lambda gain: gain / gain.max()),
        (torchs_dtypes, lambda half: half.float() * 2),
        (dtype_tests, lambda half: -half),
        (mask_with_the_least_value, lambda x: x.masked_fill(x < 0, torch.finfo().min)),
        (item, lambda gain: gain / gain.max()),
        (embedding, lambda w, ids, gain: w[ids] * gain),
        (rotary, lambda x: torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(1)),
        (cross_entropy_gradient, lambda x, ids: x.softmax(-1) - torch.eye(6)[ids]),
    ],
    ids=lambda each: each.__name__,
)
def test_an_attempt_that_works(attempt, reference):
    assert_computes(attempt, reference)


def test_a_torch_dtype_in_an_annotation_is_checked():
    with pytest.raises(PyptoError, match="FP16"):
        kernel(torchs_dtypes)(GIVEN["x"], GIVEN["x"].clone())
