"""Compiling takes work in proportion to a kernel's size, in every dimension. A benchmark has the times."""

import cProfile
import itertools
import pstats
import random

import pytest
import torch

import pypto
from benchmarks.compile_time import DIMENSIONS, PRIME, kernel_of
from pypto import DT_FP32, DT_INT64, DYNAMIC, Tensor
from pypto.backends.cpu.codegen import kernels
from pypto.backends.cpu.compiler import schedule_for
from pypto.backends.cpu.llvm import emitter
from pypto.backends.cpu.processor import host
from pypto.backends.scratch import Arena, room_for
from pypto.error import FeError
from pypto.ir import aliasing, traverse
from pypto.ir import nodes as ir
from pypto.ir.expr import MAX_SIZE, as_exprs
from pypto.language import recording
from pypto.passes import pipeline
from pypto.schedule.nodes import Group, Touch
from pypto.schedule.printer import print_schedule
from pypto.tracing.control_flow import forecast

Table, Matrix = Tensor[[DYNAMIC], DT_INT64], Tensor[[DYNAMIC, 16], DT_FP32]
LINEAR = 2.4


def last_schedule():
    program = pypto.get_last_function().kernel.program
    return schedule_for(host(), program, aliasing.disjoint(len(program.parameters)))


def work(name, n):
    """The calls that it takes to trace, interpret, schedule and generate, and the size of what is generated."""
    kernel, arguments = kernel_of(name, n)
    with cProfile.Profile() as profile:
        kernel(*arguments())
        schedule = last_schedule()
        texts = kernels.generate(schedule, host()).text(), print_schedule(schedule)
    return pstats.Stats(profile).total_calls, *map(len, texts)


@pytest.fixture
def growth(monkeypatch):
    """Doubles a kernel twice. Linear work then grows by twice as much the second time, and quadratic by four times."""
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    monkeypatch.setattr(pipeline, "VERIFY_EACH_PASS", False)
    monkeypatch.setattr("pypto.ir.expr.MAX_SIZE", 6)  # so that a few steps reach it

    def measure(name):
        work(name, 2)  # which loads what a first compilation does
        measures = [work(name, n) for n in (12, 24, 48)]
        for small, large in zip(measures[0], measures[2], strict=True):
            assert large < 6 * small
        small, middle, large = (calls for calls, *_ in measures)
        return (large - middle) / (middle - small)

    return measure


@pytest.mark.parametrize("name", DIMENSIONS)
def test_work_grows_in_proportion(name, growth):
    assert growth(name) < LINEAR


def test_one_quadratic_walk_would_be_seen(growth, monkeypatch):
    def with_a_walk_for_each_node(program):
        for _ in program.body:
            traverse.use_counts(program.body)
        return program

    monkeypatch.setattr(pipeline, "OPTIMISATIONS", [*pipeline.OPTIMISATIONS, with_a_walk_for_each_node])
    assert growth("operations") > LINEAR


def searched(s, n):
    low, high = 0, len(s)
    for _ in range(n):
        middle = (low + high) // 2
        low, high = (middle + 1, high) if (s[middle] if middle < len(s) else 0) < 3 else (low, middle)
    return low


def folded(step, start):
    def reference(s, n):
        total = start
        for value in s[:n]:
            total = step(total, value)
        return total

    return reference


@pytest.mark.parametrize(
    ("name", "n", "reference"),
    [
        ("binary_search", 14, searched),
        ("product", 40, folded(lambda t, value: t * (3 - 2 * min(value, 2)), 1)),
        ("hash", 200, folded(lambda h, value: (h * 31 + value) % PRIME, 7)),
        ("running_max", 100, folded(max, 0)),
    ],
)
def test_long_scalar_code_gives_what_python_does(name, n, reference, backend):
    kernel, arguments = kernel_of(name, n)
    s, r, *_ = tensors = arguments()
    kernel(*tensors)
    assert r[0] == reference(s.tolist(), n)
    nodes = ir.walk(last_schedule().program.body)
    assert max(node.value.size for node in nodes if isinstance(node, ir.Set)) < 4 * MAX_SIZE


def test_the_valid_extents_of_views_of_views_stay_small(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    kernel, arguments = kernel_of("views", 60)
    _, _, x, y = tensors = arguments()
    kernel(*tensors)
    assert torch.equal(y[:4], x[:4])
    nodes = ir.walk(pypto.get_last_function().kernel.program.body)
    assert max(node.valid[0].size for node in nodes if isinstance(node, ir.Tile)) <= MAX_SIZE


def test_a_wide_sum_is_cut_into_stages(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    kernel, arguments = kernel_of("tree_of_sums", 64)
    _, _, x, y = tensors = arguments()
    kernel(*tensors)
    assert torch.equal(y[0], x[:64].sum(0))
    groups = (node for node in last_schedule().program.body if isinstance(node, Group))
    assert max(len(stage.reads) for group in groups for stage in group.stages) < 50


@pytest.mark.parametrize(("name", "n"), [("hash", 150), ("stores_in_a_loop", 60)])
def test_llvm_is_given_no_long_block(name, n, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    kernel, arguments = kernel_of(name, n)
    kernel(*arguments())
    assert max(block.count("\n") for block in kernels.generate(last_schedule(), host()).text().split(":\n")) < (
        2 * emitter.LONG_BLOCK
    )


def test_a_slice_at_a_large_offset_has_a_static_length(backend):
    @pypto.frontend.jit
    def kernel(s: Table, x: Matrix, y: Matrix):
        at, values = 0, [s[j] for j in range(70)]
        for j, value in enumerate(values):
            if j < 28:
                y[2 * j :, :] = x[at * 2 + value * 2 : (at + value + 1) * 2, :]
            at = at + value

    s, x, y = torch.ones(70, dtype=torch.int64), torch.randn(150, 16), torch.zeros(150, 16)
    kernel(s, x, y)
    assert torch.equal(y[:56], x[2:58])


def test_a_large_scalar_outlives_a_loop_that_it_does_not_depend_on_and_hides_no_counter(backend):
    @pypto.frontend.jit
    def kernel(s: Table, r: Table, x: Matrix, y: Matrix):
        values = [s[j] for j in range(70)]
        for i in pypto.loop(4):
            y[sum(values, i * 2) :, :] = x[i * 2 : i * 2 + 2, :]
        r[0] = sum(values)

    s, r, x, y = torch.ones(70, dtype=torch.int64), torch.zeros(1).long(), torch.randn(8, 16), torch.zeros(80, 16)
    kernel(s, r, x, y)
    assert r[0] == 70 and torch.equal(y[70:78], x)
    (nest,) = last_schedule().nests.values()
    assert not any(isinstance(node, Touch) for node in ir.walk([nest.inspector]))


def test_a_result_may_have_a_size_that_is_a_large_expression(backend):
    @pypto.frontend.jit
    def kernel(x: Matrix) -> Tensor:
        rows = 0
        for j in range(2, 32):
            rows = rows + x.shape[0] // j
        out = pypto.tensor([rows, 16], DT_FP32)
        for i in pypto.loop(rows):
            out[i:, :] = x[0:1, :]
        return out

    x = torch.randn(9, 16)
    assert torch.equal(kernel(x), x[:1].expand(sum(9 // j for j in range(2, 32)), 16))


def test_locals_of_run_time_size_take_no_recursion():
    @pypto.frontend.jit
    def kernel(s: Table, r: Table):
        at = 0
        for _ in range(400):
            at = pypto.tensor([s[0]], DT_INT64)[at] + 1
        r[0] = at

    kernel(torch.tensor([3]), r := torch.tensor([0]))
    assert r[0] == 1


def test_more_arguments_than_ctypes_takes_are_passed_and_tested_for_overlap():
    namespace = {"Table": Table}
    exec(f"def kernel({', '.join(f't{n}: Table' for n in range(520))}): " + "; ".join(
        f"t{519 - n}[0] = t{n}[0] + t{n}.shape[0]" for n in range(10)
    ), namespace)  # fmt: skip
    kernel = pypto.frontend.jit(namespace["kernel"])
    for shares in (False, False, True):  # cold, warm, and with a write that a later statement reads
        tensors = [torch.full((n % 3 + 1,), n) for n in range(520)]
        tensors[519] = tensors[1] if shares else tensors[519]
        kernel(*tensors)
        assert [tensors[n][0] for n in (519, 518, 510)] == [1, 3, 10]
        tensors[0][0] = 40
        kernel(*tensors)
        assert tensors[518][0] == (43 if shares else 3)


def test_overlaps_are_those_of_every_pair():
    rng = random.Random(0)
    for _ in range(500):
        starts, sizes, written = ([rng.randrange(limit) for _ in range(6)] for limit in (20, 7, 2))
        groups = [{n} for n in range(6)]
        for a, b in itertools.combinations(range(6), 2):
            if (written[a] or written[b]) and starts[a] < starts[b] + sizes[b] and starts[b] < starts[a] + sizes[a]:
                for member in (joined := groups[a] | groups[b]):
                    groups[member] = joined
        expected = [(min(x), min(m for m in x if starts[m] == starts[n])) for n, x in enumerate(groups)]
        assert [(x.group, x.origin) for x in aliasing.classify(starts, sizes, written)] == expected


def test_each_buffer_takes_the_first_room_that_is_free_for_its_life():
    rng, arena = random.Random(0), Arena()
    births = sorted(rng.randrange(100) for _ in range(200))
    lives = {ir.Buffer("b", DT_FP32, as_exprs([rng.randint(1, 99)])): (x, x + rng.randrange(9)) for x in births}
    arena.pack(lives)
    placed = []
    for buffer, (birth, death) in lives.items():
        taken, size = (
            [(start, end) for start, end, last in placed if last >= birth],
            room_for(buffer.shape, buffer.dtype),
        )
        free = (at for at in (0, *(end for _, end in taken)) if all(at + size <= a or b <= at for a, b in taken))
        offset = min(free)
        assert arena.offsets[buffer] == offset
        placed.append((offset, offset + size, death))


def too_long(x, count):
    for _ in range(1000):
        for _ in range(20):
            x = count(x + 1.0)


def endless(x, count):
    while True:
        x = count(x + 1.0)


def stops_in_time(x, count):
    for j in range(10**30):
        if j == 300:
            break
        x = count(x + 1.0)


def slows_down(x, count):
    for j in range(1000):
        for _ in range(j, 40):
            x = count(x + 1.0)


def slows_down_late(x, count):
    for j in range(1000):
        for _ in range(min(5, 100 - j)):
            x = count(x + 1.0)


def waits_less_and_less(x, count):
    left = 300
    for _ in range(10_000):
        while left > 0:
            x, left = count(x + 1.0), left - 1
            break


def runs_out_of_items(x, count):
    weights = [1.0] * 300
    try:
        for j in range(10**9):
            x = count(x + weights[j])
    except IndexError:
        pass


def runs_out_of_work(x, count):
    steps = [lambda: count(x + 1.0)] * 300 + [lambda: None] * 10_000
    for j in range(len(steps)):
        steps[j]()


@pytest.mark.parametrize(
    ("body", "fits"),
    [
        *((too_long, 0), (endless, 0), (stops_in_time, 300), (slows_down, 820), (slows_down_late, 490)),
        *((waits_less_and_less, 300), (runs_out_of_items, 300), (runs_out_of_work, 300)),
    ],
)
def test_a_loop_is_refused_early_if_it_is_bound_to_pass_the_limit(body, fits, monkeypatch):
    monkeypatch.setattr(recording, "MAX_NODES", 5000)
    monkeypatch.setattr(forecast, "_EVIDENCE", 200)
    steps = []

    def count(x):
        steps.append(None)
        return x

    @pypto.frontend.jit
    def kernel(x: Tensor):
        body(x, count)

    if fits:
        kernel(torch.ones(1))
        assert len(steps) == fits
    else:
        with pytest.raises(FeError, match=f"(?s)grown past 5000 operations.*in {body.__name__}"):
            kernel(torch.ones(1))
        assert len(steps) < 150
