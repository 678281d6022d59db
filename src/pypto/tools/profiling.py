"""`pypto.profile`: collects timed launches, and presents them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Self

from pypto import forks
from pypto.error import runtime_error, value_error
from pypto.tools import timeline, timing, units
from pypto.tools.timing import Site, Table, TimedExecutable, TimedLaunch

MAX_EVENTS = 100_000
MAX_NAME_WIDTH = 44
ROWS_SHOWN = 20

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
class KernelMeasure(Measure):
    """The kernel's own time is that of the wall clock. That of a site is summed over the threads."""

    sites: dict[Site, Measure] = field(default_factory=dict)


@dataclass
class _Sums:
    totals: Table
    launches: int = 0
    nanoseconds: int = 0


class Profile:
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
        if self in timing.listeners:
            runtime_error("this profile is open already")
        timing.listeners.append(self)
        _switch()
        return self

    def __exit__(self, *_: object) -> None:
        timing.listeners.remove(self)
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
        """By name, the slowest first."""
        found: dict[str, KernelMeasure] = {}
        with self._lock:
            for timed, sums in self._sums.items():
                kernel = found.setdefault(timed.name, KernelMeasure())
                kernel.add(sums.launches, sums.nanoseconds, *sums.totals[:, 2:].sum(0).tolist())
                for site, totals in zip(timed.sites, sums.totals.tolist(), strict=True):
                    if any(totals[2:]):  # else it had nothing to do in these launches
                        kernel.sites.setdefault(site, Measure()).add(*totals)
        return dict(sorted(found.items(), key=lambda item: -item[1].nanoseconds))

    def table(self, rows: int | None = ROWS_SHOWN) -> str:
        """For each kernel its `rows` slowest sites, or all for None."""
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
    shown, rest = ranked[:limit], Measure()
    for _, measure in ranked[len(shown) :]:
        rest.add(measure.runs, measure.nanoseconds, measure.operations, measure.bytes)
    shown += [(Site("", "", f"{len(ranked) - len(shown)} more"), rest)] if rest.runs else []
    rows = [["what", "where", "runs", "thread time", "share", "GFLOP/s", "GB/s"]]
    for site, measure in shown:
        times = units.duration(measure.nanoseconds), f"{measure.nanoseconds / busy:.0%}"
        what = units.shortened(" ".join(site.name.split()), MAX_NAME_WIDTH)
        rows.append([what, site.lines, f"{measure.runs:,}", *times, *measure.rates()])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[n]) if n < 2 else cell.rjust(widths[n]) for n, cell in enumerate(row))
        yield "  " + "  ".join(cells)
