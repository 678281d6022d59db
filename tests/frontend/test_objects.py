"""Items and attributes are carried as names are, and any other change under run-time control warns."""

import collections
import dataclasses
import heapq
import itertools
import types

import pytest
import torch

import pypto
from pypto.error import PyptoWarning
from pypto.language.state.objects import Objects
from tests.frontend.warned import warned_at_marks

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


def test_a_statement_does_not_copy_the_untouched_parts_of_a_large_table(monkeypatch):
    sizes, look = [], Objects.look
    monkeypatch.setattr(Objects, "look", lambda self: (look(self), sizes.append(len(self.checkpoint.objects))))
    assert run(in_a_large_table, [[1, 2]]) == [3]
    assert 0 < max(sizes) < 20


def test_a_retrace_does_not_repeat_a_side_effect():
    pending, calls = [1, 2, 3], {"n": 0}

    def body(x):
        total = pending.pop()
        calls["n"] += 1
        for i in pypto.loop(x.shape[0]):
            total = total + x[i]
        return total

    assert (run(body, [[10]]), pending, calls) == ([13], [1, 2], {"n": 1})


def appends(x):
    parts = []
    for i in pypto.loop(x.shape[0]):
        parts.append(x[i : i + 1])  # <-
    return len(parts)


def scales_a_float(x):
    state = types.SimpleNamespace(scale=1.0)
    if x[0] > 0:
        state.scale = 0.5  # <-
    return [0, 1, 2][int(state.scale * 2)]


def deletes(x):
    table = {"a": 1, "b": 2}
    if x[0] > 0:
        del table["a"]  # <-
    return len(table)


def adds_to_a_set(x):
    members = set()
    for _ in pypto.loop(x.shape[0]):
        members.add(1)  # <-
    return len(members)


def pushes(x):
    queue = []
    for _ in pypto.loop(x.shape[0]):  # <-
        heapq.heappush(queue, 1)
    return len(queue)


def advances(x):
    numbers, last = itertools.count(1), 0
    for _ in pypto.loop(x.shape[0]):
        last = next(numbers)  # <-
    return last


def indexes_with_it(x):
    state, table = [0], [1, 2]
    for _ in pypto.loop(x.shape[0]):
        state[0] += table[state[0]]  # <-
    return state[0]


def initialises_lazily(x):
    state = types.SimpleNamespace(first=None)
    for i in pypto.loop(x.shape[0]):
        if state.first is None:
            state.first = x[i : i + 1] - 6  # <-
    return state.first


def picks_a_function(x):
    choice = len if x[0] > 0 else sum  # <-
    return choice([1])


def picks_a_word(x):
    word = "ab"
    if x[0] > 0:
        word = "a"
    return len(word)  # <-


def asks_whether_it_was_set(x):
    found = None
    if x[0] > 0:
        found = x[0:1]
    return int(found is not None)  # <-


def asks_whether_the_loop_ran(x):
    state = types.SimpleNamespace(last=None)
    for i in pypto.loop(x.shape[0]):
        state.last = x[i : i + 1]
    return int(state.last is not None)  # <-


def asks_for_a_key(x):
    table = {}
    if x[0] > 0:
        table["key"] = 1
    return table.get("key", 0)  # <-


def counts_in_a_torch_tensor(x):
    count = torch.zeros((), dtype=torch.int32)
    for _ in pypto.loop(x.shape[0]):  # <-
        count += 1
    return int(count)


def counts_in_inference_mode(x):
    with torch.inference_mode():
        counts = torch.zeros(2)
        if x[0] > 0:
            counts[1] += 1  # <-
    return int(counts[1])


def acts_on_the_first_iteration(x):
    seen, total = {}, 0
    for _ in pypto.loop(x.shape[0]):
        if "first" not in seen:
            seen["first"] = "yes"  # <-
            total = 1
    return total


def asks_whether_a_memo_was_filled(x):
    memo = {}
    for _ in pypto.loop(x.shape[0]):
        if "scale" not in memo:
            memo["scale"] = 0.5
    return int("scale" in memo)  # <-


def counts_iterations(x):
    count = 0
    for number, _ in enumerate(pypto.loop(x.shape[0])):  # <-
        count = number
    return count + 1


def writes_through_a_choice(x):
    first, second = [0], [0]
    chosen = first
    if x[0] > 0:  # <-
        chosen = second
    chosen[0] = 1
    return chosen[0] + second[0]


@pytest.mark.parametrize(
    "body",
    [
        *(appends, scales_a_float, deletes, adds_to_a_set, pushes, advances, indexes_with_it, initialises_lazily),
        *(asks_for_a_key, counts_iterations, counts_in_a_torch_tensor, counts_in_inference_mode),
        *(acts_on_the_first_iteration, asks_whether_a_memo_was_filled),
        *(picks_a_function, picks_a_word, asks_whether_it_was_set, asks_whether_the_loop_ran, writes_through_a_choice),
    ],
)
def test_any_other_change_warns_once_at_its_line_and_runs_as_it_did(body):
    with warned_at_marks(body):
        assert run(body, [[7], [7, 7]]) == [1, 1]


def test_a_memo_may_be_filled_in_a_loop():
    memo, state = {}, types.SimpleNamespace(half=None)

    def factor(n):
        if n not in memo:
            memo[n] = n * n
        if state.half is None:
            state.half = 0.5
        return int(memo[n] * state.half)

    def body(x):
        total = 0
        for _ in pypto.loop(2):
            for i in pypto.loop(x.shape[0]):
                total = total + x[i] * factor(2)
        return total

    with warned_at_marks(body):
        assert run(body, [[1, 2], [], [5]]) == [12, 0, 20]


@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("term", [lambda x, i: x[i], lambda x, i: x[i : i + 1]], ids=["scalar", "tensor"])
def test_a_missing_item_starts_from_the_default_that_is_read_for_it(first, term):
    def body(x):
        sums = {}
        for _ in pypto.loop(2):
            for i in pypto.loop(2):
                sums["all"] = sums.get("all", first) + term(x, i)
        return sums["all"]

    with warned_at_marks(body):
        assert run(body, [[1, 2], [3, 4]]) == [first + 6, first + 14]


def test_code_without_source_warns():
    x = pypto.tensor([4], pypto.DT_FP32)
    with pytest.warns(PyptoWarning, match=r"`sums\[0\]` is changed"), pypto.function("sums", x):
        sums = [pypto.zeros(1)]
        for i in pypto.loop(4):
            sums[0] = sums[0] + x[i : i + 1]
