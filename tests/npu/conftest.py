import importlib

import pytest
import torch


@pytest.fixture
def torch_npu(npu):
    torch.manual_seed(0)
    return importlib.import_module("torch_npu")
