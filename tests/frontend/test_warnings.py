"""Writes that go nowhere, and padding that is made valid. A line that must draw a warning ends in an arrow."""

import warnings

import pytest
import torch

import pypto
from pypto import DT_FP32, DYNAMIC
from pypto.checker import sizes
from pypto.error import PyptoWarning
from tests.frontend.warned import warned_at_marks


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


def lost_writes(x, out):
    out[0][:] = x[0]  # <-
    out[1][0:2] = x[0, 0:2]  # <-
    out[0:2].fill_(1.0)  # <-
    pypto.assemble(x[0:1], [0, 0], pypto.view(out, [2, 4], [0, 0]))  # <-
    out.reshape([16])[0:4] = x[0]  # <-
    out.transpose(0, 1)[0:1] = x[0:1]  # <-
    pypto.reshape(out[0:2], [8], inplace=True)[0:4] = x[0]  # <-
    first = out[0]
    first += x[0]  # <-
    row, total = out[3], out[2]
    for i in pypto.loop(4):
        row[i:] = x[0, i : i + 1]  # <-
        total[:] = total + x[i]  # <-
        either = out[0] if i == 1 else out[1]
        either[:] = x[0]  # <-
        fresh = out[i]
        fresh[:] = fresh + 1.0  # <-


def kept_writes(x, out):
    state = x[0]
    state[:] = state + 1.0
    out[0] = state
    for step in range(2):
        out[step] = state
        state[:] = state + 1.0
    carried = x[2]
    for i in pypto.loop(3):
        carried += x[i]
    out[0] = carried
    previous = x[1]
    for i in pypto.loop(3):
        out[i + 1] = previous
        previous[:] = x[i]
    out[0:2] += x[0:2]
    pypto.reshape(out, [16], inplace=True)[0:4] = x[0]
    flat = pypto.reshape(whole := x[2:4], [8], inplace=True)
    whole[0:1] = x[0:1]
    out[0] = flat[0:4]


@pytest.mark.parametrize("body", [lost_writes, kept_writes])
def test_a_write_into_a_view(body):
    @pypto.jit
    def kernel(x: pypto.Tensor, out: pypto.Tensor):
        body(x, out)

    with warned_at_marks(body, "nothing reads it"):
        for dtype in (torch.float32, torch.float16):  # once for the kernel, and not for each variant
            kernel(torch.ones(4, 4, dtype=dtype), torch.zeros(4, 4, dtype=dtype))


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("source", "target", "warns"),
    [
        *(((2, 3), (3, 2), True), ((4, 8), (8, 4), True), ((2, 3, 4), (2, 4, 3), True), ((2, 3, 4), (4, 6), True)),
        *(((2, 3), (6,), False), ((6,), (3, 2), False), ((2, 3, 4), (6, 2, 2), False), ((1, 5), (5, 1), False)),
    ],
)
def test_a_whole_write_of_another_shape(source, target, warns, is_dynamic, is_computed):
    @pypto.jit
    def kernel(x: pypto.Tensor, out: pypto.Tensor([DYNAMIC if is_dynamic else pypto.STATIC, ...])):
        out[:] = x + 0.0 if is_computed else x

    x, out = torch.rand(source), torch.zeros(target)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel(x, out)
    assert [(each.category, "row-major" in str(each.message)) for each in caught] == [(PyptoWarning, True)] * warns
    assert torch.equal(out.flatten(), x.flatten())


def tiles(x):
    for i in pypto.loop(0, x.shape[0], 8):
        yield i, x[i : i + 8]


def into_a_softmax(x, other, bias, out):
    for i, tile in tiles(x):
        scores = bias + tile  # <-
        out[i:] = pypto.softmax(scores, -1)


def through_where(x, other, bias, out):
    out[0:] = pypto.amax(pypto.where(bias > 0.0, x[0:8], -9.0), 0)  # <-


def into_a_running_maximum(x, other, bias, out):
    best = bias
    for _, tile in tiles(x):
        best = pypto.maximum(best, tile)  # <-
    out[0:] = pypto.amax(best, 0)


def into_a_product(x, other, bias, out):
    for i, tile in tiles(x):
        row = pypto.unsqueeze(bias - tile, 0)  # <-
        out[i:] = pypto.matmul(row, pypto.ones(8, 8), DT_FP32)[0]


def through_a_reshape(x, other, bias, out):
    for i, tile in tiles(x):
        column = pypto.reshape(tile, [8, 1])  # <-
        out[i:] = pypto.amin(column, 0)


def through_a_local(x, other, bias, out):
    local = pypto.zeros(16)
    local[8:] = bias * 2.0 + x[0:8]  # <-
    out[0:] = pypto.sum(local, 0)


def into_a_static_output(x, other, bias, out):
    bias[:] = bias + x[0:8]  # <-


def past_a_mask_that_misses_it(x, other, bias, out):
    for i, tile in tiles(x):
        keep = pypto.arange(8) >= pypto.full([8], x.shape[0] - i - 2, pypto.DT_INT32)
        scores = pypto.where(keep, tile, float("-inf"))  # <-
        out[i:] = pypto.softmax(scores, -1)


def into_a_choice_of_the_largest(x, other, bias, out):
    if pypto.cast(other[0:1], pypto.DT_INT32)[0] == 1:
        out[0:] = pypto.topk(bias + x[0:8], 2)[0]  # <-


def in_every_term_of_a_sum(x, other, bias, out):
    for i, tile in tiles(x):
        scores = pypto.zeros(8)
        for _ in pypto.loop(2):
            scores = scores + tile  # <-
        out[i:] = pypto.softmax(scores, -1)


def between_offsets_from_data(x, other, bias, out):
    starts = pypto.cast(other[0:2], pypto.DT_INT32)
    part = pypto.view(x, [8], [starts[0]], valid_shape=[starts[1] - starts[0]])
    out[0:] = pypto.amax(bias + part, 0)  # <-


def clipped_by_the_store(x, other, bias, out):
    for i, tile in tiles(x):
        out[i:] = pypto.exp(bias + tile)


def with_the_partial_operand_first(x, other, bias, out):
    for i, tile in tiles(x):
        out[i:] = pypto.softmax(tile + bias + other[i : i + 8], -1)


def cropped_again(x, other, bias, out):
    for i, tile in tiles(x):
        out[i:] = pypto.softmax(pypto.view(bias + tile, [8], [0], valid_shape=tile.valid_shape), -1)


def filled_on_purpose(x, other, bias, out):
    for i, tile in tiles(x):
        out[i:] = pypto.softmax(bias + pypto.fillpad(tile, value=float("-inf")), -1)


def masked_by_position(x, other, bias, out):
    for i, tile in tiles(x):
        keep = pypto.arange(8) < pypto.full([8], x.shape[0] - i, pypto.DT_INT32)
        out[i:] = pypto.softmax(pypto.where(keep, bias + tile, float("-inf")), -1)


def adding_nothing_to_a_sum(x, other, bias, out):
    total, dot = pypto.zeros(8), pypto.zeros(1)
    for _, tile in tiles(x):
        total = total + tile
        dot = dot + pypto.sum(bias * tile, 0)
    out[0:] = pypto.amax(total, 0) + dot


def in_whole_tiles_only(x, other, bias, out):
    for i in pypto.loop(x.shape[0] // 8):
        out[i * 8 :] = pypto.softmax(bias + x[i * 8 : i * 8 + 8], -1)
    for i, tile in tiles(x):
        if i + 8 <= x.shape[0]:
            out[i:] = pypto.softmax(bias + tile, -1)


@pytest.mark.parametrize(
    "body",
    [
        *(into_a_softmax, through_where, into_a_running_maximum, into_a_product, through_a_reshape, through_a_local),
        *(past_a_mask_that_misses_it, into_a_choice_of_the_largest, in_every_term_of_a_sum, between_offsets_from_data),
        *(into_a_static_output, clipped_by_the_store, with_the_partial_operand_first, cropped_again),
        *(filled_on_purpose, masked_by_position, adding_nothing_to_a_sum, in_whole_tiles_only),
    ],
)
def test_padding_that_is_made_valid(body):
    row = pypto.Tensor([DYNAMIC], DT_FP32)

    @pypto.jit
    def kernel(x: row, other: row, bias: pypto.Tensor, out: row):
        body(x, other, bias, out)

    with warned_at_marks(body, "padding"):
        kernel(torch.ones(5), torch.ones(5), torch.ones(8), torch.zeros(5))


def test_padding_of_a_static_tensor_and_of_a_length_from_data():
    def body(x: pypto.Tensor, length: pypto.Tensor, out: pypto.Tensor):
        out[0:] = pypto.amax(pypto.ones(8) * x[0:8], 0)
        out[1:] = pypto.amax(pypto.ones(8) * x[8:16], 0)  # <-
        out[2:] = pypto.amax(pypto.ones(8) * pypto.view(x, [8], [0], valid_shape=[length[0]]), 0)  # <-

    out = torch.zeros(3)
    with warned_at_marks(body, "padding"):
        pypto.jit(body)(-torch.ones(12), torch.tensor([2]), out)
    assert out.tolist() == [-1, 0, 0]


def with_a_longer_table(x, table, out):
    for i, tile in tiles(x):
        out[i:] = pypto.softmax(table[i : i + 8] + tile, -1)  # <-


def in_a_loop_over_the_table(x, table, out):
    for i, bias in tiles(table):
        out[i:] = pypto.softmax(bias + x[i : i + 8], -1)  # <-


def over_live_rows(x, cache, out):
    for i, tile in tiles(x):
        cache[i:] = pypto.ones(8) * tile  # <-


def with_a_longer_table_second(x, table, out):
    for i, tile in tiles(x):
        out[i:] = pypto.softmax(tile + table[i : i + 8], -1)


def with_a_longer_table_and_clipped(x, table, out):
    for i, tile in tiles(x):
        out[i:] = table[i : i + 8] + tile


@pytest.mark.parametrize(
    "body",
    [
        *(with_a_longer_table, in_a_loop_over_the_table, over_live_rows),
        *(with_a_longer_table_second, with_a_longer_table_and_clipped),
    ],
)
def test_padding_that_shows_only_when_dynamic_axes_differ(body):
    row = pypto.Tensor([DYNAMIC], DT_FP32)

    @pypto.jit
    def kernel(x: row, table: row, out: row):
        body(x, table, out)

    def call(length, longer):
        kernel(torch.ones(length), torch.ones(longer), torch.zeros(length))

    with warnings.catch_warnings(action="error"):
        call(13, 13)
        call(16, 40)
    with warned_at_marks(body, "padding"):  # in a warm call
        call(13, 40)
        call(5, 40)


def test_a_growing_length_is_not_examined_at_every_call(monkeypatch):
    row, examined, follow = pypto.Tensor([DYNAMIC], DT_FP32), [], sizes.padding_between
    monkeypatch.setattr(sizes, "padding_between", lambda *args: examined.append(args) or follow(*args))

    @pypto.jit
    def kernel(x: row, table: row, out: row):
        with_a_longer_table_and_clipped(x, table, out)

    for length in range(1, 40):
        kernel(torch.ones(length), torch.ones(40), torch.zeros(length))
    assert len(examined) == 3


def copied(x, out):
    out[:] = x  # <-


def computed(x, out):
    out[:] = x[0:2, 0:3] + 1.0  # <-


def copied_if_it_fits(x, out):
    if x.shape[0] == out.shape[0]:
        out[:] = x


@pytest.mark.parametrize("body", [copied, computed, copied_if_it_fits])
def test_a_whole_write_between_dynamic_shapes(body):
    matrix = pypto.Tensor([DYNAMIC, DYNAMIC], DT_FP32)

    @pypto.jit
    def kernel(x: matrix, out: matrix):
        body(x, out)

    with warnings.catch_warnings(action="error"):
        for shape in [(2, 3), (6, 1), (4, 4)]:
            kernel(torch.ones(2, 3), torch.zeros(shape))
    with warned_at_marks(body, "[2, 3] is moved into `out`, of shape [3, 2]"):
        kernel(torch.ones(2, 3), torch.zeros(3, 2))
        kernel(torch.ones(2, 4), torch.zeros(4, 2))


@pytest.mark.parametrize(("length", "annotation"), [(8, pypto.Tensor), (24, pypto.Tensor([DYNAMIC, DYNAMIC]))])
@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize("diagonal", [0, 99])
def test_a_causal_mask_that_is_an_argument_drops_the_padding(length, annotation, is_additive, diagonal):
    matrix = pypto.Tensor([DYNAMIC, DYNAMIC], DT_FP32)

    @pypto.jit
    def kernel(x: matrix, mask: annotation, out: matrix):
        for i in pypto.loop(0, x.shape[0], 8):
            scores, part = x[i : i + 8, i : i + 8], mask if length == 8 else mask[i : i + 8, i : i + 8]
            out[i:, i:] = pypto.softmax(part + scores if is_additive else pypto.where(part, scores, -1e30), -1)

    keep, out = torch.ones(length, length).tril(diagonal).bool(), torch.zeros(13, 13)
    with warnings.catch_warnings(record=True, action="always") as caught:
        kernel(torch.zeros(13, 13), torch.where(keep, 0.0, float("-inf")) if is_additive else keep, out)
    assert len(caught) == bool(diagonal) and (out[12, 12].item() == pytest.approx(0.2)) != bool(diagonal)
