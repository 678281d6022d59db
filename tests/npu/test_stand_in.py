"""`torch_npu`."""

import gc
import importlib
import json
import math

import pytest
import torch
from torch.testing import assert_close

import pypto
from pypto.npu.stand_in import OPERATORS, arguments
from pypto.runtime.torch_tensors import is_nz


def on_npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="npu")


def test_the_nz_tag_follows_the_storage(torch_npu):
    plain = torch.randn(4, 6, device="npu")
    nz = torch_npu.npu_format_cast(plain, torch_npu.Format.FRACTAL_NZ)
    assert torch.equal(nz, plain)
    assert (torch_npu.get_npu_format(nz), torch_npu.get_npu_format(plain)) == (29, 2)
    assert not any(map(is_nz, [nz + 1, nz.cpu(), torch_npu.npu_format_cast(nz, 2)]))
    sharing = [nz.to(nz.device), nz.npu(), nz.detach(), torch.nn.Parameter(nz), nz.data, nz.reshape(-1), nz.T, nz[1]]
    assert all(map(is_nz, sharing))
    last = nz[1:].detach()
    del nz, sharing
    gc.collect()
    assert is_nz(last)


def test_format_mistakes(torch_npu):
    with pytest.raises(ValueError, match="format 3"):
        torch_npu.npu_format_cast(on_npu([1]), 3)
    with pytest.raises(RuntimeError, match="on cpu"):
        torch_npu.npu_format_cast(torch.ones(1), 29)


def test_swiglu(torch_npu):
    result = torch_npu.npu_swiglu(on_npu([[0, 1, 5, 3]], torch.bfloat16))
    assert_close(result, on_npu([[0, 3 / (1 + math.exp(-1))]], torch.bfloat16), rtol=0, atol=0)
    with pytest.raises(ValueError, match="even"):
        torch_npu.npu_swiglu(on_npu([1, 2, 3]))


def test_rms_norm_does_not_overflow_in_fp16(torch_npu):
    result, reciprocal = torch_npu.npu_rms_norm(on_npu([[512, -512]], torch.float16), on_npu([2, 3], torch.float16))
    assert_close(result, on_npu([[2, -3]], torch.float16))
    assert_close(reciprocal, on_npu([[1 / 512]]))


def test_rotary_mul(torch_npu):
    result = torch_npu.npu_rotary_mul(on_npu([[1, 2, 3, 4]]), on_npu([10]), on_npu([1, 1, 1, 1]))
    assert result.tolist() == [[7, 16, 31, 42]]


def test_rms_norm_over_several_axes_and_of_a_sum(torch_npu):
    x, gamma = torch.randn(2, 3, 4).half().npu(), torch.randn(3, 4).npu()
    y, reciprocal, total = torch_npu.npu_add_rms_norm(x, x, gamma, epsilon=0.5)
    assert_close((y, total), (torch.rms_norm(x.float() * 2, (3, 4), gamma, 0.5).half(), x * 2))
    assert (reciprocal.shape, reciprocal.dtype) == ((2, 1, 1), torch.float32)
    with pytest.raises(ValueError, match="shape of the input's last axes"):
        torch_npu.npu_rms_norm(x, gamma[:1])


def test_the_other_rotations(torch_npu):
    x, zero, one = on_npu([[1, 2, 3, 4]]), on_npu([0] * 4), on_npu([1] * 4)
    assert torch_npu.npu_rotary_mul(x, r1=zero, r2=one, rotary_mode="interleave").tolist() == [[-2, 1, -4, 3]]
    assert torch_npu.npu_rotary_mul(x, zero, one, rotate=torch.eye(4).flip(0).npu()).tolist() == [[4, 3, 2, 1]]
    query, key = x.repeat(2, 1)[None], x[None] * 2
    results = torch_npu.npu_apply_rotary_pos_emb(query, key, zero, one, "TND")
    assert results[0] is query and results[1] is key
    assert (query.tolist(), key.tolist()) == ([[[-3, -4, 1, 2]] * 2], [[[-6, -8, 2, 4]]])


def test_gelu(torch_npu):
    x = on_npu([-1, 2])
    for form in "none", "tanh":
        assert torch_npu.npu_gelu(x, approximate=form).equal(torch.nn.functional.gelu(x, approximate=form))


@pytest.mark.parametrize(("axis", "div_mode", "scaled"), [(1, True, 1), (0, True, 0), (1, False, 2), (-2, False, 1)])
def test_the_axis_of_quantize(torch_npu, axis, div_mode, scaled):
    scales = on_npu([1, 0.5] if div_mode else [1, 2])
    codes = torch_npu.npu_quantize(torch.ones(2, 2, 2).npu(), scales, None, torch_npu.uint8, axis, div_mode)
    assert codes.dtype == torch.uint8 and [each.unique().tolist() for each in codes.unbind(scaled)] == [[1], [2]]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"output_dtype": torch.float32}, 10_000 * 0.2998046875),
        ({"output_dtype": torch.float32, "pertoken_scale": [1.0]}, 3000),
        ({"output_dtype": torch.bfloat16}, 3008),
        ({"output_dtype": torch.bfloat16, "x1_dtype": torch.int8}, 2992),
        ({"output_dtype": torch.int32, "bias": [7]}, 10_007),
        ({"output_dtype": torch.float32, "pertoken_scale": [1.0], "bias": [10.0]}, 3010),
        (
            {"output_dtype": torch.float32, "pertoken_scale": [1.0], "bias": [10.0], "x1_dtype": 292, "x2_dtype": 24},
            310.2,
        ),
        ({}, 127),
    ],
)
def test_the_order_and_the_bits_of_quant_matmul(torch_npu, options, wanted):
    x, scale = (
        on_npu([[[100]]], torch.int8),
        on_npu([0.30001 if options.get("output_dtype") == torch.bfloat16 else 0.3]),
    )
    options = {name: torch.tensor(each).npu() if isinstance(each, list) else each for name, each in options.items()}
    x = x - 4 if "x2_dtype" in options else x  # the code 96 is 32 in E4M3
    assert torch_npu.npu_quant_matmul(x, x[0], scale, **options).item() == pytest.approx(wanted, rel=1e-6)


def test_dtypes_as_markers_and_as_torchs_numbers(torch_npu):
    for name, number in arguments.TORCH_NUMBERS.items():
        assert "q" in name or torch.ops.aten.empty([0], dtype=number).dtype == getattr(torch, name)
    x = on_npu([1.5]).requires_grad_()
    assert (
        torch_npu.npu_dtype_cast(x, torch_npu.bfloat16).dtype == torch_npu.npu_dtype_cast(x, 15).dtype == torch.bfloat16
    )
    assert torch.autograd.grad(torch_npu.npu_dtype_cast(x, torch_npu.float16), x)[0].item() == 1
    assert torch_npu.npu_dtype_cast(on_npu([96], torch.uint8), 6, torch_npu.float8_e4m3fn).item() == 32


@pytest.mark.parametrize(
    "call",
    [
        "npu_dtype_cast(x, torch_npu.int4)",
        "npu_rotary_mul(x, x, x, 'quarter')",
        "npu_apply_rotary_pos_emb(x, x, x[:, :2], x[:, :2])",
        "npu_quantize(x, x[0], None, torch.qint32, -1, False)",
        "npu_dynamic_quant(x, quant_mode='pertensor')",
        "npu_dynamic_quant(x, dst_type=torch.quint4x2)",
        "npu_trans_quant_param(x[0], x[0])",
        "npu_quant_matmul(x.int(), x.int(), x[0])",
        "npu_quant_matmul(x.char(), x.char(), x[0], offset=x[0])",
        "npu_quant_matmul(x.char(), x.char(), x[0].long() << 37)",
        "npu_quant_matmul(x.char(), x.char(), x[0], group_sizes=[1, 128, 128])",
        "npu_moe_token_permute(x, x.int(), padded_mode=True)",
        "npu_fast_gelu",
        "npu.get_device_capability",
        "profiler.dynamic_profile",
    ],
)
def test_what_is_not_served_names_the_stand_in(torch_npu, call):
    with pytest.raises((RuntimeError, AttributeError), match="OpenPTO's stand-in"):
        eval(f"torch_npu.{call}", {"torch": torch, "torch_npu": torch_npu, "x": torch.ones(4, 4).npu()})


@pytest.mark.parametrize(
    "statement",
    ["from torch_npu import npu_other", "from torch_npu.optim import NpuFusedAdamW", "torch.ops.npu.npu_other"],
)
def test_so_does_a_missing_import(torch_npu, statement):
    with pytest.raises((ImportError, AttributeError), match="OpenPTO's stand-in"):
        exec(statement)
    assert importlib.util.find_spec("torch_npu.optim") is None


def test_the_operators_are_in_torch_ops_and_work_in_graphs_and_kernels(torch_npu):
    assert all(getattr(torch.ops.npu, name) is getattr(torch_npu, name) for name in OPERATORS)

    def norm(x: pypto.Tensor) -> pypto.Tensor:
        return torch.ops.npu.npu_rms_norm(torch_npu.npu_swiglu(x), x[0, 0, :2])[0]

    def layer(x):
        codes, scales = torch_npu.npu_dynamic_quant(torch_npu.npu_fusion_attention(x, x, x, 2, "BSH")[0][0])
        return torch_npu.npu_quant_matmul(codes, codes.T, scales, output_dtype=torch.float32), norm(x)

    x = torch.randn(1, 3, 4).npu()
    assert_close(torch.compile(layer, backend="npugraph_ex", fullgraph=True)(x), layer(x))
    assert_close(pypto.jit(norm)(x), norm(x))


def test_quantize_rounds_to_even_and_saturates(torch_npu):
    x, scales, zeros = on_npu([[1, 3, 500, -500]]), on_npu([0.5, 0.5, 1, 1]), on_npu([0, 1, 0, 0])
    assert_close(torch_npu.npu_quantize(x, scales, zeros, torch.qint8, -1, False), on_npu([[0, 2, 127, -128]]).char())
    assert torch_npu.npu_quantize(x, scales, None, torch.qint8, -1, True).tolist() == [[2, 6, 127, -128]]


def test_dynamic_quant(torch_npu):
    q, scale = torch_npu.npu_dynamic_quant(on_npu([[254, -5], [0, 0]], torch.float16))
    assert_close((q, scale), (on_npu([[127, -2], [0, 0]], torch.int8), on_npu([2, 0])))
    q, scale = torch_npu.npu_dynamic_quant(on_npu([[127, 1]]), smooth_scales=on_npu([2, 8]), dst_type=None)
    assert (q.tolist(), scale.tolist()) == ([[127, 4]], [2])
    q, scale = torch_npu.npu_dynamic_quant(on_npu([896, -2]), dst_type=torch.float8_e4m3fn)
    assert (q.dtype, q.float().tolist(), scale.item()) == (torch.float8_e4m3fn, [448, -1], 2)
    q, scale = torch_npu.npu_dynamic_quant(on_npu([65536, 2]), dst_type=torch_npu.hifloat8)
    assert (q.tolist(), scale.item()) == ([0x6E, 0x08], 2)


def test_trans_quant_param(torch_npu):
    packed = torch_npu.npu_trans_quant_param(on_npu([[0.3, -1]]))
    assert_close(packed, on_npu([[0x40003E998000, 0x4000BF800000]], torch.int64))
    one = on_npu([[1]], torch.int8)
    unpacked = torch_npu.npu_quant_matmul(one, one.expand(1, 2), packed, output_dtype=torch.float32)
    assert unpacked.tolist() == [[0.2998046875, -1]]


def test_int8_quant_matmul(torch_npu):
    a, b = torch.randint(-128, 128, (3, 2048)), torch.randint(-128, 128, (2048, 5))
    bias, scale, per_token = torch.randint(-99, 99, (5,)), torch.rand(5), torch.rand(3)
    result = torch_npu.npu_quant_matmul(
        a.char().npu(),
        torch_npu.npu_format_cast(b.char().npu(), 29),
        scale.npu(),
        pertoken_scale=per_token.npu(),
        bias=bias.int().npu(),
        output_dtype=torch.bfloat16,
    )
    assert torch.equal(result.cpu(), ((a @ b + bias) * scale * per_token[:, None]).bfloat16())


def test_hif8_quant_matmul(torch_npu):
    a, b, hif8 = on_npu([[0x08, 0x18]], torch.uint8), on_npu([[0x14], [0x88]], torch.uint8), torch_npu.hifloat8
    result = torch_npu.npu_quant_matmul(a, b, on_npu([2]), output_dtype=torch.float16, x1_dtype=hif8, x2_dtype=hif8)
    assert result.tolist() == [[2 * (1 * 3 + 0.5 * -1)]]


def test_block_scaled_quant_matmul(torch_npu):
    e4m3, e8m0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
    a, b = torch.randint(-4, 4, (2, 100)).float(), torch.randint(-4, 4, (100, 3)).float()
    power_a, power_b = torch.randint(-2, 3, (2, 2, 2)), torch.randint(-2, 3, (2, 3, 2))
    expected = sum(
        torch.outer(a[:, k] * 2.0 ** power_a[:, k // 64, k // 32 % 2], b[k] * 2.0 ** power_b[k // 64, :, k // 32 % 2])
        for k in range(100)
    )
    result = torch_npu.npu_quant_matmul(
        a.to(e4m3).npu(),
        b.to(e4m3).npu(),
        (power_b + 127).byte().npu(),
        pertoken_scale=(power_a + 127).byte().view(e8m0).npu(),
        output_dtype=torch.float32,
        x1_dtype=e4m3,
        x2_dtype=e4m3,
        scale_dtype=e8m0,
        pertoken_scale_dtype=e8m0,
        group_sizes=[1, 1, 32],
    )
    assert torch.equal(result.cpu(), expected)


def test_every_hif8_code_round_trips(torch_npu):
    codes = torch.arange(256, device="npu").byte()
    values = torch_npu.npu_dtype_cast(codes, torch.float32, input_dtype=torch_npu.hifloat8)
    known = {0x00: 0, 0x01: 2**-22, 0x07: 2**-16, 0x7E: 2**-15, 0x18: 0.5, 0x08: 1, 0x14: 3, 0x20: 4, 0x40: 16}
    known |= {0x6E: 32768, 0x6F: math.inf, 0x94: -3}
    assert {code: values[code].item() for code in known} == known
    assert values[0x80].isnan()
    assert torch.equal(torch_npu.npu_dtype_cast(values, torch_npu.hifloat8), codes)


def test_hif8_ties_round_away_from_zero(torch_npu):
    cases = {1.0625: 0x09, -1.0625: 0x89, 1.06: 0x08, 2**-23: 0x01, -(2**-24): 0x00, 40959: 0x6E, 40960: 0x6F}
    assert torch_npu.npu_dtype_cast(on_npu(list(cases)), torch_npu.hifloat8).tolist() == list(cases.values())


def test_the_profiler_writes_a_trace(torch_npu, tmp_path):
    profiler = torch_npu.profiler
    with profiler.profile(
        activities=[profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=0, warmup=1, active=1, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path), analyse_flag=True),
        experimental_config=profiler._ExperimentalConfig(
            export_type=[profiler.ExportType.Text],
            profiler_level=profiler.ProfilerLevel.Level1,
            aic_metrics=profiler.AiCMetrics.PipeUtilization,
        ),
    ) as session:
        for _ in range(2):
            on_npu([1]).exp()
            session.step()
    (trace,) = tmp_path.iterdir()
    assert "aten::exp" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
