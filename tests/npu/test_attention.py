"""`torch_npu`'s four attention operators, against one query at a time."""

import itertools

import pytest
import torch
from torch.testing import assert_close

HEADS, KEY_HEADS, SCALE = 4, 2, 0.5
CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
LAYOUTS = {
    "BNSD": lambda t: t,
    "BSND": lambda t: t.transpose(1, 2),
    "BSH": lambda t: t.transpose(1, 2).flatten(2),
    "SBH": lambda t: t.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda t: t.transpose(1, 2).flatten(0, 1),
}
# For each sparse_mode, whether query i sees key j, where the keys outnumber the queries by d. The window is 1 and 1.
SEES = {2: lambda i, j, d: j <= i, 3: lambda i, j, d: j <= i + d, 4: lambda i, j, d: abs(j - i - d) <= 1}


def operands(queries=3, keys=5):
    return torch.randn(2, HEADS, queries, 8), torch.randn(2, KEY_HEADS, keys, 8), torch.randn(2, KEY_HEADS, keys, 6)


def given(layout, *tensors):
    return [LAYOUTS[layout](each).contiguous().npu() for each in tensors]


def reference(q, k, v, sees=lambda b, i, j: True, bias=None):
    """The output, and each row's greatest score and log-sum-exp."""
    out = torch.zeros(*q.shape[:3], v.shape[-1])
    peak, lse = (torch.full([*q.shape[:3], 1], -torch.inf) for _ in range(2))
    for b, h, i in itertools.product(*map(range, q.shape[:3])):
        if seen := [j for j in range(k.shape[2]) if sees(b, i, j)]:
            z = k[b, h // 2, seen] @ q[b, h, i] * SCALE + (0 if bias is None else bias[b, h, i, seen])
            out[b, h, i], peak[b, h, i], lse[b, h, i] = z.softmax(0) @ v[b, h // 2, seen], z.max(), z.logsumexp(0)
    return out, peak, lse


@pytest.mark.parametrize(("queries", "keys"), [(3, 5), (5, 3)])
@pytest.mark.parametrize("mode", range(5))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_training(torch_npu, layout, mode, queries, keys):
    q, k, v = operands(queries, keys)
    mask = CAUSAL if mode >= 2 else (torch.rand(queries, keys) < 0.4).byte()
    options = {"pre_tockens": 1, "next_tockens": 1} if mode else {}
    if layout == "TND":
        options |= {"actual_seq_qlen": [queries, 2 * queries, 0], "actual_seq_kvlen": (keys, 2 * keys, 0)}
    out, peak, total, *rest = torch_npu.npu_fusion_attention(
        *given(layout, q, k, v), HEADS, layout.lower(), atten_mask=mask.npu(), scale=SCALE, sparse_mode=mode, **options
    )
    wanted = reference(q, k, v, lambda _, i, j: SEES[mode](i, j, keys - queries) if mode >= 2 else not mask[i, j])
    assert_close(out.cpu(), LAYOUTS[layout](wanted[0]))
    assert peak.shape == ((2 * queries, HEADS, 8) if layout == "TND" else (2, HEADS, queries, 8))
    statistics = [each.cpu().view(2, HEADS, queries, 8) for each in (peak, peak + total.log())]
    assert_close(statistics, [each.expand(-1, -1, -1, 8) for each in wanted[1:]])
    assert (rest[0].shape, rest[1:]) == ((0,), [0, 0, 2 * HEADS * queries * keys])


def test_without_a_mask_nothing_is_hidden_and_the_bias_is_scaled(torch_npu):
    (q, k, v), pse = operands(), torch.randn(2, HEADS, 1, 5)
    out = torch_npu.npu_fusion_attention(*given("BNSD", q, k, v), HEADS, "BNSD", pse.npu(), scale=SCALE, sparse_mode=3)
    assert_close(out[0].cpu(), reference(q, k, v, bias=pse.expand(-1, -1, 3, -1) * SCALE)[0])


def test_sequences_of_their_own_lengths(torch_npu):
    q, k, v = operands()
    packed = [torch.cat([x[0, :, :n], x[1]], 1).transpose(0, 1).npu() for x, n in ((q, 1), (k, 2), (v, 2))]
    ends = {"actual_seq_qlen": [1, 1, 4], "actual_seq_kvlen": [2, 2, 7], "softmax_layout": "TND"}
    got = torch_npu.npu_fusion_attention(*packed, HEADS, "TND", None, None, CAUSAL.npu(), SCALE, sparse_mode=3, **ends)
    out, peak, _ = reference(q, k, v, lambda b, i, j: j <= i + (1, 2)[b])
    assert_close([got[0].cpu(), got[1][..., :1].cpu()], [LAYOUTS["TND"](x)[[0, 3, 4, 5]] for x in (out, peak)])


def test_gradients_dropout_and_autocast(torch_npu):
    tensors = [each.requires_grad_() for each in operands(5, 3)]

    def attend(**options):
        return torch_npu.npu_fusion_attention(*given("BSH", *tensors), HEADS, "BSH", scale=SCALE, **options)

    with torch.autocast("npu"):
        ours = attend(atten_mask=CAUSAL.npu(), sparse_mode=3)[0].cpu()
    theirs = LAYOUTS["BSH"](reference(*tensors, lambda _, i, j: j <= i - 2)[0])
    assert_close(*(torch.autograd.grad(each.square().sum(), tensors) for each in (ours, theirs)))
    tensors = torch.zeros(1, HEADS, 64, 8), torch.zeros(1, HEADS, 64, 8), torch.eye(64).expand(1, HEADS, 64, 64)
    out, _, total, _, seed, *_ = attend(keep_prob=0.25)
    assert out.unique().tolist() == [0, 1 / 16] and 0.2 < (out != 0).float().mean() < 0.3
    assert total.unique().tolist() == [64] and seed != attend(keep_prob=0.25)[4]


@pytest.mark.parametrize("mode", range(5))
@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND"])
def test_prompts(torch_npu, layout, mode):
    (q, k, v), bias, queries, keys = operands(), torch.randn(1, HEADS, 4, 7), [2, 3], [4, 5, 0]
    k[0, :, 4:] = v[0, :, 4:] = torch.nan
    mask = CAUSAL if mode >= 2 else torch.rand(2, 4, 7) < 0.4

    def sees(b, i, j):
        shown = SEES[mode](i, j, keys[b] - queries[b]) if mode >= 2 else not mask[b, i, j]
        return shown and i < queries[b] and j < keys[b]

    out, _, lse = reference(q, k, v, sees, bias.expand(2, -1, -1, -1))
    tensors, window = given(layout.partition("_")[0], q, k, v), 1 if mode else 9
    options = {"atten_mask": mask.npu(), "pse_shift": bias.npu(), "pre_tokens": window, "next_tokens": window}
    options |= {"num_heads": HEADS, "num_key_value_heads": KEY_HEADS, "input_layout": layout}
    options |= {"actual_seq_lengths": queries, "actual_seq_lengths_kv": torch.tensor(keys)}
    first = torch_npu.npu_prompt_flash_attention(*tensors, scale_value=SCALE, sparse_mode=mode + 10, **options)
    second, our_lse = torch_npu.npu_fused_infer_attention_score(
        *tensors, scale=SCALE, sparse_mode=mode, softmax_lse_flag=True, **options
    )
    assert_close([first.cpu(), second.cpu()], [LAYOUTS[layout.rpartition("_")[2]](out)] * 2)
    assert_close(our_lse[1].cpu(), lse[1])


@pytest.mark.parametrize(("layout", "pool_layout"), [("BSH", "BSH"), ("BNSD", "BNSD"), ("TND", "BSH"), ("TND", "BNSD")])
def test_one_token_over_pages(torch_npu, layout, pool_layout):
    (q, k, v), table, lengths = operands(1, 6), torch.tensor([[4, 0, -1], [2, 5, 1]]).int(), [3, 6]
    pools = [torch.full([6, KEY_HEADS, 2, x.shape[-1]], torch.nan) for x in (k, v)]
    for (pool, x), b in itertools.product(zip(pools, (k, v), strict=True), range(2)):
        for j in range(lengths[b]):
            pool[table[b, j // 2], :, j % 2] = x[b, :, j]
    mask = torch.rand(2, 6) < 0.3
    wanted = LAYOUTS[layout](reference(q, k, v, lambda b, _, j: j < lengths[b] and not mask[b, j])[0])
    options = {"num_heads": HEADS, "num_key_value_heads": KEY_HEADS, "input_layout": layout, "block_size": 2}
    options |= {"block_table": table.npu(), "atten_mask": (mask[:, None] if layout == "TND" else mask).npu()}
    tensors = *given(layout, q), *given(pool_layout, *pools)
    if layout != "TND":
        out = torch_npu.npu_incre_flash_attention(*tensors, actual_seq_lengths=lengths, scale_value=SCALE, **options)
        assert_close(out.cpu(), wanted)
        options["sparse_mode"] = 2  # which is ignored, as the lengths of the queries are
    options |= {"actual_seq_lengths": [1, 2], "actual_seq_lengths_kv": lengths, "scale": SCALE}
    out, lse = torch_npu.npu_fused_infer_attention_score(*tensors, **options)
    assert_close([out.cpu(), lse.cpu()], [wanted, torch.zeros(0)])


def test_the_rotated_parts_extend_query_and_key(torch_npu):
    q, k, v = operands()
    *tensors, query_rope, key_rope = given("BSH", q[..., :5], k[..., :5], v, q[..., 5:], k[..., 5:])
    options = {"query_rope": query_rope, "key_rope": key_rope, "num_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    out, _ = torch_npu.npu_fused_infer_attention_score(*tensors, scale=SCALE, antiquant_mode=0, **options)
    assert_close(out.cpu(), LAYOUTS["BSH"](reference(q, k, v)[0]))


SHOWS_ALL = torch.zeros(3, 3, dtype=torch.bool)


@pytest.mark.parametrize(
    ("operator", "options", "cause"),
    [
        ("fusion_attention", {"sink": torch.ones(2)}, "does not serve `sink`"),
        ("fusion_attention", {"sparse_mode": 5}, "sparse_mode 5"),
        ("fusion_attention", {"head_num": 3}, "2 heads"),
        ("fusion_attention", {"atten_mask": SHOWS_ALL.float()}, "true hides"),
        ("fusion_attention", {"atten_mask": SHOWS_ALL, "sparse_mode": 2}, "above its diagonal"),
        ("fusion_attention", {"atten_mask": SHOWS_ALL, "next_tockens": 0}, "outside the window"),
        ("fusion_attention", {"atten_mask": CAUSAL}, "a row for each query"),
        ("fusion_attention", {"actual_seq_qlen": [3]}, "only the layout TND"),
        ("prompt_flash_attention", {"atten_mask": SHOWS_ALL}, "outside the window"),
        ("prompt_flash_attention", {"sparse_mode": 3}, "needs the causal mask"),
        ("prompt_flash_attention", {"actual_seq_lengths": [4]}, "at most 3"),
        ("prompt_flash_attention", {"quant_scale2": torch.ones(1)}, "does not serve `quant_scale2`"),
        ("incre_flash_attention", {}, "one query"),
        ("fused_infer_attention_score", {"key_antiquant_mode": 1}, "does not serve `key_antiquant_mode`"),
        ("fused_infer_attention_score", {"scale_value": 1.0}, "no argument `scale_value`"),
    ],
)
def test_what_is_not_served_is_refused(torch_npu, operator, options, cause):
    options = {"head_num" if operator == "fusion_attention" else "num_heads": 2, "input_layout": "BNSD"} | options
    options = {name: value.npu() if torch.is_tensor(value) else value for name, value in options.items()}
    with pytest.raises((ValueError, RuntimeError, TypeError), match=cause):
        getattr(torch_npu, f"npu_{operator}")(*torch.ones(3, 1, 2, 3, 4).npu(), **options)
