import math

import pytest
import torch
from ops.launching import (
    VALUE_ERROR,
    assert_refused,
    blank,
    launcher,
)

import pypto
from pypto.runtime.dtypes import dtype_from

KEY, STREAM = 0xFEDCBA9876543210, 0x8000000100000002


def philox(block, key, stream):
    (c1, c0), (c3, c2), (k1, k0) = (divmod(number, 2**32) for number in (block, stream, key))
    for _ in range(10):
        (p_high, p_low), (q_high, q_low) = divmod(0xD2511F53 * c0, 2**32), divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = q_high ^ c1 ^ k0, q_low, p_high ^ c3 ^ k1, p_low
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def fractions(count, bits):
    """At least `count` of them."""
    words = torch.tensor([philox(block, KEY, STREAM) for block in range(count // 4 + 1)]).flatten()
    return (words % 2**bits).double() / 2**bits


def generate(function, shape, dtype, key=KEY, counter=(5, STREAM), alg=3):
    return launcher(lambda: function(shape, [key], list(counter), [alg], dtype_from(dtype)))([], blank(shape, dtype))


def test_known_values(backend):
    def first_four(function, dtype):
        return generate(function, [4], dtype, 7, (0, 3), 1).tolist()

    assert philox(0, 7, 3) == (0x97B356D9, 0x1FB03C42, 0x29A796E8, 0x998B4610)
    assert first_four(pypto.uniform, torch.float32) == pytest.approx(
        [0.4010879, 0.3768389, 0.3092928, 0.0880756], abs=1e-7
    )
    assert first_four(pypto.uniform, torch.float16) == [n / 1024 for n in (729, 66, 744, 528)]
    assert first_four(pypto.normal, torch.float32) == pytest.approx([0.944704, -0.966791, 0.805172, 1.303316], abs=2e-6)


@pytest.mark.parametrize(
    ("shape", "dtype", "bits"),
    [
        ([1], torch.float32, 23),
        ([33, 31], torch.float32, 23),
        ([3, 5, 7], torch.float16, 10),
        ([2, 3, 4, 5], torch.bfloat16, 7),
        ([9], torch.float64, 23),
    ],
    ids=str,
)
def test_uniform(backend, shape, dtype, bits):
    count = math.prod(shape)
    assert torch.equal(generate(pypto.uniform, shape, dtype).double().flatten(), fractions(count, bits)[:count])


@pytest.mark.parametrize(
    ("shape", "dtype"), [([33, 31], torch.float32), ([5], torch.float16), ([2, 3, 4], torch.bfloat16)], ids=str
)
def test_normal(backend, shape, dtype):
    count = math.prod(shape)
    first, second = fractions(count, 23).view(-1, 2).T
    pairs = torch.polar((-2 * first.clamp(min=1e-7).log()).sqrt(), math.tau * second)
    expected = torch.view_as_real(pairs).flip(-1).flatten()[:count].view(shape).to(dtype)
    torch.testing.assert_close(generate(pypto.normal, shape, dtype), expected)


@pytest.mark.parametrize("function", [pypto.uniform, pypto.normal])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("shape", []),
        ("shape", [1] * 5),
        ("shape", [0]),
        ("key", 7),
        ("key", [1, 2]),
        ("key", [0.5]),
        ("counter", [1]),
        ("alg", [2]),
        ("dtype", pypto.DT_INT32),
    ],
    ids=str,
)
def test_mistakes(function, name, value):
    arguments = {"shape": [4], "key": [7], "counter": [0, 3], "alg": [1], "dtype": pypto.DT_FP32, name: value}
    assert_refused(lambda: function(**arguments), VALUE_ERROR, f"{name} must")
