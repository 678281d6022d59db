"""Attention computes only the keys that a block of rows can see, and that never shows in its result."""

import math

import pytest
import torch
import torch.nn.functional as F

import pypto
from pypto import DYNAMIC, STATIC, Tensor

LENGTH = 600
ROWS, KEYS = torch.arange(LENGTH).view(-1, 1), torch.arange(LENGTH)
WINDOW = (KEYS <= ROWS) & (KEYS > ROWS - 70)


def operands(length=LENGTH):
    torch.manual_seed(0)
    return [torch.randn(2, 2, length, 16) for _ in "qkv"]


def multiplied(kernel, *arguments):
    """The result, and the share of a whole attention's operations that it took."""
    with pypto.profile(0) as profile:
        result = kernel(*arguments)
    sites = next(iter(profile.kernels.values())).sites
    operations = sum(each.operations for site, each in sites.items() if "matmul" in site.work)
    return result, operations / (4 * arguments[0].numel() * arguments[0].shape[2])


def written_out(q, k, v, shown, hidden=-math.inf):
    return (q @ k.mT * 0.25 + torch.where(shown, 0.0, hidden)).softmax(-1) @ v


@pypto.jit
def masked(q: Tensor, k: Tensor, v: Tensor, shown: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, shown)


@pypto.jit
def biased(q: Tensor, k: Tensor, v: Tensor, shown: Tensor) -> Tensor:
    return written_out(q, k, v, shown, -3e38)


@pytest.mark.parametrize(("kernel", "hidden"), [(masked, -math.inf), (biased, -3e38)])
def test_a_window_skips_most_keys(kernel, hidden):
    shown = torch.stack([WINDOW, WINDOW.T]).unsqueeze(1)
    result, share = multiplied(kernel, *operands(), shown)
    torch.testing.assert_close(result, written_out(*operands(), shown, hidden))
    assert share < 0.5


def test_a_causal_mask_of_any_length_skips_some():
    Heads = Tensor[[DYNAMIC, STATIC, DYNAMIC, STATIC]]

    @pypto.jit
    def causal(q: Heads, k: Heads, v: Heads) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    for length in (3, 67, LENGTH):
        result, share = multiplied(causal, *operands(length))
        torch.testing.assert_close(result, F.scaled_dot_product_attention(*operands(length), is_causal=True))
    assert share < 0.7


def test_a_row_that_sees_nothing_weighs_every_key_alike():
    shown = (WINDOW & (ROWS != 300)).expand(2, 1, -1, -1).contiguous()
    torch.testing.assert_close(biased(*operands(), shown), written_out(*operands(), shown, -3e38))
    assert not masked(*operands(), shown)[:, :, 300].any()


@pytest.mark.parametrize(("which", "value"), [(1, math.nan), (2, math.inf), (2, math.nan)])
def test_a_hidden_key_or_value_that_is_not_finite_still_counts(which, value):
    inputs, shown = operands(), WINDOW.expand(2, 1, -1, -1).contiguous()
    inputs[which][1, 0, 590] = value
    torch.testing.assert_close(biased(*inputs, shown), written_out(*inputs, shown, -3e38), equal_nan=True)


def test_values_may_follow_from_the_maxima():
    def attend(q, k, v, shown):
        scores = torch.where(shown, q @ k.mT, -math.inf)
        top = scores.amax(-1, keepdim=True)
        values = v * top.cumsum(2).tanh()
        return (scores - top).exp() @ values

    @pypto.jit
    def kernel(q: Tensor, k: Tensor, v: Tensor, shown: Tensor) -> Tensor:
        return attend(q, k, v, shown)

    inputs = *operands(1100), torch.ones(1100, 1100, dtype=torch.bool).tril()
    torch.testing.assert_close(kernel(*inputs), attend(*inputs), atol=1e-4, rtol=1e-4)
