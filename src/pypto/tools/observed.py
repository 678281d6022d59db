"""A kernel whose launches the tools can watch: profiles, timelines, verification and the checker."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence

import torch

from pypto import checker, forks
from pypto.backends.interface import Executable
from pypto.ir.aliasing import AliasPattern
from pypto.ir.nodes import Program
from pypto.runtime import launches, routing, torch_internals
from pypto.runtime.kernel import Kernel, Operands
from pypto.runtime.results import ResultTypes, Shapes
from pypto.tools import notice, reports, requests, timing
from pypto.tools.profiling import Profile
from pypto.tools.requests import Requests
from pypto.tools.timing import TimedExecutable

REPORTED_EVENTS = 10_000  # many programs turn timelines on and never read them, so the files are kept small


class ObservedKernel(Kernel):
    """A kernel that writes each requested report once. After a timeline it keeps the timed code, to compile no more."""

    def __init__(self, program: Program, results: ResultTypes | None = None, asked: Requests | None = None) -> None:
        super().__init__(program, results)
        asked = asked or Requests()
        data, goldens = requests.take_registered()
        self.verification = asked.verification and asked.verification._replace(data=data, goldens=goldens)
        self._gives_notice = asked.compile_notice
        self._timelines, self._written = set(asked.timelines), set[reports.Timeline]()
        if asked.program_dump:
            reports.program_dump(program)

    def executable_for(self, pattern: AliasPattern, device: torch.device, is_simulated: bool) -> Executable:
        if is_simulated:
            self._timelines.add(reports.simulation)
        route = routing.choose(device)
        is_timed = bool(self._timelines or timing.open_profiles)

        def compile() -> Executable:
            with notice.if_slow(f"compiling `{self.program.name}`", self._gives_notice):
                return TimedExecutable(self, pattern, route) if is_timed else self.executable(pattern, route)

        return self._cached((route, pattern, "timed") if is_timed else (route, pattern), compile)

    def prepare(self, operands: Operands, is_simulated: bool, findings: list[checker.Finding]) -> launches.Launch:
        """Returns the launch for a user's own call, with what the user asked for: verification, and `PYPTO_CHECK`.

        `findings` are those that the checker made while the kernel was traced.
        """

        def check() -> None:
            checker.switch.report(findings + checker.check_run(self, operands, self.results.count))

        launch = launches.prepare(self, operands, is_simulated)
        self.verify_once(operands)
        return launch._replace(before=[check]) if checker.switch.is_on() else launch

    def explain(self, pattern: AliasPattern, device: torch.device, shapes: Shapes, show: str | Collection[str]) -> str:
        with forks.importing:
            from pypto.tools.explanation import explain  # with LLVM, which is slow to load

        backend = routing.choose(device).backend
        return explain(self.program_for(pattern), pattern, backend, self.signature.extents(shapes), show)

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
        is_named = getattr(*torch_internals.IS_PROFILING)
        with torch.profiler.record_function(f"pypto::{self.program.name}") if is_named else contextlib.nullcontext():
            super().run(executable, arguments)
        if profile:
            for write in due:
                write(profile.launches)
