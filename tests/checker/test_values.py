"""Undefined and non-finite values: blamed where they arose if they reach an output, and not if they are masked."""

import math

import pytest
import torch
from checker.blaming import blamed, check

import pypto
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT32, DT_UINT8


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_padding_exposed_by_the_order_of_operands():
    def faulty(x, out):
        for i in pypto.loop(0, 20, 8):
            out[i:] = pypto.ones(8) + x[i : i + 8]  # <-

    def masked(x, out):
        for i in pypto.loop(0, 20, 8):
            out[i:] = x[i : i + 8] + pypto.ones(8)

    tensors = torch.rand(20), torch.zeros(24)
    assert "reaches `out` at [20]" in blamed(check(faulty, *tensors), "padding", (16,)).message
    assert check(masked, *tensors) == []


def test_padding_survives_a_zero_factor_but_not_where():
    def faulty(x, out):
        whole = pypto.reshape(x[0:8], [1, 8])  # <-
        out[:] = pypto.sum(whole * pypto.tril(pypto.ones(1, 8), 4), -1)

    def masked(x, out):
        whole = pypto.reshape(x[0:8], [1, 8])
        out[:] = pypto.sum(pypto.where(pypto.arange(8) < 5, whole, 0.0), -1)

    def masked_by_logic(x, out):
        keep = pypto.logical_and(pypto.arange(8) < 5, x[0:8] > 0.5)
        out[:] = pypto.sum(pypto.where(keep, 1.0, 0.0), -1)

    tensors = torch.rand(5), torch.zeros(1)
    blamed(check(faulty, *tensors), "padding")
    assert check(masked, *tensors) == check(masked_by_logic, *tensors) == []


def test_the_padding_of_a_carried_tensor():
    def faulty(x, out):
        last = pypto.zeros(8)
        for i in pypto.loop(2):
            last[:] = x[i * 8 : i * 8 + 8]
        out[:] = pypto.view(last, [8], [0], valid_shape=[8])  # <-

    blamed(check(faulty, torch.rand(12), torch.zeros(8)), "padding")
    assert check(faulty, torch.rand(16), torch.zeros(8)) == []


@pytest.mark.parametrize(
    "compute",
    [lambda t: pypto.cumsum(t, 1), lambda t: pypto.argsort(t), lambda t: pypto.softmax(t, 1)],
    ids=["scan", "sort", "softmax"],
)
@pytest.mark.parametrize("shape", [(3, 4), (4, 3)])
def test_rows_are_kept_apart(compute, shape):
    def kernel(x, out):
        whole = pypto.concat([x[0:4, 0:4]])  # <-
        out[:] = pypto.cast(compute(whole)[0:3, :], DT_FP32)

    findings = check(kernel, torch.rand(shape), torch.zeros(3, 4))
    assert findings == [] if shape == (3, 4) else blamed(findings, "padding")


def test_unwritten_rows_in_a_product():
    def kernel(x, w, out):
        scratch = pypto.tensor([8, 4], DT_FP32, "scratch")
        scratch[0:, :] = x
        product = pypto.matmul(scratch, w, DT_FP32)  # <-
        out[:] = product[0 : out.shape[0], :]

    x, w = torch.rand(5, 4), torch.rand(4, 4)
    assert "`scratch`" in blamed(check(kernel, x, w, torch.zeros(6, 4)), "unwritten").message
    assert check(kernel, x, w, torch.zeros(5, 4)) == []


def test_a_product_sums_over_the_valid_depth_only():
    def kernel(a, b, out):
        scratch = pypto.tensor([8, 4], DT_FP32)
        scratch[0:, :] = b
        out[:] = pypto.matmul(a[:, 0:8], scratch, DT_FP32)  # <-

    assert check(kernel, torch.rand(2, 5), torch.rand(5, 4), torch.zeros(2, 4)) == []
    blamed(check(kernel, torch.rand(2, 6), torch.rand(5, 4), torch.zeros(2, 4)), "unwritten")


def test_unwritten_scratch_of_run_time_size():
    def kernel(x, count, out):
        scratch = pypto.tensor([count[0], 4], DT_FP32)
        for i in pypto.loop(3):
            scratch[i:, :] = x[i : i + 1, :]
        for i in pypto.loop(count[0]):
            out[i:, :] = scratch[i : i + 1, :]  # <-

    assert check(kernel, torch.rand(4, 4), ints(3), torch.zeros(4, 4)) == []
    blamed(check(kernel, torch.rand(4, 4), ints(4), torch.zeros(4, 4)), "unwritten", (3,))


def test_accumulating_into_unwritten_memory():
    def kernel(x, out):
        total = pypto.tensor([4], DT_FP32)
        for i in pypto.loop(2):
            pypto.atomic_add(x[i * 4 : i * 4 + 4], [0], total)  # <-
        out[:] = total

    blamed(check(kernel, torch.rand(8), torch.zeros(4)), "unwritten", (0,))


def test_a_view_as_another_dtype_follows_the_bytes():
    def kernel(x, out):
        words = pypto.concat([x[0:4]])  # <-
        out[:] = pypto.view(words, dtype=DT_UINT8)[0 : out.shape[0]]

    assert check(kernel, torch.rand(3), torch.zeros(12, dtype=torch.uint8)) == []
    blamed(check(kernel, torch.rand(3), torch.zeros(13, dtype=torch.uint8)), "padding")


def test_an_out_of_range_read_unless_it_is_overwritten():
    def faulty(x, out):
        for i in pypto.loop(2):
            for j, _ in pypto.loop_unroll(1, 5, unroll_list=[2]):
                out[i:, j * 4 :] = pypto.view(x, [1, 4], [i, j * 4], valid_shape=[1, 4])  # <-

    def mended(x, out):
        faulty(x, out)
        out[:, 14:] = pypto.zeros(2, 2)

    tensors = torch.rand(2, 14), torch.zeros(2, 16)
    assert "reads [0, 14] from `x`" in blamed(check(faulty, *tensors), "out-of-range", (0, 3)).message
    assert check(mended, *tensors) == []


def test_a_scalar_read_past_its_table():
    def kernel(x, table, length, out):
        for i in pypto.loop(3):
            page = table[i]  # <-
            out[i * 4 :] = pypto.view(x, [4], [page * 4], valid_shape=[length[0] - i * 4])

    assert check(kernel, torch.rand(8), ints(1, 0), ints(7), torch.zeros(12)) == []
    blamed(check(kernel, torch.rand(8), ints(1, 0), ints(9), torch.zeros(12)), "out-of-range", (2,))


def test_a_stray_scalar_that_steers_the_kernel():
    def bound(x, starts, out):
        for b in pypto.loop(starts.shape[0]):
            end = starts[b + 1]  # <-
            for i in pypto.loop(starts[b], end):
                out[i:] = x[i : i + 1]

    def extent(x, starts, out):
        for b in pypto.loop(starts.shape[0]):
            end = starts[b + 1]  # <-
            out[starts[b] :] = pypto.view(x, [4], [starts[b]], valid_shape=[end - starts[b]])

    def branch(x, starts, out):
        for b in pypto.loop(3):
            if starts[b + 1] == 0:  # <-
                out[:] = x

    def guarded(x, starts, out):
        for b in pypto.loop(3):
            if b < 2 and starts[b + 1] < 3:
                out[:] = x
            out[0:] = pypto.view(x, [1], [starts[b + 1] - 1 if b < 2 else 0])

    tensors = torch.rand(6), ints(0, 2, 6), torch.zeros(6)
    for faulty in bound, extent, branch:
        blamed(check(faulty, *tensors), "out-of-range", (2,))
    assert check(guarded, *tensors) == []


def test_overlapping_arguments_share_their_shadow():
    def kernel(x, first, second):
        first[:] = pypto.concat([x[0:4]])  # <-
        second[:] = pypto.zeros(2)

    memory = torch.zeros(6)
    assert check(kernel, torch.rand(3), memory[:4], memory[3:5]) == []
    blamed(check(kernel, torch.rand(3), memory[:4], memory[4:]), "padding")


def test_the_first_operation_to_overflow_is_blamed():
    def naive(x, out):
        for i in pypto.loop(3):
            e = pypto.exp(x[i : i + 1, :])  # <-
            out[i:, :] = e / pypto.sum(e, -1, keepdim=True)

    def sigmoid(x, out):
        out[:] = 1.0 / (pypto.exp(x) + 1.0)

    x = torch.tensor([[0.0, 1], [200, 1], [300, 1]])
    assert "`exp` gives an infinity" in blamed(check(naive, x, torch.zeros(3, 2)), "non-finite", (1,)).message
    assert check(sigmoid, x, torch.zeros(3, 2)) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mask_of_infinities_is_no_fault_until_it_covers_a_row(dtype):
    def kernel(x, mask, masked, out):
        masked[:] = x + mask
        out[:] = pypto.softmax(masked, -1)  # <-

    x, mask = torch.rand(3, 3).to(dtype), torch.full((3, 3), -math.inf, dtype=dtype)
    assert check(kernel, x, mask.triu(1), x.clone(), x.clone()) == []
    assert "NaN" in blamed(check(kernel, x, mask.triu(), x.clone(), x.clone()), "non-finite").message


def test_a_nan_that_was_passed_in_or_is_selected_away():
    def kernel(x, out):
        out[:] = pypto.where(x < 0.0, -math.inf, pypto.sqrt(x))

    assert check(kernel, torch.tensor([math.nan, -1, 4]), torch.zeros(3)) == []


def test_overflow_in_a_cast_and_in_an_accumulating_store():
    def narrow(x, out):
        out[:] = pypto.cast(x, out.dtype)  # <-

    def accumulate(x, out):
        for _ in pypto.loop(3):
            pypto.atomic_add(pypto.cast(x / 2.0, DT_FP16), [0], out)  # <-

    x = torch.tensor([1.0, 7e4])
    assert "rounding to FP16" in blamed(check(narrow, x, torch.zeros(2).half()), "non-finite").message
    assert check(narrow, x, torch.zeros(2).bfloat16()) == []
    blamed(check(accumulate, x, torch.zeros(2).half()), "non-finite", (1,))


def repacked(x):
    tile = pypto.view(x, [2, 8, 16], [0, 0, 0], valid_shape=[2, 3, 5])
    return pypto.reshape(pypto.reshape(tile, [16, 16], valid_shape=[6, 5]) + 1.0, [2, 8, 16], valid_shape=[2, 3, 5])


def quantised(x):
    values, scales = pypto.quant_mx(pypto.cast(x, DT_BF16))
    return pypto.cast(values, DT_FP32) + pypto.cast(scales, DT_FP32)[:, :, 0, 1:2]


def past_the_declared_rows(x):
    rows = pypto.reshape(x, [2, 12], inplace=True)
    return pypto.unsqueeze(pypto.view(rows, [2, 12], [4, 0], valid_shape=[2, 12]), 0)


def past_the_view(x):
    short = pypto.view(pypto.reshape(x, [8, 12], inplace=True), [1, 12], [0, 0])
    tokens, table = pypto.full([1, 2], 1, DT_INT32), pypto.full([1, 1], 3, DT_INT32)
    return pypto.unsqueeze(pypto.experimental.gather_in_ub(short, tokens, table, 2, -2), 0)


IDIOMS = {
    "pad": lambda x: pypto.pad(x[:, :, 0:14], [1, 1, 0, 2]),
    "pad with a value": lambda x: pypto.pad(x[:, :, 0:14], [0, 2], value=-math.inf),
    "fillpad": lambda x: pypto.fillpad(x[:, 0:8, 0:16]),
    "conv": lambda x: pypto.conv(x, pypto.ones(2, 4, 3), DT_FP32, [1], [1, 1], [1]),
    "sort32": lambda x: pypto.sort32(x[:, :, 4:12]),
    "topk": lambda x: pypto.topk(x[:, :, 0:16], 4)[0],
    "argmax": lambda x: pypto.cast(pypto.argmax(x[:, :, 0:16], -1, True), DT_FP32),
    "one_hot": lambda x: pypto.cast(pypto.one_hot(pypto.full([2, 2], -1, DT_INT32), 4), DT_FP32),
    "crop": lambda x: pypto.view(pypto.reshape(x[:, 0:8, :], [2, 96]), [2, 48], [0, 0]).unsqueeze(0),
    **{each.__name__: each for each in (repacked, quantised, past_the_declared_rows, past_the_view)},
}


@pytest.mark.parametrize("name", IDIOMS)
def test_zeros_and_tails_that_are_meant(name):
    def kernel(x, out):
        out[0:, 0:, 0:] = IDIOMS[name](x)

    assert check(kernel, torch.rand(2, 4, 12), torch.zeros(2, 8, 48)) == []
