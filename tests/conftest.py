import compileall
import gc
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path

import pytest

# Read as torch loads. An idle thread that spins takes a core from the other worker, or from another rank.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Nearly all that imports and the compiler allocate stays alive, so frequent collections find nothing.
gc.set_threshold(50_000, 10, 10)

import pypto.npu  # noqa: E402
from pypto.passes import pipeline  # noqa: E402
from tests.export import emulation  # noqa: E402

pipeline.VERIFY_EACH_PASS = True


def pytest_configure(config):
    """The tests start from an empty compile cache and leave the user's alone, even as their modules are imported."""
    if not hasattr(config, "workerinput"):  # the workers of xdist inherit it, and share what they compile
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["PYPTO_CACHE_DIR"] = folder.name
        os.environ["TRITON_CACHE_DIR"] = os.path.join(folder.name, "triton")
        compileall.compile_dir(Path(pypto.__file__).parent, quiet=2)  # for subprocesses that may write no bytecode
    if arch := os.environ.get("SIMULATED_GPU"):  # under `python -m tools.simulated_gpu`, as are the workers
        from tools.simulated_gpu import driver

        driver.install(int(arch))
        config.option.backends = "triton"
        config.option.markexpr = "triton" if config.getoption("triton") else config.option.markexpr
    elif config.getoption("triton"):
        os.environ.update(PYPTO_BACKEND="triton", TRITON_INTERPRET="1")
        config.option.backends, config.option.markexpr = "triton", "triton and not too_slow_for_triton"
    # A shell's `&` starts a program with Ctrl-C ignored, and the tests that send one would then never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish(session):
    gc.freeze()  # so that a test's `gc.collect()` need not walk all of torch
    session.config.add_cleanup(gc.unfreeze)


def pytest_addoption(parser):
    parser.addoption("--backends", default="interpreter,cpu", help="what the `backend` fixture runs through")
    parser.addoption("--triton", action="store_true", help="run the tests marked `triton`, in Triton's interpreter")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.getoption("backends").split(","), indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    """Runs the test once on each backend."""
    if request.param.startswith("aarch64"):
        emulation.divert(monkeypatch, request.param)
    else:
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
