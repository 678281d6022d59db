"""A process that compiles on one thread while it calls or forks on another, and that never ends."""

import contextlib
import functools
import gc
import multiprocessing
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import pytest
import torch

import pypto
from pypto import Tensor
from pypto.backends.cpu.codegen import kernels
from pypto.frontend import variants
from pypto.runtime import kernel as runtime
from pypto.runtime import launches, routing
from pypto.schedule import nodes

jit = pypto.frontend.jit
SETTINGS = None
PATIENCE = 60  # seconds, which only a failure takes

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def cpu_backend(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")


def adder(on_trace=lambda amount: None):
    @jit
    def add(x: Tensor, amount):
        on_trace(amount)
        x[:] = x + amount if amount else x  # Python looks at it, so each is a variant

    return add


def added(kernel, amount):
    x = torch.zeros(4)
    kernel(x, amount)
    return x[0].item()


class Stall:
    """Stops one thread, once, in a function of the test's choice."""

    def __init__(self):
        self._has_arrived, self._may_leave = threading.Event(), threading.Event()

    def __call__(self, *_):
        if threading.current_thread().name == "stalled" and not self._has_arrived.is_set():
            self._has_arrived.set()
            self._may_leave.wait(2 * PATIENCE)

    def ahead_of(self, function):
        return lambda *arguments: self() or function(*arguments)

    @contextlib.contextmanager
    def holding(self, function, *arguments):
        thread = threading.Thread(target=function, args=arguments, name="stalled")
        thread.start()
        try:
            assert self._has_arrived.wait(PATIENCE)
            yield
        finally:
            self._may_leave.set()
            thread.join()


def succeeds_in_child(check):
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not check()), daemon=True)
    child.start()
    child.join(PATIENCE)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize(("place", "amount"), [("trace", 101.5), ("passes", 102.5), ("code", 103.5)])
def test_neither_a_call_nor_a_child_waits_for_a_compile(place, amount, monkeypatch):
    stall = Stall()
    kernel, compiled = adder(stall.__call__ if place == "trace" else bool), list(range(12))
    assert [added(kernel, each) for each in compiled] == compiled
    if place == "passes":
        cost = vars(nodes.Stage)["cost"]
        assert isinstance(cost, functools.cached_property)
        monkeypatch.setattr(cost, "func", stall.ahead_of(cost.func))
    elif place == "code":
        monkeypatch.setattr(kernels, "generate", stall.ahead_of(kernels.generate))
    with ThreadPoolExecutor(1) as pool, stall.holding(added, kernel, amount):
        assert pool.submit(lambda: adder() and [added(kernel, each) for each in compiled]).result(PATIENCE) == compiled
        assert succeeds_in_child(lambda: added(kernel, amount) == amount)


@pytest.mark.parametrize("place", ["llvm", "import"])
def test_a_fork_lets_a_call_into_llvm_or_an_import_finish(place, monkeypatch):
    has_begun, finished = threading.Event(), []

    def linger():
        if not has_begun.is_set():
            has_begun.set()
            time.sleep(0.1)
            finished.append(place)

    kernel, callbacks = adder(), (linger, bool)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        if place == "llvm":
            llvm.ffi.register_lock_callback(*callbacks)
            stack.callback(llvm.ffi.unregister_lock_callback, *callbacks)
            pool.submit(added, kernel, 1.0)
        else:
            monkeypatch.setattr(routing, "require_triton", lambda: linger() or sys.exit())
            pool.submit(routing.load, routing.Route("triton", routing.HOST))
        assert has_begun.wait(PATIENCE)
        assert succeeds_in_child(lambda: finished and added(kernel, 2.0) == 2)


def test_dropping_code_does_not_wait_for_llvm():
    kernel, stall = adder(), Stall()
    added(kernel, 1.0)
    executable = weakref.ref(pypto.get_last_function().kernel)
    added(adder(), 1.0)
    llvm.ffi.register_lock_callback(stall, bool)
    try:
        with ThreadPoolExecutor(1) as pool, stall.holding(llvm.get_process_triple):
            pool.submit(lambda: kernel.forget() or gc.collect()).result(PATIENCE)
            assert executable() is None
    finally:
        llvm.ffi.unregister_lock_callback(stall, bool)


@pytest.mark.filterwarnings("ignore:`add` keeps compiling")
def test_the_least_recently_used_variant_makes_room(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    monkeypatch.setattr(variants, "MAX_PER_KERNEL", 12)
    traces = []
    kernel, amounts = adder(traces.append), [each for other in range(1, 30) for each in (0, other)] + [29, 20, 1]
    assert [added(kernel, each) for each in amounts] == amounts
    assert traces == [0, 1, *range(1, 30), 1]  # the first change is traced with a proxy too


def test_kernels_share_one_limit_and_a_warm_one_keeps_its_place(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    monkeypatch.setattr(variants, "_caches", weakref.WeakSet())
    monkeypatch.setattr(variants, "MAX_PER_PROCESS", 8)
    traces = []
    busy, *idle = (adder(traces.append) for _ in range(21))
    for amount, kernel in [*enumerate(idle, 1), (20, idle[-1]), (1, idle[0])]:
        assert (added(busy, 0), added(kernel, amount)) == (0, amount)
    assert traces == [*range(21), 1]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts the mappings in /proc")
def test_code_is_unloaded_unless_a_launch_still_holds_it(monkeypatch):
    def executable_bytes():
        lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
        spans = (fields[0].split("-") for fields in lines if "x" in fields[1] and len(fields) == 5)
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    monkeypatch.setattr(variants, "MAX_PER_KERNEL", 1)
    kernel, x, captured = adder(), torch.zeros(4), []
    with monkeypatch.context() as patch:
        patch.setattr(launches.thread, "hook", captured.append)
        kernel(x, 0.5)
    assert [added(kernel, each) for each in range(3)] == [0, 1, 2]
    before = executable_bytes()
    assert all(added(kernel, each % 3) == each % 3 for each in range(40))
    assert executable_bytes() <= before
    captured[0].run()
    assert x.tolist() == [0.5] * 4


def test_the_executables_of_a_variant_are_bounded(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    monkeypatch.setattr(runtime, "MAX_EXECUTABLES", 2)

    @jit
    def copy(x: Tensor, out: Tensor):
        out[:] = x + 1.0

    for shift in (0, 1, 4, 0):
        memory = torch.zeros(8)
        copy(memory[:4], memory[shift : shift + 4])
        assert memory.tolist() == [0] * shift + [1] * 4 + [0] * (4 - shift)
    assert len(pypto.get_last_function().kernel._executables) == 2


class Settings:
    def __init__(self, amount):
        self.amount = amount

    def __getitem__(self, _):
        return self.amount


@pytest.fixture
def use_settings(monkeypatch):
    """Calls one kernel with the global rebound, and gives how often it has been traced."""
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    traces = []
    note = traces.append

    @jit
    def kernel(x: Tensor, _):
        note(None)
        x[:] = x + SETTINGS[0].amount

    def use(settings):
        globals()["SETTINGS"] = settings
        assert added(kernel, None) == settings[0].amount
        return len(traces)

    yield use
    globals()["SETTINGS"] = None


@pytest.mark.parametrize(("holder", "most"), [(Settings, 1), (lambda x: [x], 1 + variants.MAX_STALE)])
def test_old_globals_are_let_go(use_settings, holder, most):
    alive = weakref.WeakSet()
    for amount in range(20):
        alive.add(settings := Settings(amount))
        use_settings(holder(settings))
    gc.collect()
    assert len(alive) <= most


def test_globals_that_take_turns_are_compiled_twice_at_most(use_settings):
    turns = [Settings(Settings(amount)) for amount in range(12)]
    assert [use_settings(each) for each in turns * 4][-1] <= 2 * len(turns)
