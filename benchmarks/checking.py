"""Nothing is timed before its result has been compared with PyTorch's."""

import functools

import torch

from benchmarks.first_call import as_tuple


def check(name, outputs, expected, tolerance):
    for ours, theirs in zip(outputs, expected, strict=True):
        error = (ours.double() - theirs.double()).abs().max() / theirs.double().abs().max()
        if not error <= (tolerance if theirs.is_floating_point() or tolerance > 1e-3 else 0):
            raise SystemExit(f"{name}: wrong result, off by {error:.2g} of the largest value")


def checked_call(workload, inputs):
    expected = as_tuple(workload.reference(*inputs))
    outputs = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in expected]
    workload.kernel(*inputs, *outputs)
    check(workload.name, outputs, expected, workload.tolerance)
    return functools.partial(workload.kernel, *inputs, *outputs), outputs
