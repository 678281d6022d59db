"""What a node mentions and touches, and copies of it with other operands. All follow from its fields."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pypto.ir import nodes as ir
from pypto.ir.exchanges import Member, Symmetric, Transfer
from pypto.ir.expr import Expr, Var
from pypto.ir.extents import DynamicExtent, size_of

N = TypeVar("N", bound=ir.Node)


def _parts(node: ir.Node) -> Iterator[object]:
    for value in vars(node).values():
        if type(value) is tuple:
            yield from value
        else:
            yield value


def operands(node: ir.Node) -> list[ir.Tile]:
    return [part for part in _parts(node) if isinstance(part, ir.Tile)]


def loops_around(block: ir.Block, outer: tuple[ir.Loop, ...] = ()) -> Iterator[tuple[ir.Node, tuple[ir.Loop, ...]]]:
    """Yields each node in program order, with the loops around it, outermost first."""
    for node in block:
        yield node, outer
        for inner in ir.blocks_of(node):
            yield from loops_around(inner, (*outer, node) if isinstance(node, ir.Loop) else outer)


def use_counts(block: ir.Block) -> Counter[ir.Tile]:
    return Counter(operand for node in ir.walk(block) for operand in operands(node))


def with_operands(node: N, tiles: Iterable[ir.Tile]) -> N:
    """Returns a copy of `node` whose operands are `tiles`, in order."""
    remaining, clone = iter(tiles), copy.copy(node)

    def taken(value: object) -> object:
        return (
            next(remaining)
            if isinstance(value, ir.Tile)
            else tuple(map(taken, value))
            if type(value) is tuple
            else value
        )

    vars(clone).update({name: taken(value) for name, value in vars(node).items()})
    return clone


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


def state_read(node: ir.Node) -> ir.State | None:
    return node.register if isinstance(node, ir.Get) else buffer_read(node)


def state_written(node: ir.Node) -> ir.State | None:
    return node.register if isinstance(node, ir.Set) else buffer_written(node)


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
        if isinstance(value, DynamicExtent):
            return size_of(value.expr.substitute(self.scalars))
        if isinstance(value, ir.Tile | ir.Buffer | ir.Register | Symmetric):
            return self.objects.get(value, value)
        if isinstance(value, ir.Ref):
            return self.ref(value)
        return tuple(map(self._replace, value)) if type(value) is tuple else value


def with_blocks(node: N, change: Callable[[ir.Block], ir.Block]) -> N:
    """A loop or branch with `change` applied to its blocks; any other node as it is."""
    if isinstance(node, ir.Loop):
        return replace(node, body=change(node.body))
    return replace(node, then=change(node.then), otherwise=change(node.otherwise)) if isinstance(node, ir.If) else node


def replaced(block: ir.Block, rule: Callable[[ir.Node], ir.Block | None]) -> ir.Block:
    """Returns `block`, with the nodes that `rule` gives in place of each one. Where it gives None, the node stays.

    Nothing is copied but loops and branches, so no tile that is still read may be replaced. `BlockRewriter` does that.
    """
    result: ir.Block = []
    for node in block:
        nodes = rule(node)
        result += [with_blocks(node, lambda inner: replaced(inner, rule))] if nodes is None else nodes
    return result


class BlockRewriter:
    """Copies blocks, with the result of `rewrite` in place of each node, and redirects the uses of tiles."""

    def __init__(self, renamed: Substitution | None = None) -> None:
        self.renamed = renamed or Substitution()
        self.ahead: set[ir.Node] = set()  # the nodes that the innermost open block has so far

    def rewrite(self, original: ir.Node) -> ir.Block:
        """Returns the nodes that take the place of `original`.

        A tile's uses go to its copy, if that is among them, and else to the last. If there are none, this has
        redirected them itself.
        """
        return [self.copy(original)]

    def copy(self, original: N) -> N:
        node = with_blocks(self.renamed(original), self.block)
        if isinstance(original, ir.Tile):
            self.renamed.objects[original] = node
        return node

    def block(self, block: ir.Block) -> ir.Block:
        result, outer, self.ahead = ir.Block(), self.ahead, set()
        for original in block:
            nodes = self.rewrite(original)
            if nodes and isinstance(original, ir.Tile) and self.renamed.objects.get(original) not in nodes:
                self.renamed.objects[original] = nodes[-1]
            result += nodes
            self.ahead.update(nodes)
        self.ahead = outer
        return result


class BlockCloner(BlockRewriter):
    """Gives the copy variables of its own."""

    def rewrite(self, original: ir.Node) -> ir.Block:
        renamed = self.renamed
        if isinstance(original, ir.Allocate) and (ref := renamed.ref(original.buffer.ref)).shape != ref.buffer.shape:
            renamed.objects[original.buffer] = replace(original.buffer, shape=ref.shape)
        if not (var := defined_variable(original)):
            return [self.copy(original)]
        fresh = Var(var.name, var.least.substitute(renamed.scalars), var.most.substitute(renamed.scalars))
        renamed.scalars[var] = fresh.expr
        vars(node := self.copy(original))["var"] = fresh
        return [node]


def cloned(block: ir.Block, renamed: Substitution) -> ir.Block:
    """Returns a copy that defines tiles and variables of its own, and adds them to `renamed`."""
    return BlockCloner(renamed).block(block)
