"""Arm code, run under qemu."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pypto
from benchmarks.checking import check
from benchmarks.first_call import as_tuple
from benchmarks.hard_workloads import HARD_WORKLOADS
from benchmarks.workloads import WORKLOADS
from pypto import DYNAMIC, Tensor
from pypto.backends.cpu.codegen import kernels
from pypto.backends.cpu.compiler import schedule_for
from pypto.backends.cpu.llvm import machine_code
from pypto.backends.cpu.processor import described
from pypto.ir.aliasing import disjoint
from tests.export import emulation
from tests.fuzz import programs

SLOW = ("matmul", "linear", "ffn", "attention", "conv")  # minutes of emulated arithmetic


@pytest.fixture(autouse=True)
def tools():
    emulation.require_tools()


@pytest.mark.parametrize("workload", WORKLOADS + HARD_WORKLOADS, ids=lambda workload: workload.name)
def test_workloads(workload):
    if any(word in workload.name for word in SLOW) and not os.environ.get("PYPTO_EMULATE_ALL"):
        pytest.skip("too slow under qemu. PYPTO_EMULATE_ALL=1 runs it")
    expected = as_tuple(workload.reference(*(inputs := workload.inputs())))
    outputs = [torch.zeros(x.shape, dtype=x.dtype) for x in expected]
    emulation.call(workload.kernel, *inputs, *outputs, cpu="aarch64-i8mm")
    check(workload.name, outputs, expected, workload.tolerance)


@pypto.jit
def multiply(a: Tensor, b: Tensor, turned: Tensor, out: Tensor, turned_out: Tensor):
    out[:] = pypto.matmul(a, b, out.dtype)
    turned_out[:] = pypto.matmul(a, turned, out.dtype, b_trans=True)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 3, 23])
@pytest.mark.parametrize(
    ("cpu", "dtype", "instruction"),
    [
        ("aarch64", torch.int8, "mla"),
        ("aarch64", torch.float32, "fmla"),
        ("aarch64-dotprod", torch.int8, "sdot"),
        ("aarch64-i8mm", torch.int8, "smmla"),
        ("aarch64-i8mm", torch.bfloat16, "bfdot"),
    ],
)
def test_products(cpu, dtype, instruction, rows, tmp_path):
    torch.manual_seed(rows)
    a, b = (torch.randint(-128, 128, shape).to(dtype) for shape in ([rows, 603], [603, 70]))
    expected = (a.double() @ b.double()).to(torch.int32 if dtype is torch.int8 else torch.float32)
    arguments = a, b, b.T.contiguous(), *(outputs := [torch.zeros_like(expected) for _ in range(2)])
    emulation.call(multiply, *arguments, cpu=cpu)
    torch.testing.assert_close(outputs, [expected] * 2, rtol=0, atol=0)
    if rows > 8:
        code = multiply.export(tmp_path, *arguments, cpu=cpu).object_file
        assert f"\t{instruction}\t" in subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", code], text=True)


@pytest.mark.parametrize("cpu", ["aarch64", "aarch64-i8mm"])
def test_a_product_that_computes_its_operand(cpu):
    @pypto.jit
    def linear(x: Tensor, codes: Tensor, scales: Tensor, out: Tensor):
        weights = (codes.float().reshape(40, 8, 32) * scales).reshape(40, 256)
        out[:] = pypto.matmul(x, weights.bfloat16(), pypto.DT_FP32, b_trans=True)

    codes, scales = torch.randint(-8, 8, [40, 256], dtype=torch.int8), torch.randint(1, 4, [40, 8, 1]).float()
    for rows in (1, 4, 20):
        x, out = torch.randint(-8, 8, [rows, 256]).bfloat16(), torch.empty(rows, 40)
        emulation.call(linear, x, codes, scales, out, cpu=cpu)
        assert torch.equal(out, x.float() @ (codes.view(40, 8, 32) * scales).view(40, 256).T)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("PYPTO_EMULATED_PROGRAMS", "24"))))
def test_random_programs(seed, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    generator = programs.generator_for(seed)
    kernel = programs.kernel_of(generator, seed)
    expected = [x.contiguous().clone() for x in programs.arguments(generator.parameters, seed)]
    found = [x.clone() for x in expected]
    kernel(*expected)
    emulation.call(kernel, *found, cpu=list(emulation.MODELS)[seed % 3])
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_a_sample_of_the_operations():
    files = [f"tests/ops/test_{name}.py" for name in ("unary", "sorting")]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--backends=aarch64", "-k", "aarch64 and float32", *files]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 5


@pytest.mark.parametrize(
    ("cpu", "model"),
    [("aarch64-dotprod", "cortex-a53"), ("aarch64-i8mm", "neoverse-n1"), ("avx2", "Nehalem"), ("avx512", "max")],
)
def test_a_processor_that_lacks_the_instructions_gets_an_error(cpu, model):
    a, outputs = torch.ones(16, 16, dtype=torch.int8), torch.zeros(2, 16, 16, dtype=torch.int32)
    assert emulation.status_of(multiply, (a, a, a, *outputs), {}, cpu, model) == 4
    assert not outputs.any()


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "register"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-v2", {"neon": True}, r"\b[zp]\d+[./]"),
        ("x86_64-unknown-linux-gnu", "znver4", {"64bit": True, "sse2": True, "avx": False}, "[yz]mm|vpmul"),
    ],
)
def test_a_processors_name_implies_no_feature_that_is_absent(triple, cpu, features, register):
    @pypto.jit
    def times(a: Tensor([DYNAMIC, 64]), b: Tensor([DYNAMIC, 64]), out: Tensor([DYNAMIC, 64])):
        for i in pypto.loop(a.shape[0]):
            out[i] = a[i] * b[i]

    times(*torch.ones(3, 2, 64, dtype=torch.int64))
    program, processor = pypto.get_last_function().kernel.program, described(triple, cpu, features)
    text = machine_code.assembly(kernels.generate(schedule_for(processor, program, disjoint(3)), processor))
    assert not re.search(register, text)
