"""Removes whatever cannot affect an argument, another process, what is printed, or whether the call raises."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable

from pypto.ir import nodes as ir
from pypto.ir.exchanges import Exchange
from pypto.ir.traverse import (
    BlockRewriter,
    buffer_written,
    defined_variable,
    operands,
    replaced,
    state_read,
    state_written,
    variables,
)


def remove_dead_code(program: ir.Program) -> ir.Program:
    return dataclasses.replace(program, body=slice_of(program.body, is_observed))


def rewritten(program: ir.Program, rewriter: BlockRewriter) -> ir.Program:
    """Returns `program` as `rewriter` gives it, without the tiles that it no longer reads."""
    return remove_dead_code(dataclasses.replace(program, body=rewriter.block(program.body)))


def is_observed(node: ir.Node) -> bool:
    if isinstance(node, ir.Print):
        return node.purpose == "debug"
    return isinstance(node, Exchange | ir.Check) or (
        (buffer := buffer_written(node)) is not None and buffer.is_external
    )


def slice_of(body: ir.Block, is_root: Callable[[ir.Node], bool]) -> ir.Block:
    """Returns the backward slice of the roots. A read of a buffer or register depends on every write to it."""
    sources: dict[object, list[ir.Node]] = defaultdict(list)
    parents: dict[ir.Node, ir.Node] = {}
    work: list[ir.Node] = []
    for node in ir.walk(body):
        if thing := defined_variable(node) or state_written(node):
            sources[thing].append(node)
        parents.update((child, node) for block in ir.blocks_of(node) for child in block)
        if is_root(node):
            work.append(node)
    needed: set[ir.Node] = set()
    while work:
        if (node := work.pop()) in needed:
            continue
        needed.add(node)
        work += operands(node)
        if isinstance(node, ir.Loop):
            work += sources.pop(node.until, ())
        if node in parents:
            work.append(parents[node])
        for thing in (*variables(node), state_read(node)):
            work += sources.pop(thing, ())
    return replaced(body, lambda node: None if node in needed else [])
