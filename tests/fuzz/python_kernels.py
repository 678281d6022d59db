"""Random kernels that lean on Python, against the same text run as plain Python over torch tensors.

The interpreter shares the front end with the compilers, so it cannot show the front end's faults. Run
`python -m tests.fuzz.python_kernels COUNT FIRST_SEED`.
"""

import collections
import linecache
import random
import re
import sys
import types
import warnings

import torch

import pypto
from pypto.error import CheckError, FeError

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
            "a, b, c, d, m, n = x[0:1] + 0, x[1:2] + 0, x[2:3] + 1, p, 0, 1",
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
import collections, contextlib, dataclasses, random, time, types
import numpy as np

@dataclasses.dataclass
class Record:
    step: int = 1
    note: object = None

def add(amount):
    return lambda n: n + amount

def or_else(value, default):
    return default if value is None else value

def limited(n, limit):
    if n > limit:
        raise OverflowError(f"{n} is too large")
    return n

def attempt(function):
    try:
        return function()
    except Exception:
        return 0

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
        "box, seq, table = Box(x[4:5] + 0, 2), [x[5:6] + 0, 3, a], {'t': x[0:1] + 5, 'n': 1}",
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
        return " + ".join(self.scalars)

    def simple(self):
        roll, scalar = self.random.random(), self.scalar()
        if roll > 0.3:
            return super().simple()
        choices = [
            f"box.add({self.value()})",
            f"m = box.count({scalar})",
            "swap(seq, 0, 2)",
            f"sum_rows({self.random.choice(['seq', 'box.inner'])}, x, {self.random.choice(['2', 't[0, 0]'])})",
            f"{self.random.choice(self.scalars)} += {scalar}",
            f"table.update(n={scalar})",
            f"fresh = [{self.value()}, 0]; fresh[1] = {scalar}; fresh[0] = fresh[0] + fresh[0]; box.t, box.n = fresh",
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


# For each kind of Python state: how it starts, statements that change it, and expressions that read it.
KINDS = [
    ("log = [1]", ["log.append({n})", "log += [2]", "log.clear()", "log = [{n}]"], ["len(log)", "sum(log)"]),
    ("seen = {1}", ["seen.add(2)", "seen.discard(1)"], ["len(seen)", "(2 in seen)", "({n} in seen)"]),
    (
        "memo = {}",
        ["memo['k'] = {n}", "memo['k'] = memo.get('k', 0) + 1", "memo.pop('k', 0)"],
        ["memo.get('k', 0)", "len(memo)"],
    ),
    ("groups = collections.defaultdict(list)", ["groups[0].append(1)"], ["len(groups[0])", "len(groups)"]),
    ("word = 'a'", ["word = 'bb'", "word = 'a'", "word += 'c'"], ["len(word)", "(word == 'a')"]),
    ("box.word = 'a'", ["box.word = 'bb'", "box.word = 'a'", "box.word += 'c'"], ["len(box.word)"]),
    ("step = add(1)", ["step = add(2)", "step = add(1)", "step = abs"], ["step({n})"]),
    ("numbers = iter(range(9999))", ["next(numbers)", "numbers = iter(range(1, 9999))"], ["next(numbers)"]),
    ("draws = random.Random(1)", ["draws.random()", "draws.seed(2)"], ["draws.randrange(5)"]),
    ("counts = np.zeros(2, int)", ["counts[0] += 1", "counts += 1", "counts.fill(0)"], ["int(counts[0])"]),
    (
        "rec = Record()",
        ["rec = dataclasses.replace(rec, note={n})", "rec = Record(rec.step + 1)", "rec.step = {n}"],
        ["rec.step", "or_else(rec.note, 2)"],
    ),
    (
        "one, two = [0], [0]; either = one",
        ["either = two", "either[0] += 1", "one[0] = {n}"],
        ["either[0]", "one[0]", "two[0]"],
    ),
    *(
        (
            f"{place} = None",
            [f"{place} = {{n}}", f"{place} = None", f"{place} = or_else({place}, 0) + 1"],
            [f"or_else({place}, 3)", f"({place} is None)", f"({place} or 2)"],
        )
        for place in ("maybe", "box.maybe", "table['maybe']")
    ),
    (
        "tile = None",
        [
            "tile = a",
            "tile = None",
            "tile = b if tile is None else tile + b",
            "if tile is not None: tile[:] = tile + 1",
        ],
        ["(tile is None)", "or_else(tile, c)[0, 0]"],
    ),
    (
        "pass",
        ["time.time()", "began = random.random()"],
        ["({n} in (0, 2))", "({n} not in range(1, 9, 2))", "{{1: 4, 2: 0}}.get({n}, 1)"],
    ),
    (
        "pass",
        ["assert {n} != 3, 'three'", "if {n} > 2: raise ValueError({n})"],
        ["limited({n}, 3)", "{{0: 1, 1: 2, 2: 0}}[{n}]"],
    ),
    (
        "pass",
        ["with contextlib.suppress(Exception): m = [1, 2][{n} % 2]"],
        ["attempt(lambda: limited({n}, 2))", "attempt(lambda: (0, 1).index({n}))"],
    ),
]


class OnceWriter(ObjectWriter):
    """Kernels with Python state that no phi can hold, with None, with lookups, and that raise and catch."""

    def __init__(self, seed):
        super().__init__(seed)
        starts, changes, reads = zip(*self.random.sample(KINDS, 2), strict=True)
        self.prologue = (*ObjectWriter.prologue, *starts)
        self.changes, self.reads = ([text for each in texts for text in each] for texts in (changes, reads))

    def filled(self, texts):
        return self.random.choice(texts).format(n=self.scalar())

    def simple(self):
        roll = self.random.random()
        if roll < 0.25:
            return [self.filled(self.changes)]
        if roll < 0.45:
            return [f"y[1:2] = y[1:2] + pypto.full([1, 2], 0 + {self.filled(self.reads)}, pypto.DT_INT32)"]
        return (
            [f"if {self.condition()}: {self.random.choice(['break', 'continue'])}"] if roll < 0.5 else super().simple()
        )


def outcome(seed):
    """Returns "agreed", "refused" while compiling, or "stopped" by a check that Python would have handled.

    A call that returns must give Python's values, warning or no warning, and one that Python fails must fail.
    """
    writer, filename = (ObjectWriter, JumpWriter, OnceWriter, OnceWriter)[seed % 4](seed), f"<kernel {seed}>"
    text = PRELUDE + (program := writer.program())
    linecache.cache[filename] = len(text), None, text.splitlines(True), filename
    model, real, result = {"pypto": EAGER}, {"pypto": pypto}, "agreed"
    try:
        for names in (model, real):
            exec(compile(text, filename, "exec"), names)
        kernel = pypto.jit(real["kernel"])
        read = [change for expression, change in SETTINGS.items() if expression in program]
        for table in [(0, 1), (2, 0), (3, 2), (1, 3)]:
            actual, expected = arguments(table), arguments(table)
            wanted, error = _raised(model["kernel"], *map(Eager, expected)), _raised(kernel, *actual)
            report = f"seed {seed}: {wanted!r} and {error}\n{program}"
            if isinstance(error, FeError):
                # Any other error of Python's would be a fault in the compiler.
                is_explained = (
                    wanted or error.__cause__ is None or re.search(r"only at run time|KeyError: \d", str(error))
                )
                assert is_explained and (isinstance(writer, OnceWriter) or "box.inner = " in program), report
                return "refused"
            if isinstance(error, CheckError) and "handler" in str(error):
                result = "stopped"
            elif wanted or error:
                assert wanted and isinstance(error, type(wanted)), report
            else:
                assert [each.tolist() for each in actual] == [each.tolist() for each in expected], report
            if read and table[0]:
                change = writer.random.choice(read).format(writer.random.randrange(2, 5))
                for names in (model, real):
                    exec(change, names)
    finally:
        del linecache.cache[filename]
    return result


def _raised(function, *arguments):
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments)
    except Exception as error:
        return error


if __name__ == "__main__":
    count, first = map(int, sys.argv[1:])
    print(dict(collections.Counter(outcome(seed) for seed in range(first, first + count))))
