"""Torch functions that go through the dispatcher give torch's values, gradients and errors."""

import math
import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import pypto
from pypto.error import FeError
from tests.fuzz.spellings import table
from tests.language.test_whole_axes import variants
from tests.ops.checking import run

T = pypto.Tensor


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


# `x` and `y` are [2, 4, 5, 5], `i` is INT64 of that shape and below 4, and `a` is positive-definite.
LAYERS = table("""
    F.interpolate(x, scale_factor=2); F.interpolate(x, (7, 3), mode="bilinear")
    F.interpolate(x, (3, 2), mode="bicubic", antialias=True); F.pixel_shuffle(x, 2); F.adaptive_max_pool2d(x, 3, True)
    F.conv_transpose2d(x, y.transpose(0, 1), y[0, :, 0, 0], 2, 1, 1, 2)
    F.conv_transpose1d(x[0], a[:, None], dilation=2)
    F.fold(F.unfold(x, 2, padding=1), 5, 2, padding=1); F.instance_norm(x, weight=y[0, :, 0, 0])
    F.batch_norm(x, None, None, training=True); F.grid_sample(x, y[..., :2], align_corners=False)
    F.max_pool2d(x, 3, 2, 1, 2, True, True); F.avg_pool2d(x, 3, 2, 1, True, False)
    F.multi_head_attention_forward(x[0], y[0], y[1], 5, 1, y.reshape(-1, 5)[:15], None, None, None, False, 0, a, None)
    F.embedding_bag(i[0, 0], x[0, 0], mode="max"); F.adaptive_avg_pool3d(x, (3, None, 2))
    F.ctc_loss(x[0].log_softmax(-1), i[0, 0, :, :2] + 1, [4] * 5, [2] * 5)
    F.gaussian_nll_loss(x, y, y * y); F.mse_loss(x, y, size_average=False); F.bilinear(x, y, x[0])
""")
INDEXING = table("""
    x.scatter_reduce(1, i, y, "amax"); x.round().scatter_reduce(1, i, y.round(), "amin", include_self=False)
    x.scatter_reduce(2, i, y, "mean"); x.index_reduce(2, i[0, 0, 0], y, "prod"); x.masked_scatter(i > 1, y)
    x.clone().masked_scatter_(i > 1, y); x.diagonal_scatter(y[..., 0], 0, 2, 3); x.put(i, y, True); torch.dstack([x, y])
    i @ i; x.nanquantile(0.3, 1); i.mode(1); torch.cdist(x, y, 1); x.mH; torch.kron(a, a)
""")
SYSTEMS = table("""
    torch.linalg.solve_triangular(a, x, upper=False); torch.linalg.cholesky(a); torch.linalg.inv(a); x.det()
    torch.linalg.solve_triangular(x, y, upper=True, left=False, unitriangular=True); torch.linalg.solve(a.flip(0), y)
""")
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 2.0, 1e-4, 0.999, 19.5, -30.25]
SPECIAL = table("""
    x.lgamma(); x.double().digamma(); x.abs().polygamma(2); x.erfinv(); x.i0(); torch.special.entr(x); x.frexp()
""")


def outcome(function, operands):
    operands = [each.clone().requires_grad_(each.is_floating_point()) for each in operands]
    result = function(*operands)
    if result.requires_grad:
        (result * torch.arange(len(result)).cos()).sum().backward()
    return result.detach(), [torch.zeros_like(x) if x.grad is None else x.grad for x in operands if x.requires_grad]


def assert_as_in_torch(text, *operands, **tolerances):
    def joined(x, y, i, a):
        results = tree_leaves(eval(text, {"torch": torch, "F": functional}, {"x": x, "y": y, "i": i, "a": a}))
        return torch.cat([each.flatten().float() for each in results])

    @pypto.differentiable
    @pypto.jit
    def kernel(x: T, y: T, i: T, a: T) -> T:
        return joined(x, y, i, a)

    torch.testing.assert_close(outcome(kernel, operands), outcome(joined, operands), equal_nan=True, **tolerances)


@pytest.fixture
def operands():
    torch.manual_seed(0)
    x, y = torch.randn(2, 2, 4, 5, 5)
    return x, y, torch.randint(4, x.shape), x[0, 0] @ x[0, 0].T + torch.eye(5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("text", [*LAYERS, *INDEXING, *SYSTEMS])
def test_values_and_gradients_are_torchs(interpreted, text, operands):
    assert_as_in_torch(text, *operands, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("text", SPECIAL)
def test_special_functions_at_their_edges(interpreted, text, operands):
    assert_as_in_torch(text, torch.tensor(EDGES), *operands[1:], rtol=1e-5, atol=1e-6)


@pytest.mark.triton
def test_a_compiled_sample(backend, operands):
    def block(x, i, a):
        peaks = functional.interpolate(x, scale_factor=1.2)[..., 1:, 1:].scatter_reduce(1, i, x, "amax")
        return torch.linalg.solve_triangular(a, peaks, upper=False)

    @pypto.jit
    def kernel(x: T, i: T, a: T) -> T:
        return block(x, i, a)

    x, _, i, a = operands
    torch.testing.assert_close(kernel(x, i, a), block(x, i, a))


DYNAMIC = table("""
    F.interpolate(x, scale_factor=2); F.interpolate(x[..., ::2], x.shape[2:], mode="bilinear"); F.instance_norm(x)
    F.adaptive_avg_pool2d(x, 3); F.conv_transpose2d(x, x.new_ones(2, 1, 3, 3), stride=2); F.pixel_unshuffle(x, 2)
    F.glu(x).diff(dim=2); torch.linalg.solve_triangular(x @ x.mT / 9, x, upper=False, unitriangular=True)
""")


@pytest.mark.parametrize("text", DYNAMIC)
def test_one_variant_serves_every_size(interpreted, text):
    def compute(x):
        return eval(text, {"torch": torch, "F": functional}, {"x": x})

    @pypto.jit
    def kernel(x: T[[pypto.DYNAMIC, pypto.STATIC, pypto.DYNAMIC, pypto.DYNAMIC]]) -> T:
        return compute(x)

    torch.manual_seed(0)
    for shape in (2, 2, 6, 8), (3, 2, 10, 4):
        x = torch.randn(shape)
        torch.testing.assert_close(kernel(x), compute(x), rtol=1e-4, atol=1e-4)
    assert variants(kernel) == 1


@pytest.mark.parametrize(
    "layer",
    [lambda: torch.nn.LSTM(3, 4, 2, bidirectional=True), lambda: torch.nn.GRU(3, 4, bias=False, batch_first=True)],
    ids=["LSTM", "GRU"],
)
def test_a_recurrent_layer_is_a_loop_over_any_length(interpreted, layer):
    torch.manual_seed(0)
    module = layer()

    def compute(x):
        return torch.cat([each.flatten() for each in tree_leaves(module(x))])

    @pypto.jit
    def kernel(x: T[[pypto.DYNAMIC, pypto.DYNAMIC, pypto.STATIC]]) -> T:
        return compute(x)

    with torch.no_grad():
        for x in torch.randn(2, 3, 3), torch.randn(5, 4, 3):
            torch.testing.assert_close(kernel(x), compute(x))
    assert variants(kernel) == 1


def test_a_decomposition_rounds_16_bits_once(interpreted):
    @pypto.jit
    def kernel(x: T) -> T:
        return functional.interpolate(x, 9, mode="linear")

    x = torch.arange(1000.0, 1004).half().view(1, 1, 4)
    assert torch.equal(kernel(x), functional.interpolate(x.float(), 9, mode="linear").half())


def test_views_and_updates_reach_the_operand(interpreted):
    def body(x, mean, variance):
        functional.instance_norm(x.unsqueeze(0), mean, variance, momentum=0.5)
        x.adjoint().mul_(2)
        x.fill_diagonal_(0)

    run(body, x := torch.tensor([[1.0, 3], [4, 8]]), mean := torch.zeros(2), variance := torch.ones(2))
    assert (x.tolist(), mean.tolist(), variance.tolist()) == ([[0, 6], [8, 0]], [1, 3], [1.5, 4.5])


def test_a_partial_tile_is_right_or_refused(interpreted):
    def body(x, length, out, compute):
        out[0:] = compute(pypto.view(x, [4], [0], valid_shape=[length[0]]))

    x, out = torch.tensor([1.0, 2, 3, 4]), torch.full([4], 9.0)
    run(lambda *tensors: body(*tensors, torch.lgamma), x, torch.tensor([3]), out)
    torch.testing.assert_close(out, torch.tensor([0, 0, math.log(2), 9]))
    run(lambda *tensors: body(*tensors, torch.trapezoid), x, torch.tensor([4]), out)
    assert out[0] == 7.5
    run(lambda *tensors: body(*tensors, pypto.flipud), x, torch.tensor([3]), out)
    assert out.tolist() == [3, 2, 1, 9]
    with pytest.raises(RuntimeError, match="`trapezoid` takes whole tensors, and axis 0 of a tile holds 3 of 4"):
        run(lambda *tensors: body(*tensors, torch.trapezoid), x, torch.tensor([3]), out)


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda x: functional.pixel_shuffle(x[None], 2), FeError, "RuntimeError: .*pixel_shuffle"),
        (lambda x: functional.interpolate(x[None]), FeError, "ValueError: either size or scale_factor"),
        (lambda x: torch.linalg.eigvalsh(x), FeError, "does not work in a kernel: it needs `_linalg_eigh`"),
        (lambda x: x.is_leaf, FeError, "Only a tensor outside the kernel"),
        (lambda x: x.squeeze_(), FeError, "Bind the name anew"),
        (lambda x: x.masked_scatter(x == 0, x[0]), RuntimeError, "fewer elements in its source"),
        (lambda x: x.index_reduce(0, x[0].long() + 2, x, "amax"), IndexError, "out of range"),
        (lambda x: functional.multilabel_margin_loss(x, x.long() + 2), RuntimeError, "out of range"),
        (lambda x: torch.ops.aten.binary_cross_entropy(x + 2, x, None, 0), RuntimeError, "must be from 0 to 1"),
        (lambda x: torch.linalg.cholesky(x), RuntimeError, "not positive-definite"),
        (lambda x: torch.linalg.inv(x), RuntimeError, "singular"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_torchs_with_the_users_line(interpreted, mistake, error, text):
    with pytest.raises(error, match=f"(?s){text}.*line {mistake.__code__.co_firstlineno},"):
        run(mistake, torch.zeros(2, 2))


def test_a_check_for_ascend_reports_the_function_alone():
    def kernel(x: T()):
        pypto.set_vec_tile_shapes(8, 32)
        torch.kron(x, x)

    findings = pypto.jit(kernel).check(torch.ones(2, 8), target="DAV_2201")
    assert [each.message for each in findings] == ["Ascend PyPTO refuses torch's `kron`"]


LOADING = """
import sys, torch, pypto

@pypto.jit
def kernel(x: pypto.Tensor, function) -> pypto.Tensor:
    return function(torch.nn.functional.max_pool1d(x.exp(), 2))

for function in (torch.tanh, torch.atleast_3d):
    kernel(torch.ones(2, 4), function)
    print([name for name in ("pypto.language.aten.dispatch", "sympy", "torch._dynamo") if name in sys.modules])
"""


def test_only_what_a_kernel_needs_is_loaded(tmp_path, monkeypatch):
    (script := tmp_path / "loading.py").write_text(LOADING)
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert done.stdout.splitlines() == ["[]", "['pypto.language.aten.dispatch']"], done.stderr
