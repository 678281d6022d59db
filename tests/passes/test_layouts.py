"""Convolutions with the channels last, and epilogues across a split of a matmul's rows."""

import pytest
import torch
import torch.nn.functional as F

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.schedule import terms
from pypto.schedule.nodes import Group
from tests.fuzz import networks
from tests.fuzz.networks import whole
from tests.passes.test_schedules import found, scheduled


def heads(result, kind):
    return [group for group in found(Group, result) if isinstance(group.head, kind)]


@pytest.mark.parametrize("seed", range(10))
def test_random_networks_agree_with_torch(seed):
    networks.check(seed)


def test_a_network_is_transposed_once_and_stores_only_what_convolutions_read():
    def block(x, first, depthwise, last, scale):
        hidden = (F.conv2d(x, first, padding=1) * scale).relu()
        return (F.conv2d(F.conv2d(hidden, depthwise, padding=1, groups=32), last) + hidden).relu()

    def kernel(x: Tensor, first: Tensor, depthwise: Tensor, last: Tensor, scale: Tensor, out: Tensor):
        out[:] = block(x, first, depthwise, last, scale)

    inputs = whole(2, 3, 10, 12), whole(32, 3, 3, 3), whole(32, 1, 3, 3), whole(32, 32, 1, 1), whole(32, 1, 1)
    result = scheduled(kernel, *inputs, out := torch.empty(2, 32, 10, 12))
    assert torch.equal(out, block(*inputs))
    first, last = heads(result, terms.MatmulResult)
    assert [type(each.head.operands[0]) for each in (first, last)] == [terms.GatheredInput, terms.RoutineInput]
    assert all(group.head.shape[-2:] == (240, 32) and len([*group.stages]) > 1 for group in (first, last))
    assert sorted(group.head.shape for group in heads(result, terms.TransposeResult)) == [(1, 9, 32), (2, 32, 120)]


def test_images_of_any_size_need_no_copy_of_their_windows():
    def network(x, first, second):
        return F.conv2d(F.max_pool2d(F.conv2d(x, first, padding=1), 3, 1, 1), second, stride=2, padding=1)

    @pypto.jit
    def kernel(x: Tensor[[DYNAMIC, STATIC, DYNAMIC, DYNAMIC]], first: Tensor, second: Tensor) -> Tensor:
        return network(x, first, second)

    weights = whole(16, 5, 3, 3), whole(24, 16, 3, 3)
    for batch, *sides in (2, 9, 8), (1, 1, 2), (3, 4, 31), (0, 5, 5):
        assert torch.equal(kernel(x := whole(batch, 5, *sides), *weights), network(x, *weights))
    assert kernel.explain(whole(2, 5, 9, 8), *weights).count("table of offsets") == 4


def test_a_linear_layer_on_a_batch_takes_its_activation():
    def kernel(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor):
        hidden = torch.addmm(bias, x.view(60, 32), weight).view(3, 20, 48)
        out[:] = (hidden.relu() * hidden).transpose(0, 1)

    x, weight, bias = whole(3, 20, 32), whole(32, 48), whole(48)
    result = scheduled(kernel, x, weight, bias, out := torch.empty(20, 3, 48))
    assert torch.equal(out, (x @ weight + bias).relu().square().transpose(0, 1))
    (group,) = heads(result, terms.MatmulResult)
    assert [axis.limit for axis in group.rows] == [3, 20]


def test_frozen_groups_each_have_their_own_weights():
    conv, x = torch.nn.Conv2d(48, 72, 3, padding=1, groups=3, bias=False), whole(2, 48, 5, 6)
    with torch.no_grad():
        conv.weight.copy_(whole(72, 16, 3, 3))
        frozen = torch.compile(conv, backend="openpto", options={"freeze": True})
        assert all(torch.equal(frozen(x), conv(x)) for _ in range(2))


@pytest.mark.parametrize("rows", [7, 13, 19, 50])
def test_a_short_block_of_a_deep_matmul_leaves_the_next_alone(rows):
    @pypto.jit
    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    a, b = whole(rows, 1700), whole(1700, 72)
    assert torch.equal(kernel(a, b), a @ b)
