"""Why a loop runs in order, a value is stored or an access goes by lanes. A comment tags a line."""

import inspect
import re

import pytest
import torch

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC, Tensor

Rows = Tensor[[DYNAMIC, STATIC], DT_FP32]
Offsets = Tensor[[DYNAMIC], DT_INT32]


def explained(kernel, *arguments):
    """Its verdicts and reasons, with each line's tag in place of its number."""
    lines, first = inspect.getsourcelines(kernel)
    tags = {str(first + n): line.partition("  # ")[2].strip() for n, line in enumerate(lines)}
    text = pypto.jit(kernel).explain(*arguments)
    text = re.sub(r"test_reasons.py:(\d+)", lambda found: f"<{tags.get(found[1], '')}>", text)
    return [line.strip()[2:] for line in text.splitlines() if line.strip().startswith(("# ", "* "))]


def about_loops(kernel, *arguments):
    return [re.sub(r"^\d+ iterations, ", "", x) for x in explained(kernel, *arguments) if not x.startswith("stores")]


def matrices(count):
    return [torch.zeros(256, 256) for _ in range(count)]


PARALLEL = "parallel: no iteration writes what another touches"
CHECKED = "parallel if a check before the loop finds that no iteration writes what another touches"


def test_everything_that_a_loop_carries_is_named_with_the_lines_that_compute_it():
    def kernel(x: Rows, out: Rows):
        peak, total = pypto.zeros(1, 256), pypto.zeros(1, 256)
        for i in pypto.loop(x.shape[0]):
            out[i:, :] = total * 2.0  # use
            peak = pypto.maximum(peak, x[i : i + 1])  # peak
            total = peak + 1.0  # total

    *causes, remedy = about_loops(kernel, *matrices(2))
    assert {x.removeprefix("in order: ") for x in causes} == {
        "its iterations write the same part of `peak`: <peak> reads and writes it",
        "its iterations write the same part of `total`: <total> writes it, and <use> reads it",
    }
    assert remedy.startswith("remedy: put independent work")


def test_a_loop_inside_a_parallel_one_is_not_told_to_get_another():
    def kernel(x: Rows, out: Rows):
        for i in pypto.loop(x.shape[0]):
            total = pypto.zeros(1, 256)
            for j in pypto.loop(8):
                total = total + x[j : j + 1]  # sum
            out[i:, :] = total

    assert about_loops(kernel, *matrices(2)) == [
        PARALLEL,
        "in order: its iterations write the same part of `total`: <sum> reads and writes it",
    ]


def test_a_shared_temporary_is_named_and_its_remedy_works():
    def kernel(x: Rows, out: Rows, inside):
        pair = pypto.tensor([2, 256], DT_FP32)
        for i in pypto.loop(x.shape[0]):
            if inside:
                pair = pypto.tensor([2, 256], DT_FP32)
            pair[i % 1 :, :] = x[i : i + 1]  # write
            out[i:, :] = pypto.sum(pair, 0, keepdim=True)  # read

    assert about_loops(kernel, *matrices(2), False) == [
        "in order: its iterations write the same part of `pair`: <write> writes it, and <read> reads it",
        "remedy: declare `pair` inside the loop, if it is a temporary",
    ]
    assert about_loops(kernel, *matrices(2), True) == [PARALLEL]


def test_scalars_tables_layouts_and_copies():
    def kernel(x: Rows, steps: Offsets, out: Rows, square: Tensor(), copy: Tensor()):
        at = 0
        for i in pypto.loop(x.shape[0]):
            out[at:, :] = x[i : i + 1]
            at = at + steps[i]
        for i in pypto.loop(x.shape[0]):
            place = steps[i]  # lookup
            steps[place] = i  # update
        flat = pypto.reshape(square, [128, 512], inplace=True)
        for i in pypto.loop(128):
            wide = flat[i : i + 1, :256]  # wide
            square[i:, :] = wide * 2.0  # narrow
        for i in pypto.loop(128):
            square[i:, :] = x[i : i + 1]
            copy[:] = square  # copy

    verdicts = [x for x in about_loops(kernel, *matrices(1), torch.zeros(256).int(), *matrices(3)) if "remedy" not in x]
    assert [x.removeprefix("in order: ") for x in verdicts] == [
        "it carries `at` from one iteration to the next",
        "its offsets come from `steps`, which it writes: <update> writes it, and <lookup> reads it",
        "it reaches `square` through layouts that cannot be compared: <narrow> writes it, and <wide> reads it",
        "it copies a whole tensor at <copy>",
    ]


def test_a_check_names_the_two_accesses_that_need_it_and_no_other():
    def kernel(x: Rows, places: Offsets, out: Rows):
        for i in pypto.loop(x.shape[0]):
            out[places[i] :, :] = x[i : i + 1]  # placed
        for i in pypto.loop(1, x.shape[0]):
            own = out[i : i + 1]
            before = out[i - 1 : i]  # before
            out[i:, :] = own + before  # write
        for i in pypto.loop(x.shape[0]):
            out[i * i :, :] = x[i : i + 1]  # square
        for i in pypto.loop(x.shape[0]):
            out[i:, :] = x[places[i] : places[i] + 1]

    x, out = matrices(2)
    assert [line for line in about_loops(kernel, x, torch.zeros(256).int(), out) if "remedy" not in line] == [
        CHECKED,
        "offsets into `out` come from data: <placed> writes it",
        CHECKED,
        "an iteration spans more of `out` than the loop advances by, so the check may well fail: "
        "<write> writes it, and <before> reads it",
        CHECKED,
        "offsets into `out` do not all advance by one constant step: <square> writes it",
        PARALLEL,
    ]


def test_an_overlap_of_arguments_is_blamed_only_in_a_call_that_has_it():
    def kernel(x: Rows, out: Rows):
        for i in pypto.loop(255):
            below = x[i + 1 : i + 2]  # read
            out[i:, :] = pypto.exp(below)  # write

    x, out = matrices(2)
    assert about_loops(kernel, x, out) == [PARALLEL]
    assert about_loops(kernel, x, x)[1].endswith("<write> writes it, and <read> reads `x`, which overlaps it")


def operand(a, b, out):
    e = pypto.exp(a)  # value
    out[:] = e @ b  # use


def by_columns(a, b, out):
    e = pypto.exp(a)  # value
    b[0:, :] = pypto.sum(e, 0, keepdim=True)  # use
    out[:] = e


def into_a_loop(a, b, out):
    e = pypto.exp(a)  # value
    for i in pypto.loop(4):  # loop
        out[i:, :] = pypto.sum(e * b[i : i + 1], 0, keepdim=True)  # use


def past_a_loop(a, b, out):
    e = pypto.exp(a)  # value
    a[:] = e
    for i in pypto.loop(4):
        b[i:, :] = pypto.zeros(1, 256)
    out[:] = e  # use


def overwritten(a, b, out):
    e = pypto.exp(a)  # value
    a[0:, :] = b[0:8]  # use
    out[:] = e + a


def shifted(a, b, out):
    e = pypto.exp(a)  # value
    a[1:, :] = e  # use


def other_row(a, b, out):
    e = pypto.exp(a)  # value
    out[:] = e + pypto.view(e, [256, 256], [1, 0], valid_shape=[256, 256])  # use


SHARED = "it would otherwise be computed more than once, and "


@pytest.mark.parametrize(
    ("kernel", "why"),
    [
        (operand, "the matmul at <use> reads it from memory"),
        (by_columns, SHARED + "<use> uses it in a loop nest over other rows"),
        (into_a_loop, SHARED + "<use> uses it inside the loop at <loop>"),
        (past_a_loop, SHARED + "a loop, a branch, a print or the reading of a scalar comes before its use at <use>"),
        (overwritten, "<use> overwrites what it is made from before its last use"),
        (shifted, "<use> writes it over other elements of what it is made from"),
        (other_row, SHARED + "a row at <use> needs more than the same row of this loop nest"),
    ],
)
def test_a_stored_value_has_its_line_its_size_and_its_cause(kernel, why):
    kernel.__annotations__ = dict.fromkeys(("a", "b", "out"), Tensor())
    assert f"stores the exp at <value> (FP32[256, 256], 256 KiB): {why}" in explained(kernel, *matrices(3))


def test_a_product_is_stored_only_if_its_rows_are_too_long_for_its_epilogue():
    def kernel(a: Tensor(), b: Tensor(), out: Tensor()):
        y = a @ b  # product
        out[:] = pypto.sum(y, -1, keepdim=True)  # sum

    a, out = torch.zeros(64, 64), torch.zeros(64, 1)
    assert explained(kernel, a, torch.zeros(64, 128), out) == []
    assert explained(kernel, a, torch.zeros(64, 1024), out) == [
        "stores the matmul at <product> (FP32[64, 1024], 256 KiB): "
        "<sum> needs whole rows in order, where this matmul delivers blocks"
    ]


def test_what_stays_in_registers_or_one_row_has_no_reason():
    def kernel(x: Rows, weight: Tensor(), out: Rows):
        for row in pypto.loop(0, x.shape[0], 64):
            tile = x[row : row + 64] * weight[0:1]
            e = pypto.exp(tile - pypto.amax(tile, -1, keepdim=True))
            out[row:, :] = e / pypto.sum(e, -1, keepdim=True)

    assert explained(kernel, *matrices(3)) == [f"4 iterations, {PARALLEL}"]


def by_lanes(x: Tensor(), index: Tensor(), out: Tensor(), case):
    if case == "gather":
        picked = pypto.gather(x, 1, index)  # access
    elif case == "rows":
        picked = pypto.index_select(x, 0, pypto.reshape(index[0:1], [256]))
    elif case == "narrow transpose":
        picked = pypto.transpose(x[:, 0:4], 0, 1)  # access
    elif case == "transpose":
        picked = pypto.transpose(x, 0, 1)
    elif case == "pairs":
        picked = pypto.reshape(x, [256, 128, 2])[:, :, 0]
    elif case == "broadcast":
        picked = x + x[:, 0:1]
    elif case == "scatter":
        pypto.scatter_(out, 1, index, x)  # access
        picked = x[0:1]
    elif case == "scan":
        picked = pypto.cumsum(x, 1)
    elif case == "FP64 scan":
        picked = pypto.cast(pypto.cumsum(pypto.cast(x, pypto.DT_DOUBLE), 1), pypto.DT_FP32)  # access
    out[0:, 0:] = pypto.exp(picked)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("gather", "<access> gathers from `x` lane by lane: each element's index comes from data"),
        ("narrow transpose", "<access> gathers from `x` lane by lane: neighbours in a row lie 256 elements apart"),
        ("scatter", "<access> scatters to `out` lane by lane: each element's index comes from data"),
        ("FP64 scan", "<access> takes one element at a time: each needs the one before"),
        *((case, None) for case in ("rows", "transpose", "pairs", "broadcast", "scan")),
    ],
)
def test_lanes_are_reported_exactly_where_the_code_has_them(case, reason):
    arguments = torch.zeros(256, 256), torch.zeros(256, 256).int(), torch.zeros(256, 256), case
    assert explained(by_lanes, *arguments) == ([reason] if reason else [])
    code = pypto.jit(by_lanes).explain(*arguments, show="llvm")
    assert ("masked.gather" in code, "masked.scatter" in code) == tuple(
        x in str(reason) for x in ("gathers", "scatters")
    )
