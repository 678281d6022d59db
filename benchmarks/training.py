"""A forward and a backward pass: our derived gradients beside autograd's."""

import functools
import statistics

import torch

import pypto
from benchmarks import timing
from benchmarks.checking import check
from benchmarks.first_call import as_tuple
from benchmarks.tables import ms, table

TRAINED = ("swiglu", "softmax", "layer_norm", "rope", "ffn", "flash_attention")


def steps(workload):
    """For ours and for a reference, a call that gives the gradients of all the float inputs."""
    inputs = [x.requires_grad_(x.is_floating_point()) for x in workload.inputs()]
    leaves, kernel = [x for x in inputs if x.requires_grad], pypto.differentiable(workload.kernel)
    given = [torch.randn_like(x) if x.is_floating_point() else x for x in as_tuple(workload.reference(*inputs))]

    def forward(*inputs):
        outputs = [torch.empty(x.shape, dtype=x.dtype) for x in given]
        kernel(*inputs, *outputs)
        return tuple(outputs)

    def step(forward):
        pairs = [(x, g) for x, g in zip(as_tuple(forward(*inputs)), given, strict=True) if x.is_floating_point()]
        outputs, gradients = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, leaves, gradients)

    return functools.partial(step, forward), step


def row(workload, options, ratios):
    ours, step = steps(workload)
    peers = {"eager": functools.partial(step, workload.reference)}
    check(workload.name, ours(), peers["eager"](), workload.tolerance)
    if options.compile:
        torch.compiler.reset()
        peers["compile"] = functools.partial(step, torch.compile(workload.reference))
    times = timing.race({"ours": ours, **peers}, options.rounds)
    ratios.append(min(times[name] for name in peers) / times["ours"])
    return workload.name, *(ms(times.get(name)) for name in ("ours", "eager", "compile")), f"**{ratios[-1]:.2f}**"


def report(workloads, options):
    ratios, header = [], ["Workload", "OpenPTO", "Eager", "torch.compile", "Speed-up"]
    table("Forward and backward, in ms", header, (row(each, options, ratios) for each in workloads))
    print(f"\nGeometric mean against the faster peer: {statistics.geometric_mean(ratios):.2f} times.")
