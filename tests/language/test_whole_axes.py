"""Operations on whole dynamic axes give torch's results, and one program serves every size."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.error import FeError, SizeError
from tests.fuzz import whole_axes

Rows, Matrix, Batch = Tensor[[DYNAMIC, STATIC]], Tensor[[DYNAMIC, DYNAMIC]], Tensor[[DYNAMIC, DYNAMIC, STATIC]]
WIDTH = 16
SIZES = [(2, 5), (3, 70), (4, 4), (5, 16), (2, 150)]


def variants(kernel):
    return sum(len(each._cache) for each in kernel._variants.values())


def heads(x):
    return x.view(x.shape[0], x.shape[1], 2, -1).transpose(1, 2)


def attention(x, w, **options):
    found = F.scaled_dot_product_attention(heads(x @ w), heads(x), heads(x * 2), **options)
    return found.transpose(1, 2).reshape(x.shape)


def plain_attention(x, w):
    scores = (x @ w) @ x.transpose(1, 2) / math.sqrt(WIDTH)
    return torch.softmax(scores, -1) @ x


def rotated(x, w):
    first, second = x.chunk(2, -1)
    return x * w[0] + torch.cat([-second, first], -1)


def updated(x, w):
    y = x.clone()
    y[:, 1:] += x[:, :-1]
    y[:, 0] = w[0]
    y[..., :4] = 0
    return y


FUNCTIONS = {
    "pointwise": lambda x, w: torch.tanh(x * 2) + w[0],
    "linear": lambda x, w: F.gelu(F.linear(x, w, w[1])),
    "layer_norm": lambda x, w: F.layer_norm(x + x @ w, [WIDTH], w[0], w[1]),
    "attention": attention,
    "causal attention": lambda x, w: attention(x, w, is_causal=True),
    "plain attention": plain_attention,
    "mean of rows": lambda x, w: x.mean(1),
    "sum of batches": lambda x, w: x.sum(0),
    "variance": lambda x, w: x.var((0, 1)),
    "sum of all": lambda x, w: x.sum().reshape(1),
    "maximum": lambda x, w: x.max(1).values,
    "argmax": lambda x, w: torch.argmax(x, 1),
    "softmax": lambda x, w: F.softmax(x, 1),
    "cumsum": lambda x, w: x.cumsum(1),
    "sort": lambda x, w: x.sort(1).values,
    "topk": lambda x, w: torch.topk(x, 3, 1).values,
    "merge": lambda x, w: x.flatten(0, 1) * 2,
    "merge all": lambda x, w: (x + 1).reshape(-1) * 2,
    "merge and split": lambda x, w: (x.view(-1, WIDTH) @ w).view(x.shape[0], -1, WIDTH) + x,
    "merge a transpose": lambda x, w: x.transpose(0, 1).reshape(-1, WIDTH) @ w,
    "merge the last axes": lambda x, w: x.flatten(1).sum(1, keepdim=True),
    "permute": lambda x, w: x.permute(2, 0, 1) + 1,
    "cat": lambda x, w: torch.cat([x, x * 2, x[:, :1]], 1),
    "cat of batches": lambda x, w: torch.cat([x, -x]) @ w,
    "stack": lambda x, w: torch.stack([x, -x], 2),
    "chunk": rotated,
    "last": lambda x, w: x[:, -1] @ w,
    "first": lambda x, w: x[:, 0] + x[0, :1],
    "shift": lambda x, w: x[:, 1:] - x[:, :-1],
    "step": lambda x, w: x[:, ::2] * 2,
    "expand": lambda x, w: w[0].expand(x.shape[0], x.shape[1], -1) + 1,
    "ones_like": lambda x, w: torch.ones_like(x).cumsum(1),
    "tril": lambda x, w: (x @ x.mT).tril(),
    "einsum": lambda x, w: torch.einsum("bsh,bth->bst", x, x),
    "depth": lambda x, w: x.flatten(0, 1).T @ x.flatten(0, 1),
    "embedding": lambda x, w: F.embedding(x.argmax(-1), w),
    "gather": lambda x, w: x.gather(1, x.argsort(1)),
    "cross entropy": lambda x, w: F.cross_entropy(x.flatten(0, 1), x.argmin(-1).flatten().long(), reduction="none"),
    "convolution": lambda x, w: F.conv1d(x.transpose(1, 2), w.view(WIDTH, WIDTH, 1).repeat(1, 1, 3), padding=1),
    "pad": lambda x, w: F.pad(x, (0, 0, 2, 1)),
    "flip": lambda x, w: x.flip(1),
    "writes": updated,
    "a size as a number": lambda x, w: x / x.shape[1] + x.size(0),
    "a branch on a size": lambda x, w: x[:, 1:] if x.shape[1] > 1 else x,
}


QUICK_IN_TRITON = {"layer_norm", "plain attention", "merge a transpose", "mean of rows", "cat", "writes", "cumsum"}
NAMES = [pytest.param(name, marks=[pytest.mark.triton] * (name in QUICK_IN_TRITON)) for name in FUNCTIONS]


@pytest.mark.parametrize("name", NAMES)
def test_one_program_serves_every_size(backend, name):
    function = FUNCTIONS[name]

    @pypto.jit
    def kernel(x: Batch, w: Tensor) -> Tensor:
        return function(x, w)

    generator = torch.Generator().manual_seed(0)
    w = torch.randn(WIDTH, WIDTH, generator=generator) / 4
    for size in SIZES[:1] if backend == "triton" else SIZES:
        x = torch.randn(*size, WIDTH, generator=generator)
        torch.testing.assert_close(kernel(x, w), function(x, w), atol=1e-4, rtol=1e-4)
    assert variants(kernel) == 1
    for size in (1, 7), (1, 3):
        x = torch.randn(*size, WIDTH, generator=generator)
        torch.testing.assert_close(kernel(x, w), function(x, w), atol=1e-4, rtol=1e-4)
    assert variants(kernel) == 1


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_random_programs_agree_with_torch(first):
    assert [fault for seed in range(first, first + 10) for fault in whole_axes.check(seed)] == []


def test_sizes_that_must_agree_are_checked_at_the_call(backend):
    @pypto.jit
    def add(x: Rows, y: Rows) -> Tensor:
        return x + y

    for rows in 3, 9, 0, 1:
        assert torch.equal(add(torch.ones(rows, 2), torch.ones(rows, 2)), torch.full((rows, 2), 2.0))
    assert variants(add) == 1
    with pytest.raises(SizeError, match=r"(?s)\[3, 2\] and \[4, 2\] do not broadcast.*return x \+ y"):
        add(torch.ones(3, 2), torch.ones(4, 2))


def test_a_dynamic_axis_of_one_element_broadcasts(backend):
    @pypto.jit
    def add(x: Matrix, y: Matrix) -> Tensor:
        return x + y

    for shapes in [(3, 4), (1, 4)], [(5, 6), (1, 6)], [(5, 6), (5, 6)], [(1, 3), (2, 1)], [(1, 7), (9, 1)]:
        x, y = map(torch.randn, shapes)
        assert torch.equal(add(x, y), x + y)
    assert variants(add) == 3


def test_a_dynamic_size_that_meets_a_static_one(backend):
    @pypto.jit
    def normal(x: Matrix, weight: Tensor) -> Tensor:
        return F.layer_norm(x, [6], weight) @ weight

    for rows in 2, 6, 11:
        x, weight = torch.randn(rows, 6), torch.randn(6)
        torch.testing.assert_close(normal(x, weight), F.layer_norm(x, [6], weight) @ weight)
    assert variants(normal) == 1
    with pytest.raises(FeError, match="normalized_shape"):
        normal(torch.ones(2, 5), torch.ones(6))


@pytest.mark.triton
def test_an_output_takes_a_whole_value(backend):
    @pypto.jit
    def project(x: Matrix, w: Matrix, out: Matrix):
        out[:] = (x @ w).relu()

    for m, k, n in (3, 4, 5), (40, 70, 33), (2, 0, 3), (0, 2, 2):
        x, w, out = torch.randn(m, k), torch.randn(k, n), torch.ones(m, n)
        project(x, w, out)
        torch.testing.assert_close(out, (x @ w).relu(), atol=1e-4, rtol=1e-4)
    assert variants(project) == 1
    with pytest.raises(SizeError, match=r"shape \[3, 5\] cannot be written to all of a tensor of shape \[4, 5\]"):
        project(torch.ones(3, 4), torch.ones(4, 5), torch.ones(4, 5))
    with pytest.raises(SizeError, match="K differs"):
        project(torch.ones(3, 4), torch.ones(5, 5), torch.ones(3, 5))


def test_a_prefix_of_a_table_and_a_growing_cache(backend):
    @pypto.jit
    def extend(cache: Rows, new: Rows, table: Tensor) -> Tensor:
        past, count = cache.shape[0], new.shape[0]
        return torch.cat([cache, new + table[past : past + count]])

    table = torch.randn(12, 3)
    for past, count in (2, 3), (5, 1), (0, 12), (11, 1):
        cache, new = torch.randn(past, 3), torch.randn(count, 3)
        assert torch.equal(extend(cache, new, table), torch.cat([cache, new + table[past : past + count]]))
    assert variants(extend) == 1
    with pytest.raises(SizeError, match="do not broadcast"):
        extend(torch.ones(10, 3), torch.ones(5, 3), table)


def test_a_static_slice_may_reach_past_a_dynamic_axis(backend):
    @pypto.jit
    def latest(x: Batch, out: Batch) -> Tensor:
        out[:] = x[:, :5] + 1
        return x[:, -5:] * 2

    for length in 7, 3, 9, 4:
        x, out = torch.randn(2, length, 3), torch.zeros(2, min(length, 5), 3)
        assert torch.equal(latest(x, out), x[:, -5:] * 2) and torch.equal(out, x[:, :5] + 1)
    assert variants(latest) == 2


def test_a_dynamic_axis_is_split_if_it_divides(backend):
    @pypto.jit
    def pairs(x: Rows) -> Tensor:
        return x.view(-1, 2, 3).flip(1).flatten(0, 1) + x

    for rows in 4, 10, 2:
        x = torch.randn(rows, 3)
        assert torch.equal(pairs(x), x.view(-1, 2, 3).flip(1).flatten(0, 1) + x)
    assert variants(pairs) == 1
    with pytest.raises(SizeError, match=r"shape \[5, 3\] cannot be reshaped"):
        pairs(torch.ones(5, 3))


@pytest.mark.triton
def test_a_loop_carries_a_whole_tensor_and_a_branch_merges_one(backend):
    @pypto.jit
    def iterate(x: Batch, w: Tensor, steps: Tensor) -> Tensor:
        for step in pypto.loop(steps[0]):
            x = torch.tanh(x @ w)
            if step % 2 == 0:
                x = x - x.mean(1, keepdim=True)
        return x

    w = torch.randn(4, 4)
    for size, steps in ((2, 3), 3), ((5, 9), 0), ((1, 40), 2):
        x = want = torch.randn(*size, 4)
        for step in range(steps):
            want = torch.tanh(want @ w)
            want = want - want.mean(1, keepdim=True) * (step % 2 == 0)
        torch.testing.assert_close(iterate(x, w, torch.tensor([steps])), want)
    assert variants(iterate) == 1


@pytest.mark.triton
def test_tiles_of_one_axis_take_the_whole_of_another(backend):
    @pypto.jit
    def softmax(x: Matrix, out: Matrix):
        for row in pypto.loop(0, x.shape[0], 8):
            out[row:, :] = pypto.softmax(x[row : row + 8, :], -1)

    for size in (3, 5), (20, 300):
        x, out = torch.randn(size), torch.zeros(size)
        softmax(x, out)
        torch.testing.assert_close(out, x.softmax(-1))
    assert variants(softmax) == 1
    with pytest.raises(SizeError, match=r"shape \[8, 5\] is written to a slice with an axis of \[6\]"):
        softmax(torch.ones(3, 5), torch.ones(3, 6))


def test_factories_take_a_size(backend):
    @pypto.jit
    def positions(x: Rows) -> Tensor:
        rows = x.shape[0]
        return pypto.full([rows, 1], 2.0, pypto.DT_FP32) * pypto.arange(rows).unsqueeze(1) + pypto.ones(rows, 2)

    for rows in 3, 1, 0, 50:
        assert torch.equal(positions(torch.ones(rows, 2)), torch.arange(rows)[:, None] * 2 + torch.ones(rows, 2))
    assert variants(positions) == 1


def test_python_tests_of_a_size_choose_a_variant(backend):
    @pypto.jit
    def step(x: Rows) -> Tensor:
        if x.shape[0] == 1:  # noqa: SIM108
            y = x.view(-1)
        else:
            y = x.sum(1)
        return y * 2

    for rows in 3, 1, 8, 1, 2:
        x = torch.randn(rows, 4)
        torch.testing.assert_close(step(x), (x.view(-1) if rows == 1 else x.sum(1)) * 2)
    assert variants(step) == 2


def test_a_size_that_python_needs_becomes_static():
    @pypto.jit
    def running(x: Matrix) -> Tensor:
        y = x * 2
        return sum(y[:, column] for column in range(y.shape[1]))

    for size in (3, 2), (5, 2), (3, 4):
        torch.testing.assert_close(running(x := torch.randn(size)), x.sum(1) * 2)
    assert variants(running) == 2
    with pytest.warns(pypto.error.PyptoWarning, match="keeps compiling, because a dynamic size changes"):
        for columns in range(5, 14):
            running(torch.ones(2, columns))


def test_strided_and_overlapping_arguments(backend):
    @pypto.jit
    def mix(x: Batch, out: Rows):
        out[:] = x.reshape(-1, 4).flip(0) + 1

    for batch, length in (2, 3), (4, 9):
        x, out = torch.randn(length, batch, 4).transpose(0, 1), torch.zeros(batch * length, 4)
        mix(x, out)
        assert torch.equal(out, x.reshape(-1, 4).flip(0) + 1)
        want = out.flip(0) + 1
        mix(out.view(batch, length, 4), out)
        assert torch.equal(out, want)


def test_attention_keeps_no_matrix_of_scores():
    @pypto.jit
    def kernel(x: Batch, w: Tensor) -> Tensor:
        return attention(x, w, is_causal=True)

    kernel(torch.ones(2, 3, WIDTH), w := torch.ones(WIDTH, WIDTH))
    scratch = kernel.explain(torch.ones(2, 8192, WIDTH), w).partition("scratch: ")[2].splitlines()[0]
    assert [float(size) < 8 for size in re.findall(r"([\d.]+) MiB", scratch)] == [True, True]
    assert variants(kernel) == 1


def test_the_checker_runs_it_and_says_that_ascend_would_not():
    @pypto.jit
    def double(x: Tensor[[DYNAMIC, STATIC], pypto.DT_FP32], out: Tensor[[DYNAMIC, STATIC], pypto.DT_FP32]):
        pypto.set_vec_tile_shapes(8, 8)
        out[:] = x * 2.0

    arguments = torch.ones(3, 8), torch.ones(3, 8)
    assert not double.check(*arguments)
    assert ["whole dynamic axis" in each.message for each in double.check(*arguments, target="DAV_2201")] == [True]


@pytest.mark.parametrize("is_saved", [False, True])
def test_inside_torchs_graphs(is_saved, tmp_path):
    @pypto.jit
    def kernel(x: Batch, y: Batch, w: Tensor) -> Tensor:
        return attention(x + y, w)[:, 1:]

    class Model(torch.nn.Module):
        def forward(self, x, w):
            return kernel(x, x * 2, w) + 1

    w, model = torch.randn(WIDTH, WIDTH) / 8, torch.compile(Model(), backend="aot_eager", dynamic=True, fullgraph=True)
    if is_saved:
        sizes = {"x": dict.fromkeys([0, 1], torch.export.Dim.AUTO), "w": None}
        program = torch.export.export(Model(), (torch.ones(2, 5, WIDTH), w), dynamic_shapes=sizes)
        torch.export.save(program, tmp_path / "model.pt2")
        model = torch.export.load(tmp_path / "model.pt2").module()
    for size in (2, 5), (3, 9):
        x = torch.randn(*size, WIDTH)
        torch.testing.assert_close(model(x, w), attention(x * 3, w)[:, 1:] + 1, atol=1e-4, rtol=1e-4)


def test_an_empty_batch_leaves_the_running_statistics(backend):
    @pypto.jit
    def normalised(x: Rows, mean: Tensor, variance: Tensor) -> Tensor:
        return F.batch_norm(x, mean, variance, training=True)

    statistics = torch.zeros(3), torch.ones(3)
    for rows in (4, 0):
        assert normalised(torch.ones(rows, 3), *statistics).shape == (rows, 3)
        torch.testing.assert_close(statistics, (torch.full([3], 0.1), torch.full([3], 0.9)))
