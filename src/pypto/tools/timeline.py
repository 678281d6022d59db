"""Launches as bars in lanes: a Chrome trace, or a page."""

from __future__ import annotations

import json
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

from pypto.tools.timing import Site, TimedLaunch


class Bar(NamedTuple):
    """One bar of a timeline. Times are microseconds from the first launch."""

    kernel: str
    site: Site | None  # None for the launch itself
    lane: int
    start: float
    duration: float


def bars_of(launches: Sequence[TimedLaunch], skip_idle: bool = False) -> list[Bar]:
    """Returns the bars, with a lane for each thread. `skip_idle` closes up the time in which no kernel runs."""
    lanes: dict[int, int] = {}
    bars: list[Bar] = []
    origin = busy_until = min((launch.start for launch in launches), default=0)
    for launch in sorted(launches, key=lambda launch: launch.start):
        origin += max(launch.start - busy_until, 0) if skip_idle else 0
        busy_until = max(busy_until, launch.end)
        spans: list[tuple[Site | None, int, int, int]] = [(None, launch.thread, launch.start, launch.end)]
        spans += [(launch.timed.sites[site], *rest) for site, *rest in launch.events.tolist()]
        for site, thread, start, end in spans:
            lane = lanes.setdefault(thread, len(lanes))
            bars.append(Bar(launch.timed.name, site, lane, (start - origin) / 1e3, (end - start) / 1e3))
    return bars


def chrome_trace(launches: Sequence[TimedLaunch]) -> dict[str, Any]:
    bars = bars_of(launches)
    events: list[dict[str, Any]] = [
        {"name": "thread_name", "ph": "M", "pid": 1, "tid": lane + 1, "args": {"name": f"thread {lane}"}}
        for lane in sorted({bar.lane for bar in bars})
    ]
    for kernel, site, lane, start, duration in bars:
        what = {"name": site.name, "cat": "work"} if site else {"name": kernel, "cat": "launch"}
        details = {"kernel": kernel, "source": site.lines, "work": site.work} if site else {}
        events.append({**what, "ph": "X", "pid": 1, "tid": lane + 1, "ts": start, "dur": duration, "args": details})
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def page(launches: Sequence[TimedLaunch], table: str) -> str:
    kinds: dict[tuple[str, Site | None], int] = {}
    bars = [
        # Lane 0 of the page holds the launches.
        (kinds.setdefault((kernel, site), len(kinds)), lane + 1 if site else 0, start, duration)
        for kernel, site, lane, start, duration in bars_of(launches, skip_idle=True)
    ]
    described = [
        {"name": site.name, "details": [site.lines, site.work, f"in {kernel}"]}
        if site
        else {"name": kernel, "details": ["a launch"]}
        for kernel, site in kinds
    ]
    # No `<` may reach the page: in a label it could end the script.
    data = json.dumps({"kinds": described, "bars": bars, "table": table}).replace("<", "\\u003c")
    return resources.files(__package__).joinpath("swimlane.html").read_text(encoding="utf-8").replace("__DATA__", data)
