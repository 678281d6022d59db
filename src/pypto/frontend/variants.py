"""The compiled variants of a kernel, for one choice of which parameters are tensors, and the way of a call to one."""

from __future__ import annotations

import functools
import os
import time
import types
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from pypto import checker, forks
from pypto.backends.cpu.export.interface import CInterface
from pypto.backends.interface import Executable
from pypto.error import PyptoGeneralError, PyptoRtError, value_error
from pypto.frontend import builder, launcher
from pypto.frontend.call_forms import Position
from pypto.frontend.changes import Changes
from pypto.frontend.parameters import Arguments, Parameters, common_device
from pypto.frontend.results import as_returned
from pypto.frontend.tracing import Traced, trace
from pypto.frontend.variant_cache import Variant, VariantCache
from pypto.ir.aliasing import AliasPattern
from pypto.ir.signature import Signature
from pypto.language import options
from pypto.language.enums import CompStage, RunMode
from pypto.language.recording import warn
from pypto.runtime import dtypes, launches, routing
from pypto.runtime.kernel import CompileClock, Kernel
from pypto.runtime.torch_tensors import require_plain
from pypto.tools import notice
from pypto.tracing.guards.assumptions import Guard, Guards
from pypto.tracing.guards.traced_numbers import Origin, is_number
from pypto.tracing.sameness import constant_key

Groups = Mapping[str, Any]  # the option dicts that `jit` was given
Given = Sequence[torch.Tensor] | None  # results that a torch graph has allocated already

_AT_RUN_TIME = object()  # in a key, in the place of a number
_MAX_CHOICES = 8


def chosen_mode(groups: Groups) -> RunMode | None:
    """The run mode, if the program set one."""
    mode = (groups["runtime_options"] or {}).get("run_mode")
    if mode not in (None, *RunMode):
        value_error(f"run_mode must be RunMode.NPU or RunMode.SIM, not {mode!r}")
    if mode is None:
        return RunMode(options.lookup("runtime.run_mode")) if options.is_set("runtime.run_mode") else None
    return RunMode.SIM if os.environ.get("CAMODEL_LOG_PATH") else RunMode(mode)


def _weakly(arguments: Arguments) -> Arguments:
    """The arguments for a trace, whose objects refer to each other, and so last until a garbage collection."""
    return arguments._replace(tensors=[*map(weakref.proxy, arguments.tensors)])


class Variants:
    """Calls come with their tensors first."""

    def __init__(self, function: types.FunctionType, parameters: Parameters, groups: Groups) -> None:
        self._function, self.parameters, self._groups = function, parameters, groups
        self._cache = VariantCache()
        self._tracing = forks.Lock()
        self._changes = Changes(parameters)
        self._choices: list[frozenset[Origin]] = []
        self.drop_launchers()

    def drop_launchers(self) -> None:
        self.warm: launcher.Launcher = launcher.refuse
        self.latest_as_given: launcher.Launcher = launcher.refuse

    @property
    def evictions(self) -> int:
        return self._cache.evictions

    def __repr__(self) -> str:
        return f"<pypto kernel {self.parameters.name}>"

    def device_of(self, tensors: Sequence[torch.Tensor]) -> torch.device:
        """Where a call runs, and where its results go."""
        mode = chosen_mode(self._groups)
        wants_npu = (RunMode(options.lookup("runtime.run_mode")) if mode is None else mode) is RunMode.NPU
        if not tensors:
            return torch.empty(0, device="npu").device if wants_npu else routing.HOST
        device = common_device({tensor.device for tensor in tensors})
        if wants_npu and device == routing.HOST:
            raise PyptoGeneralError(RuntimeError("in RunMode.NPU the tensors must be on `npu`, not on the CPU"))
        return device

    def select(self, arguments: Arguments, changing: Collection[Position] | None = None) -> Variant:
        """The variant for these arguments, traced now if there is none.

        `changing` has the numbers to leave to run time where possible. By default it is those seen to change.
        """

        def choices() -> list[frozenset[Origin]]:
            """The sets of run-time numbers of the variants that may serve."""
            return [*(each for each in self._choices if changing is None or each <= set(changing)), frozenset()]

        if variant := self._find(arguments, choices()):
            return variant
        with self._tracing:
            if variant := self._find(arguments, choices()):
                return variant
            numbers = [at for at, value in arguments.given.items() if is_number(value)]
            family = self._key(arguments, numbers), tuple(arguments.given[at] < 0 for at in numbers)
            candidates = self._changes.candidates(arguments, family) if changing is None else list(changing)
            variant = self._trace(arguments, candidates)
            at_run_time = variant.trace.at_run_time
            arguments = arguments._replace(types=variant.types)
            self._changes.note_looked_at(family, frozenset(candidates) - at_run_time)
            self._changes.note_trace(arguments, variant.trace.guards, at_run_time)
            if at_run_time:
                self._choices = list(dict.fromkeys([at_run_time, *self._choices]))[:_MAX_CHOICES]
            self._cache.add(self._key(arguments, at_run_time), variant)
            self.warm = launcher.narrowed(self.warm, self._cache.launchers())
        return variant

    def _key(self, arguments: Arguments, at_run_time: Collection[Origin]) -> Hashable:
        blanks = {at: [_AT_RUN_TIME, at] for at in arguments.given if at in at_run_time}
        constants = self.parameters.constants(*arguments.replacing(blanks)) if blanks else arguments.constants
        return arguments.types, constant_key(list(constants.values())), len(at_run_time) > len(blanks)

    def _find(self, arguments: Arguments, choices: Sequence[frozenset[Origin]]) -> Variant | None:
        forms = [arguments] if self.parameters.is_annotated else [arguments, arguments.as_static()]
        found = (self._cache.find(self._key(form, each), form) for form in forms for each in choices)
        return next(filter(None, found), None)

    def _trace(self, arguments: Arguments, changing: Sequence[Origin]) -> Variant:
        began = time.perf_counter()
        has_monitor = self._groups["host_options"].get("compile_monitor_enable", notice.is_enabled())
        limits = checker.Limits(checker.switch.target())
        with notice.if_slow(f"tracing `{self.parameters.name}`", has_monitor):
            traced = trace(self._function, self.parameters, _weakly(arguments), self._groups, limits, changing)
        checker.switch.report(limits.refusals())
        for finding in () if checker.switch.is_on() else traced.findings:
            warn(f"{finding.message}. {finding.advice}", finding.location)
        variant = Variant(traced.types, traced)
        CompileClock.seconds += time.perf_counter() - began
        if not traced.program.scalars:  # which a builder's call could not pass
            builder.remember(builder.Function(traced.program.name, variant.kernel))
        return variant

    def _bound(self, traced: Traced, arguments: Arguments, given: Given = None) -> launches.Operands:
        """The arguments, followed by the results."""
        types, program, results = traced.results, traced.program, given or []
        types.require_one_size_a_name(arguments)
        shapes = types.shapes(*Signature(program).extents(arguments.shapes))
        if given is None and types.count:
            results = types.allocate(shapes, self.device_of(arguments.tensors))
        elif not types.describe(results, shapes):
            message = f"the results of {self} are no longer of the types that they had when torch traced it"
            raise PyptoRtError(RuntimeError(f"{message}. Call torch.compiler.reset()"))
        buffers = program.parameters[len(arguments.tensors) :]
        extents = [
            dtypes.extents_of(require_plain(x, "a result"), y.dtype) for x, y in zip(results, buffers, strict=True)
        ]
        if (numbers := traced.numbers.values(arguments.given)) is None:
            raise PyptoRtError(RuntimeError(f"a number that {self} reads was changed during the call"))
        return launches.Operands([*arguments.tensors, *results], [*arguments.shapes, *extents], numbers)

    def launch(self, arguments: Arguments, given: Given) -> Any:
        """Compiles what this call lacks, runs it, and makes sure that the next like it is warm."""
        variant = self.select(arguments)
        kernel, operands = variant.kernel, self._bound(variant.trace, arguments, given)
        pattern = kernel.pattern(operands.tensors)
        executable = kernel.executable_for(pattern, operands.device, chosen_mode(self._groups) is RunMode.SIM)
        kernel.verify_once(operands)
        stage = variant.trace.compile_stage
        if CompStage(options.lookup("host.compile_stage") if stage is None else stage) is CompStage.ALL_COMPLETE:
            is_checked, values, count = checker.switch.is_on(), kernel.arguments(operands), variant.trace.results.count

            def execute() -> None:
                if is_checked:
                    checker.switch.report(variant.trace.findings + checker.check_run(kernel, operands, count))
                kernel.run(executable, values)

            launches.submit(launches.Launch(operands.tensors, kernel.signature.written, execute))
            if not is_checked:  # a checked call must come this way every time
                self._keep_warm(variant, executable, pattern, arguments)
        return as_returned(operands.tensors[len(arguments.tensors) :])

    def _keep_warm(self, variant: Variant, executable: Executable, pattern: AliasPattern, arguments: Arguments) -> None:
        guards, mode = [variant.trace.guards], None
        if runtime_options := self._groups["runtime_options"]:
            mode = runtime_options.get("run_mode")
            guards.append(Guards([Guard(functools.partial(runtime_options.get, "run_mode"), mode)]))
        kind: tuple[Hashable, ...] = (
            id(executable),
            pattern,
            os.environ.get(routing.BACKEND_VARIABLE),
            len(arguments.args),
            *arguments.kwargs,
        )
        kind += (*((type(x), x.dtype, x.device) for x in arguments.tensors), mode)
        if not (latest := variant.launchers.get(kind)):
            if len(variant.launchers) > 16:
                variant.launchers.clear()
            call = arguments._replace(types=variant.types)
            latest = variant.launchers[kind] = launcher.make_launchers(
                variant.kernel, executable, pattern, call, self.parameters.form, variant.trace, guards
            )
        self.warm, self.latest_as_given = launcher.ahead_of(self.warm, latest[0]), latest[1]

    def check(self, arguments: Arguments, target: str | None) -> list[checker.Finding]:
        limits = checker.Limits(target)
        with self._tracing:
            traced = trace(self._function, self.parameters, _weakly(arguments), self._groups, limits)
        findings = checker.check_run(Kernel(traced.program), self._bound(traced, arguments), traced.results.count)
        return [*traced.findings, *findings, *limits.refusals()]

    def explain(self, arguments: Arguments, show: str | Collection[str]) -> str:
        with forks.importing:
            from pypto.tools.explanation import explain  # with LLVM, which is slow to load

        variant = self.select(arguments)
        kernel, operands = variant.kernel, self._bound(variant.trace, arguments)
        pattern = kernel.pattern(operands.tensors)
        extents = kernel.signature.extents(operands.shapes)
        return explain(kernel.program_for(pattern), pattern, routing.choose(operands.device).backend, extents, show)

    def c_interface(self, arguments: Arguments) -> CInterface:
        """With every number a constant."""
        variant = self.select(arguments, changing=())
        pattern = variant.kernel.pattern(self._bound(variant.trace, arguments).tensors)
        equal_axes = list(variant.trace.results.named_axes.values())
        return CInterface(variant.kernel.program, pattern, len(arguments.tensors), equal_axes, arguments.constants)
