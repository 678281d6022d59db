"""The kinds of fault that users of tensor compilers report, each with its right value."""

import contextlib
import math

import pytest
import torch

import pypto
from pypto import DT_BF16, DT_FP32, DYNAMIC, STATIC, Tensor
from pypto.error import PyptoRtError

jit = pypto.frontend.jit
Rows = Tensor[[DYNAMIC, STATIC]]

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.triton]


def applied(compute, x, shape=None, dtype=None):
    @jit
    def kernel(x: Tensor, out: Tensor):
        out[:] = compute(x)

    out = torch.zeros(shape or x.shape, dtype=dtype or x.dtype)
    kernel(x, out)
    return out


def test_idle_lanes_and_padding_stay_out_of_reductions():
    @jit
    def kernel(x: Tensor, length: Tensor, out: Tensor):
        part = pypto.view(x, [1, 80], [0, 0], valid_shape=[1, length[0]])
        out[:] = pypto.concat([pypto.amax(part, -1), pypto.prod(part, -1), pypto.sum(pypto.exp(part * 0.0), -1)], 0)

    for length in (1, 7, 16, 17, 63, 79):
        x, out = torch.full((1, 80), math.nan), torch.zeros(3)
        x[0, :length] = -1.0
        kernel(x, torch.tensor([length]), out)
        assert out.tolist() == [-1.0, (-1.0) ** length, length]


@pytest.mark.parametrize("operation", [pypto.amax, pypto.amin])
def test_extremes_keep_a_nan_wherever_it_is(operation):
    x = torch.randn(70, 70).fill_diagonal_(math.nan)
    assert applied(lambda x: pypto.concat([operation(x, 0), operation(x, 1)], 0), x, [140]).isnan().all()


@pytest.mark.parametrize(("shape", "axis"), [((1, 1 << 22), 1), ((1 << 20, 4), 0)])
@pytest.mark.too_slow_for_triton
def test_long_sums_keep_their_precision(shape, axis):
    x = torch.full(shape, 0.1)
    total = applied(lambda x: pypto.sum(x, axis), x, [shape[1 - axis]])
    torch.testing.assert_close(total.double(), x.double().sum(axis), rtol=2e-5, atol=0)


def test_tanh_and_sigmoid_do_not_overflow():
    x = torch.tensor([-math.inf, -1e30, -200.0, 200.0, 1e30, math.inf])
    assert applied(pypto.tanh, x).tolist() == [-1, -1, -1, 1, 1, 1]
    assert applied(pypto.sigmoid, x).tolist() == [0, 0, 0, 1, 1, 1]


def test_bf16_rounds_to_nearest_even():
    x = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20])
    assert applied(lambda x: pypto.cast(x, DT_BF16), x, dtype=torch.bfloat16).tolist() == [1, 1 + 2**-6, 1 + 2**-7]


def test_the_users_multiply_and_add_are_not_contracted():
    x = torch.randn(4, 100)
    assert torch.equal(applied(lambda x: pypto.softmax(x * 1e14, -1), x), (x * 1e14).softmax(-1))


def test_carried_values_do_not_overwrite_each_other():
    @jit
    def fibonacci(out: Tensor):
        a, b = pypto.zeros(40), pypto.ones(40)
        for _ in pypto.loop(10):
            a, b = b, a + b
        out[:] = a

    out = torch.zeros(40)
    fibonacci(out)
    assert out.eq(55).all()


@pytest.mark.parametrize("shift", [-33, -1, 0, 1, 33])
@pytest.mark.too_slow_for_triton
def test_an_input_that_overlaps_the_output_is_read_first(shift):
    @jit
    def double(x: Tensor, out: Tensor):
        out[:] = x * 2.0

    memory = torch.arange(400_100.0)
    x, out = memory[50:400_050], memory[50 + shift : 400_050 + shift]
    double(torch.zeros_like(x), torch.zeros_like(x))  # the variant for separate arguments must not be reused
    expected = x * 2
    double(x, out)
    assert torch.equal(out, expected)


@pytest.mark.too_slow_for_triton
def test_a_dependence_between_iterations_is_kept():
    @jit
    def running_sum(x: Rows, table: Tensor):
        for i in pypto.loop(table.shape[0]):
            x[table[i] + 1 :, :] = x[table[i] : table[i] + 1, :] + x[table[i] + 1 : table[i] + 2, :]

    x = torch.ones(64, 8192)
    running_sum(x, torch.arange(63))
    assert torch.equal(x, torch.ones_like(x).cumsum(0))


def test_offsets_past_32_bits():
    @jit
    def kernel(x: Rows, row: Tensor, out: Tensor):
        x[row[0] :, :] = pypto.full([1, 1024], 7, x.dtype)
        out[:] = x[row[0] : row[0] + 1, :]

    x, out = torch.empty((1 << 22) + 2, 1024, dtype=torch.int8), torch.zeros(1, 1024, dtype=torch.int8)  # never touched
    x[1] = 0
    kernel(x, torch.tensor([len(x) - 1], dtype=torch.int32), out)
    assert (x[-1].eq(7).all(), x[1].eq(0).all(), out.eq(7).all()) == (True, True, True)


@pytest.mark.parametrize("offset", [-(2**63), -(2**62), -(2**31), -9, 8, 2**31, 2**57, 2**62, 2**63 - 4, 2**63 - 1])
def test_wild_offsets_read_zero_and_write_nothing(offset):
    @jit
    def kernel(x: Tensor, at: Tensor, out: Tensor):
        for number, corner in enumerate(([at[0], 0], [0, at[0]])):
            tile = pypto.view(x, [8, 8], corner, valid_shape=[8, 8])
            out[8 * number :, :] = tile + tile @ tile
            pypto.assemble(pypto.zeros(8, 8), corner, x)

    x, out = torch.ones(8, 8), torch.ones(16, 8)
    kernel(x, torch.tensor([offset]), out)
    assert (x.eq(1).all(), out.eq(0).all()) == (True, True)


def test_zero_extents():
    @jit
    def kernel(a: Rows, b: Tensor, out: Tensor):
        tile = pypto.view(a, [8, 8], [0, 0])
        out[:] = pypto.matmul(tile, b, DT_FP32, a_trans=True) + pypto.sum(tile, 0, keepdim=True)

    out = torch.ones(8, 8)
    kernel(torch.ones(0, 8), torch.ones(8, 8), out)
    assert out.eq(0).all()


def test_unaligned_pointers(backend):
    x = torch.frombuffer(bytearray(4 * 64 * 64 + 1), dtype=torch.float32, offset=1).view(64, 64)
    expected = torch.randint(9, (64, 64)).float()
    x.numpy()[:] = expected.numpy()
    with pytest.raises(PyptoRtError, match="multiple of 4") if backend == "triton" else contextlib.nullcontext():
        assert torch.equal(applied(lambda x: x @ x + x, x), expected @ expected + expected)


def test_integer_division_does_not_trap():
    @jit
    def kernel(a: Tensor, b: Tensor, out: Tensor):
        out[0:] = pypto.floor_div(a, b) + pypto.remainder(a, b)
        out[3] = a[1] % b[1]
        out[4] = a[1] // b[1]

    out = torch.ones(5, dtype=torch.int64)
    kernel(torch.tensor([5, -(2**63), 7]), torch.tensor([0, -1, 2]), out)
    assert out.tolist() == [0, -(2**63), 4, 0, -(2**63)]
    with pytest.raises(ZeroDivisionError):
        kernel(torch.tensor([5, 5, 7]), torch.tensor([1, 0, 2]), out)


def test_an_accumulating_store_down_a_column_keeps_the_work_fused_with_it():
    @jit
    def kernel(x: Tensor, total: Tensor[[STATIC, DYNAMIC]], doubled: Tensor):
        pypto.atomic_add(x, [0, 0], total)
        doubled[:] = x * 2.0

    x, total, doubled = torch.randn(40, 1), torch.ones(40, 3), torch.zeros(40, 1)
    kernel(x, total, doubled)
    assert (torch.equal(total[:, :1], x + 1), torch.equal(doubled, x * 2)) == (True, True)


def test_a_narrowing_store_of_one_last_lane_leaves_the_next_element():
    @jit
    def kernel(x: Tensor, sums: Tensor):
        carried = x[0:, 0:]
        for _ in pypto.loop(3):
            carried = pypto.maximum(pypto.clip(carried, -9, 9), x)
            sums[:] = carried - pypto.sum(pypto.clip(carried, -9, 9), -1, keepdim=True)

    x, sums = torch.full((4, 17), -1.0, dtype=torch.bfloat16), torch.zeros(4, 17, dtype=torch.bfloat16)
    kernel(x, sums)
    assert sums.eq(16).all()
