"""The zeros that fill an NZ matrix up to whole blocks, and products of FP4."""

import pytest
import torch

import pypto
from pypto import DT_FP16, DT_FP32, DT_INT32, Tensor
from pypto.error import FeError
from tests.language.support import blank, run, same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NZ = Tensor(format=pypto.TileOpFormat.TILEOP_NZ)


def small(*shape, dtype=torch.int8):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def whole(a, b, out, multiply):
    out[:] = multiply(a, b)


def assembled(a, b, out, multiply):
    out[0:, 0:] = multiply(a[:, :], b)


def in_views(a, b, out, multiply):
    for row in pypto.loop(0, a.shape[0], 128):
        out[row:, :] = multiply(a[row : row + 128, :], b)


@pytest.mark.parametrize("style", [whole, assembled, in_views])
def test_the_margins_row_gets_the_scaled_bias(backend, style):
    @pypto.jit
    def k(a: NZ, b: Tensor, bias: Tensor, out: Tensor):
        params = {"bias_tensor": bias, "scale": 0.5}
        style(a, b, out, lambda x, y: pypto.matmul(x, y, DT_FP16, extend_params=params))

    a, b, bias = small(255, 40), small(40, 8), small(1, 8, dtype=torch.int32)
    expected = (torch.cat([a, a[:1] * 0]).int() @ b.int() + bias) * 0.5
    for rows in (256, 255):
        arguments = a, b, bias, blank(rows, 8, dtype=torch.float16)
        same(run(k, *arguments), expected[:rows])
        assert k.check(*arguments) == [] or rows == 255


def test_other_operands_may_count_the_margin(backend):
    @pypto.jit
    def k(a: Tensor, b: NZ, bias: Tensor, out: Tensor):
        out[:] = pypto.matmul(a, b, DT_FP32, extend_params={"bias_tensor": bias}) * 2.0

    a, b, bias = (small(*shape, dtype=torch.float16) for shape in [(3, 32), (20, 40), (1, 48)])
    expected = (a.float() @ torch.nn.functional.pad(b, (0, 8, 0, 12)).float() + bias) * 2
    same(run(k, a, b, bias, blank(3, 48)), expected)


def test_a_product_keeps_the_shape_of_its_operands(backend):
    @pypto.jit
    def k(a: Tensor, b: NZ, out: Tensor):
        out[:] = pypto.softmax(pypto.matmul(a, b, DT_FP32), -1)

    a, b = small(3, 20, dtype=torch.float32), small(20, 5, dtype=torch.float32)
    torch.testing.assert_close(run(k, a, b, blank(3, 5)), (a @ b).softmax(-1))


@pytest.mark.parametrize(
    ("dtype", "values"), [(pypto.DT_FP4_E2M1, [0.5, 3.0, -6.0, 1.0]), (pypto.DT_FP4_E1M2, [0.25, 1.25, -1.75, 0.5])]
)
def test_fp4_products_and_int32_only_if_nothing_runs(backend, dtype, values):
    def product(a: Tensor([], dtype), out: Tensor):
        out[:] = pypto.matmul(a, a, out.dtype, b_trans=True)

    codes, words = torch.tensor([[0x51, 0x2F]], dtype=torch.uint8), blank(1, 1, dtype=torch.int32)
    same(run(pypto.jit(product), codes, blank(1, 1)), [[sum(each * each for each in values)]])
    same(run(pypto.jit(product, host_options={"compile_stage": pypto.CompStage.TENSOR_GRAPH}), codes, words), [[-1]])
    with pytest.raises(FeError, match=f"out_dtype is {DT_INT32.label}"):
        pypto.jit(product)(codes, words)
