"""A user's kernel as the front ends hold it: one that the tools can watch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch.autograd import profiler

from pypto import forks
from pypto.backends.interface import Executable
from pypto.ir.aliasing import AliasPattern
from pypto.ir.nodes import Program
from pypto.runtime import routing
from pypto.runtime.kernel import Kernel
from pypto.runtime.launches import Operands
from pypto.tools import notice, reports, requests, timing
from pypto.tools.profiling import Profile
from pypto.tools.timing import TimedExecutable, TimedLaunch

REPORTED_EVENTS = 10_000  # many programs turn timelines on and never read them, so the files are kept small

Report = Callable[[Sequence[TimedLaunch]], None]


class ObservedKernel(Kernel):
    """Each report is written once. If one needs timing, later launches keep the timed code and compile nothing."""

    def __init__(self, program: Program, asked: requests.Requests) -> None:
        super().__init__(program)
        data, goldens = requests.take_registered()
        self.verification = asked.verification and asked.verification._replace(data=data, goldens=goldens)
        self._gives_notice = asked.compile_notice
        self._timelines: set[Report] = set()
        self._timelines |= {reports.swimlane} if asked.timeline else set()
        self._timelines |= {reports.device_trace} if asked.device_trace else set()
        self._written: set[Report] = set()
        if asked.program_dump:
            reports.program_dump(program)

    def executable_for(self, pattern: AliasPattern, device: torch.device, is_simulated: bool) -> Executable:
        """`is_simulated` says that the program itself chose `RunMode.SIM`."""
        if is_simulated:
            self._timelines.add(reports.simulation)
        route = routing.choose(device)
        is_timed = bool(self._timelines or timing.listeners)

        def compile() -> Executable:
            with notice.if_slow(f"compiling `{self.program.name}`", self._gives_notice):
                return TimedExecutable(self, pattern, route) if is_timed else self.executable(pattern, route)

        return self._kept((route, pattern, "timed") if is_timed else (route, pattern), compile)

    def verify_once(self, operands: Operands) -> None:
        request, self.verification = self.verification, None
        if request:
            with forks.importing:
                from pypto.tools import goldens  # with the interpreter, which most programs never load

            goldens.verify(self, request, operands)

    def run(self, executable: Executable, arguments: Sequence[int]) -> None:
        due, profile = self._timelines - self._written, None
        if due and isinstance(executable, TimedExecutable):
            self._written |= due
            profile = Profile(REPORTED_EVENTS)
            executable = functools.partial(executable.launch, [profile])
        is_named = profiler._is_profiler_enabled
        with profiler.record_function(f"pypto::{self.program.name}") if is_named else contextlib.nullcontext():
            super().run(executable, arguments)
        if profile:
            for write in due:
                write(profile.launches)
