"""A store at indices from data, with all its lanes and blocks in parallel. It must end as if done in order."""

from __future__ import annotations

from pypto.backends.maths import combine
from pypto.backends.triton.blocks import digits, reduced
from pypto.backends.triton.code import TlValue
from pypto.backends.triton.elements import Binding, Elements, all_of
from pypto.ir import expr as ex
from pypto.ir.dtype import FP32, FP64, INT32, INT64
from pypto.schedule.nodes import Axis, Stage
from pypto.schedule.overlap import colliding_axes

_COMPARED = 128  # that one step compares


def scatter(elements: Elements, stage: Stage) -> None:
    """Emits a scatter. Sums are atomic. Otherwise the last of the lanes with one place writes it for them all."""
    target, mask = stage.target, elements.write_mask(stage.target)
    if stage.combiner == "add" and target.dtype in (FP32, FP64, INT32, INT64):
        elements.memory.store(target.buffer, elements.offsets(target), elements.value(stage.value), mask, adds=True)
        return
    collisions = _Collisions(elements, stage)
    offsets, mask = elements.offsets(target), all_of([mask, collisions.none_later()])
    if stage.combiner:
        value = collisions.combined(elements.memory.load(target.buffer, offsets, target.dtype, mask))
    else:
        value = elements.value(stage.value)
    elements.memory.store(target.buffer, offsets, value, mask)


class _Collisions:
    """The positions that differ from a lane's own only on the axes along which it may collide."""

    def __init__(self, elements: Elements, stage: Stage) -> None:
        self._mine, self._stage, self._code = elements, stage, elements.code
        self._axes: list[Axis] = colliding_axes(stage)
        self._count = ex.product(axis.extent for axis in self._axes)
        variables = {axis.var for axis in self._axes}
        self._index = [at for at in stage.target.index if not variables.isdisjoint(at.vars)]

    def _at(self, rank: Binding) -> tuple[Elements, TlValue | None]:
        """Returns the evaluator of the position with that rank, and whether it writes the same place."""
        places = digits(rank.value, [self._mine.number(axis.extent) for axis in self._axes])
        theirs = self._mine.bound({x.var: Binding(at, rank.active) for x, at in zip(self._axes, places, strict=True)})
        same = (self._mine.number(at).to(INT64).eq(theirs.number(at).to(INT64)) for at in self._index)
        return theirs, all_of([rank.active, *same])

    def none_later(self) -> TlValue:
        code, mine = self._code, self._mine
        own = code.constant(0)
        for axis in self._axes:
            own = own * mine.number(axis.extent) + mine.bindings[axis.var].value.to(INT64)
        # Where whole rows are scattered, the columns are free to compare many positions at once.
        column = self._stage.column
        by_rows = column not in self._axes and all(column.var not in at.vars for at in self._index)
        with code.shaped(code.shape[0], _COMPARED if by_rows else code.shape[1]):
            beaten = code.cell(code.constant(0, INT32).filled(), "beaten")
            with code.loop(0, mine.number(self._count), _COMPARED if by_rows else 1, "rival") as first:
                rank = mine.lanes(1, _COMPARED, self._count, first) if by_rows else Binding(first)
                wins = all_of([self._at(rank)[1], rank.value.to(INT64) > own])
                assert wins
                beaten.set(beaten.get() | wins.convert(INT32))
        return (reduced("max", beaten.get()) if by_rows else beaten.get()).eq(0)

    def combined(self, initial: TlValue) -> TlValue:
        stage, code = self._stage, self._code
        total = code.cell(initial.filled(), "total")
        with code.loop(0, self._mine.number(self._count), hint="rival") as rank:
            theirs, meets = self._at(Binding(rank))
            more = combine(stage.combiner or "add", total.get(), theirs.value(stage.value))
            total.set(meets.where(more, total.get()) if meets else more)
        return total.get()
