"""Compiles generated kernels for sm_90 with no GPU: `python -m tests.triton.ahead_of_time NAME...`.

A name is a workload, a style, an example or the seed of a random program. Each gets a line with the tensor-core
instructions found in its PTX. Triton's interpreter must be off, so this is a process of its own.
"""

import importlib
import random
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import pypto
from benchmarks.first_call import as_tuple
from benchmarks.styles import STYLES
from benchmarks.workloads import WORKLOADS
from pypto.backends.triton import compiler, device
from pypto.ir.aliasing import disjoint
from pypto.ir.nodes import Buffer
from tests.fuzz import programs
from tests.fuzz.generator import Generator

SHARED_MEMORY = 227 << 10  # of a block on sm_90


def program_of(name):
    workloads = {each.name: each for each in WORKLOADS + STYLES}
    if name in workloads:
        inputs = workloads[name].inputs()
        outputs = [torch.zeros(x.shape, dtype=x.dtype) for x in as_tuple(workloads[name].reference(*inputs))]
        workloads[name].kernel(*inputs, *outputs)
    elif name.isdigit():
        generator = Generator(random.Random(int(name)))
        programs.vary_launches(int(name))
        programs.kernel_of(generator, name)(*programs.arguments(generator.parameters, 0))
    else:
        example = importlib.import_module(f"examples.{name}")
        example.run(*example.make_inputs(small=True))
    return pypto.get_last_function().kernel.program


def instructions(program):
    plan = compiler.plan_for(program, disjoint(len(program.parameters)))
    functions, found = compiler.load(plan), set()
    for kernel in plan.kernels:
        function = functions[kernel.name]
        # A launch sees that torch's addresses are aligned, and Triton specialises on that.
        addresses = [number for number, key in enumerate(kernel.parameters) if isinstance(key, Buffer | None)]
        aligned = {(number,): [["tt.divisibility", 16]] for number in addresses}
        source = triton.compiler.ASTSource(function, dict.fromkeys(function.arg_names, "i64"), attrs=aligned)
        binary = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": kernel.warps, **device.OPTIONS})
        assert binary.metadata.shared <= SHARED_MEMORY, f"{kernel.name} needs {binary.metadata.shared} bytes"
        found |= set(re.findall(r"\bw?g?mma\.(?:mma_async\.)?sync\S*", binary.asm["ptx"]))
    return found


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, *sorted(instructions(program_of(name))), flush=True)
