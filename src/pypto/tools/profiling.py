"""`pypto.profile`: collects timed launches, and presents them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pypto import forks
from pypto.error import runtime_error, value_error
from pypto.tools import lines, timeline, timing, units
from pypto.tools.display import Displayed
from pypto.tools.lines import LineMeasure, SourceLine
from pypto.tools.timing import Site, Table, TimedExecutable, TimedLaunch

if TYPE_CHECKING:
    from pypto.tools.reasons import Reason

MAX_EVENTS = 100_000
MAX_NAME_WIDTH = 44
ROWS_SHOWN = 20
SLOW_SHARE = 0.05  # of a kernel's thread time, from which a row is given its reasons

# Called when a profile opens or closes, by whatever remembers an executable and must now ask for it again.
on_switch: list[Callable[[], None]] = []


@dataclass
class Measure:
    """Totals over all runs. `operations` and `bytes` are counted from the run-time extents."""

    runs: int = 0
    nanoseconds: int = 0
    operations: int = 0
    bytes: int = 0

    def add(self, runs: int, nanoseconds: int, operations: int, traffic: int) -> None:
        self.runs += runs
        self.nanoseconds += nanoseconds
        self.operations += operations
        self.bytes += traffic

    def rates(self) -> list[str]:
        amounts = self.operations, self.bytes
        return [f"{amount / self.nanoseconds:.1f}" if amount and self.nanoseconds else "-" for amount in amounts]


@dataclass
class SiteMeasure(Measure):
    reasons: list[Reason] = field(default_factory=list)


@dataclass
class KernelMeasure(Measure):
    """A kernel's totals. Its own time is wall time, and that of a site or a line is summed over the threads."""

    sites: dict[Site, SiteMeasure] = field(default_factory=dict)
    lines: dict[SourceLine, LineMeasure] = field(default_factory=dict)  # in the order of the source


@dataclass
class _Sums:
    totals: Table
    launches: int = 0
    nanoseconds: int = 0


class Profile(Displayed):
    """`with pypto.profile() as p:` times every kernel that any thread launches inside the block.

    The timeline keeps the first `max_events` bars. The totals count everything.
    """

    def __init__(self, max_events: int = MAX_EVENTS) -> None:
        if not isinstance(max_events, int) or max_events < 0:
            value_error(f"max_events must be an int that is not negative, not {max_events!r}")
        self.room, self.dropped = max_events, 0
        self.launches: list[TimedLaunch] = []
        self._sums: dict[TimedExecutable, _Sums] = {}
        self._lock = forks.Lock()

    def __enter__(self) -> Self:
        if self in timing.open_profiles:
            runtime_error("this profile is open already")
        timing.open_profiles.append(self)
        _switch()
        return self

    def __exit__(self, *_: object) -> None:
        timing.open_profiles.remove(self)
        _switch()

    def add(self, launch: TimedLaunch) -> None:
        with self._lock:
            sums = self._sums.setdefault(launch.timed, _Sums(launch.totals * 0))
            sums.totals += launch.totals
            sums.launches += 1
            sums.nanoseconds += launch.end - launch.start
            bars = 1 + len(launch.events)  # the launch is a bar too
            if kept := min(bars, self.room):
                self.launches.append(launch._replace(events=launch.events[: kept - 1]))
            self.room -= kept
            self.dropped += bars - kept + launch.dropped

    @property
    def kernels(self) -> dict[str, KernelMeasure]:
        """Each kernel's totals by name, the slowest first."""
        found: dict[str, KernelMeasure] = {}
        with self._lock:
            for timed, sums in self._sums.items():
                kernel = found.setdefault(timed.name, KernelMeasure())
                kernel.add(sums.launches, sums.nanoseconds, *sums.totals[:, 2:].sum(0).tolist())
                lines.include(kernel.lines, timed.locations)
                for site, (costs, reasons), totals in zip(
                    timed.sites, timed.attributions, sums.totals.tolist(), strict=True
                ):
                    if any(totals[2:] if timed.counts_work else totals):  # else it had nothing to do in these launches
                        measure = kernel.sites.setdefault(site, SiteMeasure())
                        measure.add(*totals)
                        measure.reasons += [reason for reason in reasons if reason not in measure.reasons]
                        lines.apportion(kernel.lines, totals[1], costs)
                kernel.lines = dict(sorted(kernel.lines.items()))
        return dict(sorted(found.items(), key=lambda item: -item[1].nanoseconds))

    def table(self, rows: int | None = ROWS_SHOWN) -> str:
        """For each kernel its `rows` slowest sites and lines, or all for None."""
        parts = ["\n".join(_describe(name, kernel, rows)) for name, kernel in self.kernels.items()]
        if self.dropped:
            parts.append(f"The timeline lacks the last {self.dropped:,} bars: raise max_events. The totals have them.")
        return "\n\n".join(parts) or "no kernel was launched"

    def __str__(self) -> str:
        return self.table()

    def save_trace(self, path: str | PathLike[str]) -> None:
        """Writes a Chrome trace, which Perfetto opens."""
        Path(path).write_text(json.dumps(timeline.chrome_trace(self.launches)), encoding="utf-8")

    def save_html(self, path: str | PathLike[str]) -> None:
        """Writes a swimlane that needs nothing but a browser."""
        Path(path).write_text(timeline.page(self.launches, self.table()), encoding="utf-8")


def _switch() -> None:
    for callback in on_switch:
        callback()


def _describe(name: str, kernel: KernelMeasure, limit: int | None) -> Iterator[str]:
    heading = f"{name}: {units.counted(kernel.runs, 'launch', 'launches')} in {units.duration(kernel.nanoseconds)}"
    if not (busy := sum(measure.nanoseconds for measure in kernel.sites.values())):
        yield heading
        return
    arithmetic, traffic = kernel.rates()
    yield f"{heading}, {arithmetic} GFLOP/s, {traffic} GB/s, {busy / kernel.nanoseconds:.1f} threads busy"
    ranked = sorted(kernel.sites.items(), key=lambda item: -item[1].nanoseconds)
    shown, rest = ranked[:limit], SiteMeasure()
    for _, measure in ranked[len(shown) :]:
        rest.add(measure.runs, measure.nanoseconds, measure.operations, measure.bytes)
    shown += [(Site("", "", f"{len(ranked) - len(shown)} more"), rest)] if rest.runs else []
    rows = [["what", "where", "runs", "thread time", "share", "GFLOP/s", "GB/s", "why"]]
    notes: dict[Reason, int] = {}
    for site, measure in shown:
        times = units.duration(measure.nanoseconds), f"{measure.nanoseconds / busy:.0%}"
        what = units.shortened(" ".join(site.name.split()), MAX_NAME_WIDTH)
        reasons = measure.reasons if measure.nanoseconds >= SLOW_SHARE * busy else []
        why = " ".join(f"[{number}]" for number in sorted(notes.setdefault(x, len(notes) + 1) for x in reasons))
        rows.append([what, site.lines, f"{measure.runs:,}", *times, *measure.rates(), why])
    yield from units.columns(rows if notes else [row[:-1] for row in rows], to_the_left=(0, 1, 7))
    yield from (f"  [{number}] {reason}" for reason, number in notes.items())
    yield ""
    yield from lines.table(kernel.lines, limit)
