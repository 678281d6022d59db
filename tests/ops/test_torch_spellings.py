"""Each text means in a kernel what it means in torch: the same shape, dtype and values, on partial tiles too.

`x` and `y` have the dtype under test. `n` is INT32, `i` is INT64 and indexes any axis, and `m` is BOOL.
Each text is interpreted with one dtype, on whole tiles or on partial ones. With `EVERY_SPELLING=1` it runs with all
dtypes and on both, on the backend of `PYPTO_BACKEND`.
"""

import math
import os

import pytest
import torch
from torch.nn import functional

import pypto
from pypto.error import FeError
from tests.fuzz import spellings
from tests.fuzz.spellings import disagreements, table
from tests.ops import checking
from tests.ops.checking import indices, noise, run, sample

SHAPE, CORNER, FEWER_ROWS = (4, 4, 6), (3, 3, 4), (3, 4, 6)

ANY_DTYPE = table("""
    x * n; n + x; x * m; m * 2.0; 0.5 * x; x / m; x == n; x.ne(y); x.lt(0.3); x.le(y); x.gt(n); x.ge(1); m + m
    x.greater_equal(y); x.less(y); x.less_equal(y); x.not_equal(y); torch.greater(x, y); torch.eq(x, 1)
    x.logical_and(y); x.logical_or(n); x.logical_xor(m); torch.logical_not(x); x.minimum(y); torch.maximum(x, n)
    x.max(y); torch.min(x, other=y); x.fmax(y); x.fmin(y); x.multiply(y); x.true_divide(y); x.divide(4); x.square()
    torch.where(m, x, y); torch.where(m, x, -inf); torch.where(m, 1, x); torch.where(m, 1, 0); x.where(m, other=n)
    x.masked_fill(m, 1); x.masked_fill(m.any(0), 0); x.masked_fill_(m, 2.5); x.clamp(0.5); x.clip(n, y); x.sgn()
    x.isnan(); x.isinf(); x.isfinite(); x.isposinf(); x.isneginf(); x.nan_to_num(); torch.signbit(x); x.isclose(y)
    torch.exp(x); torch.sigmoid(x); torch.sqrt(x); x.erf(); x.atan2(y); x.copysign(y); torch.reciprocal(x)
    x.float(); x.double(); x.half(); x.bfloat16(); x.long(); x.int(); x.short(); x.char(); x.bool(); m.byte()
    x.to(torch.float16); x.to(n); x.to("cpu", torch.int64); x.to(dtype=float, device="cpu"); x.type_as(m)
    x.type(torch.float32); x.contiguous(); x.detach(); torch.clone(x); x.to(x.dtype, copy=True); x.to(x.device)
    torch.zeros_like(x); torch.ones_like(x, dtype=torch.int8); torch.full_like(x, 1); x.new_zeros(2, 3)
    x.new_ones((2,), dtype=torch.int64); x.new_full((2, 1), 1); x.zero_(); x.copy_(n); x.copy_(y.amax((0, 1)))
    x.new_tensor([[1, 0], [1, 1]]); x.new_tensor(1.5, dtype=torch.float16); x.narrow(1, 0, 1).repeat(1, 3, 1).roll(1, 1)
    x.sum(); x.sum((0, -1)); x.sum(axis=1, keepdims=True); torch.sum(x, -1); x.sum(1, dtype=torch.float32); m.sum(-1)
    x.any(); x.any(1); x.all(-1, keepdim=True); x.all((0, 1)); x.count_nonzero(); x.count_nonzero(1); x.nansum(1)
    x.amax(); x.amin((0, 2), True); x.max(); x.min(); x.max(1); x.min(dim=-1, keepdim=True); x.aminmax(dim=1)
    torch.cumsum(x, 0); m.cumsum(-1); x.cumsum(1, dtype=torch.float64); x.cummax(-1); x.cummin(0); x.mean(dtype=float)
    x.sort(stable=True); x.sort(dim=0, descending=True, stable=True); x.argsort(dim=1, stable=True); x.msort()
    x.mT; x.select(0, 1).T; x.select(2, 0).t(); x.permute(2, 0, 1); torch.permute(x, (1, 0, 2))
    x.movedim(0, -1); x.moveaxis((0, 1), (2, 0)); x.swapaxes(0, 2); x.swapdims(0, 1); torch.transpose(x, 0, 1)
    x.flatten(); x.flatten(1); x.flatten(0, 1); x.ravel(); x.view(-1); x.reshape(-1, 1); x.flatten().view_as(y)
    torch.unsqueeze(x, 1).squeeze(1); x.unsqueeze(0).unsqueeze(2).squeeze(); x.mT.reshape_as(x.mT); x.squeeze(0)
    x.unsqueeze(1).expand(-1, 2, -1, -1); x.expand(2, -1, -1, -1); x.amax((1,), True).expand_as(y)
    torch.broadcast_tensors(x.amax((0,)), y); x.repeat(2, 1, 3); x.repeat(2, 1, 1, 1); x.tile((2,))
    x.repeat_interleave(2, 1); x.repeat_interleave(3); x.narrow(1, 1, 2); x.unbind(1)[2]; x.diff(); x.diff(2, 0)
    x.flip(-1); x.flip(0, 1); torch.flip(x, dims=[2]); x.fliplr(); x.flipud(); x.roll(1, -1); x.roll((-7, 2), (0, 2))
    x.roll(5); torch.cat([x, y]); torch.cat((x, n, y), -1); torch.concat([x], 1); torch.concatenate([x, y], axis=1)
    torch.stack([x, y]); torch.stack((x, y), dim=-1); torch.hstack([x, y]); torch.vstack([x, y]); torch.tril(x, 1)
    torch.triu(x); x.diagonal(); x.diagonal(1, -1, 1); x.diag_embed(-1); x.select(0, 0).diag(1); x.unfold(2, 2, 2)
    F.pad(x, (1, 2)); F.pad(x, (-1, 1, 2, -1), value=1); torch.gather(x, 1, i); x.take_along_dim(i, -1); x.take(i)
    x.take_along_dim(i.amax(1, True) - 1, 1); x.index_select(1, i.amax((0, 1))); F.embedding(i, x.select(0, 0))
    torch.scatter(x, 1, i.amax(1, True), y); x.scatter(0, i, value=1); x.index_fill(2, i.amax((0, 1)) - 1, 1)
""")
NUMBERS = table("""
    abs(x); x.abs(); x.neg(); x.negative(); x.positive(); x.absolute(); torch.sign(x); torch.ceil(x); torch.floor(x)
    torch.round(x); x.fix(); 7 % (abs(x) + 1); 7 // (abs(x) + 1); 2 ** abs(x); 1.5**x; x.pow(2); x.pow(0.5); x - n
    1.5 - x; x.subtract(y, alpha=2); torch.add(x, m, alpha=3); x.floor_divide(-2); x.div(-2, rounding_mode="floor")
    x.div(2, rounding_mode="trunc"); torch.remainder(x, -2.5); torch.fmod(x, 2); x.addcmul(y, x, value=2)
    x.clamp(-1, 2); x.clamp(max=y); x.clamp_min(0); x.clamp_max(1); x.heaviside(y); F.relu(x); F.relu6(x)
    F.hardtanh(x); F.threshold(x, 1, 5); x.add_(y); x.mul_(2).sub_(m.int()); x.neg_(); x.clamp_(0); x.abs_()
    F.relu(x, inplace=True); torch.mul(x, y, out=x); x.relu_(); x.prod(-1)
    x.argmax(); x.argmin(keepdim=True); torch.argmax(x, 1); torch.topk(x, 2, 1).values; x.topk(2).values
    x.kthvalue(2, 1).values; x.median(); x.median(-1).values; torch.cumprod(x, 1); x.select(0, 0).trace()
    x.scatter_add(1, i, y); x.scatter_reduce(2, i, y, "sum", include_self=False); torch.isin(x, y.amax((0, 1)))
    torch.index_add(x, 2, i.amax((0, 1)), y); x.index_copy(2, x.amax((0, 1)).argsort(stable=True), y)
    x.amax((0, 1)).outer(y.amax((0, 2)))
    torch.searchsorted(x.sort().values, y); torch.bucketize(x, y.amax((0, 1)).sort().values, right=True)
    torch.meshgrid(x.amax((0, 1)), y.amax((0, 2)), indexing="xy"); x.amax((0, 1)).dot(y.amin((0, 1)))
    torch.einsum("abc,abd->acd", x, y); torch.einsum("iij->j", x); torch.einsum("...i,...j", x, y)
    F.pad(x, (2, 1), "reflect"); F.pad(x, (3, 1), "replicate"); F.pad(x, (1, 2), "circular"); F.one_hot(i, 3)
""")
FLOATS = table("""
    x.acos(); x.arcsin(); x.atan(); x.tan(); x.atanh(); x.arccosh(); torch.asinh(x); torch.tanh(x); torch.cos(x)
    torch.log(x); torch.log1p(x); torch.rsqrt(x); torch.special.expit(x); torch.special.ndtr(x); x.sinc(); x.frac()
    x.deg2rad(); x.rad2deg(); x.logit(); x.logit(0.25); x.logaddexp(y); x.xlogy(y); torch.hypot(x, y); x.ldexp(n)
    x.lerp(y, 0.25); x.lerp(y, x); x.addcdiv(y, x, value=-0.5); x.exp_(); x.lerp_(y, 0.75); x.div_(n); x.sqrt_()
    torch.round(x, decimals=1); (x / y).nan_to_num(1, neginf=-2); (x / y).isclose(x / y, equal_nan=True)
    F.silu(x); F.gelu(x); F.gelu(x, approximate="tanh"); F.softplus(x); F.softplus(x, 2, 3); F.mish(x); F.elu(x, 2)
    F.selu(x); F.celu(x, 2); F.leaky_relu(x, 0.2); F.logsigmoid(x); F.softsign(x); F.hardsigmoid(x); F.hardswish(x)
    F.hardshrink(x); F.softshrink(x); F.tanhshrink(x); F.dropout(x, training=False); torch.nn.GELU()(x)
    x.mean(); x.mean(-1, keepdim=True); x.mean((0, 1)); torch.var(x, 1); x.var(-1, unbiased=False); x.std()
    x.std((1, 2), correction=0, keepdim=True); torch.var_mean(x, -1); torch.std_mean(x); x.sqrt().nanmean(-1)
    x.norm(); x.norm(1, -1); x.norm(p=3, dim=(0, 1), keepdim=True); x.norm(inf, 1); x.norm(0); torch.norm(x, dim=1)
    torch.linalg.norm(x, dim=-1); torch.linalg.vector_norm(x, -inf); x.dist(y); x.logsumexp(-1); x.logcumsumexp(1)
    x.masked_fill(m, -inf).logsumexp((0,), True); x.log_softmax(1); F.softmax(x, dim=-1); F.softmin(x, 0)
    x.softmax(0, dtype=torch.float64); F.log_softmax(x, -1); F.normalize(x, dim=-1); F.cosine_similarity(x, y)
    x.logaddexp2(y); x.float_power(2); torch.rsub(x, 1, alpha=2); F.prelu(x, y.amax((0, 2))); x.rot90(3, (2, 0))
    torch.column_stack([x.amax((0, 1)), y.amax((0, 1))]); torch.tensordot(x, y, ([0, 2], [0, 2]))
    x.select(0, 0).addr(y.amax((0, 2)), y.amin((0, 1)), alpha=2); F.binary_cross_entropy(x.sigmoid(), m.type_as(x))
    F.batch_norm(x, y.amax((0, 2)), y.abs().amax((0, 2)), x.amin((0, 2))); F.max_pool1d(x, 2); F.max_pool2d(x, 3, 1, 1)
    F.avg_pool1d(x, 2, 1); F.avg_pool2d(x, (2, 3), padding=1, count_include_pad=False)
    x.float().quantile(0.3, -1); x.double().sqrt().quantile(0.5, 0, True); x.float().quantile(1)
    x.sqrt().median(0).values; x.sqrt().cummax(-1); x.sqrt().max(-1); x.sqrt().fmax(y)
    x @ y.select(0, 0).T; y.select(0, 0) @ x.mT; x @ y.amax((0, 1)); x.amax((0, 2)) @ y; x.matmul(y.mT); x.bmm(y.mT)
    x.select(0, 0).mm(y.select(0, 1).T); x.select(0, 0).mv(y.amax((0, 1))); x.inner(y.select(0, 0))
    x.expand(2, 1, -1, -1, -1) @ y.mT; F.linear(x, y.select(0, 0), y.amax((0, 2))); (x @ x.mT).baddbmm(x, y.mT, beta=2)
    torch.einsum("abc,dbc->da", x, y); torch.einsum("abc,abd,ebd->ce", x, y, x / 4); torch.einsum("abc,abc", x, y)
    F.scaled_dot_product_attention(x, y, x); F.scaled_dot_product_attention(x, y, x, is_causal=True, scale=0.25)
    F.scaled_dot_product_attention(x, y, x, attn_mask=m.all(-1, True) | (x @ y.mT > 3))
    F.mse_loss(x, y); F.l1_loss(x, y, reduction="sum"); F.smooth_l1_loss(x, y); F.huber_loss(x, y, delta=2.0)
    F.binary_cross_entropy_with_logits(x, m.type_as(x), pos_weight=y.abs()); F.kl_div(x, y.abs(), reduction="batchmean")
    F.cross_entropy(x, i.amax(1)); F.cross_entropy(x, y.softmax(1), reduction="none", label_smoothing=0.25)
    F.cross_entropy(x, i.amin(1), y.amax((0, 2)), ignore_index=1, label_smoothing=0.5); F.nll_loss(x, i.amax(1))
""")
INTEGERS = table("""
    ~x; x & y; x | 5; 6 ^ x; 3 & x; 1 | x; x ^ n; x << 2; x >> 1; 1 << i; 99 >> i; x << i; x & m; ~m; m & (x > 0)
    m | True; m ^ m.flip(0); x.bitwise_and(y); x.bitwise_not_(); x.bitwise_left_shift(1); x * 0.5; x / 2.0; x % 2.5
    x // 2.0; torch.gcd(x, y); x.lcm(y); x.mean(dtype=torch.float32); x.exp(); x.rsqrt(); x.cumprod(0)
""")
# These name extents, so only the first axis is partial.
WHOLE_ROWS = table("""
    x.view(-1, 6); x.view(-1, 4, 2, 3); x.reshape(-1, 24); x.view(size=(-1, 12)); torch.reshape(x, (-1, 2, 3))
    x.unflatten(-1, (2, -1)); x.flatten(0, 1).view(-1, 4, 6); x.view(torch.int32); x.chunk(4, -1); x.chunk(2, dim=1)
    x.split(4, 2); torch.split(x, [1, 3], 1); x.split_with_sizes([5, 1], -1); x.tensor_split(4, 2); x.unbind(-1)
    x.roll((1, -2), (1, 2))
    x.hsplit(2); x.mT.movedim(0, -1).vsplit(3); F.conv1d(x, x.new_ones(4, 1, 3), y.amax((0, 2)), padding=2, groups=4)
    F.conv2d(x.unsqueeze(1), y.amax((0,)).view(4, 1, 2, 3), padding="same")
    F.conv1d(x.amax((0,)), y.amin((0,)).view(2, 4, 3), None, 2)
    x.tensor_split([1, -2], 2); x.narrow(2, -2, 2); x.select(1, -1); F.glu(x); x.broadcast_to((2, -1, 4, 6))
    F.rms_norm(x, (6,)); F.rms_norm(x, [6], y.amax((0, 1)), 0.5); F.layer_norm(x, (4, 6), y.amax((0,)), x.amin((0,)))
    F.group_norm(x, 2, y.amax((0, 2)), x.amin((0, 2))); torch.linalg.cross(*(t.narrow(2, 0, 3) for t in (x, y)))
    x.index_put((i.amax(0), i.amin(0)), y.amax((0, 1)), accumulate=True); x * x.size(1) / x.size()[2] + x.ndim * x.dim()
    F.scaled_dot_product_attention(x.view(-1, 4, 2, 3), y.view(-1, 2, 4, 3), x.view(-1, 2, 4, 3), enable_gqa=True)
""")


pytestmark = pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")


def operands(dtype):
    tensors = {"x": sample(SHAPE, dtype), "y": sample(SHAPE, dtype, 1), "n": sample(SHAPE, torch.int32, 2)}
    return tensors | {"i": indices(SHAPE, 3, torch.int64), "m": sample(SHAPE, torch.bool, 3)}


def check(texts, dtype, corner=CORNER):
    faults = disagreements(texts, operands(dtype), corner)
    assert not faults, "\n".join(faults)


TABLES = {
    "any dtype": (ANY_DTYPE, [torch.float32, torch.bfloat16, torch.int8, torch.bool], CORNER),
    "numbers": (NUMBERS, [torch.float32, torch.float16, torch.int32], CORNER),
    "floats": (FLOATS, [torch.float32, torch.float64, torch.bfloat16, torch.float16], CORNER),
    "integers": (INTEGERS, [torch.int32, torch.uint8, torch.int64], CORNER),
    "whole rows": (WHOLE_ROWS, [torch.float32], FEWER_ROWS),
}
IS_EXHAUSTIVE = "EVERY_SPELLING" in os.environ


@pytest.fixture
def interpreted(monkeypatch):
    if not IS_EXHAUSTIVE:
        monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


@pytest.mark.parametrize(
    ("name", "turn"), [(name, turn) for name, (_, dtypes, _) in TABLES.items() for turn in range(len(dtypes))]
)
def test_spellings_agree_with_torch(interpreted, name, turn):
    texts, dtypes, corner = TABLES[name]
    chosen = texts if IS_EXHAUSTIVE else texts[turn :: len(dtypes)]
    for extents in [corner, ()] if IS_EXHAUSTIVE else [() if turn % 2 else corner]:
        for start in range(0, len(chosen), 16):
            check(chosen[start : start + 16], dtypes[turn], extents)


@pytest.mark.triton
def test_a_compiled_sample(backend):
    texts = """
        torch.cat([x, n], 1).flip(1); x.roll(2, -1).flatten(); x.std(-1); x.cummax(1); torch.cumprod(n, 1); n >> 1 & 3
        x @ y.select(0, 0).T; x.masked_fill(~m, -inf).logsumexp(-1)
    """
    check(table(texts), torch.float32)


def test_random_compositions(interpreted):
    assert [fault for seed in range(4) for fault in spellings.check(seed)] == []


def test_what_pypto_defines_keeps_its_meaning(interpreted):
    def body(n, out):
        assert (n.sum(0).dtype, n.argmax(0).dtype, (n // 2).dtype) == (pypto.DT_INT32, pypto.DT_INT32, pypto.DT_FP32)
        assert torch.sum(n, 0).dtype is torch.argmax(n, 0).dtype is pypto.DT_INT64
        assert isinstance(n.topk(1), list) and n.topk(1).indices.dtype is pypto.DT_INT32
        assert n.dim == n.dim() == n.ndim == 1 and n.size() == (3,) and n.numel() == n.size(-1) == 3
        out[:] = pypto.stack([pypto.ge(n, 0.5), n >= 0.5]).int()

    run(body, torch.tensor([-1, 0, 1]).int(), out := torch.empty(2, 3).int())
    assert out.tolist() == [[0, 1, 1], [0, 0, 1]]


def test_functions_of_pypto_take_truths_and_any_number(interpreted):
    x, n = noise((3, 5), torch.bfloat16), sample((3, 5), torch.int32)
    cases = {
        "where": (lambda x, n: pypto.where(n > 0, x, -math.inf), lambda x, n: x.where(n > 0, -math.inf)),
        "a float beside integers": (lambda x, n: pypto.where(n > 0, 0.5, n), lambda x, n: torch.where(n > 0, 0.5, n)),
        "sum": (lambda x, n: pypto.sum(n > 0, -1), lambda x, n: (n > 0).sum(-1)),
        "cumsum": (lambda x, n: pypto.cumsum(n > 0, 0), lambda x, n: (n > 0).cumsum(0)),
        "a method of F": (lambda x, n: x.silu(), lambda x, n: functional.silu(x), 1),
        "a new name": (lambda x, n: pypto.softplus(x), lambda x, n: functional.softplus(x), 1),
    }
    checking.check(cases, x, n)


def test_a_star_import_brings_none_of_the_new_names():
    namespace = {}
    exec("from pypto import *", namespace)
    assert namespace.keys().isdisjoint({"any", "all", "stack", "mean"})


def test_run_time_scalars_are_operands(interpreted):
    def compute(x, k, s):
        return (
            x.roll(k, 0).lerp(x, s).clamp(max=s).add(x.narrow(0, k, 1), alpha=2).masked_fill(x.gt(k), s) + x.int() * s
        )

    def body(x, count, scale, out):
        out[:] = compute(x, count[0], scale[0])

    x, out = sample((9,)), torch.empty(9)
    run(body, x, torch.tensor([2]), torch.tensor([0.75]), out)
    assert torch.equal(out, compute(x, 2, 0.75))


def test_updates_are_carried_round_a_loop(interpreted):
    def body(x, total, best, ranks):
        largest, top, bits = x[0:1].max(-1), x[0:1].topk(2), x.new_zeros(1, dtype=torch.int32)
        for i in pypto.loop(3):
            row = x[i : i + 1]
            total.mul_(0.5).add_(row.masked_fill(row.lt(0), torch.finfo(x.dtype).eps))
            best[i:] = largest.values + bits
            ranks[i:, :] = top.indices
            largest, top = row.max(-1), row.topk(2)
            bits |= 1
            bits <<= 1

    x, total, best, ranks = noise((3, 5)), torch.zeros(1, 5), torch.empty(3), torch.empty(3, 2).int()
    run(body, x, total, best, ranks)
    assert torch.allclose(total[0], torch.tensor([0.25, 0.5, 1]) @ x.clamp(0), atol=1e-6)
    assert torch.equal(best, x[[0, 0, 1]].amax(-1) + torch.tensor([0, 2, 6]))
    assert torch.equal(ranks, x[[0, 0, 1]].topk(2).indices.int())


def test_a_result_is_shared_only_where_torch_shares_it(interpreted):
    def body(x, out):
        assert x.float() is x.contiguous() is x
        x.logcumsumexp(0).zero_()
        out[:] = (x.unsqueeze(0) @ x.T).add_(1).flatten()

    x, out = torch.tensor([[1.0, 2.0]]), torch.empty(1)
    run(body, x, out)
    assert (x.tolist(), out.item()) == ([[1, 2]], 6)


def test_a_partial_axis_must_split_evenly(interpreted):
    def body(x, length, out):
        out[:] = pypto.view(x, [2, 4], [0, 0], valid_shape=[2, length[0]]).flatten().view(-1, 4)

    run(body, torch.ones(2, 4), torch.tensor([2]), out := torch.zeros(2, 4))
    assert out.tolist() == [[1] * 4, [0] * 4]
    with pytest.raises(RuntimeError, match="the 6 valid elements of this partial tile do not fill whole rows of 4"):
        run(body, torch.ones(2, 4), torch.tensor([3]), out)


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda x: torch.nonzero(x), "`nonzero` does not work in a kernel. The data would decide"),
        (lambda x: torch.linalg.svd(x), "`linalg_svd` does not work in a kernel: it needs `_linalg_svd`. Compute it"),
        (lambda x: x.numpy(), "pypto.debug_print"),
        (
            lambda x: x.mean(0, True, None),
            "mean.. takes from 1 to 2 positional arguments"
            if torch.__version__ >= "2.13"
            else "mean.. received an invalid combination of arguments",
        ),
        (lambda x: x.int().mean(), "must be of a float type"),
        (lambda x: x.int().add_(0.5), "INT32 cannot take in place"),
        (lambda x: x.sum(0).mul_(x), "cannot take in place"),
        (lambda x: x & 1, "integer type or BOOL"),
        (lambda x: x.view(3, -1), "cannot be reshaped"),
        (lambda x: x.view([2, 2], [0]), "offsets has 1 entries"),
        (lambda x: x.expand(3, 4), "only extents of 1 grow"),
        (lambda x: x.split([1, 2]), "do not add up"),
        (lambda x: x.narrow(1, 3, 2), "no 2 elements from 3"),
        (lambda x: torch.einsum("ij,jk", x, x), "do not fit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_line_and_the_cause(mistake, text):
    with pytest.raises(FeError, match=f"(?s){text}.*line {mistake.__code__.co_firstlineno},"):
        run(mistake, torch.zeros(2, 4))


def test_outside_a_kernel_torch_refuses_a_wrapped_tensor():
    x = torch.ones(2)
    with pytest.raises(TypeError):
        torch.exp(pypto.from_torch(x))
    assert pypto.from_torch(x) not in [x]


def test_a_check_for_ascend_reports_each_spelling_once():
    def kernel(x: pypto.Tensor()):
        pypto.set_vec_tile_shapes(8, 32)
        y = x.sum(-1, keepdim=True) + x
        y = y - y.mean(-1, keepdim=True)
        y = torch.exp(y) + y.sum()
        pypto.where(y > 0.0, pypto.cast(y, pypto.DT_FP16), 0.5)

    findings = pypto.jit(kernel).check(torch.ones(8, 32), target="DAV_2201")
    assert [each.message for each in findings] == [
        "Ascend PyPTO refuses `Tensor.mean`",
        "Ascend PyPTO refuses torch's `exp`",
        "Ascend PyPTO refuses `Tensor.sum` on these operands",
        "on DAV_2201, `where` counts a Python float as FP32, unlike the other choice",
    ]


QUESTIONS = [
    lambda x: x.shape == (4, 8),
    lambda x: x.shape != (4, 8),
    lambda x: x.shape == (8, 4),
    lambda x: x.shape[:1] == torch.Size([4]),
    lambda x: (1,) + x.shape[:-1] + (2, 4) == (1, 4, 2, 4),  # noqa: RUF005
    lambda x: x.shape.numel() == 32,
    lambda x: x.dtype is torch.float32,
    lambda x: x.dtype is not torch.float32,
    lambda x: x.dtype is torch.float16,
    lambda x: x.dtype in {torch.float16, torch.float32},
    lambda x: x.dtype in {torch.float16, torch.bfloat16},
    lambda x: {torch.float32: True}.get(x.dtype, False) and {torch.float32: True}[x.dtype],
]


def test_shapes_and_dtypes_compare_as_torchs_do():
    @pypto.jit
    def ask(x: pypto.Tensor, out: pypto.Tensor):
        assert x.shape == [4, 8] and x.dtype is pypto.DT_FP32
        for number, question in enumerate(QUESTIONS):
            out[number] = int(question(x))

    ask(x := torch.zeros(4, 8), out := torch.zeros(len(QUESTIONS), dtype=torch.int32))
    assert out.tolist() == [question(x) for question in QUESTIONS]
