"""Finds the maxima that only keep an exponential in range, as a softmax's does. Their gradient is zero.

Suppose that a row's maximum were larger by d. A tile that follows from it would be shifted by k d, or scaled by
exp(k d). If k is zero in everything that leaves the computation, no result depends on the maximum.
"""

from __future__ import annotations

from typing import NamedTuple

from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO
from pypto.ir.traverse import operands


class Effect(NamedTuple):
    shift: int = 0
    scale: int = 0


def is_stabiliser(tile: ir.Node, body: ir.Block) -> bool:
    if not isinstance(tile, ir.Reduce) or tile.combiner != "max":
        return False
    effects: dict[ir.Tile, Effect] = {tile: Effect(shift=1)}
    for node in ir.walk(body):
        if any(any(effects.get(each, ())) for each in operands(node)):
            incoming = [effects.get(each, Effect()) for each in operands(node)]
            if not isinstance(node, ir.Tile) or (effect := _effect(node, incoming, tile.axis)) is None:
                return False
            effects[node] = effect
    return True


def _effect(tile: ir.Tile, incoming: list[Effect], axis: int) -> Effect | None:
    """None if it is of neither kind, or might differ along `axis`."""
    match tile, *incoming:
        case ((ir.Remap() as remap), _) if _is_broadcast(remap, axis):
            return incoming[0]
        case ir.Cast(), _ if tile.dtype.is_float:
            return incoming[0]
        case ((ir.Reduce(combiner="add") as total), Effect(0, scale)) if total.axis == axis:
            return Effect(scale=scale)
        case ir.Matmul(), Effect(0, scale), Effect(0, 0) if axis == len(tile.shape) - 1:
            return Effect(scale=scale)
        case ir.Elementwise(opcode="add" | "sub" as opcode), Effect(a, 0), Effect(b, 0):
            return Effect(shift=a + b if opcode == "add" else a - b)
        case ir.Elementwise(opcode="mul" | "div" as opcode), Effect(0, a), Effect(0, b):
            return Effect(scale=a + b if opcode == "mul" else a - b)
        case ir.Elementwise(opcode="exp"), Effect(shift, 0):
            return Effect(scale=shift)
        case ir.Elementwise(opcode="log"), Effect(0, scale):
            return Effect(shift=scale)
    return None


def _is_broadcast(remap: ir.Remap, axis: int) -> bool:
    """Along `axis`, and it changes nothing else."""
    source, index = remap.source, ir.axes(remap.shape)
    is_alike = all(a == b for n, (a, b) in enumerate(zip(source.valid, remap.valid, strict=False)) if n != axis)
    return is_alike and source.shape[axis] == 1 and remap.index == (*index[:axis], ZERO, *index[axis + 1 :])
