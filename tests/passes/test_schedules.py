"""What the passes make of small kernels: one fact each."""

import pytest
import torch

import pypto
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor
from pypto.backends.cpu.codegen import memory
from pypto.backends.cpu.compiler import schedule_for
from pypto.backends.cpu.processor import host
from pypto.ir import aliasing
from pypto.ir import nodes as ir
from pypto.passes.causes import Ordering
from pypto.schedule.nodes import Group, Pack, Touch, work_of

Rows = Tensor[[DYNAMIC, STATIC]]


def scheduled(function, *tensors):
    pypto.frontend.jit(function)(*tensors)
    kernel = pypto.get_last_function().kernel
    pattern = aliasing.classify([x.data_ptr() for x in tensors], [x.nbytes for x in tensors], kernel.signature.written)
    return schedule_for(host(), kernel.program, pattern)


def found(kind, result):
    return [node for node in ir.walk(result.program.body) if isinstance(node, kind)]


def scratch(result):
    layout = memory.HostScratch(result)
    return layout.shared.size + layout.private.size


def is_inspected(nest):
    return any(isinstance(node, Touch) for node in ir.walk([nest.inspector]))


def matrices(count, rows=256, columns=128):
    return [torch.randn(rows, columns) for _ in range(count)]


def test_softmax_is_one_group_with_no_whole_intermediate():
    def kernel(x: Tensor, out: Tensor):
        out[:] = pypto.softmax(x * 2.0, -1)

    result = scheduled(kernel, *matrices(2))
    assert [len(group.sweeps) for group in found(Group, result)] == [3]
    assert scratch(result) == 0


def test_a_product_takes_its_epilogue():
    def kernel(a: Tensor, b: Tensor, out: Tensor):
        out[:] = pypto.relu(a @ b) + 1.0

    result = scheduled(kernel, *matrices(3, 512, 512))
    assert len(found(Group, result)) == 1
    assert scratch(result) == 0


def test_a_product_that_overwrites_its_operand_does_not():
    def kernel(a: Tensor, b: Tensor):
        a[:] = a @ b

    assert len(found(Group, scheduled(kernel, *matrices(2, 64, 64)))) == 2


def test_what_a_loop_reads_keeps_its_memory_to_the_end_of_the_loop():
    def kernel(x: Tensor, out: Tensor):
        invariant = pypto.sum(x, 0, keepdim=True)
        for _ in pypto.loop(3):
            out[0:, :] = out[0:2, :] + invariant
            out[1:, :] = pypto.concat([out[2:3, :], out[0:1, :]], 0)

    layout = memory.HostScratch(scheduled(kernel, *matrices(2, 4, 16)))
    assert len(set(layout.shared.offsets.values())) == 2


def test_an_accumulator_is_updated_in_place():
    def kernel(a: Tensor, b: Tensor, out: Tensor):
        total = pypto.zeros(64, 64)
        for k in pypto.loop(0, 256, 64):
            total[:] = total + a[:, k : k + 64] @ b[k : k + 64, :]
        out[:] = total

    result = scheduled(kernel, torch.randn(64, 256), torch.randn(256, 64), torch.empty(64, 64))
    assert scratch(result) == 64 * 64 * 4
    assert [hazard.cause for hazard in next(iter(result.why_serial.values()))] == [Ordering.SAME_PART]


def test_a_view_is_copied_only_when_a_write_comes_before_its_use():
    def free(x: Tensor, out: Tensor):
        out[:] = x[0:128, :] * 2.0
        x[0:, :] = pypto.zeros(128, 128)

    def snapshot(x: Tensor, out: Tensor):
        before = x[0:128, :]
        x[64:, :] = pypto.zeros(128, 128)
        x[128:, :] = before * 2.0

    tensors = torch.randn(256, 128), torch.empty(128, 128)
    assert (scratch(scheduled(free, *tensors)), scratch(scheduled(snapshot, *tensors))) == (0, 128 * 128 * 4)


def test_invariant_work_leaves_the_loop():
    def kernel(x: Rows, gamma: Tensor, out: Rows):
        for i in pypto.loop(x.shape[0]):
            out[i:, :] = x[i : i + 1, :] * pypto.exp(gamma)

    x, out = matrices(2)
    assert [type(node) for node in scheduled(kernel, x, torch.randn(1, 128), out).program.body] == [Group, ir.Loop]


def test_an_invariant_weight_is_packed_once():
    def kernel(x: Rows, weight: Tensor, out: Rows):
        for i in pypto.loop(0, x.shape[0], 16):
            out[i:, :] = pypto.softmax(x[i : i + 16, :] @ weight, 0)

    x, out = matrices(2)
    assert len(found(Pack, scheduled(kernel, x, torch.randn(128, 128), out))) == 1


def test_tiles_at_constant_steps_are_proved_independent_and_collapsed():
    def kernel(x: Rows, out: Rows):
        for i in pypto.loop(0, x.shape[0], 16):
            for j in pypto.loop(0, 128, 32):
                out[i:, j:] = x[i : i + 16, j : j + 32] + 1.0

    (nest,) = scheduled(kernel, *matrices(2)).nests.values()
    assert (len(nest.loops), is_inspected(nest)) == (2, False)


def test_offsets_from_data_are_inspected():
    def kernel(x: Rows, table: Tensor, out: Rows):
        for i in pypto.loop(4):
            out[table[i] :, :] = x[i : i + 16, :]

    x, out = matrices(2)
    (nest,) = scheduled(kernel, x, torch.arange(4).int(), out).nests.values()
    assert is_inspected(nest)


def test_a_loop_that_writes_its_own_table_stays_in_order():
    def kernel(table: Tensor):
        for i in pypto.loop(4):
            table[table[i]] = i

    ((hazard,),) = scheduled(kernel, torch.arange(4).int()).why_serial.values()
    assert (hazard.cause, hazard.state.name) == (Ordering.WRITTEN_TABLE, "table")


def test_scratch_that_is_overwritten_before_use_is_private():
    def kernel(x: Rows, out: Rows):
        tile = pypto.tensor([16, 128], DT_FP32)
        for i in pypto.loop(0, x.shape[0], 16):
            if i > 64:
                tile[:] = x[i : i + 16, :]
            else:
                tile[:] = -x[i : i + 16, :]
            out[i:, :] = tile

    assert len(scheduled(kernel, *matrices(2)).nests) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_update_in_place_costs_what_it_writes(dtype):
    def kernel(x: Tensor, growing: Rows, index: Tensor, rows: Tensor):
        local = x + x
        for _ in pypto.loop(8):
            for target in (x, growing, local):
                pypto.scatter_(target, 0, index, rows)
                pypto.scatter_(target, 0, index, rows, reduce="add")
                pypto.scatter_(target, 1, index, rows, reduce="multiply")
                pypto.index_add__ub(target, 0, index[0:2, 0], rows)
        x[:] = x + local

    x, rows = torch.zeros(50_000, 8, dtype=dtype), torch.ones(2, 8, dtype=dtype)
    (loop,) = found(ir.Loop, scheduled(kernel, x, x.clone(), torch.ones(2, 8, dtype=torch.int32), rows))
    assert work_of(loop.body) < len(x)


def test_boxes_are_sorted_along_the_axis_that_tells_them_apart():
    def kernel(new: Tensor, slots: Tensor, cache: Tensor):
        for t in pypto.loop(8):
            cache[0:, slots[t] :, 0:] = new[:, t : t + 1, :]

    (nest,) = scheduled(kernel, torch.ones(2, 8, 4), torch.arange(8), torch.zeros(2, 99, 4)).nests.values()
    (touch,) = (node for node in ir.walk([nest.inspector]) if isinstance(node, Touch))
    assert touch.shape[0].const == 99


def test_a_cache_update_copies_at_most_once():
    def kernel(rows: Tensor, slots: Tensor, cache: Rows, out: Rows):
        for i in pypto.loop(8):
            out[:] = pypto.scatter_update(cache, -2, slots[i : i + 1, :], rows[i : i + 1, :])

    rows, slots, cache = torch.randn(8, 128), torch.arange(8)[:, None], torch.zeros(256, 128)
    assert not found(ir.Copy, scheduled(kernel, rows, slots, cache, cache))
    apart = scheduled(kernel, rows, slots, cache, cache.clone())
    assert len(found(ir.Copy, apart)) == 1
    assert not any(isinstance(node, ir.Copy) for loop in found(ir.Loop, apart) for node in ir.walk(loop.body))


def test_a_gather_through_a_full_size_view_copies_nothing():
    def kernel(cache: Tensor, rows: Tensor, out: Tensor):
        whole = pypto.view(pypto.reshape(cache, [4096, 128], inplace=True), [4096, 128], [0, 0])
        for i in pypto.loop(0, 64, 8):
            out[i:, :] = pypto.index_select(whole, 0, rows[i : i + 8])

    assert scratch(scheduled(kernel, torch.randn(64, 64, 128), torch.arange(64), torch.empty(64, 128))) == 0


def test_column_statistics_read_their_input_once_and_in_order():
    def kernel(x: Tensor, out: Tensor):
        mean = pypto.sum(x, 0, keepdim=True) / 512
        out[:] = (x - mean) * pypto.rsqrt(pypto.sum(x * x, 0, keepdim=True) / 512 - mean * mean)

    groups = found(Group, scheduled(kernel, *matrices(2, 512, 256)))
    readers = [group for group in groups if any(x.buffer.name == "x" for _, x, _ in group.accesses())]
    assert [[axis.limit for axis in group.rows] for group in readers] == [[32], [512]]


def test_a_softmax_down_tall_columns_stores_no_whole_intermediate():
    def kernel(x: Tensor, out: Tensor):
        out[:] = pypto.softmax(x, 0)

    x, out = matrices(2, 512, 256)
    assert scratch(scheduled(kernel, x, out)) < x.nbytes // 8


def test_a_concat_is_stored_piece_by_piece():
    def kernel(x: Tensor, out: Tensor):
        out[:] = pypto.cast(pypto.concat([x[:, 64:] * -1.0, x[:, :64]], -1), pypto.DT_BF16)

    (group,) = found(Group, scheduled(kernel, torch.randn(256, 128), torch.empty(256, 128).bfloat16()))
    assert [stage.target.buffer.name for stage in group.stages] == ["out", "out"]


def test_a_product_takes_its_epilogue_across_a_reshape():
    def kernel(a: Tensor, b: Tensor, out: Tensor):
        out[:] = pypto.relu(pypto.reshape(a @ b, [128, 4, 32]) + b[:4, :32])

    result = scheduled(kernel, *matrices(2, 128, 128), torch.empty(128, 4, 32))
    assert [bool(group.head) for group in found(Group, result)].count(True) == 1
    assert scratch(result) < 128 * 128


def test_pairs_go_down_the_lanes():
    def kernel(x: Tensor, out: Tensor):
        out[:] = torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(1) * x

    (group,) = found(Group, scheduled(kernel, *matrices(2)))
    assert {stage.column.limit for stage in group.stages} == {64}


def test_transposes_around_arithmetic_cancel():
    def kernel(x: Tensor, y: Tensor, out: Tensor):
        out[:] = (x.T * y[0:1, :] + 1.0).T

    (group,) = found(Group, scheduled(kernel, *matrices(3, 128, 128)))
    assert not group.head


def test_arithmetic_ahead_of_a_split_into_groups_is_not_stored():
    def kernel(x: Tensor, z: Tensor, out: Tensor):
        groups = (x * z.sigmoid()).view(256, 2, 64)
        out[:] = (groups / groups.sum(-1, keepdim=True)).view(256, 128)

    assert scratch(scheduled(kernel, *matrices(3))) == 0


def test_what_a_sparse_gather_reads_is_not_stored():
    def kernel(x: Tensor, classes: Tensor, out: Tensor):
        out[:] = pypto.gather(x.log_softmax(-1), 1, classes)

    classes = torch.randint(0, 128, (256, 1))
    assert scratch(scheduled(kernel, *matrices(1), classes, torch.empty(256, 1))) <= 2 * 256 * 4


def test_quantised_weights_on_the_left_are_not_stored():
    def kernel(codes: Tensor, scales: Tensor, x: Tensor, out: Tensor):
        out[:] = (codes.float() * scales) @ x

    codes, columns = torch.ones(512, 512, dtype=torch.int8), matrices(3, 512, 1)
    assert scratch(scheduled(kernel, codes, *columns)) <= 512 * 4


def running_total(start, resets):
    """Gives the total of two products, of which 2 rows in 4 are valid."""

    @pypto.jit
    def kernel(x: Tensor, rows: Tensor, seen: Tensor, out: Tensor):
        total = pypto.full([4, 4], start, DT_FP32)
        for i in pypto.loop(2):
            old = total.clone()
            if resets and rows[1] > i:
                total[:] = pypto.full([4, 4], 9.0, DT_FP32)
            if resets:
                seen[:] = total
            total[:] = old + pypto.view(x, [4, 4], [0, 0], valid_shape=[rows[0], 4]) @ x
        out[:] = total

    kernel(torch.ones(4, 4), torch.tensor([2, 1]), torch.empty(4, 4), out := torch.empty(4, 4))
    return out[:, 0]


def test_adding_a_products_padding_clears_a_negative_zero():
    assert running_total(-0.0, False).signbit().tolist() == [False] * 4


def test_a_product_is_added_to_the_total_as_it_was_read():
    assert running_total(1.0, True).tolist() == [9, 9, 1, 1]
