"""Cuts a chain such as product, softmax, product into blocks of rows, so that the wide tiles in it stay in cache.

The chain becomes loops over the first product's batches and blocks of rows. Each element is computed as before.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from typing import NamedTuple

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, Expr, Var, as_exprs
from pypto.ir.opcodes import OPCODES
from pypto.ir.traverse import Substitution, operands, with_blocks
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.target import Target

Cuts = tuple[int | None, ...]  # for each axis of a tile, the axis of the first product that it is cut along with

_CHEAP = 2  # instructions of an operation that each batch may repeat, as it does those of a shared mask


def split_rows(program: ir.Program, target: Target) -> ir.Program:
    renamed, chains = Substitution(), dict[ir.Node, Chain]()
    for block in [program.body, *(block for node in ir.walk(program.body) for block in ir.blocks_of(node))]:
        chains |= _chains_of(block, target)

    def visit(block: ir.Block, local: set[ir.Buffer]) -> ir.Block:
        """The chains' own tiles stay, and turn out dead."""
        result = ir.Block()
        for original in block:
            chain = chains.get(original)
            if not (chain and original is chain.store):
                own = set[ir.Buffer]() if isinstance(original, ir.Loop) else local
                result.append(node := with_blocks(renamed(original), functools.partial(visit, local=own)))
                if isinstance(original, ir.Tile):
                    renamed.objects[original] = node
                elif isinstance(node, ir.Loop):
                    node.private |= own
            if chain:
                result += Blocks(chain, renamed).loops(local)
        return result

    return remove_dead_code(dataclasses.replace(program, body=visit(program.body, set()))) if chains else program


class Chain(NamedTuple):
    product: ir.Matmul
    cuts: dict[ir.Tile, Cuts]  # of the product, and of what follows from it row by row
    exits: list[ir.Tile]  # those that are needed afterwards
    store: ir.Store | None  # that can be done block by block too
    height: int = 0  # of a block


def _chains_of(block: ir.Block, target: Target) -> dict[ir.Node, Chain]:
    """Each by the node where it ends."""
    products = [x for x in block if isinstance(x, ir.Matmul) and _bytes(x) > 2 * target.block_bytes]
    users: dict[ir.Tile, set[ir.Node]] = defaultdict(set)
    for node in block if products else ():
        for tile in (tile for inner in ir.walk([node]) for tile in operands(inner)):
            users[tile].add(node)
    chains: dict[ir.Node, Chain] = {}
    taken: set[ir.Node] = set()
    for product in (x for x in products if x not in taken):
        chain = _follow(product, block[block.index(product) + 1 :], users, taken)
        if height := _height(chain, target):
            chains[chain.store or [*chain.cuts][-1]] = chain._replace(height=height)
            taken.update(chain.cuts)
    return chains


def _follow(product: ir.Matmul, rest: ir.Block, users: dict[ir.Tile, set[ir.Node]], taken: set[ir.Node]) -> Chain:
    """The chain ends at the first node that needs more than a block of it."""
    cuts: dict[ir.Tile, Cuts] = {
        product: (*(n if size > 1 else None for n, size in enumerate(product.shape[:-1])), None)
    }
    waiting, store = set(users[product]), None
    for node in (node for node in rest if node in waiting):
        if isinstance(node, ir.Store) and _is_plain(node):
            store = node
        if not isinstance(node, ir.Tile) or node in taken or not (own := _passed_on(node, cuts)):
            break
        if isinstance(node, ir.Matmul) and node.a.shape[-1] < product.shape[-1]:  # nothing wide is left to save
            break
        cuts[node] = own
        waiting |= users[node]
    return Chain(product, cuts, [tile for tile in cuts if users[tile] - cuts.keys() - {store}], store)


def _is_plain(store: ir.Store) -> bool:
    """Whether each element has a place of its own, so that the order of the blocks cannot show."""
    places = {at.split(frozenset(ir.bind_axes(store.value.shape, store.value.valid)))[0] for at in store.index}
    return not store.lookups and places >= set(ir.axes(store.value.shape)) - {ZERO}


def _passed_on(tile: ir.Tile, known: dict[ir.Tile, Cuts]) -> Cuts | None:
    """How `tile` is cut, if each of its blocks needs only the same block of its operands in `known`."""
    first = next(operand for operand in operands(tile) if operand in known)
    cuts = known[first]
    if isinstance(tile, ir.Remap) and first is tile.source:
        along = {(at, size): cut for at, size, cut in zip(tile.index, first.shape, cuts, strict=True)}
        cuts = tuple(along.get(each) for each in zip(ir.axes(tile.shape), tile.shape, strict=True))
    if isinstance(tile, ir.Matmul) and tile.b in known:
        return None
    needed = _operand_cuts(tile, cuts)
    return cuts if needed and all(known.get(operand, each) == each for operand, each in needed) else None


def _operand_cuts(tile: ir.Tile, cuts: Cuts) -> list[tuple[ir.Tile, Cuts]] | None:
    """What a block of `tile` is computed from; None if it cannot be computed by itself."""
    match tile:
        case ir.Remap(source=source):
            along = dict(zip(zip(ir.axes(tile.shape), tile.shape, strict=True), cuts, strict=True))
            behind = tuple(along.get(each) for each in zip(tile.index, source.shape, strict=True))
            return [(source, behind), *((lookup, cuts) for lookup in tile.lookups)]
        case ir.Matmul() if cuts[-1] is None:
            return [(tile.a, cuts), (tile.b, (*cuts[:-2], None, None))]
        case ir.Reduce() if tile.axis < len(cuts) - 1:
            return None
        case ir.Reduce() | ir.Scan() | ir.Sort() if cuts[-1] is None:
            return [(tile.source, cuts)]
        case ir.Elementwise() | ir.Cast() | ir.Bitcast() | ir.Fill() | ir.Position():
            return [(operand, cuts) for operand in operands(tile)]
    return None


def _bytes(tile: ir.Tile) -> int:
    return math.prod(tile.shape) * tile.dtype.bytes


def _height(chain: Chain, target: Target) -> int | None:
    """The rows of a block; None unless blocks pay."""
    product = chain.product
    *batches, rows, columns = product.shape
    later = [tile for tile in chain.cuts if isinstance(tile, ir.Matmul) and tile is not product]
    is_swept = any(isinstance(tile, ir.Reduce | ir.Scan | ir.Sort) for tile in chain.cuts)
    if not (later or (is_swept and columns > target.whole_row_columns)):  # else it is the product's epilogue
        return None
    if not (chain.store or chain.exits) or 2 * sum(map(_bytes, chain.exits)) > _bytes(product):
        return None
    # Each block reads the right operands again, and they have this many elements for each column.
    depth = product.a.shape[-1] + sum(tile.shape[-1] for tile in later)
    row_bytes = columns * product.dtype.bytes
    wanted = max(target.block_bytes // row_bytes, target.block_rows, depth // 2)
    if rows >= 2 * wanted and depth <= target.block_depth:
        return min(math.ceil(rows / (rows // wanted) / target.row_multiple) * target.row_multiple, rows)
    is_worth_a_loop = math.prod(batches) > 1 and target.block_bytes // 32 <= rows * row_bytes
    return rows if is_worth_a_loop and depth <= target.block_depth else None


class Blocks:
    """Builds the loops for one chain."""

    def __init__(self, chain: Chain, renamed: Substitution) -> None:
        self._chain, self._renamed, self._loc = chain, renamed, chain.product.loc
        self._results = dict.fromkeys([*chain.exits, *([chain.store.value] if chain.store else [])])
        self._sizes = dict(enumerate([*(1 for _ in chain.product.shape[:-2]), chain.height]))
        self._loops = {cut: self._loop(cut) for cut, size in self._sizes.items() if size < chain.product.shape[cut]}
        self._body: ir.Block = []
        self._blocks: dict[tuple[ir.Tile, Cuts], ir.Tile] = {}

    def _loop(self, cut: int) -> ir.Loop:
        extent = ex.maximum(*(tile.valid[self._chain.cuts[tile].index(cut)] for tile in self._results))
        trips = (extent + (self._sizes[cut] - 1)) // self._sizes[cut]
        return ir.Loop(Var.below("block", trips), trips, [], loc=self._loc)

    def loops(self, local: set[ir.Buffer]) -> ir.Block:
        """The loops, and then loads of the locals that they leave the exits in. Those are added to `local`."""
        loads = ir.Block()
        for tile in self._chain.exits:
            local.add(buffer := ir.Buffer("blocks", tile.dtype, as_exprs(tile.shape)))
            self._store(ir.Store(buffer.ref, ir.axes(tile.shape), tile, loc=tile.loc))
            loads.append(ir.Load(tile.dtype, tile.shape, tile.valid, buffer.ref, ir.axes(tile.shape), loc=tile.loc))
        if self._chain.store:
            self._store(self._chain.store)
        self._renamed.objects.update(zip(self._chain.exits, loads, strict=True))
        body = self._body
        for loop in reversed(self._loops.values()):
            loop.body, body = body, [loop]
        return body + loads

    def _store(self, store: ir.Store) -> None:
        cuts = self._chain.cuts[store.value]
        block = self._block(store.value, cuts)
        index = self._moved(store.index, store.value.shape, block.shape, cuts)
        self._body.append(dataclasses.replace(store, index=index, value=block))

    def _start(self, cut: int | None) -> Expr:
        return self._loops[cut].var.expr * self._sizes[cut] if cut is not None and cut in self._loops else ZERO

    def _moved(self, index: ir.Index, whole: ir.Shape, shape: ir.Shape, cuts: Cuts) -> ir.Index:
        """`index`, which is over the axes of a whole tile, over those of its block."""
        position = ir.bind_axes(whole, [at + self._start(cut) for at, cut in zip(ir.axes(shape), cuts, strict=True)])
        return tuple(at.substitute(position) for at in index)

    def _is_recomputed(self, tile: ir.Tile, cuts: Cuts) -> bool:
        """Whatever else is as wide as the product would otherwise lie whole in memory."""
        product = self._chain.product
        if tile in self._chain.cuts or isinstance(tile, ir.Fill):
            return True
        if tile.shape[-1] != product.shape[-1] or self._chain.cuts[product][-2] not in set(cuts) - {None}:
            return False
        if isinstance(tile, ir.Matmul):
            return math.prod(tile.shape) == math.prod(product.shape)
        return (
            OPCODES[tile.opcode].cost <= _CHEAP if isinstance(tile, ir.Elementwise) else not isinstance(tile, ir.Sort)
        )

    def _block(self, tile: ir.Tile, cuts: Cuts) -> ir.Tile:
        if set(cuts) == {None}:
            whole: ir.Tile = self._renamed.objects[tile]
            return whole
        if (tile, cuts) not in self._blocks:
            self._blocks[tile, cuts] = self._computed(tile, cuts)
            self._body.append(self._blocks[tile, cuts])
        return self._blocks[tile, cuts]

    def _computed(self, tile: ir.Tile, cuts: Cuts) -> ir.Tile:
        shape = tuple(size if cut is None else self._sizes[cut] for size, cut in zip(tile.shape, cuts, strict=True))
        valid = tuple(
            ex.clamp(extent - self._start(cut), size) if cut in self._loops else extent
            for extent, cut, size in zip(tile.valid, cuts, shape, strict=True)
        )
        needed = _operand_cuts(tile, cuts) if self._is_recomputed(tile, cuts) else None
        if needed is None:
            index = self._moved(ir.axes(tile.shape), tile.shape, shape, cuts)
            return ir.Remap(tile.dtype, shape, valid, self._renamed.objects[tile], index, loc=tile.loc)
        parts = [self._block(*each) for each in needed]
        match block := dataclasses.replace(tile, shape=shape, valid=valid):
            case ir.Position():
                (block.value,) = self._moved((block.value,), tile.shape, shape, cuts)
            case ir.Remap():
                moved = zip(self._moved(block.index, tile.shape, shape, cuts), needed[0][1], strict=True)
                block.index = tuple(at - self._start(cut) for at, cut in moved)
                block.source, block.lookups = parts[0], tuple(parts[1:])
            case ir.Matmul():
                block.a, block.b = parts
            case _:
                return Substitution(objects=dict(zip(operands(tile), parts, strict=True)))(block)
        return block
