"""The speed workloads at a GPU's sizes: those bound by memory move several times what an H100's L2 cache holds."""

import dataclasses

import torch
import torch.nn.functional as F

import pypto
from benchmarks import workloads
from benchmarks.workloads import BF16, DIM, HEADS, KV_HEADS, PAGE, Workload, linear_inputs, randn
from pypto import DT_BF16, DT_FP32, DT_INT32, DYNAMIC, STATIC, Tensor

_ON_CPU = {each.name: each for each in workloads.WORKLOADS}


@pypto.frontend.jit
def flash_attention_bf16(
    q: Tensor[[DYNAMIC, STATIC], DT_BF16],
    k: Tensor[[DYNAMIC, STATIC], DT_BF16],
    v: Tensor[[DYNAMIC, STATIC], DT_BF16],
    starts: Tensor[[DYNAMIC], DT_INT32],
    out: Tensor[[DYNAMIC, STATIC], DT_FP32],
):
    workloads.flash_attention.__wrapped__(q, k, v, starts, out)


# Sequences are equally long here, which lets PyTorch attend to them all in one launch. The kernels are not told.


def attention_inputs(batch, length, dtype):
    q, k, v = (randn(batch * length, HEADS * DIM, dtype=dtype) for _ in "qkv")
    return q, k, v, torch.arange(batch + 1).int() * length


def batched_attention(q, k, v, starts):
    heads = (t.view(len(starts) - 1, -1, HEADS, DIM).transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(q.shape)


def decode_inputs(batch, pages):
    k, v = (randn(batch * pages * PAGE, KV_HEADS * DIM, dtype=BF16) for _ in "kv")
    table, lengths = torch.randperm(batch * pages).view(batch, pages), torch.full([batch], pages * PAGE)
    return randn(batch * HEADS, DIM, dtype=BF16), k, v, table.int(), lengths.int()


def batched_decode(q, k_pages, v_pages, table, _lengths):
    k, v = (t.view(-1, PAGE, KV_HEADS, DIM)[table].flatten(1, 2).transpose(1, 2) for t in (k_pages, v_pages))
    return F.scaled_dot_product_attention(q.view(len(table), KV_HEADS, -1, DIM), k, v).reshape(q.shape)


def w8a8_inputs(n):
    x, weight = (torch.randint(-128, 128, (n, n), dtype=torch.int8) for _ in range(2))
    return x, weight, torch.rand(n, 1), torch.rand(1, n)


def ffn_inputs(tokens, hidden, inner):
    shapes = (hidden, inner), (hidden, inner), (inner, hidden)
    return randn(tokens, hidden), *(randn(*shape, scale=0.03) for shape in shapes)


def resized(name, inputs, **changes):
    return dataclasses.replace(_ON_CPU[name], inputs=inputs, **changes)


def gpu_workloads(n):
    """`n`, a multiple of 64, is the side of the square matrix products. The other sizes follow from it."""
    batch, length = max(n // 512, 2), n // 2
    return [
        resized("swiglu", lambda: (randn(2 * n, n), randn(2 * n, n))),
        resized("softmax", lambda: (randn(8 * n, 1000),)),
        resized("layer_norm", lambda: (randn(8 * n, 1024), randn(1, 1024), randn(1, 1024))),
        resized("add_rms_norm", lambda: tuple(randn(rows, 4096, dtype=BF16) for rows in (2 * n, 2 * n, 1))),
        resized("rope", lambda: tuple(randn(2 * n, heads, 128) for heads in (32, 1, 1))),
        resized("moe_gate", lambda: (torch.rand(64 * n, 256).argsort(-1) / 64.0 - 2,)),
        resized("matmul", lambda: (randn(n, n), randn(n, n))),
        resized("linear_bf16", linear_inputs(n, n, n), rival=None),
        resized("decode_bf16", linear_inputs(16, 2 * n, 4 * n), rival=None),
        resized("linear_w8a8", lambda: w8a8_inputs(n)),
        resized("ffn", lambda: ffn_inputs(2 * n, n // 4, n)),
        resized("flash_attention", lambda: attention_inputs(batch, length, torch.float32), reference=batched_attention),
        Workload(
            "flash_attention_bf16",
            flash_attention_bf16,
            lambda *inputs: batched_attention(*inputs).float(),
            lambda: attention_inputs(batch, length, BF16),
            2e-2,
            rival=batched_attention,  # spared the cast to our output's dtype
        ),
        resized("paged_decode", lambda: decode_inputs(n // 32, max(n // PAGE, 2)), reference=batched_decode),
    ]
