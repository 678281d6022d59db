import functools

import pytest
import torch

from benchmarks import training
from benchmarks.checking import check
from benchmarks.hard_workloads import HARD_WORKLOADS
from benchmarks.workloads import WORKLOADS

FLOAT_WORKLOADS = [each for each in WORKLOADS + HARD_WORKLOADS if "_w" not in each.name]


@pytest.mark.parametrize("workload", FLOAT_WORKLOADS, ids=lambda workload: workload.name)
def test_autograds_gradients_with_the_same_bits_at_any_thread_count(workload, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.manual_seed(0)
    ours, step = training.steps(workload)
    check(workload.name, first := ours(), step(workload.rival or workload.reference), workload.tolerance)
    torch.set_num_threads(3)
    assert all(map(torch.equal, first, ours()))
