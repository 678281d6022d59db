"""Runs a jit kernel's Python on symbolic tensors, and gives the program that it records."""

from __future__ import annotations

import inspect
import sys
import traceback
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from pypto import checker
from pypto.error import InternalError, PyptoGeneralError
from pypto.frontend import helpers, lessons
from pypto.frontend.guards import Guards
from pypto.frontend.lessons import Attempt, Lessons
from pypto.frontend.signature import ArgumentType, TensorParameter
from pypto.frontend.syntax import Outline
from pypto.ir import nodes as ir
from pypto.ir.expr import Var, as_expr
from pypto.ir.location import Location
from pypto.language import options, recorder
from pypto.language.recorder import Recorder
from pypto.language.storage import Memory
from pypto.language.tensor import Tensor
from pypto.tools import requests

T = TypeVar("T")

_NO_RETURN = "a kernel cannot return. Write `out[:] = result` instead"


class Trace(NamedTuple):
    program: ir.Program
    guards: Guards
    compile_stage: int | None  # if the kernel sets one of its own
    findings: list[checker.Finding]
    requests: requests.Requests


def add_parameter(recording: Recorder, name: str, kind: ArgumentType) -> Memory:
    extents = []
    for axis, size in enumerate(kind.shape):
        var = Var(f"{name}_dim{axis}", 0, ir.MAX_EXTENT)
        recording.declare(var)
        extents.append(var.expr if size is None else as_expr(size))
    recording.parameters.append(ir.Buffer(name, kind.dtype, tuple(extents), is_external=True))
    return Memory(name, recording, recording.parameters[-1].ref, recording.top)


def trace(
    function: types.FunctionType,
    parameters: Sequence[tuple[TensorParameter, ArgumentType]],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    groups: Mapping[str, Any],
) -> Trace:
    body = inspect.unwrap(function)
    outline = helpers.rewritten(body).outline
    _refuse_return(outline, body.__code__)

    def record(recording: Recorder) -> tuple[int | None, requests.Requests]:
        with options.scope(**groups):
            ambient = options.lookup("host.compile_stage")
            if helpers.callee(function)(*_symbolic_arguments(recording, parameters), *args, **kwargs) is not None:
                raise PyptoGeneralError(SyntaxError(_NO_RETURN))
            asked = requests.in_force()
            stage: int = options.lookup("host.compile_stage")
        return stage if stage != ambient or "compile_stage" in groups["host_options"] else None, asked

    guards = Guards()
    outer = recorder.active(), helpers.reached.callback, lessons.thread.attempt
    helpers.reached.callback = guards.watch
    try:
        program, (stage, asked) = _until_settled(function.__name__, record)
    finally:
        recorder.activate(outer[0])
        helpers.reached.callback, lessons.thread.attempt = outer[1:]
    guards.settle()
    return Trace(program, guards, stage, _rebound_outputs(program, outline, body.__code__), asked)


def _until_settled(name: str, record: Callable[[Recorder], T]) -> tuple[ir.Program, T]:
    """Traces again for as long as a trace learns something. Until then its errors may come of what it did not know."""
    known, postponed = Lessons(), None
    while True:
        progress, recording = known.progress(), Recorder(name, sys._getframe())
        recording.census = weakref.WeakValueDictionary() if known.aliasing else None
        attempt = lessons.thread.attempt = Attempt(known)
        recorder.activate(recording)
        try:
            result = record(recording)
            if known.progress() == progress and not postponed:
                return recording.finish(), result
        except InternalError:
            raise
        except Exception as error:
            postponed = postponed or error
            if known.progress() == progress and attempt.skip_failed_arm(error):
                continue
        if postponed and known.progress() == progress:
            wrapped = recorder.located(postponed, traceback.walk_tb(postponed.__traceback__))
            raise wrapped from (wrapped.__cause__ if wrapped is postponed else postponed)
        known.skipped, known.wanted, postponed = set(), set(), None


def _symbolic_arguments(
    recording: Recorder, parameters: Sequence[tuple[TensorParameter, ArgumentType]]
) -> list[Tensor]:
    tensors = []
    for parameter, kind in parameters:
        memory = add_parameter(recording, parameter.name, kind)
        for axis, symbol in parameter.symbols.items():
            recording.symbols.setdefault(symbol, memory.shape[axis])
        tensors.append(Tensor.holding(memory, kind.format))
    return tensors


def _refuse_return(outline: Outline, code: types.CodeType) -> None:
    for node in outline.returns:
        where = Location(code.co_filename, node.lineno, code.co_name).render()
        error = PyptoGeneralError(SyntaxError(f"{_NO_RETURN}\n{where}"))
        error.node = node
        raise error


def _rebound_outputs(program: ir.Program, outline: Outline, code: types.CodeType) -> list[checker.Finding]:
    sites = {name: (name, Location(code.co_filename, line, code.co_name)) for name, line in outline.rebound.items()}
    return checker.rebound_outputs(program, {x: sites[x.name] for x in program.parameters if x.name in sites})
