"""Products whose right operand is unpacked, scaled or gathered as it is multiplied."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F

import pypto
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor

OUTPUTS, DEPTH = 75, 288
BOOK = torch.linspace(-1, 1, 16) ** 3


def by_channel(packed, scale):
    return packed.to(torch.int8).flatten(1).to(scale.dtype) * scale[:, 0]


def halves(packed, scale):
    low = packed[..., :16]
    return ((torch.cat([low & 15, low >> 4], -1).to(scale.dtype) - 8.0) * scale).flatten(1)


def neighbours(packed, scale):
    low = packed[..., :16]
    return (torch.stack([low & 15, low >> 4], -1).flatten(2).to(scale.dtype) * scale).flatten(1)


@pypto.jit
def linear(x: Tensor([DYNAMIC, STATIC]), packed: Tensor, scale: Tensor, out: Tensor([DYNAMIC, STATIC]), unpack, tile):
    for row in pypto.loop(0, x.shape[0], tile):
        out[row:, :] = pypto.matmul(x[row : row + tile], unpack(packed, scale), DT_FP32, b_trans=True)


def weights(dtype):
    torch.manual_seed(0)
    return torch.randint(256, (OUTPUTS, DEPTH // 32, 32), dtype=torch.uint8), torch.randn(OUTPUTS, 9, 1).to(dtype)


@pytest.mark.parametrize("tile", [1, 8, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("unpack", [by_channel, halves, neighbours])
def test_each_weight_has_the_kernels_own_rounding(unpack, dtype, tile):
    packed, scale = weights(dtype)
    linear(torch.eye(DEPTH, dtype=dtype), packed, scale, out := torch.empty(DEPTH, OUTPUTS), unpack, tile)
    assert torch.equal(out.T, unpack(packed, scale).float())


@pytest.mark.parametrize("unpack", [by_channel, halves])
def test_huge_scales_round_as_small_ones_do(unpack):
    packed, scale = weights(torch.bfloat16)
    scale[3] *= 2.0**116
    linear(torch.eye(DEPTH).bfloat16(), packed, scale, out := torch.empty(DEPTH, OUTPUTS), unpack, 2)
    assert torch.equal(out.T, unpack(packed, scale).float())


def test_the_weights_are_never_stored_and_threads_change_no_bit(request):
    packed, scale = torch.randint(256, (1000, 32, 32), dtype=torch.uint8), torch.rand(1000, 32, 1)
    x, results = torch.randn(3, 1024), [torch.empty(3, 1000) for _ in range(3)]
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    for count, out in enumerate(results, 1):
        torch.set_num_threads(count)
        linear(x, packed, scale, out, halves, 3)
    assert "stores" not in linear.explain(x, packed, scale, out, halves, 3)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
    torch.testing.assert_close(out, x @ halves(packed, scale).T, rtol=1e-4, atol=1e-3)


def test_a_book_of_codes():
    @pypto.jit
    def kernel(x: Tensor, packed: Tensor, book: Tensor, out: Tensor):
        out[:] = x @ book[torch.cat([packed & 15, packed >> 4], -1).flatten(1).int()].T

    packed = weights(torch.float32)[0][..., :16].contiguous()
    kernel(x := torch.randn(2, DEPTH), packed, BOOK, out := torch.empty(2, OUTPUTS))
    torch.testing.assert_close(out, x @ BOOK[torch.cat([packed & 15, packed >> 4], -1).flatten(1).int()].T)


@pytest.mark.parametrize(("stride", "padding", "dilation", "side"), [(1, 1, 1, 19), (2, 1, 1, 40), (1, 0, 2, 16)])
def test_a_convolution_stores_no_windows(stride, padding, dilation, side):
    @pypto.jit
    def kernel(x: Tensor, weight: Tensor, out: Tensor):
        out[:] = pypto.conv(x, weight, DT_FP32, [stride] * 2, [padding] * 4, [dilation] * 2)

    x, weight = (torch.randint(-4, 5, shape).float() for shape in [(2, 33, side, side), (21, 33, 3, 3)])
    expected = F.conv2d(x, weight, None, stride, padding, dilation)
    kernel(x, weight, out := torch.empty_like(expected))
    assert torch.equal(out, expected) and "stores" not in kernel.explain(x, weight, out)


def by_shifts(packed):
    words = packed.int().view(len(packed), -1, 16)
    return words & 15, words >> 4


def by_division(packed):
    values = packed.float().view(len(packed), -1, 16)
    high = (values / 16).floor()
    return values - high * 16, high


@pytest.mark.parametrize("nibbles", [by_shifts, by_division])
def test_a_product_for_each_nibble_stores_nothing_that_they_share(nibbles):
    def compute(x, packed, scale):
        low, high = (((codes.float() - 8) * scale).flatten(1) for codes in nibbles(packed))
        return x[:, :512] @ low.T + x[:, 512:] @ high.T

    @pypto.jit
    def kernel(x: Tensor, packed: Tensor, scale: Tensor, out: Tensor):
        out[:] = compute(x, packed, scale)

    x, scale = (torch.randint(-3, 4, shape).float() for shape in ((2, 1024), (600, 32, 1)))
    kernel(x, packed := torch.randint(256, (600, 512), dtype=torch.uint8), scale, out := torch.empty(2, 600))
    assert torch.equal(out, compute(x, packed, scale))
    assert not re.search(r"stores .*\[600, ", kernel.explain(x, packed, scale, out))
