"""What the Triton backend makes of each workload on an H100, found with no GPU.

    python -m benchmarks.gpu_stats [--module hard_workloads] [--arch 90] [NAME...]

The backend's own host code runs, and loads its kernels on the simulated GPU, but launches none. So nothing here
says that the results are right.
Barriers (`tl.debug_barrier`) and global stores (`tl.store`) are counted in the source of the kernels that are launched.
Registers, spills, shared memory and the grid are the largest over those kernels. A host loop or branch that depends on
data sees zeros. To read the source, print `kernel.explain(*args, show="triton")`.
"""

import argparse
import importlib
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from triton.backends.nvidia.compiler import get_ptxas

import pypto
from benchmarks import gpu_workloads
from benchmarks.hard_workloads import HARD_WORKLOADS
from benchmarks.styles import STYLES
from benchmarks.varied_workloads import VARIED_WORKLOADS
from benchmarks.workloads import WORKLOADS
from pypto.backends.triton import compiler
from pypto.backends.triton.compiler import Invocation
from pypto.ir.aliasing import disjoint
from tools.simulated_gpu import driver

PROCESSORS = 132
LISTS = {
    "workloads": WORKLOADS,
    "hard_workloads": HARD_WORKLOADS,
    "varied_workloads": VARIED_WORKLOADS,
    "styles": STYLES,
}
ROW = "{:<22}" + "{:>9}{:>7}{:>14}{:>9}{:>7}{:>13}{:>10}{:>8}{:>9}{:>10}{:>14}{:>13}"
TITLES = "launches", "grid", "scratch B", "barriers", "stores", "tensor cores", "registers", "spill B", "shared B"


def dry_run(kernel, tensors):
    """One call's launches, each as its source, grid and binary, and the bytes that the call allocates."""
    kernel.explain(*tensors, show="triton")  # traces, and runs nothing
    program = pypto.get_last_function().kernel.program
    launches, allocated = [], []

    class Unlaunched(Invocation):
        def _allocate(self, key, size):
            allocated.append(size)
            return super()._allocate(key, size).zero_()

        def _start(self, kernel, programs, arguments):
            launches.append((kernel.source, programs, self._functions[kernel]))

    executable = compiler.TritonExecutable(program, disjoint(len(tensors)), torch.device("cpu"))
    executable.processors = PROCESSORS
    sizes = [tensors[number].shape[axis] for number, axis, _ in program.dynamic_axes]
    with mock.patch.object(compiler, "Invocation", Unlaunched):
        executable(*(tensor.data_ptr() for tensor in tensors), *sizes)
    return launches, sum(allocated)


def registers_and_spills(ptx, arch):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [get_ptxas(arch).path, "-v", "--fmad=false", f"--gpu-name={target}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"Used (\d+) registers", log)[1]), sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def widest_load(ptx):
    """The most bytes that one instruction of a thread reads from global memory."""
    loads = re.findall(r"\bld\.global[\w.:]*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx)
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\],\s*(\w+)[,;]", ptx)
    return max([0, *(int(count or 1) * int(bits) // 8 for count, bits in loads), *(int(size, 0) for size in copies)])


def workloads_of(name):
    """The benchmark's own lists go by their short names. Any other module needs a list called WORKLOADS."""
    if name == "gpu_workloads":
        return gpu_workloads.gpu_workloads(1024)
    return LISTS.get(name) or importlib.import_module(name).WORKLOADS


def statistics(workload, arch):
    inputs = workload.inputs()
    expected = workload.reference(*inputs)
    outputs = [torch.empty(x.shape, dtype=x.dtype) for x in (expected if isinstance(expected, tuple) else [expected])]
    workload.kernel.forget()  # two workloads may share a kernel, and each must be the last one traced
    began = time.perf_counter()
    launches, scratch = dry_run(workload.kernel, [*inputs, *outputs])
    seconds = time.perf_counter() - began
    source = "".join({text for text, _, _ in launches})
    listings = {binary.asm["ptx"] for _, _, binary in launches}
    registers, spills = zip(*(registers_and_spills(ptx, arch) for ptx in listings), strict=True)
    cores = {name for ptx in listings for name in re.findall(r"\b(wgmma|mma|tcgen05)\.(?:mma|sync)", ptx)}
    return (
        len(launches),
        max(grid for _, grid, _ in launches),
        f"{scratch:,}",
        source.count("tl.debug_barrier("),
        source.count("tl.store("),
        "+".join(sorted(cores)) or "no",
        max(registers),
        max(spills),
        max(binary.metadata.shared for _, _, binary in launches),
        f"{seconds:.1f}",
        max(map(widest_load, listings)),
        "yes" if any("cp.async" in ptx for ptx in listings) else "no",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="workloads; all by default")
    parser.add_argument("--module", default="workloads", help="the module that lists them in WORKLOADS")
    parser.add_argument("--arch", type=int, default=90, help="the compute capability")
    arguments = parser.parse_args()
    driver.install(arguments.arch)
    print(ROW.format("workload", *TITLES, "compile s", "widest load B", "async copies"))
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:  # so that every compilation is cold
        for workload in workloads_of(arguments.module):
            if workload.name in arguments.names or not arguments.names:
                print(ROW.format(workload.name, *statistics(workload, arguments.arch)), flush=True)


if __name__ == "__main__":
    main()
