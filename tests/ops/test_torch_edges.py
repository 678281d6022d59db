"""PyTorch's spellings at their edges: no axes, no elements, indices out of range, kinks, and what torch refuses.

Each text is evaluated by torch and in a kernel, on the operands of `OPERANDS` that it names.
"""

import re

import pytest
import torch
from torch.nn import functional

import pypto
from pypto.error import CheckError, FeError, PyptoGeneralError
from tests.fuzz.spellings import NAMES, table
from tests.ops.checking import run, sample

OPERANDS = {
    "s": torch.tensor(1.5),
    "k": torch.tensor(1),
    "u": torch.tensor([2.0]),
    "v": torch.tensor([0.5, -1.0, 2.0]),
    "x": sample((2, 3)),
    "y": sample((1, 4, 4)),
    "i": torch.tensor([2, 0]),
    "m": torch.tensor([False, True]),
    "e": torch.zeros(2, 0, 3),
    "p": torch.tensor([0.0, 1.0, 0.0, 1.0, 0.25]),
    "z": torch.tensor([[0.0, 0.0, 0.0], [0.0, 1.0, 1.0]]),
}

ZERO_DIMENSIONAL = table("""
    torch.stack([v.sum(), x.mean()]).softmax(-1); torch.stack([v.sum(0), -v.amax(-1) / 2]); torch.stack([s, s * 2], -1)
    torch.stack([v @ v, v.norm(), F.mse_loss(v, v * 2), x.trace(), v.median(), v.select(0, 1), u.squeeze(), v.std()])
    torch.stack(v.unbind()); torch.stack([u, u]); torch.stack([v.sum(0, True), u.flatten()]); torch.hstack([s, u])
    s.unsqueeze(0); x.sum().unsqueeze(-1); s[None]; v.max()[..., None, None]; torch.stack([s[...], s.view(())]); x[k]
    x[:, k]; x[v.argmin()]; y[:, k, i]; torch.stack([x[k, k], v.take(k)]); x.index_select(0, k); s.repeat(())[None]
    i + s.double(); x.half() * u; x.half() * v.sum(); i.int() + k; x.half() / (s * 1e5); x.bfloat16().where(x > 0, s)
    F.embedding(k, x); F.one_hot(k, 3); s.unfold(0, 1, 1); s.inner(x); torch.einsum("i,i", v, v)[None]
    s.flatten()[None]; v * (s.ndim + s.dim() + len(s.size()) + u.dim()); F.cross_entropy(v, k, reduction="none")[None]
    x.new_zeros(())[None]
""")
EMPTY = table("""
    e @ x.T; e.mT @ e; e.flatten(1); (e + 1).view(-1, 3); e.reshape([-1, 2]); e.sum(1); e.mean(); e.var(); e.roll(1, 1)
    torch.cat([e.abs(), x[:, None]], 1).flip(1); v * e.abs().numel(); F.linear(e, x); e.index_select(0, i.sign())
    e.squeeze()
""")
VALUES = table("""
    x.index_put((m,), v); x.index_put((m,), s, True); F.pad(y, (-1, 1), "circular"); u.squeeze(())[None]; x.var(False)
    F.max_pool2d(y.long() + 2**40, 3, 1, 1); F.avg_pool2d((y * 4).long(), 2, 1, 1, count_include_pad=False)
    v.diff(0, prepend=u); F.mse_loss(v.bfloat16(), v * 3); F.binary_cross_entropy_with_logits(p, p.double())
    p.logit(0.75); x.narrow(1, -k, 1); x.take_along_dim(-i[:, None], 1); F.nll_loss(x, i - 1, ignore_index=-1)
    x.index_fill(1, -i, 7)
""")
REFUSED = table("""
    torch.cat([s, s]); torch.stack([s, u]); s.unbind(); s.narrow(0, 0, 1); s.roll(1, 0); s.diag(); s.flipud(); s.size(0)
    x.masked_fill(x > 0, u); F.embedding(i, v); y.trace(); torch.bucketize(x, x); F.prelu(x, x); F.prelu(v, v); x.mm(y)
    torch.amax(e, 1); e.max(); e.norm(inf); e.quantile(0.5); e.view(1); e + y[0, :2, :3]; F.max_pool1d(e, 1)
    e.dist(v[:2]); F.group_norm(x, 2); F.layer_norm(x, [3], u); torch.linalg.cross(x, x[:, :1]); x.rot90(1, (1, 1))
    v.diff(-1); x.hsplit(2); F.max_pool1d(x, 2, padding=2); F.avg_pool1d(x, 2, padding=-1); F.max_pool1d(x, 2, stride=0)
    F.pad(v, (1, 1), "reflect"); F.conv1d(y, y, stride=2, padding="same"); F.huber_loss(v, v, delta=-1.0)
    F.softshrink(v, -0.5); F.hardtanh(v, 1, 0); F.gelu(i); i.softmax(0); i.std(); v.dot(v.double())
    torch.tensordot(x, x, 3); v.take(u); x.index_copy(1, i, x); F.cross_entropy(x, i[:1]); F.nll_loss(x, i, u)
    F.binary_cross_entropy(p[None], p); v.addmm(x[:1, :1], x[:1, :1]); m.argmax(); v.narrow(0, k > 0, 1)
    x.diagonal(None); x.view_as(2); F.dropout(x, 2.0, False); 2 @ x; x.to([1]); x.std(0, k); v.outer(2)
    F.pad(i, (1, 1), value=inf)
""")
BAD_DATA = table("""
    F.embedding(i, x); F.embedding(-k, x); torch.gather(x, 0, i[None]); torch.gather(v, 0, -i); v.take(i * 2)
    v.take(-i * 2); x.index_select(0, i); v.index_select(0, -k); torch.scatter(v, 0, -i, 1.0)
    v.scatter_add(0, i + 1, v); F.one_hot(i, 2); v.scatter_reduce(0, i + 1, v, "prod"); torch.index_add(x, 0, i, x)
    x.index_copy(0, i, x); x.index_fill(0, i, 1); x.index_put((i,), v); F.one_hot(-k, 2); F.cross_entropy(x, i + 1)
    F.nll_loss(x, i - 1); v.select(0, k + 2); F.cross_entropy(x, i - 100, ignore_index=-98)
    F.binary_cross_entropy(v, v.sigmoid()); x.narrow(1, k + 1, 2); F.binary_cross_entropy(v.sigmoid(), v)
""")
KINKS = table("""
    z.norm(3, -1); z.norm(0.5, -1); z.norm(-1, -1); z.median(); p.median()
    F.binary_cross_entropy(p, p.detach().roll(2)); F.binary_cross_entropy(p.detach(), p.flip(0), reduction="none") * 3
    (z - 2).clamp(z.flip(0), z); F.embedding(i.sign(), x, -1); F.embedding(i.sign(), x, padding_idx=0)
    F.embedding(i * 0, x, scale_grad_by_freq=True)
""")


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


def in_torch(text, operands=OPERANDS):
    return eval(text, NAMES | operands)


def in_kernel(text, operands=OPERANDS, wrap=lambda kernel: kernel):
    names = [name for name in operands if re.search(rf"\b{name}\b", text)]
    T = pypto.Tensor

    def kernel(a: T, b: T = None, c: T = None, d: T = None) -> T:
        return eval(text, NAMES | dict(zip(names, (a, b, c, d), strict=False)))

    return wrap(pypto.jit(kernel))(*(operands[name] for name in names))


@pytest.mark.parametrize("texts", [ZERO_DIMENSIONAL, EMPTY, VALUES], ids=["zero-dimensional", "empty", "values"])
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_results_are_torchs(texts):
    for text in texts:
        torch.testing.assert_close(in_kernel(text), in_torch(text), equal_nan=True, msg=text)


def test_what_torch_refuses_is_refused():
    for text in REFUSED:
        with pytest.raises((RuntimeError, ValueError, IndexError, TypeError)):
            in_torch(text)
            pytest.fail(f"torch takes {text}")
        with pytest.raises(FeError) as caught:
            in_kernel(text)
            pytest.fail(f"a kernel takes {text}")
        assert isinstance(caught.value.__cause__, FeError | None), text


def test_bad_data_raises_as_in_torch():
    for text in BAD_DATA:
        with pytest.raises((RuntimeError, IndexError)):
            in_torch(text)
        with pytest.raises(CheckError):
            in_kernel(text)
            pytest.fail(f"a kernel takes {text}")


def test_gradients_at_kinks_are_torchs():
    def gradients(compute):
        leaves = {name: OPERANDS[name].clone().requires_grad_() for name in "xpz"}
        compute(OPERANDS | leaves).sum().backward()
        return [each.grad for each in leaves.values()]

    for text in KINKS:
        ours = gradients(lambda operands, text=text: in_kernel(text, operands, pypto.differentiable))
        torch.testing.assert_close(ours, gradients(lambda operands, text=text: in_torch(text, operands)), msg=text)


def test_only_valid_indices_count_and_only_valid_rows_are_in_range(backend):
    @pypto.jit
    def embed(ids: pypto.Tensor, table: pypto.Tensor, counts: pypto.Tensor, out: pypto.Tensor):
        rows = pypto.view(table, [3, 1], [0, 0], valid_shape=[counts[1], 1])
        out[0:, :] = functional.embedding(pypto.view(ids, [3], [0], valid_shape=[counts[0]]), rows)

    ids, table, out = torch.tensor([2, 0, 99]), torch.tensor([[1.0], [2.0], [3.0]]), torch.zeros(3, 1)
    embed(ids, table, torch.tensor([2, 3]), out)
    assert out.flatten().tolist() == [3, 1, 0]
    for valid_ids, valid_rows in (3, 3), (2, 2):
        size = r"\?" if backend == "triton" else valid_rows  # a GPU's assertion has a constant message
        with pytest.raises(IndexError, match=f"(?s)embedding .* of size {size}.*functional.embedding"):
            embed(ids, table, torch.tensor([valid_ids, valid_rows]), out)


@pytest.mark.parametrize("rank", [lambda x: torch.topk(x, 3), lambda x: x.kthvalue(3)], ids=["topk", "kthvalue"])
def test_a_rank_beyond_the_valid_elements_raises(rank):
    with pytest.raises(RuntimeError, match="k is 3, and axis -1 has 2 valid"):
        run(lambda x, n: rank(pypto.view(x, [4], [0], valid_shape=[n[0]])), torch.ones(4), torch.tensor([2]))


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: torch.matmul(a.T, b),
        lambda a, b: torch.einsum("ij,ik->jk", a, b),
        lambda a, b: torch.gather(a, 1, b.long()),
        lambda a, b: torch.scatter(a.new_zeros(4, 2), 0, b.long(), a),
        lambda a, b: torch.index_add(a.new_zeros(4, 2), 0, b.long().amax(1), a),
        lambda a, b: functional.cross_entropy(a, b.long().amax(1)),
    ],
    ids=["matmul", "einsum", "gather", "scatter", "index_add", "cross_entropy"],
)
def test_operands_of_different_valid_lengths_raise(combine):
    rows = pypto.Tensor([pypto.DYNAMIC, pypto.STATIC])

    @pypto.jit
    def total(a: rows, b: rows) -> pypto.Tensor:
        return combine(a[0:4], b[0:4]).sum()

    a, b = sample((3, 2)), torch.ones(3, 2)
    torch.testing.assert_close(total(a, b), combine(a, b).sum())
    with pytest.raises(RuntimeError, match="which must agree"):
        total(a[:2], b)


def test_a_number_that_changes_is_checked_like_a_constant():
    @pypto.jit
    def shrink(x: pypto.Tensor, by) -> pypto.Tensor:
        return functional.softshrink(x, by)

    assert [shrink(torch.ones(1), by).item() for by in (0.25, 0.5, 0.75)] == [0.75, 0.5, 0.25]
    with pytest.raises(PyptoGeneralError, match="lambd must be at least 0"):
        shrink(torch.ones(1), -0.5)


def test_pyptos_own_forms_keep_their_axis_and_check_no_index():
    def body(v, s, i, out):
        assert v.sum(0).unsqueeze(0).shape == pypto.unsqueeze(s, 0).shape == s.unsqueeze(1).shape == [1, 1]
        assert pypto.stack([pypto.sum(v, 0)] * 2).shape == [2, 1] and s.shape == v.sum().shape == [1]
        out[:] = torch.cat([v.sum(0), pypto.gather(v, 0, i), pypto.index_select(v, 0, i)])

    run(body, torch.ones(3), torch.tensor(1.0), torch.tensor([3]), out := torch.ones(3))
    assert out.tolist() == [3, 0, 0]


def test_a_sum_has_no_axes_after_a_loop_or_a_branch():
    @pypto.jit
    def totals(x: pypto.Tensor[[pypto.DYNAMIC, pypto.STATIC]], flag: pypto.Tensor) -> pypto.Tensor:
        total = x[0:1].sum()
        for row in pypto.loop(1, x.shape[0]):
            total = total + x[row : row + 1].sum()
        other = total
        if flag[0] > 0:
            other = total * 2
        return torch.stack([total, other])

    assert totals(torch.ones(3, 2), torch.tensor([1])).tolist() == [6, 12]


def test_a_zero_dimensional_argument_is_told_from_one_of_one_element():
    @pypto.jit
    def pair(x: pypto.Tensor) -> pypto.Tensor:
        return torch.stack([x, x])

    assert [pair(torch.ones(shape)).shape for shape in [(), (1,)] * 2] == [(2,), (2, 1)] * 2


@pytest.mark.parametrize("eps", [None, 0.25])
def test_logit_has_torchs_slope_at_its_ends_and_beyond(backend, eps):
    @pypto.differentiable
    @pypto.jit
    def logit(x: pypto.Tensor) -> pypto.Tensor:
        return x.logit(eps)

    x = torch.tensor([-1, 0, 0.25, 0.5, 1, 2], requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (logit(x), x.logit(eps))), equal_nan=True)


def test_to_copies_if_its_third_argument_says_so(backend):
    @pypto.jit
    def copied(x: pypto.Tensor) -> pypto.Tensor:
        return x.to(torch.float32, False, True).add_(1)

    assert (copied(x := torch.zeros(2)).tolist(), x.tolist()) == ([1, 1], [0, 0])
