"""`p[:] = v`, where `p` is a parameter of another size than `v`: what fits is stored, and `p` then reads as `v`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr, as_exprs
from pypto.ir.nodes import Index, Shape, Tile
from pypto.language import tiles
from pypto.language.recording import note_extension, warn
from pypto.language.tensor.margins import Margins
from pypto.language.tensor.storage import Memory, Storage
from pypto.language.tensor.variable import Variable


def after_move(target: Memory | Resized, source: Storage) -> Storage:
    """Returns the storage that a parameter has once `source` has been moved into its memory."""
    memory = target.memory if isinstance(target, Resized) else target
    resized = _resized(memory, source)
    if resized and isinstance(target, Resized) and resized.shape == target.shape:
        target.value.assign(resized.value.peek(), memory.dtype)  # which a loop carries, and a branch merges
        return target
    return resized or memory


def _resized(memory: Memory, source: Storage) -> Resized | None:
    """Returns the resized parameter, or None if the value is of its size or is to be stored in row-major order."""
    surplus = ex.product(memory.shape) - ex.product(source.shape)
    if not source.is_static or surplus == ex.ZERO:
        return None
    tile = source.read()
    lacking = ex.product(memory.shape) - ex.product(memory.recorder.state(Margins).stored_in(memory.shape, tile).valid)
    differs = surplus.is_const and (lacking.low > 0 or lacking.high < 0)
    if lacking == ex.ZERO or (len(source.shape) != len(memory.shape) and not differs):
        return None
    resized = Resized(memory, tiles.cast(tile, memory.dtype))
    if differs:
        resized.warn_once()
    return resized


class Resized(Storage):
    """The parameter, with the shape of the value. What lies in its memory is read there, and the rest from the value.

    So writes through other names for that memory still show. It lasts as long as the move is sure to have run, and
    until a store outside the value's shape shows that the program means the whole parameter again.
    """

    def __init__(self, memory: Memory, tile: Tile) -> None:
        self.name, self.recorder, self.memory = memory.name, memory.recorder, memory
        self.value = Variable.of(tile, tile.dtype, self.name)
        self._loc, self._has_warned, self._has_ended = self.recorder.here(), False, False

    def in_force(self) -> Storage:
        closed = self.value.home.outward(until=self.recorder.region)
        has_run = all(region.always_runs and not region.is_one_path for region in closed)
        return self if has_run and not self._has_ended else self.memory

    def warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            note_extension("resizing_move")
            warn(
                f"a value of shape {list(self.shape)} is moved into `{self.name}`, of shape {list(self.memory.shape)}. "
                f"Only what fits is written, and `{self.name}` then reads as that value. Write a slice, as in "
                f"`{self.name}[0:] = ...`, broadcast with pypto.expand_clone, or keep the value under another name",
                self._loc,
            )

    @property
    def dtype(self) -> DataType:
        return self.memory.dtype

    @property
    def shape(self) -> Index:
        return self.value.shape

    def valid(self) -> Index:
        return self.value.valid()

    def _keeps_places(self) -> Expr:
        """Returns 1 if each element that was stored lies at its own index, and 0 if they went in row-major order."""
        mine, theirs = self.shape, self.memory.shape
        if len(mine) != len(theirs):
            return ex.ZERO
        return 1 - self.memory.changes_layout(mine, self.valid())

    def load(self, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = ()) -> Tile:
        self.warn_once()
        if lookups:
            return tiles.remap(self.read(), shape, valid, index, lookups)
        beyond = self.value.load(shape, valid, index)
        if (keeps_places := self._keeps_places()) == ex.ZERO:
            return beyond
        bounds = [keeps_places - 1, *self.memory.ref.bounds(index, writing=False)]
        tests = (tiles.apply("ge", tiles.position(bound, shape, valid), 0) for bound in bounds)
        fits = functools.reduce(functools.partial(tiles.apply, "and"), tests)
        return tiles.apply("where", fits, self.memory.load(shape, valid, index), beyond)

    def element(self, index: Index) -> Expr:
        self.warn_once()
        if (keeps_places := self._keeps_places()) == ex.ZERO:
            return self.value.element(index)
        fits = ex.minimum(keeps_places, *map(ex.is_nonneg, self.memory.ref.bounds(index, writing=False)))
        return ex.select(fits, self.memory.element(index), self.value.element(index))

    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        same_rank = len(index) == len(self.memory.shape)
        (self.memory if same_rank else self.memory.alias(self.shape, self.dtype)).store(index, value, mode, lookups)
        if same_rank and not all(ex.proves_at_most(at, end - 1) for at, end in zip(index, self.shape, strict=True)):
            self._has_ended = True
        else:
            self.value.store(index, value, mode, lookups)

    def assign(self, value: Tile, dtype: DataType) -> None:
        self.memory.assign(value, dtype)
        if as_exprs(value.shape) == self.shape:
            self.value.assign(value, dtype)
        else:
            self._has_ended = True

    def alias(self, shape: Index, dtype: DataType) -> Storage:
        return self.memory.alias(shape, dtype)
