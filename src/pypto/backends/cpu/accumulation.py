"""Makes `total = total + a @ b` an adding store, where the matmul is valid on less than the total.

The store has the matmul's own extents, so it can be its epilogue. It skips adding the padding's zeros, which would only
turn -0.0 into 0.0. So the pass applies only where the total cannot start as -0.0, and hence never is.
"""

from __future__ import annotations

import dataclasses
import math

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.traverse import buffer_written, replaced, use_counts, written_in
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.tuning import Tuning


def accumulate_in_place(program: ir.Program, _: Tuning) -> ir.Program:
    nodes = list(ir.walk(program.body))
    uses = use_counts(program.body)
    stores = {
        node: store
        for block in ir.all_blocks(program.body)[1:]
        for node in block
        if isinstance(node, ir.Move) and uses[node.value] == 1 and (store := _adding_store(node, block))
    }
    may_be_negative_zero = {buffer_written(node) for node in nodes if node not in stores and not _is_safe_start(node)}
    changes: dict[ir.Node, ir.Block] = {x: [y] for x, y in stores.items() if x.buffer not in may_be_negative_zero}
    body = replaced(program.body, changes.get)
    return remove_dead_code(dataclasses.replace(program, body=body)) if changes else program


def _is_safe_start(node: ir.Node) -> bool:
    value = node.value if isinstance(node, ir.Move) else None
    while isinstance(value, ir.Remap):
        value = value.source
    return isinstance(value, ir.Fill) and math.copysign(1, value.value) > 0


def _adding_store(move: ir.Move, block: ir.Block) -> ir.Store | None:
    total, buffer, whole = move.value, move.buffer, ir.axes(move.value.shape)
    if not isinstance(total, ir.Elementwise) or total.opcode != "add" or (buffer.addressed and not total.is_full):
        return None
    for old, padded in (total.operands, total.operands[::-1]):
        match old, padded:
            case ir.Load(ref=buffer.ref, index=index), ir.Remap(source=ir.Matmul() as matmul, index=position):
                is_inside = matmul.valid == tuple(map(ex.minimum, matmul.valid, total.valid))
                is_corner = matmul.shape == total.shape and is_inside
                is_current = old in block and buffer not in written_in(block[block.index(old) : block.index(move)])
                if index == position == whole and is_corner and is_current:
                    return ir.Store(buffer.ref, whole, matmul, "add", loc=total.loc)
    return None
