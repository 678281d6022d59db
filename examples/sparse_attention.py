"""Latent attention in which each query looks only at the tokens that an indexer selected for it.

All heads share one cache, whose rows are the keys and, in their leading columns, the values too.
"""

import torch

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT32, DYNAMIC, STATIC

TOLERANCE = 1e-2
PAGE_SIZE = 128
ROPE_DIM = 64
STEP = 512


@pypto.frontend.jit(pass_options={"vec_nbuffer_setting": {-1: 2}}, runtime_options={"device_sched_mode": 3})
def sparse_attention(
    query: pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_BF16),  # [batch, queries, heads, rank + ROPE_DIM]
    cache: pypto.Tensor([DYNAMIC, STATIC], DT_BF16),  # [pages * PAGE_SIZE, rank + ROPE_DIM]
    selected: pypto.Tensor([DYNAMIC, STATIC], DT_INT32),  # [batch * queries, top k], padded with -1
    block_table: pypto.Tensor([DYNAMIC, STATIC], DT_INT32),
    lengths: pypto.Tensor([DYNAMIC], DT_INT32),
    out: pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_BF16),  # [batch, queries, heads, rank]
):
    batch, queries, heads, dim = query.shape
    rank, top_k = dim - ROPE_DIM, selected.shape[1]
    query_rows = pypto.reshape(query, [batch * queries * heads, dim], inplace=True)

    for b in pypto.loop(batch, name="sequences", idx_name="b", parallel=True):
        for i in pypto.loop(queries, name="queries", idx_name="i"):
            token = b * queries + i
            count = (lengths[b] - queries + i + 1).min(top_k)  # a query sees no later token
            pypto.set_vec_tile_shapes(32, 512)
            peak = pypto.full([heads, 1], float("-inf"), DT_FP32)
            total, weighted = pypto.zeros(heads, 1), pypto.zeros(heads, rank)
            for s in pypto.loop(0, count, STEP, name="steps", idx_name="s"):
                pypto.set_semantic_label("gather")
                tokens = pypto.view(selected, [1, STEP], [token, s], valid_shape=[1, count - s])
                keys = pypto.experimental.gather_in_ub(cache, tokens, block_table[b : b + 1, :], PAGE_SIZE, -2)

                pypto.set_semantic_label("attend")
                pypto.set_cube_tile_shapes([128, 128], [192, 192], [128, 128])
                q = pypto.view(query_rows, [heads, dim], [token * heads, 0])
                scores = pypto.mul(pypto.matmul(q, keys, DT_FP32, b_trans=True), dim**-0.5)
                new_peak = pypto.maximum(peak, pypto.amax(scores, -1, keepdim=True))
                weights, decay = pypto.exp(pypto.sub(scores, new_peak)), pypto.exp(pypto.sub(peak, new_peak))
                pypto.set_cube_tile_shapes([128, 128], [128, 128], [128, 128])
                weighted[:] = weighted * decay + pypto.matmul(pypto.cast(weights, DT_BF16), keys[:, :rank], DT_FP32)
                total[:] = total * decay + pypto.sum(weights, -1, keepdim=True)
                peak[:] = new_peak
            out[b, i, :, :] = pypto.cast(pypto.div(weighted, total), DT_BF16)


def make_inputs(small: bool) -> tuple:
    torch.manual_seed(0)
    queries, heads, rank, top_k = (2, 5, 32, 640) if small else (2, 128, 512, 2048)
    lengths = [2, 513, 900] if small else [1500, 8192, 12000, 16384]
    pages = -(-max(lengths) // PAGE_SIZE)
    selected = torch.full((len(lengths) * queries, top_k), -1, dtype=torch.int32)
    for token, row in enumerate(selected):
        chosen = torch.randperm(lengths[token // queries] - queries + token % queries + 1)[:top_k]
        row[: len(chosen)] = chosen
    return (
        torch.randn(len(lengths), queries, heads, rank + ROPE_DIM, dtype=torch.bfloat16),
        torch.randn(len(lengths) * pages * PAGE_SIZE, rank + ROPE_DIM, dtype=torch.bfloat16),
        selected,
        torch.randperm(len(lengths) * pages, dtype=torch.int32).view(-1, pages),
        torch.tensor(lengths, dtype=torch.int32),
    )


def run(query, *inputs) -> tuple:
    out = torch.empty_like(query[..., :-ROPE_DIM])
    sparse_attention(query, *inputs, out)
    return (out,)


def reference(query, cache, selected, block_table, lengths) -> tuple:
    _, queries, _, dim = query.shape
    results = []
    for token, (q, chosen) in enumerate(zip(query.flatten(0, 1), selected, strict=True)):
        chosen = chosen[chosen >= 0]
        rows = block_table[token // queries, chosen // PAGE_SIZE] * PAGE_SIZE + chosen % PAGE_SIZE
        keys = cache.index_select(0, rows).float()
        results.append((q.float() * dim**-0.5 @ keys.T).softmax(-1) @ keys[:, :-ROPE_DIM])
    return (torch.stack(results).unflatten(0, (-1, queries)).bfloat16(),)


if __name__ == "__main__":
    inputs = make_inputs(small=False)
    for expected, actual in zip(reference(*inputs), run(*inputs), strict=True):
        error = (actual.float() - expected.float()).abs().max() / expected.abs().max()
        print(f"{list(actual.shape)}: largest error {error:.1e} of the largest value; {TOLERANCE:.0e} is allowed")
