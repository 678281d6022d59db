"""Kernels in other styles and shapes than the workloads, which keep the speed honest: it must be general."""

import functools

import torch
import torch.nn.functional as F

import pypto
from benchmarks.workloads import Workload, linear_in_fp32, randn
from pypto import DT_BF16, DT_FP32, DT_INT8, DYNAMIC, STATIC, Tensor

Rows = Tensor[[DYNAMIC, STATIC]]
jit = pypto.frontend.jit


def tiled_matmul(tile):
    @jit
    def kernel(a: Rows, b: Tensor, out: Rows):
        for i in pypto.loop(0, a.shape[0], tile):
            for j in pypto.loop(0, b.shape[1], tile):
                total = pypto.zeros(tile, tile)
                for k in pypto.loop(0, b.shape[0], tile):
                    total[:] = total + a[i : i + tile, k : k + tile] @ b[k : k + tile, j : j + tile]
                out[i:, j:] = total

    return kernel


def linear_by_rows(rows):
    @jit
    def kernel(x: Rows, weight: Tensor, out: Rows):
        for i in pypto.loop(0, x.shape[0], rows):
            out[i:, :] = pypto.matmul(x[i : i + rows, :], weight, x.dtype, b_trans=True)

    return kernel


@jit
def norm_by_row(x: Rows, gamma: Tensor, out: Rows):
    for i in pypto.loop(x.shape[0]):
        out[i:, :] = pypto.rms_norm(x[i : i + 1, :], gamma)


@jit
def ragged_groups(x: Rows, weights: Tensor, starts: Tensor[[DYNAMIC]], out: Rows):
    for group in pypto.loop(starts.shape[0] - 1):
        for i in pypto.loop(starts[group], starts[group + 1], 64):
            tile = pypto.view(x, [64, x.shape[1]], [i, 0], valid_shape=[starts[group + 1] - i, x.shape[1]])
            out[i:, :] = tile @ weights[group]


GROUPS = [0, 3, 3, 200, 230, 700, 701, 950, 1024]


def ragged_reference(x, weights, _starts):
    return torch.cat([x[a:b] @ weight for a, b, weight in zip(GROUPS, GROUPS[1:], weights, strict=False)])


@jit
def recurrence(decay: Rows, x: Rows, out: Rows):
    state = pypto.zeros(1, x.shape[1])
    for t in pypto.loop(x.shape[0]):
        state[:] = pypto.tanh(state * decay[t : t + 1, :] + x[t : t + 1, :])
        out[t:, :] = state


def recurrence_reference(decay, x):
    out, state = torch.empty_like(x), torch.zeros_like(x[0])
    for t in range(len(x)):
        state = torch.tanh(torch.addcmul(x[t], state, decay[t]), out=out[t])
    return out


@jit
def quantise(x: Tensor, q: Tensor, scale: Tensor):
    wide = pypto.cast(x, DT_FP32)
    step = pypto.amax(pypto.abs(wide), -1, keepdim=True) / 127.0
    q[:] = pypto.cast(wide / step, DT_INT8, pypto.CastMode.CAST_RINT, pypto.SaturationMode.ON)
    scale[:] = step


def quantise_reference(x):
    step = x.float().abs().amax(-1, keepdim=True) / 127.0
    return (x.float() / step).round().to(torch.int8), step


def sinkhorn(x, total):
    for _ in range(10):
        x = x / total(x, -1, keepdim=True)
        x = x / total(x, -2, keepdim=True)
    return x


def rotate_pairs(x):
    even, odd = pypto.deinterleave(x)
    return pypto.concat(pypto.interleave(-odd, even), -1)


def rotate_neighbours(x, angles):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.unbind(0)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def gated_norm(x, gate):
    groups = (x * F.silu(gate)).unflatten(-1, (8, -1))
    return F.rms_norm(groups, groups.shape[-1:], eps=1e-5).flatten(-2)


def cross_entropy(logits, classes):
    return F.cross_entropy(logits, classes, reduction="none")


def whole(compute, arity=1):
    """The kernel that is one expression over whole tensors."""

    @jit
    def unary(x: Tensor, out: Tensor):
        out[:] = compute(x)

    @jit
    def binary(x: Tensor, y: Tensor, out: Tensor):
        out[:] = compute(x, y)

    return unary if arity == 1 else binary


def normals(*shapes, dtype=torch.float32):
    return lambda: tuple(randn(*shape, dtype=dtype) for shape in shapes)


def distinct(rows, columns):
    return lambda: (torch.rand(rows, columns).argsort(-1).float(),)


SQUARES, LINEAR, TALL = normals((768, 768), (768, 768)), normals((256, 1024), (1024, 1024)), normals((2048, 1024))
STYLES = [
    Workload("tiled_matmul_128", tiled_matmul(128), torch.mm, SQUARES),
    Workload("tiled_matmul_32", tiled_matmul(32), torch.mm, SQUARES),
    Workload("linear_16_rows", linear_by_rows(16), F.linear, LINEAR),
    Workload("linear_1_row", linear_by_rows(1), F.linear, LINEAR),
    Workload("matrix_vector", linear_by_rows(1), F.linear, normals((1, 2048), (2048, 2048))),
    Workload("vector_matrix", whole(lambda x, w: x @ w, 2), torch.mm, normals((1, 2048), (2048, 2048))),
    Workload("batched_matmul", whole(lambda a, b: a @ b, 2), torch.bmm, normals((256, 32, 64), (256, 64, 32))),
    Workload(
        "a_transposed", whole(lambda a, b: pypto.matmul(a, b, DT_FP32, a_trans=True), 2), lambda a, b: a.T @ b, SQUARES
    ),
    Workload(
        "decode_8_rows",
        whole(lambda x, w: pypto.matmul(x, w, DT_BF16), 2),
        torch.mm,
        normals((8, 2048), (2048, 2048), dtype=torch.bfloat16),
        1e-2,
        lambda x, w: linear_in_fp32(x, w.T),
    ),
    Workload(
        "ragged_groups",
        ragged_groups,
        ragged_reference,
        lambda: (randn(1024, 512), randn(8, 512, 512), torch.tensor(GROUPS).int()),
    ),
    Workload("norm_by_row", norm_by_row, lambda x, g: F.rms_norm(x, g.shape, g, 1e-6), normals((4096, 256), (256,))),
    Workload(
        "recurrence", recurrence, recurrence_reference, lambda: (torch.rand(512, 512), randn(512, 512)), has_peer=False
    ),
    Workload("quantise", quantise, quantise_reference, normals((1024, 2048), dtype=torch.bfloat16)),
    Workload("gelu", whole(lambda x: x * 0.5 * (pypto.erf(x * 0.5**0.5) + 1.0)), F.gelu, TALL),
    Workload("sine", whole(pypto.sin), torch.sin, TALL),
    Workload("column_sums", whole(lambda x: pypto.sum(x, 0)), lambda x: x.sum(0), TALL),
    Workload("column_softmax", whole(lambda x: pypto.softmax(x, 0)), lambda x: x.softmax(0), TALL),
    Workload("one_long_sum", whole(lambda x: pypto.sum(x * x, 0)), lambda x: x.dot(x)[None], normals((1 << 21,))),
    Workload("argmax", whole(pypto.argmax), lambda x: x.argmax(-1).int(), TALL),
    Workload("cumsum", whole(lambda x: pypto.cumsum(x, -1)), lambda x: x.cumsum(-1), TALL),
    Workload("transpose", whole(lambda x: pypto.transpose(x, 0, 1)), lambda x: x.T.contiguous(), TALL),
    Workload("narrow_rows", whole(lambda x: pypto.exp(x) + x), lambda x: x.exp() + x, normals((1 << 18, 3))),
    Workload(
        "sinkhorn",
        whole(functools.partial(sinkhorn, total=pypto.sum)),
        functools.partial(sinkhorn, total=torch.sum),
        lambda: (torch.rand(4096, 4, 4) + 0.1,),
    ),
    Workload(
        "rotate_pairs",
        whole(rotate_pairs),
        lambda x: torch.stack([-x[:, 1::2], x[:, 0::2]], -1).flatten(1),
        normals((8192, 128)),
    ),
    Workload("stacked_pairs", whole(rotate_neighbours, 2), rotate_neighbours, normals((512, 16, 64), (2, 512, 1, 32))),
    Workload("gated_norm", whole(gated_norm, 2), gated_norm, normals((256, 4096), (256, 4096))),
    Workload(
        "cross_entropy",
        whole(cross_entropy, 2),
        cross_entropy,
        lambda: (randn(64, 32000), torch.randint(32000, (64,))),
    ),
    Workload("matrix_by_column", whole(torch.matmul, 2), torch.matmul, normals((4096, 1024), (1024, 1))),
    Workload(
        "embedding",
        whole(lambda table, ids: pypto.index_select(table, 0, ids), 2),
        lambda table, ids: table.index_select(0, ids),
        lambda: (randn(8192, 512), torch.randint(8192, (2048,))),
    ),
    Workload("long_topk", whole(lambda x: pypto.topk(x, 2048)[0]), lambda x: x.topk(2048)[0], distinct(4, 65536)),
    Workload("argsort", whole(pypto.argsort), lambda x: x.argsort(-1).int(), distinct(64, 1024)),
    Workload(
        "conv",
        whole(lambda x, w: pypto.conv(x, w, DT_FP32, [1, 1], [1, 1, 1, 1], [1, 1]), 2),
        lambda x, w: F.conv2d(x, w, padding=1),
        normals((2, 64, 56, 56), (64, 64, 3, 3)),
    ),
]
