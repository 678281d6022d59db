"""Copies of whole buffers. `defer_copies` makes `out[:] = scatter_update(cache, ...)` cost its scatter alone.

That assignment records a `Copy` of the whole cache. It is dropped if the call passes the same memory for both.
Otherwise, if nothing else touches the target, a loop need not copy in each iteration: one copy after it is enough.
"""

from __future__ import annotations

import dataclasses

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import ONE, ZERO, Expr, Var
from pypto.ir.extents import shape_of
from pypto.ir.location import NOWHERE, Location
from pypto.ir.traverse import buffer_read, buffer_written, replaced, with_blocks

_CHUNK = 4096
_COPY = "copy"  # the label of the loops of `copy_box`


def defer_copies(program: ir.Program) -> ir.Program:
    aliases = program.aliases

    def drop_if_idle(node: ir.Node) -> ir.Block | None:
        return [] if isinstance(node, ir.Copy) and aliases.origin(node.target) is aliases.origin(node.source) else None

    def deferred(block: ir.Block) -> ir.Block:
        nested = {(x.target, x.source): x for x in ir.walk(block) if isinstance(x, ir.Copy) and x not in block}
        for copy in nested.values():
            if _can_wait(block, copy, aliases):
                block = _after_all(block, copy)
        return [with_blocks(node, in_parts) for node in block]

    def in_parts(block: ir.Block) -> ir.Block:
        return [each for node in block for each in deferred([node])]

    body = deferred(replaced(program.body, drop_if_idle))
    return dataclasses.replace(program, body=in_parts(body))


def _same_copy(node: ir.Node, copy: ir.Copy) -> bool:
    return isinstance(node, ir.Copy) and (node.target, node.source) == (copy.target, copy.source)


def _can_wait(block: ir.Block, copy: ir.Copy, aliases: ir.Aliases) -> bool:
    """Whether nothing else touches the target, and the copy follows each write to the source."""
    target, source = aliases.group(copy.target), aliases.group(copy.source)

    def leaves_stale(nodes: ir.Block) -> bool:
        stale = False
        for node in nodes:
            written = buffer_written(node)
            stale = not _same_copy(node, copy) and (
                stale
                or any(map(leaves_stale, ir.blocks_of(node)))
                or bool(written and aliases.group(written) is source)
            )
        return stale

    others = (node for node in ir.walk(block) if not _same_copy(node, copy))
    touched = {aliases.group(x) for node in others for x in (buffer_read(node), buffer_written(node)) if x}
    arguments = copy.target.is_external and copy.source.is_external
    return arguments and target is not source and target not in touched and not leaves_stale(block)


def _after_all(block: ir.Block, copy: ir.Copy) -> ir.Block:
    is_due, due = ir.Register("copy_is_due", 0, 1), Var("copy_is_due", 0, 1)
    marked = replaced(block, lambda node: [ir.Set(is_due, ONE, loc=node.loc)] if _same_copy(node, copy) else None)
    return [ir.Set(is_due, ZERO), *marked, ir.Get(due, is_due), ir.If(due.expr, [copy], [], loc=copy.loc)]


def snapshot_overlapping(program: ir.Program) -> ir.Program:
    """Sends each `copy_box` between arguments that overlap through a local, so that it reads nothing that it wrote."""

    def through_local(node: ir.Node) -> ir.Block | None:
        if not isinstance(node, ir.Loop) or node.label != _COPY or node.progression:
            return None
        source, target = (each.ref for each in ir.walk(node.body) if isinstance(each, ir.Load | ir.Store))
        if program.aliases.group(source.buffer) is not program.aliases.group(target.buffer):
            return None
        box = tuple(ex.maximum(ex.minimum(*each), 0) for each in zip(source.shape, target.shape, strict=True))
        local = ir.Buffer(source.buffer.name, source.dtype, box)
        return [
            ir.Allocate(local, loc=node.loc),
            copy_box(local.ref, source, node.loc),
            copy_box(target, local.ref, node.loc),
        ]

    return dataclasses.replace(program, body=replaced(program.body, through_local))


def flat(ref: ir.Ref) -> ir.Ref:
    return ir.Ref(ref.buffer, ref.dtype, (ex.maximum(ex.product(ref.shape), 0),))


def copy_flat(copy: ir.Copy, dtype: DataType) -> ir.Node:
    """Returns a loop that does `copy` by loads and stores of `dtype`, in row-major order."""
    target, source = (ir.Ref(x, dtype, (ir.Ref(x, dtype, ()).capacity,)) for x in (copy.target, copy.source))
    return copy_box(target, source, copy.loc)


def zero_local(buffer: ir.Buffer, loc: Location = NOWHERE) -> ir.Block:
    """Returns the nodes that fill a local of a tile's shape with zeros."""
    zeros = ir.Fill(buffer.dtype, shape_of(buffer.shape), buffer.shape, 0, loc=loc)
    return [zeros, ir.Move(buffer, zeros, loc=loc)]


def copy_box(target: ir.Ref, source: ir.Ref, loc: Location) -> ir.Node:
    """Returns loops that copy the box that both have, one row at a time, in chunks."""
    *rows, width = map(ex.minimum, target.shape, source.shape)
    trips: list[Expr] = [*rows, (width + _CHUNK - 1) // _CHUNK]
    counters = [Var.below("copied", count) for count in trips]
    shape, start = (*(1 for _ in rows), _CHUNK), counters[-1].expr * _CHUNK
    index = (*(counter.expr for counter in counters[:-1]), start + ir.axes(shape)[-1])
    valid = (*(ONE for _ in rows), ex.clamp(width - start, _CHUNK))
    chunk = ir.Load(source.dtype, shape, valid, source, index, loc=loc)
    body: ir.Block = [chunk, ir.Store(target, index, chunk, loc=loc)]
    for counter, count in zip(reversed(counters), reversed(trips), strict=True):
        body = [ir.Loop(counter, count, body, _COPY, loc=loc)]
    return body[0]
