import importlib.util
import os

import pytest

INTERPRETED = {"test_interpreted.py", "test_fuzzed.py"}


def pytest_ignore_collect(collection_path, config):
    """Triton settles as it is imported whether it interprets or compiles, so one process cannot run all these files."""
    is_wanted = (collection_path.name in INTERPRETED) == config.getoption("triton") or "SIMULATED_GPU" in os.environ
    return not is_wanted or importlib.util.find_spec("triton") is None or None


@pytest.fixture
def gpu(monkeypatch):
    """Runs the test's kernels on a simulated H100."""
    from tools.simulated_gpu import driver

    monkeypatch.setenv("PYPTO_BACKEND", "triton")
    simulated = driver.install(90)
    monkeypatch.setattr(simulated, "faults", [])
    return simulated
