import pytest

from pypto.checker import switch


@pytest.fixture(autouse=True)
def unswitched(monkeypatch):
    """Each test starts as a process would that has reported nothing, with PYPTO_CHECK unset."""
    monkeypatch.delenv("PYPTO_CHECK", raising=False)
    monkeypatch.setattr(switch, "_reported", set())
