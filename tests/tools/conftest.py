import pytest
import torch

import pypto


@pytest.fixture(autouse=True)
def output(monkeypatch, tmp_path):
    """The parent of the run directory."""
    monkeypatch.setenv("TILE_FWK_OUTPUT_DIR", str(tmp_path / "output"))
    monkeypatch.delenv("PYPTO_BACKEND", raising=False)
    yield tmp_path / "output"
    pypto.set_verify_golden_data()


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
