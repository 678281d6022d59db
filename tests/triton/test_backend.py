"""The GPU backend without a GPU: values from Triton's interpreter, and code from its compiler.

Triton settles which of the two it is when it is imported, so each test runs in a process of its own.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

INTERPRETED = {"PYPTO_BACKEND": "triton", "TRITON_INTERPRET": "1"}


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in INTERPRETED} | variables
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def test_random_programs_agree_with_the_interpreter():
    assert "16 of 16 programs agree" in python("-m", "tests.fuzz.programs", "16", **INTERPRETED)


def test_workloads_and_a_sample_of_the_operations():
    files = [f"tests/ops/test_{name}.py" for name in ("sorting", "scattering", "gathering", "layout", "reduction")]
    files += ["tests/triton/interpreted.py", "tests/backends/test_faults.py", "tests/backends/test_checks.py"]
    files += ["tests/language/test_indexing.py::test_random_keys_agree_with_torch"]
    chosen = "not (long_rows or long_sums or overlaps or dependence)"  # those are too large for Triton's interpreter
    files += ["tests/ops/test_torch_spellings.py::test_a_compiled_sample"]
    chosen += " and not (test_index_add[ and (int8 or bfloat16))"  # slow, and `test_scatter` has those dtypes
    report = python("-m", "pytest", "-q", "-x", "--backends=triton", "-k", chosen, *files, **INTERPRETED)
    assert int(re.search(r"(\d+) passed", report)[1]) > 100


def test_gradients():
    chosen = "(finite_differences and True and not nested) or scatter or masked or views_as_inputs"
    report = python("-m", "pytest", "-q", "-x", "--backends=triton", "-k", chosen, "tests/gradients", **INTERPRETED)
    assert int(re.search(r"(\d+) passed", report)[1]) > 8


def test_compiled_code(tmp_path):
    report = python("-m", "pytest", "-q", "tests/triton/compiled.py", TRITON_CACHE_DIR=str(tmp_path))
    assert int(re.search(r"(\d+) passed", report)[1]) > 10
