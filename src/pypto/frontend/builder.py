"""The builder: a `with` block that records a program, which is then run on wrapped torch tensors."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
import traceback
from collections.abc import Collection, Iterator, Sequence
from os import PathLike
from pathlib import Path
from types import TracebackType

import torch

from pypto import checker
from pypto.backends import subnormals
from pypto.error import InternalError, PyptoRtError, runtime_error, value_error
from pypto.frontend.call_forms import Wrapped
from pypto.frontend.host_copies import HostCopy, copy_for
from pypto.frontend.parameters import ArgumentType
from pypto.frontend.tracing import add_parameter
from pypto.ir.dtype import FP32
from pypto.ir.expr import Var
from pypto.ir.location import Location
from pypto.ir.nodes import Buffer, Program
from pypto.ir.printer import print_program
from pypto.language import locations, options, recording
from pypto.language.enums import CompStage, RunMode, StatusType, TileOpFormat
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.tensor.tensor import Tensor
from pypto.runtime import dtypes, launches, routing, torch_internals
from pypto.runtime.kernel import Operands
from pypto.runtime.torch_tensors import computed, require_plain, with_lazy_computed
from pypto.tools import requests
from pypto.tools.observed import ObservedKernel
from pypto.tracing.control_flow.loops import loop


class Function:
    """A program of the builder, finished or still being recorded."""

    def __init__(self, name: str, kernel: ObservedKernel | None = None) -> None:
        self.raw_name, self.kernel = name, kernel
        self.compile_stage = CompStage.ALL_COMPLETE
        self.nz: set[int] = set()  # the parameters that are in the NZ format
        self.findings: list[checker.Finding] = []  # made while recording, and reported if it is run
        self.lost_outputs: list[tuple[str, Location]] = []  # refused only then: many programs build and never run

    def dump(self) -> str:
        recorder = recording.current()
        unfinished = Program(self.raw_name, recorder.parameters, recorder.top.nodes)
        return print_program(self.kernel.program if self.kernel else unfinished)

    dump_ssa = dump

    def dump_file(self, path: str | PathLike[str]) -> None:
        Path(path).write_text(self.dump(), encoding="utf-8")

    def dump_json_file(self, path: str | PathLike[str]) -> None:
        Path(path).write_text(json.dumps({"name": self.raw_name, "ir": self.dump().splitlines()}), encoding="utf-8")

    def __iter__(self) -> Iterator[SymbolicScalar]:
        return loop(1)


class _FunctionRecorder(recording.Recorder):
    function: Function


class _Functions(threading.local):
    last: Function | None = None


_functions = _Functions()


def remember(finished: Function) -> None:
    """Sets what `get_last_function` returns. A `jit` kernel's latest trace counts too."""
    _functions.last = finished


def get_last_function() -> Function | None:
    return _functions.last


def get_current_function() -> Function | None:
    return recorder.function if isinstance(recorder := recording.active(), _FunctionRecorder) else None


def reset() -> None:
    """Discards a half-built program."""
    recording.activate(None)


class function:
    """`with function(name, *tensors):` records a program whose parameters are the tensors."""

    def __init__(self, name: str, *tensors: object, **_: object) -> None:
        self._function = Function(str(name))
        self._tensors = [tensor for tensor in tensors if isinstance(tensor, Tensor)]

    def __enter__(self) -> Function:
        if recording.active():
            runtime_error(f"pypto.function({self._function.raw_name!r}) cannot be nested in another kernel")
        _require_no_capture(self._function)
        self._recorder = _FunctionRecorder(self._function.raw_name, sys._getframe(1))
        self._recorder.function = self._function
        declared = [(tensor, tensor.declared.shape or tensor.shape) for tensor in self._tensors]
        for number, (tensor, shape) in enumerate(declared):
            self._add_parameter(tensor, shape, tensor.name or f"parameter{number}")
        self._function.nz = {n for n, tensor in enumerate(self._tensors) if tensor.format is TileOpFormat.TILEOP_NZ}
        self._names = checker.ParameterNames(sys._getframe(1), self._tensors)
        self._limits = checker.Limits(checker.switch.target())
        self._limits.watch(self._recorder)
        self._scope = contextlib.ExitStack()
        self._scope.enter_context(options.scope())
        self._scope.enter_context(subnormals.kept())
        recording.activate(self._recorder)
        return self._function

    def _add_parameter(self, tensor: Tensor, shape: Sequence[object], name: str) -> None:
        if not shape or any(extent is ... or extent is StatusType.STATIC for extent in shape):
            value_error(f"parameter `{name}` needs a shape of ints, with -1 for a dynamic axis")
        sizes = tuple(extent if isinstance(extent, int) and extent >= 0 else None for extent in shape)
        memory = add_parameter(self._recorder, name, ArgumentType(tensor.declared.dtype or FP32, tensor.format, sizes))
        for extent, actual in zip(shape, memory.shape, strict=True):
            if isinstance(extent, SymbolicScalar) and isinstance(extent.expr.atom, Var):
                self._recorder.scalars.symbols.setdefault(extent.expr.atom, actual)
        self._recorder.scalars.symbols |= {
            symbol: memory.shape[axis] for axis, symbol in tensor.declared.axis_symbols.items()
        }
        tensor.contents.storage = memory

    def _note_rebinding(self, program: Program) -> None:
        rebound = self._names.rebound(program)
        self._function.findings = checker.rebound_outputs(program, rebound)
        unused = (x for x, tensor in zip(program.parameters, self._tensors, strict=True) if not tensor.contents.is_used)
        self._function.lost_outputs = [rebound[each] for each in unused if each in rebound]

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        stage, asked = CompStage(options.lookup("host.compile_stage")), requests.in_force()
        reset()
        self._recorder.locator.release_frames()
        _functions.last = None  # so that nothing runs an older program in place of one that failed
        self._scope.close()
        checker.switch.report(self._limits.refusals())
        if error is None:
            self._function.kernel = ObservedKernel(self._recorder.finish(), asked=asked)
            self._function.compile_stage = stage
            for warning in self._recorder.warnings:
                recording.warn_now(*warning)
            self._note_rebinding(self._function.kernel.program)
            remember(self._function)
            _verify_on_registered_data(self._function.kernel, self._function.nz)
        elif isinstance(error, Exception) and not isinstance(error, InternalError):
            wrapped = locations.located(error, traceback.walk_tb(trace))
            locations.hide_our_frames(error)
            if wrapped is not error:
                raise wrapped from error


def _require_no_capture(built: Function) -> None:
    if torch_internals.is_capturing() or torch_internals.is_transformed():
        runtime_error(f"torch cannot trace or transform `{built.raw_name}`. Write it with pypto.frontend.jit")


@locations.with_short_tracebacks
def prepare_last_function(tensors: Sequence[Tensor]) -> launches.Launch | None:
    """Returns a launch of the last program on `from_torch` results, or None if it is only to be compiled."""
    last = _functions.last
    if last is None or last.kernel is None:
        raise PyptoRtError(RuntimeError("there is no program to run: record one with `with pypto.function(...)`"))
    _require_no_capture(last)
    parameters = last.kernel.program.parameters
    wrapped = [each for each in tensors if isinstance(each, Wrapped)]
    if len(wrapped) != len(tensors):
        raise PyptoRtError(TypeError("each argument must be a result of pypto.from_torch"))
    if len(wrapped) != len(parameters):
        raise PyptoRtError(TypeError(f"`{last.raw_name}` has {len(parameters)} parameters, and got {len(wrapped)}"))
    sources = [require_plain(each.source, f"`{each.name}`") for each in wrapped]
    sources = with_lazy_computed(sources, last.kernel.signature)
    operands, copies = _operands(parameters, sources, last.nz)
    is_simulated = options.is_set("runtime.run_mode") and options.lookup("runtime.run_mode") == RunMode.SIM
    launch = last.kernel.prepare(operands, is_simulated, last.findings)
    if last.compile_stage is not CompStage.ALL_COMPLETE:
        return None
    for name, location in last.lost_outputs:
        raise checker.lost_output(name, location)
    copy_in = [copy.load for copy in copies.values()]
    copy_out = [copy.store for number, copy in copies.items() if last.kernel.signature.written[number]]
    return launch._replace(tensors=sources, before=[*copy_in, *launch.before], after=copy_out)


def _verify_on_registered_data(kernel: ObservedKernel, nz: Collection[int]) -> None:
    """Verifies now if there is data for every parameter. Otherwise verification waits for the first run."""
    parameters, data = kernel.program.parameters, kernel.verification.data if kernel.verification else ()
    sources = [computed(each).contiguous() for each in data if each is not None]
    if sources and len(sources) == len(data) == len(parameters):
        kernel.verify_once(_operands(parameters, sources, nz)[0])


def _operands(
    parameters: Sequence[Buffer], sources: Sequence[torch.Tensor], nz: Collection[int]
) -> tuple[Operands, dict[int, HostCopy]]:
    """Binds tensors as Ascend does: as memory that is read in the declared shape, whatever its own."""
    device = routing.common_device({routing.memory_of(source.device) for source in sources})
    shapes = [_extents(parameter, source) for parameter, source in zip(parameters, sources, strict=True)]
    arguments = enumerate(zip(parameters, shapes, sources, strict=True))
    copies = {number: copy for number, each in arguments if (copy := copy_for(*each, number in nz))}
    tensors = [copies[number].tensor if number in copies else source for number, source in enumerate(sources)]
    return Operands(tensors, shapes, device), copies


def _extents(parameter: Buffer, source: torch.Tensor) -> list[int]:
    """Returns the shape in which `source` is read: the declared one, with its dynamic extents taken from `source`."""
    given = dtypes.extents_of(source, parameter.dtype)
    if not all(extent.is_const for extent in parameter.shape[len(given) :]):
        message = f"a tensor of shape {list(given)} lacks a dynamic axis of `{parameter.name}`, {list(parameter.shape)}"
        raise PyptoRtError(ValueError(message))
    return [extent.const if extent.is_const else given[axis] for axis, extent in enumerate(parameter.shape)]
