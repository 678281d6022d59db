"""Workloads whose peer is a hand-tuned routine of a library. These kernels are fixed too."""

import functools

import torch
import torch.nn.functional as F

import pypto
from benchmarks.workloads import Workload, randn
from pypto import DT_BF16, DT_FP32, DT_INT8, DT_UINT8, DYNAMIC, STATIC, Tensor

BF16, GROUP = torch.bfloat16, 32


@pypto.frontend.jit
def linear_w8(
    x: Tensor[[], DT_BF16], weight: Tensor[[], DT_INT8], scale: Tensor[[], DT_BF16], out: Tensor[[], DT_BF16]
):
    out[:] = pypto.matmul(x, pypto.cast(weight, DT_BF16) * scale, DT_BF16, b_trans=True)


def linear_w8_inputs(tokens):
    weight = torch.randint(-128, 128, (4096, 4096), dtype=torch.int8)
    return randn(tokens, 4096, dtype=BF16), weight, (torch.rand(4096, 1) / 100).bfloat16()


def linear_w8_workload(tokens):
    return Workload(
        f"linear_w8_{tokens}",
        linear_w8,
        lambda x, w, s: F.linear(x, w.bfloat16() * s),
        lambda: linear_w8_inputs(tokens),
        2e-2,
        lambda x, w, s: torch._weight_int8pack_mm(x, w, s[:, 0]),
        weights=(1, 2),
    )


@pypto.frontend.jit
def linear_w4(
    x: Tensor[[], DT_BF16], packed: Tensor[[], DT_UINT8], scale: Tensor[[], DT_BF16], out: Tensor[[], DT_BF16]
):
    """Byte `i` of a group holds the codes `i` and `i + 16`."""
    codes = pypto.concat([pypto.bitwise_and(packed, 15), pypto.bitwise_right_shift(packed, 4)], -1)
    weight = (pypto.cast(codes, DT_BF16) - 8.0) * scale
    out[:] = pypto.matmul(x, pypto.reshape(weight, [packed.shape[0], x.shape[1]]), DT_BF16, b_trans=True)


def codes_of(packed):
    return torch.cat([packed & 15, packed >> 4], -1)


@functools.cache
def packed_for_torch(packed, scale):
    """Torch's routine wants a layout of its own, which is not timed."""
    weight = torch._convert_weight_to_int4pack_for_cpu(codes_of(packed).flatten(1).int(), 1)
    scales = scale[:, :, 0].t()
    return weight, GROUP, torch.stack([scales, torch.zeros_like(scales)], -1).contiguous()


def linear_w4_inputs(tokens):
    packed = torch.randint(0, 256, (4096, 4096 // GROUP, GROUP // 2), dtype=torch.uint8)
    return randn(tokens, 4096, dtype=BF16), packed, (torch.rand(4096, 4096 // GROUP, 1) / 10).bfloat16()


def linear_w4_workload(tokens):
    return Workload(
        f"linear_w4_{tokens}",
        linear_w4,
        lambda x, p, s: F.linear(x, ((codes_of(p).bfloat16() - 8) * s).flatten(1)),
        lambda: linear_w4_inputs(tokens),
        2e-2,
        lambda x, p, s: torch._weight_int4pack_mm_for_cpu(x, *packed_for_torch(p, s)),
        weights=(1, 2),
    )


@pypto.frontend.jit
def whole_attention(
    q: Tensor[[], DT_FP32],
    k: Tensor[[], DT_FP32],
    v: Tensor[[], DT_FP32],
    mask: Tensor[[], DT_FP32],
    out: Tensor[[], DT_FP32],
):
    scores = pypto.matmul(q, k, DT_FP32, b_trans=True) * q.shape[-1] ** -0.5 + mask
    out[:] = pypto.matmul(pypto.softmax(scores, -1), v, DT_FP32)


@pypto.frontend.jit
def tiled_matmul(
    a: Tensor[[DYNAMIC, STATIC], DT_FP32], b: Tensor[[], DT_FP32], out: Tensor[[DYNAMIC, STATIC], DT_FP32]
):
    for i in pypto.loop(0, a.shape[0], 64):
        for j in pypto.loop(0, b.shape[1], 64):
            total = pypto.zeros(64, 64)
            for k in pypto.loop(0, a.shape[1], 128):
                total[:] = total + pypto.matmul(a[i : i + 64, k : k + 128], b[k : k + 128, j : j + 64], DT_FP32)
            out[i:, j:] = total


@pypto.frontend.jit
def conv_relu(x: Tensor[[], DT_FP32], weight: Tensor[[], DT_FP32], out: Tensor[[], DT_FP32]):
    out[:] = pypto.relu(pypto.conv(x, weight, DT_FP32, [1, 1], [1, 1, 1, 1], [1, 1]))


@pypto.frontend.jit
def running_share(x: Tensor[[], DT_FP32], out: Tensor[[], DT_FP32]):
    out[:] = pypto.cumsum(x, -1) / pypto.sum(x, -1, keepdim=True)


@pypto.frontend.jit
def standardise_columns(x: Tensor[[], DT_FP32], out: Tensor[[], DT_FP32]):
    mean = pypto.sum(x, 0, keepdim=True) / x.shape[0]
    square = pypto.sum(x * x, 0, keepdim=True) / x.shape[0]
    out[:] = (x - mean) * pypto.rsqrt(square - mean * mean + 1e-5)


HARD_WORKLOADS = [
    linear_w8_workload(1),
    linear_w8_workload(8),
    linear_w4_workload(1),
    linear_w4_workload(8),
    Workload(
        "whole_attention",
        whole_attention,
        F.scaled_dot_product_attention,
        lambda: (*(randn(1, 12, 1024, 64) for _ in "qkv"), randn(1, 1, 1024, 1024)),
    ),
    Workload("tiled_matmul", tiled_matmul, torch.mm, lambda: (randn(1000, 1280), randn(1280, 900)), weights=(1,)),
    Workload(
        "conv_relu",
        conv_relu,
        lambda x, w: F.conv2d(x, w, padding=1).relu(),
        lambda: (randn(4, 64, 56, 56), randn(64, 64, 3, 3)),
        weights=(1,),
    ),
    Workload(
        "running_share",
        running_share,
        lambda x: x.cumsum(-1) / x.sum(-1, keepdim=True),
        lambda: (torch.rand(32, 49152),),
    ),
    Workload(
        "standardise_columns",
        standardise_columns,
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda: (randn(4000, 768),),
    ),
]
