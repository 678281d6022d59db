"""What the tests of memory and size share: a kernel's two programs, and what they cost, without running either."""

import math

import torch

import pypto
from pypto.backends.cpu.codegen import memory
from pypto.backends.cpu.compiler import schedule_for
from pypto.backends.cpu.processor import host
from pypto.frontend.decorators import tensors_first
from pypto.gradients import differentiate
from pypto.ir import nodes as ir
from pypto.ir.aliasing import disjoint


def returning(function, count):
    """A kernel of `count` tensors that returns what `function` makes of them."""
    names, scope = [f"x{number}" for number in range(count)], {"Tensor": pypto.Tensor, "function": function}
    exec(f"def kernel({': Tensor, '.join(names)}: Tensor) -> Tensor: return function({', '.join(names)})", scope)
    return pypto.jit(scope["kernel"])


def recorded(kernel, *tensors):
    variants, arguments = kernel._checked(*tensors_first(tensors, {}, kernel._names))
    return variants.select(arguments).kernel.program


def backward(program):
    floats = [number for number, x in enumerate(program.parameters) if x.dtype.is_float]
    return differentiate(program, floats, tuple(range(len(program.parameters)))).program


def scheduled(program):
    return schedule_for(host(), program, disjoint(len(program.parameters)))


def scratch(program):
    """The bytes that one thread needs, for a program whose sizes are all static."""
    layout = memory.HostScratch(schedule := scheduled(program))
    allocated = [node.buffer.bytes for node in ir.walk(schedule.program.body) if isinstance(node, ir.Allocate)]
    assert all(size.is_const for size in allocated)
    return layout.shared.size + layout.private.size + sum(size.const for size in allocated)


def elements(program):
    """The elements of all the tiles that it computes, for a program whose trips are all static."""

    def of(block):
        tiles = sum(math.prod(node.shape) for node in block if isinstance(node, ir.Tile))
        repeats = {node: node.trips.high if isinstance(node, ir.Loop) else 1 for node in block}
        return tiles + sum(repeats[node] * of(inner) for node in block for inner in ir.blocks_of(node))

    return of(program.body)


def assert_as_autograd(function, *tensors):
    leaves = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    ours, theirs = pypto.differentiable(returning(function, len(tensors)))(*tensors), function(*tensors)
    given = torch.randn_like(theirs)
    found = (torch.autograd.grad(x, leaves, given, materialize_grads=True) for x in (ours, theirs))
    torch.testing.assert_close((ours, *next(found)), (theirs, *next(found)), atol=2e-4, rtol=2e-4)
