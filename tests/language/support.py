"""Shorthand for tests that compile one small kernel and run it once."""

import inspect
import math

import torch

import pypto

FP32, FP16, INT32 = pypto.DT_FP32, pypto.DT_FP16, pypto.DT_INT32
Rows = pypto.Tensor([pypto.DYNAMIC, ...])  # only the first axis is dynamic
Grid = pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC])


def ramp(*shape, dtype=torch.float32):
    """1, 2, 3, ... in row-major order."""
    return torch.arange(1, math.prod(shape) + 1).reshape(shape).to(dtype)


def blank(*shape, dtype=torch.float32):
    """An output, filled so that what is never written shows."""
    return torch.full(shape, -1, dtype=dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def kernel(function):
    """`jit`, with each parameter that has neither annotation nor default taken for a static tensor."""
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is parameter.empty:
            function.__annotations__.setdefault(name, pypto.Tensor())
    return pypto.jit(function)


def run(compiled, *arguments, **constants):
    """Calls a kernel, and gives its last tensor."""
    compiled(*arguments, **constants)
    return arguments[-1]


def launch(*tensors):
    """Runs the builder's last program, and gives its last tensor."""
    pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, tensors))
    return tensors[-1]


def same(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=0, atol=0)
