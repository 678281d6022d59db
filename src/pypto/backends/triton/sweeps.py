"""Passes for rows that are too long for one block: sorts are merged from chunks, and temporaries are not stored."""

from __future__ import annotations

from collections import Counter

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.bounds import unproved
from pypto.ir.dtype import BOOL, INT32, DataType
from pypto.ir.expr import ZERO, Expr, Var, as_exprs
from pypto.ir.extents import largest
from pypto.schedule import terms
from pypto.schedule.nodes import Axis, Column, Group, Schedule, Stage, buffers_of
from pypto.schedule.overlap import same_element
from pypto.schedule.target import Target
from pypto.schedule.terms import Access, Apply, Indirect, Term

CHUNK = 2048


def split_sorts(schedule: Schedule, _: Target) -> None:
    for block in ir.all_blocks(schedule.program.body):
        block[:] = [each for node in block for each in (_Merge(schedule, node).stages() if _is_long(node) else [node])]


def _is_long(node: ir.Node) -> bool:
    return isinstance(node, Stage) and node.kind == "sort" and node.column.limit > CHUNK


class _Merge:
    """A long sort, as sorted chunks. A key's rank is the sum of its ranks in all chunks, found by binary search."""

    def __init__(self, schedule: Schedule, sort: ir.Node) -> None:
        assert isinstance(sort, Stage) and isinstance(sort.value, Access)
        self._schedule, self._sort, self._keys = schedule, sort, sort.value
        self._kept, self._length = min(largest(sort.count), CHUNK), sort.column.extent
        count = (self._length + (CHUNK - 1)) // CHUNK
        self._chunk = Axis(Var.below("chunk", count), count)
        self._order, self._sorted = self._temporary(INT32), self._temporary(self._keys.dtype)

    def _temporary(self, dtype: DataType) -> ir.Buffer:
        keys, schedule = self._keys.buffer, self._schedule
        chunks = (keys.shape[-1] + (CHUNK - 1)) // CHUNK
        buffer = ir.Buffer("tile", dtype, as_exprs((*keys.shape[:-1], chunks, self._kept)))
        schedule.temporaries[buffer] = schedule.temporaries[keys]
        if keys in schedule.scopes:
            schedule.scopes[buffer] = schedule.scopes[keys]
        return buffer

    def _at(self, buffer: ir.Buffer, chunk: Expr, place: Expr) -> Access:
        index = (*self._keys.index[:-1], chunk, place)
        return Access(buffer.dtype, buffer.ref, index, unproved([place, self._kept - 1 - place]))

    def _key(self, position: Expr) -> Term:
        """Returns the key at `position`. Past the row's end it is the least key, which a stable sort leaves last."""
        keys, is_there = self._keys, self._length - 1 - position
        key = Access(keys.dtype, keys.ref, (*keys.index[:-1], position), (position, is_there))
        return terms.Select(keys.dtype, is_there, key, terms.Constant(keys.dtype, keys.dtype.int_range[0]))

    def stages(self) -> list[Stage]:
        sort, chunk, rows = self._sort, self._chunk.var.expr, (*self._sort.rows, self._chunk)
        whole, kept = (Axis(Column.below("column", extent), extent) for extent in as_exprs((CHUNK, self._kept)))
        position = chunk * CHUNK + Indirect(self._at(self._order, chunk, kept.var.expr)).expr
        mine, other = self._at(self._sorted, chunk, kept.var.expr), Var.below("other", self._chunk.extent)
        ahead = self._ahead(mine, other.expr, kept.var.expr)
        rank = Indirect(terms.Fold(INT32, ahead, "add", other, self._chunk.extent)).expr
        place = (*sort.target.index[:-1], rank)
        target = Access(INT32, sort.target.ref, place, (rank, -1 - rank + sort.count, self._length - 1 - position))
        first, keys = self._at(self._order, chunk, ZERO), self._key(chunk * CHUNK + whole.var.expr)
        return [
            Stage(rows, whole, first, keys, "sort", count=self._kept, loc=sort.loc),
            Stage(rows, kept, mine, self._key(position), loc=sort.loc),
            Stage(rows, kept, target, terms.IndexValue(INT32, position), is_permutation=True, loc=sort.loc),
        ]

    def _ahead(self, mine: Term, other: Expr, own_rank: Expr) -> Term:
        """How many keys of the `other` chunk precede `mine`. Equal ones do if their chunk does."""
        distance = self._chunk.var.expr - other
        found: Term = terms.Constant(INT32, 0)
        for step in (1 << bit for bit in reversed(range(self._kept.bit_length()))):
            place = Indirect(found).expr + (step - 1)
            theirs = self._at(self._sorted, other, place)
            precedes = terms.Select(BOOL, distance - 1, *(Apply(BOOL, test, (theirs, mine)) for test in ("ge", "gt")))
            further = Apply(INT32, "add", (found, terms.Constant(INT32, step)))
            found = Apply(INT32, "where", (terms.Masked(BOOL, precedes, (self._kept - 1 - place,)), further, found))
        return terms.Select(INT32, -ex.truth(distance), terms.IndexValue(INT32, own_rank), found)


def hold_single_rows(schedule: Schedule, _: Target) -> None:
    """Gives a group of one row its own temporaries as row buffers, as `fuse` does for a group of many."""
    users = Counter(buffer for node in ir.walk(schedule.program.body) for buffer in set(buffers_of(node)))
    for group in (group for group in schedule.groups if not group.rows):
        for buffer in dict.fromkeys(stage.target.buffer for stage in group.stages):
            if buffer in schedule.temporaries and users[buffer] == 1 and ex.product(buffer.shape[:-1]) == ex.ONE:
                group.row_buffers.append(buffer)


def forward_scans(schedule: Schedule, _: Target) -> None:
    """Moves a scan into the one sweep that reads it."""
    for group in schedule.groups:
        for sweep in [sweep for sweep in group.sweeps if sweep[0].kind == "scan" and len(sweep) == 1]:
            _forward(group, group.sweeps.index(sweep), schedule.aliases)


def _forward(group: Group, number: int, aliases: ir.Aliases) -> None:
    (scan,), later = group.sweeps[number], group.sweeps[number + 1 :]
    reads = [
        (n, x, y) for n, sweep in enumerate(later) for x in sweep for y in x.reads if y.buffer is scan.target.buffer
    ]
    if scan.target.buffer not in group.row_buffers or len({n for n, _, _ in reads}) != 1:
        return
    home, sources = reads[0][0], {aliases.group(access.buffer) for access in scan.reads}
    is_stable = all(aliases.group(x.target.buffer) not in sources for sweep in later[: home + 1] for x in sweep)
    is_plain = all(x.kind != "sort" and not (x.columns_may_collide or x.target.buffer.is_packed) for x in later[home])
    is_plain &= later[home][-1].kind != "scan"  # which may yet move itself
    if is_stable and is_plain and all(same_element(scan, scan.target, x, y, aliases) for _, x, y in reads):
        later[home].insert(0, scan)
        del group.sweeps[number]
        group.row_buffers.remove(scan.target.buffer)
        group.unstored.add(scan.target.buffer)
