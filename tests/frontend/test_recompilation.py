import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pypto
from tests.language.support import FP32, Rows, blank, kernel, launch, ramp, run, same

FACTOR = 2.0


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


@pytest.fixture
def compiles():
    """Calls one kernel, and says whether that compiled it."""
    traces = []

    @kernel
    def k(x: Rows, constant=None):
        traces.append(x)

    def call(*arguments):
        before = len(traces)
        k(*arguments)
        return len(traces) > before

    return call


def test_dtype_rank_and_static_sizes_make_a_variant(compiles):
    assert all(compiles(x) for x in (ramp(1, 2), ramp(1, 3), ramp(1, 2, 1), ramp(1, 2).half()))
    with pypto.options(pass_options={"enable_slice": True}):
        assert not any(compiles(x) for x in (ramp(9, 2), ramp(0, 3), ramp(5, 2).half()))


@dataclasses.dataclass
class Tiling:
    rows: int = 1


@dataclasses.dataclass
class OtherTiling:
    rows: int = 1


def test_constants_are_compared_by_value(compiles):
    def constants():
        large = np.zeros(5000)
        numbers = [1, 1.0, True, 0.0, -0.0, np.float32(1), large, large + (np.arange(5000) == 2500)]
        return [*numbers, [1], (1,), {"a": [1]}, {"a": [2]}, FP32, torch.half, np.half, Tiling(), Tiling, OtherTiling]

    assert all(compiles(ramp(1), constant) for constant in constants())
    assert not any(compiles(ramp(1), constant) for constant in constants())


def test_a_mutated_dataclass_recompiles_and_a_plain_object_goes_by_identity(compiles):
    tiling, plain = Tiling(), object()
    assert [compiles(ramp(1), tiling), compiles(ramp(1), tiling)] == [True, False]
    tiling.rows = 2
    assert [compiles(ramp(1), each) for each in (tiling, plain, plain, object())] == [True, True, False, True]


def scaled(x):
    return x * FACTOR


def test_rebinding_a_global_of_a_helper_recompiles(monkeypatch):
    @kernel
    def k(x, out):
        out[:] = scaled(x)

    for factor in (2.0, 2.0, 3.0, 2.0):
        monkeypatch.setattr(sys.modules[__name__], "FACTOR", factor)
        same(run(k, ramp(1), blank(1)), [factor])


def test_a_global_that_is_not_read_never_recompiles(monkeypatch):
    traces = []

    @kernel
    def k(x):
        traces.append(x.shape)

    for value in (1, 2):
        monkeypatch.setitem(globals(), "shape", value)
        k(ramp(1))
    assert traces == [[1]]


def test_closure_values_are_those_of_each_factory_run_and_follow_rebinding():
    def make(shift):
        def change(new):
            nonlocal shift
            shift = new

        @kernel
        def k(out):
            out[:] = pypto.full([1], shift[0], FP32)

        return k, change

    (first, change), (second, _) = make((1.0,)), make((2.0,))
    assert [run(k, blank(1)).item() for k in (first, second, first)] == [1, 2, 1]
    change((5.0,))
    assert [run(k, blank(1)).item() for k in (first, second)] == [5, 2]


def test_a_counter_that_the_kernel_itself_rebinds_does_not_recompile():
    traces = 0

    @kernel
    def k(x):
        nonlocal traces
        traces += 1

    k(ramp(1))
    k(ramp(1))
    assert traces == 1


def test_the_cache_can_be_cleared(compiles):
    compiles(ramp(1))
    pypto.frontend.parser.entry.JitCallableWrapper._kernel_module_cache.clear()
    assert compiles(ramp(1))


def test_threads_compile_and_call_at_once(backend):
    @kernel
    def shared(x, out, times=1):
        total = x * 0.0
        for i in pypto.loop(times):
            if i >= 0:
                total = total + x
        out[:] = total

    def work(number):
        x, out = pypto.tensor([2], FP32), pypto.tensor([2], FP32)
        with pypto.function("own", x, out):
            out[:] = x + float(number % 2)
        built = launch(ramp(2), blank(2))
        return built.tolist(), run(shared, ramp(2), blank(2), times=2 + number % 3).tolist()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(work, range(12)))
    finally:
        sys.setswitchinterval(interval)
    assert results == [([1 + n % 2, 2 + n % 2], [2 + n % 3, 4 + n % 3 * 2]) for n in range(12)]
