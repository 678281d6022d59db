import math
import types
import warnings

import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto.error import FeError, PyptoWarning
from pypto.runtime.kernel import CompileClock
from tests.fuzz import changing_numbers

X = torch.linspace(-3, 3, 48).view(12, 4)


def compiles(call, values):
    """For how many of the values the call compiles."""
    count = 0
    for value in values:
        before = CompileClock.seconds
        call(value)
        count += CompileClock.seconds != before
    return count


def arithmetic(x: Tensor, out: Tensor, rate, step=1):
    correction = math.sqrt(1 - 0.999 ** abs(step + 9)) / max(float(rate), 1e-3)
    assert isinstance(rate, float) and type(step) is int
    out[:] = pypto.maximum(x * (1 / rate) + step / 4 + step // 4 - step % 4, correction) * rate


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_bits_are_the_constants(dtype, monkeypatch):
    kernel, x = pypto.jit(arithmetic), X.to(dtype)
    values = [(0.1 * n + 0.07, 2 * n - 7) for n in range(8)]
    results = {value: torch.empty_like(x) for value in values}
    assert compiles(lambda value: kernel(x, results[value], value[0], step=value[1]), values) <= 3
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    for value, result in results.items():
        pypto.jit(arithmetic)(x, expected := torch.empty_like(x), *value)
        assert torch.equal(result, expected)


def test_python_raises_what_it_would_for_a_constant():
    kernel = pypto.jit(arithmetic)
    for rate in (1.0, 2.0, 3.0):
        kernel(X, X.clone(), rate)
    with pytest.raises(FeError, match="division by zero"):
        kernel(X, X.clone(), 0.0)


def test_random_uses_give_the_constants_bits_or_error(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    seeds = [58, 131, 208, 294, 341, 522, 596, 605, 746, *range(5, 234, 24)]
    assert [fault for seed in seeds for fault in changing_numbers.check(seed)] == []


def test_an_infinite_limit_for_integers():
    @pypto.jit
    def below(n: Tensor, limit) -> Tensor:
        return n < limit

    for limit in (1.0, 2.0, 2.5, math.inf, -math.inf, math.nan, 1e10, 3.0):
        assert torch.equal(below(n := torch.arange(-1, 4).int(), limit), n < limit)


def test_a_position_is_an_offset_or_a_bound():
    @pypto.jit
    def append(x: Tensor, cache: Tensor([DYNAMIC, 4]), total: Tensor, position):
        cache[position] = x[position] + pypto.amax(x[position : position + 2], 0)
        running = pypto.zeros(4)
        for i in pypto.loop(position + 1):
            running = running + cache[i] * (position - i)
        total[:] = running

    cache, total = torch.zeros(12, 4), torch.empty(4)

    def call(position):
        append(X, cache, total, position)
        torch.testing.assert_close(cache[position], X[position] + X[position + 1])
        torch.testing.assert_close(total, torch.arange(position, -1.0, -1) @ cache[: position + 1])

    assert compiles(call, range(11)) == 2


def test_a_negative_index_still_counts_from_the_end():
    @pypto.jit
    def pick(x: Tensor, out: Tensor, at):
        out[:] = x[at - 1] + 0.0

    for at in (3, 4, 5, 0, -2, 1):
        pick(X, out := torch.empty(4), at)
        assert torch.equal(out, X[at - 1])


LOOKS = {
    "branch": lambda x, n: x * n if n > 6 else x,
    "range": lambda x, n: sum((x for _ in range(n)), x),
    "shape": lambda x, n: x + x[:n].sum(0, keepdim=True),
    "key": lambda x, n: x * {n: 2.0}.get(5, 3.0),
    "text": lambda x, n: x * len(f"{n}"),
    "repeated list": lambda x, n: x * len([0] * n),
}


@pytest.mark.parametrize("compute", LOOKS.values(), ids=LOOKS)
def test_a_number_that_python_looks_at_stays_a_constant(compute, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")

    @pypto.jit
    def kernel(x: Tensor, out: Tensor, scale, count):
        out[:] = compute(x, count) * scale

    def call(value):
        kernel(X, out := torch.empty_like(X), *value)
        torch.testing.assert_close(out, compute(X, value[1]) * value[0])

    with pytest.warns(PyptoWarning, match="keeps compiling, because the argument `count` changes") as caught:
        assert compiles(call, [(n / 3, n) for n in range(1, 13)]) == 12
    assert len(caught) == 1 and caught[0].filename == __file__
    assert compiles(call, [(n / 7, 9) for n in range(5)]) == 0


def test_a_changing_shape_is_blamed(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    kernel = pypto.jit(arithmetic)
    with pytest.warns(PyptoWarning, match="the shape of `x` changes"):
        compiles(lambda rows: kernel(X[:rows], X[:rows].clone(), 1.0), range(1, 13))


def test_attributes_and_items():
    settings, group = types.SimpleNamespace(rate=0.0), {"decay": 0.0}

    @pypto.jit
    def kernel(x: Tensor, out: Tensor):
        out[:] = x * settings.rate - group["decay"] ** 2

    def call(value):
        settings.rate, group["decay"] = value, value + 1
        kernel(X, out := torch.empty_like(X))
        torch.testing.assert_close(out, X * value - (value + 1) ** 2)

    assert compiles(call, [0.5 * n for n in range(6)]) == 2


def test_a_seed():
    def noise(out: Tensor, seed):
        out[:] = pypto.uniform([8], [seed], [0, 0], [1], pypto.DT_FP32)

    kernel, results = pypto.jit(noise), torch.empty(5, 8)
    assert compiles(lambda seed: kernel(results[seed], seed), range(5)) == 2
    pypto.jit(noise)(expected := torch.empty(8), 4)
    assert torch.equal(results[4], expected)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_under_torch_compile(compiler):
    kernel = pypto.jit(arithmetic)

    def model(x, rate, step):
        kernel(x.t(), out := torch.empty(4, 12), rate, step=step)
        return out + 1

    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    with warnings.catch_warnings(), torch._dynamo.config.patch(recompile_limit=3):
        warnings.simplefilter("error", PyptoWarning)
        for step in range(2, 9):
            assert torch.equal(compiled(X, step / 3, step), model(X, step / 3, step))
    torch.compiler.reset()


def test_an_exported_graph_holds_the_constant():
    kernel = pypto.jit(arithmetic)

    class Model(torch.nn.Module):
        def forward(self, x):
            kernel(x, out := torch.empty_like(x), 3.0)
            return out

    for rate in (1.0, 2.0):
        kernel(X, X.clone(), rate)
    (node,) = (x for x in torch.export.export(Model(), (X,)).graph.nodes if "openpto" in str(x.target))
    torch.ops.openpto.launch(0, [X], [out := torch.empty_like(X)], [False, True], node.args[-1])
    assert torch.equal(out, Model()(X))


@pytest.mark.parametrize("numbers", [(1, 3, 4, -2), (1.5, 3.0, 0.0, -2.5)])
def test_one_that_meets_another_value_where_paths_join(numbers):
    @pypto.jit
    def kernel(flags: pypto.Tensor, out: pypto.Tensor, number):
        chosen, last, halved, pair = 0, 7, number, [1, 2]
        if flags[0]:
            chosen, pair[1] = number * 2, number
        for _ in pypto.loop(flags[1]):
            last, halved = number, halved * 2
        for place, value in enumerate([chosen, last, halved, pair[1]]):
            out[place : place + 1] = pypto.full([1], value, pypto.DT_FP32)

    for number in numbers:
        for flags, expected in ([0, 0], [0, 7, number, 2]), ([1, 2], [2 * number, number, 4 * number, number]):
            kernel(torch.tensor(flags), out := torch.zeros(4), number)
            assert out.tolist() == expected
