"""One creation of a symmetric tensor, and the meaning of each exchange on it."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Sequence

from pypto.backends.cpu.runtime import counters
from pypto.ir import exchanges as ir
from pypto.ir.dtype import INT32
from pypto.runtime.symmetric.commands import Command, CommandKind
from pypto.runtime.symmetric.heap import Heap
from pypto.runtime.symmetric.layout import DATA, FINISHED, LOCK, Box, CopyFormat
from pypto.runtime.symmetric.remote import Remote
from pypto.runtime.symmetric.team import Team


class Copies:
    def __init__(self, team: Team, layout: CopyFormat) -> None:
        team.connect()
        self.team, self._layout, self._allocation = team, layout, team.pool.take(layout.bytes)
        self._starts, self._layouts = team.rendezvous(self._allocation.start, layout)
        self._table = array.array("q")

    def disagreement(self) -> str | None:
        """Returns how the PEs' creations differ, if they do. All compare the same formats, so all fail together."""
        ranks, mine = self.team.ranks, self._layout
        for rank, theirs in zip(ranks, self._layouts, strict=True):
            if theirs.terms != mine.terms:
                return f"this creates {mine.terms}, and at the same point rank {rank} creates {theirs.terms}"
        return None if mine.size == len(ranks) else f"n_pes is {mine.size}, and the group has {len(ranks)} members"

    def fill_table(self, signals_directly: bool) -> int:
        """Fills the table that `backends.peers` describes, and returns its address, which never changes."""
        team, layouts = self.team, self._layouts
        bases = [x.base + at if isinstance(x, Heap) else 0 for x, at in zip(team.links, self._starts, strict=True)]
        entries = [base and base + part for part in (DATA, LOCK) for base in (*bases, 0)]
        for bank, span in self._layout.spans.items():
            if signals_directly and all(bank in each.spans for each in layouts):
                entries += [base + each.spans[bank].start for base, each in zip(bases, layouts, strict=True)]
            else:
                entries += [0] * len(bases)
            entries.append(bases[team.me] + span.start)
        self._table[:] = array.array("q", entries)
        return self._table.buffer_info()[0]

    # Data

    def open(self, node: ir.Transfer, pe: int, *bounds: int) -> int:
        box, team = self._box(bounds), self.team
        if box.size:
            self._require_pe(pe, "the PE")
        if 0 <= pe < len(team.links) and isinstance(heap := team.links[pe], Heap):
            if node.mode == "add":
                self._lock(heap, pe)
            return heap.base + self._starts[pe] + DATA
        staging = team.staging_buffer(self._layout.data_bytes)
        if box.size and node.mode == "get":
            box.over(staging)[...] = team.remotes[pe].read(self._at(pe, box))
        elif box.size and node.mode == "add":  # what changes nothing when it is added: 0, or -0.0
            box.over(staging)[...] = -(1 << box.dtype.bits - 1) if box.dtype.is_float else 0
        return int(staging.ctypes.data)

    def close(self, node: ir.Transfer, pe: int, *bounds: int) -> None:
        box, team = self._box(bounds), self.team
        if remote := team.remotes.get(pe):
            if box.size and node.mode != "get":
                data = box.over(team.staging_buffer(self._layout.data_bytes)).tobytes()
                kind = CommandKind.ADD if node.mode == "add" else CommandKind.WRITE
                remote.post(Command(kind, self._starts[pe] + LOCK, box=self._at(pe, box)), data)
                remote.is_flushed = False
        elif node.mode == "add" and 0 <= pe < len(team.links):
            team.links[pe].change(self._starts[pe] + LOCK, 0)

    def _lock(self, heap: Heap, pe: int) -> None:
        def holders() -> list[int]:  # among them this PE, whose threads add for remote ones
            return [self.team.me, *self._unfinished()]

        turn = f"its turn to add to the copy of rank {self.team.ranks[pe]}"
        self.team.wait(heap, self._starts[pe] + LOCK, 0, 1, holders, lambda: turn)

    def _box(self, bounds: Sequence[int]) -> Box:
        return self._layout.box(bounds[: len(bounds) // 2], bounds[len(bounds) // 2 :])

    def _at(self, pe: int, box: Box) -> Box:
        return box._replace(start=self._starts[pe] + DATA + box.start)

    def _require_pe(self, pe: int, what: str) -> None:
        if not 0 <= pe < len(self._starts):
            raise IndexError(f"{what} is {pe}, and the group's PEs are 0 to {len(self._starts) - 1}")

    # Counters

    def signal(self, node: ir.Signal, counter: int, value: int, label: int, *rest: int) -> None:
        team, (offsets, chosen) = self.team, (rest[: len(node.offsets)], rest[len(node.offsets) :])
        self._require_counter(counter, value, label, offsets)
        for pe in chosen:
            self._require_pe(pe, "target_pe")
        targets = chosen or range(len(team.links))
        if told := {*targets} - {team.me}:  # a lone target gets its data before the signal anyway
            team.flush(except_at=min(told) if len(told) == 1 else None)
        for pe in targets:
            if node.bank in self._layouts[pe].spans:  # or else that PE's program never looks at it
                team.links[pe].change(self._counter(pe, node.bank, counter), value, node.adds)
                if isinstance(link := team.links[pe], Remote) and node.bank != ir.BARRIER:
                    link.is_flushed = False

    def wait(self, node: ir.Wait, counter: int, value: int, label: int, *offsets: int) -> None:
        self._require_counter(counter, value, label, offsets)
        team, place = self.team, self._counter(self.team.me, node.bank, counter)
        if node.bank == ir.BARRIER:
            arrival = f"rank {team.ranks[label]} to reach this barrier"
            team.wait(team.heap, place, value, 0, lambda: {label} & {*self._unfinished()}, lambda: arrival)
            return

        def awaited() -> str:
            region = f" and the region of shape {list(node.bank)} at {list(offsets)}" if node.bank else ""
            ranks = [team.ranks[pe] for pe in self._unfinished()]
            hope = f"The ranks that could still signal it are {ranks}" if ranks else "No other rank can signal it now"
            return f"the counter for src_pe {label}{region} to be {value}. It is {team.heap.read(place)}. {hope}"

        team.wait(team.heap, place, value, 0 if node.clears else value, self._unfinished, awaited)

    def clear_counters(self) -> None:
        for bank, span in self._layout.spans.items():
            if bank != ir.BARRIER:
                ctypes.memset(self.team.heap.base + self._allocation.start + span.start, 0, len(span))

    def _counter(self, pe: int, bank: ir.Bank, number: int) -> int:
        return self._starts[pe] + self._layouts[pe].spans[bank].start + number * counters.BYTES

    def _require_counter(self, counter: int, value: int, label: int, offsets: Sequence[int]) -> None:
        if counter < 0:
            if INT32.wrap(value) != value:
                raise ValueError(f"a counter is INT32, and cannot hold {value}")
            self._require_pe(label, "src_pe")
            raise IndexError(
                f"the region at {list(offsets)} is outside the tensor, of shape {list(self._layout.shape)}"
            )

    # The end

    def _flag(self, holder: int, pe: int) -> int:
        return self._starts[holder] + FINISHED + pe * counters.BYTES

    def _unfinished(self) -> list[int]:
        team = self.team
        return [pe for pe in range(len(team.links)) if pe != team.me and not team.heap.read(self._flag(team.me, pe))]

    def release(self) -> None:
        """Tells each PE that this one is done with the tensor; a remote one, with the next batch of commands."""
        for pe, link in enumerate(self.team.links):
            if isinstance(link, Remote):
                link.post(Command(CommandKind.FINISH, self._flag(pe, self.team.me), 1))
            else:
                link.change(self._flag(pe, self.team.me), 1)
        self.team.pool.release(self._allocation)
