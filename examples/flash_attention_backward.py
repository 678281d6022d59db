"""The gradients of multi-head attention over sequences of unequal length.

Each pair of a query block and a key block recomputes its probabilities from the forward pass's log-sum-exp, and adds
its share to the three gradients with `atomic_add`.
"""

import itertools

import torch

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT32, DYNAMIC, STATIC

TOLERANCE = 1e-2
BLOCK = 512

Activations = pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16)  # [tokens, heads, dim]
Gradients = pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_FP32)  # the same shape, and zero at first


def load_block(source, first, end, head, width):
    return pypto.view(source, [BLOCK, width], [first, head * width], valid_shape=[(end - first).min(BLOCK), width])


@pypto.frontend.jit(pass_options={"cube_l1_reuse_setting": {-1: 8}, "cube_nbuffer_setting": {-1: 4}})
def flash_attention_backward(
    query: Activations,
    key: Activations,
    value: Activations,
    out: Activations,
    d_out: Activations,
    log_sum_exp: pypto.Tensor([DYNAMIC, STATIC], DT_FP32),  # [tokens, heads]
    starts: pypto.Tensor([DYNAMIC], DT_INT32),  # [batch + 1]: each sequence's first token, and the total
    d_query: Gradients,
    d_key: Gradients,
    d_value: Gradients,
):
    tokens, heads, dim = query.shape
    query, key, value, out, d_out, d_query, d_key, d_value = [
        pypto.reshape(x, [tokens, heads * dim], inplace=True)
        for x in (query, key, value, out, d_out, d_query, d_key, d_value)
    ]
    scale = dim**-0.5

    for b in pypto.loop(starts.shape[0] - 1, name="sequences", idx_name="b"):
        start, end = starts[b], starts[b + 1]
        for h in pypto.loop(heads, name="heads", idx_name="h"):
            for i in pypto.loop(start, end, BLOCK, name="query_blocks", idx_name="i"):
                pypto.set_vec_tile_shapes(128, dim)
                q, o, do = [load_block(x, i, end, h, dim) for x in (query, out, d_out)]
                normaliser = load_block(log_sum_exp, i, end, h, 1)
                baseline = pypto.sum(pypto.cast(o, DT_FP32) * pypto.cast(do, DT_FP32), -1, keepdim=True)
                for j in pypto.loop(start, end, BLOCK, name="key_blocks", idx_name="j"):
                    k, v = load_block(key, j, end, h, dim), load_block(value, j, end, h, dim)
                    pypto.set_vec_tile_shapes(64, 256)
                    pypto.set_cube_tile_shapes([128, 512], [64, 64], [256, 512])
                    p = pypto.exp(pypto.matmul(q, k, DT_FP32, b_trans=True) * scale - normaliser)
                    ds = pypto.cast(p * (pypto.matmul(do, v, DT_FP32, b_trans=True) - baseline), DT_BF16)

                    pypto.set_cube_tile_shapes([128, 256], [256, 512], [64, 64])
                    dv = pypto.matmul(pypto.cast(p, DT_BF16), do, DT_FP32, a_trans=True)
                    pypto.atomic_add(dv, [j, h * dim], d_value)
                    pypto.atomic_add(pypto.matmul(ds, q, DT_FP32, a_trans=True) * scale, [j, h * dim], d_key)
                    pypto.atomic_add(pypto.matmul(ds, k, DT_FP32) * scale, [i, h * dim], d_query)


def by_sequence(starts, *tensors):
    """For each sequence, its part of each tensor as FP32 `[1, heads, length, ...]`."""
    for start, end in itertools.pairwise(starts.tolist()):
        yield [x[None, start:end].transpose(1, 2).float() for x in tensors]


def joined(sequences):
    """The reverse of `by_sequence`."""
    return tuple(torch.cat([x[0].transpose(0, 1) for x in parts]) for parts in zip(*sequences, strict=True))


def make_inputs(small: bool) -> tuple:
    torch.manual_seed(0)
    heads, dim, lengths = (2, 16, [3, 70, 530]) if small else (8, 64, [1024, 700, 324])
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    query, key, value, d_out = torch.randn(4, sum(lengths), heads, dim).bfloat16()
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, log_sum_exp = joined(itertools.starmap(forward, by_sequence(starts, query, key, value)))
    return query, key, value, out.bfloat16(), d_out, log_sum_exp, starts


def run(query, *inputs) -> tuple:
    gradients = tuple(torch.zeros_like(query, dtype=torch.float32) for _ in range(3))
    flash_attention_backward(query, *inputs, *gradients)
    return gradients


def reference(query, key, value, out, d_out, log_sum_exp, starts) -> tuple:
    """The kernel that autograd runs for `scaled_dot_product_attention`, called without repeating the forward pass."""
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    sequences = by_sequence(starts, d_out, query, key, value, out, log_sum_exp)
    return joined(backward(*parts, dropout_p=0.0, is_causal=False) for parts in sequences)


if __name__ == "__main__":
    inputs = make_inputs(small=False)
    for expected, actual in zip(reference(*inputs), run(*inputs), strict=True):
        error = (actual.float() - expected.float()).abs().max() / expected.abs().max()
        print(f"{list(actual.shape)}: largest error {error:.1e} of the largest value; {TOLERANCE:.0e} is allowed")
