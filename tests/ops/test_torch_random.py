"""Torch's random operators in a kernel: their distributions, and where their numbers come from."""

import math

import pytest
import torch
from torch.nn import functional as F

import pypto
from pypto.error import FeError

T = pypto.Tensor
COUNT = 20_000
ONES = torch.ones(COUNT)

DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand in 16 bits": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn(2, COUNT // 2, dtype=torch.float64),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 9, (COUNT,)),
    "randint_like": lambda x: torch.randint_like(x, high=5),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "bernoulli_": lambda x: x.int().bernoulli_(0.8),
    "normal": lambda x: torch.normal(x * 2, 3.0),
    "normal of a size": lambda x: torch.normal(-1.0, 0.5, size=(COUNT,)),
    "uniform_": lambda x: torch.empty_like(x).uniform_(-2, 5),
    "normal_": lambda x: x.clone().normal_(4, 2),
    "exponential_": lambda x: x.clone().exponential_(4),
    "random_": lambda x: x.to(torch.int8).random_(),
    "geometric_": lambda x: x.clone().geometric_(0.25),
    "dropout": lambda x: F.dropout(x, 0.25),
    "native_dropout": lambda x: torch.native_dropout(x, 0.25, True)[1],
    "dropout1d": lambda x: F.dropout1d(x.view(2, -1, 2), 0.5).prod(-1),
    "dropout2d": lambda x: F.dropout2d(x.view(2, -1, 1, 2), 0.5).prod(-1),
    "dropout3d": lambda x: F.dropout3d(x.view(-1, 2, 1, 1), 0.5).prod(1),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x.view(2, -1, 2), 0.3, True).prod(-1),
    "multinomial": lambda x: torch.multinomial(x.view(-1, 4) * torch.tensor([1, 0, 2, 5]), 1),
    "several": lambda x: torch.multinomial(x.view(-1, 4) * torch.tensor([1, 0, 2, 5]), 2)[:, 1],
    "with replacement": lambda x: torch.tensor([0.0, 1, 0, 3, 0]).multinomial(COUNT, True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x.view(-1, 2) * torch.tensor([1, 2]))[:, 0],
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(-1, 2, 1)] * 3, dropout_p=0.25),
}


def kernel_of(function):
    def kernel(x: T) -> T:
        return function(x)

    return pypto.jit(kernel)


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    torch.manual_seed(0)


@pytest.mark.parametrize("name", DRAWS)
def test_the_distribution_is_torchs(name):
    ours, theirs = kernel_of(DRAWS[name])(ONES), DRAWS[name](ONES)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    a, b = (each.flatten().double().round(decimals=4).sort().values for each in (ours, theirs))
    gap = (torch.searchsorted(a, a, right=True) - torch.searchsorted(b, a, right=True)).abs().max() / len(a)
    assert gap < 2.2 * math.sqrt(2 / len(a))  # the Kolmogorov-Smirnov test, at one in 8,000


def test_a_permutation():
    order = kernel_of(lambda x: torch.randperm(50))(ONES)
    assert order.sort().values.tolist() == list(range(50)) != order.tolist()


@pypto.differentiable
@pypto.jit
def dropping(x: T[[pypto.DYNAMIC, pypto.STATIC]], p=0.5) -> T:
    return F.dropout(x, p)


def test_each_call_draws_anew_and_a_seed_repeats_them():
    dropping.forget()
    x, runs = torch.ones(3, 64), []
    for needs_gradient in (False, False, True):  # cold, warm, and under autograd
        torch.manual_seed(1)
        runs.append(torch.stack([dropping(x.requires_grad_(needs_gradient)) for _ in range(2)]))
    assert not torch.equal(*runs[0])
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])


@pytest.mark.triton
def test_every_backend_gives_the_same_numbers(backend, monkeypatch):
    kernel = kernel_of(lambda x: F.dropout(x, 0.5) + torch.randint(-5, 5, x.shape) + torch.rand_like(x))
    found = []
    for name in (backend, "interpreter"):
        monkeypatch.setenv("PYPTO_BACKEND", name)
        torch.manual_seed(2)
        found.append(kernel(torch.ones(3, 40)))
    assert torch.equal(*found)


def test_iterations_and_sites_differ_and_the_backward_pass_has_their_masks():
    @pypto.differentiable
    @pypto.jit
    def kernel(x: T) -> T:
        y, count = torch.empty_like(x), 0
        for i in pypto.loop(2):
            for j in pypto.loop(2):
                y[i * 2 + j] = F.dropout(x[i * 2 + j])
        while count < x[0, 0] + 1:
            y[4 + count] = F.dropout(x[4 + count])
            count += 1
        y[6], y[7] = F.dropout(x[6]), F.dropout(x[7])
        return y

    y = kernel(x := torch.ones(8, 64, requires_grad=True))
    assert len(y.unique(dim=0)) == 8
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_changing_probability_and_a_dynamic_axis_compile_nothing():
    dropping.forget()
    means = [(dropping(torch.ones(rows, 4000), p) == 0).float().mean() for rows, p in [(2, 0.1), (3, 0.5), (5, 0.9)]]
    assert means == pytest.approx([0.1, 0.5, 0.9], abs=0.02)
    assert dropping(torch.ones(2, 4000), 1.0).eq(0).all()
    assert [len(each._cache) for each in dropping._variants.values()] == [2]


def test_a_generator_of_the_programs():
    generator, state = torch.Generator(), torch.get_rng_state()
    kernel = kernel_of(lambda x: torch.rand(4, generator=generator))
    first, second, again = (kernel(ONES) for seed in (3, None, 3) if seed is None or generator.manual_seed(seed))
    assert torch.equal(first, again) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_kernel_that_seeds_the_generator_repeats_itself():
    def seeding(x):
        torch.manual_seed(5)
        return torch.randn(8) + F.dropout(x * 0 + 100, 0.5)

    def looping(x):
        torch.manual_seed(5)
        for _ in pypto.loop(2):
            x = F.dropout(x)
        return x

    kernel = kernel_of(seeding)
    assert torch.equal(kernel(ONES[:8]), kernel(ONES[:8]))
    with pytest.raises(FeError, match="Seed it outside the kernel"):
        kernel_of(looping)(ONES)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.bernoulli(x * 2),
        lambda x: torch.multinomial(-x, 1),
        lambda x: torch.normal(x, -x),
        lambda x: torch.randint(3, 3, (2,)),
        lambda x: torch.rand_like(x.int()),
        lambda x: F.dropout(x.int()),
    ],
)
def test_what_torch_refuses_raises(draw):
    with pytest.raises((RuntimeError, NotImplementedError)):
        draw(ONES)
    with pytest.raises(pypto.error.PyptoGeneralError):
        kernel_of(draw)(ONES)


def test_under_torchs_compiler_and_vmap():
    compiled = torch.compile(lambda x: dropping(x) + 2 * dropping(x), backend="aot_eager", fullgraph=True)
    y = compiled(x := torch.ones(2, 64, requires_grad=True))
    assert y.unique().tolist() == [0, 2, 4, 6]
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y) and not torch.equal(compiled(x), y)
    assert not torch.equal(*torch.vmap(dropping, randomness="different")(torch.ones(2, 1, 64)))
    assert torch.equal(*torch.vmap(dropping, randomness="same")(torch.ones(2, 1, 64)))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropping)(torch.ones(2, 1, 64))
