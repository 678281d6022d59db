"""Python state that run-time control changes is right, or is refused where the kernel reads it."""

import collections
import copy
import dataclasses
import functools
import heapq
import itertools
import logging
import os
import queue
import threading
import types

import numpy as np
import pytest
import torch

import pypto
from pypto.error import FeError, PyptoRtError, PyptoWarning
from tests.frontend.plain import assert_agrees, assert_refused, cases, compiled, loop
from tests.language.support import blank, ints, kernel, launch, ramp, run, same

pytestmark = pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")

MODE = "a"


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


@dataclasses.dataclass
class Context:
    step: object = 1
    row: object = None
    inner: object = None


class Tally:
    mode = "a"

    def __init__(self):
        self.items = []

    def __len__(self):
        return len(self.items)


class Cursor:
    def __init__(self, step, row=None):
        self.step, self.row = step, row

    def at(self, row):
        return Cursor(self.step, row)


def set_mode(mode):
    global MODE
    MODE = mode


def times(factor):
    return lambda n: n * factor


def or_else(value, default):
    return default if value is None else value


def search(x, wanted):
    for i in loop(x):
        if x[i] == wanted:
            return i
    return None


@functools.cache
def square(n):
    return n * n


class Right:
    def counts_in_inference_mode(x):
        with torch.inference_mode():
            counts = torch.zeros(2)
            if x[0] > 0:
                counts[1] += 1
        return int(counts.sum().item())

    def counts_in_a_torch_tensor(x):
        count = torch.zeros((), dtype=torch.int32)
        for _ in loop(x):
            count += 1
        return int(count)

    def none_until_found(x):
        found = None
        for i in loop(x):
            if x[i] > 2:
                found = i
                break
        return -1 if found is None else found

    def none_until_the_first(x):
        best = None
        for i in loop(x):
            if best is None or x[i] > best:
                best = x[i]
        return or_else(best, 99)

    def none_in_an_attribute(x):
        state = Context()
        for i in loop(x):
            if state.row is not None:
                state.step += state.row * x[i]
            state.row = x[i]
        return state.step + 100 * (state.row == None)  # noqa: E711

    def none_again(x):
        pending, total = 5, 0
        for i in loop(x):
            if pending is not None:
                total += pending
            pending = x[i]
            if x[i] > 0:
                pending = None
        return total + or_else(pending, 50)

    def none_as_a_truth(x):
        flag, scale = None, None
        if x[0] > 0:
            flag, scale = True, 0.5
        return (flag or 7) + (10 if scale else 20) + 100 * (not flag) + or_else(flag and 3, 4)

    def none_from_a_search(x):
        return or_else(search(x, 2), -1) + 10 * (search(x, 5) is None)

    def none_for_a_pair(x):
        best = None
        for i in loop(x):
            if best is None or x[i] < best[0]:
                best = x[i], i
        return -1 if best is None else best[1]

    def none_for_a_record(x):
        context = None
        if x[0] > 0:
            context = Context(4)
        return 0 if context is None else context.step

    def none_used_as_a_number(x):
        last = None
        for i in loop(x):
            last = x[i]
        return last + 1

    def none_among_others(x):
        value = None
        if x[0] > 0:
            value = 1
        return (None in [value]) + 2 * (value in (0, 1)) + 4 * {None: 2, 1: 3}.get(value)

    def a_name_that_was_never_bound(x):
        for i in loop(x):
            last = x[i]
        return last

    def a_record_made_from_the_last(x):
        context, total = Context(3, inner=Context()), 0
        for i in loop(x):
            context = dataclasses.replace(context, inner=dataclasses.replace(context.inner, step=2))
            context = dataclasses.replace(context, row=i)
            for j in loop(x):
                context = copy.copy(context)
                context.inner = Context(2, j)
                total += context.step * x[context.row] + context.inner.row
        return total + context.step

    def an_object_made_from_the_last(x):
        cursor, holder, total = Cursor(2), types.SimpleNamespace(cursor=Cursor(3)), 0
        for i in loop(x):
            for j in loop(x):
                cursor, holder.cursor = cursor.at(i), holder.cursor.at(j)
                total += cursor.step * x[cursor.row] + holder.cursor.row
        return total + cursor.step + holder.cursor.step

    def scratch_that_is_assigned_first(x):
        state, options, total = Tally(), {"sign": "+"}, 0
        for i in loop(x):
            state.items.clear()
            state.items.append(x[i])
            if x[i] > 0:
                state.mode, options["sign"] = "bb", "++"
                total += len(state.mode) + len(dict(**options)["sign"])
            else:
                state.mode = "ccc"
                total += len(state.mode)
            total += sum(state.items)
        return total

    def a_stack_that_is_left_as_it_was(x):
        stack, total = [1], 0
        for i in loop(x):
            stack.append(x[i])
            total += sum(stack)
            stack.pop()
        return total + len(stack)

    def assigned_again_before_it_is_read(x):
        word, state = "a", Tally()
        if x[0] > 0:
            word = state.mode = "bb"
        word = state.mode = "bb"
        return len(word + state.mode)

    def one_function_on_both_paths(x):
        function = times(2) if x[0] > 0 else times(2)  # noqa: RUF034
        return function(3)

    def a_part_that_is_not_used(x):
        number, _ = (1, "up") if x[0] > 0 else (2, "down")
        return number

    def counted_by_enumerate(x):
        total = 0
        for count, i in enumerate((i for _ in range(2) for i in loop(x)), 5):
            total += count * x[i]
        return total

    def a_cache(x):
        total = 0
        for i in loop(x):
            total += square(x[i]) + square(3)
        return total

    def a_method_of_a_local_class(x):
        class Summer:
            def of(self, values):
                total = 0
                for i in loop(values):
                    total += values[i]
                return total

        return Summer().of(x)

    def membership(x):
        total = 0
        for i in loop(x):
            tests = [x[i] in {0, 2}, x[i] not in [3, None], x[i] in range(7, -5, -3), x[i] in {5: "a"}, 2 in (x[i], i)]
            tests += [
                (i, x[i]) in {(1, 2), (0, -4)},
                x[i] * 0.5 in (1.5, 1),
                x[i] in np.array([5, 7]),
                x[i] in range(0),
            ]
            total = total * 3 + sum(test * 2**bit for bit, test in enumerate(tests))
        return total

    def looked_up_with_a_default(x):
        total, counts = 0, collections.Counter([2, 2, 5])
        for i in loop(x):
            total = total * 7 + {2: 10, 3: 20}.get(x[i], 1) + or_else({0: 4}.get(x[i]), 2) + counts[x[i]]
        return total

    def looked_up_with_none(x):
        low, high = {3: (1, 2), 0: (3, 4), 1: (5, 6)}[x[0]]
        return low * 10 + high

    def kept_for_one_thread(x):
        state = threading.local()
        state.total = 0
        for i in loop(x):
            state.total += x[i]
        return state.total

    def none_equals_no_number(x):
        found = 3 if x[0] > 0 else None
        return (found == 3) + 2 * (found != 4)

    def a_float_on_each_path(x):
        return isinstance(1.5 if x[0] > 0 else 2.5, float) + 0

    def copied_deeply(x):
        return copy.deepcopy({"first": x[0]})["first"]

    def labels(x):
        for i in loop(x):
            logging.debug("_".join(f"tile.{i}".upper().split(".")))
        return 1


@cases(Right)
def test_right(body):
    assert_agrees(body)


class Refused:
    def appends(x):
        parts = []
        for i in loop(x):
            parts.append(x[i : i + 1])
        return pypto.concat(parts)[0]  # <-

    def appends_and_reads_in_the_next_iteration(x):
        parts, total = [], 0
        for _ in loop(x):
            total += len(parts)  # <-
            parts += [1]
        return total

    def appends_inside_another_container(x):
        table = {"rows": [[]]}
        if x[0] > 0:
            table["rows"][0].append(1)
        return sum(map(len, table["rows"]))  # <-

    def appends_for_a_special_method(x):
        tally = Tally()
        for _ in loop(x):
            tally.items.append(1)
        return len(tally)  # <-

    def appends_to_a_default(x):
        groups, total = collections.defaultdict(list), 0
        for _ in loop(x):
            groups["a"].append(1)
            total += len(groups["a"])  # <-
        return total

    def reads_in_the_other_arm(x):
        state = Tally()
        if x[0] > 0:
            state.mode = "bb"
            return 0
        return len(state.mode)  # <-

    def changes_a_class(x):
        kind = type("Kind", (Tally,), {"mode": "a"})
        if x[0] > 0:
            kind.mode = "bb"
        return len(kind().mode)  # <-

    def changes_a_global(x):
        set_mode("a")
        if x[0] > 0:  # <-
            set_mode("bb")
        return len(MODE)

    def deletes(x):
        table = {"a": 1, "b": 2}
        if x[0] > 0:
            del table["a"]
        return len(table)  # <-

    def asks_for_a_key(x):
        table = {}
        if x[0] > 0:
            table["key"] = 1
        return table.get("key", 0)  # <-

    def asks_for_an_attribute(x):
        state = Tally()
        for i in loop(x):
            state.last = x[i]
        return hasattr(state, "last")  # <-

    def asks_whether_it_is_empty(x):
        seen, total = {}, 0
        for i in loop(x):
            total += not seen  # <-
            seen["last"] = x[i]
        return total

    def acts_on_the_first_iteration(x):
        seen, total = set(), 0
        for _ in loop(x):
            if "first" not in seen:  # <-
                seen.add("first")
                total += 1
        return total

    def fills_a_memo(x):
        memo, total = {}, 0
        for _ in loop(x):
            if "key" not in memo:  # <-
                memo["key"] = "value"
            total += len(memo["key"])
        return total

    def pushes(x):
        queue = []
        for _ in loop(x):
            heapq.heappush(queue, 1)  # <-
        return len(queue)

    def pops(x):
        queue, total = collections.deque([1, 2, 3]), 0
        for _ in loop(x):
            total += queue.popleft()  # <-
        return total

    def counts_in_a_large_array(x):
        counts, total = np.zeros(1 << 19, dtype=np.int8), 0
        for _ in loop(x):
            total += int(counts[5])  # <-
            counts[5] += 1
        return total

    def appends_through_a_bound_method(x):
        parts = []
        add = parts.append
        for _ in loop(x):
            add(1)
        return len(parts)  # <-

    def adds_behind_a_view(x):
        table = {}
        keys = table.keys()
        if x[0] > 0:
            table["key"] = "value"
        return len(keys)  # <-

    def reorders(x):
        table = collections.OrderedDict(a=1, b=2)
        if x[0] > 0:
            table.move_to_end("a")
        return next(iter(table.values()))  # <-

    def picks_a_function(x):
        function = times(2) if x[0] > 0 else times(3)
        return function(1)  # <-

    def swaps_functions(x):
        first, second, total = abs, times(2), 0
        for i in loop(x):  # <-
            total += first(x[i])
            first, second = second, first
        return total

    def picks_a_word(x):
        word = "ab"
        if x[0] > 0:
            word = "a"
        if x[1] > 0:
            word = "a"
        return len(word)  # <-

    def picks_a_word_or_none(x):
        word = None
        for _ in loop(x):
            word = "a"
        return word is None  # <-

    def picks_none_for_a_part(x):
        _, part = (1, None) if x[0] > 0 else (2, 3)
        return or_else(part, 0)  # <-

    def picks_a_length(x):
        sizes = [1] if x[0] > 0 else [1, 2]
        return len(sizes)  # <-

    def picks_a_record(x):
        context = Context(1) if x[0] > 0 else Context(2)
        return context.step  # <-

    def picks_an_object_for_an_attribute(x):
        holder = types.SimpleNamespace(cursor=Cursor(1))
        if x[0] > 0:
            holder.cursor = Cursor(2)
        return holder.cursor.step  # <-

    def picks_an_object_for_a_key(x):
        first, second = Cursor(1), Cursor(1)
        return {first: 1, second: 2}[first if x[0] > 0 else second]  # <-

    def counts_in_a_record(x):
        context = Context()
        for _ in loop(x):
            context = dataclasses.replace(context, row=1)
            context = Context(context.step + 1)  # <-
        return 0

    def writes_through_a_choice(x):
        first, second = [0], [0]
        chosen = first if x[0] > 0 else second
        chosen[0] = 1
        return first[0]  # <-

    def writes_to_what_was_chosen(x):
        first, second = types.SimpleNamespace(n=0), types.SimpleNamespace(n=0)
        chosen = first if x[0] > 0 else second
        first.n = 1
        return chosen.n  # <-

    def asks_what_was_chosen(x):
        first, second = [0], [0]
        return (first if x[0] > 0 else second) is first  # <-

    def indexes_with_it(x):
        state, table = [0], [1, 2]
        for _ in loop(x):
            state[0] += table[state[0]]  # <-
        return state[0]

    def looks_for_a_position(x):
        return [1, 2].index(x[0])  # <-

    def looks_up_a_text(x):
        return {"k1": 5}.get(f"k{x[0]}", 0)  # <-

    def compares_a_text(x):
        return f"{x[0]}" == "1"  # <-

    def collects_with_a_comprehension(x):
        return sum([x[i] for i in loop(x)])  # <-

    def sums_a_generator(x):
        return sum(x[i] for i in loop(x))  # <-

    def makes_a_list(x):
        return len(list(loop(x)))  # <-

    def zips(x):
        total = 0
        for i, weight in zip(loop(x), [1, 2], strict=False):  # <-
            total += x[i] * weight
        return total

    def slices(x):
        total = 0
        for i in itertools.islice(loop(x), 1):  # <-
            total += x[i]
        return total

    def fills_a_queue(x):
        pending = queue.SimpleQueue()
        for _ in loop(x):
            pending.put(1)
        return pending.qsize()  # <-

    def asks_about_a_text(x):
        return repr(x[0]).startswith("-")  # <-

    def may_be_none_or_true(x):
        flag = True if x[0] > 0 else None
        return flag is True  # <-

    def matches_a_truth_value(x):
        match x[0] > 0:  # <-
            case True:
                return 1
        return 0

    def searches_with_an_effect(x):
        tried = []
        return any(tried.append(k) or x[0] == k for k in (1, 2)) + len(tried)  # <-

    def searches_and_binds(x):
        return any((last := k) == x[0] for k in (1, 2)) + last  # <-

    def searches_an_iterator(x):
        rest = iter([1, 2])
        return any(k == x[0] for k in rest) + next(rest, 0)  # <-


@cases(Refused)
def test_refused(body):
    assert_refused(body, "run.time|path taken|recorded once")


@pytest.mark.parametrize("change", ["assigns", "updates", "removes"])
def test_an_environment_variable_that_a_branch_changes(change, monkeypatch):
    def body(x):
        os.environ["TILE_ROWS"] = "1"
        if x[0] > 0:
            if change == "assigns":
                os.environ["TILE_ROWS"] = "2"
            elif change == "updates":
                os.environ.update(TILE_ROWS="2")
            else:
                os.environ.pop("TILE_ROWS")
        return int(os.getenv("TILE_ROWS", "3"))  # <-

    monkeypatch.setenv("TILE_ROWS", "1")
    assert_refused(body, "os.environ.* is changed")


@pytest.mark.parametrize("ask", [lambda found: isinstance(found, tuple), lambda found: [found].count(None)])
def test_none_is_not_taken_for_the_other_value(ask):
    with pytest.raises(PyptoRtError, match="is None"):
        compiled(lambda x: ask((1, 2) if x[0] > 0 else None) + 0)([-1])


def test_the_host_may_read_what_the_kernel_only_writes(caplog):
    sizes, names, groups, state, counts = [], set(), collections.defaultdict(list), Tally(), np.zeros(2)
    table, label = {}, "none"

    class Recording:
        def __enter__(self):
            sizes.append(1)

        def __exit__(self, *_):
            pass

    def body(x):
        nonlocal label
        for _, rows in pypto.loop_unroll(x.shape[0], unroll_list=[4]):
            sizes.append(rows)
            names.add(f"rows{rows}")
            groups["rows"].append(rows)
            table.setdefault("rows", []).append(rows)
            state.mode = label = f"by {rows}"
            state.mode += "!"
            counts[1] += 1
            logging.getLogger("host").warning(f"{sizes} and %s", sizes)
            with Recording():
                table.update(last=f"{rows}")
        return 1

    assert compiled(body)([1, 2]) == 1
    assert (set(sizes), names, set(groups["rows"]), set(table["rows"])) == ({4, 1}, {"rows4", "rows1"}, {4, 1}, {4, 1})
    assert (state.mode, label, counts[1] > 0, bool(caplog.records)) == ("by 1!", "by 1", True, True)


def test_a_tensor_that_may_be_none(backend):
    @kernel
    def k(x: pypto.Tensor([pypto.DYNAMIC]), extra, out):
        total, bias = None, None
        for i in pypto.loop(x.shape[0]):
            total = x[i : i + 1] if total is None else total + x[i : i + 1]
        if x.shape[0] > 2:
            bias = extra
        assert extra is not None
        out[:] = total
        if bias is not None:
            out[:] = total + bias

    assert [run(k, ramp(n), ramp(1) * 10, blank(1)).item() for n in (2, 3)] == [3, 16]
    with pytest.raises(TypeError, match="is None, or was never set"):
        k(ramp(0), ramp(1), blank(1))


def test_an_attribute_that_was_never_set():
    def body(x):
        state = Tally()
        for i in loop(x):
            state.last = x[i]
        return state.last

    call = compiled(body)
    assert call([1, 2]) == 2
    with pytest.raises(PyptoRtError, match="was never set"):
        call([])


def test_code_that_is_not_rewritten_does_not_take_none_for_a_value():
    class Asking:
        def __new__(cls, value):
            return value is None

    def body(x):
        return functools.partial(or_else, search(x, 2))(7) + Asking(search(x, 1))

    call = compiled(body)
    assert call([1]) == 7
    with pytest.raises(TypeError, match="is None"):
        call([2])


def test_which_tensor_was_chosen():
    @kernel
    def k(n, out):
        a, b = n + 1, n + 2
        chosen = a if n[0] > 0 else b
        out[0] = (chosen is a) + 2 * (chosen is not b) + 4 * (chosen is n)

    assert [run(k, ints(n), ints(9)).item() for n in (1, 0)] == [3, 0]


@pytest.mark.parametrize(
    "lines",
    [
        "n = 0\n    for i in pypto.loop(2): n += 1",
        "n = [0]\n    for i in pypto.loop(2): n[0] += 1",
        "n = []\n    for i in pypto.loop(2): n.append(1)",
        "for i in pypto.loop(2): x = pypto.concat([x, x])",
    ],
)
def test_a_kernel_without_source_changes_no_python_state_in_a_loop(lines):
    exec(f"def k(x):\n    {lines}", names := {"pypto": pypto})
    with pytest.raises(FeError, match=r"`(n|n\[0\]|x)` is"):
        kernel(names["k"])(ramp(1))


def in_an_item(x):
    sums = [pypto.zeros(1)]
    for i in pypto.loop(2):
        sums[0] = sums[0] + x[i : i + 1]


def from_a_number(x):
    total = 0
    for i in pypto.loop(2):
        total = total + x[i : i + 1]


def in_a_list(x):
    rows = []
    for i in pypto.loop(2):
        rows.append(x[i : i + 1])
    x[0:] = pypto.concat(rows)


@pytest.mark.parametrize("body", [in_an_item, from_a_number, in_a_list])
def test_a_builder_loses_no_tensor(body):
    x = pypto.tensor([2], pypto.DT_FP32)
    with pytest.raises(FeError, match=r"`(sums\[0\]|total|rows)` is"), pypto.function("lost", x):
        body(x)


def test_a_builder_may_keep_a_log():
    x, sizes = pypto.tensor([2], pypto.DT_FP32), []
    with pytest.warns(PyptoWarning, match="happens just once"), pypto.function("logged", x):
        for i in pypto.loop(2):
            sizes.append(1)
            x[i:] = x[i : i + 1] * 2.0
    same(launch(ramp(2)), [2, 4])
