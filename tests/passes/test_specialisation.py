"""A term that is specialised for an unrolled axis keeps its value."""

import itertools

import pytest

from pypto.backends.cpu.matmul.specialisation import Specialiser
from pypto.ir.dtype import INT32
from pypto.ir.expr import Var, as_expr
from pypto.schedule.terms import IndexValue


@pytest.mark.parametrize(("offset", "spacing"), [(0, 1), (3, 1), (0, 2), (16, 1)])
def test_a_lane_is_left_out_only_of_quotients_that_it_cannot_change(offset, spacing):
    k, step, lane = Var("k", 0, 255), Var("step", 0, 7), Var("lane", 0, 15)
    term = IndexValue(INT32, k.expr // 32 * 100 + k.expr % 64)
    found = Specialiser(lane)(term, {k: step.expr * 16 + lane.expr * spacing + offset}).value
    for a, b in itertools.product(range(8), range(16)):
        at = a * 16 + b * spacing + offset
        assert found.substitute({step: as_expr(a), lane: as_expr(b)}).const == at // 32 * 100 + at % 64
