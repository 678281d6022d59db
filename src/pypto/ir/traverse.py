"""What a node mentions and touches, and copies of it with other operands. All follow from its fields."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pypto.ir import nodes as ir
from pypto.ir.exchanges import Member, Symmetric, Transfer
from pypto.ir.expr import Expr, Var

N = TypeVar("N", bound=ir.Node)


def _parts(node: ir.Node) -> Iterator[object]:
    for value in vars(node).values():
        if type(value) is tuple:
            yield from value
        else:
            yield value


def operands(node: ir.Node) -> list[ir.Tile]:
    return [part for part in _parts(node) if isinstance(part, ir.Tile)]


def variables(node: ir.Node) -> set[Var]:
    """The run-time scalars that the node itself reads."""
    found: set[Var] = set()
    for part in _parts(node):
        if isinstance(part, Expr):
            found |= part.vars
        elif isinstance(part, ir.Ref | ir.Buffer):
            found.update(*(extent.vars for extent in part.shape))
    return {var for var in found if not isinstance(var, ir.Placeholder)}


def defined_variable(node: ir.Node) -> Var | None:
    return node.var if isinstance(node, ir.ReadScalar | ir.Get | ir.Loop | Member) else None


def variables_of(block: ir.Block) -> set[Var]:
    return {var for node in ir.walk(block) if (var := defined_variable(node))}


def buffer_read(node: ir.Node) -> ir.Buffer | None:
    if isinstance(node, ir.Load | ir.ReadScalar | ir.Print):
        return node.ref.buffer if node.ref else None
    return node.source if isinstance(node, ir.Copy) else None


def buffer_written(node: ir.Node) -> ir.Buffer | None:
    if isinstance(node, ir.Store):
        return node.ref.buffer
    if isinstance(node, ir.Move | ir.Allocate):
        return node.buffer
    if isinstance(node, Transfer):  # so that no load of the window is done before it opens, or after it closes
        return node.window
    return node.target if isinstance(node, ir.Copy) else None


def written_in(block: ir.Block) -> set[ir.Buffer]:
    return {buffer for node in ir.walk(block) if (buffer := buffer_written(node))}


def read_in(block: ir.Block) -> set[ir.Buffer]:
    return {buffer for node in ir.walk(block) if (buffer := buffer_read(node))}


@dataclass
class Substitution:
    """Replacements for the things that nodes mention."""

    scalars: dict[Var, Expr] = field(default_factory=dict)
    objects: dict[ir.Tile | ir.Buffer | ir.Register | Symmetric, Any] = field(default_factory=dict)

    def __call__(self, node: N) -> N:
        """A copy of `node` with the replacements made. It shares nested blocks and defined variables."""
        clone = copy.copy(node)
        vars(clone).update({name: self._replace(value) for name, value in vars(node).items()})
        return clone

    def ref(self, ref: ir.Ref) -> ir.Ref:
        shape = tuple(extent.substitute(self.scalars) for extent in ref.shape)
        return ir.Ref(self.objects.get(ref.buffer, ref.buffer), ref.dtype, shape)

    def _replace(self, value: object) -> object:
        if isinstance(value, Expr):
            return value.substitute(self.scalars)
        if isinstance(value, ir.Tile | ir.Buffer | ir.Register | Symmetric):
            return self.objects.get(value, value)
        if isinstance(value, ir.Ref):
            return self.ref(value)
        return tuple(map(self._replace, value)) if type(value) is tuple else value


def with_blocks(node: ir.Node, change: Callable[[ir.Block], ir.Block]) -> ir.Node:
    """A loop or branch with `change` applied to its blocks; any other node as it is."""
    if isinstance(node, ir.Loop):
        return replace(node, body=change(node.body))
    return replace(node, then=change(node.then), otherwise=change(node.otherwise)) if isinstance(node, ir.If) else node


def cloned(block: ir.Block, renamed: Substitution) -> ir.Block:
    """A copy that defines tiles and variables of its own, and adds them to `renamed`."""
    result: ir.Block = []
    for original in block:
        if isinstance(original, ir.Allocate) and (ref := renamed.ref(original.buffer.ref)).shape != ref.buffer.shape:
            renamed.objects[original.buffer] = dataclasses.replace(original.buffer, shape=ref.shape)
        node = renamed(original)
        if var := defined_variable(original):
            least, most = (bound.substitute(renamed.scalars) for bound in (var.least, var.most))
            vars(node)["var"] = fresh = Var(var.name, least, most)
            renamed.scalars[var] = fresh.expr
        if isinstance(original, ir.Tile):
            renamed.objects[original] = node
        result.append(with_blocks(node, lambda inner: cloned(inner, renamed)))
    return result
