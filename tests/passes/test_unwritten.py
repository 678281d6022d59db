"""What a kernel leaves unwritten of a result is zero, and a result that is written whole costs nothing more."""

import random

import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto.ir import nodes as ir
from pypto.runtime.results import ResultTypes
from tests.language.support import FP32, Rows, ints, ramp, same

n = pypto.frontend.dynamic("n")


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    allocate = ResultTypes.allocate

    def allocate_dirty(*arguments):
        return [x.view(torch.uint8).fill_(0x55).view(x.dtype) for x in allocate(*arguments)]

    monkeypatch.setattr(ResultTypes, "allocate", allocate_dirty)


def zeroing():
    """How the latest kernel zeroes its first result."""
    first = pypto.get_last_function().kernel.program.body[0]
    if not any(isinstance(x, ir.Loop) and x.var.name == "zeroed" for x in ir.walk([first])):
        return "never"
    return "by size" if isinstance(first, ir.If) else "always"


def tiles(x, out):
    for row in pypto.loop(0, x.shape[0], 4):
        out[row:, :] = x[row : row + 4]


def blocks(x, out):
    for row in pypto.loop((x.shape[0] + 3) // 4):
        for column in pypto.loop(0, 6, 4):
            pypto.assemble(pypto.view(x, [4, 4], [row * 4, column]), [row * 4, column], out)


def unrolled(x, out):
    for row, count in pypto.loop_unroll(x.shape[0], unroll_list=[8, 4, 1]):
        out[row:, :] = x[row : row + count]


def halves(x, out):
    for row in pypto.loop(x.shape[0]):
        out[row:, 3:] = x[row : row + 1, 3:]
        out[row:, 0:] = x[row : row + 1, :3]


def both_arms(x, out):
    for row in pypto.loop(x.shape[0]):
        if row % 2 == 0:
            out[row] = x[row]
        else:
            out[row] = x[row] * 1.0


def at_the_last_step(x, out):
    for row in pypto.loop(0, x.shape[0], 4):
        total = pypto.zeros(4, 6)
        for step in pypto.loop(2):
            total[:] = total + x[row : row + 4] * 0.5
            if pypto.is_loop_end(step):
                out[row:, :] = total


def updated(x, out):
    for row in pypto.loop(0, x.shape[0], 4):
        out[row:, :] = x[row : row + 4] * 0.5
        out[row:, :] = out[row : row + 4] * 2.0


def flattened(x, out):
    source, target = (pypto.reshape(each, [x.shape[0] * 6], inplace=True) for each in (x, out))
    for start in pypto.loop(0, x.shape[0] * 6, 16):
        target[start:] = source[start : start + 16]


def copied(x, out):
    out[:] = x


def no_tail(x, out):
    for tile in pypto.loop(x.shape[0] // 4):
        out[tile * 4 :, :] = x[tile * 4 : tile * 4 + 4]


def one_tile(x, out):
    out[0:, :] = x[0:8]


def with_gaps(x, out):
    for row in pypto.loop(0, x.shape[0], 4):
        out[row:, :] = x[row : row + 3]


def one_arm(x, out):
    for row in pypto.loop(x.shape[0]):
        if row % 2 == 0:
            out[row] = x[row]


def stopped(x, out):
    for row in pypto.loop(x.shape[0]):
        out[row] = x[row]
        if row == 2:
            break


def accumulated(x, out):
    for row in pypto.loop(0, x.shape[0], 4):
        out[row:, :] = out[row : row + 4] + x[row : row + 4]


def read_ahead(x, out):
    for row in pypto.loop(x.shape[0]):
        out[row] = x[row]
        out[row] = out[row] + pypto.view(out, [1, 6], [row + 1, 0], valid_shape=[1, 6])[0]


def scattered(x, out):
    pypto.index_add_(out, 0, pypto.arange(0, 2), x[0:2])


WRITERS = {
    "never": [tiles, blocks, unrolled, halves, both_arms, at_the_last_step, updated, flattened, copied],
    "by size": [no_tail, one_tile],
    "always": [with_gaps, one_arm, stopped, accumulated, read_ahead, scattered],
}


@pytest.mark.parametrize(("write", "cost"), [(x, cost) for cost, some in WRITERS.items() for x in some])
def test_a_result_is_what_a_zeroed_output_would_be(write, cost, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")

    @pypto.jit
    def into(x: Rows, out: Rows):
        write(x, out)

    @pypto.jit
    def returning(x: Tensor([n, 6], FP32)) -> Tensor([n, 6], FP32):
        out = Tensor([n, 6], FP32)
        write(x, out)
        return out

    for rows in (13, 8, 3, 0):
        into(x := ramp(rows, 6), expected := torch.zeros(rows, 6))
        same(returning(x), expected)
    assert zeroing() == cost


def test_random_stores_and_reads(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    costs = set()
    for seed in range(40):
        draw = random.Random(seed).choice
        steps = [
            (draw([0, 0, 0, 1, -1]), draw([2, 3]), draw([2, 3, 3]), draw([0, 0, 0, 1]), column, draw([0] * 5 + [1]))
            for column in draw([[0, 2], [2, 0], [0, 1, 2], [0]])
        ]

        def write(x, out, steps=steps):
            for start, step, height, short, column, adds in steps:
                for row in pypto.loop(start, x.shape[0] - short, step):
                    tile = pypto.view(x, [height, 2], [row, column])
                    tile = tile + pypto.view(out, [height, 2], [row, column]) if adds else tile
                    pypto.assemble(tile, [row, column], out)

        @pypto.jit
        def kernel(x: Rows, expected: Rows) -> Tensor:
            write(x, expected)
            write(x, out := Tensor(x.shape, FP32))
            return out

        for rows in range(1, 8):
            same(kernel(ramp(rows, 4), expected := torch.zeros(rows, 4)), expected)
        costs.add(zeroing())
    assert costs >= {"never", "always"}


def test_each_way_to_return_has_zeros(backend):
    @pypto.jit
    def kernel(x: Tensor, count: Tensor) -> (Tensor([5000], FP32), Tensor, Tensor, Tensor([4], FP32), Tensor):
        named = Tensor([5000], FP32)
        named[0:] = x
        static, dynamic = Tensor([6], FP32), Tensor([count.shape[0] + 5], FP32)
        static[count[0] :], dynamic[2:] = x, x
        for i in pypto.loop(2):
            fresh = Tensor([8], FP32)
            fresh[4 * i :] = x
        return named, static, dynamic, pypto.view(x, [4], [0], valid_shape=[count[0]]), fresh

    for _ in range(2):
        named, *others = kernel(ramp(4), ints(1))
        assert named.tolist() == [1, 2, 3, 4] + [0] * 4996
        assert [x.tolist() for x in others] == [
            [0, 1, 2, 3, 4, 0],
            [0, 0, 1, 2, 3, 4],
            [1, 0, 0, 0],
            [0] * 4 + [1, 2, 3, 4],
        ]


def test_four_bit_results_have_zeros_and_whole_bytes(backend):
    @pypto.jit
    def kernel(x: Tensor([1, 2], pypto.DT_INT4), columns) -> Tensor:
        out = Tensor([2, columns], pypto.DT_INT4)
        out[0:, 0:] = x
        return out

    x = torch.tensor([[0x21]], dtype=torch.uint8)
    assert kernel(x, 4).tolist() == [[0x21, 0], [0, 0]]
    with pytest.raises(ValueError, match="even length, and have 3"):
        kernel(x, 3)


def test_under_torch_compile_and_with_gradients():
    @pypto.differentiable
    @pypto.jit
    def squares(x: Tensor([DYNAMIC, 6], FP32)) -> Tensor:
        out = Tensor(x.shape, FP32)
        for row in pypto.loop(0, x.shape[0], 4):
            out[row:, :] = out[row : row + 2] + x[row : row + 2] * x[row : row + 2]
        return out

    kept = (torch.arange(7) % 4 < 2)[:, None]
    for function in (squares, torch.compile(lambda x: squares(x), backend="aot_eager", fullgraph=True)):
        (result := function(x := ramp(7, 6).requires_grad_())).sum().backward()
        same(result.detach(), (x * x * kept).detach())
        same(x.grad, (2 * x * kept).detach())


def test_scratch_that_an_earlier_call_left_does_not_show(backend):
    @pypto.jit
    def dirty(x: Rows, out: Rows):
        static, dynamic = pypto.full([4096, 6], 7.0, FP32), Tensor(x.shape, FP32)
        tiles(x, dynamic)
        static[x.shape[0] - 1 :, :] = dynamic[0:4]
        tiles(static, out)

    @pypto.jit
    def partial(x: Rows) -> (Tensor, Tensor):
        static, dynamic = Tensor([8, 6], FP32), Tensor([x.shape[0] + 5, 6], FP32)
        tiles(x, static)
        tiles(x, dynamic)
        return static + 1.0, pypto.view(dynamic, [8, 6], [0, 0]) + 1.0

    for _ in range(2):
        dirty(ramp(4096, 6), ramp(4096, 6))
        for result in partial(x := ramp(3, 6)):
            same(result, torch.cat([x, torch.zeros(5, 6)]) + 1)
