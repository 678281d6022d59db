import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings, strategies

from pypto.backends.cpu.processor import NAMED, host
from tests.fuzz import mutations, programs
from tests.fuzz.faults import FAULTS


@pytest.mark.parametrize(("processor", "count", "first"), [("", 80, 0), ("avx2", 20, 1000), ("x86-64", 12, 2000)])
def test_compiled_code_agrees_with_the_interpreter(processor, count, first):
    if processor and not NAMED[processor].features <= host().features:
        pytest.skip(f"this processor cannot run {processor} code")
    command = [sys.executable, "-m", "tests.fuzz.programs", str(count), str(first)]
    environment = os.environ | {"PYPTO_CPU": processor}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert f"{count} of {count} programs agree" in result.stdout, result.stdout[-6000:] + result.stderr[-3000:]


def test_each_deliberate_fault_still_has_its_place():
    for (file, _), changes in FAULTS.items():
        for change in changes:
            right, wrong = mutations.Fault(file, *change).sources()
            assert compile(wrong, file, "exec") != compile(right, file, "exec")


@settings(max_examples=15, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(choices=strategies.randoms(use_true_random=False), seed=strategies.integers(0, 99))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_programs_that_hypothesis_can_shrink(choices, seed):
    with mock.patch.dict(os.environ):
        programs.check(seed, "cpu", choices)
