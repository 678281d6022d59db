"""Padding that has been made valid changes no maximum, count, softmax, sort or negative position."""

import pytest
import torch
from torch.nn import functional as F

import pypto
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor
from pypto.error import CheckError
from tests.language.support import Rows, blank, kernel, ramp, run, same

INF = float("inf")
X = torch.tensor([-5.0, -3.0, -4.0, -1.0, -2.0])
BIAS = torch.arange(8.0) / 8


def through_a_local(tile):
    local = pypto.tensor([8], DT_FP32)
    local[0:] = pypto.zeros(8) + tile
    return local


def through_a_loop(tile):
    total = pypto.zeros(8)
    for _ in pypto.loop(2):
        total = total + tile * 0.5
    return total


def through_a_branch(tile):
    return pypto.ones(8) * tile if tile.valid_shape[0] > 2 else pypto.zeros(8)


EXPOSURES = {
    "first operand": lambda t: pypto.zeros(8) + t,
    "reshape": lambda t: pypto.reshape(pypto.reshape(t, [8, 1]), [8]),
    "mixed index": lambda t: pypto.unsqueeze(t, 0)[0, 0:8],
    "concat": lambda t: pypto.concat([t]),
    "in-place reshape": lambda t: pypto.reshape(t * 1.0, [1, 8], inplace=True)[0, 0:8],
    "loop": through_a_loop,
    "branch": through_a_branch,
}
# What leaves padding out wherever it lies, and what needs the data in one corner.
SELECTIONS = """
    t.amax(0); (-t).amin(0); t.argmax(0); t.prod(); t.softmax(0); t.log_softmax(0); t.logsumexp(0); t.exp().sum(0)
    (t - t.amax(0)).exp().sum(0); t.sort().values; t.argsort(descending=True); t.topk(2)[0]; t.ne(0).all()
    t.eq(0).sum(); t.exp()[None] @ t.exp()[:, None]; t.cumprod(0); F.normalize(t + 1, dim=0)
    t.masked_fill(t.new_ones(1) > 0, 2.0).sum(); (t[:, None] * t).triu(1).softmax(-1)[1]
"""
COUNTS = """
    t.mean(); t.std(); t.median(); t.quantile(0.3); t.flip(0); t.roll(1); torch.cat([t, t]); t[-1:]; t[-3:-1]; t[:-2]
    t.cumsum(0)[-1:]; t[-4::2]; t[[-1, 0]]; t.select(0, -2); t.narrow(0, -2, 2); F.layer_norm(t, t.shape); t[-7:]
    F.pad(t, (0, 1), value=7.0); F.mse_loss(t, t * 2); t.cummax(0).values; t.diff(); torch.ones_like(t).sum()
    torch.stack([t, t]).flatten(); t.expand(2, -1).reshape(-1).flip(0); (t[:, None] * t).argmin()
    torch.einsum("i,j->ij", t, t).amin(); t.mean().expand_as(t).sum(); t.view(-1).view_as(t).mean()
    (torch.zeros_like(t) + 1).sum(); torch.meshgrid(t, t, indexing="ij")[1].sum(); torch.diag(t).mean()
    F.scaled_dot_product_attention(*[t[:, None]] * 3, is_causal=True).mean()
"""


def expressions(text):
    return [entry.strip() for line in text.strip().splitlines() for entry in line.split(";")]


def assert_as_on_the_data(expose, texts):
    @kernel
    def k(x: Rows, out):
        for row, text in enumerate(texts):
            out[row, 0:] = eval(text, {"t": expose(x[0:8]), "F": F, "torch": torch}).flatten().float()

    out = run(k, X, blank(len(texts), 16))
    for row, text in zip(out, texts, strict=True):
        want = eval(text, {"t": X, "F": F, "torch": torch}).flatten().float()
        torch.testing.assert_close(row[: len(want)], want, msg=lambda detail, text=text: f"{text}: {detail}")


@pytest.mark.parametrize("name", EXPOSURES)
def test_operations_go_by_the_data(name, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu" if name == "loop" else "interpreter")
    assert_as_on_the_data(EXPOSURES[name], expressions(SELECTIONS + COUNTS.lstrip("\n")))


def test_padding_is_followed_through_a_store(backend):
    assert_as_on_the_data(through_a_local, [*expressions(SELECTIONS), "t.mean()", "t[-2:]"])


def test_mean_pooling_of_a_short_sequence(backend):
    @pypto.jit
    def pool(h: Tensor[[DYNAMIC, DYNAMIC, STATIC], DT_FP32]) -> Tensor:
        out = Tensor([h.shape[0], h.shape[2]], DT_FP32)
        for b in pypto.loop(h.shape[0]):
            out[b] = h[b, 0:512].mean(0)
        return out

    same(pool(ramp(2, 10, 4)), ramp(2, 10, 4).mean(1))


def test_the_end_of_a_dynamic_axis_that_is_shorter_than_the_slice(backend):
    @kernel
    def k(x: Rows, out: Rows):
        out[-4:] = x[-4:] - x[-4:].mean()

    same(run(k, ramp(3), blank(3)), [-1, 0, 1])
    same(run(k, ramp(5), blank(5)), [-1, -1.5, -0.5, 0.5, 1.5])


@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize("diagonal", [0, 99])
def test_attention_whether_or_not_its_mask_hides_the_padding(backend, is_additive, diagonal):
    @kernel
    def attend(x: Rows, mask, out: Rows):
        tile = x[0:8]
        scores = tile @ tile.T
        out[0:, :] = pypto.softmax(mask + scores if is_additive else pypto.where(mask, scores, -INF), -1) @ tile

    x, keep = ramp(5, 4).cos(), torch.ones(8, 8).tril(diagonal).bool()
    out = run(attend, x, torch.where(keep, 0.0, -INF) if is_additive else keep, blank(5, 4))
    torch.testing.assert_close(out, F.scaled_dot_product_attention(x, x, x, keep[:5, :5], scale=1))


def test_what_replaces_padding_is_data(backend):
    @kernel
    def k(x: Rows, other, out):
        tile, is_x = x[0:8], pypto.arange(8) < x.shape[0]
        out[0:] = pypto.amax(pypto.where(is_x, tile, other), 0)
        out[1:] = pypto.where(is_x, tile, 3.0).mean()
        out[2:] = pypto.fillpad(other + tile, value=-1.0).mean()
        out[3:] = pypto.view(other + tile, [8], [0], valid_shape=[8]).mean()

    want = [7 / 8, (-15 + 9) / 8, (-15 + 10 / 8 - 3) / 8, (-15 + 28 / 8) / 8]
    same(run(k, X, BIAS, blank(4)), want)


def test_padding_between_the_data(backend):
    @kernel
    def k(x: Rows, out):
        joined = pypto.concat([x[0:8], x[0:8] - 9.0])
        out[0:] = pypto.amax(joined, 0)
        out[1:] = pypto.amin(pypto.abs(joined), 0)
        out[2:] = pypto.amax(pypto.reshape(x[0:8], [2, 4]), 1)
        out[4:] = pypto.topk(joined, 6)[0]

    same(run(k, X, blank(10)), [-1, 1, -1, -2, -1, -2, -3, -4, -5, -10])


def test_a_count_is_refused_if_padding_lies_between_the_data(backend):
    @kernel
    def k(x: Rows, out):
        out[:] = pypto.concat([x[0:8], x[0:8]]).mean()

    same(run(k, ramp(8), blank(1)), [4.5])
    with pytest.raises(CheckError, match=r"padding lies between its elements(.|\n)*\.mean\(\)"):
        k(X, blank(1))


def test_a_negative_position_is_refused_if_padding_lies_between_the_data():
    @kernel
    def k(x: Rows, out):
        out[:] = pypto.concat([x[0:8], x[0:8]])[-1:]

    same(run(k, ramp(8), blank(1)), [8])
    with pytest.raises(CheckError, match="padding lies between its elements"):
        k(X, blank(1))


def test_padding_is_no_place_to_store_at(backend):
    @kernel
    def k(slots: Rows, x: Rows, cache, counts, marks):
        for start in pypto.loop(0, x.shape[0], 4):
            places, rows = slots[start : start + 4].reshape([4, 1]), pypto.ones(4, 2) * x[start : start + 4]
            pypto.scatter_update(cache, -2, places, rows)
            counts.index_add_(0, places[:, 0], pypto.ones(4))
            marks[places] = 9.0

    k(torch.tensor([5, 1, 4, 2, 3]), x := ramp(5, 2), cache := blank(6, 2), counts := torch.zeros(6), marks := blank(6))
    same(cache, torch.cat([blank(1, 2), x[[1, 3, 4, 2, 0]]]))
    same(counts, [0, 1, 1, 1, 1, 1])
    same(marks, [-1, 9, 9, 9, 9, 9])


def test_stores_that_add_neither_take_padding_in_nor_make_data_of_it(backend):
    @kernel
    def k(x: Rows, out):
        tile = pypto.zeros(8) + x[0:8]
        pypto.atomic_add(pypto.exp(tile * 0.0), [0], out)
        pypto.atomic_add(pypto.full([1], -3.0, DT_FP32), [3], tile)
        out[8:] = pypto.amax(tile, 0)

    same(run(k, X, torch.zeros(9)), [1, 1, 1, 1, 1, 0, 0, 0, -2])


def test_the_gradient_of_a_scatter_leaves_the_padding_out():
    @pypto.differentiable
    @pypto.jit
    def k(ids: Rows, x: Tensor, table: Tensor) -> Tensor:
        return table.index_put((ids[0:4].reshape([4]),), x)

    x, table = ramp(4).requires_grad_(), ramp(3).requires_grad_()
    k(torch.tensor([2, 1]), x, table).backward(ramp(3))
    same(x.grad, [3, 2, 0, 0])
    same(table.grad, [1, 0, 0])


@pytest.mark.parametrize(
    "cut", [lambda t: t.chunk(2), lambda t: t.unbind(), lambda t: t.tensor_split(2), lambda t: [*t[:, None]]]
)
def test_pieces_that_depend_on_the_length_need_a_whole_tile(cut):
    @kernel
    def k(x: Rows, out):
        out[0:] = cut(x[0:4])[-1].view(-1)

    assert run(k, ramp(4), blank(2)).max() == 4
    with pytest.raises(CheckError, match="the tile holds 3 of its 4 elements"):
        k(ramp(3), blank(2))


def in_a_loop(x):
    return (x[start : start + 4] for start in pypto.loop(0, x.shape[0], 4))


def unrolled(x):
    return (x[start : start + 4] for start in (0, 4))


def ragged(x):
    return (pypto.view(x, [4], [start], valid_shape=[x.shape[0] - 4 + start // 2]) for start in (0, 2))


@pytest.mark.parametrize("tiles", [in_a_loop, unrolled])
@pytest.mark.parametrize(
    ("start", "combine", "want"),
    [
        (0.0, lambda a, b: a + b, [-3, -8, -9, -6]),
        (0.0, lambda a, b: a - b, [3, 8, 9, 6]),
        (0.0, lambda a, b: a + pypto.exp(pypto.ones(4) * b * 0.0), [2, 2, 1, 1]),
        (-INF, pypto.maximum, [-1, -3, -9, -6]),
        (9.0, lambda a, b: pypto.minimum(a, -b), [1, 3, 9, 6]),
    ],
)
def test_an_accumulator_keeps_what_the_last_tile_lacks(backend, tiles, start, combine, want):
    @kernel
    def k(x: Rows, out):
        total = pypto.full([4], start, DT_FP32)
        for tile in tiles(x):
            total[:] = combine(total, tile)
        out[0:], out[4:], out[5:] = total, pypto.amin(total, 0), total.mean()

    x = torch.tensor([-1.0, -3.0, -9.0, -6.0, -2.0, -5.0])
    same(run(k, x, blank(6)), [*want, min(want), sum(want) / 4])


def test_a_running_product_and_a_maximum_kept_in_an_argument(backend):
    @kernel
    def k(x: Rows, best, out):
        product = pypto.ones(4)
        for tile in in_a_loop(x):
            product = product * tile
            best[:] = pypto.maximum(best, tile)
        out[:] = product

    same(run(k, -ramp(6), best := torch.full([4], -INF), blank(4)), [5, 12, -3, -4])
    same(best, [-1, -2, -3, -4])


def test_terms_that_grow_keep_the_first_value(backend):
    @kernel
    def k(x: Rows, out):
        best = pypto.full([4], -2.5, DT_FP32)
        for tile in ragged(x):
            best = pypto.maximum(best, tile)
        out[:] = best

    same(run(k, torch.tensor([-1.0, -9, -9, -9, -9, -9]), blank(4)), [-1, -2.5, -2.5, -2.5])


def test_sums_take_zeros_as_before(backend):
    @kernel
    def k(x: Rows, state, out):
        out[0:] = pypto.sum(state + x[0:8], 0)
        out[1:] = pypto.sum(x[0:4] * x[2:6], 0)

    same(run(k, X, BIAS, blank(2)), [-15 + 28 / 8, 20 + 3 + 8])


def test_a_gradient_leaves_the_padding_out(backend):
    @pypto.differentiable
    @pypto.jit
    def k(bias: Tensor, x: Rows) -> Tensor:
        return (bias + x[0:8]).logsumexp(0) + (bias + x[0:8]).mean()

    given = [each.clone().requires_grad_() for each in (BIAS, X)]
    scores = given[0][:5] + given[1]
    torch.testing.assert_close(
        *(torch.autograd.grad(y, given) for y in (k(*given), scores.logsumexp(0) + scores.mean()))
    )


@pytest.mark.parametrize(
    "text",
    expressions("""
        torch.add(a, b); a.lerp(b, 0.5); torch.where(a.gt(0), a, b); torch.stack([a, b]); F.l1_loss(a, b)
        a.clone().copy_(b); F.layer_norm(a * 0.0, a.shape, b, b); a.new_ones(9, 9)[a.long(), b.long()]
    """),
)
def test_torch_refuses_operands_of_different_lengths(backend, text):
    @kernel
    def k(x: Rows, y: Rows, out):
        out[:] = eval(text, {"a": x[0:8], "b": y[0:8], "torch": torch, "F": F}).sum()

    same(run(k, ramp(5), ramp(5), blank(1)), [eval(text, {"a": ramp(5), "b": ramp(5), "torch": torch, "F": F}).sum()])
    for lengths in (5, 3), (8, 5):
        with pytest.raises(RuntimeError, match=r"hold [358] and [358] elements"):
            k(*map(ramp, lengths), blank(1))


@pytest.mark.parametrize("text", ["table[a.long()] = b", "a[b > 0] = 1.0", "a = a.view_as(b)"])
def test_torch_refuses_a_write_or_a_view_of_another_length(text, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")

    @kernel
    def k(x: Rows, y: Rows, table):
        exec(text, {"a": x[0:8] + 0.0, "b": y[0:8], "table": table})

    k(ramp(5), ramp(5), blank(9))
    with pytest.raises(CheckError, match=r"[35] elements"):
        k(ramp(5), ramp(3), blank(9))


def test_a_whole_tile_goes_with_a_partial_one_unless_it_accumulates(backend):
    @kernel
    def k(x: Rows, bias, out: Rows, accumulates=False):
        total = pypto.zeros(4)
        for start in pypto.loop(0, x.shape[0], 4):
            best = pypto.full([4], -INF, DT_FP32)
            for _ in pypto.loop(2):
                best = torch.maximum(best, torch.add(bias, x[start : start + 4]))
            total = torch.add(total, best) if accumulates else best
            out[start:] = total

    same(run(k, ramp(6), torch.ones(4), blank(6)), ramp(6) + 1)
    with pytest.raises(CheckError, match="hold 4 and 2 elements"):
        k(ramp(6), torch.ones(4), blank(6), accumulates=True)


def test_the_checker_still_reports_what_ascend_would_compute_on():
    @kernel
    def k(x: Rows, bias, out):
        scores = bias + x[0:8]
        out[:] = pypto.amax(scores, 0)

    (finding,) = k.check(X, BIAS, blank(1))
    assert (finding.kind, finding.location.text) == ("padding", "scores = bias + x[0:8]")
