"""The prolog of multi-head latent attention: low-rank projections, RMSNorm, RoPE and the write to the paged cache.

One compilation serves any number of tokens: `loop_unroll` takes them 128 at a time, then 64, and so on down to 1.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT64, DYNAMIC, STATIC

TOLERANCE = 1e-2
EPSILON = 1e-6


class Sizes(NamedTuple):
    hidden: int
    q_rank: int
    heads: int
    nope_dim: int
    rope_dim: int
    kv_rank: int
    page_size: int


DEEPSEEK = Sizes(hidden=7168, q_rank=1536, heads=128, nope_dim=128, rope_dim=64, kv_rank=512, page_size=128)
SMALL = Sizes(hidden=96, q_rank=48, heads=3, nope_dim=16, rope_dim=8, kv_rank=32, page_size=16)


def rms_norm(x, gamma):
    width = x.shape[-1]
    pypto.set_vec_tile_shapes(8, width)
    wide = pypto.cast(x, DT_FP32)
    root = pypto.sqrt(pypto.sum(wide * wide, -1, keepdim=True) * (1.0 / width) + EPSILON)
    return pypto.cast(wide / root * pypto.cast(pypto.reshape(gamma, [1, width]), DT_FP32), DT_BF16)


def rope(x, cos, sin):
    """Rotates the interleaved pairs of `[tokens, heads, dim]`, and leaves the first of each pair in the first half."""
    tokens, heads, dim = x.shape
    pypto.set_vec_tile_shapes(1, 32, dim, dim)
    pairs = pypto.reshape(pypto.cast(x, DT_FP32), [tokens, heads, dim // 2, 2])
    halves = pypto.reshape(pypto.transpose(pairs, 2, 3), [tokens, heads, dim])
    turned = pypto.concat([halves[:, :, dim // 2 :] * -1.0, halves[:, :, : dim // 2]], -1)
    return pypto.cast(halves * cos + turned * sin, DT_BF16)


@pypto.frontend.jit(pass_options={"cube_l1_reuse_setting": {-1: 4}}, runtime_options={"device_sched_mode": 2})
def mla_prolog(
    x: pypto.Tensor([DYNAMIC, STATIC], DT_BF16),  # [tokens, hidden]
    w_dq: pypto.Tensor([STATIC, STATIC], DT_BF16),  # [hidden, q_rank]
    w_uq: pypto.Tensor([STATIC, STATIC], DT_BF16),  # [q_rank, heads * (nope_dim + rope_dim)]
    w_uk: pypto.Tensor([STATIC, STATIC, STATIC], DT_BF16),  # [heads, nope_dim, kv_rank]
    w_dkv: pypto.Tensor([STATIC, STATIC], DT_BF16),  # [hidden, kv_rank + rope_dim]
    q_gamma: pypto.Tensor([STATIC], DT_BF16),
    kv_gamma: pypto.Tensor([STATIC], DT_BF16),
    cos: pypto.Tensor([DYNAMIC, STATIC], DT_BF16),  # [tokens, rope_dim]
    sin: pypto.Tensor([DYNAMIC, STATIC], DT_BF16),
    slots: pypto.Tensor([DYNAMIC, 1], DT_INT64),  # each token's row in the caches
    kv_cache: pypto.Tensor([DYNAMIC, STATIC, 1, STATIC], DT_BF16),  # [pages, page_size, 1, kv_rank]
    rope_cache: pypto.Tensor([DYNAMIC, STATIC, 1, STATIC], DT_BF16),  # [pages, page_size, 1, rope_dim]
    q_nope: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),  # [tokens, heads, kv_rank]
    q_rope: pypto.Tensor([DYNAMIC, STATIC, STATIC], DT_BF16),  # [tokens, heads, rope_dim]
):
    (heads, nope_dim, kv_rank), rope_dim = w_uk.shape, cos.shape[1]
    for t, count in pypto.loop_unroll(x.shape[0], name="tokens", unroll_list=[128, 64, 32, 16, 8, 4, 2, 1]):
        tile, rows = x[t : t + count, :], max(count, 16)
        pypto.set_vec_tile_shapes(rows, 1, rope_dim)
        angles = [pypto.cast(pypto.reshape(f[t : t + count, :], [count, 1, rope_dim]), DT_FP32) for f in (cos, sin)]

        pypto.set_semantic_label("query")
        pypto.set_cube_tile_shapes([rows, rows], [256, 256], [128, 128])
        latent = rms_norm(pypto.matmul(tile, w_dq, DT_BF16), q_gamma)
        q = pypto.reshape(pypto.matmul(latent, w_uq, DT_BF16), [count, heads, nope_dim + rope_dim])
        pypto.set_cube_tile_shapes([rows, rows], [128, 128], [256, 256])
        q_nope[t:, :, :] = pypto.experimental.transposed_batchmatmul(q[:, :, :nope_dim], w_uk, DT_BF16)
        q_rope[t:, :, :] = rope(q[:, :, nope_dim:], *angles)

        pypto.set_semantic_label("cache")
        pypto.set_cube_tile_shapes([rows, rows], [256, 256], [64, 64])
        kv = pypto.matmul(tile, w_dkv, DT_BF16)
        compressed = pypto.reshape(rms_norm(kv[:, :kv_rank], kv_gamma), [count, 1, 1, kv_rank])
        rotated = pypto.unsqueeze(rope(pypto.unsqueeze(kv[:, kv_rank:], 1), *angles), 1)
        pypto.set_vec_tile_shapes(32, 1, 1, kv_rank)
        kv_cache[:] = pypto.scatter_update(kv_cache, -2, slots[t : t + count, :], compressed)
        rope_cache[:] = pypto.scatter_update(rope_cache, -2, slots[t : t + count, :], rotated)


def make_inputs(small: bool) -> tuple:
    return inputs_for(SMALL, tokens=255) if small else inputs_for(DEEPSEEK, tokens=32)


def inputs_for(sizes: Sizes, tokens: int) -> tuple:
    torch.manual_seed(0)
    hidden, q_rank, heads, nope_dim, rope_dim, kv_rank, page_size = sizes
    shapes = (
        (hidden, q_rank),
        (q_rank, heads * (nope_dim + rope_dim)),
        (heads, nope_dim, kv_rank),
        (hidden, kv_rank + rope_dim),
    )
    weights = [torch.randn(shape) * shape[-2] ** -0.5 for shape in shapes]
    gammas = torch.rand(q_rank) + 0.5, torch.rand(kv_rank) + 0.5
    angles = torch.rand(tokens, rope_dim // 2).repeat(1, 2) * 2 * torch.pi
    floats = torch.randn(tokens, hidden), *weights, *gammas, angles.cos(), angles.sin()
    pages = tokens // page_size + 4
    caches = [torch.randn(pages, page_size, 1, width).bfloat16() for width in (kv_rank, rope_dim)]
    return *(each.bfloat16() for each in floats), torch.randperm(pages * page_size)[:tokens, None], *caches


def run(x, w_dq, w_uq, w_uk, *others) -> tuple:
    """The caches are updated in place, and returned after the two parts of the query."""
    caches = others[-2:]
    queries = [x.new_empty(len(x), len(w_uk), cache.shape[-1]) for cache in caches]
    mla_prolog(x, w_dq, w_uq, w_uk, *others, *queries)
    return *queries, *caches


def reference(x, w_dq, w_uq, w_uk, w_dkv, q_gamma, kv_gamma, cos, sin, slots, kv_cache, rope_cache) -> tuple:
    def product(a, b):
        # In FP32, because PyTorch's BF16 product is slow on processors without BF16 instructions.
        return (a.float() @ b.float()).bfloat16()

    def norm(rows, gamma):
        return F.rms_norm(rows.float(), gamma.shape, gamma.float(), EPSILON).bfloat16()

    def rotate(rows):
        even, odd = rows[..., ::2].float(), rows[..., 1::2].float()
        return (torch.cat([even, odd], -1) * cos[:, None] + torch.cat([-odd, even], -1) * sin[:, None]).bfloat16()

    def updated(cache, rows):
        return cache.flatten(0, 1).index_copy(0, slots[:, 0], rows).view_as(cache)

    heads, nope_dim, kv_rank = w_uk.shape
    q = product(norm(product(x, w_dq), q_gamma), w_uq).unflatten(1, (heads, -1))
    kv = product(x, w_dkv)[:, None]
    return (
        product(q[..., :nope_dim].transpose(0, 1), w_uk).transpose(0, 1),
        rotate(q[..., nope_dim:]),
        updated(kv_cache, norm(kv[..., :kv_rank], kv_gamma)),
        updated(rope_cache, rotate(kv[..., kv_rank:])),
    )


if __name__ == "__main__":
    inputs = make_inputs(small=False)
    for expected, actual in zip(reference(*inputs), run(*inputs), strict=True):
        error = (actual.float() - expected.float()).abs().max() / expected.abs().max()
        print(f"{list(actual.shape)}: largest error {error:.1e} of the largest value; {TOLERANCE:.0e} is allowed")
