"""A profile by source line. Fused lines cannot be timed apart, so their time is divided by estimated cost."""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pypto.ir.location import NOWHERE, Location
from pypto.tools import sources, units

MAX_SOURCE_WIDTH = 72
ESTIMATE_NOTE = "~ is an estimate: fused lines are timed together, and share that time by the cost of their operations"


class SourceLine(NamedTuple):
    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return sources.place(Location(*self, "") if self.line else NOWHERE)


@dataclass
class LineMeasure:
    """A line's thread time. The `nanoseconds` of a kernel's lines add up to those of its sites."""

    nanoseconds: int = 0
    with_helpers: int = 0  # and that of the functions which it calls
    is_estimate: bool = False  # whether either has a part of a time that was measured for several lines together


Lines = dict[SourceLine, LineMeasure]


def _chain(loc: Location | None) -> list[SourceLine]:
    """Returns a location's line, and then those of its callers."""
    return [SourceLine(loc.file, loc.line), *_chain(loc.caller)] if loc else []


def include(lines: Lines, locs: Iterable[Location]) -> None:
    for line in itertools.chain.from_iterable(map(_chain, locs)):
        lines.setdefault(line, LineMeasure())


def apportion(lines: Lines, nanoseconds: int, costs: dict[Location, float]) -> None:
    """Divides a time among lines by `costs`. The running sum is rounded, so that no nanosecond is lost."""
    include(lines, costs)
    sums = [0, *itertools.accumulate(costs.values())]
    ends = [round(nanoseconds * (each / sums[-1])) for each in sums]
    chains = [_chain(loc) for loc in costs]
    is_shared = len({tuple(chain) for chain in chains}) > 1
    for chain, (start, end) in zip(chains, itertools.pairwise(ends), strict=True):
        lines[chain[0]].nanoseconds += end - start
        for line in set(chain):
            lines[line].with_helpers += end - start
            lines[line].is_estimate |= is_shared


def table(lines: Lines, limit: int | None) -> Iterator[str]:
    """Yields a table of the `limit` slowest lines, by their own time and with helpers in turn, in source order."""
    busy = sum(measure.nanoseconds for measure in lines.values())
    by_own = sorted(lines, key=lambda line: (-lines[line].nanoseconds, -lines[line].with_helpers))
    by_whole = sorted(lines, key=lambda line: -lines[line].with_helpers)
    slowest = {*itertools.islice(dict.fromkeys(itertools.chain(*zip(by_own, by_whole, strict=True))), limit)}
    shown = [(str(line), measure, line.text) for line, measure in lines.items() if line in slowest]
    if rest := [measure for line, measure in lines.items() if line not in slowest]:
        time = sum(measure.nanoseconds for measure in rest)
        shown.append((f"{len(rest)} more", LineMeasure(time, time, any(x.is_estimate for x in rest)), ""))
    rows = [["line", "thread time", "share", "with helpers", "source"]]
    for place, measure, text in shown:
        own, whole = (
            "~" * measure.is_estimate + units.duration(time) if time else "-"
            for time in (measure.nanoseconds, measure.with_helpers)
        )
        share = f"{measure.nanoseconds / busy:.0%}" if measure.nanoseconds else "-"
        calls = measure.with_helpers > measure.nanoseconds
        rows.append([place, own, share, whole if calls else "", units.shortened(text, MAX_SOURCE_WIDTH)])
    rows.append(["all", units.duration(busy), "100%", "", ""])
    if not any(row[3] for row in rows[1:]):
        rows = [[*row[:3], row[4]] for row in rows]
    yield from units.columns(rows, to_the_left=(0, len(rows[0]) - 1))
    if any(measure.is_estimate for measure in lines.values()):
        yield f"  {ESTIMATE_NOTE}"
