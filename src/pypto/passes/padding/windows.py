"""Finds which stretch of which tensor each axis of a tile comes from.

That tells an accumulator from other sums. In `x[0:4] + x[4:8]` and `total + x[i : i + 4]` the operands are different
windows on one tensor, so the result holds data where either does. In `bias + x[0:4]` it holds data where both do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, Expr, Var, as_expr
from pypto.ir.traverse import operands, variables_of
from pypto.passes.padding.markers import AllData

WHOLE, VARIOUS = Var("whole").expr, Var("various").expr


class Window(NamedTuple):
    """A stretch of one axis of a tensor. A field is `VARIOUS` if combined windows differ in it."""

    start: Expr
    valid: Expr  # `WHOLE` if it is sure to fill the tile


Origin = tuple[ir.Buffer | None, int]  # an axis of a tensor
POSITIONS: Origin = None, 0  # what a kernel counts for itself, as in `arange`
AxisWindows = dict[Origin, Window]


def axes_in(at: Expr, shape: ir.Shape) -> list[int]:
    """The axes of a tile of `shape` that an index walks along."""
    return [number for number, extent in enumerate(shape) if extent > 1 and ir.axis(number, extent) in at.vars]


def base_of(at: Expr) -> Expr:
    """An index without its terms that move within the tile."""
    return at.split(frozenset(var for var in at.vars if isinstance(var, ir.Placeholder)))[1]


def index_in_buffer(access: ir.Load | ir.Store) -> ir.Index:
    """The index in the shape of the buffer, rather than in that of an in-place reshape."""
    seen, own = access.ref.shape, access.ref.buffer.shape
    return access.index if seen == own else ir.unflatten(ir.flatten(access.index, seen), own)


def _merged(parts: Iterable[AxisWindows]) -> AxisWindows:
    result: AxisWindows = {}
    for part in parts:
        if not result:
            result = part
        elif changed := {origin: new for origin, new in part.items() if result.get(origin) != new}:
            result = result | {origin: _either(result.get(origin, new), new) for origin, new in changed.items()}
    return result


def _common(a: AxisWindows, b: AxisWindows) -> set[Origin]:
    return (a.keys() & b.keys()) - {POSITIONS}


def _either(a: Window, b: Window) -> Window:
    return Window(*(x if x == y else VARIOUS for x, y in zip(a, b, strict=True)))


class Windows:
    """The windows of each tile, by axis.

    A local has those of all that is ever moved into it. `value` gives an expression's simplest form.
    """

    def __init__(self, body: ir.Block, value: Callable[[Expr], Expr]) -> None:
        self._value = value
        self._of: dict[ir.Tile | ir.Buffer, list[AxisWindows]] = {}
        self._homes: dict[ir.Buffer, list[ir.Loop]] = {}  # the loops around each local's first move
        self._stored, self._inner = set[ir.Buffer](), dict[ir.Loop, set[Var]]()
        self.extend(body)

    def extend(self, body: ir.Block) -> None:
        """Takes in more of the program."""
        for buffer in (node.ref.buffer for node in ir.walk(body) if isinstance(node, ir.Store)):
            self._stored.add(buffer)
            self._of.pop(buffer, None)
        self._inner |= {node: variables_of([node]) for node in ir.walk(body) if isinstance(node, ir.Loop)}
        self._is_stale = True
        while self._is_stale:
            self._is_stale, self._read = False, set[ir.Buffer]()
            self._block(body, [])

    def is_uniform(self, tile: ir.Tile, axis: int) -> bool:
        """Whether `tile` is a constant or a broadcast along the axis."""
        return not self._of[tile][axis]

    def differ(self, a: ir.Tile, b: ir.Tile, axes: tuple[int, int]) -> bool:
        """Whether `a` and `b` may be different windows on one tensor."""
        first, second = self._of[a][axes[0]], self._of[b][axes[1]]
        return any(first[x] != second[x] or VARIOUS in first[x] for x in _common(first, second))

    def share_a_tensor(self, a: ir.Tile, b: ir.Tile, axis: int) -> bool:
        """Whether some tensor went into both."""
        return bool(_common(self._of[a][axis], self._of[b][axis]))

    def are_shifts(self, a: ir.Tile, b: ir.Tile, axis: int) -> bool:
        """Whether `a` and `b` are windows that overlap, as in the differences `x[0:8] - x[1:9]`."""
        first, second = self._of[a][axis], self._of[b][axis]
        distances = (first[x].start - second[x].start for x in _common(first, second))
        return any(each.is_const and 0 < abs(each.const) < a.shape[axis] for each in distances)

    def partial(self, tile: ir.Tile, axis: int) -> set[Origin]:
        """The tensors whose end may cut the axis short."""
        return {origin for origin, window in self._of[tile][axis].items() if window.valid != WHOLE} - {POSITIONS}

    def _block(self, block: ir.Block, loops: list[ir.Loop]) -> None:
        for node in block:
            if isinstance(node, ir.Tile):
                self._of[node] = self._tile(node)
            elif isinstance(node, AllData) and not node.is_checked:
                self._of[node.tile] = self._restated(node.tile)
            elif isinstance(node, ir.Move) and node.buffer not in self._stored:
                self._move(node, loops)
            for inner in ir.blocks_of(node):
                self._block(inner, [*loops, node] if isinstance(node, ir.Loop) else loops)

    def _move(self, move: ir.Move, loops: list[ir.Loop]) -> None:
        home = self._homes.setdefault(move.buffer, loops)
        varying = next((self._inner[loop] for loop in loops if loop not in home), set())
        self._is_stale |= self.carry(move.value, move.buffer, varying.__contains__) and move.buffer in self._read

    def carry(self, tile: ir.Tile, holder: ir.Tile | ir.Buffer, varies: Callable[[Var], bool]) -> bool:
        """Adds the windows that `tile` has in any iteration to those of `holder`. Returns whether that changed them."""

        def carried(window: Window) -> Window:
            return Window(*(VARIOUS if any(map(varies, each.vars)) else each for each in window))

        new = [{origin: carried(window) for origin, window in axis.items()} for axis in self._of[tile]]
        old = self._of.get(holder, new)
        self._of[holder] = [_merged(pair) for pair in zip(old, new, strict=True)]
        return self._of[holder] != old

    def _valid(self, tile: ir.Tile, axis: int) -> Expr:
        valid = self._value(tile.valid[axis])
        return WHOLE if valid == as_expr(tile.shape[axis]) else valid

    def _restated(self, tile: ir.Tile) -> list[AxisWindows]:
        return [
            {origin: window._replace(valid=self._valid(tile, number)) for origin, window in axis.items()}
            if not tile.valid[number].is_const
            else axis
            for number, axis in enumerate(self._of[tile])
        ]

    def _tile(self, tile: ir.Tile) -> list[AxisWindows]:
        given = [self._of[each] for each in operands(tile)]
        match tile:
            case ir.Fill():
                return [{} for _ in tile.shape]
            case ir.Position():
                walked = axes_in(tile.value, tile.shape)
                return [{POSITIONS: Window(ZERO, WHOLE)} if axis in walked else {} for axis in range(len(tile.shape))]
            case ir.Load():
                self._read.add(buffer := tile.ref.buffer)
                if buffer in self._of and tile.dtype is buffer.dtype:
                    found = self._indexed(tile, index_in_buffer(tile), self._of[buffer])
                else:
                    fresh: list[AxisWindows] = [
                        {(buffer, number): Window(ZERO, WHOLE)} for number in range(len(tile.index))
                    ]
                    found = self._indexed(tile, tile.index, fresh, is_cut=True)
                return [_merged(parts) for parts in zip(found, *given, strict=True)]
            case ir.Remap():
                found = self._indexed(tile, tile.index, given[0])
                return [_merged(parts) for parts in zip(found, *given[1:], strict=True)]
            case ir.Reduce():
                return [{} if number == tile.axis else axis for number, axis in enumerate(given[0])]
            case ir.Matmul():
                a, b = given
                return [*map(_merged, zip(a[:-2], b[:-2], strict=True)), a[-2], b[-1]]
        return [_merged(parts) for parts in zip(*given, strict=True)]

    def _indexed(
        self, tile: ir.Tile, index: ir.Index, source: list[AxisWindows], is_cut: bool = False
    ) -> list[AxisWindows]:
        parts: list[list[AxisWindows]] = [[] for _ in tile.shape]
        for at, windows in zip(index, source, strict=True):
            base = self._value(base_of(at))
            for axis in axes_in(at, tile.shape):
                valid = self._valid(tile, axis) if is_cut else None
                shifted = {x: Window(_shifted(w.start, base), valid or w.valid) for x, w in windows.items()}
                parts[axis].append(shifted)
        return [_merged(each) for each in parts]


def _shifted(start: Expr, base: Expr) -> Expr:
    return VARIOUS if start == VARIOUS or (start + base).is_large else start + base
