"""What an editor sees: the stubs under mypy and pyright, docstrings and completion."""

import importlib.metadata
import inspect
import json
import os
import re
import subprocess
import sys

import pytest

import pypto
from tests.pages import blocks_of
from tools import write_stubs

# A checker must report the lines that are marked, and no others.
TYPED = """
from typing import assert_type

import pypto
import torch
import torch.nn.functional as F
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor

layer = torch.nn.Linear(4, 4)


@pypto.frontend.jit
def centre(x: Tensor[[DYNAMIC, STATIC], DT_FP32], w: Tensor, scale: float = 1.0) -> Tensor:
    x[0:64].meen()  # wrong
    pypto.exq(x)  # wrong
    pypto.amax(x, -1, keep=True)  # wrong
    pypto.debug_print((x[0:64].exp().mean(-1, keepdim=True) @ w.T).valid_shape)
    return pypto.matmul(F.silu(x), layer.weight, torch.float32) * pypto.mean(x).valid_shape[0]


@pypto.differentiable
@pypto.jit(runtime_options={"run_mode": pypto.RunMode.SIM})
def activate(x: Tensor) -> torch.Tensor:
    return F.silu(x.to(DT_FP32))


class Model(torch.nn.Module):
    @pypto.jit
    def fill(self, out: Tensor) -> None:
        out[:] = pypto.full(out.shape, 1.0, out.dtype)


x = torch.ones(4, 4)
assert_type(centre(x, x, scale=2.0), torch.Tensor)
assert_type(activate(x), torch.Tensor)
assert_type(Model().fill(x), None)
assert_type(pypto.__version__, str)
centre.explain(x, x)
centre.explane(x, x)  # wrong
"""


def mypy(folder):
    run = subprocess.run([sys.executable, "-m", "mypy", "--check-untyped-defs", "."], cwd=folder, capture_output=True)
    return re.findall(r"^(\w+)\.py:(\d+): error: (.*)", run.stdout.decode(), re.MULTILINE)


def pyright(folder):
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable, "."]
    offline = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it asks for the number of its latest release
    found = json.loads(subprocess.run(command, cwd=folder, capture_output=True, env=offline).stdout)
    return [
        (os.path.basename(each["file"])[:-3], each["range"]["start"]["line"] + 1, each["message"])
        for each in found["generalDiagnostics"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_checker_accepts_the_manuals_kernels_and_finds_mistakes(checker, tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    for name, page in {"readme": "../README.md", "tutorial": "tutorial.md"}.items():
        (tmp_path / f"{name}.py").write_text("\n".join(blocks_of(page)), encoding="utf-8")
    wrong = {("typed", at) for at, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}
    found = checker(tmp_path)
    assert {(file, int(line)) for file, line, _ in found} == wrong, found


def test_the_stubs_are_current():
    for path, text in write_stubs.stubs().items():
        assert path.read_text(encoding="utf-8") == text, "run tools/write_stubs.py"


def test_every_method_has_a_docstring():
    members = {name: each for name, each in vars(pypto.Tensor).items() if not name.startswith("_")}
    methods = {name for name, each in members.items() if inspect.isroutine(each) or isinstance(each, property)}
    assert len(methods) > 400
    assert {name for name in methods if not getattr(pypto.Tensor, name).__doc__} == set()


@pytest.mark.parametrize("name", ["mean", "stack", "layer_norm", "silu", "quantile"])
def test_help_and_completion_know_the_spellings(name):
    assert name in dir(pypto) and getattr(pypto, name).__doc__


def test_completion_offers_the_methods_that_a_kernel_may_call():
    offered = dir(pypto.Tensor([2], pypto.DT_FP32))
    assert {"mean", "valid_shape", "quantile"} <= set(offered) and "backward" not in offered


def test_the_version_is_the_distributions():
    assert pypto.__version__ == importlib.metadata.version("openpto")
