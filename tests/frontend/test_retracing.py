"""How many times a kernel's Python runs in a compile, and why."""

import logging
import time
import types

import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor, from_torch
from pypto.error import FeError, PyptoWarning
from pypto.tracing.retracing import Retrace

X = torch.arange(8.0)
STATE = types.SimpleNamespace(calls=0, rate=None)
LARGE = [types.SimpleNamespace(n=0) for _ in range(300)]
shadowed = 0


@pytest.fixture
def reasons(monkeypatch, caplog):
    """Calls a kernel, and gives the logged reasons, or None if it did not run. It must run once more than those."""
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    caplog.set_level(logging.DEBUG, "pypto.tracing")

    def call(kernel, *arguments):
        caplog.clear()
        kernel(*arguments)
        if not caplog.messages:
            return None
        found = [reason.name for each in caplog.messages for reason in Retrace if each.endswith(f"({reason.name})")]
        assert caplog.messages.count("runs") == len(found) + 1
        return found

    return call


def count_run():
    logging.getLogger("pypto.tracing").handle(logging.makeLogRecord({"msg": "runs", "levelno": logging.DEBUG}))


class Bodies:
    def straight(x, out):
        out[0] = x[0] * 2.0

    def branch_and_writes_in_place(x, out):
        for i in pypto.loop(x.shape[0]):
            value = x[i] if x[i] > 2 else 0.0
            out[0] = out[0] + value

    def carried_name(x, out):
        total = 0.0
        for i in pypto.loop(x.shape[0]):
            total += x[i]
        out[0] = total

    def attribute_in_a_branch(x, out):
        state = types.SimpleNamespace(n=1)
        if x[1] > 0:
            state.n = 2
        out[0] = state.n

    def carried_attribute(x, out):
        state = types.SimpleNamespace(n=0)
        for _ in pypto.loop(x.shape[0]):
            state.n += 1
        out[0] = state.n

    def part_of_a_large_object(x, out):
        if x[1] > 0:
            LARGE[7].n = 2
        out[0] = LARGE[7].n

    def large_object_with_no_statement(x, out):
        LARGE[8].mark = object()
        out[0] = 1

    def first_set_in_the_loop(x, out):
        for i in pypto.loop(x.shape[0]):
            if i == 0:  # noqa: SIM108
                total = x[0:1]
            else:
                total = total + x[i : i + 1]
        out[:] = total

    def clock(x, out):
        out[0] = len([time.time()])

    def clock_and_carried_name(x, out):
        total = len([time.time()])
        for _ in pypto.loop(x.shape[0]):
            total += 1
        out[0] = total

    def counter(x, out):
        STATE.calls += 1
        out[0] = 1


@pytest.mark.parametrize(
    ("body", "value", "expected"),
    [
        (Bodies.straight, 0, []),
        (Bodies.branch_and_writes_in_place, 25, []),
        (Bodies.carried_name, 28, ["CARRIED_STATE"]),
        (Bodies.attribute_in_a_branch, 2, ["CARRIED_STATE"]),
        (Bodies.carried_attribute, 8, ["CARRIED_STATE"] * 2),
        (Bodies.part_of_a_large_object, 2, ["CARRIED_STATE"] * 2),
        (Bodies.large_object_with_no_statement, 1, []),
        (Bodies.first_set_in_the_loop, 28, ["EARLY_READ", "CARRIED_STATE"]),
        (Bodies.clock, 1, ["PROBE"]),
        (Bodies.clock_and_carried_name, 9, ["CARRIED_STATE", "PROBE"]),
        (Bodies.counter, 1, ["PROBE", "COUNTER"]),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_first_call(reasons, body, value, expected):
    @pypto.jit
    def kernel(x: Tensor([DYNAMIC]), out: Tensor):
        count_run()
        body(x, out)

    assert (reasons(kernel, X, out := torch.zeros(1)), out.item()) == (expected, value)


def test_a_name_that_clashes_with_a_global(reasons):
    @pypto.jit
    def kernel(x: Tensor, out: Tensor):
        count_run()
        if x[1] > 0:
            shadowed = x * 2.0
        out[:] = shadowed

    assert reasons(kernel, X, out := torch.zeros(8)) == ["OUTER_NAME"]
    assert torch.equal(out, X * 2)


def test_a_name_from_around_the_def_is_not_given_up_for_another_error(word="a"):
    @pypto.jit
    def kernel(x: Tensor):
        if x[0] > 0:
            word = "bc"
        x[0] = len(word)

    with pytest.raises(FeError, match="`word` depends on the path taken"):
        kernel(X.clone())


WHOLE = {
    "operand": lambda x: x * 2.0,
    "iteration": lambda x: pypto.concat([pypto.full([1], each * 2, x.dtype) for each in x], 0),
    "range": lambda x: pypto.concat([x[i : i + 1] * 2.0 for i in range(x.shape[0])], 0),
    "arange": lambda x: pypto.arange(x.shape[0]) * 2.0,
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_dynamic_tensor(reasons, name):
    use, reason = WHOLE[name], "EQUAL_SIZES" if name in ("operand", "arange") else "STATIC_SIZES"

    @pypto.jit
    def kernel(x, out):
        count_run()
        out[:] = use(x)

    arguments = from_torch(X, dynamic_axis=[0]), from_torch(out := torch.zeros(8))
    assert [reasons(kernel, *arguments), reasons(kernel, *arguments)] == [[reason], None]
    assert torch.equal(out, X * 2)


def test_a_mistake_is_not_tried_again(caplog):
    caplog.set_level(logging.DEBUG, "pypto.tracing")

    @pypto.jit
    def kernel(x):
        count_run()
        x[0:2] = x[0:2] + pypto.zeros(3)

    with pytest.raises(FeError, match="broadcast"):
        kernel(from_torch(X.clone(), dynamic_axis=[0]))
    assert caplog.messages == ["runs"]


NUMBERS = {
    "operand": (lambda x, n: x[0] * n, []),
    "offset": (lambda x, n: x[n : n + 1] + 0.0, ["BOUNDED_OFFSET"]),
    "looked at": (lambda x, n: x[0] * len(range(n)), ["CONSTANT_NUMBER"]),
    "shape": (lambda x, n: pypto.sum(pypto.view(x, [n], [0]), 0), ["CONSTANT_NUMBER"]),
}


@pytest.mark.parametrize(("use", "expected"), NUMBERS.values(), ids=NUMBERS)
def test_a_second_value_of_a_number(reasons, use, expected):
    @pypto.jit
    def kernel(x: Tensor, out: Tensor, n, scale):
        count_run()
        out[0] = (use(x, n) + pypto.zeros(1))[0] * scale

    out = torch.zeros(1)
    assert reasons(kernel, X + 1, out, 2, 1.0) == []
    assert reasons(kernel, X + 1, out, 3, 2.0) == expected
    second = out.item()
    assert reasons(kernel, X + 1, out, 3, 4.0) is None  # `scale` is left to run time in every case
    assert out.item() == 2 * second != 0


def test_a_warning_that_the_constant_gave_does_not_keep_a_number_constant(reasons):
    @pypto.jit
    def kernel(out: Tensor, shift):
        count_run()
        out[:] = pypto.tensor([2], pypto.DT_FP32) + shift

    with pytest.warns(PyptoWarning, match="nothing in the kernel writes it"):
        kernel(out := torch.zeros(2), 1.0)
    assert (reasons(kernel, out, 2.0), out.tolist()) == ([], [2, 2])


def test_a_changing_number_is_stored_as_itself(reasons):
    log = []

    @pypto.jit
    def kernel(x: Tensor, rate):
        count_run()
        STATE.rate = rate
        log.append((rate * 2,))
        x[:] = x * rate

    assert [reasons(kernel, X.clone(), rate) for rate in (1.0, 2.0)] == [[], []]
    assert (type(STATE.rate), type(log[-1][0]), STATE.rate, log) == (float, float, 2, [(2,), (4,)])
