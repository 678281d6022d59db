"""Splits a tall reduction over another axis than the last: chunks of a few rows first, and then their results.

Folding whole columns would cross all of memory for each vector. The chunks are read in the order in which they lie,
threads can share them out, and other reductions of the same rows join the sweep.
"""

from __future__ import annotations

import dataclasses
from typing import TypeVar

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ONE, ZERO
from pypto.ir.extents import nominal, nominal_count
from pypto.ir.opcodes import OPCODES
from pypto.ir.traverse import BlockRewriter, Substitution, operands
from pypto.passes.dead_code import rewritten
from pypto.passes.tuning import Tuning

T = TypeVar("T")

MIN_ROWS, MIN_ELEMENTS = 64, 1 << 17  # of what one reduction crosses. Less stays in cache
CHUNK_ROWS = 16  # a processor prefetches only so many streams
CHUNK_ELEMENTS, MAX_CHUNK_ROWS = 2048, 64  # narrow rows are one stream, and go in taller chunks
RECOMPUTED_COST = 24  # in vector instructions: about what storing a tile that large and reading it back takes


def split_reductions(program: ir.Program, _: Tuning) -> ir.Program:
    return rewritten(program, _Splitter()) if any(map(_is_tall, ir.walk(program.body))) else program


class _Splitter(BlockRewriter):
    def rewrite(self, original: ir.Node) -> ir.Block:
        if not isinstance(node := self.copy(original), ir.Reduce) or not _is_tall(node):
            return [node]
        nodes = recomputed(node.source, self.ahead)
        last = dataclasses.replace(node, source=nodes[-1] if nodes else node.source)
        while _is_tall(last):
            nodes += _chunk_results(last)
            last = dataclasses.replace(last, source=nodes[-1])
        return [*nodes, last]


def _is_tall(node: ir.Node) -> bool:
    if not isinstance(node, ir.Reduce) or node.combiner == "mul":
        return False
    rows, width = nominal(node.source.valid[node.axis]), nominal_count(node.shape[node.axis :])
    return width > 1 and min(rows, nominal(node.source.shape[node.axis])) >= MIN_ROWS and rows * width >= MIN_ELEMENTS


def recomputed(tile: ir.Tile, local: set[ir.Node]) -> list[ir.Tile]:
    """Returns a copy of the cheap arithmetic that ends in `tile`, if any, so that `tile` need not be stored."""
    chain: list[ir.Tile] = []
    work, cost = [tile], 0
    while work and cost <= RECOMPUTED_COST:
        if isinstance(each := work.pop(), ir.Pointwise) and each in local and each not in chain:
            chain.append(each)
            cost += OPCODES[each.opcode].cost if isinstance(each, ir.Elementwise) else 2
            work += operands(each)
    copies, made = Substitution(), []

    def copy(each: ir.Tile) -> None:
        if each in chain and each not in copies.objects:
            for operand in operands(each):
                copy(operand)
            made.append(copies.objects.setdefault(each, copies(each)))

    if cost <= RECOMPUTED_COST:
        copy(tile)
    return made


def _chunk_results(reduce: ir.Reduce) -> list[ir.Tile]:
    """Returns tiles that reduce each chunk of rows. The last is like the source, with a row for each chunk."""
    source, axis, dtype, loc = reduce.source, reduce.axis, reduce.dtype, reduce.loc
    rows = source.valid[axis]
    least = min(max(CHUNK_ELEMENTS // nominal_count(reduce.shape[axis:]), CHUNK_ROWS), MAX_CHUNK_ROWS)
    height = next((x for x in range(least, least * 3 // 2) if rows % x == ZERO), least)

    def around(extents: tuple[T, ...], *middle: T) -> tuple[T, ...]:
        return (*extents[:axis], *middle, *extents[axis + 1 :])

    count, valid_count = -(-source.shape[axis] // height), (rows + height - 1) // height
    shape, valid = around(source.shape, count, height), around(source.valid, valid_count, ONE * height)
    at = ir.axes(shape)
    row = at[axis] * height + at[axis + 1]
    if reduce.combiner != "add" and rows % height != ZERO:  # the last chunk is filled with zeros, or else the last row
        row = ex.minimum(row, rows - 1)
    chunks = ir.Remap(dtype, shape, valid, source, (*at[:axis], row, *at[axis + 2 :]), zero_outside=True, loc=loc)
    extents = around(source.shape, count, 1), around(source.valid, valid_count, ONE)
    results = ir.Reduce(dtype, *extents, reduce.combiner, chunks, axis + 1, loc=loc)
    shape, valid = around(source.shape, count), around(source.valid, valid_count)
    at = ir.axes(shape)
    return [chunks, results, ir.Remap(dtype, shape, valid, results, around(at, at[axis], ZERO), loc=loc)]
