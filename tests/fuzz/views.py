"""Random programs of views, reads and writes, which must do what they do in torch, or be refused.

Run as `python -m tests.fuzz.views COUNT FIRST_SEED`.
"""

import linecache
import random
import sys
import types
from collections import Counter

import torch

import pypto
from pypto.error import PyptoGeneralError

VIEWS = """
    {t}.t(); {t}.permute(*range({t}.ndim - 1, -1, -1)); {t}.view(-1); {t}.reshape(-1); {t}.reshape(2, -1); {t}.flatten()
    {t}.view(-1, 2); {t}.narrow(0, 1, 2); {t}.select(-1, 1); {t}.chunk(2, -1)[1]; {t}.unbind()[0]; {t}[::2]; {t}[None]
    {t}[..., 1::2]; {t}.mT; {t}.diagonal(); {t}.contiguous(); {t}.squeeze(); {t}.movedim(0, -1); {t}.detach()
    {t}.unflatten(0, (2, -1)); {t}.clone(); {t} * 2; ({t} + 1).view(-1); {t}.split(2)[-1]
"""
WRITES = """
    {t}.add_({k}); {t}.mul_(-1); {t}.zero_(); {t}[0:1] = {t}[-1:] + {k}; {t}[-1] = {k}; {t}[:] = {t} * 2; {t}[::2] = {k}
    {t}.copy_({t}.flip(0)); {t}[{t} > 20] = {k}; {t}[1, :].add_({k}); {t}[0:2].sub_({k}); {t}.fill_({k}); {t}[i] = {k}
    {t}.select(0, i).add_({k}); torch.add({t}, {k}, out={t}); {t}[i] += {k}
"""
IN_TORCH = types.SimpleNamespace(loop=range)


def entries(text):
    return [entry.strip() for line in text.strip().splitlines() for entry in line.split(";")]


def arguments(flag):
    x, y = torch.arange(24.0).view(4, 6), torch.arange(16.0).view(2, 2, 4) * 3
    return x, y, torch.tensor([flag, 2]), torch.zeros(1, dtype=torch.float64)


def defined(lines, module, name="<torch>"):
    text = "\n".join(["def kernel(x: T, y: T, flags: T, total: T):", "    i = 1", *lines]) + "\n"
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    exec(compile(text, name, "exec"), scope := {"pypto": module, "torch": torch, "T": pypto.Tensor})
    return scope["kernel"]


def in_torch(lines, flag):
    defined(lines, IN_TORCH)(*(given := arguments(flag)))
    return given


def program(seed):
    """Lines that torch takes whichever way the branches go."""
    choices, names, lines = random.Random(seed), ["x", "y"], []

    def statement(is_nested):
        name, k = choices.choice(names), choices.randint(1, 9)
        match choices.choice(["view", "view", "write", "write", "read"]):
            case "view":
                new = choices.choice(names[2:]) if is_nested and names[2:] and k > 4 else f"v{len(names)}"
                view = choices.choice(entries(VIEWS)).format(t=name)
                if new in names:  # a name keeps its shape across run-time control flow
                    return None, f"shape = {new}.shape; {new} = {view}; assert {new}.shape == shape"
                if is_nested:
                    return None, f"w = {view}; assert w.ndim; {choices.choice(entries(WRITES)).format(t='w', k=k)}"
                return new, f"{new} = {view}; assert {new}.ndim"
            case "write":
                return None, choices.choice(entries(WRITES)).format(t=name, k=k)
        return None, f"total[:] = total * 3 + ({name}.double() * {name}.double().cumsum(-1)).sum()"

    while len(lines) < 10:
        if header := choices.choice(["", "", "", "for i in pypto.loop(flags[1]):", "if flags[0] > 0:"]):
            new, added = None, [f"    {header}", *(f"        {statement(True)[1]}" for _ in range(2))]
        else:
            new, text = statement(False)
            added = [f"    {text}"]
        try:
            for flag in (0, 1):
                in_torch([*lines, *added], flag)
        except (RuntimeError, IndexError, AssertionError, NameError):
            continue
        lines, names = lines + added, names + [new] * bool(new)
    return [*lines, *(f"    total[:] = total + {name}.double().sum()" for name in names)]


def outcome(seed):
    lines = program(seed)
    kernel = pypto.jit(defined(lines, pypto, f"<views {seed}>"))
    for flag in (0, 1):
        try:
            kernel(*(given := arguments(flag)))
        except PyptoGeneralError:
            return "refused"
        assert all(map(torch.allclose, given, in_torch(lines, flag))), "\n".join([f"seed {seed}", *lines])
    return "agreed"


if __name__ == "__main__":
    count, first = map(int, sys.argv[1:])
    print(dict(Counter(map(outcome, range(first, first + count)))))
