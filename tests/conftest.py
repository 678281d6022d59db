import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path

import pytest

import pypto.npu
from pypto.passes import pipeline

pipeline.VERIFY_EACH_PASS = True


def pytest_configure(config):
    """The tests start from an empty compile cache and leave the user's alone, even as their modules are imported."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ["PYPTO_CACHE_DIR"] = folder.name
    # A shell's `&` starts a program with Ctrl-C ignored, and the tests that send one would then never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--backends", default="interpreter,cpu", help="what the `backend` fixture runs through")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.getoption("backends").split(","), indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    """Runs the test once on each backend."""
    monkeypatch.setenv("PYPTO_BACKEND", request.param)
    return request.param


@pytest.fixture
def npu() -> None:
    if not pypto.npu.install():
        pytest.skip("a GPU or a real torch_npu is in the way of the npu device")


@pytest.fixture
def run_python(tmp_path: Path) -> Callable[[str], str]:
    """Run a program in a fresh interpreter, in an empty folder that is on its path, and return what it prints."""

    def run(source: str) -> str:
        script = tmp_path / "program.py"
        script.write_text(textwrap.dedent(source))
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            [sys.executable, str(script)], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
