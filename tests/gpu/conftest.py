import pytest
import torch


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA device")
    monkeypatch.delenv("PYPTO_BACKEND", raising=False)
