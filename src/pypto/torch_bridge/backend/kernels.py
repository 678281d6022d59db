"""Makes a kernel that the model calls a part of the graph's program, so that fusion crosses the call."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from pypto.error import value_error
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var, as_exprs
from pypto.ir.extents import is_dynamic, shape_of
from pypto.ir.traverse import BlockCloner, Substitution, state_read, state_written
from pypto.language.recording import agree, emit
from pypto.language.tensor.tensor import rounded
from pypto.tools.requests import Requests
from pypto.torch_bridge import sites
from pypto.torch_bridge.backend import internals
from pypto.tracing.guards.assumptions import Guards


def is_kernel(node: Node) -> bool:
    return internals.functionalised_operator(node) is torch.ops.openpto.launch_by_value.default


def inline(arguments: Mapping[str, Any]) -> tuple[list[ir.Tile], Guards]:
    """Records the program that a node launches. Returns its outputs, and the guards under which it is that program."""
    outputs = internals.written_tensors(arguments, "outputs")
    if outputs is None or arguments["places"]:
        value_error("the kernel writes through a view")
    program, guards = _program(sites.find(arguments["site"], arguments["saved"]))
    sources = iter(arguments["inputs"]), iter(outputs)
    given = [rounded(next(sources[is_output])) for is_output in arguments["is_output"]]
    splicer = _Splicer(program, given)
    for node in splicer.block(program.body):
        emit(node)
    pairs = zip(program.parameters, arguments["is_output"], strict=True)
    return [splicer.value_of(buffer) for buffer, is_output in pairs if is_output], guards


def _program(callee: Any) -> tuple[ir.Program, Guards]:
    kernel, guards = callee.kernel, Guards([])
    if isinstance(callee, sites.CallSite):
        trace = callee.variant.trace
        if trace.requests._replace(compile_notice=False) != Requests() or not callee.variant.is_runnable:
            value_error("the kernel's options ask for a launch of its own")
        if not (guards := trace.guards).hold():
            value_error("something that the kernel reads has changed since torch captured it")
    if kernel.communicates or kernel.program.scalars:
        value_error("the kernel communicates, or takes numbers at run time")
    return kernel.program, guards


class _Splicer(BlockCloner):
    """Copies a program's body, with tiles for its parameters.

    A parameter that is read and written only whole, and never written in a loop or a branch, is a value. Any other
    gets a local.
    """

    def __init__(self, program: ir.Program, given: Sequence[ir.Tile]) -> None:
        super().__init__(Substitution(_sizes(program, given)))
        self._values = dict(zip(program.parameters, given, strict=True))
        nodes, top = list(ir.walk(program.body)), set(program.body)
        written = {state_written(node) for node in nodes}
        for node in nodes:
            for state in filter(None, (state_read(node), state_written(node))):
                if state in self.renamed.objects:
                    continue
                if isinstance(state, ir.Register):
                    self.renamed.objects[state] = dataclasses.replace(state)
                elif state not in self._values:
                    self.renamed.objects[state] = dataclasses.replace(state, shape=self.renamed.ref(state.ref).shape)
                elif not _is_whole(node) or (isinstance(node, ir.Store) and node not in top):
                    self.renamed.objects[state] = _in_memory(state.name, self._values.pop(state), state in written)

    def rewrite(self, original: ir.Node) -> ir.Block:
        if not (isinstance(original, ir.Load | ir.Store) and original.ref.buffer in self._values):
            return super().rewrite(original)
        if isinstance(original, ir.Store):
            self._values[original.ref.buffer] = self.renamed.objects[original.value]
            return []
        value = self._values[original.ref.buffer]
        return [ir.Remap(value.dtype, value.shape, value.valid, value, ir.axes(value.shape), loc=original.loc)]

    def value_of(self, parameter: ir.Buffer) -> ir.Tile:
        if parameter in self._values:
            return self._values[parameter]
        local = self.renamed.objects[parameter]
        return emit(ir.Load(local.dtype, shape := shape_of(local.shape), local.shape, local.ref, ir.axes(shape)))


def _sizes(program: ir.Program, given: Sequence[ir.Tile]) -> dict[Var, Expr]:
    """Returns the graph's expression for each of the program's sizes."""
    sizes = {var: as_exprs(given[number].shape)[axis] for number, axis, var in program.dynamic_axes}
    for buffer, tile in zip(program.parameters, given, strict=True):
        shape = shape_of([extent.substitute(sizes) for extent in buffer.shape])
        if (buffer.dtype, len(shape)) != (tile.dtype, len(tile.shape)) or not all(map(agree, shape, tile.shape)):
            value_error(f"`{buffer.name}` is {buffer.dtype.label}{list(shape)}, and is given another type")
    return sizes


def _is_whole(node: ir.Node) -> bool:
    is_plain = isinstance(node, ir.Load) or (isinstance(node, ir.Store) and node.mode == "set")
    return is_plain and isinstance(node, ir.Load | ir.Store) and node.ref == node.ref.buffer.ref and ir.is_whole(node)


def _in_memory(name: str, value: ir.Tile, is_written: bool) -> ir.Buffer:
    """Returns a buffer that holds a tile: an input of the graph if that will do, and otherwise a new local."""
    if isinstance(value, ir.Load) and _is_whole(value) and not (is_written or value.ref.buffer.strides):
        return value.ref.buffer
    local = ir.Buffer(name, value.dtype, as_exprs(value.shape))
    if is_dynamic(value.shape):
        emit(ir.Allocate(local))
        emit(ir.Store(local.ref, ir.axes(value.shape), value))
    else:
        emit(ir.Move(local, value))
    return local
