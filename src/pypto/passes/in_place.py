"""Makes `x[:] = scatter(x, ...)` cost its scatter alone.

That copies `x` into a local, stores into the local, and copies it back. If nothing else sees the local, and nothing
writes `x` meanwhile, the store can go straight into `x`.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

from pypto.ir import nodes as ir
from pypto.ir.traverse import buffer_read, buffer_written, operands, replaced, use_counts, written_in


def update_in_place(program: ir.Program) -> ir.Program:
    uses = use_counts(program.body)
    accesses: dict[ir.Buffer | None, list[ir.Node]] = defaultdict(list)
    for node in ir.walk(program.body):
        for buffer in {buffer_read(node), buffer_written(node)} - {None}:
            accesses[buffer].append(node)

    changes: dict[ir.Node, ir.Block] = {}
    for block in ir.all_blocks(program.body):
        places = {node: number for number, node in enumerate(block)}
        last_write: dict[ir.Buffer, int] = {}
        for number, node in enumerate(block):
            if (target := _replaced_whole(node)) and (local := _read_whole(operands(node)[0])):
                match accesses[local]:
                    case [ir.Move(value=old) as copy, ir.Store() as store, ir.Load() as new] if (
                        _read_whole(old) is target
                        and (store.ref, local.is_external, uses[new]) == (local.ref, False, 1)
                        and all(each in places and each not in changes for each in (old, copy, store, new))
                        and last_write.get(program.aliases.group(target), -1) < places[old]
                    ):
                        changes |= {copy: [], store: [], new: [], node: [dataclasses.replace(store, ref=target.ref)]}
            last_write |= {program.aliases.group(buffer): number for buffer in written_in([node])}
    return dataclasses.replace(program, body=replaced(program.body, changes.get))


def _is_whole_buffer(access: ir.Load | ir.Store) -> bool:
    return ir.is_whole(access) and access.ref == access.ref.buffer.ref


def _read_whole(tile: ir.Tile) -> ir.Buffer | None:
    return tile.ref.buffer if isinstance(tile, ir.Load) and _is_whole_buffer(tile) else None


def _replaced_whole(node: ir.Node) -> ir.Buffer | None:
    if isinstance(node, ir.Store) and node.mode == "set" and _is_whole_buffer(node):
        return None if node.lookups else node.ref.buffer
    return node.buffer if isinstance(node, ir.Move) else None
