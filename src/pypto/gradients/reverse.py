"""Derives the backward program: each block is replayed, and then its nodes are taken from last to first.

A tile's gradient is a tile. A buffer's is another buffer, its *adjoint*: a load adds into that, and a store takes its
share out. A tile that a nested block uses gets an adjoint too.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from pypto.error import GradientError
from pypto.gradients import indexing, rules, sums, zeroing
from pypto.gradients.activity import Carrier, active, fault_at
from pypto.gradients.preparation import prepared
from pypto.gradients.replay import Replayer
from pypto.gradients.support import Supports
from pypto.gradients.writing import REAL_FORMATS, ProgramWriter, TileValue, nest_of, refusal, wide
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64
from pypto.ir.expr import Var, as_exprs
from pypto.ir.names import derived
from pypto.ir.traverse import buffer_read, buffer_written, operands, read_in, written_in
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.disjointness import is_injective
from pypto.passes.independence import prove_independence, reach


class Gradient(NamedTuple):
    """A parameter of the backward program."""

    number: int  # of the forward program's parameter that it belongs to
    is_given: bool  # it starts as the gradient of what the kernel left there. Otherwise it starts as zeros...
    is_overwritten: bool  # ...unless this makes them needless
    is_changed: bool  # it is wide, and ends as the gradient of what the kernel found there


class Derivative(NamedTuple):
    """A backward program. It takes the forward parameters as they were before the call, and then `gradients`."""

    program: ir.Program
    gradients: list[Gradient]
    needs: frozenset[int]  # the forward parameters that it reads


def differentiate(
    program: ir.Program, wanted: Collection[int], origins: tuple[int, ...], is_forward: bool = False
) -> Derivative:
    """Returns the backward program for the `wanted` parameters. `origins` has the first with each one's tensor.

    `is_forward` says that it will be transposed, to give tangents.
    """
    written = written_in(program.body)
    outputs = {origins[n] for n, x in enumerate(program.parameters) if x in written}
    return Reversal(prepared(program, origins), wanted, outputs, is_forward).derivative()


def _name_of(carrier: Carrier) -> str:
    """Returns the name of a buffer, or of the one that a tile is a view of. Any other tile has none."""
    while isinstance(carrier, ir.Remap | ir.Cast):
        carrier = carrier.source
    named = carrier.ref.buffer if isinstance(carrier, ir.Load) else carrier
    return named.name if isinstance(named, ir.Buffer) else ""


class Reversal:
    def __init__(
        self, program: ir.Program, wanted: Collection[int], outputs: Collection[int], is_forward: bool
    ) -> None:
        self._program, self._writer, parameters = program, ProgramWriter(), program.parameters
        self._active = active(program.body, (parameters[number] for number in wanted), is_forward)
        self._is_forward = is_forward
        self._replay = Replayer(program, self._writer)
        self._independence = prove_independence(program.body, program.aliases)
        self._renamed, self._written = self._replay.renamed, written_in(program.body)
        self._given = {parameters[n] for n in outputs if parameters[n].dtype in REAL_FORMATS}
        self._kept = self._written_once() & self._given - {parameters[number] for number in wanted}
        self._numbers = [n for n, x in enumerate(parameters) if x in self._active and (n in wanted or x in self._given)]
        self._adjoints: dict[Carrier, ir.Buffer] = {
            x: ir.Buffer(
                derived("grad", x.name), x.dtype if x in self._kept else wide(x.dtype), x.shape, is_external=True
            )
            for x in (parameters[number] for number in self._numbers)
        }
        self._lasts: dict[ir.Buffer, ir.Buffer] = {}  # by adjoint. See `_is_last`
        self._preludes: list[ir.Block] = []  # of the open blocks: where their adjoints are made
        self._unordered: set[Var] = set()  # of the loops that are not known to need their order
        self._depths: dict[ir.Tile, int] = {}
        self._shares: dict[ir.Tile, list[TileValue]] = defaultdict(list)
        self._supports = Supports()

    def _written_once(self) -> set[ir.Buffer]:
        """Returns the buffers whose gradients need only be read: nothing reads them, and no element is set twice.

        First stores that pass no gradient on, such as a result's zeros, do not count.
        """
        nodes, accesses = list(ir.walk(self._program.body)), Counter[ir.Buffer | None]()
        for node in nodes:
            buffer = buffer_read(node) or buffer_written(node)
            if accesses[buffer] or not isinstance(node, ir.Store) or node.value in self._active:
                accesses[buffer] += 1
        found = {node.ref.buffer for node in nodes if isinstance(node, ir.Store) and accesses[node.ref.buffer] == 1}
        for loop in (node for node in nodes if isinstance(node, ir.Loop)):
            dependence, doubts, _ = self._independence[loop.var]
            found -= written_in(loop.body) if dependence else doubts
        return found

    def derivative(self) -> Derivative:
        forward, adjoints = self._program, [self._adjoints[self._program.parameters[n]] for n in self._numbers]
        self._replay.copy_arguments()
        self._block(forward.body)
        parameters = [*forward.parameters, *adjoints]
        program = ir.Program(f"{forward.name}_backward", parameters, self._writer.block, scalars=forward.scalars)
        program = remove_dead_code(program)
        buffers, gradients = [forward.parameters[number] for number in self._numbers], []
        overwritten = zeroing.overwritten(program.body, (self._adjoints[x] for x in buffers if x not in self._given))
        for number, x in zip(self._numbers, buffers, strict=True):
            gradients.append(Gradient(number, x in self._given, self._adjoints[x] in overwritten, x not in self._kept))
        with self._writer.inside([]) as body:
            for node in program.body:
                self._writer.loc = node.loc
                if nest := [*itertools.takewhile(lambda loop: loop.var in self._unordered, nest_of(node))]:
                    sums.emit_in_chunks(self._writer, nest)
                else:
                    body.append(node)
        program.body = body
        read = read_in(program.body)
        return Derivative(program, gradients, frozenset(n for n, x in enumerate(forward.parameters) if x in read))

    def _block(self, block: ir.Block) -> None:
        """Emits a block's replay, then its adjoints, whose shapes the replay settles, and then its reversal."""
        writer, depth = self._writer, len(self._preludes)
        self._replay.run(block, depth)
        self._depths |= {node: depth for node in block if isinstance(node, ir.Tile)}
        self._preludes.append([])
        with writer.inside([]) as reversal:
            for node in reversed(block):
                writer.loc = node.loc
                self._node(node)
        writer.block += self._preludes.pop() + reversal

    def _node(self, node: ir.Node) -> None:
        if isinstance(node, ir.Tile):
            if node in self._adjoints:
                tile = self._now(node)
                self._shares[node].append(self._writer.load(self._adjoints[node].ref, ir.axes(tile.shape), tile))
            if shares := self._shares.pop(node, None):
                self._pass_on(node, self._supports.sum(shares))
        elif isinstance(node, ir.Store) and node.ref.buffer in self._active and node.ref.buffer.dtype in REAL_FORMATS:
            self._store(node)
        elif isinstance(node, ir.Store) and node.value in self._active and node.value.dtype in REAL_FORMATS:
            raise refusal("a float that is stored as another dtype's bits", node.loc)
        elif isinstance(node, ir.Move) and node.buffer in self._active and node.buffer.dtype in REAL_FORMATS:
            adjoint = self._adjoint(node.buffer)
            self._add(node.value, self._writer.load(adjoint.ref, ir.axes(node.value.shape), self._now(node.value)))
            self._writer.create(adjoint)
        elif isinstance(node, ir.Loop) and self._has_work(node):
            self._replay.wind(node, len(self._preludes) - 1)
            self._loop(node)
        elif isinstance(node, ir.If) and self._has_work(node):
            self._replay.wind(node, len(self._preludes) - 1)
            condition = node.condition.substitute(self._renamed.scalars)
            self._writer.emit(ir.If(condition, self._nested(node.then), self._nested(node.otherwise), loc=node.loc))

    def _has_work(self, node: ir.Node) -> bool:
        return not self._active.isdisjoint(written_in([node]))

    def _nested(self, block: ir.Block) -> ir.Block:
        with self._writer.inside([]) as nodes:
            self._block(block)
        return nodes

    def _loop(self, loop: ir.Loop) -> None:
        """Emits the backward loop. It counts down, unless the iterations are independent."""
        trips, (dependence, doubts, _) = self._replay.counts[loop], self._independence[loop.var]
        var = Var.below(loop.var.name, trips)
        self._renamed.scalars[loop.var] = trips - 1 - var.expr if dependence or doubts else var.expr
        self._writer.emit(ir.Loop(var, trips, self._nested(loop.body), loop.label, loc=loop.loc))
        if not dependence:
            self._unordered.add(var)

    def _now(self, tile: ir.Tile) -> ir.Tile:
        """Returns the latest replay of `tile`."""
        replayed: ir.Tile = self._renamed.objects[tile]
        return replayed

    def _adjoint(self, carrier: Carrier) -> ir.Buffer:
        if carrier not in self._adjoints:
            now, depth = self._renamed.objects.get(carrier, carrier), self._depth_of(carrier)
            name = derived("grad", _name_of(carrier))
            self._adjoints[carrier] = self._local(ir.Buffer(name, wide(carrier.dtype), as_exprs(now.shape)), depth, now)
        return self._adjoints[carrier]

    def _depth_of(self, carrier: Carrier) -> int:
        return self._depths[carrier] if isinstance(carrier, ir.Tile) else self._replay.depths[carrier]

    def _local(self, buffer: ir.Buffer, depth: int, like: Carrier) -> ir.Buffer:
        with self._writer.inside(self._preludes[depth]):
            return self._writer.create(buffer, like)

    def _ref(self, node: ir.Load | ir.Store) -> ir.Ref:
        """The adjoint, in the shape through which the node looks at its buffer."""
        if node.ref.dtype is not node.ref.buffer.dtype:
            raise refusal("memory that is seen as another dtype", node.loc)
        adjoint = self._adjoint(node.ref.buffer)
        return ir.Ref(adjoint, adjoint.dtype, self._renamed(node).ref.shape)

    def _store(self, original: ir.Store) -> None:
        writer, store, ref = self._writer, self._renamed(original), self._ref(original)
        if original.value in self._active:
            g = writer.load(ref, store.index, store.value, store.lookups).to(wide(ref.dtype))
            if reach(ref) != ref.shape:  # rows past those declared can be read, and were not written
                g = indexing.where_within(g, store.index[:1], ref.shape[:1], store.lookups)
            if store.mode == "set" and not is_injective(store):
                g = g.only_if(self._is_last(g, store, ref, self._replay.depths[original.ref.buffer]))
        if store.mode == "set" and original.ref.buffer not in self._kept:
            zeros = writer.emit(ir.Fill(ref.dtype, store.value.shape, store.value.valid, 0.0))
            writer.emit(ir.Store(ref, store.index, zeros, "set", store.lookups))
        if original.value in self._active:
            self._add(original.value, g)

    def _is_last(self, g: TileValue, store: ir.Store, ref: ir.Ref, depth: int) -> TileValue:
        """Returns a mask of the elements that `store` does not itself overwrite, found by storing their numbers."""
        numbers = g.position(ir.flatten(ir.axes(g.shape), g.shape))
        if ref.buffer not in self._lasts:
            self._lasts[ref.buffer] = self._local(
                ir.Buffer(derived("temporary"), INT64, ref.buffer.shape), depth, ref.buffer
            )
        places = ir.Ref(self._lasts[ref.buffer], INT64, ref.shape)
        self._writer.emit(ir.Store(places, store.index, numbers.tile, "set", store.lookups))
        return self._writer.load(places, store.index, g.tile, store.lookups).eq(numbers)

    def _pass_on(self, tile: ir.Tile, g: TileValue) -> None:
        """Propagates `g`, the gradient of `tile`, to its operands."""
        now = self._now(tile)
        if fault := fault_at(tile, self._is_forward):
            raise GradientError(RuntimeError(f"{fault}\n{tile.loc.render()}"))
        if isinstance(tile, ir.Load):
            self._add_at(tile, ir.axes(tile.shape), (), g, is_own=True)
        elif isinstance(tile, ir.Remap) and isinstance(now, ir.Remap):
            self._through_view(tile.source, now, g)
        else:
            for number, operand in enumerate(operands(tile)):
                if operand not in self._active:
                    continue
                if isinstance(now, ir.Matmul):
                    product = rules.matmul_gradient(now, number, g, self._supports.of(g.tile))
                    self._supports.inherit(product, g, summed=len(g.shape) - 1 - number)
                    self._add(operand, product)
                elif share := rules.operand_gradient(now, number, g):
                    if isinstance(now, ir.Elementwise):
                        self._supports.inherit(share, g)
                    self._add(operand, share)

    def _through_view(self, source: ir.Tile, view: ir.Remap, g: TileValue) -> None:
        index, may_invert = view.index, self._is_here(source) and not view.lookups
        g = indexing.without_broadcasts(g, index, view.lookups)
        whole = indexing.inverted(g, view.source, index) if may_invert else None
        if not whole and not view.lookups:
            g, index = indexing.without_divisions(g, index)
            g = indexing.without_broadcasts(g, index, ())
            whole = indexing.inverted(g, view.source, index) if may_invert else None
        if whole:
            self._add(source, whole)
        else:
            self._add_at(source, index, view.lookups, g)

    def _is_here(self, tile: ir.Tile) -> bool:
        return self._depths[tile] == len(self._preludes) - 1

    def _add(self, tile: ir.Tile, g: TileValue) -> None:
        if tile not in self._active:
            return
        is_broadcast = isinstance(tile, ir.Remap) and tile.source.elements < tile.elements
        if self._is_here(tile):
            self._shares[tile].append(g)
        elif is_broadcast:  # which is cheaper to sum at once than to keep
            self._pass_on(tile, g)
        else:
            self._add_at(tile, ir.axes(tile.shape), (), g, is_own=False)

    def _add_at(
        self, tile: ir.Tile, index: ir.Index, lookups: tuple[ir.Tile, ...], g: TileValue, is_own: bool = False
    ) -> None:
        """Adds `g` to the gradient of `tile[index]`.

        For a load of an input, or if `is_own`, that is the buffer's adjoint.
        """
        while isinstance(tile, ir.Cast) and wide(tile.source.dtype) is g.dtype:
            tile = tile.source
        if not (isinstance(tile, ir.Load) and (is_own or not (tile.ref.buffer in self._written or tile.lookups))):
            self._writer.emit(ir.Store(self._adjoint(tile).ref, index, g.tile, "add", lookups))
            return
        load, ref = self._renamed(tile), self._ref(tile)
        if index != ir.axes(load.shape) or g.valid != load.valid:
            is_bounded_alike = load.valid == load.ref.shape == reach(load.ref) and load.index == ir.axes(load.shape)
            g = g if is_bounded_alike else indexing.where_within(g, index, load.valid, lookups)
        index = tuple(at.substitute(ir.bind_axes(load.shape, index)) for at in load.index)
        lookups = lookups or load.lookups
        g = indexing.without_broadcasts(g, index, lookups)
        self._writer.emit(ir.Store(ir.Ref(ref.buffer, ref.dtype, reach(ref)), index, g.tile, "add", lookups))
