"""Times exported kernels beside the JIT: `python -m benchmarks.exported`. It needs a C compiler, as `cc`."""

import ctypes
import functools
import statistics
import subprocess
import tempfile

import torch

from benchmarks import timing
from benchmarks.checking import checked_call
from benchmarks.hard_workloads import HARD_WORKLOADS
from benchmarks.tables import ms, table
from benchmarks.workloads import WORKLOADS


def as_library(exported):
    path = exported.object_file.with_suffix(".so")
    subprocess.run(["cc", "-shared", exported.object_file, "-o", path, "-lm", "-lpthread"], check=True)
    return ctypes.CDLL(path)


def bound(kernel, tensors, folder):
    """The exported function, with its arguments. The header says which axes are dynamic."""
    exported = kernel.export(folder, *tensors)
    rows = [line for line in exported.header.read_text().splitlines() if line.startswith(" *   ")]
    shapes = [row[row.index("[") + 1 : row.index("]")].split(", ") for row in rows]
    axes = (pair for x, shape in zip(tensors, shapes, strict=True) for pair in zip(x.shape, shape, strict=True))
    values = [*(x.data_ptr() for x in tensors), *(size for size, text in axes if not text.isdigit())]
    return functools.partial(as_library(exported)[exported.symbol], *map(ctypes.c_int64, values))


def row(workload, ratios):
    inputs = workload.inputs()
    jit, expected = checked_call(workload, inputs)
    with tempfile.TemporaryDirectory() as folder:
        exported = bound(workload.kernel, [*inputs, *(found := [torch.zeros_like(x) for x in expected])], folder)
    if exported() or not all(map(torch.equal, found, expected)):
        raise SystemExit(f"{workload.name}: the exported kernel gives other bits")
    times = timing.race({"jit": jit, "exported": exported}, 7, settle=0.05)  # each pool spins for a while
    ratios.append(times["exported"] / times["jit"])
    return workload.name, ms(times["jit"]), ms(times["exported"]), f"**{ratios[-1]:.2f}**"


def main():
    ratios, header = [], ["Workload", "JIT", "Exported", "Exported over JIT"]
    table("Time per call, in ms", header, (row(each, ratios) for each in WORKLOADS + HARD_WORKLOADS))
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}; at most {max(ratios):.2f}.")


if __name__ == "__main__":
    main()
