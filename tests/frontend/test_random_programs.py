"""Random kernels must do what the same text does as plain Python, with loops and branches really running."""

import linecache
import random
import types

import pytest
import torch

import pypto

ROWS = 6
TENSORS, SCALARS = "abcd", "mn"


class Eager:
    """A model of `pypto.Tensor` for whole tiles of integers."""

    def __init__(self, data):
        self.data = data

    def __add__(self, other):
        return Eager(self.data + getattr(other, "data", other))

    def __getitem__(self, key):
        return int(self.data[key]) if isinstance(key, tuple) else Eager(self.data[key].clone())

    def __setitem__(self, key, value):
        self.data[key] = value.data


EAGER = types.SimpleNamespace(
    loop=range,
    cond=bool,
    full=lambda shape, value, dtype: Eager(torch.full(shape, value)),
    reshape=lambda tensor, shape, inplace: tensor,
    DT_INT32=None,
    Tensor=Eager,
)


class Writer:
    def __init__(self, seed, rebinding):
        self.random, self.rebinding = random.Random(seed), rebinding
        self.depth, self.indices = 0, []

    def scalar(self):
        return self.random.choice([*SCALARS, *self.indices, *self.indices, "t[0, 0]", "t[0, 1]", "1"])

    def condition(self):
        return f"({self.scalar()} + {self.scalar()}) % {self.random.choice([2, 3])} == 0"

    def value(self):
        a, b, at = *self.random.choices(TENSORS, k=2), self.scalar()
        row = f"x[{at} % {ROWS}:{at} % {ROWS} + 1]" if "[" not in at else "x[1:2]"
        return self.random.choice([f"{a} + {b}", f"{a} + 1", row, f"{a} + {row}"])

    def simple(self):
        a, b, c = self.random.sample(TENSORS, 3)
        m, n = self.random.sample(SCALARS, 2)
        choices = [
            f"{a}[:] = {self.value()}",
            f"{a}[0:1] = {b}[0:1] + 1",
            f"bump({a})",
            f"{a}[:] = pypto.reshape(x[3:4] + {b}, [1, 2], inplace=True)",
            f"pypto.reshape({a}, [1, 2], inplace=True)[0:1] = {b} + 2",
            f"y[0:1] = y[0:1] + {a}",
            f"y[1:2] = y[1:2] + pypto.full([1, 2], {self.scalar()}, pypto.DT_INT32)",
        ]
        if self.rebinding:
            choices += [
                f"{a} = {self.value()}",
                f"{a} = {self.value()}",
                f"{a} = {b}",
                f"{a}, {b} = {b}, {a}",
                f"{a} = {b} if {self.condition()} else {c}",
                f"{a} = pick({self.condition()}, {b}, {c})",
                f"{m} = {self.scalar()} + 1",
                f"{m}, {n} = {n}, {m}",
                f"{m} = {self.random.randrange(3)}",
                f"late = {self.value()}",
                f"if not first: {a} = late + {a}",
                f"if not first: {m} = count % 5",
                f"count = {self.scalar()}",
            ]
        return [self.random.choice(choices)]

    def statement(self):
        roll = self.random.random() if self.depth < 3 else 1
        if roll < 0.2:
            self.indices.append(f"i{self.depth}")
            bound = self.random.choice(["1", "2", "3", "t[0, 0]", "t[0, 1]"])
            lines = [f"for {self.indices[-1]} in pypto.loop({bound}):", *self.block()]
            self.indices.pop()
            return lines
        if roll < 0.42 and (self.rebinding or self.indices):
            lines = [f"if pypto.cond({self.condition()}):", *self.block()]
            return [*lines, "else:", *self.block()] if self.random.random() < 0.5 else lines
        return self.simple()

    def block(self):
        self.depth += 1
        lines = [line for _ in range(self.random.randint(1, 3)) for line in self.statement()]
        self.depth -= 1
        return [f"    {line}" for line in lines]

    def program(self):
        body = [line for _ in range(4) for line in self.statement()]
        start = []
        if self.rebinding:
            # Two names get their first value in the first iteration, after statements that read them in later ones.
            start = ["first = 1", "for outer in pypto.loop(2):"]
            body = [f"    {line}" for line in [*body, "if first: late, count, first = a + 1, 2, 0"]]
        shown = self.random.sample(TENSORS, 2)
        lines = [
            "a, b, c, d, m, n = x[0:1], x[1:2], x[2:3] + 1, p, 0, 1",
            *start,
            *body,
            *(f"y[{2 + row}:{3 + row}] = {name}" for row, name in enumerate(shown)),
            "y[4:5] = pypto.full([1, 2], m, pypto.DT_INT32)",
        ]
        return (
            "def bump(v):\n    v[:] = v + 3\n"
            "def pick(c, u, v):\n    if c:\n        return u\n    return v + 1\n"
            "def kernel(x: pypto.Tensor, t: pypto.Tensor, p: pypto.Tensor, y: pypto.Tensor):\n"
        ) + "".join(f"    {line}\n" for line in lines)


def define(text, module, filename):
    namespace = {"pypto": module}
    exec(compile(text, filename, "exec"), namespace)
    return namespace["kernel"]


def arguments(table):
    x = torch.arange(2 * ROWS, dtype=torch.int32).reshape(ROWS, 2) * 7
    return [x, torch.tensor([table]).int(), torch.tensor([[100, 200]]).int(), torch.zeros(5, 2).int()]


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


@pytest.mark.parametrize("seed", range(25))
def test_jit(backend, seed, monkeypatch):
    check_jit(seed, monkeypatch)


@pytest.mark.parametrize("seed", range(15))
def test_builder(backend, seed):
    check_builder(seed)


def test_many_more_on_the_interpreter(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    for seed in [*range(100, 160), 180, 1091, 2233]:
        check_jit(seed, monkeypatch)
