"""`torch_npu`."""

import gc
import importlib
import json
import math

import pytest
import torch
from torch.testing import assert_close

from pypto.runtime.torch_tensors import is_nz


@pytest.fixture
def torch_npu(npu):
    torch.manual_seed(0)
    return importlib.import_module("torch_npu")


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


def test_quantize_rounds_to_even_and_saturates(torch_npu):
    x, scales, zeros = on_npu([[1, 3, 500, -500]]), on_npu([0.5, 0.5, 1, 1]), on_npu([0, 1, 0, 0])
    assert_close(torch_npu.npu_quantize(x, scales, zeros, torch.qint8, -1, False), on_npu([[0, 2, 127, -128]]).char())
    assert torch_npu.npu_quantize(x, scales, None, torch.qint8, -1, True).tolist() == [[2, 6, 127, -128]]


def test_dynamic_quant(torch_npu):
    q, scale = torch_npu.npu_dynamic_quant(on_npu([[254, -5], [0, 0]], torch.float16))
    assert_close((q, scale), (on_npu([[127, -2], [0, 0]], torch.int8), on_npu([2, 0])))
    q, scale = torch_npu.npu_dynamic_quant(on_npu([896, -2]), dst_type=torch.float8_e4m3fn)
    assert (q.dtype, q.float().tolist(), scale.item()) == (torch.float8_e4m3fn, [448, -1], 2)
    q, scale = torch_npu.npu_dynamic_quant(on_npu([65536, 2]), dst_type=torch_npu.hifloat8)
    assert (q.tolist(), scale.item()) == ([0x6E, 0x08], 2)


def test_trans_quant_param(torch_npu):
    packed = torch_npu.npu_trans_quant_param(on_npu([[0.3, -1]]))
    assert_close(packed, on_npu([[0x3E998000, 0xBF800000]], torch.int64))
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
