"""`p[:] = v`, where `p` is a parameter of another size than `v`."""

import pytest
import torch

import pypto
from tests.language.support import Rows, blank, ints, kernel, ramp, run, same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def warned():
    return pytest.warns(UserWarning, match="Only what fits is written")


@pytest.mark.parametrize("rows", [2, 3, 5])
def test_a_dynamic_parameter_becomes_a_static_tile(backend, rows):
    @kernel
    def k(p: Rows, out: Rows):
        for _ in pypto.loop(2):
            p[:] = pypto.view(p, [3, 2], [0, 0])
            assert p.shape == [3, 2]
            p[:] = p * 2.0
        out[0:] = p + pypto.sum(p, 0, keepdim=True)

    p, tile = ramp(rows, 2), ramp(rows, 2)[:3] * 4
    with warned():
        same(run(k, p, blank(rows, 2))[:3], tile + tile.sum(0))
    same(p, torch.cat([tile, ramp(rows, 2)[3:]]))


@pytest.mark.parametrize("shape", [(2, 2), (1, 4), (4,), (3, 4)])
def test_nothing_is_written_outside_and_reads_give_the_value(backend, shape):
    @kernel
    def k(v, p, out, corner):
        p[:] = v + 0
        out[:] = p
        corner[0] = p[1, 2]

    memory, v = blank(16, dtype=torch.int32), ramp(2, 3, dtype=torch.int32)
    p, out = memory[: torch.Size(shape).numel()].view(shape), torch.zeros_like(v)
    with warned():
        same(run(k, v, p, out, ints(0)), [6])
    same(out, v)
    same(p.flatten()[:2], [1, 2])
    assert memory[p.numel() :].eq(-1).all()


def test_it_is_carried_and_sees_later_writes(backend):
    @kernel
    def k(x, count, p, twin, out):
        p[:] = x
        for _ in pypto.loop(count[0]):
            p[:] = p + x
        p[3:] = x[0:1]
        twin[0:] = -x[1:2]
        out[:] = p

    p = blank(2)
    with warned():
        same(run(k, ramp(4), ints(2), p, p, blank(4)), [-2, 6, 9, 1])
    same(p, [-2, 6])


def test_the_parameter_is_whole_again_after_a_branch_or_a_store_beyond_the_value(backend):
    @kernel
    def k(x, a: Rows, b: Rows, out):
        if a.shape[0] > 1:
            a[:] = x
        b[:] = x
        b[2:] = x
        out[0], out[1] = a[0:4], b[0:4]

    same(run(k, ramp(2), blank(4), blank(4), blank(2, 4)), [[1, 2, -1, -1], [1, 2, 1, 2]])


def test_a_value_whose_valid_part_is_the_parameter_draws_no_warning(backend):
    @kernel
    def k(x, out):
        x[:] = x[0:8] + 1.0
        out[:] = x * 2.0

    same(run(k, ramp(3), blank(3)), [4, 6, 8])
