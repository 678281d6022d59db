"""Checks that what a program marks `parallel=True` is free of races.

A value that depends on the order of iterations is treated as undefined, so a scratch tensor that each iteration
overwrites, and nothing reads afterwards, raises no alarm. Nor does a second write of the same bits.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import numpy as np

from pypto.backends.interpreter.formats import Array
from pypto.checker.findings import Kind
from pypto.checker.ledger import CLEAN, Ledger
from pypto.checker.memory import Area, Cells
from pypto.ir import nodes as ir
from pypto.ir.traverse import written_in


class History:
    """For each cell of an area, the iterations of one loop that touched it. They count from 1, and 0 is none."""

    def __init__(self, area: Area) -> None:
        self.reader = area.blank()  # the first to read what the loop began with
        self.setter = area.blank()  # the last to replace the value
        self.author = area.blank()  # the first that set or added to the present value
        self.contested: Array | None = None  # codes, for cells whose final value depends on the order


class ParallelLoop:
    """One execution of a loop that promised independent iterations."""

    def __init__(self, loop: ir.Loop, ledger: Ledger) -> None:
        self.indices: list[int] = []  # of the iterations so far
        self._loop, self._ledger = loop, ledger
        self._written = written_in(loop.body)
        self._histories: weakref.WeakKeyDictionary[Area, History] = weakref.WeakKeyDictionary()
        self._setters: dict[ir.Register, int] = {}

    def _history(self, area: Area) -> History:
        if area not in self._histories:
            self._histories[area] = History(area)
        return self._histories[area]

    def _earlier(self, iterations: Array) -> Array:
        return np.where(iterations == len(self.indices), 0, iterations)

    def _describe(self, iteration: int) -> str:
        return f"index {self.indices[iteration - 1]} of the parallel loop at line {self._loop.loc.line}"

    def read(self, node: ir.Node, buffer: ir.Buffer, cells: Cells, codes: Array) -> Array:
        if not buffer.is_external and buffer not in self._written:
            return codes
        history = self._history(cells.area)
        authors = cells.of(history.author)
        if buffer.addressed:  # a plain variable may be read only to carry it on, which is no conflict
            is_first = (authors == 0) & (codes == CLEAN) & (cells.of(history.reader) == 0)
            history.reader[cells.numbers[is_first]] = len(self.indices)
        if not (rivals := self._earlier(authors)).any():
            return codes
        message = f"this reads what {self._describe(rivals.max())} wrote to `{buffer.name}`"
        return np.where(rivals, np.maximum(codes, self._ledger.suspect(Kind.RACE, node.loc, message)), codes)

    def write(self, node: ir.Node, buffer: ir.Buffer, cells: Cells, changed: Array, combining: bool) -> None:
        history, now = self._history(cells.area), len(self.indices)
        if (readers := self._earlier(cells.of(history.reader)) * changed).any():
            message = f"this overwrites what {self._describe(readers.max())} read from `{buffer.name}`"
            self._ledger.report(Kind.RACE, node.loc, message)
        if (rivals := self._earlier(cells.of(history.setter if combining else history.author)) * changed).any():
            message = f"this writes the same elements of `{buffer.name}` as {self._describe(rivals.max())}"
            history.contested = cells.area.blank() if history.contested is None else history.contested
            code = self._ledger.suspect(Kind.RACE, node.loc, message)
            np.maximum.at(history.contested, cells.numbers[rivals > 0], code)
        if combining:
            history.author[cells.numbers[cells.of(history.author) == 0]] = now
        else:
            history.author[cells.numbers] = history.setter[cells.numbers] = now
            history.reader[cells.numbers[cells.of(history.reader) == now]] = 0  # a later write is one conflict, not two

    def get(self, node: ir.Get) -> int:
        setter = self._setters.get(node.register, len(self.indices))
        if setter == len(self.indices):
            return CLEAN
        message = f"this reads the value that {self._describe(setter)} gave `{node.register.name}`"
        return self._ledger.suspect(Kind.RACE, node.loc, message)

    def set(self, register: ir.Register, changed: bool) -> None:
        if changed or register in self._setters:
            self._setters[register] = len(self.indices)

    def finish(self) -> None:
        for area, history in self._histories.items():
            if history.contested is not None:
                area.codes = history.contested if area.codes is None else np.maximum(area.codes, history.contested)


class Races:
    def __init__(self, ledger: Ledger) -> None:
        self.loops: list[ParallelLoop] = []
        self._ledger = ledger
        # The cells that parallel assembles have written since their area was last read or written otherwise.
        self._assembled: weakref.WeakKeyDictionary[Area, Array] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def watching(self, loop: ir.Loop) -> Iterator[ParallelLoop]:
        self.loops.append(ParallelLoop(loop, self._ledger))
        yield self.loops[-1]
        self.loops.pop().finish()

    def read(self, node: ir.Node, buffer: ir.Buffer, cells: Cells, codes: Array) -> Array:
        """`codes`, with those of the elements that another iteration wrote."""
        self._assembled.pop(cells.area, None)
        for loop in self.loops:
            codes = loop.read(node, buffer, cells, codes)
        return codes

    def write(self, node: ir.Store | ir.Move, buffer: ir.Buffer, cells: Cells, changed: Array, codes: Array) -> Array:
        """`codes`, with those of the elements that another parallel assemble wrote."""
        for loop in self.loops:
            loop.write(node, buffer, cells, changed, isinstance(node, ir.Store) and node.mode != "set")
        if isinstance(node, ir.Move) or not node.promised_parallel:
            self._assembled.pop(cells.area, None)
            return codes
        if cells.area not in self._assembled:
            self._assembled[cells.area] = cells.area.blank()
        taken = self._assembled[cells.area]
        clashes = (cells.of(taken) != 0) & changed
        taken[cells.numbers] = 1
        if not clashes.any():
            return codes
        message = f"this parallel assemble overlaps an earlier one into `{buffer.name}`"
        return np.where(clashes, np.maximum(codes, self._ledger.suspect(Kind.RACE, node.loc, message)), codes)
