"""Code for other processors: generated for all of them, and run for those that this one can stand in for."""

import functools
import re

import pytest
import torch

import pypto
from benchmarks.first_call import as_tuple
from benchmarks.workloads import WORKLOADS
from pypto.backends.cpu.codegen import kernels
from pypto.backends.cpu.compiler import schedule_for
from pypto.backends.cpu.llvm import machine_code
from pypto.backends.cpu.processor import NAMED, host
from pypto.backends.cpu.runtime import catalogue
from pypto.error import PyptoRtError
from pypto.ir.aliasing import disjoint

INSTRUCTIONS = {
    "x86-64": [r"mulps.*xmm", "pmaddwd"],
    "avx2": [r"vfmadd\d+ps.*ymm", "vpmaddwd"],
    "avx512": [r"vfmadd\d+ps.*zmm", r"vscalefps"],
    "aarch64": [r"fmla\s+v\d+\.4s", r"mla\s+v\d+\.4s"],
    "aarch64-dotprod": ["sdot"],
    "aarch64-i8mm": ["smmla", "bfdot"],
}


@functools.cache
def case(workload):
    inputs = workload.inputs()
    return inputs, as_tuple(workload.reference(*inputs))


def run_afresh(workload):
    inputs, expected = case(workload)
    outputs = [torch.zeros(x.shape, dtype=x.dtype) for x in expected]
    pypto.frontend.jit(workload.kernel.__wrapped__)(*inputs, *outputs)
    return zip(outputs, expected, strict=True)


@functools.cache
def program_of(workload):
    run_afresh(workload)
    return pypto.get_last_function().kernel.program


@pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")
@pytest.mark.parametrize("name", NAMED)
def test_code_is_generated_with_the_targets_vectors(name, monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    modules = []
    for program in map(program_of, WORKLOADS):
        modules.append(
            kernels.generate(schedule_for(NAMED[name], program, disjoint(len(program.parameters))), NAMED[name])
        )
    units = {catalogue.unit_of(routine) for module in modules for routine in module.imports}
    text = "".join(map(machine_code.assembly, modules + [catalogue.generate(unit, NAMED[name]) for unit in units]))
    assert all(re.search(pattern, text) for pattern in INSTRUCTIONS[name])


@pytest.mark.parametrize("name", NAMED)
def test_a_lesser_processor_gets_the_right_results(name, monkeypatch):
    if NAMED[name].is_arm != host().is_arm or not NAMED[name].features <= host().features:
        pytest.skip(f"this processor cannot run {name} code")
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    monkeypatch.setenv("PYPTO_CPU", name)
    for workload in WORKLOADS:
        for ours, theirs in run_afresh(workload):
            error = (ours.double() - theirs.double()).abs().max()
            assert error <= workload.tolerance * theirs.double().abs().max(), workload.name


def test_an_unknown_processor_or_backend_is_an_error(monkeypatch):
    for variable in ("PYPTO_CPU", "PYPTO_BACKEND"):
        monkeypatch.setenv(variable, "abacus")
        with pytest.raises(PyptoRtError, match=f"{variable} is 'abacus'"):
            run_afresh(WORKLOADS[0])
