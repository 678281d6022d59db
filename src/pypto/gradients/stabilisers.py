"""Finds the maxima that only keep an exponential in range, as a softmax's does. Their gradient is zero.

Suppose that a row's maximum were larger by d. A tile that follows from it would be shifted by k d, or scaled by
exp(k d). If k is zero in everything that leaves the computation, no result depends on the maximum.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from typing import NamedTuple

from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO
from pypto.ir.traverse import operands

MAX_MOVED = 64  # tiles that are followed from one maximum


class Perturbation(NamedTuple):
    shift: int = 0
    scale: int = 0


def stabilisers(body: ir.Block) -> set[ir.Node]:
    nodes, users = list(ir.walk(body)), defaultdict[ir.Tile, list[int]](list)
    for place, node in enumerate(nodes):
        for operand in operands(node):
            users[operand].append(place)

    def cancels(maximum: ir.Reduce) -> bool:
        moved: dict[ir.Node, Perturbation] = {maximum: Perturbation(shift=1)}
        waiting = list(users[maximum])  # a heap, so that each node comes after its operands
        while waiting and len(moved) < MAX_MOVED:
            if (node := nodes[heapq.heappop(waiting)]) in moved:
                continue
            incoming = [moved.get(each, Perturbation()) for each in operands(node)]
            if not isinstance(node, ir.Tile) or (found := _perturbation(node, incoming, maximum.axis)) is None:
                return False
            moved[node] = found
            for place in users[node] if any(found) else ():
                heapq.heappush(waiting, place)
        return not waiting

    return {node for node in nodes if isinstance(node, ir.Reduce) and node.combiner == "max" and cancels(node)}


def _perturbation(tile: ir.Tile, incoming: list[Perturbation], axis: int) -> Perturbation | None:
    """Returns how `tile` changes with the maximum. None unless that is a shift or a scale, constant along `axis`."""
    match tile, *incoming:
        case ((ir.Remap() as remap), _) if _broadcasts_along(remap, axis):
            return incoming[0]
        case ir.Cast(), _ if tile.dtype.is_float:
            return incoming[0]
        case ((ir.Reduce(combiner="add") as total), Perturbation(0, scale)) if total.axis == axis:
            return Perturbation(scale=scale)
        case ir.Matmul(), Perturbation(0, scale), Perturbation(0, 0) if axis == len(tile.shape) - 1:
            return Perturbation(scale=scale)
        case ir.Elementwise(opcode="add" | "sub" as opcode), Perturbation(a, 0), Perturbation(b, 0):
            return Perturbation(shift=a + b if opcode == "add" else a - b)
        case ir.Elementwise(opcode="mul" | "div" as opcode), Perturbation(0, a), Perturbation(0, b):
            return Perturbation(scale=a + b if opcode == "mul" else a - b)
        case ir.Elementwise(opcode="exp"), Perturbation(shift, 0):
            return Perturbation(scale=shift)
        case ir.Elementwise(opcode="log"), Perturbation(0, scale):
            return Perturbation(shift=scale)
        case ir.Elementwise(opcode="eq", operands=(_, ir.Fill(value=value))), _, _ if math.isinf(value):
            return Perturbation()  # the test for a row that is masked throughout
    return None


def _broadcasts_along(remap: ir.Remap, axis: int) -> bool:
    """Whether `remap` broadcasts along `axis`, and changes nothing else."""
    source, index = remap.source, ir.axes(remap.shape)
    is_alike = all(a == b for n, (a, b) in enumerate(zip(source.valid, remap.valid, strict=False)) if n != axis)
    is_single = source.shape[axis : axis + 1] == (1,)
    return is_alike and is_single and remap.index == (*index[:axis], ZERO, *index[axis + 1 :])
