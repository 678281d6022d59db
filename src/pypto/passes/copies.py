"""Makes `out[:] = scatter_update(cache, ...)` cost its scatter alone.

That assignment records a `Copy` of the whole cache. It is dropped if the call passes the same memory for both.
Otherwise, if nothing else touches the target, a loop need not copy in each iteration: one copy after it is enough.
"""

from __future__ import annotations

import dataclasses

from pypto.ir import nodes as ir
from pypto.ir.expr import ONE, ZERO, Var
from pypto.ir.traverse import buffer_read, buffer_written, with_blocks


def defer_copies(program: ir.Program) -> ir.Program:
    aliases = program.aliases

    def without_idle(block: ir.Block) -> ir.Block:
        return [
            with_blocks(node, without_idle)
            for node in block
            if not (isinstance(node, ir.Copy) and aliases.origin(node.target) is aliases.origin(node.source))
        ]

    def deferred(block: ir.Block) -> ir.Block:
        nested = {(x.target, x.source): x for x in ir.walk(block) if isinstance(x, ir.Copy) and x not in block}
        for copy in nested.values():
            if _can_wait(block, copy, aliases):
                block = _after_all(block, copy)
        return [with_blocks(node, in_parts) for node in block]

    def in_parts(block: ir.Block) -> ir.Block:
        return [each for node in block for each in deferred([node])]

    body = deferred(without_idle(program.body))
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

    def marked(nodes: ir.Block) -> ir.Block:
        return [ir.Set(is_due, ONE, loc=x.loc) if _same_copy(x, copy) else with_blocks(x, marked) for x in nodes]

    return [ir.Set(is_due, ZERO), *marked(block), ir.Get(due, is_due), ir.If(due.expr, [copy], [], loc=copy.loc)]
