import numpy as np
import pytest
import torch
from ops.launching import (
    VALUE_ERROR,
    assert_refused,
    blank,
    corner,
    declared,
    extents_of,
    launcher,
    like,
    narrowed,
    poisoned,
    random,
    written,
)

import pypto
from pypto import DT_FP4_E2M1X2, DT_FP8E4M3, DT_FP32, DT_INT8, DT_UINT8, ROUND_DOWN, ROUND_UP

LAYOUTS = [((37,), -1), ((9, 9), -1), ((9, 9), 0), ((3, 5, 19), 2), ((2, 3, 5, 19), -2)]


def parameters(shape, axis):
    """Scales and zero points, in the shape that the operations take and in one that broadcasts."""
    kept = torch.zeros(shape).sum(axis, keepdim=True).shape
    wide = random(kept, seed=1).abs() * 60, random(kept, seed=2) * 20 + 100
    return [torch.atleast_1d(each.squeeze(axis)) for each in wide], wide


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
def test_quantize(backend, shape, axis):
    x, (given, (scale, zero)) = random(shape) * 2, parameters(shape, axis)
    launch = launcher(lambda x, s, z: (pypto.quantize(x, s, DT_INT8, axis), pypto.quantize(x, s, DT_UINT8, axis, z)))
    signed, unsigned = launch([x, *given], blank(shape, torch.int8), blank(shape, torch.uint8))
    assert torch.equal(signed.float(), (x * scale).round().clamp(-128, 127))
    assert torch.equal(unsigned.float(), (x * scale + zero).round().clamp(0, 255))


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=str)
def test_dequantize(backend, shape, axis, dtype):
    x, (given, (scale, zero)) = random(shape, dtype), parameters(shape, axis)
    launch = launcher(lambda x, s, z: tuple(pypto.dequantize(x, s, DT_FP32, axis, each) for each in (None, z)))
    plain, shifted = launch([x, *given], blank(shape), blank(shape))
    assert torch.equal(plain, x * scale)
    assert torch.equal(shifted, (x - zero) * scale)


def test_quantize_rounds_ties_to_even_and_keeps_the_valid_shape(backend):
    x = torch.tensor([[0.25, 0.75, 1.25, -0.25, -0.75, 1e30, -torch.inf, 0]] * 3)
    launch = launcher(lambda x, s, n: pypto.quantize(narrowed(x, n, 0), s, DT_INT8, -1))
    out = launch([poisoned(x, (2, 7)), torch.full((3, 1), 2.0), extents_of((2, 7))], blank((3, 8), torch.int8))
    assert torch.equal(out, written(torch.tensor([[0, 2, 2, 0, -2, 127, -128]] * 2, dtype=torch.int8), (3, 8)))


def e2m1_codes(values):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    nearest = even_first[(values.abs()[..., None] - magnitudes[even_first]).abs().argmin(-1)]
    return torch.where(values.isnan(), 7, nearest + 8 * values.signbit()).to(torch.uint8)


def e4m3_codes(values):
    return torch.where(values.isnan(), 0x7F, values.to(torch.float8_e4m3fn).view(torch.uint8))


def mx_reference(x, dtype, mode, axis):
    top, encode = (448, e4m3_codes) if dtype is DT_FP8E4M3 else (6, e2m1_codes)
    rows = x.double().transpose(axis, -1)
    groups = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % 64)).unflatten(-1, (-1, 2, 32))
    peaks = groups.abs().amax(-1)
    exponents = (
        (peaks / top).log2().ceil() if mode is ROUND_UP else peaks.log2().floor().clamp(max=128) - int(np.log2(top))
    )
    exponents = exponents.clamp(-127, 127)
    values = (groups / exponents.exp2()[..., None]).clamp(-top, top).flatten(-3)[..., : rows.shape[-1]]
    scales = (exponents + 127).nan_to_num(255).to(torch.uint8)
    return encode(values).transpose(axis, -1), scales.transpose(axis - 1, -2)


def check_mx(x, dtype, mode, axis):
    codes, scales = mx_reference(x, dtype, mode, axis)
    storage = torch.float8_e4m3fn if dtype is DT_FP8E4M3 else torch.float4_e2m1fn_x2
    outputs = like(codes), like(scales)
    launcher(lambda x: pypto.quant_mx(x, dtype, mode, axis))(
        [x], outputs[0].view(storage), outputs[1].view(torch.float8_e8m0fnu)
    )
    codes = codes.flatten()
    if dtype is DT_FP4_E2M1X2:
        codes = written(codes[::2] | codes[1::2] << 4, codes.shape)
    assert torch.equal(outputs[1], scales)
    assert torch.equal(outputs[0].flatten(), codes)


each_format = pytest.mark.parametrize("dtype", [DT_FP8E4M3, DT_FP4_E2M1X2], ids=str)
each_mode = pytest.mark.parametrize("mode", [ROUND_DOWN, ROUND_UP], ids=str)


@each_format
@each_mode
@pytest.mark.parametrize(
    ("shape", "axis", "source"),
    [((80,), -1, torch.float32), ((2, 3, 2, 174), -1, torch.bfloat16), ((2, 128, 10), -2, torch.float16)],
    ids=str,
)
def test_quant_mx(backend, dtype, mode, shape, axis, source):
    check_mx((random(shape) * random(shape, seed=1).mul(2).exp2()).to(source), dtype, mode, axis)


@each_format
@each_mode
def test_quant_mx_at_the_edges(backend, dtype, mode):
    peaks = torch.tensor([0, 15, 448, 6, 1, 1e-38, 1e-42, 3e38, torch.inf, torch.nan])
    peaks = torch.cat([peaks, peaks[:5].nextafter(torch.tensor(1e9)), peaks[1:5].nextafter(torch.tensor(0.0))])
    x = torch.linspace(-0.9, 0.9, 64) * peaks.nan_to_num(1, 1)[:, None]
    x[:, 3], x[:, 4] = -peaks, -0.0
    check_mx(x, dtype, mode, -1)


def test_quant_mx_sees_only_the_valid_part(backend):
    x, launch = random((4, 192)), launcher(lambda x, n: pypto.quant_mx(narrowed(x, n, 0)))
    for valid in (3, 70), (4, 128), (0, 5):
        codes, scales = blank((4, 192), torch.uint8), blank((4, 3, 2), torch.uint8)
        launch(
            [poisoned(x, valid), extents_of(valid)], codes.view(torch.float8_e4m3fn), scales.view(torch.float8_e8m0fnu)
        )
        for actual, expected in zip(
            (codes, scales), mx_reference(x[corner(valid)], DT_FP8E4M3, ROUND_DOWN, -1), strict=True
        ):
            assert torch.equal(actual, written(expected, actual.shape))


@pytest.mark.parametrize(
    ("compute", "text"),
    [
        (lambda: pypto.quantize(declared((4, 8)), declared((4,)), DT_UINT8, -1), "otype"),
        (lambda: pypto.quantize(declared((4, 8)), declared((4,)), DT_INT8, -1, declared((4,))), "otype"),
        (lambda: pypto.quantize(declared((4, 8)), declared((8,)), DT_INT8, -1), r"scale must have shape \[4\]"),
        (lambda: pypto.quantize(declared((2, 4, 8)), declared((4, 8)), DT_INT8, 0), "last two"),
        (lambda: pypto.quantize(declared((8,)), declared((1,)), DT_INT8, -2), "last two"),
        (lambda: pypto.dequantize(declared((4, 8)), declared((4,)), DT_FP32, -1), "not FP32 into"),
        (lambda: pypto.quant_mx(declared((4, 64)), pypto.DT_FP8E5M2), "quant_dtype"),
        (lambda: pypto.quant_mx(declared((4, 64), torch.int32)), "must hold floats"),
    ],
)
def test_mistakes(compute, text):
    assert_refused(compute, VALUE_ERROR, text)
