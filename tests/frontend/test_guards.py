"""Whatever a kernel read while it compiled is guarded, and nothing else is."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import importlib
import itertools
import linecache
import operator
import os
import sys
import types
import warnings
import weakref

import numpy as np
import pytest
import torch

import pypto
from pypto.frontend import variants
from pypto.tracing.guards.reads import Reads

pytestmark = pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    made, trace = [], variants.trace
    monkeypatch.setattr(variants, "trace", lambda *args: made.append(1) or trace(*args))
    return made


class Settings:
    shared = 1

    def __init__(self):
        self.own, self.__hidden, self.unrelated = 1, 1, 0

    @property
    def derived(self):
        return [self.own][0]

    @property
    def fresh(self):
        return types.SimpleNamespace(value=self.own)

    def method(self):
        return self.own

    def private(self):
        return self.__hidden

    @classmethod
    def of_class(cls):
        return cls.shared

    def __getitem__(self, key):
        return self.own

    def __int__(self):
        return self.own


class Child(Settings):
    @property
    def derived(self):
        return super().derived


class Slotted:
    __slots__ = ("own", "unrelated")

    def __init__(self):
        self.own = 1


class Forwarding:
    def __init__(self, table):
        self._table = table

    def __getattr__(self, name):
        return self._table[name]


@dataclasses.dataclass
class Record:
    own: int = 1
    inner: object = None


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.unrelated = 1, 0
        self.register_buffer("table", torch.ones(1, dtype=torch.int32))

    def forward(self):
        return self.own


class Copying:
    def __init__(self, source):
        self.value = source.own


class Rows(collections.abc.Sequence):
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return [self.source.own][index]


class Aliasing(Settings):
    def __getattribute__(self, name):
        return super().__getattribute__(name.removeprefix("my_"))


class Opaque:
    def __new__(cls, source):
        return source.own


def world():
    module = types.ModuleType("tuning")
    module.own, module.unrelated = 1, 0
    cached, obj, made = Settings(), Settings(), None

    def lazily():
        nonlocal made
        made = made or Settings()
        return made

    def scale_pypto():
        return obj.own

    return {
        "lazily": lazily,
        "scale_pypto": scale_pypto,
        "Mode": enum.Enum("Mode", {"FAST": Settings()}),
        "meta": torch.empty(3, device="meta"),
        "module": module,
        "Own": type("Own", (Settings,), {"shared": 1}),
        "obj": obj,
        "child": Child(),
        "slotted": Slotted(),
        "forwarding": Forwarding({"own": 1}),
        "record": Record(1, Record()),
        "layer": Layer(),
        "layers": torch.nn.ModuleList([Layer()]),
        "items": [1, 0],
        "sizes": [1],
        "table": {"a": 1, "unrelated": 0, "deep": [{"b": Settings()}]},
        "pair": (Settings(), 2),
        "members": {5},
        "entries": (entries := {"a": 1}),
        "values": entries.values(),
        "queue": collections.deque([1]),
        "array": np.ones(2, dtype=np.int64),
        "tensor": torch.ones(1),
        "variable": contextvars.ContextVar("variable", default=1),
        "get_cached": functools.cache(lambda: cached),
        "Copying": Copying,
        "Opaque": Opaque,
        "Rows": Rows,
        "aliasing": type("Own", (Aliasing,), {})(),
        "Record": Record,
        **{each.__name__: each for each in (pypto, os, operator, dataclasses, functools, itertools, copy, sys, torch)},
    }


# An expression that is 1, and a statement that makes it 2.
READS = {
    "module.own": "module.own = 2",
    "Own.shared": "Own.shared = 2",
    "Own().shared": "Own.shared = 2",
    "Own.of_class()": "Own.shared = 2",
    "obj.own": "obj.own = 2",
    "obj.shared": "obj.shared = 2",
    "obj.derived": "obj.own = 2",
    "obj.fresh.value": "obj.own = 2",
    "obj.method()": "obj.own = 2",
    "obj.method() + 0": "obj.method = lambda: 2",
    "obj.private()": "obj._Settings__hidden = 2",
    "obj['any']": "obj.own = 2",
    "int(obj)": "obj.own = 2",
    "getattr(obj, 'o' + 'wn')": "obj.own = 2",
    "getattr(obj, 'later', 1)": "obj.later = 2",
    "1 + hasattr(obj, 'later')": "obj.later = 0",
    "vars(obj)['own']": "obj.own = 2",
    "obj.__dict__['own']": "obj.own = 2",
    "operator.attrgetter('own')(obj)": "obj.own = 2",
    "Copying(obj).value": "obj.own = 2",
    "Opaque(obj)": "obj.own = 2",
    "aliasing.my_own": "aliasing.own = 2",
    "aliasing.my_derived": "aliasing.own = 2",
    "aliasing.my_shared": "type(aliasing).shared = 2",
    "aliasing.my_shared + 0": "aliasing.shared = 2",
    "[each for each in Rows(obj)][0]": "obj.own = 2",
    "list(Rows(obj))[0]": "obj.own = 2",
    "Record(obj.own).own": "obj.own = 2",
    "(lambda a: a.own)(*pair[:1])": "pair[0].own = 2",
    "(lambda a: a)(**entries)": "entries['a'] = 2",
    "functools.partial(lambda o: o.own, obj)()": "obj.own = 2",
    "child.derived": "child.own = 2",
    "slotted.own": "slotted.own = 2",
    "forwarding.own": "forwarding._table['own'] = 2",
    "dataclasses.asdict(record)['inner']['own']": "record.inner.own = 2",
    "layer.own": "layer.own = 2",
    "layer()": "layer.own = 2",
    "int(layer.table[0])": "layer.table += 1",
    "(layer.table * 1).tolist()[0]": "layer.table += 1",
    "layers[0].own": "layers[0].own = 2",
    "[each.own for each in layers][0]": "layers[0].own = 2",
    "items[0]": "items[0] = 2",
    "items[-2]": "items[0] = 2",
    "items[:1][0]": "items[0] = 2",
    "sum(items)": "items[1] = 1",
    "max(items)": "items[1] = 2",
    "[*items][0]": "items[0] = 2",
    "(items + [])[0]": "items[0] = 2",
    "len(table) - 2": "table['b'] = 0",
    "sum(map(operator.attrgetter('own'), pair[:1]))": "pair[0].own = 2",
    "sum(itertools.chain.from_iterable(each for each in [sizes]))": "sizes[0] = 2",
    "layers.get_submodule('0').own": "layers[0].own = 2",
    "copy.deepcopy(record).inner.own": "record.inner.own = 2",
    "Mode.FAST.value.own": "Mode.FAST.value.own = 2",
    "lazily().own": "lazily().own = 2",
    "scale_pypto()": "obj.own = 2",
    "1 + sum(each.numel() for each in [meta]) - 3": "meta = torch.empty(4, device='meta')",
    "len(sizes)": "sizes.append(0)",
    "1 if sizes else 2": "sizes.clear()",
    "1 if sizes == [1] else 2": "sizes[0] = 3",
    "pypto.zeros(sizes).shape[0]": "sizes[0] = 2",
    "table['a']": "table['a'] = 2",
    "table.get('b', 1)": "table['b'] = 2",
    "1 + ('b' in table)": "table['b'] = 0",
    "list(table.values())[0]": "table['a'] = 2",
    "dict(**table)['a']": "table['a'] = 2",
    "table['deep'][0]['b'].own": "table['deep'][0]['b'].own = 2",
    "int(f'{sizes}'[1])": "sizes[0] = 2",
    "pair[0].own": "pair[0].own = 2",
    "1 + (6 in members)": "members.add(6)",
    "max(values)": "entries['a'] = 2",
    "eval('obj.own')": "obj.own = 2",
    "(lambda held: eval('held.own'))(obj)": "obj.own = 2",
    "queue[0]": "queue.appendleft(2)",
    "int(array[0])": "array[0] = 2",
    "int((array * 1).max())": "array[1] = 2",
    "int(tensor.item())": "tensor += 1",
    "tensor.shape[0]": "tensor.resize_(2)",
    "tensor.size(0)": "tensor.resize_(2)",
    "get_cached().own": "get_cached().own = 2",
    "variable.get()": "variable.set(2)",
    "int(os.environ.get('OPENPTO_TILE', 1))": "os.environ['OPENPTO_TILE'] = '2'",
    "int(os.getenv('OPENPTO_TILE', '1'))": "os.environ['OPENPTO_TILE'] = '2'",
}
NEEDS_SOURCE = (
    "getattr(obj, 'o' +",
    "vars(",
    "eval(",
    "(lambda held",
    "obj.__dict__",
    "dataclasses.",
    "variable.",
    "layers.get_sub",
    "copy.",
    "Mode.",
    "aliasing.",
)


def define(body, names, monkeypatch, has_source=True):
    text, filename = f"def kernel(out: pypto.Tensor):\n    {body}\n", f"<{body} {has_source}>"
    if has_source:
        monkeypatch.setitem(linecache.cache, filename, (len(text), None, text.splitlines(True), filename))
    exec(compile(text, filename, "exec"), names)
    kernel, out = pypto.jit(names["kernel"]), torch.zeros(1, dtype=torch.int32)
    return lambda: (kernel(out), out.item())[1]


@pytest.mark.parametrize(
    ("expression", "has_source"),
    [(x, source) for x in READS for source in (True, False) if source or not x.startswith(NEEDS_SOURCE)],
)
def test_a_change_is_seen_and_nothing_else_recompiles(expression, has_source, monkeypatch, traces):
    monkeypatch.setenv("OPENPTO_TILE", "")  # so that it is removed afterwards
    del os.environ["OPENPTO_TILE"]
    names = world()
    call = define(f"out[0] = {expression}", names, monkeypatch, has_source)
    assert [call(), call(), len(traces)] == [1, 1, 1]
    exec(READS[expression], names)
    assert [call(), call(), len(traces)] == [2, 2, 2]


@pytest.mark.parametrize(
    "expression",
    [
        "module.own + obj.derived + obj.method() + slotted.own + layer.own + layer() + items[0] + table['a']",
        "(lambda o, t: o.own + t.get('a') + ('a' in t))(obj, table) + (1 if obj else 0) + len(tensor) + tensor.dim()",
        "Copying(slotted).value + layer.table.t().shape[0]",
        "sum(each.own for each in layers) + layer.table.shape[0] + isinstance(obj, Own)",
    ],
)
def test_what_was_not_read_may_change(expression, monkeypatch, traces):
    names = world()
    call = define(f"out[0] = {expression}", names, monkeypatch)
    first = call()
    exec("module.unrelated = obj.unrelated = slotted.unrelated = layer.unrelated = layers[0].unrelated = 7", names)
    exec("items[1] = table['unrelated'] = table['new'] = 7; tensor += 1; layer.table += 1", names)
    assert [call(), len(traces)] == [first, 1]


def test_an_equal_number_is_no_change_and_an_earlier_value_finds_its_variant(monkeypatch, traces):
    names = world()
    call, seen = define("out[0] = int(obj.own)", names, monkeypatch), []
    for text in ("2.5", "2.5", "3.5", "2.5", "3.5"):
        names["obj"].own = float(text)
        seen.append(call())
    assert (seen, len(traces)) == ([2, 2, 3, 2, 3], 2)


def test_an_import_inside_the_kernel(monkeypatch):
    names = world()
    monkeypatch.setitem(sys.modules, "tuning", names["module"])
    calls = [
        define(f"{statement}; out[0] = {value}", dict(names), monkeypatch)
        for statement, value in (("from tuning import own", "own"), ("import tuning", "tuning.own"))
    ]
    assert [call() for call in calls] == [1, 1]
    names["module"].own = 2
    assert [call() for call in calls] == [2, 2]


def test_a_helper_that_is_reloaded_or_patched(tmp_path, monkeypatch):
    path = tmp_path / "reloaded_parts.py"
    path.write_text("def amount(start=1):\n    return start\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    parts = importlib.import_module("reloaded_parts")
    monkeypatch.setitem(sys.modules, "reloaded_parts", parts)
    call = define("out[0] = parts.amount()", {"pypto": pypto, "parts": parts}, monkeypatch)
    assert call() == 1
    path.write_text("\n\ndef amount(start=1):\n    return start + 10\n")
    importlib.reload(parts)
    assert call() == 11
    parts.amount.__defaults__ = (2,)
    assert call() == 12
    parts.amount.__code__ = (lambda start: -start).__code__  # as IPython's autoreload does
    assert call() == -2


def test_the_state_of_a_constant_argument(traces):
    warnings.filterwarnings("ignore", "`kernel` keeps compiling")

    class Described(Settings):
        def __repr__(self):
            return "settings"

    @pypto.jit
    def kernel(out: pypto.Tensor, settings):
        out[0] = settings.own

    out, seen = torch.zeros(1, dtype=torch.int32), []
    for make in (Settings, Described, Layer, Record):
        first, second = make(), make()
        second.own = 5
        for each in (first, second, first):
            kernel(out, each)
            seen.append(out.item())
            first.own += 1
    assert seen == [1, 5, 3] * 4


def test_only_what_can_name_an_environment_variable_is_read_at_each_call(monkeypatch):
    class Setting:
        def __new__(cls, name):
            """Docstring"""
            return int(os.environ.get(name, "1")) if os.environ.get("OPENPTO_OFF") is None else print("it is off")

    call = define("out[0] = Setting('OPENPTO_TILE')", {"pypto": pypto, "Setting": Setting}, monkeypatch)
    assert [call(), call()] == [1, 1]
    asked, read = set(), type(os.environ).__getitem__
    monkeypatch.setattr(type(os.environ), "__getitem__", lambda self, key: asked.add(key) or read(self, key))
    call()
    assert {name for name in asked if not name.startswith("PYPTO")} == {"OPENPTO_TILE", "OPENPTO_OFF"}


def test_guards_keep_nothing_that_the_trace_made():
    made = []

    @pypto.jit
    def kernel(x: pypto.Tensor):
        state = Record(inner=[x + 1.0])
        x[:] = state.inner[0] * Copying(state).value
        made.append(weakref.ref(state))

    kernel(torch.ones(2))
    gc.collect()
    assert made[0]() is None


@pytest.mark.parametrize(
    ("broken", "expression"),
    [
        *(("watch", "obj.own"), ("attribute", "module.own"), ("member", "Own().shared"), ("item", "table['a']")),
        *(
            ("use", "sum(items)"),
            ("_use_attributes", "int(obj)"),
            ("survey", "Opaque(obj)"),
            ("note", "variable.get()"),
        ),
    ],
)
def test_each_kind_of_guard_is_needed(broken, expression, monkeypatch):
    monkeypatch.setattr(Reads, broken, lambda *args, **kwargs: ())
    names = world()
    call = define(f"out[0] = {expression}", names, monkeypatch)
    assert call() == 1
    exec(READS[expression], names)
    assert call() == 1
