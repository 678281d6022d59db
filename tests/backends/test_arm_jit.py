"""The JIT on an Arm processor, at sizes that qemu can run. `make test-arm` runs these there."""

import os
import platform
from unittest import mock

import pytest

from benchmarks.checking import checked_call
from benchmarks.gpu_workloads import gpu_workloads
from pypto.backends.cpu.processor import host
from tests.fuzz import programs
from tests.test_examples import assert_within, load
from tests.triton.inputs import small_inputs

pytestmark = pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="needs an Arm processor")


def test_the_processor_is_recognised():
    assert host().is_arm and "neon" in host().features


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_agrees_with_the_interpreter(seed):
    with mock.patch.dict(os.environ):
        programs.check(seed, "cpu")


@pytest.mark.parametrize("workload", gpu_workloads(64), ids=lambda workload: workload.name)
def test_a_workload(workload):
    checked_call(workload, small_inputs(1)[workload.name]())


@pytest.mark.parametrize("name", ["calling_styles", "moe", "paged_attention"])
def test_an_example(name):
    example = load(name)
    expected = example.reference(*(inputs := example.make_inputs(small=True)))
    assert_within(example.TOLERANCE, example.run(*inputs), expected)
