"""What the passes share that replace one node at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from pypto.ir import nodes as ir
from pypto.ir.traverse import Substitution, with_blocks
from pypto.passes.dead_code import remove_dead_code

Pointwise = ir.Elementwise | ir.Cast | ir.Bitcast  # each element depends on the operands' at the same place


def rewritten(program: ir.Program, expand: Callable[[ir.Node, set[ir.Node]], ir.Block]) -> ir.Program:
    """`expand` is given each node, and those ahead of it in its block. The last that it gives stands for the node."""
    renamed = Substitution()

    def rebuilt(block: ir.Block) -> ir.Block:
        result: ir.Block = []
        local: set[ir.Node] = set()
        for original in block:
            nodes = expand(with_blocks(renamed(original), rebuilt), local)
            if isinstance(original, ir.Tile):
                renamed.objects[original] = nodes[-1]
            result += nodes
            local.update(nodes)
        return result

    return remove_dead_code(dataclasses.replace(program, body=rebuilt(program.body)))
