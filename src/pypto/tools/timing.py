"""Times the pieces of a kernel, for profiles and timelines."""

from __future__ import annotations

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from pypto import forks
from pypto.ir.aliasing import AliasPattern
from pypto.ir.location import NOWHERE, Location
from pypto.ir.nodes import Copy, Node, walk
from pypto.runtime.kernel import Kernel
from pypto.runtime.routing import Route
from pypto.schedule.nodes import Group
from pypto.tools import sources

if TYPE_CHECKING:
    from pypto.backends.cpu.codegen.timed import TimedKernel
    from pypto.backends.triton.compiler import TritonExecutable
    from pypto.backends.triton.kernels import TritonKernel
    from pypto.tools.profiling import Profile
    from pypto.tools.reasons import Reason

Table = NDArray[np.int64]

PACKING = "packing"  # of a matmul's operand, ahead of a loop


class Site(NamedTuple):
    """A piece of a kernel that is timed as one."""

    label: str
    lines: str
    work: str

    @property
    def name(self) -> str:
        return f"{self.label} ({PACKING})" if self.label and self.work == PACKING else self.label or self.work

    @classmethod
    def of(cls, operations: dict[Location, list[str]]) -> Site:
        labels = dict.fromkeys(loc.label for loc in operations if loc.label)
        names = dict.fromkeys(name for names in operations.values() for name in names)
        return cls(" + ".join(labels), sources.places(operations), ", ".join(names))


class Attribution(NamedTuple):
    """What is known of a site before it runs."""

    costs: dict[Location, float]  # estimated, and of use only as proportions
    reasons: list[Reason]


class TimedLaunch(NamedTuple):
    """The measurements of one launch. Times are nanoseconds of the monotonic clock."""

    timed: TimedExecutable
    thread: int
    start: int
    end: int
    totals: Table  # for each site: runs, nanoseconds, operations, bytes
    events: Table  # for each bar: site, thread, start, end
    dropped: int  # the bars that found no room


open_profiles: list[Profile] = []


class TimedExecutable:
    """An executable that times its sites. The CPU's clocks are inside the kernel, and Triton's round each launch."""

    def __init__(self, kernel: Kernel, pattern: AliasPattern, route: Route) -> None:
        self.name, self._program = kernel.program.name, kernel.program
        self._timed: TimedKernel | None = None
        if route.backend == "cpu":
            with forks.importing:
                from pypto.backends.cpu.compiler import compile_timed

            function, self._timed = compile_timed(kernel.program_for(pattern, route), pattern)
        self._function = kernel.connected(function) if self._timed else kernel.executable(pattern, route)
        self._grids = cast("TritonExecutable", self._function) if route.backend == "triton" else None
        self.counts_work = not self._grids

    @functools.cached_property
    def _grid_kernels(self) -> list[TritonKernel]:
        """The kernels of the plan that the first launch found to fit the device."""
        return self._grids.plan.kernels if self._grids else []

    @functools.cached_property
    def sites(self) -> list[Site]:
        sites = [Site.of(_operations(work)) for work in self._timed.sites] if self._timed else []
        for grid in self._grid_kernels:
            operations = {loc: names for work in grid.work for loc, names in _operations(work).items()}
            sites.append(Site.of(operations or {NOWHERE: [grid.name]}))
        return sites

    @functools.cached_property
    def locations(self) -> set[Location]:
        """Every line that recorded a node, even if the node was optimised away."""
        return {node.loc for node in walk(self._program.body)} - {NOWHERE} if self.sites else set()

    @functools.cached_property
    def attributions(self) -> list[Attribution]:
        """Each site's attribution, found on demand, because a timeline has no use for them."""
        if not (timed := self._timed):
            return [Attribution(_costs(grid.work), []) for grid in self._grid_kernels]
        with forks.importing:
            from pypto.backends.cpu.codegen.costs import costs_by_line
            from pypto.tools.reasons import Reasons

        reasons = Reasons(timed.schedule, timed.processor)
        return [
            Attribution(costs_by_line(x, timed.processor) if isinstance(x, Group) else {x.loc: 1}, reasons.around(x))
            for x in timed.sites
        ]

    def __call__(self, *arguments: int) -> int:
        return self.launch((), *arguments) if open_profiles else self._run(arguments, 0)

    def launch(self, others: Sequence[Profile], *arguments: int) -> int:
        """Runs, and tells the open profiles and `others`. The log's layout is that of the backend's `timers`."""
        if self._grids:
            self._grids.load(*arguments)  # Triton compiles now, before any clock starts
        profiles = [*open_profiles, *others]
        events = np.empty((max((each.room for each in profiles), default=0), 4), np.int64)
        log = np.zeros(3 + 4 * len(self.sites), np.int64)
        log[1:3] = len(events), events.ctypes.data
        address, start = log.ctypes.data, _now()
        status = self._run_grids(self._grids, arguments, log) if self._grids else self._run(arguments, address)
        end, kept = _now(), events[: log[0]].copy()
        launch = TimedLaunch(
            self, threading.get_ident(), start, end, log[3:].reshape(-1, 4), kept, int(log[0]) - len(kept)
        )
        for each in profiles:
            each.add(launch)
        return status

    def _run_grids(self, grids: TritonExecutable, arguments: Sequence[int], log: Table) -> int:
        """Runs the grid launches, waits for the device, and adds their times to `log`."""
        clocks: list[tuple[Any, Callable[[], int]]] = []
        status, totals = grids(*arguments, clocks=clocks), log[3:].reshape(-1, 4)
        for grid, clock in (each for each in clocks if each[0] in self._grid_kernels):
            totals[self._grid_kernels.index(grid), :2] += 1, clock()
        return status

    def _run(self, arguments: Sequence[int], log: int) -> int:
        if not self._timed:
            return self._function(*arguments)
        count = len(self._program.parameters)
        return self._function(*arguments[:count], log, *arguments[count:])


def _operations(work: Node) -> dict[Location, list[str]]:
    if isinstance(work, Group):
        return sources.operations(work)
    return {work.loc: [f"copy {work.source.name}" if isinstance(work, Copy) else PACKING]}


def _costs(work: Sequence[Group | Copy]) -> dict[Location, float]:
    """Returns each line's cost. A group's work goes to its lines in equal parts."""
    costs: dict[Location, float] = defaultdict(float)
    for each in work:
        for loc in (lines := _operations(each)):
            costs[loc] += (max(each.work, 1) if isinstance(each, Group) else 1) / len(lines)
    return costs


def _now() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)
