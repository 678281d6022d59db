"""The source of the saved programs beside it. `python models.py NAME...` writes `NAME.pt2` or `NAME.pt` here.

A file is written once, by the release whose format it has, and is never made again. Each holds the outputs that this
release computed. Commit 5417382 wrote the files of version 1, other than `version_1.pt2`, which is older.
"""

import contextlib
import io
import json
import sys
import zipfile
from pathlib import Path

import torch
import torch.distributed as dist

import pypto
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT32, DYNAMIC, CastMode, Tensor
from pypto import distributed as shmem

Rows = Tensor([DYNAMIC, 4], DT_FP32)
n = pypto.frontend.dynamic("n")

UNARY = """
    neg abs floor ceil trunc round sqrt exp exp2 expm1 sigmoid log log2 log10 log1p
    sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfc cbrt relu"""
BINARY = "add sub mul maximum minimum div fmod remainder pow atan2 hypot copysign"
ON_INTEGERS = "floor_div gcd bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"


@pypto.jit
def attend(x: Rows, count: Tensor([1], DT_INT32), weights: Rows) -> Tensor([1, 4], DT_FP32):
    for row in pypto.loop(0, x.shape[0], 2):
        weights[row:, :] = pypto.softmax(x[row : row + 2], -1)
    total = pypto.zeros(1, 4)
    for row in pypto.loop(x.shape[0]):
        if row < count[0]:
            total = total + pypto.matmul(weights[row : row + 1], x[0:4], DT_FP32)
    return total


@pypto.jit
def opcodes(x: Rows, ids: Tensor) -> Tensor:
    a, b, i, j = x[0:1], x[1:2] * 3, ids[0:1] * 6 + 6, ids[1:2] + 1
    rows = [getattr(pypto, name)(a) for name in UNARY.split()]
    rows += [getattr(pypto, name)(a, b) for name in BINARY.split()]
    rows += [pypto.where(getattr(pypto, name)(a, 0.25), a, b) for name in ("eq", "ne", "lt", "le", "gt", "ge")]
    rows += [pypto.acosh(a + 1), torch.nn.functional.hardtanh(b)]
    whole = [getattr(pypto, name)(i, j) for name in ON_INTEGERS.split()] + [pypto.bitwise_not(i)]
    modes = CastMode.CAST_RINT, CastMode.CAST_ROUND, CastMode.CAST_FLOOR, CastMode.CAST_CEIL, CastMode.CAST_TRUNC
    whole += [pypto.cast(a * 20 - 5.5, DT_INT32, mode) for mode in modes]
    halves = [pypto.cast(b / 7, DT_FP16, CastMode.CAST_ODD), pypto.cast(b / 7, DT_BF16)]
    return pypto.concat([*rows, *[pypto.cast(each, DT_FP32) for each in [*whole, *halves]]], 0)


@pypto.jit
def along_rows(x: Rows, ids: Tensor) -> Tensor:
    tile = x[0:2]
    best, _ = pypto.topk(tile, 2)
    pieces = [best, pypto.cumsum(tile, 1), pypto.cumprod(tile, 1), pypto.gather(tile, 1, ids), tile.detach()]
    pieces += [reduce(tile, 1, True) for reduce in (pypto.sum, pypto.prod, pypto.amax, pypto.amin)]
    pieces += [pypto.scatter(tile, 1, ids, 3.0, reduce=how) for how in (None, "add", "multiply")]
    return pypto.concat([*pieces, pypto.triu(tile)], 1)


@pypto.jit(verify_options={"enable_pass_verify": True})
def state(x: Rows, count: Tensor([1], DT_INT32), out: Rows):
    local = Tensor(x.shape, DT_FP32)
    local[0:, 0:] = x[0:2] * 2
    out[:] = local
    total, k = pypto.zeros(1, 4), count[0]
    for row in pypto.loop(x.shape[0]):
        at = (row * k) % x.shape[0]
        total = total + x[at : at + 1]
        if row == k:
            break
    out[(2 if k > 1 else 3) :, :] = total
    pypto.debug_print("after", k, "rows:", total)
    pypto.pass_verify_print(total, cond=k < 0)
    pypto.pass_verify_save(total, "total", cond=k < 0)


@pypto.jit
def exchange(x: Rows) -> Tensor([2, 4], DT_FP32):
    shared = shmem.create_shmem_tensor("0", 1, DT_FP32, [2, 4])
    shmem.shmem_put(x[0:2], [0, 0], shared, 0)
    shmem.shmem_put(x[2:4], [0, 0], shared, 0, put_op=pypto.AtomicType.ADD)
    shmem.shmem_signal(shared, 0, 1, target_pe=0)
    shmem.shmem_wait_until(shared, 0, 1)
    shmem.shmem_clear_signal(shared)
    shmem.shmem_barrier_all(shared)
    return shmem.shmem_get(shared, shmem.my_symbolic_pe("0"))


@pypto.jit
def picked(x: Tensor([n, 4], DT_FP32), y: Tensor([n, 4], DT_FP32), ids: Tensor) -> Tensor([n, 4], DT_FP32):
    for row in pypto.loop(0, n, 2):
        result[row:, :] = x[row : row + 2] + y[ids[0, 0:2]]  # noqa: F821
    return result  # noqa: F821


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


@pypto.differentiable
@pypto.jit
def stopped(x: Rows) -> Tensor:
    with torch.no_grad():
        y = x[0:2] * 2
    return Exp.apply(x[0:2]) + y


def attention(x, count, ids=None):
    weights = torch.empty_like(x)
    return weights, attend(x, count, weights)


@pypto.jit
def centred(x: Rows, y: Rows) -> Tensor:
    return (x + y - x.mean(0)).reshape(-1)[1:]


def every_node(x, count, ids):
    state(x, count, out := torch.empty_like(x))
    return opcodes(x, ids), along_rows(x, ids), out, exchange(x), *attention(x, count)


MODELS = {
    "version_1_every_node": every_node,
    "version_1_decomposed": attention,
    "version_1_traced": attention,
    "version_2_checks": lambda x, count, ids: [picked(x, x * 2, ids)],
    "version_3_stops": lambda x, count, ids: [stopped(x)],
    "version_3_whole_axes": lambda x, count, ids: [centred(x, x * 2)],
}


def arguments(rows):
    ids = torch.tensor([[1, 0, 3, 2], [2, 3, 1, 0]], dtype=torch.int32)
    return (torch.arange(4.0 * rows).view(rows, 4) + 1) / 16 % 1, torch.tensor([3], dtype=torch.int32), ids


def outcome(model):
    """What the model returns and prints, for another number of rows than it was saved with."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return {"outputs": [each.tolist() for each in model(*arguments(7))], "printed": printed.getvalue()}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, count, ids):
        return self.function(x, count, ids)


def write(name):
    """Source lines are left out, since they have the paths of the machine."""
    model, path = Model(MODELS[name]), Path(__file__).with_name(name)
    extra = {"outcome.json": json.dumps(outcome(model))}
    if name.endswith("traced"):
        torch.jit.save(torch.jit.trace(model, arguments(5)), whole := io.BytesIO(), extra)
        with zipfile.ZipFile(whole) as source, zipfile.ZipFile(f"{path}.pt", "w") as target:
            for member in (each for each in source.namelist() if not each.endswith(".debug_pkl")):
                target.writestr(member, source.read(member))
        return
    program = torch.export.export(model, arguments(5), dynamic_shapes=[{0: torch.export.Dim("rows")}, None, None])
    program = program.run_decompositions() if name.endswith("decomposed") else program
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, f"{path}.pt2", extra_files=extra)


if __name__ == "__main__":
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    for each in sys.argv[1:]:
        write(each)
    dist.destroy_process_group()
