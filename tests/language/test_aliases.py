"""Which operations give a value, which a snapshot, and which another name for memory."""

import pytest
import torch

import pypto
from pypto.error import FeError
from pypto.ir import nodes as ir
from tests.language.support import FP16, FP32, Grid, Rows, blank, ints, kernel, ramp, run, same


def last_nodes(kind):
    return [node for node in ir.walk(pypto.get_last_function().kernel.program.body) if isinstance(node, kind)]


def test_two_names_share_one_object(backend):
    @kernel
    def k(x, out):
        t = u = x + 0.0
        u[:] = u * 2.0
        out[:] = t

    same(run(k, ramp(3), blank(3)), ramp(3) * 2)


def test_a_local_takes_over_type_and_valid_shape(backend):
    @kernel
    def k(x, out):
        t, v = pypto.tensor([9, 9], FP16), pypto.view(x, [4], [1])
        assert t.move(v) is None
        assert (t.shape, t.dtype, int(t.valid_shape[0])) == ([4], FP32, 2)
        out[0:] = t + v

    same(run(k, ramp(3), blank(4)), [4, 6, -1, -1])


def test_a_move_into_a_parameter_stores_the_valid_part_and_is_seen(backend):
    @kernel
    def k(x, out):
        x.move(pypto.view(x, [4], [2]))
        out[:] = x

    x = ramp(4)
    same(run(k, x, blank(4)), [3, 4, 3, 4])
    same(x, [3, 4, 3, 4])


@pytest.mark.parametrize("shape", [(6,), (3, 2), (6, 1), (1, 2, 3)])
@pytest.mark.parametrize("annotation", [pypto.Tensor(), Rows], ids=["static", "dynamic"])
def test_a_move_of_another_shape_is_in_row_major_order(backend, shape, annotation):
    @kernel
    def k(x, out: annotation):
        out[:] = x + 1.0

    same(run(k, ramp(2, 3), blank(*shape)), ramp(*shape) + 1)


def test_a_move_between_dynamic_parameters(backend):
    @kernel
    def k(x: Grid, out: Grid):
        out[:] = x

    same(run(k, ramp(2, 3), blank(2, 3)), ramp(2, 3))
    same(run(k, ramp(2, 3), blank(3, 2)), ramp(3, 2))
    same(run(k, ramp(2, 2), blank(3, 3)), [[1, 2, -1], [3, 4, -1], [-1, -1, -1]])
    same(run(k, ramp(2, 5000), blank(1, 4999)), ramp(1, 4999))


def test_a_move_from_a_short_reshape_stores_its_declared_rows(backend):
    @kernel
    def k(x, rows, out: Rows):
        out[:] = pypto.reshape(x, [rows[0], 2], inplace=True)

    same(run(k, ramp(6), ints(2), blank(3, 2)), [[1, 2], [3, 4], [-1, -1]])


def test_a_view_is_a_snapshot_both_ways(backend):
    @kernel
    def k(state, out):
        changed, kept = state[0], state[1]
        changed[:] = pypto.gt(changed, 1.0)
        assert changed.dtype is pypto.DT_BOOL
        patched = state[0:1]
        patched[0:, 1:] = state[1:2, 0:1]
        state[1] = kept * 10.0
        out[0], out[1:] = kept, patched

    state = ramp(2, 2)
    same(run(k, state, blank(2, 2)), [[3, 4], [1, 3]])
    same(state, [[1, 2], [30, 40]])


def test_reshape_unsqueeze_and_clone_give_new_values(backend):
    @kernel
    def k(x, out):
        copies = pypto.reshape(x, [-1, 2]), pypto.unsqueeze(x, 0), pypto.unsqueeze(pypto.clone(x), -2)
        x[:] = x * 0.0
        for row, copy in enumerate(copies):
            out[row:] = copy

    same(run(k, ramp(2), blank(3, 2)), [[1, 2]] * 3)


def test_an_in_place_reshape_is_written_through_and_shows_writes(backend):
    @kernel
    def k(x, seen, out):
        flat, local = pypto.reshape(out, [4], inplace=True), x + 0.0
        flat[:] = x
        flat[3:] = x[0:1]
        square = local.reshape([2, 2], inplace=True)
        local[0:] = x[3:4]
        square[1:] = square[0:1]
        seen[:] = local

    seen = blank(4)
    same(run(k, ramp(4), seen, blank(2, 2)), [[1, 2], [3, 1]])
    same(seen, [4, 2, 4, 2])


def test_rows_past_a_short_reshape_can_be_read_to_the_end_of_the_buffer(backend):
    @kernel
    def k(x, other: Rows, out):
        short = pypto.reshape(x, [other.shape[0], 2], inplace=True)
        out[:] = pypto.view(short, [4, 2], [0, 0], valid_shape=[4, 2])

    same(run(k, ramp(6), ramp(1), blank(4, 2)), [[1, 2], [3, 4], [5, 6], [0, 0]])


def test_a_declared_local_borrows_a_reshape_without_copying(backend):
    @kernel
    def k(x: Grid, out: Grid):
        size = x.shape[0] * x.shape[1]
        source, target = pypto.tensor([size], FP32), pypto.tensor([size], FP32)
        for _ in pypto.loop(1):
            source[:] = pypto.reshape(x, [size], inplace=True)
        for _ in pypto.loop(size > 0):
            target[:] = pypto.reshape(out, [size], inplace=True)
        for i in pypto.loop(0, source.shape[0], 4):
            target[i:] = source[i : i + 4] * 2.0

    same(run(k, ramp(2, 3), blank(2, 3)), ramp(2, 3) * 2)
    assert not last_nodes(ir.Copy | ir.Allocate | ir.Move)


def test_a_borrowing_local_never_passes_a_move_on_to_the_lender(backend):
    @kernel
    def k(x, y, n, out):
        picked, total, once = pypto.tensor(), pypto.tensor([2], FP32), pypto.tensor()
        if n[0] > 1:
            picked[:] = pypto.reshape(x, [2], inplace=True)
        else:
            picked[:] = pypto.reshape(y, [2], inplace=True)
        total[:] = pypto.reshape(x, [2], inplace=True)
        for _ in pypto.loop(n[0]):
            total[:] = total * 2.0
        once[:] = pypto.reshape(y, [2], inplace=True)
        once[:] = pypto.cast(once, FP16)
        out[0], out[1], out[2] = picked, total, pypto.cast(once, FP32)

    x, y = ramp(1, 2), ramp(1, 2) * 10
    same(run(k, x, y, ints(3), blank(3, 2)), [[1, 2], [8, 16], [10, 20]])
    same(run(k, x, y, ints(0), blank(3, 2)), [[10, 20], [1, 2], [10, 20]])
    same(torch.cat([x, y]), [[1, 2], [10, 20]])


def test_borrowing_other_dynamic_memory_in_each_arm_is_refused():
    @kernel
    def k(x: Rows, y: Rows):
        picked = pypto.tensor()
        if x.shape[0] > 1:
            picked[:] = pypto.reshape(x, x.shape, inplace=True)
        else:
            picked[:] = pypto.reshape(y, y.shape, inplace=True)
        y[0:] = picked[0:1]

    with pytest.raises(FeError, match="other memory on each path"):
        k(ramp(2), ramp(2))


def test_a_dynamic_parameter_moved_into_a_local_is_copied(backend):
    @kernel
    def k(x: Rows, out):
        saved = pypto.tensor()
        saved[:] = x
        x[0:] = pypto.zeros([3])
        out[:] = saved[0:3]

    same(run(k, ramp(3), blank(3)), ramp(3))


def test_stores_reach_declared_and_computed_locals(backend):
    @kernel
    def k(x, out):
        declared, computed = pypto.tensor([4], FP32), pypto.full([4], 7.0, FP32)
        pypto.assemble([(x, [0]), (x * 10.0, [1])], declared, parallel=False)
        pypto.assemble([], declared)
        computed.assemble(x, [3])
        pypto.atomic_add(x, [0], computed)
        out[0], out[1] = declared, computed
        pypto.atomic_add(pypto.unsqueeze(x, 0), [2, 1], out)

    same(run(k, ramp(2), blank(3, 4)), [[1, 10, 20, 0], [8, 9, 7, 1], [-1, 0, 1, -1]])


def test_underscore_operations_change_their_first_argument(backend):
    @kernel
    def k(x, index, out):
        local = x + 0.0
        pypto.scatter_(local, 0, index, 9.0)
        pypto.index_add_(local, 0, index, x[0:1])
        pypto.axpy_(local, x, 2.0)
        out[:] = local
        pypto.index_put_(out, (index - 1,), x[1:2])

    same(run(k, ramp(3), ints(1), blank(3)), [2, 14, 9])


@pytest.mark.parametrize("target", ["same", "separate"])
def test_cache_updates_accumulate(backend, target):
    @kernel
    def k(new: Rows, slots: Rows, cache: Rows, cache_out: Rows):
        flat = pypto.reshape(cache, [cache.shape[0] * 2, 3], inplace=True)
        for i in pypto.loop(new.shape[0]):
            cache_out[:] = pypto.scatter_update(flat, -2, slots[i : i + 1], new[i : i + 1])

    cache, expected = blank(2, 2, 1, 3), blank(4, 3)
    expected[[3, 0]] = ramp(2, 3)
    out = run(k, ramp(2, 3), ints([3], [0]), cache, cache if target == "same" else cache.clone())
    same(out.view(4, 3), expected)


def test_a_whole_view_of_a_dynamic_cache_is_updated_without_a_copy(backend):
    @kernel
    def k(new, slots, cache: Rows):
        cache[:] = pypto.scatter_update(pypto.view(cache, cache.shape, [0, 0]), -2, slots, new)

    same(run(k, ramp(1, 2), ints([1]), blank(2, 2)), [[-1, -1], [1, 2]])
    assert not last_nodes(ir.Allocate)


def test_scatter_update_of_a_view_leaves_its_source(backend):
    @kernel
    def k(cache, slots, out):
        out[:] = pypto.scatter_update(cache[0:2], -2, slots, cache[2:3])

    cache = ramp(3, 1)
    same(run(k, cache, ints([0]), blank(2, 1)), [[3], [2]])
    same(cache, ramp(3, 1))


@pytest.mark.parametrize("rows", [lambda x: x.shape[0], lambda x: 5000], ids=["run-time", "large"])
def test_scratch_between_loops(backend, rows):
    @kernel
    def k(x: Rows, out: Rows):
        n = x.shape[0]
        scratch = pypto.tensor([rows(x), 2], FP32)
        for i in pypto.loop(n):
            scratch[n - 1 - i :] = x[i : i + 1]
        for i in pypto.loop(0, n, 2):
            out[i:] = scratch[i : i + 2] + 1.0

    same(run(k, ramp(5, 2), blank(5, 2)), ramp(5, 2).flip(0) + 1)


def test_a_view_reinterprets_bytes(backend):
    @kernel
    def k(x, out):
        words = pypto.view(pypto.view(x, [1, 12], [0, 0]), dtype=pypto.DT_INT32)
        assert (words.shape, [int(extent) for extent in words.valid_shape]) == ([1, 3], [1, 2])
        out[0:] = words

    x = ramp(1, 8, dtype=torch.int8)
    same(run(k, x, blank(1, 3, dtype=torch.int32)), [[*x.view(torch.int32)[0], -1]])


def test_parameters_may_be_the_same_memory(backend):
    @kernel
    def k(x, out):
        for i in pypto.loop(3):
            out[i + 1 :] = x[i : i + 1] * 2.0

    x = ramp(4)
    same(run(k, x, x), [1, 2, 4, 8])


def test_a_result_assembled_into_its_own_source_follows_program_order(backend):
    @kernel
    def k(x, out):
        local = x + 0.0
        for i in pypto.loop(3):
            local[i + 1 :] = local[i : i + 1] + local[i + 1 : i + 2]
        out[:] = local

    same(run(k, ramp(4), blank(4)), [1, 3, 6, 10])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, d: pypto.reshape(d, [-1]), "axis 0 of `d` is dynamic"),
        (lambda x, d: pypto.reshape(d, [-1], inplace=True), "every extent"),
        (lambda x, d: pypto.reshape(x, [d.shape[0], 2]), "known while compiling"),
        (lambda x, d: pypto.reshape(x, [-1, -1]), "cannot be reshaped"),
        (lambda x, d: pypto.reshape(x, [3]), "cannot be reshaped"),
        (lambda x, d: pypto.unsqueeze(x, 3), "between -3 and 2"),
        (lambda x, d: pypto.view(x, [2], [0]), "2 axes"),
        (lambda x, d: pypto.view(x, [2, 2], [0, 0], valid_shape=[2]), "2 axes"),
        (lambda x, d: pypto.view(x[0:1, 0:1], dtype=pypto.DT_INT64), "no whole number"),
        (lambda x, d: pypto.assemble(pypto.cast(x, FP16), [0, 0], d), "Use pypto.cast"),
        (lambda x, d: pypto.assemble(x[0], [0], d), "ranks must agree"),
        (lambda x, d: x.reshape([2, 2], inplace=True).move(pypto.zeros([3])), "cannot be moved"),
        (lambda x, d: x.move(pypto.tensor()), "no shape or value yet"),
        (lambda x, d: pypto.tensor([1 << 40, 1 << 40]) + 1.0, "fit in memory"),
    ],
)
def test_refusals(use, message):
    x, d = pypto.tensor([2, 2], FP32), pypto.tensor([-1, 2], FP32, "d")
    with pytest.raises(FeError, match=message), pypto.function("refused", x, d):
        use(x, d)
