"""Random kernels must do what the same text does as plain Python, with loops and branches really running."""

import linecache

import pytest

import pypto
from tests.fuzz import python_kernels
from tests.fuzz.python_kernels import EAGER, Eager, Writer, arguments


def define(text, module, filename):
    namespace = {"pypto": module}
    exec(compile(text, filename, "exec"), namespace)
    return namespace["kernel"]


def check(text, run):
    for table in [(0, 1), (2, 0), (3, 2)]:
        actual, expected = arguments(table), arguments(table)
        define(text, EAGER, "<model>")(*map(Eager, expected))
        run(*actual)
        assert [each.tolist() for each in actual] == [each.tolist() for each in expected], text


def check_jit(seed, monkeypatch):
    text, filename = Writer(seed, rebinding=True).program(), f"<program {seed}>"
    monkeypatch.setitem(linecache.cache, filename, (len(text), None, text.splitlines(True), filename))
    check(text, pypto.jit(define(text, pypto, filename)))


def check_builder(seed):
    text = Writer(seed, rebinding=False).program()
    declared = [pypto.tensor(list(each.shape), pypto.DT_INT32) for each in arguments((0, 0))]
    with pypto.function("random", *declared):
        define(text, pypto, "<string>")(*declared)
    check(text, lambda *tensors: pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, tensors)))


@pytest.mark.parametrize("seed", range(15))
def test_jit(backend, seed, monkeypatch):
    check_jit(seed, monkeypatch)


@pytest.mark.parametrize("seed", range(8))
def test_builder(backend, seed):
    check_builder(seed)


def test_many_more_on_the_interpreter(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    for seed in [*range(100, 120), 180, 1091, 2233]:
        check_jit(seed, monkeypatch)


def test_with_objects_helpers_and_changing_settings(backend):
    seeds = [*range(40), 2234] if backend == "interpreter" else range(40, 46)
    outcomes = [python_kernels.outcome(seed) for seed in seeds]
    assert outcomes.count("agreed") >= 0.6 * len(seeds)
