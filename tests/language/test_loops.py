import pytest
import torch

import pypto
from pypto.error import FeError
from tests.language.support import INT32, Rows, blank, ints, kernel, ramp, run, same


def visits(compiled, *bounds, width=3):
    """The rows that a kernel appended to its log."""
    log = run(compiled, ints(*bounds), blank(12, width, dtype=torch.int32))
    return [tuple(row) for row in log.tolist() if row[-1] >= 0]


@kernel
def log_loop(bounds, log):
    row = 0
    for i in pypto.loop(bounds[0], bounds[1], bounds[2], unroll_list=[4, 2], name="L", idx_name="i", misspelt=1):
        log[row, 0], log[row, 1], log[row, 2] = i, pypto.is_loop_begin(i), pypto.is_loop_end(i)
        row = row + 1


@pytest.mark.parametrize("bounds", [(0, 3, 1), (2, 9, 3), (4, 5, 8), (3, 3, 1), (5, 1, 2), (5, -3, -3), (1, 4, -1)])
def test_run_time_bounds_follow_range(backend, bounds):
    steps = range(*bounds)
    assert visits(log_loop, *bounds) == [(i, i == steps[0], i == steps[-1]) for i in steps]


@kernel
def log_chunks(bounds, log):
    row = 0
    for i, k in pypto.loop_unroll(bounds[0], bounds[1], bounds[2], unroll_list={2, 4}):
        assert type(k) is int
        log[row, 0], log[row, 1], log[row, 2], log[row, 3] = i, k, pypto.is_loop_begin(i), pypto.is_loop_end(i)
        row = row + 1


@pytest.mark.parametrize(
    ("bounds", "chunks"),
    [
        ((0, 7, 1), [(0, 4, 1, 0), (4, 2, 0, 0), (6, 1, 0, 1)]),
        ((1, 9, 1), [(1, 4, 1, 0), (5, 4, 0, 1)]),
        ((0, 9, 3), [(0, 2, 1, 0), (6, 1, 0, 1)]),
        ((0, 1, 1), [(0, 1, 1, 1)]),
        ((3, 0, 1), []),
    ],
)
def test_loop_unroll_takes_the_largest_chunks_first(backend, bounds, chunks):
    assert visits(log_chunks, *bounds, width=4) == chunks


@pytest.mark.parametrize("annotation", [pypto.Tensor(), Rows], ids=["static", "dynamic"])
def test_loop_unroll_gives_each_factor_its_own_shapes(backend, annotation):
    @kernel
    def k(x: annotation, out):
        total = pypto.zeros([1])
        for i, rows in pypto.loop_unroll(x.shape[0], unroll_list=[8, 4, 2]):
            tile = x[i : i + rows]
            total = total + pypto.sum(tile, 0, True)
        out[:] = total

    same(run(k, ramp(21), blank(1)), [231])


def test_the_body_is_recorded_once_with_a_symbolic_index(backend):
    seen = []

    @kernel
    def k(out):
        for count in (0, 1, 1000):
            for i in pypto.loop(count):
                seen.append(i.is_concrete())
                out[0] = out[0] + 1

    same(run(k, ints(0)), [1001])
    assert seen == [False] * 3


def test_a_comparison_is_a_trip_count(backend):
    @kernel
    def k(n, out):
        for _ in pypto.loop(n[0] < 4):
            out[0] = 7

    assert [run(k, ints(n), ints(0)).item() for n in (3, 4)] == [7, 0]


def test_the_ends_of_an_outer_loop_are_asked_from_an_inner_one(backend):
    @kernel
    def k(out):
        for i in pypto.loop(3):
            for j in pypto.loop(2, parallel=True, submit_before_loop=True):
                out[i, j] = pypto.is_loop_begin(i) + 2 * pypto.is_loop_end(i)

    same(run(k, blank(3, 2, dtype=torch.int32)), [[1, 1], [0, 0], [2, 2]])


def test_tile_shapes_never_matter_and_end_with_the_body(backend):
    @kernel
    def k(x, out):
        pypto.set_vec_tile_shapes(3)
        for _ in pypto.loop(2):
            pypto.set_vec_tile_shapes(1 << 20, 1, 1)
            out[:] = x * 2.0
        assert pypto.get_vec_tile_shapes() == [3]

    same(run(k, ramp(2, 3), blank(2, 3)), ramp(2, 3) * 2)


def test_many_conditions_under_many_factors_stay_linear(backend):
    @kernel
    def k(n, out):
        for i, _ in pypto.loop_unroll(n[0], unroll_list=[1 << 20, 64, 2]):
            for bit in range(24):
                if i == bit:
                    out[0] = out[0] + bit

    same(run(k, ints(7), ints(0)), [0 + 2 + 4 + 6])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (pypto.loop, "not 0 bounds"),
        (lambda: pypto.loop(1, 2, 3, 4), "not 4 bounds"),
        (lambda: pypto.loop(2.0), "not float"),
        (lambda: pypto.loop(0, 4, 0), "cannot be 0"),
        (lambda: pypto.loop_unroll(4, unroll_list=[0]), "must be positive"),
        (lambda: pypto.is_loop_begin(0), "not a loop index"),
        (lambda: [pypto.is_loop_end(i + 1) for i in pypto.loop(2)], "not a loop index"),
        (lambda: pypto.cond(1, file="a.py"), "together"),
        (lambda: pypto.cond(pypto.tensor([1], INT32)), "not Tensor"),
    ],
)
def test_refusals(use, message):
    with pytest.raises(FeError, match=message), pypto.function("refused"):
        use()


def test_a_loop_needs_a_kernel():
    with pytest.raises(FeError, match="only inside"):
        next(pypto.loop(2))
