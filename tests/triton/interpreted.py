"""Tests that `test_backend.py` runs in a process where Triton interprets."""

import importlib

import pytest
import torch

from benchmarks import gpu_workloads as sizes
from benchmarks import workloads
from benchmarks.checking import check, checked_call
from benchmarks.first_call import as_tuple
from benchmarks.workloads import BF16, linear_inputs, randn
from pypto.backends.triton import compiler, plan

pytestmark = pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")


def small_inputs(n):
    """Each workload's inputs. `n` scales the trip counts of its loops."""
    return {
        "swiglu": lambda: (randn(9 * n, 70), randn(9 * n, 70)),
        "softmax": lambda: (randn(70 * n, 100),),
        "layer_norm": lambda: (randn(n, 5000), randn(1, 5000), randn(1, 5000)),
        "add_rms_norm": lambda: tuple(randn(rows, 96, dtype=BF16) for rows in (19 * n, 19 * n, 1)),
        "rope": lambda: tuple(randn(3 * n, heads, 24) for heads in (5, 1, 1)),
        "moe_gate": lambda: (torch.rand(5 * n, 100).argsort(-1) / 64.0 - 2,),
        "matmul": lambda: (randn(70 * n, 33), randn(33, 67)),
        "linear_bf16": linear_inputs(130 * n, 70, 129),
        "decode_bf16": linear_inputs(4, 100, 140 * n),
        "linear_w8a8": lambda: sizes.w8a8_inputs(130 * n),
        "ffn": lambda: sizes.ffn_inputs(130 * n, 24, 70),
        "flash_attention": lambda: sizes.attention_inputs(n, 20, torch.float32),
        "flash_attention_bf16": lambda: sizes.attention_inputs(n, 20, BF16),
        "paged_decode": lambda: sizes.decode_inputs(n, n + 1),
    }


@pytest.mark.parametrize("workload", sizes.gpu_workloads(64), ids=lambda workload: workload.name)
def test_a_workload_is_right_and_its_launches_do_not_grow(workload, backend, monkeypatch):
    launches, launch = [], compiler.Invocation._launch
    monkeypatch.setattr(
        compiler.Invocation, "_launch", lambda call, kernel: launches.append(kernel) or launch(call, kernel)
    )
    monkeypatch.setattr(plan, "WIDE", 1)  # a grid for everything, as at full size
    if workload.name.startswith("flash_attention"):  # the interpreter takes a second over each head
        for module in (workloads, sizes):
            monkeypatch.setattr(module, "HEADS", 2)
    counts = []
    for n in (1, 2):
        checked_call(workload, small_inputs(n)[workload.name]())
        counts.append(len(launches) - sum(counts))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("name", ["paged_attention", "sparse_attention"])
def test_an_example(name, backend):
    example = importlib.import_module(f"examples.{name}")
    inputs = example.make_inputs(small=True)
    expected = as_tuple(example.reference(*inputs))
    check(name, example.run(*inputs), expected, example.TOLERANCE)
