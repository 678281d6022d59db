"""Items and attributes are carried as names are."""

import collections
import dataclasses
import types

import pytest
import torch

import pypto
from pypto.tracing.control_flow.objects import Objects

pytestmark = pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")

Values = pypto.Tensor([pypto.DYNAMIC], pypto.DT_INT32)
COUNT = 0


def run(body, values):
    @pypto.jit
    def kernel(x: Values, out: pypto.Tensor):
        result = body(x)
        out[:] = result if isinstance(result, pypto.Tensor) else pypto.full([1], result, pypto.DT_INT32)

    results = []
    for each in values:
        out = torch.zeros(1, dtype=torch.int32)
        kernel(torch.tensor(each, dtype=torch.int32), out)
        results.append(out.item())
    return results


def zero():
    return pypto.full([1], 0, pypto.DT_INT32)


@dataclasses.dataclass(slots=True)
class Total:
    value: object = 0

    def add(self, term):
        self.value = self.value + term


def in_a_list(x):
    sums = [zero(), 0]
    for i in pypto.loop(x.shape[0]):
        sums[0] += x[i : i + 1]
        sums[-1] = sums[1] + x[i]
    return sums[0] + pypto.full([1], sums[1], pypto.DT_INT32) - sums[0]


def deep_in_a_dictionary(x):
    state = {"layers": [{("k", 0): zero()}]}
    for i in pypto.loop(x.shape[0]):
        inner = state["layers"][0]
        inner["k", 0] = inner["k", 0] + x[i : i + 1]
    return state["layers"][0]["k", 0]


def through_a_method(x):
    total = Total()
    for i in pypto.loop(x.shape[0]):
        for j in pypto.loop(2):
            if j == 1:
                total.add(x[i])
    return total.value


def through_update_and_setattr(x):
    table, box = {"n": 0}, types.SimpleNamespace(n0=0)
    for i in pypto.loop(x.shape[0]):
        table.update(n=table["n"] + 2 * x[i])
        setattr(box, f"n{0}", getattr(box, f"n{0}") + x[i])
    return table["n"] - box.n0


def through_two_names(x):
    first = second = [0]
    for i in pypto.loop(x.shape[0]):
        first[0] = second[0] + x[i]
    return second[0]


def set_by_the_first_iteration(x):
    state = types.SimpleNamespace(total=None)
    for i in pypto.loop(x.shape[0]):
        if i > 0:
            state.total = state.total + x[i : i + 1]
        else:
            state.total = x[0:1]
    return state.total


def in_each_arm(x):
    signs = {"up": 0, "down": 0}
    for i in pypto.loop(x.shape[0]):
        if x[i] > 0:
            signs["up"] += x[i]
        else:
            signs["down"] -= x[i]
    return signs["up"] - signs["down"]


def make_adder():
    total = 0

    def add(term=0):
        nonlocal total
        total += term
        return total

    return add


def in_a_closure(x):
    add = make_adder()
    for i in pypto.loop(x.shape[0]):
        add(x[i])
    return add()


def in_a_global(x):
    global COUNT
    for i in pypto.loop(x.shape[0]):
        COUNT += x[i]
    return COUNT


def in_a_class(x):
    class Shared:
        total = 0

    for i in pypto.loop(x.shape[0]):
        Shared.total += x[i]
    return Shared.total


def beside_scratch(x):
    state = types.SimpleNamespace(pair=(0, 0))
    for i in pypto.loop(x.shape[0]):
        offsets = [0, 0]
        offsets[0] = i
        offsets.append(1.5)
        state.latest = x[offsets[0]]
        state.pair = (state.pair[0] + state.latest, i)
    return state.pair[0]


def from_a_default(x):
    class Defaults:
        steps = 10

    state, counts = Defaults(), collections.Counter()
    for i in pypto.loop(x.shape[0]):
        state.steps = state.steps + 1
        counts["all"] += x[i] + 1
    return counts["all"] - (state.steps - 10)


def in_a_torch_module(x):
    class Adder(torch.nn.Module):
        total = 0

        def forward(self, term):
            self.total += term

    adder = Adder()
    for i in pypto.loop(x.shape[0]):
        adder(x[i])
    return adder.total


def in_the_generator_of_the_loop(x):
    state = types.SimpleNamespace(total=0)

    def steps():
        for i in pypto.loop(x.shape[0]):
            state.total += x[i]
            yield

    for _ in steps():
        pass
    return state.total


LARGE = {number: {"total": 0} for number in range(500)}


def in_a_large_table(x):
    for i in pypto.loop(x.shape[0]):
        LARGE[7]["total"] += x[i]
    return LARGE[7]["total"]


SUMS = [in_a_list, deep_in_a_dictionary, through_a_method, through_update_and_setattr, through_two_names]
SUMS += [set_by_the_first_iteration, in_each_arm, in_a_closure, in_a_global, in_a_class, beside_scratch]
SUMS += [from_a_default, in_a_torch_module, in_the_generator_of_the_loop, in_a_large_table]


@pytest.mark.parametrize("body", SUMS)
def test_a_sum(backend, body):
    values = [[3, -1, 5], [4], *([] if body is set_by_the_first_iteration else [[]])]
    assert run(body, values) == [sum(each) for each in values]
    assert COUNT == 0


def test_an_object_from_outside_starts_each_call_as_it_is_and_is_left_so():
    state = types.SimpleNamespace(total=10, scratch=None)

    @pypto.jit
    def kernel(x: Values, out: pypto.Tensor):
        for i in pypto.loop(x.shape[0]):
            state.scratch = x[i : i + 1] + 0
            state.total += state.scratch[0]
        out[0] = state.total

    out = torch.zeros(1, dtype=torch.int32)
    for state.total in (10, 20):
        before = state.total
        kernel(torch.tensor([1, 2], dtype=torch.int32), out)
        assert (out.item(), state.total) == (before + 3, before)


def test_an_item_that_starts_from_a_default_is_put_back():
    sums = {}

    def body(x):
        for i in pypto.loop(x.shape[0]):
            sums["all"] = sums.get("all", 0.5) + x[i]
        return int(sums.get("all", 0.5) * 2)

    assert (run(body, [[1, 2], []]), run(body, [[4]]), sums) == ([7, 1], [9], {})


@pytest.mark.parametrize("form", ["carried", "branch", "no trips", "same value", "item", "choice", "carried list"])
def test_a_first_value_from_outside_is_guarded(form, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    state, table, first = types.SimpleNamespace(n=0), {"n": 0}, [0, 0]

    @pypto.jit
    def kernel(zero: pypto.Tensor, out: pypto.Tensor):
        pair = first
        for _ in pypto.loop(zero[0]):
            if form == "carried":
                state.n = state.n + 1
            elif form == "no trips":
                state.n = 99
            elif form == "carried list":
                pair = [pair[0] + 1, 0]
        if form in ("branch", "same value") and zero[0]:
            state.n = 99 if form == "branch" else 10
        if form == "item" and zero[0]:
            table["n"] = 99
        if form == "choice":
            pair = [5, 5] if zero[0] else first
        out[0] = table["n"] if form == "item" else pair[0] if form in ("choice", "carried list") else state.n

    for value in (10, 20, 30):
        state.n = table["n"] = first[0] = value
        kernel(torch.zeros(1, dtype=torch.int32), out := torch.zeros(1, dtype=torch.int32))
        assert out.item() == value


def test_a_statement_does_not_copy_the_untouched_parts_of_a_large_table(monkeypatch):
    sizes, take = [], Objects.take_checkpoint
    monkeypatch.setattr(Objects, "take_checkpoint", lambda x: (take(x), sizes.append(len(x.checkpoint.objects))))
    assert run(in_a_large_table, [[1, 2]]) == [3]
    assert 0 < max(sizes) < 20


def test_a_retrace_does_not_repeat_a_side_effect():
    calls = {"n": 0}

    def body(x):
        total = 3
        calls["n"] += 1
        for i in pypto.loop(x.shape[0]):
            total = total + x[i]
        return total

    assert (run(body, [[10], [11]]), calls) == ([13, 14], {"n": 1})


@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("term", [lambda x, i: x[i], lambda x, i: x[i : i + 1]], ids=["scalar", "tensor"])
def test_a_missing_item_starts_from_the_default_that_is_read_for_it(first, term):
    def body(x):
        sums = {}
        for _ in range(2):
            for i in pypto.loop(x.shape[0]):
                sums["all"] = sums.get("all", first) + term(x, i)
        return sums.get("all", first)

    assert run(body, [[1, 2], [3, 4], []]) == [first + 6, first + 14, first]
