"""Overhangs, indices out of range, broken promises of independence, and outputs that are never written."""

import pytest
import torch
from checker.blaming import blamed, check

import pypto
from pypto import DT_FP32


def test_a_store_that_overhangs():
    def faulty(out):
        for i in pypto.loop(3):
            out[0:, i * 4 :] = pypto.ones(2, 4)  # <-

    def masked(out):
        for i in pypto.loop(3):
            out[0:, i * 4 :] = pypto.full([2, 4], 1, DT_FP32, valid_shape=[2, 10 - i * 4])

    assert "[0, 10], outside `out`" in blamed(check(faulty, torch.zeros(2, 10)), "overhang", (2,)).message
    assert check(masked, torch.zeros(2, 10)) == []


@pytest.mark.parametrize("source", [lambda x: x, lambda x: x * 2.0], ids=["argument", "tile"])
@pytest.mark.parametrize("stray", [-1, 4])
def test_a_gather_out_of_range(source, stray):
    def faulty(x, index, out):
        out[:] = pypto.gather(source(x), 0, index)  # <-

    def masked(x, index, out):
        out[:] = pypto.where(pypto.arange(3) != 1, pypto.gather(source(x), 0, index), 0.0)

    tensors = torch.rand(4), torch.tensor([0, stray, 3]), torch.zeros(3)
    assert f"gathers [{stray}]" in blamed(check(faulty, *tensors), "index").message
    assert check(masked, *tensors) == []


def test_a_scatter_out_of_range():
    def kernel(rows, index, count, out):
        pypto.index_add_(out, 0, pypto.view(index, [2], [0], valid_shape=[count[0]]), rows)  # <-

    rows, index = torch.rand(2, 3), torch.tensor([1, -1])
    blamed(check(kernel, rows, index, torch.tensor([2]), torch.zeros(4, 3)), "index")
    assert check(kernel, rows, index, torch.tensor([1]), torch.zeros(4, 3)) == []


@pytest.mark.parametrize(("cache", "rows"), [((6, 4), (2, 4)), ((2, 3, 1, 4), (1, 2, 1, 4))])
def test_scatter_update_skips_negative_rows_only(cache, rows):
    def kernel(cache, index, rows, out):
        out[:] = pypto.scatter_update(cache, -2, index, rows)  # <-

    cache, rows = torch.zeros(cache), torch.rand(rows)
    assert check(kernel, cache, torch.tensor([[5, -1]]), rows, cache) == []
    blamed(check(kernel, cache, torch.tensor([[6, -1]]), rows, cache), "index")


def test_parallel_iterations_that_write_the_same_elements():
    def kernel(x, step, out):
        for i in pypto.loop(1, 4, parallel=True):
            out[i * step[0] :] = x[i : i + 4]  # <-

    finding = blamed(check(kernel, torch.rand(8), torch.tensor([3]), torch.zeros(16)), "race", (2,))
    assert "as index 1 of the parallel loop" in finding.message
    assert check(kernel, torch.rand(8), torch.tensor([4]), torch.zeros(16)) == []
    assert check(kernel, torch.rand(8), torch.tensor([1]), torch.zeros(16)) == []  # they agree where they overlap


def test_parallel_iterations_that_read_what_others_write():
    def kernel(x, out):
        for i in pypto.loop(3, parallel=True):
            out[i:] = x[i : i + 1] + 1.0  # <-

    memory = torch.rand(4)
    assert "reads what index 0" in blamed(check(kernel, memory[:3], memory[1:]), "race", (1,)).message
    assert "overwrites what index 0" in blamed(check(kernel, memory[1:], memory[:3]), "race", (1,)).message
    assert check(kernel, memory, memory) == []


def test_state_carried_round_a_parallel_loop():
    def tensor(x, out):
        total = pypto.zeros(1)
        for i in pypto.loop(4, parallel=True):
            total[:] = total + x[i : i + 1]  # <-
        out[0:] = total

    def scalar(x, out):
        at = 0
        for i in pypto.loop(4, parallel=True):  # <-
            out[at:] = x[i : i + 1]
            at = at + 1

    for kernel in tensor, scalar:
        blamed(check(kernel, torch.rand(4), torch.zeros(4)), "race", (1,))


def test_private_scratch_and_atomic_sums_are_independent():
    def kernel(x, out, total):
        scratch, acc = pypto.tensor([8], DT_FP32), pypto.tensor([4], DT_FP32)
        for i in pypto.loop(3, parallel=True):
            scratch[0:] = x[i * 4 : i * 4 + 4]
            acc[:] = pypto.zeros(4)
            for _ in pypto.loop(2):
                acc[:] = acc + scratch[0:4]
            out[i * 4 :] = acc
            pypto.atomic_add(acc, [0], total)

    assert check(kernel, torch.rand(12), torch.zeros(12), torch.zeros(4)) == []


def test_a_name_that_each_parallel_iteration_starts_afresh():
    def kernel(x, out):
        total, count = pypto.zeros(1), 0
        for i in pypto.loop(3, parallel=True):
            for j in pypto.loop(2):
                if pypto.is_loop_begin(j):
                    total, count = x[i : i + 1], 1
                else:
                    total, count = total + x[j : j + 1], count + 1
            out[i * count :] = total

    assert check(kernel, torch.rand(3), torch.zeros(6)) == []


def test_parallel_assembles_that_overlap():
    def listed(x, offset, out):
        pypto.assemble([(x, [0]), (x, [offset[0]])], out, parallel=True)  # <-

    def looped(x, offset, out):
        for i in pypto.loop(2):
            pypto.assemble(x, [i * offset[0]], out, parallel=True)  # <-

    def refilled(x, offset, out):
        scratch = pypto.tensor([4], DT_FP32)
        for i in pypto.loop(2):
            pypto.assemble(x + pypto.full([1], i, DT_FP32), [0], scratch, parallel=True)
            out[i * offset[0] :] = scratch

    apart, close = ((torch.rand(4), torch.tensor([offset]), torch.zeros(8)) for offset in (4, 3))
    blamed(check(listed, *close), "race")
    blamed(check(looped, *close), "race", (1,))
    assert check(listed, *apart) == check(looped, *apart) == check(refilled, *close) == []


def test_a_rebound_output():
    def faulty(x, out):
        out = out + x  # <-

    def mended(x, out):
        x = x + 1.0
        out[:] = x

    assert blamed(check(faulty, torch.rand(4), torch.zeros(4)), "rebound").advice == "Use `out[:] = ...`"
    assert check(mended, torch.rand(4), torch.zeros(4)) == []
