"""A kernel's variants: finding the one for a call, tracing it if there is none, and dropping those that are old."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from pypto import checker, forks
from pypto.backends.cpu.export.interface import CInterface
from pypto.error import PyptoGeneralError, PyptoRtError, value_error
from pypto.frontend import builder, warm_calls
from pypto.frontend.call_forms import Position
from pypto.frontend.changes import Changes
from pypto.frontend.parameters import Arguments, Parameters
from pypto.frontend.tracing import Traced, trace
from pypto.frontend.warm_calls import Launcher
from pypto.language import grad_modes, options
from pypto.language.enums import CompStage, RunMode
from pypto.language.recording import warn
from pypto.language.torch_spellings.autocast import AutocastMode
from pypto.passes.unwritten import zero_unwritten
from pypto.runtime import launches, routing
from pypto.runtime.kernel import CompileClock, Kernel, Operands
from pypto.runtime.launches import Given, Launch
from pypto.runtime.torch_tensors import bytes_of, computed, require_plain
from pypto.tools import eager, notice
from pypto.tools.observed import ObservedKernel
from pypto.tracing.guards.guard import Guard, Guards
from pypto.tracing.guards.traced_numbers import Origin, is_number
from pypto.tracing.sameness import constant_key

Groups = Mapping[str, Any]  # the option dicts that `jit` was given

MAX_PER_KERNEL = 256
MAX_PER_PROCESS = 2048  # each takes a few of the 65,530 memory mappings that Linux allows
MAX_STALE = 8  # of a kernel, for objects of which a weak reference cannot tell whether they come back
_MAX_CHOICES = 8  # of a kernel, for which of its numbers are left to run time
_MAX_LAUNCHERS = 16  # of a variant
_AT_RUN_TIME = object()  # in a key, in the place of a number

# Warm calls do not update the LRU order, so these drop all launchers from time to time, to refresh it.
on_sweep: list[Callable[[], None]] = []

_uses, _additions = itertools.count(), itertools.count(1)
_caches: weakref.WeakSet[VariantCache] = weakref.WeakSet()  # those that hold a variant
_lock = forks.Lock()


class Variant:
    """A trace, with the kernel that runs its program."""

    def __init__(self, trace: Traced) -> None:
        self.trace, self.last_use = trace, next(_uses)
        kind = eager.EagerKernel if trace.evaluation else ObservedKernel
        self.kernel = kind(zero_unwritten(trace.program, trace.results.count), trace.results, trace.requests)
        self.launchers: dict[Hashable, tuple[Launcher, Launcher]] = {}  # for calls with their tensors first; as given

    @property
    def is_runnable(self) -> bool:
        """Whether calls run it. The option `compile_stage` can stop them once it is compiled."""
        stage = self.trace.compile_stage
        return CompStage(options.lookup("host.compile_stage") if stage is None else stage) is CompStage.ALL_COMPLETE


class VariantCache:
    """An LRU cache of variants. Finding one takes no lock, so a call never waits for another thread's compile.

    A dropped variant's machine code is unloaded once no running call or captured graph holds it.
    """

    def __init__(self) -> None:
        self._keys: dict[Variant, Hashable] = {}
        self.evictions = 0
        self._by_key: dict[Hashable, tuple[Variant, ...]] = {}
        # By id: the objects whose variants were dropped as stale, and those of them that the program then went back to.
        self._released: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._recurring: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, key: Hashable, arguments: Arguments) -> Variant | None:
        for variant in self._by_key.get(key, ()):
            fits = variant.trace.sizes.hold(arguments.shapes) and variant.trace.guards.hold()
            if fits and variant.trace.numbers.values(arguments.given) is not None:
                variant.last_use = next(_uses)
                return variant
        return None

    def add(self, key: Hashable, variant: Variant) -> None:
        self._recurring.update(
            {id(each): each for each in variant.trace.guards.objects() if id(each) in self._released}
        )
        stale = self._stale()  # outside the lock, because a guard may run the program's code
        with _lock:
            _caches.add(self)
            self._keys[variant], self._by_key[key] = key, (variant, *self._by_key.get(key, ()))
            for each in stale:
                self._drop(each)
            if len(self) > MAX_PER_KERNEL:
                self._drop(self._oldest())
            if sum(map(len, _caches)) > MAX_PER_PROCESS:
                owner = min(_caches, key=lambda cache: cache._oldest().last_use)
                owner._drop(owner._oldest())
        if next(_additions) % (MAX_PER_PROCESS // 4) == 0:
            for drop_launchers in on_sweep:
                drop_launchers()

    def _stale(self) -> list[Variant]:
        """Returns the variants whose guards hold an object that the program has since replaced, and so keep it alive.

        If the program goes back to such an object, the variant is traced once more, and from then on it is kept.
        """
        certain, doubtful = [], []
        for variant in sorted(self._keys.copy(), key=lambda variant: variant.last_use):
            replaced = [each for each in variant.trace.guards.replaced_objects() if id(each) not in self._recurring]
            for each in replaced:
                with contextlib.suppress(TypeError):  # a list or a dictionary
                    self._released[id(each)] = each
            if any(id(each) in self._released for each in replaced):
                certain.append(variant)
            elif replaced:
                doubtful.append(variant)
        return certain + doubtful[:-MAX_STALE]

    def _oldest(self) -> Variant:
        return min(self._keys, key=lambda variant: variant.last_use)

    def _drop(self, variant: Variant) -> None:
        if (key := self._keys.pop(variant, None)) is None:
            return
        self.evictions += 1
        if others := tuple(each for each in self._by_key[key] if each is not variant):
            self._by_key[key] = others
        else:
            del self._by_key[key]
        if not self._keys:
            _caches.discard(self)


def chosen_mode(groups: Groups) -> RunMode | None:
    """Returns the run mode, if the program set one."""
    mode = (groups["runtime_options"] or {}).get("run_mode")
    if mode not in (None, *RunMode):
        value_error(f"run_mode must be RunMode.NPU or RunMode.SIM, not {mode!r}")
    if mode is None:
        return RunMode(options.lookup("runtime.run_mode")) if options.is_set("runtime.run_mode") else None
    return RunMode.SIM if os.environ.get("CAMODEL_LOG_PATH") else RunMode(mode)


def _autocast_guards(mode: AutocastMode) -> Guards:
    """Returns what a launcher tests in place of the mode in the variant's key."""
    is_on = Guard(functools.partial(torch.is_autocast_enabled, mode.device), mode.dtype is not None)
    has_dtype = Guard(functools.partial(torch.get_autocast_dtype, mode.device), mode.dtype)
    return Guards([is_on, has_dtype] if mode.dtype else [is_on])


def _weakly(arguments: Arguments) -> Arguments:
    """Weakens the references to tensors, since a trace's objects form cycles, and last until a garbage collection."""
    return arguments._replace(tensors=[*map(weakref.proxy, arguments.tensors)])


class Variants:
    """The variants of a kernel for calls of one form, which come with their tensors first."""

    def __init__(
        self, function: types.FunctionType, parameters: Parameters, groups: Groups, is_differentiable: bool
    ) -> None:
        self._function, self.parameters, self._groups = function, parameters, groups
        self._grad_mode = grad_modes.followed if is_differentiable else contextlib.nullcontext
        self._cache, self.evictions = VariantCache(), 0
        self._tracing = forks.Lock()
        self._changes = Changes(parameters)
        self._choices: list[frozenset[Origin]] = []
        self.drop_launchers()

    def drop_launchers(self) -> None:
        self.warm: Launcher = warm_calls.refuse
        self.latest_as_given: Launcher = warm_calls.refuse

    def device_of(self, tensors: Sequence[torch.Tensor]) -> torch.device:
        """Returns where a call runs, and where its results go."""
        mode = chosen_mode(self._groups)
        wants_npu = (RunMode(options.lookup("runtime.run_mode")) if mode is None else mode) is RunMode.NPU
        if not tensors:
            return torch.empty(0, device="npu").device if wants_npu else routing.HOST
        device = routing.common_device({tensor.device for tensor in tensors})
        if wants_npu and device == routing.HOST:
            raise PyptoGeneralError(RuntimeError("in RunMode.NPU the tensors must be on `npu`, not on the CPU"))
        return device

    def select(self, arguments: Arguments, changing: Collection[Position] | None = None) -> Variant:
        """Returns the variant for these arguments, traced now if there is none.

        `changing` has the numbers to leave to run time where possible. By default it is those seen to change.
        """

        def choices() -> list[frozenset[Origin]]:
            """Returns the sets of run-time numbers that a variant may have, to serve this call."""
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
            arguments = arguments._replace(types=variant.trace.types[: len(arguments.types)])
            self._changes.note_looked_at(family, frozenset(candidates) - at_run_time)
            self._changes.note_trace(arguments, variant.trace.guards, at_run_time, variant.trace.sizes.why_static)
            if at_run_time:
                self._choices = list(dict.fromkeys([at_run_time, *self._choices]))[:_MAX_CHOICES]
            self._cache.add(self._key(arguments, at_run_time), variant)
            if self._cache.evictions != self.evictions:
                self.evictions = self._cache.evictions
                self.drop_launchers()  # which would keep those variants alive
        return variant

    def _key(self, arguments: Arguments, at_run_time: Collection[Origin]) -> Hashable:
        blanks = {at: [_AT_RUN_TIME, at] for at in arguments.given if at in at_run_time}
        constants = self.parameters.constants(*arguments.replacing(blanks)) if blanks else arguments.constants
        place = arguments.device, arguments.autocast
        return arguments.types, place, constant_key(list(constants.values())), len(at_run_time) > len(blanks)

    def _find(self, arguments: Arguments, choices: Sequence[frozenset[Origin]]) -> Variant | None:
        forms = [arguments] if self.parameters.is_annotated else [arguments, arguments.as_static()]
        found = (self._cache.find(self._key(form, each), form) for form in forms for each in choices)
        return next(filter(None, found), None)

    def evaluate(self, arguments: Arguments) -> Variant:
        """Runs a call eagerly, and returns a variant whose launch hands over what it wrote."""
        return self._trace(arguments, (), is_eager=True)

    def _trace(self, arguments: Arguments, changing: Sequence[Origin], is_eager: bool = False) -> Variant:
        began = time.perf_counter()
        has_monitor = self._groups["host_options"].get("compile_monitor_enable", notice.is_enabled())
        limits = checker.Limits(checker.switch.target())
        with notice.if_slow(f"tracing `{self.parameters.name}`", has_monitor and not is_eager), self._grad_mode():
            traced = trace(
                self._function, self.parameters, _weakly(arguments), self._groups, limits, changing, is_eager
            )
        checker.switch.report(limits.refusals())
        for finding in () if checker.switch.is_on() else traced.findings:
            warn(f"{finding.message}. {finding.advice}", finding.location)
        variant = Variant(traced)
        CompileClock.seconds += time.perf_counter() - began
        if not (traced.program.scalars or traced.hidden or is_eager):  # which a builder's call could not pass
            builder.remember(builder.Function(traced.program.name, variant.kernel))
        return variant

    def hidden_tensors(
        self, traced: Traced, tensors: Sequence[torch.Tensor], given: Given, is_launched: bool
    ) -> Sequence[torch.Tensor]:
        """Returns the hidden arguments of a call with these tensors. A torch graph has `given` them."""
        if given and given.key != traced.hidden_key:
            message = f"`{self.parameters.name}` now reads other tensors than it did when torch captured it"
            raise PyptoRtError(RuntimeError(f"{message}. Call torch.compiler.reset()"))
        if given or not traced.hidden:
            return given.hidden if given else ()
        older = (each.reads[0]() for each in traced.hidden if each.reads and not each.is_constant)
        device = first.device if (first := next(itertools.chain(tensors, older), None)) is not None else None
        return [each.fetch(device or self.device_of([]), is_launched) for each in traced.hidden]

    def with_hidden(
        self, traced: Traced, arguments: Arguments, given: Given = None, is_launched: bool = False
    ) -> Arguments:
        """Returns the arguments, followed by the hidden ones."""
        if not (tensors := self.hidden_tensors(traced, arguments.tensors, given, is_launched)):
            return arguments
        for each, tensor in zip(traced.hidden, tensors, strict=True):
            if (require_plain(tensor, f"`{each.name}`").dtype, tensor.shape) != (each.dtype, each.shape):
                value_error(f"`{each.name}` was {each.dtype} {[*each.shape]}, and is {tensor.dtype} {[*tensor.shape]}")
        shapes: list[Any] = [*arguments.shapes, *(kind.shape for kind in traced.types[len(arguments.types) :])]
        return arguments._replace(tensors=[*arguments.tensors, *tensors], types=traced.types, shapes=shapes)

    def bind(self, kernel: Kernel, traced: Traced, arguments: Arguments, given: Given = None) -> Operands:
        """Returns the operands of a call, whose `arguments` include the hidden ones."""
        if (numbers := traced.numbers.values(arguments.given)) is None:
            raise PyptoRtError(
                RuntimeError(f"a number that `{self.parameters.name}` reads was changed during the call")
            )
        device = self.device_of(arguments.tensors) if kernel.program.parameters else routing.HOST
        return launches.bind(
            kernel, arguments.tensors, arguments.shapes, device, numbers, given.results if given else None
        )

    def prepare(self, variant: Variant, arguments: Arguments, operands: Operands) -> Launch:
        """Returns a call's launch, compiled now if need be, and makes the next call like it warm."""
        is_simulated = chosen_mode(self._groups) is RunMode.SIM
        launch = variant.kernel.prepare(operands, is_simulated, variant.trace.findings)
        if evaluation := variant.trace.evaluation:
            return launch._replace(after=[functools.partial(evaluation.hand_over, launch)])
        if variant.is_runnable and not launch.before and not eager.is_on():  # a launcher would leave those out
            self._keep_warm(variant, launch, arguments)
        return launch

    def _keep_warm(self, variant: Variant, launch: Launch, arguments: Arguments) -> None:
        guards, mode = [variant.trace.guards], None
        if runtime_options := self._groups["runtime_options"]:
            mode = runtime_options.get("run_mode")
            guards.append(Guards([Guard(functools.partial(runtime_options.get, "run_mode"), mode)]))
        guards += [_autocast_guards(variant.trace.autocast)] if variant.trace.depends_on_autocast else []
        settings = mode, os.environ.get(routing.BACKEND_VARIABLE)
        tensors = tuple((type(x), x.dtype, x.device) for x in launch.tensors)
        key = id(launch.executable), launch.pattern, settings, tensors, len(arguments.args), *arguments.kwargs
        if not (launchers := variant.launchers.get(key)):
            if len(variant.launchers) > _MAX_LAUNCHERS:
                variant.launchers.clear()
            launchers = warm_calls.make_launchers(launch, arguments, self.parameters.form, variant.trace, guards)
            variant.launchers[key] = launchers
        self.warm, self.latest_as_given = warm_calls.ahead_of(self.warm, launchers[0]), launchers[1]

    def check(self, arguments: Arguments, target: str | None) -> list[checker.Finding]:
        """Traces the kernel anew, with the limits of `target`, and returns the faults of this call."""
        limits = checker.Limits(target)
        with self._tracing:
            traced = trace(self._function, self.parameters, _weakly(arguments), self._groups, limits)
        kernel = Kernel(traced.program, traced.results)
        findings = checker.check_run(
            kernel, self.bind(kernel, traced, self.with_hidden(traced, arguments)), traced.results.count
        )
        return [*traced.findings, *findings, *limits.refusals()]

    def explain(self, arguments: Arguments, show: str | Collection[str]) -> str:
        variant = self.select(arguments)
        operands = self.bind(variant.kernel, variant.trace, self.with_hidden(variant.trace, arguments))
        return variant.kernel.explain(variant.kernel.pattern(operands.tensors), operands.device, operands.shapes, show)

    def c_interface(self, arguments: Arguments) -> CInterface:
        """Returns what `export` needs of a call like this one, with every number a constant."""
        arguments = arguments.as_static() if self.parameters.learns_sizes else arguments
        variant = self.select(arguments, changing=())
        kernel, traced, count = variant.kernel, variant.trace, len(arguments.tensors)
        for handover in traced.outputs.stores if traced.outputs else ():
            value_error(f"the kernel leaves a tensor in `{handover.text}`, which needs Python. Write into it in place")
        arguments = self.with_hidden(traced, arguments)
        weights = {n: arguments.tensors[n] for n, each in enumerate(traced.hidden, count) if not each.is_seed}
        for number, sharing in enumerate(kernel.pattern(self.bind(kernel, traced, arguments).tensors)):
            is_remade = number in weights and traced.hidden[number - count].make
            if is_remade or (number in weights and sharing.group != number):
                name, fault = kernel.program.parameters[number].name, "is made anew" if is_remade else "shares memory"
                value_error(f"`{name}` {fault} and is written, so it cannot go into the weights' file. Use its clone")
        weights = {n: computed(x).detach().contiguous() for n, x in weights.items()}
        arguments = arguments._replace(tensors=[weights.get(n, x) for n, x in enumerate(arguments.tensors)])
        pattern = kernel.pattern(self.bind(kernel, traced, arguments).tensors)
        equal_axes = list(traced.results.named_axes.values())
        contents = {kernel.program.parameters[n]: bytes_of(x).cpu().numpy().data for n, x in weights.items()}
        return CInterface(kernel.program, pattern, len(arguments.tensors), equal_axes, arguments.constants, contents)
