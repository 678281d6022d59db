import random

import pytest
import torch

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC, Tensor
from pypto.error import FeError
from pypto.ir.views import View, interleave, overlaps_itself
from pypto.runtime.kernel import CompileClock

LAYOUTS = {
    "transposed": lambda shape: torch.zeros(shape[::-1]).permute(*range(len(shape))[::-1]),
    "last two swapped": lambda shape: torch.zeros(*shape[:-2], shape[-1], shape[-2]).mT,
    "chunk": lambda shape: torch.zeros(*shape[:-1], 3 * shape[-1]).chunk(3, -1)[1],
    "prefix": lambda shape: torch.zeros(shape[0], shape[1] + 5, *shape[2:])[:, : shape[1]],
    "step": lambda shape: torch.zeros(*shape[:-1], 2 * shape[-1])[..., ::2],
}


def laid_out(values, layout):
    return LAYOUTS[layout](values.shape).copy_(values)


def whole_numbers(*shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


@pypto.jit
def mixed(a: Tensor, b: Tensor, product: Tensor, merged: Tensor, copy: Tensor):
    product[:] = pypto.matmul(a, b, DT_FP32) + pypto.sum(a, -1, keepdim=True)
    rows = pypto.reshape(a, [a.shape[0] * a.shape[1], a.shape[2]], inplace=True)
    merged[:] = pypto.reshape(rows[3:9] * 2.0, [2, 3, a.shape[2]])
    copy[:] = b


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_and_outputs(layout):
    a, b = whole_numbers(2, 17, 20), whole_numbers(2, 20, 33)
    expected = [a @ b + a.sum(-1, keepdim=True), a.view(34, 20)[3:9].view(2, 3, 20) * 2, b]
    for _ in range(2):
        outputs = [LAYOUTS[layout](each.shape) for each in expected]
        mixed(laid_out(a, layout), laid_out(b, layout), *outputs)
        torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
        assert all(x._base.count_nonzero() == x.count_nonzero() for x in outputs)


@pypto.jit
def double(x: Tensor([DYNAMIC, 80]), out: Tensor([DYNAMIC, 80])):
    for i in pypto.loop(0, x.shape[0], 4):
        out[i:] = x[i : i + 4] * 2.0


def test_a_new_stride_compiles_nothing():
    spent = set()
    for rows, pitch in [(3, 81), (9, 96), (2, 200), (5, 0)]:
        x, out = whole_numbers(2000).as_strided((rows, 80), (pitch, 1)), torch.zeros(rows, pitch + 90)[:, 7:87]
        double(x, out)
        assert torch.equal(out, x * 2)
        spent.add(CompileClock.seconds)
    assert len(spent) == 1


def test_an_output_that_overlaps_itself_is_refused_on_warm_calls_too():
    double(torch.ones(3, 80), torch.zeros(3, 90)[:, :80])
    for pitch in (0, 79):
        with pytest.raises(FeError, match="`out` is written, and some of its elements share memory"):
            double(torch.ones(3, 80), torch.zeros(400).as_strided((3, 80), (pitch, 1)))


def test_arguments_in_one_buffer():
    for start in (80, 0, 40, 100, 160, 80, 1):  # apart, the same, and overlapping by columns or by rows
        memory = whole_numbers(13 * 160)
        expected = memory.clone()
        x, out, want_x, want = (m.as_strided((12, 80), (160, 1), at) for m in (memory, expected) for at in (0, start))
        for i in range(0, 12, 4):
            want[i : i + 4] = want_x[i : i + 4] * 2
        double(x, out)
        assert torch.equal(memory, expected)


def test_overlap_tests_agree_with_enumeration():
    rng, found = random.Random(0), 0

    def places(view, start):
        return (torch.arange(500).as_strided(view.shape, view.strides, start)).flatten().tolist()

    for _ in range(2000):
        a, b = (View((*rng.choices(range(1, 5), k=2),), (rng.choice([0, 3, 8]), rng.randint(0, 3)), 1) for _ in "ab")
        assert overlaps_itself(a.shape, a.strides) == (len(set(places(a, 0))) < len(places(a, 0)))
        if interleave(distance := rng.randint(-9, 9), a, b):
            found += 1
            assert set(places(a, 10)).isdisjoint(places(b, 10 + distance))
    assert found > 100


def test_four_bit_elements_need_dense_rows():
    @pypto.jit
    def unpack(codes: Tensor([4, 8], pypto.DT_INT4), out: Tensor):
        out[:] = pypto.cast(codes, DT_INT32)

    codes = torch.arange(0, 256, 4, dtype=torch.uint8).view(4, 16)[:, 3:7]
    out = torch.empty(4, 8, dtype=torch.int32)
    unpack(codes, out)
    assert torch.equal(out, (torch.stack([codes & 15, codes >> 4], -1).flatten(1).int() + 8) % 16 - 8)
    with pytest.raises(FeError, match="rows must be dense"):
        unpack(codes.t(), out)


def test_the_tools_take_them(capsys):
    @pypto.jit
    def show(x: Tensor, out: Tensor):
        pypto.debug_print(x)
        out[:] = x + 1.0

    x, out = torch.arange(6.0).view(3, 2).t(), torch.zeros(2, 6)[:, ::2]
    assert show.check(x, out) == [] and not out.any()
    assert "`x` that is not contiguous" in str(show.check(x, out, target="DAV_3510"))
    assert "x_stride" in show.explain(x, out, show="ir")
    capsys.readouterr()
    show(x, out)
    assert capsys.readouterr().out.startswith(str(x.numpy()))


def test_npu_tensors_must_be_contiguous():
    import torch_npu  # noqa: F401

    with pytest.raises(FeError, match="not contiguous"):
        double(torch.ones(3, 90, device="npu")[:, :80], torch.ones(3, 80, device="npu"))


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :, :1].expand(-1, -1, 9), lambda x: x[::2], lambda x: x[:, :1].expand(-1, 3, -1)],
    ids=["one element along a row", "short rows that follow on", "one row repeated"],
)
def test_strides_that_are_known_while_compiling(view, backend):
    @pypto.jit
    def doubled(x: pypto.Tensor) -> pypto.Tensor:
        return x * 2.0

    x = view(torch.arange(120.0).view(6, 5, 4))
    assert torch.equal(doubled(x), x * 2)
