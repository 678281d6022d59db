"""A mixture-of-experts layer with INT8 weights and activations.

A sigmoid router picks each token's experts. The tokens are quantised and sorted by expert, each expert runs a SwiGLU
on its rows, and every token sums its experts' results.
"""

import torch
import torch.nn.functional as F

import pypto
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT8, DT_INT32, DYNAMIC, STATIC, CastMode

TOLERANCE = 1e-2
TOP_K = 4
ROWS = 32


def quantise_rows(x):
    """INT8 values, and the scale that restores each row. Ascend casts to INT8 only from FP16."""
    scale = pypto.maximum(pypto.amax(pypto.abs(x), -1, keepdim=True), 1e-12) / 127.0
    whole = pypto.cast(pypto.cast(x / scale, DT_INT32, CastMode.CAST_RINT), DT_FP16, CastMode.CAST_ROUND)
    return pypto.cast(whole, DT_INT8, CastMode.CAST_TRUNC, satmode=pypto.SaturationMode.ON), scale


def expert_linear(x, x_scale, weights, scales, expert):
    experts, depth, width = weights.shape
    stacked = pypto.reshape(weights, [experts * depth, width], inplace=True)
    pypto.set_cube_tile_shapes([ROWS, ROWS], [256, 512], [256, 256])
    pypto.set_vec_tile_shapes(8, 512)
    product = pypto.matmul(x, pypto.view(stacked, [depth, width], [expert * depth, 0]), DT_INT32)
    return pypto.cast(product, DT_FP32) * x_scale * scales[expert : expert + 1, :]


def sort_by_expert(choices, experts):
    """A counting sort. Gives each expert's first row and number of rows, and the row of each choice."""
    tokens = choices.shape[0]
    counts, starts, filled = (pypto.full([experts], 0, DT_INT32) for _ in range(3))
    rows = pypto.tensor([tokens, TOP_K], DT_INT32, "rows")
    for t in pypto.loop(tokens, name="count"):
        for k in range(TOP_K):
            counts[choices[t, k]] += 1
    for e in pypto.loop(1, experts, name="offsets"):
        starts[e] = starts[e - 1] + counts[e - 1]
    for t in pypto.loop(tokens, name="place"):
        for k in range(TOP_K):
            expert = choices[t, k]
            rows[t, k] = starts[expert] + filled[expert]
            filled[expert] += 1
    return starts, counts, rows


@pypto.frontend.jit(runtime_options={"device_sched_mode": 1}, pass_options={"cube_l1_reuse_setting": {-1: 2}})
def moe(
    x: pypto.Tensor([DYNAMIC, STATIC], DT_BF16),  # [tokens, hidden]
    router: pypto.Tensor([STATIC, STATIC], DT_FP32),  # [experts, hidden]
    router_bias: pypto.Tensor([1, STATIC], DT_FP32),  # sways the choice of experts, but not their weights
    w_in: pypto.Tensor([STATIC, STATIC, STATIC], DT_INT8),  # [experts, hidden, 2 * inner]
    w_in_scale: pypto.Tensor([STATIC, STATIC], DT_FP32),
    w_out: pypto.Tensor([STATIC, STATIC, STATIC], DT_INT8),  # [experts, inner, hidden]
    w_out_scale: pypto.Tensor([STATIC, STATIC], DT_FP32),
    out: pypto.Tensor([DYNAMIC, STATIC], DT_BF16),
):
    tokens, (experts, inner, hidden) = x.shape[0], w_out.shape
    choices = pypto.tensor([tokens, TOP_K], DT_INT32, "choices")
    gates = pypto.tensor([tokens, TOP_K], DT_FP32, "gates")
    for t in pypto.loop(0, tokens, ROWS, name="route"):
        pypto.set_vec_tile_shapes(4, hidden)
        pypto.set_cube_tile_shapes([ROWS, ROWS], [512, 1024], [16, 16])
        scores = pypto.sigmoid(pypto.matmul(pypto.cast(x[t : t + ROWS, :], DT_FP32), router, DT_FP32, b_trans=True))
        _, chosen = pypto.topk(scores + router_bias, TOP_K, -1)
        gate = pypto.gather(scores, 1, chosen)
        choices[t:, :] = chosen
        gates[t:, :] = gate / pypto.sum(gate, -1, keepdim=True)

    starts, counts, rows = sort_by_expert(choices, experts)
    sorted_x = pypto.tensor([tokens * TOP_K, hidden], DT_INT8, "sorted_x")
    sorted_scale = pypto.tensor([tokens * TOP_K, 1], DT_FP32, "sorted_scale")
    for t in pypto.loop(tokens, name="dispatch"):
        pypto.set_vec_tile_shapes(1, hidden)
        token, scale = quantise_rows(pypto.cast(x[t : t + 1, :], DT_FP32))
        for k in range(TOP_K):
            sorted_x[rows[t, k] :, :] = token
            sorted_scale[rows[t, k] :, :] = scale

    results = pypto.tensor([tokens * TOP_K, hidden], DT_FP32, "results")
    for e in pypto.loop(experts, name="experts"):
        for r in pypto.loop(0, counts[e], ROWS, name="rows"):
            pypto.set_vec_tile_shapes(8, 2 * inner)
            first, live = starts[e] + r, (counts[e] - r).min(ROWS)
            tile = pypto.view(sorted_x, [ROWS, hidden], [first, 0], valid_shape=[live, hidden])
            tile_scale = pypto.view(sorted_scale, [ROWS, 1], [first, 0], valid_shape=[live, 1])
            both = expert_linear(tile, tile_scale, w_in, w_in_scale, e)
            gate, up = both[:, :inner], both[:, inner:]
            results[first:, :] = expert_linear(*quantise_rows(gate * pypto.sigmoid(gate) * up), w_out, w_out_scale, e)

    for t in pypto.loop(tokens, name="combine"):
        pypto.set_vec_tile_shapes(1, hidden)
        total = pypto.zeros(1, hidden)
        for k in range(TOP_K):
            total = total + pypto.view(results, [1, hidden], [rows[t, k], 0]) * gates[t : t + 1, k : k + 1]
        out[t:, :] = pypto.cast(total, DT_BF16)


def make_inputs(small: bool) -> tuple:
    torch.manual_seed(0)
    tokens, hidden, inner, experts = (70, 96, 40, 8) if small else (128, 5120, 192, 32)

    def linear(depth, width):
        weights = torch.randint(-127, 128, (experts, depth, width), dtype=torch.int8)
        return weights, (torch.rand(experts, width) + 0.5) / (73 * depth**0.5)

    router = torch.randn(experts, hidden) / hidden**0.5, torch.randn(1, experts) / 20
    return torch.randn(tokens, hidden).bfloat16(), *router, *linear(hidden, 2 * inner), *linear(inner, hidden)


def run(x, *weights) -> tuple:
    out = torch.empty_like(x)
    moe(x, *weights, out)
    return (out,)


def reference(x, router, router_bias, w_in, w_in_scale, w_out, w_out_scale) -> tuple:
    def linear(rows, weights, scales):
        # In FP32, because PyTorch's INT8 product is slow on most processors.
        scale = rows.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return (rows / scale).round() @ weights.float() * scale * scales

    x = x.float()
    scores = F.linear(x, router).sigmoid()
    choices = (scores + router_bias).topk(TOP_K).indices
    gates = F.normalize(scores.gather(1, choices), p=1)
    out = torch.zeros_like(x)
    for e in choices.unique().tolist():
        tokens, ranks = torch.where(choices == e)
        gate, up = linear(x[tokens], w_in[e], w_in_scale[e]).chunk(2, -1)
        out.index_add_(0, tokens, linear(F.silu(gate) * up, w_out[e], w_out_scale[e]) * gates[tokens, ranks, None])
    return (out.bfloat16(),)


if __name__ == "__main__":
    inputs = make_inputs(small=False)
    for expected, actual in zip(reference(*inputs), run(*inputs), strict=True):
        error = (actual.float() - expected.float()).abs().max() / expected.abs().max()
        print(f"{list(actual.shape)}: largest error {error:.1e} of the largest value; {TOLERANCE:.0e} is allowed")
