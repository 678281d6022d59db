"""`torch_npu`'s operators for a mixture of experts."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close


def test_a_layer_and_its_gradient(torch_npu):
    x, logits, up, down = (torch.randn(shape).npu() for shape in [(6, 4), (6, 5), (5, 4, 6), (5, 3, 4)])
    probs, experts, rows = torch_npu.npu_moe_gating_top_k_softmax(logits, k=2)
    assert_close((probs, experts.long()), tuple(logits.softmax(-1).topk(2)))
    assert_close(rows.cpu(), torch.tensor([[t, 6 + t] for t in range(6)]).int())
    sorted_tokens, places = torch_npu.npu_moe_token_permute(x.requires_grad_(), experts)
    counts, options = experts.flatten().bincount(minlength=5), {"split_item": 2, "group_type": 0}
    (hidden,) = torch_npu.npu_grouped_matmul([sorted_tokens], [up], group_list=counts.cumsum(0), **options)
    hidden = torch_npu.npu_swiglu(hidden)
    (y,) = torch_npu.npu_grouped_matmul([hidden], [*down], group_list=counts, group_list_type=1, **options)
    ours = torch_npu.npu_moe_token_unpermute(y, places, probs)
    a, b = torch.einsum("th,tkhf->tkf", x, up[experts]).chunk(2, -1)
    theirs = torch.einsum("tk,tkf,tkfh->th", probs, F.silu(a) * b, down[experts])
    assert_close(*([each, *torch.autograd.grad(each.sum(), x)] for each in (ours, theirs)))


def test_ties_finished_tokens_and_a_cut(torch_npu):
    _, experts, _ = torch_npu.npu_moe_gating_top_k_softmax(torch.ones(2, 4).npu(), torch.tensor([0, 1]).bool().npu(), 2)
    assert experts.tolist() == [[0, 1], [4, 4]]
    tokens, indices = torch.tensor([[10.0], [20.0]]).npu(), torch.tensor([[2, 0], [0, 1]]).npu()
    copies, places = torch_npu.npu_moe_token_permute(tokens, indices, -1)
    assert (copies.tolist(), places.tolist(), places.dtype) == ([[10], [20], [20]], [3, 0, 1, 2], torch.int32)
    with pytest.raises(IndexError):
        torch_npu.npu_moe_token_unpermute(copies, places)


def test_each_form_of_groups(torch_npu):
    x, w, bias = torch.randn(5, 4).npu(), torch.randn(3, 4, 2).npu(), torch.randn(3, 2).npu()
    parts, grouped = x.split([2, 0, 3]), torch_npu.npu_grouped_matmul
    wanted = [part @ weight + each for part, weight, each in zip(parts, w, bias, strict=True)]
    assert_close(grouped([x], [w], bias=[bias], group_list=[2, 2, 5]), wanted)
    assert_close(grouped(parts, [*w], bias=[*bias], group_type=0, split_item=3), [torch.cat(wanted)])
    assert_close(grouped([x[None]], [w[0]], group_type=-1), [x[None] @ w[0]])
    by_depth = grouped([x.T], [x], group_list=torch.tensor([2, 2, 5]).npu(), group_type=2, split_item=2)
    assert_close(by_depth, [torch.stack([part.T @ part for part in parts])])


@pytest.mark.parametrize("bias_dtype", [torch.int32, torch.float32])
def test_int8_groups(torch_npu, bias_dtype):
    x, w, bias = (torch.randint(-99, 99, shape).npu() for shape in [(3, 64), (2, 64, 4), (2, 4)])
    scale, rows, group = torch.rand(2, 4).npu(), torch.rand(3).npu(), [0, 1, 1]
    options = {"bias": [bias.to(bias_dtype)], "scale": [scale], "per_token_scale": [rows], "split_item": 2}
    options |= {"group_list": [1, 3], "output_dtype": torch_npu.float32}
    product, factor = (x[:, :, None] * w[group]).sum(1), scale[group] * rows[:, None]
    wanted = product * factor + bias[group] if bias_dtype.is_floating_point else (product + bias[group]) * factor
    assert_close(torch_npu.npu_grouped_matmul([x.char()], [w.char()], **options), [wanted])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"group_list": [3, 1]}, "Check group_list_type"),
        ({"group_list": [4]}, "each needs one weight"),
        ({"group_list": torch.tensor([2, 4])}, "group_type must be"),
        ({"group_list": [2, 4], "act_type": 1}, "`act_type`"),
        ({"group_list": [2, 4], "scale": [torch.ones(2, 4)]}, "need INT8"),
    ],
)
def test_mistakes(torch_npu, options, cause):
    with pytest.raises((ValueError, NotImplementedError), match=cause):
        torch_npu.npu_grouped_matmul([torch.ones(4, 4)], [torch.ones(2, 4, 4)], **options)
