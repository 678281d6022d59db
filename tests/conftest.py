import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The tests start from an empty compile cache, and leave the user's alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYPTO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["interpreter", "cpu"])
def backend(request, monkeypatch):
    """Runs the test once on each backend."""
    monkeypatch.setenv("PYPTO_BACKEND", request.param)
    return request.param
