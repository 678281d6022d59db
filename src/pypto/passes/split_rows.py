"""Cuts a chain such as matmul, softmax, matmul into blocks of rows, so that the wide tiles in it are never whole.

The chain becomes loops over the first matmul's batches and blocks of rows. Each element is computed as before.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Var, as_exprs
from pypto.ir.extents import Size, nominal, nominal_count
from pypto.ir.names import derived
from pypto.ir.opcodes import OPCODES
from pypto.ir.traverse import BlockRewriter, operands, read_in
from pypto.passes.copies import zero_local
from pypto.passes.dead_code import rewritten
from pypto.passes.disjointness import is_injective
from pypto.passes.retile import operand_axes, tile_of
from pypto.passes.slicing import Box, Side, Slicer, box_shape, whole_box
from pypto.passes.tuning import BlockSizes, Tuning
from pypto.passes.visible_keys import VisibleKeys

_MAX_CHAIN, _MAX_BORROWED = 128, 64  # tiles of a chain, and others that its blocks compute: the pass stays linear
_CHEAP = 2  # instructions of an operation that each batch may repeat, as it does those of a shared mask


class Cut(NamedTuple):
    """An axis along which a chain is cut: its rows, or the batch axis of this number."""

    axis: int | None
    extent: Size


Cuts = tuple[Cut | None, ...]  # for each axis of a tile


def split_rows(program: ir.Program, tuning: Tuning) -> ir.Program:
    return split_chains(program, tuning.blocks)


def split_chains(program: ir.Program, sizes: BlockSizes, clears_exits: bool = False) -> ir.Program:
    """Returns `program` with its chains cut into blocks of `sizes`.

    `clears_exits` zeroes the locals that the blocks fill, so that `optimise` can see that no loop carries them.
    """
    nests, replaced = defaultdict[ir.Node, list[BlockLoops]](list), set[ir.Node]()
    for block in ir.all_blocks(program.body):
        finder = ChainFinder(block, sizes)
        for chain in finder.chains():
            replaced.update(chain.sinks)
            for last, results in finder.nests(chain):
                nests[last].append(BlockLoops(chain, results, finder.taken, sizes))
    shared = set[ir.Buffer]()  # the locals that the blocks fill, until the loop around takes them for its own

    class Splitter(BlockRewriter):
        def rewrite(self, original: ir.Node) -> ir.Block:
            """The chains' own tiles stay, and turn out dead."""
            result = [] if original in replaced else [self.copy(original)]
            if result and isinstance(loop := result[0], ir.Loop):
                loop.private |= (own := shared & read_in(loop.body))
                shared.difference_update(own)
            for nest in nests.get(original, ()):
                for load in nest.loads.values() if clears_exits else ():
                    result += zero_local(load.ref.buffer, load.loc)
                result += [*self.block(nest.nodes), *nest.loads.values()]
                self.renamed.objects.update(nest.loads.items())
                shared.update(load.ref.buffer for load in nest.loads.values())
            return result

    return rewritten(program, Splitter()) if nests else program


class Chain(NamedTuple):
    matmul: ir.Matmul
    axis: int  # of the matmul's rows, -2. It is -1 where the scores are transposed
    cuts: dict[ir.Tile, Cuts]  # of the matmul, and of what follows from it row by row
    sinks: list[ir.Store | ir.Check]  # that are done block by block too
    exits: dict[ir.Tile, int]  # the tiles that other nodes need, each with the place of the first of those
    height: int = 0  # of a block

    @property
    def columns(self) -> int:
        return nominal(self.matmul.shape[-3 - self.axis])


class ChainFinder:
    """Finds the chains of one block of nodes. A node's *place* is its number there."""

    def __init__(self, block: ir.Block, sizes: BlockSizes) -> None:
        self._block, self._sizes = block, sizes
        large = (x for x in block if isinstance(x, ir.Matmul) and _bytes(x) > 2 * sizes.bytes)
        self._matmuls = [x for x in large if sizes.cuts_static or not any(isinstance(n, int) for n in x.shape[-2:])]
        self._places = {node: place for place, node in enumerate(block if self._matmuls else ())}
        self._users: dict[ir.Tile, set[int]] = defaultdict(set)
        for node, place in self._places.items():
            for tile in (tile for inner in ir.walk([node]) for tile in operands(inner)):
                self._users[tile].add(place)
        self.taken: set[ir.Tile] = set()

    def chains(self) -> list[Chain]:
        found = []
        for matmul, axis in ((x, axis) for x in self._matmuls for axis in (-2, -1) if x not in self.taken):
            chain = self._follow(matmul, axis)
            if height := _height(chain, self._sizes):
                found.append(chain._replace(height=height))
                self.taken.update(chain.cuts)
        return found

    def _follow(self, matmul: ir.Matmul, axis: int) -> Chain:
        """Returns the chain up to the first node that needs more than a block of it.

        A large chain goes on past a node that needs only narrow tiles, such as the row sums, if wide ones are to come.
        """
        batches = [Cut(n, size) if size > 1 else None for n, size in enumerate(matmul.shape[:-2])]
        rows = Cut(None, matmul.shape[axis]) if matmul.shape[axis] > 1 else None
        first = (*batches, rows, None) if axis == -2 else (*batches, None, rows)
        chain, users = Chain(matmul, axis, {matmul: first}, [], {}), self._users
        waiting, of_wide, inside = sorted(users[matmul]), set(users[matmul]), set[int]()
        while waiting and len(chain.cuts) < _MAX_CHAIN:
            if (place := heapq.heappop(waiting)) in inside:
                continue
            if isinstance(node := self._block[place], ir.Check):
                chain.sinks.append(node)
            elif isinstance(node, ir.Tile) and node not in self.taken and (own := _passed_on(node, chain)):
                chain.cuts[node] = own
                for user in users[node]:
                    heapq.heappush(waiting, user)
                of_wide |= users[node] if _is_wide(node, matmul) else set()
            elif place not in of_wide and place < max(of_wide) and self._sizes.is_large(matmul):
                continue
            else:
                if isinstance(node, ir.Store) and is_injective(node):  # so the order of the blocks cannot show
                    chain.sinks.append(node)
                    inside.add(place)
                break
            inside.add(place)
        return chain._replace(exits={tile: min(others) for tile in chain.cuts if (others := users[tile] - inside)})

    def nests(self, chain: Chain) -> Iterator[tuple[ir.Node, list[ir.Node]]]:
        """Yields the exits and sinks that share loops, and the node that those follow.

        There is one such list, unless an exit is needed before another can be computed. Each computes the matmul.
        """
        left: list[ir.Node] = sorted([*chain.exits, *chain.sinks], key=self._places.__getitem__)
        while left:
            due = min((chain.exits[x] for x in left if isinstance(x, ir.Tile)), default=len(self._block))
            ready, alike = [x for x in left if self._places[x] < due], defaultdict(list)
            for node in ready:
                alike[frozenset(chain.cuts[tile_of(node)])].append(node)
            yield from ((ready[-1], results) for results in alike.values())
            left = left[len(ready) :]


def _passed_on(tile: ir.Tile, chain: Chain) -> Cuts | None:
    """Returns how `tile` is cut, if each of its blocks needs only the same block of its operands in the chain."""
    known = {number: chain.cuts[x] for number, x in enumerate(operands(tile)) if x in chain.cuts}
    is_narrow = isinstance(tile, ir.Matmul) and (len(known) > 1 or nominal(tile.a.shape[-1]) < chain.columns)
    if is_narrow or isinstance(tile, ir.Load):  # nothing wide is left to save
        return None
    found = {_through(tile, number, cuts) for number, cuts in known.items()}
    return found.pop() if len(found) == 1 else None


def _through(tile: ir.Tile, number: int, cuts: Cuts) -> Cuts | None:
    """Returns the cuts of `tile` that go with those of its operand of this number, unless one has none."""
    if isinstance(tile, ir.Remap) and not number:
        return _through_view(tile, cuts)
    axes = (operand_axes(tile, axis)[number] for axis in range(len(tile.shape)))
    own = tuple(None if axis is None else cuts[axis] for axis in axes)
    return own if {*cuts} - {None} <= {*own} else None


def _through_view(view: ir.Remap, source_cuts: Cuts) -> Cuts | None:
    """Returns the cuts of `view`, if each of its source's survives. Batch axes may be merged or split."""
    own = list(zip(ir.axes(view.shape), view.shape, strict=True))
    entries = list(zip(view.index, view.source.shape, strict=True))
    kept = {entry: cut for entry, cut in zip(entries, source_cuts, strict=True) if cut}
    merged = {entry: cut for entry, cut in kept.items() if entry not in own}
    mentioned = frozenset().union(*(at.vars for at, _ in merged))
    new = {entry: Cut(n, entry[1]) for n, entry in enumerate(own) if entry[0].vars & mentioned}
    is_apart = all(mentioned.isdisjoint(entry[0].vars) for entry in entries if entry not in merged)
    is_same_count = math.prod(size for _, size in new) == math.prod(size for _, size in merged)
    if not (is_apart and is_same_count) or any(cut.axis is None for cut in merged.values()):
        return None
    cuts = (kept.get(entry) or new.get(entry) for entry in own)
    return tuple(cut._replace(axis=n) if cut and cut.axis is not None else cut for n, cut in enumerate(cuts))


def _bytes(tile: ir.Tile) -> int:
    return tile.elements * tile.dtype.bytes


def _is_wide(tile: ir.Tile, matmul: ir.Matmul) -> bool:
    return 2 * tile.elements > matmul.elements


def _height(chain: Chain, sizes: BlockSizes) -> int | None:
    """Returns the rows of a block, or None unless blocks pay."""
    matmul, rows, columns = chain.matmul, nominal(chain.matmul.shape[chain.axis]), chain.columns
    if not (chain.sinks or chain.exits) or 2 * sum(map(_bytes, chain.exits)) > _bytes(matmul):
        return None
    later = [tile for tile in chain.cuts if isinstance(tile, ir.Matmul) and tile is not matmul]
    swept = [tile.source for tile in chain.cuts if isinstance(tile, ir.Reduce | ir.Scan | ir.Sort)]
    if not (later or (swept and columns > sizes.epilogue_columns)):  # else it is the matmul's epilogue
        return None
    # Each block reads the right operands again, and they have this many elements for each column.
    depth = nominal(matmul.a.shape[-1] + sum(x.shape[-1 if x.a in chain.cuts else -2] for x in later))
    is_faster = depth <= sizes.cached_depth and chain.axis == -2
    is_attention = later and depth < 2 * columns and any(_is_wide(tile, matmul) for tile in swept)
    is_quadratic = is_attention or rows * columns > 2 * (rows + columns) * depth
    if not (is_faster or (is_quadratic and _bytes(matmul) > 8 * sizes.bytes)):
        return None
    row_bytes = columns * matmul.dtype.bytes
    wanted = max(sizes.bytes // row_bytes, sizes.least_rows, min(depth // 2, sizes.most_rows))
    if not isinstance(matmul.shape[chain.axis], int):
        return math.ceil(wanted / sizes.row_multiple) * sizes.row_multiple
    if rows >= 2 * wanted:
        return min(math.ceil(rows / (rows // wanted) / sizes.row_multiple) * sizes.row_multiple, rows)
    return rows if math.prod(matmul.shape[:-2]) > 1 and sizes.bytes // 32 <= rows * row_bytes else None


class BlockLoops:
    """Builds the loops that give some of a chain's exits and sinks. `loads` read the exits back afterwards."""

    def __init__(self, chain: Chain, results: list[ir.Node], taken: set[ir.Tile], sizes: BlockSizes) -> None:
        self._chain, self._taken, self._sizes, self._borrowed = chain, taken, sizes, 0
        self._factors = {x for tile in chain.cuts if isinstance(tile, ir.Matmul) for x in operands(tile)}
        self.loads: dict[ir.Tile, ir.Load] = {}
        tiles, slicer = list(map(tile_of, results)), Slicer(self._is_recomputed)
        sides, loops = dict[Cut | None, Side](), list[ir.Loop]()
        for cut in sorted(filter(None, chain.cuts[tiles[0]]), key=lambda cut: (cut.axis is None, cut.axis)):
            if (size := chain.height if cut.axis is None else 1) < cut.extent:
                trips = (ex.maximum(*(x.valid[chain.cuts[x].index(cut)] for x in tiles)) + (size - 1)) // size
                loops.append(ir.Loop(var := Var.below("block", trips), trips, [], loc=chain.matmul.loc))
                sides[cut] = Side(var.expr * size, size)
        keys = VisibleKeys(chain.matmul, chain.cuts, slicer.nodes)
        # An earlier nest of several may come before the values are computed, and a wide result needs every key.
        is_alone = len(results) == len(chain.exits) + len(chain.sinks)
        may_skip = is_alone and sizes.skips_hidden_keys and not any(_is_wide(tile, chain.matmul) for tile in tiles)
        if may_skip and any(cut and cut.axis is None for cut in sides):
            slicer.limits = dict.fromkeys(keys.limited, keys.seen_from)
        for result, tile in zip(results, tiles, strict=True):
            box = tuple(map(sides.get, chain.cuts[tile], whole_box(tile)))
            slicer.append(self._kept(result) if isinstance(result, ir.Tile) else result, box)
        self.nodes, private = slicer.nodes, frozenset[ir.State](keys.locals)
        for loop in reversed(loops):
            loop.body, loop.private, self.nodes, private = self.nodes, private, [loop], frozenset()
        self.nodes[:0] = keys.ahead

    def _kept(self, tile: ir.Tile) -> ir.Store:
        ref, index = ir.Buffer(derived("temporary"), tile.dtype, as_exprs(tile.shape)).ref, ir.axes(tile.shape)
        self.loads[tile] = ir.Load(tile.dtype, tile.shape, tile.valid, ref, index, loc=tile.loc)
        return ir.Store(ref, index, tile, loc=tile.loc)

    def _is_recomputed(self, tile: ir.Tile, box: Box) -> bool:
        """Whether each block computes its own part of `tile`: the chain, and what is as wide, such as a mask."""
        chain, elements = self._chain, nominal_count(box_shape(box))
        if tile in chain.cuts or isinstance(tile, ir.Fill):
            return True
        if isinstance(tile, ir.Load) or tile in self._taken:
            return False
        if tile in self._factors:  # only its transposes and reshapes, which one batch at a time needs less memory for
            is_view = isinstance(tile, ir.Remap) and not tile.lookups and _bytes(tile) == _bytes(tile.source)
            self._factors.update(operands(tile) if is_view else ())
            return is_view and self._may_borrow()
        if elements < chain.height * chain.columns:
            is_column = (elements, tile.shape[-1]) == (chain.height, 1)
            return is_column and self._sizes.is_large(chain.matmul) and self._may_borrow()
        if isinstance(tile, ir.Matmul):
            if nominal(tile.a.shape[-1]) > chain.columns:
                return False
            is_cheap = tile.elements == chain.matmul.elements  # no batch repeats it
        else:
            is_cheap = OPCODES[tile.opcode].cost <= _CHEAP if isinstance(tile, ir.Elementwise) else True
        if not (self._sizes.is_large(tile) or (is_cheap and not isinstance(tile, ir.Sort))):
            return False
        self._factors.update(operands(tile) if isinstance(tile, ir.Matmul) else ())
        return self._may_borrow()

    def _may_borrow(self) -> bool:
        self._borrowed += 1
        return self._borrowed <= _MAX_BORROWED
