"""Random kernels that lean on Python, against the same text run as plain Python over torch tensors.

The interpreter shares the front end with the compilers, so it cannot show the front end's faults. Run
`python -m tests.fuzz.python_kernels COUNT FIRST_SEED`.
"""

import collections
import linecache
import random
import sys
import types
import warnings

import torch

import pypto
from pypto.error import PyptoWarning

ROWS = 6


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
    """Kernels whose state is in names."""

    tensors, scalars = list("abcd"), list("mn")
    prologue = ()

    def __init__(self, seed, rebinding):
        self.random, self.rebinding = random.Random(seed), rebinding
        self.depth, self.indices = 0, []

    def scalar(self):
        return self.random.choice([*self.scalars, *self.indices, *self.indices, "t[0, 0]", "t[0, 1]", "1"])

    def condition(self):
        return f"({self.scalar()} + {self.scalar()}) % {self.random.choice([2, 3])} == 0"

    def value(self):
        a, b, at = *self.random.choices(self.tensors, k=2), self.scalar()
        row = f"x[{at} % {ROWS}:{at} % {ROWS} + 1]" if "[" not in at else "x[1:2]"
        return self.random.choice([f"{a} + {b}", f"{a} + 1", row, f"{a} + {row}"])

    def simple(self):
        a, b, c = self.random.sample(self.tensors, 3)
        m, n = self.random.sample(self.scalars, 2)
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

    def last_scalar(self):
        return "m"

    def program(self):
        body = [line for _ in range(4) for line in self.statement()]
        start = []
        if self.rebinding:
            # Two names get their first value in the first iteration, after statements that read them in later ones.
            start = ["first = 1", "for outer in pypto.loop(2):"]
            body = [f"    {line}" for line in [*body, "if first: late, count, first = a + 1, 2, 0"]]
        shown = self.random.sample(self.tensors, 2)
        lines = [
            "a, b, c, d, m, n = x[0:1], x[1:2], x[2:3] + 1, p, 0, 1",
            *self.prologue,
            *start,
            *body,
            *(f"y[{2 + row}:{3 + row}] = {name}" for row, name in enumerate(shown)),
            f"y[4:5] = pypto.full([1, 2], {self.last_scalar()}, pypto.DT_INT32)",
        ]
        return (
            "def bump(v):\n    v[:] = v + 3\n"
            "def pick(c, u, v):\n    if c:\n        return u\n    return v + 1\n"
            "def kernel(x: pypto.Tensor, t: pypto.Tensor, p: pypto.Tensor, y: pypto.Tensor):\n"
        ) + "".join(f"    {line}\n" for line in lines)


def arguments(table):
    x = torch.arange(2 * ROWS, dtype=torch.int32).reshape(ROWS, 2) * 7
    return [x, torch.tensor([table]).int(), torch.tensor([[100, 200]]).int(), torch.zeros(5, 2).int()]


PRELUDE = """
import types

class Settings:
    shared = 1
    def __init__(self):
        self.own, self.table = 1, {"a": [1, 1]}
    @property
    def derived(self):
        return self.table["a"][1]

class Box:
    def __init__(self, t, n):
        self.t, self.n, self.inner = t, n, [t + 1]
    def add(self, term):
        self.t = self.t + term
    def count(self, step):
        if step % 2 == 0:
            self.n += 1
            return self.n
        return step

def swap(container, i, j):
    container[i], container[j] = container[j], container[i]

def sum_rows(container, x, count):
    for row in pypto.loop(count):
        container[0] = container[0] + x[row:row + 1]

def search(tile, count, wanted):
    for row in pypto.loop(count):
        for column in pypto.loop(2):
            if (row + column) % 3 == wanted % 4:
                return tile + row, column
        if row > 1:
            break
    return tile + 1, 2

def setting():
    return LIMITS.get("extra", 0) + module.step

settings, module, LIMITS, SIZES, FLAG = Settings(), types.ModuleType("module"), {"k": 1}, [1, 0], 1
module.step = 1
"""
# What a kernel may read, and how that is changed between calls.
SETTINGS = {
    "FLAG": "FLAG = {}",
    "module.step": "module.step = {}",
    "settings.own": "settings.own = {}",
    "settings.shared": "Settings.shared = {}",
    "settings.derived": "settings.table['a'][1] = {}",
    "settings.table['a'][0]": "settings.table = {{'a': [{}, 1]}}",
    "LIMITS['k']": "LIMITS['k'] = {}",
    "sum(SIZES)": "SIZES[1] = {}",
    "len(SIZES)": "SIZES.append({})",
    "setting()": "LIMITS['extra'] = {}",
}


class ObjectWriter(Writer):
    """Kernels whose state is in items and attributes too, and that read settings."""

    prologue = (
        "box, seq, table, log = Box(x[4:5], 2), [x[5:6], 3, a], {'t': x[0:1] + 5, 'n': 1}, []",
        "same = seq",
    )

    def __init__(self, seed):
        super().__init__(seed, rebinding=True)
        places = ["box.t", "box.inner[0]", "seq[0]", "same[-1]", "table['t']"]
        self.tensors = [*self.random.sample("abcd", 2), *self.random.sample(places, 3)]
        self.scalars = ["m", *self.random.sample(["box.n", "seq[1]", "same[1]", "table['n']"], 2)]

    def scalar(self):
        return self.random.choice(list(SETTINGS)) if self.random.random() < 0.25 else super().scalar()

    def last_scalar(self):
        return f"{' + '.join(self.scalars)} + len(log)"

    def simple(self):
        roll, scalar = self.random.random(), self.scalar()
        if roll < 0.01:
            return ["log.append(1)"]
        if roll > 0.3:
            return super().simple()
        choices = [
            f"box.add({self.value()})",
            f"m = box.count({scalar})",
            "swap(seq, 0, 2)",
            f"sum_rows({self.random.choice(['seq', 'box.inner'])}, x, {self.random.choice(['2', 't[0, 0]'])})",
            f"{self.random.choice(self.scalars)} += {scalar}",
            f"table.update(n={scalar})",
            f"fresh = [{self.value()}, 0]; fresh[1] = {scalar}; fresh[0] += fresh[0]; box.t, box.n = fresh",
            f"box.inner = [{self.value()}]" if roll < 0.05 else f"setattr(box, 't', {self.value()})",
        ]
        return [self.random.choice(choices)]


class JumpWriter(ObjectWriter):
    """Kernels that leave their loops early, and compute with run-time floats and scalar operands."""

    prologue = (*ObjectWriter.prologue, "f, g, box.f = 0.5, 1, 2.5")
    floats = ("f", "g", "box.f")

    def real(self):
        a, b = self.random.choices(self.floats, k=2)
        forms = [f"({a} * 1.5 + {b}) % 7", f"{self.scalar()} * 0.25", f"max({a}, {b} / 2.0)", f"abs({a} - {b})"]
        return self.random.choice([*forms, "0.75", "3", f"({a} if {super().condition()} else 0.5)"])

    def condition(self):
        roll, plain = self.random.random(), super().condition()
        if roll < 0.25:
            return f"{self.real()} {self.random.choice(['<', '>=', '!='])} {self.random.choice(self.floats)}"
        return f"({plain} {self.random.choice(['and', 'or'])} not {self.real()} > 1)" if roll < 0.35 else plain

    def last_scalar(self):
        return f"{super().last_scalar()} + int((f + 2 * g + 3 * box.f) * 64.0)"

    def simple(self):
        roll, (a, b) = self.random.random(), self.random.sample(self.tensors, 2)
        if roll < 0.25:
            jump = self.random.choice(["break", "continue"] * 4 + ["return"])
            return [jump] if self.depth and roll < 0.05 else [f"if {self.condition()}: {jump}"]
        if roll > 0.55:
            return super().simple()
        choices = [
            *[f"{self.random.choice(self.floats)} = {self.real()}"] * 3,
            f"{a} = {b} + {self.scalar()}",
            f"m = int(1.0 * {self.real()})",
            f"{a}, m = search({b}, {self.random.choice(['3', 't[0, 0]'])}, {self.scalar()})",
        ]
        return [self.random.choice(choices)]

    def statement(self):
        roll, name = self.random.random(), f"w{self.depth}"
        if self.depth >= 2:
            return self.simple()
        if roll < 0.08:
            lines = [f"{name} = 0", f"while {name} < {self.scalar()} % 3:", f"    {name} += 1", *self.block()]
        elif roll < 0.16:
            lines = [f"for {name} in range(2):", *self.block()]
        else:
            lines = super().statement()
        is_loop = roll < 0.16 or lines[0].startswith("for")
        return [*lines, "else:", f"    {self.simple()[0]}"] if is_loop and self.random.random() < 0.3 else lines


def outcome(seed):
    """ "agreed", or "warned" if the kernel said that it might not. Anything else raises."""
    writer, filename = (JumpWriter if seed % 2 else ObjectWriter)(seed), f"<kernel {seed}>"
    text = PRELUDE + writer.program()
    linecache.cache[filename] = len(text), None, text.splitlines(True), filename
    model, real = {"pypto": EAGER}, {"pypto": pypto}
    try:
        for names in (model, real):
            exec(compile(text, filename, "exec"), names)
        kernel = pypto.jit(real["kernel"])
        read = [change for expression, change in SETTINGS.items() if expression in text[len(PRELUDE) :]]
        for table in [(0, 1), (2, 0), (3, 2), (1, 3)]:
            actual, expected = arguments(table), arguments(table)
            model["kernel"](*map(Eager, expected))
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", PyptoWarning)
                kernel(*actual)
            if any("nothing reads it" not in str(each.message) for each in caught):
                return "warned"
            assert [each.tolist() for each in actual] == [each.tolist() for each in expected], f"seed {seed}:{text}"
            if read and table[0]:
                change = writer.random.choice(read).format(writer.random.randrange(2, 5))
                for names in (model, real):
                    exec(change, names)
    finally:
        del linecache.cache[filename]
    return "agreed"


if __name__ == "__main__":
    count, first = map(int, sys.argv[1:])
    print(dict(collections.Counter(outcome(seed) for seed in range(first, first + count))))
