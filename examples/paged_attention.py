"""One decoding step of grouped-query attention over a paged KV cache.

The query heads that share a KV head are the rows of one tile. Each step copies a few pages into a scratch tile and
folds them into a running softmax.
"""

import torch
import torch.nn.functional as F

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT32, DYNAMIC, STATIC

TOLERANCE = 1e-2
PAGES_PER_STEP = 4


@pypto.frontend.jit(runtime_options={"stitch_function_max_num": 128}, pass_options={"cube_l1_reuse_setting": {-1: 4}})
def paged_attention(
    query: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),  # [batch, heads, dim]
    key_cache: pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_BF16),  # [pages, page size, KV heads, dim]
    value_cache: pypto.Tensor([DYNAMIC, STATIC, STATIC, STATIC], DT_BF16),
    block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),  # [batch, pages of the longest sequence]
    lengths: pypto.Tensor([DYNAMIC], DT_INT32),
    out: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),
):
    pypto.experimental.set_operation_options(combine_axis=True)
    batch, heads, dim = query.shape
    pages, page_size, kv_heads, _ = key_cache.shape
    group, step = heads // kv_heads, PAGES_PER_STEP * page_size
    queries = pypto.reshape(query, [batch * heads, dim], inplace=True)
    key_rows = pypto.reshape(key_cache, [pages * page_size, kv_heads * dim], inplace=True)
    value_rows = pypto.reshape(value_cache, [pages * page_size, kv_heads * dim], inplace=True)

    for b in pypto.loop(batch, name="sequences", idx_name="b"):
        length = lengths[b]
        for h in pypto.loop(kv_heads, name="kv_heads", idx_name="h"):
            peak = pypto.tensor([group, 1], DT_FP32, "peak")
            total = pypto.tensor([group, 1], DT_FP32, "total")
            weighted = pypto.tensor([group, dim], DT_FP32, "weighted")
            for s in pypto.loop((length + step - 1) // step, name="steps", idx_name="s", unroll_list=[4, 2, 1]):
                pypto.set_vec_tile_shapes(128, dim)
                keys = pypto.tensor([step, dim], DT_BF16, "keys")
                values = pypto.tensor([step, dim], DT_BF16, "values")
                for i in range(PAGES_PER_STEP):
                    corner = [block_table[b, s * PAGES_PER_STEP + i].max(0) * page_size, h * dim]
                    keys[i * page_size :, :] = pypto.view(key_rows, [page_size, dim], corner)
                    values[i * page_size :, :] = pypto.view(value_rows, [page_size, dim], corner)
                live = [(length - s * step).min(step), dim]
                k = pypto.view(keys, [step, dim], [0, 0], valid_shape=live)
                v = pypto.view(values, [step, dim], [0, 0], valid_shape=live)
                q = pypto.view(queries, [group, dim], [b * heads + h * group, 0])

                pypto.set_cube_tile_shapes([128, 128], [128, 128], [128, 128])
                scores = pypto.matmul(q, k, DT_FP32, b_trans=True) * dim**-0.5
                pypto.set_vec_tile_shapes(8, step)
                step_peak = pypto.amax(scores, -1, keepdim=True)
                weights = pypto.exp(scores - step_peak)
                step_total = pypto.sum(weights, -1, keepdim=True)
                step_weighted = pypto.matmul(pypto.cast(weights, DT_BF16), v, DT_FP32)

                if pypto.is_loop_begin(s):
                    peak[:] = step_peak
                    total[:] = step_total
                    weighted[:] = step_weighted
                else:
                    new_peak = pypto.maximum(peak, step_peak)
                    old, new = pypto.exp(peak - new_peak), pypto.exp(step_peak - new_peak)
                    peak[:] = new_peak
                    total[:] = total * old + step_total * new
                    weighted[:] = weighted * old + step_weighted * new
                if pypto.is_loop_end(s):
                    result = pypto.reshape(pypto.cast(weighted / total, DT_BF16), [1, group, dim])
                    pypto.assemble(result, [b, h * group, 0], out)


def make_inputs(small: bool) -> tuple:
    torch.manual_seed(0)
    heads, kv_heads, dim, page_size = (6, 2, 32, 16) if small else (24, 2, 128, 128)
    lengths = torch.tensor([1, 64, 150]) if small else torch.randint(2048, 6144, (16,))
    page_counts = -(-lengths // page_size)
    pages = torch.randperm(int(page_counts.sum()), dtype=torch.int32)
    block_table = torch.nn.utils.rnn.pad_sequence(pages.split(page_counts.tolist()), batch_first=True, padding_value=-1)
    key_cache, value_cache = torch.randn(2, len(pages), page_size, kv_heads, dim, dtype=torch.bfloat16)
    return torch.randn(len(lengths), heads, dim).bfloat16(), key_cache, value_cache, block_table, lengths.int()


def run(query, *inputs) -> tuple:
    out = torch.empty_like(query)
    paged_attention(query, *inputs, out)
    return (out,)


def reference(query, key_cache, value_cache, block_table, lengths) -> tuple:
    _, page_size, kv_heads, dim = key_cache.shape
    out = torch.empty_like(query)
    for b, length in enumerate(lengths.tolist()):
        pages = block_table[b, : -(-length // page_size)]
        k, v = (
            cache.index_select(0, pages).view(1, -1, kv_heads, dim)[:, :length].transpose(1, 2)
            for cache in (key_cache, value_cache)
        )
        out[b] = F.scaled_dot_product_attention(
            query[b].view(1, kv_heads, -1, dim).float(), k.float(), v.float()
        ).reshape(-1, dim)
    return (out,)


if __name__ == "__main__":
    inputs = make_inputs(small=False)
    for expected, actual in zip(reference(*inputs), run(*inputs), strict=True):
        error = (actual.float() - expected.float()).abs().max() / expected.abs().max()
        print(f"{list(actual.shape)}: largest error {error:.1e} of the largest value; {TOLERANCE:.0e} is allowed")
