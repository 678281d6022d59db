"""`npu_fusion_attention`, which `transformers` imports as soon as it sees `torch_npu`."""

import pytest
import torch


@pytest.fixture
def attention(npu):
    from torch_npu import npu_fusion_attention

    return npu_fusion_attention


def reference(q, k, v, hidden):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = torch.einsum("snd,tnd->nst", q, k).mul(0.5).masked_fill(hidden, -torch.inf)
    return torch.einsum("nst,tnd->snd", scores.softmax(-1), v)


@pytest.mark.parametrize(("mode", "diagonal"), [(0, 2), (2, 1), (3, 3)])
@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_each_layout_and_mask(attention, layout, mode, diagonal):
    q, k, v = torch.randn(2, 3, 4, 8), torch.randn(2, 5, 2, 8), torch.randn(2, 5, 2, 8)
    hidden = torch.ones(3, 5, dtype=torch.bool)
    expected = torch.stack([reference(*each, hidden.triu(diagonal)) for each in zip(q, k, v, strict=True)])
    operands = [(x if layout == "BSND" else x.flatten(0, 1)).npu() for x in (q, k, v)]
    ends = {"actual_seq_qlen": (3, 6), "actual_seq_kvlen": (5, 10)}
    out = attention(*operands, 4, layout, atten_mask=hidden.triu(2).npu(), scale=0.5, sparse_mode=mode, **ends)[0]
    torch.testing.assert_close(out.cpu().view_as(expected), expected)


@pytest.mark.parametrize(
    ("arguments", "cause"), [((2, "BSH"), "BSND or TND"), ((3, "BSND"), "2 heads"), ((2, "BSND", 1), "pse")]
)
def test_other_forms_are_refused(attention, arguments, cause):
    x = torch.ones(1, 1, 2, 4, device="npu")
    with pytest.raises(ValueError, match=cause):
        attention(x, x, x, *arguments)
