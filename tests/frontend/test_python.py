"""Ordinary Python in kernels and helpers, and its symbolic forms."""

import dataclasses
import functools
import math

import pytest
import torch

import pypto
from tests.language.support import FP32, Rows, blank, ints, kernel, ramp, run, same


def outputs(compiled, cases):
    return [run(compiled, ints(*case), ints(-1)).item() for case in cases]


def test_compile_time_python(backend, capsys):
    @kernel
    def k(x: Rows, out):
        """A docstring."""
        import operator

        first, *rest = sizes = [n for n in range(5) if n != 2]
        count: int = 0
        while True:
            count += 1
            if count < 2:
                continue
            break
        for _, (a, b) in enumerate(zip(sizes, rest, strict=False)):
            count += a * b
        else:
            count += sum(n for n in {1: 2}.values())
        try:
            raise KeyError
        except KeyError:
            count += (bonus := math.ceil(x.shape[1] / 2)) + bonus
        match sizes:
            case [0, second, *_] if second > first:
                count += (lambda *args, **kwargs: operator.add(*args, *kwargs.values()))(1, b=2)
        with pypto.options(vec_tile_shapes=[4]):
            print(f"{x} {x.shape[0]} {count:>3}")
        assert 0 < count < 99 and not first
        out[0] = count or None

    same(run(k, ramp(1, 3), ints(0)), [2 + 15 + 2 + 4 + 3])
    assert " 26" in capsys.readouterr().out


def test_a_dead_arm_is_never_evaluated(backend):
    @kernel
    def k(out):
        if pypto.cond(pypto.SymbolicScalar(2) > 3):
            out[0] = undefined  # noqa: F821
        elif pypto.cond(True):
            out[0] = 1

    same(run(k, ints(0)), [1])


def test_logic_on_symbolic_values(backend):
    @kernel
    def k(pair, out):
        a, b = pair[0], pair[1]
        tests = [a and b, a or b, not a, 0 < a < b, (a > 0) & ~(b > 5), (a > 0) | (b > 0)]
        out[0] = b * 1000 if a else 0
        for bit, test in enumerate(tests):
            if test:
                out[0] += 1 << bit

    assert outputs(k, [(0, 0), (0, 7), (2, 0), (2, 7)]) == [4, 2 + 4 + 32, 2 + 16 + 32, 7000 + 1 + 2 + 8 + 32]


def test_the_built_in_min_and_max(backend):
    def clipped(value):
        return max(0, min(value, 9, 20))

    @kernel
    def k(n, out):
        assert type(min(1, 2)) is int and max(["a", "bb"], key=len) == "bb" and min([], default=3) == 3
        out[0] = clipped(n[0])

    assert outputs(k, [(-4,), (5,), (11,)]) == [0, 5, 9]


def sign(n):
    if n < 0:
        return -1
    if n == 0:
        return 0
    return 1


def nested_return(n):
    if n >= 0:
        if n == 0:
            return 0
        n = 1
    with pypto.options(vec_tile_shapes=[1]):
        if n > 0:
            return n
    return -1


def with_keywords(*args, **kwargs):
    return (lambda n, zero=0: sign(n) + zero)(*args, **kwargs)


def with_nonlocal(n):
    result = 0

    def put(value):
        nonlocal result
        result = value

    if n < 0:
        put(-1)
    elif n > 0:
        put(1)
    return result


def recursive(n, depth=2):
    return recursive(n, depth - 1) if depth else sign(n)


def logged(function):
    @functools.wraps(function)
    def wrapper(n):
        return function(n)

    return wrapper


class Base:
    __zero = 0

    def method(self, n):
        return self.__zero if n == 0 else sign(n)


@dataclasses.dataclass
class Signer(Base):
    def method(self, n):
        if n > 0:
            return 1
        return super().method(n)

    __call__ = method
    static = staticmethod(sign)

    @classmethod
    def of_class(cls, n):
        return cls().method(n)


HELPERS = {
    "early return": sign,
    "nested return": nested_return,
    "keywords": with_keywords,
    "nonlocal": with_nonlocal,
    "recursive": recursive,
    "decorated": logged(sign),
    "options": pypto.options(vec_tile_shapes=[2])(pypto.options()(sign)),
    "marked": pypto.frontend.function(pypto.frontend.function()(sign)),
    "operation": pypto.operation.op_wrapper(sign),
    "partial": functools.partial(with_keywords, zero=0),
    "method": Signer().method,
    "static method": Signer.static,
    "class method": Signer.of_class,
    "callable": Signer(),
}


@pytest.mark.parametrize("name", HELPERS)
def test_helpers_branch_on_symbolic_values(backend, name):
    @kernel
    def k(n, out):
        out[0] = HELPERS[name](n[0]) + 10 * HELPERS[name](3)

    assert outputs(k, [(-5,), (0,), (5,)]) == [9, 10, 11]


def test_helpers_share_tensors_and_tile_shapes_but_not_names(backend):
    def step(total: int, other, i):
        pypto.set_vec_tile_shapes(5)
        other = other * 100.0
        if i == 1:
            return None, other
        for _ in pypto.loop(2):
            total[:] = total * 2.0
        return None, total + 0.0

    @kernel
    def k(x, out):
        total, other = x + 0.0, x + 0.0
        for i in pypto.loop(3):
            _, out[i:] = step(total, other, i)
            assert pypto.get_vec_tile_shapes() == [5]
        out[3:] = other

    same(run(k, ramp(1), blank(4)), [4, 100, 16, 1])


def test_nested_functions_rebind_across_a_loop(backend):
    @kernel
    def k(x: Rows, out):
        total = pypto.zeros([1])

        def add(i):
            nonlocal total
            if i != 1:
                total = total + x[i : i + 1]

        for i in pypto.loop(x.shape[0]):
            add(i)
        out[:] = total

    same(run(k, ramp(4), blank(1)), [8])


def test_a_generator_may_open_the_loops(backend):
    def positions(rows, columns):
        for row in pypto.loop(rows):
            for column in pypto.loop(columns):
                yield row, column

    @kernel
    def k(x, out):
        total = pypto.full([1, 1], 0.0, FP32)
        for _, (row, column) in enumerate(positions(*x.shape)):
            total = total + x[row : row + 1, column : column + 1]
        out[:] = total

    same(run(k, ramp(2, 3), blank(1, 1)), [[21]])


def without_source(text):
    namespace = {"pypto": pypto}
    exec(text, namespace)
    return kernel(namespace["k"])


def test_a_kernel_without_source_runs_as_the_builder_would(backend):
    k = without_source(
        "def k(x, out):\n"
        "    total = pypto.zeros([1])\n"
        "    for i in pypto.loop(4):\n"
        "        if pypto.cond(i != 1):\n"
        "            total[:] = total + x[i:i + 1]\n"
        "    out[:] = total\n"
    )
    same(run(k, ramp(4), blank(1)), [8])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for i in pypto.loop(2): x = x + 1.0", "`x` is read and rebound"),
        ("if x[0]: pass", "whose source is available"),
        ("return x", "cannot return"),
    ],
)
def test_what_needs_source_is_refused_without_it(body, message):
    with pytest.raises(pypto.error.PyptoGeneralError, match=message):
        without_source(f"def k(x):\n    {body}")(ints(1) if "x[0]" in body else ramp(1))


def test_source_that_changed_after_import_is_not_used(backend, tmp_path):
    path, namespace = tmp_path / "edited.py", {}
    path.write_text("def helper(x):\n    return x + 2.0\n")
    exec(compile("def helper(x):\n    return x + 1.0\n", str(path), "exec"), namespace)

    @kernel
    def k(x):
        x[:] = namespace["helper"](x)

    with pytest.warns(UserWarning, match="changed after it was loaded"):
        same(run(k, ramp(1)), [2])


def test_two_lambdas_on_one_line_are_told_apart(backend):
    first, second = (lambda x: x - x * 2.0), (lambda x: x * 2.0 - x)

    @pypto.frontend.jit
    def kernel(x: pypto.Tensor, out: pypto.Tensor):
        out[:] = pypto.concat([first(x), second(x)])

    out = torch.zeros(2)
    kernel(torch.ones(1), out)
    assert out.tolist() == [-1, 1]
