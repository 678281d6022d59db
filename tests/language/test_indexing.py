import pytest
import torch

import pypto
from pypto.error import FeError
from tests.language.support import FP32, INT32, Rows, blank, ints, kernel, ramp, run, same


def test_bare_colons_read_the_object_and_write_by_move(backend):
    @kernel
    def k(x, out):
        assert x[:] is x and x[:, :] is x and x[...] is not x
        local = pypto.tensor([1], INT32)
        local[:] = x + 1.0
        out[:, :] = local

    same(run(k, ramp(2, 3), blank(2, 3)), ramp(2, 3) + 1)


@pytest.mark.parametrize(
    "key",
    [
        (slice(1, 3),),
        (slice(None, 2), slice(1, None)),
        (..., slice(-3, -1)),
        (slice(1, 2), ..., slice(0, 4)),
        (2,),
        (-1, slice(None), 3),
        (..., 0),
    ],
    ids=str,
)
def test_reads_and_writes_agree_with_torch(backend, key):
    @kernel
    def k(x, part, out):
        part[:] = x[key]
        out[key] = x[key] * 2.0

    x, expected = ramp(3, 4, 5), blank(3, 4, 5)
    part, expected[key] = blank(*x[key].shape), x[key] * 2
    same(run(k, x, part, blank(3, 4, 5)), expected)
    same(part, x[key])


def test_symbolic_bounds_cancel_to_a_static_length(backend):
    @kernel
    def k(x: Rows, at, out):
        n, o = x.shape[0], at[0]
        for i in pypto.loop(2):
            out[i * 2 :] = x[i * 2 : (i + 1) * 2]
        out[4:] = x[o * n // 9 : o * n // 9 + 2]
        out[6:] = x[n - 1 : n]
        out[7:] = x[-2:-1]

    same(run(k, ramp(9), ints(3), blank(8)), [1, 2, 3, 4, 4, 5, 9, 8])


def test_bounds_are_not_clamped(backend):
    @kernel
    def k(x, out):
        tile = x[0:8]
        assert (tile.shape, int(tile.valid_shape[0])) == ([8], 5)
        out[0:] = tile

    same(run(k, ramp(5), blank(7)), [1, 2, 3, 4, 5, -1, -1])


def test_a_write_uses_the_start_alone(backend):
    @kernel
    def k(x, out):
        out[:1] = x
        out[3:4.5] = x
        out[5:] = x

    same(run(k, ramp(2), blank(6)), [1, 2, -1, 1, 2, 1])


def test_a_symbolic_index_is_never_wrapped(backend):
    @kernel
    def k(table, out):
        out[0] = table[table[0]]
        out[1] = table[table[1]]
        out[2] = table[-1]
        out[table[0]] = 5

    same(run(k, ints(-1, 3, 7), blank(4, dtype=torch.int32)), [0, 0, 7, -1])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint8, torch.int16, torch.int64])
def test_a_parameter_of_any_integer_dtype_gives_scalars(backend, dtype):
    @kernel
    def k(table, out):
        out[0] = table[0, 1, 0, 1] * 300

    table = torch.full((1, 2, 1, 2), -3).to(dtype)
    same(run(k, table, ints(0)), [int(table[0, 1, 0, 1]) * 300])


def test_a_scalar_read_sees_earlier_writes(backend):
    @kernel
    def k(table, out):
        before, local = table[0], pypto.tensor([2], INT32)
        table[0] += 4
        local[1] = table[0]
        out[0], out[1], out[2] = before, local[1], (table + 1)[0]

    same(run(k, ints(1), ints(0, 0, 0)), [1, 5, 6])


def test_a_tensor_as_the_stop_gathers_and_scatters(backend):
    @kernel
    def k(x, index, picked, out):
        picked[:] = x[1:index]
        out[1:index] = picked

    picked = blank(2, 1)
    same(run(k, ramp(2, 3), ints([2], [0]), picked, blank(2, 3)), [[-1, -1, 3], [4, -1, -1]])
    same(picked, [[3], [4]])


def test_offsets_at_the_ends_of_int64_touch_nothing(backend):
    @kernel
    def k(x, at, out):
        for i in pypto.loop(at.shape[0]):
            start = pypto.max(at[i], 0) * 4
            out[start:] = pypto.view(x, [4], [start], valid_shape=[4])

    memory = blank(12)
    k(ramp(4), torch.tensor([2**63 - 1, 2**62 - 1, 2**61]), memory[4:8])
    same(memory, blank(12))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, d: x[::2], "step 1"),
        (lambda x, d: x[..., ...], "one `...`"),
        (lambda x, d: x[0, 0, 0], "at most"),
        (lambda x, d: x[:, :, :], "at most"),
        (lambda x, d: x[None], "not NoneType"),
        (lambda x, d: x[[0, 1]], "not list"),
        (lambda x, d: x[True], "not bool"),
        (lambda x, d: x[x], "not Tensor"),
        (lambda x, d: x.item(), "only a tensor of one element"),
        (lambda x, d: x[d.shape[0] :], "run-time length"),
        (lambda x, d: d[:, 0:1], "run-time length"),
        (lambda x, d: x.__setitem__(slice(0, 1), 1.0), "must be a pypto.Tensor"),
        (lambda x, d: x.__setitem__(0, x), "one axis for each slice"),
        (lambda x, d: x.__setitem__((0, 0), x), "a scalar or a tensor of one element"),
        (lambda x, d: x.__setitem__(slice(None), 0.0), "only a Tensor"),
        (lambda x, d: list(x), "cannot be iterated"),
        (lambda x, d: d + 1.0, "axis 0 of `d` is dynamic"),
    ],
)
def test_refusals(use, message):
    x, d = pypto.tensor([2, 2], FP32), pypto.tensor([-1, 2], FP32, "d")
    with pytest.raises(FeError, match=message), pypto.function("refused", x, d):
        use(x, d)
