"""The workloads and the examples on CUDA tensors, against PyTorch on the CPU."""

import importlib

import pytest
import torch

from benchmarks.__main__ import EXAMPLES
from benchmarks.first_call import as_tuple
from benchmarks.gpu_workloads import gpu_workloads
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.gpu

BF16_ATTENTION = [each for each in gpu_workloads(640) if each.name == "flash_attention_bf16"]


def assert_within(tolerance, outputs, references):
    for actual, expected in zip(outputs, references, strict=True):
        assert actual.is_cuda
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("workload", WORKLOADS + BF16_ATTENTION, ids=lambda each: each.name)
def test_a_workload(workload):
    inputs = workload.inputs()
    expected = as_tuple(workload.reference(*inputs))
    outputs = [torch.zeros(x.shape, dtype=x.dtype).cuda() for x in expected]
    workload.kernel(*(x.cuda() for x in inputs), *outputs)
    assert_within(workload.tolerance, outputs, expected)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(name):
    example = importlib.import_module(f"examples.{name}")
    inputs = example.make_inputs(small=True)
    outputs = example.run(*(x.cuda() if isinstance(x, torch.Tensor) else x for x in inputs))
    assert_within(example.TOLERANCE, outputs, example.reference(*inputs))
