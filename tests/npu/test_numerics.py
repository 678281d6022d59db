"""Where the device's results differ from the CPU's."""

import pytest
import torch

import pypto.npu
from pypto.npu import numerics

pytestmark = pytest.mark.usefixtures("npu")


@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_sorted_with_ties_in_index_order(largest):
    data = [i * 7 % 3 for i in range(200)]
    values, indices = torch.tensor(data, device="npu").topk(90, largest=largest, sorted=False)
    expected = sorted(range(200), key=data.__getitem__, reverse=largest)[:90]
    assert (indices.tolist(), values.tolist()) == (expected, [data[i] for i in expected])


def test_integer_rand():
    x = torch.rand(3, dtype=torch.int32, device="npu")
    assert (x.dtype, x.tolist()) == (torch.int32, [0, 0, 0])


def test_fp16_rand_has_ten_bits():
    steps = torch.rand(50_000, dtype=torch.float16, device="npu").float() * 1024
    assert set(steps.tolist()) == set(range(1024))


@pytest.fixture
def products(monkeypatch):
    """The shapes given to a matmul hook that is exact."""
    seen = []

    def matmul(a, b):
        assert a.is_cpu and b.is_cpu and a.is_contiguous() and b.is_contiguous()
        seen.append((a.shape, b.shape))
        return (a.double() @ b.double()).to(torch.int32 if a.dtype == torch.int8 else torch.float32)

    monkeypatch.setattr(numerics, "_matmul", None)  # to have the present one restored
    pypto.npu.install(matmul=matmul)
    return seen


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_narrow_products_use_the_hook(products, dtype, batch):
    a, b = torch.randint(-9, 9, (*batch, 3, 4)).to(dtype), torch.randint(-9, 9, (*batch, 5, 4)).to(dtype)
    assert torch.equal((a.npu() @ b.npu().mT).cpu(), a @ b.mT)
    assert products == [((*batch, 3, 4), (*batch, 4, 5))]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("shape", [(1, 300), (2, 9, 300)])
def test_a_transposed_operand_gives_the_same_bits(dtype, shape):
    a, b = ((torch.randn(size) * 3).to(dtype).npu() for size in (shape, (*shape[:-2], 40, 300)))
    assert torch.equal(a @ b.mT, a @ b.mT.contiguous())


def test_linear_rounds_once(products):
    x, weight, bias = (torch.tensor(v, dtype=torch.bfloat16).npu() for v in ([[256, 1]], [[1, 1]], [1]))
    assert torch.nn.functional.linear(x, weight, bias).item() == 258
    assert len(products) == 1


def test_other_products_do_not(products):
    x = torch.ones(2, 2, device="npu")
    assert (x @ x).sum() == 8
    assert (x.half()[:, :0] @ x.half()[:0]).sum() == 0
    with pytest.raises(RuntimeError, match="dtype"):
        x.half() @ x.bfloat16()
    assert products == []
