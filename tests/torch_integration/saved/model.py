"""The source of the saved programs: `python model.py FILE`. Add a file for each new format version, and keep the old.

`numbered.pt2` is from before there was a format, when a graph held only a kernel's number.
"""

import sys

import torch

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC, Tensor

Rows = Tensor([DYNAMIC, 4], DT_FP32)


@pypto.frontend.jit
def attend(x: Rows, count: Tensor([1], DT_INT32), weights: Rows) -> Tensor([1, 4], DT_FP32):
    for row in pypto.loop(0, x.shape[0], 2):
        weights[row:, :] = pypto.softmax(x[row : row + 2], -1)
    total = pypto.zeros(1, 4)
    for row in pypto.loop(x.shape[0]):
        if row < count[0]:
            total = total + pypto.matmul(weights[row : row + 1], x[0:4], DT_FP32)
    return total


class Model(torch.nn.Module):
    def forward(self, x, count):
        weights = torch.empty_like(x)
        return weights, attend(x, count, weights)


if __name__ == "__main__":
    example = torch.ones(5, 4), torch.ones(1, dtype=torch.int32)
    program = torch.export.export(Model(), example, dynamic_shapes=[{0: torch.export.Dim("rows")}, None])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which has the paths of the machine
    torch.export.save(program, sys.argv[1])
