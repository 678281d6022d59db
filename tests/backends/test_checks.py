"""The `Check` node, on every backend."""

import os
import pickle

import pytest
import torch

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.error import CheckError, PyptoRtError, check_error
from pypto.ir import expr as ex
from pypto.language import checks
from pypto.language.tensor.tensor import rounded

pytestmark = pytest.mark.triton

Vector, Rows = Tensor([DYNAMIC]), Tensor([DYNAMIC, STATIC])


def shown(value):
    """A GPU's assertion has a constant message."""
    return r"\?" if "SIMULATED_GPU" in os.environ else value


@pypto.jit
def short_sum(x: Vector, out: Tensor):
    length = x.shape[0].expr
    checks.require(ex.at_most(length, ex.as_expr(8)), ValueError, "too long: ", length, " elements")
    out[:] = pypto.sum(x[0:8], 0)


@pypto.jit
def doubled_digits(x: Rows, out: Rows, last: Tensor):
    for row in pypto.loop(0, x.shape[0], 4):
        tile = x[row : row + 4]
        checks.require_in_range(rounded(tile), 0, 10, "no digit, from row ", row.expr)
        out[row:, :] = tile * 2
    last[0] = 1


def test_a_scalar_check_raises_with_its_values_and_line(backend):
    out = torch.zeros(1)
    short_sum(torch.ones(8), out)
    with pytest.raises(
        ValueError, match=rf"ValueError: too long: {shown(9)} elements\n.*test_checks.py.*\n +checks.require"
    ) as e:
        short_sum(torch.ones(9), out)
    assert isinstance(e.value, PyptoRtError) and out.item() == 8
    short_sum(torch.ones(2), out)
    assert out.item() == 2


@pytest.mark.parametrize(("rows", "columns"), [(7, 3), (7, 1), (39, 8192)])
@pytest.mark.parametrize("bad", [-1, 10])
def test_a_check_of_a_tile_stops_the_launch(backend, rows, columns, bad):
    x, out, last = torch.ones(rows, columns, dtype=torch.int32), torch.zeros(rows, columns).int(), torch.zeros(1).int()
    doubled_digits(x, out, last)
    assert out.eq(2).all() and last.item() == 1
    x[-1, -1], out[:], last[0] = bad, 0, 0
    with pytest.raises(IndexError, match=f"no digit, from row {shown(rows // 4 * 4)}"):
        doubled_digits(x, out, last)
    assert out[-1].eq(0).all() and last.item() == 0


def test_padding_and_untaken_branches_are_not_checked(backend):
    @pypto.jit
    def positive(x: Vector, is_wanted: Tensor):
        if is_wanted[0]:
            checks.require_in_range(rounded(x[0:8]), 1, 100, "not positive")

    for values, flag in ([1, 2], 1), ([], 1), ([0], 0):
        positive(torch.tensor(values, dtype=torch.int64), torch.tensor([flag]))
    with pytest.raises(IndexError):
        positive(torch.tensor([0]), torch.tensor([1]))


def test_a_check_between_two_loops_is_made_when_the_inner_is_empty(backend):
    @pypto.jit
    def fill(flags: Vector, out: Tensor([DYNAMIC, DYNAMIC, STATIC])):
        for i in pypto.loop(out.shape[0]):
            checks.require(flags[i].expr, AssertionError, "flag")
            for j in pypto.loop(out.shape[1]):
                out[i, j, :] = pypto.ones(1024)

    with pytest.raises(AssertionError, match="flag"):
        fill(torch.tensor([1, 0]), torch.zeros(2, 0, 1024))


def test_ranges_prove_checks_away_and_loops_stay_parallel():
    @pypto.jit
    def pick(x: Tensor, out: Tensor):
        checks.require_in_range(rounded(pypto.argsort(x)), 0, 8, "never")
        checks.require_in_range(rounded(pypto.cast(x, pypto.DT_UINT8)), 0, 256, "never")
        out[:] = x

    assert "check " not in pick.explain(torch.ones(8), torch.ones(8), show="ir")
    x = torch.ones(4096, 1024, dtype=torch.int32)
    assert "parallel" in doubled_digits.explain(x, x.clone(), x[0, :1].clone())


def test_the_error_crosses_processes():
    copy = pickle.loads(pickle.dumps(check_error("KeyError", "no such key")))
    assert isinstance(copy, CheckError) and isinstance(copy, KeyError)
    assert str(copy) == "ErrCode: F00006, KeyError: no such key"
