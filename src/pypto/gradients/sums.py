"""Lets a loop stay parallel although its iterations add into one small gradient, such as a norm's gain."""

from __future__ import annotations

import dataclasses
import math

from pypto.gradients.writing import ProgramWriter
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ONE, Var, as_exprs
from pypto.ir.names import derived
from pypto.ir.traverse import Substitution, buffer_read, buffer_written, cloned, variables_of

FEWEST_CHUNKS, MOST_CHUNKS = 16, 128  # the sums' size decides, so that the bits do not depend on the threads
MAX_ELEMENTS = 1 << 16  # of one sum. A larger one keeps the threads busy inside each iteration


def emit_in_chunks(writer: ProgramWriter, nest: list[ir.Loop]) -> None:
    """Emits a nest in chunks that each add into a private copy of the sums, and then adds up the copies."""
    loop, sums = nest[0], _shared_sums(nest[0])
    if not sums or not all(x.is_static and math.prod(_shape(x)) <= MAX_ELEMENTS for x in sums):
        writer.emit(loop)
        return
    for inner in nest[1:]:
        if loop.trips.low < FEWEST_CHUNKS and _shared_sums(inner) == sums:
            loop = _collapsed(loop)
        else:
            break
    chunks = min(max(MAX_ELEMENTS // sum(math.prod(_shape(x)) for x in sums), FEWEST_CHUNKS), MOST_CHUNKS)
    length, count = (loop.trips + (chunks - 1)) // chunks, min(chunks, loop.trips.high)
    chunk = Var.below("chunk", ONE * count)
    trips = ex.clamp(loop.trips - chunk.expr * length, length)
    var, copies = Var.below(loop.var.name, trips), {x: ir.Buffer(x.name, x.dtype, x.shape) for x in sums}
    parts = {x: ir.Buffer(derived("sums", x.name), x.dtype, (ONE * count, *x.shape)) for x in sums}
    for part in parts.values():
        writer.create(part)
    with writer.inside([]) as body:
        renamed = Substitution({loop.var: chunk.expr * length + var.expr}, {x: writer.create(copies[x]) for x in sums})
        writer.emit(dataclasses.replace(loop, var=var, trips=trips, body=cloned(loop.body, renamed)))
        for total, own in copies.items():
            axes = ir.axes(_shape(own))
            writer.emit(ir.Store(parts[total].ref, (chunk.expr, *axes), _whole(writer, own)))
    writer.emit(ir.Loop(chunk, ONE * count, body, loc=loop.loc))
    for total, part in parts.items():
        added = writer.of(_whole(writer, part)).reduce("add", 0).tile
        writer.emit(ir.Store(total.ref, ir.axes(added.shape)[1:], added, "add"))


def _collapsed(outer: ir.Loop) -> ir.Loop:
    """Returns one loop for `outer` and the loop that is its body, so that a batch of one still has many chunks."""
    (inner,) = outer.body
    assert isinstance(inner, ir.Loop)
    width = ex.maximum(inner.trips, 0)
    var = Var.below(inner.var.name, trips := ex.maximum(outer.trips, 0) * width)
    renamed = Substitution({outer.var: var.expr // width, inner.var: var.expr % width})
    return dataclasses.replace(inner, var=var, trips=trips, body=cloned(inner.body, renamed))


def _shape(buffer: ir.Buffer) -> ir.Shape:
    return tuple(extent.const for extent in buffer.shape)


def _whole(writer: ProgramWriter, buffer: ir.Buffer) -> ir.Tile:
    shape = _shape(buffer)
    return writer.emit(ir.Load(buffer.dtype, shape, as_exprs(shape), buffer.ref, ir.axes(shape)))


def _shared_sums(loop: ir.Loop) -> list[ir.Buffer]:
    """The buffers that the loop only adds into, at places that do not move with it."""
    nodes = list(ir.walk(loop.body))
    moving = variables_of([loop]) - {node.var for node in nodes if isinstance(node, ir.Loop)}
    adds = [node for node in nodes if isinstance(node, ir.Store) and node.mode == "add"]
    others = {x for node in set(nodes).difference(adds) for x in (buffer_read(node), buffer_written(node))}
    fixed = (x.ref.buffer for x in adds if not x.lookups and all(moving.isdisjoint(at.vars) for at in x.index))
    return [buffer for buffer in dict.fromkeys(fixed) if buffer not in others]
