import importlib.util


def pytest_ignore_collect(collection_path, config):
    """Triton settles as it is imported whether it interprets or compiles, so one process cannot run all these files."""
    is_compiled = collection_path.name == "test_compiled.py"
    return is_compiled == config.getoption("triton") or importlib.util.find_spec("triton") is None or None
