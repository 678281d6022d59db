"""The work of `hard_workloads.py` in other layouts, dtypes and spellings."""

import functools

import torch
import torch.nn.functional as F

import pypto
from benchmarks.hard_workloads import BF16, codes_of, linear_w4_inputs, linear_w8_inputs, packed_for_torch
from benchmarks.styles import normals, whole
from benchmarks.workloads import Workload, randn
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT4, STATIC, Tensor

jit = pypto.frontend.jit


@jit
def scale_after(x: Tensor, weight: Tensor, scale: Tensor, out: Tensor):
    product = pypto.matmul(x, pypto.cast(weight, DT_BF16), DT_FP32, b_trans=True)
    out[:] = pypto.cast(product * pypto.reshape(pypto.cast(scale, DT_FP32), [1, scale.shape[0]]), DT_BF16)


@jit
def weights_by_row(x: Tensor, weight: Tensor, scale: Tensor, out: Tensor):
    out[:] = pypto.matmul(x, pypto.cast(weight, DT_FP16) * scale, DT_FP16)


def by_row_inputs(tokens):
    x, weight, scale = linear_w8_inputs(tokens)
    return x.half(), weight.t().contiguous(), scale.t().half().contiguous()


@jit
def product_for_each_nibble(x: Tensor, packed: Tensor, scale: Tensor, out: Tensor):
    outputs, groups, half = packed.shape
    grouped, total = pypto.reshape(x, [x.shape[0], groups, 2 * half]), 0.0
    for start, codes in ((0, pypto.bitwise_and(packed, 15)), (half, pypto.bitwise_right_shift(packed, 4))):
        weight = pypto.reshape((pypto.cast(codes, DT_BF16) - 8.0) * scale, [outputs, groups * half])
        part = pypto.reshape(grouped[:, :, start : start + half], [x.shape[0], groups * half])
        total = pypto.matmul(part, weight, DT_FP32, b_trans=True) + total
    out[:] = pypto.cast(total, DT_BF16)


@jit
def int4_dtype(x: Tensor, codes: Tensor([STATIC, STATIC], DT_INT4), scale: Tensor, out: Tensor):
    weight = pypto.reshape(pypto.cast(codes, DT_BF16), [*scale.shape[:2], 32]) * scale
    out[:] = pypto.matmul(x, pypto.reshape(weight, codes.shape), DT_BF16, b_trans=True)


def int4_reference(x, codes, scale):
    signed = (torch.stack([codes & 15, codes >> 4], -1).flatten(1).to(torch.int8) ^ 8) - 8
    return F.linear(x, (signed.view(*scale.shape[:2], 32).to(BF16) * scale).flatten(1))


@jit
def eight_to_a_word(x: Tensor, words: Tensor, scale: Tensor, out: Tensor):
    codes = pypto.concat([pypto.bitwise_and(pypto.bitwise_right_shift(words, 4 * n), 15) for n in range(8)], -1)
    weight = (pypto.cast(pypto.reshape(codes, [*scale.shape[:2], 128]), DT_FP32) - 8.0) * scale
    out[:] = pypto.matmul(x, pypto.reshape(weight, [words.shape[0], x.shape[1]]), DT_FP32, b_trans=True)


def words_reference(x, words, scale):
    codes = (words >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15
    return F.linear(x, ((codes.view(*scale.shape[:2], 128) - 8) * scale).flatten(1))


def words_inputs():
    return randn(1, 4096), torch.randint(-(2**31), 2**31, (4096, 512, 1), dtype=torch.int32), torch.rand(4096, 32, 1)


@jit
def softmax_written_out(q: Tensor, k: Tensor, v: Tensor, out: Tensor):
    scores = pypto.matmul(q * q.shape[-1] ** -0.5, k, DT_FP32, b_trans=True)
    weights = pypto.exp(scores - pypto.amax(scores, -1, keepdim=True))
    out[:] = pypto.matmul(weights, v, DT_FP32) / pypto.sum(weights, -1, keepdim=True)


def convolution(name, image, weight, stride=1, groups=1):
    padding = weight[-1] // 2
    kernel = whole(lambda x, w: pypto.conv(x, w, DT_FP32, [stride] * 2, [padding] * 4, [1, 1], groups=groups), 2)
    reference = functools.partial(F.conv2d, stride=stride, padding=padding, groups=groups)
    return Workload(name, kernel, reference, normals(image, weight), weights=(1,))


def w8_reference(x, weight, scale):
    return F.linear(x, weight.bfloat16() * scale)


def w8_rival(x, weight, scale):
    return torch._weight_int8pack_mm(x, weight, scale[:, 0])


def w8_in_fp32(x, weight, scale):
    return (F.linear(x.float(), weight.float()) * scale[:, 0]).bfloat16()


def w4_reference(x, packed, scale):
    return F.linear(x, ((codes_of(packed).bfloat16() - 8) * scale).flatten(1))


def w4_rival(x, packed, scale):
    return torch._weight_int4pack_mm_for_cpu(x, *packed_for_torch(packed, scale))


def int4_inputs():
    x, packed, scale = linear_w4_inputs(1)
    return x, packed.flatten(1), scale


VARIED_WORKLOADS = [
    Workload("w8_scale_after_1", scale_after, w8_reference, lambda: linear_w8_inputs(1), 2e-2, w8_rival),
    Workload("w8_scale_after_4", scale_after, w8_reference, lambda: linear_w8_inputs(4), 2e-2, w8_rival),
    Workload("w8_scale_after_128", scale_after, w8_reference, lambda: linear_w8_inputs(128), 2e-2, w8_in_fp32),
    Workload(
        "w8_by_row_2",
        weights_by_row,
        lambda x, w, s: x @ (w.half() * s),
        lambda: by_row_inputs(2),
        2e-2,
        has_peer=False,
    ),
    Workload("w4_each_nibble_1", product_for_each_nibble, w4_reference, lambda: linear_w4_inputs(1), 2e-2, w4_rival),
    Workload("w4_each_nibble_4", product_for_each_nibble, w4_reference, lambda: linear_w4_inputs(4), 2e-2, w4_rival),
    Workload("w4_int4_dtype_1", int4_dtype, int4_reference, int4_inputs, 2e-2, has_peer=False),
    Workload("w4_eight_to_a_word_1", eight_to_a_word, words_reference, words_inputs, has_peer=False),
    Workload(
        "softmax_written_out", softmax_written_out, F.scaled_dot_product_attention, normals(*[(2, 8, 768, 64)] * 3)
    ),
    convolution("conv_stride_2", (4, 64, 56, 56), (128, 64, 3, 3), stride=2),
    convolution("conv_small_image", (8, 256, 14, 14), (256, 256, 3, 3)),
    convolution("conv_pointwise", (4, 256, 28, 28), (128, 256, 1, 1)),
    convolution("conv_depthwise", (4, 96, 56, 56), (96, 1, 3, 3), groups=96),
]
