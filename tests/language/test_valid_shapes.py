import pytest
import torch

import pypto
from tests.language.support import FP32, INT32, Rows, blank, ints, kernel, ramp, run, same


def part(shape, valid, dtype=FP32):
    return pypto.view(pypto.zeros(shape, dtype=dtype), shape, [0] * len(shape), valid_shape=valid)


def moved(value):
    local = pypto.tensor([4, 8], FP32)
    local.move(value)
    return local


def assembled_into(target, write):
    write(pypto.zeros([4, 8]), [0, 0], target)
    return target


# `t` has the shape [4, 8] and is valid on [3, 5].
PROPAGATION = {
    "view": (lambda t: pypto.view(t, [4, 4], [2, 0]), [1, 4]),
    "view past the edge": (lambda t: pypto.view(t, [4, 4], [7, 0]), [0, 4]),
    "view widened": (lambda t: pypto.view(t, [4, 4], [0, 0], valid_shape=[99, -2]), [4, 0]),
    "unary": (pypto.exp, [3, 5]),
    "cast": (lambda t: pypto.cast(t, INT32), [3, 5]),
    "scalar": (lambda t: 2.0 * t, [3, 5]),
    "clone": (pypto.clone, [3, 5]),
    "scan": (lambda t: pypto.cumsum(t, 1), [3, 5]),
    "triu": (pypto.triu, [3, 5]),
    "softmax": (lambda t: pypto.softmax(t, -1), [3, 5]),
    "argsort": (lambda t: pypto.argsort(t, -1), [3, 5]),
    "binary": (lambda t: pypto.zeros([4, 8]) + t, [4, 8]),
    "binary, broadcast": (lambda t: part([4, 1], [2, 1]) * t, [2, 5]),
    "comparison": (lambda t: t > pypto.zeros([4, 8]), [3, 5]),
    "where": (lambda t: pypto.where(part([1, 8], [1, 7]) > 0.0, t, pypto.zeros([4, 8])), [3, 7]),
    "reduction": (lambda t: pypto.sum(t, 1), [3]),
    "reduction, kept": (lambda t: pypto.amax(t, 0, True), [1, 5]),
    "topk": (lambda t: pypto.topk(t, 2)[0], [3, 2]),
    "matmul": (lambda t: pypto.matmul(t, part([6, 8], [2, 5]), FP32, b_trans=True), [3, 2]),
    "transpose": (lambda t: pypto.transpose(t, 0, 1), [5, 3]),
    "permute": (lambda t: pypto.permute(t, [1, 0]), [5, 3]),
    "unsqueeze": (lambda t: pypto.unsqueeze(t, 1), [3, 1, 5]),
    "reshape": (lambda t: pypto.reshape(t, [32]), [32]),
    "reshape, given": (lambda t: pypto.reshape(t, [32], valid_shape=[15]), [15]),
    "reshape in place": (lambda t: pypto.reshape(t, [8, 4], inplace=True), [8, 4]),
    "mixed index": (lambda t: t[1], [8]),
    "expand_clone": (lambda t: pypto.expand_clone(t[0:1], [4, 8]), [4, 8]),
    "expand_clone, given": (lambda t: pypto.expand_clone(t[0:1], [4, 8], valid_shape=[2, 5]), [2, 5]),
    "full": (lambda t: pypto.full([4, 8], 1.0, FP32, valid_shape=t.valid_shape), [3, 5]),
    "ones": (lambda t: pypto.ones(4, 8), [4, 8]),
    "arange": (lambda t: pypto.arange(5), [5]),
    "concat": (lambda t: pypto.concat([t, t], 0), [8, 8]),
    "pad": (lambda t: pypto.pad(t, [0, 2, 0, 1]), [4, 7]),
    "fillpad": (pypto.fillpad, [4, 8]),
    "gather": (lambda t: pypto.gather(t, 1, part([4, 2], [2, 1], INT32)), [2, 1]),
    "index_select": (lambda t: pypto.index_select(t, 0, part([6], [4], INT32)), [4, 5]),
    "scatter": (lambda t: pypto.scatter(t, 1, part([4, 2], [2, 1], INT32), 1.0), [3, 5]),
    "index_add": (lambda t: pypto.index_add(t, 0, part([2], [1], INT32), pypto.zeros([2, 8])), [3, 5]),
    "move": (moved, [3, 5]),
    "assemble": (lambda t: assembled_into(t, pypto.assemble), [3, 5]),
    "atomic_add": (lambda t: assembled_into(t, pypto.atomic_add), [3, 5]),
}


@pytest.mark.parametrize("name", PROPAGATION)
def test_propagation(name, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")  # the extents are settled before any backend is involved
    operation, expected = PROPAGATION[name]

    @kernel
    def k(given, out):
        for axis, extent in enumerate(operation(part([4, 8], [given[0], given[1]])).valid_shape):
            out[axis] = extent

    same(run(k, ints(3, 5), blank(len(expected), dtype=torch.int32)), expected)


def test_tiles_are_clipped_at_the_edge(backend):
    @kernel
    def k(x: Rows, out):
        for i in pypto.loop(0, 12, 4):
            outer = pypto.view(x, [4, 4], [i, 0])
            out[i:, 1:] = pypto.view(outer, [4, 4], [0, 1])

    expected = blank(12, 4)
    expected[:6, 1:3] = ramp(6, 3)[:, 1:]
    same(run(k, ramp(6, 3), blank(12, 4)), expected)


def test_a_length_held_elsewhere_masks_only_when_it_is_given(backend):
    @kernel
    def k(x, length, out):
        out[0:] = pypto.sum(pypto.view(x, [4], [0]), 0, True)
        out[1:] = pypto.sum(pypto.view(x, [4], [0], valid_shape=[length[0]]), 0, True)

    same(run(k, ramp(4), ints(2), blank(2)), [10, 3])
    same(run(k, ramp(4), ints(50), blank(2)), [10, 10])
    same(run(k, ramp(4), ints(0), blank(2)), [10, 0])


def test_padding_made_valid_is_zero_and_its_store_is_clipped(backend):
    @kernel
    def k(x, out):
        out[1:] = pypto.reshape(pypto.view(x, [2, 3], [0, 0], valid_shape=[2, 2]), [6])

    memory = blank(8)
    k(ramp(2, 3), memory[:6])
    same(memory, [-1, 1, 2, 0, 4, 5, -1, -1])


def test_reshape_packs_and_unpacks_the_valid_elements(backend):
    @kernel
    def k(x, n, packed, out):
        tile = pypto.view(x, [2, 4, 2], [0, 0, 0], valid_shape=[2, n[0], 2])
        flat = pypto.reshape(tile, [8, 2], valid_shape=[2 * n[0], 2])
        packed[:] = flat
        out[:] = pypto.reshape(flat + 1.0, [2, 4, 2], valid_shape=[2, n[0], 2])

    x, packed, expected = ramp(2, 4, 2), blank(8, 2), blank(2, 4, 2)
    expected[:, :3] = x[:, :3] + 1
    same(run(k, x, ints(3), packed, blank(2, 4, 2)), expected)
    same(packed, torch.cat([x[:, :3].reshape(6, 2), blank(2, 2)]))


def test_reshape_to_fewer_valid_elements_keeps_declared_places(backend):
    @kernel
    def k(x, out):
        out[:] = pypto.reshape(x[0:3], [3, 2, 2], valid_shape=[2, 1, 2])

    expected = blank(3, 2, 2)
    expected[:2, 0] = ramp(3, 4)[:2, :2]
    same(run(k, ramp(3, 4), blank(3, 2, 2)), expected)


def test_matmul_takes_the_valid_k_of_its_left_operand(backend):
    @kernel
    def k(a, b, out):
        scratch = pypto.full([8, 2], float("nan"), FP32)
        scratch[0:] = b
        out[:] = pypto.matmul(pypto.view(a, [2, 8], [0, 0]), scratch, FP32)

    same(run(k, ramp(2, 3), ramp(3, 2), blank(2, 2)), ramp(2, 3) @ ramp(3, 2))


def test_the_valid_shape_travels_round_a_loop(backend):
    @kernel
    def k(x, out):
        previous = pypto.zeros([3])
        for i in pypto.loop(3):
            out[i:, 0:] = pypto.unsqueeze(previous, 0)
            previous[:] = pypto.view(x, [3], [0], valid_shape=[i + 1])

    same(run(k, ramp(3), blank(3, 3)), [[0, 0, 0], [1, -1, -1], [1, 2, -1]])


def test_a_chain_of_half_precision_arithmetic_rounds_once(backend):
    @kernel
    def k(p, q, out):
        out[:] = (p * q + p) * q

    p, q = torch.rand(2, 256, generator=torch.Generator().manual_seed(0)).half()
    same(run(k, p, q, torch.empty_like(p)), ((p.float() * q.float() + p.float()) * q.float()).half())
