import pytest
import torch
import torch.nn.functional as F
from ops.launching import (
    RUNTIME_ERROR,
    TYPE_ERROR,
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
from pypto.runtime.dtypes import dtype_from

RELU = pypto.pypto_impl.ConvReLuType.RELU


def reference(image, weight, strides, paddings, dilations, groups=1, bias=None):
    innermost_first = [margin for axis in reversed(range(len(strides))) for margin in paddings[2 * axis : 2 * axis + 2]]
    convolve = [F.conv1d, F.conv2d, F.conv3d][len(strides) - 1]
    return convolve(F.pad(image.double(), innermost_first), weight.double(), bias, strides, 0, dilations, groups)


@pytest.mark.parametrize(
    ("image", "weight", "strides", "paddings", "dilations", "groups", "dtype"),
    [
        ((2, 5, 37), (7, 5, 3), [2], [1, 2], [3], 1, torch.float16),
        ((1, 3, 13, 17), (9, 3, 3, 2), [1, 2], [1, 0, 0, 2], [2, 1], 1, torch.float32),
        ((2, 6, 9, 11), (4, 3, 3, 3), [1, 1], [1, 1, 1, 1], [1, 1], 2, torch.bfloat16),
        ((2, 4, 8, 8), (4, 1, 5, 5), [3, 3], [2, 2, 2, 2], [1, 1], 4, torch.float64),
        ((2, 3, 7, 70), (3, 1, 3, 3), [1, 1], [1, 1, 1, 1], [1, 1], 3, torch.float32),
        ((1, 2, 9, 75), (4, 1, 3, 3), [2, 2], [1, 1, 1, 1], [1, 1], 2, torch.bfloat16),
        ((2, 4, 90), (4, 1, 4), [1], [21, 0], [7], 4, torch.float32),
        ((1, 4, 6, 7), (12, 2, 3, 3), [1, 1], [1, 1, 1, 1], [1, 1], 2, torch.bfloat16),
        ((1, 2, 3, 4, 5), (5, 2, 2, 2, 2), [1, 2, 1], [1, 0, 0, 1, 0, 1], [2, 1, 1], 1, torch.float64),
        ((1, 16, 1, 1), (1, 16, 1, 1), [1, 1], [0, 0, 0, 0], [1, 1], 1, torch.float32),
        ((2, 3, 5, 6, 7), (4, 3, 2, 3, 2), [1, 2, 3], [1, 0, 2, 1, 0, 1], [2, 1, 2], 1, torch.float32),
    ],
    ids=str,
)
def test_agrees_with_torch(backend, image, weight, strides, paddings, dilations, groups, dtype):
    image, weight = random(image, dtype), random(weight, dtype, 1)
    expected = reference(image, weight, strides, paddings, dilations, groups).to(dtype)
    launch = launcher(lambda x, w: pypto.conv(x, w, dtype_from(dtype), strides, paddings, dilations, groups=groups))
    torch.testing.assert_close(launch([image, weight], like(expected)), expected)


@pytest.mark.parametrize(("dtype", "bias_dtype"), [(torch.float16, torch.float16), (torch.bfloat16, torch.float32)])
def test_relu_follows_the_bias(backend, dtype, bias_dtype):
    image, weight, bias = random((2, 4, 6, 6), dtype), random((6, 2, 3, 3), dtype, 1), random((6,), bias_dtype, 2)
    geometry = [1, 1], [1, 1, 1, 1], [1, 1]

    def compute(x, w, b):
        return pypto.conv(x, w, x.dtype, *geometry, groups=2, extend_params={"bias_tensor": b, "relu_type": RELU})

    expected = reference(image, weight, *geometry, 2, bias.double()).relu().to(dtype)
    torch.testing.assert_close(launcher(compute)([image, weight, bias], like(expected)), expected)


def test_valid_shapes(backend):
    image, weight, geometry = random((2, 3, 12, 9)), random((5, 3, 3, 3), seed=1), ([2, 1], [0, 0, 1, 1], [1, 1])
    launch = launcher(lambda x, w, n: pypto.conv(narrowed(x, n, 0), narrowed(w, n, 1), pypto.DT_FP32, *geometry))
    for batch, height, width, channels in (2, 12, 9, 5), (1, 8, 5, 3), (2, 3, 1, 1), (2, 2, 9, 5), (0, 12, 9, 5):
        valid = (batch, 3, height, width), (channels, 3, 3, 3)
        out = launch([poisoned(image, valid[0]), poisoned(weight, valid[1]), extents_of(*valid)], blank((2, 5, 5, 9)))
        expected = blank(out.shape)
        if height >= 3:
            expected = written(reference(image[corner(valid[0])], weight[:channels], *geometry).float(), out.shape)
        torch.testing.assert_close(out, expected)


def convolve(weight=(4, 2, 3), out=pypto.DT_FP32, strides=None, paddings=None, **keywords):
    return pypto.conv(declared((1, 2, 8)), declared(weight), out, strides or [1], paddings or [0, 0], [1], **keywords)


@pytest.mark.parametrize(
    ("compute", "code", "text"),
    [
        (lambda: convolve(strides=(1,)), TYPE_ERROR, "strides must be a list"),
        (lambda: convolve(strides=[0]), VALUE_ERROR, "at least 1"),
        (lambda: convolve(paddings=[1]), VALUE_ERROR, "2 entries"),
        (lambda: convolve(out=pypto.DT_FP16), VALUE_ERROR, "one float dtype"),
        (lambda: convolve(weight=(4, 2, 9)), VALUE_ERROR, "does not fit"),
        (lambda: convolve(weight=(4, 2, 3, 3)), RUNTIME_ERROR, "3, 4 or 5 axes"),
        (lambda: convolve(groups=2), RUNTIME_ERROR, "groups=2"),
        (lambda: convolve(transposed=True), RUNTIME_ERROR, "transposed"),
        (lambda: convolve(extend_params={"bias_tensor": declared((1, 4))}), RUNTIME_ERROR, r"shape \[4\]"),
    ],
)
def test_mistakes(compute, code, text):
    assert_refused(compute, code, text)
