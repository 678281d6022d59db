import pytest
import torch

import pypto
from pypto.error import CheckError, FeError
from pypto.ir import nodes as ir
from pypto.language.recording import current
from tests.fuzz import indices
from tests.language.support import FP32, INT32, Grid, Rows, blank, ints, kernel, ramp, run, same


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
            start = pypto.max(at[i], 0)
            out[start:] = pypto.view(x, [4], [start], valid_shape=[4])

    memory = blank(12)
    k(ramp(4), torch.tensor([2**63 - 1, 2**62 - 1, 2**61]), memory[4:8])
    same(memory, blank(12))


@pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")
@pytest.mark.triton
def test_random_keys_agree_with_torch(backend):
    for seed in range({"interpreter": 60, "cpu": 8}.get(backend, 6)):
        indices.check(seed)


def test_tiles_of_ids_look_up_and_update_a_dynamic_table(backend):
    @kernel
    def k(table: Rows, ids: Rows, weights: Rows, out: Rows):
        for i in pypto.loop(0, len(ids), 4):
            out[i:, ::2] = table[ids[i : i + 4]] * weights[i : i + 4, None]
        for i in pypto.loop(0, len(ids), 4):
            table[ids[i : i + 4]] += 0.5

    table, ids, weights, out = ramp(9, 3), torch.tensor([8, -2, 3, 1, 5, -5]), ramp(6), blank(6, 6)
    expected, updated = out.clone(), table.clone()
    expected[:, ::2] = table[ids] * weights[:, None]
    updated[ids] += 0.5
    same(run(k, table, ids, weights, out), expected)
    same(table, updated)


def test_a_lookup_and_a_write_touch_only_their_rows():
    table, ids = pypto.tensor([-1, 8], FP32), pypto.tensor([2], INT32)
    with pypto.function("rows", table, ids):
        table[ids] *= 2.0
        table[3] = 0.0
        recorded = list(ir.walk(current().top.nodes))
    assert not any(isinstance(node, ir.Loop | ir.Copy | ir.Allocate | ir.Move) for node in recorded)
    assert [node.value.shape for node in recorded if isinstance(node, ir.Store)] == [(2, 8), (8,)]


def test_values_are_broadcast_along_run_time_lengths(backend):
    def fill(row, count, grid, rows, local):
        grid[:] = 1
        grid[1:, 3::2] = row[0:1]
        grid[-count:, 0] = 7.0
        rows[:] = row
        rows[count] = count
        local[count:] = -2.0
        local[:, : count - 1] = 4.0

    @kernel
    def k(row, count, grid: Grid, rows: Rows, out):
        local = out * 1.0
        fill(row, count[0], grid, rows, local)
        out[:] = local

    actual, expected = ([blank(3, 9001), blank(1500, 3), blank(4, 2)] for _ in range(2))
    k(ramp(3) + 1, ints(2), *actual)
    fill(ramp(3) + 1, 2, *expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool])
def test_numbers_take_the_dtype_of_the_tensor(backend, dtype):
    def fill(x, mask):
        x[0, 1:] = 2.75
        x[1] = False
        x[mask] = 3
        x[[True, False, True], -1] = 0

    x, mask = ramp(3, 4, dtype=dtype), ramp(3, 4) % 5 == 0
    expected = x.clone()
    fill(expected, mask)
    kernel(fill)(x, mask)
    same(x, expected)


@pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")
def test_keys_on_partial_tiles_and_carried_locals(backend):
    def step(x, i, counts, out):
        tile = x[i : i + 4] * 2.0
        tile[tile > 20.0] = -1.0
        tile[:, 0] = 0.5
        out[i : i + 4] = tile
        out[i : i + 4 : 2, 1:] = x[i : i + 4 : 2, ::2]
        counts[[0, -1]] += tile[::3].sum(0)[1:]

    @kernel
    def k(x: Rows, out: Rows, totals):
        counts = pypto.zeros(3)
        for i in pypto.loop(0, len(x), 4):
            step(x, i, counts, out)
        totals[:] = counts

    x, actual, expected = ramp(7, 3), [blank(7, 3), blank(3)], [blank(7, 3), torch.zeros(3)]
    assert not k.check(x, *actual)
    k(x, *actual)
    for i in (0, 4):
        step(x, i, expected[1], expected[0])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_narrow_index_wraps_beyond_its_own_range(backend):
    @kernel
    def k(x, at, out):
        out[:] = x[at]

    same(run(k, ramp(300), torch.tensor([-1, -128, 127], dtype=torch.int8), blank(3)), [300, 173, 128])


def test_a_tensor_has_a_length_and_rows(backend):
    @kernel
    def k(x, sizes, out):
        first, *_, last = x
        a, b = sizes
        out[0], out[1], out[len(x) - 1] = sum(x), first - last, a * b

    x = ramp(3, 2)
    same(run(k, x, ints(3, 5), blank(3, 2)), [[9, 12], [-4, -4], [15, 15]])


def test_a_list_beside_a_slice_is_guarded():
    columns = [0, 1]

    @kernel
    def k(x, out):
        out[:] = x[:, columns]

    same(run(k, ramp(1, 3), blank(1, 2)), [[1, 2]])
    columns[0] = 2
    same(run(k, ramp(1, 3), blank(1, 2)), [[3, 2]])


def test_a_plain_write_that_torch_would_broadcast_is_refused():
    @kernel
    def k(row, out):
        out[1:3] = row

    with pytest.raises(FeError, match="which PyTorch would fill"):
        k(ramp(1, 2), blank(3, 2))


def test_checks_report_a_stray_index_and_what_ascend_refuses():
    @kernel
    def k(x, at, out):
        out[::2] = x[at, None][:, 0]
        out[1:2] = 0.0

    assert not k.check(ramp(3), ints(-3, 2), blank(4))
    assert [each.kind.name for each in k.check(ramp(3), ints(-4, 2), blank(4))] == ["INDEX"]
    report = str(k.check(ramp(3), ints(0, 2), blank(4), target="DAV_3510"))
    for what in ("a slice with a step", "None as an index", "a tensor as an index", "a number written"):
        assert what in report


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, d: x[::-1], "must be positive"),
        (lambda x, d: x[:: d.shape[0]], "step of a slice must be known"),
        (lambda x, d: x[..., ...], "one `...`"),
        (lambda x, d: x[0, 0, 0], "at most"),
        (lambda x, d: x[:, :, :], "at most"),
        (lambda x, d: x[[0, 2]], "2 is out of range"),
        (lambda x, d: x[[[0], [1]]], "Write a tuple"),
        (lambda x, d: x[[True]], "one for each"),
        (lambda x, d: x[[0, 1], [0, 1, 0]], "do not broadcast"),
        (lambda x, d: x[True], "not bool"),
        (lambda x, d: x[x], "must hold integers"),
        (lambda x, d: x[pypto.cast(x, pypto.DT_UINT8)], "for a mask"),
        (lambda x, d: x[x > 0], "pypto.where"),
        (lambda x, d: x.item(), "only a tensor of one element"),
        (lambda x, d: x[d.shape[0] :], "run-time length"),
        (lambda x, d: d[:, 0:1], "run-time length"),
        (lambda x, d: d[:, [0]], "run-time length"),
        (lambda x, d: x.__setitem__(slice(0, 1), [1.0]), "must be a pypto.Tensor"),
        (lambda x, d: x.__setitem__(0, x), "does not broadcast"),
        (lambda x, d: x.__setitem__([0, 1, 0], x), "does not broadcast"),
        (lambda x, d: x.__setitem__([0, 1], pypto.cast(x, INT32)), "Use pypto.cast"),
        (lambda x, d: x.__setitem__(x > 0, x[0]), "depends on data"),
        (lambda x, d: x.__setitem__(x[0:1] > 0, 1.0), "the mask has shape"),
        (lambda x, d: x.__setitem__((x[0] > 0, [0]), 1.0), "only tensor in its key"),
        (lambda x, d: x.move(0.0), "only a Tensor"),
        (lambda x, d: list(d), "cannot be iterated"),
        (lambda x, d: d + 1.0, "axis 0 of `d` is dynamic"),
    ],
)
def test_refusals(use, message):
    x, d = pypto.tensor([2, 2], FP32), pypto.tensor([-1, 2], FP32, "d")
    with pytest.raises(FeError, match=message), pypto.function("refused", x, d):
        use(x, d)


def test_a_value_with_no_axes_fills_a_slice_and_a_mask_with_none_selects_all_or_nothing(backend):
    def fill(x, out):
        out[0], out[1:3, 1] = x.sum(), x.max()
        out[x.sum() > 0, 2, 2:] = 7.0
        out[x.sum() < 0] = 8.0
        out[3, 0:2] = torch.stack([x.min().reshape(x.min().shape), x.max()])

    fill(ramp(2), want := blank(4, 4))
    same(run(kernel(fill), ramp(2), blank(4, 4)), want)


@pytest.mark.parametrize("text", ["x[at, None]", "x[at, ::2]", "x[at, [1, 0]]"])
def test_an_int_in_a_key_that_only_torch_has_counts_back_and_is_checked(text):
    @kernel
    def k(x, row, out):
        out[0:] = eval(text, {"x": x, "at": row[0]}).view(-1)

    same(run(k, x := ramp(3, 2), ints(-1), blank(2))[0], eval(text, {"x": x, "at": -1}).view(-1)[0])
    for row in 3, -4:
        with pytest.raises(CheckError, match=f"the index {row} is out of range for axis 0, of size 3"):
            k(x, ints(row), blank(2))


@pytest.mark.parametrize("text", ["x.gather(0, ids)", "x.scatter(0, ids, x)", "x.clone().index_add_(0, ids, x)"])
def test_a_method_checks_its_index(text):
    @kernel
    def k(x, ids, out):
        out[:] = eval(text, {"x": x, "ids": ids})

    x, ids = ramp(2), torch.tensor([1, 0])
    same(run(k, x, ids, blank(2)), eval(text, {"x": x, "ids": ids}))
    with pytest.raises(CheckError, match="out of range for axis 0, of size 2"):
        k(x, ids + 1, blank(2))


def test_dynamic_shapes_are_compared_and_a_dynamic_tensor_is_filled_at_run_time(backend):
    @kernel
    def k(x: Rows, ids, out: Rows):
        assert x.shape == out.shape, "they differ"
        out.fill_(2.0).index_fill_(0, ids, 5.0)

    same(run(k, ramp(3), ints(1), blank(3)), [2, 5, 2])
    with pytest.raises(AssertionError, match="they differ"):
        k(ramp(2), ints(1), blank(3))


def test_a_slice_of_one_element_that_counts_back_is_updated_in_place(backend):
    @kernel
    def k(x: Rows):
        x[-1:, 1, None] += 5.0

    same(run(k, ramp(2, 2)), [[1, 2], [3, 9]])


@pytest.mark.parametrize("has_stop", [False, True])
def test_a_tensor_is_not_written_to_a_start_that_is_negative_at_run_time(backend, has_stop):
    @kernel
    def k(x, at, out):
        part = pypto.view(x, [1, 3], [0, 0], valid_shape=[at[1], 3])
        out[at[0] : out.shape[0] if has_stop else None] = part

    x = ramp(1, 3)
    same(run(k, x, ints(2, 1), torch.zeros(3, 3)), torch.cat([torch.zeros(2, 3), x]))
    same(run(k, x, ints(-1, 0), torch.zeros(3, 3)), torch.zeros(3, 3))  # nothing is lost
    with pytest.raises(IndexError, match="starts at -1, which is negative only at run time"):
        run(k, x, ints(-1, 1), torch.zeros(3, 3))


def test_a_slice_with_a_length_is_clipped_before_the_start(backend):
    @kernel
    def k(x, at, out):
        out[at[0] : at[0] + 2] = x

    same(run(k, ramp(2, 3), ints(-1), torch.zeros(3, 3)), torch.cat([ramp(2, 3)[1:], torch.zeros(2, 3)]))
