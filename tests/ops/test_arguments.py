"""Programs pass any parameter by keyword and catch errors by their code, so both are part of the interface."""

import inspect
import math

import pytest
import torch
from ops.checking import run

import pypto
from pypto import DT_BF16, DT_BOOL, DT_FP8E4M3, DT_FP16, DT_FP32, DT_INT8, DT_INT32, DT_INT64, DT_UINT8, Element

SIGNATURES = {
    "a": "abs neg sign signbit relu tanh",
    "x": "tan",
    "self": "cbrt sin cos asin acos atan erf isnan isfinite bitwise_not",
    "input": "exp2 expm1 log1p sinh cosh asinh acosh atanh erfc ceil floor trunc logical_not clone sigmoid pack",
    "input, precision_type=INTRINSIC": "sqrt rsqrt exp log log2 log10",
    "a, precision_type=HIGH_PRECISION": "reciprocal",
    "other, negative_slope=0.01": "lrelu",
    "input, decimals=0": "round",
    "input_tensor, other": "add sub mul",
    "input, other, precision_type=HIGH_PRECISION": "div remainder fmod",
    "base, other, precision_type=HIGH_PRECISION": "pow",
    "input, other": "floor_div maximum minimum copysign expand_exp_dif gcd logical_and bitwise_left_shift "
    "bitwise_right_shift eq ne lt le gt ge greater interleave",
    "self, other": "ceil_div hypot bitwise_and",
    "y, x": "atan2",
    "input1, input2": "bitwise_or",
    "first, second": "bitwise_xor",
    "input, min=None, max=None": "clip",
    "condition, input, other": "where",
    "self, weight": "prelu",
    "input, dtype, mode=CAST_NONE, satmode=OFF": "cast",
    "size, fill_value, dtype, *, valid_shape=None": "full",
    "*size, dtype=None": "zeros ones",
    "*args": "arange",
    "input, dim, keepdim=False": "sum amax amin",
    "self, dim, keepdim=False": "prod",
    "input, dim=-1, keepdim=False": "argmax argmin",
    "input, dim=None, correction=1, keepdim=False": "var",
    "input, dim": "cumsum cumprod softmax unsqueeze",
    "input, gamma=None, epsilon=1e-06": "rms_norm",
    "input, k, dim=None, largest=True, algo=MERGE_SORT": "topk",
    "input, dim=None, descending=False": "argsort",
    "input, index=None": "sort32",
    "input, mergesize": "mrgsort",
    "input, dim0, dim1": "transpose",
    "input_tensor, dims": "permute",
    "input, shape, *, valid_shape=None": "expand_clone",
    "tensors, dim=0": "concat",
    "x, padding, mode=constant, value=0": "pad",
    "x, mode=constant, value=0": "fillpad",
    "input, diagonal=0": "triu tril",
    "input, num_classes": "one_hot",
    "self, pattern_mode": "gathermask",
    "input, other=None": "deinterleave",
    "input, dtype": "unpack",
    "input, dim, index": "gather index_select",
    "input, dim, index, src, *, reduce=None": "scatter scatter_",
    "input, dim, index, source, *, alpha=1": "index_add index_add_ index_add_ub index_add__ub",
    "input, indices, values, accumulate=False": "index_put_",
    "input, dim, index, src": "scatter_update",
    "y, x, alpha=1.0": "axpy_",
}


@pytest.mark.parametrize(("expected", "names"), SIGNATURES.items(), ids=SIGNATURES.values())
def test_parameter_names_and_defaults(expected, names):
    def plain(parameter):
        default = getattr(parameter.default, "name", parameter.default)
        return parameter.replace(annotation=parameter.empty, default=default)

    for name in names.split():
        parameters = inspect.signature(getattr(pypto, name)).parameters.values()
        assert str(inspect.Signature(map(plain, parameters))).replace("'", "") == f"({expected})"


def maker(dtype):
    return lambda *shape: pypto.zeros(shape or (4, 8), dtype=dtype)


f32, f16, i8, i32, i64, u8, truth = map(maker, [DT_FP32, DT_FP16, DT_INT8, DT_INT32, DT_INT64, DT_UINT8, DT_BOOL])

TYPE_ERRORS = [
    ("must be a pypto.Tensor", lambda: pypto.exp(1.0)),
    ("must be a pypto.Tensor", lambda: pypto.add(1.0, f32())),
    ("must be a pypto.Tensor", lambda: pypto.hypot(f32(), 1.0)),
    ("at least one operand", lambda: pypto.maximum(1, 2)),
    ("an int, a float or a pypto.Element", lambda: f32() + "1"),
    ("must be a pair", lambda: pypto.assemble([f32(), f32()], f32())),
    ("known while compiling", lambda: pypto.arange(i32(4)[0])),
    ("nothing is promoted", lambda: pypto.add(f32(), f16())),
    ("nothing is promoted", lambda: pypto.lt(f32(), i32())),
    ("nothing is promoted", lambda: pypto.pow(i32(), i8())),
    ("nothing is promoted", lambda: pypto.concat([f32(), f16()])),
    ("nothing is promoted", lambda: pypto.scatter(f32(), 0, i32(), f16())),
    ("nothing is promoted", lambda: pypto.index_add_(f32(), 0, i32(4), f16())),
    ("nothing is promoted", lambda: pypto.axpy_(f16(), f32())),
    ("a float type, not INT32", lambda: pypto.sqrt(i32())),
    ("a float type, not INT32", lambda: pypto.cumprod(i32(), 0)),
    ("an integer type, not FP32", lambda: pypto.bitwise_and(f32(), 1)),
    ("an integer type, not FP32", lambda: pypto.gather(f32(), 0, f32())),
    ("integer type, not BOOL", lambda: pypto.add(truth(), truth())),
    ("integer type, not FP8E4M3", lambda: pypto.abs(pypto.cast(f32(), DT_FP8E4M3))),
    *(
        ("is a float", lambda name=name: getattr(pypto, name)(i32(), 2.0))
        for name in ["add", "sub", "mul", "div", "fmod", "remainder", "floor_div", "ceil_div"]
    ),
    *(("is a float", lambda f=f: f(i32(), 2.0)) for f in [pypto.bitwise_and, pypto.bitwise_or, pypto.bitwise_xor]),
    ("PrecisionType", lambda: pypto.div(f32(), f32(), "floor")),
    ("PrecisionType", lambda: pypto.log(f32(), 2)),
    ("CastMode", lambda: pypto.cast(f32(), DT_FP16, 1)),
    ("SaturationMode", lambda: pypto.cast(f32(), DT_FP16, satmode=True)),
    ("pypto DataType", lambda: pypto.cast(f32(), "float16")),
    ("known format", lambda: pypto.cast(f32(), pypto.DT_HF4)),
    ("the type BOOL", lambda: pypto.where(u8(), f32(), f32())),
    ("FP32 and FP16", lambda: pypto.where(truth(), f32(), Element(DT_FP16, 1))),
    ("Element of BF16", lambda: pypto.full([4], Element(DT_BF16, 1), DT_FP32)),
    ("list or tuple", lambda: pypto.full(4, 1, DT_FP32)),
    ("list or tuple", lambda: pypto.concat(f32())),
    ("dim must be an int", lambda: pypto.sum(f32(), [0, 1])),
    ("dim must be an int", lambda: pypto.amax(f32(), None)),
    ("num_classes must be an int", lambda: pypto.one_hot(i32(), 4.0)),
    ("the type FP32", lambda: pypto.sort32(f16())),
    ("the type UINT8", lambda: pypto.unpack(i8(4), DT_INT32)),
    ("INT32 or INT64", lambda: pypto.scatter_(f32(), 0, i8(), 1.0)),
    ("tuple of tensors", lambda: pypto.index_put_(f32(), i32(4), f32())),
    ("no result dtype for BOOL", lambda: i32(4, 4).bool() @ i32(4, 4).bool()),
]

VALUE_ERRORS = [
    ("do not broadcast", lambda: f32(4, 8) + f32(4)),
    ("does not broadcast to", lambda: pypto.clip(f32(1, 8), f32(4, 8))),
    ("does not broadcast to", lambda: pypto.axpy_(f32(8), f32(1, 8))),
    *(("negative_slope", lambda x=x: pypto.lrelu(f32(), x)) for x in [-0.1, math.nan, math.inf]),
    *(("must be finite", lambda x=x: pypto.fmod(f32(), x)) for x in [math.nan, -math.inf]),
    ("INT8 cannot hold 200", lambda: pypto.gcd(i8(), 200)),
    ("unsigned", lambda: pypto.where(truth(), u8(), -1)),
    ("unsigned", lambda: pypto.where(truth(), Element(DT_UINT8, -1), u8())),
    ("unsigned", lambda: pypto.full([4], -1, DT_UINT8)),
    ("weight must have shape", lambda: pypto.prelu(f32(4, 8), f32(4))),
    ("rows and columns", lambda: pypto.triu(f32(8))),
    ("positive extents", lambda: pypto.zeros(4, 0)),
    ("not 0 arguments", lambda: pypto.arange()),
    ("not 4 arguments", lambda: pypto.arange(0, 1, 1, 1)),
    *(("does not lead", lambda a=a: pypto.arange(*a)) for a in [(0,), (0, 5, -1), (0, 1e-7, 1e-9)]),
    *(("must fit INT32", lambda x=x: pypto.arange(x)) for x in [2**31, math.inf]),
    ("between -2 and 1", lambda: pypto.sum(f32(), 2)),
    ("between -2 and 1", lambda: pypto.transpose(f32(), 0, -3)),
    ("at most once", lambda: pypto.var(f32(), [1, -1])),
    ("gamma must have shape", lambda: pypto.rms_norm(f32(4, 8), f32(4))),
    *(("k must be between", lambda k=k: pypto.topk(f32(4, 8), k)) for k in [0, 9]),
    ("mergesize", lambda: pypto.mrgsort(f32(), 0)),
    ("axes once", lambda: pypto.permute(f32(), [0, 0])),
    *(("cannot expand", lambda s=s: pypto.expand_clone(f32(1, 8), s)) for s in [[2, 4, 8], [4, 16]]),
    ("positive extents", lambda: pypto.expand_clone(f32(1, 8), [4, -1])),
    ("at least one", lambda: pypto.concat([])),
    ("may differ only", lambda: pypto.concat([f32(4, 8), f32(4, 7)])),
    ("may differ only", lambda: pypto.concat([f32(4, 8), f32(4)], 1)),
    *(("pairs of widths", lambda p=p: pypto.pad(f32(8), p)) for p in [(1,), (0, -1), (0, 1, 0, 1)]),
    ("'constant'", lambda: pypto.pad(f32(), (0, 1), "reflect")),
    ("must be an int", lambda: pypto.pad(i32(), (0, 1), value=1.0)),
    ("must be an int", lambda: pypto.fillpad(i32(), value=0.5)),
    ("pattern_mode", lambda: pypto.gathermask(f32(), 8)),
    ("multiple of 4", lambda: pypto.gathermask(f32(6), 3)),
    ("even last extent", lambda: pypto.interleave(f32(3), f32(3))),
    ("one shape", lambda: pypto.deinterleave(f32(4), f32(6))),
    ("no whole number", lambda: pypto.unpack(u8(6), DT_INT32)),
    ("one axis", lambda: pypto.unpack(u8(4, 4), DT_INT32)),
    ("must fit in the input", lambda: pypto.gather(f32(4, 8), 0, i32(4, 9))),
    ("must fit in the input", lambda: pypto.gather(f32(4, 8), 0, i32(4))),
    ("must fit in src", lambda: pypto.scatter(f32(), 0, i64(4, 8), f32(3, 8))),
    ("reduce must be", lambda: pypto.scatter(f32(), 0, i32(), 1.0, reduce="max")),
    ("source must have shape", lambda: pypto.index_add_(f32(4, 8), 0, i32(3), f32(4, 8))),
    ("must have 1 axes", lambda: pypto.index_add_(f32(), 0, i32(), f32())),
    ("range of INT8", lambda: pypto.index_add_(i8(), 0, i32(4), i8(), alpha=128)),
    *(("range of FP16", lambda x=x: pypto.index_add_ub(f16(), 0, i32(4), f16(), alpha=x)) for x in [1e5, math.nan]),
    ("of one length", lambda: pypto.index_put_(f32(), (i32(3), i32(2)), f32(3))),
    ("values must have shape", lambda: pypto.index_put_(f32(4, 8), (i32(3),), f32(3, 1))),
    ("needs dim=-2", lambda: pypto.scatter_update(f32(4, 8), 0, i32(2, 2), f32(4, 8))),
    ("2 or 4 axes", lambda: pypto.scatter_update(f32(2, 4, 8), -2, i32(2, 2), f32(4, 8))),
    ("src must have shape", lambda: pypto.scatter_update(f32(4, 8), -2, i32(2, 2), f32(3, 8))),
    ("axis 0 .* is dynamic", lambda: pypto.exp(pypto.tensor([i32(4)[0], 8]))),
]

RUNTIME_ERRORS = [("num_classes must be positive", lambda n=n: pypto.one_hot(i32(), n)) for n in [0, -1]]

ERRORS = {"F00001, TypeError": TYPE_ERRORS, "F00002, ValueError": VALUE_ERRORS, "F00003, RuntimeError": RUNTIME_ERRORS}


@pytest.mark.parametrize(
    ("kind", "text", "mistake"),
    [(kind, *row) for kind, rows in ERRORS.items() for row in rows],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_errors(kind, text, mistake):
    with pytest.raises(pypto.error.PyptoError, match=f"^ErrCode: {kind}: .*{text}"):
        run(lambda _: mistake(), torch.zeros(1))
