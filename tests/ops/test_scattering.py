import functools
import itertools
import operator

import pytest
import torch
from ops.checking import HALVES, check, in_single, indices, noise, run, sample

import pypto

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.triton]

LAYOUTS = [
    ((33,), torch.float32, torch.int32),
    ((5, 17), torch.float16, torch.int64),
    ((3, 4, 16), torch.bfloat16, torch.int32),
    ((2, 3, 4, 7), torch.int8, torch.int64),
    ((9, 8), torch.int32, torch.int32),
]
COMBINERS = {None: lambda old, new: new, "add": operator.add, "multiply": operator.mul}


def scattered(x, dim, index, src, reduce):
    """One element at a time, in row-major order."""
    out = x.float() if x.dtype in HALVES else x.clone()
    for at in itertools.product(*map(range, index.shape)):
        target = (*at[:dim], int(index[at]), *at[dim + 1 :])
        out[target] = COMBINERS[reduce](out[target], src[at] if isinstance(src, torch.Tensor) else src)
    return out.to(x.dtype)


@pytest.mark.parametrize(("shape", "dtype", "index_dtype"), LAYOUTS, ids=str)
def test_scatter(shape, dtype, index_dtype):
    x, src = ((noise if dtype.is_floating_point else sample)(shape, dtype, seed) for seed in (1, 2))
    scalar = torch.tensor(2.7).to(dtype).item()
    for dim in {0, len(shape) - 1}:
        index = indices([n - 1 for n in shape], shape[dim], index_dtype)
        cases = {}
        for how in ["add", "multiply"]:
            cases[how] = (
                lambda x, i, src, dim=dim, how=how: pypto.scatter(x, dim, i, src, reduce=how),
                lambda x, i, src, dim=dim, how=how: scattered(x, dim, i, src, how),
            )
        for how in [None, "add"]:
            cases[f"scalar {how}"] = (
                lambda x, i, src, dim=dim, how=how: pypto.scatter(x, dim, i, 2.7, reduce=how),
                lambda x, i, src, dim=dim, how=how: scattered(x, dim, i, scalar, how),
            )
        corners = [[shape, [(n + 1) // 2 for n in index.shape], shape], [shape, (0, *index.shape[1:]), shape]]
        check(cases, x, index, src, corners=corners)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.bool], ids=str)
def test_scatter_keeps_the_valid_shape_of_its_input(dtype):
    case = (lambda x, i, src: pypto.scatter(x, -1, i, src), lambda x, i, src: x.scatter(-1, i, src))
    index = noise((4, 9)).argsort()[:, :5].contiguous()
    check(
        {"scatter": case}, sample((4, 17), dtype), index, sample((4, 6), dtype, 1), corners=[[(3, 9), (3, 4), (4, 6)]]
    )


@pytest.mark.parametrize(("shape", "dtype", "index_dtype"), LAYOUTS, ids=str)
def test_index_add(shape, dtype, index_dtype):
    alpha = 0.5 if dtype.is_floating_point else -2
    for dim in {0, len(shape) - 1}:
        extents = (*shape[:dim], 9, *shape[dim + 1 :])

        def reference(x, index, source, dim=dim):
            return x.index_add(dim, index, source.narrow(dim, 0, len(index)) * alpha)

        cases = {
            f.__name__: (lambda x, i, source, f=f, dim=dim: f(pypto.clone(x), dim, i, source, alpha=alpha), reference)
            for f in (pypto.index_add, pypto.index_add_ub)
        }
        inputs = sample(shape, dtype), indices((9,), shape[dim], index_dtype), sample(extents, dtype, 1)
        check(cases, *inputs, corners=[[shape, (4,), extents], [shape, (0,), extents]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_update_in_place_gives_the_bits_of_the_copy_and_spares_the_padding(dtype):
    def in_place(x, i, src, how):
        total = pypto.clone(x)
        pypto.scatter_(total, 0, i, src, reduce=how)
        return pypto.view(total, total.shape, [0, 0], valid_shape=total.shape)

    def reference(x, i, src, how):
        padded = torch.zeros(40, 5, dtype=dtype)
        padded[: len(x), : x.shape[1]] = x
        result = torch.zeros_like(padded)
        result[: len(x), : x.shape[1]] = scattered(padded, 0, i, src, how)[: len(x), : x.shape[1]]
        return result

    cases = {
        f"{how}": (functools.partial(in_place, how=how), functools.partial(reference, how=how)) for how in COMBINERS
    }
    inputs = noise((40, 5), dtype), indices((6, 4), 4), noise((6, 4), dtype, 1)
    check(cases, *inputs, corners=[[(2, 3), (6, 4), (6, 4)], [(40, 5), (3, 2), (6, 4)]])


UPDATES = {
    "scatter": (lambda t, i, v: pypto.scatter(t, 0, i, v, reduce="add"), False),
    "scatter_": (lambda t, i, v: pypto.scatter_(t, 0, i, v, reduce="add"), True),
    "index_add_ub": (lambda t, i, v: pypto.index_add_ub(t, 0, i, v), False),
    "index_add__ub": (lambda t, i, v: pypto.index_add__ub(t, 0, i, v), True),
    "index_add": (lambda t, i, v: pypto.index_add(t, 0, i, v), True),
    "index_add_": (lambda t, i, v: pypto.index_add_(t, 0, i, v), True),
}


@pytest.mark.parametrize("name", UPDATES)
def test_what_an_update_changes(name):
    update, in_place = UPDATES[name]

    def body(argument, parent, index, values, returned, window_after):
        window = parent[0:9]
        for target in (window, argument):
            result = update(target, index, values)
            assert (result is target) == in_place
        returned[:] = result
        window_after[:] = window

    before, index, values = sample((9,)), indices((5,), 9), sample((5,), seed=1)
    argument, parent, returned, window = (before.clone() for _ in range(4))
    run(body, argument, parent, index, values, returned, window)
    after = before.index_add(0, index, values)
    assert torch.equal(returned, after)
    assert torch.equal(argument, after if in_place else before)
    assert torch.equal(window, argument)
    assert torch.equal(parent, before)


@pytest.mark.parametrize(
    ("shape", "count", "dtype", "index_dtype"),
    [
        ((33,), 1, torch.float32, torch.int64),
        ((9, 17), 1, torch.bfloat16, torch.int16),
        ((5, 4, 8), 2, torch.int32, torch.uint8),
        ((2, 3, 4, 7), 4, torch.float16, torch.int32),
    ],
    ids=str,
)
def test_index_put(shape, count, dtype, index_dtype):
    def compute(x, values, *index, accumulate):
        copy = pypto.clone(x)
        assert pypto.index_put_(copy, index, values, accumulate) is None
        return copy

    def reference(x, values, *index, accumulate):
        return x.index_put([each.long() for each in index], values[: len(index[0])], accumulate)

    values = sample((7, *shape[count:]), dtype, 1)
    distinct = torch.unravel_index(noise(shape[:count]).flatten().argsort()[:7], shape[:count])
    for accumulate, index in [(False, distinct), (True, [each % 2 for each in distinct])]:
        case = (
            lambda *xs, a=accumulate: compute(*xs, accumulate=a),
            lambda *xs, a=accumulate: reference(*xs, accumulate=a),
        )
        inputs = sample(shape, dtype), values, *(each.to(index_dtype).contiguous() for each in index)
        check({accumulate: case}, *inputs, corners=[[shape, values.shape, *[(3,)] * count]])


@pytest.mark.parametrize(
    ("cache", "dtype", "index_dtype"),
    [
        ((12, 17), torch.float32, torch.int64),
        ((12, 8), torch.int8, torch.int16),
        ((3, 4, 1, 16), torch.bfloat16, torch.int32),
        ((12, 1, 1, 7), torch.float32, torch.int64),
    ],
    ids=str,
)
def test_scatter_update(cache, dtype, index_dtype):
    def reference(x, index, src):
        out, rows = x.reshape(12, -1).clone(), src.reshape(-1, cache[-1])
        for i, j in itertools.product(*map(range, index.shape)):
            if index[i, j] >= 0 and i * 3 + j < len(rows):
                out[index[i, j]] = rows[i * 3 + j]
        return out.reshape(cache)

    index = torch.tensor([[11, -1, 4], [0, 7, -4], [-5, 2, 9]], dtype=index_dtype)
    src = sample((9, cache[-1]) if len(cache) == 2 else (3, 3, *cache[2:]), dtype, 1)
    shorter = (4 if len(cache) == 2 else 1, *src.shape[1:])
    corners = [[cache, (2, 2), src.shape], [cache, (0, 3), src.shape], [cache, (3, 3), shorter]]
    case = (lambda x, index, src: pypto.scatter_update(x, -2, index, src), reference)
    check({"scatter_update": case}, sample(cache, dtype), index, src, corners=corners)


@pytest.mark.parametrize("separate", [False, True])
def test_updates_of_a_dynamic_cache_add_up_over_a_loop(separate):
    paged = pypto.Tensor([pypto.DYNAMIC, 4, 1, 9])

    @pypto.frontend.jit
    def kernel(cache: paged, index: pypto.Tensor(), src: pypto.Tensor(), out: paged):
        for b in pypto.loop(3):
            out[:] = pypto.scatter_update(cache, -2, index[b : b + 1], src[b : b + 1])

    cache, index, src = sample((50, 4, 1, 9)), torch.tensor([[199, 3], [4, 0], [77, 78]]), sample((3, 2, 1, 9), seed=1)
    expected = cache.reshape(200, 9).index_copy(0, index.flatten(), src.reshape(6, 9))
    out = cache.clone() if separate else cache
    kernel(cache, index, src, out)
    assert torch.equal(out.reshape(200, 9), expected)


def test_stores_to_a_dynamic_target_add_up_and_drop_stray_indices():
    table = pypto.Tensor([pypto.DYNAMIC, 9])

    @pypto.frontend.jit
    def kernel(added: table, put: table, index: pypto.Tensor(), values: pypto.Tensor()):
        for i in pypto.loop(0, 10, 4):
            pypto.index_add_(added, 0, index[i : i + 4], values[i : i + 4])
            pypto.index_put_(put, (index[i : i + 4],), values[i : i + 4], accumulate=True)

    index, values = torch.tensor([0, 99, 5, 5, 0, 99, 5, 100, -1, 2**62]), sample((10, 9))
    added, put = torch.ones(100, 9), torch.ones(100, 9)
    kernel(added, put, index, values)
    expected = torch.ones(100, 9).index_add(0, index[:7], values[:7])
    assert torch.equal(added, expected)
    assert torch.equal(put, expected)


@pytest.mark.parametrize(
    ("y", "x"),
    [(torch.float32, torch.float32), (torch.float32, torch.float16), *zip(HALVES, HALVES, strict=True)],
    ids=str,
)
def test_axpy(y, x):
    def compute(y, x):
        target = pypto.clone(y)
        assert pypto.axpy_(target, x, 0.3) is target
        return target

    case = (compute, in_single(lambda y, x: y + 0.3 * x))
    check({"axpy_": case}, noise((3, 17), y), noise((1, 17), x, 1), corners=[[(2, 9), (1, 9)]])


def test_rows_stored_in_two_caches_a_tile_at_a_time(backend):
    """The places are kept in one row of scratch, which no inspector can read ahead of the loop."""

    @pypto.jit
    def keep(slots: pypto.Tensor([-1]), new: pypto.Tensor([-1, 16]), keys: pypto.Tensor, values: pypto.Tensor):
        for start in pypto.loop(0, new.shape[0], 8):
            rows = pypto.reshape(slots[start : start + 8], [8, 1], valid_shape=[(slots.shape[0] - start).min(8), 1])
            tile = new[start : start + 8] * 2.0
            pypto.scatter_update(keys, -2, rows, tile)
            pypto.scatter_update(values, -2, rows, tile + 1.0)

    keys, values = torch.zeros(2, 12, 16)
    keep(torch.arange(11, 1, -1, dtype=torch.int32), torch.ones(10, 16), keys, values)
    assert keys[:, 0].tolist() == [0, 0] + [2] * 10 and values[:, 0].tolist() == [0, 0] + [3] * 10
