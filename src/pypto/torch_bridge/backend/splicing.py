"""Copies one program into another that is being recorded, with tiles in the place of its parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var, as_exprs
from pypto.ir.extents import is_dynamic, shape_of
from pypto.ir.location import Location
from pypto.ir.traverse import BlockCloner, Substitution, state_read, state_written
from pypto.language.recording import emit


def splice(
    program: ir.Program, given: Mapping[ir.Buffer, ir.Tile], sizes: dict[Var, Expr], loc: Location | None = None
) -> list[ir.Tile]:
    """Records the program, and returns what each parameter then holds. One that is not `given` is written first.

    With `loc`, all its nodes are put down to that line.
    """
    splicer = _Splicer(program, given, sizes)
    body = splicer.block(program.body)
    for node in ir.walk(body):
        node.loc = loc or node.loc
    for node in body:
        emit(node)
    return [*map(splicer.value_of, program.parameters)]


class _Splicer(BlockCloner):
    """A parameter that is read and written only whole, and never written in a loop or a branch, is a value.

    Any other gets a local.
    """

    def __init__(self, program: ir.Program, given: Mapping[ir.Buffer, ir.Tile], sizes: dict[Var, Expr]) -> None:
        super().__init__(Substitution(sizes))
        self._values, renamed = dict(given), self.renamed.objects
        nodes, top = list(ir.walk(program.body)), set(program.body)
        written = {state_written(node) for node in nodes}
        for node in nodes:
            for state in (each for each in (state_read(node), state_written(node)) if each and each not in renamed):
                if isinstance(state, ir.Register):
                    renamed[state] = dataclasses.replace(state)
                elif not state.is_external:
                    renamed[state] = dataclasses.replace(state, shape=self.renamed.ref(state.ref).shape)
                elif not _is_whole(node) or (isinstance(node, ir.Store) and node not in top):
                    renamed[state] = _in_memory(state.name, self._values.pop(state), state in written)

    def rewrite(self, original: ir.Node) -> ir.Block:
        if not isinstance(original, ir.Load | ir.Store) or original.ref.buffer in self.renamed.objects:
            return super().rewrite(original)
        if isinstance(original, ir.Store):
            self._values[original.ref.buffer] = self.renamed.objects[original.value]
        else:
            self.renamed.objects[original] = self._values[original.ref.buffer]
        return []

    def value_of(self, parameter: ir.Buffer) -> ir.Tile:
        if parameter in self._values:
            return self._values[parameter]
        local = self.renamed.objects[parameter]
        return emit(ir.Load(local.dtype, shape := shape_of(local.shape), local.shape, local.ref, ir.axes(shape)))


def _is_whole(node: ir.Node) -> bool:
    is_plain = isinstance(node, ir.Load) or (isinstance(node, ir.Store) and node.mode == "set")
    return is_plain and isinstance(node, ir.Load | ir.Store) and node.ref == node.ref.buffer.ref and ir.is_whole(node)


def _in_memory(name: str, value: ir.Tile, is_written: bool) -> ir.Buffer:
    """Returns a buffer that holds a tile: the one that it was loaded from if that will do, or else a new local."""
    source = value.ref.buffer if isinstance(value, ir.Load) and _is_whole(value) else None
    if source and source.is_external and not (is_written or source.strides):
        return source
    local = ir.Buffer(name, value.dtype, as_exprs(value.shape))
    if is_dynamic(value.shape):
        emit(ir.Allocate(local))
        emit(ir.Store(local.ref, ir.axes(value.shape), value))
    else:
        emit(ir.Move(local, value))
    return local
