"""Makes a kernel that the model calls a part of the graph's program, so that fusion crosses the call."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from pypto.error import value_error
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var, as_exprs
from pypto.ir.extents import shape_of
from pypto.language import tiles
from pypto.language.recording import agree
from pypto.tools.requests import Requests
from pypto.torch_bridge import operators, sites
from pypto.torch_bridge.backend import internals
from pypto.torch_bridge.backend.splicing import splice
from pypto.torch_bridge.backend.templates import GraphValue
from pypto.tracing.guards.guard import Guards


def is_kernel(node: Node) -> bool:
    return internals.functionalised_operator(node) is torch.ops.openpto.launch_by_value.default


def inline(arguments: Mapping[str, Any]) -> tuple[list[GraphValue], Guards]:
    """Records the program that a node launches. Returns its outputs, and the guards under which it is that program."""
    outputs = internals.written_tensors(arguments, "outputs")
    if outputs is None or arguments["places"]:
        value_error("the kernel writes through a view")
    program, guards = _program(sites.find(arguments["site"], arguments["saved"]))
    tensors = operators.interleaved(arguments["inputs"], outputs, arguments["is_output"])
    if any(each.tile is None for each in tensors):
        value_error("the kernel is given an empty tensor")
    given = [tiles.cast(each.tile, each.dtype) for each in tensors]
    held = splice(program, dict(zip(program.parameters, given, strict=True)), _sizes(program, given))
    values = (GraphValue(each.dtype, each.shape, tile) for each, tile in zip(tensors, held, strict=True))
    return [*itertools.compress(values, arguments["is_output"])], guards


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


def _sizes(program: ir.Program, given: Sequence[ir.Tile]) -> dict[Var, Expr]:
    """Returns the graph's expression for each of the program's sizes."""
    sizes = {var: as_exprs(given[number].shape)[axis] for number, axis, var in program.dynamic_axes}
    for buffer, tile in zip(program.parameters, given, strict=True):
        shape = shape_of([extent.substitute(sizes) for extent in buffer.shape])
        if (buffer.dtype, len(shape)) != (tile.dtype, len(tile.shape)) or not all(map(agree, shape, tile.shape)):
            value_error(f"`{buffer.name}` is {buffer.dtype.label}{list(shape)}, and is given another type")
    return sizes
