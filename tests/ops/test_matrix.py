import itertools

import numpy as np
import pytest
import torch
from ops.launching import (
    RUNTIME_ERROR,
    TYPE_ERROR,
    VALUE_ERROR,
    assert_refused,
    blank,
    declared,
    extents_of,
    launcher,
    like,
    narrowed,
    poisoned,
    random,
    written,
)
from torch import bfloat16, float8_e4m3fn, float8_e5m2, float16, float32, float64, int8, int32

import pypto
from pypto import DT_FP32, ReLuType, TransMode
from pypto.runtime.dtypes import dtype_from

FLAGS = list(itertools.product([False, True], repeat=2))


def stored(matrix, transposed):
    return matrix.mT.contiguous() if transposed else matrix


def assert_product(actual, a, b):
    """Each element is within the rounding of its own dtype, and of an accumulator, of the exact product."""
    exact, a, b = a.double() @ b.double(), a.double().abs(), b.double().abs()
    allowed = 0
    if actual.is_floating_point():
        accumulator = torch.promote_types(actual.dtype, float32)
        allowed = torch.finfo(actual.dtype).eps / 2 * exact.abs() + 8 * torch.finfo(accumulator).eps * (a @ b)
    assert ((actual.double() - exact).abs() <= allowed).all()


def check(a, b, out_dtype, a_trans=False, b_trans=False):
    launch = launcher(lambda x, y: pypto.matmul(x, y, dtype_from(out_dtype), a_trans=a_trans, b_trans=b_trans))
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    assert_product(launch([stored(a, a_trans), stored(b, b_trans)], blank(shape, out_dtype)), a, b)


def accumulator(dtype):
    return int32 if dtype is int8 else float32


@pytest.mark.parametrize(
    ("left", "right", "out"),
    [
        (float16, float16, float16),
        (float16, float16, float32),
        (bfloat16, bfloat16, bfloat16),
        (float64, float64, float64),
        (float8_e4m3fn, float8_e4m3fn, float16),
        (float8_e4m3fn, float8_e5m2, float32),
        (float8_e5m2, float8_e4m3fn, bfloat16),
    ],
    ids=str,
)
def test_dtypes(backend, left, right, out):
    check(random((19, 67), left), random((67, 35), right, 1), out)


@pytest.mark.parametrize(("a_trans", "b_trans"), FLAGS)
@pytest.mark.parametrize("dtype", [float32, bfloat16, int8], ids=str)
def test_transposes(backend, dtype, a_trans, b_trans):
    check(random((129, 257), dtype), random((257, 77), dtype, 1), accumulator(dtype), a_trans, b_trans)


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (1, 1100, 301), (3, 1031, 333), (8, 2049, 17), (70, 1283, 513), (33, 65, 1), (9, 1, 9)]
)
@pytest.mark.parametrize("b_trans", [False, True])
@pytest.mark.parametrize("dtype", [float32, bfloat16, int8], ids=str)
def test_sizes(backend, dtype, b_trans, m, k, n):
    check(random((m, k), dtype), random((k, n), dtype, 1), accumulator(dtype), b_trans=b_trans)


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((1,), (4,)), ((4,), (1,)), ((2, 1), (1, 3)), ((2, 3), (2, 3))]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_batches_broadcast(backend, left, right, transposed):
    check(random((*left, 7, 33), float16), random((*right, 33, 18), float16, 1), float32, transposed, transposed)


@pytest.mark.parametrize("rows", [2, 30])
@pytest.mark.parametrize("b_trans", [False, True])
def test_int8_extremes_are_exact(backend, rows, b_trans):
    a, b = torch.full((rows, 2051), -128, dtype=int8), torch.full((2051, 20), -128, dtype=int8)
    a[1::2], b[:, ::3] = 127, 127
    check(a, b, int32, b_trans=b_trans)


def test_hf8(backend):
    codes = torch.tensor([0x00, 0x08, 0x18, 0x14, 0x94, 0x88], dtype=torch.uint8)
    values = torch.tensor([0, 1, 0.5, 3, -3, -1])
    a, b = random((5, 40), int32) % 6, random((40, 9), int32, 1) % 6
    launch = launcher(lambda x, y: pypto.matmul(x, y, DT_FP32), [pypto.DT_HF8] * 2)
    assert torch.equal(launch([codes[a], codes[b]], blank((5, 9))), values[a] @ values[b])


@pytest.mark.parametrize(("a_trans", "b_trans"), FLAGS)
@pytest.mark.parametrize("dtype", [float32, bfloat16, int8], ids=str)
def test_only_the_valid_part_counts(backend, dtype, a_trans, b_trans):
    def compute(x, y, extents):
        x, y = narrowed(x, extents, 0), narrowed(y, extents, 1)
        return pypto.matmul(x, y, dtype_from(accumulator(dtype)), a_trans=a_trans, b_trans=b_trans)

    launch, a, b = launcher(compute), random((2, 24, 64), dtype), random((2, 64, 40), dtype, 1)
    cases = [(2, 24, 64, 64, 40), (2, 13, 40, 64, 17), (1, 24, 64, 31, 39), (2, 5, 0, 9, 7), (2, 0, 9, 9, 7)]
    for batch, m, k_a, k_b, n in [*cases, (2, 3, 9, 9, 0), (0, 3, 9, 9, 7), *((2, m, 63, 63, 33) for m in range(1, 9))]:
        k = min(k_a, k_b)
        inputs = [stored(poisoned(a, (batch, m, k)), a_trans), stored(poisoned(b, (batch, k, n)), b_trans)]
        extents = extents_of(
            (batch, k_a, m) if a_trans else (batch, m, k_a), (batch, n, k_b) if b_trans else (batch, k_b, n)
        )
        out = launch([*inputs, extents], blank((2, 24, 40), accumulator(dtype)))
        assert_product(out[:batch, :m, :n], a[:batch, :m, :k], b[:batch, :k, :n])
        assert torch.equal(out, written(out[:batch, :m, :n], out.shape))


def test_views_may_hang_over_the_edge(backend):
    @pypto.frontend.jit
    def kernel(a: pypto.Tensor([pypto.DYNAMIC, 257]), b: pypto.Tensor(), out: pypto.Tensor([pypto.DYNAMIC, 513])):
        for m in pypto.loop(0, a.shape[0], 64):
            for n in pypto.loop(0, 513, 128):
                out[m:, n:] = pypto.matmul(a[m : m + 64, 0:320], b[0:320, n : n + 128], DT_FP32)

    a, b, out = random((129, 257), float16), random((257, 513), float16, 1), blank((129, 513))
    kernel(a, b, out)
    assert_product(out, a, b)


def test_nz_is_only_a_tag(backend):
    @pypto.frontend.jit
    def kernel(a: pypto.Tensor(), b: pypto.Tensor(format=pypto.TileOpFormat.TILEOP_NZ), out: pypto.Tensor()):
        product = pypto.matmul(a, b, DT_FP32)
        assert product.format is pypto.TileOpFormat.TILEOP_ND
        out[:] = product

    a, b, out = random((15, 20), float16), random((20, 40), float16, 1), torch.zeros(16, 48)
    kernel(a, b, out)
    assert_product(out[:15, :40], a, b)
    assert not out[15:].any() and not out[:, 40:].any()


def small_integers(shape, dtype, seed):
    """Their products are exact in every dtype, so that what follows can be compared bit for bit."""
    return (random(shape, int32, seed) % 9 - 4).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "batch", "bias_batch"),
    [
        (float16, float16, (), ()),
        (bfloat16, float32, (3,), (3,)),
        (int8, int32, (3,), ()),
        (float32, float32, (2, 3), ()),
    ],
    ids=str,
)
@pytest.mark.parametrize("relu", ReLuType)
def test_bias_and_relu(backend, dtype, bias_dtype, batch, bias_batch, relu):
    a, b = small_integers((*batch, 7, 20), dtype, 0), small_integers((*batch, 20, 19), dtype, 1)
    bias = small_integers((*bias_batch, 1, 19), bias_dtype, 2)
    expected = (a.float() @ b.float() + bias).to(accumulator(dtype))

    def compute(x, y, z):
        return pypto.matmul(x, y, dtype_from(expected.dtype), extend_params={"bias_tensor": z, "relu_type": relu})

    assert torch.equal(launcher(compute)([a, b, bias], like(expected)), expected.relu() if relu.value else expected)


def converted(values, dtype):
    return (values.round().clamp(-128, 127) if dtype is int8 else values).to(dtype)


@pytest.mark.parametrize(("dtype", "out"), [(int8, float16), (int8, bfloat16), (int8, int8), (float16, int8)], ids=str)
def test_a_scale_is_truncated(backend, dtype, out):
    a, b = small_integers((9, 70), dtype, 0) * 4, small_integers((70, 21), dtype, 1)
    params = {"scale": 0.3}
    launch = launcher(lambda x, y: pypto.matmul(x, y, dtype_from(out), extend_params=params))
    assert torch.equal(launch([a, b], blank((9, 21), out)), converted(a.float() @ b.float() * 0.2998046875, out))
    assert params == {"scale": 0.3}


@pytest.mark.parametrize(("batch", "words", "out"), [((), torch.uint64, float16), ((2, 3), torch.int64, int8)], ids=str)
def test_a_scale_for_each_column_follows_bias_and_relu(backend, batch, words, out):
    a, b = small_integers((2, 3, 9, 70), int8, 0), small_integers((2, 3, 70, 21), int8, 1)
    bias, bits = small_integers((1, 21), int32, 2), random((*batch, 1, 21), seed=3).numpy().view(np.uint32)
    scales = torch.from_numpy((bits & 0xFFFFE000).view(np.float32))
    packed = torch.from_numpy(bits.astype(np.uint64) | 0xDEADBEEF << 32).view(words)

    def compute(x, y, z, s):
        params = {"bias_tensor": z, "relu_type": ReLuType.RELU, "scale_tensor": s}
        return pypto.matmul(x, y, dtype_from(out), extend_params=params)

    expected = converted((a.float() @ b.float() + bias).relu() * scales, out)
    assert torch.equal(launcher(compute)([a, b, bias, packed], like(expected)), expected)


@pytest.mark.parametrize("params", [{}, {"scale": 0.0}, {"scale": 1e-7}], ids=str)
def test_a_zero_scale_is_none(backend, params):
    a = small_integers((4, 4), int8, 0)
    launch = launcher(lambda x, y: pypto.matmul(x, y, pypto.DT_INT32, extend_params=params))
    assert_product(launch([a, a], blank((4, 4), int32)), a, a)


@pytest.mark.parametrize(
    ("mode", "steps"),
    [
        (TransMode.CAST_NONE, [0.25, 0.5, 0.75, 1.5, 2.5]),
        (TransMode.CAST_RINT, [0, 0, 1, 2, 2]),
        (TransMode.CAST_ROUND, [0, 1, 1, 2, 3]),
    ],
)
def test_tf32(backend, mode, steps):
    def column(fractions):
        nan = torch.tensor([0x7FFFFFFF, 0x7F800001], dtype=int32).view(float32)
        values = 1 + torch.tensor(fractions) / 1024
        return torch.cat([values, -values, nan, torch.tensor([torch.inf])])[:, None]

    a, expected = column([0.25, 0.5, 0.75, 1.5, 2.5]), column(steps) * column(steps).T
    launch = launcher(lambda x, y: pypto.matmul(x, y, DT_FP32, b_trans=True, extend_params={"trans_mode": mode}))
    torch.testing.assert_close(launch([a, a], like(expected)), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
def test_transposed_batchmatmul(backend, dtype):
    a, b = random((5, 3, 70), dtype), random((3, 70, 33), dtype, 1)
    launch = launcher(lambda x, y: pypto.experimental.transposed_batchmatmul(x, y, dtype_from(dtype)))
    assert_product(launch([a, b], blank((5, 3, 33), dtype)).transpose(0, 1), a.transpose(0, 1), b)


def mx_scales(count, k, seed):
    """Codes `[count, G, 2]`, and the factor that they give each of `[count, k]` elements."""
    codes = (random((count, -(-k // 64), 2), int32, seed) % 7 + 124).to(torch.uint8)
    return codes, torch.exp2(codes.double() - 127).flatten(1).repeat_interleave(32, 1)[:, :k]


def e8m0(codes, swapped):
    return (codes.transpose(0, 1) if swapped else codes).contiguous().view(torch.float8_e8m0fnu)


@pytest.mark.parametrize("flags", [(), ("a_trans",), ("b_trans",), ("scale_a_trans",), ("scale_b_trans",)], ids=str)
@pytest.mark.parametrize(("batch", "k"), [((), 128), ((2,), 150)], ids=str)
def test_scaled_mm(backend, flags, batch, k):
    a, b = random((*batch, 9, k), float8_e4m3fn), random((*batch, k, 21), float8_e5m2, 1)
    (a_codes, a_factors), (b_codes, b_factors) = mx_scales(9, k, 2), mx_scales(21, k, 3)
    inputs = [stored(a, "a_trans" in flags), stored(b, "b_trans" in flags)]
    inputs += [e8m0(a_codes, "scale_a_trans" in flags), e8m0(b_codes, "scale_b_trans" not in flags)]
    launch = launcher(lambda x, y, s, t: pypto.scaled_mm(x, y, DT_FP32, s, t, **dict.fromkeys(flags, True)))
    assert_product(launch(inputs, blank((*batch, 9, 21))), a.double() * a_factors, b.double() * b_factors.T)


def test_scaled_mm_of_fp4_with_bias_and_a_partial_k(backend):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    a, b, bias = random((6, 128), int32) % 16, random((128, 10), int32, 1) % 16, small_integers((1, 10), float16, 4)
    (a_codes, a_factors), (b_codes, b_factors) = mx_scales(6, 128, 2), mx_scales(10, 128, 3)
    a_codes[:, 1, 1] = b_codes[:, 1, 1] = 0xFF

    def compute(x, y, s, t, z):
        x = pypto.view(x, x.shape, [0, 0], valid_shape=[6, 90])
        return pypto.scaled_mm(x, y, DT_FP32, s, t, extend_params={"bias_tensor": z})

    packed = [(codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8) for codes in (a, b)]
    out = launcher(compute, [pypto.DT_FP4_E2M1] * 2)(
        [*packed, e8m0(a_codes, False), e8m0(b_codes, True), bias], blank((6, 10))
    )
    assert torch.equal(out.double(), (values[a] * a_factors)[:, :90] @ (values[b] * b_factors.T)[:90] + bias)


def product(a=(4, 8), b=(8, 6), dtypes=(float16, float16), out=DT_FP32, **keywords):
    return pypto.matmul(declared(a, dtypes[0]), declared(b, dtypes[1]), out, **keywords)


def block_product(dtype=float8_e4m3fn, scale_a=(4, 2, 2), scale_dtype=pypto.DT_FP8E8M0):
    a, b = declared((4, 96), dtype), declared((96, 6), dtype)
    return pypto.scaled_mm(a, b, DT_FP32, declared(scale_a, scale_dtype), declared((2, 6, 2), scale_dtype))


@pytest.mark.parametrize(
    ("compute", "code", "text"),
    [
        (lambda: product(a=(2, 4, 8)), RUNTIME_ERROR, "2, 3 or 4 axes"),
        (lambda: product((8,), (8,)), RUNTIME_ERROR, "2, 3 or 4 axes"),
        (lambda: product(b_trans=True), RUNTIME_ERROR, "K differs"),
        (lambda: product((2, 4, 8), (3, 8, 6)), RUNTIME_ERROR, "batch axes"),
        (lambda: product(extend_params={"bias_tensor": declared((6,))}), RUNTIME_ERROR, r"shape \[1, 6\]"),
        (
            lambda: product((2, 2, 4, 8), (2, 2, 8, 6), extend_params={"bias_tensor": declared((2, 2, 1, 6))}),
            RUNTIME_ERROR,
            "bias_tensor",
        ),
        (lambda: product(extend_params={"trans_mode": TransMode.CAST_RINT}), RUNTIME_ERROR, "trans_mode"),
        (lambda: product(dtypes=(float16, bfloat16)), VALUE_ERROR, "FP16 and BF16"),
        (lambda: product(dtypes=(int32, int32)), VALUE_ERROR, "not INT32"),
        (lambda: product(c_matrix_nz=True), VALUE_ERROR, "c_matrix_nz"),
        (lambda: product(out=pypto.DT_INT8), VALUE_ERROR, "without a scale"),
        (lambda: product(extend_params={"scale": 2.0}), VALUE_ERROR, "FP32, with a scale"),
        (lambda: product(a_trans=1), TYPE_ERROR, "a_trans"),
        (lambda: product(extend_params=[]), TYPE_ERROR, "must be a dict"),
        (lambda: product(extend_params={"bias": 1}), TYPE_ERROR, "no key 'bias'"),
        (lambda: product(out="float32"), TYPE_ERROR, "out_dtype"),
        (lambda: block_product(scale_a=(4, 3, 2)), RUNTIME_ERROR, r"\[4, 2, 2\]"),
        (lambda: block_product(scale_dtype=float32), VALUE_ERROR, "FP8E8M0"),
        (lambda: block_product(pypto.DT_FP4_E1M2), VALUE_ERROR, "not FP4_E1M2"),
        (
            lambda: pypto.experimental.transposed_batchmatmul(declared((4, 2, 8)), declared((1, 8, 6)), DT_FP32),
            RUNTIME_ERROR,
            "M, B, K",
        ),
    ],
)
def test_mistakes(compute, code, text):
    assert_refused(compute, code, text)
