"""Each operation's derivative: against finite differences, and against autograd where those say nothing."""

import math

import pytest
import torch

import pypto
from pypto import DT_BF16, DT_DOUBLE, DT_FP32, Tensor
from pypto.gradients import row_blocks

ROWS = torch.tensor([2, 0, 2, 1])
COLUMNS = torch.tensor([[0, 0, 3], [2, 1, 2], [1, 3, 3]])


def derived(function, inputs):
    """As a kernel that returns a tuple of tensors."""

    def results(*tensors):
        return found if isinstance(found := function(*tensors), tuple) else (found,)

    def count(*tensors):
        counts.append(len(results(*tensors)))

    counts, names = [], "xyz"[: len(inputs)]
    parameters, arguments = ", ".join(f"{name}: Tensor" for name in names), ", ".join(names)
    scope = {"Tensor": Tensor, "results": results, "count": count}
    exec(f"def counting({parameters}): count({arguments})", scope)
    pypto.jit(scope["counting"])(*(x.detach() for x in inputs))
    exec(f"def kernel({parameters}) -> ({'Tensor, ' * counts[0]}): return results({arguments})", scope)
    return pypto.differentiable(pypto.jit(scope["kernel"]))


def positive(*shape):
    return (torch.rand(shape, dtype=torch.float64) * 0.8 + 0.1).requires_grad_()


def gradcheck(function, *inputs):
    assert torch.autograd.gradcheck(derived(function, inputs), inputs, fast_mode=True, atol=1e-7, rtol=1e-6)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stacked(*functions):
    """One kernel for all, which compiles sooner than one for each."""
    return lambda *inputs: tuple(function(*inputs) for function in functions)


def methods(names):
    return stacked(*(lambda x, *rest, name=name: getattr(x, name)(*rest) for name in names.split()))


@pytest.mark.parametrize(
    "names",
    [
        "abs neg sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p sigmoid relu",
        "sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfc",
        "floor ceil trunc round sign silu gelu softplus frac",
    ],
)
def test_functions_of_one_operand(backend, names):
    gradcheck(lambda x: (*methods(names)(x), (x + 1).acosh()), positive(3, 4))


@pytest.mark.parametrize("shape", [(3, 4), (3, 1), (4,)])
def test_functions_of_two_operands(backend, shape):
    names = "add sub mul div pow fmod remainder maximum minimum atan2 hypot copysign"
    gradcheck(methods(names), positive(3, 4), positive(*shape))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_reductions_and_scans(backend, axis):
    names = "sum amax amin prod mean var std cumsum cumprod softmax log_softmax logsumexp"
    gradcheck(lambda x: methods(names)(x, axis), positive(3, 4, 5))


LAYOUTS = {
    "transpose": lambda x: (x.T * 2, x.reshape(2, 3, 2).permute(2, 0, 1)),
    "slices": lambda x: (x[1:, 1:3] * x[:2, :2], x[:, ::2], x[1], x[None, :, 2]),
    "flip and roll": lambda x: (x.flip(1), x.roll(1, 1), x.repeat(2, 2), x[:, :1].expand(3, 5)),
    "repeats": lambda x: (x.repeat_interleave(2, 0), (x * x).repeat_interleave(3, 1)[:, :9], (x.T * x.T).T),
    "concat": lambda x: (pypto.concat([x, x * x], 0), pypto.concat([x[:, :1], x], 1)),
    "pad": lambda x: (pypto.pad(x, [0, 3], value=2.0), x.triu(), x.tril(-1)),
    "view": lambda x: pypto.view(x, [2, 8], [2, 1], valid_shape=[1, 2]).sum(-1),
    "sort": lambda x: (x.sort(-1)[0], x.topk(2, -1)[0], x.topk(2, 0, largest=False)[0]),
    "clip": lambda x: (pypto.clip(x, 0.3, 0.7), pypto.where(x > 0.5, x * x, -x)),
    "a maximum in another rank": lambda x: x.T @ x.amax(1),
    "an element": lambda x: x * x[1, 2],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(backend, name):
    gradcheck(LAYOUTS[name], positive(3, 4))


INDEXED = {
    "rows": (lambda x, y, at: x[at] * y[0], ROWS),
    "gather": (lambda x, y, at: x.gather(1, at) * y[:, :3], COLUMNS),
    "index_add": (lambda x, y, at: pypto.index_add(x * 1, 0, at[:3], y), ROWS),
    "scatter": (lambda x, y, at: pypto.scatter(x, 1, at, y), COLUMNS),
    "scatter_add": (lambda x, y, at: pypto.scatter(x, 1, at, y, reduce="add"), COLUMNS),
    "scatter_multiply": (lambda x, y, at: pypto.scatter(x, 1, at, y, reduce="multiply"), COLUMNS),
}


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.triton
def test_repeated_indices(backend, name):
    function, indices = INDEXED[name]
    gradcheck(function, positive(3, 4), positive(3, 4), indices)


@pytest.mark.parametrize(("a_trans", "b_trans"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("batches", [((), ()), ((2,), (2,)), ((2, 1), (1, 3))], ids=str)
def test_products(backend, a_trans, b_trans, batches):
    a, b = positive(*batches[0], *(3, 4)[:: 1 - 2 * a_trans]), positive(*batches[1], *(4, 5)[:: 1 - 2 * b_trans])
    gradcheck(lambda a, b: pypto.matmul(a, b, DT_DOUBLE, a_trans=a_trans, b_trans=b_trans), a, b)


def compare(ours, theirs, *inputs, **tolerances):
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    leaves, expected = [x for x in inputs if x.requires_grad], theirs(*inputs)
    given = torch.randn_like(expected)
    result = derived(ours, inputs)(*inputs)
    found = torch.autograd.grad(result, leaves, given.reshape(expected.shape or result.shape))
    torch.testing.assert_close(found, torch.autograd.grad(expected, leaves, given), **tolerances)


@pytest.mark.parametrize(("stride", "padding", "dilation", "groups"), [(1, 1, 1, 1), (2, 0, 1, 2), (1, 2, 2, 4)])
def test_convolution(backend, stride, padding, dilation, groups):
    def ours(x, w):
        return pypto.conv(x, w, DT_FP32, [stride] * 2, [padding] * 4, [dilation] * 2, groups=groups)

    def theirs(x, w):
        return torch.conv2d(x, w, None, stride, padding, dilation, groups)

    compare(ours, theirs, torch.randn(2, 4, 7, 6), torch.randn(8, 4 // groups, 3, 3), atol=1e-4, rtol=1e-5)


KINKS = {
    "abs": lambda x: x.abs(),
    "relu": lambda x: x.relu(),
    "atan2": lambda x: x.atan2(x.flip(1)),
    "clamp": lambda x: x.clamp(0.0, 2.0),
    "maximum": lambda x: x.maximum(x.flip(1)) + 3 * x.minimum(x.flip(0)),
    "amax": lambda x: x.amax(1) + 3 * x.amin(1),
    "max": lambda x: x.max(1)[0] + 3 * x.min(1)[0] + 5 * x.max(),
    "several axes": lambda x: x[:2].amax() + 3 * x.view(3, 2, 2).amin((0, 2), True).sum() + 5 * x[:2].max(),
    "fmax": lambda x: x.fmax(x.flip(1)) + 3 * x.fmin(x.flip(0)),
    "cummax": lambda x: x.cummax(1)[0] + 3 * x.cummin(0)[0],
    "xlogy": lambda x: x.xlogy(x.flip(0) + 2),
    "prod": lambda x: x.prod(1),
    "cumprod": lambda x: x.cumprod(1),
    "pow": lambda x: x.pow(2.0) + x.pow(0.0) + x.abs().pow(x.abs() + 1),
    "norm": lambda x: (x * 0).norm() + x.norm(),
    "std": lambda x: (x * 0).std(1),
}


@pytest.mark.parametrize("name", KINKS)
def test_ties_and_kinks_are_torchs(backend, name):
    x = torch.tensor([[0.0, 2, 2, 0], [2, -1, 0, -1], [1, 2, 3, 3]])
    compare(KINKS[name], KINKS[name], x)


@pytest.mark.triton
def test_masked_positions_get_zero(backend):
    x, keep = torch.randn(4, 6), torch.rand(4, 6) < 0.6
    keep[:, 0] = True
    for function in (
        lambda x, keep: x.masked_fill(~keep, -math.inf).softmax(-1),
        lambda x, keep: x.masked_fill(~keep, -math.inf).logsumexp(-1),
    ):
        compare(function, function, x, keep)
    # Here autograd itself gives NaN.
    compare(
        lambda x: pypto.where(x > 0, x.sqrt() + x.log(), 0.0),
        lambda x: torch.where(x > 0, (y := x.abs()).sqrt() + y.log(), 0),
        x,
    )


def test_padding_gets_no_gradient_and_gives_no_nan(backend):
    def ours(x):
        tile = pypto.view(x, [4, 8], [0, 0], valid_shape=[3, 5])
        return (tile.log() / tile).softmax(-1).square().sum(-1).sum(0)

    compare(ours, lambda x: (x[:3, :5].log() / x[:3, :5]).softmax(-1).square().sum()[None], torch.rand(4, 6) + 0.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_gradients_are_summed_in_fp32(backend, dtype):
    @pypto.differentiable
    @pypto.jit
    def scale(x: pypto.Tensor([pypto.DYNAMIC, 8]), gain: Tensor, out: Tensor):
        for row in pypto.loop(x.shape[0]):
            out[row : row + 1] = x[row : row + 1] * gain

    x, gain = torch.ones(2560, 8, dtype=dtype), torch.ones(8, dtype=dtype, requires_grad=True)
    scale(x, gain, out := torch.empty_like(x))
    out.sum().backward()
    assert gain.grad.dtype == dtype
    assert gain.grad.tolist() == [2560] * 8


def test_casts_pass_a_gradient_through(backend):
    compare(lambda x: pypto.cast(x, DT_BF16).float() * 2, lambda x: x * 2, torch.randn(3, 4), atol=0, rtol=0)


BY_ROWS = {
    "norm": lambda x, w: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True) * w,
    "positions": lambda x, w: (x * w).tril(-60).cumsum(1) + x.flip(1) * x[:, :1],
    "top": lambda x, w: (x * w).topk(3, -1)[0].softmax(-1),
    "not by rows": lambda x, w: (x * w).flip(0) + (x * w).softmax(0),
}


@pytest.mark.parametrize("name", BY_ROWS)
@pytest.mark.parametrize("block", [8, 32])
def test_in_blocks_of_rows(backend, name, block, monkeypatch):
    monkeypatch.setattr(row_blocks, "BLOCK", block)
    compare(BY_ROWS[name], BY_ROWS[name], positive(67, 8).detach(), positive(8).detach())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.amax(1, keepdim=True)).exp(),
        lambda x: (e := (x - x.amax(1, keepdim=True)).exp()) / e.sum(0, keepdim=True),
        lambda x: (e := (x - x.amax(1, keepdim=True)).exp()) / (e.sum(1, keepdim=True) + 1),
        lambda x: (e := (x - x.amax(1, keepdim=True)).exp()) / e.square().sum(1, keepdim=True),
        lambda x: (e := (x - x.amax(1, keepdim=True).T).exp()) / e.sum(1, keepdim=True),
    ],
)
def test_a_maximum_that_does_not_cancel_keeps_its_gradient(function):
    gradcheck(function, positive(4, 4))


@torch.no_grad()
def largest(x):
    return x.abs().amax(-1, keepdim=True)


def scaled_in_a_block(x):
    with torch.no_grad():
        scale = x.square().sum()
        with torch.enable_grad():
            followed = x * 3
    return x / scale + followed


STOPPED = {
    "straight through": lambda x: x + (x.round() - x).detach(),
    "a factor": lambda x: x.detach().T @ x,
    "a helper": lambda x: x / largest(x),
    "a block": scaled_in_a_block,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", STOPPED)
def test_detach_and_no_grad_stop_a_gradient(backend, name, dtype):
    x = (torch.randint(1, 9, (4, 4)) / 4).to(dtype).requires_grad_()
    kernel = derived(STOPPED[name], [x])
    with torch.no_grad():  # the trace serves the later call too
        kernel(x)
    (found,), expected = torch.autograd.grad(sum(each.sum() for each in kernel(x)), x), STOPPED[name](x)
    torch.testing.assert_close(found, torch.autograd.grad(expected.sum(), x)[0])
