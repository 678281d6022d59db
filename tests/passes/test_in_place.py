import pytest
import torch

import pypto
from pypto import Tensor
from pypto.ir import aliasing
from pypto.ir import nodes as ir
from pypto.passes import pipeline


def into_the_argument(x, index, row, out):
    x[:] = pypto.scatter(x, 0, index, row, reduce="add")


def from_its_own_rows(x, index, row, out):
    x[:] = pypto.scatter(x, 0, index, x[1:2] + row)


def with_the_old_value_read_later(x, index, row, out):
    old = x[0:1]
    x[:] = pypto.scatter(x, 0, index, row)
    out[0:1] = old


def with_a_write_between(x, index, row, out):
    new = pypto.scatter(x, 0, index, row)
    x[2:3] = row
    out[0:1] = x[2:3] + x[3:4]
    x[:] = new


def with_another_reader(x, index, row, out):
    new = pypto.scatter(x, 0, index, row)
    out[0:1] = new[1:2]
    x[:] = new


def into_another_tensor(x, index, row, out):
    out[:] = pypto.scatter(x, 0, index, row)


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize(
    ("step", "copies"),
    [
        *((into_the_argument, False), (from_its_own_rows, False), (with_the_old_value_read_later, False)),
        *((with_a_write_between, True), (with_another_reader, True), (into_another_tensor, True)),
    ],
)
def test_a_scatter_that_is_moved_back_copies_nothing(step, copies, is_local, monkeypatch):
    @pypto.jit
    def kernel(x: Tensor, index: Tensor, rows: Tensor, out: Tensor):
        target = x + 1.0 if is_local else x
        for i in pypto.loop(4):
            step(target, index[i : i + 1], rows[i : i + 1], out)
        x[:] = target

    def results(backend):
        monkeypatch.setenv("PYPTO_BACKEND", backend)
        torch.manual_seed(0)
        x, out = torch.randn(5, 3), torch.zeros(5, 3)
        kernel(x, torch.randint(-1, 6, (4, 3)), torch.randn(4, 3), out)
        return x.tolist(), out.tolist()

    assert results("cpu") == results("interpreter")
    program = pipeline.optimise(pypto.get_last_function().kernel.program, aliasing.disjoint(4))
    (loop,) = (node for node in program.body if isinstance(node, ir.Loop))
    assert any(node.value.shape == (5, 3) for node in loop.body if isinstance(node, ir.Move | ir.Store)) == copies
