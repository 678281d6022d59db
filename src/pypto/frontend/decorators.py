"""The `jit` decorator: one compiled variant for each kind of call."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack, overload

import torch
from torch.compiler import is_dynamo_compiling

from pypto import checker
from pypto.error import PyptoError, PyptoGeneralError, type_error, value_error
from pypto.frontend import builder, launcher, placeholders
from pypto.frontend.guards import Binding, constant_key
from pypto.frontend.signature import ArgumentType, Signature, common_device
from pypto.frontend.tracing import Trace, trace
from pypto.ir.location import Location
from pypto.language import options
from pypto.language.enums import CompStage, RunMode
from pypto.language.recorder import is_ours, warn
from pypto.language.scalar import SymbolicScalar
from pypto.runtime import launches, routing
from pypto.runtime.kernel import CompileClock, Kernel, prepare_backend
from pypto.tools import notice, profiling
from pypto.tools.observed import ObservedKernel

F = TypeVar("F", bound=Callable[..., Any])
Options = Mapping[str, object] | None

_kernels: weakref.WeakSet[JitKernel] = weakref.WeakSet()


class Variant(NamedTuple):
    trace: Trace
    kernel: ObservedKernel
    launchers: dict[Hashable, launcher.Launcher]


class JitKernel:
    """A kernel. Call it with torch tensors, then its constants; it writes its results into the tensors."""

    __name__: str

    def __init__(self, function: types.FunctionType, groups: dict[str, Any]) -> None:
        if not isinstance(function, types.FunctionType):
            type_error(f"jit decorates a plain function, not {type(function).__name__}")
        functools.update_wrapper(self, function)
        caller = _users_frame()
        self._function, self._groups = function, groups
        self._signature = Signature(function, caller.f_locals if caller else {})
        self._variants: dict[Hashable, list[Variant]] = {}
        self._launch: launcher.Launcher = launcher.refuse
        self._lock = threading.RLock()
        self._run_mode()
        # Read now, while the file is what was imported.
        linecache.checkcache(function.__code__.co_filename)
        linecache.getlines(function.__code__.co_filename, function.__globals__)
        _kernels.add(self)
        prepare_backend()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if is_dynamo_compiling():
            from pypto.frontend.graph_operator import call_from_dynamo

            call_from_dynamo(self, args, kwargs)
        elif not self._launch(args, kwargs):
            self._check_and_launch(args, kwargs)

    def __repr__(self) -> str:
        return f"<pypto kernel {self.__name__}>"

    def check(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> list[checker.Finding]:
        """The faults of this call, found by interpreting it on copies of the tensors.

        With a `target`, "DAV_2201" or "DAV_3510", also what Ascend PyPTO would refuse to compile for that chip.
        """
        tensors, (kinds, shapes, _) = args[: len(self._signature.tensors)], self._arguments(args, kwargs)
        with self._lock, checker.checking_limits(target) as refusals:
            traced = self._trace(kinds, args[len(tensors) :], kwargs)
        return traced.findings + checker.check_run(Kernel(traced.program), tensors, shapes) + refusals

    def explain(self, /, *args: Any, show: str | Collection[str] = (), **kwargs: Any) -> str:
        """What the CPU backend makes of this call, by source line; or the Triton backend's source. Nothing is run.

        `show` appends listings: "ir" (as recorded and after each pass), "llvm", "assembly" and "triton".
        """
        from pypto.tools.explanation import explain  # with LLVM, which is slow to load

        tensors, (kinds, shapes, constants) = args[: len(self._signature.tensors)], self._arguments(args, kwargs)
        with self._lock:
            kernel = self._variant(kinds, constants, args[len(tensors) :], kwargs).kernel
        pattern = kernel.pattern([tensor.data_ptr() for tensor in tensors], [tensor.nbytes for tensor in tensors])
        route = routing.choose(common_device({tensor.device for tensor in tensors}))
        extents = [shapes[number][axis] for number, axis in kernel.dynamic_axes]
        return explain(kernel.program, pattern, route.backend, extents, show)

    def _variant_for(self, examples: Sequence[torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kernel:
        constants = self._signature.constants((*examples, *args), kwargs)
        kinds = tuple(each.check(tensor)[0] for each, tensor in zip(self._signature.tensors, examples, strict=True))
        with self._lock:
            return self._variant(kinds, constants, args, kwargs).kernel

    def forget(self) -> None:
        """Drops the compiled variants."""
        self._variants, self._launch = {}, launcher.refuse

    def _chosen_mode(self) -> RunMode | None:
        """The run mode, if the program set one."""
        mode = (self._groups["runtime_options"] or {}).get("run_mode")
        if mode not in (None, *RunMode):
            value_error(f"run_mode must be RunMode.NPU or RunMode.SIM, not {mode!r}")
        if mode is None:
            return RunMode(options.lookup("runtime.run_mode")) if options.is_set("runtime.run_mode") else None
        return RunMode.SIM if os.environ.get("CAMODEL_LOG_PATH") else RunMode(mode)

    def _run_mode(self) -> RunMode:
        mode = self._chosen_mode()
        return RunMode(options.lookup("runtime.run_mode")) if mode is None else mode

    def _arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[ArgumentType, ...], list[tuple[int, ...]], list[object]]:
        """The types and the shapes of a call's tensors, and its constants."""
        tensors = args[: len(self._signature.tensors)]
        try:
            constants = self._signature.constants(args, kwargs)
            checked = [each.check(tensor) for each, tensor in zip(self._signature.tensors, tensors, strict=True)]
            common_device({tensor.device for tensor in tensors})
            if tensors and tensors[0].is_cpu and self._run_mode() is RunMode.NPU:
                raise PyptoGeneralError(RuntimeError("in RunMode.NPU the tensors must be on `npu`, not on the CPU"))
        except PyptoError as error:
            if caller := _users_frame():
                where = Location(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
                error.args = (f"{error}\n{where.render()}",)
            raise
        return tuple(kind for kind, _ in checked), [shape for _, shape in checked], constants

    def _check_and_launch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(map(placeholders.is_placeholder, args)):
            from pypto.frontend.graph_operator import record

            count = len(self._signature.tensors)
            record(self, self._variant_for, args[:count], args[count:], kwargs)
            return
        tensors, (kinds, shapes, constants) = args[: len(self._signature.tensors)], self._arguments(args, kwargs)
        with self._lock:
            variant = self._variant(kinds, constants, args[len(tensors) :], kwargs)
            addresses = [tensor.data_ptr() for tensor in tensors]
            pattern = variant.kernel.pattern(addresses, [tensor.nbytes for tensor in tensors])
            device = common_device({tensor.device for tensor in tensors})
            executable = variant.kernel.executable_for(pattern, device, self._chosen_mode() is RunMode.SIM)
            variant.kernel.verify_once(tensors, shapes)
        stage = variant.trace.compile_stage
        if CompStage(options.lookup("host.compile_stage") if stage is None else stage) is not CompStage.ALL_COMPLETE:
            return
        is_checked = checker.switch.is_on()

        def execute() -> None:
            if is_checked:
                checker.switch.report(variant.trace.findings + checker.check_run(variant.kernel, tensors, shapes))
            variant.kernel.run(executable, addresses, shapes)

        launches.submit(launches.Launch(tensors, variant.kernel.written, execute))
        if is_checked:
            return  # with no launcher, so that the next call comes this way too
        bindings = variant.trace.guards.bindings
        if runtime_options := self._groups["runtime_options"]:
            bindings = [*bindings, Binding(runtime_options, "run_mode")]
        form = id(executable), len(args), *kwargs, *((type(x), x.dtype, x.device) for x in tensors)
        form += tuple(id(binding.now()) for binding in bindings)
        if form not in variant.launchers:
            if len(variant.launchers) > 16:
                variant.launchers.clear()
            variant.launchers[form] = launcher.make_launcher(
                variant.kernel, executable, pattern, kinds, (args, kwargs), bindings, constants
            )
        self._launch = launcher.ahead_of(self._launch, variant.launchers[form])

    def _variant(
        self, kinds: tuple[ArgumentType, ...], constants: list[object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Variant:
        variants = self._variants.setdefault((kinds, constant_key(constants)), [])
        for variant in variants:
            if variant.trace.guards.hold():
                return variant
        began = time.perf_counter()
        has_monitor = self._groups["host_options"].get("compile_monitor_enable", notice.is_enabled())
        with checker.switch.reporting_limits(), notice.if_slow(f"tracing `{self.__name__}`", has_monitor):
            traced = self._trace(kinds, args, kwargs)
        for finding in () if checker.switch.is_on() else traced.findings:
            warn(f"{finding.message}. {finding.advice}", finding.location)
        variants.append(Variant(traced, ObservedKernel(traced.program, traced.requests), {}))
        CompileClock.seconds += time.perf_counter() - began
        builder.remember(builder.Function(traced.program.name, variants[-1].kernel))
        return variants[-1]

    def _trace(self, kinds: Sequence[ArgumentType], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        return trace(self._function, list(zip(self._signature.tensors, kinds, strict=True)), args, kwargs, self._groups)


def _users_frame() -> types.FrameType | None:
    frame: types.FrameType | None = sys._getframe()
    while frame and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


class JitOptions(TypedDict, total=False):
    host_options: Options
    codegen_options: Options
    pass_options: Options
    runtime_options: Options
    verify_options: Options
    debug_options: Options
    new_ir: bool
    create_new_logical_tensor: bool


def forget_all() -> None:
    for kernel in list(_kernels):
        kernel.forget()


def _drop_launchers() -> None:
    for kernel in list(_kernels):
        kernel._launch = launcher.refuse


profiling.on_switch.append(_drop_launchers)


@overload
def jit(func: Callable[..., Any], **options: Unpack[JitOptions]) -> JitKernel: ...
@overload
def jit(func: None = None, **options: Unpack[JitOptions]) -> Callable[[Callable[..., Any]], JitKernel]: ...
def jit(
    func: Any = None,
    *,
    host_options: Options = None,
    codegen_options: Options = None,
    pass_options: Options = None,
    runtime_options: Options = None,
    verify_options: Options = None,
    debug_options: Options = None,
    new_ir: bool = True,
    create_new_logical_tensor: bool = False,
) -> Any:
    """Makes a function a kernel, compiled at its first call. `runtime_options` is read anew at each call.

    `new_ir` and `create_new_logical_tensor` choose between Ascend's front ends, and change nothing here.
    """
    copied = {
        "host_options": host_options,
        "codegen_options": codegen_options,
        "pass_options": pass_options,
        "verify_options": verify_options,
        "debug_options": debug_options,
    }
    groups = {name: dict(group or {}) for name, group in copied.items()} | {"runtime_options": runtime_options or None}
    return functools.partial(JitKernel, groups=groups) if func is None else JitKernel(func, groups)


def function(func: F | None = None, **_: object) -> Any:
    """Marks a helper. Any function that a kernel calls is inlined, marked or not."""
    if func is not None and not inspect.isfunction(func):
        type_error(f"frontend.function decorates a plain function, not {type(func).__name__}")
    return function if func is None else func


def dynamic(name: str) -> SymbolicScalar:
    """A name for a dynamic axis in an annotation. In the kernel it is the size of the first axis that has it."""
    return SymbolicScalar(name)
