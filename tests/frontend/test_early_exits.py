"""`break`, `continue`, `return` and `while` on run-time values, and run-time floats. Plain Python is the oracle."""

import math
import types

import pytest
import torch

import pypto
from pypto.error import FeError
from tests.language.support import FP32, Rows, blank, ints, kernel, ramp, run, same

RUN_TIME = types.SimpleNamespace(loop=pypto.loop, unrolled=lambda n: pypto.loop_unroll(n, unroll_list=[4, 2]))
PLAIN = types.SimpleNamespace(loop=range, unrolled=lambda n: ((i, 1) for i in range(n)))


def finds(on, x, n):
    for i in on.loop(n):
        if x[i] < 0:
            return i
    return -1


def keeps_the_index(on, x, n):
    i = 0
    for i in on.loop(n):
        if x[i] > 2:
            break
    else:
        i = 100
    return i


def skips(on, x, n):
    total = 0
    for i in on.loop(n):
        if x[i] > 0:
            if i % 2:
                continue
            total += 100
        total += x[i]
    return total


def leaves_two_loops(on, x, n):
    count = 0
    for i in on.loop(n):
        for j in on.loop(n):
            if j > i:
                break
            if x[i] + x[j] == 1.5:
                return count, x[j]
            count += 1
        else:
            continue
        count += 10
    return count, 0


def stops_at_once(on, x, n):
    last = -1.0
    for i in on.loop(n):
        last = x[i]
        break
    return last


def unrolls(on, x, n):
    scale = 1.0
    for k in [0, 1, 2, 3]:
        if x[k] < 0 or k >= n:
            break
        if x[k] == 1:
            continue
        scale *= 0.5
    return scale, k


def in_chunks(on, x, n):
    total = 0.0
    for i, k in on.unrolled(n):
        for step in range(k):
            total += x[i + step]
            if total > 4:
                break
        else:
            continue
        break
    return total


def takes_a_root(on, x, n):
    guess, error, steps = 1.0, math.inf, 0
    while error > 1e-9 and steps < 3 * n:
        better = (guess + (abs(x[0]) + 2) / guess) / 2
        guess, error, steps = better, abs(better - guess), steps + 1
    return guess, steps


def counts_down(on, x, n):
    total = 0
    while (n := n - 1) >= 0:
        if x[n] == 1:
            continue
        if x[n] < -1:
            break
        total += n
    else:
        total += 0.25
    return total


def repeats(on, x, n):
    state = types.SimpleNamespace(sums=[0.5, 0])
    while True:
        try:
            state.sums[0] *= 3
            if state.sums[0] > n:
                return tuple(state.sums)
        finally:
            state.sums[1] += 1


def chooses(on, x, n):
    a = 0.25 if n > 2 else 1
    b = x[0] or (x[1] and -x[2])
    return a, b, not x[0], -1 < x[1] <= 2.5, n == 3.0, max(x[0], n, 1.5), min(0, x[1])


def computes(on, x, n):
    a, b = x[1], abs(x[2]) + 1
    whole = int(a * 1.3), round(a), math.floor(-a), math.ceil(a), abs(n - 4), math.isfinite(a), math.isnan(a)
    return *whole, a // 0.75, -a % 0.75, 7 % b, n // 2.0, 2**a, b**2, math.sqrt(n), math.log(b, 2), float(n) / 2


PROGRAMS = [
    *(finds, keeps_the_index, skips, leaves_two_loops, stops_at_once, unrolls, in_chunks),
    *(takes_a_root, counts_down, repeats, chooses, computes),
]
INPUTS = [([1, 0.5, 2, 1, 3, -1, 2], 7), ([0, 2.5, -2, 1, 0, 0, 0], 3), ([-3, 1, 1, 1, 1, 1, 1], 0), ([1] * 7, 5)]


def results(on, x, n):
    returned = [program(on, x, n) for program in PROGRAMS]
    return [value for each in returned for value in (each if isinstance(each, tuple) else [each])]


@kernel
def all_programs(x, n, out):
    for place, value in enumerate(results(RUN_TIME, x, n[0])):
        out[place] = value


@pytest.mark.filterwarnings("error")
def test_they_do_what_python_does(backend):
    for x, n in INPUTS:
        expected = torch.tensor(results(PLAIN, x, n), dtype=torch.float64)
        actual = run(all_programs, torch.tensor(x, dtype=torch.float32), ints(n), torch.empty_like(expected))
        torch.testing.assert_close(actual, expected, rtol=1e-15, atol=0)


@kernel
def shrinks(x: Rows, steps: Rows):
    for row in pypto.loop(x.shape[0]):
        tile = x[row]
        for count in pypto.loop(10**15):
            if count > 0 and pypto.amax(tile, -1) < 1.0:
                break
            tile = tile * 0.5
        x[row, :], steps[row] = tile, count


def test_a_loop_really_stops(backend):
    x = torch.tensor([[3.0, 12.0], [0.5, 0.25]])
    same(run(shrinks, x, ints(0, 0)), [4, 1])
    same(x, [[0.1875, 0.75], [0.25, 0.125]])


def test_the_loop_around_one_that_stops_stays_parallel():
    lines = str(shrinks.explain(ramp(2, 2), ints(0, 0))).splitlines()
    outer, inner = (line for line in lines if "iterations" in line)
    assert "parallel" in outer and "at most" in inner and "in order" in inner


def test_a_loop_that_only_continues_stays_parallel():
    @kernel
    def k(x: Rows, out: Rows):
        for row in pypto.loop(x.shape[0]):
            if pypto.sum(x[row], -1).item() > 5:
                if row > 1:
                    continue
                out[row, 0] = 0
            out[row, :] = x[row]

    same(run(k, ramp(3, 2), blank(3, 2)), [[1, 2], [3, 4], [-1, -1]])
    assert "in order" not in str(k.explain(ramp(3, 2), blank(3, 2)))


def test_a_kernel_returns_from_its_loop_and_a_helper_returns_a_tensor(backend):
    def first_large(x):
        for i in pypto.loop(3):
            if x[i, 0] > 2:
                return x[i] * 2.0
        return pypto.zeros(2)

    @kernel
    def k(x, out):
        for i in pypto.loop(3):
            out[i, :] = first_large(x)
            if x[i, 1] == 4:
                return
        out[0, 0] = pypto.sum(x[0], 0)

    same(run(k, ramp(3, 2), blank(3, 2)), [[6, 8], [6, 8], [-1, -1]])
    same(run(k, -ramp(3, 2), blank(3, 2)), [[-3, 0], [0, 0], [0, 0]])


def test_a_check_follows_them_and_a_target_reports_them():
    assert not shrinks.check(ramp(2, 2), ints(0, 0))
    report = str(shrinks.check(ramp(2, 2), ints(0, 0), target="DAV_2201"))
    assert "`break`" in report and "a tensor as a scalar" in report

    @kernel
    def k(out):
        unwritten = pypto.tensor([2], FP32)
        unwritten[1] = 1.0
        for i in pypto.loop(2):
            if unwritten[i] == 0:
                break
            out[i] = 1

    assert "bounds a loop" in str(k.check(ints(0, 0)))


def test_a_float_prints(backend, capfd):
    @kernel
    def k(x):
        pypto.debug_print("half", x[0] / 2, [x[1]])

    k(ramp(2))
    assert capfd.readouterr().out == "half 0.5 [2.]\n"


def test_what_a_generator_does_out_of_sight_is_reported():
    def writing(n):
        for i in pypto.loop(2):
            yield i
            n[0] = i

    def choosing(n):
        for i in pypto.loop(2):
            if n[0] == i:
                continue
            yield i

    @kernel
    def breaks(n, generator=None):
        for i in generator(n):
            if i == 0:
                break

    @kernel
    def sums(n):
        total = n + 0
        for _ in choosing(n):
            total = total + n
        n[:] = total

    for generator, message in (writing, "writes a tensor after"), (choosing, "yields under"):
        with pytest.raises(FeError, match=message):
            breaks(ints(1), generator)
    with pytest.raises(FeError, match="would change `total`"):
        sums(ints(1))


def test_asking_whether_a_search_returned_nothing():
    def search(n):
        for i in pypto.loop(2):
            if n[i] > 0:
                return i
        return None

    @kernel
    def k(n):
        found = search(n)
        n[0] = 9 if found is None else found

    assert [run(k, ints(0, last))[0] for last in (1, 0)] == [1, 9]
